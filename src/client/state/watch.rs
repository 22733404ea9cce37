//! A value that threads and tasks alike can wait on.

use std::time::{Duration, Instant};

use super::lock::{Condvar, Mutex};
use tokio::sync::Notify;

use kvferry_core::error::{Error, ErrorKind, Result};

#[derive(Debug, Default)]
pub struct Watch<T> {
    value: Mutex<T>,
    threads: Condvar,
    tasks: Notify,
}

impl<T> Watch<T> {
    /// Waiters are woken if `change` says so.
    pub fn update(&self, change: impl FnOnce(&mut T) -> bool) {
        if change(&mut self.value.lock()) {
            self.threads.notify_all();
            self.tasks.notify_waiters();
        }
    }

    pub fn set(&self, new: T) {
        self.update(|value| {
            *value = new;
            true
        });
    }

    pub fn peek<R>(&self, look: impl FnOnce(&mut T) -> R) -> R {
        look(&mut self.value.lock())
    }

    pub fn wait_blocking<R>(
        &self,
        timeout: Option<Duration>,
        look: impl Fn(&mut T) -> Option<R>,
    ) -> Result<R> {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let mut value = self.value.lock();
        loop {
            if let Some(found) = look(&mut value) {
                return Ok(found);
            }
            match deadline {
                Some(deadline) if Instant::now() >= deadline => return Err(timed_out()),
                Some(deadline) => self
                    .threads
                    .wait_for(&mut value, deadline.saturating_duration_since(Instant::now())),
                None => self.threads.wait(&mut value),
            }
        }
    }

    /// Needs a tokio runtime only for a timeout.
    pub async fn wait<R>(
        &self,
        timeout: Option<Duration>,
        look: impl Fn(&mut T) -> Option<R>,
    ) -> Result<R> {
        let found = async {
            loop {
                let changed = self.tasks.notified();
                if let Some(found) = self.peek(&look) {
                    return found;
                }
                changed.await;
            }
        };
        match timeout {
            Some(timeout) => tokio::time::timeout(timeout, found).await.map_err(|_| timed_out()),
            None => Ok(found.await),
        }
    }
}

fn timed_out() -> Error {
    ErrorKind::WaitTimedOut.because(
        "the wait timed out, and the blocks are still held; wait again, or cancel or revoke",
    )
}
