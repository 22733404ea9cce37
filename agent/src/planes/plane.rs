//! The interface between the agent's front thread and a data plane: jobs go in, and results come back.

use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;

use kvferry::{Error, Result};
use kvferry_core::wire::SegmentId;
use kvferry_core::wire::channel::Keys;
use kvferry_core::wire::local::Slot;

use super::buffer::Buffer;
use crate::control::LinkHandle;
use crate::protocol::peer::{Claim, Remote, Verdict};
use crate::protocol::{Connect, Fallback, LinkId, OrderId, Pair, Read, ReadId, Segment, Write};

/// One way of moving bytes. Every method is called on the front thread, and returns at once. None
/// may call the [`Front`] itself, which is busy calling it: only the tasks that it starts may.
pub trait Plane {
    /// Starts whatever answers peers unasked. It is called once.
    fn serve(&mut self, _front: &Rc<dyn Front>) {}

    fn takes(&self, job: &Job) -> bool;

    /// Starts a job that it takes. A result that is there at once is returned, and any other is
    /// reported later, unless the job's link goes down first.
    fn start(&mut self, job: Job, front: &Rc<dyn Front>) -> Option<Done>;

    fn link_up(&mut self, _id: LinkId, _link: &Rc<LinkHandle>, _front: &Rc<dyn Front>) {}

    /// Gives up the link's jobs.
    fn link_down(&mut self, _id: LinkId) {}
}

/// What a plane's tasks may ask of the front thread.
pub trait Front {
    fn report(&self, done: Done);

    /// The memory of a slot, if the peer may write `len` bytes to it now.
    fn granted(&self, link: LinkId, slot: Slot, len: usize) -> Result<Arc<Buffer>>;

    /// What to answer a TCP connection from a member of the cluster.
    fn judge(&self, claim: &Claim) -> Verdict;
}

#[derive(Debug)]
pub enum Job {
    /// Ends with [`Done::Written`].
    Write { write: Write, from: Arc<Buffer> },
    /// Puts bytes that came on a link into a slot. It has a result only if it fails.
    Store { link: LinkId, slot: Slot, into: Arc<Buffer>, bytes: Vec<u8> },
    /// Always ends with [`Done::Drained`], even if its link goes down.
    Read(Read),
    /// Ends with [`Done::Connected`].
    Connect(Connect),
}

/// What a plane has finished.
#[derive(Debug)]
pub enum Done {
    Allocated(OrderId, Result<Vec<(Segment, Arc<Buffer>)>>),
    NoDeviceRing(OrderId, Fallback),
    Rekeyed(SegmentId, Result<Remote>),
    Reached(LinkId, SegmentId, Result<()>),
    Written(LinkId, Slot, Result<()>),
    Drained(ReadId, Result<u64>),
    /// The source's verdict, or why there was none, and the connections if it has accepted them all.
    Connected(Connect, Result<Verdict, String>, Vec<Socket>),
    /// A peer's connection has been told that its claim is accepted.
    Accepted(Claim, Socket),
    /// The link must be closed, for what its peer has sent.
    Broken(LinkId, Error),
    Tried(LinkId, Pair, Result<()>),
    /// A card's thread has left something for the front thread.
    Stirred,
    /// One card has no write left for a link or a rail that is down.
    Quiet(LinkId),
    /// It has stopped waiting for one, which may therefore land at any time.
    GaveUp(LinkId),
}

/// An authenticated TCP connection, ready for a worker.
#[derive(Debug)]
pub struct Socket {
    pub file: OwnedFd,
    /// `None` for `plain`.
    pub keys: Option<Keys>,
}
