//! The formats of all that passes between processes: tickets, the messages between a worker and its
//! agent, and the messages between two workers.
//!
//! Fields and variants are encoded by position and not by name. To stay compatible, a released type
//! may therefore only gain variants, at its end. A new variant is sent only after [`Hello`] has
//! agreed on a version that knows it.

pub mod channel;
pub mod codec;
mod end;
pub mod frame;
mod hello;
pub mod leg;
pub mod local;
pub mod rider;
pub mod socket;
pub mod ticket;
pub mod transfer;

pub use end::OfferEnd;
pub use hello::Hello;

/// Declares ids that cannot be mixed up with one another.
#[macro_export]
macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(
            Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash,
            serde::Serialize, serde::Deserialize,
        )]
        pub struct $name(pub u64);

        impl $name {
            /// Steps this counter, and returns an id that it has not returned before.
            pub fn fresh(&mut self) -> Self {
                self.0 += 1;
                *self
            }
        }
    )*};
}

ids! {
    /// A pool's incarnation: random, so that no ticket outlives the pool that made it.
    PoolId;
    /// The part of a pull that one source pool serves. Each hop numbers legs on its own.
    LegId;
    /// A run of slots in one allocation, numbered by the agent that made it.
    SegmentId;
    /// A channel, numbered by the agent of the worker that is told of it.
    ChannelId;
    /// Names a request in logs without giving away its key.
    RequestId;
}

impl std::fmt::Display for RequestId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}
