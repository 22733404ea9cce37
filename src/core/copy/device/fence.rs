//! Ordering the library's kernels after the caller's.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Arc, OnceLock, mpsc};

use parking_lot::Mutex;

use crate::cuda::Gpu;
use crate::cuda::driver::{self, Failure, Handle, Status, output};
use crate::error::ensure;
use crate::error::{ErrorKind, Result};

/// One of the caller's CUDA streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream(pub(super) Handle);

impl Stream {
    /// Wraps a `CUstream` or `cudaStream_t`. Zero is the legacy default stream.
    ///
    /// # Safety
    /// Whenever the result is passed to this library, `handle` must be a live stream in the primary
    /// context of the device that the call concerns.
    pub unsafe fn from_raw(handle: usize) -> Self {
        Self(handle)
    }
}

/// One of the caller's CUDA events.
///
/// A call that takes one waits for the work that the event stood for at the time of the call, as
/// `cudaStreamWaitEvent` does. Once it has returned, the event may be recorded again or destroyed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event(Handle);

impl Event {
    /// Wraps a `CUevent` or `cudaEvent_t`. Zero is an event that was never recorded.
    ///
    /// # Safety
    /// Whenever the result is passed to this library, `handle` must be zero, or a live event that
    /// was not last recorded during a graph capture.
    pub unsafe fn from_raw(handle: usize) -> Self {
        Self(handle)
    }
}

/// The caller's GPU work that must finish before a transfer touches its blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum After {
    /// All that is queued on the device.
    #[default]
    Context,
    Stream(Stream),
    Event(Event),
}

/// A point in a device's queued work.
#[derive(Debug)]
pub struct Fence {
    gpu: Arc<Gpu>,
    mark: Mark,
}

#[derive(Debug)]
enum Mark {
    Passed,
    /// Marking the context or the default stream now would end a graph capture, so it is done once
    /// the capture is over. A later mark only covers more work.
    Postponed(After),
    Event(Handle),
    Waited(Outcome),
}

type Outcome = Arc<OnceLock<Result<()>>>;

impl Fence {
    /// Marks the work that is queued so far, and returns at once.
    pub fn record(device: u32, after: After) -> Result<Self> {
        let mut fence = Self { gpu: Gpu::get(device)?, mark: Mark::Postponed(after) };
        fence.try_to_mark(after)?;
        Ok(fence)
    }

    fn try_to_mark(&mut self, after: After) -> Result<()> {
        let Self { gpu, mark } = self;
        let current = gpu.enter()?;
        // SAFETY: the context is current, and `Stream` and `Event` promise live handles.
        unsafe {
            match after {
                After::Event(Event(0)) => *mark = Mark::Passed,
                After::Event(Event(theirs)) if has_finished(gpu, theirs)? => *mark = Mark::Passed,
                // A stream that waits for their event passes its present state on to ours.
                After::Event(Event(theirs)) => {
                    let (ours, relay) = (mark.new_event()?, current.new_stream(0)?);
                    let relayed = driver::cuStreamWaitEvent(relay, theirs, 0)
                        .and_then(|()| driver::cuEventRecord(ours, relay));
                    driver::cuStreamDestroy_v2(relay).and(relayed)?;
                }
                After::Stream(stream) if !can_record_on(stream)? => {}
                After::Stream(Stream(stream)) => driver::cuEventRecord(mark.new_event()?, stream)?,
                After::Context if !can_record_on(Stream(0))? => {}
                After::Context if !gpu.has_context_events => {
                    *mark = Mark::Waited(wait_in_a_thread(gpu)?);
                }
                After::Context => driver::cuCtxRecordEvent(gpu.context, mark.new_event()?)
                    .map_err(context_failed)?,
            }
        }
        Ok(())
    }

    /// Whether the marked work has finished. It never waits for that work, but any call to the driver
    /// can be held up by another thread's.
    pub fn is_done(&mut self) -> Result<bool> {
        match &self.mark {
            Mark::Passed => Ok(true),
            &Mark::Postponed(after) => self.try_to_mark(after).map(|()| false),
            Mark::Waited(outcome) => outcome.get().cloned().transpose().map(|done| done.is_some()),
            &Mark::Event(event) => {
                let _current = self.gpu.enter()?;
                // SAFETY: the event lives until `self` is dropped.
                unsafe { has_finished(&self.gpu, event) }
            }
        }
    }
}

