//! The state machine behind the library's offers and pulls. It has no I/O, clock or threads.
//!
//! Its inputs are the application's calls and the agent's messages, each with the current time. Its
//! outputs are messages to send, events to report and copies to run.
//!
//! The engine decides when a transfer's blocks may be reused, and does not rely on the agent for
//! that. Each transfer has a [`Gate`], which every copy must enter before it touches the blocks.
//! Ending the transfer closes the gate, and the end is reported once the last copy has left.

mod frames;
mod gate;
mod job;
mod journal;
mod sink;
mod source;

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gate::Gate;
pub use job::Job;
use job::Task;
use journal::{Journal, Timeline};
use sink::Sink;
pub use sink::{NewPull, Path, PullStats};
use source::Source;
pub use source::{Mark, NewOffer, Step, WaitingPull, refusal};

use crate::error::{Error, ErrorKind, Result, ensure};
pub use crate::geometry::Layout;
use crate::limits;
pub use crate::wire::OfferEnd;
use crate::wire::PoolId;
use crate::wire::leg::{News, Notice, Payload};
use crate::wire::local::{Holding, Slot, ToAgent, ToWorker, Welcome};
use crate::wire::ticket::{Key, Ticket};
use crate::wire::transfer::{Outcome, Transfer};

crate::ids! {
    OfferId;
    PullId;
}

/// What callers wait for.
#[derive(Debug)]
pub enum Event {
    OfferEnded(OfferId, OfferEnd),
    /// The pull's first `layers` are in place.
    PullAdvanced(PullId, PullStats),
    PullEnded(PullId, Result<PullStats>),
    /// Ends an [`Engine::watch`].
    PullsWait((PoolId, Key), Result<Vec<WaitingPull>>),
}

#[derive(Debug, Default)]
struct Output {
    messages: VecDeque<ToAgent>,
    events: VecDeque<Event>,
    journal: Journal,
}

impl Output {
    fn send(&mut self, message: ToAgent) {
        self.messages.push_back(message);
    }

    /// A transfer has ended.
    fn record(
        &mut self,
        timeline: &Timeline,
        outcome: Outcome,
        describe: impl FnOnce(Instant) -> Transfer,
    ) {
        self.messages.extend(self.journal.entry(timeline, outcome, describe));
    }

    fn notify(&mut self, tickets: &[Ticket], news: &News) {
        for Ticket { address, key, .. } in tickets {
            let notice = Payload::new(&Notice { key: *key, news: news.clone() });
            self.send(ToAgent::Notify { agent: address.agent, pool: address.pool, notice });
        }
    }
}

/// All the offers and pulls of one client.
#[derive(Debug)]
pub struct Engine {
    /// The agent, or why there is none.
    agent: Result<Welcome>,
    /// Set while the agent is connected and says nothing.
    silence: Option<Error>,
    /// Where the tickets of the open offers lead.
    address: Option<SocketAddr>,
    /// Counts lost agents. A job from an earlier one answers nobody.
    epoch: u64,
    pools: BTreeMap<PoolId, Pool>,
    source: Source,
    sink: Sink,
    tasks: VecDeque<Task>,
    out: Output,
    reported: Holding,
}

#[derive(Clone, Debug)]
struct Pool {
    layout: Arc<Layout>,
    /// Whether the agent has mapped the pool for the direct path.
    direct: bool,
    /// Whether the present agent knows the pool.
    registered: bool,
    /// Why it does not, if it has been asked.
    refusal: Option<Error>,
}

impl Engine {
    /// `seed` should be random: it sets this client's checksums apart from all others.
    pub fn new(seed: u64) -> Self {
        Self {
            agent: Err(ErrorKind::AgentUnavailable.because("not connected to an agent yet")),
            silence: None,
            address: None,
            epoch: 0,
            pools: BTreeMap::new(),
            source: Source::default(),
            sink: Sink::new(seed),
            tasks: VecDeque::new(),
            out: Output::default(),
            reported: Holding::default(),
        }
    }

    pub fn agent(&self) -> Result<&Welcome> {
        let welcome = self.agent.as_ref().map_err(Error::clone)?;
        self.silence.clone().map_or(Ok(welcome), Err)
    }

    /// Whether the agent would take an offer or a pull now.
    pub fn is_available(&self) -> bool {
        self.agent.is_ok() && self.silence.is_none() && !self.source.draining
    }

    /// Whether there is an agent, even a silent one.
    pub fn is_connected(&self) -> bool {
        self.agent.is_ok()
    }

