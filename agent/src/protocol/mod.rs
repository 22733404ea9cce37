//! The state machine that makes the agent's decisions. It has no I/O, clock or threads.
//!
//! Its inputs are events, each with the current time. Its outputs are [`Action`]s for the server to
//! carry out.
//!
//! The agent knows neither the layout of a cache nor the secret key of an offer. It relays the
//! messages of the two workers' libraries, which check those. It decides only which staging slot is
//! sent where, and when.

mod action;
mod allocation;
mod card;
mod cards;
mod channel;
mod context;
mod ids;
mod inquiry;
pub mod limits;
mod link;
pub mod negotiation;
pub mod peer;
mod placement;
mod pools;
mod refusal;
mod silence;
mod sink;
mod slots;
mod source;
mod status;
mod workers;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use kvferry::{Error, Result, Transport};
use kvferry_core::limits::SILENCE;
use kvferry_core::wire::ChannelId;
use kvferry_core::wire::leg::Payload;
use kvferry_core::wire::local::{ToWorker, Welcome};

pub use self::action::{
    Action, Connect, Ending, Handover, Measure, Order, Pair, Place, Purpose, Reach, Read, Segment,
    Stage, Trial, Write,
};
pub use self::card::Card;
pub use self::cards::{Hardware, Locator, SharedCard};
use self::context::Context;
pub use self::ids::{CardId, LinkId, OrderId, RailId, ReadId, RingId, WorkerId};
use self::inquiry::Inquiries;
use self::link::Link;
use self::negotiation::Agreement;
use self::peer::{Claim, Introduction, Process, Secret, ToSink, ToSource, Verdict};
pub use self::placement::{Cause, DeviceRings, Fallback, Location, Traffic};
use self::pools::Pools;
use self::sink::Sink;
use self::source::Source;
pub use self::status::{
    CardState, CardStatus, PeerStatus, RailDirection, RailState, RailStatus, RingStatus, Status,
    WorkerStatus,
};
use self::workers::Worker;
use crate::policy::DialPolicy;

/// One agent's whole state.
#[derive(Debug)]
pub struct Core {
    welcome: Welcome,
    workers: BTreeMap<WorkerId, Worker>,
    pools: Pools,
    source: Source,
    sink: Sink,
    cx: Context,
    last_worker: WorkerId,
    next_tick: Instant,
    /// Whether the last tick came after a pause of this agent.
    was_paused: bool,
    silence: Duration,
    /// Workers report the transfers that fail or take this long, and with `None` none.
    slow: Option<Duration>,
    inquiries: Inquiries,
    draining: bool,
}

impl Core {
    pub fn new(now: Instant, welcome: Welcome, policy: DialPolicy) -> Self {
        Self {
            workers: BTreeMap::new(),
            pools: Pools::default(),
            source: Source::default(),
            sink: Sink::new(welcome.address, policy),
            cx: Context::new(now, &welcome),
            last_worker: WorkerId::default(),
            next_tick: now,
            was_paused: false,
            silence: SILENCE,
            slow: None,
            inquiries: Inquiries::default(),
            draining: false,
            welcome,
        }
    }

    /// Gives the agent these transports, best first, in place of the one in its `Welcome`, and says
    /// how many connections each channel that it dials has.
    #[must_use]
    pub fn with_transports(mut self, transports: Vec<Transport>, connections: usize) -> Self {
        self.cx.set_transports(self.welcome.address, transports);
        self.cx.connections = connections;
        self
    }

    /// Says where the rings of GPUs' pools go, and which process this is, for its peers' sake.
    #[must_use]
    pub fn with_gpus(mut self, device_rings: DeviceRings, process: Process) -> Self {
        (self.cx.device_rings, self.cx.process) = (device_rings, process);
        self.cx.make_cards();
        self
    }

    /// Gives the agent network cards, each with a thread that drives its [`Card`].
    #[must_use]
    pub fn with_hardware(mut self, hardware: Hardware) -> Self {
        self.cx.hardware = Some(hardware);
        self.cx.make_cards();
        self
    }

    /// Says how long a worker may be quiet while something waits for it.
    #[must_use]
    pub fn with_silence(mut self, silence: Duration) -> Self {
        self.silence = silence;
        self
    }

    /// Asks for an [`Action::Ended`] of each transfer that fails, or takes at least this long.
    #[must_use]
    pub fn with_endings(mut self, slow: Duration) -> Self {
        self.slow = Some(slow);
        self
    }

