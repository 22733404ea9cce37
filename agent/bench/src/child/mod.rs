//! The processes that the benchmark starts. Each ends when its input closes or its parent dies.

mod echo;
mod matmul;
mod nixl;
mod node;
mod plan;
mod relay;
mod worker;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Result;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use self::echo::{LoadTls, QuicTls};

/// One of the processes of `kvferry bench`
#[derive(Debug, clap::Args)]
pub struct Args {
    role: Role,
    /// The agent's flags
    #[arg(last = true)]
    flags: Vec<String>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Role {
    Node,
    Worker,
    Agent,
}

/// Plays the role until the benchmark is over.
pub fn run(args: Args, load_tls: LoadTls) -> Result<()> {
    match args.role {
        Role::Node => {
            // Out of reach of Ctrl-C, it lives to stop its agents and remove its folder. A process
            // that leads its session is refused, and needs no group of its own.
            let _ =
                nix::unistd::setpgid(nix::unistd::Pid::from_raw(0), nix::unistd::Pid::from_raw(0));
            let mut node = node::Node::new()?;
            serve(&mut node, node::Node::handle, |_| Ok(false))
        }
        Role::Worker => {
            set_pdeathsig(Signal::SIGKILL)?;
            serve(
                &mut worker::Worker::default(),
                |worker, request| worker.handle(request, load_tls),
                worker::Worker::progress,
            )
        }
        Role::Agent => {
            set_pdeathsig(Signal::SIGKILL)?;
            Err(Command::new(std::env::current_exe()?).arg("agent").args(args.flags).exec().into())
        }
    }
}

/// Answers requests. Between them it calls `progress` for as long as that returns true.
fn serve<S, R: DeserializeOwned>(
    state: &mut S,
    handle: impl Fn(&mut S, R) -> Result<Value>,
    progress: fn(&mut S) -> Result<bool>,
) -> Result<()> {
    // UCX logs to standard output, which must not reach the pipe.
    let mut replies = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    nix::unistd::dup2_stdout(io::stderr())?;

    let (sender, lines) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        io::stdin().lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
    });
    loop {
        let line = match lines.try_recv() {
            Ok(line) => line,
            Err(std::sync::mpsc::TryRecvError::Empty) if progress(state)? => continue,
            Err(_) => match lines.recv() {
                Ok(line) => line,
                Err(_) => return Ok(()),
            },
        };
        let reply = handle(state, serde_json::from_str(&line)?).map_err(|why| format!("{why:#}"));
        if replies.write_all((serde_json::to_string(&reply)? + "\n").as_bytes()).is_err() {
            return Ok(());
        }
    }
}

fn answer(value: impl Serialize) -> Result<Value> {
    Ok(serde_json::to_value(value)?)
}
