//! GPUs and RDMA cards that the node has and the agent cannot open, as happens in a container.

use std::fs;
use std::path::{Path, PathBuf};

use kvferry::Transport;

use super::Finding;
use super::Level::{Note, Warning};
use super::agent::Running;
use crate::planes::one_sided::devices;

/// If the agent's device files are out of reach, those of this process stand in.
pub(super) fn findings(agent: Option<&Running>) -> Vec<Finding> {
    let pid = agent.and_then(|agent| agent.pid);
    let theirs = pid.map(|pid| PathBuf::from(format!("/proc/{pid}/root/dev")));
    let (who, dev) = match theirs.filter(|dev| dev.is_dir()) {
        Some(dev) => ("the agent", dev),
        None => ("this process", "/dev".into()),
    };
    let needs_gpus = match agent {
        Some(agent) => sends_from_gpus(agent.status.all_transports()),
        // An agent started here with the default transports would run rdma if it had a card.
        None => devices::usable_rdma_ports(&[]).is_ok(),
    };
    compare(Path::new("/sys/bus/pci/devices"), &dev, who, needs_gpus)
}

/// An agent opens a GPU only to put a ring there, and only NIXL's transports use such a ring.
fn sends_from_gpus(transports: &[Transport]) -> bool {
    transports.iter().any(|it| matches!(it, Transport::Rdma | Transport::Tcp))
}

/// A container sees the whole PCI bus, but only the device files that it was given.
fn compare(bus: &Path, dev: &Path, who: &str, needs_gpus: bool) -> Vec<Finding> {
    let driven_by = |drivers: &[&str]| {
        let driver = |device: &PathBuf| fs::read_link(device.join("driver")).unwrap_or_default();
        entries(bus).filter(|it| drivers.iter().any(|name| driver(it).ends_with(name))).count()
    };
    let numbered = |folder: &Path, prefix: &str| {
        let number =
            |it: &PathBuf| it.file_name()?.to_str()?.strip_prefix(prefix)?.parse::<u32>().ok();
        entries(folder).filter(|it| number(it).is_some()).count()
    };
    let mut findings = Vec::new();

    let (gpus, given) = (driven_by(&["nvidia"]), numbered(dev, "nvidia"));
    if given < gpus {
        let detail =
            format!("the node has {gpus} GPUs, but {who} has device files for only {given}");
        let (level, remedy) = if needs_gpus {
            let remedy = "give the agent's container every GPU that its workers use, or their \
                          caches pass through host memory; the manual's page on Kubernetes shows how";
            (Warning, remedy)
        } else {
            (Note, "the agent needs to see GPUs only if it runs the rdma or tcp transport")
        };
        findings.push(Finding::new(level, "hidden_gpus", detail, remedy));
    }
    // A card may have many functions, of which a container needs only some.
    if driven_by(&["mlx5_core", "efa"]) > 0 && numbered(&dev.join("infiniband"), "uverbs") == 0 {
        let detail = format!("the node has RDMA cards, but {who} has no file in /dev/infiniband");
        let remedy = "in Kubernetes, request the RDMA device plugin's resource for the agent's \
                      container; outside a container, run `modprobe ib_uverbs`";
        findings.push(Finding::new(Warning, "hidden_rdma", detail, remedy));
    }
    findings
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes a PCI bus with one device for each driver, and a /dev with none of their files.
    fn node(root: &Path, drivers: &[&str]) -> (PathBuf, PathBuf) {
        let (bus, dev) = (root.join("bus"), root.join("dev"));
        for (slot, driver) in drivers.iter().enumerate() {
            let device = bus.join(slot.to_string());
            fs::create_dir_all(&device).unwrap();
            std::os::unix::fs::symlink(format!("../drivers/{driver}"), device.join("driver"))
                .unwrap();
        }
        fs::create_dir_all(dev.join("infiniband")).unwrap();
        (bus, dev)
    }

    #[test]
    fn hidden_gpus_are_a_warning_only_if_a_transport_could_use_them() {
        let root = tempfile::tempdir().unwrap();
        let (bus, dev) = node(root.path(), &["nvidia"]);
        let found = |transports: &[Transport]| {
            let findings = compare(&bus, &dev, "it", sends_from_gpus(transports));
            findings.into_iter().map(|it| (it.check, it.level)).collect::<Vec<_>>()
        };
        let (note, warning) = ([("hidden_gpus", Note)], [("hidden_gpus", Warning)]);
        assert_eq!(found(&[Transport::Tls, Transport::Plain, Transport::Quic]), note);
        assert_eq!(found(&[Transport::Rdma, Transport::Tls, Transport::Quic]), warning);
        assert_eq!(found(&[Transport::Tls, Transport::Tcp]), warning);
    }

    #[test]
    fn devices_on_the_bus_are_reported_until_they_have_files() {
        let root = tempfile::tempdir().unwrap();
        let drivers = ["nvidia", "nvidia", "nvidia-nvswitch", "vfio-pci", "mlx5_core", "mlx5_core"];
        let (bus, dev) = node(root.path(), &drivers);
        let after_adding = |files: &[&str]| {
            files.iter().for_each(|file| fs::write(dev.join(file), "").unwrap());
            compare(&bus, &dev, "it", true).into_iter().map(|it| it.detail).collect::<Vec<_>>()
        };
        let gpus = "the node has 2 GPUs, but it has device files for only 1";
        let cards = "the node has RDMA cards, but it has no file in /dev/infiniband";
        assert_eq!(after_adding(&["nvidiactl", "nvidia-uvm", "nvidia3"]), [gpus, cards]);
        assert_eq!(after_adding(&["infiniband/uverbs1"]), [gpus]);
        assert!(after_adding(&["nvidia0"]).is_empty());
    }
}
