//! `kvferry agent`: sets up the log, and serves.
#![allow(unsafe_code)]

use std::io::{self, IsTerminal};

use anyhow::{Context, Result};
use tracing_subscriber::EnvFilter;

use crate::config::{AgentArgs, Config, LogFormat};
use crate::server;

/// Strangers can make quinn and rustls complain, and nixl-sys repeats every error that it returns.
const DEFAULT_FILTER: &str = "warn,kvferry=info,quinn=error,rustls=error,nixl_sys=off";

/// Returns only if the settings are wrong. Otherwise it ends the process.
pub fn run(args: AgentArgs) -> Result<()> {
    let config = Config::resolve(args)?;
    let filter = std::env::var("RUST_LOG").unwrap_or_default();
    let filter = EnvFilter::try_new(if filter.is_empty() { DEFAULT_FILTER } else { &filter });
    let log = tracing_subscriber::fmt()
        .with_env_filter(filter.context("RUST_LOG is not a filter such as kvferry=debug")?)
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal());
    match config.log_format {
        LogFormat::Text => log.with_target(false).init(),
        LogFormat::Json => log.json().flatten_event(true).init(),
    }

    // An agent with a dead thread would hold transfers open. One that exits ends them all, and is restarted.
    // Only the threads that serve HTTP have no name, and nothing depends on them.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        if std::thread::current().name().is_some() {
            exit(101)
        }
    }));
    let outcome = server::run(&config).inspect_err(|error| tracing::error!("{error:#}"));
    exit(outcome.is_err().into())
}

/// NIXL's threads are still running, and would crash on the globals that a normal exit destroys.
fn exit(code: i32) -> ! {
    // SAFETY: `_exit` has no preconditions, and the log is unbuffered.
    unsafe { nix::libc::_exit(code) }
}
