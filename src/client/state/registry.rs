//! Registers pools with the agent, and again with each agent that follows it.

use std::sync::Arc;
use std::time::Instant;

use super::chores::Chore;
use super::{Outcome, State};
use crate::{DeviceStorage, HostStorage};
use kvferry_core::cuda;
use kvferry_core::error::{ErrorKind, Result};
use kvferry_core::geometry::Layout;
use kvferry_core::wire::local::{Gpu, Memory, ToAgent};
use kvferry_core::wire::socket::Outgoing;
use kvferry_core::wire::{PoolId, SegmentId};

/// The pool's send slots, and whether it can take the direct path.
pub type Answer = Result<(SegmentId, bool)>;

pub struct Registration {
    layout: Arc<Layout>,
    /// For the direct path, how the agent reaches each of the layout's regions.
    shares: Vec<Memory>,
    gpu: Option<Gpu>,
    /// Whether the GPU's kernels are loaded, if there is one.
    prepared: bool,
    /// Why this process cannot use a ring on the GPU.
    host_ring: Option<String>,
    /// Whether the present agent has refused the pool, which is in use, since it was last asked.
    refused: bool,
    /// The first registration's outcome.
    pub outcome: Arc<Outcome>,
}

impl Registration {
    pub fn new(layout: Arc<Layout>) -> Result<Self> {
        let gpu = |device| {
            Result::<_>::Ok(Gpu {
                uuid: cuda::uuid(device)?,
                pci_bus_id: cuda::pci_bus_id(device)?,
            })
        };
        let gpu = layout.device.map(gpu).transpose()?;
        let shares = shares(&layout)?;
        let prepared = gpu.is_none();
        let outcome = Arc::default();
        Ok(Self { layout, shares, gpu, prepared, host_ring: None, refused: false, outcome })
    }

    pub fn answer(&self, answer: Result<()>) {
        self.outcome.update(|outcome| {
            outcome.get_or_insert(answer);
            true
        });
    }

    fn send(&self, pool: PoolId, outgoing: &mut Outgoing) {
        for (memory, (len, host)) in self.shares.iter().zip(self.layout.storages()) {
            let share = ToAgent::Share { memory: memory.clone(), len: len as u64 };
            outgoing.push_shared(&share, host.and_then(HostStorage::shared_fd));
        }
        let (gpu, host_ring) = (self.gpu.clone(), self.host_ring.clone());
        outgoing.push(&ToAgent::Register { pool, gpu, host_ring }, None);
    }
}

/// How the agent reaches each region of a direct pool.
fn shares(layout: &Layout) -> Result<Vec<Memory>> {
    let storages = layout.storages::<DeviceStorage>().zip(layout.storages::<HostStorage>());
    let share = |((_, device), (_, host)): (
        (_, Option<&DeviceStorage>),
        (_, Option<&HostStorage>),
    )| {
        match (device, host.and_then(HostStorage::fd)) {
            (Some(storage), _) => Ok(Memory::Device(storage.ipc_handle()?)),
            (_, Some(_)) => Ok(Memory::Host),
            _ => Err(ErrorKind::InvalidLayout.because(
                "a direct pool must lie in shareable HostStorage or in DeviceStorage; \
                 allocate it there, or leave direct off",
            )),
        }
    };
    storages.filter(|_| layout.direct).map(share).collect()
}

impl State {
    pub fn register(&mut self, id: PoolId, registration: Registration) -> Result<()> {
        self.engine.agent()?;
        self.chores.queue.extend(registration.layout.device.map(|gpu| Chore::Prepare(id, gpu)));
        self.pools.insert(id, registration);
        self.remap_all();
        self.send_registration(id);
        Ok(())
    }

    /// The pool's GPU is ready, or cannot be made so.
    pub fn prepared(&mut self, id: PoolId, outcome: Result<()>) {
        let Some(registration) = self.pools.get_mut(&id) else { return };
        registration.prepared = outcome.is_ok();
        match outcome {
            Ok(()) => self.send_registration(id),
            Err(error) => registration.answer(Err(error)),
        }
    }

    pub fn register_again(&mut self) {
        let ids: Vec<_> = self.pools.keys().copied().collect();
        ids.into_iter().for_each(|id| self.send_registration(id));
    }

    /// Asks once more for the pools in use that the agent has refused.
    pub fn retry_registrations(&mut self) {
        let refused = self.pools.iter().filter(|(_, pool)| pool.refused).map(|(id, _)| *id);
        let ids: Vec<_> = refused.collect();
        if !ids.is_empty() {
            self.remap_all();
        }
        ids.into_iter().for_each(|id| self.send_registration(id));
    }

    fn send_registration(&mut self, id: PoolId) {
        // A link that has not been welcomed yet will register every pool when it is.
        let link = self.link.as_mut().filter(|_| self.engine.is_connected());
        if let (Some(link), Some(registration)) =
            (link, self.pools.get_mut(&id).filter(|it| it.prepared))
        {
            registration.refused = false;
            registration.send(id, &mut link.outgoing);
        }
    }

    /// Takes the agent's answers, once every segment is mapped.
    pub fn take_answers(&mut self) {
        if self.answers.is_empty() || self.segments.values().any(|mapping| mapping.get().is_none())
        {
            return;
        }
        for (id, answer) in std::mem::take(&mut self.answers) {
            self.registered(id, answer);
        }
    }

    fn registered(&mut self, id: PoolId, answer: Answer) {
        let Some(registration) = self.pools.get_mut(&id) else { return };
        let ring = answer.as_ref().ok().and_then(|(ring, _)| self.segments.get(ring)?.get());
        let unmapped = ring.and_then(|ring| ring.as_ref().err().cloned());
        if let Some(link) = self.link.as_mut().filter(|_| unmapped.is_some()) {
            link.outgoing.push(&ToAgent::Unregister { pool: id }, None);
        }
        if let (Some(error), Some(_), None) =
            (&unmapped, &registration.gpu, &registration.host_ring)
        {
            kvferry_core::log::warn(
                error,
                "CUDA IPC is unavailable, so this pool uses a pinned host ring",
            );
            registration.host_ring = Some(format!("the worker cannot use CUDA IPC: {error}"));
            return self.send_registration(id);
        }
        let outcome = unmapped.map_or(answer, Err);
        let outcome = outcome
            .map(|(_, direct)| self.engine.add_pool(id, registration.layout.clone(), direct));
        let in_use = registration.outcome.peek(|first| matches!(first, Some(Ok(()))));
        if let Some(error) = outcome.as_ref().err().filter(|_| in_use) {
            registration.refused = true;
            if self.engine.refuse_pool(id, error) {
                kvferry_core::log::warn(error, "a pool cannot be registered again for now");
            }
        }
        registration.answer(outcome);
    }

    /// Returns the pool's memory, unless a copy that is running still holds it too.
    pub fn unregister(&mut self, id: PoolId) -> Option<Layout> {
        let Registration { layout, .. } = self.pools.remove(&id)?;
        self.engine.remove_pool(Instant::now(), id);
        Arc::try_unwrap(layout).map_err(|layout| self.chores.retire(layout)).ok()
    }
}
