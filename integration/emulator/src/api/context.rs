//! Contexts.

use super::{Out, getter, traced};
use crate::code::{Code, require};
use crate::driver::{self, ContextId, Handle, enter, lock, thread};
use crate::settings::settings;

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<Handle>, device: i32) -> Code {
    traced("cuDevicePrimaryCtxRetain", |note| {
        let gpu = *note.gpu.insert(driver::gpu(device)?);
        context.set(lock()?.retain(device as usize, gpu)?.handle())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(device: i32) -> Code {
    traced("cuDevicePrimaryCtxRelease", |note| {
        note.gpu = Some(driver::gpu(device)?);
        let mut driver = lock()?;
        let context = driver.primary(device as usize).ok_or(Code::INVALID_CONTEXT)?;
        let id = context.id;
        if context.retains == 1 {
            let work = driver.all_work(id)?;
            drop(driver);
            // Destroying a context is the only way to be rid of its sticky error.
            let _ = work.finish();
            driver = lock()?;
        }
        driver.release(id)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxGetState(device: i32, flags: Out<u32>, active: Out<i32>) -> Code {
    getter("cuDevicePrimaryCtxGetState", || {
        driver::gpu(device)?;
        let state = lock()?.primary(device as usize).map(|context| context.flags);
        flags.set(state.unwrap_or(0))?;
        active.set(state.is_some().into())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: Out<Handle>) -> Code {
    getter("cuCtxGetCurrent", || {
        driver::visible()?;
        context.set(thread::current().unwrap_or(0))
    })
}

/// Replaces the top of the thread's stack of contexts. Null pops it.
#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: Handle) -> Code {
    getter("cuCtxSetCurrent", || {
        driver::visible()?;
        if context == 0 {
            thread::pop();
        } else {
            ContextId::ordinal_of(context)?;
            thread::pop();
            thread::push(context);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(context: Handle) -> Code {
    getter("cuCtxPushCurrent", || ContextId::ordinal_of(context).map(|_| thread::push(context)))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(context: Out<Handle>) -> Code {
    getter("cuCtxPopCurrent", || {
        driver::visible()?;
        context.offer(thread::pop().ok_or(Code::INVALID_CONTEXT)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice(device: Out<i32>) -> Code {
    getter("cuCtxGetDevice", || device.set(lock()?.current()?.ordinal as i32))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetId(context: Handle, id: Out<u64>) -> Code {
    getter("cuCtxGetId", || {
        let driver = lock()?;
        id.set(if context == 0 { driver.current() } else { driver.context_named(context) }?.id)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetFlags(flags: Out<u32>) -> Code {
    getter("cuCtxGetFlags", || {
        let driver = lock()?;
        flags.set(driver.context(driver.current()?)?.flags)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetFlags(flags: u32) -> Code {
    traced("cuCtxSetFlags", |_| {
        let (mut driver, context) = enter()?;
        driver.context_mut(context)?.flags = flags;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) -> Code {
    getter("cuCtxGetStreamPriorityRange", || {
        drop(enter()?);
        least.offer(0);
        greatest.offer(-5);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> Code {
    traced("cuCtxSynchronize", |_| {
        let (mut driver, context) = enter()?;
        driver.check_no_capture_in(context)?;
        let work = driver.all_work(context)?;
        drop(driver);
        work.finish()
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxEnablePeerAccess(peer: Handle, flags: u32) -> Code {
    traced("cuCtxEnablePeerAccess", |_| {
        let (mut driver, context) = enter()?;
        require(flags == 0, Code::INVALID_VALUE)?;
        let peer = driver.context_named(peer)?;
        driver.enable_peer_access(context, peer)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxDisablePeerAccess(peer: Handle) -> Code {
    traced("cuCtxDisablePeerAccess", |_| {
        let (mut driver, context) = enter()?;
        let peer = driver.context_named(peer)?;
        let peers = &mut driver.context_mut(context)?.peers;
        require(peers.contains(&peer), Code::PEER_ACCESS_NOT_ENABLED)?;
        peers.retain(|&other| other != peer);
        Ok(())
    })
}

/// No network card writes to an emulated GPU, so there is never anything to flush.
#[unsafe(no_mangle)]
extern "C" fn cuFlushGPUDirectRDMAWrites(target: u32, scope: u32) -> Code {
    const CURRENT_CONTEXT: u32 = 0;
    const TO_OWNER: u32 = 100;
    const TO_ALL_DEVICES: u32 = 200;
    traced("cuFlushGPUDirectRDMAWrites", |_| {
        drop(enter()?);
        let known = target == CURRENT_CONTEXT && [TO_OWNER, TO_ALL_DEVICES].contains(&scope);
        require(known, Code::INVALID_VALUE)?;
        require(!settings().faults.no_flush, Code::NOT_SUPPORTED)
    })
}

/// For tests: fails the current context, as a kernel's illegal access would.
#[unsafe(no_mangle)]
extern "C" fn emulatedGpuPoison() -> Code {
    traced("emulatedGpuPoison", |_| {
        let driver = lock()?;
        let health = &driver.context(driver.current()?)?.health;
        health.fail(Code::ILLEGAL_ADDRESS, "emulatedGpuPoison was called");
        Ok(())
    })
}
