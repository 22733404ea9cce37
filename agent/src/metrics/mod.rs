//! Serves Prometheus metrics, and health and readiness checks, over HTTP.
//!
//! The agent's main thread keeps the counts in a [`Tally`], and hands out copies. A separate
//! thread, `kvferry-http`, formats and sends them, so that a slow client cannot delay a transfer.

mod port;
mod render;
mod tally;

use std::net::{SocketAddr, TcpListener};
use std::rc::Rc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use kvferry_core::limits::SILENCE;
use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use tokio::sync::mpsc::{Receiver, Sender, channel};
use tokio::sync::{Mutex, oneshot};
use tokio::task::LocalSet;
use tokio::time::{Instant, sleep_until, timeout};

pub use self::tally::{SharedTally, Tally};
use crate::protocol::Status;

/// The control thread is asked at most this often, however many requests come.
const PACE: Duration = Duration::from_millis(20);

/// The agent at one moment.
pub struct Snapshot {
    pub status: Status,
    pub tally: Tally,
}

type Scrape = oneshot::Sender<Snapshot>;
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
    listener.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = {
        let _entered = runtime.enter();
        tokio::net::TcpListener::from_std(listener)?
    };
    let (control, scrapes) = channel(1);
    let run = move || {
        let reader = Rc::new(Reader { control, latest: Mutex::new(None) });
        let serve = port::serve(listener, move |request| answer(request, reader.clone()));
        LocalSet::new().block_on(&runtime, serve);
    };
    thread::Builder::new().name("kvferry-http".into()).spawn(run)?;
    Ok(scrapes)
}

async fn answer<B>(request: Request<B>, reader: Rc<Reader>) -> Response<String> {
    const UNAVAILABLE: StatusCode = StatusCode::SERVICE_UNAVAILABLE;
    let (path, reads) =
        (request.uri().path(), matches!(*request.method(), Method::GET | Method::HEAD));
    let (code, text) = match path {
        _ if !reads => (StatusCode::METHOD_NOT_ALLOWED, "only GET and HEAD are served\n".into()),
        "/metrics" | "/healthz" | "/readyz" => match reader.read().await {
            None => (UNAVAILABLE, "the agent's control thread does not answer\n".into()),
            Some(now) if path == "/metrics" => (StatusCode::OK, render::render(&now)),
            Some(now) if path == "/readyz" && now.status.draining => {
                (UNAVAILABLE, "draining\n".into())
            }
            Some(_) => (StatusCode::OK, "ok\n".into()),
        },
        _ => (StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz\n".into()),
    };
    let mut response = Response::new(text);
    *response.status_mut() = code;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(CONTENT_TYPE));
    response
}

/// Asks the control thread for snapshots. Requests that wait together share one.
struct Reader {
    control: Sender<Scrape>,
    /// With the time at which it was asked for.
    latest: Mutex<Option<(Instant, Rc<Snapshot>)>>,
}

impl Reader {
    /// A snapshot from after this call. It waits as long as a worker would before it gave the agent up.
    async fn read(&self) -> Option<Rc<Snapshot>> {
        let called = Instant::now();
        let read = async {
            let mut latest = self.latest.lock().await;
            match &*latest {
                Some((asked, snapshot)) if *asked > called => return Some(snapshot.clone()),
                Some((asked, _)) => sleep_until(*asked + PACE).await,
                None => {}
            }
            let (asked, (scrape, answer)) = (Instant::now(), oneshot::channel());
            self.control.send(scrape).await.ok()?;
            Some(latest.insert((asked, Rc::new(answer.await.ok()?))).1.clone())
        };
        timeout(SILENCE, read).await.ok()?
    }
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
