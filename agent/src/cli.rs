//! The `kvferry` command line.

use std::ffi::OsString;
use std::io::{self, Write};

use clap::{CommandFactory, Parser};

use crate::planes::one_sided;
use crate::{commands, config, doctor, topology};

/// Moves LLM KV caches from prefill workers to decode workers
///
/// One `kvferry agent` runs on each node. The processes of your serving engine, called
/// workers, connect to it through the vLLM connector, the SGLang backend or a library.
///
/// To see a transfer with nothing to set up, run `kvferry demo`. To set up a cluster, make
/// its certificates with `kvferry certs`, start `kvferry agent` on each node, and check
/// each node with `kvferry doctor`.
#[derive(Debug, Parser)]
#[command(name = "kvferry", version, verbatim_doc_comment)]
enum Command {
    Demo(commands::demo::DemoArgs),
    Agent(config::AgentArgs),
    Certs(commands::certs::CertsArgs),
    Status(commands::status::StatusArgs),
    Doctor(doctor::DoctorArgs),
    Bench(commands::bench::Args),
    Plan(commands::plan::PlanArgs),
    Topology(topology::TopologyArgs),
    /// Print a tab-completion script for a shell
    Completions {
        /// The shell that will load the script
        shell: clap_complete::Shell,
    },
    #[command(hide = true)]
    BenchChild(commands::bench::ChildArgs),
    #[command(hide = true)]
    GpuTrial(one_sided::trial::TrialArgs),
}

/// Runs the command, whose name comes first in `args`, and returns its exit status.
pub fn main(args: impl IntoIterator<Item = OsString>) -> u8 {
    let outcome = match Command::try_parse_from(args) {
        Ok(command) => run(command),
        Err(usage) => {
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    let Err(error) = outcome else { return 0 };
    // Whoever closed the pipe has read enough.
    if error
        .downcast_ref::<io::Error>()
        .is_none_or(|cause| cause.kind() != io::ErrorKind::BrokenPipe)
    {
        let _ = writeln!(io::stderr(), "error: {error:#}");
    }
    1
}

fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Demo(args) => commands::demo::run(args),
        Command::Agent(args) => commands::agent::run(args),
        Command::Certs(args) => commands::certs::run(args),
        Command::Status(args) => commands::status::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Bench(args) => commands::bench::run(args),
        Command::Plan(args) => commands::plan::run(args),
        Command::Topology(args) => topology::run(args),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "kvferry", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
        Command::BenchChild(args) => commands::bench::run_child(args),
        Command::GpuTrial(args) => one_sided::trial::run(args),
    }
}
