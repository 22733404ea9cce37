//! Events.

use super::{Out, traced};
use crate::code::{Code, Result};
use crate::driver::{Event, Handle, Locked, Wait, enter, lock};
use crate::trace::Note;

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: Out<Handle>, flags: u32) -> Code {
    const BLOCKING_SYNC: u32 = 1;
    const DISABLE_TIMING: u32 = 2;
    traced("cuEventCreate", |_| {
        let (mut driver, context) = enter()?;
        if flags & !(BLOCKING_SYNC | DISABLE_TIMING) != 0 {
            super::unmodelled::refuse(&format!("cuEventCreate with flags {flags:#x}"));
        }
        let handle = driver.new_handle();
        driver.events.insert(handle, Event::new(context));
        event.set(handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: Handle) -> Code {
    traced("cuEventDestroy", |note| {
        find(event, note)?.events.remove(&event);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> Code {
    traced("cuEventRecord", |note| find(event, note)?.record_event(event, stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxRecordEvent(context: Handle, event: Handle) -> Code {
    traced("cuCtxRecordEvent", |note| {
        let mut driver = find(event, note)?;
        let context = driver.context_named(context)?;
        driver.record_context(event, context)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: Handle) -> Code {
    traced("cuEventQuery", |note| {
        note.polled = Some(event);
        work(event, note)?.poll()
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: Handle) -> Code {
    traced("cuEventSynchronize", |note| work(event, note)?.finish())
}

fn work(event: Handle, note: &mut Note) -> Result<Wait> {
    let mut driver = find(event, note)?;
    let work = driver.event_work(event)?;
    driver.check_no_capture_forbids().map(|()| work)
}

/// Locks the driver for a call that takes its context from its event.
fn find(event: Handle, note: &mut Note) -> Result<Locked> {
    let driver = lock()?;
    note.gpu = Some(driver.find_event(event)?.gpu);
    Ok(driver)
}
