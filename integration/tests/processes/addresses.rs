//! Addresses that are set wrongly, or are of two families. Each error must name what to change.

use std::net::SocketAddr;

use kvferry::ErrorKind::*;
use kvferry_integration::{Agent, AgentCommand, Geometry, Identity, Network, Node, Pool, Worker};

use crate::fixture::{Pair, assert_fails, attempt, transfer};

over!([tls, plain, tcp, quic]:
    two_nodes_with_one_address_are_told_to_change_it,
    an_ipv4_mapped_address_is_dialled_as_ipv4,
);

over!([tls, quic]: the_other_family_is_refused_by_name_and_the_remedy_works);

fn start(node: &Node, identity: &Identity, route: &str, listen: &str, args: &str) -> (Pool, Agent) {
    let command = AgentCommand::new(node, identity, route).args(args);
    let agent = AgentCommand { listen: listen.parse().unwrap(), ..command }.start();
    (Worker::start(&agent).register(&Geometry::default()), agent)
}

fn two_nodes_with_one_address_are_told_to_change_it(route: &'static str) {
    let listen = "127.0.0.1:7470".parse().unwrap();
    let pair = Pair::with(route, &Geometry::default(), |agent| AgentCommand { listen, ..agent });
    for words in ["own address, 127.0.0.1:7470", "--listen or --advertise"] {
        assert_fails(attempt(&pair.source, &pair.sink), SourceLost, words);
    }
}

fn an_ipv4_mapped_address_is_dialled_as_ipv4(route: &'static str) {
    let pair = Pair::with(route, &Geometry::default(), |agent| {
        let advertise = format!("--advertise ::ffff:{}", agent.node.ip());
        agent.args(&advertise)
    });
    assert!(pair.prefill().address.is_ipv6());
    pair.assert_serves();
}

fn the_other_family_is_refused_by_name_and_the_remedy_works(route: &'static str) {
    let (network, identity) = (Network::create(), Identity::create());
    let [a, b] = [(); 2].map(|()| network.add_node());
    let [ipv6, _] = [&a, &b].map(|node| SocketAddr::new(network.add_ipv6(node), 0));
    let six = start(&a, &identity, route, &ipv6.to_string(), "");
    let four = start(&a, &identity, route, &format!("{}:0", a.ip()), "");
    for ((source, agent), (sink, _), family) in [(&six, &four, "IPv6"), (&four, &six, "IPv4")] {
        let words = format!("the agent at {} has an {family} address", agent.address);
        assert_fails(attempt(source, sink), PeerRefused, &words);
        assert_fails(attempt(source, sink), PeerRefused, "--listen [::]:PORT");
    }

    let both = start(&b, &identity, route, "[::]:0", &format!("--advertise {}", b.ip()));
    transfer(&six.0, &both.0, 100);
    transfer(&four.0, &both.0, 100);
}

#[test]
fn a_loopback_address_or_a_missing_route_is_blamed_and_not_the_peer() {
    let (network, identity) = (Network::create(), Identity::create());
    let [a, b, c] = [(); 3].map(|()| network.add_node());
    let on = |node: &Node| start(node, &identity, "quic", &format!("{}:0", node.ip()), "");
    let (hidden, public, lost) = (start(&a, &identity, "quic", "127.0.0.1:0", ""), on(&b), on(&c));
    c.run("ip route flush dev eth0");
    let offering = public.0.worker.register(&Geometry::default());
    let second = public.0.worker.register(&Geometry::default());
    let pulling = hidden.0.worker.register(&Geometry::default());
    std::thread::scope(|scope| {
        for (source, sink, words) in [
            (&hidden.0, &public.0, "That is a loopback address"),
            (&offering, &pulling, "which is a loopback address; give this agent's --listen"),
            (&second, &lost.0, "check this node's routes"),
        ] {
            scope.spawn(move || assert_fails(attempt(source, sink), PeerUnavailable, words));
        }
    });
}
