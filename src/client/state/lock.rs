//! The standard locks, with a guard that can be lent and released for a while.
//!
//! parking_lot has such guards, but keeps its sleepers in one table for the whole process. A forked child
//! inherits that table without the threads, and hangs once a client of its own reuses their stacks.

use std::ops::{Deref, DerefMut};
use std::sync::{self, PoisonError};
use std::time::Duration;

/// A panic in one call does not make all later ones panic.
#[derive(Debug, Default)]
pub struct Mutex<T>(sync::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        let held = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        MutexGuard { mutex: self, held: Some(held) }
    }
}

pub struct MutexGuard<'a, T> {
    mutex: &'a Mutex<T>,
    /// `None` only within the calls below.
    held: Option<sync::MutexGuard<'a, T>>,
}

impl<T> MutexGuard<'_, T> {
    pub fn unlocked<R>(this: &mut Self, work: impl FnOnce() -> R) -> R {
        this.held = None;
        let outcome = work();
        *this = this.mutex.lock();
        outcome
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.held.as_ref().expect("the lock is held")
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.held.as_mut().expect("the lock is held")
    }
}

/// Any wait may end early.
#[derive(Debug, Default)]
pub struct Condvar(sync::Condvar);

impl Condvar {
    pub fn wait<T>(&self, guard: &mut MutexGuard<'_, T>) {
        let wait = |held| self.0.wait(held).unwrap_or_else(PoisonError::into_inner);
        guard.held = guard.held.take().map(wait);
    }

    pub fn wait_for<T>(&self, guard: &mut MutexGuard<'_, T>, most: Duration) {
        let wait = |held| self.0.wait_timeout(held, most).unwrap_or_else(PoisonError::into_inner).0;
        guard.held = guard.held.take().map(wait);
    }

    pub fn notify_one(&self) {
        self.0.notify_one();
    }

    pub fn notify_all(&self) {
        self.0.notify_all();
    }
}
