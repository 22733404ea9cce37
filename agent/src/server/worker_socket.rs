//! One connection on the Unix socket. The agent never blocks on it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use kvferry::{ErrorKind, Result};
use kvferry_core::limits::SILENCE;
use kvferry_core::wire::local::ToWorker;
use kvferry_core::wire::socket::{Incoming, Outgoing};
use kvferry_core::wire::{Hello, SegmentId};
use serde::Serialize;
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::sync::Notify;

pub(super) struct WorkerSocket {
    stream: UnixStream,
    outgoing: RefCell<Outgoing>,
    /// Wakes the connection's task, to wait for room in the socket or to end.
    pub wake: Notify,
    /// The files of the regions that the next registration names.
    pub shared: RefCell<Vec<OwnedFd>>,
    /// What the worker has been told to map, in case it asks again.
    segments: RefCell<HashMap<SegmentId, Announcement>>,
}

/// With the file, for a segment in host memory.
type Announcement = (ToWorker, Option<Arc<OwnedFd>>);

impl WorkerSocket {
    pub fn new(stream: UnixStream) -> Self {
        Self {
            stream,
            outgoing: RefCell::default(),
            wake: Notify::new(),
            shared: RefCell::default(),
            segments: RefCell::default(),
        }
    }

    pub fn pid(&self) -> Option<u32> {
        self.stream.peer_cred().ok()?.pid()?.try_into().ok()
    }

    pub fn push(&self, message: &impl Serialize, file: Option<OwnedFd>) {
        self.outgoing.borrow_mut().push(message, file);
    }

    pub fn announce(&self, id: SegmentId, message: &ToWorker, file: Option<Arc<OwnedFd>>) {
        self.segments.borrow_mut().insert(id, (message.clone(), file));
        self.announce_again(id);
    }

    /// A segment that is unknown was withdrawn while the worker's request was on its way.
    pub fn announce_again(&self, id: SegmentId) {
        if let Some((message, file)) = self.segments.borrow().get(&id) {
            self.outgoing.borrow_mut().push_shared(message, file.clone());
        }
    }

    pub fn withdraw(&self, id: SegmentId) {
        self.segments.borrow_mut().remove(&id);
        self.push(&ToWorker::Unmap { id }, None);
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

    /// Waits until the socket has room, if anything is unsent, and otherwise for ever. Cancel safe.
    pub async fn room(&self) {
        if self.outgoing.borrow().backlog() == 0 {
            return std::future::pending().await;
        }
        // An error shows when the socket is next used.
        let _ = self.stream.writable().await;
    }

    /// Waits for more bytes. Cancel safe.
    pub async fn fill(&self, incoming: &mut Incoming) -> io::Result<()> {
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

    /// Returns the protocol version that both sides speak.
    pub async fn greet(&self, incoming: &mut Incoming) -> Result<u16> {
        self.push(&Hello::default(), None);
        self.flush();
        let hello = async {
            loop {
                if let Some(hello) = incoming.frames.pop()? {
                    return Hello::default().negotiate(&hello);
                }
                let filled = self.fill(incoming).await;
                filled.map_err(|cause| ErrorKind::Protocol.because(cause.to_string()))?;
            }
        };
        let mute = |_| ErrorKind::AgentUnavailable.because("the agent heard no greeting in time");
        tokio::time::timeout(SILENCE, hello).await.map_err(mute)?
    }
}
