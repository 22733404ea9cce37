//! Addresses, transports and what an agent may dial. Every address here is a node of the test's own network.

use std::net::{IpAddr, SocketAddr};

use kvferry::ErrorKind::*;
use kvferry_integration::{Agent, AgentCommand, Geometry, Identity, Network, Node, Pool, Worker};

use crate::fixture::{Pair, assert_fails, assert_mentions, attempt, transfer};

over!([tls, plain, tcp, quic]:
    agents_on_a_wildcard_address_are_reached_at_the_advertised_one,
    agents_work_over_ipv6,
    agents_work_on_loopback,
);

over!([tls, plain]: channels_need_only_the_agents_own_port_and_no_nixl);

fn pool_beside(agent: &Agent) -> Pool {
    Worker::start(agent).register(&Geometry::default())
}

fn agents_on_a_wildcard_address_are_reached_at_the_advertised_one(route: &'static str) {
    let pair = Pair::with(route, &Geometry::default(), |agent| {
        let advertise = format!("--advertise {}", agent.node.ip());
        AgentCommand { listen: "0.0.0.0:0".parse().unwrap(), ..agent }.args(&advertise)
    });
    assert_eq!(pair.prefill().address.ip(), pair.prefill().node().ip());
    pair.assert_serves();
}

fn agents_work_over_ipv6(route: &'static str) {
    let (network, identity) = (Network::create(), Identity::create());
    let agents = [(); 2].map(|()| {
        let node = network.add_node();
        let listen = SocketAddr::new(network.add_ipv6(&node), 0);
        node.run("ip -4 address flush dev eth0");
        AgentCommand { listen, ..AgentCommand::new(&node, &identity, route) }.start()
    });
    assert!(agents[0].address.is_ipv6());
    let [one, other] = agents.each_ref().map(pool_beside);
    transfer(&one, &other, 1000);
    transfer(&other, &one, 1000);
}

fn agents_work_on_loopback(route: &'static str) {
    let pair = Pair::on_loopback(route, [&Geometry::default(); 2], |agent| agent);
    assert_eq!(transfer(&pair.source, &pair.sink, 1000).path, "staged");
}

fn udp_datagrams_sent(node: &Node) -> u64 {
    node.run("grep ^Udp: /proc/net/snmp | tail -1 | cut -d' ' -f5").parse().unwrap()
}

#[test]
fn a_ticket_from_outside_the_allowed_networks_is_refused_before_any_packet_is_sent() {
    let pair =
        Pair::with("quic", &Geometry::default(), |agent| agent.args("--allow-peers 10.77.0.1"));
    let (outsider, source) = pair.add_peer();
    let ticket = source.fill_and_offer(&kvferry_integration::Sequence::new(1, [0], 1)).ticket;
    pair.sink.worker.decline([ticket]).unwrap();
    let outcome = attempt(&source, &pair.sink);
    assert_fails(outcome.clone(), PeerRefused, "--allow-peers");
    assert_fails(outcome, PeerRefused, &outsider.address.ip().to_string());
    assert_eq!(udp_datagrams_sent(pair.decode().node()), 0);

    pair.assert_serves();
    assert_ne!(udp_datagrams_sent(pair.decode().node()), 0);
}

#[test]
fn a_link_local_peer_is_dialled_only_if_it_is_listed() {
    let (network, identity) = (Network::create(), Identity::create());
    let [(prefill, ip), (decode, _)] = [1, 2].map(|number| {
        let (node, ip) = (network.add_node(), IpAddr::from([169, 254, 77, number]));
        node.run(&format!("ip address add {ip}/24 dev eth0"));
        (node, ip)
    });
    let listen = SocketAddr::new(ip, 0);
    let prefill = AgentCommand { listen, ..AgentCommand::new(&prefill, &identity, "quic") }.start();
    let source = pool_beside(&prefill);

    let by_default = Agent::start(&decode, &identity, "quic");
    assert_fails(attempt(&source, &pool_beside(&by_default)), PeerRefused, "link-local");
    assert_eq!(udp_datagrams_sent(&decode), 0);
    let listed =
        AgentCommand::new(&decode, &identity, "quic").args("--allow-peers 169.254.77.0/24").start();
    attempt(&source, &pool_beside(&listed)).unwrap();
}

