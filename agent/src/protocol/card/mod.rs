//! One network card's slots, loans and credits, with no I/O, clock or threads.
//!
//! The card's own thread drives it for the rails that have a connection of their own, which is where
//! nearly all slots go. The front thread takes its lock to add or remove a leg, a ring or a rail, and
//! drives it for the slots that go by way of a link.

mod borrowed;
mod context;
mod flow;
mod front;
mod lender;
mod pace;
mod quarantine;
mod scheduler;
mod send_rings;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Instant;

use kvferry::{Error, Result, Transport};
use kvferry_core::wire::LegId;
use kvferry_core::wire::local::{Slot, ToAgent, ToWorker};

use self::context::Context;
pub(super) use self::context::{Ending, Moved, Report, Settings};
pub(super) use self::flow::{Flow, Share};
pub(super) use self::front::{Counts, Ordered};
use self::lender::Lender;
use self::scheduler::Scheduler;
use super::action::Action;
use super::ids::{CardId, Numbers, RailId, WorkerId};
use super::peer::{LaneId, Lent, ToSink, ToSource};
use super::placement::{Cause, Fallbacks, OLD_PEER, Traffic};
use super::refusal::{relayable, require, violation};

#[derive(Debug)]
pub struct Card {
    scheduler: Scheduler,
    lender: Lender,
    /// The open legs of this agent's workers' pulls.
    pulls: BTreeMap<LegId, Pulled>,
    cx: Context,
    /// Whether the card's thread has been woken for the actions that wait for it.
    woken: bool,
    /// The same for the front thread and its reports.
    front_knows: bool,
}

/// Where a leg's slots are delivered.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pulled {
    pub worker: WorkerId,
    /// The worker's name for the leg.
    pub theirs: LegId,
    /// By its link.
    pub lane: LaneId,
    /// Whether its slots may come over any of the link's rails.
    pub striped: bool,
    /// Whether the worker has been given any of its slots.
    pub fed: bool,
}

/// The calls of the card's own thread.
impl Card {
    /// Call this each time that the lock is taken.
    pub fn begin(&mut self, now: Instant) {
        (self.cx.now, self.cx.on_front) = (now.max(self.cx.now), false);
        self.front_knows = !self.cx.for_front.is_empty();
    }

    /// Moves the things to do into `actions`, and says whether the front thread must be woken to take
    /// its own. Only `ToWorker`, `ToSource`, `ToSink`, `Write`, `Store` and `Measured` come here.
    pub fn finish(&mut self, actions: &mut Vec<Action>) -> bool {
        self.scheduler.run(&mut self.cx);
        self.woken = false;
        actions.extend(self.cx.for_card.drain(..));
        !self.front_knows && !self.cx.for_front.is_empty()
    }

    /// A worker's answer about a slot. After an error, [dismiss](Self::dismiss) it.
    pub fn handle_worker(&mut self, worker: WorkerId, message: ToAgent) -> Result<()> {
        match message {
            ToAgent::Filled { slot, chunk } => {
                self.scheduler.filled(worker, slot, chunk, &mut self.cx)
            }
            ToAgent::Emptied { slot } => self.lender.emptied(worker, slot, &mut self.cx),
            _ => Err(violation("a queue carried a message that is not about a slot")),
        }
    }

    /// Has the front thread cut the worker off.
    pub fn dismiss(&mut self, worker: WorkerId, error: Error) {
        self.cx.report(Report::Dismissed(worker, error));
    }

    /// A message from the sink of a rail.
    pub fn hear_sink(&mut self, rail: RailId, message: Result<ToSource>) {
        self.on_rail(rail, |card| card.handle_as_source(rail, message?));
    }

    /// A message from the source of a rail.
    pub fn hear_source(&mut self, rail: RailId, message: Result<ToSink>) {
        self.on_rail(rail, |card| card.handle_as_sink(rail, message?));
    }

    /// A peer that breaks the protocol on a rail loses its whole link.
    fn on_rail(&mut self, rail: RailId, event: impl FnOnce(&mut Self) -> Result<()>) {
        if self.cx.is_wired(rail)
            && let Err(error) = event(self)
        {
            self.cx.doom(rail, error);
            self.end_rail(rail, Ending::Lost);
        }
    }

    /// The outcome of an [`Action::Write`] that [`Self::finish`] gave.
    pub fn written(&mut self, rail: RailId, slot: Slot, outcome: Result<()>) {
        match outcome {
            Ok(()) => self.scheduler.written(rail, slot, &mut self.cx),
            Err(error) => self.fail_rail(rail, error),
        }
    }

    /// The rail's connection has ended.
    pub fn rail_lost(&mut self, rail: RailId) {
        self.end_rail(rail, Ending::Lost);
    }
}

impl Card {
    pub(super) fn new(
        id: CardId,
        now: Instant,
        settings: Settings,
        shared: (Numbers, Fallbacks),
    ) -> Self {
        let cx = Context {
            id,
            now,
            settings,
            rails: BTreeMap::new(),
            for_front: VecDeque::new(),
            for_card: VecDeque::new(),
            on_front: true,
            moved: Moved::default(),
            carried: Moved::default(),
            moved_through: Traffic::default(),
            numbers: shared.0,
            fallbacks: shared.1,
            elsewhere: BTreeSet::new(),
        };
        let (scheduler, lender) = (Scheduler::default(), Lender::default());
        Self { scheduler, lender, pulls: BTreeMap::new(), cx, woken: false, front_knows: false }
    }

