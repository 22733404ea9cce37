//! Which GPUs this process sees. Nothing here opens a context, so nothing costs GPU memory.

use std::ffi::CStr;
use std::sync::{LazyLock, OnceLock};

use super::driver::{self, Failure, Status, output};
use crate::storage_error::StorageError;

/// The kernels are compiled for CUDA 12.0, and a driver takes no PTX newer than itself.
const OLDEST_DRIVER: i32 = 12_000;

pub(super) const MULTIPROCESSOR_COUNT: u32 = 16;
pub(super) const FLUSH_WRITES_OPTIONS: u32 = 117;
pub(super) const WRITES_ORDERING: u32 = 118;

enum Driver {
    Absent,
    /// It is installed, but cannot be used, for this reason.
    Broken(String),
    Running {
        gpus: u32,
    },
}

fn driver() -> &'static Driver {
    static DRIVER: OnceLock<Driver> = OnceLock::new();
    static SHORT: LazyLock<Driver> = LazyLock::new(|| {
        Driver::Broken("this process has no descriptor or memory free to load it; retry".into())
    });
    if let Some(driver) = DRIVER.get() {
        return driver;
    }
    let library = driver::library();
    if library.as_ref().is_err_and(is_shortage) {
        return &SHORT;
    }
    DRIVER.get_or_init(|| {
        let driver = match library.map_or(Ok(Driver::Absent), |_| start()) {
            Ok(driver) => driver,
            Err(Failure { status: Status::NO_DEVICE, .. }) => Driver::Running { gpus: 0 },
            Err(failure) => Driver::Broken(failure.to_string()),
        };
        if let Driver::Broken(reason) = &driver {
            tracing::warn!(reason, "the NVIDIA driver cannot be used, so no GPU will be");
        }
        driver
    })
}

/// The loader gives its reason only in words.
fn is_shortage(error: &libloading::Error) -> bool {
    let words = format!("{error:?}");
    ["Too many open files", "Cannot allocate memory", "failed to map segment"]
        .iter()
        .any(|shortage| words.contains(shortage))
}

fn start() -> Result<Driver, Failure> {
    let version = version()?;
    if version < OLDEST_DRIVER {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        return Ok(Driver::Broken(format!("it supports only CUDA {major}.{minor}")));
    }
    // SAFETY: the driver writes only the count.
    let gpus = unsafe {
        driver::cuInit(0)?;
        output(|count| driver::cuDeviceGetCount(count))?
    };
    Ok(Driver::Running { gpus: gpus as u32 })
}

/// The newest CUDA that the driver supports, such as 12080 for 12.8.
pub(super) fn version() -> Result<i32, Failure> {
    // SAFETY: the driver writes only the version.
    output(|version| unsafe { driver::cuDriverGetVersion(version) })
}

/// How many GPUs this process can use: 0 with no driver.
pub fn device_count() -> u32 {
    if let Driver::Running { gpus } = driver() { *gpus } else { 0 }
}

/// Says why this process cannot use the GPU, unless it can.
pub fn require_gpu(ordinal: u32) -> Result<(), StorageError> {
    match driver() {
        Driver::Running { gpus } if ordinal < *gpus => Ok(()),
        Driver::Broken(reason) => Err(StorageError::UnusableDriver { reason: reason.clone() }),
        _ => Err(StorageError::NoDevice { device: ordinal, count: device_count() }),
    }
}

pub(super) fn device(ordinal: u32) -> Result<i32, StorageError> {
    require_gpu(ordinal)?;
    // SAFETY: the driver writes only the device.
    Ok(output(|device| unsafe { driver::cuDeviceGet(device, ordinal as i32) })?)
}

pub(super) fn attribute(device: i32, name: u32) -> Result<i32, Failure> {
    // SAFETY: the driver writes only the value.
    output(|value| unsafe { driver::cuDeviceGetAttribute(value, name, device) })
}

/// The GPU's identity, which is the same in every process, unlike its ordinal. Each MIG instance
/// has its own, which the first version of this call would not give.
pub fn uuid(ordinal: u32) -> Result<[u8; 16], StorageError> {
    let device = device(ordinal)?;
    // SAFETY: the driver writes only the 16 bytes.
    Ok(output(|uuid| unsafe { driver::cuDeviceGetUuid_v2(uuid, device) })?)
}

/// This process's ordinal for a GPU, if it can see it.
pub fn ordinal_of(wanted: [u8; 16]) -> Option<u32> {
    (0..device_count()).find(|&ordinal| uuid(ordinal).is_ok_and(|uuid| uuid == wanted))
}

/// The GPU's PCI address as sysfs spells it, such as `0000:3b:00.0`.
pub fn pci_bus_id(ordinal: u32) -> Result<String, StorageError> {
    let (device, mut text) = (device(ordinal)?, [0u8; 32]);
    // SAFETY: the driver writes at most the 31 bytes that it is told of.
    unsafe { driver::cuDeviceGetPCIBusId(text.as_mut_ptr(), 31, device) }?;
    Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().to_lowercase())
}

/// Whether one GPU can write to another's memory without passing through the host.
pub fn can_reach(from: u32, to: u32) -> Result<bool, StorageError> {
    let (from, to) = (device(from)?, device(to)?);
    // SAFETY: the driver writes only the answer.
    Ok(from == to || output(|can| unsafe { driver::cuDeviceCanAccessPeer(can, from, to) })? != 0)
}
