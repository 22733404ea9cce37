//! Context parallelism: how the tokens of one sequence are divided among ranks.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::error::{Result, ensure};

/// What context-parallel ranks divide among themselves in one cache group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum CpDivides {
    /// Each rank holds some of the tokens. This is the default for attention.
    Tokens,
    /// Each holds all tokens, and the heads are divided among all `tp_size * cp_size` ranks.
    Heads,
    /// Each holds a whole copy. This is the default for states and circular buffers.
    Nothing,
}

/// How a pool's context-parallel ranks share a sequence. A rank's number in its
/// [`Shard`](super::Shard) is `tp_rank * size + cp_rank`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Context {
    pub size: u32,
    /// The consecutive tokens that a rank gets in its turn. With `None` each rank has one turn, and
    /// all but the last an equal share.
    pub interleave: Option<u32>,
}

impl Default for Context {
    fn default() -> Self {
        Self { size: 1, interleave: None }
    }
}

impl Context {
    pub fn is_parallel(self) -> bool {
        self.size > 1
    }

    /// Whether a token's place depends on the length of its sequence.
    pub fn is_split(self) -> bool {
        self.is_parallel() && self.interleave.is_none()
    }

    /// `ranks` counts those of both kinds.
    pub fn fits(self, ranks: u32) -> bool {
        self.size > 0 && ranks.is_multiple_of(self.size) && self.interleave != Some(0)
    }

    /// Whether a rank here can hold a token that a rank of `other` holds too.
    pub(super) fn meets(self, rank: u32, other: Self, other_rank: u32) -> bool {
        let common = num_integer::gcd(self.size, other.size);
        self.interleave.is_none()
            || self.interleave != other.interleave
            || rank % common == other_rank % common
    }
}

/// One rank, with a sequence of `tokens`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Seat {
    pub context: Context,
    /// Among the ranks of both kinds.
    pub rank: u32,
    pub tokens: usize,
}

impl Seat {
    /// Its share of a group that divides tokens.
    pub(super) fn share(self, tokens_per_entry: usize) -> Result<Share> {
        let Context { size, interleave } = self.context;
        if size == 1 {
            return Ok(Share::ALL);
        }
        let (rank, size) = ((self.rank % size) as usize, size as usize);
        let Some(interleave) = interleave.map(|tokens| tokens as usize) else {
            let turn = self.tokens.div_ceil(tokens_per_entry).div_ceil(size).max(1);
            return Ok(Share { rank, size, turn });
        };
        ensure!(
            interleave.is_multiple_of(tokens_per_entry),
            InvalidLayout,
            "context-parallel ranks take turns of {interleave} tokens, which cuts entries of \
             {tokens_per_entry} tokens apart; interleave by a multiple of that"
        );
        Ok(Share { rank, size, turn: interleave / tokens_per_entry })
    }
}

/// The entries of a sequence that one rank holds: `turn` of them in every `turn * size`. The rank
/// stores them in order, with no gaps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Share {
    rank: usize,
    size: usize,
    turn: usize,
}

impl Share {
    /// One turn that outlasts any sequence.
    pub const ALL: Self = Self { rank: 0, size: 1, turn: 1 << 40 };

    /// After this many entries the pattern repeats.
    pub fn period(self) -> usize {
        if self.size == 1 { 1 } else { self.turn * self.size }
    }

    /// How many of its entries come before `entry`. For one of its own, that is where it is stored.
    pub fn before(self, entry: usize) -> usize {
        let round = self.turn * self.size;
        entry / round * self.turn
            + (entry % round).saturating_sub(self.rank * self.turn).min(self.turn)
    }

    /// The first of its entries from `entry` on, to the end of that turn.
    pub fn run_from(self, entry: usize) -> Range<usize> {
        let turn = self.before(entry) / self.turn;
        let start = (turn * self.size + self.rank) * self.turn;
        start.max(entry)..start + self.turn
    }
}
