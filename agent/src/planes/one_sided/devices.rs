//! The network devices that NIXL may use, as the kernel lists them.

use std::fs::{self, DirEntry};
use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::fabric::setup;
pub use super::fabric::setup::is_fabric;

const CARDS: &str = "sys/class/infiniband";
/// Says which card each node in [`NODES`] opens.
const VERBS: &str = "sys/class/infiniband_verbs";
const NODES: &str = "dev/infiniband";

/// One port of an RDMA card.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// Such as `mlx5_0:1`.
    pub name: String,
    /// Such as `ACTIVE` or `DOWN`.
    pub state: String,
}

/// The card of a port's name.
pub fn card(port: &str) -> &str {
    port.split(':').next().unwrap_or(port)
}

pub fn rdma_ports() -> Vec<Port> {
    Machine::this().ports()
}

/// One active port of each card that this process can open, or of each card in `wanted`. It logs why
/// any other card is left out, and fails if a card in `wanted` would be.
///
/// A node that has EFA cards uses no others, and one entry stands for them all: see [`is_fabric`].
/// Call this before NIXL is loaded.
pub fn usable_rdma_ports(wanted: &[String]) -> Result<Vec<String>> {
    if setup::is_under_test() {
        return Ok(vec![setup::choose(Vec::new())?]);
    }
    let Selection { ports, over_efa, left_out } = Machine::this().select(wanted)?;
    for (card, cause) in left_out {
        tracing::warn!("leaving out the RDMA card {card}, as {cause}");
    }
    Ok(if over_efa { vec![setup::choose(ports)?] } else { ports })
}

/// Whether an entry of [`usable_rdma_ports`] has a link now. That for EFA has while any of its cards does.
pub fn is_active(port: &str) -> bool {
    if is_fabric(port) {
        return setup::is_under_test() || setup::efa_ports().iter().any(|port| is_active(port));
    }
    Machine::this().state(port) == "ACTIVE"
}

#[derive(Debug)]
struct Selection {
    ports: Vec<String>,
    over_efa: bool,
    /// Each card, and why.
    left_out: Vec<(String, String)>,
}

/// The folder that holds `sys` and `dev`.
struct Machine<'a>(&'a Path);

