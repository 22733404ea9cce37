//! The HTTP port's connections, and the limits on their number, time and size.
//!
//! A connection carries one request, whose body is never read.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, spawn_local, yield_now};
use tokio::time::{sleep, timeout};

use crate::complaints::Complaints;

/// Far more than monitoring needs, and a small part of the usual 1,024 descriptors.
const CONNECTIONS: usize = 64;
/// From a connection's start to its end. Prometheus gives a scrape as long by default.
const LIFETIME: Duration = Duration::from_secs(10);
/// For the request line and the headers. It leaves room for a proxy's tokens and cookies.
const HEAD_BYTES: usize = 32 << 10;
/// The pause after `accept` has failed, as it does while no descriptor is free.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Serves for good.
pub(super) async fn serve<F: Future<Output = Response<String>> + 'static>(
    listener: TcpListener,
    answer: impl Fn(Request<Incoming>) -> F + Clone + 'static,
) {
    // Oldest first.
    let mut open: Vec<(IpAddr, JoinHandle<()>)> = Vec::new();
    let failures = Complaints::default();
    loop {
        let (stream, client) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(cause) => {
                if failures.is_due() {
                    tracing::warn!(%cause, "the metrics port cannot accept a connection for now");
                }
                sleep(ACCEPT_RETRY).await;
                continue;
            }
        };
        open.retain(|(_, task)| !task.is_finished());
        open.push((client.ip(), spawn_local(converse(stream, answer.clone()))));
        if open.len() > CONNECTIONS {
            let clients: Vec<_> = open.iter().map(|(client, _)| *client).collect();
            open.remove(to_close(&clients)).1.abort();
        }
        // Open connections have their turn, however fast new ones come.
        yield_now().await;
    }
}

/// The oldest connection of the client that has the most. Refusing the newest would let idle connections
/// lock a health check out.
fn to_close(clients: &[IpAddr]) -> usize {
    let mut counts = HashMap::<_, usize>::new();
    clients.iter().for_each(|client| *counts.entry(client).or_default() += 1);
    (0..clients.len()).min_by_key(|&index| Reverse(counts[&clients[index]])).unwrap_or(0)
}

async fn converse<F: Future<Output = Response<String>>>(
    stream: TcpStream,
    answer: impl Fn(Request<Incoming>) -> F,
) {
    let service = service_fn(|request| {
        let response = answer(request);
        async { Ok::<_, Infallible>(response.await) }
    });
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .title_case_headers(true)
        .max_buf_size(HEAD_BYTES)
        .serve_connection(TokioIo::new(stream), service);
    // What goes wrong here is the client's doing, and concerns only the client.
    let _ = timeout(LIFETIME, connection).await;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_with_many_connections_loses_its_own_oldest() {
        let [a, b] = [1, 2].map(|host| IpAddr::from([192, 0, 2, host]));
        assert_eq!(to_close(&[a, b, b, a, b]), 1);
        assert_eq!(to_close(&[a, b]), 0);
    }
}
