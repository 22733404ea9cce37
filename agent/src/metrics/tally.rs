//! Counts the protocol's measures. It runs for every slot, so the common ones allocate nothing.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use kvferry::{ErrorKind, OfferEnd, Transport};
use parking_lot::Mutex;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

use crate::protocol::{Measure, Stage};

/// Peers with a label of their own.
const PEER_LABELS: usize = 256;
/// A peer that is quiet for this long gives up its label, as addresses change with every new pod.
const LABEL_LIFE: Duration = Duration::from_secs(3600);

/// Clones share the histograms.
#[derive(Clone)]
pub struct Tally {
    pub(super) peers: HashMap<SocketAddr, PeerTally>,
    /// The peers that have no label, and errors that have no peer.
    pub(super) other: PeerTally,
    /// `None` stands for bytes between two workers of this agent.
    pub(super) transports: HashMap<Option<Transport>, Moved>,
    /// By the transport that was passed over.
    pub(super) step_downs: HashMap<Transport, u64>,
    pub(super) stages: Family<[(&'static str, &'static str); 1], Histogram>,
    /// The family's members, which saves a look-up for every slot.
    by_stage: [Histogram; 4],
    pub(super) pull_seconds: Histogram,
    /// By why they failed.
    pub(super) pulls: BTreeMap<Option<ErrorKind>, u64>,
    pub(super) offers: HashMap<OfferEnd, u64>,
}

/// The one tally that the front thread and the cards' threads add to. Nothing is counted until it is
/// first read.
#[derive(Clone, Default)]
pub struct SharedTally(Arc<OnceLock<Mutex<Tally>>>);

impl SharedTally {
    pub fn add(&self, measure: Measure) {
        self.0.get().inspect(|tally| tally.lock().add(measure));
    }

    pub fn read(&self, now: Instant) -> Tally {
        self.0.get_or_init(Mutex::default).lock().read(now)
    }
}

/// Payload bytes. They saturate, as workers report some of them and may report any number.
#[derive(Clone, Default)]
pub(super) struct Moved {
    pub sent: u64,
    pub received: u64,
}

#[derive(Clone, Default)]
pub(super) struct PeerTally {
    pub moved: Moved,
    pub errors: BTreeMap<ErrorKind, u64>,
    /// The first reading since its last measure.
    quiet_since: Option<Instant>,
}

/// Outcomes start at zero, since a rate misses the step with which a series appears.
impl Default for Tally {
    fn default() -> Self {
        use OfferEnd::{Declined, DeviceFailed, Expired, Released, Revoked};

        // From 16 µs to 34 s.
        let seconds: fn() -> Histogram = || Histogram::new(exponential_buckets(16e-6, 2.0, 22));
        let stages = Family::new_with_constructor(seconds);
        let member = |name| stages.get_or_create_owned(&[("stage", name)]);
        let failures = (0..=u8::MAX.into()).map(|code: u16| Some(ErrorKind::from(code)));
        Self {
            peers: HashMap::new(),
            other: PeerTally::default(),
            transports: HashMap::new(),
            step_downs: HashMap::new(),
            by_stage: ["gather", "wire", "scatter", "leg"].map(member),
            stages,
            pull_seconds: seconds(),
            pulls: failures.chain([None]).map(|failure| (failure, 0)).collect(),
            offers: [Released, Declined, Revoked, Expired, DeviceFailed].map(|end| (end, 0)).into(),
        }
    }
}

impl Tally {
    pub fn add(&mut self, measure: Measure) {
        match measure {
            Measure::Sent(peer, transport, bytes) => {
                self.moved(peer, transport, |moved| moved.sent = moved.sent.saturating_add(bytes));
            }
            Measure::Received(peer, transport, bytes) => self.moved(peer, transport, |moved| {
                moved.received = moved.received.saturating_add(bytes);
            }),
            Measure::SteppedDown(from) => *self.step_downs.entry(from).or_default() += 1,
            Measure::Failed(peer, kind) => *self.peer(peer).errors.entry(kind).or_default() += 1,
            Measure::Took(stage, time) => {
                let [gather, wire, scatter, leg] = &self.by_stage;
                let histogram = match stage {
                    Stage::Gather => gather,
                    Stage::Wire => wire,
                    Stage::Scatter => scatter,
                    Stage::Leg => leg,
                };
                histogram.observe(time.as_secs_f64());
            }
            Measure::PullEnded(outcome) => {
                *self.pulls.entry(outcome.err()).or_default() += 1;
                if let Ok(time) = outcome {
                    self.pull_seconds.observe(time.as_secs_f64());
                }
            }
            Measure::OfferEnded(end) => *self.offers.entry(end).or_default() += 1,
        }
    }

    fn moved(&mut self, peer: SocketAddr, transport: Option<Transport>, add: impl Fn(&mut Moved)) {
        add(&mut self.peer(Some(peer)).moved);
        add(self.transports.entry(transport).or_default());
    }

    fn peer(&mut self, address: Option<SocketAddr>) -> &mut PeerTally {
        let room = self.peers.len() < PEER_LABELS;
        let peer = match address.filter(|address| room || self.peers.contains_key(address)) {
            Some(address) => self.peers.entry(address).or_default(),
            None => &mut self.other,
        };
        peer.quiet_since = None;
        peer
    }

    /// A copy, without the peers that have long been quiet.
    pub fn read(&mut self, now: Instant) -> Self {
        self.peers.retain(|_, peer| now < *peer.quiet_since.get_or_insert(now) + LABEL_LIFE);
        self.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn peers_past_the_limit_share_a_label_until_quiet_ones_give_theirs_up() {
        let (mut tally, now) = (Tally::default(), Instant::now());
        let peer = |port: usize| SocketAddr::from(([192, 0, 2, 1], port as u16));
        (0..PEER_LABELS + 5).for_each(|port| tally.add(Measure::Sent(peer(port), None, 10)));
        let full = tally.read(now);
        assert_eq!((full.peers.len(), full.other.moved.sent), (PEER_LABELS, 50));

        tally.add(Measure::Sent(peer(0), None, 10));
        assert_eq!(tally.read(now + LABEL_LIFE).peers.len(), 1);
        tally.add(Measure::Sent(peer(999), None, 7));
        assert_eq!([0, 999].map(|port| tally.peers[&peer(port)].moved.sent), [20, 7]);
    }
}
