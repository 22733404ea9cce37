//! What `kvferry status` shows. Later releases only add members.

mod cards;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use kvferry::Transport;
use kvferry_core::wire::local::{Backlog, Holding};
use serde::{Deserialize, Serialize};

pub use self::cards::{CardState, CardStatus, RailDirection, RailState, RailStatus};
use super::card::{Card, Counts};
use super::negotiation::StepDown;
use super::placement::{Fallback, Location, Traffic};
use super::{Core, LinkId, RingId, WorkerId};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub address: SocketAddr,
    /// The first of `transports`.
    pub transport: Transport,
    /// In order of preference. Empty in the status of an agent of the first release.
    #[serde(default)]
    pub transports: Vec<Transport>,
    /// A transport that the agent was to have, but could not start.
    pub stepped_down: Option<StepDown>,
    pub draining: bool,
    /// When the certificate in use expires, in seconds since 1970.
    pub certificate_expires: u64,
    pub offers: u64,
    pub pulls: u64,
    pub workers: u64,
    pub peers: u64,
    /// Entries in the block tables of the open offers and pulls.
    pub held_blocks: u64,
    /// Parts of pulls that run through this agent, one for each source pool, in either direction.
    pub legs: u64,
    /// Legs that this node offers, and that wait for their first turn to send.
    #[serde(default)]
    pub queued_legs: u64,
    /// How long the first of those has waited.
    #[serde(default)]
    pub longest_wait_seconds: f64,
    /// The sum of all such waits that have ended.
    #[serde(default)]
    pub waited_seconds: f64,
    /// Channels of `tls` and `plain` that the workers hold, in either direction.
    #[serde(default)]
    pub channels: u64,
    pub slots_in_use: u64,
    pub lent_segments: u64,
    pub quarantined_segments: u64,
    /// GPU memory that a lost peer may still write, and that is out of use until it cannot.
    pub stranded_bytes: u64,
    /// Releases, declines and renewals that their peers have not confirmed.
    pub notices: u64,
    pub ring_bytes: u64,
    /// The part of `ring_bytes` that is on GPUs.
    #[serde(default)]
    pub device_bytes: u64,
    #[serde(default)]
    pub moved_through: Traffic,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub worker_details: Vec<WorkerStatus>,
    pub peer_details: Vec<PeerStatus>,
    /// The network cards that `rdma` or `tcp` uses.
    #[serde(default)]
    pub cards: Vec<CardStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorkerStatus {
    pub pid: Option<u32>,
    pub pools: u64,
    pub direct_pools: u64,
    pub offers: u64,
    pub pulls: u64,
    pub held_blocks: u64,
    pub rings: Vec<RingStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RingStatus {
    /// The PCI address of the GPU whose pools it serves.
    pub gpu: Option<String>,
    pub memory: String,
    pub slot_bytes: u64,
    pub bytes: u64,
    #[serde(default)]
    pub location: Location,
    #[serde(default)]
    pub device_bytes: u64,
    /// For a pinned host ring, why it was last used.
    pub fallback: Option<Fallback>,
}

impl WorkerStatus {
    pub fn device_bytes(&self) -> u64 {
        self.rings.iter().map(|ring| ring.device_bytes).sum()
    }
}

/// The bytes count from when the peer connected.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PeerStatus {
    pub address: SocketAddr,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    /// What its latest leg or channel used, if it has had one.
    pub transport: Option<Transport>,
    /// Why this agent does not pull from it over a better transport that both have.
    pub stepped_down: Option<StepDown>,
    /// The pairs of cards that this agent has tried for the peer's pulls, and those that its own use.
    #[serde(default)]
    pub rails: Vec<RailStatus>,
}

impl Status {
    /// The agent's transports, whichever release it is of.
    pub fn all_transports(&self) -> &[Transport] {
        match self.transports.is_empty() {
            true => std::slice::from_ref(&self.transport),
            false => &self.transports,
        }
    }
}

