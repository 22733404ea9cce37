//! The subcommands of `kvferry`.

pub mod agent;
pub mod bench;
pub mod certs;
pub mod plan;
pub mod status;
