//! What the protocol's parts share: the time, the links and the queue of actions.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::time::Instant;

use kvferry::{Error, ErrorKind, Result, Transport};
use kvferry_core::wire::local::{ToWorker, Welcome};
use kvferry_core::wire::transfer::{Side, Transfer};
use kvferry_core::wire::{ChannelId, SegmentId};

use super::action::{Action, Measure, Order, Place, Purpose, Stage};
use super::card::{Card, Report, Settings};
use super::cards::{Hardware, Health, SharedCard};
use super::ids::{CardId, LinkId, Numbers, OrderId, RailId, WorkerId};
use super::link::Link;
use super::negotiation::{Agreement, StepDown, first_over_rings};
use super::peer::{Nearness, Process, ToSink, ToSource};
use super::placement::{DeviceRings, Fallbacks};
use super::refusal::require;

#[derive(Debug)]
pub(super) struct Context {
    pub now: Instant,
    /// This agent's transports, in order of preference.
    pub transports: Vec<Transport>,
    /// How many connections each of its pulling channels has.
    pub connections: usize,
    /// The protocol version of each worker.
    pub versions: BTreeMap<WorkerId, u16>,
    pub device_rings: DeviceRings,
    pub process: Process,
    pub actions: VecDeque<Action>,
    pub links: BTreeMap<LinkId, Link>,
    /// Workers that are not reading their sockets fast enough.
    pub congested: BTreeSet<WorkerId>,
    /// Links that must be closed, once the part that says so has returned.
    pub doomed: VecDeque<(LinkId, Error)>,
    /// Bytes of channels and of direct reads. The cards count those of slots.
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub fallbacks: Fallbacks,
    /// `None` for an agent that has no NIXL. Its one card then only stands for its rings.
    pub hardware: Option<Hardware>,
    pub fill_bytes: usize,
    pub cards: Vec<SharedCard>,
    pub health: Vec<Health>,
    /// What the cards have reported, apart from actions.
    pub reports: VecDeque<Report>,
    pub last_link: LinkId,
    pub last_channel: ChannelId,
    numbers: Numbers,
}

impl Context {
    pub fn new(now: Instant, welcome: &Welcome) -> Self {
        let mut cx = Self {
            now,
            transports: Vec::new(),
            connections: 1,
            versions: BTreeMap::new(),
            device_rings: DeviceRings::default(),
            process: Process::default(),
            actions: VecDeque::new(),
            links: BTreeMap::new(),
            congested: BTreeSet::new(),
            doomed: VecDeque::new(),
            bytes_sent: 0,
            bytes_received: 0,
            fallbacks: Fallbacks::default(),
            hardware: None,
            fill_bytes: usize::MAX,
            cards: Vec::new(),
            health: Vec::new(),
            reports: VecDeque::new(),
            last_link: LinkId::LOCAL,
            numbers: Numbers::default(),
            last_channel: ChannelId::default(),
        };
        cx.set_transports(welcome.address, vec![welcome.transport]);
        cx
    }

    pub fn set_transports(&mut self, own: SocketAddr, transports: Vec<Transport>) {
        self.transports = transports;
        // The local link's legs always go between rings.
        let transports = vec![self.nixl_transport().unwrap_or(Transport::Quic)];
        let local = Link::accepted(own, Agreement { transports, device_loans: true });
        self.links.insert(LinkId::LOCAL, Link { introduced: true, ..local });
        self.make_cards();
    }

    /// `rdma` or `tcp`, of which an agent has at most one.
    pub fn nixl_transport(&self) -> Option<Transport> {
        self.transports.iter().copied().find(|it| matches!(it, Transport::Rdma | Transport::Tcp))
    }

    /// What writes between the rings of a link's agents. `None` for the local link.
    pub fn ring_transport(&self, link: LinkId) -> Option<Transport> {
        self.links.get(&link).filter(|_| link != LinkId::LOCAL)?.ring_transport()
    }

