//! `kvferry agent`: sets up the log, and serves.
#![allow(unsafe_code)]

use std::fs::{self, OpenOptions};
use std::io::{self, IsTerminal};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};

use anyhow::{Context, Result};
use kvferry_core::log;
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
    let subscriber = tracing_subscriber::fmt()
        .with_env_filter(filter.context("RUST_LOG is not a filter such as kvferry=debug")?)
        .with_writer(|| log::Stderr)
        .with_ansi(io::stderr().is_terminal());
    match config.log_format {
        LogFormat::Text => subscriber.with_target(false).init(),
        LogFormat::Json => subscriber.json().flatten_event(true).init(),
    }
    // Without /proc, or without the right to open the pipe, it stays as it is.
    let _ = unblock_stderr();
    exit_on_panic();
    let outcome = server::run(&config).inspect_err(|error| tracing::error!("{error:#}"));
    log::flush();
    exit(outcome.is_err().into())
}

/// NIXL and UCX write to standard error themselves, from the threads that move bytes. If it is a pipe,
/// this makes those writes fail when it is full, where they would wait.
///
/// The pipe is opened anew, since the flag would otherwise apply to every process that shares it.
fn unblock_stderr() -> io::Result<()> {
    const PATH: &str = "/proc/self/fd/2";
    if fs::metadata(PATH)?.file_type().is_fifo() {
        let pipe = OpenOptions::new().write(true).custom_flags(nix::libc::O_NONBLOCK).open(PATH)?;
        nix::unistd::dup2_stderr(pipe)?;
    }
    Ok(())
}

/// An agent with a dead thread or task would hold transfers open. One that exits ends them all, and is
/// restarted.
fn exit_on_panic() {
    std::panic::set_hook(Box::new(|panic| {
        log::report_panic(panic);
        exit(101)
    }));
}

/// NIXL's threads are still running, and would crash on the globals that a normal exit destroys.
fn exit(code: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { nix::libc::_exit(code) }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::process::{Command, Stdio};
    use std::{env, thread};

    use nix::fcntl::{FcntlArg, fcntl};

    use super::*;

    #[test]
    fn a_panic_in_any_thread_ends_the_agent_even_if_the_log_is_full() {
        if env::var_os("KVFERRY_TEST_PANIC").is_some() {
            exit_on_panic();
            return drop(thread::spawn(|| panic!("on purpose")).join());
        }
        for full in [false, true] {
            let (mut reader, mut writer) = io::pipe().unwrap();
            let room = fcntl(&writer, FcntlArg::F_GETPIPE_SZ).unwrap() as usize;
            writer.write_all(&vec![b'.'; if full { room } else { 0 }]).unwrap();
            let status = Command::new(env::current_exe().unwrap())
                .args([thread::current().name().unwrap(), "--exact"])
                .env("KVFERRY_TEST_PANIC", "1")
                .stdout(Stdio::null())
                .stderr(writer)
                .status();
            assert_eq!(status.unwrap().code(), Some(101));
            let mut text = String::new();
            reader.read_to_string(&mut text).unwrap();
            assert_eq!(text.contains("panicked at") && text.contains("on purpose"), !full);
        }
    }
}
