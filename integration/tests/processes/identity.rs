//! Who is admitted to a cluster, and certificates that change under a running agent.

use std::time::Duration;

use kvferry::ErrorKind::*;
use kvferry_integration::{Agent, AgentCommand, Geometry, Identity, Node, Worker, wait_for};

use crate::fixture::{Pair, assert_fails, assert_mentions, attempt, transfer};

over!([tls, plain, tcp, quic]: an_agent_of_another_cluster_is_refused_both_ways);

fn an_agent_of_another_cluster_is_refused_both_ways(route: &'static str) {
    let pair = Pair::new(route);
    let stranger = Agent::start(&pair.network().add_node(), &Identity::create(), route);
    let pool = Worker::start(&stranger).register(&Geometry::default());
    assert_fails(attempt(&pair.source, &pool), PeerRefused, "certificate");
    assert_fails(attempt(&pool, &pair.sink), PeerRefused, "certificate");
    for agent in &pair.agents {
        let status = agent.wait_status("no peer", |status| status.is_idle() && status.peers == 0);
        assert_eq!((status.bytes_sent, status.bytes_received), (0, 0));
    }
    pair.assert_serves();
}

#[test]
fn trusting_a_cluster_does_not_make_a_stranger_a_member() {
    let pair = Pair::new("quic");
    let (node, own) = (pair.network().add_node(), Identity::create());
    let command = AgentCommand::new(&node, &own, "quic");
    let both = [own.read("ca.crt"), pair.identity.read("ca.crt")].concat();
    node.write(&format!("{}/ca.crt", command.identity), &both);
    let stranger = command.start();
    let pool = Worker::start(&stranger).register(&Geometry::default());
    assert_fails(attempt(&pair.source, &pool), PeerRefused, "certificate");
    assert_eq!(pair.prefill().status().bytes_sent, 0);
}

#[test]
fn an_agent_with_an_expired_or_mismatched_certificate_says_so_and_does_not_start() {
    let (node, cluster) = (Node::loopback(), Identity::create());
    let brief = cluster.issue("--valid-for 2s");
    for (file, other, words) in
        [("tls.key", cluster.issue(""), "tls.key"), ("ca.crt", Identity::create(), "ca.crt")]
    {
        let command = AgentCommand::new(&node, &cluster, "quic");
        node.write(&format!("{}/{file}", command.identity), &other.read(file));
        assert_mentions(&command.refusal(), words);
    }
    // Certificates count whole seconds.
    std::thread::sleep(Duration::from_secs(3));
    assert_mentions(&AgentCommand::new(&node, &brief, "quic").refusal(), "expired");
}

#[test]
fn changing_the_authority_under_load_loses_no_transfer() {
    let pair = Pair::new("quic");
    let next = Identity::create();
    let newcomer = Agent::start(&pair.network().add_node(), &next, "quic");
    let pool = Worker::start(&newcomer).register(&Geometry::default());
    assert_fails(attempt(&pair.source, &pool), PeerRefused, "certificate");
    pair.under_load(|| {
        pair.agents.iter().for_each(|agent| next.install(agent.node(), &agent.command.identity));
        wait_for("prefill's renewal", || attempt(&pair.source, &pool));
        wait_for("decode's renewal", || attempt(&pool, &pair.sink));
    });
    let (_agent, old_member) = pair.add_peer();
    assert_fails(attempt(&pair.source, &old_member), PeerRefused, "certificate");
}

#[test]
fn a_broken_renewal_is_logged_and_the_old_identity_stays_in_use() {
    let pair = Pair::new("quic");
    let prefill = pair.prefill();
    pair.under_load(|| {
        let half = &pair.identity.read("tls.crt")[..200];
        prefill.node().write(&format!("{}/tls.crt", prefill.command.identity), half);
        prefill.wait_for_log("tls.crt");
    });
    let (_agent, newcomer) = pair.add_peer();
    transfer(&pair.source, &newcomer, 100);
}
