//! GPU memory.

use std::any::Any;
use std::ptr;
use std::sync::Arc;

use super::{
    MemType, MemoryDescriptor, Memset, NixlCompatible, StorageError, StorageKind, check_range,
    whole_pages,
};
use crate::cuda::Gpu;
use crate::cuda::driver::{self, Failure, IpcHandle, Status, output};
use crate::fork::Withheld;

/// The driver packs smaller allocations into blocks of this size, and an IPC handle shares the
/// whole block. Whole blocks keep one worker's memory from another.
const BLOCK: usize = 2 << 20;

/// Zeroed memory on one GPU, from `cuMemAlloc`, which `fork` children do not inherit.
///
/// Copies and fills are complete when they return. They run on a stream of their own, so they do
/// not wait for the application's kernels. The calling thread keeps its CUDA context.
#[derive(Debug)]
pub struct DeviceStorage {
    addr: usize,
    len: usize,
    gpu: Arc<Gpu>,
    imported: bool,
    withheld: Withheld,
}

#[expect(clippy::len_without_is_empty, reason = "storage is never empty")]
impl DeviceStorage {
    /// Allocates `len` bytes on the GPU with this CUDA ordinal.
    pub fn new(len: usize, device: u32) -> Result<Self, StorageError> {
        Self::allocate(len, whole_pages(len, BLOCK)?, device)
    }

    /// Takes no more than `len` bytes, which may share a block with other memory of this process.
    pub(crate) fn packed(len: usize, device: u32) -> Result<Self, StorageError> {
        Self::allocate(len, whole_pages(len, 1)?, device)
    }

    fn allocate(len: usize, backed: usize, device: u32) -> Result<Self, StorageError> {
        let gpu = Gpu::get(device)?;
        let _current = gpu.enter()?;
        // SAFETY: a context is current, and the memory is zeroed below before anything reads it.
        let addr = match output(|addr| unsafe { driver::cuMemAlloc_v2(addr, backed) }) {
            Err(Failure { status: Status::OUT_OF_MEMORY, .. }) => {
                // SAFETY: the driver writes only the two numbers.
                let free = output(|free| unsafe { driver::cuMemGetInfo_v2(free, &mut 0) })? as u64;
                return Err(StorageError::OutOfDeviceMemory { device, need: backed as u64, free });
            }
            outcome => outcome?,
        };
        let withheld = Withheld::new(addr, len);
        let storage = Self { addr, len, gpu: gpu.clone(), imported: false, withheld };
        // SAFETY: `storage` owns `backed` bytes from this address.
        unsafe { gpu.fill(addr, 0, backed) }?;
        Ok(storage)
    }

    /// Opens the first `len` bytes of another process's storage. `device` is this process's ordinal.
    #[doc(hidden)]
    pub fn import(handle: [u8; 64], len: usize, device: u32) -> Result<Self, StorageError> {
        whole_pages(len, 1)?;
        let gpu = Gpu::get(device)?;
        let _current = gpu.enter()?;
        /// `CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS`, for memory on another GPU.
        const FLAGS: u32 = 1;
        // SAFETY: the driver checks the handle, and writes only the address.
        let addr = output(|addr| unsafe {
            driver::cuIpcOpenMemHandle_v2(addr, IpcHandle(handle), FLAGS)
        })?;
        let withheld = Withheld::new(addr, len);
        let storage = Self { addr, len, gpu: gpu.clone(), imported: true, withheld };
        let (mut base, mut size) = (0, 0);
        // SAFETY: the driver writes only `base` and `size`.
        unsafe { driver::cuMemGetAddressRange_v2(&mut base, &mut size, addr) }?;
        check_range(addr - base, len, size)?;
        Ok(storage)
    }

    /// A handle with which another process can [`import`](Self::import) this storage.
    #[doc(hidden)]
    pub fn ipc_handle(&self) -> Result<[u8; 64], StorageError> {
        self.withheld.check()?;
        let (_current, mut handle) = (self.gpu.enter()?, IpcHandle([0; 64]));
        // SAFETY: the driver writes only `handle`.
        unsafe { driver::cuIpcGetMemHandle(&mut handle, self.addr) }?;
        Ok(handle.0)
    }

    /// The context that the memory is in.
    #[doc(hidden)]
    pub fn gpu(&self) -> &Arc<Gpu> {
        &self.gpu
    }

    /// The GPU's CUDA ordinal.
    pub fn device(&self) -> u32 {
        self.gpu.ordinal
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Fills `into` from `offset`. Bytes that are being written meanwhile may be old or new.
    pub fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<(), StorageError> {
        self.check(offset, into.len())?;
        // SAFETY: the source is within this storage, and the target is a host slice.
        unsafe { self.gpu.copy(into.as_mut_ptr() as usize, self.addr + offset, into.len()) }
    }

    /// Copies `from` to `offset`.
    pub fn write_at(&self, offset: usize, from: &[u8]) -> Result<(), StorageError> {
        self.check(offset, from.len())?;
        // SAFETY: the target is within this storage, and the source is a host slice.
        unsafe { self.gpu.copy(self.addr + offset, from.as_ptr() as usize, from.len()) }
    }

    /// The first byte's device address.
    ///
    /// # Safety
    /// Use the pointer only while the storage lives, and never dereference it on the host.
    pub unsafe fn as_ptr(&self) -> *const u8 {
        ptr::without_provenance(self.addr)
    }

    /// The first byte's device address, for writing.
    ///
    /// # Safety
    /// As for [`as_ptr`](Self::as_ptr).
    pub unsafe fn as_mut_ptr(&self) -> *mut u8 {
        ptr::without_provenance_mut(self.addr)
    }

    fn check(&self, offset: usize, size: usize) -> Result<(), StorageError> {
        check_range(offset, size, self.len)?;
        self.withheld.check()
    }
}

impl MemoryDescriptor for DeviceStorage {
    fn addr(&self) -> usize {
        self.addr
    }

    fn size(&self) -> usize {
        self.len
    }

    fn storage_kind(&self) -> StorageKind {
        StorageKind::Device(self.device())
    }

    fn as_any(&self) -> &dyn Any {
        self
    }
}

impl Memset for DeviceStorage {
    fn memset(&self, value: u8, offset: usize, size: usize) -> Result<(), StorageError> {
        self.check(offset, size)?;
        // SAFETY: the range is within this storage.
        unsafe { self.gpu.fill(self.addr + offset, value, size) }
    }
}

// SAFETY: the range is memory of this GPU, which is freed only on drop.
unsafe impl NixlCompatible for DeviceStorage {
    fn nixl_params(&self) -> (*const u8, usize, MemType, u64) {
        (ptr::without_provenance(self.addr), self.len, MemType::Vram, self.device().into())
    }
}

impl Drop for DeviceStorage {
    fn drop(&mut self) {
        if !self.withheld.release() {
            return;
        }
        // SAFETY: `import` opened this address or `allocate` made it, and only this lets go of it.
        let released = self.gpu.enter().and_then(|_current| unsafe {
            match self.imported {
                true => driver::cuIpcCloseMemHandle(self.addr),
                false => driver::cuMemFree_v2(self.addr),
            }
        });
        if let Err(error) = released {
            crate::log::warn(error, "GPU memory could not be released");
        }
    }
}
