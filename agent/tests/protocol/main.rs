//! One agent's protocol, against workers and peers that the tests play.

mod device_loans;
mod fallbacks;
mod gpu;
mod limits;
mod peers;
mod quarantine;
mod random;
mod rig;
mod sharing;
mod workers;
