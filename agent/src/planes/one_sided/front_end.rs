//! Tells a node's front-end card from those of its fabric.
//!
//! Many GPU nodes have one more RDMA card, for the network on which their address is. A trial cannot
//! rule it out, as it does reach the peer's. But it is unlike the others: slower, or of another kind.

use std::fs;
use std::net::IpAddr;
use std::path::Path;

use super::devices;

/// Removes the ports whose cards carry `ip`, if each differs from all the others that are left.
pub(super) fn leave_out(ports: &mut Vec<String>, ip: IpAddr) {
    let Ok(interface) = devices::interface_of(ip) else { return };
    for port in front_ends(Path::new("/sys/class/infiniband"), ports, &interface) {
        tracing::info!(
            card = port,
            "leaving out the front-end card; name it in --rdma-devices to use it"
        );
        ports.retain(|other| *other != port);
    }
}

fn front_ends(cards: &Path, ports: &[String], interface: &str) -> Vec<String> {
    let read = |port: &str, file: &str| {
        let (card, number) = port.split_once(':')?;
        fs::read_to_string(cards.join(card).join("ports").join(number).join(file)).ok()
    };
    let carries = |port: &&String| {
        cards.join(devices::card(port)).join("device/net").join(interface).exists()
            || read(port, "gid_attrs/ndevs/0").is_some_and(|name| name.trim() == interface)
    };
    let kind = |port: &String| (read(port, "rate"), read(port, "link_layer"));
    let (carriers, others): (Vec<_>, Vec<_>) = ports.iter().partition(carries);
    let is_unlike =
        |port: &&String| !others.is_empty() && others.iter().all(|it| kind(it) != kind(port));
    carriers.into_iter().filter(is_unlike).cloned().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_card_with_the_nodes_address_is_left_out_only_if_it_is_unlike_the_rest() {
        let dir = tempfile::tempdir().unwrap();
        for (card, rate) in [("a", "100 Gb/sec"), ("b", "400 Gb/sec"), ("c", "400 Gb/sec")] {
            let folder = dir.path().join(card);
            fs::create_dir_all(folder.join("ports/1")).unwrap();
            fs::create_dir_all(folder.join(format!("device/net/eth-{card}"))).unwrap();
            fs::write(folder.join("ports/1/rate"), rate).unwrap();
        }
        let ports = ["a:1", "b:1", "c:1"].map(String::from);
        assert_eq!(front_ends(dir.path(), &ports, "eth-a"), ["a:1"]);
        assert!(front_ends(dir.path(), &ports, "eth-b").is_empty());
        assert!(front_ends(dir.path(), &ports[..1], "eth-a").is_empty());
    }
}
