//! An owned range of the address space.

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::LazyLock;

use nix::errno::Errno;
use nix::sys::mman::{self, MapFlags, MmapAdvise, ProtFlags};
use parking_lot::Mutex;
use rangemap::RangeSet;

use super::{StorageError, limits};
use crate::fork::Withheld;

const READ_WRITE: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);
const SCRATCH: MapFlags = MapFlags::MAP_PRIVATE.union(MapFlags::MAP_NORESERVE);

/// The addresses that scratch pages cover.
static RETIRED: LazyLock<Mutex<RangeSet<usize>>> = LazyLock::new(Mutex::default);

/// Readable, writable memory that `fork` children do not inherit. Unmapped on drop.
#[derive(Debug)]
pub(super) struct Mapping {
    start: NonNull<c_void>,
    len: NonZeroUsize,
    withheld: Withheld,
}

// SAFETY: a mapping belongs to the process, not to a thread.
unsafe impl Send for Mapping {}
// SAFETY: the fields never change, and the memory is only ever reached through raw pointers.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps `file`, or else private zeroed memory with the extra `flags`. `len` is whole pages.
    pub fn new(len: usize, file: Option<BorrowedFd>, flags: MapFlags) -> nix::Result<Self> {
        let len = NonZeroUsize::new(len).ok_or(Errno::EINVAL)?;
        if !limits::has_address_space(len.get()) {
            return Err(Errno::ENOMEM);
        }
        // SAFETY: the kernel chooses the address, so no existing memory is replaced.
        let start = unsafe {
            match file {
                Some(file) => mman::mmap(None, len, READ_WRITE, MapFlags::MAP_SHARED, file, 0),
                None => mman::mmap_anonymous(None, len, READ_WRITE, MapFlags::MAP_PRIVATE | flags),
            }
        }?;
        let mapping = Self { start, len, withheld: Withheld::new(start.addr().get(), len.get()) };
        // Copy-on-write after a fork would move the parent's pages away from under a network card.
        mapping.advise(MmapAdvise::MADV_DONTFORK)?;
        Ok(mapping)
    }

    pub fn ptr(&self) -> *mut u8 {
        self.start.as_ptr().cast()
    }

    pub fn len(&self) -> usize {
        self.len.get()
    }

    /// Fails in a `fork` child, which does not have the memory.
    pub fn check_process(&self) -> Result<(), StorageError> {
        self.withheld.check()
    }

    pub fn ask_for_huge_pages(&self) -> nix::Result<()> {
        self.advise(MmapAdvise::MADV_HUGEPAGE)
    }

    /// Backs every page now. Fails with `EINVAL` before Linux 5.14.
    pub fn populate(&self) -> nix::Result<()> {
        self.advise(MmapAdvise::MADV_POPULATE_WRITE)
    }

    pub fn lock(&self) -> nix::Result<()> {
        // SAFETY: locking changes no contents.
        unsafe { mman::mlock(self.start, self.len()) }
    }

    /// Swaps the pages for scratch ones in one step, and never gives the addresses back.
    ///
    /// Scratch ranges are all alike, so the kernel merges neighbours into one mapping. The pages
    /// that late writes have touched in earlier ones are freed too, or they would add up for good.
    pub fn retire(self) {
        if self.withheld.release() {
            let (addr, flags) = (Some(self.start.addr()), SCRATCH | MapFlags::MAP_FIXED);
            // SAFETY: the range is ours alone, and nothing in Rust refers into it.
            let covered = unsafe { mman::mmap_anonymous(addr, self.len, READ_WRITE, flags) };
            if let Err(error) = covered {
                crate::log::warn(error, "retired memory could not be released");
            }
            let (mut retired, start) = (RETIRED.lock(), self.start.addr().get());
            for range in retired.iter() {
                let start = NonNull::new(range.start as *mut c_void).expect("it was a mapping");
                // SAFETY: a retired range is never unmapped, and nothing reads it.
                let _ = unsafe { mman::madvise(start, range.len(), MmapAdvise::MADV_DONTNEED) };
            }
            retired.insert(start..start + self.len());
        }
        std::mem::forget(self);
    }

    fn advise(&self, advice: MmapAdvise) -> nix::Result<()> {
        // SAFETY: the range is ours, and none of the advice given in this file changes contents.
        unsafe { mman::madvise(self.start, self.len(), advice) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is still ours, and this is its last use.
        let unmap = || unsafe { mman::munmap(self.start, self.len()) };
        if let Some(Err(error)) = self.withheld.release().then(unmap) {
            crate::log::warn(error, "host memory could not be unmapped");
        }
    }
}