    /// Puts at most this many bytes in a slot, so that a benchmark sees the cost of the protocol alone.
    #[must_use]
    pub fn with_fill_bytes(mut self, bytes: usize) -> Self {
        self.cx.fill_bytes = bytes;
        self.cx.make_cards();
        self
    }

    /// The next thing to do. Call it until it returns `None` after any events.
    pub fn poll_action(&mut self) -> Option<Action> {
        loop {
            if let Some((link, error)) = self.cx.doomed.pop_front() {
                self.close_link(link, error);
                continue;
            }
            if let Some(report) = self.cx.reports.pop_front() {
                self.take_report(report);
                continue;
            }
            self.sink.place_waiting(&self.pools, &mut self.cx);
            if self.cx.actions.is_empty() {
                self.source.catch_up(&mut self.cx);
                self.cx.each_card(Card::schedule);
                self.pools.sweep(&mut self.cx);
            }
            if !(self.cx.doomed.is_empty() && self.cx.reports.is_empty()) {
                continue;
            }
            let now = self.cx.now;
            match self.cx.actions.pop_front()? {
                Action::ToSource(LinkId::LOCAL, message) => {
                    self.handle_as_source(now, LinkId::LOCAL, message);
                }
                Action::ToSink(LinkId::LOCAL, message) => {
                    self.handle_as_sink(now, LinkId::LOCAL, message);
                }
                Action::ToSource(link, _)
                | Action::ToSink(link, _)
                | Action::Write(Write { link, .. })
                | Action::Connect(Connect { link, .. })
                | Action::Try(Trial { link, .. })
                    if !self.cx.links.contains_key(&link) => {}
                Action::Reach(Reach { link, .. })
                    if !self.cx.card_ids().any(|id| self.cx.peek(id, |card| card.knows(link))) => {}
                action => return Some(action),
            }
        }
    }

    /// The transports to propose on a link that is being dialled or, with none, to a caller.
    pub fn proposal(&self, link: Option<LinkId>) -> &[Transport] {
        let link = link.and_then(|id| self.cx.links.get(&id));
        link.map_or(&self.cx.transports, |link| &link.transports)
    }

    /// An authenticated peer has dialled this agent. `None` if there are too many.
    pub fn link_accepted(&mut self, address: SocketAddr, agreement: Agreement) -> Option<LinkId> {
        let callers = self.cx.links.values().filter(|link| !link.dialled).count() - 1;
        let link = (callers < limits::PEERS).then(|| self.cx.last_link.fresh())?;
        self.cx.links.insert(link, Link::accepted(address, agreement));
        self.cx.meet(link);
        Some(link)
    }

    /// What to send first on an accepted link, if both sides speak version 2. `secret` must be random.
    pub fn introduce(&mut self, link: LinkId, secret: Secret) -> Introduction {
        let known = |link: &mut Link| (link.introduced, link.secret) = (true, Some(secret));
        self.cx.links.entry(link).and_modify(known);
        Introduction { process: self.cx.process.clone(), link, secret }
    }

    /// What a dialled peer has said of itself. It comes before `link_up`.
    pub fn introduced(&mut self, link: LinkId, source: Introduction) {
        let known = |link: &mut Link| (link.introduced, link.source) = (true, Some(source));
        self.cx.links.entry(link).and_modify(known);
    }

    /// A dialled peer has been authenticated, and has greeted.
    pub fn link_up(&mut self, now: Instant, link: LinkId, agreement: Agreement) {
        self.cx.now = now;
        if let Some(state) = self.cx.links.get_mut(&link) {
            state.come_up(agreement);
            self.sink.waiting.mark_changed(link);
            self.cx.meet(link);
        }
    }

    /// The link is lost, or was never made. `refused` means that the peer's host has said so, as it
    /// does after a restart, so that what the peer has not answered is worth asking again.
    pub fn link_down(&mut self, now: Instant, link: LinkId, error: &Error, refused: bool) {
        self.cx.now = now;
        let Some(&Link { address, up, .. }) = self.cx.links.get(&link) else { return };
        self.source.link_down(link, error, &mut self.cx);
        self.sink.link_down((link, address), error, refused && up, &mut self.cx);
        self.cx.links.remove(&link);
    }

    /// The answer to an [`Action::Connect`]: the source's verdict, or why there was none. With a
    /// [`Handover`], give the worker every connection. Otherwise close them.
    pub fn connected(
        &mut self,
        now: Instant,
        link: LinkId,
        channel: Option<ChannelId>,
        outcome: Result<Verdict, String>,
    ) -> Option<Handover> {
        self.cx.now = now;
        self.sink.connected(link, channel, outcome, &mut self.cx)
    }

