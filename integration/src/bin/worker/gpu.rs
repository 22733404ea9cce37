//! The worker's own GPU work, standing in for a model's. It has its own bindings, as an engine would.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use cudarc::driver::result::stream::StreamKind;
use cudarc::driver::{CudaContext, CudaStream, result, sys};
use kvferry::{DeviceStorage, Event, MemoryDescriptor, Stream};

const KERNELS: &CStr = c"
.version 7.0
.target sm_70
.address_size 64
.visible .entry spin(.param .u64 nanoseconds) {
    .reg .u64 end, now;
    .reg .pred early;
    ld.param.u64 end, [nanoseconds];
    mov.u64 now, %globaltimer;
    add.u64 end, end, now;
again:
    mov.u64 now, %globaltimer;
    setp.lt.u64 early, now, end;
    @early bra again;
    ret;
}
.visible .entry store(.param .u64 address) {
    .reg .u64 to;
    ld.param.u64 to, [address];
    st.global.u64 [to], to;
    ret;
}";

pub struct Gpu {
    stream: Arc<CudaStream>,
    event: sys::CUevent,
    spin: sys::CUfunction,
    store: sys::CUfunction,
    /// Dropping one lets its stall end.
    stalls: Vec<mpsc::Sender<()>>,
    capturing: Option<sys::CUstream>,
    /// Both ends of every copy queued so far. Freeing one would wait for the GPU.
    in_use: Vec<Arc<DeviceStorage>>,
}

impl Gpu {
    pub fn new() -> Self {
        let stream = CudaContext::new(0).and_then(|context| context.new_stream()).expect("a GPU");
        let event = result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING);
        // SAFETY: the context is current, the text is PTX ending in a NUL, and it is never unloaded.
        let [spin, store] = unsafe {
            let module = result::module::load_data(KERNELS.as_ptr().cast()).expect("valid PTX");
            [c"spin", c"store"]
                .map(|name| result::module::get_function(module, name.into()).unwrap())
        };
        let (event, stalls, in_use) = (event.expect("an event"), Vec::new(), Vec::new());
        Self { stream, event, spin, store, stalls, capturing: None, in_use }
    }

    pub fn stream(&self) -> Stream {
        // SAFETY: the stream is of GPU 0's primary context, and lasts as long as the worker's commands.
        unsafe { Stream::from_raw(self.stream.cu_stream() as usize) }
    }

    pub fn event(&self) -> Event {
        // SAFETY: the event is never destroyed, nor recorded during a capture.
        unsafe { Event::from_raw(self.event as usize) }
    }

    pub fn record_event(&self) {
        // SAFETY: both are live, and of one context.
        unsafe { result::event::record(self.event, self.stream.cu_stream()) }.expect("it records");
    }

    pub fn spin_then_copy(
        &mut self,
        time: Duration,
        from: Arc<DeviceStorage>,
        to: Arc<DeviceStorage>,
    ) {
        assert_eq!(from.len(), to.len());
        let stream = self.stream.cu_stream();
        launch(self.spin, time.as_nanos() as u64, stream);
        // SAFETY: the two storages have one length, and stay in `in_use`.
        unsafe {
            result::memcpy_dtod_async(to.addr() as u64, from.addr() as u64, to.len(), stream)
        }
        .expect("the copy is queued");
        self.in_use.extend([from, to]);
    }

    pub fn stall(&mut self) {
        unsafe extern "C" fn wait(end: *mut c_void) {
            // SAFETY: `stall` has given up this box, and the driver calls this once.
            let _ = unsafe { Box::from_raw(end.cast::<mpsc::Receiver<()>>()) }.recv();
        }
        let (stall, end) = mpsc::channel();
        self.stalls.push(stall);
        let end = Box::into_raw(Box::new(end)).cast();
        // SAFETY: the stream is live, and `wait` calls no CUDA.
        unsafe { sys::cuLaunchHostFunc(self.stream.cu_stream(), Some(wait), end) }
            .result()
            .unwrap();
    }

    pub fn resume(&mut self) {
        self.stalls.remove(0);
    }

    pub fn synchronize(&self) {
        self.stream.synchronize().expect("the worker's GPU work succeeds");
    }

    /// In CUDA's strictest mode, which is PyTorch's default.
    pub fn begin_capture(&mut self, blocking: bool) {
        let kind = if blocking { StreamKind::Default } else { StreamKind::NonBlocking };
        let stream = *self.capturing.insert(result::stream::create(kind).expect("a stream"));
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
        // SAFETY: the stream is new, and is never destroyed.
        unsafe { sys::cuStreamBeginCapture_v2(stream, mode) }.result().expect("the capture begins");
        launch(self.spin, 0, stream);
    }

    /// Says whether the graph came out whole.
    pub fn end_capture(&mut self) -> bool {
        let stream = self.capturing.take().expect("a capture has begun");
        // SAFETY: the stream is live, and the driver writes only the graph's handle.
        unsafe { sys::cuStreamEndCapture(stream, &mut null_mut()) }.result().is_ok()
    }

    /// Runs a kernel that faults, after which every call in the context fails.
    pub fn fault(&self) {
        launch(self.store, 8, self.stream.cu_stream());
        self.stream.synchronize().expect_err("the kernel faults");
    }
}

fn launch(kernel: sys::CUfunction, mut argument: u64, stream: sys::CUstream) {
    let mut arguments = [(&raw mut argument).cast()];
    // SAFETY: both kernels take one u64, and touch no memory that this process has.
    unsafe { result::launch_kernel(kernel, (1, 1, 1), (1, 1, 1), 0, stream, &mut arguments) }
        .expect("the kernel starts");
}
