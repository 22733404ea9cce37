//! The pools that workers have registered, and the rings that serve them.

use std::collections::BTreeMap;
use std::rc::Rc;

use kvferry::{Error, ErrorKind, Result, Transport};
use kvferry_core::limits::DEVICE_SEGMENTS;
use kvferry_core::wire::PoolId;
use kvferry_core::wire::local::{Memory, ToWorker};

use super::action::{Place, Purpose, Segment};
use super::context::Context;
use super::peer::{Nearness, Remote};
use super::placement::{Cause, DeviceRings, Fallback, QUIC_ON_HOST};
use super::{CardId, LinkId, OrderId, RingId, WorkerId, limits};

#[derive(Debug, Default)]
pub(super) struct Pools {
    pools: BTreeMap<PoolId, Pool>,
    pub rings: BTreeMap<RingId, Ring>,
    /// The regions of pools that are gone, which legs may still be reading or writing.
    retiring: Vec<Rc<Regions>>,
    /// Orders that are being filled for a pool or a ring that is gone, and whose they were.
    pub withdrawn: BTreeMap<OrderId, WorkerId>,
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
    /// Regions on a GPU, which wait to see whether the ring is there too.
    shares: Vec<(Memory, u64)>,
    import: Option<OrderId>,
    /// Whether the worker has been told that it is registered.
    serving: bool,
}

/// The slots of one worker for one kind of memory. They serve that worker for life.
#[derive(Debug)]
pub(super) struct Ring {
    pub place: Place,
    pub near: Nearness,
    order: OrderId,
    /// Whether it was ordered on the GPU. Such a ring may later get slots in host memory too.
    pub on_device: bool,
    /// Its segments of send slots. It has none until it is allocated.
    pub sends: Vec<Segment>,
}

impl Ring {
    /// The card that it was made on. On the others it gets slots in host memory when a leg needs them.
    pub fn home(&self) -> CardId {
        self.near.cards[0]
    }
}

impl Pools {
    pub fn serving(&self, id: PoolId) -> Option<&Pool> {
        self.pools.get(&id).filter(|pool| pool.serving)
    }

    /// The pool that a peer wants to pull from.
    pub fn wanted(&self, id: PoolId) -> Result<&Pool> {
        self.serving(id).ok_or_else(|| {
            ErrorKind::SourceLost.because(
                "the ticket's pool is not at its agent: its worker has died, restarted or closed it",
            )
        })
    }

    /// Why a leg's pool is missing. A leg that this agent has opened to itself may be meant for another.
    pub fn blame(missing: Error, link: LinkId, cx: &Context) -> Error {
        if link != LinkId::LOCAL {
            return missing;
        }
        missing.kind().because(format!(
            "the ticket has this agent's own address, {}, but its pool is not here. If it is from \
             another node, give each agent an address of its own with --listen or --advertise. \
             Otherwise its worker has died, restarted or closed the pool",
            cx.links[&link].address
        ))
    }

    /// Refuses a leg for which a ring on a GPU would need host slots that it may not have.
    pub fn check_ring(&self, ring: RingId, link: LinkId, cx: &Context) -> Result<()> {
        let needs_host =
            self.rings[&ring].on_device && cx.ring_transport(link) == Some(Transport::Quic);
        if needs_host && !cx.may_use_host_rings() {
            let why = format!("{QUIC_ON_HOST}, which --device-ring device forbids; use auto");
            return Err(ErrorKind::Memory.because(why));
        }
        Ok(())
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

        let own = self.withdrawn.values().filter(|&&by| by == worker).count();
        for (count, most) in
            [(own, limits::WITHDRAWN_PER_WORKER), (self.withdrawn.len(), limits::WITHDRAWN)]
        {
            if count >= most {
                return Err(ErrorKind::Limit.because(format!(
                    "the agent is still busy with {most} pools that were closed before they were \
                     ready; retry"
                )));
            }
        }

        let ring = known.unwrap_or_else(|| self.last_ring.fresh());
        let near = known.map_or_else(|| cx.nearness(&place), |id| self.rings[&id].near.clone());
        let mut pool = Pool { worker, ring, regions: None, shares, import: None, serving: false };
        if place.gpu.is_none() {
            pool.order_import(&place, near.cards[0], cx);
        }
        self.pools.insert(id, pool);
        if known.is_none() {
            self.order_ring(ring, place, near, cx);
        }
        self.announce(cx);
        Ok(())
    }

