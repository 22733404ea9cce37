//! The subcommands of `kvferry`.

pub mod agent;
pub mod bench;
pub mod certs;
pub mod demo;
pub mod plan;
pub mod status;
