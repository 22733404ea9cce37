//! An emulated CUDA driver, for tests only. `docs/emulator.md` says how to use it.
//!
//! - `api` has the functions that `libcuda.so.1` exports, and the rules that each one checks.
//! - `driver` has what a process owns: contexts, streams, graph captures and memory.
//! - [`machine`] has what processes share: the GPUs' memory.
//! - `ptx` parses kernels and interprets them.

mod api;
mod code;
mod driver;
pub mod machine;
mod ptx;
pub mod settings;
mod trace;

use std::fmt::Display;
use std::io::Write;

/// Explains on stderr what an error code alone cannot.
fn report(message: impl Display) {
    let line = format!("emulated GPU (process {}): {message}\n", std::process::id());
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// Ends the process. This is for what the emulator cannot answer: an error code might send the
/// caller down a fallback path, and its test would pass without having tested anything.
fn fatal(message: impl Display) -> ! {
    report(message);
    std::process::abort()
}
