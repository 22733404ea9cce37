//! Small pools made by hand, on the relay.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use kvferry::{DType, ErrorKind, Group, Key, OfferEnd, PoolOptions, PullStats, Result};
use kvferry_core::engine::{Event, NewOffer, NewPull, OfferId};

use crate::reference::{Memory, Storage};
use crate::relay::{Relay, new_offer, new_pull};

/// The sequence that [`Scene::offer`] offers, and where [`Scene::pull_of`] puts it.
pub const TOKENS: usize = 10;
pub const BLOCKS: [u32; 3] = [5, 0, 2];

/// A pool of 8 blocks of 4 tokens. The default is a whole model of 4 layers and 4 heads.
#[derive(Clone)]
pub struct Shape {
    pub layers: Range<u32>,
    pub total_layers: u32,
    pub kv_heads: u32,
    pub tp_rank: u32,
    pub tp_size: u32,
    pub planes: usize,
    pub dtype: DType,
    pub dim: usize,
    pub groups: Option<Vec<Group>>,
    /// Whether the last two layers lie over the first two.
    pub overlaid: bool,
    pub read_only: bool,
    /// The rank and number of context-parallel ranks, and the tokens of their turns.
    pub context: (u32, u32, u32),
}

impl Default for Shape {
    fn default() -> Self {
        Self {
            layers: 0..4,
            total_layers: 4,
            kv_heads: 4,
            tp_rank: 0,
            tp_size: 1,
            planes: 2,
            dtype: DType::BF16,
            dim: 8,
            groups: None,
            overlaid: false,
            read_only: false,
            context: (0, 1, 1),
        }
    }
}

impl Shape {
    pub fn rank(self, tp_rank: u32, tp_size: u32) -> Self {
        Self { tp_rank, tp_size, ..self }
    }

    /// Full attention in the first two layers, and what `second` makes of the other two.
    pub fn hybrid(second: impl FnOnce(Group) -> Group) -> Self {
        Self { groups: Some(vec![Group::new(0..2), second(Group::new(2..4))]), ..Self::default() }
    }
}

pub struct Scene {
    pub relay: Relay,
    pub key: Key,
    /// Each pool's memory, and what it held at first.
    memories: Vec<(Storage, Vec<u8>)>,
}

impl Scene {
    /// One worker for each shape, numbered in order.
    pub fn new(shapes: impl IntoIterator<Item = Shape>) -> Self {
        Self::on(Relay::new(0, 256, false), shapes)
    }

    /// Worker 0 offers and worker 1 has not pulled yet.
    pub fn offered() -> (Self, OfferId) {
        let mut scene = Self::new([Shape::default(), Shape::default()]);
        let offer = scene.offer(0);
        (scene, offer)
    }

    pub fn on(relay: Relay, shapes: impl IntoIterator<Item = Shape>) -> Self {
        let mut scene = Self { relay, key: Key::new("request"), memories: Vec::new() };
        shapes.into_iter().for_each(|shape| _ = scene.add(shape).unwrap());
        scene
    }

    pub fn add(&mut self, shape: Shape) -> Result<usize> {
        let Shape { layers, tp_rank, tp_size, kv_heads, planes, dtype, .. } = shape;
        let extents = [8, (kv_heads / tp_size).max(1) as usize, 4, shape.dim];
        let plane_bytes = extents.iter().product::<usize>() * dtype.size();
        let mut noise = vec![0; layers.len() * planes * plane_bytes];
        Rng::with_seed(self.memories.len() as u64).fill(&mut noise);
        let storage = Storage::new(Memory::Host, &noise);
        let region = if shape.read_only { storage.region().read_only() } else { storage.region() };
        let layer = |layer: usize| {
            let first = if shape.overlaid { layer % 2 } else { layer } * planes;
            let plane = |plane| region.plane(plane * plane_bytes, dtype, extents).unwrap();
            (first..first + planes).map(plane).collect()
        };
        let options = PoolOptions::default().kv_heads(kv_heads).tp_rank(tp_rank).tp_size(tp_size);
        let options = options.first_layer(layers.start).total_layers(shape.total_layers);
        let options = shape.groups.into_iter().fold(options, PoolOptions::groups);
        let planes = (0..layers.len()).map(layer).collect();
        let (cp_rank, cp_size, turn) = shape.context;
        let options = options.cp_interleaved(cp_rank, cp_size, turn);
        let worker = self.relay.register(planes, &options, vec![storage.clone()])?;
        self.memories.push((storage, noise));
        Ok(worker)
    }

    pub fn offer(&mut self, worker: usize) -> OfferId {
        self.relay.offer(worker, new_offer(self.key, BLOCKS, TOKENS)).unwrap()
    }

    pub fn pull_of(&self, sources: &[usize]) -> NewPull {
        new_pull(self.relay.tickets(sources, self.key), BLOCKS)
    }

    /// Worker 0's offer, as `change` makes it.
    pub fn offer_with(&mut self, change: impl FnOnce(&mut NewOffer)) -> Result<OfferId> {
        let mut offer = new_offer(self.key, BLOCKS, TOKENS);
        change(&mut offer);
        self.relay.offer(0, offer)
    }

    /// A pull of worker 0's offer by a named reader.
    pub fn pull_as(&self, reader: &str) -> NewPull {
        NewPull { reader: Some(reader.into()), ..self.pull_of(&[0]) }
    }

    /// Runs a pull as far as it goes with no time passing, by which it must have ended.
    pub fn pull(&mut self, worker: usize, pull: NewPull) -> Result<PullStats> {
        self.relay.pull(worker, pull)?;
        self.pull_ending(Duration::ZERO).expect("the pull has ended")
    }

    /// How the next pull ended, if one does once `time` has passed.
    pub fn pull_ending(&mut self, time: Duration) -> Option<Result<PullStats>> {
        self.relay.settle_after(time);
        let events = &mut self.relay.events;
        let at = events.iter().position(|(_, event)| matches!(event, Event::PullEnded(..)))?;
        let Some((_, Event::PullEnded(_, outcome))) = events.remove(at) else { unreachable!() };
        Some(outcome)
    }

    /// How each offer that has ended did, by worker.
    pub fn offer_endings(&mut self) -> Vec<(usize, OfferEnd)> {
        self.relay.settle_after(Duration::ZERO);
        let endings = self.relay.events.iter().filter_map(|(worker, event)| match event {
            Event::OfferEnded(_, end) => Some((*worker, *end)),
            _ => None,
        });
        let mut endings: Vec<_> = endings.collect();
        endings.sort_by_key(|(worker, _)| *worker);
        endings
    }

    pub fn memory(&self, worker: usize) -> Vec<u8> {
        let (storage, noise) = &self.memories[worker];
        storage.read(0, noise.len())
    }

    pub fn is_untouched(&self, worker: usize) -> bool {
        self.memory(worker) == self.memories[worker].1
    }

    /// Checks that the last worker's pull is refused at once, and writes and holds nothing.
    #[track_caller]
    pub fn assert_refused(&mut self, pull: NewPull, kind: ErrorKind, words: &str) {
        let sink = self.memories.len() - 1;
        assert_names(self.pull(sink, pull), kind, words);
        assert!((0..=sink).all(|worker| self.is_untouched(worker)), "a refused pull wrote");
        assert_eq!(self.relay.workers[sink].engine.holding().pulls, 0);
    }
}

/// Checks that `outcome` is an error of `kind` whose message has `words`.
#[track_caller]
pub fn assert_names<T: std::fmt::Debug>(outcome: Result<T>, kind: ErrorKind, words: &str) {
    let error = outcome.expect_err(words);
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}