    pub(super) fn handle_as_source(&mut self, rail: RailId, message: ToSource) -> Result<()> {
        let (borrowed, cx) = (&mut self.scheduler.borrowed, &mut self.cx);
        match message {
            ToSource::Lend { lane, segment, slots, slot_len, free } => {
                let lent = Lent::Host(match cx.rails[&rail].device_loans {
                    true => Cause::PeerOnHost.because("the pulling pool is in host memory"),
                    false => Cause::OldPeer.because(OLD_PEER),
                });
                borrowed.lend((rail, lane), segment, lent, (slots, slot_len, free), cx)
            }
            ToSource::LendAs { lent, lane, segment, slots, slot_len, free } => {
                let lent = match lent {
                    Lent::Host(why) => Lent::Host(why.of_peer()),
                    device => device,
                };
                borrowed.lend((rail, lane), segment, lent, (slots, slot_len, free), cx)
            }
            ToSource::Credit { slot } => borrowed.credit(rail, slot),
            ToSource::Recall { segment } => {
                borrowed.recall(rail, segment);
                Ok(())
            }
            ToSource::Pong => {
                let mut asked = false;
                cx.pace(rail, |pace, now| asked = pace.pong(now));
                require(asked, "a ping was answered that was not sent")
            }
            _ => Err(violation("a rail carried a message that is for its link")),
        }
    }

    pub(super) fn handle_as_sink(&mut self, rail: RailId, message: ToSink) -> Result<()> {
        let (lender, cx) = (&mut self.lender, &mut self.cx);
        let (link, wired) = (cx.rails[&rail].link, cx.is_wired(rail));
        match message {
            ToSink::Need { lane } => lender.want((rail, lane), cx),
            ToSink::Widen { lane, segments } => lender.widen((rail, lane), segments, cx),
            ToSink::Filled { leg, slot, chunk } => {
                let (_, lane) = lender.granted(rail, slot, chunk.len)?;
                require(chunk.payload <= chunk.len, "a slot overflows")?;
                relayable(chunk.contents.0.len())?;
                cx.rails.entry(rail).and_modify(|rail| rail.progressed = Some(cx.now));
                cx.received(rail, chunk.payload as u64);
                match self.pulls.get_mut(&leg).filter(|leg| leg.lane.0 == link) {
                    Some(leg) => {
                        let its_own = leg.lane.1 == lane && (leg.striped || !wired);
                        require(its_own, "a slot of another lane was used")?;
                        lender.hand_over(slot, chunk.payload, cx);
                        leg.fed = true;
                        let arrived = ToWorker::Arrived { leg: leg.theirs, slot, chunk };
                        cx.tell_worker_by(wired, leg.worker, arrived);
                    }
                    None => cx.tell_source(rail, ToSource::Credit { slot }),
                }
            }
            ToSink::Carry { slot, bytes } => {
                lender.granted(rail, slot, bytes.len())?;
                cx.act_on(rail, Action::Store(rail, slot, bytes));
            }
            ToSink::Return { segment } => {
                // The front thread may lend it on before this thread has stored what nobody wants.
                let unwanted =
                    |slot: &Slot| slot.segment == segment && !lender.is_scattering(*slot);
                cx.for_card.retain(|it| !matches!(it, Action::Store(_, slot, _) if unwanted(slot)));
                lender.returned(rail, segment, None, cx)?;
            }
            ToSink::Unsuitable { segment, why } => {
                lender.returned(rail, segment, Some(why.of_peer()), cx)?;
            }
            ToSink::Ping => cx.tell_source(rail, ToSource::Pong),
            ToSink::Retire => self.end_rail(rail, Ending::Retired),
            _ => return Err(violation("a rail carried a message that is for its link")),
        }
        Ok(())
    }

    /// After a failed write nobody knows what has landed or will, so the sink is told to quarantine all
    /// that it has lent on the rail. It hears that after every slot that did arrive.
    pub(super) fn fail_rail(&mut self, rail: RailId, error: Error) {
        if self.cx.is_wired(rail) {
            self.cx.tell_sink(rail, ToSink::Retire);
            self.end_rail(rail, Ending::Failed(error));
        }
    }

    fn end_rail(&mut self, rail: RailId, ending: Ending) {
        if self.cx.is_wired(rail) {
            self.remove_rail(rail);
            self.cx.report(Report::RailDown(rail, ending));
        }
    }

    fn remove_rail(&mut self, rail: RailId) {
        self.scheduler.rail_down(rail, &mut self.cx);
        self.lender.rail_down(rail, &mut self.cx);
        if let Some(gone) = self.cx.rails.remove(&rail)
            && gone.transport == Some(Transport::Tcp)
            && gone.pace.is_writing()
        {
            self.cx.act(Action::Sever(gone.address));
        }
        self.cx.for_card.retain(|it| !matches!(it, Action::Write(write) if write.link == rail));
    }
}
