//! What `status`, `doctor`, the log and the metrics say of cards and rails.

use kvferry_integration::{
    Agent, AgentCommand, Identity, Network, Program, Worker, quote, wait_for, wait_until,
};
use serde_json::Value;

use crate::fixture::{Pair, transfer};
use crate::rails::{CARDS, Fabric};

const METRICS: &str = "127.0.0.1:9470";

fn fabric() -> Fabric {
    let mut fabric = Fabric::new();
    for agent in &mut fabric.agents {
        agent.command = agent.command.clone().args(&format!("--metrics {METRICS}"));
        agent.restart();
    }
    let geometry = fabric.source.geometry.clone();
    [fabric.source, fabric.sink] =
        fabric.agents.each_ref().map(|agent| Worker::start(agent).register(&geometry));
    fabric
}

fn kvferry(agent: &Agent, args: &str) -> String {
    let (node, socket) = (agent.node(), quote(&agent.command.socket));
    node.run(&format!("{} {args} --socket {socket}", node.program(Program::Kvferry)))
}

/// Its lines, with one space between words.
fn status_text(agent: &Agent) -> Vec<String> {
    let line = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    kvferry(agent, "status").lines().map(line).collect()
}

#[track_caller]
fn assert_has_row(agent: &Agent, start: &str, end: &str) {
    let rows = status_text(agent);
    assert!(rows.iter().any(|row| row.starts_with(start) && row.ends_with(end)), "{rows:#?}");
}

fn metric(agent: &Agent, series: &str) -> Option<u64> {
    let text = agent.node().run(&format!("curl -sf --noproxy '*' http://{METRICS}/metrics"));
    text.lines().find_map(|line| line.strip_prefix(series)?.trim().parse().ok())
}

fn of_card(agent: &Agent, name: &str, card: &str) -> Option<u64> {
    metric(agent, &format!("kvferry_card_{name}{{card=\"{card}\"}}"))
}

fn rails(agent: &Agent, card: &str, peer: &Agent, state: &str) -> Option<u64> {
    let labels = format!("card=\"{card}\",peer=\"{}\",state=\"{state}\"", peer.address);
    metric(agent, &format!("kvferry_rails{{{labels}}}"))
}

fn doctor(agent: &Agent, args: &str) -> Value {
    serde_json::from_str(&kvferry(agent, &format!("doctor --json {args}"))).unwrap()
}

#[track_caller]
fn assert_finds(report: &Value, check: &str, level: &str, words: &str) {
    let findings = report["findings"].as_array().unwrap();
    let finding = findings.iter().find(|finding| finding["check"] == check).expect(check);
    let detail = finding["detail"].as_str().unwrap();
    assert!(finding["level"] == level && detail.contains(words), "{finding}");
}

#[test]
fn each_cards_bytes_agree_with_the_kernels_count_and_leave_out_pulls_on_one_node() {
    let fabric = fabric();
    let [prefill, decode] = &fabric.agents;
    fabric.wait_for_both_cards();
    let moved = decode.wait_idle().bytes_received;
    let neighbour = Worker::start(decode).register(&fabric.sink.geometry);
    assert_eq!(transfer(&neighbour, &fabric.sink, 1000).path, "local");

    let bytes = |agent, card, direction| {
        let labels = format!("card=\"{card}\",direction=\"{direction}\"");
        metric(agent, &format!("kvferry_card_bytes_total{{{labels}}}")).unwrap()
    };
    let received = CARDS.map(|card| bytes(decode, card, "received"));
    assert_eq!(received.iter().sum::<u64>(), moved);
    assert_eq!(CARDS.map(|card| bytes(prefill, card, "sent")), received);
    assert_eq!(CARDS.map(|card| bytes(decode, card, "sent")), [0, 0]);
    for (index, card) in CARDS.into_iter().enumerate() {
        let kernel = decode.node().run(&format!("cat /sys/class/net/{card}/statistics/rx_bytes"));
        let ratio = kernel.parse::<f64>().unwrap() / received[index] as f64;
        assert!((1.0..1.2).contains(&ratio), "{kernel} on {card}, for {received:?}");
        assert_eq!(decode.status().rest["cards"][index]["bytes_received"], received[index]);
        assert_has_row(decode, &format!("{card} up 0 B "), "MB 0");
        assert_eq!(rails(prefill, card, decode, "open"), Some(1));
        assert_eq!(rails(decode, card, prefill, "open"), Some(1));
    }
    let ring = prefill.status().rest["worker_details"][0]["rings"][0]["memory"].to_string();
    assert!(CARDS.iter().all(|card| ring.contains(card)), "{ring}");
    assert_has_row(prefill, &decode.address.to_string(), "open rail0 -> rail0, rail1 -> rail1");
    assert_has_row(decode, &prefill.address.to_string(), "open rail0 <- rail0, rail1 <- rail1");
}

