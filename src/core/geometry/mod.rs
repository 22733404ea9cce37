//! What a pool looks like, and which of its bytes a transfer moves.
//!
//! A pull is [routed](route) to its sources as wants, each side turns the wants into the same list
//! of [parts](parts), and the sender packs spans of them into slots. All of it is ranges and
//! strides, so the cost follows the request and never the pool.

mod blocks;
mod context;
mod group;
mod layout;
mod options;
mod overlap;
mod parts;
mod picks;
mod plane;
mod route;
mod runs;
mod shard;
mod spec;

pub use blocks::Blocks;
pub(crate) use context::Seat;
pub use context::{Context, CpDivides};
pub(crate) use group::Stretch;
pub use layout::Layout;
pub use options::{Group, PoolOptions};
pub use parts::Span;
pub(crate) use parts::{Cursor, Part, Passage, locate, parts, tiles};
pub use plane::{DType, Plane, Region};
pub use route::Want;
pub(crate) use route::route;
pub(crate) use runs::runs;
pub use runs::{Run, Whereabouts};
pub use shard::Sharding;
#[cfg(test)]
pub(crate) use spec::PlaneSpec;
pub use spec::{Form, Kind, Shard, Spec};
