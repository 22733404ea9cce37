//! Copies and fills. Each one returns as early as CUDA's documentation lets it, so that a caller
//! who forgets to wait sees old bytes.

use std::sync::atomic::Ordering;

use super::traced;
use crate::code::{Code, Result, require};
use crate::driver::{ContextId, Driver, Handle, Health, Region, enter};
use crate::trace::Note;

/// A larger copy from pageable memory waits for its stream before it takes the bytes.
const STAGING_BYTES: u64 = 64 << 10;

/// `CU_CTX_SYNC_MEMOPS`
const SYNC_MEMOPS: u32 = 0x80;

/// What a function takes an address to be.
#[derive(Clone, Copy)]
enum Address {
    Host(u64),
    /// Pinned memory has a device address too.
    Device(u64),
    Any(u64),
}

use Address::{Any, Device, Host};

/// Defines a synchronous copy and its asynchronous form.
macro_rules! copies {
    ($($sync:ident, $queued:ident: $from:ident to $to:ident;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $sync(to: u64, from: u64, bytes: u64) -> Code {
            let name = stringify!($sync).trim_end_matches("_v2");
            // SAFETY: the caller vouches for its pageable memory.
            traced(name, |note| unsafe { copy($to(to), $from(from), bytes, None, note) })
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $queued(to: u64, from: u64, bytes: u64, stream: Handle) -> Code {
            let name = stringify!($queued).trim_end_matches("_v2");
            // SAFETY: the caller vouches for its pageable memory.
            traced(name, |note| unsafe { copy($to(to), $from(from), bytes, Some(stream), note) })
        }
    )*};
}

copies! {
    cuMemcpy, cuMemcpyAsync: Any to Any;
    cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2: Host to Device;
    cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2: Device to Host;
    cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2: Device to Device;
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8_v2(address: u64, value: u8, bytes: u64) -> Code {
    traced("cuMemsetD8", |note| fill(address, value, bytes, None, note))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8Async(address: u64, value: u8, bytes: u64, stream: Handle) -> Code {
    traced("cuMemsetD8Async", |note| fill(address, value, bytes, Some(stream), note))
}

/// One end of a copy.
struct End {
    address: u64,
    /// `None` for pageable memory.
    region: Option<Region>,
}

impl End {
    fn new(driver: &Driver, given: Address, bytes: u64) -> Result<Self> {
        let (Host(address) | Device(address) | Any(address)) = given;
        let end = Self { address, region: driver.memory.holding(address, bytes)?.cloned() };
        match given {
            Host(_) if end.on_device().is_some() => Err(Code::INVALID_VALUE),
            Device(_) if end.is_pageable() => Err(Code::INVALID_VALUE),
            _ => Ok(end),
        }
    }

    fn on_device(&self) -> Option<&Region> {
        self.region.as_ref().filter(|region| region.is_device())
    }

    fn is_pageable(&self) -> bool {
        self.region.is_none()
    }

    fn wants_sync(&self) -> bool {
        self.region.as_ref().is_some_and(|region| region.sync_memops)
    }

    /// Where the bytes are, unless the context has failed. Finding them gone fails it.
    fn place(&self, health: &Health) -> Option<*mut u8> {
        let region = self.region.as_ref();
        if region.is_some_and(|region| !region.live.load(Ordering::Acquire)) {
            let why = format!("the memory at {:#x} was released before its copy ran", self.address);
            health.fail(Code::ILLEGAL_ADDRESS, &why);
        }
        health.check().ok()?;
        Some(region.map_or(self.address as usize, |r| r.host_address(self.address)) as *mut u8)
    }
}

/// Copies on a stream, or with none as the synchronous functions do.
///
/// # Safety
/// An address that the driver does not know is valid for `bytes` bytes until this returns.
unsafe fn copy(
    to: Address,
    from: Address,
    bytes: u64,
    given_stream: Option<Handle>,
    note: &mut Note,
) -> Result {
    note.bytes = bytes;
    let (mut driver, context) = enter()?;
    let stream = choose_stream(&mut driver, context, given_stream)?;
    if bytes == 0 {
        return Ok(());
    }
    let (to, mut from) = (End::new(&driver, to, bytes)?, End::new(&driver, from, bytes)?);
    note.detail = route(&driver, context, &to, &from).into();

    let is_sync = given_stream.is_none();
    let always_waits = driver.context(context)?.flags & SYNC_MEMOPS != 0;
    let waits = match (from.on_device(), to.on_device()) {
        _ if driver.is_capturing(stream) => false,
        _ if is_sync && (always_waits || from.wants_sync() || to.wants_sync()) => true,
        (None, None) => true,
        (Some(_), None) => is_sync || to.is_pageable(),
        (None, Some(_)) => is_sync && !from.is_pageable(),
        (Some(_), Some(_)) => false,
    };
    // The caller may reuse pageable memory as soon as the call returns, so its bytes are set aside.
    let mut staged = Vec::new();
    if from.is_pageable() && !waits && !driver.is_capturing(stream) {
        let earlier = (is_sync || bytes > STAGING_BYTES).then(|| driver.stream_work(stream));
        drop(driver);
        earlier.map_or(Ok(()), |work| work?.finish())?;
        // SAFETY: the caller vouches for the source.
        staged = unsafe { std::slice::from_raw_parts(from.address as *const u8, bytes as usize) }
            .to_vec();
        from.address = staged.as_ptr() as u64;
        driver = enter()?.0;
        driver.find_stream(stream)?;
    }
    let job = move |health: &Health| {
        if let Some((to, from)) = to.place(health).zip(from.place(health)) {
            // SAFETY: each end is a live region that holds the range, the staged bytes, or pageable
            // memory whose owner is waiting for this job.
            unsafe { to.copy_from(from, bytes as usize) };
        }
        drop(staged);
    };
    driver.submit(stream, Box::new(job))?;
    let work = waits.then(|| driver.stream_work(stream));
    drop(driver);
    work.map_or(Ok(()), |work| work?.finish())
}

fn fill(address: u64, value: u8, bytes: u64, given: Option<Handle>, note: &mut Note) -> Result {
    note.bytes = bytes;
    let (mut driver, context) = enter()?;
    let stream = choose_stream(&mut driver, context, given)?;
    if bytes == 0 {
        return Ok(());
    }
    let end = End::new(&driver, Device(address), bytes)?;
    let reachable = end.region.as_ref().is_some_and(|region| driver.reaches(context, region));
    require(reachable, Code::INVALID_VALUE)?;
    let always_waits = driver.context(context)?.flags & SYNC_MEMOPS != 0;
    let waits = given.is_none() && (always_waits || end.wants_sync() || end.on_device().is_none());
    let job = move |health: &Health| match (end.place(health), end.on_device()) {
        (None, _) => {}
        (Some(_), Some(region)) => region.fill(address, bytes as usize, value),
        // SAFETY: the range is within host memory that is still pinned.
        (Some(place), None) => unsafe { place.write_bytes(value, bytes as usize) },
    };
    driver.submit(stream, Box::new(job))?;
    let work = waits.then(|| driver.stream_work(stream));
    drop(driver);
    work.map_or(Ok(()), |work| work?.finish())
}

/// The synchronous functions use the legacy stream, and are unsafe during a capture.
fn choose_stream(driver: &mut Driver, context: ContextId, given: Option<Handle>) -> Result<Handle> {
    if given.is_none() {
        driver.check_no_capture_forbids()?;
    }
    driver.find_stream_in(context, given.unwrap_or(0))
}

/// The way that the bytes would take on real hardware.
fn route(driver: &Driver, current: ContextId, to: &End, from: &End) -> &'static str {
    match (from.on_device(), to.on_device()) {
        (None, None) => "host-to-host",
        (None, Some(_)) => "host-to-device",
        (Some(_), None) => "device-to-host",
        (Some(from), Some(to)) if from.gpu == to.gpu => "device-to-device",
        (Some(from), Some(to)) => {
            let sees_both = |context| driver.reaches(context, from) && driver.reaches(context, to);
            let direct = [current, from.context, to.context].into_iter().any(sees_both);
            if direct { "peer" } else { "staged" }
        }
    }
}
