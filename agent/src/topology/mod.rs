//! The machine's NUMA nodes, GPUs and RDMA cards, and where each worker's rings and threads go.

mod command;
mod detect;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::io;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use serde::Serialize;

pub use command::{TopologyArgs, run};

/// CPUs as the kernel numbers them.
type Cpus = BTreeSet<usize>;

/// What hwloc saw at one moment, and the part of it that this process may use.
#[derive(Clone, Debug)]
pub struct Topology {
    allowed_cpus: Cpus,
    nodes: Vec<Node>,
    /// In PCI order. It holds every GPU, so that agents that see different ones choose alike.
    gpus: Vec<Device>,
    cards: Vec<Card>,
}

/// Where one worker's rings, threads and traffic belong.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Placement {
    /// The node for host rings, or `None` if no node is better than another.
    pub numa_node: Option<u32>,
    /// The CPUs for the worker's threads, all within the agent's cpuset.
    pub cpus: Vec<usize>,
    /// The nearest RDMA card that has a link, such as `mlx5_0`.
    pub card: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
struct Node {
    id: u32,
    memory_bytes: u64,
    /// Whether the cpuset lets this process take memory here.
    memory_allowed: bool,
    cores: usize,
    cpus: Cpus,
    #[serde(skip)]
    package: Option<usize>,
}

/// A function on the PCI bus.
#[derive(Clone, Debug, Serialize)]
struct Device {
    pci_bus_id: String,
    /// `None` if the firmware does not say.
    numa_node: Option<u32>,
    /// The bridges above it, the host bridge first.
    #[serde(skip)]
    bridges: Vec<u64>,
}

#[derive(Clone, Debug, Serialize)]
struct Card {
    name: String,
    link_up: bool,
    #[serde(flatten)]
    device: Device,
}

/// What traffic between two devices must cross, nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case", tag = "via")]
enum Distance {
    /// PCI switches only, and no CPU.
    Switch {
        bridges: usize,
    },
    HostBridge,
    NumaNode,
    Socket,
    Machine,
}

impl Topology {
    /// Places a worker by its GPU, or else by the CPUs that its process is bound to.
    pub fn place(&self, gpu_pci_bus_id: Option<&str>, worker_pid: Option<u32>) -> Placement {
        if let Some(gpu) = gpu_pci_bus_id.and_then(|bus_id| self.find_gpu(bus_id)) {
            return self.place_gpu(gpu);
        }
        // A socket reports 0 for a process in another PID namespace.
        let pid = worker_pid.filter(|&pid| pid != 0);
        let cpus = pid.and_then(|pid| affinity(pid).ok());
        self.place_host(cpus.as_ref().unwrap_or(&self.allowed_cpus), pid.unwrap_or(0) as usize)
    }

    /// Forgets the cards that are not in use, so that none of them is ever the nearest.
    pub fn keep_cards(&mut self, in_use: impl Fn(&str) -> bool) {
        self.cards.retain(|card| in_use(&card.name));
    }

    /// All the cards that are as near to a worker's memory as any, with its own card first. There are
    /// none if nothing is known.
    pub fn near_cards(&self, gpu_pci_bus_id: Option<&str>, worker_pid: Option<u32>) -> Vec<&str> {
        let own = self.place(gpu_pci_bus_id, worker_pid).card;
        let Some(own) = self.cards.iter().find(|card| Some(&card.name) == own.as_ref()) else {
            return Vec::new();
        };
        let gpu =
            gpu_pci_bus_id.and_then(|bus_id| self.find_gpu(bus_id)).map(|gpu| &self.gpus[gpu]);
        let as_near = |card: &&Card| match gpu {
            Some(gpu) => self.distance(gpu, &card.device) == self.distance(gpu, &own.device),
            None => card.device.numa_node == own.device.numa_node,
        };
        let others = self.live_cards().filter(|card| card.name != own.name).filter(as_near);
        [own].into_iter().chain(others).map(|card| card.name.as_str()).collect()
    }

    /// Places the thread that drives an RDMA card. `None` if the card is not on the PCI bus.
    pub fn place_card(&self, name: &str) -> Option<Placement> {
        let card = self.cards.iter().find(|card| card.name == name)?;
        Some(self.near(card.device.numa_node.and_then(|id| self.node(id)), Some(card)))
    }

    pub fn numa_nodes(&self) -> usize {
        self.nodes.len()
    }

    /// Each GPU whose card is known to be on another NUMA node, with that card.
    pub fn far_cards(&self) -> Vec<(String, String)> {
        let pairs = self.gpus.iter().zip(self.cards_for_gpus()).filter_map(|(gpu, card)| {
            let card = card?;
            (gpu.numa_node? != card.device.numa_node?)
                .then(|| (gpu.pci_bus_id.clone(), card.name.clone()))
        });
        pairs.collect()
    }

