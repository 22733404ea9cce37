//! What a caller is told of a pull.

use std::fmt;
use std::time::Duration;

use crate::wire::local::Transport;

/// How a pull's bytes travelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Path {
    /// Gathered by the offering worker, moved, and scattered by the pulling one.
    Staged,
    /// Read over RDMA straight into the blocks, from at least one source.
    Direct,
    /// From workers of the same agent only, with no network.
    Local,
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Staged => "staged",
            Self::Direct => "direct",
            Self::Local => "local",
        })
    }
}

/// What a pull has moved.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PullStats {
    /// Bytes written to the pool.
    pub bytes: u64,
    /// The sequence's length, the skipped prefix included.
    pub tokens: usize,
    /// How many of the pool's first layers are in place.
    pub layers: usize,
    /// How many of the tickets were needed.
    pub sources: usize,
    /// The time since the `pull` call.
    pub elapsed: Duration,
    /// How the bytes travelled.
    pub path: Path,
    /// What carried the bytes, or the slowest of them if the sources differ. A [`Path::Local`] pull
    /// needed none, and gives the one that its agent prefers.
    pub transport: Transport,
    /// What prefill attached to its offer, checked like the cache. It is empty until the pull has ended.
    pub attachment: Vec<u8>,
}
