//! Registers pools with the agent, and again with each agent that follows it.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use super::shared::{Outcome, State};
use crate::error::{ErrorKind, Result};
use crate::geometry::{Layout, Region};
use crate::wire::local::{Gpu, Memory, ToAgent};
use crate::wire::{PoolId, SegmentId};
use crate::{DeviceStorage, HostStorage, cuda};

pub(super) struct Registration {
    layout: Arc<Layout>,
    direct: bool,
    gpu: Option<Gpu>,
    /// Why this process cannot use a ring on the GPU.
    host_ring: Option<String>,
    /// The first registration's outcome.
    pub outcome: Arc<Outcome>,
}

impl Registration {
    pub fn new(layout: Arc<Layout>, direct: bool) -> Result<Self> {
        let gpu = |device| {
            Result::<_>::Ok(Gpu {
                uuid: cuda::uuid(device)?,
                pci_bus_id: cuda::pci_bus_id(device)?,
            })
        };
        let gpu = layout.device.map(gpu).transpose()?;
        Ok(Self { layout, direct, gpu, host_ring: None, outcome: Arc::default() })
    }

    pub fn answer(&self, answer: Result<()>) {
        self.outcome.update(|outcome| {
            outcome.get_or_insert(answer);
            true
        });
    }

    fn messages(&self, pool: PoolId) -> Result<Vec<(ToAgent, Option<OwnedFd>)>> {
        let shared = self.layout.regions.iter().filter(|_| self.direct).map(share);
        let register =
            ToAgent::Register { pool, gpu: self.gpu.clone(), host_ring: self.host_ring.clone() };
        shared.chain([Ok((register, None))]).collect()
    }
}

fn share(region: &Region) -> Result<(ToAgent, Option<OwnedFd>)> {
    let message = |memory| ToAgent::Share { memory, len: region.len as u64 };
    let whole = |addr: usize, len: usize| (addr, len) == (region.addr, region.len);
    use crate::MemoryDescriptor as _;
    if let Some(storage) =
        region.owner.downcast_ref::<DeviceStorage>().filter(|s| whole(s.addr(), s.size()))
    {
        return Ok((message(Memory::Device(storage.ipc_handle()?)), None));
    }
    let storage = region.owner.downcast_ref::<HostStorage>().filter(|s| whole(s.addr(), s.size()));
    let fd = storage.and_then(HostStorage::fd).ok_or_else(|| {
        ErrorKind::InvalidLayout.because(
            "a direct pool must lie in shareable HostStorage or in DeviceStorage; \
             allocate it there, or leave direct off",
        )
    })?;
    let fd = fd.try_clone_to_owned();
    let fd =
        fd.map_err(|cause| ErrorKind::Limit.because(format!("cannot share the pool: {cause}")))?;
    Ok((message(Memory::Host), Some(fd)))
}

impl State {
    pub fn register(&mut self, id: PoolId, registration: Registration) -> Result<()> {
        self.engine.agent()?;
        self.pools.insert(id, registration);
        self.send_registration(id).inspect_err(|_| drop(self.pools.remove(&id)))
    }

    pub fn register_again(&mut self) -> Result<()> {
        let ids: Vec<_> = self.pools.keys().copied().collect();
        ids.into_iter().try_for_each(|id| self.send_registration(id))
    }

    fn send_registration(&mut self, id: PoolId) -> Result<()> {
        if let (Some(link), Some(registration)) = (&mut self.link, self.pools.get(&id)) {
            for (message, fd) in registration.messages(id)? {
                link.outgoing.push(&message, fd);
            }
        }
        Ok(())
    }

    /// Takes the agent's answer. An error means that a pool in use was lost, and the connection must
    /// start over.
    pub fn registered(&mut self, id: PoolId, answer: Result<(SegmentId, bool)>) -> Result<()> {
        let Some(registration) = self.pools.get_mut(&id) else { return Ok(()) };
        let unmapped =
            answer.as_ref().ok().and_then(|(ring, _)| self.segments.get(ring)?.clone().err());
        if let (Some(error), Some(_), None) =
            (&unmapped, &registration.gpu, &registration.host_ring)
        {
            tracing::warn!(%error, "CUDA IPC is unavailable, so this pool uses a pinned host ring");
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

    pub fn unregister(&mut self, id: PoolId) -> Option<Registration> {
        self.pools.remove(&id).inspect(|_| self.engine.remove_pool(Instant::now(), id))
    }
}
