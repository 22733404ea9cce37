//! The CUDA driver, loaded on first use. Nothing here panics on a machine that has none.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::sync::{Arc, OnceLock};

use cudarc::driver::{CudaContext, DriverError, result, sys};
use parking_lot::Mutex;

use crate::storage::StorageError;

/// A GPU in use, kept for the life of the process.
struct Gpu {
    context: Arc<CudaContext>,
    /// Non-blocking, so that a copy never waits for the application's default stream.
    stream: sys::CUstream,
    orders_remote_writes: bool,
}

// SAFETY: `stream` is an opaque handle that is never destroyed, and the driver is thread-safe.
unsafe impl Sync for Gpu {}

/// Names the driver call that failed: `.map_err(failed("cuMemAlloc"))`.
pub fn failed(call: &'static str) -> impl Fn(DriverError) -> StorageError {
    move |error| StorageError::Cuda { call, source: Box::new(error) }
}

/// How many GPUs this process can use: 0 with no driver. Creates no context.
pub fn device_count() -> u32 {
    static COUNT: OnceLock<u32> = OnceLock::new();
    *COUNT.get_or_init(|| {
        // SAFETY: this only loads the driver's library, whose initialisers ask nothing of us.
        if !unsafe { sys::is_culib_present() } {
            return 0;
        }
        match result::init().and_then(|()| result::device::get_count()) {
            Ok(count) => count as u32,
            Err(DriverError(sys::CUresult::CUDA_ERROR_NO_DEVICE)) => 0,
            Err(error) => {
                tracing::warn!(%error, "the CUDA driver did not start, so no GPU will be used");
                0
            }
        }
    })
}

/// The GPU's primary context, made current on the calling thread. Its flags are left as they are.
pub fn context(ordinal: u32) -> Result<Arc<CudaContext>, StorageError> {
    Ok(bind(ordinal)?.context.clone())
}

/// Runs `work` in the GPU's primary context, then gives the thread its own context back.
pub fn with_context<T>(
    ordinal: u32,
    work: impl FnOnce() -> Result<T, StorageError>,
) -> Result<T, StorageError> {
    with_gpu(ordinal, |_| work())
}

/// The GPU's identity, which is the same in every process, unlike its ordinal.
pub fn uuid(ordinal: u32) -> Result<[u8; 16], StorageError> {
    let uuid = result::device::get_uuid(device(ordinal)?).map_err(failed("cuDeviceGetUuid"))?;
    Ok(uuid.bytes.map(|byte| byte.to_ne_bytes()[0]))
}

/// This process's ordinal for a GPU, if it can see it.
pub fn ordinal_of(wanted: [u8; 16]) -> Option<u32> {
    (0..device_count()).find(|&ordinal| uuid(ordinal).is_ok_and(|uuid| uuid == wanted))
}

/// The GPU's PCI address as sysfs spells it, such as `0000:3b:00.0`.
pub fn pci_bus_id(ordinal: u32) -> Result<String, StorageError> {
    let device = device(ordinal)?;
    let mut text = [0u8; 32];
    // SAFETY: the driver writes at most the 31 bytes that it is told of.
    unsafe { sys::cuDeviceGetPCIBusId(text.as_mut_ptr().cast(), 31, device) }
        .result()
        .map_err(failed("cuDeviceGetPCIBusId"))?;
    Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().to_lowercase())
}

/// Copies between any mix of host and device addresses. The copy is complete on return.
///
/// # Safety
/// For the whole call `src` is readable and `dst` writable for `len` bytes, and they do not overlap.
pub unsafe fn copy(dst: usize, src: usize, len: usize, ordinal: u32) -> Result<(), StorageError> {
    run(ordinal, "cuMemcpyAsync", |stream| {
        // SAFETY: the caller vouches for both ranges until `run` has waited for the stream.
        unsafe { sys::cuMemcpyAsync(dst as u64, src as u64, len, stream) }
    })
}

