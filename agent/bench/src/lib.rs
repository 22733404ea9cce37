//! The laboratory behind `kvferry bench`.
//!
//! The command itself moves nothing. It starts processes at two *sites*, tells them what to do in a
//! small protocol, and collects the times that they took.
//!
//! This crate knows the agent as a user does: it runs the `kvferry` command that it is part of, to
//! make certificates, start agents and read their status. The little else that it needs from the
//! agent is handed to [`run`] and [`child::run`].

pub mod child;
mod choices;
mod command;
mod compare;
mod door;
mod iperf3;
mod lab;
mod memory;
mod namespaces;
mod process;
mod protocol;
mod report;
mod rings;
mod rival;
mod scenarios;
mod shape;
mod site;
mod status;
mod workload;

pub use self::command::{Args, run};
