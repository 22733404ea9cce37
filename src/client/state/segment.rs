//! The agent's slots, mapped into this process.

use std::os::fd::OwnedFd;
use std::sync::OnceLock;

use crate::{DeviceStorage, HostStorage, MemoryDescriptor, PinnedStorage};
use kvferry_core::cuda;
use kvferry_core::error::{ErrorKind, Result, ensure};
use kvferry_core::wire::local::{Gpu, Memory};

/// A segment as the agent describes it.
pub struct Announced {
    pub memory: Memory,
    pub fd: Option<OwnedFd>,
    pub gpu: Option<Gpu>,
    pub slots: u32,
    pub slot_len: usize,
}

/// Empty while the segment is being mapped.
pub type Mapping = OnceLock<Result<Segment>>;

#[derive(Debug)]
pub struct Segment {
    storage: Storage,
    /// Where slots in host memory are, for the threads that copy to them.
    pub numa_node: Option<u32>,
    slots: u32,
    slot_len: usize,
}

#[derive(Debug)]
enum Storage {
    Host(HostStorage),
    /// Host memory that kernels reach.
    Pinned(PinnedStorage),
    Device(DeviceStorage),
}

impl Announced {
    pub fn map(self) -> Result<Segment> {
        let Self { memory, fd, gpu, slots, slot_len } = self;
        let nonsense = || ErrorKind::Protocol.because("the agent sent slots that cannot be mapped");
        let len = slot_len.checked_mul(slots as usize).ok_or_else(nonsense)?;
        let device = gpu.map(|gpu| cuda::ordinal_of(gpu.uuid).ok_or_else(nonsense)).transpose()?;
        ensure!(
            memory != Memory::Host || fd.is_some(),
            Limit,
            "a worker has no descriptor free to map the agent's slots; retry, or raise its limit \
             of open files"
        );
        let storage = match (memory, fd, device) {
            (Memory::Host, Some(fd), None) => Storage::Host(HostStorage::import(fd, len)?),
            (Memory::Host, Some(fd), device) => {
                Storage::Pinned(PinnedStorage::pin(HostStorage::import(fd, len)?, device)?)
            }
            (Memory::Device(handle), _, Some(device)) => {
                Storage::Device(DeviceStorage::import(handle, len, device)?)
            }
            _ => return Err(nonsense()),
        };
        let numa_node = if let Storage::Host(host) = &storage { host.numa_node() } else { None };
        Ok(Segment { storage, numa_node, slots, slot_len })
    }
}

impl Segment {
    /// Where the first `len` bytes of a slot are, for the CPU or for the pool's GPU.
    pub fn address(&self, index: u32, len: usize, device: Option<u32>) -> Result<usize> {
        ensure!(
            index < self.slots && len <= self.slot_len,
            Protocol,
            "{len} bytes of slot {index} lie outside the ring"
        );
        let base = match (&self.storage, device) {
            (Storage::Host(storage), None) => Some(storage.addr()),
            (Storage::Pinned(storage), Some(_)) => storage.device_addr(),
            (Storage::Device(storage), Some(device)) if storage.device() == device => {
                Some(storage.addr())
            }
            _ => None,
        };
        let base = base.ok_or_else(|| {
            ErrorKind::Protocol.because("the agent gave a slot of another pool's ring")
        })?;
        Ok(base + index as usize * self.slot_len)
    }

    pub fn is_on_device(&self) -> bool {
        matches!(self.storage, Storage::Device(_))
    }
}
