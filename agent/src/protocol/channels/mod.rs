//! Channels: the TCP connections over which two workers move the bytes of `tls` and `plain`.
//!
//! The sink's agent dials them and claims each for a link. Both agents then hand their ends to the
//! workers and only watch: whatever ends a channel, both workers are told why.

mod offering;
mod pulling;
mod watched;

pub(super) use self::offering::OfferingChannels;
pub(super) use self::pulling::{ChannelKey, Progress, PullingChannels};
