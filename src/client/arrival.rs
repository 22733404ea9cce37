//! A wait for a pull that comes before its offer.

use std::sync::Arc;
use std::time::Duration;

use super::handle::Handle;
use super::state::Arrivals;
use kvferry_core::engine::WaitingPull;
use kvferry_core::error::{Error, ErrorKind, Result};
use kvferry_core::wire::PoolId;
use kvferry_core::wire::ticket::Key;

/// All who wait under one key share what they watch, and the last to give up takes it away.
pub(super) struct Arrival<'a> {
    pool: &'a Handle,
    name: (PoolId, Key),
    pulls: Arc<Arrivals>,
}

impl<'a> Arrival<'a> {
    pub fn watch(pool: &'a Handle, key: Key) -> Result<Self> {
        pool.shared().with(|state| {
            let name = state.engine.watch(pool.id, key)?;
            let (pulls, waiters) = state.arrivals.entry(name).or_default();
            *waiters += 1;
            Ok(Self { pool, name, pulls: pulls.clone() })
        })?
    }

    pub async fn wait(self, timeout: Option<Duration>) -> Result<Vec<WaitingPull>> {
        self.pulls.wait(timeout, |pulls| pulls.clone()).await.map_err(none_came)?
    }

    pub fn wait_blocking(self, timeout: Option<Duration>) -> Result<Vec<WaitingPull>> {
        self.pulls.wait_blocking(timeout, |pulls| pulls.clone()).map_err(none_came)?
    }
}

impl Drop for Arrival<'_> {
    fn drop(&mut self) {
        // This fails only in a forked child, which has nothing to take away.
        let _ = self.pool.shared().with(|state| {
            let same = |(pulls, _): &&mut (Arc<Arrivals>, usize)| Arc::ptr_eq(pulls, &self.pulls);
            let Some((_, waiters)) = state.arrivals.get_mut(&self.name).filter(same) else {
                return;
            };
            *waiters -= 1;
            if *waiters == 0 {
                state.arrivals.remove(&self.name);
                state.engine.unwatch(self.name);
            }
        });
    }
}

fn none_came(_: Error) -> Error {
    ErrorKind::WaitTimedOut
        .because("no pull has come for the key yet; wait again, or offer without one")
}
