//! The port that `--metrics` opens.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use kvferry_integration::{
    Agent, AgentCommand, Geometry, Identity, Network, OfferArgs, Pool, PullArgs, Sequence, Worker,
    wait_for, wait_until,
};
use serde_json::Value;

use crate::{assert_mentions, read};

const METRICS: &str = "127.0.0.1:9470";

struct Pair {
    source: Pool,
    sink: Pool,
    prefill: Agent,
    decode: Agent,
}

impl Pair {
    fn new(transport: &str) -> Self {
        Self::with(transport, "")
    }

    fn with(transport: &str, args: &str) -> Self {
        let (network, identity) = (Network::create(), Identity::create());
        let [prefill, decode] = [(); 2].map(|()| {
            let agent = AgentCommand::new(&network.add_node(), &identity, transport);
            agent.args(&format!("--metrics {METRICS} {args}")).start()
        });
        let register = |agent| Worker::start(agent).register(&Geometry::default());
        Self { source: register(&prefill), sink: register(&decode), prefill, decode }
    }

    /// Moves the whole pool, and returns its bytes.
    fn transfer(&self) -> f64 {
        let sequence = Sequence::new(1, 0..64, 1024);
        let offer = self.source.fill_and_offer(&sequence);
        let pulled = self.sink.pull([&offer.ticket], &sequence).wait().unwrap();
        assert_eq!(offer.wait(), "released");
        pulled.bytes as f64
    }

    /// Leaves both agents with every metric.
    fn exercised() -> Self {
        let pair = Self::new("tcp");
        pair.transfer();
        let sequence = Sequence::new(2, [0], 16);
        let offer = pair.source.fill_and_offer(&sequence);
        offer.revoke();
        pair.sink.pull([&offer.ticket], &sequence).wait().unwrap_err();
        pair
    }
}

/// The status code, and the body.
fn get(agent: &Agent, options: &str, path: &str) -> (u16, String) {
    let curl =
        format!("curl -s --noproxy '*' -w '%{{http_code}}' {options} http://{METRICS}{path}");
    let output = String::from_utf8(agent.node().output(&curl).stdout).unwrap();
    let (body, code) = output.split_at(output.len() - 3);
    (code.parse().unwrap(), body.into())
}

/// Each series, with its labels as written and without `kvferry_`.
fn scrape(agent: &Agent) -> BTreeMap<String, f64> {
    let (_, text) = get(agent, "", "/metrics");
    let samples = text.lines().filter_map(|line| line.strip_prefix("kvferry_")?.rsplit_once(' '));
    samples.map(|(series, value)| (series.into(), value.parse().unwrap())).collect()
}

#[track_caller]
fn wait_value(agent: &Agent, series: &str, expected: f64) {
    wait_for(series, || match scrape(agent).get(series) {
        Some(&value) if value == expected => Ok(()),
        other => Err(other.copied()),
    });
}

fn bytes_and_rates_agree_with_the_workers_and_the_kernel(transport: &str) {
    let pair = Pair::new(transport);
    let sent = format!("sent_bytes_total{{peer=\"{}\"}}", pair.decode.address);
    let received = format!("received_bytes_total{{peer=\"{}\"}}", pair.prefill.address);
    let first = pair.transfer();
    wait_value(&pair.decode, &received, first);
    let kernel = || -> f64 {
        pair.decode.node().run("cat /sys/class/net/eth0/statistics/rx_bytes").parse().unwrap()
    };

    // At 10 MB/s the link decides how long pulls take, so their time has a floor that the agent does not know.
    pair.prefill.node().run("tc qdisc add dev eth0 root tbf rate 80mbit burst 128k latency 2s");
    let (before, on_the_wire, began) = (scrape(&pair.decode), kernel(), Instant::now());
    let moved: f64 = (0..3).map(|_| pair.transfer()).sum();
    let (wall, on_the_wire) = (began.elapsed().as_secs_f64(), kernel() - on_the_wire);

    wait_value(&pair.prefill, &sent, first + moved);
    wait_value(&pair.decode, &received, first + moved);
    wait_value(&pair.decode, "pull_seconds_count", 4.0);
    assert!((1.0..1.1).contains(&(on_the_wire / moved)), "{on_the_wire} for {moved} bytes");
    let after = scrape(&pair.decode);
    for series in ["pull_seconds_sum", "stage_seconds_sum{stage=\"leg\"}"] {
        let rate = moved / (after[series] - before[series]);
        assert!((moved / wall..10.5e6).contains(&rate), "{series} gives {rate} B/s in {wall} s");
    }
    let slots = after["stage_seconds_count{stage=\"scatter\"}"];
    assert!(slots >= 4.0);
    wait_value(&pair.prefill, "stage_seconds_count{stage=\"gather\"}", slots);
    wait_value(&pair.prefill, "stage_seconds_count{stage=\"wire\"}", slots);
}

