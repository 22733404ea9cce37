//! Moves a request's KV cache from the workers that prefilled it to the workers that decode it.
//!
//! A *worker* is a process of a serving engine, usually one rank. The *agent* is the `kvferry
//! agent` process that runs on each node, and connects it to the others. A transfer has four steps:
//!
//! - Each worker connects a [`Client`] to its node's agent, and registers the memory of its KV cache
//!   once. That gives it a [`Pool`].
//! - The prefill worker makes an [`Offer`] of a request's blocks, and gets a *ticket*: a short string
//!   that says where they are.
//! - Your router passes the ticket to the decode worker, along with the request.
//! - The decode worker calls [`Pool::pull`] with the tickets of all prefill ranks, and waits for the
//!   [`Pull`] to end.
//!
//! The two pools may differ in sharding, block size, layout and kind of memory.
//!
//! ```no_run
//! use std::sync::Arc;
//!
//! use kvferry::{Client, DType, HostStorage, OfferOptions, PoolOptions, PullOptions, Region};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! // One layer, whose K and V are each 64 blocks of 8 heads, 16 tokens and 128 elements.
//! let (shape, bytes) = ([64, 8, 16, 128], 64 * 8 * 16 * 128 * 2);
//! let memory = Region::new(Arc::new(HostStorage::new(2 * bytes)?));
//! let layer = [memory.plane(0, DType::BF16, shape)?, memory.plane(bytes, DType::BF16, shape)?];
//! let client = Client::connect_blocking(kvferry::default_socket_path())?;
//! let pool = client.register_blocking([layer], PoolOptions::default())?;
//!
//! // In the prefill worker:
//! let offer = pool.offer([7, 3], 20, OfferOptions::default().fingerprint("model and tokens"))?;
//! let ticket = offer.ticket();
//!
//! // In the decode worker:
//! let pull = pool.pull([ticket], [0, 1], PullOptions::default().fingerprint("model and tokens"))?;
//! println!("{} bytes", pull.wait_blocking(None)?.bytes);
//! # Ok(())
//! # }
//! ```
#![warn(missing_docs)]

mod client;
pub mod plan;

pub use client::{
    Advance, Client, Offer, OfferOptions, Pool, Pull, PullOptions, default_socket_path,
};
pub use kvferry_core::copy::{ChunkedPrefillPageMetadata, Event, Stream};
pub use kvferry_core::engine::{OfferEnd, Path, PullStats, WaitingPull};
pub use kvferry_core::error::{Error, ErrorKind, Remedy, Result};
pub use kvferry_core::geometry::{Blocks, CpDivides, DType, Group, Plane, PoolOptions, Region};
#[doc(inline)]
pub use kvferry_core::storage;
pub use kvferry_core::wire::local::Transport;
pub use kvferry_core::wire::ticket::{Key, PoolAddress, ticket, ticket_from};
pub use plan::{KvAtCtx, MemoryRequirements};
pub use storage::{
    DeviceStorage, HostOptions, HostStorage, MemType, MemoryDescriptor, Memset, NixlCompatible,
    NixlDescriptor, PageSize, PinnedStorage, StorageError, StorageKind,
};
#[cfg(feature = "nixl")]
pub use storage::{NixlRegistered, nixl_sys, register_with_nixl};

#[cfg(doctest)]
#[doc = include_str!("../docs/library.md")]
struct Manual;
