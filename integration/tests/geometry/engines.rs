//! Drawn cases through the library's engines, joined by the relay.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use kvferry::{Key, OfferEnd, Path};
use kvferry_core::engine::{Event, Mark, NewOffer, NewPull};
use kvferry_core::limits;
use kvferry_core::wire::local::Holding;

use crate::case::{self, Call, Case};
use crate::model::{Keeps, one_in, pick};
use crate::reference::{self, Cache, Memory};
use crate::relay::{Relay, new_offer, new_pull};

const SEEDS: std::ops::Range<u64> = 0..800;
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
                Call::Offer { rank, ref blocks, ready } => {
                    if ready {
                        self.prefill[rank].compute(case.tokens, case.prefill[rank].layers.len());
                    }
                    let offer = new_offer(key, blocks.clone(), case.tokens);
                    let id = self.relay.offer(rank, NewOffer { complete: ready, ..offer });
                    offers.insert(rank, id.unwrap());
                }
                Call::Advance { rank, tokens, layers, ref tail } => {
                    self.prefill[rank].compute(tokens, layers);
                    self.relay.advance(rank, offers[&rank], Mark { tokens, layers }, tail).unwrap();
                }
                Call::Pull { rank, ref tickets, tokens } => {
                    let pull =
                        new_pull(self.relay.tickets(tickets, key), case.decode[rank].blocks());
                    let pull = NewPull { tokens, skip_tokens: case.skips[rank], ..pull };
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
                assert_eq!(self.paths.len(), self.decode.len(), "an offer ended before a pull");
                self.ended_offers += 1;
                return;
            }
            Event::PullAdvanced(_, stats) => (stats, false),
            Event::PullEnded(_, stats) => (stats.unwrap(), true),
        };
        let rank = worker - self.prefill.len();
        let (cache, before) = (&self.decode[rank], self.in_place[rank]);
        assert!(stats.layers > before);
        cache.assert_pulled(before..stats.layers);
        self.in_place[rank] = stats.layers;
        if ended {
            let expected = (cache.expected_bytes, self.case.taken, cache.rank.layers.len());
            assert_eq!((stats.bytes, stats.tokens, stats.layers), expected);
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
    let Case { model, prefill, decode, skips, calls, tokens, taken, .. } = case;
    let (from, to) = (prefill[0].tp_size, decode[0].tp_size);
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
        ("a pull before its offer", vec![matches!(calls[0], Call::Pull { .. })]),
    ]);
    for name in crate::rank::LAYOUTS.map(|(name, _)| name).into_iter().chain(["shuffled"]) {
        features.insert(name, groups().map(|group| group.layout == name).collect());
    }
    features
}
