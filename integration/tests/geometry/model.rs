//! A drawn model: what its layers keep, whatever the pools that hold them.

use std::ops::Range;

use fastrand::Rng;
use kvferry::{CpDivides, DType};

#[derive(Debug)]
pub struct Model {
    pub kinds: Vec<Kind>,
    /// The kind of each layer.
    pub layers: Vec<usize>,
}

/// Layers of one shape.
#[derive(Debug)]
pub struct Kind {
    pub kv_heads: usize,
    pub dtype: DType,
    /// The head size of each plane.
    pub dims: Vec<usize>,
    pub keeps: Keeps,
    /// The tokens that share an entry.
    pub per_entry: usize,
    pub replicated: bool,
    /// `None` for the default.
    pub cp_divides: Option<CpDivides>,
}

/// One rank's place among those of its engine.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Seat {
    pub tp_rank: usize,
    pub tp_size: usize,
    pub cp_rank: usize,
    pub cp_size: usize,
    /// The tokens of a context-parallel rank's turn, or `None` if the ranks split the sequence.
    pub interleave: Option<usize>,
}

#[derive(Debug, PartialEq)]
pub enum Keeps {
    All,
    Window(usize),
    /// With its window. Each pool has a length of its own.
    Circular(usize),
    /// With its rows.
    State(usize),
    /// Opaque state in these entries of the table. A page is `[2, rows, dim]`, either way round.
    Pages {
        entries: Range<usize>,
        rows: usize,
        transposed: bool,
    },
}

/// One of `choices`. Repeat one to make it likelier.
pub fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

/// True once in `times`.
pub fn one_in(rng: &mut Rng, times: usize) -> bool {
    rng.usize(..times) == 0
}

impl Model {
    pub fn draw(rng: &mut Rng) -> Self {
        let kinds = pick(rng, &[1, 1, 2, 3]);
        let kv_heads = pick(rng, &[1, 2, 3, 4, 6, 6, 8, 12]);
        Self {
            kinds: (0..kinds).map(|_| Kind::draw(rng, kv_heads, kinds > 1)).collect(),
            layers: (0..rng.usize(1..=7)).map(|_| rng.usize(..kinds)).collect(),
        }
    }

    pub fn kind(&self, layer: usize) -> &Kind {
        &self.kinds[self.layers[layer]]
    }

    /// The kinds that some layer has.
    pub fn used_kinds(&self) -> impl Iterator<Item = &Kind> {
        (0..self.layers.len()).map(|layer| self.kind(layer))
    }

    pub fn has_pages(&self) -> bool {
        self.used_kinds().any(Kind::is_opaque)
    }

    /// Whether a pull can stop before the end of its offer.
    pub fn follows_tokens(&self) -> bool {
        self.used_kinds().all(Kind::follows_tokens)
    }

    /// No entry straddles a multiple of this many tokens.
    pub fn grain(&self) -> usize {
        let whole = |grain: &usize| self.kinds.iter().all(|it| grain.is_multiple_of(it.per_entry));
        (1..).find(whole).unwrap()
    }

    /// The ranks of one pipeline stage, in sizes that fit the heads of every layer.
    pub fn draw_seats(&self, rng: &mut Rng) -> Vec<Seat> {
        let interleave = (!one_in(rng, 3)).then(|| self.grain() * pick(rng, &[1, 1, 2, 3, 16]));
        loop {
            let tp_size = pick(rng, &[1, 1, 2, 2, 3, 3, 4, 6, 8, 12]);
            let cp_size = if tp_size <= 3 { pick(rng, &[1, 1, 1, 1, 2, 2, 3, 4]) } else { 1 };
            let seat = |rank| {
                let (tp_rank, cp_rank) = (rank / cp_size, rank % cp_size);
                Seat { tp_rank, tp_size, cp_rank, cp_size, interleave }
            };
            let fits = |kind: &Kind| {
                let (_, ranks) = kind.head_holder(seat(0));
                kind.kv_heads.is_multiple_of(ranks) || ranks.is_multiple_of(kind.kv_heads)
            };
            if self.used_kinds().all(fits) {
                return (0..tp_size * cp_size).map(seat).collect();
            }
        }
    }

