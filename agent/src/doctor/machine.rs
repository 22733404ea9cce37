//! Checks of the node: first what is there, and then what follows from it.

use std::fs;

use bytesize::ByteSize;
use kvferry::Transport;

use super::Finding;
use super::Level::{Failure, Note, Warning};
use super::agent::Running;
use crate::planes::one_sided::devices;
use crate::topology::Topology;

const CAP_IPC_LOCK: u64 = 1 << 14;

pub(super) struct Machine {
    /// The running agent's transport that needs NIXL, or else its first.
    transport: Option<Transport>,
    /// Where it is.
    nixl: Result<String, String>,
    has_rdma_cards: bool,
    /// The ports that an agent would use.
    rdma: Result<Vec<String>, String>,
    /// Whose limit it is, and its bytes if it has one.
    memlock: (&'static str, Option<u64>),
    free_huge_pages: u64,
    shared_transparent_pages: bool,
    /// The nodes, and the GPUs whose card is on another.
    numa: Result<(usize, Vec<(String, String)>), String>,
}

impl Machine {
    pub fn inspect(agent: Option<&Running>) -> Self {
        let read = |path: &str| fs::read_to_string(path).unwrap_or_default();
        let (whose, process) = match agent.and_then(|agent| agent.pid) {
            Some(pid) => ("the agent", format!("/proc/{pid}")),
            None => ("this process", "/proc/self".into()),
        };
        let [limits, status] = ["limits", "status"].map(|name| read(&format!("{process}/{name}")));
        let free = read("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages");
        let shmem = read("/sys/kernel/mm/transparent_hugepage/shmem_enabled");
        let rdma = devices::usable_rdma_ports(&[]).map_err(|error| error.to_string());
        let (nixl, topology) = (kvferry::storage::load_nixl(), Topology::detect());
        Self {
            transport: agent.map(|Running { status, .. }| {
                let mut all = status.all_transports().iter().copied();
                all.find(|it| matches!(it, Transport::Rdma | Transport::Tcp))
                    .unwrap_or(status.transport)
            }),
            nixl: nixl.map(|path| path.display().to_string()).map_err(|error| error.to_string()),
            has_rdma_cards: !devices::rdma_ports().is_empty(),
            rdma,
            memlock: (whose, memlock(&limits, &status)),
            free_huge_pages: free.trim().parse().unwrap_or(0),
            shared_transparent_pages: ["[always]", "[within_size]", "[advise]", "[force]"]
                .iter()
                .any(|mode| shmem.contains(mode)),
            numa: topology
                .map(|topology| (topology.numa_nodes(), topology.far_cards()))
                .map_err(|error| format!("{error:#}")),
        }
    }

    pub fn findings(&self) -> Vec<Finding> {
        vec![self.nixl(), self.rdma(), self.memlock(), self.huge_pages(), self.numa()]
    }

    fn nixl(&self) -> Finding {
        let error = match &self.nixl {
            Ok(path) => return Finding::ok("nixl", format!("the NIXL library loads from {path}")),
            Err(error) => error,
        };
        let (level, remedy) = match (self.transport, &self.rdma) {
            (Some(Transport::Rdma | Transport::Tcp), _) => (
                Note,
                "the running agent has found NIXL; to see where, run this in the agent's environment",
            ),
            (_, Ok(_)) => (Warning, "install NIXL to use this node's RDMA cards"),
            (_, Err(_)) => (
                Note,
                "only the rdma and tcp transports need NIXL; tls, plain and quic work without it",
            ),
        };
        Finding::new(level, "nixl", error, remedy)
    }

    fn rdma(&self) -> Finding {
        match (&self.rdma, self.transport) {
            (Ok(ports), None | Some(Transport::Rdma)) => {
                Finding::ok("rdma", format!("active ports: {}", ports.join(", ")))
            }
            (Ok(ports), Some(other)) => {
                let detail = format!(
                    "RDMA is available on {}, but the agent uses {other}",
                    ports.join(", ")
                );
                Finding::new(
                    Warning,
                    "rdma",
                    detail,
                    "install NIXL, and start the agent with --transport auto or a list that has rdma",
                )
            }
            (Err(why), transport) if self.has_rdma_cards => {
                let level = if transport == Some(Transport::Rdma) { Failure } else { Warning };
                let remedy = "check `rdma link`, the cable and, on InfiniBand, the subnet manager";
                Finding::new(level, "rdma", why, remedy)
            }
            (Err(why), _) => {
                let remedy = "if this node has an RDMA card, load its driver; without one, the agent \
                              uses encrypted TCP (tls) by default";
                Finding::new(Note, "rdma", why, remedy)
            }
        }
    }

    fn memlock(&self) -> Finding {
        let remedy = "to lift the limit, start the agent after `ulimit -l unlimited`, with \
                      LimitMEMLOCK=infinity under systemd, or with the IPC_LOCK capability";
        let (whose, Some(limit)) = self.memlock else {
            return Finding::ok(
                "memlock",
                format!("{} may lock any amount of memory", self.memlock.0),
            );
        };
        let pins = self.transport.map_or(self.rdma.is_ok(), |used| used == Transport::Rdma);
        let (level, effect) = match pins {
            true => (Warning, "RDMA cannot use staging buffers beyond that limit"),
            false => (
                Note,
                "staging buffers beyond that can be swapped out, which does not affect tls and plain",
            ),
        };
        let detail = format!("{whose} may lock only {} of memory, and {effect}", ByteSize(limit));
        Finding::new(level, "memlock", detail, remedy)
    }

