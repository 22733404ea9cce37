//! `kvferry doctor`, against real agents.

use std::fmt::Display;

use kvferry_integration::{
    Agent, AgentCommand, Geometry, Identity, Network, Node, Process, Program, Sequence, Worker,
    quote, wait_until,
};
use serde_json::Value;

use crate::assert_mentions;

const PATTERN_BYTES: u64 = 32 << 20;

/// The report, whose verdict must agree with the exit status.
fn doctor(node: &Node, wrapper: &str, args: &str) -> Value {
    let output =
        node.output(&format!("{wrapper} {} doctor --json {args}", node.program(Program::Kvferry)));
    let report: Value = serde_json::from_slice(&output.stdout)
        .unwrap_or_else(|_| panic!("no report: {}", String::from_utf8_lossy(&output.stderr)));
    assert_eq!(output.status.code(), Some((report["ok"] != true).into()), "{report:#}");
    for finding in report["findings"].as_array().unwrap() {
        assert_eq!(finding["remedy"].is_null(), finding["level"] == "ok", "{finding}");
    }
    report
}

fn peer_args(local: &Agent, peer: impl Display) -> String {
    format!("--socket {} --peer {peer}", quote(&local.command.socket))
}

fn probe(local: &Agent, peer: impl Display) -> Value {
    doctor(local.node(), "", &peer_args(local, peer))
}

#[track_caller]
fn assert_finds(report: &Value, check: &str, level: &str, words: &str) {
    let findings = report["findings"].as_array().unwrap();
    let finding = findings.iter().find(|finding| finding["check"] == check).expect(check);
    assert_eq!(finding["level"], level, "{finding}");
    assert_mentions(finding["detail"].as_str().unwrap(), words);
}

#[track_caller]
fn assert_no_transfer(report: &Value, words: &str) {
    assert_finds(report, "peer", "failure", words);
    assert!(report["ok"] == false && report["peer"].is_null(), "{report:#}");
}

fn cluster<const N: usize>(transports: [&str; N]) -> [Agent; N] {
    let (network, identity) = (Network::create(), Identity::create());
    transports.map(|transport| Agent::start(&network.add_node(), &identity, transport))
}

fn wait_freed(agent: &Agent) {
    agent.wait_status("the probe's end", |now| now.is_idle() && now.workers + now.ring_bytes == 0);
}

fn a_probe_crosses_the_network_and_leaves_nothing_behind(transport: &str) {
    let [local, peer] = cluster([transport; 2]);
    let before = peer.usage().private_bytes;
    for _ in 0..2 {
        let report = probe(&local, peer.address);
        assert_finds(&report, "peer", "ok", &format!("GB/s over {transport}"));
        let moved = &report["peer"];
        assert!(moved["verified"] == true && moved["transport"] == transport, "{moved}");
        assert_eq!(moved["bytes"], PATTERN_BYTES);
    }
    [&local, &peer].into_iter().for_each(wait_freed);
    assert_eq!(peer.status().bytes_sent, 4 * PATTERN_BYTES);
    let on_the_wire = local.node().run("cat /sys/class/net/eth0/statistics/rx_bytes");
    assert!(on_the_wire.parse::<u64>().unwrap() > 4 * PATTERN_BYTES);
    wait_until("the pattern being freed", || peer.usage().private_bytes < before + PATTERN_BYTES);
}

#[test]
fn a_probe_crosses_the_network_over_tcp() {
    a_probe_crosses_the_network_and_leaves_nothing_behind("tcp");
}

#[test]
fn a_probe_crosses_the_network_over_quic() {
    a_probe_crosses_the_network_and_leaves_nothing_behind("quic");
}

#[test]
fn probes_of_one_peer_take_turns() {
    let [peer, first, second] = cluster(["quic"; 3]);
    std::thread::scope(|scope| {
        for local in [&first, &first, &second] {
            scope.spawn(|| assert_finds(&probe(local, peer.address), "peer", "ok", "verified"));
        }
    });
    wait_freed(&peer);
}

#[test]
fn a_probe_whose_doctor_dies_ends_with_its_lease() {
    let [local, peer] = cluster(["quic"; 2]);
    peer.node().run("tc qdisc add dev eth0 root tbf rate 32mbit burst 128k latency 50ms");
    let (kvferry, args) = (local.node().program(Program::Kvferry), peer_args(&local, peer.address));
    let doctor = Process::start(local.node(), "doctor", &format!("{kvferry} doctor {args}"));
    peer.wait_status("the probe's first bytes", |now| now.offers == 2 && now.bytes_sent > 0);
    doctor.kill();
    [&local, &peer].into_iter().for_each(wait_freed);
}

