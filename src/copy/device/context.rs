//! Calling the CUDA driver from a thread that may have a context of its own.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::{CudaContext, sys};

use crate::Result;

/// Calls a function of the driver, and names it in the error.
macro_rules! cuda {
    ($function:ident($($argument:expr),*)) => {
        cudarc::driver::sys::$function($($argument),*).result().map_err(|error| {
            $crate::ErrorKind::Memory.because(format!("{} failed: {error}", stringify!($function)))
        })
    };
}
pub(super) use cuda;

/// Keeps a device's primary context current on this thread, then puts back what was there.
pub(super) struct Current {
    pub context: Arc<CudaContext>,
    previous: sys::CUcontext,
}

impl Current {
    pub fn enter(device: u32) -> Result<Self> {
        let mut previous = null_mut();
        if crate::cuda::device_count() > 0 {
            // SAFETY: the driver has started, since it found a GPU, and the result goes to a local.
            unsafe { cuda!(cuCtxGetCurrent(&mut previous))? };
        }
        Ok(Self { context: crate::cuda::context(device)?, previous })
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: `previous` is null, or was current on this thread: the raw pointer keeps us on it.
        unsafe { sys::cuCtxSetCurrent(self.previous) };
    }
}
