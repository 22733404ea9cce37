//! What the GPUs say about themselves.

use std::ffi::c_char;

use super::{Out, getter, write_text};
use crate::code::Code;
use crate::driver;
use crate::machine;
use crate::settings::settings;

/// Few, because callers size their grids by it, and each thread block has a fixed cost here.
const MULTIPROCESSORS: i32 = 4;

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<i32>) -> Code {
    getter("cuDeviceGetCount", || count.set(driver::visible()?.len() as i32))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<i32>, ordinal: i32) -> Code {
    getter("cuDeviceGet", || driver::gpu(ordinal).and_then(|_| device.set(ordinal)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(name: *mut c_char, capacity: i32, device: i32) -> Code {
    getter("cuDeviceGetName", || {
        driver::gpu(device)?;
        // SAFETY: the caller's buffer has this capacity.
        unsafe { write_text("Emulated GPU", name, capacity) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetPCIBusId(id: *mut c_char, capacity: i32, device: i32) -> Code {
    getter("cuDeviceGetPCIBusId", || {
        let text = format!("0000:{:02X}:00.0", machine::pci_bus(driver::gpu(device)?));
        // SAFETY: the caller's buffer has this capacity.
        unsafe { write_text(&text, id, capacity) }
    })
}

/// Under MIG, this older version gives the UUID of the whole card.
#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid(uuid: Out<[u8; 16]>, device: i32) -> Code {
    getter("cuDeviceGetUuid", || {
        let gpu = Some(driver::gpu(device)?).filter(|_| !settings().faults.mig);
        uuid.set(machine::uuid(settings(), gpu))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, device: i32) -> Code {
    getter("cuDeviceGetUuid", || uuid.set(machine::uuid(settings(), Some(driver::gpu(device)?))))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(bytes: Out<u64>, device: i32) -> Code {
    getter("cuDeviceTotalMem", || driver::gpu(device).and_then(|_| bytes.set(settings().memory)))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceCanAccessPeer(can: Out<i32>, device: i32, peer: i32) -> Code {
    getter("cuDeviceCanAccessPeer", || {
        let differ = driver::gpu(device)? != driver::gpu(peer)?;
        can.set((differ && !settings().faults.no_peer_access).into())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Out<i32>, attribute: u32, device: i32) -> Code {
    getter("cuDeviceGetAttribute", || {
        let gpu = driver::gpu(device)?;
        // The comments give each number's name, after `CU_DEVICE_ATTRIBUTE_`.
        value.set(match attribute {
            1 => 1024,                                   // MAX_THREADS_PER_BLOCK
            10 => 32,                                    // WARP_SIZE
            16 => MULTIPROCESSORS,                       // MULTIPROCESSOR_COUNT
            18 => 0,                                     // INTEGRATED
            19 => 1,                                     // CAN_MAP_HOST_MEMORY
            20 => 0,                                     // COMPUTE_MODE
            33 => machine::pci_bus(gpu) as i32,          // PCI_BUS_ID
            34 => 0,                                     // PCI_DEVICE_ID
            41 => 1,                                     // UNIFIED_ADDRESSING
            50 => 0,                                     // PCI_DOMAIN_ID
            75 => 9,                                     // COMPUTE_CAPABILITY_MAJOR
            76 => 0,                                     // COMPUTE_CAPABILITY_MINOR
            83 => 0,                                     // MANAGED_MEMORY
            88 => 0,                                     // PAGEABLE_MEMORY_ACCESS
            91 => 1,                                     // CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
            99 => 1,                                     // HOST_REGISTER_SUPPORTED
            102 => 0,                                    // VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
            115 => 0,                                    // MEMORY_POOLS_SUPPORTED
            116 => 1,                                    // GPU_DIRECT_RDMA_SUPPORTED
            117 => (!settings().faults.no_flush).into(), // GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS
            118 => 0,                                    // GPU_DIRECT_RDMA_WRITES_ORDERING
            124 => 0,                                    // DMA_BUF_SUPPORTED
            128 => 0,                                    // HANDLE_TYPE_FABRIC_SUPPORTED
            _ => super::unmodelled::refuse(&format!("device attribute {attribute}")),
        })
    })
}
