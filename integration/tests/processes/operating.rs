//! Starting, stopping and watching an agent.

use std::time::{Duration, Instant};

use kvferry::ErrorKind::*;
use kvferry_integration::{Agent, AgentCommand, Geometry, Identity, Node, OfferArgs, Worker};

use crate::fixture::{
    Halfway, Pair, assert_fails_with_any, assert_mentions, link_counter, sequences, transfer,
};

over!([tls, plain, tcp, quic]:
    draining_both_agents_under_load_loses_no_transfer,
    reported_bytes_and_times_agree_with_the_kernel_and_a_stopwatch,
);

#[test]
fn a_second_agent_on_a_live_socket_or_port_is_refused_and_disturbs_nothing() {
    let pair = Pair::new("quic");
    let first = &pair.prefill().command;
    pair.under_load(|| {
        let other = AgentCommand::new(&first.node, &pair.identity, "quic");
        let same_socket = AgentCommand { socket: first.socket.clone(), ..other.clone() };
        assert_mentions(&same_socket.refusal(), &first.socket);

        let same_port = AgentCommand { listen: first.listen, ..other }.refusal();
        assert_mentions(&same_port, &first.listen.to_string());
        assert_mentions(&same_port, "in use");
    });
    assert_eq!(pair.prefill().status().workers, 1);
}

#[test]
fn an_agent_replaces_a_stale_socket_but_no_other_file() {
    let node = Node::loopback();
    let mut agent = Agent::start(&node, &Identity::create(), "quic");
    let socket = agent.command.socket.clone();
    agent.kill();
    node.run(&format!("test -S {socket}"));
    assert_mentions(&agent.command.status().unwrap_err(), &socket);
    agent.restart();
    Worker::start(&agent).register(&Geometry::default());

    agent.terminate();
    assert!(agent.wait_for_exit().success());
    node.run(&format!("test ! -e {socket}"));
    node.write(&socket, b"somebody's notes");
    assert_mentions(&agent.command.refusal(), &socket);
    assert_eq!(node.run(&format!("cat {socket}")), "somebody's notes");
}

#[test]
fn a_config_file_with_windows_line_endings_works_and_an_unknown_key_gives_its_line() {
    let node = Node::loopback();
    let path = format!("{}/agent.toml", node.new_dir());
    let mut command = AgentCommand::new(&node, &Identity::create(), "quic");
    command.args = format!("--config {path}");
    node.write(&path, b"\xef\xbb\xbftransport = \"quic\"\r\nlog_format = \"json\"\r\n");
    let agent = command.clone().start();
    agent.wait_for_log("serving");
    let log = agent.log();
    drop(agent);
    for line in log.lines() {
        serde_json::from_str::<serde_json::Value>(line).expect(line);
    }

    node.write(&path, b"transport = \"quic\"\r\nlog_fromat = \"json\"\r\n");
    let refusal = command.refusal();
    assert_mentions(&refusal, "log_fromat");
    assert_mentions(&refusal, "line 2");
}

fn draining_both_agents_under_load_loses_no_transfer(route: &'static str) {
    let pair = Pair::new(route);
    let pools = |_| [&pair.source, &pair.sink].map(|pool| pool.worker.register(&pool.geometry));
    let running: Vec<_> =
        (0..3).map(pools).map(|[from, to]| (Halfway::between(&from, &to), to)).collect();
    let (sent, received) = sequences(&pair.source, &pair.sink, 1000);
    let waiting = pair.source.fill_and_offer(&sent);
    pair.prefill().wait_status("every offer", |status| status.offers == 4);

    pair.prefill().terminate();
    pair.prefill().wait_status("draining", |status| status.draining);
    // Its ticket may already be on its way through a router.
    pair.sink.pull([&waiting.ticket], &received).wait().unwrap();
    pair.sink.assert_holds_only(&received);

    pair.decode().terminate();
    pair.decode().wait_status("draining", |status| status.draining);
    for (halfway, sink) in &running {
        halfway.finish(sink);
        assert_eq!(halfway.offer.wait(), "released");
    }
    assert!(pair.agents.iter().all(|agent| agent.wait_for_exit().success()));
}

#[test]
fn a_drain_ends_at_its_deadline() {
    let pair = Pair::with("tcp", &Geometry::default(), |agent| agent.args("--drain-timeout 300ms"));
    let halfway = pair.halfway();
    pair.prefill().terminate();
    assert!(pair.prefill().wait_for_exit().code().is_some(), "the agent died of a signal");
    assert_eq!(halfway.offer.wait(), "agent_lost");
    assert_fails_with_any(halfway.pull.wait(), &[PeerUnavailable, SourceLost]);
    pair.decode().wait_idle();
}

fn reported_bytes_and_times_agree_with_the_kernel_and_a_stopwatch(route: &'static str) {
    let pair = Pair::new(route);
    let payload: u64 = [1000, 1, 333, 1024]
        .map(|tokens| transfer(&pair.source, &pair.sink, tokens).bytes)
        .iter()
        .sum();
    assert_eq!(payload, pair.sink.geometry.bytes(1000 + 1 + 333 + 1024));
    let (prefill, decode) = (pair.prefill().wait_idle(), pair.decode().wait_idle());
    assert_eq!((prefill.bytes_sent, prefill.bytes_received), (payload, 0));
    assert_eq!((decode.bytes_sent, decode.bytes_received), (0, payload));
    let on_the_wire = link_counter(pair.decode().node(), "rx_bytes");
    assert!((payload..payload + payload / 4).contains(&on_the_wire), "{on_the_wire} for {payload}");

    let outer = Instant::now();
    let halfway = pair.halfway();
    let inner = Instant::now();
    std::thread::sleep(Duration::from_millis(200));
    let at_least = inner.elapsed();
    halfway.offer.advance(None, None);
    let reported = halfway.pull.wait().unwrap().elapsed;
    assert!((at_least..outer.elapsed()).contains(&reported), "{reported:?}");
}

#[test]
fn logs_name_the_request_and_hold_no_secret() {
    let verbose = |agent| AgentCommand { wrapper: "env RUST_LOG=kvferry=trace".into(), ..agent };
    let pair = Pair::with("quic", &Geometry::default(), verbose);
    let (sent, received) = sequences(&pair.source, &pair.sink, 100);
    pair.source.fill(&sent);
    let args = OfferArgs { key: Some("a secret".into()), streamed: true, ..OfferArgs::default() };
    let offer = pair.source.offer_with(&sent, args).unwrap();
    let pull = pair.sink.pull([&offer.ticket], &received);
    let during = pair.prefill().wait_status("the pull's arrival", |status| status.legs > 0);
    offer.advance(None, None);
    pull.wait().unwrap();
    offer.wait();

    // The form is `Key(request ID)`.
    let key = format!("{:?}", kvferry::Key::new("a secret"));
    let request = key.trim_end_matches(')').rsplit(' ').next().unwrap();
    let private_key = String::from_utf8(pair.identity.read("tls.key")).unwrap();
    for agent in &pair.agents {
        agent.wait_for_log(request);
        let shown = format!("{}{during:?}", agent.log());
        assert!(!shown.contains(&offer.ticket[5..]), "{shown}");
        assert!(!shown.contains(private_key.lines().nth(1).unwrap()), "{shown}");
    }
}
