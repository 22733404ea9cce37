//! Placement on machines described in hwloc's XML, and on this one.

use hwlocality::topology::builder::TopologyBuilder;
use kvferry::{HostOptions, HostStorage};
use serde_json::json;

use super::command::Report;
use super::*;

/// What hangs from a PCI bridge.
enum Pci {
    Gpu(u8),
    Card(u8, String),
    DeadCard(u8),
    Bridge(Vec<Pci>),
}

impl Pci {
    fn xml(&self) -> String {
        let function = |bus: &u8, kind: &str, inside: &str| {
            format!(
                r#"<object type="PCIDev" pci_busid="0000:{bus:02x}:00.0"
                   pci_type="{kind} [0000:0000] 00">{inside}</object>"#
            )
        };
        let card = |bus, name: &str, state: u8| {
            let info = format!(r#"<info name="Port1State" value="{state}"/>"#);
            let os =
                format!(r#"<object type="OSDev" name="{name}" osdev_type="3">{info}</object>"#);
            function(bus, "0207 [15b3:1021]", &os)
        };
        match self {
            Self::Gpu(bus) => function(bus, "0302 [10de:2330]", ""),
            Self::Card(bus, name) => card(bus, name, 4),
            Self::DeadCard(bus) => card(bus, "dead", 1),
            Self::Bridge(below) => format!(
                r#"<object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[00-ff]"
                   pci_busid="0000:00:01.0" pci_type="0604 [1000:c030] [0000:0000] 00">{}</object>"#,
                below.iter().map(Self::xml).collect::<String>()
            ),
        }
    }
}

/// A root port, the switch's upstream port, and a downstream port for each device.
fn switch(devices: impl IntoIterator<Item = Pci>) -> Pci {
    let ports = devices.into_iter().map(|device| Pci::Bridge(vec![device])).collect();
    Pci::Bridge(vec![Pci::Bridge(ports)])
}

fn card(number: u8) -> Pci {
    Pci::Card(0xc0 + number, format!("mlx5_{number}"))
}

/// Socket `n` has node `n`, CPUs `4n..4n+4` and one host bridge. The cpuset is two bit masks.
fn xml(sockets: &[Vec<Pci>], allowed_cpus: u32, allowed_nodes: u32) -> String {
    let object = |kind: &str, index: usize, cpus: u32, nodes: u32, more: &str, inside: &str| {
        format!(
            r#"<object type="{kind}" os_index="{index}" cpuset="{cpus:#x}" complete_cpuset="{cpus:#x}"
               nodeset="{nodes:#x}" complete_nodeset="{nodes:#x}" {more}>{inside}</object>"#
        )
    };
    let packages = sockets.iter().enumerate().map(|(n, devices)| {
        let (cpus, nodes) = (0xf << (4 * n), 1 << n);
        let mut inside = object("NUMANode", n, cpus, nodes, r#"local_memory="68719476736""#, "");
        for cpu in 4 * n..4 * n + 4 {
            let thread = object("PU", cpu, 1 << cpu, nodes, "", "");
            inside += &object("Core", cpu, 1 << cpu, nodes, "", &thread);
        }
        inside += r#"<object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[00-ff]">"#;
        inside.extend(devices.iter().map(Pci::xml));
        object("Package", n, cpus, nodes, "", &(inside + "</object>"))
    });
    let (cpus, nodes) = ((1 << (4 * sockets.len())) - 1, (1 << sockets.len()) - 1);
    let allowed = format!(
        r#"allowed_cpuset="{:#x}" allowed_nodeset="{:#x}""#,
        allowed_cpus & cpus,
        allowed_nodes & nodes
    );
    let machine = object("Machine", 0, cpus, nodes, &allowed, &packages.collect::<String>());
    format!("<topology version=\"2.0\">\n{machine}\n</topology>\n")
}

fn load(xml: &str, bound: Option<&Cpus>) -> Topology {
    Topology::load(TopologyBuilder::new().from_xml(xml).unwrap(), bound).unwrap()
}

fn machine(sockets: &[Vec<Pci>]) -> Topology {
    load(&xml(sockets, !0, !0), None)
}

/// Two sockets, each with two switches, each with two GPUs and two cards. GPU `n` is on bus `0xa0 + n`.
fn eight_gpus() -> [Vec<Pci>; 2] {
    let pair = |n: u8| switch([Pci::Gpu(0xa0 + n), Pci::Gpu(0xa1 + n), card(n), card(n + 1)]);
    [vec![pair(0), pair(2)], vec![pair(4), pair(6)]]
}

fn gpu(topology: &Topology, number: u8) -> Placement {
    topology.place(Some(&format!("0000:{:02x}:00.0", 0xa0 + number)), None)
}

fn at(node: Option<u32>, cpus: impl IntoIterator<Item = usize>, card: Option<u8>) -> Placement {
    let card = card.map(|number| format!("mlx5_{number}"));
    Placement { numa_node: node, cpus: cpus.into_iter().collect(), card }
}

#[test]
fn each_of_eight_gpus_gets_its_own_node_and_its_own_card_on_its_switch() {
    let topology = machine(&eight_gpus());
    for n in 0..4 {
        assert_eq!(gpu(&topology, n), at(Some(0), 0..4, Some(n)));
        assert_eq!(gpu(&topology, n + 4), at(Some(1), 4..8, Some(n + 4)));
    }
}

#[test]
fn a_bus_id_matches_in_any_case_and_width_and_an_unknown_one_is_placed_anywhere() {
    let topology = machine(&eight_gpus());
    assert_eq!(topology.place(Some("00000000:A5:00.0"), None), gpu(&topology, 5));
    for unknown in ["0000:01:00.0", "", "not a bus id"] {
        assert_eq!(topology.place(Some(unknown), None), at(None, 0..8, None));
    }
}

#[test]
fn placement_stays_within_a_restricted_cpuset() {
    let both_nodes = load(&xml(&eight_gpus(), 0b0110_0001, !0), None);
    assert_eq!(gpu(&both_nodes, 0), at(Some(0), [0], Some(0)));
    assert_eq!(gpu(&both_nodes, 7), at(Some(1), [5, 6], Some(7)));

    let far_cpus = load(&xml(&eight_gpus(), 0b0011, !0), None);
    assert_eq!(gpu(&far_cpus, 7), at(Some(1), [0, 1], Some(7)));

    let far_memory_too = load(&xml(&eight_gpus(), 0b0011, 0b01), None);
    assert_eq!(gpu(&far_memory_too, 7), at(Some(0), [0, 1], Some(7)));
}

#[test]
fn an_affinity_mask_narrows_the_cpuset() {
    let topology = load(&xml(&eight_gpus(), 0b0111_0000, !0), Some(&Cpus::from([0, 6, 7])));
    assert_eq!(gpu(&topology, 4), at(Some(1), [6], Some(4)));
}

#[test]
fn one_node_with_no_devices_places_everything_on_it() {
    let topology = machine(&[vec![]]);
    assert_eq!(topology.place(None, None), at(Some(0), 0..4, None));
    assert_eq!(gpu(&topology, 0), at(Some(0), 0..4, None));
}

#[test]
fn gpus_share_equally_near_cards_evenly() {
    let gpus = (0..4).map(|n| switch([Pci::Gpu(0xa0 + n)]));
    let topology = machine(&[gpus.chain([switch([card(0), card(1)])]).collect(), vec![card(2)]]);
    let cards = [0, 1, 2, 3].map(|n| gpu(&topology, n).card.unwrap());
    assert_eq!(cards, ["mlx5_0", "mlx5_1", "mlx5_0", "mlx5_1"]);
}

#[test]
fn a_gpu_with_a_choice_leaves_another_its_only_neighbour() {
    let socket = vec![switch([Pci::Gpu(0xa0)]), switch([Pci::Gpu(0xa1), card(0)]), card(1)];
    let topology = machine(&[socket]);
    assert_eq!([0, 1].map(|n| gpu(&topology, n).card.unwrap()), ["mlx5_1", "mlx5_0"]);
}

#[test]
fn a_far_card_is_better_than_a_near_one_with_no_link() {
    let topology = machine(&[vec![switch([Pci::Gpu(0xa0), Pci::DeadCard(0xb0)])], vec![card(0)]]);
    assert_eq!(gpu(&topology, 0), at(Some(0), 0..4, Some(0)));
}

#[test]
fn a_worker_with_no_gpu_is_placed_by_the_cpus_it_is_bound_to() {
    let topology = machine(&eight_gpus());
    assert_eq!(topology.place_host(&Cpus::from([5, 6]), 0), at(Some(1), 4..8, Some(4)));
    assert_eq!(topology.place_host(&Cpus::from([5, 6]), 1), at(Some(1), 4..8, Some(5)));
    assert_eq!(topology.place_host(&Cpus::from([3, 4]), 0), at(None, 0..8, None));
}

#[test]
fn a_gpus_near_cards_are_its_own_and_then_the_live_ones_that_are_no_farther() {
    let mut topology = machine(&eight_gpus());
    assert_eq!(topology.near_cards(Some("0000:a4:00.0"), None), ["mlx5_4", "mlx5_5"]);
    assert_eq!(topology.near_cards(Some("0000:a5:00.0"), None), ["mlx5_5", "mlx5_4"]);
    topology.keep_cards(|name| !["mlx5_4", "mlx5_5"].contains(&name));
    assert_eq!(topology.near_cards(Some("0000:a4:00.0"), None), ["mlx5_6", "mlx5_7"]);

    let topology =
        machine(&[vec![switch([Pci::Gpu(0xa0), Pci::DeadCard(0xb0), card(0)]), card(1)]]);
    assert_eq!(topology.near_cards(Some("0000:a0:00.0"), None), ["mlx5_0"]);
}

#[test]
fn host_memory_is_near_the_cards_of_its_node_and_near_none_if_it_has_no_node() {
    let bound = load(&xml(&eight_gpus(), 0b1111_0000, !0), None);
    assert_eq!(bound.near_cards(None, None), ["mlx5_4", "mlx5_5", "mlx5_6", "mlx5_7"]);
    assert!(machine(&eight_gpus()).near_cards(None, None).is_empty());
    assert!(machine(&[vec![]]).near_cards(None, None).is_empty());
}

#[test]
fn the_report_shows_the_tree_the_choices_and_every_distance() {
    let topology = machine(&eight_gpus());
    let report = Report::new(&topology);
    let text = report.to_string();
    assert!(text.contains("NUMA node 1: 64.0 GiB, 4 cores, CPUs 4-7\n"), "{text}");
    let line = "GPU  0000:a5:00.0  rings on node 1, CPUs 4-7, card mlx5_5 (through a PCI switch)";
    assert!(text.contains(line), "{text}");

    let distances = &serde_json::to_value(&report).unwrap()["gpus"][0]["distances"];
    assert_eq!(distances["mlx5_1"], json!({"via": "switch", "bridges": 3}));
    assert_eq!(distances["mlx5_2"], json!({"via": "host_bridge"}));
    assert_eq!(distances["mlx5_4"], json!({"via": "machine"}));
}

#[test]
fn on_this_machine_the_kernel_confirms_where_pages_and_threads_went() {
    let topology = Topology::detect().unwrap();
    assert_eq!(topology.allowed_cpus, affinity(std::process::id()).unwrap());

    let cpu = *topology.allowed_cpus.last().unwrap();
    let placement = topology.place_host(&Cpus::from([cpu]), 0);
    let node = placement.numa_node.unwrap();
    let options = HostOptions::default().numa_node(Some(node));
    assert_eq!(HostStorage::with_options(1 << 20, &options).unwrap().numa_node(), Some(node));

    let bound = std::thread::spawn(move || {
        Placement { cpus: vec![cpu], ..placement }.bind_current_thread().unwrap();
        affinity(0).unwrap()
    });
    assert_eq!(bound.join().unwrap(), Cpus::from([cpu]));
}
