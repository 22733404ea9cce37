//! A GPU's primary context, and calling the driver in it from any thread.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::devices::{self, FLUSH_WRITES_OPTIONS, MULTIPROCESSOR_COUNT, WRITES_ORDERING};
use super::driver::{self, Failure, Handle, Status, output};
use crate::storage_error::StorageError;

type Result<T, E = StorageError> = std::result::Result<T, E>;

/// `CU_STREAM_CAPTURE_MODE_RELAXED`.
const RELAXED: u32 = 2;
/// The first driver with `cuCtxRecordEvent`.
const CUDA_12_5: i32 = 12_050;

static OPEN: Mutex<BTreeMap<u32, Weak<Gpu>>> = Mutex::new(BTreeMap::new());

/// Keeps a GPU's primary context open. The context's flags are left as they are.
#[derive(Debug)]
pub struct Gpu {
    pub ordinal: u32,
    pub context: Handle,
    pub multiprocessors: usize,
    /// Whether one event can stand for all the work in the context.
    pub has_context_events: bool,
    device: i32,
    /// Non-blocking, so that a copy never waits for the application's default stream.
    stream: Handle,
    flushes_remote_writes: bool,
}

impl Gpu {
    /// The GPU's context. One that this opens stays open for the life of the process, since opening
    /// takes up to a second.
    pub fn get(ordinal: u32) -> Result<Arc<Self>> {
        let (gpu, opened) = Self::find_or_open(ordinal)?;
        if opened {
            std::mem::forget(gpu.clone());
        }
        Ok(gpu)
    }

    /// The same for the agent, whose context must give its memory back: one that this opens closes
    /// when the result, and all storage that was made meanwhile, has been dropped.
    pub fn lease(ordinal: u32) -> Result<Arc<Self>> {
        Ok(Self::find_or_open(ordinal)?.0)
    }

    fn find_or_open(ordinal: u32) -> Result<(Arc<Self>, bool)> {
        if let Some(gpu) = OPEN.lock().get(&ordinal).and_then(Weak::upgrade) {
            return Ok((gpu, false));
        }
        // Opening is slow, so it is done outside the lock that other GPUs' users take. If two
        // threads race, the driver counts both, and each result is as good as the other.
        let gpu = Arc::new(Self::open(ordinal)?);
        OPEN.lock().insert(ordinal, Arc::downgrade(&gpu));
        Ok((gpu, true))
    }

    fn open(ordinal: u32) -> Result<Self> {
        let device = devices::device(ordinal)?;
        let attribute = |name| devices::attribute(device, name);
        let multiprocessors = attribute(MULTIPROCESSOR_COUNT)? as usize;
        let flushes_remote_writes =
            attribute(WRITES_ORDERING)? == 0 && attribute(FLUSH_WRITES_OPTIONS)? & 1 != 0;
        let has_context_events = devices::version()? >= CUDA_12_5;
        // SAFETY: the driver writes only the context, which `drop` releases.
        let context =
            output(|context| unsafe { driver::cuDevicePrimaryCtxRetain(context, device) });
        let context = context.map_err(|failure| match failure.status {
            Status::OUT_OF_MEMORY => StorageError::NoRoomForContext { device: ordinal },
            _ => failure.into(),
        })?;
        let mut gpu = Self {
            ordinal,
            context,
            multiprocessors,
            has_context_events,
            device,
            stream: 0,
            flushes_remote_writes,
        };
        let stream = gpu.enter()?.new_stream(0)?;
        gpu.stream = stream;
        Ok(gpu)
    }