    /// A device ring is ordered whole, so that it never has to find more memory beside an engine.
    fn order_ring(&mut self, id: RingId, place: Place, near: Nearness, cx: &mut Context) {
        let obstacle = place.gpu.as_ref().and_then(|_| match &place.host_ring {
            _ if cx.device_rings == DeviceRings::Never => {
                Some(Cause::Configured.because("--device-ring is host"))
            }
            _ if cx.transports == [Transport::Quic] => Some(Cause::Transport.because(QUIC_ON_HOST)),
            _ if cx.nixl_transport().is_none() => Some(
                Cause::Transport.because("only the rdma and tcp transports use a ring on the GPU"),
            ),
            why => why.clone().map(|why| Cause::NoIpc.because(why)),
        });
        let on_device = place.gpu.is_some();
        let order = match obstacle {
            Some(_) => OrderId::default(),
            None if on_device => {
                let receive = std::iter::repeat_n(Purpose::DeviceReceive, DEVICE_SEGMENTS);
                cx.order(&place, near.cards[0], [Purpose::DeviceSend].into_iter().chain(receive))
            }
            None => cx.order(&place, near.cards[0], [Purpose::Send, Purpose::Receive]),
        };
        self.rings.insert(id, Ring { place, near, order, on_device, sends: Vec::new() });
        obstacle.into_iter().for_each(|why| self.fall_back(id, why, cx));
    }

    /// Orders a ring in host memory, in place of the one that its GPU cannot have.
    pub fn fall_back(&mut self, id: RingId, why: Fallback, cx: &mut Context) {
        if !cx.may_use_host_rings() {
            let error = ErrorKind::Memory.because(format!(
                "the agent cannot make a ring on the GPU: {why}; with --device-ring auto it would use host memory"
            ));
            return self.abandon_ring(id, &error, cx);
        }
        let ring = self.rings.get_mut(&id).expect("it is being made");
        (ring.order, ring.on_device) =
            (cx.order(&ring.place, ring.home(), [Purpose::Send, Purpose::Receive]), false);
        cx.fallbacks.note(id, why);
    }

    /// Gives up a ring that could not be made, and its pools.
    pub fn abandon_ring(&mut self, id: RingId, error: &Error, cx: &mut Context) {
        self.refuse(|_, pool| pool.ring == id, error, cx);
        self.rings.remove(&id);
        cx.fallbacks.forget(id);
    }

    /// Tells workers of the pools that now have all that they need.
    pub fn announce(&mut self, cx: &mut Context) {
        for (&id, pool) in self.pools.iter_mut().filter(|(_, pool)| !pool.serving) {
            let ring = &self.rings[&pool.ring];
            let Some(send) = ring.sends.first() else { continue };
            // Mapping a GPU's pool takes a context there, and reading into it takes GPUDirect. An
            // agent that has both has a device ring.
            if ring.on_device {
                pool.order_import(&ring.place, ring.home(), cx);
            }
            if pool.import.is_none() {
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
        let Some((_, pool)) = pool else { return false };
        self.withdrawn.extend(pool.import.map(|order| (order, worker)));
        self.retiring.extend(pool.regions);
        true
    }

    pub fn remove_ring(&mut self, id: RingId) -> Option<Ring> {
        let ring = self.rings.remove(&id)?;
        self.withdrawn.extend(ring.sends.is_empty().then_some((ring.order, ring.place.worker)));
        Some(ring)
    }

    /// Frees the regions that no leg uses any more.
    pub fn sweep(&mut self, cx: &mut Context) {
        for regions in self.retiring.extract_if(.., |regions| Rc::strong_count(regions) == 1) {
            regions.0.iter().for_each(|region| cx.free(region.id));
        }
    }
}

impl Pool {
    fn order_import(&mut self, place: &Place, card: CardId, cx: &mut Context) {
        if !self.shares.is_empty() {
            let imports = self.shares.drain(..).map(|(memory, len)| Purpose::Import(memory, len));
            self.import = Some(cx.order(place, card, imports));
        }
    }
}
