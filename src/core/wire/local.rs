//! Messages on the Unix socket between a worker and its agent, after the [`Hello`](super::Hello)s.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::channel::{Connection, Report};
use super::leg::Payload;
pub use super::transfer::Transport;
use super::transfer::{Listing, Outcome, Transfer};
use super::{ChannelId, LegId, OfferEnd, PoolId, RequestId, SegmentId};
use crate::error::{Error, ErrorKind};
pub use crate::geometry::Run;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToAgent {
    Heartbeat,
    /// Asks for [`ToWorker::Status`]. A connection that starts with this is not a worker.
    Status,
    /// What the library holds now, for status and for draining.
    Holding(Holding),
    /// One region of the pool that the next `Register` names, for the direct path.
    Share {
        memory: Memory,
        len: u64,
    },
    /// `host_ring` says why a pool on a GPU cannot use a ring there.
    Register {
        pool: PoolId,
        gpu: Option<Gpu>,
        host_ring: Option<String>,
    },
    Unregister {
        pool: PoolId,
    },

    // As the pulling side.
    Open {
        leg: LegId,
        pool: PoolId,
        agent: SocketAddr,
        open: Open,
    },
    /// Lets the source send on a leg that was not opened eagerly.
    Start {
        leg: LegId,
    },
    Ask {
        leg: LegId,
        question: Payload,
    },
    /// Direct path: reads these runs of the source pool into the pulling pool.
    Read {
        leg: LegId,
        runs: Vec<Run>,
    },
    /// The worker has finished with a slot that [`ToWorker::Arrived`] gave it.
    Emptied {
        slot: Slot,
    },
    Close {
        leg: LegId,
    },
    Notify {
        agent: SocketAddr,
        pool: PoolId,
        notice: Payload,
    },

    // As the offering side.
    Reply {
        leg: LegId,
        reply: Payload,
    },
    /// The leg has this many payload bytes to send, counted from its start.
    Ready {
        leg: LegId,
        bytes: u64,
    },
    /// Answers every [`ToWorker::Fill`], with `None` if the slot was not used.
    Filled {
        slot: Slot,
        chunk: Option<Chunk>,
    },
    Refuse {
        leg: LegId,
        error: Error,
    },

    /// Answers [`ToWorker::Draining`]: the last `Holding` will only fall from now on.
    Draining,

    /// For the metrics: how long a pull took, or why it failed.
    PullEnded(Result<Duration, ErrorKind>),
    /// For the metrics.
    OfferEnded(OfferEnd),
    /// Asks another agent to offer a test pattern. Like `Status`, it makes no worker of a connection.
    Probe {
        agent: SocketAddr,
    },

    // Version 2.
    Report {
        channel: ChannelId,
        report: Report,
    },
    /// The worker has closed the channel's connections. The error is of kind `Closed` if the channel
    /// was only idle, `Transport` if a connection broke, and otherwise says what the worker objects to.
    CloseChannel {
        channel: ChannelId,
        error: Error,
    },
    /// Asks for a [`ToWorker::Segment`] once more, because the worker could not map it.
    Remap {
        segment: SegmentId,
    },
    /// The legs that wait on the worker's channels. `waited` counts from its last such message.
    Backlog(Backlog),

    // Version 3.
    /// A transfer that [`ToWorker::Record`] asks about has ended.
    Ended(Box<Transfer>, Outcome),
    /// Asks for every worker's [`ToWorker::Transfers`], and then [`ToWorker::Listed`]. Like `Status`, it
    /// makes no worker of a connection.
    ListTransfers,
    /// Answers [`ToWorker::ListTransfers`].
    Transfers(Listing),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToWorker {
    Heartbeat,
    /// Always the first message.
    Welcome(Welcome),
    /// A JSON document.
    Status(String),
    /// Always the last message: why the agent is closing the connection. An error of kind
    /// `AgentUnavailable` means only that the worker was too slow, and may connect again.
    Goodbye(Error),
    /// Slots that the worker must map. A GPU's kernels will use them, if one is named.
    Segment {
        id: SegmentId,
        memory: Memory,
        gpu: Option<Gpu>,
        slots: u32,
        slot_len: usize,
    },
    Unmap {
        id: SegmentId,
    },
    /// The pool's send slots, and whether it can take the direct path.
    Registered {
        pool: PoolId,
        outcome: Result<(SegmentId, bool), Error>,
    },

    // As the pulling side.
    Reply {
        leg: LegId,
        reply: Payload,
    },
    Arrived {
        leg: LegId,
        slot: Slot,
        chunk: Chunk,
    },
    /// Answers every [`ToAgent::Read`], once nothing of it can land any more.
    Drained {
        leg: LegId,
        outcome: Result<(), Error>,
    },
    Failed {
        leg: LegId,
        error: Error,
    },

    // As the offering side.
    Open {
        leg: LegId,
        open: Open,
    },
    Ask {
        leg: LegId,
        question: Payload,
    },
    Fill {
        leg: LegId,
        slot: Slot,
        capacity: usize,
    },
    Close {
        leg: LegId,
    },
    Notify {
        pool: PoolId,
        notice: Payload,
    },

    /// The agent leaves once the open offers and pulls have ended, so no more may start.
    Draining,

    /// Answers [`ToAgent::Probe`].
    Probe(Result<Payload, Error>),

    // Version 2.
    /// A pulling worker is given all of a channel's connections before it is first told to use it.
    Connection(Box<Connection>),
    /// Answers a [`ToAgent::Open`]: the agent has forgotten the leg, which goes over this channel.
    /// So may later legs for the same pool, with no word to the agent.
    Reroute {
        leg: LegId,
        channel: ChannelId,
    },
    /// The channel's legs fail. With `retry`, those that have had no answer may be opened once more.
    ChannelDown {
        channel: ChannelId,
        error: Error,
        retry: bool,
    },
    /// Comes before the reply of a leg that stays with the agents, unless its transport is the one in
    /// the [`Welcome`].
    Carried {
        leg: LegId,
        transport: Transport,
    },
    /// The next descriptor opens a [queue](crate::queue) to the thread of one of the agent's cards. It
    /// brings `Fill`, `Arrived` and `Unsent`, which may overtake messages on the socket, and takes their
    /// answers back.
    Queue,
    /// A filled slot has not reached its sink, and never will. Its bytes are ready once more.
    Unsent {
        leg: LegId,
        chunk: Chunk,
    },
    /// How long a process may be quiet, if that is not [`SILENCE`](crate::limits::SILENCE). It follows
    /// the [`Welcome`].
    Silence(Duration),

    // Version 3.
    /// Asks for [`ToAgent::Ended`] of each transfer that fails, or takes at least this long.
    Record {
        slow: Duration,
    },
    ListTransfers,
    Transfers {
        pid: Option<u32>,
        listing: Listing,
    },
    /// Ends the answer to [`ToAgent::ListTransfers`], with the workers that are too old or too slow for it.
    Listed {
        silent: Vec<Option<u32>>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Welcome {
    /// Where other agents reach this one.
    pub address: SocketAddr,
    pub transport: Transport,
    pub path: PathPolicy,
}

/// When pulls take the direct path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PathPolicy {
    /// Where it is possible and the runs are long.
    Auto,
    Staged,
    /// Wherever it is possible.
    Direct,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holding {
    pub offers: u32,
    pub pulls: u32,
    /// Entries in the block tables of those offers and pulls.
    pub blocks: u64,
}

/// The legs that wait for their first turn to send, for status and the metrics.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Backlog {
    pub legs: u64,
    /// Of those legs' waits so far.
    pub longest: Duration,
    /// The sum of all waits that have ended.
    pub waited: Duration,
}

impl Backlog {
    /// It saturates, as a worker may report anything.
    pub fn plus(self, other: Self) -> Self {
        Self {
            legs: self.legs.saturating_add(other.legs),
            longest: self.longest.max(other.longest),
            waited: self.waited.saturating_add(other.waited),
        }
    }
}

/// The start of a leg, as it travels from the pulling worker to the offering one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Open {
    pub source: PoolId,
    pub id: RequestId,
    pub priority: i8,
    /// Whether the source may send without waiting for `Start`, which saves a round trip.
    pub eager: bool,
    /// Whether the pulling agent needs the source pool's regions.
    pub direct: bool,
    pub request: Payload,
}

/// A filled slot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chunk {
    /// Bytes from the start of the slot to the end of its contents.
    pub len: usize,
    /// The same without padding, as `Ready` counts.
    pub payload: usize,
    pub contents: Payload,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Slot {
    pub segment: SegmentId,
    pub index: u32,
}

/// How one process reaches another's memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Memory {
    /// A sealed memfd, which is the next descriptor on the socket.
    Host,
    /// A CUDA IPC handle.
    Device(#[serde(with = "serde_bytes")] [u8; 64]),
}

/// A GPU, named so that processes which number their GPUs differently agree.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Gpu {
    pub uuid: [u8; 16],
    pub pci_bus_id: String,
}
