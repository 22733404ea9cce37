//! Checks of the running agent, its certificate and its way to a peer.

use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use bytesize::ByteSize;
use kvferry::{ErrorKind, PullStats, Transport};
use serde::Serialize;

use super::Finding;
use super::Level::{Failure, Note, Warning};
use super::cards::Survey;
use crate::identity::Identity;
use crate::probe;
use crate::protocol::negotiation::{StepDown, spell};
use crate::protocol::{RailStatus, Status};
use crate::visit::Visit;

/// cert-manager renews a 90-day certificate with 30 days left, so one with fewer than this was missed.
const EXPIRY_NOTICE: Duration = Duration::from_secs(14 * 24 * 3600);
const REISSUE: &str = "issue a new certificate with `kvferry certs DIR --authority CLUSTER_DIR`, and \
                       copy it over the old files; a running agent loads it without a restart";
/// Between two probes of one peer, which leaves it time to serve those of others.
const PROBE_PAUSE: Duration = Duration::from_millis(500);

pub(super) struct Running {
    pub status: Status,
    pub pid: Option<i32>,
}

impl Running {
    pub fn find(socket: &Path) -> Result<Self> {
        let visit = Visit::start(socket)?;
        Ok(Self { pid: visit.pid(), status: serde_json::from_str(&visit.status()?)? })
    }
}

/// A transfer whose every byte was compared.
#[derive(Serialize)]
pub(super) struct VerifiedPull {
    address: SocketAddr,
    verified: bool,
    transport: Transport,
    path: String,
    bytes: u64,
    seconds: f64,
    gb_per_s: f64,
    /// Those that have carried some of the probes.
    rails: Vec<RailStatus>,
}

pub(super) fn state(running: &Result<Running>, needed: bool) -> Finding {
    let status = match running {
        Ok(running) => &running.status,
        Err(error) => {
            let remedy = "start or restart `kvferry agent`; if it is running, run this command as \
                          the same user and with the same --socket";
            let level = if needed { Failure } else { Warning };
            return Finding::new(level, "agent", format!("{error:#}"), remedy);
        }
    };
    let Status { version, address, .. } = status;
    let detail = format!("kvferry {version} at {address}, over {}", spell(status.all_transports()));
    let (level, trouble, remedy) = if status.draining {
        let trouble = "it is shutting down (draining), and accepts no new transfers";
        (Warning, trouble.into(), "wait until it has exited, and start it again")
    } else if status.stranded_bytes > 0 {
        let bytes = ByteSize(status.stranded_bytes);
        let remedy = "the memory is used again once those agents have exited or reconnected; if one \
                      is frozen, kill it";
        let trouble = format!(
            "{bytes} of GPU memory is out of use, as agents that stopped answering may \
             still write to it"
        );
        (Warning, trouble, remedy)
    } else if let Some(StepDown { from, why }) = &status.stepped_down {
        let remedy = "fix that and restart the agent, or leave the transport out of --transport";
        let trouble = format!("it has stepped down from {from}, which it could not start: {why}");
        (Warning, trouble, remedy)
    } else if address.ip().to_canonical().is_loopback() {
        let remedy = "to transfer between machines, restart the agent with --listen set to an \
                      address that the other nodes can reach";
        (Note, "it is on loopback, so no other machine can reach it".into(), remedy)
    } else {
        return Finding::ok("agent", detail);
    };
    Finding::new(level, "agent", format!("{detail}; {trouble}"), remedy)
}

/// The files may be newer than what the agent uses, or broken while it runs on, so both are checked.
pub(super) fn certificates(dir: Option<&Path>, running: Option<&Running>) -> Vec<Finding> {
    let on_disk = dir.map(|dir| match Identity::load(dir) {
        Ok(identity) => {
            let whose = format!("the certificate {} in {}", identity.subject(), dir.display());
            expiry("identity", &whose, identity.not_after())
        }
        Err(error) => Finding::new(Failure, "identity", format!("{error:#}"), REISSUE),
    });
    let in_use = running.map(|running| {
        let end = UNIX_EPOCH + Duration::from_secs(running.status.certificate_expires);
        expiry("certificate", "the agent's certificate", end)
    });
    let unchecked = (dir.is_none() && running.is_none()).then(|| {
        let detail = "no certificate was checked, because no agent answers";
        Finding::new(Note, "identity", detail, "to check one, give its folder with --identity")
    });
    [on_disk, in_use, unchecked].into_iter().flatten().collect()
}

