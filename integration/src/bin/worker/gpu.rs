//! The worker's own GPU work, standing in for a model's.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{CudaContext, CudaStream, result, sys};
use kvferry::{DeviceStorage, MemoryDescriptor, Stream};

const SPIN: &CStr = c"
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
}";

pub struct Gpu {
    stream: Arc<CudaStream>,
    spin: sys::CUfunction,
    /// Both ends of every copy queued so far. Freeing one would wait for the GPU.
    in_use: Vec<Arc<DeviceStorage>>,
}

impl Gpu {
    pub fn new() -> Self {
        let stream = CudaContext::new(0).and_then(|context| context.new_stream()).expect("a GPU");
        // SAFETY: the context is current, the text is PTX ending in a NUL, and it is never unloaded.
        let spin = unsafe {
            let module = result::module::load_data(SPIN.as_ptr().cast()).expect("valid PTX");
            result::module::get_function(module, c"spin".into()).expect("the kernel")
        };
        Self { stream, spin, in_use: Vec::new() }
    }

    pub fn stream(&self) -> Stream {
        // SAFETY: the stream is of GPU 0's primary context, and lasts as long as the worker's commands.
        unsafe { Stream::from_raw(self.stream.cu_stream() as usize) }
    }

    pub fn spin_then_copy(
        &mut self,
        time: Duration,
        from: Arc<DeviceStorage>,
        to: Arc<DeviceStorage>,
    ) {
        assert_eq!(from.len(), to.len());
        let (stream, mut nanoseconds) = (self.stream.cu_stream(), time.as_nanos() as u64);
        let mut arguments = [(&raw mut nanoseconds).cast()];
        // SAFETY: the kernel takes one u64, and the two storages have one length and stay in `in_use`.
        unsafe {
            result::launch_kernel(self.spin, (1, 1, 1), (1, 1, 1), 0, stream, &mut arguments)
                .expect("the kernel starts");
            result::memcpy_dtod_async(to.addr() as u64, from.addr() as u64, to.len(), stream)
                .expect("the copy is queued");
        }
        self.in_use.extend([from, to]);
    }

    pub fn synchronize(&self) {
        self.stream.synchronize().expect("the worker's GPU work succeeds");
    }
}
