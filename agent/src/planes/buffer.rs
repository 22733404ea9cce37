//! One allocation of the agent's: a segment of slots, or a region of a worker's pool.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use kvferry::{
    DeviceStorage, ErrorKind, HostStorage, MemoryDescriptor, StorageError, register_with_nixl,
};
use kvferry_core::cuda::Gpu;
use kvferry_core::wire::SegmentId;
use parking_lot::{Mutex, RwLock};

/// The memory of the segments that the protocol has been told of, and has not freed. Clones share it.
#[derive(Clone, Debug, Default)]
pub(super) struct Buffers(Arc<RwLock<HashMap<SegmentId, Arc<Buffer>>>>);

impl Buffers {
    pub fn get(&self, id: SegmentId) -> Option<Arc<Buffer>> {
        self.0.read().get(&id).cloned()
    }

    pub fn insert(&self, id: SegmentId, buffer: Arc<Buffer>) {
        self.0.write().insert(id, buffer);
    }

    pub fn remove(&self, id: SegmentId) -> Option<Arc<Buffer>> {
        self.0.write().remove(&id)
    }
}

/// Whoever holds this keeps the memory mapped and registered.
#[derive(Debug)]
pub struct Buffer {
    /// The index of the card whose NIXL agent knows it.
    pub(super) owner: usize,
    pub(super) slot_len: usize,
    registration: Mutex<Option<Box<dyn MemoryDescriptor>>>,
    /// `None` only while it is dropped.
    storage: Option<Storage>,
}

#[derive(Debug)]
pub(super) enum Storage {
    Host(Arc<HostStorage>),
    Device(Arc<DeviceStorage>),
}

impl Buffer {
    pub(super) fn new(
        storage: Storage,
        slot_len: usize,
        owner: usize,
        nixl: Option<&nixl_sys::Agent>,
    ) -> Result<Self, StorageError> {
        let buffer =
            Self { owner, slot_len, registration: Mutex::new(None), storage: Some(storage) };
        nixl.into_iter().try_for_each(|agent| buffer.register(agent))?;
        Ok(buffer)
    }

    /// Ends any earlier registration first, so that its key no longer works.
    pub(super) fn register(&self, agent: &nixl_sys::Agent) -> Result<(), StorageError> {
        let _current = self.gpu().map(Gpu::enter).transpose()?;
        let mut registration = self.registration.lock();
        *registration = None;
        *registration = Some(match self.storage.as_ref().expect("it is not being dropped") {
            Storage::Host(host) => Box::new(register_with_nixl(host.clone(), agent, None)?),
            Storage::Device(device) => Box::new(register_with_nixl(device.clone(), agent, None)?),
        });
        Ok(())
    }

    fn memory(&self) -> &dyn MemoryDescriptor {
        match self.storage.as_ref().expect("it is not being dropped") {
            Storage::Host(host) => &**host,
            Storage::Device(device) => &**device,
        }
    }

    pub(super) fn addr(&self) -> usize {
        self.memory().addr()
    }

    pub(super) fn size(&self) -> usize {
        self.memory().size()
    }

    /// The GPU that it is on.
    pub(super) fn gpu(&self) -> Option<&Gpu> {
        self.memory().as_any().downcast_ref::<DeviceStorage>().map(|storage| &**storage.gpu())
    }

    /// That GPU's ordinal.
    pub(super) fn device(&self) -> Option<u32> {
        self.gpu().map(|gpu| gpu.ordinal)
    }

    pub(super) fn is_on_host(&self) -> bool {
        self.host().is_some()
    }

    fn host(&self) -> Option<&HostStorage> {
        self.memory().as_any().downcast_ref()
    }

    /// What a worker maps, for a segment in host memory.
    pub fn fd(&self) -> Option<Arc<OwnedFd>> {
        self.host()?.shared_fd()
    }

    /// Where a slot starts.
    pub fn offset(&self, index: u32) -> usize {
        index as usize * self.slot_len
    }

    /// Copies bytes out of a slot in host memory, from `offset` in it.
    pub(super) fn read(&self, slot: u32, offset: usize, into: &mut [u8]) -> kvferry::Result<()> {
        Ok(self.require_host()?.read_at(self.offset(slot) + offset, into)?)
    }

    /// Copies bytes into a slot in host memory, from `offset` in it.
    pub(super) fn write(&self, slot: u32, offset: usize, bytes: &[u8]) -> kvferry::Result<()> {
        Ok(self.require_host()?.write_at(self.offset(slot) + offset, bytes)?)
    }

    fn require_host(&self) -> kvferry::Result<&HostStorage> {
        let on_gpu = || ErrorKind::Transport.because("the quic transport needs a host ring");
        self.host().ok_or_else(on_gpu)
    }

    /// Copies `len` bytes at `from` to `to` in another buffer, and returns once they are there.
    pub(super) fn copy_to(
        &self,
        from: usize,
        other: &Self,
        to: usize,
        len: usize,
    ) -> Result<(), StorageError> {
        assert!(
            from + len <= self.size() && to + len <= other.size() && !std::ptr::eq(self, other)
        );
        let (source, target) = (self.addr() + from, other.addr() + to);
        // SAFETY: both ranges lie in separate allocations that the two buffers keep mapped.
        unsafe {
            match self.gpu().or(other.gpu()) {
                Some(gpu) => return gpu.copy(target, source, len),
                None => std::ptr::copy_nonoverlapping(source as *const u8, target as *mut u8, len),
            }
        }
        Ok(())
    }
}

impl Drop for Buffer {
    /// UCX over TCP copies to whatever address a late message names, and peers' NIXL refuses an address
    /// that comes back with a new key. So the addresses of registered host memory are never given up.
    fn drop(&mut self) {
        let current = self.gpu().map(Gpu::enter);
        let was_registered = self.registration.lock().take().is_some();
        drop(current);
        if let Some(Storage::Host(host)) = self.storage.take()
            && let Some(host) = Arc::into_inner(host).filter(|_| was_registered)
        {
            host.retire();
        }
    }
}
