//! The driver's result codes.

use std::ffi::CStr;

/// A `CUresult`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Code(pub u32);

pub type Result<T = ()> = std::result::Result<T, Code>;

macro_rules! errors {
    ($($name:ident = $number:literal, $meaning:literal;)*) => {
        impl Code {
            $(pub const $name: Self = Self($number);)*
        }

        const CODES: &[(Code, &str, &CStr)] = &[
            (Code::SUCCESS, "CUDA_SUCCESS\0", c"no error"),
            $((Code::$name, concat!("CUDA_ERROR_", stringify!($name), "\0"), $meaning),)*
        ];
    };
}

errors! {
    INVALID_VALUE = 1, c"invalid argument";
    OUT_OF_MEMORY = 2, c"out of memory";
    NOT_INITIALIZED = 3, c"the driver is not initialized";
    DEINITIALIZED = 4, c"the driver is shutting down";
    STUB_LIBRARY = 34, c"the driver is a stub library";
    DEVICE_UNAVAILABLE = 46, c"the device is busy or unavailable";
    NO_DEVICE = 100, c"there is no device";
    INVALID_DEVICE = 101, c"invalid device ordinal";
    INVALID_IMAGE = 200, c"invalid kernel image";
    INVALID_CONTEXT = 201, c"invalid device context";
    MAP_FAILED = 205, c"mapping failed";
    UNMAP_FAILED = 206, c"unmapping failed";
    ALREADY_MAPPED = 208, c"already mapped";
    NO_BINARY_FOR_GPU = 209, c"no kernel image suits the device";
    ECC_UNCORRECTABLE = 214, c"uncorrectable ECC error";
    PEER_ACCESS_UNSUPPORTED = 217, c"these devices cannot access each other";
    INVALID_PTX = 218, c"the PTX did not compile";
    NVLINK_UNCORRECTABLE = 220, c"uncorrectable NVLink error";
    JIT_COMPILER_NOT_FOUND = 221, c"there is no PTX compiler";
    UNSUPPORTED_PTX_VERSION = 222, c"the PTX is newer than the driver";
    JIT_COMPILATION_DISABLED = 223, c"compiling PTX is disabled";
    OPERATING_SYSTEM = 304, c"a system call failed";
    INVALID_HANDLE = 400, c"invalid resource handle";
    ILLEGAL_STATE = 401, c"the resource is in the wrong state";
    NOT_FOUND = 500, c"not found";
    NOT_READY = 600, c"the work has not finished";
    ILLEGAL_ADDRESS = 700, c"a kernel accessed an illegal address";
    LAUNCH_OUT_OF_RESOURCES = 701, c"the launch needs too many resources";
    LAUNCH_TIMEOUT = 702, c"the launch timed out";
    PEER_ACCESS_ALREADY_ENABLED = 704, c"peer access is already enabled";
    PEER_ACCESS_NOT_ENABLED = 705, c"peer access is not enabled";
    CONTEXT_IS_DESTROYED = 709, c"the context is destroyed";
    ASSERT = 710, c"an assertion failed in a kernel";
    TOO_MANY_PEERS = 711, c"too many peers";
    HOST_MEMORY_ALREADY_REGISTERED = 712, c"the host memory is already registered";
    HOST_MEMORY_NOT_REGISTERED = 713, c"the host memory is not registered";
    ILLEGAL_INSTRUCTION = 715, c"a kernel ran an illegal instruction";
    MISALIGNED_ADDRESS = 716, c"a kernel accessed a misaligned address";
    LAUNCH_FAILED = 719, c"the launch failed";
    NOT_PERMITTED = 800, c"operation not permitted";
    NOT_SUPPORTED = 801, c"operation not supported";
    SYSTEM_NOT_READY = 802, c"the system is not ready";
    SYSTEM_DRIVER_MISMATCH = 803, c"the driver does not match its kernel module";
    COMPAT_NOT_SUPPORTED_ON_DEVICE = 804, c"the device has no forward compatibility";
    STREAM_CAPTURE_UNSUPPORTED = 900, c"not permitted during a graph capture";
    STREAM_CAPTURE_INVALIDATED = 901, c"an earlier error invalidated the capture";
    STREAM_CAPTURE_MERGE = 902, c"two captures would be merged";
    STREAM_CAPTURE_UNMATCHED = 903, c"the capture began on another stream";
    STREAM_CAPTURE_UNJOINED = 904, c"the capture has a fork that was not joined";
    STREAM_CAPTURE_ISOLATION = 905, c"captured work would depend on work outside the capture";
    STREAM_CAPTURE_IMPLICIT = 906, c"the legacy stream would depend on a capturing stream";
    CAPTURED_EVENT = 907, c"the event was last recorded in a capture";
    STREAM_CAPTURE_WRONG_THREAD = 908, c"the capture began on another thread";
    UNKNOWN = 999, c"unknown error";
}

impl Code {
    pub const SUCCESS: Self = Self(0);

    /// Reads `2`, `OUT_OF_MEMORY` or `CUDA_ERROR_OUT_OF_MEMORY`.
    pub fn parse(text: &str) -> Option<Self> {
        let name = format!("CUDA_ERROR_{}\0", text.trim_start_matches("CUDA_ERROR_"));
        let found = CODES.iter().find(|entry| entry.1 == name || text.parse() == Ok(entry.0.0));
        found.map(|entry| entry.0)
    }

    /// The code's name in `cuda.h`, and what it means.
    pub fn describe(self) -> Option<(&'static CStr, &'static CStr)> {
        let (_, name, meaning) = CODES.iter().find(|entry| entry.0 == self)?;
        Some((CStr::from_bytes_with_nul(name.as_bytes()).ok()?, meaning))
    }
}

/// Fails with `code` unless `condition` holds.
pub fn require(condition: bool, code: Code) -> Result {
    if condition { Ok(()) } else { Err(code) }
}
