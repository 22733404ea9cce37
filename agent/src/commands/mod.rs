//! The subcommands of `kvferry`.

pub mod certs;
