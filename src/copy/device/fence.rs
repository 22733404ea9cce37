//! Ordering the library's kernels after the caller's.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock, mpsc};

use cudarc::driver::sys;
use parking_lot::Mutex;

use super::context::{Current, cuda};
use crate::{ErrorKind, Result};

/// One of the caller's CUDA streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream(usize);

impl Stream {
    /// Wraps a `CUstream` or `cudaStream_t`. Zero is the legacy default stream.
    ///
    /// # Safety
    /// Whenever the result is passed to this library, `handle` must be a live stream in the primary
    /// context of the device that the call concerns.
    pub unsafe fn from_raw(handle: usize) -> Self {
        Self(handle)
    }

    pub(super) fn raw(self) -> sys::CUstream {
        self.0 as sys::CUstream
    }
}

/// A point in a device's queued work.
#[derive(Debug)]
pub(crate) struct Fence(Mark);

#[derive(Debug)]
enum Mark {
    Event { device: u32, event: usize },
    Waited(Outcome),
}

type Outcome = Arc<OnceLock<Result<()>>>;

/// The first driver with `cuCtxRecordEvent`.
const CUDA_12_5: i32 = 12_050;

impl Fence {
    /// Marks the work queued so far on `stream`, or with none in the whole context. Returns at once.
    pub fn record(device: u32, stream: Option<Stream>) -> Result<Self> {
        let current = Current::enter(device)?;
        let (mut version, mut event) = (0, null_mut());
        // SAFETY: the context is current, results go to locals, and `Stream` promises a live stream.
        unsafe {
            cuda!(cuDriverGetVersion(&mut version))?;
            if stream.is_none() && version < CUDA_12_5 {
                return Self::by_waiting(device);
            }
            cuda!(cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
            let fence = Self(Mark::Event { device, event: event as usize });
            match stream {
                Some(stream) => cuda!(cuEventRecord(event, stream.raw()))?,
                None => cuda!(cuCtxRecordEvent(current.context.cu_ctx(), event))?,
            }
            Ok(fence)
        }
    }

    /// Older drivers can only wait for a whole context, so a thread for each device does that.
    pub(in crate::copy) fn by_waiting(device: u32) -> Result<Self> {
        static WAITERS: Mutex<BTreeMap<u32, mpsc::Sender<Outcome>>> = Mutex::new(BTreeMap::new());
        let failed = |error: &dyn std::fmt::Display| {
            ErrorKind::Memory.because(format!("no thread can wait for GPU {device}: {error}"))
        };
        let mut waiters = WAITERS.lock();
        let waiter = match waiters.entry(device) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let (sender, requests) = mpsc::channel();
                let thread = std::thread::Builder::new().name("kvferry-fence".into());
                thread.spawn(move || wait_for_context(device, requests)).map_err(|e| failed(&e))?;
                entry.insert(sender)
            }
        };
        let outcome = Outcome::default();
        waiter.send(outcome.clone()).map_err(|error| failed(&error))?;
        Ok(Self(Mark::Waited(outcome)))
    }

    /// Whether the marked work has finished. Never waits.
    pub fn is_done(&self) -> Result<bool> {
        match &self.0 {
            Mark::Waited(outcome) => outcome.get().cloned().transpose().map(|done| done.is_some()),
            Mark::Event { device, event } => {
                let _current = Current::enter(*device)?;
                // SAFETY: the event lives until `self` is dropped.
                match unsafe { sys::cuEventQuery(*event as sys::CUevent) }.result() {
                    Ok(()) => Ok(true),
                    Err(error) if error.0 == sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
                    Err(error) => Err(ErrorKind::Memory
                        .because(format!("the work queued on GPU {device} failed: {error}"))),
                }
            }
        }
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        if let Mark::Event { device, event } = self.0
            && let Ok(_current) = Current::enter(device)
        {
            // SAFETY: the event is this fence's own. The driver frees a pending one later.
            unsafe { sys::cuEventDestroy_v2(event as sys::CUevent) };
        }
    }
}

fn wait_for_context(device: u32, requests: mpsc::Receiver<Outcome>) {
    while let Ok(first) = requests.recv() {
        // A wait answers only for the fences that were made before it began.
        let batch: Vec<_> = std::iter::once(first).chain(requests.try_iter()).collect();
        // SAFETY: the context is current.
        let result =
            Current::enter(device).and_then(|_current| unsafe { cuda!(cuCtxSynchronize()) });
        for outcome in batch {
            outcome.get_or_init(|| result.clone());
        }
    }
}
