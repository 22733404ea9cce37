//! The code that kvferry's library and its agent share.
//!
//! It holds the kinds of memory ([`storage`]), the description of a KV cache ([`geometry`]), the
//! copies into and out of one ([`copy`]), the messages between processes ([`wire`]), and the
//! library's state machines ([`engine`] and [`channels`]), which do no I/O.
//!
//! These words are used throughout, and docs/architecture.md shows how they fit together:
//!
//! | Word | Meaning |
//! |---|---|
//! | Source, sink | The side that offers a cache, and the side that pulls it |
//! | Leg | The part of a pull that comes from one source pool |
//! | Gather, scatter | Packing a cache's pages into one buffer, and unpacking them from it |
//! | Channel | The TCP connections between two workers, for the `tls` and `plain` transports |
//! | Ring | A staging buffer that a worker shares with its agent, for the other transports |
//! | Slot | One of a ring's equal parts, which is filled and sent as a unit |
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