fn expiry(check: &'static str, whose: &str, end: SystemTime) -> Finding {
    let when = humantime::format_rfc3339_seconds(end);
    match end.duration_since(SystemTime::now()) {
        Err(_) => Finding::new(Failure, check, format!("{whose} expired at {when}"), REISSUE),
        Ok(left) if left < EXPIRY_NOTICE => {
            Finding::new(Warning, check, format!("{whose} expires soon, at {when}"), REISSUE)
        }
        Ok(_) => Finding::ok(check, format!("{whose} is valid until {when}")),
    }
}

/// `before` is the local agent's status.
pub(super) fn try_peer(
    socket: &Path,
    address: SocketAddr,
    before: &Status,
) -> (Vec<Finding>, Option<VerifiedPull>) {
    let mut survey = Survey::new(address, before);
    let (stats, after) = match probe_all_rails(socket, address, &mut survey) {
        Ok(outcome) => outcome,
        Err(error) => {
            let remedy = remedy(error.downcast_ref().map(kvferry::Error::kind));
            let detail = format!("no transfer from {address}: {error:#}");
            return (vec![Finding::new(Failure, "peer", detail, remedy)], None);
        }
    };
    let rails = (uses_cards(&stats) && !after.cards.is_empty()).then(|| survey.finding());
    let PullStats { bytes, transport, path, elapsed, .. } = stats;
    let (seconds, size) = (elapsed.as_secs_f64(), ByteSize(bytes).display().si());
    let gb_per_s = bytes as f64 / seconds / 1e9;
    let finding = if path == kvferry::Path::Local {
        let detail = format!("{address} is this node's own agent, so {size} crossed no network");
        Finding::new(Warning, "peer", detail, "give --peer the address of another node's agent")
    } else {
        let speed = format!("{gb_per_s:.2} GB/s over {transport}");
        let detail = format!("pulled {size} from {address} at {speed}, every byte verified");
        match step_down(after, address) {
            None => Finding::ok("peer", detail),
            Some(StepDown { from, why }) => {
                let detail = format!(
                    "{detail}, but this agent stepped down from {from}, which did not work: {why}"
                );
                let remedy = match from {
                    Transport::Rdma => "check the RDMA fabric between the two nodes",
                    _ => "open the peer's --listen port for TCP as well as UDP",
                };
                Finding::new(Warning, "peer", detail, remedy)
            }
        }
    };
    let findings = [finding].into_iter().chain(rails).collect();
    let (verified, path, rails) = (true, path.to_string(), survey.reaching);
    let pull = VerifiedPull { address, verified, transport, path, bytes, seconds, gb_per_s, rails };
    (findings, Some(pull))
}

/// Returns the last probe, and the local agent's status after it.
fn probe_all_rails(
    socket: &Path,
    peer: SocketAddr,
    survey: &mut Survey,
) -> Result<(PullStats, Status)> {
    loop {
        let stats = probe::pull(socket, peer)?;
        let status = Running::find(socket)?.status;
        if !(uses_cards(&stats) && survey.look(&status)) {
            return Ok((stats, status));
        }
        std::thread::sleep(PROBE_PAUSE);
    }
}

fn uses_cards(stats: &PullStats) -> bool {
    stats.path != kvferry::Path::Local
        && matches!(stats.transport, Transport::Rdma | Transport::Tcp)
}

/// Why the agent does not pull from `peer` over the best transport that both have, if it does not.
fn step_down(status: Status, peer: SocketAddr) -> Option<StepDown> {
    status.peer_details.into_iter().find(|it| it.address == peer)?.stepped_down
}

fn remedy(kind: Option<ErrorKind>) -> &'static str {
    match kind {
        Some(ErrorKind::PeerUnavailable) => {
            "check that the peer's agent is running, that its --listen and --advertise match this \
             address, and that no firewall blocks UDP to it"
        }
        Some(ErrorKind::PeerRefused) => {
            "check that both nodes' certificates come from the same cluster, that both clocks are \
             right, and that this agent's --allow-peers includes the peer"
        }
        Some(ErrorKind::Incompatible) => {
            "give the two agents' --transport lists a transport in common; every release has quic"
        }
        Some(ErrorKind::Transport | ErrorKind::TimedOut | ErrorKind::Expired) => {
            "the agents can talk, but their data path is down or very slow. Check that both nodes \
             have the same MTU. For tls and plain, open the peer's --listen port for TCP. For tcp, \
             open every TCP port. For rdma, check the RDMA fabric"
        }
        Some(ErrorKind::Corrupt) => {
            "the data was damaged on its way; check the network cards and the memory of both nodes"
        }
        _ => "read the logs of both agents",
    }
}
