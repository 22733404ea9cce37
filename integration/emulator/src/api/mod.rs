//! The functions that the library exports, with the names and signatures of `cuda.h`.
//!
//! Pointers are trusted as the real driver trusts them: an `unsafe` function here needs what
//! `cuda.h` says of its arguments. Handles and device addresses are always checked.

#![allow(unsafe_code)]

mod context;
mod copy;
mod device;
mod event;
mod ipc;
mod library;
mod memory;
mod module;
mod nvml;
mod pointer;
mod stream;
mod unmodelled;

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::sync::Once;

use crate::code::{Code, Result, require};
use crate::driver::{self, ContextId, thread};
use crate::settings::settings;
use crate::trace::{self, Note};

/// The functions that came after CUDA 11.8, with the first driver that has each.
const INTRODUCED: [(&str, i32); 3] =
    [("cuCtxGetId", 12000), ("cuCtxSetFlags", 12010), ("cuCtxRecordEvent", 12050)];

/// A pointer through which a function returns a value. It may be null.
#[repr(transparent)]
struct Out<'a, T>(Option<&'a mut MaybeUninit<T>>);

impl<T> Out<'_, T> {
    fn set(self, value: T) -> Result {
        self.0.ok_or(Code::INVALID_VALUE)?.write(value);
        Ok(())
    }

    /// For a result that the caller need not ask for.
    fn offer(self, value: T) {
        let _ = self.set(value);
    }
}

/// Runs the body of a function that is left out of the trace, because it only reads.
fn getter(name: &str, body: impl FnOnce() -> Result) -> Code {
    admit(name).and_then(|()| body()).err().unwrap_or(Code::SUCCESS)
}

/// Runs the body of a function, and traces it. The note starts with the current context's GPU.
fn traced(name: &str, body: impl FnOnce(&mut Note) -> Result) -> Code {
    let ordinal = thread::current().and_then(|handle| ContextId::ordinal_of(handle).ok());
    let gpu = ordinal.and_then(|ordinal| driver::gpu(ordinal as i32).ok());
    let mut note = Note { gpu, ..Note::default() };
    let result = getter(name, || body(&mut note));
    // Another thread may have held the trace's lock when the process forked.
    if driver::is_forked() {
        note.polled = None;
    }
    trace::record(name, result, &note);
    result
}

/// The checks that come before any function's own.
fn admit(name: &str) -> Result {
    static CHECKED: Once = Once::new();
    CHECKED.call_once(|| {
        for failure in &settings().faults.failures {
            let name = &failure.function;
            if name.ends_with("_v2") || library::find(name).is_none() {
                crate::fatal(format!(
                    "EMULATED_GPU_FAULTS names `{name}`, which is no emulated function (omit any _v2)"
                ));
            }
        }
    });
    if thread::RUNS_A_STREAM.get() {
        crate::report(format!("{name} was called from a stream's callback"));
        return Err(Code::NOT_PERMITTED);
    }
    if !is_in_this_version(name) {
        crate::report(format!("driver {} has no {name}", settings().driver_version));
        return Err(Code::NOT_SUPPORTED);
    }
    settings().faults.inject(name)
}

fn is_in_this_version(name: &str) -> bool {
    INTRODUCED.iter().all(|&(newer, since)| newer != name || since <= settings().driver_version)
}

/// Writes as much of `text` as fits, and a NUL.
///
/// # Safety
/// `buffer` is null, or writable for `capacity` bytes.
unsafe fn write_text(text: &str, buffer: *mut c_char, capacity: i32) -> Result {
    require(!buffer.is_null() && capacity > 0, Code::INVALID_VALUE)?;
    let len = text.len().min(capacity as usize - 1);
    // SAFETY: `len + 1` is at most `capacity`.
    unsafe {
        buffer.copy_from_nonoverlapping(text.as_ptr().cast(), len);
        buffer.add(len).write(0);
    }
    Ok(())
}
