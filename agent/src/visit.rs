//! The connection through which a command such as `kvferry status` queries a running agent. The
//! agent does not count it as a worker.

use std::io::{ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use kvferry_core::limits::{FRAME_BYTES, SILENCE};
use kvferry_core::wire::Hello;
use kvferry_core::wire::codec::{decode, push_frame};
use kvferry_core::wire::leg::Payload;
use kvferry_core::wire::local::{ToAgent, ToWorker};
use kvferry_core::wire::transfer::Listing;
use nix::sys::socket::{getsockopt, sockopt};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A peer that is alive has its pattern ready in well under a second.
const PROBE_WAIT: Duration = Duration::from_secs(30);
/// The status of an agent with rails to hundreds of peers is longer than any other frame may be.
const ANSWER_BYTES: usize = 8 * FRAME_BYTES;

/// What an agent's workers have open. Each is named by its process, where the agent can see that.
pub struct Listings {
    pub answers: Vec<(Option<u32>, Listing)>,
    /// The workers that are too old to answer, or did not in time.
    pub silent: Vec<Option<u32>>,
}

/// A connection that asks one question.
pub struct Visit {
    socket: PathBuf,
    stream: UnixStream,
}

impl Visit {
    pub fn start(socket: &Path) -> Result<Self> {
        let stream = UnixStream::connect(socket).map_err(|cause| {
            let remedy = match cause.kind() {
                ErrorKind::PermissionDenied => {
                    "run this as its user, or as a member of its --socket-group"
                }
                _ => "start one with `kvferry agent`, or name its --socket",
            };
            anyhow::Error::new(cause)
                .context(format!("no agent answers on {}; {remedy}", socket.display()))
        })?;
        stream.set_read_timeout(Some(SILENCE))?;
        Ok(Self { socket: socket.into(), stream })
    }

    /// The agent's process, unless that is in another PID namespace.
    pub fn pid(&self) -> Option<i32> {
        let credentials = getsockopt(&self.stream, sockopt::PeerCredentials).ok()?;
        Some(credentials.pid()).filter(|&pid| pid > 0)
    }

    /// The agent's status, in JSON.
    pub fn status(mut self) -> Result<String> {
        let status = self.ask(1, &ToAgent::Status, |_, message| match message {
            ToWorker::Status(json) => Ok(Some(json)),
            _ => Ok(None),
        });
        status.with_context(|| format!("the agent on {} gives no status", self.socket.display()))
    }

    /// Each worker's open transfers.
    pub fn transfers(mut self) -> Result<Listings> {
        let mut answers = Vec::new();
        let silent = self.ask(3, &ToAgent::ListTransfers, |_, message| {
            match message {
                ToWorker::Listed { silent } => return Ok(Some(silent)),
                ToWorker::Transfers { pid, listing } => answers.push((pid, listing)),
                _ => {}
            }
            Ok(None)
        });
        let socket = self.socket.display();
        let silent = silent.with_context(|| format!("the agent on {socket} lists no transfers"))?;
        Ok(Listings { answers, silent })
    }

    /// What `peer` answers when it is asked for a probe.
    pub fn probe(mut self, peer: SocketAddr) -> Result<kvferry::Result<Payload>> {
        let began = Instant::now();
        self.ask(1, &ToAgent::Probe { agent: peer }, |visit, message| match message {
            ToWorker::Probe(answer) => Ok(Some(answer)),
            ToWorker::Heartbeat => {
                ensure!(began.elapsed() < PROBE_WAIT, "it has offered nothing for {PROBE_WAIT:?}");
                // The agent drops a silent connection, and would take a heartbeat for a worker's.
                visit.send(&ToAgent::Status).map(|()| None)
            }
            _ => Ok(None),
        })
    }

    /// `since` is the first version that has the question.
    fn ask<T>(
        &mut self,
        since: u16,
        question: &ToAgent,
        mut answer: impl FnMut(&mut Self, ToWorker) -> Result<Option<T>>,
    ) -> Result<T> {
        // An agent that refuses has closed the connection, and what it has sent says why.
        let sent = self.send(&Hello::default()).and_then(|()| self.send(question));
        let version = Hello::default().negotiate(&self.receive()?)?;
        ensure!(version >= since, "it is incompatible, being too old for this; upgrade it");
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
        let mut header = [0; 4];
        self.read(&mut header)?;
        let len = u32::from_le_bytes(header) as usize;
        ensure!(
            len <= ANSWER_BYTES,
            "an answer of {len} bytes is past the limit of {ANSWER_BYTES}"
        );
        let mut frame = vec![0; len];
        self.read(&mut frame)?;
        Ok(decode(&frame)?)
    }

    fn read(&mut self, bytes: &mut [u8]) -> Result<()> {
        match self.stream.read_exact(bytes) {
            Err(cause) if cause.kind() == ErrorKind::UnexpectedEof => {
                bail!("it closed the connection")
            }
            outcome => outcome.context("it is frozen or overloaded"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_may_be_longer_than_an_ordinary_frame() {
        let (status, mut answer) = ("x".repeat(3 * FRAME_BYTES), Vec::new());
        push_frame(&Hello::default(), &mut answer);
        push_frame(&ToWorker::Status(status.clone()), &mut answer);
        let (stream, agent) = UnixStream::pair().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| (&agent).write_all(&answer).unwrap());
            assert!(Visit { socket: PathBuf::new(), stream }.status().unwrap() == status);
        });
    }
}
