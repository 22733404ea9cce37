//! `kvferry status`: what a running agent holds and moves.

mod table;
mod transfers;

use std::collections::BTreeMap;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use bytesize::ByteSize;
use kvferry_core::limits::{CONTEXT_BYTES, WORKER_DEVICE_BYTES};

use self::table::{size, table};
use self::transfers::Transfers;
use crate::protocol::negotiation::{StepDown, spell};
use crate::protocol::{CardStatus, PeerStatus, RailDirection, Status, Traffic};
use crate::visit::Visit;

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const RAILS_IN_A_LINE: usize = 4;

/// Show what a running agent is doing: its transfers, workers, network cards and peers
///
/// Workers are the serving engine's processes on this node, and peers are the agents of
/// other nodes. An offer is a cache that a worker has made available, and a pull is a
/// worker fetching one.
///
/// A ring is a staging buffer that the agent shares with a worker. It is divided into
/// slots, which are lent to peers in groups called segments. A segment is quarantined while
/// a lost peer might still write to it. A rail is a pair of network cards, one on this node
/// and one on a peer, that can reach each other.
#[derive(Debug, clap::Args)]
#[command(verbatim_doc_comment)]
pub struct StatusArgs {
    /// Unix socket of the agent to ask [default: the same as for `kvferry agent`]
    #[arg(long, env = "KVFERRY_SOCKET", value_name = "PATH")]
    socket: Option<PathBuf>,

    /// Print JSON; with --watch, one object per line
    #[arg(long)]
    json: bool,

    /// Refresh every second, and show transfer rates
    #[arg(long)]
    watch: bool,

    /// Also list each open transfer, with its request ID, age and progress
    #[arg(long)]
    transfers: bool,
}

/// The status keeps what a newer agent has added to it.
#[derive(serde::Serialize)]
struct Both {
    #[serde(flatten)]
    status: serde_json::Value,
    #[serde(flatten)]
    transfers: Transfers,
}

pub fn run(args: StatusArgs) -> Result<()> {
    let socket = args.socket.unwrap_or_else(kvferry::default_socket_path);
    let (mut out, mut last) = (io::stdout().lock(), None);
    loop {
        let json = fetch_json(&socket)?;
        let list = |status: &Status| -> Result<_> {
            Ok(Transfers::new(Visit::start(&socket)?.transfers()?, status.address))
        };
        match (args.json, args.transfers) {
            (true, false) => writeln!(out, "{json}")?,
            (true, true) => {
                let transfers = list(&serde_json::from_str(&json)?)?;
                let both = Both { status: serde_json::from_str(&json)?, transfers };
                writeln!(out, "{}", serde_json::to_string(&both)?)?;
            }
            (false, transfers) => {
                let status = serde_json::from_str(&json)?;
                let transfers = if transfers { list(&status)?.render() } else { String::new() };
                let clear = if args.watch && out.is_terminal() { "\x1b[H\x1b[2J" } else { "" };
                writeln!(out, "{clear}{}{transfers}", render(&status, last.as_ref()))?;
                last = Some((status, Instant::now()));
            }
        }
        if !args.watch {
            return Ok(());
        }
        std::thread::sleep(WATCH_INTERVAL);
    }
}

/// The status of the agent on `socket`, as it words it.
pub fn fetch_json(socket: &Path) -> Result<String> {
    Visit::start(socket)?.status()
}

