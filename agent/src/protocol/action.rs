//! What the protocol asks of the world around it, and what it is told in return.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use kvferry::{Error, ErrorKind, OfferEnd, Transport};
use kvferry_core::wire::channel::Role;
use kvferry_core::wire::local::{Gpu, Memory, Run, Slot, ToWorker};
use kvferry_core::wire::transfer::{Outcome, Transfer};
use kvferry_core::wire::{ChannelId, SegmentId};

use super::ids::{CardId, LinkId, Numbers, OrderId, RailId, ReadId, WorkerId};
use super::peer::{Claim, Remote, ToSink, ToSource};
use super::placement::Location;

#[derive(Debug)]
pub enum Action {
    ToWorker(WorkerId, ToWorker),
    /// Closes the worker's socket, which tells it that nothing writes to its pools any more.
    HangUp(WorkerId),
    /// Propose `proposal` to the peer, and answer with `link_up` or `link_down`. Messages for the link wait until then.
    Dial(LinkId, SocketAddr),
    ToSource(LinkId, ToSource),
    ToSink(LinkId, ToSink),
    /// Closes the link, tells the peer why, and gives up its writes. As after `link_down`, answer with
    /// `link_quiet` once those have ended.
    Close(LinkId, Error),
    /// Answer with `allocated`.
    Allocate(Order),
    /// With `quarantined`, a peer may still write to the segment, and that must land harmlessly.
    Free {
        segment: SegmentId,
        quarantined: bool,
    },
    /// Registers a device segment anew, so that its old key stops working. Answer with `rekeyed`.
    Rekey(SegmentId),
    /// Answer with `peer_exited` once this process is gone.
    Watch {
        incarnation: u64,
        pid: u32,
    },
    /// Answer with `reached`, unless the link goes down first.
    Reach(Reach),
    /// Undoes a `Reach`, for a segment that is being returned.
    Leave(LinkId, SegmentId),
    /// Answer with `written`, unless the link goes down first.
    Write(Write),
    /// Puts a peer's bytes at the start of a slot that it was granted.
    Store(LinkId, Slot, Vec<u8>),
    /// Always answer with `drained`, and only once nothing of it can land.
    Read(Read),
    /// Answer with `connected`.
    Connect(Connect),
    Measured(Measure),
    /// Offer a test pattern, as any worker would, and answer with `probe_offered`.
    Probe(LinkId),
    /// Give the worker a queue to each card's thread, before taking the next action.
    OpenQueues(WorkerId),
    /// The card has actions for its own thread.
    Wake(CardId),
    /// Write a few bytes from a card to a peer's. Answer with `tried`, unless the link goes down first.
    Try(Trial),
    /// Sends what is queued on a rail's connection, closes it, and gives up the rail's writes. Answer
    /// with `link_quiet` once those have ended.
    CloseRail(RailId),
    /// A write over `tcp` is overdue. Answer with `moving` if its bytes are still getting through.
    Inspect(LinkId, SocketAddr),
    /// Writes over `tcp` to this peer have been given up, and must not hold up later ones.
    Sever(SocketAddr),
    /// For the log and the spans.
    Ended(Box<Ending>),
}

/// A transfer's end, as its worker tells it.
#[derive(Clone, Debug)]
pub struct Ending {
    pub pid: Option<u32>,
    pub transfer: Transfer,
    pub outcome: Outcome,
}

/// Finds out whether a card here reaches one of a peer's.
#[derive(Clone, Debug)]
pub struct Trial {
    pub link: LinkId,
    pub pair: Pair,
    pub to: Remote,
}

/// The two ends of a rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pair {
    pub source: CardId,
    pub sink: CardId,
}

/// Memory to make or map for a worker: all of it or none.
#[derive(Clone, Debug)]
pub struct Order {
    pub id: OrderId,
    pub place: Place,
    /// The card that it is registered with.
    pub card: CardId,
    pub segments: Vec<(SegmentId, Purpose)>,
}