    pub fn connected(&mut self, welcome: Welcome) {
        if self.address.replace(welcome.address) != Some(welcome.address) {
            self.source.end_where(|_| true, OfferEnd::AgentLost, &mut self.out);
        }
        (self.agent, self.silence) = (Ok(welcome), None);
        self.source.set_draining(false, &mut self.out);
        // This agent has not heard of the offers that were kept.
        self.reported = Holding::default();
    }

    /// The agent lives, and does not answer. Pulls end, and nothing starts until [`Self::heard`]. Offers
    /// need no agent to stay open. Says whether this is news.
    pub fn silent(&mut self, now: Instant, error: Error) -> bool {
        self.sink.end_where(now, |_| true, &error, &mut self.out);
        self.silence.replace(error).is_none()
    }

    pub fn heard(&mut self) {
        self.silence = None;
    }

    /// The agent has given this worker up, and lives. Every pull and leg ends, and the offers stay open
    /// for the next connection.
    pub fn dropped(&mut self, now: Instant, error: Error) {
        self.sink.end_where(now, |_| true, &error, &mut self.out);
        self.source.close_legs(&mut self.out);
        self.agent = Err(error);
    }

    /// Ends every offer and pull. Direct reads hold their pulls open until [`Self::disconnected`].
    pub fn end_all(&mut self, now: Instant, error: Error) {
        let end = match error.kind() {
            ErrorKind::Closed => OfferEnd::Revoked,
            _ => OfferEnd::AgentLost,
        };
        self.source.end_where(|_| true, end, &mut self.out);
        self.end_watches(|_| true, &error);
        self.sink.end_where(now, |_| true, &error, &mut self.out);
        self.agent = Err(error);
    }

    /// Whether the agent may still be writing to blocks. Its connection must then be kept, since only
    /// its answer or its exit says when that has stopped.
    pub fn awaits_reads(&self) -> bool {
        self.sink.awaits_reads()
    }

    /// The connection is gone, after [`Self::end_all`] or [`Self::dropped`].
    pub fn disconnected(&mut self, now: Instant) {
        self.sink.forget_reads(now, &mut self.out);
        self.source.close_legs(&mut self.out);
        self.pools.values_mut().for_each(|pool| pool.registered = false);
        self.tasks.clear();
        self.out.messages.clear();
        self.out.journal.slow = None;
        self.reported = Holding::default();
        self.epoch += 1;
    }

    /// The agent has taken the pool, for the first time or again.
    pub fn add_pool(&mut self, id: PoolId, layout: Arc<Layout>, direct: bool) {
        self.pools.insert(id, Pool { layout, direct, registered: true, refusal: None });
        self.source.add_pool(id);
    }

    /// A new agent has not taken the pool. Says whether that is news.
    pub fn refuse_pool(&mut self, id: PoolId, error: &Error) -> bool {
        self.pools.get_mut(&id).is_some_and(|pool| pool.refusal.replace(error.clone()).is_none())
    }

    pub fn remove_pool(&mut self, now: Instant, id: PoolId) {
        self.source.remove_pool(id, &mut self.out);
        self.sink.end_where(now, |pool| pool == id, &pool_closed(), &mut self.out);
        self.end_watches(|pool| pool == id, &pool_closed());
        self.pools.remove(&id);
        self.out.send(ToAgent::Unregister { pool: id });
    }

    fn pool(&self, id: PoolId) -> Result<(Pool, Welcome)> {
        let agent = self.agent()?.clone();
        let pool = self.pools.get(&id).ok_or_else(pool_closed)?;
        if let Some(why) = &pool.refusal {
            return Err(ErrorKind::AgentUnavailable.because(format!(
                "the pool cannot be registered with a new agent for now: {why}"
            )));
        }
        ensure!(
            pool.registered,
            AgentUnavailable,
            "the pool is being registered with a new agent; retry"
        );
        if self.source.draining {
            return Err(shutting_down());
        }
        Ok((pool.clone(), agent))
    }

    /// Nothing of the offer is read until [`Self::mark_ready`] says so.
    pub fn offer(&mut self, now: Instant, pool: PoolId, offer: NewOffer) -> Result<OfferId> {
        let (state, _) = self.pool(pool)?;
        self.source.offer(now, pool, state, offer, &mut self.out)
    }

    /// Checks a step of the prefill, takes its new blocks and restarts the lease.
    pub fn advance(&mut self, now: Instant, id: OfferId, step: Step) -> Result<Option<Mark>> {
        self.source.advance(now, id, step, &mut self.out)
    }

    pub fn mark_ready(&mut self, id: OfferId, mark: Mark) {
        self.source.mark_ready(id, mark, &mut self.out);
    }

