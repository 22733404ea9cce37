//! The network devices that UCX may use, as the kernel lists them.

use std::fs;
use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

const CARDS: &str = "/sys/class/infiniband";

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
    ports_in(Path::new(CARDS))
}

fn ports_in(cards: &Path) -> Vec<Port> {
    let entries = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten();
    let mut ports = Vec::new();
    for card in entries(cards) {
        for port in entries(&card.path().join("ports")) {
            // The file reads like `4: ACTIVE`.
            let state = fs::read_to_string(port.path().join("state")).unwrap_or_default();
            ports.push(Port {
                name: format!("{}:{}", card.file_name().display(), port.file_name().display()),
                state: state.split_whitespace().last().unwrap_or("UNKNOWN").into(),
            });
        }
    }
    ports.sort_by(|a, b| a.name.cmp(&b.name));
    ports
}

/// One active port of each card in `wanted` or, if that is empty, of each card that has one.
pub fn usable_rdma_ports(wanted: &[String]) -> Result<Vec<String>> {
    let ports = select(&rdma_ports(), wanted)?;
    ensure!(
        fs::read_dir("/dev/infiniband").is_ok_and(|mut files| files.next().is_some()),
        "the RDMA devices cannot be opened, as /dev/infiniband is empty: load ib_uverbs, \
         or give the container these devices"
    );
    Ok(ports)
}

fn select(ports: &[Port], wanted: &[String]) -> Result<Vec<String>> {
    ensure!(!ports.is_empty(), "there is no RDMA device in {CARDS}");
    let all: Vec<_> = ports.iter().map(|port| format!("{} is {}", port.name, port.state)).collect();
    let active = ports.iter().filter(|port| port.state == "ACTIVE").map(|port| port.name.clone());
    let names = |port: &str, name: &String| port == name || card(port) == name;
    let mut chosen: Vec<_> = active
        .filter(|port| wanted.is_empty() || wanted.iter().any(|name| names(port, name)))
        .collect();
    if let Some(name) = wanted.iter().find(|name| !chosen.iter().any(|port| names(port, name))) {
        bail!("--rdma-devices names {name}, which has no active port: {}", all.join(", "));
    }
    ensure!(!chosen.is_empty(), "no RDMA device has an active port: {}", all.join(", "));
    chosen.dedup_by(|a, b| card(a) == card(b));
    Ok(chosen)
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
    use super::*;

    fn machine() -> Vec<Port> {
        let dir = tempfile::tempdir().unwrap();
        for (port, state) in [
            ("mlx5_0/ports/1", "1: DOWN\n"),
            ("mlx5_1/ports/1", "4: ACTIVE\n"),
            ("mlx5_1/ports/2", "4: ACTIVE\n"),
            ("mlx5_2/ports/1", "4: ACTIVE\n"),
        ] {
            fs::create_dir_all(dir.path().join(port)).unwrap();
            fs::write(dir.path().join(port).join("state"), state).unwrap();
        }
        ports_in(dir.path())
    }

    #[test]
    fn each_card_with_a_link_is_used_once_unless_some_are_named() {
        assert_eq!(select(&machine(), &[]).unwrap(), ["mlx5_1:1", "mlx5_2:1"]);
        assert_eq!(select(&machine(), &["mlx5_2".into()]).unwrap(), ["mlx5_2:1"]);
    }

    #[test]
    fn a_card_with_no_link_is_refused_with_its_state() {
        for refusal in [select(&machine(), &["mlx5_0".into()]), select(&machine()[..1], &[])] {
            assert!(refusal.unwrap_err().to_string().contains("mlx5_0:1 is DOWN"));
        }
    }
}
