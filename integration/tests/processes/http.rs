//! Clients that misuse the `--metrics` port.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};

use kvferry_integration::{Agent, AgentCommand, Geometry, PATIENCE, Worker, wait_until};

use crate::fixture::{Pair, assert_mentions, transfer};

/// Two agents with few descriptors, and decode's port.
fn pair() -> (Pair, SocketAddr) {
    let pair = Pair::on_loopback("tls", [&Geometry::default(); 2], |agent| {
        AgentCommand { wrapper: "prlimit --nofile=256".into(), ..agent }
            .args("--metrics 127.0.0.1:0")
    });
    const LINE: &str = "metrics are at /metrics address=";
    pair.decode().wait_for_log(LINE);
    let log = pair.decode().log();
    let port = log.lines().find_map(|line| line.split_once(LINE)?.1.parse().ok());
    (pair, port.unwrap())
}

fn send(port: SocketAddr, request: &str) -> TcpStream {
    let mut stream = TcpStream::connect(port).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(request.as_bytes()).unwrap();
    stream
}

/// All that comes until the agent closes the connection.
fn response(mut stream: TcpStream) -> String {
    let mut text = Vec::new();
    if let Err(cause) = stream.read_to_end(&mut text) {
        assert_eq!(cause.kind(), ErrorKind::ConnectionReset);
    }
    String::from_utf8(text).unwrap()
}

fn assert_healthy(port: SocketAddr) {
    let stream = send(port, "GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n");
    // As `nc` does, once it has sent its input.
    let _ = stream.shutdown(Shutdown::Write);
    assert_mentions(&response(stream), " 200 ");
}

fn threads(agent: &Agent) -> usize {
    std::fs::read_dir(format!("/proc/{}/task", agent.pid())).unwrap().count()
}

#[test]
fn uploads_and_oversized_requests_are_refused_and_leave_nothing_behind() {
    let (pair, port) = pair();
    let agent = pair.decode();
    let before = (agent.usage().descriptors, threads(agent));
    for _ in 0..100 {
        let upload = "POST /metrics HTTP/1.1\r\nHost: x\r\nContent-Length: 33554432\r\n\r\n";
        drop(send(port, upload));
        assert_mentions(&response(send(port, upload)), " 405 ");
    }
    let cookie = format!("GET /metrics HTTP/1.1\r\nCookie: {}", "x".repeat(33 << 10));
    assert_mentions(&response(send(port, &cookie)), " 431 ");
    assert_mentions(&response(send(port, "\x16\x03\x01 this is not HTTP\r\n\r\n")), " 400 ");
    wait_until("the descriptors closing", || agent.usage().descriptors <= before.0);
    assert_eq!(threads(agent), before.1);
    assert_healthy(port);
}

#[test]
fn more_idle_clients_than_descriptors_starve_neither_health_checks_nor_workers() {
    let (pair, port) = pair();
    let before = pair.decode().usage().descriptors;
    let idle: Vec<_> = ["", "GET /met"].repeat(150).iter().map(|part| send(port, part)).collect();
    assert_healthy(port);
    assert!(pair.decode().usage().descriptors <= before + 65);
    transfer(&pair.source, &Worker::start(pair.decode()).register(&Geometry::default()), 100);
    // The oldest have made room for others, and the rest run out of time.
    idle.into_iter().for_each(|stream| assert_eq!(response(stream), ""));
}

#[test]
fn the_port_answers_again_after_the_agent_has_had_no_descriptor() {
    let (pair, port) = pair();
    let agent = pair.decode();
    let limit = |soft| agent.node().run(&format!("prlimit --pid {} --nofile={soft}:", agent.pid()));
    limit(3);
    let waiting = send(port, "GET /healthz HTTP/1.0\r\n\r\n");
    agent.wait_for_log("the metrics port cannot accept");
    limit(256);
    assert_mentions(&response(waiting), " 200 ");
}
