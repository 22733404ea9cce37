//! The subcommands of `kvferry`.

pub mod bench;
pub mod certs;
pub mod plan;
