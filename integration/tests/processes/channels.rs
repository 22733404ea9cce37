//! What is particular to `tls` and `plain`, where the workers move the bytes themselves.

use std::time::{Duration, Instant};

use kvferry::ErrorKind::*;
use kvferry_integration::{Agent, AgentCommand, Geometry, OfferArgs, Sequence, Worker, wait_for};

use crate::fixture::{FOREVER, Pair, assert_fails, assert_mentions, sequences, transfer};

over!([tls, plain]:
    bytes_flow_while_both_agents_are_frozen,
    long_runs_cross_several_connections,
    a_full_socket_delays_neither_revoke_nor_cancel,
    a_broken_connection_fails_its_pull_and_the_next_one_works,
    strangers_on_the_tcp_port_disturb_no_transfer,
);

fn bytes_flow_while_both_agents_are_frozen(route: &'static str) {
    let pair = Pair::new(route);
    pair.assert_serves();
    let (sent, received) = sequences(&pair.source, &pair.sink, 1000);
    pair.sink.write_canaries(&received.blocks);
    let offer = pair.source.fill_and_offer(&sent);
    pair.agents.iter().for_each(|agent| agent.freeze());
    assert_eq!(pair.sink.pull([&offer.ticket], &received).wait().unwrap().transport, route);
    pair.agents.iter().for_each(|agent| agent.thaw());
    pair.sink.assert_holds(&received);
    assert_eq!(offer.wait(), "released");
}

/// The rows of `ss` for the connections that prefill has accepted.
fn connections(pair: &Pair, flags: &str) -> String {
    let port = pair.prefill().address.port();
    pair.prefill().node().run(&format!("ss -tnH {flags} state established 'sport = :{port}'"))
}

fn long_runs_cross_several_connections(route: &'static str) {
    let geometry = Geometry { block_tokens: 256, dim: 128, blocks: 12, ..Geometry::default() };
    let pair = Pair::with(route, &geometry, |agent| agent.args("--connections 3"));
    for tokens in [1, 255, 257, 3000] {
        transfer(&pair.source, &pair.sink, tokens);
    }
    let (sent, received) = sequences(&pair.source, &pair.sink, 3000);
    pair.sink.write_canaries(&(0..12).collect::<Vec<_>>());
    let (offer, wanted) = (pair.source.fill_and_offer(&sent), received.part(300..2811));
    pair.sink.pull([&offer.ticket], &wanted).wait().unwrap();
    pair.sink.assert_holds_only(&wanted);

    let table = connections(&pair, "--info");
    let sent = table.split_whitespace().filter_map(|word| word.strip_prefix("bytes_acked:"));
    let busy = sent.filter(|bytes| bytes.parse::<u64>().unwrap() > 1 << 20);
    assert_eq!(busy.count(), 3, "{table}");
}

#[test]
fn over_plain_only_long_runs_go_between_blocks_and_socket_with_no_buffer() {
    let pair = Pair::new("plain");
    for (block_tokens, in_place) in [(256, true), (4, false)] {
        let geometry =
            Geometry { block_tokens, dim: 128, blocks: 1024 / block_tokens, ..Geometry::default() };
        let [source, sink] = [pair.prefill(), pair.decode()].map(|agent| {
            let wrapper = "env KVFERRY_TEST_WORKER_LOG=kvferry::client::state::wires=trace";
            let worker = Worker::connect(agent.node(), &agent.command.socket, wrapper);
            worker.unwrap().register(&geometry)
        });
        transfer(&source, &sink, 1024);
        for pool in [source, sink] {
            assert_eq!(pool.worker.log().contains("moving a frame in place"), in_place);
        }
    }
}

fn a_full_socket_delays_neither_revoke_nor_cancel(route: &'static str) {
    let pair = Pair::with(route, &Geometry { blocks: 256, ..Geometry::default() }, |agent| {
        agent.node.run("echo 4096 65536 262144 | tee /proc/sys/net/ipv4/tcp_[rw]mem");
        agent
    });
    let (sent, received) = sequences(&pair.source, &pair.sink, 4096);
    pair.source.fill(&sent);
    let stall = || {
        let args = OfferArgs { streamed: true, lease: Some(FOREVER), ..OfferArgs::default() };
        let offer = pair.source.offer_with(&sent, args).unwrap();
        let pull = pair.sink.pull([&offer.ticket], &received);
        offer.advance(None, Some(1));
        pull.wait_layers(1).unwrap();
        pair.sink.worker.freeze();
        offer.advance(None, None);
        wait_for("the socket filling", || {
            let table = connections(&pair, "");
            let queued = table.lines().any(|row| row.split_whitespace().nth(1) != Some("0"));
            if queued { Ok(()) } else { Err(table) }
        });
        (offer, pull)
    };

    let (offer, pull) = stall();
    pair.source.worker.freeze();
    pair.sink.worker.thaw();
    pull.cancel();
    assert_fails(pull.wait(), Cancelled, "cancelled");
    pair.sink.write_canaries(&received.blocks);
    pair.source.worker.thaw();
    assert_eq!(offer.wait(), "released");
    pair.wait_idle();
    pair.sink.assert_untouched();

    let (offer, pull) = stall();
    offer.revoke();
    pair.sink.worker.thaw();
    // Had the revoke waited for the socket, the frozen worker would have been given up first.
    assert_fails(pull.wait(), Revoked, "revoked");
    pair.assert_serves();
}

