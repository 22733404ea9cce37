//! The sink, or pulling side: the legs that this agent's workers have opened to peers.

mod admission;
mod channels;
mod probes;
mod rails;
mod routes;
mod waiting;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use kvferry::{Error, ErrorKind, Result, Transport};
use kvferry_core::wire::LegId;
use kvferry_core::wire::leg::Payload;
use kvferry_core::wire::local::{Run, Slot, ToWorker};

use self::channels::PullingChannels;
use self::probes::Probes;
use self::rails::PullingRails;
use self::routes::Routes;
pub(super) use self::waiting::LegRequest;
use self::waiting::Waiting;
use crate::policy::DialPolicy;
use crate::protocol::action::{Read, Stage};
use crate::protocol::card::Pulled;
use crate::protocol::context::Context;
use crate::protocol::peer::{Lane, LaneId, Remote, ToSink, ToSource};
use crate::protocol::pools::{Pools, Regions, Ring};
use crate::protocol::refusal::{relayable, require, violation, within};
use crate::protocol::{Action, CardId, LinkId, ReadId, WorkerId, limits};

#[derive(Debug)]
pub(super) struct Sink {
    legs: BTreeMap<LegId, SinkLeg>,
    /// Each worker's open legs, by its names for them.
    workers: BTreeMap<WorkerId, BTreeMap<LegId, LegId>>,
    reads: BTreeMap<ReadId, LegId>,
    last_leg: LegId,
    last_read: ReadId,
    pub rails: PullingRails,
    pub routes: Routes,
    pub probes: Probes,
    pub waiting: Waiting,
    pub channels: PullingChannels,
}

#[derive(Debug)]
struct SinkLeg {
    worker: WorkerId,
    theirs: LegId,
    lane: LaneId,
    /// Those that most likely receive its slots.
    cards: Vec<CardId>,
    began: Instant,
    /// Kept until the source answers, to ask a restarted agent once more.
    unanswered: Option<LegRequest>,
    /// How many replies the source may still send.
    replies: u32,
    started: bool,
    /// This pool's regions and the source's, for the direct path.
    regions: (Option<Rc<Regions>>, Option<Arc<[Remote]>>),
    reads: u32,
    /// Whether the leg only waits for its reads.
    closed: bool,
}

impl SinkLeg {
    fn lend_early(&self, id: LegId, cx: &mut Context) {
        self.cards.iter().for_each(|&card| cx.card(card, |card| card.lend_early(id)));
    }
}

impl Sink {
    pub fn new(own: SocketAddr, policy: DialPolicy) -> Self {
        Self {
            legs: BTreeMap::new(),
            workers: BTreeMap::new(),
            reads: BTreeMap::new(),
            last_leg: LegId::default(),
            last_read: ReadId::default(),
            rails: PullingRails::default(),
            routes: Routes::new(own, policy),
            probes: Probes::default(),
            waiting: Waiting::default(),
            channels: PullingChannels::default(),
        }
    }

    /// The legs that this agent relays, or has yet to send on their way.
    pub fn legs(&self) -> usize {
        self.legs.len() + self.waiting.count()
    }

    /// How many of the worker's legs go between rings.
    pub fn legs_of(&self, worker: WorkerId) -> usize {
        self.workers.get(&worker).map_or(0, BTreeMap::len)
    }

    pub fn has_leg(&self, worker: WorkerId, theirs: LegId) -> bool {
        self.workers.get(&worker).is_some_and(|legs| legs.contains_key(&theirs))
    }

    /// Whether something may still be written straight into the worker's pools.
    pub fn reads_for(&self, worker: WorkerId) -> bool {
        self.reads.values().any(|leg| self.legs[leg].worker == worker)
    }

