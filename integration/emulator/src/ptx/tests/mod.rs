#![allow(unsafe_code)]

mod faults;
mod instructions;
mod shipped;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::{Fault, Kernel, Launch, Window, parse};

/// Where kernels see the tests' memory.
const BASE: u64 = 0x7000_0000_0000;

/// Runs a kernel with `memory` as all of global memory.
fn run_in(memory: &mut [u64], kernel: &Kernel, launch: &Launch) -> Result<(), Fault> {
    let (len, host) = (size_of_val(memory) as u64, memory.as_mut_ptr() as usize);
    // SAFETY: the memory is borrowed for as long as the window lives.
    let window = unsafe { Window::new(BASE, len, host, Arc::new(AtomicBool::new(true))) };
    launch.run(kernel, &[window], &|| false)
}

/// A kernel around `body`, which finds the thread's number in `%t` and the address of its own word
/// of memory in `%out`.
fn kernel_text(body: &str) -> String {
    format!(
        ".version 8.0\n.target sm_70\n.address_size 64
        .visible .entry test(.param .u64 base) {{
            .reg .pred %p<4>; .reg .b16 %h<4>; .reg .b32 %t, %r<4>; .reg .b64 %out, %d<4>;
            .shared .align 8 .b8 scratch[512];
            ld.param.u64 %out, [base];
            mov.u32 %t, %tid.x;
            mad.wide.u32 %out, %t, 8, %out;
            {body}
        }}"
    )
}

/// Runs one block of [`kernel_text`], and returns each thread's word.
fn run(threads: u32, body: &str) -> Result<Vec<u64>, Fault> {
    let module = parse(&kernel_text(body)).unwrap();
    let launch =
        Launch { grid: [1; 3], block: [threads, 1, 1], parameters: BASE.to_le_bytes().into() };
    let mut memory = vec![0; threads as usize];
    run_in(&mut memory, &module.kernels[0], &launch).map(|()| memory)
}
