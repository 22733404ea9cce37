//! One copy between a slot and a transfer's blocks.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use super::{OfferId, PullId};
use crate::copy::{self, Algorithm, Checksum, DeviceCopier, Direction, Run, Tile};
use crate::error::Result;
use crate::geometry::{self, Blocks, Layout, Part, Span};
use crate::wire::LegId;
use crate::wire::local::{Chunk, Slot, ToAgent};

/// A copy that the agent has asked for, and that has not met its gate yet.
#[derive(Debug)]
pub(super) enum Task {
    Gather { leg: LegId, slot: Slot, capacity: usize },
    Scatter { leg: LegId, slot: Slot, chunk: Chunk },
}

impl Task {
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

    /// The sequence to copy the `tiles` of `spans` through, which are changed to fit it.
    pub fn locate(&self, parts: &[Part], spans: &[Span], tiles: &mut [Tile]) -> Self {
        let blocks = geometry::locate(parts, spans, tiles, &self.blocks);
        Self { layout: self.layout.clone(), blocks }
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
    /// The GPU that the pool is on.
    pub fn device(&self) -> Option<u32> {
        self.sequence.layout.device
    }

    /// Runs the job, and returns the slot's checksum.
    ///
    /// # Safety
    /// The pool must be in host memory, and `len` bytes at `slot` must be readable and writable.
    pub unsafe fn copy_on_host(&self, slot: usize) -> u64 {
        let tables = &self.sequence.blocks.0;
        // SAFETY: a job's tiles lie in checked blocks of planes that it keeps allocated, and in the
        // slot's first `len` bytes, which the caller vouches for.
        unsafe { copy::copy_host(self.direction(), &self.tiles, tables, slot, self.checksum) }
    }

    /// The same for a pool on the copier's GPU. `in_host` says that the slot is across PCIe.
    ///
    /// # Safety
    /// That GPU must be able to read and write `len` bytes at `slot`.
    pub unsafe fn copy_on_device(
        &self,
        copier: &mut DeviceCopier,
        slot: usize,
        in_host: bool,
    ) -> Result<u64> {
        let (tables, seed) = (&self.sequence.blocks.0, self.checksum.seed);
        // SAFETY: as for `copy_on_host`.
        unsafe { copier.copy(self.direction(), &self.tiles, tables, slot, in_host, seed) }
    }

    /// The bytes of the cache, which leave out the padding.
    pub fn payload(&self) -> usize {
        self.tiles.iter().map(Tile::bytes).sum()
    }

    /// The places in the slot that no copy writes.
    pub fn padding(&self) -> impl Iterator<Item = Range<usize>> {
        let starts = self.tiles.iter().skip(1).map(|tile| tile.offset).chain([self.len]);
        self.tiles.iter().zip(starts).map(|(tile, next)| tile.offset + tile.bytes()..next)
    }

    /// Where the slot's bytes lie in the pool, if they are better moved there than copied.
    pub fn runs(&self) -> Option<Vec<Run>> {
        let in_host_memory = self.checksum.algorithm == Algorithm::Crc;
        in_host_memory.then(|| copy::long_runs(&self.tiles, &self.sequence.blocks.0))?
    }

    /// The checksum that the slot would have.
    ///
    /// # Safety
    /// `runs` are this job's [own](Self::runs).
    pub unsafe fn checksum_of(&self, runs: &[Run]) -> u64 {
        // SAFETY: the job keeps its runs allocated, and they are whole lines.
        unsafe { copy::checksum_runs(runs, self.checksum.seed) }
    }

    pub fn direction(&self) -> Direction {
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