    /// Opens an admitted leg whose bytes go between rings.
    pub fn relay(
        &mut self,
        link: LinkId,
        transport: Transport,
        request: LegRequest,
        pools: &Pools,
        cx: &mut Context,
    ) {
        let LegRequest { worker, leg: theirs, began, .. } = request;
        let Some(pool) = pools.serving(request.pool).filter(|pool| pool.worker == worker) else {
            return request.fail(None, &ErrorKind::Closed.because("the pool was closed"), cx);
        };
        let ring = &pools.rings[&pool.ring];
        let lane = (link, Lane { source: request.open.source, ring: pool.ring });
        let what = "source pools that one client pulls from at once";
        let usable =
            within(!cx.peek(ring.home(), |card| card.is_crowded(&lane)), limits::LANES, what)
                .and_then(|()| pools.check_ring(pool.ring, link, cx));
        if let Err(error) = usable {
            return request.fail(None, &error, cx);
        }
        let mut open = request.open.clone();
        if link != LinkId::LOCAL {
            open.direct &= transport == Transport::Rdma;
            // The first try of a repeated leg may have named another transport.
            let news = transport != cx.welcome_transport(worker)
                || (request.repeated && cx.transports.len() > 1);
            if news && cx.version_of(worker) >= 2 {
                cx.tell_worker(worker, ToWorker::Carried { leg: theirs, transport });
            }
        }
        cx.used(link, transport);
        tracing::debug!(request = %open.id, peer = %request.agent, "pulling");
        let id = self.last_leg.fresh();
        self.workers.entry(worker).or_default().insert(theirs, id);
        let striped = cx.version_of(worker) >= 2 && self.rails.offer(link, cx);
        let leg = SinkLeg {
            worker,
            theirs,
            lane,
            cards: if striped { ring.near.cards.clone() } else { vec![ring.home()] },
            began,
            unanswered: Some(request).filter(|request| !request.repeated),
            replies: 1,
            started: open.eager,
            regions: (pool.regions.clone().filter(|_| open.direct), None),
            reads: 0,
            closed: false,
        };
        let pulled = Pulled { worker, theirs, lane, striped, fed: false };
        cx.each_card(|card| card.open_pull(id, pulled));
        // The segment goes first, so that the source can send at once.
        if !open.direct {
            leg.lend_early(id, cx);
        }
        self.legs.insert(id, leg);
        let message = match striped {
            true => {
                ToSource::OpenStriped { leg: id, ring: pool.ring, open, near: ring.near.clone() }
            }
            false => ToSource::Open { leg: id, ring: pool.ring, open },
        };
        cx.tell_source(link, message);
    }

    /// A leg that the worker does not have failed while the worker's message was on its way.
    fn leg(&mut self, worker: WorkerId, theirs: LegId) -> Option<(LegId, &mut SinkLeg)> {
        let id = *self.workers.get(&worker)?.get(&theirs)?;
        Some((id, self.legs.get_mut(&id)?))
    }

    pub fn start(&mut self, worker: WorkerId, theirs: LegId, cx: &mut Context) {
        if let Some(request) = self.waiting.get_mut(worker, theirs) {
            request.open.eager = true;
        }
        if let Some((id, leg)) = self.leg(worker, theirs).filter(|(_, leg)| !leg.started) {
            leg.started = true;
            leg.lend_early(id, cx);
            cx.tell_source(leg.lane.0, ToSource::Start { leg: id });
        }
    }

    pub fn ask(
        &mut self,
        worker: WorkerId,
        theirs: LegId,
        question: Payload,
        cx: &mut Context,
    ) -> Result<()> {
        let Some((id, leg)) = self.leg(worker, theirs) else { return Ok(()) };
        relayable(question.0.len())?;
        require(leg.replies == 0 && leg.reads == 0, "a question was asked out of turn")?;
        leg.replies = 1;
        cx.tell_source(leg.lane.0, ToSource::Ask { leg: id, question });
        Ok(())
    }

    pub fn read(&mut self, worker: WorkerId, theirs: LegId, runs: Vec<Run>, cx: &mut Context) {
        let id = self.last_read.fresh();
        let outside = || ErrorKind::Protocol.because("a read lies outside the pools of its leg");
        let ended = || ErrorKind::PeerUnavailable.because("the pull has failed already");
        let read = self.leg(worker, theirs).ok_or_else(ended).and_then(|(leg_id, leg)| {
            let (to, from) =
                leg.regions.0.as_ref().zip(leg.regions.1.clone()).ok_or_else(outside)?;
            let inside =
                |run: &Run| holds(&from, run.from, run.len) && holds(&to.0, run.to, run.len);
            if runs.is_empty() || !runs.iter().all(inside) {
                return Err(outside());
            }
            let most = limits::READS_PER_LEG;
            within(leg.reads < most, most as usize, "running reads from one source")?;
            leg.reads += 1;
            let to = to.0.iter().map(|region| region.id).collect();
            Ok((leg_id, Read { id, link: leg.lane.0, from, to, runs }))
        });
        match read {
            Ok((leg, read)) => {
                self.reads.insert(id, leg);
                cx.act(Action::Read(read));
            }
            Err(error) => {
                cx.tell_worker(worker, ToWorker::Drained { leg: theirs, outcome: Err(error) });
            }
        }
    }

