//! Allocating device memory, and pinning host memory.

use std::sync::atomic::Ordering;

use super::{Out, getter, traced};
use crate::code::{Code, Result, require};
use crate::driver::{Kind, Region, enter, lock, os_error, settle};
use crate::machine;
use crate::settings::settings;
use crate::trace::Note;

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: Out<u64>, bytes: u64) -> Code {
    traced("cuMemAlloc", |note| {
        note.bytes = bytes;
        let (mut driver, context) = enter()?;
        driver.check_no_capture_forbids()?;
        address.set(driver.memory.allocate(context, bytes)?)
    })
}

/// Needs no current context, since the address names one. UCX frees its own memory that way.
#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> Code {
    traced("cuMemFree", |note| match address {
        0 => enter().map(drop),
        _ => release(address, note, Code::INVALID_VALUE, |kind| kind == Kind::Allocated),
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) -> Code {
    getter("cuMemGetInfo", || {
        let context = enter()?.1;
        let used = machine::used(settings(), context.gpu).map_err(os_error)?;
        free.offer(settings().memory.saturating_sub(used));
        total.offer(settings().memory);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAddressRange_v2(base: Out<u64>, bytes: Out<u64>, address: u64) -> Code {
    getter("cuMemGetAddressRange", || {
        let (driver, _) = enter()?;
        let region = driver.memory.find(address).ok_or(Code::NOT_FOUND)?;
        base.offer(region.range.start);
        bytes.offer(region.len());
        Ok(())
    })
}

/// The caller keeps the memory mapped until it unregisters it, since kernels and copies use it.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemHostRegister_v2(address: u64, bytes: u64, flags: u32) -> Code {
    const PORTABLE: u32 = 1;
    const DEVICE_MAP: u32 = 2;
    traced("cuMemHostRegister", |note| {
        note.bytes = bytes;
        if flags & !(PORTABLE | DEVICE_MAP) != 0 {
            super::unmodelled::refuse(&format!("cuMemHostRegister with flags {flags:#x}"));
        }
        let (mut driver, context) = settle()?;
        driver.memory.pin(context, address, bytes, flags & PORTABLE != 0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostUnregister(address: u64) -> Code {
    traced("cuMemHostUnregister", |note| {
        drop(settle()?);
        let is_pinned = |kind| matches!(kind, Kind::Pinned { .. });
        release(address, note, Code::HOST_MEMORY_NOT_REGISTERED, is_pinned)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostGetDevicePointer_v2(on_device: Out<u64>, address: u64, flags: u32) -> Code {
    getter("cuMemHostGetDevicePointer", || {
        let (driver, context) = enter()?;
        let usable = |region: &Region| !region.is_device() && driver.reaches(context, region);
        require(
            flags == 0 && driver.memory.find(address).is_some_and(usable),
            Code::INVALID_VALUE,
        )?;
        on_device.set(address)
    })
}

/// Removes the region that starts at `address`, once the work that is queued in its context is done.
/// Fails with `unknown` unless there is such a region of the right kind.
fn release(address: u64, note: &mut Note, unknown: Code, is_right: fn(Kind) -> bool) -> Result {
    let mut driver = lock()?;
    driver.check_no_capture_forbids()?;
    let region = driver.memory.find(address);
    let region = region.filter(|region| region.range.start == address && is_right(region.kind));
    let region = region.ok_or(unknown)?.clone();
    (note.gpu, note.bytes) = (Some(region.gpu), region.len());
    let work = driver.all_work(region.context)?;
    drop(driver);
    work.finish()?;

    let mut driver = lock()?;
    require(region.live.load(Ordering::Acquire), unknown)?;
    driver.memory.remove(address);
    Ok(())
}
