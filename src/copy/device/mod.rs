//! Gather and scatter on the GPU, with one kernel launch for a slot.

mod context;
mod fence;
mod launch;
mod metadata;
mod tables;

use std::ffi::CStr;
use std::ptr::null_mut;

use cudarc::driver::sys;

use self::context::{Current, cuda};
pub(crate) use self::fence::Fence;
pub use self::fence::Stream;
use self::launch::{Descriptor, Launch, MAX_BLOCKS, MAX_TILES, THREADS};
pub use self::metadata::ChunkedPrefillPageMetadata;
pub(crate) use self::tables::DeviceTables;
use super::{Direction, Tile};
use crate::Result;
use crate::storage::{MemoryDescriptor, PinnedStorage};

const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");

/// Thread blocks for a slot in host memory. PCIe is the limit there, and every further block would
/// only take a multiprocessor from the model.
const HOST_SLOT_BLOCKS: usize = 4;

/// The staging buffer holds the tile descriptors, then each thread block's sum.
const SUMS_OFFSET: usize = MAX_TILES * size_of::<Descriptor>();

/// One thread's means of copying on one GPU.
///
/// Making one may, and dropping one does, wait for the whole device: keep it for the thread's life.
pub(crate) struct DeviceCopier {
    device: u32,
    stream: sys::CUstream,
    module: sys::CUmodule,
    gather: sys::CUfunction,
    scatter: sys::CUfunction,
    /// As many thread blocks as the device runs at once.
    resident_blocks: usize,
    descriptors: Vec<Descriptor>,
    /// Kernels read and write it in place, which spares two copies a launch.
    staging: PinnedStorage,
    staging_on_device: u64,
}

// SAFETY: CUDA's handles may be used from any thread, and each method makes their context current.
unsafe impl Send for DeviceCopier {}

impl DeviceCopier {
    pub fn new(device: u32) -> Result<Self> {
        let current = Current::enter(device)?;
        let staging_bytes = SUMS_OFFSET + MAX_BLOCKS * size_of::<u64>();
        let mut copier = Self {
            device,
            stream: null_mut(),
            module: null_mut(),
            gather: null_mut(),
            scatter: null_mut(),
            resident_blocks: 0,
            descriptors: Vec::new(),
            staging: PinnedStorage::new_for_device(staging_bytes, Some(device))?,
            staging_on_device: 0,
        };
        let (mut lowest, mut highest, mut multiprocessors) = (0, 0, 0);
        let staging = copier.staging.addr() as *mut _;
        // SAFETY: the context is current, results go to live variables, and strings end in a NUL.
        unsafe {
            cuda!(cuMemHostGetDevicePointer_v2(&mut copier.staging_on_device, staging, 0))?;
            cuda!(cuCtxGetStreamPriorityRange(&mut lowest, &mut highest))?;
            let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
            cuda!(cuStreamCreateWithPriority(&mut copier.stream, flags, highest))?;
            cuda!(cuModuleLoadData(&mut copier.module, PTX.as_ptr().cast()))?;
            let kernels: [(_, &CStr); 2] =
                [(&mut copier.gather, c"gather"), (&mut copier.scatter, c"scatter")];
            for (kernel, name) in kernels {
                cuda!(cuModuleGetFunction(kernel, copier.module, name.as_ptr()))?;
            }
            let count = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
            cuda!(cuDeviceGetAttribute(&mut multiprocessors, count, current.context.cu_device()))?;
        }
        // The kernels' launch bounds make room for two on each.
        copier.resident_blocks = 2 * multiprocessors as usize;
        Ok(copier)
    }

    /// Copies `tiles` between their pools and the slot at device address `slot`, and returns the
    /// slot's [`Algorithm::Sum`](super::Algorithm::Sum). Whatever it returns, nothing is still running.
    ///
    /// # Safety
    /// As for [`copy_host`](super::copy_host), with memory that this device can reach.
    #[expect(clippy::too_many_arguments, reason = "they are those of `copy_host`, and two more")]
    pub unsafe fn copy(
        &mut self,
        direction: Direction,
        tiles: &[Tile],
        tables: &[Vec<u32>],
        uploaded: &DeviceTables,
        slot: usize,
        slot_in_host: bool,
        seed: u64,
    ) -> Result<u64> {
        let _current = Current::enter(self.device)?;
        let kernel = match direction {
            Direction::Gather => self.gather,
            Direction::Scatter => self.scatter,
        };
        let max_blocks = if slot_in_host { HOST_SLOT_BLOCKS } else { self.resident_blocks };
        // SAFETY: the stream lives as long as `self`.
        let stream = unsafe { Stream::from_raw(self.stream as usize) };
        let blocks = uploaded.with(self.device, tables, stream, |on_device| {
            let table = |index: usize| on_device[index].block_table.addr();
            launch::describe(&mut self.descriptors, tiles, table, slot)?;
            // SAFETY: the caller vouches for the tiles, and `with` waits for the kernel.
            unsafe { self.launch(kernel, max_blocks, seed) }
        })?;
        let sums = (self.staging.addr() + SUMS_OFFSET) as *const u64;
        // SAFETY: the kernel has ended, and each of its blocks wrote one sum.
        Ok((0..blocks)
            .map(|i| unsafe { sums.add(i).read_volatile() })
            .fold(seed, u64::wrapping_add))
    }

    /// Queues `kernel` over the descriptors, and returns its number of thread blocks.
    unsafe fn launch(
        &self,
        kernel: sys::CUfunction,
        max_blocks: usize,
        seed: u64,
    ) -> Result<usize> {
        let (tiles, sums) = (self.staging_on_device, self.staging_on_device + SUMS_OFFSET as u64);
        let Some(mut launch) = Launch::new(&self.descriptors, max_blocks, tiles, sums, seed) else {
            return Ok(0);
        };
        let blocks = launch.blocks();
        let mut parameters = [(&raw mut launch).cast()];
        // SAFETY: staging holds `MAX_TILES` descriptors and no earlier kernel is still reading it.
        // The driver copies the parameter before it returns.
        unsafe {
            (self.staging.addr() as *mut Descriptor)
                .copy_from_nonoverlapping(self.descriptors.as_ptr(), self.descriptors.len());
            let (stream, parameters) = (self.stream, parameters.as_mut_ptr());
            cuda!(cuLaunchKernel(
                kernel,
                blocks,
                1,
                1,
                THREADS,
                1,
                1,
                0,
                stream,
                parameters,
                null_mut()
            ))?;
        }
        Ok(blocks as usize)
    }
}

impl Drop for DeviceCopier {
    fn drop(&mut self) {
        let Ok(_current) = Current::enter(self.device) else { return };
        // SAFETY: the handles are this copier's own, and idle. One that `new` never made is null.
        unsafe {
            if !self.stream.is_null() {
                sys::cuStreamDestroy_v2(self.stream);
            }
            if !self.module.is_null() {
                sys::cuModuleUnload(self.module);
            }
        }
    }
}