#[test]
fn a_ticket_for_an_address_with_no_agent_fails_and_holds_nothing() {
    let pair = Pair::new("quic");
    let advertise = format!("--advertise {}:9", pair.prefill().node().ip());
    let lost =
        AgentCommand::new(pair.prefill().node(), &pair.identity, "quic").args(&advertise).start();
    assert_fails(
        attempt(&pool_beside(&lost), &pair.sink),
        PeerUnavailable,
        &lost.address.to_string(),
    );
    pair.decode().wait_status("giving up", |status| status.is_idle() && status.peers == 0);
}

#[test]
fn agents_with_different_transports_name_both() {
    let pair = Pair::new("tcp");
    let other = Agent::start(&pair.network().add_node(), &pair.identity, "quic");
    let pool = pool_beside(&other);
    for outcome in [attempt(&pair.source, &pool), attempt(&pool, &pair.sink)] {
        assert_fails(outcome.clone(), Incompatible, "tcp");
        assert_fails(outcome, Incompatible, "quic");
    }
    pair.assert_serves();
}

/// A node that sees no RDMA device, even if the machine has one.
fn node_without_rdma() -> Node {
    let node = Network::create().add_node();
    node.run(
        "for dir in /sys/class/infiniband /sys/class/infiniband_verbs /dev/infiniband; do \
         if [ -d $dir ]; then mount -t tmpfs none $dir || exit; fi; done",
    );
    node
}

#[test]
fn rdma_with_no_device_refuses_to_start_and_names_the_remedy() {
    let command = AgentCommand::new(&node_without_rdma(), &Identity::create(), "rdma");
    let refusal = command.refusal();
    assert_mentions(&refusal, "RDMA device");
    assert_mentions(&refusal, "--transport");
    assert!(command.status().is_err());
}

#[test]
fn auto_with_no_device_takes_tls_and_says_why() {
    let agent = Agent::start(&node_without_rdma(), &Identity::create(), "auto");
    assert_eq!(agent.status().transport, "tls");
    agent.wait_for_log("RDMA");
}

fn tcp_listeners(agent: &Agent) -> Vec<SocketAddr> {
    let table = agent.node().run("ss --tcp --listening --numeric --no-header");
    table.lines().map(|line| line.split_whitespace().nth(3).unwrap().parse().unwrap()).collect()
}

#[test]
fn quic_opens_no_tcp_port_and_loads_no_nixl() {
    let pair = Pair::new("quic");
    pair.assert_serves();
    for agent in &pair.agents {
        assert_eq!(tcp_listeners(agent), []);
        assert!(!agent.node().run(&format!("cat /proc/{}/maps", agent.pid())).contains("libnixl"));
    }
}

fn channels_need_only_the_agents_own_port_and_no_nixl(route: &'static str) {
    let pair = Pair::new(route);
    pair.assert_serves();
    for agent in &pair.agents {
        assert_eq!(tcp_listeners(agent), [agent.address]);
        assert!(!agent.node().run(&format!("cat /proc/{}/maps", agent.pid())).contains("libnixl"));
    }
}

#[test]
fn tcp_opens_its_ports_on_the_listening_interface_alone() {
    let pair = Pair::with("tcp", &Geometry::default(), |agent| {
        agent.node.run(
            "ip link add name other type veth peer name end && ip link set end up \
             && ip address add 10.78.0.1/24 dev other && ip link set other up",
        );
        agent
    });
    pair.assert_serves();
    for agent in &pair.agents {
        let listeners = tcp_listeners(agent);
        let confined = listeners.iter().all(|listener| listener.ip() == agent.node().ip());
        assert!(confined && !listeners.is_empty(), "{listeners:?}");
    }
}
