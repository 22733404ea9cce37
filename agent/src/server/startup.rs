//! Opens the agent's ports, and finds out which of its transports can run on this node.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener, UdpSocket};

use anyhow::{Context, Error, Result};
use kvferry::Transport;
use tokio::sync::mpsc::UnboundedSender;

use crate::config::Config;
use crate::control::Control;
use crate::planes::one_sided::{OneSided, devices};
use crate::planes::{Done, sockets};
use crate::protocol::negotiation::{StepDown, spell, uses_channels};

/// With port 0, how many free UDP ports are tried for one that is free for TCP too.
const PORT_TRIES: usize = 64;

/// The transports that are still in the running.
pub(super) struct Candidates {
    pub transports: Vec<Transport>,
    /// The first that was dropped for a fault.
    pub stepped_down: Option<StepDown>,
}

impl Candidates {
    pub fn new(config: &Config) -> Self {
        Self { transports: config.transports.clone(), stepped_down: None }
    }

    /// Binds the `--listen` port for UDP and, unless `quic` is the only transport, for TCP.
    pub fn bind(&mut self, listen: SocketAddr) -> Result<(UdpSocket, Option<TcpListener>)> {
        let mut tries = if listen.port() == 0 { PORT_TRIES } else { 1 };
        loop {
            let udp = Control::bind(listen)?;
            if self.transports == [Transport::Quic] {
                return Ok((udp, None));
            }
            let bound = udp.local_addr()?;
            tries -= 1;
            match sockets::bind(bound) {
                Ok(tcp) => return Ok((udp, Some(tcp))),
                Err(cause) if cause.kind() == ErrorKind::AddrInUse && tries > 0 => {}
                Err(cause) if !self.transports.iter().copied().any(uses_channels) => {
                    tracing::warn!(%bound, %cause, "cannot listen for TCP, so each pull from here uses one card");
                    return Ok((udp, None));
                }
                Err(cause) => {
                    let error = Error::new(cause).context(format!(
                        "cannot listen for TCP on {bound}; give --listen a port that is free for both UDP and TCP"
                    ));
                    return self.step_down(uses_channels, error).map(|()| (udp, None));
                }
            }
        }
    }

    /// Starts the plane that owns the rings, with NIXL if a transport needs it and it works here.
    /// It sets variables, so call it before any thread starts.
    pub fn start_one_sided(
        &mut self,
        config: &Config,
        bound: SocketAddr,
        done: &UnboundedSender<Done>,
    ) -> Result<OneSided> {
        let wildcard = bound.ip().to_canonical().is_unspecified();
        let ip = if wildcard { config.advertised(bound).ip() } else { bound.ip() };
        let needs_nixl = |it: &Transport| matches!(it, Transport::Rdma | Transport::Tcp);
        if let Some(transport) = self.transports.iter().copied().find(needs_nixl) {
            let started = OneSided::with_nixl(config, transport, ip, done);
            let over_rdma = transport == Transport::Rdma;
            let name = if over_rdma { "RDMA" } else { "NIXL's TCP" };
            let remedy = || {
                format!(
                    "cannot move bytes over {name}; mend that, or choose --transport tls or quic"
                )
            };
            let error = match started.with_context(remedy) {
                Ok(plane) => return Ok(plane),
                Err(error) => error,
            };
            if over_rdma && !config.rdma_devices.is_empty() {
                return Err(error);
            } else if over_rdma && self.transports.len() > 1 && devices::rdma_ports().is_empty() {
                // Nothing is wrong with a node that has no card.
                self.transports.retain(|&it| it != transport);
                tracing::info!(
                    "this node has no RDMA card, so it uses {}",
                    spell(&self.transports)
                );
            } else {
                self.step_down(|it| it == transport, error)?;
            }
        }
        OneSided::without_nixl(config, done)
    }

    /// Drops the transports that have `failed`. That is an error only if it leaves none.
    fn step_down(&mut self, failed: impl Fn(Transport) -> bool, error: Error) -> Result<()> {
        let from = self.transports.iter().copied().find(|&it| failed(it)).expect("one was tried");
        self.transports.retain(|&it| !failed(it));
        if self.transports.is_empty() {
            return Err(error);
        }
        let why = format!("{error:#}");
        tracing::warn!(%from, ?why, "stepping down to {}", spell(&self.transports));
        self.stepped_down.get_or_insert(StepDown { from, why });
        Ok(())
    }
}
