//! One offer: its lease, and how much of it may be read.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::history::Releases;
use super::job::Sequence;
use super::{Gate, Pool, check_duration};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::geometry::{Blocks, Kind, Part};
use crate::wire::ticket::Key;
use crate::wire::{LegId, OfferEnd, PoolId};

#[derive(Clone, Debug)]
pub struct NewOffer {
    pub key: Key,
    pub blocks: Blocks,
    pub tokens: usize,
    pub fingerprint: Vec<u8>,
    pub lease: Duration,
    pub max_lease: Duration,
    /// Whether the tables must already cover all tokens.
    pub complete: bool,
}

/// The pool's first `layers` hold at least `tokens`, and the block tables cover them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    pub tokens: usize,
    pub layers: usize,
}

#[derive(Debug)]
pub(super) struct Offer {
    pub pool: PoolId,
    pub direct: bool,
    pub key: Key,
    pub sequence: Sequence,
    pub tokens: usize,
    pub fingerprint: Vec<u8>,
    pub lease: Duration,
    pub deadline: Instant,
    /// No renewal reaches past this.
    pub last_deadline: Instant,
    pub releases: Releases,
    pub legs: BTreeSet<LegId>,
    pub gate: Gate<OfferEnd>,
    /// The tokens that may be read in each layer.
    marks: Vec<usize>,
}

impl Offer {
    pub fn new(now: Instant, id: PoolId, pool: Pool, new: NewOffer) -> Result<Self> {
        let NewOffer { key, blocks, tokens, fingerprint, lease, max_lease, complete } = new;
        check_duration("lease", lease)?;
        check_duration("max_lease", max_lease)?;
        ensure!(
            lease <= max_lease,
            InvalidArgument,
            "the lease, {lease:?}, is longer than max_lease, {max_lease:?}"
        );
        blocks.check(&pool.layout)?;
        let layers = pool.layout.layers.len();
        let offer = Self {
            pool: id,
            direct: pool.direct,
            key,
            sequence: Sequence::new(pool.layout, blocks),
            tokens,
            fingerprint,
            lease,
            deadline: now + lease,
            last_deadline: now + max_lease,
            releases: Releases::default(),
            legs: BTreeSet::new(),
            gate: Gate::new(),
            marks: vec![0; layers],
        };
        if complete {
            offer.check_covers(&offer.sequence.blocks, Mark { tokens, layers })?;
        }
        Ok(offer)
    }

    /// Takes a step of the prefill, or changes nothing.
    pub fn extend(
        &mut self,
        tokens: Option<usize>,
        layers: Option<usize>,
        tail: Option<&Blocks>,
    ) -> Result<Mark> {
        let mark = Mark {
            tokens: tokens.unwrap_or(self.tokens),
            layers: layers.unwrap_or(self.marks.len()),
        };
        ensure!(
            mark.tokens <= self.tokens && mark.layers <= self.marks.len(),
            InvalidArgument,
            "advance to {} tokens in {} layers is past the end: the offer has {} tokens in {} layers",
            mark.tokens,
            mark.layers,
            self.tokens,
            self.marks.len()
        );
        let blocks = match tail {
            Some(tail) => Arc::new(self.sequence.blocks.extended(tail, &self.sequence.layout)?),
            None => self.sequence.blocks.clone(),
        };
        self.check_covers(&blocks, mark)?;
        self.sequence.blocks = blocks;
        Ok(mark)
    }

    fn check_covers(&self, blocks: &Blocks, mark: Mark) -> Result<()> {
        for (table, group) in self.sequence.layout.used_groups() {
            let reached = group.layers.iter().any(|&layer| layer < mark.layers);
            if reached && (group.spec.kind == Kind::Full || mark.tokens == self.tokens) {
                blocks.check_holds(table, group.entries(0..mark.tokens).unwrap_or_default())?;
            }
        }
        Ok(())
    }

    pub fn mark_ready(&mut self, mark: Mark) {
        for tokens in self.marks.iter_mut().take(mark.layers) {
            *tokens = mark.tokens.max(*tokens);
        }
    }

    pub fn is_complete(&self) -> bool {
        self.marks.iter().all(|&tokens| tokens == self.tokens)
    }

    /// The token up to which `part` may be read.
    pub fn readable(&self, part: &Part) -> usize {
        let (mark, wanted) = (self.marks[part.layer], &part.tile.tokens);
        match (mark == self.tokens, part.streams) {
            (true, _) => wanted.end,
            (false, true) => mark.clamp(wanted.start, wanted.end),
            (false, false) => wanted.start,
        }
    }

    /// The bytes of `parts` that may be read. Which windows and pages are wanted is up to the pull, so
    /// the tables are checked for them here.
    pub fn ready_bytes(&self, parts: &[Part]) -> Result<u64> {
        let mut bytes = 0;
        let mut checked = None;
        for part in parts {
            let tokens = self.readable(part) - part.tile.tokens.start;
            bytes += (tokens * part.token_bytes()) as u64;
            let need = Some((part.tile.table, part.entries()));
            if tokens > 0 && !part.streams && need != checked {
                self.sequence.blocks.check_holds(part.tile.table, part.entries()).map_err(
                    |cause| {
                        let why =
                            format!("the offer lacks the window or pages asked for: its {cause}");
                        ErrorKind::TokenMismatch.because(why)
                    },
                )?;
                checked = need;
            }
        }
        Ok(bytes)
    }
}

/// What a pull or a renewal is told of an offer that has ended in this way.
pub fn refusal(end: OfferEnd) -> Error {
    end.refusal()
}
