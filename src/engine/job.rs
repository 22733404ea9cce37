//! One copy between a slot and a transfer's blocks.

use std::sync::Arc;

use super::{OfferId, PullId};
use crate::copy::{Algorithm, Checksum, Direction, Tile};
use crate::geometry::{Blocks, Layout, Span};
use crate::wire::LegId;
use crate::wire::local::{Chunk, Slot, ToAgent};

/// A copy that the agent has asked for, and that has not met its gate yet.
#[derive(Debug)]
pub(super) enum Task {
    Gather { leg: LegId, slot: Slot, capacity: usize },
    Scatter { leg: LegId, slot: Slot, chunk: Chunk },
}

impl Task {
    pub fn slot(&self) -> Slot {
        let (Self::Gather { slot, .. } | Self::Scatter { slot, .. }) = self;
        *slot
    }

    /// What gives the slot back untouched.
    pub fn unused(&self) -> ToAgent {
        match *self {
            Self::Gather { slot, .. } => ToAgent::Filled { slot, chunk: None },
            Self::Scatter { slot, .. } => ToAgent::Emptied { slot },
        }
    }
}

/// A transfer's blocks. Whoever holds this keeps their memory allocated.
#[derive(Clone, Debug)]
pub(crate) struct Sequence {
    pub layout: Arc<Layout>,
    pub blocks: Arc<Blocks>,
}

impl Sequence {
    pub fn new(layout: Arc<Layout>, blocks: Blocks) -> Self {
        Self { layout, blocks: Arc::new(blocks) }
    }

    pub fn entries(&self) -> usize {
        self.blocks.0.iter().map(Vec::len).sum()
    }
}

/// A copy whose tiles lie inside the sequence's blocks and inside the first `len` bytes of the slot.
#[derive(Debug)]
pub struct Job {
    pub slot: Slot,
    pub len: usize,
    pub(crate) sequence: Sequence,
    pub(crate) tiles: Vec<Tile>,
    pub(crate) checksum: Checksum,
    pub(super) purpose: Purpose,
    pub(super) epoch: u64,
}

#[derive(Debug)]
pub(super) enum Purpose {
    Gather(Gather),
    Scatter(Scatter),
}

#[derive(Debug)]
pub(super) struct Gather {
    pub offer: OfferId,
    pub leg: LegId,
    pub spans: Vec<Span>,
    pub len: usize,
    pub payload: usize,
}

#[derive(Debug)]
pub(super) struct Scatter {
    pub pull: PullId,
    /// The bytes that it brings to each of the pool's layers.
    pub layers: Vec<(usize, usize)>,
    pub expected: u64,
}

impl Job {
    pub(crate) fn direction(&self) -> Direction {
        match self.purpose {
            Purpose::Gather(_) => Direction::Gather,
            Purpose::Scatter(_) => Direction::Scatter,
        }
    }
}

/// The checksum of a slot that starts with `spans`, in a leg that has `seed`.
pub(super) fn checksum(seed: u64, either_on_device: bool, spans: &[Span]) -> Checksum {
    let place = spans.first().map_or(0, |span| (span.part as u64) << 32 ^ span.tokens.start as u64);
    let algorithm = if either_on_device { Algorithm::Sum } else { Algorithm::Crc };
    Checksum { algorithm, seed: seed ^ place }
}