    /// What to answer a TCP connection from a member of the cluster.
    pub fn judge(&self, claim: &Claim) -> Verdict {
        match claim.rail {
            Some(_) => self.source.striping.judge(claim, &self.cx),
            None => self.source.channels.judge(claim, &self.pools, &self.cx),
        }
    }

    /// A connection has been told that its claim is accepted. With no [`Handover`], close it.
    pub fn accepted(&mut self, now: Instant, claim: &Claim) -> Option<Handover> {
        self.cx.now = now;
        self.source.channels.admit(claim, &self.pools, &mut self.cx)
    }

    /// The last write of a link or a rail that is down has ended.
    pub fn link_quiet(&mut self, link: LinkId) {
        self.source.unsettled.quiet(link, &mut self.cx);
    }

    /// The answer to an [`Action::Probe`].
    pub fn probe_offered(&mut self, now: Instant, link: LinkId, answer: Result<Payload>) {
        self.cx.now = now;
        self.cx.tell_sink(link, ToSink::Probe(answer));
    }

    fn close_link(&mut self, link: LinkId, error: Error) {
        if link != LinkId::LOCAL && self.cx.links.contains_key(&link) {
            self.cx.act(Action::Close(link, error.clone()));
            self.link_down(self.cx.now, link, &error, false);
        }
    }

    /// Whether the link has more unsent than [`limits::CONGESTED_BYTES`].
    pub fn link_congested(&mut self, link: LinkId, congested: bool) {
        if let Some(link) = self.cx.links.get_mut(&link) {
            link.congested = congested;
        }
    }

    /// A message from a peer that has dialled this agent.
    pub fn handle_as_source(&mut self, now: Instant, link: LinkId, message: ToSource) {
        self.on_link(now, link, |core| {
            core.source.handle(link, message, &core.pools, &mut core.cx)
        });
    }

    /// A message from a peer that this agent has dialled.
    pub fn handle_as_sink(&mut self, now: Instant, link: LinkId, message: ToSink) {
        self.on_link(now, link, |core| core.sink.handle(link, message, &core.pools, &mut core.cx));
    }

    /// Takes an event of a link that is still open. An error closes the link before its next event.
    fn on_link(&mut self, now: Instant, link: LinkId, event: impl FnOnce(&mut Self) -> Result<()>) {
        self.cx.now = now;
        if self.cx.is_up(link)
            && let Err(error) = event(self)
        {
            self.close_link(link, error);
        }
    }

    /// A direct read has ended, with the bytes that it brought.
    pub fn drained(&mut self, now: Instant, read: ReadId, bytes: Result<u64>) {
        self.cx.now = now;
        if let Some(worker) = self.sink.drained(read, bytes, &mut self.cx) {
            self.hang_up_if_done(worker);
        }
    }

    pub fn poll_timeout(&self) -> Instant {
        self.next_tick
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        self.cx.now = now;
        let Some(late) = now.checked_duration_since(self.next_tick) else { return };
        self.next_tick = now + limits::TICK;
        self.watch_workers(late);
        self.advance_inquiries();
        // What peers did during a pause is heard before any is found slow, unless pauses go on.
        if !std::mem::replace(&mut self.was_paused, late > limits::PAUSE) && self.was_paused {
            return;
        }
        self.drop_stuck_workers();
        let idle = if self.draining { Duration::ZERO } else { limits::LOAN_IDLE };
        self.cx.each_card(|card| card.tick(idle));
        self.source.striping.tick(&mut self.cx);
        self.sink.tick(&mut self.cx);
        if self.draining && self.sink.legs() == 0 {
            self.cx.each_card(Card::recall_all);
        }
    }

    /// From now on workers start nothing new, and what is open goes on.
    pub fn drain(&mut self) {
        self.draining = true;
        for (&id, _) in self.workers.iter().filter(|(_, worker)| worker.is_attached()) {
            self.cx.tell_worker(id, ToWorker::Draining);
        }
    }

    /// Whether the agent drains, and can leave with no loss to anybody.
    pub fn is_drained(&self) -> bool {
        self.draining
            && self.workers.values().all(Worker::is_drained)
            && self.source.legs() + self.sink.legs() == 0
            && self.source.channels.legs() == 0
            && self.card_counts().all(|counts| counts.lent == 0 && !counts.borrows)
            && !self.sink.routes.is_delivering(&self.cx)
    }
}
