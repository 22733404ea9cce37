//! The sink's side: dials a channel's connections, and claims each.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt};
use rustls::{ClientConfig, ClientConnection};
use tokio::net::{TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::handshake::Handshake;
use super::secrets::Secrets;
use crate::identity::SERVER_NAME;
use crate::planes::plane::{Done, Socket};
use crate::protocol::Connect;
use crate::protocol::peer::Verdict;

/// The pause before a connection that has failed is dialled again.
const REDIAL: Duration = Duration::from_millis(100);

/// Makes all the connections at once. The first that is not accepted decides for all.
pub(super) async fn connect_all(
    connect: Connect,
    from: IpAddr,
    tls: Arc<ClientConfig>,
    wait: Duration,
) -> Done {
    let mut dials = JoinSet::new();
    for _ in 0..connect.connections {
        dials.spawn_local(connect_one(connect, from, tls.clone(), wait));
    }
    let mut sockets = Vec::new();
    while let Some(dialled) = dials.join_next().await {
        match dialled.expect("a dial is never aborted while it is awaited") {
            Ok((verdict @ Verdict::Accepted { .. }, socket)) => {
                sockets.push(socket);
                if dials.is_empty() {
                    return Done::Connected(connect, Ok(verdict), sockets);
                }
            }
            other => {
                return Done::Connected(connect, other.map(|(verdict, _)| verdict), Vec::new());
            }
        }
    }
    unreachable!("a channel has at least one connection")
}

/// Tries until the time is up, as a busy listener drops handshakes. If the peer's agent has died or
/// restarted, its link says so meanwhile.
async fn connect_one(
    connect: Connect,
    from: IpAddr,
    tls: Arc<ClientConfig>,
    wait: Duration,
) -> Result<(Verdict, Socket), String> {
    let mut why = format!("no answer within {wait:?}");
    let tries = async {
        loop {
            why = match claim(&connect, from, tls.clone()).await {
                Ok((Verdict::UnknownLink, _)) => "another agent answers there".into(),
                Ok(answer) => return answer,
                Err(cause) => cause.to_string().replace(char::is_control, " "),
            };
            sleep(REDIAL).await;
        }
    };
    let outcome = timeout(wait, tries).await;
    outcome.map_err(|_| why)
}

async fn claim(
    connect: &Connect,
    from: IpAddr,
    tls: Arc<ClientConfig>,
) -> io::Result<(Verdict, Socket)> {
    let stream = open(from, connect.address).await?;
    let name = SERVER_NAME.try_into().expect("it is a valid name");
    let (mut tls, secrets) = (Arc::unwrap_or_clone(tls), Arc::new(Secrets::default()));
    tls.key_log = secrets.clone();
    let tls = ClientConnection::new(tls.into(), name).map_err(io::Error::other)?;
    let mut handshake = Handshake::run(stream, tls).await?;
    handshake.send(&connect.claim).await?;
    Ok((handshake.receive().await?, handshake.finish(connect.claim.transport, &secrets)?))
}

/// Dials from the address that the link's packets leave from, so that both take the same route.
async fn open(from: IpAddr, to: SocketAddr) -> io::Result<TcpStream> {
    let (from, mut to) = (from.to_canonical(), to);
    to.set_ip(to.ip().to_canonical());
    let socket = if to.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    if !from.is_unspecified() && from.is_ipv4() == to.is_ipv4() {
        // This lets one local port serve several peers. Not every sandbox has it, and none needs it.
        let _ = setsockopt(&socket, sockopt::IpBindAddressNoPort, &true);
        socket.bind(SocketAddr::new(from, 0))?;
    }
    socket.connect(to).await
}
