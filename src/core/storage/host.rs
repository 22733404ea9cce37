//! Host memory in one mapping.

use std::any::Any;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::Arc;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::MapFlags;
use nix::sys::stat::fstat;
use nix::unistd::{SysconfVar, ftruncate, sysconf};

use super::mapping::Mapping;
use super::options::switch;
use super::{
    HostOptions, MemType, MemoryDescriptor, Memset, NixlCompatible, PageSize, StorageError,
    StorageKind, check_range, limits, numa, whole_pages,
};
use crate::storage_error::os;

/// A file that shrank would kill every process that has it mapped, with SIGBUS.
const FIXED_SIZE: SealFlag = SealFlag::F_SEAL_SHRINK.union(SealFlag::F_SEAL_GROW);
/// A transparent huge page, where base pages are 4 KiB.
const TRANSPARENT_PAGE: usize = 2 << 20;

/// Zeroed host memory in one mapping, which `fork` children do not inherit.
///
/// Every page is backed when the storage is made, so a shortfall is an error then, and not a signal
/// while serving.
#[derive(Debug)]
pub struct HostStorage {
    mapping: Mapping,
    len: usize,
    file: Option<Arc<OwnedFd>>,
}

#[expect(clippy::len_without_is_empty, reason = "storage is never empty")]
impl HostStorage {
    /// Allocates `len` bytes with the default options.
    pub fn new(len: usize) -> Result<Self, StorageError> {
        Self::with_options(len, &HostOptions::default())
    }

    /// Allocates `len` bytes, backed by whole pages of the chosen size.
    pub fn with_options(len: usize, options: &HostOptions) -> Result<Self, StorageError> {
        let pages = match options.page_size {
            PageSize::Ordinary if switch("THP_MEM_ALLOC_ENABLE")? == Some(true) => {
                PageSize::Transparent
            }
            chosen => chosen,
        };
        let backed = whole_pages(len, page_bytes(pages))?;
        if pages.hugetlb_bytes().is_none() {
            limits::check_room(backed)?;
        }
        // A kernel that lacks the page size altogether says EINVAL or ENODEV.
        let failed = |call| {
            move |errno| match (pages.hugetlb_bytes(), errno) {
                (Some(page), Errno::ENOMEM | Errno::EFAULT | Errno::EINVAL | Errno::ENODEV) => {
                    limits::too_few_huge_pages(backed, page)
                }
                _ => os(call, backed)(errno),
            }
        };

        let (file_flags, map_flags) = hugetlb_flags(pages);
        let file = options.shareable.then(|| sealed_file(backed, file_flags));
        let file = file.transpose().map_err(failed("memfd_create"))?;
        let mapping = Mapping::new(backed, file.as_ref().map(AsFd::as_fd), map_flags)
            .map_err(failed("mmap"))?;
        if pages == PageSize::Transparent {
            ask_for_transparent_pages(&mapping, options.shareable);
        }
        match options.numa_node {
            Some(node) => numa::first_touch(&mapping, node, || back_new_pages(&mapping))?,
            None => back_new_pages(&mapping),
        }
        .map_err(failed("madvise"))?;
        Ok(Self { mapping, len, file: file.map(Arc::new) })
    }

    /// Maps the first `len` bytes of another process's shareable storage, and closes `file`.
    #[doc(hidden)]
    pub fn import(file: OwnedFd, len: usize) -> Result<Self, StorageError> {
        let seals = fcntl(&file, FcntlArg::F_GET_SEALS).map(SealFlag::from_bits_truncate);
        if !seals.is_ok_and(|seals| seals.contains(FIXED_SIZE)) {
            return Err(StorageError::Unsealed);
        }
        let stat = fstat(&file).map_err(os("fstat", len))?;
        let file_len = stat.st_size as usize;
        check_range(0, len, file_len)?;
        // The block size is the huge page's for HugeTLB, which cannot be unmapped in part.
        let backed = whole_pages(len, stat.st_blksize as usize)?.min(file_len);
        let mapping = Mapping::new(backed, Some(file.as_fd()), MapFlags::empty())
            .map_err(os("mmap", backed))?;
        match mapping.populate() {
            // The exporter has backed the pages, so an old kernel only pays a minor fault for each.
            Ok(()) | Err(Errno::EINVAL) => Ok(Self { mapping, len, file: None }),
            Err(errno) => Err(os("madvise", backed)(errno)),
        }
    }