impl Order {
    pub(super) fn new(
        numbers: &Numbers,
        place: &Place,
        card: CardId,
        purposes: impl IntoIterator<Item = Purpose>,
    ) -> Self {
        let segments = purposes.into_iter().map(|what| (numbers.segment(), what)).collect();
        Self { id: numbers.order(), place: place.clone(), card, segments }
    }
}

/// Whose memory a ring serves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    pub worker: WorkerId,
    pub pid: Option<u32>,
    pub gpu: Option<Gpu>,
    /// Why the worker cannot use a ring on its GPU.
    pub host_ring: Option<String>,
}

#[derive(Clone, Debug)]
pub enum Purpose {
    Send,
    Receive,
    DeviceSend,
    DeviceReceive,
    /// A region of the worker's own pool.
    Import(Memory, u64),
}

/// One item of an [`Order`], made.
#[derive(Clone, Debug)]
pub struct Segment {
    pub remote: Remote,
    pub slots: u32,
    pub slot_len: usize,
    pub memory: Memory,
    /// What and where it is, for `kvferry status`.
    pub backing: String,
}

impl Segment {
    pub(super) fn is_on_device(&self) -> bool {
        matches!(self.memory, Memory::Device(_))
    }

    pub(super) fn location(&self, place: &Place) -> Location {
        match place.gpu {
            _ if self.is_on_device() => Location::Device,
            Some(_) => Location::PinnedHost,
            None => Location::Host,
        }
    }

    pub(super) fn announcement(&self, place: &Place) -> ToWorker {
        let Self { ref remote, slots, slot_len, ref memory, .. } = *self;
        let (memory, gpu) = (memory.clone(), place.gpu.clone());
        ToWorker::Segment { id: remote.id, memory, gpu, slots, slot_len }
    }
}

/// Opens the way from a device ring's GPU to a device segment on this machine, for as long as it is lent.
#[derive(Clone, Debug)]
pub struct Reach {
    pub link: LinkId,
    /// The ring's send slots.
    pub from: SegmentId,
    pub to: Arc<Remote>,
    pub handle: [u8; 64],
}

#[derive(Clone, Debug)]
pub struct Write {
    pub link: LinkId,
    /// `None` on the local link, whose writes are copies.
    pub transport: Option<Transport>,
    /// The send slot, which also names the write.
    pub from: Slot,
    pub to: Arc<Remote>,
    pub index: u32,
    pub offset: usize,
    pub len: usize,
}

#[derive(Clone, Debug)]
pub struct Read {
    pub id: ReadId,
    pub link: LinkId,
    pub from: Arc<[Remote]>,
    pub to: Vec<SegmentId>,
    /// Each lies inside its regions.
    pub runs: Vec<Run>,
}

/// TCP connections to make to a link's source, all with the same claim.
#[derive(Clone, Copy, Debug)]
pub struct Connect {
    pub link: LinkId,
    pub address: SocketAddr,
    pub claim: Claim,
    pub connections: usize,
    /// Whether doing without would leave no transport, or far fewer cards, so that it is worth trying for longer.
    pub last_resort: bool,
}

/// Who gets a TCP connection, and as what. Give it to the worker before taking the next [`Action`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handover {
    pub worker: WorkerId,
    pub channel: ChannelId,
    pub role: Role,
    /// The newest version that both workers speak.
    pub version: u16,
}

/// Something for the metrics. A peer is named by the address in its tickets, and bytes between two
/// workers of this agent have no transport.
#[derive(Clone, Copy, Debug)]
pub enum Measure {
    Sent(SocketAddr, Option<Transport>, u64),
    Received(SocketAddr, Option<Transport>, u64),
    SteppedDown(Transport),
    Failed(Option<SocketAddr>, ErrorKind),
    Took(Stage, Duration),
    /// As a worker tells it.
    PullEnded(Result<Duration, ErrorKind>),
    OfferEnded(OfferEnd),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stage {
    /// From asking a worker to fill a slot until it has.
    Gather,
    /// One slot's write.
    Wire,
    /// From handing a worker a slot until it gives it back.
    Scatter,
    /// A pull's leg, from its opening to its closing.
    Leg,
}
