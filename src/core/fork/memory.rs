//! The addresses of storage that a forked child does not inherit.
//!
//! The child still has pointers to such storage, in planes and in arrays. Left free, the addresses would
//! go to its next allocations, and a write through an old pointer would land in one of those. So the
//! child covers them with pages that cannot be accessed, and the library refuses them by address.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use nix::libc;

use super::generation;
use crate::storage_error::StorageError;

/// The end of each range, by the generation that made it and its start.
type Ranges = BTreeMap<(u64, usize), usize>;

static RANGES: Mutex<Ranges> = Mutex::new(BTreeMap::new());

thread_local! {
    /// The forking thread holds the lock across the fork, so that the child finds the table whole.
    static HELD: Cell<Option<MutexGuard<'static, Ranges>>> = const { Cell::new(None) };
}

/// An entry for memory that only the process which made the entry has.
#[derive(Debug)]
pub(crate) struct Withheld {
    generation: u64,
    start: usize,
}

impl Withheld {
    pub fn new(start: usize, len: usize) -> Self {
        let generation = generation();
        ranges().insert((generation, start), start + len);
        Self { generation, start }
    }

    /// Fails in a forked child.
    pub fn check(&self) -> Result<(), StorageError> {
        if self.generation == generation() { Ok(()) } else { Err(StorageError::Forked) }
    }

    /// Removes the entry, and says whether the memory is this process's to free. That must come after
    /// this call, since another thread may be given the addresses at once.
    #[must_use]
    pub fn release(&self) -> bool {
        let is_here = self.check().is_ok();
        if is_here {
            ranges().remove(&(self.generation, self.start));
        }
        is_here
    }
}

/// Fails if any of these addresses is in storage that stayed behind in a fork.
pub fn check_inherited(addresses: Range<usize>) -> Result<(), StorageError> {
    let now = generation();
    let overlaps = |(&(_, start), &end)| start < addresses.end && addresses.start < end;
    if ranges().range(..(now, 0)).any(overlaps) { Err(StorageError::Forked) } else { Ok(()) }
}

fn ranges() -> MutexGuard<'static, Ranges> {
    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(|| {
        // SAFETY: in the child, the handler only reads the table, calls `mmap` and unlocks.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    });
    lock()
}

fn lock() -> MutexGuard<'static, Ranges> {
    RANGES.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    // A thread that forks while it exits has no locals left.
    let _ = HELD.try_with(|held| held.set(Some(lock())));
}

extern "C" fn in_parent() {
    drop(HELD.try_with(Cell::take));
}

extern "C" fn in_child() {
    const FLAGS: i32 =
        libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_FIXED_NOREPLACE;
    let Ok(Some(ranges)) = HELD.try_with(Cell::take) else { return };
    for (&(_, start), &end) in ranges.iter() {
        // SAFETY: this replaces nothing. It fails where the range is covered already.
        unsafe { libc::mmap(start as *mut _, end - start, libc::PROT_NONE, FLAGS, -1, 0) };
    }
}
