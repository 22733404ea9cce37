//! What keeps a client connected and a pool registered, for as long as any public handle needs them.

use std::sync::Arc;

use super::state::Shared;
use super::threads;
use kvferry_core::copy::{After, Fence};
use kvferry_core::error::Result;
use kvferry_core::wire::PoolId;
use kvferry_core::wire::ticket::Place;

/// Closes the client when its last handle goes. The threads hold [`Shared`] alone.
#[derive(Debug)]
pub(super) struct Owner(pub Arc<Shared>);

impl Drop for Owner {
    fn drop(&mut self) {
        threads::stop(&self.0);
    }
}

/// Closes the pool when its last handle goes.
#[derive(Debug)]
pub(super) struct Handle {
    pub client: Arc<Owner>,
    pub id: PoolId,
    pub place: Place,
    pub device: Option<u32>,
}

impl Handle {
    pub fn shared(&self) -> &Shared {
        &self.client.0
    }

    pub fn close(&self) {
        // The memory's owner may run any code when dropped, so that happens outside the lock.
        drop(self.shared().with(|state| state.unregister(self.id)));
    }

    pub fn layers(&self) -> usize {
        self.place.shard.layers.len()
    }

    /// Marks the GPU work that has to finish before the blocks are touched, unless it has.
    pub fn fence(&self, after: After) -> Result<Option<Fence>> {
        self.shared().check_process()?;
        let Some(device) = self.device else { return Ok(None) };
        let mut fence = Fence::record(device, after)?;
        Ok((fence.is_done() != Ok(true)).then_some(fence))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.close();
    }
}
