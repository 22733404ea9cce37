//! `kvferry bench`: times verified transfers between separate processes.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use kvferry_core::limits::CHANNEL_CONNECTIONS;

use crate::choices::{Congestion, PathChoice, TransportChoice};
use crate::compare::{Field, Race};
use crate::lab::{Lab, NAMESPACES, Variables};
use crate::namespaces::Link;
use crate::report::{self, Figure, Row};
use crate::scenarios::Scenario;
use crate::site::{Host, Site};
use crate::workload::{Standard, Workload};

/// Measure transfer speed, and compare it with NVIDIA's NIXL library used on its own
///
/// The benchmark starts a sending and a receiving process, moves caches between them and
/// checks every byte. By default both run on this machine, over loopback.
///
/// A workload is a cache of a given size and layout. A scenario is a kind of measurement:
/// the default one times the workloads, and the others measure such things as latency and
/// fairness. "NIXL alone" is the baseline, in which NIXL moves the same pages without
/// kvferry.
#[derive(Debug, clap::Args)]
#[command(verbatim_doc_comment)]
pub struct Args {
    /// Run only this workload
    #[arg(long, value_name = "NAME", ignore_case = true, conflicts_with = "scenario")]
    workload: Option<Standard>,

    /// The workloads to time in the default scenario
    #[arg(
        long,
        value_name = "NAME,...",
        value_delimiter = ',',
        ignore_case = true,
        default_value = "paged-32k,paged-4k,runs-256",
        conflicts_with = "workload"
    )]
    workloads: Vec<Standard>,

    /// What to measure
    #[arg(
        long,
        value_name = "NAME,...",
        value_delimiter = ',',
        ignore_case = true,
        default_value = "workloads"
    )]
    scenario: Vec<Scenario>,

    /// The transports to measure
    ///
    /// Unlike the agent's list, this is not an order of preference. The workloads, sweep,
    /// rendezvous and agent-cpu scenarios measure each transport listed. The others use only
    /// the first.
    #[arg(
        long,
        env = "KVFERRY_TRANSPORT",
        value_delimiter = ',',
        ignore_case = true,
        default_value = "auto",
        verbatim_doc_comment
    )]
    transport: Vec<TransportChoice>,

    /// Parallel TCP connections between two workers, for tls and plain [default: the agent's default; the delay scenario tries 1 and 4]
    #[arg(
        long,
        env = "KVFERRY_CONNECTIONS",
        value_name = "N",
        value_parser = clap::value_parser!(u16).range(1..=CHANNEL_CONNECTIONS as i64)
    )]
    connections: Option<u16>,

    /// Where to keep the caches
    #[arg(long, ignore_case = true, default_value = "host")]
    memory: Memory,

    /// Whether RDMA may read straight into a cache's blocks, with no staging buffer
    #[arg(long, env = "KVFERRY_PATH", ignore_case = true, default_value = "auto")]
    path: PathChoice,

    /// Use the running agents on these Unix sockets, the sender's first [default: start two on loopback]
    #[arg(long, value_name = "SOCKET,SOCKET", group = "place", value_parser = two::<PathBuf>)]
    agents: Option<[PathBuf; 2]>,

    /// Run between two new network namespaces, joined by a veth pair with MTU 9000
    #[arg(long, group = "place")]
    namespaces: bool,

    /// TCP congestion control between the namespaces, for kvferry and all that it is compared with
    #[arg(
        long,
        value_name = "NAME",
        ignore_case = true,
        default_value = "cubic",
        requires = "namespaces"
    )]
    congestion: Congestion,

    /// Run between two hosts, each given as its ssh login and its IP address on the network to test
    #[arg(long, value_name = "LOGIN=IP,LOGIN=IP", group = "place", value_parser = two::<Host>)]
    hosts: Option<[Host; 2]>,

    /// The folder on both hosts that holds this kvferry binary
    #[arg(long, value_name = "DIR", default_value = ".", requires = "hosts")]
    remote_dir: String,

    /// Number of timed rounds, which follow one round to warm up
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..=10_000))]
    rounds: u16,

    /// Measure only kvferry, without the NIXL baseline
    #[arg(long)]
    no_baseline: bool,

    /// Tune the NIXL baseline with this setting, instead of trying the built-in ones; may be repeated
    ///
    /// A setting is progress=thread, progress=spin or progress=poll, followed by any parameters
    /// of NIXL's UCX backend, such as "progress=poll num_threads=2".
    #[arg(long, value_name = "SETTING", conflicts_with = "no_baseline", verbatim_doc_comment)]
    nixl_setting: Vec<String>,

    /// Another mover to run in workloads and sweep; scripts/bench gives these
    #[arg(long, value_name = "NAME=COMMAND", hide = true, value_parser = named)]
    peer: Vec<(String, String)>,

    /// Print JSON: one object with --workload, and otherwise an array
    #[arg(long)]
    json: bool,

    /// Also write the JSON to this file
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Memory {
    /// Host memory
    Host,
    /// The memory of the first GPU
    Device,
}

