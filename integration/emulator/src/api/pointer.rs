//! Asking what an address is.

use std::ffi::c_void;

use super::{getter, traced};
use crate::code::{Code, Result, require};
use crate::driver::{self, Kind, Region, lock};

/// The values of `CUpointer_attribute`.
const CONTEXT: u32 = 1;
const MEMORY_TYPE: u32 = 2;
const DEVICE_POINTER: u32 = 3;
const HOST_POINTER: u32 = 4;
const SYNC_MEMOPS: u32 = 6;
const BUFFER_ID: u32 = 7;
const IS_MANAGED: u32 = 8;
const DEVICE_ORDINAL: u32 = 9;
const IS_LEGACY_IPC_CAPABLE: u32 = 10;
const RANGE_START: u32 = 11;
const RANGE_SIZE: u32 = 12;
const ALLOWED_HANDLE_TYPES: u32 = 14;
const MEMPOOL_HANDLE: u32 = 17;

/// The values of `CUmemorytype`, and the ordinal of no device.
const HOST: i32 = 1;
const DEVICE: i32 = 2;
const NO_DEVICE: i32 = -2;

/// Fails for an address that the driver does not know.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuPointerGetAttribute(to: *mut c_void, attribute: u32, address: u64) -> Code {
    getter("cuPointerGetAttribute", || {
        let driver = lock()?;
        let region = driver.memory.find(address).ok_or(Code::INVALID_VALUE)?;
        require(attribute != HOST_POINTER || !region.is_device(), Code::INVALID_VALUE)?;
        // SAFETY: the caller has room for the attribute's type.
        unsafe { answer(to, attribute, address, Some(region)) }
    })
}

/// Gives null values for an address that the driver does not know.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuPointerGetAttributes(
    count: u32,
    attributes: *const u32,
    to: *const *mut c_void,
    address: u64,
) -> Code {
    getter("cuPointerGetAttributes", || {
        let driver = lock()?;
        require(!attributes.is_null() && !to.is_null(), Code::INVALID_VALUE)?;
        let region = driver.memory.find(address);
        // SAFETY: both arrays have `count` entries, and the caller has room for each attribute.
        (0..count as usize)
            .try_for_each(|n| unsafe { answer(*to.add(n), *attributes.add(n), address, region) })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuPointerSetAttribute(value: Option<&u32>, attribute: u32, address: u64) -> Code {
    traced("cuPointerSetAttribute", |_| {
        let mut driver = lock()?;
        let region = driver.memory.find_mut(address).filter(|_| attribute == SYNC_MEMOPS);
        let (region, value) = region.zip(value).ok_or(Code::INVALID_VALUE)?;
        region.sync_memops = *value != 0;
        Ok(())
    })
}

/// # Safety
/// `to` is null, or writable for the attribute's type.
unsafe fn answer(to: *mut c_void, attribute: u32, address: u64, region: Option<&Region>) -> Result {
    let visible = driver::visible()?;
    let int = |of: &dyn Fn(&Region) -> i32| region.map_or(0, of).to_ne_bytes().to_vec();
    let word = |of: &dyn Fn(&Region) -> u64| region.map_or(0, of).to_ne_bytes().to_vec();
    let bytes = match attribute {
        CONTEXT => word(&|region| region.context.handle() as u64),
        MEMORY_TYPE => int(&|region| if region.is_device() { DEVICE } else { HOST }),
        DEVICE_POINTER => word(&|_| address),
        HOST_POINTER => word(&|region| if region.is_device() { 0 } else { address }),
        SYNC_MEMOPS => int(&|region| region.sync_memops.into()),
        BUFFER_ID => word(&|region| region.id),
        IS_MANAGED => int(&|_| 0),
        DEVICE_ORDINAL => {
            let ordinal = region.and_then(|region| visible.iter().position(|&g| g == region.gpu));
            ordinal.map_or(NO_DEVICE, |ordinal| ordinal as i32).to_ne_bytes().to_vec()
        }
        IS_LEGACY_IPC_CAPABLE => int(&|region| (region.kind == Kind::Allocated).into()),
        RANGE_START => word(&|region| region.range.start),
        RANGE_SIZE => word(&Region::len),
        ALLOWED_HANDLE_TYPES | MEMPOOL_HANDLE => word(&|_| 0),
        _ => super::unmodelled::refuse(&format!("pointer attribute {attribute}")),
    };
    require(!to.is_null(), Code::INVALID_VALUE)?;
    // SAFETY: these are the bytes of the attribute's type, for which the caller has room.
    unsafe { to.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    Ok(())
}
