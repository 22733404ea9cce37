//! `kvferry topology`: the tree, and the choices that an agent started here would make.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, Write};

use bytesize::ByteSize;
use serde::Serialize;

use super::{Card, Cpus, Device, Distance, Node, Placement, Topology};

/// Show this machine's NUMA nodes, GPUs and RDMA cards, and which card each GPU would use
#[derive(Debug, clap::Args)]
pub struct TopologyArgs {
    /// Print JSON, which also gives the PCIe distance from every GPU to every card
    #[arg(long)]
    json: bool,
}

/// Prints this machine's topology.
pub fn run(args: TopologyArgs) -> anyhow::Result<()> {
    let topology = Topology::detect()?;
    let report = Report::new(&topology);
    let text =
        if args.json { serde_json::to_string_pretty(&report)? + "\n" } else { report.to_string() };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

#[derive(Serialize)]
pub(super) struct Report<'a> {
    allowed_cpus: &'a Cpus,
    nodes: &'a [Node],
    gpus: Vec<Gpu<'a>>,
    cards: &'a [Card],
    /// For a worker with no GPU that runs on the same CPUs as this process.
    host_placement: Placement,
}

#[derive(Serialize)]
struct Gpu<'a> {
    #[serde(flatten)]
    device: &'a Device,
    placement: Placement,
    distances: BTreeMap<&'a str, Distance>,
}

impl<'a> Report<'a> {
    pub fn new(topology: &'a Topology) -> Self {
        let Topology { allowed_cpus, nodes, gpus, cards } = topology;
        let gpus = gpus.iter().enumerate().map(|(index, device)| {
            let to = |card: &'a Card| (card.name.as_str(), topology.distance(device, &card.device));
            let distances = cards.iter().map(to).collect();
            Gpu { device, placement: topology.place_gpu(index), distances }
        });
        let host_placement = topology.place(None, None);
        Self { allowed_cpus, nodes, gpus: gpus.collect(), cards, host_placement }
    }

    fn write_devices(&self, f: &mut fmt::Formatter<'_>, node: Option<u32>) -> fmt::Result {
        for gpu in self.gpus.iter().filter(|gpu| gpu.device.numa_node == node) {
            write!(f, "  GPU  {}  {}", gpu.device.pci_bus_id, gpu.placement)?;
            match gpu.placement.card.as_deref().and_then(|card| gpu.distances.get(card)) {
                Some(distance) => writeln!(f, " ({distance})")?,
                None => writeln!(f)?,
            }
        }
        for card in self.cards.iter().filter(|card| card.device.numa_node == node) {
            let state = if card.link_up { "" } else { " (link down, not used)" };
            writeln!(f, "  card {}  {}{state}", card.device.pci_bus_id, card.name)?;
        }
        Ok(())
    }
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Node { id, memory_bytes, memory_allowed, cores, cpus, .. } in self.nodes {
            let barred = if *memory_allowed { "" } else { " (outside the cpuset)" };
            let (memory, cpus) = (ByteSize(*memory_bytes), ranges(cpus));
            writeln!(f, "NUMA node {id}: {memory}{barred}, {cores} cores, CPUs {cpus}")?;
            self.write_devices(f, Some(*id))?;
        }
        let cards = self.cards.iter().map(|card| &card.device);
        if self.gpus.iter().map(|gpu| gpu.device).chain(cards).any(|d| d.numa_node.is_none()) {
            writeln!(f, "On no known node:")?;
            self.write_devices(f, None)?;
        }
        writeln!(f, "\nGPUs: {}. RDMA cards: {}.", self.gpus.len(), self.cards.len())?;
        writeln!(f, "This process may use CPUs {}.", ranges(self.allowed_cpus))?;
        writeln!(f, "A worker with no GPU: {}", self.host_placement)
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.numa_node {
            Some(node) => write!(f, "rings on node {node}")?,
            None => write!(f, "rings on any node")?,
        }
        write!(f, ", CPUs {}", ranges(&self.cpus))?;
        self.card.iter().try_for_each(|card| write!(f, ", card {card}"))
    }
}

impl fmt::Display for Distance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Switch { .. } => "through a PCI switch",
            Self::HostBridge => "through the host bridge",
            Self::NumaNode => "on the same node",
            Self::Socket => "on the same socket",
            Self::Machine => "across the machine",
        })
    }
}

/// Ascending CPUs as `taskset` takes them: `0-3,8`.
fn ranges<'a>(cpus: impl IntoIterator<Item = &'a usize>) -> String {
    let cpus: Vec<usize> = cpus.into_iter().copied().collect();
    if cpus.is_empty() {
        return "none".into();
    }
    let runs = cpus.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}
