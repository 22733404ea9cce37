//! Memory for KV caches and rings: on the host, pinned for a GPU, or on a GPU.
//!
//! Storage starts zeroed and is freed on drop. Other processes, GPUs and network cards may write to
//! it at any time, so it is never lent out as a slice: `read_at` and `write_at` copy.
//!
//! ```
//! use kvferry::{HostStorage, Memset};
//!
//! let storage = HostStorage::new(4096)?;
//! storage.memset(7, 1, 2)?;
//! let mut bytes = [0; 4];
//! storage.read_at(0, &mut bytes)?;
//! assert_eq!(bytes, [0, 7, 7, 0]);
//! # Ok::<(), kvferry::StorageError>(())
//! ```

#![allow(unsafe_code)]

mod device;
mod host;
mod limits;
mod mapping;
#[cfg(feature = "nixl")]
mod nixl;
mod numa;
mod options;
mod pinned;

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

pub use device::DeviceStorage;
pub use host::HostStorage;
#[cfg(feature = "nixl")]
pub use nixl::{NixlRegistered, load_nixl, register_with_nixl};
#[cfg(feature = "nixl")]
pub use nixl_sys;
pub(crate) use numa::cpus_of;
pub use options::{HostOptions, PageSize};
pub use pinned::PinnedStorage;

pub use crate::storage_error::StorageError;

/// Where a storage's bytes live.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StorageKind {
    /// Host memory.
    System,
    /// Host memory that cannot be paged out.
    Pinned,
    /// The memory of the GPU with this CUDA ordinal.
    Device(u32),
}

/// The kinds of memory that NIXL tells apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemType {
    /// Host memory, pinned or not.
    Dram,
    /// GPU memory.
    Vram,
}

/// How NIXL names a registered range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct NixlDescriptor {
    /// The first byte's address in the registering process.
    pub addr: u64,
    /// The length in bytes.
    pub size: usize,
    /// Host or GPU memory.
    pub mem_type: MemType,
    /// The GPU's ordinal, or 0 for host memory.
    pub device_id: u64,
}

/// Describes one contiguous range of memory.
pub trait MemoryDescriptor: Debug + Send + Sync {
    /// The address of the first byte.
    fn addr(&self) -> usize;

    /// The length in bytes.
    fn size(&self) -> usize;

    /// Where the bytes live.
    fn storage_kind(&self) -> StorageKind;

    /// The storage itself, for downcasting.
    fn as_any(&self) -> &dyn Any;

    /// The range as NIXL knows it, or `None` unless this value holds a registration.
    fn nixl_descriptor(&self) -> Option<NixlDescriptor> {
        None
    }
}

/// Memory that can be filled with one value.
pub trait Memset {
    /// Sets `size` bytes from `offset` to `value`. A range that does not fit changes nothing.
    fn memset(&self, value: u8, offset: usize, size: usize) -> Result<(), StorageError>;
}

/// Memory that NIXL may read and write.
///
/// # Safety
/// [`nixl_params`](Self::nixl_params) always gives the same range. It is memory of the stated type
/// that stays allocated until `self` is dropped, even if `self` moves, and no Rust reference
/// points into it.
pub unsafe trait NixlCompatible {
    /// The first byte, the length, the type of memory, and the GPU's ordinal (0 for host memory).
    fn nixl_params(&self) -> (*const u8, usize, MemType, u64);
}

// SAFETY: the `Arc` keeps `S`, and so its range, alive at least as long as itself.
unsafe impl<S: NixlCompatible + ?Sized> NixlCompatible for Arc<S> {
    fn nixl_params(&self) -> (*const u8, usize, MemType, u64) {
        S::nixl_params(self)
    }
}

impl<S: MemoryDescriptor + ?Sized> MemoryDescriptor for Arc<S> {
    fn addr(&self) -> usize {
        S::addr(self)
    }

    fn size(&self) -> usize {
        S::size(self)
    }

    fn storage_kind(&self) -> StorageKind {
        S::storage_kind(self)
    }

    fn as_any(&self) -> &dyn Any {
        S::as_any(self)
    }

    fn nixl_descriptor(&self) -> Option<NixlDescriptor> {
        S::nixl_descriptor(self)
    }
}

fn check_range(offset: usize, size: usize, len: usize) -> Result<(), StorageError> {
    match offset.checked_add(size) {
        Some(end) if end <= len => Ok(()),
        _ => Err(StorageError::OutOfBounds { offset, size, len }),
    }
}

/// Rounds a requested length up to whole pages.
fn whole_pages(len: usize, page: usize) -> Result<usize, StorageError> {
    len.checked_next_multiple_of(page)
        .filter(|&rounded| rounded != 0 && isize::try_from(rounded).is_ok())
        .ok_or(StorageError::InvalidLength { len })
}
