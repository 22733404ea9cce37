//! The `kvferry` command, including the agent that runs on each node.
//!
//! To follow the agent's code, start at `server`, which does the I/O and hands every event to the
//! state machine in [`protocol`]. `control` holds the connections to other agents, and `planes` the
//! ways of moving a cache's bytes. docs/architecture.md explains the design and its terms.
//!
//! This crate's only stable interface is the command line. Some modules are public for the Python
//! package, which includes the command, and for tests. Workers link the `kvferry` crate instead.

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
