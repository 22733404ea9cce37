//! Registers pools with the agent, and again with each agent that follows it.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use super::chores::Chore;
use super::{Outcome, State};
use crate::{DeviceStorage, HostStorage};
use kvferry_core::cuda;
use kvferry_core::error::{ErrorKind, Result};
use kvferry_core::geometry::Layout;
use kvferry_core::wire::local::{Gpu, Memory, ToAgent};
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
        Ok(Self { layout, shares, gpu, prepared, host_ring: None, outcome: Arc::default() })
    }

    pub fn answer(&self, answer: Result<()>) {
        self.outcome.update(|outcome| {
            outcome.get_or_insert(answer);
            true
        });
    }

    fn messages(&self, pool: PoolId) -> Result<Vec<(ToAgent, Option<OwnedFd>)>> {
        let shared = self.shares.iter().zip(self.layout.storages()).map(|(memory, (len, host))| {
            let fd = host.and_then(HostStorage::fd);
            let fd = fd.map(|fd| fd.try_clone_to_owned()).transpose().map_err(|cause| {
                ErrorKind::Limit.because(format!("cannot share the pool: {cause}"))
            })?;
            Ok((ToAgent::Share { memory: memory.clone(), len: len as u64 }, fd))
        });
        let register =
            ToAgent::Register { pool, gpu: self.gpu.clone(), host_ring: self.host_ring.clone() };
        shared.chain([Ok((register, None))]).collect()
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
        self.send_registration(id).inspect_err(|_| drop(self.pools.remove(&id)))
    }

    /// The pool's GPU is ready, or cannot be made so.
    pub fn prepared(&mut self, id: PoolId, outcome: Result<()>) {
        let Some(registration) = self.pools.get_mut(&id) else { return };
        registration.prepared = outcome.is_ok();
        if let Err(error) = outcome.and_then(|()| self.send_registration(id)) {
            self.pools[&id].answer(Err(error));
        }
    }

    pub fn register_again(&mut self) -> Result<()> {
        let ids: Vec<_> = self.pools.keys().copied().collect();
        ids.into_iter().try_for_each(|id| self.send_registration(id))
    }

    fn send_registration(&mut self, id: PoolId) -> Result<()> {
        // A link that has not been welcomed yet will register every pool when it is.
        let link = self.link.as_mut().filter(|_| self.engine.agent().is_ok());
        if let (Some(link), Some(registration)) =
            (link, self.pools.get(&id).filter(|it| it.prepared))
        {
            for (message, fd) in registration.messages(id)? {
                link.outgoing.push(&message, fd);
            }
        }
        Ok(())
    }

    /// Takes the agent's answers, once every segment is mapped. An error means that a pool in use was
    /// lost, and the connection must start over.
    pub fn take_answers(&mut self) -> Result<()> {
        if self.answers.is_empty() || self.segments.values().any(|mapping| mapping.get().is_none())
        {
            return Ok(());
        }
        let answers = std::mem::take(&mut self.answers);
        answers.into_iter().try_for_each(|(id, answer)| self.registered(id, answer))
    }

    fn registered(&mut self, id: PoolId, answer: Answer) -> Result<()> {
        let Some(registration) = self.pools.get_mut(&id) else { return Ok(()) };
        let ring = answer.as_ref().ok().and_then(|(ring, _)| self.segments.get(ring)?.get());
        let unmapped = ring.and_then(|ring| ring.as_ref().err().cloned());
        if let (Some(error), Some(_), None) =
            (&unmapped, &registration.gpu, &registration.host_ring)
        {
            kvferry_core::log::warn(
                error,
                "CUDA IPC is unavailable, so this pool uses a pinned host ring",
            );
            registration.host_ring = Some(format!("the worker cannot use CUDA IPC: {error}"));
            if let Some(link) = &mut self.link {
                link.outgoing.push(&ToAgent::Unregister { pool: id }, None);
            }
            return self.send_registration(id);
        }
        let outcome = unmapped.map_or(answer, Err);
        let outcome = outcome
            .map(|(_, direct)| self.engine.add_pool(id, registration.layout.clone(), direct));
        let in_use = registration.outcome.peek(|first| matches!(first, Some(Ok(()))));
        registration.answer(outcome.clone());
        if in_use { outcome } else { Ok(()) }
    }

    /// Returns the pool's memory, unless a copy that is running still holds it too.
    pub fn unregister(&mut self, id: PoolId) -> Option<Layout> {
        let Registration { layout, .. } = self.pools.remove(&id)?;
        self.engine.remove_pool(Instant::now(), id);
        Arc::try_unwrap(layout).map_err(|layout| self.chores.retire(layout)).ok()
    }
}
