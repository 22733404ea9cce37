//! Legs that wait to learn how they will travel: for their link to come up, or for their channel.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Instant;

use kvferry::Error;
use kvferry_core::wire::local::{Open, ToWorker};
use kvferry_core::wire::{LegId, PoolId};

use crate::protocol::context::Context;
use crate::protocol::ids::{LinkId, WorkerId};

/// A worker's request to open a leg.
#[derive(Clone, Debug)]
pub(crate) struct LegRequest {
    pub worker: WorkerId,
    /// The worker's name for the leg.
    pub leg: LegId,
    /// The pulling pool.
    pub pool: PoolId,
    pub agent: SocketAddr,
    pub open: Open,
    pub began: Instant,
    /// Whether it has been made a second time already, as it is after its source has restarted.
    pub repeated: bool,
}

impl LegRequest {
    pub fn fail(&self, link: Option<LinkId>, error: &Error, cx: &mut Context) {
        cx.failed(link, error);
        cx.tell_worker(self.worker, ToWorker::Failed { leg: self.leg, error: error.clone() });
    }
}

#[derive(Debug, Default)]
pub(crate) struct Waiting {
    queues: BTreeMap<LinkId, Queue>,
    /// Where each worker's legs are: in which link's queue, and at which place.
    places: BTreeMap<WorkerId, BTreeMap<LegId, (LinkId, u64)>>,
    /// Links on which something has changed, so that their legs are worth another look.
    changed: BTreeSet<LinkId>,
    last_place: u64,
}

#[derive(Debug, Default)]
struct Queue {
    /// In order of arrival.
    requests: BTreeMap<u64, LegRequest>,
    bytes: usize,
}

impl Waiting {
    pub fn count(&self) -> usize {
        self.places.values().map(BTreeMap::len).sum()
    }

    pub fn count_of(&self, worker: WorkerId) -> usize {
        self.places.get(&worker).map_or(0, BTreeMap::len)
    }

    /// The size of the requests that wait for the link.
    pub fn bytes(&self, link: LinkId) -> usize {
        self.queues.get(&link).map_or(0, |queue| queue.bytes)
    }

    pub fn get_mut(&mut self, worker: WorkerId, leg: LegId) -> Option<&mut LegRequest> {
        let (link, place) = self.places.get(&worker)?.get(&leg)?;
        self.queues.get_mut(link)?.requests.get_mut(place)
    }

    pub fn push(&mut self, link: LinkId, request: LegRequest) {
        self.last_place += 1;
        self.places.entry(request.worker).or_default().insert(request.leg, (link, self.last_place));
        let queue = self.queues.entry(link).or_default();
        queue.bytes += request.open.request.0.len();
        queue.requests.insert(self.last_place, request);
    }

    pub fn remove(&mut self, worker: WorkerId, leg: LegId) -> Option<LegRequest> {
        let (link, place) = self.places.get_mut(&worker)?.remove(&leg)?;
        let queue = self.queues.get_mut(&link)?;
        let request = queue.requests.remove(&place)?;
        queue.bytes -= request.open.request.0.len();
        if queue.requests.is_empty() {
            self.queues.remove(&link);
        }
        Some(request)
    }

    /// Takes out the link's legs that are `chosen`, in order of arrival.
    pub fn take(&mut self, link: LinkId, chosen: impl Fn(&LegRequest) -> bool) -> Vec<LegRequest> {
        let requests = self.queues.get(&link).into_iter().flat_map(|queue| queue.requests.values());
        let legs: Vec<_> = requests.filter(|it| chosen(it)).map(|it| (it.worker, it.leg)).collect();
        legs.into_iter().filter_map(|(worker, leg)| self.remove(worker, leg)).collect()
    }

    pub fn worker_gone(&mut self, worker: WorkerId) {
        let legs = self.places.get(&worker).into_iter().flat_map(BTreeMap::keys);
        for leg in legs.copied().collect::<Vec<_>>() {
            self.remove(worker, leg);
        }
        self.places.remove(&worker);
    }

    pub fn mark_changed(&mut self, link: LinkId) {
        self.changed.insert(link);
    }

    pub fn next_changed(&mut self) -> Option<LinkId> {
        self.changed.pop_first()
    }
}