    /// Says whether the offer was still open.
    pub fn renew(&mut self, now: Instant, id: OfferId, lease: Duration) -> Result<bool> {
        check_duration("lease", lease)?;
        Ok(self.source.renew(now, id, lease, &mut self.out))
    }

    pub fn end_offer(&mut self, id: OfferId, end: OfferEnd) {
        self.source.end(id, end, &mut self.out);
    }

    /// The pulls under a key that wait for its offer, or are being served by it.
    pub fn waiting(&self, pool: PoolId, key: Key) -> Result<Vec<WaitingPull>> {
        self.pool(pool)?;
        Ok(self.source.waiting((pool, key.split().0)))
    }

    /// Asks for one [`Event::PullsWait`], once [`Self::waiting`] has any or fails. Returns its name.
    pub fn watch(&mut self, pool: PoolId, key: Key) -> Result<(PoolId, Key)> {
        self.pool(pool)?;
        let name = (pool, key.split().0);
        self.source.watched.insert(name);
        self.source.tell_watcher(name, &mut self.out);
        Ok(name)
    }

    pub fn unwatch(&mut self, name: (PoolId, Key)) {
        self.source.watched.remove(&name);
    }

    fn end_watches(&mut self, in_pool: impl Fn(PoolId) -> bool, error: &Error) {
        let ended = self.source.watched.extract_if(.., |(pool, _)| in_pool(*pool));
        self.out.events.extend(ended.map(|name| Event::PullsWait(name, Err(error.clone()))));
    }

    /// Nothing is asked for until [`Self::start_pull`].
    pub fn pull(&mut self, now: Instant, pool: PoolId, pull: NewPull) -> Result<PullId> {
        let (state, agent) = self.pool(pool)?;
        self.sink.pull(now, pool, state, agent, pull)
    }

    pub fn start_pull(&mut self, now: Instant, id: PullId) {
        self.sink.start(now, id, &mut self.out);
    }

    /// An error of kind `Cancelled` also releases the tickets.
    pub fn end_pull(&mut self, now: Instant, id: PullId, error: Error) {
        self.sink.end(now, id, error, &mut self.out);
    }

    pub fn notify(&mut self, tickets: &[Ticket], news: &News) -> Result<()> {
        if let News::Renew(lease) = news {
            check_duration("lease", *lease)?;
        }
        self.agent()?;
        self.out.notify(tickets, news);
        Ok(())
    }