impl Machine<'_> {
    fn this() -> Self {
        Self(Path::new("/"))
    }

    fn ports(&self) -> Vec<Port> {
        let mut ports = Vec::new();
        for card in entries(&self.0.join(CARDS)) {
            for port in entries(&card.path().join("ports")) {
                let name = format!("{}:{}", card.file_name().display(), port.file_name().display());
                ports.push(Port { state: self.state(&name), name });
            }
        }
        ports.sort_by(|a, b| a.name.cmp(&b.name));
        ports
    }

    fn state(&self, port: &str) -> String {
        let file = self.0.join(CARDS).join(port.replace(':', "/ports/")).join("state");
        // The file reads like `4: ACTIVE`.
        let state = fs::read_to_string(file).unwrap_or_default();
        state.split_whitespace().last().unwrap_or("UNKNOWN").into()
    }

    fn select(&self, wanted: &[String]) -> Result<Selection> {
        let mut all = self.ports();
        ensure!(!all.is_empty(), "there is no RDMA device in /{CARDS}");
        let names = |port: &Port, name: &String| port.name == *name || card(&port.name) == name;
        for name in wanted {
            let named: Vec<_> = all.iter().filter(|port| names(port, name)).cloned().collect();
            ensure!(
                !named.is_empty(),
                "--rdma-devices names {name}, which is not on this node: {}",
                states(&all)
            );
            if let Err(cause) = self.usable_port(&named) {
                bail!("--rdma-devices names {name}, which cannot be used, as {cause}");
            }
        }
        all.retain(|port| wanted.is_empty() || wanted.iter().any(|name| names(port, name)));

        let (mut usable, mut left_out) = (Vec::new(), Vec::new());
        for ports in all.chunk_by(|a, b| card(&a.name) == card(&b.name)) {
            match self.usable_port(ports) {
                Ok(port) => usable.push(port),
                Err(cause) => left_out.push((card(&ports[0].name).to_owned(), cause)),
            }
        }
        let causes: Vec<_> =
            left_out.iter().map(|(card, why)| format!("{card}, as {why}")).collect();
        ensure!(!usable.is_empty(), "no RDMA card can be used: not {}", causes.join("; not "));

        let (efa, others): (Vec<_>, Vec<_>) =
            usable.into_iter().partition(|it| self.is_efa(card(it)));
        if efa.is_empty() {
            return Ok(Selection { ports: others, over_efa: false, left_out });
        }
        ensure!(
            wanted.is_empty() || others.is_empty(),
            "--rdma-devices names both EFA cards ({}) and others ({}); name cards of one kind",
            efa.join(", "),
            others.join(", ")
        );
        let cause = "this node has EFA, and an agent uses one kind of card";
        left_out.extend(others.iter().map(|port| (card(port).to_owned(), cause.into())));
        Ok(Selection { ports: efa, over_efa: true, left_out })
    }

    /// The first active one of some ports of one card, or why the card cannot be used.
    fn usable_port(&self, ports: &[Port]) -> Result<String, String> {
        let active = ports.iter().find(|port| port.state == "ACTIVE");
        let port = active.ok_or_else(|| format!("it has no active port: {}", states(ports)))?;
        self.try_opening(card(&port.name)).map(|()| port.name.clone())
    }

    /// A container sees every card in sysfs, but can open only those that it was given.
    fn try_opening(&self, card: &str) -> Result<(), String> {
        let opens_card = |entry: &DirEntry| {
            fs::read_to_string(entry.path().join("ibdev")).is_ok_and(|name| name.trim() == card)
        };
        let entry = entries(&self.0.join(VERBS)).find(opens_card);
        let entry = entry.ok_or("it has no verbs device: load the ib_uverbs module")?;
        let node = self.0.join(NODES).join(entry.file_name());
        fs::File::options().read(true).write(true).open(&node).map(drop).map_err(|cause| {
            format!(
                "{} cannot be opened: {cause}. Give this user or container access to it",
                node.display()
            )
        })
    }

    fn is_efa(&self, card: &str) -> bool {
        let driver = self.0.join(CARDS).join(card).join("device/driver");
        fs::read_link(driver).is_ok_and(|driver| driver.ends_with("efa"))
    }
}

fn entries(dir: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten()
}

fn states(ports: &[Port]) -> String {
    let each: Vec<_> = ports.iter().map(|it| format!("{} is {}", it.name, it.state)).collect();
    each.join(", ")
}

