//! An agent whose log cannot be written.

use kvferry_integration::{Agent, AgentCommand, Geometry, Process, wait_until};

use crate::fixture::{Pair, assert_mentions};

over!([tls, plain, tcp, quic]:
    an_agent_whose_log_has_no_reader_serves_and_counts_the_lines,
    an_agent_whose_log_is_on_a_full_disk_serves_and_counts_the_lines,
    an_agent_whose_log_is_a_full_pipe_serves_and_stops,
);

/// Two agents that log much. `redirect` is shell words, in which `PIPE` is a named pipe of each one's own.
fn pair(route: &'static str, variables: &str, redirect: &str) -> Pair {
    Pair::with(route, &Geometry::default(), |agent| {
        let pipe = format!("{}/log", agent.identity);
        agent.node.run(&format!("mkfifo {pipe}"));
        let wrapper = format!("env RUST_LOG=kvferry=debug {variables}");
        let redirect = redirect.replace("PIPE", &pipe);
        AgentCommand { wrapper, ..agent }.args(&format!("--metrics 127.0.0.1:9470 {redirect}"))
    })
}

fn dropped_lines(agent: &Agent) -> u64 {
    let metrics = agent.node().run("curl -sf --noproxy '*' http://127.0.0.1:9470/metrics");
    let value = |line: &str| line.strip_prefix("kvferry_log_dropped_lines_total ")?.parse().ok();
    metrics.lines().find_map(value).unwrap()
}

/// Writes to the pipe until it takes no further byte.
fn fill_pipe(agent: &Agent) {
    let dd = format!("dd if=/dev/zero of={}/log oflag=nonblock", agent.command.identity);
    for size in [4096, 1] {
        let output = agent.node().output(&format!("LC_ALL=C {dd} bs={size}"));
        assert_mentions(&String::from_utf8_lossy(&output.stderr), "temporarily unavailable");
    }
}

fn assert_serves_and_counts(pair: &Pair) {
    let before = dropped_lines(pair.decode());
    pair.assert_serves();
    wait_until("more dropped lines", || dropped_lines(pair.decode()) > before);
    assert_stops(pair);
}

fn assert_stops(pair: &Pair) {
    pair.agents.iter().for_each(|agent| agent.terminate());
    pair.agents.iter().for_each(|agent| assert!(agent.wait_for_exit().success()));
}

fn an_agent_whose_log_has_no_reader_serves_and_counts_the_lines(route: &'static str) {
    assert_serves_and_counts(&pair(route, "", "3<>PIPE 2>PIPE 3<&-"));
}

fn an_agent_whose_log_is_on_a_full_disk_serves_and_counts_the_lines(route: &'static str) {
    assert_serves_and_counts(&pair(route, "", "2>/dev/full"));
}

/// UCX writes its own lines, from the thread that moves the bytes.
fn an_agent_whose_log_is_a_full_pipe_serves_and_stops(route: &'static str) {
    let pair = pair(route, "UCX_LOG_LEVEL=debug", "3<>PIPE 2>PIPE");
    pair.agents.iter().for_each(fill_pipe);
    pair.assert_serves();
    assert_stops(&pair);
}

#[test]
fn a_log_that_is_read_again_says_how_many_lines_it_has_dropped() {
    let pair = pair("quic", "", "3<>PIPE 2>PIPE 3<&- --log-format json");
    let agent = pair.decode();
    wait_until("a dropped line", || dropped_lines(agent) > 0);
    let reader = format!("sh -c 'echo open >&2; exec cat >&2' < {}/log", agent.command.identity);
    let reader = Process::start(agent.node(), "the log's reader", &reader);
    reader.wait_for_log("open");
    pair.assert_serves();
    reader.wait_for_log("lines were dropped");
    assert_mentions(&reader.log(), &format!("\"lines\":{}", dropped_lines(agent)));
    assert_stops(&pair);
    reader.wait_for_exit();
}
