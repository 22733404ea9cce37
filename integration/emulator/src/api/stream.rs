//! Streams, their callbacks, and capturing graphs from them.

use std::ffi::c_void;

use super::{Out, getter, traced};
use crate::code::{Code, Result, require};
use crate::driver::{self, Handle, Health, Locked, Mode, Wait, enter, lock, thread};
use crate::trace::Note;

const NON_BLOCKING: u32 = 1;

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: Out<Handle>, flags: u32) -> Code {
    traced("cuStreamCreate", |_| create(stream, flags))
}

/// Every stream has a thread of its own, so priorities change nothing.
#[unsafe(no_mangle)]
extern "C" fn cuStreamCreateWithPriority(stream: Out<Handle>, flags: u32, _priority: i32) -> Code {
    traced("cuStreamCreateWithPriority", |_| create(stream, flags))
}

fn create(stream: Out<Handle>, flags: u32) -> Result {
    let (mut driver, context) = enter()?;
    require(flags <= NON_BLOCKING, Code::INVALID_VALUE)?;
    stream.set(driver.create_stream(context, flags != NON_BLOCKING))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: Handle) -> Code {
    traced("cuStreamDestroy", |note| find(stream, note)?.0.destroy_stream(stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetCtx(stream: Handle, context: Out<Handle>) -> Code {
    getter("cuStreamGetCtx", || context.set(lock()?.find_stream(stream)?.1.handle()))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamQuery(stream: Handle) -> Code {
    traced("cuStreamQuery", |note| {
        note.polled = Some(stream);
        work(stream, note)?.poll()
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: Handle) -> Code {
    traced("cuStreamSynchronize", |note| work(stream, note)?.finish())
}

fn work(stream: Handle, note: &mut Note) -> Result<Wait> {
    let (mut driver, stream) = find(stream, note)?;
    let work = driver.stream_work(stream)?;
    driver.check_no_capture_forbids().map(|()| work)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32) -> Code {
    traced("cuStreamWaitEvent", |note| {
        if flags != 0 {
            super::unmodelled::refuse("cuStreamWaitEvent with flags");
        }
        let (mut driver, stream) = find(stream, note)?;
        driver.wait_for_event(stream, event)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchHostFunc(
    stream: Handle,
    function: Option<unsafe extern "C" fn(*mut c_void)>,
    data: usize,
) -> Code {
    traced("cuLaunchHostFunc", |note| {
        let (mut driver, stream) = find(stream, note)?;
        let function = function.ok_or(Code::INVALID_VALUE)?;
        let call = move |health: &Health| {
            if health.check().is_ok() {
                // SAFETY: the caller gave this function and its data to be called on another thread.
                unsafe { function(data as *mut c_void) };
            }
        };
        driver.submit(stream, Box::new(call))
    })
}

/// Unlike a host function, the callback is called in a failed context too, and is told the error.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuStreamAddCallback(
    handle: Handle,
    callback: Option<unsafe extern "C" fn(Handle, Code, *mut c_void)>,
    data: usize,
    flags: u32,
) -> Code {
    traced("cuStreamAddCallback", |note| {
        let (mut driver, stream) = find(handle, note)?;
        let callback = callback.filter(|_| flags == 0).ok_or(Code::INVALID_VALUE)?;
        driver.check_not_capturing(stream)?;
        let call = move |health: &Health| {
            let status = health.check().err().unwrap_or(Code::SUCCESS);
            // SAFETY: the caller gave this function and its data to be called on another thread.
            unsafe { callback(handle, status, data as *mut c_void) };
        };
        driver.submit(stream, Box::new(call))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) -> Code {
    traced("cuStreamBeginCapture", |note| {
        let (mut driver, stream) = find(stream, note)?;
        driver.begin_capture(stream, Mode::from_number(mode)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: Handle, graph: Out<Handle>) -> Code {
    traced("cuStreamEndCapture", |note| {
        let (mut driver, stream) = find(stream, note)?;
        let captured = driver.end_capture(stream);
        graph.offer(captured.unwrap_or(0));
        captured.map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: Handle, status: Out<u32>) -> Code {
    getter("cuStreamIsCapturing", || {
        let driver = lock()?;
        status.set(driver.capture_status(driver.find_stream(stream)?.0)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: Option<&mut u32>) -> Code {
    getter("cuThreadExchangeStreamCaptureMode", || {
        driver::visible()?;
        let mode = mode.ok_or(Code::INVALID_VALUE)?;
        *mode = thread::CAPTURE_MODE.replace(Mode::from_number(*mode)?) as u32;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: Handle) -> Code {
    traced("cuGraphDestroy", |_| {
        let graphs = &mut lock()?.graphs;
        require(graphs.contains(&graph), Code::INVALID_VALUE)?;
        graphs.retain(|&other| other != graph);
        Ok(())
    })
}

/// Locks the driver for a call that takes its context from its stream.
fn find(stream: Handle, note: &mut Note) -> Result<(Locked, Handle)> {
    let driver = lock()?;
    let (stream, context) = driver.find_stream(stream)?;
    note.gpu = Some(context.gpu);
    Ok((driver, stream))
}
