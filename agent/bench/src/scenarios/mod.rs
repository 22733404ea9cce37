//! Measurements other than the workloads. Each holds a figure against another of the same run.

mod agent_cpu;
mod delay;
mod faults;
mod interference;
mod load;
mod overheads;
mod rendezvous;
mod resident;
mod shapes;
mod slots;
mod stages;

use anyhow::Result;

use super::lab::Lab;
use super::report::Figure;
use super::shape::Shape;
use super::workload::{LLAMA_70B, Workload};

/// What to measure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Scenario {
    /// The workloads, beside NIXL alone
    Workloads,
    /// Pages from 256 B to 2 MiB, beside NIXL alone
    Sweep,
    /// Common pairs of layouts and block sizes, against paged-4k
    Layouts,
    /// What is left of a transfer after a paced prefill's last step
    Streaming,
    /// The cost of planning 100,000 pages, also in a pool ten times larger
    Planning,
    /// The ceiling of each stage on its own: gather, checksum, pulls, slots and scatter
    Stages,
    /// An idle agent's CPU and memory, also after ten times the pool and the request
    Idle,
    /// A one-page pull, against the round trip of a bare QUIC connection
    Latency,
    /// 10,000 pulls that wait for their offers: their cost, and how soon one moves once it is offered
    Rendezvous,
    /// 1,000 pulls from 32 peers against one large pull, and ten times the tokens
    FanIn,
    /// A 1 MB pull behind a 4 GB one, against its time alone
    Fairness,
    /// How soon pulls fail or cancel when a process dies or freezes, and what others feel of it
    Faults,
    /// Each agent's share of a core during large pulls, for every transport given
    AgentCpu,
    /// A large pull against iperf3, between two new namespaces with 10 ms of round trip
    Delay,
    /// A matrix-multiply loop while its GPU is drained at 10 GB/s; needs a GPU
    Interference,
}

/// Runs a scenario on agents of its own.
pub type Measure = fn(&Lab) -> Result<Vec<Figure>>;

impl Scenario {
    /// The name, and the measurement unless it is a [race](super::compare::Race).
    pub fn parts(self) -> (&'static str, Option<Measure>) {
        match self {
            Self::Workloads => ("workloads", None),
            Self::Sweep => ("sweep", None),
            Self::Layouts => ("layouts", Some(shapes::layouts)),
            Self::Streaming => ("streaming", Some(shapes::streaming)),
            Self::Planning => ("planning", Some(overheads::planning)),
            Self::Stages => ("stages", Some(stages::stages)),
            Self::Idle => ("idle", Some(overheads::idle)),
            Self::Latency => ("latency", Some(overheads::latency)),
            Self::Rendezvous => ("rendezvous", Some(rendezvous::rendezvous)),
            Self::FanIn => ("fan-in", Some(load::fan_in)),
            Self::Fairness => ("fairness", Some(load::fairness)),
            Self::Faults => ("faults", Some(faults::faults)),
            Self::AgentCpu => ("agent-cpu", Some(agent_cpu::agent_cpu)),
            Self::Delay => ("delay", Some(delay::delay)),
            Self::Interference => ("interference", Some(interference::interference)),
        }
    }
}

const MIB: usize = 1 << 20;

/// `blocks` blocks of 4 KiB pages, between two like pools of `pool_bytes`.
fn paged(layers: usize, pool_bytes: usize, blocks: usize) -> Workload {
    let shape = Shape { layers, least_bytes: pool_bytes, ..LLAMA_70B };
    Workload::new("4 KiB pages", shape, shape, blocks * shape.block_tokens)
}

/// A single page of 4 KiB.
fn one_page() -> Workload {
    let shape = Shape { layers: 1, planes: 1, least_bytes: 64 * MIB, ..LLAMA_70B };
    Workload::new("one page", shape, shape, shape.block_tokens)
}

fn milliseconds(name: impl Into<String>, seconds: f64) -> Figure {
    Figure::new(name, seconds * 1e3, "ms")
}

fn microseconds(name: impl Into<String>, seconds: f64) -> Figure {
    Figure::new(name, seconds * 1e6, "us")
}

fn speed(name: impl Into<String>, bytes: usize, seconds: f64) -> Figure {
    Figure::new(name, bytes as f64 / 1e9 / seconds, "GB/s")
}

/// A figure, and then another held against it.
fn both(first: Figure, second: Figure) -> [Figure; 2] {
    let second = second.against(&first);
    [first, second]
}
