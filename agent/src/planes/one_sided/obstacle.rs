//! Why a ring cannot be made on a GPU, in the words that status and the log give.

use bytesize::ByteSize;
use kvferry::StorageError;
use kvferry_core::limits::{CONTEXT_BYTES, WORKER_DEVICE_BYTES};

use crate::protocol::{Cause, Fallback};

/// What an error of the agent's own CUDA calls means for a device ring.
pub(super) fn obstacle(error: StorageError) -> Fallback {
    let [worker, context] =
        [WORKER_DEVICE_BYTES, CONTEXT_BYTES].map(|bytes| ByteSize(bytes as u64));
    let short_of = |what| {
        Cause::NoMemory.because(format!(
            "the GPU has no room for {what}; leave {context} free for the agent's context and, with \
             slots of the default size, {worker} for each worker"
        ))
    };
    match error {
        StorageError::NoRoomForContext { .. } => short_of("the agent's CUDA context"),
        StorageError::OutOfDeviceMemory { .. } => short_of("the ring"),
        StorageError::NoDevice { .. } | StorageError::UnusableDriver { .. } => {
            Cause::NoGpu.because(format!("in the agent, {error}"))
        }
        error => Cause::Failed.because(error.to_string()),
    }
}
