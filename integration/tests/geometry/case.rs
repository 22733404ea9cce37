//! A drawn request: a model, the ranks of both sides, and the order in which they make their calls.

use std::collections::VecDeque;
use std::ops::Range;

use fastrand::Rng;
use kvferry::Blocks;

use crate::model::{Keeps, Model, one_in, pick};
use crate::rank::{Need, Rank};

#[derive(Debug)]
pub struct Case {
    pub seed: u64,
    pub model: Model,
    /// The length that is offered.
    pub tokens: usize,
    /// The length that is pulled.
    pub taken: usize,
    pub prefill: Vec<Rank>,
    pub decode: Vec<Rank>,
    /// The prefix that each decode rank already has.
    pub skips: Vec<usize>,
    pub calls: Vec<Call>,
}

#[derive(Debug)]
pub enum Call {
    Offer {
        rank: usize,
        blocks: Blocks,
        ready: bool,
    },
    Advance {
        rank: usize,
        tokens: usize,
        layers: usize,
        tail: Blocks,
    },
    /// `tickets` are prefill ranks.
    Pull {
        rank: usize,
        tickets: Vec<usize>,
        tokens: Option<usize>,
    },
}

impl Case {
    /// A request of at most `longest` tokens, and fewer where a token is large.
    pub fn draw(seed: u64, longest: usize) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let model = Model::draw(rng);
        let tokens = rng.usize(1..=longest.min(longest * 1000 / model.token_elements()).max(2));
        let shorter = !model.has_pages() && one_in(rng, 4);
        let taken = if shorter { rng.usize(1..=tokens) } else { tokens };
        let source_tp = model.draw_tp_size(rng);
        let sink_tp = if model.has_pages() { source_tp } else { model.draw_tp_size(rng) };

        let mut prefill = Vec::new();
        for (tp_rank, layers) in draw_shards(rng, &model, source_tp) {
            let need = Need { tokens: 0..tokens, window_end: taken, all_pages: true };
            prefill.push(Rank::draw(rng, &model, (tp_rank, source_tp), layers, &need));
        }
        let (mut decode, mut skips, hits) = (Vec::new(), Vec::new(), rng.bool());
        for (tp_rank, layers) in draw_shards(rng, &model, sink_tp) {
            let any = rng.usize(..=taken);
            let skip = if hits { pick(rng, &[any, any, any, any / 16 * 16, taken]) } else { 0 };
            let need = Need { tokens: skip..taken, window_end: taken, all_pages: false };
            decode.push(Rank::draw(rng, &model, (tp_rank, sink_tp), layers, &need));
            skips.push(skip);
        }
        let mut case =
            Self { seed, model, tokens, taken, prefill, decode, skips, calls: Vec::new() };
        case.calls = case.draw_calls(rng);
        case
    }

    /// Each rank's calls stay in their order, and the ranks interleave freely.
    fn draw_calls(&self, rng: &mut Rng) -> Vec<Call> {
        let streamed = rng.bool();
        let mut ranks: Vec<VecDeque<_>> = Vec::new();
        for (rank, pool) in self.prefill.iter().enumerate() {
            ranks.push(match streamed {
                true => self.draw_stream(rng, rank),
                false => [Call::Offer { rank, blocks: pool.blocks(), ready: true }].into(),
            });
        }
        for rank in 0..self.decode.len() {
            let mut tickets: Vec<_> = (0..self.prefill.len()).collect();
            tickets.extend(one_in(rng, 4).then_some(0));
            rng.shuffle(&mut tickets);
            let tokens = (self.taken < self.tokens || rng.bool()).then_some(self.taken);
            ranks.push([Call::Pull { rank, tickets, tokens }].into());
        }
        let mut turns: Vec<_> =
            ranks.iter().enumerate().flat_map(|(rank, calls)| vec![rank; calls.len()]).collect();
        rng.shuffle(&mut turns);
        turns.into_iter().map(|rank| ranks[rank].pop_front().unwrap()).collect()
    }

    /// Watermarks in no order, with the tables growing only as far as each one needs.
    fn draw_stream(&self, rng: &mut Rng, rank: usize) -> VecDeque<Call> {
        let pool = &self.prefill[rank];
        let mut given = vec![0; pool.groups.len()];
        let mut grow = |tokens: usize| {
            Blocks::groups(pool.groups.iter().zip(&mut given).map(|(group, given)| {
                let needed = match self.model.kinds[group.kind].keeps {
                    _ if tokens == self.tokens => group.table.len(),
                    Keeps::Pages { .. } => 0,
                    _ => tokens.div_ceil(group.block_tokens),
                };
                let from = std::mem::replace(given, needed.max(*given));
                group.table[from..*given].to_vec()
            }))
        };
        let blocks = grow(pick(rng, &[0, 0, self.tokens]));
        let mut calls = VecDeque::from([Call::Offer { rank, blocks, ready: false }]);
        for left in (0..rng.usize(1..6)).rev() {
            let (tokens, layers) = match left {
                0 => (self.tokens, pool.layers.len()),
                _ if one_in(rng, 3) => (self.tokens, rng.usize(..pool.layers.len())),
                _ => (rng.usize(..self.tokens), rng.usize(..=pool.layers.len())),
            };
            calls.push_back(Call::Advance { rank, tokens, layers, tail: grow(tokens) });
        }
        calls
    }
}

/// The rank and layers of each pool of one side, whose pipeline stages are uneven.
fn draw_shards(rng: &mut Rng, model: &Model, tp_size: usize) -> Vec<(usize, Range<usize>)> {
    let (layers, staged) = (model.layers.len(), rng.bool());
    let cuts = (0..=layers).filter(|&at| at % layers == 0 || (staged && one_in(rng, 3)));
    let cuts: Vec<_> = cuts.collect();
    cuts.windows(2).flat_map(|cut| (0..tp_size).map(|rank| (rank, cut[0]..cut[1]))).collect()
}

/// Runs `check` on each drawn case, and names the seed of one that fails.
///
/// `KVFERRY_SEEDS=FIRST..END` replaces `seeds`, to replay a failure or to search further.
pub fn for_each(seeds: Range<u64>, longest: usize, mut check: impl FnMut(&Case)) {
    struct Blame(u64);
    impl Drop for Blame {
        fn drop(&mut self) {
            if std::thread::panicking() {
                eprintln!("replay with KVFERRY_SEEDS={}..{}", self.0, self.0 + 1);
            }
        }
    }
    let chosen = std::env::var("KVFERRY_SEEDS").ok().map(|text| {
        let (first, end) = text.split_once("..").expect("KVFERRY_SEEDS is FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    });
    for seed in chosen.unwrap_or(seeds) {
        let _blame = Blame(seed);
        check(&Case::draw(seed, longest));
    }
}
