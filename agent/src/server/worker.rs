//! One connection on the Unix socket. The agent never blocks on it.

use std::cell::RefCell;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Instant;

use kvferry::{ErrorKind, Result};
use kvferry_core::limits::SILENCE;
use kvferry_core::wire::Hello;
use kvferry_core::wire::local::{Memory, ToAgent, ToWorker};
use kvferry_core::wire::socket::{Incoming, Outgoing};
use serde::Serialize;
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::sync::Notify;

use super::Hub;
use crate::protocol::{WorkerId, limits};

pub(super) struct Connection {
    stream: UnixStream,
    outgoing: RefCell<Outgoing>,
    /// Wakes the connection's task, to wait for room in the socket or to end.
    wake: Notify,
    /// The files of the regions that the next registration names.
    pub shared: RefCell<Vec<OwnedFd>>,
}

impl Connection {
    pub fn pid(&self) -> Option<u32> {
        self.stream.peer_cred().ok()?.pid()?.try_into().ok()
    }

    pub fn push(&self, message: &impl Serialize, file: Option<OwnedFd>) {
        self.outgoing.borrow_mut().push(message, file);
    }

    /// Sends what the socket takes, and returns how many bytes are left.
    pub fn flush(&self) -> usize {
        let mut outgoing = self.outgoing.borrow_mut();
        let mut flush = || outgoing.flush(&self.stream);
        // The first try does not depend on tokio having polled the socket. The second tells it to.
        match flush().or_else(|_| self.stream.try_io(Interest::WRITABLE, flush)) {
            Ok(()) => {}
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => self.wake.notify_one(),
            Err(_) => {
                *outgoing = Outgoing::default();
                let _ = nix::sys::socket::shutdown(
                    std::os::fd::AsRawFd::as_raw_fd(&self.stream),
                    nix::sys::socket::Shutdown::Read,
                );
            }
        }
        outgoing.backlog()
    }

    pub fn hang_up(&self) {
        self.flush();
        self.wake.notify_one();
    }

    /// Waits for more bytes. Cancel safe.
    async fn fill(&self, incoming: &mut Incoming) -> io::Result<()> {
        let mut filled = false;
        while !filled {
            tokio::task::consume_budget().await;
            self.stream.readable().await?;
            // A short read has emptied the socket, which saves the call that would prove it.
            let outcome = self.stream.try_io(Interest::READABLE, || {
                let more = incoming.fill(&self.stream)?;
                filled = true;
                if more { Ok(()) } else { Err(io::ErrorKind::WouldBlock.into()) }
            });
            outcome.or_else(|cause| match cause.kind() {
                io::ErrorKind::WouldBlock => Ok(()),
                _ => Err(cause),
            })?;
        }
        Ok(())
    }

    async fn greet(&self, incoming: &mut Incoming) -> Result<()> {
        self.push(&Hello::default(), None);
        self.flush();
        let hello = async {
            loop {
                if let Some(hello) = incoming.frames.pop()? {
                    return Hello::default().negotiate(&hello).map(drop);
                }
                let filled = self.fill(incoming).await;
                filled.map_err(|cause| ErrorKind::Protocol.because(cause.to_string()))?;
            }
        };
        let mute = |_| ErrorKind::AgentUnavailable.because("the agent heard no greeting in time");
        tokio::time::timeout(SILENCE, hello).await.map_err(mute)?
    }

    /// Hands every whole message to the protocol.
    fn deliver(&self, hub: &Hub, id: WorkerId, incoming: &mut Incoming) -> Result<()> {
        loop {
            let interruption = hub.with(|core| {
                let now = Instant::now();
                while let Some(message) = incoming.frames.pop()? {
                    let interruption = match message {
                        ToAgent::Status => Some(Interruption::Status),
                        ToAgent::Register { .. } => Some(Interruption::Registered),
                        ToAgent::Share { memory: Memory::Host, .. } => {
                            let mut shared = self.shared.borrow_mut();
                            shared.extend(incoming.fds.pop_front());
                            shared.truncate(limits::DIRECT_REGIONS);
                            None
                        }
                        _ => None,
                    };
                    core.handle_worker(now, id, message);
                    if interruption.is_some() {
                        return Ok(interruption);
                    }
                }
                Result::<_>::Ok(None)
            })?;
            match interruption {
                Some(Interruption::Status) if hub.has_worker(id) => {
                    let status = serde_json::to_string(&hub.status()).expect("status serialises");
                    self.push(&ToWorker::Status(status), None);
                    hub.flush(id);
                }
                // An order has taken the files by now, if the pool's regions were wanted.
                Some(Interruption::Registered) => self.shared.borrow_mut().clear(),
                _ => return Ok(()),
            }
        }
    }
}

/// A message after which the connection has work of its own.
enum Interruption {
    Status,
    Registered,
}

/// Serves a connection until either side ends it.
pub(super) async fn serve(hub: Hub, stream: UnixStream) {
    let (outgoing, wake, shared) = Default::default();
    let connection = Rc::new(Connection { stream, outgoing, wake, shared });
    let mut incoming = Incoming::default();
    let id = match connection.greet(&mut incoming).await.and_then(|()| hub.attach(&connection)) {
        Ok(id) => id,
        Err(error) => {
            connection.push(&ToWorker::Goodbye(error), None);
            return connection.hang_up();
        }
    };
    while hub.has_worker(id) {
        if let Err(error) = connection.deliver(&hub, id, &mut incoming) {
            return hub.with(|core| core.dismiss(Instant::now(), id, error));
        }
        let waiting = connection.outgoing.borrow().backlog() > 0;
        tokio::select! {
            filled = connection.fill(&mut incoming) => if filled.is_err() {
                return hub.with(|core| core.worker_gone(Instant::now(), id));
            },
            _ = connection.stream.writable(), if waiting => hub.flush(id),
            () = connection.wake.notified() => {}
        }
    }
}
