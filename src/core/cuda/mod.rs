//! The CUDA driver, loaded on first use. Nothing here panics on a machine that has none.

#![allow(unsafe_code)]

mod context;
mod devices;
pub mod driver;
mod pointers;

pub use context::{Current, Gpu, context, copy, flush_remote_writes};
pub use devices::{can_reach, device_count, ordinal_of, pci_bus_id, require_gpu, uuid};
pub use pointers::check_memory;