#[test]
fn bytes_and_rates_agree_with_an_outside_count_over_tcp() {
    bytes_and_rates_agree_with_the_workers_and_the_kernel("tcp");
}

#[test]
fn bytes_and_rates_agree_with_an_outside_count_over_quic() {
    bytes_and_rates_agree_with_the_workers_and_the_kernel("quic");
}

#[test]
fn bytes_are_counted_for_the_transport_that_carried_them_and_for_no_other() {
    for transport in ["tls", "plain", "quic", "tcp"] {
        let pair = Pair::new(transport);
        let bytes = pair.transfer() + pair.transfer();
        for (agent, peer, direction) in
            [(&pair.prefill, &pair.decode, "sent"), (&pair.decode, &pair.prefill, "received")]
        {
            let labels = format!("transport=\"{transport}\",direction=\"{direction}\"");
            wait_value(agent, &format!("transport_bytes_total{{{labels}}}"), bytes);
            let of_peer = format!("{direction}_bytes_total{{peer=\"{}\"}}", peer.address);
            wait_value(agent, &of_peer, bytes);
            let all = scrape(agent).into_iter().filter(|it| it.0.starts_with("transport_bytes"));
            assert_eq!(all.map(|(_, count)| count).sum::<f64>(), bytes, "over {transport}");
        }
        wait_value(&pair.decode, "pulls_total{outcome=\"ok\"}", 2.0);
    }
}

#[test]
fn every_ending_is_counted_once_including_those_that_only_the_library_sees() {
    let pair = Pair::exercised();
    let Pair { source, sink, prefill, decode } = &pair;
    let never_ready = OfferArgs { streamed: true, ..OfferArgs::default() };
    let sequence = Sequence::new(3, [1, 2, 3], 48);
    let offer = source.offer_with(&sequence, never_ready).unwrap();
    wait_value(prefill, "held_blocks", 3.0);
    let hasty = PullArgs { timeout: Some(Duration::from_millis(50)), ..PullArgs::default() };
    sink.pull_with([&offer.ticket], &sequence.blocks, hasty).unwrap().wait().unwrap_err();
    sink.pull([&offer.ticket], &sequence).cancel();

    for outcome in ["ok", "revoked", "timed_out", "cancelled"] {
        wait_value(decode, &format!("pulls_total{{outcome=\"{outcome}\"}}"), 1.0);
    }
    let pulls = scrape(decode).into_iter().filter(|(series, _)| series.starts_with("pulls_total"));
    assert_eq!(pulls.map(|(_, count)| count).sum::<f64>(), 4.0);
    wait_value(prefill, "offers_total{outcome=\"released\"}", 2.0);
    wait_value(prefill, "offers_total{outcome=\"revoked\"}", 1.0);
    wait_value(prefill, "held_blocks", 0.0);
    let refused = format!("errors_total{{peer=\"{}\",kind=\"revoked\"}}", prefill.address);
    wait_value(decode, &refused, 1.0);
    assert!(!get(prefill, "", "/metrics").1.contains(&offer.ticket));
}

#[test]
fn a_slot_that_is_damaged_in_the_ring_fails_its_pull_and_is_counted() {
    let Pair { source, sink, decode, .. } = &Pair::with("quic", "--silence 60s");
    let sequence = Sequence::new(1, 0..8, 128);
    source.fill(&sequence);
    let streamed = OfferArgs { streamed: true, ..OfferArgs::default() };
    let offer = source.offer_with(&sequence, streamed).unwrap();
    let pull = sink.pull([&offer.ticket], &sequence);
    offer.advance(None, Some(1));
    pull.wait_layers(1).unwrap();
    sink.worker.freeze();
    let before = decode.status().bytes_received;
    offer.advance(None, None);
    decode.wait_status("a slot that waits for its worker", |now| now.bytes_received > before);
    decode.node().run(&format!(
        "for file in $(find /proc/{}/fd -lname '/memfd:*'); do \
         head -c $(stat -Lc %s $file) /dev/zero 1<>$file; done",
        decode.pid()
    ));
    sink.worker.thaw();
    assert_eq!(pull.wait().unwrap_err().kind(), kvferry::ErrorKind::Corrupt);
    wait_value(decode, "pulls_total{outcome=\"corrupt\"}", 1.0);
}

#[test]
fn a_draining_agent_is_healthy_but_not_ready() {
    let Pair { source, prefill, .. } = &Pair::new("quic");
    let codes = || ["/healthz", "/readyz"].map(|path| get(prefill, "", path).0);
    assert_eq!(codes(), [200, 200]);
    let offer = source.fill_and_offer(&Sequence::new(1, [0], 16));
    prefill.terminate();
    wait_until("the drain", || codes() == [200, 503]);
    wait_value(prefill, "draining", 1.0);
    offer.revoke();
    assert!(prefill.wait_for_exit().success());
}

