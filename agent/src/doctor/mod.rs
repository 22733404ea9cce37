//! `kvferry doctor`: finds what would make this node's transfers fail or run slowly, and says how
//! to fix it.

mod agent;
mod cards;
mod gpus;
mod hidden;
mod machine;

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::Serialize;

use self::agent::{Running, VerifiedPull};
use self::machine::Machine;
use crate::config;
use crate::visit::Visit;

/// A probe needs the local agent, which the command before this one may only just have started.
const START_WAIT: Duration = Duration::from_secs(5);

/// Check this node and its agent, and say how to fix any problems
///
/// Run it as the agent's user, and in the agent's container if it has one. It also works
/// when no agent is running.
///
/// Each line is one check. A note means that something is absent which this node may not
/// need. WARN means that transfers are slower than they could be, or will fail later. FAIL
/// means that transfers fail, and makes the exit status 1.
#[derive(Debug, clap::Args)]
#[command(verbatim_doc_comment)]
pub struct DoctorArgs {
    /// Also test a real transfer from the agent at this address, on another node
    ///
    /// This node's agent must be running. The test fetches 32 MiB, compares every byte, and
    /// reports the transport and the speed. Over rdma and tcp, it also shows which pairs of
    /// network cards (rails) carried the data.
    #[arg(long, value_name = "HOST:PORT", value_parser = config::socket_addr, verbatim_doc_comment)]
    peer: Option<SocketAddr>,

    /// Unix socket of this node's agent [default: the same as for `kvferry agent`]
    #[arg(long, env = "KVFERRY_SOCKET", value_name = "PATH")]
    socket: Option<PathBuf>,

    /// Also check the certificate files in this folder [default: only the expiry date of the running agent's certificate]
    #[arg(long, env = "KVFERRY_IDENTITY", value_name = "DIR")]
    identity: Option<PathBuf>,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    /// Something is absent that this node may not need.
    Note,
    /// Transfers are slower than they could be, or will fail later.
    Warning,
    /// Transfers fail.
    Failure,
}

#[derive(Debug, Serialize)]
struct Finding {
    check: &'static str,
    level: Level,
    detail: String,
    /// `None` only if all is well.
    remedy: Option<String>,
}

impl Finding {
    fn ok(check: &'static str, detail: impl Into<String>) -> Self {
        Self { check, level: Level::Ok, detail: detail.into(), remedy: None }
    }

    fn new(level: Level, check: &'static str, detail: impl Into<String>, remedy: &str) -> Self {
        Self { check, level, detail: detail.into(), remedy: Some(remedy.into()) }
    }
}

#[derive(Serialize)]
struct Diagnosis {
    /// Whether no finding is a failure.
    ok: bool,
    findings: Vec<Finding>,
    /// `None` unless a peer's pattern has arrived intact.
    peer: Option<VerifiedPull>,
}

pub fn run(args: DoctorArgs) -> Result<()> {
    let socket = args.socket.unwrap_or_else(kvferry::default_socket_path);
    let deadline = Instant::now() + if args.peer.is_some() { START_WAIT } else { Duration::ZERO };
    while Visit::start(&socket).is_err() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(50));
    }
    let running = Running::find(&socket);
    let mut findings = Machine::inspect(running.as_ref().ok()).findings();
    findings.extend(running.iter().filter_map(|running| cards::finding(&running.status)));
    findings.extend(gpus::findings(running.as_ref().ok().map(|running| &running.status)));
    findings.extend(hidden::findings(running.as_ref().ok()));
    findings.extend(agent::certificates(args.identity.as_deref(), running.as_ref().ok()));
    findings.push(agent::state(&running, args.peer.is_some()));
    let tried = args.peer.zip(running.ok());
    let tried = tried.map(|(peer, running)| agent::try_peer(&socket, peer, &running.status));
    let (of_peer, peer) = tried.unwrap_or_default();
    findings.extend(of_peer);

    let failed = findings.iter().filter(|finding| finding.level == Level::Failure);
    let failed: Vec<_> = failed.map(|finding| finding.check).collect();
    let report = Diagnosis { ok: failed.is_empty(), findings, peer };
    let text = match args.json {
        true => serde_json::to_string_pretty(&report)? + "\n",
        false => report.findings.iter().map(line).collect(),
    };
    io::stdout().write_all(text.as_bytes())?;
    ensure!(report.ok, "these checks have failed: {}", failed.join(", "));
    Ok(())
}

fn line(Finding { check, level, detail, remedy }: &Finding) -> String {
    let level = match level {
        Level::Ok => "ok",
        Level::Note => "note",
        Level::Warning => "WARN",
        Level::Failure => "FAIL",
    };
    // Some of it is a peer's words.
    let detail = detail.replace(char::is_control, " ");
    let remedy = remedy.as_ref().map(|remedy| format!("{:19}-> {remedy}\n", ""));
    format!("{level:6}{check:13}{detail}\n{}", remedy.unwrap_or_default())
}