#[test]
fn a_probe_of_the_local_agent_says_that_it_crossed_no_network() {
    let [agent] = cluster(["quic"]);
    let report = probe(&agent, agent.address);
    assert_finds(&report, "peer", "warning", "crossed no network");
    assert_eq!(report["peer"]["path"], "local");
}

#[test]
fn an_absent_foreign_or_mismatched_peer_is_named_and_offers_nothing() {
    let (network, identity) = (Network::create(), Identity::create());
    let local = Agent::start(&network.add_node(), &identity, "quic");
    let foreign = Agent::start(&network.add_node(), &Identity::create(), "quic");
    let mismatched = Agent::start(foreign.node(), &identity, "tcp");
    assert_no_transfer(&probe(&local, foreign.address), "certificate");
    assert_no_transfer(&probe(&local, mismatched.address), "no transport in common");
    assert_no_transfer(&probe(&local, format!("{}:1", foreign.node().ip())), "has not answered");
    for agent in [&foreign, &mismatched] {
        assert_eq!((agent.status().workers, agent.status().offers), (0, 0));
    }
}

#[test]
fn a_blocked_data_path_is_told_apart_from_an_absent_peer() {
    let [local, peer] = cluster(["tcp"; 2]);
    peer.node().run("ip rule add ipproto tcp unreachable");
    let report = probe(&local, peer.address);
    assert_no_transfer(&report, "no transfer");
    assert_mentions(&report["findings"].to_string(), "their data path is down");
}

#[test]
fn a_draining_peer_refuses_a_probe() {
    let [local, peer] = cluster(["quic"; 2]);
    let pool = Worker::start(&peer).register(&Geometry::default());
    let _keeps_it_draining = pool.fill_and_offer(&Sequence::new(1, [0], 16));
    peer.terminate();
    peer.wait_status("the drain", |now| now.draining);
    assert_no_transfer(&probe(&local, peer.address), "shutting down");
}

#[test]
fn a_probe_obeys_the_dial_policy() {
    let (network, identity) = (Network::create(), Identity::create());
    let local = AgentCommand::new(&network.add_node(), &identity, "quic");
    let local = local.args("--allow-peers 10.77.0.128/25").start();
    let peer = Agent::start(&network.add_node(), &identity, "quic");
    assert_no_transfer(&probe(&local, peer.address), "outside --allow-peers");
    assert_eq!(peer.status().peers, 0);
}

#[test]
fn a_peer_that_advertises_the_wrong_address_fails_and_the_address_is_named() {
    let (network, identity) = (Network::create(), Identity::create());
    let local = Agent::start(&network.add_node(), &identity, "quic");
    let mut peer = AgentCommand::new(&network.add_node(), &identity, "quic");
    peer.listen.set_port(7470);
    let peer = peer.args("--advertise 10.77.0.2:7471").start();
    assert_no_transfer(&probe(&local, peer.command.listen), "10.77.0.2:7471 has not answered");
}

#[test]
fn with_no_agent_the_node_is_still_checked_and_only_a_probe_fails() {
    let node = Network::create().add_node();
    let dir = node.new_dir();
    let (no_nixl, args) = (format!("KVFERRY_NIXL_DIR={dir}"), format!("--socket {dir}/none.sock"));
    let report = doctor(&node, "", &args);
    assert_finds(&report, "agent", "warning", "no agent answers");
    assert_finds(&report, "nixl", "ok", "libnixl_capi");
    assert_mentions(&doctor(&node, &no_nixl, &args)["findings"][0].to_string(), "Install NIXL");
    let report = doctor(&node, "", &format!("{args} --peer {}:7470", node.ip()));
    assert_finds(&report, "agent", "failure", "no agent answers");
}

#[test]
fn a_certificate_near_its_end_is_a_warning_and_broken_files_a_failure() {
    let identity = Identity::create().issue("--valid-for 2d");
    let agent = Agent::start(&Node::loopback(), &identity, "quic");
    let AgentCommand { node, socket, identity: dir, .. } = &agent.command;
    let args = format!("--socket {socket} --identity {dir}");
    assert_finds(&doctor(node, "", &args), "identity", "warning", "expires soon");

    node.write(&format!("{dir}/tls.key"), &Identity::create().read("tls.key"));
    let report = doctor(node, "", &args);
    assert_finds(&report, "identity", "failure", "tls.key");
    assert_finds(&report, "certificate", "warning", "expires soon");
    assert_finds(&report, "agent", "note", "no other machine can reach it");
}
