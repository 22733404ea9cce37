//! Moves a request's KV cache from the workers that prefilled it to the workers that decode it.

mod copy;
mod error;
mod geometry;

pub use error::{Error, ErrorKind, Remedy, Result};
