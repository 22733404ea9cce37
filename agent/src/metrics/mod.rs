//! Prometheus metrics, health and readiness, over HTTP.
//!
//! The control thread counts in a [`Tally`] and hands out copies. Threads of this module's own format
//! and send them, so that no client can hold up a transfer.

mod render;
mod tally;

use std::net::{SocketAddr, TcpListener};
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result, anyhow};
use kvferry_core::limits::SILENCE;
use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use tiny_http::{Header, Method, Request, Response, Server};
use tokio::sync::mpsc::{Receiver, Sender, channel};

pub use self::tally::{SharedTally, Tally};
use crate::protocol::Status;

/// Requests that may wait for the control thread.
const WAITING: usize = 64;
/// No request needs a body. One that claims more than this is never answered.
const BODY_BYTES: usize = 16 << 20;

/// The agent at one moment.
pub struct Snapshot {
    pub status: Status,
    pub tally: Tally,
}

type Scrape = mpsc::Sender<Snapshot>;
/// What the control thread must answer for the agent to count as healthy.
pub type Scrapes = Receiver<Scrape>;

pub fn bind(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).with_context(|| {
        format!(
            "cannot serve metrics on {address}; give --metrics a free port on an address of this node"
        )
    })
}

pub fn serve(listener: TcpListener) -> Result<Scrapes> {
    tracing::info!(address = %listener.local_addr()?, "metrics are at /metrics");
    let server = Server::from_listener(listener, None).map_err(|error| anyhow!(error))?;
    let (control, scrapes) = channel(WAITING);
    thread::Builder::new().spawn(move || {
        for request in server.incoming_requests() {
            // Dropping a request allocates the length that it claims, and failing to aborts the process.
            if request.body_length().is_some_and(|len| len > BODY_BYTES) {
                std::mem::forget(request);
                continue;
            }
            // A client that stalls then delays only itself.
            let control = control.clone();
            let _ = thread::Builder::new().spawn(move || answer(request, &control));
        }
        tracing::error!("the metrics port has closed; raise `ulimit -n`, and restart the agent");
    })?;
    Ok(scrapes)
}

fn answer(request: Request, control: &Sender<Scrape>) {
    let path = request.url().split('?').next().unwrap_or_default();
    let (code, text) = match (request.method(), path) {
        (Method::Get | Method::Head, "/metrics" | "/healthz" | "/readyz") => match ask(control) {
            None => (503, "the agent's control thread does not answer\n".into()),
            Some(snapshot) if path == "/metrics" => (200, render::render(&snapshot)),
            Some(now) if path == "/readyz" && now.status.draining => (503, "draining\n".into()),
            Some(_) => (200, "ok\n".into()),
        },
        (Method::Get | Method::Head, _) => (404, "try /metrics, /healthz or /readyz\n".into()),
        _ => (405, "only GET and HEAD are served\n".to_owned()),
    };
    let kind = Header::from_bytes("Content-Type", CONTENT_TYPE).expect("the header is ASCII");
    let _ = request.respond(Response::from_string(text).with_status_code(code).with_header(kind));
}

/// Waits as long as a worker would before it gave the agent up.
fn ask(control: &Sender<Scrape>) -> Option<Snapshot> {
    let (scrape, answer) = mpsc::channel();
    control.try_send(scrape).ok()?;
    answer.recv_timeout(SILENCE).ok()
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::TcpStream;

    use super::*;

    #[test]
    fn an_agent_whose_control_thread_is_stuck_is_not_healthy() {
        let listener = bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let _unanswered = serve(listener).unwrap();
        client.write_all(b"GET /healthz HTTP/1.0\r\n\r\n").unwrap();
        let mut response = String::new();
        client.read_to_string(&mut response).unwrap();
        assert!(response.contains(" 503 ") && response.contains("control thread"), "{response}");
    }
}