/// Sets device memory to one value. The fill is complete on return.
///
/// # Safety
/// For the whole call `dst` is writable device memory for `len` bytes.
pub(crate) unsafe fn fill(
    dst: usize,
    value: u8,
    len: usize,
    ordinal: u32,
) -> Result<(), StorageError> {
    run(ordinal, "cuMemsetD8Async", |stream| {
        // SAFETY: the caller vouches for the range until `run` has waited for the stream.
        unsafe { sys::cuMemsetD8Async(dst as u64, value, len, stream) }
    })
}

/// Makes what a network card has written to the GPU visible to kernels launched after this.
pub fn flush_remote_writes(ordinal: u32) -> Result<(), StorageError> {
    use sys::CUflushGPUDirectRDMAWritesScope::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER as OWNER;
    use sys::CUflushGPUDirectRDMAWritesTarget::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX as CURRENT;

    with_gpu(ordinal, |gpu| {
        if gpu.orders_remote_writes {
            return Ok(());
        }
        // SAFETY: the call takes no pointers, and a context is current.
        unsafe { sys::cuFlushGPUDirectRDMAWrites(CURRENT, OWNER) }
            .result()
            .map_err(failed("cuFlushGPUDirectRDMAWrites"))
    })
}

fn device(ordinal: u32) -> Result<sys::CUdevice, StorageError> {
    let count = device_count();
    if ordinal >= count {
        return Err(StorageError::NoDevice { device: ordinal, count });
    }
    result::device::get(ordinal as i32).map_err(failed("cuDeviceGet"))
}

fn run(
    ordinal: u32,
    call: &'static str,
    enqueue: impl FnOnce(sys::CUstream) -> sys::CUresult,
) -> Result<(), StorageError> {
    with_gpu(ordinal, |gpu| {
        enqueue(gpu.stream).result().map_err(failed(call))?;
        // SAFETY: the stream is never destroyed.
        unsafe { result::stream::synchronize(gpu.stream) }.map_err(failed(call))
    })
}

fn with_gpu<T>(
    ordinal: u32,
    work: impl FnOnce(&Gpu) -> Result<T, StorageError>,
) -> Result<T, StorageError> {
    device(ordinal)?;
    let previous = result::ctx::get_current().map_err(failed("cuCtxGetCurrent"))?;
    let outcome = bind(ordinal).and_then(work);
    // SAFETY: this context was current on this thread a moment ago; null means none.
    let restored = unsafe { result::ctx::set_current(previous.unwrap_or(std::ptr::null_mut())) };
    if let Err(error) = restored {
        tracing::warn!(%error, "the thread's CUDA context could not be restored");
    }
    outcome
}

fn bind(ordinal: u32) -> Result<&'static Gpu, StorageError> {
    static GPUS: Mutex<BTreeMap<u32, &'static Gpu>> = Mutex::new(BTreeMap::new());

    let known = GPUS.lock().get(&ordinal).copied();
    let gpu = match known {
        Some(gpu) => gpu,
        // Opening takes up to a second, so it is done outside the lock that other GPUs' users take.
        None => {
            let opened = open(ordinal)?;
            *GPUS.lock().entry(ordinal).or_insert_with(|| Box::leak(Box::new(opened)))
        }
    };
    // SAFETY: the context is retained for the life of the process.
    unsafe { result::ctx::set_current(gpu.context.cu_ctx()) }.map_err(failed("cuCtxSetCurrent"))?;
    Ok(gpu)
}

fn open(ordinal: u32) -> Result<Gpu, StorageError> {
    use sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING as ORDERING;

    device(ordinal)?;
    let context = CudaContext::new(ordinal as usize).map_err(failed("cuDevicePrimaryCtxRetain"))?;
    let ordering = context.attribute(ORDERING).map_err(failed("cuDeviceGetAttribute"))?;
    let stream = result::stream::create(result::stream::StreamKind::NonBlocking)
        .map_err(failed("cuStreamCreate"))?;
    Ok(Gpu { context, stream, orders_remote_writes: ordering != 0 })
}
