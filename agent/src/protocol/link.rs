//! What the protocol knows of one link, and which transport the link's next leg takes.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Instant;

use kvferry::{Error, ErrorKind, Result, Transport};
use kvferry_core::wire::PoolId;

use super::negotiation::{Agreement, StepDown, first_over_rings, spell, uses_channels};
use super::peer::{Introduction, Secret};

#[derive(Debug)]
pub(crate) struct Link {
    pub address: SocketAddr,
    /// Whether this agent has dialled, and so is the link's sink.
    pub dialled: bool,
    /// Whether the peer has been authenticated and has greeted.
    pub up: bool,
    /// The transports that both agents have, in the sink's order. Until the link is up, those that
    /// this agent proposes.
    pub transports: Vec<Transport>,
    pub device_loans: bool,
    pub congested: bool,
    pub sent: u64,
    pub received: u64,
    /// What its latest leg or channel used, and when.
    pub latest: Option<(Transport, Instant)>,
    /// Whether the source has introduced itself, as it does unless either side is of the first release.
    pub introduced: bool,
    /// What it said, on a link that this agent has dialled.
    pub source: Option<Introduction>,
    /// What the sink's TCP connections must show, on a link that this agent has accepted.
    pub secret: Option<Secret>,
    /// Set if the link was dialled without `rdma`, which had failed.
    pub without_rdma: Option<Outage>,
    /// Set while the source's TCP port cannot be reached, so that legs go between rings.
    pub without_tcp: Option<Outage>,
    /// Source pools whose workers are too old for channels.
    pub old_pools: BTreeSet<PoolId>,
}

/// A transport that has failed, and when it is tried again.
#[derive(Clone, Debug)]
pub(crate) struct Outage {
    pub step: StepDown,
    pub retry: Instant,
}

impl Link {
    pub fn dialled(address: SocketAddr, transports: Vec<Transport>) -> Self {
        Self {
            address,
            dialled: true,
            up: false,
            transports,
            device_loans: false,
            congested: false,
            sent: 0,
            received: 0,
            latest: None,
            introduced: false,
            source: None,
            secret: None,
            without_rdma: None,
            without_tcp: None,
            old_pools: BTreeSet::new(),
        }
    }

    pub fn accepted(address: SocketAddr, agreement: Agreement) -> Self {
        let mut link = Self { dialled: false, ..Self::dialled(address, Vec::new()) };
        link.come_up(agreement);
        link
    }

    pub fn come_up(&mut self, Agreement { transports, device_loans }: Agreement) {
        (self.up, self.transports, self.device_loans) = (true, transports, device_loans);
    }

    /// The transport of every leg that goes between the two agents' rings, if they have one.
    pub fn ring_transport(&self) -> Option<Transport> {
        first_over_rings(&self.transports)
    }

    /// The transport for a leg from `source` to a worker of `version`. `None` until that is known.
    pub fn choose(&self, source: PoolId, version: u16) -> Option<Result<Transport>> {
        let best = self.transports[0];
        // A link with one transport takes it or never comes up, so its legs need not wait.
        if !self.up && (self.transports.len() > 1 || uses_channels(best)) {
            return None;
        }
        let old_worker = match version {
            1 => Some("this worker"),
            _ => self.old_pools.contains(&source).then_some("the offering worker"),
        };
        if old_worker.is_none() && self.without_tcp.is_none() {
            return Some(Ok(best));
        }
        Some(self.ring_transport().ok_or_else(|| {
            ErrorKind::Incompatible.because(format!(
                "{} has a kvferry library too old for {}, which is all that this agent has in common \
                 with the one at {}; upgrade the library, or add quic to both agents' --transport",
                old_worker.unwrap_or("a worker"),
                spell(&self.transports),
                self.address,
            ))
        }))
    }

    /// Whether the error is a failure of `rdma`, and the two agents have a transport to step down to.
    pub fn should_leave_rdma(&self, error: &Error) -> bool {
        self.up
            && error.kind() == ErrorKind::Transport
            && self.ring_transport() == Some(Transport::Rdma)
            && self.transports.len() > 1
    }

    pub fn stepped_down(&self) -> Option<&StepDown> {
        self.without_tcp.as_ref().or(self.without_rdma.as_ref()).map(|outage| &outage.step)
    }
}
