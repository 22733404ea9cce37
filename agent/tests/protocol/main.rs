//! One agent's protocol, against workers and peers that the tests play.

mod bad_peers;
mod device_loans;
mod fallbacks;
mod gpu;
mod limits;
mod negotiation;
mod offering_channels;
mod peers;
mod pulling_channels;
mod quarantine;
mod rails;
mod random;
mod rig;
mod sharing;
mod slowness;
mod workers;
