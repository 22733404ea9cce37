//! A drawn request: a model, the ranks of both sides, and the order in which they make their calls.

use std::collections::VecDeque;
use std::ops::Range;

use fastrand::Rng;
use kvferry::Blocks;

use crate::model::{Keeps, Model, Seat, one_in, pick};
use crate::rank::{Need, Rank};

#[derive(Debug)]
pub struct Case {
    pub seed: u64,
    pub model: Model,
    /// Where each of the offers starts that make up the sequence. Each has ranks of its own.
    pub starts: Vec<usize>,
    /// Whether each has a fingerprint of its own too.
    pub own_fingerprints: bool,
    /// The length that is offered.
    pub tokens: usize,
    /// The length that is pulled.
    pub taken: usize,
    pub prefill: Vec<Rank>,
    /// The ranks of all readers.
    pub decode: Vec<Rank>,
    /// Which of `readers` each decode rank belongs to.
    pub reader_of: Vec<usize>,
    pub readers: Vec<Reader>,
    /// Every offer has it.
    pub attachment: Vec<u8>,
    pub calls: Vec<Call>,
}

#[derive(Debug)]
pub struct Reader {
    pub name: Option<String>,
    /// The model's layers that it never wants.
    pub skip_layers: Vec<u32>,
}

#[derive(Debug)]
pub enum Call {
    Offer {
        rank: usize,
        blocks: Blocks,
        ready: bool,
        attaches: bool,
    },
    Advance {
        rank: usize,
        tokens: usize,
        layers: usize,
        tail: Blocks,
        attaches: bool,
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
        let grain = model.grain();
        let mut starts = vec![if one_in(rng, 5) { rng.usize(..tokens) } else { 0 }];
        starts.extend((0..pick(rng, &[0, 0, 0, 0, 1, 2])).map(|_| rng.usize(..tokens)));
        starts.iter_mut().for_each(|start| *start -= *start % grain);
        starts.sort_unstable();
        starts.dedup();
        let shorter = rng.usize(..=tokens) / grain * grain;
        let stops = model.follows_tokens() && shorter > starts[0] && one_in(rng, 4);
        let taken = if stops { shorter } else { tokens };
        // Opaque pages go only between equal ranks.
        let common = model.has_pages().then(|| model.draw_seats(rng));
        let shards = |rng: &mut Rng| {
            let seats = common.clone().unwrap_or_else(|| model.draw_seats(rng));
            draw_shards(rng, &model, &seats)
        };

        let mut prefill = Vec::new();
        for (&start, &end) in starts.iter().zip(starts[1..].iter().chain([&tokens])) {
            let need = Need { tokens: start..end, window_end: taken.min(end), all_pages: true };
            for (seat, layers) in shards(rng) {
                prefill.push(Rank::draw(rng, &model, seat, layers, &need));
            }
        }
        let readers = draw_readers(rng, &model);
        let (mut decode, mut reader_of, hits) = (Vec::new(), Vec::new(), rng.bool());
        for reader in 0..readers.len() {
            for (seat, layers) in shards(rng) {
                let any = rng.usize(..=taken) / grain * grain;
                let round = any - any % (16 * grain);
                let skip = if hits { pick(rng, &[any, any, any, round, taken]) } else { 0 };
                let tokens = skip.max(starts[0])..taken;
                let need = Need { tokens, window_end: taken, all_pages: false };
                decode.push(Rank::draw(rng, &model, seat, layers, &need));
                reader_of.push(reader);
            }
        }
        let mut attachment = vec![0; pick(rng, &[0, 0, 0, 0, 0, 1, 100, 4096, 4097, 140_000])];
        rng.fill(&mut attachment);
        let (own_fingerprints, calls) = (rng.bool(), Vec::new());
        let mut case = Self {
            seed,
            model,
            starts,
            own_fingerprints,
            tokens,
            taken,
            prefill,
            decode,
            reader_of,
            readers,
            attachment,
            calls,
        };
        case.calls = case.draw_calls(rng);
        case
    }

    /// That of the offers which start at this token.
    pub fn fingerprint(&self, start: usize) -> Vec<u8> {
        format!("prompt {}", if self.own_fingerprints { start } else { 0 }).into()
    }

    /// What a pull gives.
    pub fn fingerprints(&self) -> Vec<Vec<u8>> {
        let starts = if self.own_fingerprints { &self.starts } else { &self.starts[..1] };
        starts.iter().map(|&start| self.fingerprint(start)).collect()
    }

    pub fn reader(&self, decode_rank: usize) -> &Reader {
        &self.readers[self.reader_of[decode_rank]]
    }

    pub fn attachment_if(&self, attaches: bool) -> Vec<u8> {
        if attaches { self.attachment.clone() } else { Vec::new() }
    }

