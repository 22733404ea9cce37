//! Sharing device memory between processes.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::{Out, traced};
use crate::code::{Code, Result, require};
use crate::driver::{self, Exported, Kind, enter, settle};
use crate::machine::Claim;
use crate::settings::settings;

/// A `CUipcMemHandle`.
#[repr(C)]
struct IpcHandle([[u8; 8]; 8]);

impl IpcHandle {
    fn new(Exported { claim, process, allocation, offset, len }: Exported) -> Self {
        let place = (claim.gpu as u64) << 32 | u64::from(claim.pid);
        let mut words = [place, claim.bytes, claim.token, process, allocation, offset, len, 0];
        words[7] = checksum(&words[..7]);
        Self(words.map(u64::to_le_bytes))
    }

    fn read(self) -> Result<Exported> {
        let words = self.0.map(u64::from_le_bytes);
        let [place, bytes, token, process, allocation, offset, len, sum] = words;
        let fits = offset.checked_add(len).is_some_and(|end| end <= bytes);
        require(sum == checksum(&words[..7]) && fits, Code::INVALID_VALUE)?;
        let (gpu, pid) = ((place >> 32) as usize, place as u32);
        let claim = Claim { gpu, pid, bytes, is_context: false, token };
        Ok(Exported { claim, process, allocation, offset, len })
    }
}

fn checksum(words: &[u64]) -> u64 {
    let mut hasher = DefaultHasher::new();
    words.hash(&mut hasher);
    hasher.finish()
}

#[unsafe(no_mangle)]
extern "C" fn cuIpcGetMemHandle(handle: Out<IpcHandle>, address: u64) -> Code {
    traced("cuIpcGetMemHandle", |note| {
        let exported = enter()?.0.memory.export(address)?;
        (note.gpu, note.bytes) = (Some(exported.claim.gpu), exported.len);
        handle.set(IpcHandle::new(exported))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuIpcOpenMemHandle_v2(address: Out<u64>, handle: IpcHandle, flags: u32) -> Code {
    const LAZY_ENABLE_PEER_ACCESS: u32 = 1;
    traced("cuIpcOpenMemHandle", |note| {
        let (mut driver, context) = enter()?;
        driver.check_no_capture_forbids()?;
        require(flags == LAZY_ENABLE_PEER_ACCESS, Code::INVALID_VALUE)?;
        let (source, faults) = (handle.read()?, &settings().faults);
        note.bytes = source.len;
        require(!faults.no_ipc, Code::MAP_FAILED)?;
        require(driver::visible()?.contains(&source.claim.gpu), Code::INVALID_DEVICE)?;
        let reachable = source.claim.gpu == context.gpu || !faults.no_peer_access;
        require(reachable, Code::PEER_ACCESS_UNSUPPORTED)?;
        address.set(driver.memory.import(context, source)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuIpcCloseMemHandle(address: u64) -> Code {
    traced("cuIpcCloseMemHandle", |note| {
        let (mut driver, context) = settle()?;
        let region = driver.memory.find_mut(address).filter(|region| region.range.start == address);
        let region = region.ok_or(Code::INVALID_VALUE)?;
        note.bytes = region.len();
        let Kind::Imported { opens, .. } = &mut region.kind else {
            return Err(Code::INVALID_VALUE);
        };
        require(region.context == context, Code::INVALID_CONTEXT)?;
        *opens -= 1;
        if *opens == 0 {
            driver.memory.remove(address);
        }
        Ok(())
    })
}
