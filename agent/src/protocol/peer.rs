//! Messages between two agents, after the [`Hello`](kvferry_core::wire::Hello)s and the [`Terms`].
//!
//! The pulling agent dials, so a link has one source and one sink for life.

use std::fmt;
use std::net::SocketAddr;

use kvferry::{Error, Transport};
use kvferry_core::wire::leg::Payload;
use kvferry_core::wire::local::{Chunk, Open, Slot};
use kvferry_core::wire::{ChannelId, LegId, PoolId, SegmentId};
use serde::{Deserialize, Serialize};

use super::ids::{CardId, LinkId, RailId, RingId};
use super::placement::Fallback;

/// What each side says after the `Hello`s in version 1. The two transports must be equal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Greeting {
    /// The address in this agent's tickets.
    pub address: SocketAddr,
    pub transport: Transport,
}

/// What each side says in place of a [`Greeting`], from version 2 on. Both lists hold names, so that
/// an agent can pass over those that only a later release knows.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    /// The address in this agent's tickets.
    pub address: SocketAddr,
    /// In order of preference.
    pub transports: Vec<String>,
    pub capabilities: Vec<String>,
}

/// From version 2 on, the source's next frame after its [`Terms`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Introduction {
    pub process: Process,
    /// The source's name for this link.
    pub link: LinkId,
    pub secret: Secret,
}

/// Random, and known only to a link's two agents. A TCP connection shows it to prove that it comes
/// from the link's sink, and not from some other member of the cluster.
#[derive(Clone, Copy, Default, Eq, Serialize, Deserialize)]
pub struct Secret(pub [u8; 16]);

impl PartialEq for Secret {
    /// Compares one number, so that the time taken says nothing of where two secrets differ.
    fn eq(&self, other: &Self) -> bool {
        u128::from_ne_bytes(self.0) ^ u128::from_ne_bytes(other.0) == 0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// The sink's one TLS record on a new TCP connection, which says what the connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    /// From the source's [`Introduction`], as is the secret.
    pub link: LinkId,
    pub secret: Secret,
    pub transport: Transport,
    /// With neither this nor a rail, the sink only tries whether it can connect.
    pub channel: Option<ChannelClaim>,
    /// Set if the connection is for the messages of a rail.
    pub rail: Option<RailClaim>,
}

/// A rail that the source has asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RailClaim {
    /// The source's name for it.
    pub id: RailId,
    /// The sink's end.
    pub card: CardId,
}

/// A card, as its agent describes it to a source.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CardInfo {
    pub name: String,
    /// Memory that nothing reads, for a peer to try writing to.
    pub target: Remote,
}

/// The cards that may carry a ring's slots.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Nearness {
    /// Those nearest to its memory. The ring was made on the first.
    pub cards: Vec<CardId>,
    /// Whether the other cards may be used where these fail.
    pub others: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChannelClaim {
    /// The sink's name for the channel, which messages on the link use too.
    pub id: ChannelId,
    pub pool: PoolId,
    /// The protocol version of the pulling worker.
    pub version: u16,
}

/// The source's one TLS record, in answer to a [`Claim`]. Any later byte is a worker's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    /// With the protocol version of the offering worker.
    Accepted {
        version: u16,
    },
    Refused(Error),
    /// The offering worker is of version 1, which has no channels.
    OldWorker,
    /// Answers a claim that names no channel.
    Reachable,
    /// No open link has that name and secret, as after the source's restart.
    UnknownLink,
}

/// One run of an agent, and where it runs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// Random.
    pub incarnation: u64,
    /// The kernel's boot id, by which UCX too tells machines apart. `None` if /proc does not say.
    pub machine: Option<u128>,
    /// The inode of its PID namespace.
    pub namespace: Option<u64>,
    pub pid: u32,
}

impl Process {
    pub fn may_share_machine_with(&self, other: &Self) -> bool {
        self.machine.zip(other.machine).is_none_or(|(ours, theirs)| ours == theirs)
    }

    /// Whether nothing that is known of the two keeps them from being neighbours.
    pub fn may_be_neighbour_of(&self, other: &Self) -> bool {
        self.may_share_machine_with(other)
            && self.namespace.zip(other.namespace).is_none_or(|(ours, theirs)| ours == theirs)
    }

