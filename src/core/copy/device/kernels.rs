//! The gather and scatter kernels, loaded once on each GPU.

use std::collections::BTreeMap;
use std::ffi::CStr;

use parking_lot::Mutex;

use crate::cuda::Gpu;
use crate::cuda::driver::{self, Handle, output};
use crate::error::{ErrorKind, Result};

const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");

#[derive(Clone, Copy)]
pub(super) struct Kernels {
    pub gather: Handle,
    pub scatter: Handle,
}

impl Kernels {
    /// The first call for a GPU takes a second or two, while the driver assembles the PTX.
    pub fn load(gpu: &Gpu) -> Result<Self> {
        static LOADED: Mutex<BTreeMap<u32, Kernels>> = Mutex::new(BTreeMap::new());

        if let Some(kernels) = LOADED.lock().get(&gpu.ordinal) {
            return Ok(*kernels);
        }
        let _current = gpu.enter()?;
        // SAFETY: the context is current, and the text ends in a NUL. The module is never unloaded.
        let module =
            output(|module| unsafe { driver::cuModuleLoadData(module, PTX.as_ptr().cast()) });
        let kernels = module.and_then(|module| {
            let find = |name: &CStr| {
                // SAFETY: the driver writes only the function.
                output(|found| unsafe { driver::cuModuleGetFunction(found, module, name.as_ptr()) })
            };
            Ok(Self { gather: find(c"gather")?, scatter: find(c"scatter")? })
        });
        let kernels = kernels.map_err(|failure| {
            ErrorKind::Memory.because(format!(
                "kvferry's kernels cannot be loaded on GPU {}: {failure}; they need a few MiB of free \
                 memory, and compute capability 7.0 or later",
                gpu.ordinal
            ))
        })?;
        Ok(*LOADED.lock().entry(gpu.ordinal).or_insert(kernels))
    }
}
