//! Round trips on a bare QUIC connection with the agents' TLS settings: the floor under a pull.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use quinn::{ClientConfig, Endpoint, ServerConfig, crypto};
use tokio::runtime::{Builder, Runtime};

use crate::protocol::now;

/// About the size of a control message.
const MESSAGE: usize = 64;

/// The TLS settings with which agents speak QUIC to each other.
pub struct QuicTls {
    pub server: Arc<dyn crypto::ServerConfig>,
    pub client: Arc<dyn crypto::ClientConfig>,
    /// The name that a client asks for.
    pub server_name: &'static str,
}

/// Reads the settings from an identity's folder.
pub type LoadTls = fn(&Path) -> Result<QuicTls>;

fn runtime() -> Result<Runtime> {
    Ok(Builder::new_current_thread().enable_all().build()?)
}

/// Echoes on a thread of its own, for the life of the process.
pub fn serve(tls: QuicTls, ip: IpAddr) -> Result<SocketAddr> {
    let config = ServerConfig::with_crypto(tls.server);
    let runtime = runtime()?;
    let endpoint = runtime.block_on(async { Endpoint::server(config, (ip, 0).into()) })?;
    let address = endpoint.local_addr()?;
    std::thread::spawn(move || {
        runtime.block_on(async {
            while let Some(incoming) = endpoint.accept().await {
                // Every connection ends in an error, when the other side closes it.
                let _ = echo(incoming).await;
            }
        });
    });
    Ok(address)
}

async fn echo(incoming: quinn::Incoming) -> Result<()> {
    let (mut send, mut receive) = incoming.await?.accept_bi().await?;
    let mut message = [0; MESSAGE];
    loop {
        receive.read_exact(&mut message).await?;
        send.write_all(&message).await?;
    }
}

pub fn ping(tls: QuicTls, ip: IpAddr, server: SocketAddr, count: usize) -> Result<Vec<f64>> {
    let config = ClientConfig::new(tls.client);
    let runtime = runtime()?;
    let trips = runtime.spawn(async move {
        let endpoint = Endpoint::client((ip, 0).into())?;
        let connection = endpoint.connect_with(config, server, tls.server_name)?.await?;
        let (mut send, mut receive) = connection.open_bi().await?;
        let (mut message, mut trips) = ([0; MESSAGE], Vec::new());
        for _ in 0..count {
            let began = now();
            send.write_all(&message).await?;
            receive.read_exact(&mut message).await?;
            trips.push(now() - began);
        }
        connection.close(0u8.into(), b"");
        endpoint.wait_idle().await;
        anyhow::Ok(trips)
    });
    runtime.block_on(trips)?.context("the bare QUIC connection failed")
}