impl Mark {
    /// Becomes a new event. A context must be current.
    fn new_event(&mut self) -> Result<Handle, Failure> {
        // SAFETY: the driver writes only the event.
        output(|event| unsafe { driver::cuEventCreate(event, driver::EVENT_DISABLE_TIMING) })
            .inspect(|&event| *self = Self::Event(event))
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        if let Mark::Event(event) = self.mark
            && let Ok(_current) = self.gpu.enter()
        {
            // SAFETY: the event is this fence's own. The driver frees a pending one later.
            let _ = unsafe { driver::cuEventDestroy_v2(event) };
        }
    }
}

/// # Safety
/// The event is live.
unsafe fn has_finished(gpu: &Gpu, event: Handle) -> Result<bool> {
    // SAFETY: the caller vouches for the event.
    match unsafe { driver::cuEventQuery(event) } {
        Ok(()) => Ok(true),
        Err(Failure { status: Status::NOT_READY, .. }) => Ok(false),
        Err(Failure { status, .. }) => Err(ErrorKind::Memory
            .because(format!("the work queued on GPU {} failed: {status}", gpu.ordinal))),
    }
}

/// False for the legacy default stream while a stream that it waits for is being captured.
fn can_record_on(Stream(stream): Stream) -> Result<bool> {
    // SAFETY: `Stream` promises a live stream, and the driver writes only the status.
    match output(|status| unsafe { driver::cuStreamIsCapturing(stream, status) }) {
        Err(Failure { status: Status::CAPTURE_IMPLICIT, .. }) => Ok(false),
        status => {
            ensure!(
                status? == 0,
                InvalidArgument,
                "the stream is being captured into a CUDA graph, so its work is not running; \
                 make this call after the graph's launch"
            );
            Ok(true)
        }
    }
}

/// CUDA has no way to ask whether a non-blocking stream is being captured, short of its handle.
fn context_failed(failure: Failure) -> crate::error::Error {
    match failure.status {
        Status::CAPTURE_UNSUPPORTED => ErrorKind::InvalidArgument.because(
            "with no stream or event the call waits for the whole GPU, which CUDA forbids while a \
             graph is being captured, and that capture has failed too; pass a stream or an event",
        ),
        _ => failure.into(),
    }
}

/// Older drivers can only wait for a whole context, so a thread for each device does that.
fn wait_in_a_thread(gpu: &Arc<Gpu>) -> Result<Outcome> {
    static WAITERS: Mutex<BTreeMap<u32, mpsc::Sender<Outcome>>> = Mutex::new(BTreeMap::new());
    let failed = |error: &dyn std::fmt::Display| {
        ErrorKind::Memory.because(format!("no thread can wait for GPU {}: {error}", gpu.ordinal))
    };
    let mut waiters = WAITERS.lock();
    let waiter = match waiters.entry(gpu.ordinal) {
        Entry::Occupied(entry) => entry.into_mut(),
        Entry::Vacant(entry) => {
            let ((sender, requests), gpu) = (mpsc::channel(), gpu.clone());
            let thread = std::thread::Builder::new().name("kvferry-wait".into());
            thread.spawn(move || wait_for_context(&gpu, requests)).map_err(|e| failed(&e))?;
            entry.insert(sender)
        }
    };
    let outcome = Outcome::default();
    waiter.send(outcome.clone()).map_err(|error| failed(&error))?;
    Ok(outcome)
}

fn wait_for_context(gpu: &Gpu, requests: mpsc::Receiver<Outcome>) {
    while let Ok(first) = requests.recv() {
        // A wait answers only for the fences that were made before it began.
        let batch: Vec<_> = std::iter::once(first).chain(requests.try_iter()).collect();
        // SAFETY: the context is current.
        let result = gpu.enter().and_then(|_current| unsafe { driver::cuCtxSynchronize() });
        for outcome in batch {
            outcome.get_or_init(|| result.map_err(context_failed));
        }
    }
}
