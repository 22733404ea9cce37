//! The handle of a pull.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::handle::Handle;
use super::state::{Progress, Watch};
use kvferry_core::engine::{PullId, PullStats};
use kvferry_core::error::{ErrorKind, Result, ensure};

/// A transfer into a pool's blocks, started by [`Pool::pull`](crate::Pool::pull).
///
/// Leave the blocks alone until the pull has ended, which [`wait`](Self::wait) reports.
///
/// Dropping this handle cancels the pull.
#[derive(Debug)]
#[must_use = "dropping a pull cancels it"]
pub struct Pull {
    pub(super) pool: Arc<Handle>,
    pub(super) id: PullId,
    pub(super) progress: Arc<Watch<Progress>>,
}

impl Pull {
    /// Waits for the pull to end. Cancel safe.
    ///
    /// If the pull has failed, the tokens that it was to write hold undefined values, and nothing
    /// writes to its blocks again. The error [`ErrorKind::WaitTimedOut`] is different: it means
    /// that only this wait has timed out, and the pull is still running.
    pub async fn wait(&self, timeout: Option<Duration>) -> Result<PullStats> {
        self.pool.shared().check_process()?;
        self.progress.wait(timeout, |progress| progress.outcome.clone()).await?
    }

    /// The blocking twin of [`wait`](Self::wait).
    pub fn wait_blocking(&self, timeout: Option<Duration>) -> Result<PullStats> {
        self.pool.shared().check_process()?;
        self.progress.wait_blocking(timeout, |progress| progress.outcome.clone())?
    }

    /// Waits until the pool's first `layers` layers have arrived in full and been checked, or until
    /// the pull has failed. Decode can then start on those layers, although the pull may still fail
    /// on later ones. Cancel safe.
    pub async fn wait_layers(&self, layers: usize, timeout: Option<Duration>) -> Result<PullStats> {
        self.check_layers(layers)?;
        self.progress.wait(timeout, |progress| progress.reached(layers)).await?
    }

    /// The blocking twin of [`wait_layers`](Self::wait_layers).
    pub fn wait_layers_blocking(
        &self,
        layers: usize,
        timeout: Option<Duration>,
    ) -> Result<PullStats> {
        self.check_layers(layers)?;
        self.progress.wait_blocking(timeout, |progress| progress.reached(layers))?
    }

    fn check_layers(&self, layers: usize) -> Result<()> {
        let all = self.pool.layers();
        ensure!(
            (1..=all).contains(&layers),
            InvalidArgument,
            "cannot wait for {layers} layers of a pool with {all}"
        );
        self.pool.shared().check_process()
    }

    /// How the pull ended, if it has.
    pub fn ended(&self) -> Option<Result<PullStats>> {
        match self.pool.shared().check_process() {
            Ok(()) => self.progress.peek(|progress| progress.outcome.clone()),
            Err(error) => Some(Err(error)),
        }
    }

    /// Ends the pull now, unless it has already ended, and tells prefill that this rank is done
    /// with its tickets. The blocks may be reused when this returns.
    ///
    /// It waits only for copies that are already running, each of at most one staging slot. On the
    /// direct path, where the RDMA card writes straight into the blocks, it waits until the card
    /// has finished.
    pub fn cancel(&self) {
        if self.ended().is_none() {
            let error = ErrorKind::Cancelled.because("the pull was cancelled");
            let cancelled = self
                .pool
                .shared()
                .with(|state| state.engine.end_pull(Instant::now(), self.id, error));
            // The outcome stays for `wait` to report.
            let _ = cancelled.and_then(|()| self.wait_blocking(None));
        }
    }
}

impl Drop for Pull {
    fn drop(&mut self) {
        self.cancel();
    }
}
