//! The subcommands of `kvferry`.

pub mod certs;
pub mod plan;
