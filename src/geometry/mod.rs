//! What a pool looks like, and which of its bytes a transfer moves.

mod shard;

pub(crate) use shard::Sharding;
