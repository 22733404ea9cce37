//! The nodes, and the engines whose ranks run on them.

use std::time::Instant;

use kvferry_integration::script::Command;
use kvferry_integration::{
    Agent, AgentCommand, Geometry, Identity, Layout, Memory, Network, Pool, Process, Usage, Worker,
    emulated_shared_bytes,
};
use parking_lot::Mutex;

use crate::logs::Log;

/// Requests in progress at once. Each has its own range of blocks in every pool.
pub const LANES: usize = 24;
pub const LONGEST_SEQUENCE: usize = 3072;

pub struct Cluster {
    pub network: Network,
    /// A fault holds its node's lock. Nothing on node 0 is ever killed, so that a leak can show there.
    pub agents: Vec<Mutex<Agent>>,
    pub logs: Vec<Log>,
    pub engines: Vec<Vec<Rank>>,
    /// While every lane is to pull from one engine at once: since when, and from which.
    pub surge: Mutex<Option<(Instant, usize)>>,
    pub shortages: Mutex<Shortages>,
}

/// The faults that explain an error about a limit or about memory.
#[derive(Default)]
pub struct Shortages {
    pub now: usize,
    /// When the last one ended.
    pub ended: Option<Instant>,
}

pub struct Rank {
    pub node: usize,
    pub engine: usize,
    /// Replaced when its worker is restarted.
    pub pool: Mutex<Pool>,
}

impl Cluster {
    pub fn start(nodes: usize, transport: &str, memory: Memory) -> Self {
        let (network, identity) = (Network::create(), Identity::create());
        let start = |_| {
            let (log, agent) =
                Log::attach(AgentCommand::new(&network.add_node(), &identity, transport));
            // Small slots, so that short sequences too are pipelined through several.
            (log, agent.args("--slot-size 128KiB").start())
        };
        let (logs, agents): (_, Vec<_>) = (0..nodes).map(start).unzip();
        let mut places = (0..nodes).cycle();
        let mut start = |engine, geometry| {
            let node = places.next().expect("a cycle has no end");
            let pool = start_rank(&agents[node], &Geometry { memory, ..geometry });
            Rank { node, engine, pool: Mutex::new(pool) }
        };
        let engines = (0..nodes + 2)
            .map(|index| engine(index).into_iter().map(|rank| start(index, rank)).collect());
        Self {
            engines: engines.collect(),
            network,
            agents: agents.into_iter().map(Mutex::new).collect(),
            logs,
            surge: Mutex::default(),
            shortages: Mutex::default(),
        }
    }

    pub fn ranks_on(&self, node: usize) -> impl Iterator<Item = &Rank> {
        self.engines.iter().flatten().filter(move |rank| rank.node == node)
    }

    /// Waits until every worker is back with its agent, and nothing is held.
    pub fn wait_idle(&self) {
        for (node, agent) in self.agents.iter().enumerate() {
            self.ranks_on(node).for_each(|rank| rank.pool.lock().wait_registered());
            let workers = self.ranks_on(node).count() as u64;
            agent.lock().wait_status("an agent holding nothing", |status| {
                status.is_idle() && status.workers == workers
            });
        }
    }

    pub fn survivors(&self) -> Vec<(String, Usage)> {
        let workers = self.ranks_on(0).enumerate().map(|(index, rank)| {
            (format!("worker {index} of node 0"), usage(&rank.pool.lock().worker))
        });
        [("the agent of node 0".into(), usage(&self.agents[0].lock()))]
            .into_iter()
            .chain(workers)
            .collect()
    }
}

fn usage(process: &Process) -> Usage {
    let usage = process.usage();
    Usage {
        shared_bytes: emulated_shared_bytes(process.pid()).unwrap_or(usage.shared_bytes),
        ..usage
    }
}

/// A new worker, with one pool.
pub fn start_rank(agent: &Agent, geometry: &Geometry) -> Pool {
    let worker = Worker::start(agent);
    worker.call::<()>(Command::KeepThreads(LANES)).expect("threads start");
    worker.register(geometry)
}

/// The ranks of one of several ways to hold the same model, which has 2 KiB a token.
fn engine(index: usize) -> Vec<Geometry> {
    let (tp_size, stages, block_tokens, layout) = [
        (1, 1, 16, Layout::HeadMajor),
        (2, 1, 32, Layout::TokenMajor),
        (1, 2, 8, Layout::CrossLayer),
        (1, 1, 24, Layout::Interleaved),
        // More ranks than heads.
        (4, 1, 16, Layout::HeadMajor),
        (1, 1, 64, Layout::TokenMajor),
    ][index % 6];
    let layers = if stages == 1 { vec![None] } else { vec![Some(0..1), Some(1..4)] };
    let model = Geometry {
        kv_heads: 2,
        tp_size,
        block_tokens,
        layout,
        blocks: LANES * LONGEST_SEQUENCE / block_tokens,
        ..Geometry::default()
    };
    let ranks = layers.iter().flat_map(|stage| (0..tp_size).map(move |tp_rank| (stage, tp_rank)));
    ranks
        .map(|(stage, tp_rank)| Geometry { stage: stage.clone(), tp_rank, ..model.clone() })
        .collect()
}
