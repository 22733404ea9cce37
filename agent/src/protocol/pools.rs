//! The pools that workers have registered, and the rings that serve them.

use std::collections::BTreeMap;
use std::rc::Rc;

use kvferry::wire::PoolId;
use kvferry::wire::local::{Memory, ToWorker};
use kvferry::{Error, ErrorKind, Result};

use super::action::{Place, Purpose, Segment};
use super::context::Context;
use super::peer::Remote;
use super::{OrderId, RingId, WorkerId, limits};

#[derive(Debug, Default)]
pub(super) struct Pools {
    pools: BTreeMap<PoolId, Pool>,
    pub rings: BTreeMap<RingId, Ring>,
    /// The regions of pools that are gone, which legs may still be reading or writing.
    retiring: Vec<Rc<Regions>>,
    last_ring: RingId,
}

/// A pool's own memory, mapped and registered for the direct path.
#[derive(Debug)]
pub(super) struct Regions(pub Vec<Remote>);

#[derive(Debug)]
pub(super) struct Pool {
    pub worker: WorkerId,
    pub ring: RingId,
    pub regions: Option<Rc<Regions>>,
    import: Option<OrderId>,
    /// Whether the worker has been told that it is registered.
    serving: bool,
}

/// The slots of one worker for one kind of memory. They serve that worker for life.
#[derive(Debug)]
pub(super) struct Ring {
    pub place: Place,
    order: OrderId,
    /// `None` until it is allocated.
    pub send: Option<Segment>,
}

impl Pools {
    pub fn serving(&self, id: PoolId) -> Option<&Pool> {
        self.pools.get(&id).filter(|pool| pool.serving)
    }

    pub fn of(&self, worker: WorkerId) -> impl Iterator<Item = (PoolId, &Pool)> {
        let theirs = self.pools.iter().filter(move |(_, pool)| pool.worker == worker);
        theirs.map(|(id, pool)| (*id, pool))
    }

    pub fn rings_of(&self, worker: WorkerId) -> impl Iterator<Item = (RingId, &Ring)> {
        let theirs = self.rings.iter().filter(move |(_, ring)| ring.place.worker == worker);
        theirs.map(|(id, ring)| (*id, ring))
    }

    pub fn register(
        &mut self,
        id: PoolId,
        place: Place,
        shares: Vec<(Memory, u64)>,
        cx: &mut Context,
    ) -> Result<()> {
        let worker = place.worker;
        if self.pools.contains_key(&id) {
            return Err(ErrorKind::AgentUnavailable
                .because("another connection still holds a pool with this id; retry"));
        }
        let same = |ring: &Ring| {
            ring.place.gpu == place.gpu
                && ring.place.host_ring.is_some() == place.host_ring.is_some()
        };
        let known = self.rings_of(worker).find(|(_, ring)| same(ring)).map(|(id, _)| id);
        let rings = self.rings_of(worker).count() + usize::from(known.is_none());
        for (count, most, what) in [
            (self.of(worker).count() + 1, limits::POOLS_PER_WORKER, "pools in one client"),
            (rings, limits::RINGS_PER_WORKER, "GPUs in one client"),
            (shares.len(), limits::DIRECT_REGIONS, "separate allocations in a direct pool"),
        ] {
            if count > most {
                return Err(ErrorKind::Limit.because(format!("the limit is {most} {what}")));
            }
        }

        let ring = known.unwrap_or_else(|| {
            let order = cx.order(&place, [Purpose::Send, Purpose::Receive]);
            let id = self.last_ring.fresh();
            self.rings.insert(id, Ring { place: place.clone(), order, send: None });
            id
        });
        let imports = shares.into_iter().map(|(memory, len)| Purpose::Import(memory, len));
        let import = (imports.len() > 0).then(|| cx.order(&place, imports));
        self.pools.insert(id, Pool { worker, ring, regions: None, import, serving: false });
        self.announce(cx);
        Ok(())
    }

    /// Tells workers of the pools that now have all that they need.
    pub fn announce(&mut self, cx: &mut Context) {
        for (&id, pool) in self.pools.iter_mut().filter(|(_, pool)| !pool.serving) {
            if let (Some(send), None) = (&self.rings[&pool.ring].send, pool.import) {
                pool.serving = true;
                let outcome = Ok((send.remote.id, pool.regions.is_some()));
                cx.tell_worker(pool.worker, ToWorker::Registered { pool: id, outcome });
            }
        }
    }

    pub fn ring_awaiting(&self, order: OrderId) -> Option<RingId> {
        self.rings.iter().find(|(_, ring)| ring.order == order).map(|(id, _)| *id)
    }

    pub fn pool_awaiting(&self, order: OrderId) -> Option<PoolId> {
        self.pools.iter().find(|(_, pool)| pool.import == Some(order)).map(|(id, _)| *id)
    }

    pub fn imported(&mut self, id: PoolId, regions: Vec<Segment>, cx: &mut Context) {
        if let Some(pool) = self.pools.get_mut(&id) {
            let regions = regions.into_iter().map(|region| region.remote).collect();
            (pool.import, pool.regions) = (None, Some(Rc::new(Regions(regions))));
            self.announce(cx);
        }
    }

    /// Fails the registrations that are under way and are `chosen`.
    pub fn refuse(
        &mut self,
        chosen: impl Fn(PoolId, &Pool) -> bool,
        error: &Error,
        cx: &mut Context,
    ) {
        for (id, pool) in self.pools.extract_if(.., |id, pool| chosen(*id, pool)) {
            cx.tell_worker(
                pool.worker,
                ToWorker::Registered { pool: id, outcome: Err(error.clone()) },
            );
            self.retiring.extend(pool.regions);
        }
    }

    /// Says whether the worker had this pool.
    pub fn remove(&mut self, worker: WorkerId, id: PoolId) -> bool {
        let pool = self.pools.extract_if(id..=id, |_, pool| pool.worker == worker).next();
        pool.map(|(_, pool)| self.retiring.extend(pool.regions)).is_some()
    }

    /// Frees the regions that no leg uses any more.
    pub fn sweep(&mut self, cx: &mut Context) {
        for regions in self.retiring.extract_if(.., |regions| Rc::strong_count(regions) == 1) {
            regions.0.iter().for_each(|region| cx.free(region.id));
        }
    }
}