    /// The length that was asked for, in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// The sealed memfd behind storage that was made [shareable](HostOptions::shareable). A `fork`
    /// child gets `None`.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.mapping.check_process().ok()?;
        self.file.as_ref().map(AsFd::as_fd)
    }

    /// The same, for a message that may outlive the storage.
    #[doc(hidden)]
    pub fn shared_fd(&self) -> Option<Arc<OwnedFd>> {
        self.mapping.check_process().ok()?;
        self.file.clone()
    }

    /// The NUMA node that holds most of the pages, or `None` if the kernel will not say.
    pub fn numa_node(&self) -> Option<u32> {
        self.mapping.check_process().ok()?;
        numa::node_of(&self.mapping)
    }

    /// Keeps the pages out of swap until the storage is dropped.
    pub fn lock(&self) -> Result<(), StorageError> {
        self.range(0, self.len)?;
        self.mapping.lock().map_err(|errno| limits::lock_refused(self.mapping.len(), errno))
    }

    /// Fills `into` from `offset`. Bytes that are being written meanwhile may be old or new.
    pub fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<(), StorageError> {
        let from = self.range(offset, into.len())?;
        // SAFETY: `range` checked the source, and no slice, so not `into`, points into storage.
        unsafe { ptr::copy_nonoverlapping(from, into.as_mut_ptr(), into.len()) };
        Ok(())
    }

    /// Copies `from` to `offset`.
    pub fn write_at(&self, offset: usize, from: &[u8]) -> Result<(), StorageError> {
        let into = self.range(offset, from.len())?;
        // SAFETY: `range` checked the target, and no slice, so not `from`, points into storage.
        unsafe { ptr::copy_nonoverlapping(from.as_ptr(), into, from.len()) };
        Ok(())
    }

    /// The first byte.
    ///
    /// # Safety
    /// Use the pointer only while the storage lives, and make no reference to bytes that anything
    /// else may write meanwhile.
    pub unsafe fn as_ptr(&self) -> *const u8 {
        self.mapping.ptr()
    }

    /// The first byte, for writing.
    ///
    /// # Safety
    /// As for [`as_ptr`](Self::as_ptr).
    pub unsafe fn as_mut_ptr(&self) -> *mut u8 {
        self.mapping.ptr()
    }

    /// Frees the pages but keeps their addresses writable for the life of the process, so that a
    /// late write from the network lands harmlessly and the addresses are never reused.
    #[doc(hidden)]
    pub fn retire(self) {
        self.mapping.retire();
    }

    pub(super) fn mapping(&self) -> &Mapping {
        &self.mapping
    }

    fn range(&self, offset: usize, size: usize) -> Result<*mut u8, StorageError> {
        check_range(offset, size, self.len)?;
        self.mapping.check_process()?;
        Ok(self.mapping.ptr().wrapping_add(offset))
    }
}

impl MemoryDescriptor for HostStorage {
    fn addr(&self) -> usize {
        self.mapping.ptr() as usize
    }

    fn size(&self) -> usize {
        self.len
    }

    fn storage_kind(&self) -> StorageKind {
        StorageKind::System
    }

    fn as_any(&self) -> &dyn Any {
        self
    }
}

impl Memset for HostStorage {
    fn memset(&self, value: u8, offset: usize, size: usize) -> Result<(), StorageError> {
        let into = self.range(offset, size)?;
        // SAFETY: `range` checked that these bytes are mapped.
        unsafe { into.write_bytes(value, size) };
        Ok(())
    }
}

// SAFETY: the mapping is host memory that stays put until `self` goes, and is never borrowed.
unsafe impl NixlCompatible for HostStorage {
    fn nixl_params(&self) -> (*const u8, usize, MemType, u64) {
        (self.mapping.ptr(), self.len, MemType::Dram, 0)
    }
}

fn page_bytes(pages: PageSize) -> usize {
    match pages {
        PageSize::Ordinary => {
            sysconf(SysconfVar::PAGE_SIZE).ok().flatten().unwrap_or(4096) as usize
        }
        _ => pages.hugetlb_bytes().unwrap_or(TRANSPARENT_PAGE),
    }
}

fn hugetlb_flags(pages: PageSize) -> (MFdFlags, MapFlags) {
    let (file, map) = match pages {
        PageSize::Ordinary | PageSize::Transparent => {
            return (MFdFlags::empty(), MapFlags::empty());
        }
        PageSize::Huge2MiB => (MFdFlags::MFD_HUGE_2MB, MapFlags::MAP_HUGE_2MB),
        PageSize::Huge1GiB => (MFdFlags::MFD_HUGE_1GB, MapFlags::MAP_HUGE_1GB),
    };
    (file | MFdFlags::MFD_HUGETLB, map | MapFlags::MAP_HUGETLB)
}

fn sealed_file(len: usize, flags: MFdFlags) -> nix::Result<OwnedFd> {
    let flags = flags | MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
    let file = memfd_create("kvferry", flags)?;
    ftruncate(&file, len as i64)?;
    fcntl(&file, FcntlArg::F_ADD_SEALS(FIXED_SIZE | SealFlag::F_SEAL_SEAL))?;
    Ok(file)
}

/// The kernel accepts the advice even when it is set to ignore it, so its setting is read too.
fn ask_for_transparent_pages(mapping: &Mapping, shared: bool) {
    let (name, remedy) = if shared { ("shmem_enabled", "advise") } else { ("enabled", "madvise") };
    let setting = format!("/sys/kernel/mm/transparent_hugepage/{name}");
    let choice = limits::read(&setting);
    if mapping.ask_for_huge_pages().is_err()
        || choice.contains("[never]")
        || choice.contains("[deny]")
    {
        tracing::warn!(
            "transparent huge pages were refused, so ordinary ones are used: \
             write `{remedy}` to {setting}"
        );
    }
}

fn back_new_pages(mapping: &Mapping) -> nix::Result<()> {
    match mapping.populate() {
        Err(Errno::EINVAL) => {
            for offset in (0..mapping.len()).step_by(page_bytes(PageSize::Ordinary)) {
                // SAFETY: the offset is within the mapping, which is zeroed and not yet shared.
                unsafe { mapping.ptr().add(offset).write_volatile(0) };
            }
            Ok(())
        }
        outcome => outcome,
    }
}
