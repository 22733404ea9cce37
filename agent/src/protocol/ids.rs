//! The agent's names for what it keeps.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use kvferry_core::wire::SegmentId;

kvferry_core::ids! {
    /// A connection on the Unix socket.
    WorkerId;
    /// A connection to another agent.
    LinkId;
    RingId;
    OrderId;
    ReadId;
    /// One of an agent's network cards, counted from 0. An agent with none still has card 0.
    CardId;
}

/// A way between a card here and a card at a peer. Every link is one too, for the slots that go
/// through the front thread, so the two are numbered together.
pub type RailId = LinkId;

/// Numbers orders and segments, for the front thread and all the cards.
#[derive(Clone, Debug, Default)]
pub(super) struct Numbers(Arc<[AtomicU64; 2]>);

impl Numbers {
    pub fn order(&self) -> OrderId {
        OrderId(self.0[0].fetch_add(1, Relaxed) + 1)
    }

    pub fn segment(&self) -> SegmentId {
        SegmentId(self.0[1].fetch_add(1, Relaxed) + 1)
    }
}

impl LinkId {
    /// Joins the agent to itself. Its messages never leave the agent's protocol; its writes are copies.
    pub const LOCAL: Self = Self(0);
}
