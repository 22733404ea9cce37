//! The instrument behind `kvferry bench`.
//!
//! The command itself moves nothing. It starts processes at two [sites](site), tells them what to do
//! in a small [protocol], and collects the times that they took.

pub mod child;
pub(crate) mod compare;
pub(crate) mod lab;
mod memory;
mod process;
mod protocol;
pub(crate) mod report;
mod rings;
mod rival;
pub(crate) mod scenarios;
mod shape;
pub(crate) mod site;
pub(crate) mod workload;
