//! One agent's protocol, against workers and peers that the tests play.

mod limits;
mod peers;
mod random;
mod rig;
mod sharing;
mod workers;
