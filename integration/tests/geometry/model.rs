//! A drawn model: what its layers keep, whatever the pools that hold them.

use std::ops::Range;

use fastrand::Rng;
use kvferry::DType;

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
}

#[derive(Debug, PartialEq)]
pub enum Keeps {
    All,
    Window(usize),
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

    /// A tensor-parallel size that fits the heads of every layer.
    pub fn draw_tp_size(&self, rng: &mut Rng) -> usize {
        let fits = |tp_size: &usize| {
            self.used_kinds().all(|kind| {
                kind.kv_heads.is_multiple_of(*tp_size) || tp_size.is_multiple_of(kind.kv_heads)
            })
        };
        let sizes: Vec<_> = [1, 1, 2, 2, 3, 3, 4, 6, 8, 12].into_iter().filter(fits).collect();
        pick(rng, &sizes)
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
        let keeps = match rng.usize(..if hybrid { 4 } else { 20 }) {
            0 => Keeps::Window(rng.usize(1..40)),
            1 => {
                let first = rng.usize(..3);
                let entries = first..first + rng.usize(1..=3);
                Keeps::Pages { entries, rows: rng.usize(1..=7), transposed: rng.bool() }
            }
            _ => Keeps::All,
        };
        Self { kv_heads, dtype, dims, keeps }
    }

    pub fn is_opaque(&self) -> bool {
        matches!(self.keeps, Keeps::Pages { .. })
    }

    /// The model's heads that a rank holds.
    pub fn heads(&self, tp_rank: usize, tp_size: usize) -> Range<usize> {
        let first = tp_rank * self.kv_heads / tp_size;
        first..first + (self.kv_heads / tp_size).max(1)
    }

    /// The first token that these layers need of a sequence of `tokens`.
    pub fn first_kept(&self, tokens: usize) -> usize {
        match self.keeps {
            Keeps::Window(window) => tokens.saturating_sub(window),
            _ => 0,
        }
    }
}
