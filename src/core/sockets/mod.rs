//! Frames on a TCP connection between two workers. Nothing here blocks.
//!
//! A frame is three *units*: a prefix of 16 bytes, the encoded [`Head`](crate::wire::frame::Head), and
//! the bytes of the cache, if the head announces any. With `plain` a unit goes as it is. With `tls`
//! each is cut into TLS 1.3 records that are as large as they can be.
//!
//! The prefix has the head's length, a check of that length, and the head's checksum. Both depend on
//! the frame's number on its connection, so a frame that is repeated or left out fails them.
#![allow(unsafe_code)]

mod aead;
mod prefix;
mod reader;
mod records;
mod socket;
#[cfg(test)]
mod tests;
mod writer;

pub use reader::{Loss, Reader};
pub use socket::Socket;
pub use writer::Writer;
