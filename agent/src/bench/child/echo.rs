//! Round trips on a bare QUIC connection with the agents' TLS settings: the floor under a pull.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use anyhow::{Context, Result};
use quinn::{ClientConfig, Endpoint, ServerConfig};
use tokio::runtime::{Builder, Runtime};

use crate::bench::protocol::now;
use crate::identity::{Identity, SERVER_NAME};

/// About the size of a control message.
const MESSAGE: usize = 64;

fn runtime() -> Result<Runtime> {
    Ok(Builder::new_current_thread().enable_all().build()?)
}

/// Echoes on a thread of its own, for the life of the process.
pub fn serve(identity: &Path, ip: IpAddr) -> Result<SocketAddr> {
    let config = ServerConfig::with_crypto(Identity::load(identity)?.server_config());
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

pub fn ping(identity: &Path, ip: IpAddr, server: SocketAddr, count: usize) -> Result<Vec<f64>> {
    let config = ClientConfig::new(Identity::load(identity)?.client_config());
    let runtime = runtime()?;
    let trips = runtime.spawn(async move {
        let endpoint = Endpoint::client((ip, 0).into())?;
        let connection = endpoint.connect_with(config, server, SERVER_NAME)?.await?;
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