    /// Returns the worker whose read it was.
    pub fn drained(
        &mut self,
        read: ReadId,
        bytes: Result<u64>,
        cx: &mut Context,
    ) -> Option<WorkerId> {
        let id = self.reads.remove(&read)?;
        let leg = self.legs.get_mut(&id).expect("a leg outlives its reads");
        leg.reads -= 1;
        let (worker, link) = (leg.worker, leg.lane.0);
        let outcome = bytes.map(|bytes| cx.received(link, cx.ring_transport(link), bytes));
        let outcome = outcome.inspect_err(|error| cx.failed(Some(link), error));
        if let Err(error) = &outcome
            && cx.links.get(&link).is_some_and(|link| link.should_leave_rdma(error))
        {
            cx.doomed.push_back((link, error.clone()));
        }
        cx.tell_worker(worker, ToWorker::Drained { leg: leg.theirs, outcome });
        self.forget_if_done(id, cx);
        Some(worker)
    }

    pub fn close(&mut self, worker: WorkerId, theirs: LegId, cx: &mut Context) {
        self.waiting.remove(worker, theirs);
        let Some(id) = self.workers.get_mut(&worker).and_then(|legs| legs.remove(&theirs)) else {
            return;
        };
        let leg = self.legs.get_mut(&id).expect("an open leg is known");
        leg.closed = true;
        cx.each_card(|card| _ = card.close_pull(id));
        cx.took(Stage::Leg, leg.began);
        self.forget_if_done(id, cx);
    }

    /// The source keeps its pool registered until it hears of the close, so that waits for the reads.
    fn forget_if_done(&mut self, id: LegId, cx: &mut Context) {
        for (_, leg) in self.legs.extract_if(id..=id, |_, leg| leg.closed && leg.reads == 0) {
            cx.each_card(|card| card.forget_pull(leg.lane));
            cx.tell_source(leg.lane.0, ToSource::Close { leg: id });
        }
    }

    fn fail(&mut self, id: LegId, error: &Error, cx: &mut Context) {
        if let Some(&SinkLeg { worker, theirs, lane, closed: false, .. }) = self.legs.get(&id) {
            cx.failed(Some(lane.0), error);
            cx.tell_worker(worker, ToWorker::Failed { leg: theirs, error: error.clone() });
            self.close(worker, theirs, cx);
        }
    }

    pub fn fail_where(
        &mut self,
        chosen: impl Fn(&LaneId) -> bool,
        error: &Error,
        cx: &mut Context,
    ) {
        let ids = self.legs.iter().filter(|(_, leg)| chosen(&leg.lane)).map(|(id, _)| *id);
        ids.collect::<Vec<_>>().into_iter().for_each(|id| self.fail(id, error, cx));
    }

    /// The worker's rings must have been failed.
    pub fn worker_gone(&mut self, worker: WorkerId, error: &Error, cx: &mut Context) {
        self.waiting.worker_gone(worker);
        for link in self.channels.worker_gone(worker, error, cx) {
            self.waiting.mark_changed(link);
        }
        self.workers.remove(&worker);
    }

