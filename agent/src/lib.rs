pub mod bench;
pub mod commands;
pub mod config;
pub mod identity;
pub mod policy;
pub mod topology;
