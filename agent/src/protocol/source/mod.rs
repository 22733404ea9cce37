//! The source, or offering side: the legs that peers have opened to this agent's workers.

mod channels;
mod rails;
mod striping;
mod unsettled;

use std::collections::BTreeMap;
use std::rc::Rc;

use kvferry::{Error, Result, Transport};
use kvferry_core::wire::leg::Payload;
use kvferry_core::wire::local::{Open, Slot, ToWorker};
use kvferry_core::wire::{LegId, PoolId};

use self::channels::OfferingChannels;
use self::rails::Rails;
pub(super) use self::rails::State as PairState;
use self::striping::{Stripe, Striping};
use self::unsettled::Unsettled;
use crate::protocol::action::Pair;
use crate::protocol::context::Context;
use crate::protocol::peer::{Lane, Lent, Nearness, ToSink, ToSource};
use crate::protocol::pools::{Pools, Regions};
use crate::protocol::refusal::{relayable, require, violation, within};
use crate::protocol::{Action, LinkId, RingId, WorkerId, limits};

#[derive(Debug, Default)]
pub(super) struct Source {
    legs: BTreeMap<LegId, SourceLeg>,
    /// Each link's legs, by the sink's names for them.
    links: BTreeMap<LinkId, BTreeMap<LegId, LegId>>,
    last_leg: LegId,
    pub striping: Striping,
    pub unsettled: Unsettled,
    pub channels: OfferingChannels,
}

#[derive(Debug)]
struct SourceLeg {
    link: LinkId,
    theirs: LegId,
    pool: PoolId,
    /// `None` once the leg is refused, and only waits for its sink to close it.
    worker: Option<WorkerId>,
    /// Keeps the pool registered while the sink may be reading it.
    regions: Option<Rc<Regions>>,
    replied: bool,
    asked: bool,
}

impl Source {
    pub fn legs(&self) -> usize {
        self.legs.len()
    }

    /// The worker of each leg between rings.
    pub fn workers(&self) -> impl Iterator<Item = WorkerId> {
        self.legs.values().filter_map(|leg| leg.worker)
    }

    pub fn handle(
        &mut self,
        link: LinkId,
        message: ToSource,
        pools: &Pools,
        cx: &mut Context,
    ) -> Result<()> {
        let ours = |theirs| self.links.get(&link)?.get(&theirs).copied();
        match message {
            ToSource::Open { leg, ring, open } => {
                self.admit((link, leg), (ring, None), open, pools, cx)?
            }
            ToSource::OpenStriped { leg, ring, open, near } => {
                cx.require_version_2(link)?;
                let near = self.striping.accept_nearness(link, near)?;
                self.admit((link, leg), (ring, near), open, pools, cx)?;
            }
            ToSource::Cards(cards) => {
                cx.require_version_2(link)?;
                self.striping.described(link, cards, cx)?;
            }
            ToSource::NoRails => self.striping.forsake_rails(link),
            ToSource::Pong => return Err(violation("a link carried a message that is for a rail")),
            ToSource::Start { leg } => {
                if let Some(id) = ours(leg) {
                    self.striping.update(id, |stripe| stripe.started = true, cx);
                }
            }
            ToSource::Ask { leg, question } => {
                relayable(question.0.len())?;
                if let Some((id, leg)) =
                    ours(leg).and_then(|id| Some((id, self.legs.get_mut(&id)?)))
                {
                    require(!std::mem::replace(&mut leg.asked, true), "a leg asked twice")?;
                    if let Some(worker) = leg.worker {
                        cx.tell_worker(worker, ToWorker::Ask { leg: id, question });
                    }
                }
            }
            ToSource::Close { leg } => {
                if let Some(id) = self.links.get_mut(&link).and_then(|legs| legs.remove(&leg)) {
                    self.close(id, cx);
                }
            }
            ToSource::Lend { lane, .. } | ToSource::LendAs { lane, .. } => {
                if let ToSource::LendAs { lent, .. } = &message {
                    cx.require_version_2(link)?;
                    if matches!(lent, Lent::Device { .. }) && link != LinkId::LOCAL {
                        self.unsettled.note(link);
                    }
                }
                let home = pools.serving(lane.source).map(|pool| pools.rings[&pool.ring].home());
                cx.card(home.unwrap_or_default(), |card| card.handle_as_source(link, message))?;
            }
            ToSource::Settle { link: lost } => {
                cx.require_version_2(link)?;
                // Its connection may be on its way to this thread, with a loan in it.
                if self.striping.rails.values().flat_map(Rails::opening).any(|rail| rail == lost) {
                    self.unsettled.note(lost);
                }
                self.unsettled.ask(link, lost, cx)?;
            }
            ToSource::CloseChannel { channel, error } => {
                cx.require_version_2(link)?;
                relayable(error.to_string().len())?;
                self.channels.closed_by_sink(link, channel, &error, cx);
            }
            ToSource::Credit { slot: Slot { segment, .. } } | ToSource::Recall { segment } => {
                let card = cx.card_where(|card| card.has_borrowed(link, segment));
                cx.card(card, |card| card.handle_as_source(link, message))?;
            }
            ToSource::Notify { id, pool, notice } => {
                require(notice.0.len() <= limits::NOTICE_BYTES, "a notice is too large")?;
                let worker = pools.serving(pool).map(|pool| pool.worker);
                if let Some(worker) = worker.filter(|worker| !cx.congested.contains(worker)) {
                    cx.tell_worker(worker, ToWorker::Notify { pool, notice });
                }
                cx.tell_sink(link, ToSink::Noted { id });
            }
            ToSource::Probe => cx.act(Action::Probe(link)),
        }
        Ok(())
    }

