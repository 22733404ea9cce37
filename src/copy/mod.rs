//! Gather and scatter between a pool's blocks and a slot, on the CPU and on the GPU.

mod tile;

pub(crate) use tile::{Direction, Tile, View};
