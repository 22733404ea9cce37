//! What kvferry's library and its agent share: memory, geometry, copies, the wire formats, and the
//! library's state machines, which have no I/O.
//!
//! This crate has no stable interface. Workers depend on `kvferry`, which exports the stable part.

pub mod channels;
pub mod copy;
pub mod cuda;
pub mod engine;
pub mod error;
pub mod exit;
pub mod follower;
pub mod fork;
pub mod geometry;
pub mod limits;
pub mod log;
pub mod order;
pub mod queue;
pub mod sockets;
pub mod storage;
mod storage_error;
pub mod wire;