    pub fn handle(
        &mut self,
        link: LinkId,
        message: ToSink,
        pools: &Pools,
        cx: &mut Context,
    ) -> Result<()> {
        let is_open = |leg: &&mut SinkLeg| leg.lane.0 == link && !leg.closed;
        match message {
            ToSink::Reply { leg, reply } => {
                let Some(leg) = self.legs.get_mut(&leg).filter(is_open) else { return Ok(()) };
                relayable(reply.0.len())?;
                require(leg.replies > 0, "a reply came that was not asked for")?;
                (leg.replies, leg.unanswered) = (leg.replies - 1, None);
                cx.tell_worker(leg.worker, ToWorker::Reply { leg: leg.theirs, reply });
            }
            ToSink::Regions { leg, regions } => {
                require(regions.len() <= limits::DIRECT_REGIONS, "a pool has too many regions")?;
                let leg = self.legs.get_mut(&leg).filter(is_open);
                if let Some(SinkLeg { regions: (Some(_), theirs @ None), .. }) = leg {
                    *theirs = Some(regions.into());
                }
            }
            ToSink::Refuse { leg, error } => {
                relayable(error.to_string().len())?;
                if self.legs.get_mut(&leg).filter(is_open).is_some() {
                    self.fail(leg, &error, cx);
                }
            }
            ToSink::Need { lane } => {
                let home = pools.rings.get(&lane.ring).map(Ring::home);
                cx.card(home.unwrap_or_default(), |card| card.handle_as_sink(link, message))?;
            }
            ToSink::Filled { slot: Slot { segment, .. }, .. }
            | ToSink::Carry { slot: Slot { segment, .. }, .. }
            | ToSink::Return { segment }
            | ToSink::Unsuitable { segment, .. } => {
                if let ToSink::Unsuitable { .. } = message {
                    cx.require_version_2(link)?;
                }
                cx.card(cx.owner_of(segment), |card| card.handle_as_sink(link, message))?;
            }
            ToSink::OpenRail { rail, from } => self.rails.dial(link, rail, from, cx)?,
            ToSink::Widen { .. } | ToSink::Ping | ToSink::Retire => {
                return Err(violation("a link carried a message that is for a rail"));
            }
            ToSink::Writing => {
                cx.require_version_2(link)?;
                cx.each_card(|card| card.source_writes(link));
            }
            ToSink::Settled { link: lost } => {
                cx.require_version_2(link)?;
                cx.each_card(|card| card.settled(link, lost));
            }
            ToSink::CloseChannel { channel, error } => {
                cx.require_version_2(link)?;
                relayable(error.to_string().len())?;
                self.channel_closed(link, channel, &error, cx);
            }
            ToSink::Noted { id } => self.routes.noted(link, id, cx),
            ToSink::Probe(answer) => self.probes.answered(link, answer, cx)?,
        }
        Ok(())
    }

    /// With `redial`, the peer is known to have restarted or left, so a new dial will not be a long wait.
    pub fn link_down(
        &mut self,
        (link, agent): (LinkId, SocketAddr),
        error: &Error,
        redial: bool,
        cx: &mut Context,
    ) {
        let redial = self.routes.avoid_rdma(link, error, cx) || redial;
        self.routes.link_down(link, agent, error, cx.now);
        self.probes.link_down(link, error, cx);
        self.channels.link_down(link, error, redial, cx);
        let ids = self.legs.iter().filter(|(_, leg)| leg.lane.0 == link).map(|(id, _)| *id);
        let mut unanswered = Vec::new();
        for id in ids.collect::<Vec<_>>() {
            let leg = self.legs.get_mut(&id).expect("it was just seen");
            // A rail's slots can be ahead of the reply, and a second try would bring their tokens twice.
            let mut fed = false;
            cx.each_card(|card| fed |= card.close_pull(id));
            let untouched = !fed && !leg.closed && leg.reads == 0;
            match leg.unanswered.take().filter(|_| redial && untouched) {
                Some(request) => {
                    cx.each_card(|card| card.forget_pull(leg.lane));
                    self.legs.remove(&id);
                    self.workers.entry(request.worker).or_default().remove(&request.leg);
                    unanswered.push(request);
                }
                None => self.fail(id, error, cx),
            }
        }
        self.rails.link_down(link, cx);
        cx.each_card(|card| card.link_down(link));
        unanswered.extend(self.waiting.take(link, |_| true));
        for request in unanswered {
            match (redial && !request.repeated).then(|| self.routes.link(agent, cx)) {
                Some(Ok(next)) => {
                    self.waiting.push(next, LegRequest { repeated: true, ..request });
                    self.waiting.mark_changed(next);
                }
                _ => request.fail(Some(link), error, cx),
            }
        }
    }

    pub fn tick(&mut self, cx: &mut Context) {
        self.rails.tick(cx);
        let card = cx.cards[0].clone();
        self.routes.tick(|link| card.lock().has_pulls(link) || self.channels.uses(link), cx);
        self.channels.tick(cx);
    }
}

fn holds(regions: &[Remote], (region, offset): (u32, u64), len: u64) -> bool {
    let end = offset.checked_add(len).filter(|_| len > 0);
    end.zip(regions.get(region as usize)).is_some_and(|(end, region)| end <= region.len)
}
