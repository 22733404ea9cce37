//! The driver's functions, as `cuda.h` declares them.
//!
//! They are bound here, and not by a crate, for two reasons. Only `libcuda.so.1` may be loaded:
//! `libcuda.so` is often a toolkit's stub, which sees no GPU. And a function that an older driver
//! lacks must give an error, not a panic.

#![allow(non_snake_case, clippy::missing_safety_doc, clippy::too_many_arguments)]

use std::ffi::{CStr, c_char, c_void};
use std::fmt;
use std::sync::OnceLock;

use libloading::Library;

use crate::error::ErrorKind;
use crate::storage_error::StorageError;

/// A context, stream, event, module or function. Zero is none, or the legacy default stream.
pub type Handle = usize;

#[repr(C)]
pub struct IpcHandle(pub [u8; 64]);

pub const STREAM_NON_BLOCKING: u32 = 1;
pub const EVENT_DISABLE_TIMING: u32 = 2;

/// A `CUresult` other than success.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(i32);

impl Status {
    pub const OUT_OF_MEMORY: Self = Self(2);
    pub const NO_DEVICE: Self = Self(100);
    pub const NOT_FOUND: Self = Self(500);
    pub const NOT_READY: Self = Self(600);
    pub const PEER_ACCESS_ALREADY_ENABLED: Self = Self(704);
    pub const CAPTURE_UNSUPPORTED: Self = Self(900);
    pub const CAPTURE_IMPLICIT: Self = Self(906);
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut name, mut text) = (c"CUDA error".as_ptr(), c"unknown".as_ptr());
        // SAFETY: the driver writes only the two pointers, and on success they are static strings.
        let described = unsafe {
            cuGetErrorName(self.0, &mut name)
                .and_then(|()| cuGetErrorString(self.0, &mut text))
                .map(|()| [name, text].map(|words| CStr::from_ptr(words).to_string_lossy()))
        };
        match described {
            Ok([name, text]) => write!(f, "{name} ({text})"),
            Err(_) => write!(f, "CUDA error {}", self.0),
        }
    }
}

impl std::error::Error for Status {}

/// A call that has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{call} failed: {status}")]
pub struct Failure {
    pub call: &'static str,
    pub status: Status,
}

impl From<Failure> for StorageError {
    fn from(Failure { call, status }: Failure) -> Self {
        Self::Cuda { call, source: Box::new(status) }
    }
}

impl From<Failure> for crate::error::Error {
    fn from(failure: Failure) -> Self {
        ErrorKind::Memory.because(failure.to_string())
    }
}

/// The driver's library, which is never unloaded, or what the loader said.
pub(super) fn library() -> Result<&'static Library, libloading::Error> {
    static LIBRARY: OnceLock<Library> = OnceLock::new();
    if let Some(library) = LIBRARY.get() {
        return Ok(library);
    }
    // SAFETY: the library's initialisers ask nothing of us.
    let library = unsafe { Library::new("libcuda.so.1") }?;
    Ok(LIBRARY.get_or_init(|| library))
}

macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $type:ty),*);)*) => {$(
        pub unsafe fn $name($($argument: $type),*) -> Result<(), Failure> {
            type Function = unsafe extern "C" fn($($type),*) -> i32;
            static FUNCTION: OnceLock<Option<Function>> = OnceLock::new();
            let call = stringify!($name);
            // SAFETY: the symbol has this signature, and its library stays loaded.
            let find = || Some(*unsafe { library().ok()?.get::<Function>(call) }.ok()?);
            // SAFETY: the caller meets the function's own requirements.
            match FUNCTION.get_or_init(find).map(|function| unsafe { function($($argument),*) }) {
                Some(0) => Ok(()),
                code => Err(Failure { call, status: code.map_or(Status::NOT_FOUND, Status) }),
            }
        }
    )*};
}

functions! {
    fn cuInit(flags: u32);
    fn cuDriverGetVersion(version: *mut i32);
    fn cuGetErrorName(status: i32, name: *mut *const c_char);
    fn cuGetErrorString(status: i32, text: *mut *const c_char);

    fn cuDeviceGetCount(count: *mut i32);
    fn cuDeviceGet(device: *mut i32, ordinal: i32);
    fn cuDeviceGetAttribute(value: *mut i32, attribute: u32, device: i32);
    fn cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: i32);
    fn cuDeviceGetPCIBusId(text: *mut u8, len: i32, device: i32);
    fn cuDeviceCanAccessPeer(can: *mut i32, device: i32, peer: i32);

    fn cuDevicePrimaryCtxRetain(context: *mut Handle, device: i32);
    fn cuDevicePrimaryCtxRelease_v2(device: i32);
    fn cuCtxGetCurrent(context: *mut Handle);
    fn cuCtxSetCurrent(context: Handle);
    fn cuCtxSynchronize();
    fn cuCtxRecordEvent(context: Handle, event: Handle);
    fn cuCtxEnablePeerAccess(peer: Handle, flags: u32);
    fn cuCtxGetStreamPriorityRange(lowest: *mut i32, highest: *mut i32);
    fn cuThreadExchangeStreamCaptureMode(mode: *mut u32);
    fn cuFlushGPUDirectRDMAWrites(target: u32, scope: u32);

    fn cuStreamCreateWithPriority(stream: *mut Handle, flags: u32, priority: i32);
    fn cuStreamDestroy_v2(stream: Handle);
    fn cuStreamSynchronize(stream: Handle);
    fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32);
    fn cuStreamIsCapturing(stream: Handle, status: *mut u32);
    fn cuEventCreate(event: *mut Handle, flags: u32);
    fn cuEventDestroy_v2(event: Handle);
    fn cuEventRecord(event: Handle, stream: Handle);
    fn cuEventQuery(event: Handle);

    fn cuMemAlloc_v2(addr: *mut usize, len: usize);
    fn cuMemFree_v2(addr: usize);
    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    fn cuMemGetAddressRange_v2(base: *mut usize, len: *mut usize, addr: usize);
    fn cuPointerGetAttributes(count: u32, names: *const u32, values: *mut *mut c_void, addr: usize);
    fn cuMemHostRegister_v2(addr: usize, len: usize, flags: u32);
    fn cuMemHostUnregister(addr: usize);
    fn cuMemHostGetDevicePointer_v2(on_device: *mut usize, addr: usize, flags: u32);
    fn cuIpcGetMemHandle(handle: *mut IpcHandle, addr: usize);
    fn cuIpcOpenMemHandle_v2(addr: *mut usize, handle: IpcHandle, flags: u32);
    fn cuIpcCloseMemHandle(addr: usize);
    fn cuMemcpyAsync(to: usize, from: usize, len: usize, stream: Handle);
    fn cuMemcpyHtoDAsync_v2(to: usize, from: *const c_void, len: usize, stream: Handle);
    fn cuMemsetD8Async(to: usize, value: u8, len: usize, stream: Handle);

    fn cuModuleLoadData(module: *mut Handle, image: *const c_char);
    fn cuModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char);
    fn cuLaunchKernel(
        function: Handle,
        grid_x: u32, grid_y: u32, grid_z: u32,
        block_x: u32, block_y: u32, block_z: u32,
        shared_bytes: u32, stream: Handle, parameters: *mut *mut c_void, extra: *mut *mut c_void
    );
}

/// The value that a call writes through its first argument.
pub fn output<T: Default>(call: impl FnOnce(&mut T) -> Result<(), Failure>) -> Result<T, Failure> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}
