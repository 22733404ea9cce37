//! Drawn cases through the library's engines, joined by the relay.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use fastrand::Rng;
use kvferry::{CpDivides, Key, OfferEnd, Path};
use kvferry_core::engine::{Event, NewOffer, NewPull, Step};
use kvferry_core::limits;
use kvferry_core::wire::local::Holding;
use kvferry_core::wire::ticket::Ticket;

use crate::case::{self, Call, Case};
use crate::model::{Keeps, Seat, one_in, pick};
use crate::reference::{self, Cache, Memory};
use crate::relay::{Relay, new_offer, new_pull};

const SEEDS: Range<u64> = 0..1000;
const LONGEST: usize = 100;

#[test]
fn any_geometry_reaches_any_other_and_no_other_byte_changes() {
    case::for_each(SEEDS, LONGEST, |case| {
        assert!(!Run::play(case, false).contains(&Path::Direct));
    });
}

#[test]
fn the_direct_paths_runs_bring_the_same_bytes() {
    let mut direct = 0;
    case::for_each(0..200, LONGEST, |case| {
        direct += usize::from(Run::play(case, true).contains(&Path::Direct));
    });
    assert!(direct > 0, "no pull took the direct path");
}

/// The relay's workers are the prefill ranks and then the decode ranks.
struct Run<'a> {
    case: &'a Case,
    relay: Relay,
    prefill: Vec<Cache<'a>>,
    decode: Vec<Cache<'a>>,
    /// The layers that each decode rank was told are in place.
    in_place: Vec<usize>,
    /// The path of each pull that has ended.
    paths: Vec<Path>,
    ended_offers: usize,
}

impl<'a> Run<'a> {
    /// Plays a case, checks it, and returns the paths that its pulls took.
    fn play(case: &'a Case, direct: bool) -> Vec<Path> {
        let rng = &mut Rng::with_seed(case.seed ^ u64::MAX >> 1);
        let [prefill, decode] = reference::caches(case, || Memory::Host);
        let mut relay = Relay::new(rng.u64(..), draw_capacity(rng, case), direct);
        for cache in prefill.iter().chain(&decode) {
            let options = cache.rank.options(&case.model);
            relay.register(cache.planes(), &options, cache.shared()).unwrap();
        }
        let (in_place, paths) = (vec![0; decode.len()], Vec::new());
        let mut run = Self { case, relay, prefill, decode, in_place, paths, ended_offers: 0 };
        run.make_calls(rng);

        let Self { relay, prefill, decode, paths, .. } = &run;
        assert_eq!((run.ended_offers, paths.len()), (prefill.len(), decode.len()), "not all ended");
        prefill.iter().chain(decode).for_each(Cache::assert_right);
        for (cache, worker) in decode.iter().zip(&relay.workers[prefill.len()..]) {
            assert_eq!(worker.received, cache.expected_bytes, "a byte was sent twice");
        }
        assert!(relay.workers.iter().all(|worker| worker.engine.holding() == Holding::default()));
        run.paths
    }

    fn make_calls(&mut self, rng: &mut Rng) {
        let (case, key, mut offers) = (self.case, Key::new("request"), BTreeMap::new());
        for call in &case.calls {
            match *call {
                Call::Offer { rank, ref blocks, ready, attaches } => {
                    let Range { start, end } = case.prefill[rank].tokens;
                    if ready {
                        self.prefill[rank].compute(end, case.prefill[rank].layers.len());
                    }
                    let offer = NewOffer {
                        first_token: start,
                        fingerprint: case.fingerprint(start),
                        complete: ready,
                        readers: Some(case.readers.len()),
                        attachment: case.attachment_if(attaches),
                        ..new_offer(key, blocks.clone(), end)
                    };
                    offers.insert(rank, self.relay.offer(rank, offer).unwrap());
                }
                Call::Advance { rank, tokens, layers, ref tail, attaches } => {
                    self.prefill[rank].compute(tokens, layers);
                    let (tokens, layers, tail) = (Some(tokens), Some(layers), Some(tail.clone()));
                    let step =
                        Step { tokens, layers, tail, attachment: case.attachment_if(attaches) };
                    self.relay.advance(rank, offers[&rank], step).unwrap();
                }
                Call::Pull { rank, ref tickets, tokens } => {
                    let ticket = |&it: &usize| {
                        self.relay.ticket_from(it, key, case.prefill[it].tokens.start)
                    };
                    let tickets = Ticket::parse_all(tickets.iter().map(ticket)).unwrap();
                    let mut later_fingerprints = case.fingerprints();
                    let pull = NewPull {
                        tokens,
                        skip_tokens: case.decode[rank].tokens.start,
                        fingerprint: later_fingerprints.remove(0),
                        later_fingerprints,
                        reader: case.reader(rank).name.clone(),
                        skip_layers: case.reader(rank).skip_layers.clone(),
                        ..new_pull(tickets, case.decode[rank].blocks())
                    };
                    self.relay.pull(case.prefill.len() + rank, pull).unwrap();
                }
            }
            self.run_for(if one_in(rng, 3) { usize::MAX } else { rng.usize(..20) });
        }
        self.run_for(usize::MAX);
    }

