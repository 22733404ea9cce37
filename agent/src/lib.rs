//! The `kvferry` command. Its interface is the command line: these modules are public only for the
//! Python package, which carries the command, and for tests. Workers link the `kvferry` crate.

pub mod cli;
mod commands;
mod complaints;
mod config;
mod control;
mod doctor;
mod endings;
pub mod identity;
mod metrics;
mod planes;
pub mod policy;
mod probe;
pub mod protocol;
mod server;
mod topology;

mod visit;
