//! Copies a cache's pages into one contiguous buffer for sending (*gather*), and from such a buffer
//! into a pool's blocks (*scatter*), on the CPU and on the GPU.

#![allow(unsafe_code)]

mod checksum;
mod device;
mod host;
#[cfg(test)]
mod tests;
mod tile;

pub use checksum::{Algorithm, Checksum};
pub use device::{After, DeviceCopier, Fence};
pub use device::{ChunkedPrefillPageMetadata, Event, Stream};
pub use host::{Run, checksum_runs, copy_host, long_runs};
pub use tile::{Direction, Tile, View};