    /// An error is the peer's fault. A leg that cannot be served is only refused.
    fn admit(
        &mut self,
        (link, leg): (LinkId, LegId),
        ring: (RingId, Option<Nearness>),
        open: Open,
        pools: &Pools,
        cx: &mut Context,
    ) -> Result<()> {
        let known = self.links.get(&link).is_some_and(|legs| legs.contains_key(&leg));
        require(!known, "a leg was opened twice")?;
        relayable(open.request.0.len())?;
        let agreed = cx.links[&link].ring_transport().is_some();
        require(agreed, "a leg was opened on a link with no transport between rings")?;
        if let Err(error) = self.open((link, leg), ring, open, pools, cx) {
            cx.failed(Some(link), &error);
            cx.tell_sink(link, ToSink::Refuse { leg, error });
        }
        Ok(())
    }

    fn open(
        &mut self,
        (link, theirs): (LinkId, LegId),
        (ring, their_cards): (RingId, Option<Nearness>),
        mut open: Open,
        pools: &Pools,
        cx: &mut Context,
    ) -> Result<()> {
        let pool = pools.wanted(open.source).map_err(|error| Pools::blame(error, link, cx))?;
        pools.check_ring(pool.ring, link, cx)?;
        // An offer that has outlived a pause may be from a registration that had regions.
        open.direct &= pool.regions.is_some();
        if let Some(transport) = cx.ring_transport(link) {
            open.direct &= transport == Transport::Rdma;
            cx.used(link, transport);
        }
        let our_cards = pools.rings[&pool.ring].near.clone();
        if let Some((theirs, rails)) = their_cards.as_ref().zip(self.striping.rails.get(&link)) {
            // Each pool is registered with its ring's own card, and with no other.
            open.direct &=
                rails.works(Pair { source: our_cards.cards[0], sink: theirs.cards[0] }, cx);
        }
        let of_link = self.links.entry(link).or_default();
        let lane = (link, Lane { source: open.source, ring });
        let (room, clear) =
            (!self.striping.is_crowded(&lane), !cx.congested.contains(&pool.worker));
        let most = limits::LEGS_PER_PEER;
        within(of_link.len() < most, most, "open pulls from one peer")?;
        within(room, limits::LANES_PER_PEER, "pairs of pools that one peer pulls between at once")?;
        within(
            clear,
            limits::CONGESTED_BYTES,
            "bytes of requests that wait for the offering worker",
        )?;
        let id = self.last_leg.fresh();
        of_link.insert(theirs, id);
        let leg = SourceLeg {
            link,
            theirs,
            pool: open.source,
            worker: Some(pool.worker),
            regions: pool.regions.clone().filter(|_| open.direct),
            replied: false,
            asked: false,
        };
        self.legs.insert(id, leg);
        tracing::debug!(request = %open.id, link = link.0, "serving a pull");
        let stripe = Stripe {
            lane,
            ring: pool.ring,
            theirs,
            began: cx.now,
            priority: open.priority,
            started: open.eager,
            // A copy within this agent depends on no peer.
            repeatable: cx.version_of(pool.worker) >= 2 && link != LinkId::LOCAL,
            ready: None,
            our_cards,
            their_cards: their_cards.filter(|_| cx.version_of(pool.worker) >= 2),
            flows: BTreeMap::new(),
        };
        cx.tell_worker(pool.worker, ToWorker::Open { leg: id, open });
        self.striping.look_again(link, cx);
        if let Err(error) = self.striping.add(id, stripe, cx) {
            self.fail(id, error, cx);
        }
        Ok(())
    }

