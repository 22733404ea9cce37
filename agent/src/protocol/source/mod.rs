//! The source, or offering side: the legs that peers have opened to this agent's workers.

mod borrowed;
mod channels;
mod scheduler;
mod send_rings;
mod unsettled;

use std::collections::BTreeMap;
use std::rc::Rc;

use kvferry::{Error, Result, Transport};
use kvferry_core::wire::leg::Payload;
use kvferry_core::wire::local::{Open, Slot, ToWorker};
use kvferry_core::wire::{LegId, PoolId};

use self::channels::OfferingChannels;
use self::scheduler::{Flow, Scheduler};
use self::unsettled::Unsettled;
use crate::protocol::context::{Context, relayable, require, within};
use crate::protocol::peer::{Lane, Lent, ToSink, ToSource};
use crate::protocol::placement::{Cause, OLD_PEER};
use crate::protocol::pools::{Pools, Regions};
use crate::protocol::{Action, LinkId, RingId, WorkerId, limits};

#[derive(Debug, Default)]
pub(super) struct Source {
    legs: BTreeMap<LegId, SourceLeg>,
    /// Each link's legs, by the sink's names for them.
    links: BTreeMap<LinkId, BTreeMap<LegId, LegId>>,
    last_leg: LegId,
    pub scheduler: Scheduler,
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
                require(ours(leg).is_none(), "a leg was opened twice")?;
                relayable(open.request.0.len())?;
                let agreed = cx.links[&link].ring_transport().is_some();
                require(agreed, "a leg was opened on a link with no transport between rings")?;
                if let Err(error) = self.open(link, leg, ring, open, pools, cx) {
                    cx.failed(Some(link), &error);
                    cx.tell_sink(link, ToSink::Refuse { leg, error });
                }
            }
            ToSource::Start { leg } => {
                ours(leg).into_iter().for_each(|id| self.scheduler.start(id))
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
            ToSource::Lend { lane, segment, slots, slot_len, free } => {
                let lent = Lent::Host(match cx.links[&link].device_loans {
                    true => Cause::PeerOnHost.because("the pulling pool is in host memory"),
                    false => Cause::OldPeer.because(OLD_PEER),
                });
                self.scheduler.borrowed.lend(
                    (link, lane),
                    segment,
                    lent,
                    (slots, slot_len, free),
                    cx.now,
                )?;
            }
            ToSource::LendAs { lent, lane, segment, slots, slot_len, free } => {
                cx.require_version_2(link)?;
                let lent = match lent {
                    Lent::Host(why) => Lent::Host(why.of_peer()),
                    device => device,
                };
                if matches!(lent, Lent::Device { .. }) && link != LinkId::LOCAL {
                    self.unsettled.note(link);
                }
                self.scheduler.borrowed.lend(
                    (link, lane),
                    segment,
                    lent,
                    (slots, slot_len, free),
                    cx.now,
                )?;
            }
            ToSource::Settle { link: lost } => {
                cx.require_version_2(link)?;
                self.unsettled.ask(link, lost, cx)?;
            }
            ToSource::CloseChannel { channel, error } => {
                cx.require_version_2(link)?;
                relayable(error.to_string().len())?;
                self.channels.closed_by_sink(link, channel, &error, cx);
            }
            ToSource::Credit { slot } => self.scheduler.borrowed.credit(link, slot)?,
            ToSource::Recall { segment } => self.scheduler.borrowed.recall(link, segment),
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

    fn open(
        &mut self,
        link: LinkId,
        theirs: LegId,
        ring: RingId,
        mut open: Open,
        pools: &Pools,
        cx: &mut Context,
    ) -> Result<()> {
        let pool = pools.wanted(open.source).map_err(|error| Pools::blame(error, link, cx))?;
        pools.check_ring(pool.ring, link, cx)?;
        if let Some(transport) = cx.ring_transport(link) {
            open.direct &= transport == Transport::Rdma;
            cx.used(link, transport);
        }
        let of_link = self.links.entry(link).or_default();
        let lane = (link, Lane { source: open.source, ring });
        let (room, clear) =
            (!self.scheduler.is_crowded(&lane), !cx.congested.contains(&pool.worker));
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
        self.scheduler.add(id, Flow::new(lane, pool.ring, theirs, open.priority, open.eager));
        cx.tell_worker(pool.worker, ToWorker::Open { leg: id, open });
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

    pub fn ready(&mut self, worker: WorkerId, id: LegId, bytes: u64) {
        if self.leg(worker, id).is_some() {
            self.scheduler.ready(id, bytes);
        }
    }

    pub fn refuse(&mut self, worker: WorkerId, id: LegId, error: Error, cx: &mut Context) {
        let Some(leg) = self.leg(worker, id) else { return };
        leg.worker = None;
        cx.failed(Some(leg.link), &error);
        cx.tell_sink(leg.link, ToSink::Refuse { leg: leg.theirs, error });
        self.scheduler.remove(id);
    }

    /// A copy between two of this agent's rings has failed. Unlike a write, it is over.
    pub fn write_failed(&mut self, slot: Slot, error: Error, cx: &mut Context) {
        let Some(id) = self.scheduler.abandon(slot, cx) else { return };
        self.fail(id, error, cx);
    }

    /// The ring cannot have the host slots that some of its legs wait for.
    pub fn no_send_slots(&mut self, ring: RingId, error: &Error, cx: &mut Context) {
        self.scheduler
            .legs_awaiting_slots(ring)
            .into_iter()
            .for_each(|id| self.fail(id, error.clone(), cx));
    }

    fn fail(&mut self, id: LegId, error: Error, cx: &mut Context) {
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
        self.scheduler.remove(id);
        if let Some(worker) = self.legs.remove(&id).and_then(|leg| leg.worker) {
            cx.tell_worker(worker, ToWorker::Close { leg: id });
        }
    }

    pub fn link_down(&mut self, link: LinkId, error: &Error, cx: &mut Context) {
        self.channels.link_down(link, error, cx);
        for id in self.links.remove(&link).unwrap_or_default().into_values() {
            self.close(id, cx);
        }
        self.scheduler.link_down(link, cx);
    }
}
