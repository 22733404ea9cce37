//! Gets a GPU ready for a device ring. That takes seconds, so it has a thread apart from the owners.

use std::collections::BTreeSet;
use std::sync::Arc;

use kvferry_core::cuda::{self, Gpu};
use kvferry_core::wire::local;
use parking_lot::Mutex;

use super::obstacle::obstacle;
use super::trial::prove_gpudirect;
use crate::protocol::{Cause, Fallback};

#[derive(Debug, Default)]
pub(super) struct Gpus {
    /// Each GPU and port that has passed the trial. A failure is tried again for the next worker, so
    /// that mending the node needs no restart.
    proven: Mutex<BTreeSet<(u32, String)>>,
}

impl Gpus {
    /// Opens the agent's context on the GPU, which closes again unless memory is made in it. `port` is
    /// the RDMA card's that must reach that memory.
    pub fn open(&self, gpu: &local::Gpu, port: Option<&str>) -> Result<Arc<Gpu>, Fallback> {
        let ordinal = find(gpu)?;
        if let Some(pair) = port.map(|port| (ordinal, port.to_owned()))
            && !self.proven.lock().contains(&pair)
        {
            prove_gpudirect(ordinal, &pair.1)?;
            self.proven.lock().insert(pair);
        }
        Gpu::lease(ordinal).map_err(obstacle)
    }
}

/// This process's ordinal for a worker's GPU.
pub(super) fn find(gpu: &local::Gpu) -> Result<u32, Fallback> {
    cuda::ordinal_of(gpu.uuid).ok_or_else(|| match cuda::require_gpu(0) {
        Err(error @ kvferry::StorageError::UnusableDriver { .. }) => obstacle(error),
        _ => Cause::NoGpu.because(format!(
            "the agent sees {} GPUs, and the worker's is not among them; give it the NVIDIA driver \
             and every GPU, and check its CUDA_VISIBLE_DEVICES",
            cuda::device_count()
        )),
    })
}
