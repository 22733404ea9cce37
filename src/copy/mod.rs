//! Gather and scatter between a pool's blocks and a slot, on the CPU and on the GPU.

#![allow(unsafe_code)]

mod checksum;
mod device;
mod host;
#[cfg(test)]
mod tests;
mod tile;

pub(crate) use checksum::{Algorithm, Checksum};
pub(crate) use device::{After, DeviceCopier, Fence};
pub use device::{ChunkedPrefillPageMetadata, Event, Stream};
pub(crate) use host::copy_host;
pub(crate) use tile::{Direction, Tile, View};