    fn run_for(&mut self, steps: usize) {
        for _ in 0..steps {
            if !self.relay.step() {
                return assert_eq!(self.relay.slots_in_use(), 0, "a waiting pull holds a slot");
            }
            if let Some((worker, event)) = self.relay.events.pop_front() {
                self.check(worker, event);
            }
        }
    }

    fn check(&mut self, worker: usize, event: Event) {
        let (stats, ended) = match event {
            Event::OfferEnded(_, end) => {
                assert_eq!(end, OfferEnd::Released);
                for (rank, pool) in self.case.decode.iter().enumerate() {
                    let skipped = &self.case.reader(rank).skip_layers;
                    let idle = pool.layers.clone().all(|layer| skipped.contains(&(layer as u32)));
                    let done = self.in_place[rank] == pool.layers.len();
                    assert!(done || idle, "an offer ended before a pull");
                }
                self.ended_offers += 1;
                return;
            }
            Event::PullAdvanced(_, stats) => (stats, false),
            Event::PullEnded(_, stats) => (stats.unwrap(), true),
            Event::PullsWait(..) => unreachable!("nothing watches"),
        };
        let rank = worker - self.prefill.len();
        let (cache, before) = (&self.decode[rank], self.in_place[rank]);
        assert!(stats.layers > before);
        cache.assert_pulled(before..stats.layers);
        self.in_place[rank] = stats.layers;
        if ended {
            let expected = (cache.expected_bytes, self.case.taken, cache.rank.layers.len());
            assert_eq!((stats.bytes, stats.tokens, stats.layers), expected);
            assert!(stats.attachment == self.case.attachment_if(stats.sources > 0));
            self.paths.push(stats.path);
        }
    }
}

/// From slots that hold a single token to slots that hold everything.
fn draw_capacity(rng: &mut Rng, case: &Case) -> usize {
    let tokens = case.model.used_kinds().map(|kind| {
        let rows =
            if let Keeps::Pages { rows, .. } = kind.keeps { 2 * rows } else { kind.kv_heads };
        rows * kind.dims.iter().max().unwrap() * kind.dtype.size()
    });
    let token = tokens.max().unwrap().min(limits::SMALLEST_SLOT_BYTES);
    token + pick(rng, &[0, 1, 100, 1000, 5000, 30_000])
}

/// A generator that stopped drawing something would pass every other test.
#[test]
fn the_drawn_cases_reach_every_feature() {
    let mut counts = BTreeMap::new();
    for seed in SEEDS {
        let features: BTreeMap<_, Vec<_>> = features(&Case::draw(seed, LONGEST));
        for (name, drawn) in features {
            *counts.entry(name).or_insert(0) += usize::from(drawn.contains(&true));
        }
    }
    assert!(counts.values().all(|&cases| cases >= 3), "{counts:#?}");
}

