//! Describes the layout of a pool, and works out which of its bytes a transfer moves.
//!
//! First a pull is [routed](route): it decides which heads of which layers it needs from each
//! source. These are its *wants*. Both sides then turn the wants into the same list of
//! [parts](parts). The sender fills each slot with *spans*, which are consecutive tokens of one
//! part.
//!
//! All of this is expressed as ranges and strides, so its cost depends on the size of the request
//! and never on the size of the pool.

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