    /// A worker that sends between rings is not told what carries its bytes. One that exchanges them
    /// with a worker of its own agent uses no transport.
    pub fn name_transports(&self, transfers: &mut [Transfer]) {
        let mut known = BTreeMap::new();
        let find = |peer| self.links.values().rfind(|link| !link.dialled && link.address == peer);
        for transfer in transfers {
            let Some(peer) = transfer.peer else { continue };
            if peer == self.links[&LinkId::LOCAL].address {
                transfer.transport = None;
            } else if transfer.side == Side::Send && transfer.transport.is_none() {
                transfer.transport =
                    *known.entry(peer).or_insert_with(|| find(peer)?.ring_transport());
            }
        }
    }

    pub fn version_of(&self, worker: WorkerId) -> u16 {
        self.versions.get(&worker).copied().unwrap_or(1)
    }

    /// The transport in the `Welcome` of a worker, which must be one that its version knows.
    pub fn welcome_transport(&self, worker: WorkerId) -> Transport {
        match self.version_of(worker) {
            1 => first_over_rings(&self.transports).unwrap_or(Transport::Quic),
            _ => self.transports[0],
        }
    }

    /// Notes what the link's latest leg or channel uses.
    pub fn used(&mut self, link: LinkId, transport: Transport) {
        self.links.entry(link).and_modify(|link| link.latest = Some((transport, self.now)));
    }

    pub fn stepped_down(&mut self, peer: SocketAddr, StepDown { from, why }: &StepDown) {
        tracing::warn!(%peer, %from, ?why, "stepping down to the next transport");
        self.act(Action::Measured(Measure::SteppedDown(*from)));
    }

    pub fn act(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    pub fn tell_worker(&mut self, worker: WorkerId, message: ToWorker) {
        self.act(Action::ToWorker(worker, message));
    }

    pub fn tell_source(&mut self, link: LinkId, message: ToSource) {
        self.act(Action::ToSource(link, message));
    }

    pub fn tell_sink(&mut self, link: LinkId, message: ToSink) {
        self.act(Action::ToSink(link, message));
    }

    pub fn order(
        &mut self,
        place: &Place,
        card: CardId,
        purposes: impl IntoIterator<Item = Purpose>,
    ) -> OrderId {
        let order = Order::new(&self.numbers, place, card, purposes);
        let id = order.id;
        self.act(Action::Allocate(order));
        id
    }

    pub fn free(&mut self, segment: SegmentId) {
        self.act(Action::Free { segment, quarantined: false });
    }

    pub fn may_use_host_rings(&self) -> bool {
        self.device_rings != DeviceRings::Always
    }

    pub fn is_up(&self, link: LinkId) -> bool {
        self.links.get(&link).is_some_and(|link| link.up)
    }

    /// An answer to a message of version 2 is of version 2, which the first release must never be sent.
    pub fn require_version_2(&self, link: LinkId) -> Result<()> {
        require(self.links[&link].introduced, "a message of version 2 came on a link of version 1")
    }

    pub fn took(&mut self, stage: Stage, since: Instant) {
        self.act(Action::Measured(Measure::Took(stage, self.now.saturating_duration_since(since))));
    }

    pub fn failed(&mut self, link: Option<LinkId>, error: &Error) {
        self.count_failure(link, error.kind());
    }

    pub fn count_failure(&mut self, link: Option<LinkId>, kind: ErrorKind) {
        let peer = link.and_then(|id| self.links.get(&id)).filter(|link| link.up);
        self.act(Action::Measured(Measure::Failed(peer.map(|link| link.address), kind)));
    }

    /// The counts saturate, as workers report some of the bytes and may report any number.
    pub fn sent(&mut self, link: LinkId, transport: Option<Transport>, bytes: u64) {
        self.bytes_sent = self.bytes_sent.saturating_add(bytes);
        if let Some(link) = self.links.get_mut(&link) {
            link.sent = link.sent.saturating_add(bytes);
            self.actions.push_back(Action::Measured(Measure::Sent(link.address, transport, bytes)));
        }
    }

    pub fn received(&mut self, link: LinkId, transport: Option<Transport>, bytes: u64) {
        self.bytes_received = self.bytes_received.saturating_add(bytes);
        if let Some(link) = self.links.get_mut(&link) {
            link.received = link.received.saturating_add(bytes);
            let measure = Measure::Received(link.address, transport, bytes);
            self.actions.push_back(Action::Measured(measure));
        }
    }
}

// The cards.
impl Context {
    /// Makes them anew, after a setting has changed and before any event.
    pub fn make_cards(&mut self) {
        let over_rdma = self.nixl_transport() == Some(Transport::Rdma);
        let settings = Settings {
            device_rings: self.device_rings,
            process: self.process.clone(),
            has_keys: over_rdma && self.hardware.as_ref().is_none_or(|it| it.has_keys),
            fill_bytes: self.fill_bytes,
        };
        let count = self.hardware.as_ref().map_or(1, |hardware| hardware.cards.len());
        let shared = (self.numbers.clone(), self.fallbacks.clone());
        let card = |id| Card::new(CardId(id as u64), self.now, settings.clone(), shared.clone());
        self.cards = (0..count).map(|id| SharedCard::new(card(id).into())).collect();
        self.health = vec![Health::default(); count];
        self.meet(LinkId::LOCAL);
    }

