//! What UCX links and the emulator does not model: managed memory, memory pools and the virtual
//! memory functions. UCX probes for the last, and those probes get the real driver's answers.

use super::{Out, getter};
use crate::code::Code;

/// Ends the process because it asked for something that is not emulated.
pub fn refuse(what: &str) -> ! {
    crate::fatal(format!("{what} is not emulated"))
}

macro_rules! refused {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> Code {
            refuse(stringify!($name))
        }
    )*};
}

refused! {
    cuMemAddressFree cuMemAddressReserve cuMemAllocManaged cuMemExportToShareableHandle
    cuMemGetAllocationPropertiesFromHandle cuMemGetHandleForAddressRange
    cuMemImportFromShareableHandle cuMemMap cuMemPoolDestroy cuMemPoolExportPointer
    cuMemPoolExportToShareableHandle cuMemPoolImportFromShareableHandle cuMemPoolImportPointer
    cuMemPoolSetAccess cuMemRangeGetAttribute cuMemRelease cuMemSetAccess cuMemUnmap
    nvmlDeviceGetNvLinkRemotePciInfo_v2
}

/// UCX asks this of every address, to learn whether `cuMemCreate` made it. None here was.
#[unsafe(no_mangle)]
extern "C" fn cuMemRetainAllocationHandle(_handle: Out<u64>, _address: u64) -> Code {
    getter("cuMemRetainAllocationHandle", || Err(Code::INVALID_VALUE))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAllocationGranularity(bytes: Out<u64>, _of: &Properties, _kind: u32) -> Code {
    getter("cuMemGetAllocationGranularity", || bytes.set(2 << 20))
}

/// The start of a `CUmemAllocationProp`.
#[repr(C)]
struct Properties {
    _kind: u32,
    handle_types: u32,
}

/// UCX tries for memory that NVLink can share between hosts, before it calls `cuMemAlloc`.
#[unsafe(no_mangle)]
extern "C" fn cuMemCreate(_handle: Out<u64>, _bytes: u64, of: &Properties, _flags: u64) -> Code {
    const FABRIC: u32 = 8;
    getter("cuMemCreate", || match of.handle_types & FABRIC {
        0 => refuse("cuMemCreate"),
        _ => Err(Code::NOT_SUPPORTED),
    })
}