    fn huge_pages(&self) -> Finding {
        match (self.free_huge_pages, self.shared_transparent_pages) {
            (0, false) => {
                let remedy = "to use that flag, reserve some with `sysctl vm.nr_hugepages=N`, or \
                              set /sys/kernel/mm/transparent_hugepage/shmem_enabled to advise";
                Finding::new(
                    Note,
                    "huge_pages",
                    "none are available, which matters only with --ring-pages",
                    remedy,
                )
            }
            (0, true) => Finding::ok(
                "huge_pages",
                "transparent huge pages are available for --ring-pages thp",
            ),
            (free, _) => {
                Finding::ok("huge_pages", format!("{free} are free for --ring-pages 2MiB"))
            }
        }
    }

    fn numa(&self) -> Finding {
        match &self.numa {
            Ok((1, _)) => Finding::ok("numa", "this machine has one NUMA node"),
            Ok((nodes, far)) if far.is_empty() => Finding::ok(
                "numa",
                format!("{nodes} NUMA nodes; `kvferry topology` shows the GPUs and cards on each"),
            ),
            Ok((_, far)) => {
                let far: Vec<_> =
                    far.iter().map(|(gpu, card)| format!("{gpu} uses {card}")).collect();
                let detail = format!(
                    "some GPUs use a card on another NUMA node, which is slower: {}",
                    far.join(", ")
                );
                let remedy = "bring up an RDMA card on each GPU's NUMA node; `kvferry topology` \
                              shows where they are";
                Finding::new(Warning, "numa", detail, remedy)
            }
            Err(why) => Finding::new(
                Failure,
                "numa",
                why,
                "check that /sys and /proc are mounted, and that `lstopo` works",
            ),
        }
    }
}

/// The bytes that a process may lock, from its files in /proc.
fn memlock(limits: &str, status: &str) -> Option<u64> {
    fn word_after<'a>(text: &'a str, key: &str) -> Option<&'a str> {
        text.split_once(key)?.1.split_whitespace().next()
    }
    let held = word_after(status, "CapEff:").and_then(|hex| u64::from_str_radix(hex, 16).ok());
    let limit = word_after(limits, "Max locked memory")?.parse().ok();
    limit.filter(|_| held.unwrap_or(0) & CAP_IPC_LOCK == 0)
}

#[cfg(test)]
mod tests {
    use super::super::Level;
    use super::*;

    fn troubles(change: fn(&mut Machine)) -> Vec<(&'static str, Level)> {
        let mut machine = Machine {
            transport: Some(Transport::Rdma),
            nixl: Ok("/opt/nixl".into()),
            has_rdma_cards: true,
            rdma: Ok(vec!["mlx5_0:1".into()]),
            memlock: ("the agent", None),
            free_huge_pages: 8,
            shared_transparent_pages: false,
            numa: Ok((2, Vec::new())),
        };
        change(&mut machine);
        let findings = machine.findings().into_iter().filter(|finding| finding.level != Level::Ok);
        findings.map(|finding| (finding.check, finding.level)).collect()
    }

    #[test]
    fn each_fault_of_a_gpu_node_is_one_finding() {
        assert_eq!(troubles(|_| {}), []);
        assert_eq!(troubles(|m| m.memlock.1 = Some(65536)), [("memlock", Warning)]);
        assert_eq!(troubles(|m| m.rdma = Err("mlx5_0:1 is DOWN".into())), [("rdma", Failure)]);
        assert_eq!(troubles(|m| m.transport = Some(Transport::Quic)), [("rdma", Warning)]);
        assert_eq!(
            troubles(|m| (m.transport, m.nixl) = (None, Err("".into()))),
            [("nixl", Warning)]
        );
        let far =
            |m: &mut Machine| m.numa = Ok((2, vec![("0000:3b:00.0".into(), "mlx5_0".into())]));
        assert_eq!(troubles(far), [("numa", Warning)]);
    }

    #[test]
    fn a_node_with_no_card_or_nixl_gets_only_notes() {
        let found = troubles(|m| {
            (m.transport, m.has_rdma_cards) = (None, false);
            (m.nixl, m.rdma, m.memlock.1) = (Err("".into()), Err("".into()), Some(65536));
        });
        assert_eq!(found, ["nixl", "rdma", "memlock"].map(|check| (check, Note)));
    }

    #[test]
    fn the_capability_lifts_the_memlock_limit() {
        let limits = "Max locked memory         65536                131072               bytes";
        assert_eq!(memlock(limits, "CapEff:\t0000000000000000\n"), Some(65536));
        assert_eq!(memlock(limits, "CapEff:\t0000000000004000\n"), None);
        assert_eq!(memlock(&limits.replace("65536", "unlimited"), ""), None);
    }
}
