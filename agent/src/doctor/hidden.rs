//! GPUs and RDMA cards that the node has and the agent cannot open, as happens in a container.

use std::fs;
use std::path::{Path, PathBuf};

use super::Finding;
use super::Level::Warning;

/// `agent` is the agent's process. If its files are out of reach, those of this process stand in.
pub(super) fn findings(agent: Option<i32>) -> Vec<Finding> {
    let theirs = agent.map(|pid| PathBuf::from(format!("/proc/{pid}/root/dev")));
    let (who, dev) = match theirs.filter(|dev| dev.is_dir()) {
        Some(dev) => ("the agent", dev),
        None => ("this process", "/dev".into()),
    };
    compare(Path::new("/sys/bus/pci/devices"), &dev, who)
}

/// A container sees the whole PCI bus, but only the device files that it was given.
fn compare(bus: &Path, dev: &Path, who: &str) -> Vec<Finding> {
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
        let remedy = "give the agent's container every GPU that its workers use; the manual's page on \
                      Kubernetes shows how";
        findings.push(Finding::new(Warning, "hidden_gpus", detail, remedy));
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

    #[test]
    fn devices_on_the_bus_are_reported_until_they_have_files() {
        let root = tempfile::tempdir().unwrap();
        let (bus, dev) = (root.path().join("bus"), root.path().join("dev"));
        let drivers = ["nvidia", "nvidia", "nvidia-nvswitch", "vfio-pci", "mlx5_core", "mlx5_core"];
        for (slot, driver) in drivers.iter().enumerate() {
            let device = bus.join(slot.to_string());
            fs::create_dir_all(&device).unwrap();
            std::os::unix::fs::symlink(format!("../drivers/{driver}"), device.join("driver"))
                .unwrap();
        }
        fs::create_dir_all(dev.join("infiniband")).unwrap();
        let after_adding = |files: &[&str]| {
            files.iter().for_each(|file| fs::write(dev.join(file), "").unwrap());
            compare(&bus, &dev, "it").into_iter().map(|it| it.detail).collect::<Vec<_>>()
        };
        let gpus = "the node has 2 GPUs, but it has device files for only 1";
        let cards = "the node has RDMA cards, but it has no file in /dev/infiniband";
        assert_eq!(after_adding(&["nvidiactl", "nvidia-uvm", "nvidia3"]), [gpus, cards]);
        assert_eq!(after_adding(&["infiniband/uverbs1"]), [gpus]);
        assert!(after_adding(&["nvidia0"]).is_empty());
    }
}
