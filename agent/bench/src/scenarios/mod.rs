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
    /// Speed of each workload, compared with NIXL alone
    Workloads,
    /// Speed at page sizes from 256 B to 2 MiB, compared with NIXL alone
    Sweep,
    /// Speed when the two sides differ in layout or block size, compared with paged-4k
    Layouts,
    /// How soon a transfer ends after prefill does, when the cache is sent while it is computed
    Streaming,
    /// Time to plan a transfer of 100,000 pages, and again in a cache ten times larger
    Planning,
    /// Top speed of each stage on its own: packing, checksum, starting transfers, staging slots and unpacking
    Stages,
    /// CPU and memory of an idle agent, and its memory after a cache and a request ten times larger
    Idle,
    /// Time to transfer one page, compared with the round trip of a bare QUIC connection
    Latency,
    /// Cost of 10,000 transfers that wait for prefill, and how soon one ends once prefill offers its cache
    Rendezvous,
    /// 1,000 small transfers from 32 agents compared with one large one, and the cost of ten times the tokens
    FanIn,
    /// How much a 4 GB transfer delays a 1 MB one that starts behind it
    Fairness,
    /// How soon transfers fail or cancel when a process dies or freezes, and the effect on other transfers
    Faults,
    /// CPU use of each agent during large transfers, for every transport given
    AgentCpu,
    /// Speed of a large transfer over a link with a 10 ms round trip, compared with iperf3
    Delay,
    /// How much a matrix-multiply loop slows down while 10 GB/s is sent from its GPU; needs a GPU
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