impl Core {
    /// `certificate_expires` and `stepped_down` are the caller's to fill in, and its own `stranded_bytes` to add.
    pub fn status(&self) -> Status {
        let attached = self.workers.iter().filter(|(_, worker)| worker.is_attached());
        let workers: Vec<_> = attached.map(|(&id, _)| self.worker_status(id)).collect();
        let peers = self.peer_status();
        let total =
            |of: fn(&WorkerStatus) -> u64| workers.iter().map(of).fold(0, u64::saturating_add);
        let counts: Vec<_> = self.card_counts().collect();
        let of_cards = |of: fn(&Counts) -> u64| counts.iter().map(of).sum::<u64>();
        let rails: Vec<_> = peers.iter().flat_map(|peer| &peer.rails).collect();
        let cards = self.card_status(&counts, &rails);
        let (offering, pulling) = (&self.source.channels, &self.sink.channels);
        let backlog = self.backlog();
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            address: self.welcome.address,
            transport: self.cx.transports[0],
            transports: self.cx.transports.clone(),
            stepped_down: None,
            draining: self.draining,
            certificate_expires: 0,
            offers: total(|worker| worker.offers),
            pulls: total(|worker| worker.pulls),
            workers: workers.len() as u64,
            peers: peers.len() as u64,
            held_blocks: total(|worker| worker.held_blocks),
            legs: (self.source.legs() + self.sink.legs() + offering.legs() + pulling.legs()) as u64,
            queued_legs: backlog.legs,
            longest_wait_seconds: backlog.longest.as_secs_f64(),
            waited_seconds: backlog.waited.as_secs_f64(),
            channels: (offering.count() + pulling.count()) as u64,
            slots_in_use: of_cards(|it| it.slots_in_use as u64),
            lent_segments: of_cards(|it| it.lent as u64),
            quarantined_segments: of_cards(|it| it.quarantined as u64),
            stranded_bytes: of_cards(|it| it.stranded_bytes),
            notices: self.sink.routes.notices() as u64,
            ring_bytes: total(|worker| worker.rings.iter().map(|ring| ring.bytes).sum()),
            device_bytes: total(WorkerStatus::device_bytes),
            moved_through: counts
                .iter()
                .map(|it| it.moved_through)
                .fold(Traffic::default(), Traffic::plus),
            bytes_sent: self.cx.bytes_sent.saturating_add(of_cards(|it| it.moved.sent)),
            bytes_received: self.cx.bytes_received.saturating_add(of_cards(|it| it.moved.received)),
            worker_details: workers,
            peer_details: peers,
            cards,
        }
    }

    fn backlog(&self) -> Backlog {
        let now = self.cx.now;
        let cards = self.cx.card_ids().map(|id| self.cx.peek(id, |card| card.backlog(now)));
        let workers = self.workers.values().filter(|it| it.is_attached()).map(|it| it.backlog);
        let ended = Backlog { waited: self.source.channels.waited, ..Backlog::default() };
        cards.chain(workers).fold(ended, Backlog::plus)
    }

    pub(super) fn card_counts(&self) -> impl Iterator<Item = Counts> {
        self.cx.card_ids().map(|id| self.cx.peek(id, Card::counts))
    }

    /// A peer can have a link in each direction, which are shown as one.
    fn peer_status(&self) -> Vec<PeerStatus> {
        let links = self.cx.links.iter().filter(|(id, link)| link.up && **id != LinkId::LOCAL);
        let mut links: Vec<_> = links.collect();
        links.sort_by_key(|(_, link)| link.latest.map(|(_, when)| when));
        let mut peers = BTreeMap::new();
        for (&id, link) in links {
            let peer = peers.entry(link.address).or_insert(PeerStatus {
                address: link.address,
                bytes_sent: 0,
                bytes_received: 0,
                transport: None,
                stepped_down: None,
                rails: Vec::new(),
            });
            peer.rails.extend(self.rail_status(id));
            for moved in self.cx.card_ids().map(|card| self.cx.peek(card, |card| card.moved_on(id)))
            {
                peer.bytes_sent = peer.bytes_sent.saturating_add(moved.sent);
                peer.bytes_received = peer.bytes_received.saturating_add(moved.received);
            }
            peer.bytes_sent = peer.bytes_sent.saturating_add(link.sent);
            peer.bytes_received = peer.bytes_received.saturating_add(link.received);
            peer.transport = link.latest.map(|(transport, _)| transport);
            if link.dialled {
                peer.stepped_down = link.stepped_down().cloned();
            }
        }
        peers.into_values().collect()
    }

    fn worker_status(&self, id: WorkerId) -> WorkerStatus {
        let worker = &self.workers[&id];
        let Holding { offers, pulls, blocks } = worker.holding;
        let rings = self.pools.rings_of(id).flat_map(|(id, _)| self.ring_status(id));
        WorkerStatus {
            pid: worker.pid,
            pools: self.pools.of(id).count() as u64,
            direct_pools: self.pools.of(id).filter(|(_, pool)| pool.regions.is_some()).count()
                as u64,
            offers: offers.into(),
            pulls: pulls.into(),
            held_blocks: blocks,
            rings: rings.collect(),
        }
    }

    /// A ring's part on its GPU, and then its part in host memory, of those that it has.
    fn ring_status(&self, id: RingId) -> impl Iterator<Item = RingStatus> {
        let ring = &self.pools.rings[&id];
        let sends = ring.sends.iter().map(|it| (self.cx.owner_of(it.remote.id), it.clone()));
        let receives = self.cx.card_ids().flat_map(|card| {
            self.cx.peek(card, |card| card.segments_of(id)).into_iter().map(move |it| (card, it))
        });
        let segments: Vec<_> = sends.chain(receives).collect();
        Location::ALL.into_iter().filter_map(move |location| {
            let here = || segments.iter().filter(|(_, it)| it.location(&ring.place) == location);
            let (named, first) = here().next()?;
            let bytes = here().map(|(_, segment)| segment.remote.len).sum();
            // A segment's own description ends with its card.
            let others: BTreeSet<_> = here().map(|it| it.0).filter(|card| card != named).collect();
            let others: String =
                others.into_iter().flat_map(|it| [", ", self.cx.card_name(it)]).collect();
            let fallback =
                self.cx.fallbacks.latest(id).filter(|_| location == Location::PinnedHost);
            let why = fallback.as_ref().map(|why| format!(" ({why})")).unwrap_or_default();
            Some(RingStatus {
                gpu: ring.place.gpu.as_ref().map(|gpu| gpu.pci_bus_id.clone()),
                memory: first.backing.clone() + &others + &why,
                slot_bytes: first.slot_len as u64,
                bytes,
                location,
                device_bytes: if location == Location::Device { bytes } else { 0 },
                fallback,
            })
        })
    }
}