/// The network interface that has this address.
pub fn interface_of(ip: IpAddr) -> Result<String> {
    let ip = ip.to_canonical();
    let mut interfaces =
        nix::ifaddrs::getifaddrs().context("cannot list the network interfaces")?;
    let found = interfaces.find(|interface| {
        let Some(address) = interface.address else { return false };
        let v4 = address.as_sockaddr_in().map(|address| IpAddr::from(address.ip()));
        let own = v4.or(address.as_sockaddr_in6().map(|address| address.ip().into()));
        // All of 127.0.0.0/8 is the loopback interface's.
        own.is_some_and(|own| own == ip || (own.is_loopback() && ip.is_loopback()))
    });
    found.map(|interface| interface.interface_name).with_context(|| {
        format!(
            "no network interface has the address {ip}, and the tcp transport cannot work behind \
             address translation; listen on an address of this node, or choose --transport quic"
        )
    })
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    const UP: &str = "4: ACTIVE\n";

    /// Each card's name, driver and ports' states. Card `n` has the node `uverbs<n>`.
    fn machine_with(cards: &[(&str, &str, &[&str])]) -> TempDir {
        let root = tempfile::tempdir().unwrap();
        let write = |path: String, contents: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, contents).unwrap();
        };
        for (index, (card, driver, states)) in cards.iter().enumerate() {
            for (port, state) in (1..).zip(*states) {
                write(format!("{CARDS}/{card}/ports/{port}/state"), state);
            }
            write(format!("{VERBS}/uverbs{index}/ibdev"), &format!("{card}\n"));
            write(format!("{NODES}/uverbs{index}"), "");
            let device = root.path().join(CARDS).join(card).join("device");
            fs::create_dir(&device).unwrap();
            std::os::unix::fs::symlink(format!("../drivers/{driver}"), device.join("driver"))
                .unwrap();
        }
        root
    }

    /// Card 0 is down, 3 has no node in `dev`, and 4 has no verbs device.
    fn mixed() -> TempDir {
        let root = machine_with(&[
            ("mlx5_0", "mlx5_core", &["1: DOWN\n"]),
            ("mlx5_1", "mlx5_core", &["1: DOWN\n", UP, UP]),
            ("mlx5_2", "mlx5_core", &[UP]),
            ("mlx5_3", "mlx5_core", &[UP]),
            ("mlx5_4", "mlx5_core", &[UP]),
        ]);
        fs::remove_file(root.path().join(NODES).join("uverbs3")).unwrap();
        fs::remove_dir_all(root.path().join(VERBS).join("uverbs4")).unwrap();
        root
    }

    const CAUSES: [(&str, &str); 3] = [
        ("mlx5_0", "mlx5_0:1 is DOWN"),
        ("mlx5_3", "uverbs3 cannot be opened"),
        ("mlx5_4", "ib_uverbs"),
    ];

    fn select(root: &TempDir, wanted: &[&str]) -> Result<Selection, String> {
        let wanted: Vec<_> = wanted.iter().map(|name| name.to_string()).collect();
        Machine(root.path()).select(&wanted).map_err(|error| error.to_string())
    }

    #[test]
    fn a_card_that_cannot_be_used_costs_only_itself_and_is_named_once_with_the_cause() {
        let Selection { ports, over_efa, left_out } = select(&mixed(), &[]).unwrap();
        assert_eq!((ports, over_efa), (vec!["mlx5_1:2".into(), "mlx5_2:1".into()], false));
        assert_eq!(left_out.len(), CAUSES.len());
        for ((card, cause), (expected, words)) in left_out.iter().zip(CAUSES) {
            assert!(card == expected && cause.contains(words), "{card}: {cause}");
        }
    }

    #[test]
    fn only_the_named_cards_and_ports_are_used() {
        let selection = select(&mixed(), &["mlx5_1:3"]).unwrap();
        assert_eq!((selection.ports, selection.left_out), (vec!["mlx5_1:3".into()], vec![]));
        assert_eq!(select(&mixed(), &["mlx5_2"]).unwrap().ports, ["mlx5_2:1"]);
    }

    #[test]
    fn a_named_card_that_cannot_be_used_is_refused_with_the_cause() {
        let others = [("mlx5_1:1", "mlx5_1:1 is DOWN"), ("absent", "mlx5_2:1 is ACTIVE")];
        for (name, words) in CAUSES.into_iter().chain(others) {
            let refusal = select(&mixed(), &["mlx5_2", name]).unwrap_err();
            assert!(refusal.contains(&format!("names {name},")), "{refusal}");
            assert!(refusal.contains(words), "{refusal}");
        }
    }

    #[test]
    fn a_node_with_no_usable_card_gives_every_cause() {
        let root = mixed();
        fs::remove_dir_all(root.path().join(NODES)).unwrap();
        let refusal = select(&root, &[]).unwrap_err();
        assert!(CAUSES.iter().all(|(_, words)| refusal.contains(words)), "{refusal}");
    }

    #[test]
    fn efa_cards_are_used_alone_unless_others_are_named() {
        let root = machine_with(&[("ibp1", "mlx5_core", &[UP]), ("rdmap2", "efa", &[UP])]);
        let Selection { ports, over_efa, left_out } = select(&root, &[]).unwrap();
        assert_eq!((ports, over_efa, &*left_out[0].0), (vec!["rdmap2:1".into()], true, "ibp1"));
        assert!(!select(&root, &["ibp1"]).unwrap().over_efa);
        assert!(select(&root, &["ibp1", "rdmap2"]).unwrap_err().contains("one kind"));
    }

    #[test]
    fn a_ports_state_is_read_again_each_time() {
        let root = mixed();
        let machine = Machine(root.path());
        assert_eq!(machine.state("mlx5_0:1"), "DOWN");
        fs::write(root.path().join(CARDS).join("mlx5_0/ports/1/state"), UP).unwrap();
        assert_eq!(machine.state("mlx5_0:1"), "ACTIVE");
        assert!(!is_active("absent:1"));
    }
}
