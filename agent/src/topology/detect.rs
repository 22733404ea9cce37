//! Reads the topology from hwloc.

use anyhow::Context;
use hwlocality::object::TopologyObject;
use hwlocality::object::attributes::ObjectAttributes;
use hwlocality::object::types::{OSDeviceType, ObjectType};
use hwlocality::topology::builder::{BuildFlags, TopologyBuilder, TypeFilter};

use super::{Card, Cpus, Device, Node, Topology, affinity, node_covering};

const NVIDIA: u16 = 0x10de;
/// The PCI base class of GPUs. NVIDIA's switches and audio functions have others.
const DISPLAY_CLASS: u16 = 0x03;
/// `IBV_PORT_ACTIVE`, as hwloc reports it.
const PORT_ACTIVE: &[u8] = b"4";
/// Plug-ins that dial X servers or start GPU runtimes, to learn nothing that PCI does not tell.
const NEEDLESS: [&str; 6] = ["gl", "opencl", "cuda", "nvml", "rsmi", "levelzero"];

impl Topology {
    /// Reads this machine, and the cpuset and affinity that the process has now.
    pub fn detect() -> anyhow::Result<Self> {
        let mut builder = TopologyBuilder::new();
        for name in NEEDLESS {
            // Naming a plug-in that is not installed is an error that consumes the builder.
            if TopologyBuilder::new().without_component(name).is_ok() {
                builder = builder.without_component(name)?;
            }
        }
        let bound = affinity(std::process::id()).ok();
        Self::load(builder, bound.as_ref()).context("hwloc could not read this machine's topology")
    }

    /// `bound` narrows the cpuset further, as `taskset` does.
    pub(super) fn load(builder: TopologyBuilder, bound: Option<&Cpus>) -> anyhow::Result<Self> {
        let hwloc = builder
            // A GPU's node must be known even if none of its CPUs is ours.
            .with_flags(BuildFlags::INCLUDE_DISALLOWED)?
            .with_io_type_filter(TypeFilter::KeepImportant)?
            .build()?;

        let mut nodes: Vec<_> =
            hwloc.objects_with_type(ObjectType::NUMANode).map(|n| node(&hwloc, n)).collect();
        nodes.sort_by_key(|node| node.id);
        let mut gpus: Vec<_> =
            hwloc.pci_devices().filter(|d| is_gpu(d)).filter_map(|d| device(d, &nodes)).collect();
        gpus.sort_by(|a, b| a.pci_bus_id.cmp(&b.pci_bus_id));
        let mut cards: Vec<_> = hwloc.os_devices().filter_map(|d| card(d, &nodes)).collect();
        cards.sort_by(|a, b| (&a.device.pci_bus_id, &a.name).cmp(&(&b.device.pci_bus_id, &b.name)));

        let allowed = hwloc.allowed_cpuset();
        let allowed_cpus = allowed.iter_set().map(usize::from);
        let allowed_cpus =
            allowed_cpus.filter(|cpu| bound.is_none_or(|b| b.contains(cpu))).collect();
        Ok(Self { allowed_cpus, nodes, gpus, cards })
    }
}

fn node(hwloc: &hwlocality::Topology, object: &TopologyObject) -> Node {
    let id = object.os_index().unwrap_or(0);
    let cpus = cpus_of(object);
    let cores = hwloc.objects_with_type(ObjectType::Core);
    let package = object.ancestors().find(|above| above.object_type() == ObjectType::Package);
    Node {
        id: id as u32,
        memory_bytes: object.total_memory(),
        memory_allowed: hwloc.allowed_nodeset().is_set(id),
        cores: cores.filter(|core| !cpus_of(core).is_disjoint(&cpus)).count(),
        cpus,
        package: package.map(TopologyObject::logical_index),
    }
}

fn is_gpu(object: &TopologyObject) -> bool {
    matches!(object.attributes(), Some(ObjectAttributes::PCIDevice(pci))
        if pci.vendor_id() == NVIDIA && pci.class_id() >> 8 == DISPLAY_CLASS)
}

fn card(object: &TopologyObject, nodes: &[Node]) -> Option<Card> {
    let Some(ObjectAttributes::OSDevice(os)) = object.attributes() else { return None };
    if os.device_type() != OSDeviceType::OpenFabrics {
        return None;
    }
    let states: Vec<_> = (1..).map_while(|port| object.info(&format!("Port{port}State"))).collect();
    Some(Card {
        name: object.name()?.to_string_lossy().into_owned(),
        link_up: states.is_empty() || states.iter().any(|state| state.to_bytes() == PORT_ACTIVE),
        device: device(object.parent()?, nodes)?,
    })
}

fn device(object: &TopologyObject, nodes: &[Node]) -> Option<Device> {
    let Some(ObjectAttributes::PCIDevice(pci)) = object.attributes() else { return None };
    let (domain, bus, slot) = (pci.domain(), pci.bus_id(), pci.bus_device());
    let above = object.ancestors().filter(|above| above.object_type() == ObjectType::Bridge);
    let mut bridges: Vec<_> = above.map(TopologyObject::global_persistent_index).collect();
    bridges.reverse();
    Some(Device {
        pci_bus_id: format!("{domain:04x}:{bus:02x}:{slot:02x}.{:x}", pci.function()),
        numa_node: node_covering(nodes, &cpus_of(object.first_non_io_ancestor()?)).map(|n| n.id),
        bridges,
    })
}

fn cpus_of(object: &TopologyObject) -> Cpus {
    object.cpuset().map(|set| set.iter_set().map(usize::from).collect()).unwrap_or_default()
}
