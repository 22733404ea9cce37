//! A loop of matrix products that fills the GPU, as a model would.
#![allow(unsafe_code)]

use std::ffi::{CString, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use anyhow::{Result, anyhow, ensure};
use kvferry::{DeviceStorage, MemoryDescriptor};
use kvferry_core::cuda::driver::{self, output};

use crate::protocol::now;

/// The matrices' side. One product takes a few milliseconds.
const SIDE: u32 = 2048;
const BLOCK: u32 = 16;

pub struct Multiplier {
    stop: Arc<AtomicBool>,
    thread: JoinHandle<Result<Vec<f64>>>,
}

impl Multiplier {
    /// Returns once the first product is complete, or the loop has failed.
    pub fn start() -> Result<Self> {
        let stop = Arc::new(AtomicBool::new(false));
        let (running, wait) = std::sync::mpsc::channel::<()>();
        let stopped = stop.clone();
        let mut running = Some(running);
        let thread = std::thread::Builder::new().spawn(move || {
            multiply(|| {
                drop(running.take());
                !stopped.load(Ordering::Relaxed)
            })
        })?;
        let _ = wait.recv();
        Ok(Self { stop, thread })
    }

    /// When each product was complete.
    pub fn stop(self) -> Result<Vec<f64>> {
        self.stop.store(true, Ordering::Relaxed);
        self.thread.join().map_err(|_| anyhow!("the matrix loop panicked"))?
    }
}

fn multiply(mut again: impl FnMut() -> bool) -> Result<Vec<f64>> {
    let ones = 1f32.to_ne_bytes().repeat((SIDE * SIDE) as usize);
    let matrix = || DeviceStorage::new(ones.len(), 0);
    let matrices = [matrix()?, matrix()?, matrix()?];
    matrices[..2].iter().try_for_each(|matrix| matrix.write_at(0, &ones))?;
    let current = matrices[0].gpu().enter()?;
    let ptx = CString::new(include_str!("matmul.ptx"))?;
    // SAFETY: a context is current, the texts end in a zero, and the module is never unloaded.
    let kernel = unsafe {
        let module = output(|module| driver::cuModuleLoadData(module, ptx.as_ptr()))?;
        output(|kernel| driver::cuModuleGetFunction(kernel, module, c"matmul".as_ptr()))?
    };
    let queue = current.new_stream(0)?;

    let ([mut a, mut b, mut c], mut side) = (matrices.each_ref().map(|m| m.addr() as u64), SIDE);
    let mut parameters: [*mut c_void; 4] =
        [(&raw mut a).cast(), (&raw mut b).cast(), (&raw mut c).cast(), (&raw mut side).cast()];
    let (grid, given, extra) = (SIDE / BLOCK, parameters.as_mut_ptr(), std::ptr::null_mut());
    let mut done = Vec::new();
    while done.is_empty() || again() {
        // SAFETY: the parameters are the kernel's, the grid covers the matrices exactly, and the
        // kernel has finished before they can be freed. The stream is never destroyed.
        unsafe {
            driver::cuLaunchKernel(kernel, grid, grid, 1, BLOCK, BLOCK, 1, 0, queue, given, extra)?;
            driver::cuStreamSynchronize(queue)?;
        }
        done.push(now());
    }
    let mut last = [0; 4];
    matrices[2].read_at(ones.len() - 4, &mut last)?;
    ensure!(f32::from_ne_bytes(last) == SIDE as f32, "the matrix product is wrong");
    Ok(done)
}