    /// Whether the two see each other's processes, which UCX requires for CUDA IPC.
    pub fn is_neighbour_of(&self, other: &Self) -> bool {
        let home = |process: &Self| process.machine.zip(process.namespace);
        home(self).is_some() && home(self) == home(other)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToSource {
    Open {
        leg: LegId,
        ring: RingId,
        open: Open,
    },
    Start {
        leg: LegId,
    },
    Ask {
        leg: LegId,
        question: Payload,
    },
    /// Ends every leg, refused or not. No direct read of it is running.
    Close {
        leg: LegId,
    },
    /// Grants the slots whose bits are set in `free`. The others follow as credits.
    Lend {
        lane: Lane,
        segment: Remote,
        slots: u32,
        slot_len: usize,
        free: u32,
    },
    /// Grants a slot again.
    Credit {
        slot: Slot,
    },
    /// Another lane is waiting for the segment.
    Recall {
        segment: SegmentId,
    },
    /// Repeated on later links until it is noted.
    Notify {
        id: u64,
        pool: PoolId,
        notice: Payload,
    },
    /// Asks the agent itself to offer a test pattern.
    Probe,

    // Version 2.
    /// `Lend`, for the ring of a pool on a GPU.
    LendAs {
        lent: Lent,
        lane: Lane,
        segment: Remote,
        slots: u32,
        slot_len: usize,
        free: u32,
    },
    /// Asks for [`ToSink::Settled`], about a link that the sink has lost, by the source's name for it.
    Settle {
        link: LinkId,
    },
    /// The pulling worker has closed the channel, or has gone.
    CloseChannel {
        channel: ChannelId,
        error: Error,
    },
    /// The sink's cards, before its first `OpenStriped`.
    Cards(Vec<CardInfo>),
    /// `Open`, for a leg whose slots may go over rails.
    OpenStriped {
        leg: LegId,
        ring: RingId,
        open: Open,
        near: Nearness,
    },
    /// The sink cannot make a rail's connection, so slots go by way of the link.
    NoRails,
    /// On a rail: answers [`ToSink::Ping`].
    Pong,
}

/// Where a lent segment is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lent {
    Host(Fallback),
    Device {
        /// Its CUDA IPC handle, for a source that could open it.
        #[serde(with = "serde_bytes")]
        handle: Option<[u8; 64]>,
        /// Whether the sink has no other kind to lend, so that even a slow write will have to do.
        insist: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToSink {
    Reply {
        leg: LegId,
        reply: Payload,
    },
    /// The source pool's memory, before the first reply of a leg that may read it directly.
    Regions {
        leg: LegId,
        regions: Vec<Remote>,
    },
    Refuse {
        leg: LegId,
        error: Error,
    },
    /// The lane has bytes to send, and no segment.
    Need {
        lane: Lane,
    },
    /// The write is complete at the sink.
    Filled {
        leg: LegId,
        slot: Slot,
        chunk: Chunk,
    },
    /// No write to the segment is running, and none will start.
    Return {
        segment: SegmentId,
    },
    Noted {
        id: u64,
    },
    /// Answers every [`ToSource::Probe`].
    Probe(Result<Payload, Error>),
    /// A small write, in the link's own order, so that its `Filled` need not wait for it.
    Carry {
        slot: Slot,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },

    // Version 2.
    /// Returns a device segment unused, as the lane could only write to it slowly.
    Unsuitable {
        segment: SegmentId,
        why: Fallback,
    },
    /// That link is closed, and all its writes have ended.
    Settled {
        link: LinkId,
    },
    /// The offering worker has closed the channel or its pool, or has gone.
    CloseChannel {
        channel: ChannelId,
        error: Error,
    },
    /// Asks the sink to dial a rail's connection. `from` names the source's card.
    OpenRail {
        rail: RailClaim,
        from: String,
    },
    /// On a rail: the lane needs this many segments to keep the rail busy.
    Widen {
        lane: Lane,
        segments: u32,
    },
    /// On a rail: measures its round trip.
    Ping,
    /// The last message on a rail. Its writes may still land, but none of them will be reported.
    Retire,
    /// The link's writes are slow but moving, so its recalled segments will come back.
    Writing,
}

/// The legs of a link that run from one pool to one ring. On each rail they share what is lent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Lane {
    pub source: PoolId,
    pub ring: RingId,
}

/// A lane, among those of all rails.
pub(super) type LaneId = (RailId, Lane);

/// An agent's memory, as its peers name it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Remote {
    pub id: SegmentId,
    pub len: u64,
    /// `None` if the transport is not NIXL's.
    pub nixl: Option<NixlAccess>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NixlAccess {
    /// The NIXL agent's name, which no other incarnation has.
    pub name: String,
    #[serde(with = "serde_bytes")]
    pub connection: Vec<u8>,
    #[serde(with = "serde_bytes")]
    pub registration: Vec<u8>,
    pub addr: u64,
    /// The owner's ordinal of the GPU, for device memory.
    pub device: Option<u32>,
}