    /// Takes the agent's messages about legs and notices. The others are for the connection.
    pub fn handle(&mut self, now: Instant, message: ToWorker) {
        self.handle_timeout(now);
        let (source, sink, out) = (&mut self.source, &mut self.sink, &mut self.out);
        match message {
            ToWorker::Fill { leg, slot, capacity } => {
                self.tasks.push_back(Task::Gather { leg, slot, capacity });
            }
            ToWorker::Arrived { leg, slot, chunk } => {
                self.tasks.push_back(Task::Scatter { leg, slot, chunk });
            }
            ToWorker::Reply { leg, reply } => sink.reply(now, leg, &reply, out),
            ToWorker::Carried { leg, transport } => sink.carried(leg, transport),
            ToWorker::Drained { leg, outcome } => sink.drained(now, leg, outcome, out),
            ToWorker::Failed { leg, error } => sink.fail_leg(now, leg, error, out),
            ToWorker::Open { leg, open } => source.open(now, (leg, &open), None, out),
            ToWorker::Ask { leg, question } => source.ask(leg, &question, out),
            ToWorker::Unsent { leg, chunk } => source.unsent(leg, &chunk, out),
            ToWorker::Close { leg } => source.close(leg, out),
            ToWorker::Notify { pool, notice } => source.notice(now, pool, &notice, out),
            ToWorker::Record { slow } => out.journal.slow = Some(slow),
            ToWorker::ListTransfers => {
                let open = source.transfers(now).chain(sink.transfers(now)).collect();
                out.send(ToAgent::Transfers(journal::list(open)));
            }
            ToWorker::Draining => {
                source.set_draining(true, out);
                self.end_watches(|_| true, &shutting_down());
                self.reported = self.holding();
                self.out.send(ToAgent::Holding(self.reported));
                self.out.send(ToAgent::Draining);
            }
            _ => {}
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.source.poll_timeout().into_iter().chain(self.sink.poll_timeout()).min()
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        self.source.handle_timeout(now, &mut self.out);
        self.sink.handle_timeout(now, &mut self.out);
    }

    pub fn has_jobs(&self) -> bool {
        !self.tasks.is_empty()
    }

    /// The next copy. It is inside its gate from now until [`Self::finish_job`], so run it at once.
    pub fn poll_job(&mut self, now: Instant) -> Option<Job> {
        self.poll_job_in(now, |_| true)
    }

    /// Whether the task can be done, or found to be unwanted. A slot that comes by a queue may be ahead
    /// of its leg's reply.
    fn is_due(&self, task: &Task, mapped: impl Fn(Slot) -> bool) -> bool {
        match task {
            Task::Gather { leg, slot, .. } => !self.source.serves(*leg) || mapped(*slot),
            Task::Scatter { leg, slot, .. } => {
                self.sink.open_leg(*leg).is_none_or(|leg| !leg.awaits_reply() && mapped(*slot))
            }
        }
    }

    /// The same among the slots that are `mapped`. Other copies wait outside their gates.
    pub fn poll_job_in(&mut self, now: Instant, mapped: impl Fn(Slot) -> bool) -> Option<Job> {
        self.handle_timeout(now);
        while let Some(index) = self.tasks.iter().position(|task| self.is_due(task, &mapped)) {
            let task = self.tasks.remove(index).expect("it was just found");
            let unused = task.unused();
            let job = match task {
                Task::Gather { leg, slot, capacity } => {
                    self.source.gather(now, leg, slot, capacity)
                }
                Task::Scatter { leg, slot, chunk } => {
                    self.sink.scatter(now, leg, slot, &chunk, &mut self.out)
                }
            };
            match job {
                Some(job) => return Some(Job { epoch: self.epoch, ..job }),
                None => self.out.send(unused),
            }
        }
        None
    }

    /// `now` must be read after the copy: it decides whether the lease held to its end.
    pub fn finish_job(&mut self, now: Instant, job: Job, checksum: Result<u64>) {
        self.handle_timeout(now);
        let (slot, current) = (job.slot, job.epoch == self.epoch);
        let answer = match job.purpose {
            job::Purpose::Gather(gather) => {
                let chunk = self.source.vouch(&gather, current, checksum, &mut self.out);
                self.source.leave(gather.offer, &mut self.out);
                ToAgent::Filled { slot, chunk }
            }
            job::Purpose::Scatter(scatter) => {
                self.sink.scattered(now, scatter, checksum, &mut self.out);
                ToAgent::Emptied { slot }
            }
        };
        if current {
            self.out.send(answer);
        }
    }

    pub fn poll_message(&mut self) -> Option<ToAgent> {
        self.out.messages.pop_front().or_else(|| {
            let holding = self.holding();
            (std::mem::replace(&mut self.reported, holding) != holding)
                .then_some(ToAgent::Holding(holding))
        })
    }

    pub fn has_events(&self) -> bool {
        !self.out.events.is_empty()
    }

    pub fn poll_event(&mut self) -> Option<Event> {
        self.out.events.pop_front()
    }

    pub fn holding(&self) -> Holding {
        let ((offers, offered), (pulls, pulled)) = (self.source.holding(), self.sink.holding());
        Holding { offers: offers as u32, pulls: pulls as u32, blocks: (offered + pulled) as u64 }
    }
}

fn pool_closed() -> Error {
    ErrorKind::Closed.because("the pool was closed")
}

fn shutting_down() -> Error {
    ErrorKind::AgentUnavailable.because("the agent is shutting down; retry once it is back")
}

fn check_duration(name: &str, duration: Duration) -> Result<()> {
    ensure!(
        !duration.is_zero() && duration <= limits::LONGEST_WAIT,
        InvalidArgument,
        "a {name} of {duration:?} is out of range: it must be above zero and at most {:?}",
        limits::LONGEST_WAIT
    );
    Ok(())
}

/// Checks what offers and pulls both carry. `open` counts those of the same kind.
fn check_transfer<'a>(
    fingerprints: impl IntoIterator<Item = &'a Vec<u8>>,
    tokens: Option<usize>,
    open: usize,
) -> Result<()> {
    let longest = fingerprints.into_iter().map(Vec::len).max().unwrap_or(0);
    ensure!(
        longest <= limits::FINGERPRINT_BYTES,
        InvalidArgument,
        "a fingerprint of {longest} bytes is past the limit of {}; pass a hash",
        limits::FINGERPRINT_BYTES
    );
    if let Some(tokens) = tokens {
        ensure!(
            (1..=limits::TOKENS).contains(&tokens),
            InvalidArgument,
            "a sequence of {tokens} tokens is out of range: give 1 to {}",
            limits::TOKENS
        );
    }
    ensure!(
        open < limits::OPEN_TRANSFERS,
        Limit,
        "this client already has {open} of these open, which is the limit; wait for some to end"
    );
    Ok(())
}
