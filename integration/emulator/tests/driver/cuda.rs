//! Short ways to call the driver.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::mpsc;
use std::time::Duration;

pub use cudarc::driver::sys;
pub use sys::CUresult::*;
use sys::{CUcontext, CUevent, CUfunction, CUresult, CUstream};

pub const MIB: usize = 1 << 20;
pub const LEGACY: CUstream = null_mut();

/// Calls the driver, and gives the result.
macro_rules! cu {
    ($function:ident($($argument:expr),*)) => {
        // SAFETY: the emulator checks handles and device addresses, and each test keeps the host
        // memory that it passes alive.
        unsafe { $crate::cuda::sys::$function($($argument),*) }
    };
}

/// Calls the driver, which must succeed.
macro_rules! ok {
    ($function:ident($($argument:expr),*)) => {
        assert_eq!(cu!($function($($argument),*)), $crate::cuda::CUDA_SUCCESS)
    };
}

/// Retains a GPU's primary context, and makes it current.
pub fn context(ordinal: i32) -> CUcontext {
    let mut context = null_mut();
    ok!(cuInit(0));
    ok!(cuDevicePrimaryCtxRetain(&mut context, ordinal));
    ok!(cuCtxSetCurrent(context));
    context
}

pub fn stream(blocking: bool) -> CUstream {
    let mut stream = null_mut();
    ok!(cuStreamCreate(&mut stream, (!blocking).into()));
    stream
}

pub fn event() -> CUevent {
    let mut event = null_mut();
    ok!(cuEventCreate(&mut event, 2));
    event
}

pub fn try_alloc(bytes: usize) -> Result<u64, CUresult> {
    let mut address = 0;
    cu!(cuMemAlloc_v2(&mut address, bytes)).result().map(|()| address).map_err(|error| error.0)
}

pub fn alloc(bytes: usize) -> u64 {
    try_alloc(bytes).unwrap()
}

/// Host memory that is never freed, pinned with these flags.
pub fn pinned(bytes: usize, flags: u32) -> u64 {
    let address = vec![0u64; bytes / 8].leak().as_mut_ptr();
    ok!(cuMemHostRegister_v2(address.cast(), bytes, flags));
    address as u64
}

/// Reads a byte without waiting for any stream.
pub fn peek(address: u64) -> u8 {
    let mut byte = 0u8;
    ok!(cuMemcpyAsync(&raw mut byte as u64, address, 1, stream(false)));
    byte
}

pub fn set(address: u64, value: u8, bytes: usize) {
    ok!(cuMemsetD8_v2(address, value, bytes));
    ok!(cuStreamSynchronize(LEGACY));
}

/// Long enough for work that nothing holds back to have run.
pub fn pause() {
    std::thread::sleep(Duration::from_millis(50));
}

/// Holds up a stream until the result is dropped.
pub fn stall(stream: CUstream) -> mpsc::Sender<()> {
    unsafe extern "C" fn wait(receiver: *mut c_void) {
        // SAFETY: `stall` gave up this box, and the driver calls this once.
        let receiver = unsafe { Box::from_raw(receiver.cast::<mpsc::Receiver<()>>()) };
        let _ = receiver.recv_timeout(Duration::from_secs(30));
    }
    let (sender, receiver) = mpsc::channel();
    ok!(cuLaunchHostFunc(stream, Some(wait), Box::into_raw(Box::new(receiver)).cast()));
    sender
}

/// `poke` writes a 1 at an address, and `spin` waits for a number of nanoseconds.
pub const KERNELS: &CStr = c"
.version 8.3
.target sm_70
.address_size 64
.visible .entry poke(.param .u64 address) {
    .reg .u64 to;
    ld.param.u64 to, [address];
    st.global.u32 [to], 1;
}
.visible .entry spin(.param .u64 time) {
    .reg .u64 until, now;
    .reg .pred waiting;
    ld.param.u64 until, [time];
    mov.u64 now, %globaltimer;
    add.u64 until, until, now;
poll:
    mov.u64 now, %globaltimer;
    setp.lt.u64 waiting, now, until;
    @waiting bra poll;
}";

pub fn kernel(name: &CStr) -> CUfunction {
    let (mut module, mut function) = (null_mut(), null_mut());
    ok!(cuModuleLoadData(&mut module, KERNELS.as_ptr().cast()));
    ok!(cuModuleGetFunction(&mut function, module, name.as_ptr()));
    function
}

pub fn launch(kernel: CUfunction, mut argument: u64, stream: CUstream) -> CUresult {
    let mut arguments = [(&raw mut argument).cast()];
    cu!(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, arguments.as_mut_ptr(), null_mut()))
}

/// Runs `work` on another thread, with GPU 0's context current.
pub fn elsewhere<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let work = || {
        context(0);
        work()
    };
    std::thread::scope(|scope| scope.spawn(work).join().unwrap())
}