    /// The elements that one token adds to all layers.
    pub fn token_elements(&self) -> usize {
        self.used_kinds().map(|kind| kind.kv_heads * kind.dims.iter().sum::<usize>()).sum()
    }
}

impl Kind {
    fn draw(rng: &mut Rng, kv_heads: usize, hybrid: bool) -> Self {
        use DType::*;
        let other = Other { code: 1, size: pick(rng, &[3, 6, 16]) };
        let dtype = pick(rng, &[BF16, BF16, F16, F8E4M3, U8, F32, F64, other]);
        let dim = match rng.usize(..40) {
            // The heads of one token then no longer fit the smallest slot together.
            0 => 24_000 / dtype.size(),
            1..10 => pick(rng, &[32, 64, 128]),
            _ => rng.usize(1..=20),
        };
        let (kv_heads, dims) = match rng.usize(..10) {
            0 | 1 => (1, vec![dim]),
            2 => (kv_heads, vec![dim, rng.usize(1..=dim)]),
            3 => (pick(rng, &[1, 2, 4, 6]), vec![dim, dim, 1]),
            _ => (kv_heads, vec![dim, dim]),
        };
        let keeps = match rng.usize(..if hybrid { 8 } else { 30 }) {
            0 => Keeps::Window(rng.usize(1..40)),
            1 => {
                let first = rng.usize(..3);
                let entries = first..first + rng.usize(1..=3);
                Keeps::Pages { entries, rows: rng.usize(1..=7), transposed: rng.bool() }
            }
            2 => Keeps::Circular(rng.usize(1..20)),
            3 => Keeps::State(rng.usize(1..=if dim > 128 { 2 } else { 9 })),
            _ => Keeps::All,
        };
        let (per_entry, replicated, cp_divides) = (1, false, None);
        let mut kind = Self { kv_heads, dtype, dims, keeps, per_entry, replicated, cp_divides };
        if kind.follows_tokens() && one_in(rng, 4) {
            kind.per_entry = pick(rng, &[2, 3, 4, 4, 8]);
        }
        if !kind.is_opaque() {
            kind.replicated = one_in(rng, 8);
            kind.cp_divides =
                one_in(rng, 4).then(|| pick(rng, &[CpDivides::Heads, CpDivides::Nothing]));
        }
        kind
    }

    pub fn follows_tokens(&self) -> bool {
        matches!(self.keeps, Keeps::All | Keeps::Window(_))
    }

    pub fn is_opaque(&self) -> bool {
        matches!(self.keeps, Keeps::Pages { .. })
    }

    /// A rank's number among those that divide the heads, and how many those are.
    pub fn head_holder(&self, seat: Seat) -> (usize, usize) {
        match self.cp_divides {
            _ if self.replicated => (0, 1),
            Some(CpDivides::Heads) => {
                (seat.tp_rank * seat.cp_size + seat.cp_rank, seat.tp_size * seat.cp_size)
            }
            _ => (seat.tp_rank, seat.tp_size),
        }
    }

    /// The model's heads that a rank holds.
    pub fn heads(&self, seat: Seat) -> Range<usize> {
        let (rank, ranks) = self.head_holder(seat);
        let first = rank * self.kv_heads / ranks;
        first..first + (self.kv_heads / ranks).max(1)
    }

    /// The entries of a sequence of `tokens` that a rank holds, in the order in which it stores them.
    pub fn entries(&self, seat: Seat, tokens: usize) -> impl Iterator<Item = usize> + use<> {
        let entries = tokens.div_ceil(self.per_entry);
        let turn = seat.interleave.map_or(entries.div_ceil(seat.cp_size), |it| it / self.per_entry);
        let divided = self.follows_tokens() && self.cp_divides.is_none();
        (0..entries).filter(move |entry| !divided || entry / turn % seat.cp_size == seat.cp_rank)
    }

    /// The first token that these layers need of a sequence of `tokens`.
    pub fn first_kept(&self, tokens: usize) -> usize {
        match self.keeps {
            Keeps::Window(window) | Keeps::Circular(window) => tokens.saturating_sub(window),
            _ => 0,
        }
    }
}