    /// Makes the context current on this thread, until the result is dropped.
    pub fn enter(&self) -> Result<Current<'_>, Failure> {
        // SAFETY: the driver writes only the two locals, and `self` keeps the context open.
        unsafe {
            let previous = output(|context| driver::cuCtxGetCurrent(context))?;
            let mut capture_mode = RELAXED;
            driver::cuThreadExchangeStreamCaptureMode(&mut capture_mode)?;
            let current = Current { previous, capture_mode, on_this_thread: PhantomData };
            driver::cuCtxSetCurrent(self.context)?;
            Ok(current)
        }
    }

    /// Copies between any mix of host and device addresses. The copy is complete on return.
    ///
    /// # Safety
    /// For the whole call `from` is readable and `to` writable for `len` bytes, and they do not overlap.
    pub unsafe fn copy(&self, to: usize, from: usize, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for both ranges until `run` has waited for the stream.
        self.run(|stream| unsafe { driver::cuMemcpyAsync(to, from, len, stream) })
    }

    /// Sets device memory to one value. The fill is complete on return.
    ///
    /// # Safety
    /// For the whole call `to` is writable device memory for `len` bytes.
    pub unsafe fn fill(&self, to: usize, value: u8, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range until `run` has waited for the stream.
        self.run(|stream| unsafe { driver::cuMemsetD8Async(to, value, len, stream) })
    }

    fn run(&self, enqueue: impl FnOnce(Handle) -> Result<(), Failure>) -> Result<()> {
        let _current = self.enter()?;
        enqueue(self.stream)?;
        // SAFETY: the stream lives as long as `self`.
        Ok(unsafe { driver::cuStreamSynchronize(self.stream) }?)
    }

    /// Waits for all the work in the context. That would end a graph capture, so it is for the agent.
    pub fn synchronize(&self) -> Result<()> {
        let _current = self.enter()?;
        // SAFETY: a context is current.
        Ok(unsafe { driver::cuCtxSynchronize() }?)
    }

    /// Makes what a network card has written to the GPU visible to kernels launched after this.
    ///
    /// Some GPUs need no flush, and some drivers have none. There the launch itself orders the
    /// writes that the CPU has seen complete, which is GPUDirect's original rule.
    pub fn flush_remote_writes(&self) -> Result<()> {
        /// `CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER`.
        const OWNER: u32 = 100;
        if self.flushes_remote_writes {
            let _current = self.enter()?;
            // SAFETY: the call takes no pointers, and its target, 0, is the current context.
            unsafe { driver::cuFlushGPUDirectRDMAWrites(0, OWNER) }?;
        }
        Ok(())
    }

    /// Lets copies go straight to another GPU's memory. Without it they pass through the host.
    pub fn enable_access_to(&self, other: &Self) -> Result<()> {
        if self.ordinal == other.ordinal {
            return Ok(());
        }
        let _current = self.enter()?;
        // SAFETY: both contexts are open.
        match unsafe { driver::cuCtxEnablePeerAccess(other.context, 0) } {
            Err(Failure { status: Status::PEER_ACCESS_ALREADY_ENABLED, .. }) => Ok(()),
            outcome => Ok(outcome?),
        }
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        if let Some(_current) = self.enter().ok().filter(|_| self.stream != 0) {
            // SAFETY: the stream is this value's own, and idle.
            let _ = unsafe { driver::cuStreamDestroy_v2(self.stream) };
        }
        // SAFETY: `open` retained the context once.
        if let Err(error) = unsafe { driver::cuDevicePrimaryCtxRelease_v2(self.device) } {
            crate::log::warn(error, "a CUDA context could not be closed");
        }
    }
}

/// While this lives, its thread is in a GPU's context, and its calls are no concern of a graph that
/// any thread is capturing. Dropping it gives the thread its own context and capture mode back.
pub struct Current<'a> {
    previous: Handle,
    capture_mode: u32,
    on_this_thread: PhantomData<*const &'a Gpu>,
}

impl Current<'_> {
    /// A stream that never waits for the default one. The caller destroys it.
    pub fn new_stream(&self, priority: i32) -> Result<Handle, Failure> {
        // SAFETY: a context is current, and the driver writes only the stream.
        output(|stream| unsafe {
            driver::cuStreamCreateWithPriority(stream, driver::STREAM_NON_BLOCKING, priority)
        })
    }
}

impl Drop for Current<'_> {
    fn drop(&mut self) {
        // SAFETY: both values were this thread's a moment ago.
        let restored = unsafe {
            driver::cuThreadExchangeStreamCaptureMode(&mut self.capture_mode)
                .and(driver::cuCtxSetCurrent(self.previous))
        };
        if let Err(error) = restored {
            crate::log::warn(error, "the thread's CUDA context could not be restored");
        }
    }
}

/// Makes the GPU's primary context current on the calling thread, for good.
pub fn context(ordinal: u32) -> Result<()> {
    // SAFETY: the context stays open for the life of the process.
    Ok(unsafe { driver::cuCtxSetCurrent(Gpu::get(ordinal)?.context) }?)
}

/// [`Gpu::copy`] on the GPU with this ordinal.
///
/// # Safety
/// As for that.
pub unsafe fn copy(to: usize, from: usize, len: usize, ordinal: u32) -> Result<()> {
    // SAFETY: the caller vouches for the ranges.
    unsafe { Gpu::get(ordinal)?.copy(to, from, len) }
}

/// [`Gpu::flush_remote_writes`] on the GPU with this ordinal.
pub fn flush_remote_writes(ordinal: u32) -> Result<()> {
    Gpu::get(ordinal)?.flush_remote_writes()
}
