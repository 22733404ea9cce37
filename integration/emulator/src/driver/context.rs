//! Primary contexts: one for each GPU that a process uses, for as long as it is retained.

use super::{
    ContextId, Driver, Handle, Health, Kind, Locked, Region, Wait, lock, os_error, thread,
};
use crate::code::{Code, Result, require};
use crate::machine::Hold;
use crate::settings::settings;

pub struct Context {
    pub id: ContextId,
    pub retains: usize,
    pub flags: u32,
    pub health: Health,
    /// The contexts whose memory this one may access.
    pub peers: Vec<ContextId>,
    pub(super) legacy_stream: Handle,
    _overhead: Hold,
}

/// Locks the driver for a call that needs a current context in good health.
pub fn enter() -> Result<(Locked, ContextId)> {
    let driver = lock()?;
    let context = driver.current()?;
    driver.check(context)?;
    Ok((driver, context))
}

/// As [`enter`], for a call that first waits for all the work that is queued in the context.
pub fn settle() -> Result<(Locked, ContextId)> {
    let (mut driver, context) = enter()?;
    driver.check_no_capture_forbids()?;
    let work = driver.all_work(context)?;
    drop(driver);
    work.finish()?;
    enter()
}

impl Driver {
    pub fn retain(&mut self, ordinal: usize, gpu: usize) -> Result<ContextId> {
        if let Some(context) = &mut self.contexts[ordinal] {
            context.retains += 1;
            return Ok(context.id);
        }
        let overhead = Hold::take(settings(), gpu, settings().context_bytes, true);
        let overhead = overhead.map_err(os_error)?.ok_or(Code::OUT_OF_MEMORY)?;
        let id = ContextId { id: self.new_handle() as u64, ordinal, gpu };
        self.contexts[ordinal] = Some(Context {
            id,
            retains: 1,
            flags: 0,
            health: Health::default(),
            peers: Vec::new(),
            legacy_stream: self.create_stream(id, true),
            _overhead: overhead,
        });
        Ok(id)
    }

    /// Gives up one retain. The last one destroys the context, with all that was made in it.
    pub fn release(&mut self, id: ContextId) -> Result {
        let context = self.context_mut(id)?;
        context.retains -= 1;
        if context.retains == 0 {
            self.captures.retain(|_, capture| capture.context != id);
            self.streams.retain(|_, stream| stream.context != id);
            self.events.retain(|_, event| event.context != id);
            self.modules.retain(|_, loaded| loaded.context != id);
            self.memory.remove_all_of(id);
            self.contexts[id.ordinal] = None;
        }
        Ok(())
    }

    /// The primary context of the GPU with this ordinal, if it is retained.
    pub fn primary(&self, ordinal: usize) -> Option<&Context> {
        self.contexts[ordinal].as_ref()
    }

    pub fn context_named(&self, handle: Handle) -> Result<ContextId> {
        let context = self.primary(ContextId::ordinal_of(handle)?);
        Ok(context.ok_or(Code::CONTEXT_IS_DESTROYED)?.id)
    }

    /// This thread's context, which may have failed.
    pub fn current(&self) -> Result<ContextId> {
        self.context_named(thread::current().ok_or(Code::INVALID_CONTEXT)?)
    }

    pub fn context(&self, id: ContextId) -> Result<&Context> {
        let context = self.primary(id.ordinal).filter(|context| context.id == id);
        context.ok_or(Code::CONTEXT_IS_DESTROYED)
    }

    pub fn context_mut(&mut self, id: ContextId) -> Result<&mut Context> {
        let context = self.contexts[id.ordinal].as_mut().filter(|context| context.id == id);
        context.ok_or(Code::CONTEXT_IS_DESTROYED)
    }

    /// Fails with the context's sticky error, if it has one.
    pub fn check(&self, id: ContextId) -> Result {
        self.context(id)?.health.check()
    }

    /// All the work that is queued in a context.
    pub fn all_work(&self, id: ContextId) -> Result<Wait> {
        let streams = self.streams.values().filter(|stream| stream.context == id);
        let marks = streams.map(|stream| stream.queue.mark()).collect();
        Ok(Wait { marks, health: self.context(id)?.health.clone() })
    }

    /// Whether a context's kernels can access a region.
    pub fn reaches(&self, id: ContextId, region: &Region) -> bool {
        region.context == id
            || match region.kind {
                Kind::Pinned { portable } => portable,
                Kind::Imported { .. } => false,
                Kind::Allocated => {
                    self.context(id).is_ok_and(|c| c.peers.contains(&region.context))
                }
            }
    }

    pub fn enable_peer_access(&mut self, id: ContextId, peer: ContextId) -> Result {
        require(id != peer, Code::INVALID_DEVICE)?;
        require(!settings().faults.no_peer_access, Code::PEER_ACCESS_UNSUPPORTED)?;
        let peers = &mut self.context_mut(id)?.peers;
        require(!peers.contains(&peer), Code::PEER_ACCESS_ALREADY_ENABLED)?;
        peers.push(peer);
        Ok(())
    }
}
