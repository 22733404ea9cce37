//! GPU memory.

use std::any::Any;
use std::ffi::c_char;
use std::ptr;

use cudarc::driver::{DriverError, result, sys};

use super::{
    MemType, MemoryDescriptor, Memset, NixlCompatible, StorageError, StorageKind, check_range,
    whole_pages,
};
use crate::cuda::{self, failed};

/// The driver packs smaller allocations into blocks of this size, and an IPC handle shares the
/// whole block. Whole blocks keep one worker's memory from another.
const BLOCK: usize = 2 << 20;

/// Zeroed memory on one GPU, from `cuMemAlloc`.
///
/// Copies and fills are complete when they return. They run on a stream of their own, so they do
/// not wait for the application's kernels. The calling thread keeps its CUDA context.
#[derive(Debug)]
pub struct DeviceStorage {
    addr: usize,
    len: usize,
    device: u32,
    imported: bool,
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
        // SAFETY: a context is current, and the memory is zeroed below before anything reads it.
        let addr = cuda::with_context(device, || match unsafe { result::malloc_sync(backed) } {
            Err(DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => {
                let free = result::mem_get_info().map_err(failed("cuMemGetInfo"))?.0 as u64;
                Err(StorageError::OutOfDeviceMemory { device, need: backed as u64, free })
            }
            outcome => outcome.map_err(failed("cuMemAlloc")),
        })?;
        let storage = Self { addr: addr as usize, len, device, imported: false };
        // SAFETY: `storage` owns `backed` bytes from this address.
        unsafe { cuda::fill(storage.addr, 0, backed, device) }?;
        Ok(storage)
    }

    /// Opens the first `len` bytes of another process's storage. `device` is this process's ordinal.
    #[doc(hidden)]
    pub fn import(handle: [u8; 64], len: usize, device: u32) -> Result<Self, StorageError> {
        whole_pages(len, 1)?;
        let handle = sys::CUipcMemHandle { reserved: handle.map(|b| c_char::from_ne_bytes([b])) };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        cuda::with_context(device, || {
            let (mut addr, mut base, mut size) = (0, 0, 0);
            // SAFETY: the driver checks the handle, and writes only `addr`.
            unsafe { sys::cuIpcOpenMemHandle_v2(&mut addr, handle, flags) }
                .result()
                .map_err(failed("cuIpcOpenMemHandle"))?;
            let storage = Self { addr: addr as usize, len, device, imported: true };
            // SAFETY: the driver writes only `base` and `size`.
            unsafe { sys::cuMemGetAddressRange_v2(&mut base, &mut size, addr) }
                .result()
                .map_err(failed("cuMemGetAddressRange"))?;
            check_range((addr - base) as usize, len, size)?;
            Ok(storage)
        })
    }

    /// A handle with which another process can [`import`](Self::import) this storage.
    #[doc(hidden)]
    pub fn ipc_handle(&self) -> Result<[u8; 64], StorageError> {
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        cuda::with_context(self.device, || {
            // SAFETY: the driver writes only `handle`.
            unsafe { sys::cuIpcGetMemHandle(&mut handle, self.addr as u64) }
                .result()
                .map_err(failed("cuIpcGetMemHandle"))
        })?;
        Ok(handle.reserved.map(|byte| byte.to_ne_bytes()[0]))
    }

    /// The GPU's CUDA ordinal.
    pub fn device(&self) -> u32 {
        self.device
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Fills `into` from `offset`. Bytes that are being written meanwhile may be old or new.
    pub fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<(), StorageError> {
        check_range(offset, into.len(), self.len)?;
        // SAFETY: the source is within this storage, and the target is a host slice.
        unsafe {
            cuda::copy(into.as_mut_ptr() as usize, self.addr + offset, into.len(), self.device)
        }
    }

    /// Copies `from` to `offset`.
    pub fn write_at(&self, offset: usize, from: &[u8]) -> Result<(), StorageError> {
        check_range(offset, from.len(), self.len)?;
        // SAFETY: the target is within this storage, and the source is a host slice.
        unsafe { cuda::copy(self.addr + offset, from.as_ptr() as usize, from.len(), self.device) }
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
}

impl MemoryDescriptor for DeviceStorage {
    fn addr(&self) -> usize {
        self.addr
    }

    fn size(&self) -> usize {
        self.len
    }

    fn storage_kind(&self) -> StorageKind {
        StorageKind::Device(self.device)
    }

    fn as_any(&self) -> &dyn Any {
        self
    }
}

impl Memset for DeviceStorage {
    fn memset(&self, value: u8, offset: usize, size: usize) -> Result<(), StorageError> {
        check_range(offset, size, self.len)?;
        // SAFETY: the range is within this storage.
        unsafe { cuda::fill(self.addr + offset, value, size, self.device) }
    }
}

// SAFETY: the range is memory of this GPU, which is freed only on drop.
unsafe impl NixlCompatible for DeviceStorage {
    fn nixl_params(&self) -> (*const u8, usize, MemType, u64) {
        (ptr::without_provenance(self.addr), self.len, MemType::Vram, self.device.into())
    }
}

impl Drop for DeviceStorage {
    fn drop(&mut self) {
        let addr = self.addr as u64;
        let released = cuda::with_context(self.device, || {
            if self.imported {
                // SAFETY: `import` opened this address, and it is closed only here.
                let closed = unsafe { sys::cuIpcCloseMemHandle(addr) };
                closed.result().map_err(failed("cuIpcCloseMemHandle"))
            } else {
                // SAFETY: `new` allocated this address, and it is freed only here.
                unsafe { result::free_sync(addr) }.map_err(failed("cuMemFree"))
            }
        });
        if let Err(error) = released {
            tracing::warn!(%error, len = self.len, "GPU memory could not be released");
        }
    }
}
