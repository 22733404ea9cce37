//! As much of `libnvidia-ml.so.1` as UCX uses. It shows GPUs with no NVLink, and like the real one
//! it ignores `CUDA_VISIBLE_DEVICES`.

use std::ffi::c_char;

use super::Out;
use crate::machine;
use crate::settings::settings;

/// The values of `nvmlReturn_t`.
const SUCCESS: u32 = 0;
const INVALID_ARGUMENT: u32 = 2;
const NOT_SUPPORTED: u32 = 3;

/// An `nvmlDevice_t`: the GPU's index plus one, so that none is null.
type Device = usize;

/// An `nvmlPciInfo_t`.
#[repr(C)]
struct PciInfo {
    short_bus_id: [u8; 16],
    domain: u32,
    bus: u32,
    device: u32,
    product_ids: [u32; 2],
    bus_id: [u8; 32],
}

/// An `nvmlFieldValue_t`.
#[repr(C)]
struct FieldValue {
    _ids: [u32; 2],
    _times: [i64; 2],
    _value_type: u32,
    result: u32,
    _value: u64,
}

#[unsafe(no_mangle)]
extern "C" fn nvmlInit_v2() -> u32 {
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn nvmlShutdown() -> u32 {
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(result: u32) -> *const c_char {
    match result {
        SUCCESS => c"success".as_ptr(),
        INVALID_ARGUMENT => c"invalid argument".as_ptr(),
        NOT_SUPPORTED => c"not supported".as_ptr(),
        _ => c"unknown error".as_ptr(),
    }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCount_v2(count: Out<u32>) -> u32 {
    give(count, Some(settings().gpus as u32))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: u32, device: Out<Device>) -> u32 {
    give(device, Some(index as usize + 1).filter(|&device| gpu(device).is_some()))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetPciInfo_v3(device: Device, info: Out<PciInfo>) -> u32 {
    let describe = |bus| PciInfo {
        short_bus_id: padded(&format!("0000:{bus:02X}:00.0")),
        domain: 0,
        bus,
        device: 0,
        product_ids: [0; 2],
        bus_id: padded(&format!("00000000:{bus:02X}:00.0")),
    };
    give(info, gpu(device).map(machine::pci_bus).map(describe))
}

/// UCX asks only about NVLink.
#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetFieldValues(
    _: Device,
    count: i32,
    fields: *mut FieldValue,
) -> u32 {
    for index in 0..count.max(0) as usize {
        // SAFETY: the caller passes `count` fields.
        unsafe { (*fields.add(index)).result = NOT_SUPPORTED };
    }
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetGpuFabricInfo(_: Device, _info: usize) -> u32 {
    NOT_SUPPORTED
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetGpuFabricInfoV(_: Device, _info: usize) -> u32 {
    NOT_SUPPORTED
}

fn gpu(device: Device) -> Option<usize> {
    device.checked_sub(1).filter(|&gpu| gpu < settings().gpus)
}

fn give<T>(out: Out<T>, value: Option<T>) -> u32 {
    if value.is_some_and(|value| out.set(value).is_ok()) { SUCCESS } else { INVALID_ARGUMENT }
}

fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|at| text.as_bytes().get(at).copied().unwrap_or(0))
}