fn a_broken_connection_fails_its_pull_and_the_next_one_works(route: &'static str) {
    let pair = Pair::new(route);
    let halfway = pair.halfway();
    let node = pair.prefill().node();
    node.run("ip rule add ipproto tcp blackhole");
    halfway.offer.advance(None, None);
    assert_fails(halfway.pull.wait(), Transport, "connection");
    node.run("ip rule del ipproto tcp blackhole");
    wait_for("a retry", || pair.sink.pull([&halfway.offer.ticket], &halfway.received).wait());
    pair.sink.assert_holds(&halfway.received);
    pair.wait_idle();
}

fn strangers_on_the_tcp_port_disturb_no_transfer(route: &'static str) {
    let pair = Pair::new(route);
    let (address, node) = (pair.prefill().address, pair.decode().node());
    let port = format!("/dev/tcp/{}/{}", address.ip(), address.port());
    pair.under_load(|| {
        let flood = node.output(&format!("timeout 20 bash -c 'cat /dev/zero > {port}'"));
        let silence = node.output(&format!("timeout 20 bash -c 'cat < {port}'"));
        assert_eq!((flood.status.success(), silence.status.success()), (false, true));
        assert_ne!(flood.status.code(), Some(124), "the flood was read to the end");
    });
    pair.prefill().wait_for_log("refused a TCP caller");
}

#[test]
fn where_a_firewall_drops_tcp_auto_pulls_over_quic_and_says_why() {
    let pair = Pair::new("auto");
    pair.prefill().node().run("ip rule add ipproto tcp blackhole");
    let (sent, received) = sequences(&pair.source, &pair.sink, 100);
    pair.sink.write_canaries(&received.blocks);
    let offer = pair.source.fill_and_offer(&sent);
    let began = Instant::now();
    assert_eq!(pair.sink.pull([&offer.ticket], &received).wait().unwrap().transport, "quic");
    assert!(began.elapsed() < Duration::from_secs(3));
    pair.sink.assert_holds(&received);
    let peer = &pair.decode().status().rest["peer_details"][0];
    assert_eq!(
        (&peer["transport"], &peer["stepped_down"]["from"]),
        (&"quic".into(), &"tls".into())
    );
    assert_mentions(peer["stepped_down"]["why"].as_str().unwrap(), "TCP");
}

#[test]
fn a_cluster_changes_its_transport_one_agent_at_a_time() {
    let mut pair = Pair::new("quic");
    let steps = [
        (0, "plain,quic", "quic"),
        (1, "plain,quic", "plain"),
        (0, "plain", "plain"),
        (1, "plain", "plain"),
    ];
    for (side, transports, expected) in steps {
        let agent: &mut Agent = &mut pair.agents[side];
        agent.terminate();
        agent.wait_for_exit();
        let args = format!("--transport {transports}");
        *agent = AgentCommand { args, ..agent.command.clone() }.start();
        agent.wait_status("the worker's return", |status| status.workers == 1);
        [&pair.source, &pair.sink][side].wait_registered();
        assert_eq!(transfer(&pair.source, &pair.sink, 100).transport, expected);
    }
}

#[test]
fn a_worker_closes_idle_connections_to_stay_within_its_limit() {
    let geometry = Geometry { blocks: 1, total_layers: 1, ..Geometry::default() };
    let pair = Pair::with("tls", &geometry, |agent| agent.args("--connections 8"));
    let before = pair.sink.worker.usage().descriptors;
    let sources: Vec<_> = (0..40).map(|_| pair.source.worker.register(&geometry)).collect();
    for (seed, source) in sources.iter().chain(&sources[..4]).enumerate() {
        let sequence = Sequence::new(seed as u64, [0], 16);
        let offer = source.fill_and_offer(&sequence);
        pair.sink.pull([&offer.ticket], &sequence).wait().unwrap();
        pair.sink.assert_holds(&sequence);
    }
    wait_for("256 connections", || {
        let held =
            (pair.sink.worker.usage().descriptors - before, connections(&pair, "").lines().count());
        if held == (256, 256) { Ok(()) } else { Err(held) }
    });
}

#[test]
fn a_worker_that_is_out_of_descriptors_loses_only_the_pull_that_needs_one() {
    let pair = Pair::new("tls");
    let halfway = pair.halfway();
    let (_agent, other) = pair.add_peer();
    let sink = pair.sink.worker.register(&pair.sink.geometry);
    let limit = |files| {
        let pid = pair.sink.worker.pid();
        pair.decode().node().run(&format!("prlimit --pid {pid} --nofile={files}:"))
    };
    limit(3);
    assert_fails(crate::fixture::attempt(&other, &sink), Limit, "open files");
    limit(1024);
    halfway.finish(&pair.sink);
    transfer(&other, &sink, 100);
}