    fn find_gpu(&self, bus_id: &str) -> Option<usize> {
        // CUDA, NVML and sysfs differ in case and in the width of the domain.
        let numbers = |id: &str| -> Option<Vec<u32>> {
            id.trim().split([':', '.']).map(|part| u32::from_str_radix(part, 16).ok()).collect()
        };
        let wanted = numbers(bus_id)?;
        self.gpus.iter().position(|gpu| numbers(&gpu.pci_bus_id).as_ref() == Some(&wanted))
    }

    fn place_gpu(&self, gpu: usize) -> Placement {
        let home = self.gpus[gpu].numa_node.and_then(|id| self.node(id));
        self.near(home, self.cards_for_gpus()[gpu])
    }

    /// `turn` spreads workers over the cards of their node.
    fn place_host(&self, cpus: &Cpus, turn: usize) -> Placement {
        let home = node_covering(&self.nodes, cpus);
        let on_node = |card: &&Card| home.is_some_and(|n| card.device.numa_node == Some(n.id));
        let cards: Vec<_> = self.live_cards().filter(on_node).collect();
        self.near(home, turn.checked_rem(cards.len()).map(|index| cards[index]))
    }

    /// As near to `home` as the cpuset allows: the node itself, then its socket, then anywhere.
    fn near(&self, home: Option<&Node>, card: Option<&Card>) -> Placement {
        let allowed_in = |nodes: &dyn Fn(&Node) -> bool| {
            let all = self.nodes.iter().filter(|node| nodes(node)).flat_map(|node| &node.cpus);
            let cpus: Cpus = all.filter(|cpu| self.allowed_cpus.contains(cpu)).copied().collect();
            (!cpus.is_empty()).then_some(cpus)
        };
        let cpus = home
            .and_then(|home| {
                allowed_in(&|node| node.id == home.id)
                    .or_else(|| allowed_in(&|node| node.package == home.package))
            })
            .unwrap_or_else(|| self.allowed_cpus.clone());
        let node =
            home.into_iter().chain(node_covering(&self.nodes, &cpus)).find(|n| n.memory_allowed);
        Placement {
            numa_node: node.map(|node| node.id),
            cpus: cpus.into_iter().collect(),
            card: card.map(|card| card.name.clone()),
        }
    }

    /// Each GPU takes the least used of its nearest cards. GPUs with a near card choose first, so
    /// that one with a wide choice does not take another's only neighbour.
    fn cards_for_gpus(&self) -> Vec<Option<&Card>> {
        let cards: Vec<_> = self.live_cards().collect();
        let distance =
            |gpu: usize, card: usize| self.distance(&self.gpus[gpu], &cards[card].device);
        let mut order: Vec<_> = (0..self.gpus.len()).collect();
        order.sort_by_key(|&gpu| (0..cards.len()).map(|card| distance(gpu, card)).min());

        let mut users = vec![0; cards.len()];
        let mut chosen = vec![None; self.gpus.len()];
        for gpu in order {
            let best = (0..cards.len()).min_by_key(|&card| (distance(gpu, card), users[card]));
            if let Some(card) = best {
                users[card] += 1;
                chosen[gpu] = Some(cards[card]);
            }
        }
        chosen
    }

    fn distance(&self, a: &Device, b: &Device) -> Distance {
        let shared = a.bridges.iter().zip(&b.bridges).take_while(|(a, b)| a == b).count();
        let nodes = [a, b].map(|device| device.numa_node.and_then(|id| self.node(id)));
        match (shared, nodes) {
            (2.., _) => {
                Distance::Switch { bridges: a.bridges.len() + b.bridges.len() - 2 * shared + 1 }
            }
            (1, _) => Distance::HostBridge,
            (_, [Some(a), Some(b)]) if a.id == b.id => Distance::NumaNode,
            (_, [Some(a), Some(b)]) if a.package == b.package => Distance::Socket,
            _ => Distance::Machine,
        }
    }

    fn node(&self, id: u32) -> Option<&Node> {
        self.nodes.iter().find(|node| node.id == id)
    }

    fn live_cards(&self) -> impl Iterator<Item = &Card> {
        self.cards.iter().filter(|card| card.link_up)
    }
}

impl Placement {
    /// Keeps the calling thread, and the threads that it starts later, on these CPUs.
    pub fn bind_current_thread(&self) -> io::Result<()> {
        let mut set = CpuSet::new();
        self.cpus.iter().try_for_each(|&cpu| set.set(cpu))?;
        Ok(sched_setaffinity(Pid::from_raw(0), &set)?)
    }
}

/// The smallest node that has all of these CPUs. Of nodes that share CPUs, the first is the DRAM.
fn node_covering<'a>(nodes: &'a [Node], cpus: &Cpus) -> Option<&'a Node> {
    let covering = nodes.iter().filter(|node| !cpus.is_empty() && cpus.is_subset(&node.cpus));
    covering.min_by_key(|node| (node.cpus.len(), node.id))
}

fn affinity(pid: u32) -> nix::Result<Cpus> {
    let set = sched_getaffinity(Pid::from_raw(pid as i32))?;
    Ok((0..CpuSet::count()).filter(|&cpu| set.is_set(cpu) == Ok(true)).collect())
}
