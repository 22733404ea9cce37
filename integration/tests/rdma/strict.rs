//! `--transport rdma` means verbs and nothing else.

use kvferry_integration::{Agent, Identity, Node};

use crate::cards::VERBS_MTU;
use crate::fixture::{NODES, Pair, agent, direct_pool};

/// The largest payload of a jumbo frame.
const TCP_MTU: u64 = 9000;

/// Packets that the node's RDMA devices have received. Soft-RoCE has its own name for the counter.
fn verbs_packets_received(node: &Node) -> u64 {
    let counters = node.run(
        "for port in /sys/class/infiniband/*/ports/*; do \
         cat $port/counters/port_rcv_packets 2>/dev/null || cat $port/hw_counters/rcvd_pkts; done",
    );
    counters.lines().map(|line| line.parse::<u64>().unwrap()).sum()
}

fn tcp_segments_sent(node: &Node) -> u64 {
    let table = node.run("grep ^Tcp: /proc/net/snmp");
    let (names, values) = table.split_once('\n').unwrap();
    let mut counters = names.split(' ').zip(values.split(' '));
    counters.find(|(name, _)| *name == "OutSegs").unwrap().1.parse().unwrap()
}

/// The agent's sockets of the kind that this flag of `ss` selects.
fn sockets(agent: &Agent, kind: &str) -> Vec<String> {
    let all = agent.node().run(&format!("ss --all --numeric --processes {kind}"));
    let owner = format!("pid={},", agent.pid());
    all.lines().filter(|line| line.contains(&owner)).map(String::from).collect()
}

fn assert_only_verbs_carry(path: &'static str) {
    Pair::run(path, &direct_pool(), |pair| {
        let counters =
            || (verbs_packets_received(pair.decode.node()), tcp_segments_sent(pair.prefill.node()));
        let before = counters();
        let bytes = pair.assert_serves(path).bytes;
        let after = counters();

        let (verbs, tcp) = (after.0 - before.0, after.1 - before.1);
        println!("{path}: {bytes} bytes, {verbs} verbs packets, {tcp} TCP segments");
        assert_eq!(bytes, direct_pool().bytes(1000));
        assert!(verbs >= bytes / VERBS_MTU, "{verbs} packets cannot hold {bytes} bytes");
        // Not zero, since SSH reaches real hosts over TCP.
        assert!(tcp < bytes / TCP_MTU / 4, "{tcp} TCP segments were sent");
        // The rails' messages use the agents' own ports. A socket of UCX's would have another.
        let agents = [&pair.prefill, &pair.decode];
        let is_ours = |end: &str| agents.iter().any(|agent| agent.address.to_string() == end);
        for agent in agents {
            let mut others = sockets(agent, "--tcp");
            assert_ne!(others, [""; 0], "ss does not show the agent's sockets");
            others.retain(|line| !line.split_whitespace().any(is_ours));
            assert_eq!(others, [""; 0]);
        }
    });
}

#[test]
#[ignore = "needs two RDMA nodes: run scripts/test-rdma"]
fn a_staged_pull_travels_over_verbs_and_ucx_opens_no_tcp_socket() {
    assert_only_verbs_carry("staged");
}

#[test]
#[ignore = "needs two RDMA nodes: run scripts/test-rdma"]
fn a_direct_pull_travels_over_verbs_and_ucx_opens_no_tcp_socket() {
    assert_only_verbs_carry("direct");
}

#[test]
#[ignore = "needs two RDMA nodes: run scripts/test-rdma"]
fn the_default_transport_is_rdma_where_there_is_a_device() {
    let node = &NODES[0];
    assert_eq!(agent(node, &Identity::create(), "auto").start().status().transport, "rdma");
}

#[test]
#[ignore = "needs two RDMA nodes: run scripts/test-rdma"]
fn an_agent_refuses_a_device_that_is_not_there_and_names_those_that_are() {
    let node = &NODES[0];
    let command = agent(node, &Identity::create(), "rdma");
    let refusal = command.args("--rdma-devices absent0").refusal();
    let present = node.run("ls /sys/class/infiniband");
    assert!(refusal.contains("absent0"), "{refusal}");
    assert!(present.lines().any(|device| refusal.contains(device)), "{refusal}");
}
