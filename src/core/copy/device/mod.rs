//! Gather and scatter on the GPU, with one kernel launch for a slot.

mod fence;
mod kernels;
mod launch;
mod metadata;
mod tables;

use std::ptr::null_mut;
use std::sync::Arc;

pub use self::fence::{After, Fence};
pub use self::fence::{Event, Stream};
use self::kernels::Kernels;
use self::launch::{Descriptor, Launch, MAX_BLOCKS, MAX_TILES, THREADS};
pub use self::metadata::ChunkedPrefillPageMetadata;
use self::tables::Tables;
use super::{Direction, Tile};
use crate::cuda::{Gpu, driver};
use crate::error::Result;
use crate::storage::{MemoryDescriptor, PinnedStorage};

/// Thread blocks for a slot in host memory. PCIe is the limit there, and every further block would
/// only take a multiprocessor from the model.
const HOST_SLOT_BLOCKS: usize = 4;

/// The staging buffer holds the tile descriptors, then each thread block's sum.
const SUMS_OFFSET: usize = MAX_TILES * size_of::<Descriptor>();

/// All that one thread needs to copy on one GPU, so that a copy loads and allocates nothing there.
///
/// Making one and dropping one can both wait for all the work on the device.
pub struct DeviceCopier {
    gpu: Arc<Gpu>,
    stream: Stream,
    kernels: Kernels,
    tables: Tables,
    descriptors: Vec<Descriptor>,
    /// Kernels read and write it in place, which spares two copies a launch.
    staging: PinnedStorage,
}

impl DeviceCopier {
    pub fn new(device: u32) -> Result<Self> {
        let gpu = Gpu::get(device)?;
        let (kernels, tables) = (Kernels::load(&gpu)?, Tables::new(device)?);
        let staging_bytes = SUMS_OFFSET + MAX_BLOCKS * size_of::<u64>();
        let staging = PinnedStorage::new_for_device(staging_bytes, Some(device))?;
        let stream = gpu.enter().and_then(|current| {
            let (mut lowest, mut highest) = (0, 0);
            // SAFETY: the context is current, and the driver writes only the two locals.
            unsafe { driver::cuCtxGetStreamPriorityRange(&mut lowest, &mut highest) }?;
            current.new_stream(highest)
        })?;
        Ok(Self { gpu, stream: Stream(stream), kernels, tables, descriptors: Vec::new(), staging })
    }

    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// Copies `tiles` between their pools and the slot at device address `slot`, and returns the
    /// slot's [`Algorithm::Sum`](super::Algorithm::Sum). Whatever it returns, nothing is still running.
    ///
    /// # Safety
    /// As for [`copy_host`](super::copy_host), with memory that this device can reach.
    pub unsafe fn copy(
        &mut self,
        direction: Direction,
        tiles: &[Tile],
        tables: &[Vec<u32>],
        slot: usize,
        slot_in_host: bool,
        seed: u64,
    ) -> Result<u64> {
        let _current = self.gpu.enter()?;
        let kernel = match direction {
            Direction::Gather => self.kernels.gather,
            Direction::Scatter => self.kernels.scatter,
        };
        // The kernels' launch bounds make room for two on each multiprocessor.
        let max_blocks = if slot_in_host { HOST_SLOT_BLOCKS } else { 2 * self.gpu.multiprocessors };
        let described = self.tables.upload(tiles, tables, self.stream).and_then(|()| {
            launch::describe(
                &mut self.descriptors,
                tiles,
                |tile| self.tables.first_entry(tile),
                slot,
            )
        });
        // SAFETY: the caller vouches for the tiles until the stream has been waited for, just below.
        let launched = described.and_then(|()| unsafe { self.launch(kernel, max_blocks, seed) });
        // SAFETY: the stream lives as long as `self`.
        unsafe { driver::cuStreamSynchronize(self.stream.0) }?;
        let sums = (self.staging.addr() + SUMS_OFFSET) as *const u64;
        // SAFETY: the kernel has ended, and each of its blocks wrote one sum.
        let sums = (0..launched?).map(|block| unsafe { sums.add(block).read_volatile() });
        Ok(sums.fold(seed, u64::wrapping_add))
    }

    /// Queues `kernel` over the descriptors, and returns its number of thread blocks.
    unsafe fn launch(&self, kernel: driver::Handle, max_blocks: usize, seed: u64) -> Result<usize> {
        let tiles = self.staging.device_addr().expect("it was pinned for a GPU") as u64;
        let sums = tiles + SUMS_OFFSET as u64;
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
            let (stream, given, extra) = (self.stream.0, parameters.as_mut_ptr(), null_mut());
            driver::cuLaunchKernel(kernel, blocks, 1, 1, THREADS, 1, 1, 0, stream, given, extra)?;
        }
        Ok(blocks as usize)
    }
}

impl Drop for DeviceCopier {
    fn drop(&mut self) {
        if let Ok(_current) = self.gpu.enter() {
            // SAFETY: the stream is this copier's own, and idle.
            let _ = unsafe { driver::cuStreamDestroy_v2(self.stream.0) };
        }
    }
}