#[test]
fn the_port_opens_only_when_asked_for_and_one_in_use_stops_the_agent() {
    let (node, identity) = (Network::create().add_node(), Identity::create());
    let _quiet = Agent::start(&node, &identity, "quic");
    assert_eq!(node.run("ss -Hltn"), "");
    let asked = || AgentCommand::new(&node, &identity, "quic").args("--metrics 127.0.0.1:9470");
    let _first = asked().start();
    assert_mentions(&asked().refusal(), "cannot serve metrics on 127.0.0.1:9470");
}

#[test]
fn bad_requests_disturb_neither_transfers_nor_other_clients() {
    let pair = Pair::new("quic");
    assert_eq!(get(&pair.decode, "", "/").0, 404);
    assert_eq!(get(&pair.decode, "-d x", "/metrics").0, 405);
    for length in ["100000", "9000000000000000000"] {
        get(&pair.decode, &format!("-m 0.5 -H 'Content-Length: {length}'"), "/metrics");
    }
    pair.transfer();
    assert_eq!(get(&pair.decode, "", "/healthz?verbose"), (200, "ok\n".into()));
}

#[test]
fn the_certificates_expiry_follows_a_renewal() {
    let (node, cluster) = (Network::create().add_node(), Identity::create());
    let agent = AgentCommand::new(&node, &cluster.issue("--valid-for 2d"), "quic");
    let agent = agent.args(&format!("--metrics {METRICS}")).start();
    let days_left = || {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64();
        ((scrape(&agent)["certificate_expiry_timestamp_seconds"] - now) / 86_400.0).round()
    };
    assert_eq!(days_left(), 2.0);
    cluster.issue("--valid-for 90d").install(&node, &agent.command.identity);
    wait_until("the new expiry", || days_left() == 90.0);
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

fn dashboard_queries() -> Vec<String> {
    let dashboard: Value = serde_json::from_str(&read("deploy/grafana.json")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let targets = panels.flat_map(|panel| panel["targets"].as_array().unwrap());
    targets.map(|target| target["expr"].as_str().unwrap().into()).collect()
}

#[test]
fn the_dashboard_and_the_manual_name_the_real_metrics_and_labels() {
    let pair = Pair::exercised();
    let series: Vec<_> = scrape(&pair.decode).into_keys().collect();
    let sample = |name| series.iter().find(|series| words(series).next() == Some(name));
    let queries = dashboard_queries();
    assert!(queries.len() > 10);
    // The connector's tests cover the panels that show vLLM's metrics.
    for query in queries.iter().filter(|query| !query.contains("vllm:")) {
        let name = words(query).find_map(|word| word.strip_prefix("kvferry_")).unwrap();
        let sample = sample(name).unwrap_or_else(|| panic!("no metric for {query}"));
        let by = query.split_once("by (").and_then(|(_, rest)| rest.split_once(')'));
        for label in words(by.unwrap_or_default().0).filter(|label| *label != "instance") {
            assert_mentions(sample, &format!("{label}=\""));
        }
    }

    let (text, manual) = (get(&pair.decode, "", "/metrics").1, read("docs/operating.md"));
    let served = text.lines().filter_map(|line| words(line.strip_prefix("# TYPE ")?).next());
    let rows = manual.lines().filter(|line| line.starts_with("| `kvferry_"));
    let listed = rows.flat_map(words).filter(|word| word.starts_with("kvferry_"));
    assert_eq!(served.collect::<BTreeSet<_>>(), listed.collect());
}

#[test]
#[ignore = "needs promtool"]
fn promtool_accepts_the_metrics_and_the_dashboards_queries() {
    let pair = Pair::exercised();
    let (node, dir) = (pair.decode.node(), pair.decode.node().new_dir());
    for agent in [&pair.prefill, &pair.decode] {
        let (code, text) = get(agent, "", "/metrics");
        assert!(code == 200 && text.contains("kvferry_errors_total{"));
        node.write(&format!("{dir}/metrics"), text.as_bytes());
        node.run(&format!("promtool check metrics < {dir}/metrics"));
    }
    let rules = dashboard_queries().into_iter().enumerate().map(|(index, query)| {
        let query = query.replace("$__rate_interval", "1m");
        serde_json::json!({"record": format!("query:{index}"), "expr": query})
    });
    let rules = serde_json::json!({"groups": [{"name": "all", "rules": rules.collect::<Value>()}]});
    node.write(&format!("{dir}/rules"), rules.to_string().as_bytes());
    node.run(&format!("promtool check rules {dir}/rules"));
}