    /// Each rank's calls stay in their order, and the ranks interleave freely.
    fn draw_calls(&self, rng: &mut Rng) -> Vec<Call> {
        let streamed = rng.bool();
        let mut ranks: Vec<VecDeque<_>> = Vec::new();
        for (rank, pool) in self.prefill.iter().enumerate() {
            ranks.push(match streamed {
                true => self.draw_stream(rng, rank),
                false => [Call::Offer { rank, blocks: pool.blocks(), ready: true, attaches: true }]
                    .into(),
            });
        }
        for rank in 0..self.decode.len() {
            let mut tickets: Vec<_> = (0..self.prefill.len()).collect();
            tickets.extend(one_in(rng, 4).then_some(0));
            rng.shuffle(&mut tickets);
            // A pull that puts offers together, or may need none of them, cannot ask for the length.
            let Rank { tokens: pulled, .. } = &self.decode[rank];
            let tells = self.taken < self.tokens
                || self.starts.len() > 1 && !self.finds_its_length(rank)
                || !self.reader(rank).skip_layers.is_empty()
                || pulled.is_empty() && !pulled.start.is_multiple_of(self.model.grain());
            let tokens = (tells || rng.bool()).then_some(self.taken);
            ranks.push([Call::Pull { rank, tickets, tokens }].into());
        }
        let mut turns: Vec<_> =
            ranks.iter().enumerate().flat_map(|(rank, calls)| vec![rank; calls.len()]).collect();
        rng.shuffle(&mut turns);
        turns.into_iter().map(|rank| ranks[rank].pop_front().unwrap()).collect()
    }

    fn finds_its_length(&self, rank: usize) -> bool {
        let Seat { cp_size, interleave, .. } = self.decode[rank].seat;
        self.model.used_kinds().all(|kind| kind.keeps == Keeps::All)
            && (cp_size == 1 || interleave.is_some())
    }

    /// Watermarks in no order, with the tables growing only as far as each one needs.
    fn draw_stream(&self, rng: &mut Rng, rank: usize) -> VecDeque<Call> {
        let pool = &self.prefill[rank];
        let all = pool.tokens.end;
        let mut given = vec![0; pool.groups.len()];
        let mut grow = |tokens: usize| {
            Blocks::groups(pool.groups.iter().zip(&mut given).map(|(group, given)| {
                let kind = &self.model.kinds[group.kind];
                let begun = kind.entries(pool.seat, all).filter(|it| it * kind.per_entry < tokens);
                let needed = match kind.follows_tokens() {
                    _ if tokens == all => group.table.len(),
                    true => begun.count().div_ceil(group.block_tokens),
                    false => 0,
                };
                let from = std::mem::replace(given, needed.max(*given));
                group.table[from..*given].to_vec()
            }))
        };
        let blocks = grow(pick(rng, &[0, 0, all]));
        // Only a named reader that reaches the end is sure to wait for the last step.
        let late = self.readers[0].name.is_some() && self.taken == self.tokens && rng.bool();
        let mut calls =
            VecDeque::from([Call::Offer { rank, blocks, ready: false, attaches: !late }]);
        for left in (0..rng.usize(1..6)).rev() {
            let (tokens, layers) = match left {
                0 => (all, pool.layers.len()),
                _ if one_in(rng, 3) => (all, rng.usize(..pool.layers.len())),
                _ => (rng.usize(..all), rng.usize(..=pool.layers.len())),
            };
            calls.push_back(Call::Advance {
                rank,
                tokens,
                layers,
                tail: grow(tokens),
                attaches: late && left == 0,
            });
        }
        calls
    }
}

fn draw_readers(rng: &mut Rng, model: &Model) -> Vec<Reader> {
    let count = pick(rng, &[1, 1, 1, 1, 2]);
    let named = count > 1 || one_in(rng, 3);
    let reader = |index| {
        let picky = one_in(rng, 6);
        let skip_layers = (0..model.layers.len() as u32).filter(|_| picky && one_in(rng, 3));
        Reader {
            name: named.then(|| format!("reader {index}")),
            skip_layers: skip_layers.collect(),
        }
    };
    (0..count).map(reader).collect()
}

/// The seat and layers of each pool of one engine, whose pipeline stages are uneven.
fn draw_shards(rng: &mut Rng, model: &Model, seats: &[Seat]) -> Vec<(Seat, Range<usize>)> {
    let (layers, staged) = (model.layers.len(), rng.bool());
    let cuts = (0..=layers).filter(|&at| at % layers == 0 || (staged && one_in(rng, 3)));
    let cuts: Vec<_> = cuts.collect();
    cuts.windows(2).flat_map(|cut| seats.iter().map(|&seat| (seat, cut[0]..cut[1]))).collect()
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
