//! Moves a request's KV cache from the workers that prefilled it to the workers that decode it.

mod copy;
#[doc(hidden)]
pub mod cuda;
mod error;
mod geometry;
pub mod storage;

pub use copy::{ChunkedPrefillPageMetadata, Stream};
pub use error::{Error, ErrorKind, Remedy, Result};
pub use storage::{
    DeviceStorage, HostOptions, HostStorage, MemType, MemoryDescriptor, Memset, NixlCompatible,
    NixlDescriptor, PageSize, PinnedStorage, StorageError, StorageKind,
};
#[cfg(feature = "nixl")]
pub use storage::{NixlRegistered, nixl_sys, register_with_nixl};