    /// A leg that the worker does not have was closed while the worker's message was on its way.
    fn leg(&mut self, worker: WorkerId, id: LegId) -> Option<&mut SourceLeg> {
        self.legs.get_mut(&id).filter(|leg| leg.worker == Some(worker))
    }

    pub fn reply(&mut self, worker: WorkerId, id: LegId, reply: Payload, cx: &mut Context) {
        let Some(SourceLeg { link, theirs, regions, replied, asked, .. }) = self.leg(worker, id)
        else {
            return;
        };
        let first = !std::mem::replace(replied, true);
        if let Some(regions) = regions.as_ref().filter(|_| first) {
            cx.tell_sink(*link, ToSink::Regions { leg: *theirs, regions: regions.0.clone() });
        }
        // Further replies would make the sink cut off this agent for its worker's fault.
        if first || std::mem::take(asked) {
            cx.tell_sink(*link, ToSink::Reply { leg: *theirs, reply });
        }
    }

    pub fn ready(&mut self, worker: WorkerId, id: LegId, bytes: u64, cx: &mut Context) {
        if self.leg(worker, id).is_some() {
            self.striping.update(id, |stripe| stripe.ready = Some(bytes), cx);
        }
    }

    pub fn refuse(&mut self, worker: WorkerId, id: LegId, error: Error, cx: &mut Context) {
        let Some(leg) = self.leg(worker, id) else { return };
        leg.worker = None;
        cx.failed(Some(leg.link), &error);
        cx.tell_sink(leg.link, ToSink::Refuse { leg: leg.theirs, error });
        self.striping.remove(id, cx);
    }

    /// Shares legs out anew where rails have changed.
    pub fn catch_up(&mut self, cx: &mut Context) {
        self.striping.catch_up(cx).into_iter().for_each(|(id, error)| self.fail(id, error, cx));
    }

    pub fn fail(&mut self, id: LegId, error: Error, cx: &mut Context) {
        if let Some(worker) = self.legs.get(&id).and_then(|leg| leg.worker) {
            cx.tell_worker(worker, ToWorker::Close { leg: id });
            self.refuse(worker, id, error, cx);
        }
    }

    pub fn pool_gone(&mut self, worker: WorkerId, pool: PoolId, error: &Error, cx: &mut Context) {
        let ids = self.legs.iter().filter(|(_, leg)| leg.pool == pool).map(|(id, _)| *id);
        for id in ids.collect::<Vec<_>>() {
            cx.tell_worker(worker, ToWorker::Close { leg: id });
            self.refuse(worker, id, error.clone(), cx);
        }
        self.channels.pool_gone(pool, error, cx);
    }

    fn close(&mut self, id: LegId, cx: &mut Context) {
        self.striping.remove(id, cx);
        if let Some(worker) = self.legs.remove(&id).and_then(|leg| leg.worker) {
            cx.tell_worker(worker, ToWorker::Close { leg: id });
        }
    }

    pub fn link_down(&mut self, link: LinkId, error: &Error, cx: &mut Context) {
        self.channels.link_down(link, error, cx);
        for id in self.links.remove(&link).unwrap_or_default().into_values() {
            self.close(id, cx);
        }
        for rail in self.striping.rails.get(&link).into_iter().flat_map(Rails::opening) {
            self.unsettled.quiet(rail, cx);
        }
        self.striping.link_down(link, cx);
    }
}