#[test]
fn a_lost_card_shows_as_failed_on_both_nodes_until_it_is_back() {
    let fabric = fabric();
    let [prefill, decode] = &fabric.agents;
    fabric.wait_for_both_cards();
    fabric.set_link(1, "down");
    wait_until("a write on the lost card", || {
        transfer(&fabric.source, &fabric.sink, 1000);
        of_card(decode, "up", "rail1") == Some(0)
    });
    for agent in &fabric.agents {
        assert_eq!(CARDS.map(|card| of_card(agent, "up", card)), [Some(1), Some(0)]);
        assert_eq!(CARDS.map(|card| of_card(agent, "errors_total", card)), [Some(0), Some(1)]);
        assert_has_row(agent, "rail1 failed ", " 1");
        assert_finds(&doctor(agent, ""), "cards", "warning", "rail1: failed");
        let log = agent.log();
        let warnings = log.lines().filter(|line| line.contains("WARN") && line.contains("rail1"));
        assert_eq!(warnings.count(), 1, "{log}");
    }
    assert_has_row(prefill, &format!("{} unreachable", decode.address), "rail1 -> rail1");
    assert!(rails(prefill, "rail1", decode, "unreachable").is_some());
    assert_eq!(rails(decode, "rail1", prefill, "open"), None);

    fabric.set_link(1, "up");
    fabric.wait_for_both_cards();
    for agent in &fabric.agents {
        assert_has_row(agent, "rail1 up ", " 1");
        assert_finds(&doctor(agent, ""), "cards", "ok", "errors 1");
    }
    assert_eq!(rails(prefill, "rail1", decode, "unreachable"), None);
}

#[test]
fn doctor_finds_every_rail_of_a_peer_that_has_never_been_pulled_from() {
    let fabric = Fabric::new();
    let report = doctor(&fabric.agents[1], &format!("--peer {}", fabric.agents[0].address));
    assert_finds(&report, "rails", "ok", ": rail0 <- rail0, rail1 <- rail1");
}

#[test]
fn doctor_names_the_rails_that_bring_a_peers_bytes_and_the_card_that_gets_none() {
    let fabric = Fabric::new();
    let [prefill, decode] = &fabric.agents;
    let probe = || doctor(decode, &format!("--peer {}", prefill.address));
    fabric.set_link(0, "down");
    let report = probe();
    assert_finds(&report, "peer", "ok", "every byte verified");
    assert_finds(&report, "rails", "warning", ": rail1 <- rail1; nothing arrived on rail0");
    assert_eq!(report["peer"]["rails"].as_array().unwrap().len(), 1);
    wait_for("the end of the trials", || {
        let cards = prefill.status().rest["cards"].clone();
        (cards[0]["state"] == "unreachable" && cards[1]["state"] == "up").then_some(()).ok_or(cards)
    });

    fabric.set_link(0, "up");
    fabric.wait_for_both_cards();
    assert_finds(&probe(), "rails", "ok", ": rail0 <- rail0, rail1 <- rail1");
}

#[test]
fn doctor_says_when_a_firewall_leaves_a_peer_with_no_rails() {
    let pair = Pair::new("tcp");
    let peer = pair.prefill().address;
    pair.prefill().node().run(&format!("ip rule add ipproto tcp sport {} blackhole", peer.port()));
    let report = doctor(pair.decode(), &format!("--peer {peer}"));
    assert_finds(&report, "rails", "note", "one card, with no failover");
}

/// An agent with no NIXL, in a mount namespace in which it sees an active card and one that is down.
fn with_made_up_cards(transport: &str) -> AgentCommand {
    let node = Network::create().add_node();
    let script = "mount -t tmpfs none /sys/class; mount -t tmpfs none /dev; cd /sys/class
        mkdir -p infiniband/good/ports/1 infiniband/bad/ports/1 infiniband_verbs/uverbs0 /dev/infiniband
        echo 4: ACTIVE >infiniband/good/ports/1/state; echo 1: DOWN >infiniband/bad/ports/1/state
        echo good >infiniband_verbs/uverbs0/ibdev; touch /dev/infiniband/uverbs0; exec \"$@\"";
    let no_nixl = format!("env KVFERRY_NIXL_DIR={}", node.new_dir());
    let wrapper = format!("{no_nixl} unshare --mount sh -ec {} sh", quote(script));
    AgentCommand { wrapper, ..AgentCommand::new(&node, &Identity::create(), transport) }
}

#[test]
fn under_auto_a_card_that_is_down_and_a_missing_nixl_are_one_warning_each() {
    let agent = with_made_up_cards("auto").start();
    agent.wait_for_log("serving");
    let log = agent.log();
    for words in ["bad:1 is DOWN", "needs NIXL"] {
        let lines: Vec<_> = log.lines().filter(|line| line.contains(words)).collect();
        assert!(matches!(lines[..], [line] if line.contains("WARN")), "{log}");
    }
    assert_eq!(agent.status().transport, "tls");
    assert_has_row(&agent, "this agent has stepped down from rdma", "");
}

#[test]
fn a_named_card_that_cannot_be_used_stops_the_start_even_under_auto() {
    for (card, cause) in [("bad", "bad:1 is DOWN"), ("absent", "not on this"), ("good", "NIXL")] {
        let refusal = with_made_up_cards("auto").args(&format!("--rdma-devices {card}")).refusal();
        assert!(refusal.contains(cause), "{refusal}");
    }
}