fn features(case: &Case) -> BTreeMap<&'static str, Vec<bool>> {
    let Case { model, prefill, decode, calls, tokens, taken, starts, readers, .. } = case;
    let skips: Vec<_> = decode.iter().map(|rank| rank.tokens.start).collect();
    let (source, sink) = (prefill[0].seat, decode[0].seat);
    let (from, to) = (source.tp_size, sink.tp_size);
    let splits = |seat: Seat| seat.cp_size > 1 && seat.interleave.is_none();
    let interleaves = |seat: Seat| seat.cp_size > 1 && seat.interleave.is_some();
    let attaches_late = |call: &Call| matches!(call, Call::Advance { attaches: true, .. });
    let kinds = |has: &dyn Fn(&crate::model::Kind) -> bool| model.used_kinds().map(has).collect();
    let groups = || decode.iter().flat_map(|rank| &rank.groups);
    let cuts = |ranks: &[crate::rank::Rank]| -> BTreeSet<_> {
        ranks.iter().map(|rank| rank.layers.start).filter(|&first| first > 0).collect()
    };
    let mut features = BTreeMap::from([
        ("sizes that do not divide", vec![from % to != 0 && to % from != 0]),
        ("replicas on both sides", kinds(&|kind| kind.kv_heads < from.min(to) && from != to)),
        ("uneven stages", vec![cuts(prefill).difference(&cuts(decode)).count() > 1]),
        ("a latent", kinds(&|kind| kind.dims.len() == 1 && from > 1)),
        ("an odd element", kinds(&|kind| kind.dtype.size() == 3)),
        ("huge heads", kinds(&|kind| kind.dims[0] > 1000 && kind.kv_heads > 2 * from.max(to))),
        ("a window", kinds(&|kind| kind.first_kept(*taken) > 0)),
        ("opaque pages", vec![model.has_pages() && from > 1]),
        ("overlaid groups", decode.iter().map(|rank| rank.overlaid).collect()),
        ("an empty group", groups().map(|group| group.layers.is_empty()).collect()),
        ("holes", groups().map(|group| group.table.contains(&None)).collect()),
        ("a partial block", groups().map(|group| taken % group.block_tokens != 0).collect()),
        ("a shorter pull", vec![taken < tokens]),
        ("an unaligned prefix", skips.iter().map(|skip| skip % 2 == 1 && skip < taken).collect()),
        ("a full prefix", skips.iter().map(|skip| skip == taken).collect()),
        ("streaming", calls.iter().map(|call| matches!(call, Call::Advance { .. })).collect()),
        ("a compressed cache's last entry", kinds(&|kind| taken % kind.per_entry != 0)),
        ("a compressed window", kinds(&|kind| kind.per_entry > 1 && kind.first_kept(*taken) > 0)),
        (
            "a buffer that has wrapped",
            groups()
                .map(|it| {
                    (2..*taken).contains(&it.capacity)
                        && matches!(model.kinds[it.kind].keeps, Keeps::Circular(_))
                })
                .collect(),
        ),
        (
            "a state resharded",
            kinds(&|kind| matches!(kind.keeps, Keeps::State(_)) && from != to && kind.kv_heads > 1),
        ),
        ("replicated heads", kinds(&|kind| kind.replicated && kind.kv_heads > 1 && from != to)),
        (
            "unlike turns",
            vec![interleaves(source) && interleaves(sink) && source.interleave != sink.interleave],
        ),
        ("from split to interleaved", vec![splits(source) && interleaves(sink)]),
        ("from interleaved to split", vec![interleaves(source) && splits(sink)]),
        (
            "split at two lengths",
            vec![splits(source) && splits(sink) && prefill[0].tokens.end != *taken],
        ),
        (
            "heads among context ranks",
            kinds(&|kind| {
                kind.cp_divides == Some(CpDivides::Heads) && source.cp_size != sink.cp_size
            }),
        ),
        ("a later start", vec![starts[0] > 0]),
        ("three offers", vec![starts.len() == 3 && skips[0] < starts[1]]),
        ("a state after several offers", vec![starts.len() > 1 && !model.follows_tokens()]),
        ("two readers", vec![readers.len() > 1]),
        ("unwanted layers", readers.iter().map(|reader| !reader.skip_layers.is_empty()).collect()),
        (
            "a long attachment, late",
            vec![case.attachment.len() > 5000 && calls.iter().any(attaches_late)],
        ),
        ("a pull before its offer", vec![matches!(calls[0], Call::Pull { .. })]),
    ]);
    for name in crate::rank::LAYOUTS.map(|(name, _)| name).into_iter().chain(["shuffled"]) {
        features.insert(name, groups().map(|group| group.layout == name).collect());
    }
    features
}