/// Measures, and prints the results. If a scenario fails, the others still run and are printed.
///
/// `ucx_for_gpus` are the variables with which the agent has UCX move GPU memory. NIXL alone gets
/// the same.
pub fn run(args: Args, ucx_for_gpus: Variables) -> Result<()> {
    check(&args)?;
    let create = |path| File::create(path).with_context(|| format!("cannot write {path:?}"));
    let file = args.output.as_ref().map(create).transpose()?;
    let mut rows = Vec::new();
    let outcome = measure(&args, ucx_for_gpus, &mut rows);
    if !rows.is_empty() {
        let json = match args.workload {
            Some(_) => serde_json::to_string_pretty(&rows[0])?,
            None => serde_json::to_string_pretty(&rows)?,
        };
        file.map(|mut file| writeln!(file, "{json}")).transpose()?;
        writeln!(io::stdout(), "{}", if args.json { json } else { report::render(&rows) })?;
    }
    outcome
}

fn check(args: &Args) -> Result<()> {
    if let Some((name, _)) = args.scenario.iter().map(|s| s.parts()).find(|parts| parts.1.is_some())
    {
        ensure!(
            args.agents.is_none() && args.hosts.is_none(),
            "the {name} scenario starts its own agents on this machine: leave out --agents and --hosts"
        );
    }
    ensure!(
        args.agents.is_none() || args.transport.len() == 1,
        "running agents have one transport: give one, or leave out --agents"
    );
    ensure!(
        args.memory == Memory::Host || args.peer.is_empty(),
        "the other movers are measured in host memory only: leave out --memory device"
    );
    if args.path == PathChoice::Direct
        && let Some(transport) = args
            .transport
            .iter()
            .find(|t| !matches!(t, TransportChoice::Auto | TransportChoice::Rdma))
    {
        bail!(
            "the direct path needs RDMA, not {transport}: use --transport rdma, or --path staged"
        );
    }
    let needs_gpu =
        args.memory == Memory::Device || args.scenario.contains(&Scenario::Interference);
    if needs_gpu && args.hosts.is_none() {
        kvferry_core::cuda::require_gpu(0).context("this measurement needs a GPU")?;
    }
    Ok(())
}

fn measure(args: &Args, ucx_for_gpus: Variables, rows: &mut Vec<Row>) -> Result<()> {
    let (sites, network) = match (&args.hosts, &args.agents) {
        (Some(hosts), _) => (Site::hosts(hosts, &args.remote_dir)?, "two hosts"),
        (_, Some(_)) => (Site::loopback()?, "running agents (others on loopback)"),
        _ if args.namespaces => (Site::namespaces(Link::Direct, args.congestion)?, NAMESPACES),
        _ => (Site::loopback()?, "loopback"),
    };
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")?;
    let lab = Lab {
        sites,
        network,
        agents: args.agents.clone(),
        congestion: args.congestion,
        transports: args.transport.clone(),
        connections: args.connections.map(usize::from),
        fill_bytes: None,
        path: args.path,
        device: args.memory == Memory::Device,
        ucx_for_gpus,
        rounds: args.rounds.into(),
        progress: ProgressBar::new(u64::from(args.rounds) + 1)
            .with_style(style)
            .with_finish(ProgressFinish::AndClear),
    };
    let field = Field {
        baseline: !args.no_baseline,
        nixl_settings: args.nixl_setting.clone(),
        programs: args.peer.clone(),
    };
    let standard = args.workload.as_ref().map_or(&args.workloads[..], std::slice::from_ref);

    // Races that follow one another share their processes.
    let mut race = None;
    let mut run = |scenario: Scenario| {
        let (name, measure) = scenario.parts();
        lab.announce(format!("{name}: starting"));
        if let Some(measure) = measure {
            race = None;
            let figures = measure(&lab).map_err(|why| why.context(name))?;
            rows.extend(
                figures.into_iter().map(|figure| Row::Figure(Figure { scenario: name, ..figure })),
            );
            return Ok(());
        }
        let workloads = match scenario {
            Scenario::Sweep => Workload::sweep(),
            _ => standard.iter().map(|standard| standard.workload()).collect(),
        };
        let race = match &race {
            Some(race) => race,
            None => race.insert(Race::new(&lab, &field)?),
        };
        for workload in workloads {
            let comparison = race.run(name, &workload).map_err(|why| why.context(workload.name))?;
            rows.push(Row::Comparison(comparison.into()));
        }
        anyhow::Ok(())
    };
    let failures = args.scenario.iter().filter_map(|&scenario| run(scenario).err());
    let failures: Vec<_> = failures.map(|why| format!("{why:#}")).collect();
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

fn two<T: FromStr<Err: ToString>>(text: &str) -> Result<[T; 2], String> {
    let parse = |part: &str| part.trim().parse().map_err(|why: T::Err| why.to_string());
    match text.split(',').collect::<Vec<_>>()[..] {
        [first, second] => Ok([parse(first)?, parse(second)?]),
        _ => Err("give exactly two, with a comma between them".into()),
    }
}

fn named(text: &str) -> Result<(String, String), &'static str> {
    let (name, command) = text.split_once('=').ok_or("write a name, then =, then a command")?;
    Ok((name.into(), command.into()))
}
