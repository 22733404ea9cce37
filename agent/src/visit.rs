//! A command's connection to a running agent, which does not count as a worker.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use kvferry_core::limits::SILENCE;
use kvferry_core::wire::Hello;
use kvferry_core::wire::codec::{Frames, push_frame};
use kvferry_core::wire::leg::Payload;
use kvferry_core::wire::local::{ToAgent, ToWorker};
use nix::sys::socket::{getsockopt, sockopt};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A peer that is alive has its pattern ready in well under a second.
const PROBE_WAIT: Duration = Duration::from_secs(30);

/// A connection that asks one question.
pub struct Visit {
    socket: PathBuf,
    stream: UnixStream,
    frames: Frames,
}

impl Visit {
    pub fn start(socket: &Path) -> Result<Self> {
        let stream = UnixStream::connect(socket).with_context(|| {
            format!(
                "no agent answers on {}; start one with `kvferry agent`, or name its --socket",
                socket.display()
            )
        })?;
        stream.set_read_timeout(Some(SILENCE))?;
        Ok(Self { socket: socket.into(), stream, frames: Frames::default() })
    }

    /// The agent's process, unless that is in another PID namespace.
    pub fn pid(&self) -> Option<i32> {
        let credentials = getsockopt(&self.stream, sockopt::PeerCredentials).ok()?;
        Some(credentials.pid()).filter(|&pid| pid > 0)
    }

    /// The agent's status, in JSON.
    pub fn status(mut self) -> Result<String> {
        let status = self.ask(&ToAgent::Status, |_, message| match message {
            ToWorker::Status(json) => Ok(Some(json)),
            _ => Ok(None),
        });
        status.with_context(|| format!("the agent on {} gives no status", self.socket.display()))
    }

    /// What `peer` answers when it is asked for a probe.
    pub fn probe(mut self, peer: SocketAddr) -> Result<kvferry::Result<Payload>> {
        let began = Instant::now();
        self.ask(&ToAgent::Probe { agent: peer }, |visit, message| match message {
            ToWorker::Probe(answer) => Ok(Some(answer)),
            ToWorker::Heartbeat => {
                ensure!(began.elapsed() < PROBE_WAIT, "it has offered nothing for {PROBE_WAIT:?}");
                // The agent drops a silent connection, and would take a heartbeat for a worker's.
                visit.send(&ToAgent::Status).map(|()| None)
            }
            _ => Ok(None),
        })
    }

    fn ask<T>(
        &mut self,
        question: &ToAgent,
        mut answer: impl FnMut(&mut Self, ToWorker) -> Result<Option<T>>,
    ) -> Result<T> {
        // An agent that refuses has closed the connection, and what it has sent says why.
        let sent = self.send(&Hello::default()).and_then(|()| self.send(question));
        Hello::default().negotiate(&self.receive()?)?;
        loop {
            match self.receive()? {
                ToWorker::Goodbye(error) => bail!(error),
                _ if sent.is_err() => {}
                message => {
                    if let Some(answer) = answer(self, message)? {
                        return Ok(answer);
                    }
                }
            }
        }
    }

    fn send(&mut self, message: &impl Serialize) -> Result<()> {
        let mut bytes = Vec::new();
        push_frame(message, &mut bytes);
        Ok(self.stream.write_all(&bytes)?)
    }

    fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        loop {
            if let Some(message) = self.frames.pop()? {
                return Ok(message);
            }
            let mut bytes = [0; 16 << 10];
            let len = self.stream.read(&mut bytes).context("it is frozen or overloaded")?;
            ensure!(len > 0, "it closed the connection");
            self.frames.extend(&bytes[..len]);
        }
    }
}