    pub fn card_ids(&self) -> impl Iterator<Item = CardId> + use<> {
        (0..self.cards.len() as u64).map(CardId)
    }

    pub fn card_name(&self, id: CardId) -> &str {
        self.hardware.as_ref().map_or("", |hardware| &hardware.cards[id.0 as usize].name)
    }

    /// Changes a card, and takes what it has for the front thread.
    pub fn card<R>(&mut self, id: CardId, change: impl FnOnce(&mut Card) -> R) -> R {
        let card = &mut *self.cards[id.0 as usize].lock();
        card.begin_on_front(self.now);
        let result = change(card);
        while let Some(report) = card.poll_report() {
            match report {
                Report::Act(action) => self.actions.push_back(action),
                report => self.reports.push_back(report),
            }
        }
        result
    }

    pub fn each_card(&mut self, mut change: impl FnMut(&mut Card)) {
        self.card_ids().for_each(|id| self.card(id, &mut change));
    }

    pub fn peek<R>(&self, id: CardId, look: impl FnOnce(&Card) -> R) -> R {
        look(&self.cards[id.0 as usize].lock())
    }

    /// With none, the first card, which then finds that it knows nothing of the matter.
    pub fn card_where(&self, chosen: impl Fn(&Card) -> bool) -> CardId {
        self.card_ids().skip(1).find(|id| self.peek(*id, &chosen)).unwrap_or_default()
    }

    pub fn owner_of(&self, segment: SegmentId) -> CardId {
        self.card_where(|card| card.has_segment(segment))
    }

    /// Tells the cards of a link that is new, or has come up.
    pub fn meet(&mut self, id: LinkId) {
        for card in &self.cards {
            let card = &mut card.lock();
            card.begin_on_front(self.now);
            card.meet(id, &self.links[&id]);
        }
        self.each_card(|_| {});
    }

    /// The cards that may carry the slots of a ring at this place.
    pub fn nearness(&self, place: &Place) -> Nearness {
        let mut cards = self.hardware.as_ref().map_or(vec![CardId(0)], |it| (it.locator)(place));
        // Only one card has the ring's slots on the GPU.
        let others = place.gpu.is_none() || self.may_use_host_rings();
        cards.truncate(if others { usize::MAX } else { 1 });
        Nearness { cards, others }
    }

    /// `theirs` is the source's name for a rail of which this agent is the sink.
    pub fn rail_opened(
        &mut self,
        card: CardId,
        rail: RailId,
        link: LinkId,
        theirs: Option<RailId>,
    ) {
        self.cards[card.0 as usize].lock().add_rail(rail, (link, &self.links[&link]), theirs);
        let name = self.card_name(card).to_owned();
        self.health[card.0 as usize].opened(&name);
    }

    pub fn rail_closed(&mut self, card: CardId, rail: RailId) {
        self.health[card.0 as usize].open_rails -= 1;
        self.act(Action::CloseRail(rail));
    }

    pub fn card_failed(&mut self, card: CardId, link: LinkId, error: &Error) {
        let name = self.card_name(card).to_owned();
        self.health[card.0 as usize].failed(&name, self.links[&link].address, error);
    }
}
