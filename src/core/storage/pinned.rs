//! Host memory that a GPU can reach directly.

use std::any::Any;
use std::sync::Arc;

use super::{
    HostOptions, HostStorage, MemType, MemoryDescriptor, Memset, NixlCompatible, StorageError,
    StorageKind, numa,
};
use crate::cuda::driver::{self, output};
use crate::cuda::{self, Gpu};
use crate::fork;

/// Zeroed host memory that cannot be paged out: pinned by CUDA where there is a GPU, and locked
/// with `mlock` where there is none.
#[derive(Debug)]
pub struct PinnedStorage {
    // Declared first, so that CUDA lets go of the pages before they are unmapped.
    pin: Option<CudaPin>,
    host: HostStorage,
}

#[expect(clippy::len_without_is_empty, reason = "storage is never empty")]
impl PinnedStorage {
    /// Allocates `len` bytes for GPU 0, or locked ones if there is no GPU.
    pub fn new(len: usize) -> Result<Self, StorageError> {
        Self::new_for_device(len, None)
    }

    /// Allocates `len` bytes on a GPU's NUMA node, unless `DYN_KVBM_ENABLE_NUMA=0`.
    ///
    /// `None` is the same as [`new`](Self::new). Naming an absent GPU is an error. The calling
    /// thread keeps its affinity and its CUDA context.
    pub fn new_for_device(len: usize, device: Option<u32>) -> Result<Self, StorageError> {
        let node = or_first_gpu(device).map(numa::node_for_gpu).transpose()?.flatten();
        Self::pin(HostStorage::with_options(len, &HostOptions::default().numa_node(node))?, device)
    }

    /// Pins existing storage, such as huge or shareable pages, where it lies. Every GPU can use it.
    pub fn pin(host: HostStorage, device: Option<u32>) -> Result<Self, StorageError> {
        host.mapping().check_process()?;
        let pin = match or_first_gpu(device) {
            Some(device) => Some(CudaPin::new(&host, device)?),
            None => host.lock().map(|()| None)?,
        };
        Ok(Self { pin, host })
    }

    /// True if CUDA pinned the memory, and false if it is only locked.
    pub fn is_cuda_pinned(&self) -> bool {
        self.pin.is_some()
    }

    /// The storage that is pinned.
    pub fn host(&self) -> &HostStorage {
        &self.host
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.host.len()
    }

    /// The NUMA node that holds most of the pages, or `None` if the kernel will not say.
    pub fn numa_node(&self) -> Option<u32> {
        self.host.numa_node()
    }

    /// Fills `into` from `offset`. Bytes that are being written meanwhile may be old or new.
    pub fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<(), StorageError> {
        self.host.read_at(offset, into)
    }

    /// Copies `from` to `offset`.
    pub fn write_at(&self, offset: usize, from: &[u8]) -> Result<(), StorageError> {
        self.host.write_at(offset, from)
    }

    /// The first byte.
    ///
    /// # Safety
    /// As for [`HostStorage::as_ptr`].
    pub unsafe fn as_ptr(&self) -> *const u8 {
        self.host.mapping().ptr()
    }

    /// The first byte, for writing.
    ///
    /// # Safety
    /// As for [`HostStorage::as_ptr`].
    pub unsafe fn as_mut_ptr(&self) -> *mut u8 {
        self.host.mapping().ptr()
    }

    /// The address at which kernels see the first byte, if CUDA pinned it.
    #[doc(hidden)]
    pub fn device_addr(&self) -> Option<usize> {
        self.pin.as_ref().map(|pin| pin.device_addr)
    }

    /// Unpins the memory, then does as [`HostStorage::retire`].
    #[doc(hidden)]
    pub fn retire(self) {
        drop(self.pin);
        self.host.retire();
    }
}

impl MemoryDescriptor for PinnedStorage {
    fn addr(&self) -> usize {
        self.host.addr()
    }

    fn size(&self) -> usize {
        self.len()
    }

    fn storage_kind(&self) -> StorageKind {
        StorageKind::Pinned
    }

    fn as_any(&self) -> &dyn Any {
        self
    }
}

impl Memset for PinnedStorage {
    fn memset(&self, value: u8, offset: usize, size: usize) -> Result<(), StorageError> {
        self.host.memset(value, offset, size)
    }
}

// SAFETY: the range is that of `host`, which `self` owns.
unsafe impl NixlCompatible for PinnedStorage {
    fn nixl_params(&self) -> (*const u8, usize, MemType, u64) {
        self.host.nixl_params()
    }
}

fn or_first_gpu(device: Option<u32>) -> Option<u32> {
    device.or_else(|| (cuda::device_count() > 0).then_some(0))
}

#[derive(Debug)]
struct CudaPin {
    gpu: Arc<Gpu>,
    host_addr: usize,
    device_addr: usize,
    generation: u64,
}

impl CudaPin {
    fn new(host: &HostStorage, device: u32) -> Result<Self, StorageError> {
        /// `CU_MEMHOSTREGISTER_PORTABLE` and `CU_MEMHOSTREGISTER_DEVICEMAP`.
        const FLAGS: u32 = 1 | 2;
        let (gpu, host_addr) = (Gpu::get(device)?, host.addr());
        let _current = gpu.enter()?;
        // SAFETY: the range is mapped, and `PinnedStorage` drops the pin before the mapping.
        unsafe { driver::cuMemHostRegister_v2(host_addr, host.mapping().len(), FLAGS) }?;
        let mut pin =
            Self { gpu: gpu.clone(), host_addr, device_addr: 0, generation: fork::generation() };
        // SAFETY: the driver writes only the address.
        pin.device_addr =
            output(|addr| unsafe { driver::cuMemHostGetDevicePointer_v2(addr, host_addr, 0) })?;
        Ok(pin)
    }
}

impl Drop for CudaPin {
    fn drop(&mut self) {
        // CUDA cannot be called in a forked child.
        if self.generation != fork::generation() {
            return;
        }
        // SAFETY: `new` registered this address, and it is unregistered only here.
        let unpin = |_current| unsafe { driver::cuMemHostUnregister(self.host_addr) };
        let unpinned = self.gpu.enter().and_then(unpin);
        if let Err(error) = unpinned {
            crate::log::warn(error, "host memory could not be unpinned");
        }
    }
}
