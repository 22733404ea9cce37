//! The two places of device memory in a process: the addresses that the application is given, where
//! the host can access nothing, and the mappings through which the emulator reaches the bytes.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;

/// The unit in which the driver takes memory from a GPU.
pub const BLOCK: u64 = 2 << 20;

/// Reserves device addresses for good. The kernel chooses where, so they vary between processes as
/// any mapping does.
pub fn reserve(len: u64) -> io::Result<Range<u64>> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    let start = (map(len + BLOCK, libc::PROT_NONE, flags, -1)? as u64).next_multiple_of(BLOCK);
    Ok(start..start + len)
}

/// The lowest place for `len` bytes in `space`, among ranges that are `taken`, in order.
pub fn first_fit(
    space: Range<u64>,
    taken: impl Iterator<Item = Range<u64>>,
    len: u64,
    align: u64,
) -> Option<u64> {
    let mut start = space.start;
    for range in taken {
        if start + len <= range.start {
            break;
        }
        start = range.end.next_multiple_of(align);
    }
    (start + len <= space.end).then_some(start)
}

/// Whether every page of a range of host addresses is mapped.
pub fn is_mapped(range: &Range<u64>) -> bool {
    let start = range.start - range.start % page_size();
    // SAFETY: `MS_ASYNC` changes nothing. It only fails where there is no mapping.
    unsafe { libc::msync(start as *mut _, (range.end - start) as usize, libc::MS_ASYNC) == 0 }
}

/// A file's contents, mapped for the emulator's own use.
#[derive(Debug)]
pub struct Mapping {
    pub address: usize,
    len: usize,
}

impl Mapping {
    pub fn new(file: &File, len: u64) -> io::Result<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let address = map(len, access, libc::MAP_SHARED, file.as_raw_fd())?;
        Ok(Self { address, len: len as usize })
    }

    /// Sets a range of offsets to one value. Zeroing much memory frees its pages instead, so that a
    /// large allocation costs the host only what is written to it.
    pub fn fill(&self, range: Range<usize>, value: u8) {
        assert!(range.start <= range.end && range.end <= self.len);
        let page = page_size() as usize;
        let pages = range.start.next_multiple_of(page)..range.end / page * page;
        let at = |offset| (self.address + offset) as *mut u8;
        // SAFETY: the range is within the mapping, to which no reference is ever made.
        unsafe {
            let freed = value == 0
                && pages.len() as u64 >= BLOCK
                && libc::madvise(at(pages.start).cast(), pages.len(), libc::MADV_REMOVE) == 0;
            if freed {
                at(range.start).write_bytes(0, pages.start - range.start);
                at(pages.end).write_bytes(0, range.end - pages.end);
            } else {
                at(range.start).write_bytes(value, range.len());
            }
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's own, and whatever uses it keeps the value alive.
        unsafe { libc::munmap(self.address as *mut _, self.len) };
    }
}

fn map(len: u64, access: i32, flags: i32, fd: i32) -> io::Result<usize> {
    // SAFETY: the kernel chooses the address, so no mapping is replaced.
    match unsafe { libc::mmap(null_mut(), len as usize, access, flags, fd, 0) } {
        libc::MAP_FAILED => Err(io::Error::last_os_error()),
        address => Ok(address as usize),
    }
}

fn page_size() -> u64 {
    // SAFETY: the call takes no pointers.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}
