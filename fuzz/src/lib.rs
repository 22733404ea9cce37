//! What each fuzz target does with an input. None may panic.
//!
//! `tests/fuzz.rs` compiles this too, and replays `fuzz/regressions` on the stable compiler.

mod conversation;
mod frame;
mod input;
mod pair;
mod pool;
mod queue;
mod ticket;

pub use conversation::{leg, local};
pub use frame::frame;
pub use pool::pool;
pub use queue::queue;
pub use ticket::ticket;