fn render(status: &Status, last: Option<&(Status, Instant)>) -> String {
    let moved = |of: &dyn Fn(&Status) -> u64| {
        let rate = last.map(|(before, then)| {
            let rate = of(status).saturating_sub(of(before)) as f64 / then.elapsed().as_secs_f64();
            format!(" ({}/s)", size(rate as u64))
        });
        size(of(status)) + &rate.unwrap_or_default()
    };
    let Status { version, address, offers, pulls, held_blocks, .. } = status;
    let Status { slots_in_use, lent_segments, quarantined_segments, .. } = status;
    let mut text = format!(
        "kvferry {version} at {address}, over {}{}\n\
         open:  {offers} offers and {pulls} pulls, holding {held_blocks} blocks\n\
         moved: {} sent, {} received\n\
         rings: {}; {slots_in_use} slots in use, {lent_segments} segments lent, {quarantined_segments} quarantined\n",
        spell(status.all_transports()),
        if status.draining { ", draining" } else { "" },
        moved(&|status| status.bytes_sent),
        moved(&|status| status.bytes_received),
        size(status.ring_bytes),
    );
    text.extend(status.stepped_down.iter().map(|step| step_down("this agent", step)));
    if status.queued_legs > 0 {
        let Status { queued_legs, longest_wait_seconds, .. } = status;
        text += &format!(
            "queue: {queued_legs} legs wait to be sent, the first for {longest_wait_seconds:.1} s\n"
        );
    }
    if status.stranded_bytes > 0 {
        let stranded = size(status.stranded_bytes);
        text +=
            &format!("{stranded} of GPU memory is out of use until lost peers exit or reconnect\n");
    }
    if status.worker_details.iter().flat_map(|worker| &worker.rings).any(|ring| ring.gpu.is_some())
    {
        let Traffic { device, pinned_host, .. } = status.moved_through;
        let [held, worker, context] =
            [status.device_bytes, WORKER_DEVICE_BYTES as u64, CONTEXT_BYTES as u64].map(ByteSize);
        text += &format!(
            "gpus:  {} moved through device rings, and {} through pinned host rings\n       \
             device rings hold {held}; for those, leave {context} on each GPU and {worker} for each worker\n",
            size(device),
            size(pinned_host),
        );
    }

    let workers = status.worker_details.iter().map(|worker| {
        // A ring's reason can be a worker's or a peer's words.
        let rings = worker.rings.iter().map(|ring| {
            format!("{} {}", size(ring.bytes), ring.memory.replace(char::is_control, " "))
        });
        let pid = worker.pid.map_or("?".into(), |pid| pid.to_string());
        let counts = [worker.pools, worker.offers, worker.pulls].map(|count| count.to_string());
        [&[pid][..], &counts, &[rings.collect::<Vec<_>>().join("\n")]].concat()
    });
    let peers = status.peer_details.iter().map(|peer| {
        let transport = peer.transport.map_or("-".into(), |transport| transport.to_string());
        vec![peer.address.to_string(), size(peer.bytes_sent), size(peer.bytes_received), transport]
    });
    let steps = status.peer_details.iter().filter_map(|peer| {
        Some(step_down(&format!("the link to {}", peer.address), peer.stepped_down.as_ref()?))
    });
    let cards = status.cards.iter().enumerate().map(|(index, card)| {
        let bytes = |of: fn(&CardStatus) -> u64| moved(&|it| it.cards.get(index).map_or(0, of));
        let (sent, received) = (bytes(|card| card.bytes_sent), bytes(|card| card.bytes_received));
        vec![card.name.clone(), card.state.name().into(), sent, received, card.errors.to_string()]
    });
    let rails: Vec<_> = status.peer_details.iter().flat_map(rail_rows).collect();

    text += &table(&["worker", "pools", "offers", "pulls", "rings"], workers);
    if !status.cards.is_empty() {
        text += &table(&["card", "state", "sent", "received", "errors"], cards);
    }
    text += &table(&["peer", "sent", "received", "transport"], peers);
    text.extend(steps);
    if !rails.is_empty() {
        text += &table(&["peer", "state", "rails (this node's card first)"], rails.into_iter());
    }
    text
}

/// A row for each state and direction. The arrow shows which way the bytes go.
fn rail_rows(peer: &PeerStatus) -> Vec<Vec<String>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for rail in &peer.rails {
        let arrow = if rail.direction == RailDirection::Sending { "->" } else { "<-" };
        let pair = format!("{} {arrow} {}", rail.card, rail.peer_card);
        let group = groups.entry((rail.state, rail.direction)).or_default();
        group.push(pair.replace(char::is_control, " "));
    }
    let rows = groups.into_iter().map(|((state, _), mut pairs)| {
        pairs.sort();
        let lines: Vec<_> = pairs.chunks(RAILS_IN_A_LINE).map(|line| line.join(", ")).collect();
        vec![peer.address.to_string(), state.name().into(), lines.join("\n")]
    });
    rows.collect()
}

/// The reason can be a peer's words.
fn step_down(who: &str, StepDown { from, why }: &StepDown) -> String {
    format!("{who} has stepped down from {from}: {}\n", why.replace(char::is_control, " "))
}
