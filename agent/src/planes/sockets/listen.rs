//! The source's side: accepts TCP connections, and answers the claims of those that authenticate.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use kvferry_core::limits::SILENCE;
use nix::sys::socket::{Backlog, listen};
use rustls::{ServerConfig, ServerConnection};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, spawn_local, yield_now};
use tokio::time::{sleep, timeout};

use super::handshake::Handshake;
use super::secrets::Secrets;
use crate::complaints::Complaints;
use crate::identity::Identity;
use crate::planes::plane::{Done, Front};
use crate::protocol::peer::{Claim, Verdict};

/// Handshakes in progress. One more ends the oldest: a member's takes milliseconds, so strangers
/// that hold connections open cannot shut members out.
const HANDSHAKES: usize = 256;
/// The pause after a failed accept, as most causes, such as a lack of descriptors, last a while.
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

pub fn bind(address: SocketAddr) -> io::Result<std::net::TcpListener> {
    let listener = std::net::TcpListener::bind(address)?;
    // A burst past the default backlog would cost its callers a second, and so a step down.
    listen(&listener, Backlog::MAXCONN)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

pub(super) async fn serve(
    listener: TcpListener,
    identity: Rc<RefCell<Identity>>,
    front: Rc<dyn Front>,
) {
    let (refusals, failures) = (Rc::new(Complaints::default()), Complaints::default());
    let mut handshakes = VecDeque::<AbortHandle>::new();
    loop {
        let accepted = listener.accept().await;
        handshakes.retain(|handshake| !handshake.is_finished());
        if handshakes.len() >= HANDSHAKES || accepted.is_err() {
            handshakes.pop_front().inspect(|oldest| oldest.abort());
        }
        match accepted {
            Ok((stream, caller)) => {
                let tls = identity.borrow().channel_server_config();
                let (front, refusals) = (front.clone(), refusals.clone());
                let task = spawn_local(async move {
                    let answered = timeout(SILENCE, answer(stream, tls, &*front)).await;
                    if let Err(cause) = answered.unwrap_or_else(|late| Err(late.into()))
                        && refusals.is_due()
                    {
                        tracing::warn!(%caller, error = ?cause.to_string(), "refused a TCP caller");
                    }
                });
                handshakes.push_back(task.abort_handle());
                // Handshakes make progress between callers, however fast those come.
                yield_now().await;
            }
            Err(error) => {
                if failures.is_due() {
                    tracing::error!(%error, "cannot accept a TCP connection; raise `ulimit -n`");
                }
                sleep(ACCEPT_RETRY).await;
            }
        }
    }
}

async fn answer(stream: TcpStream, tls: Arc<ServerConfig>, front: &dyn Front) -> io::Result<()> {
    let (mut tls, secrets) = (Arc::unwrap_or_clone(tls), Arc::new(Secrets::default()));
    tls.key_log = secrets.clone();
    let tls = ServerConnection::new(tls.into()).map_err(io::Error::other)?;
    let mut handshake = Handshake::run(stream, tls).await?;
    let claim: Claim = handshake.receive().await?;
    let verdict = front.judge(&claim);
    handshake.send(&verdict).await?;
    if let Verdict::Accepted { .. } = verdict {
        front.report(Done::Accepted(claim, handshake.finish(claim.transport, &secrets)?));
    }
    Ok(())
}
