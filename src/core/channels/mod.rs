//! The state machine for a worker's channels. It has no I/O, clock or threads.
//!
//! A *channel* is the TCP connections between a pulling worker and an offering pool, over the `tls`
//! or `plain` transport. This module sits between the [`Engine`] and the outside. It sends the
//! messages of a transfer that uses a channel to the other worker, and all other messages to the
//! agent, so the engine need not know which way a transfer goes.
//!
//! The agent is asked for a channel once for each pool that is pulled from. After that, it is only
//! told how many bytes have moved.

mod channel;
mod offering;
mod pulling;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use self::channel::Channel;
use self::offering::Offering;
use self::pulling::Pulling;
use crate::engine::{Engine, Job};
use crate::error::{Error, ErrorKind, Result};
use crate::limits::{CHANNEL_CONNECTIONS, CHANNEL_IDLE, CONNECTIONS, LONGEST_WAIT, SILENCE};
use crate::wire::channel::{Connection, Role};
use crate::wire::frame::{Data, Message};
use crate::wire::local::{ToAgent, ToWorker, Transport};
use crate::wire::{ChannelId, LegId};

/// How long a pulling worker waits for its agent to say why a connection has ended, beyond the
/// time that the agent may need to find that its peer is silent.
const VERDICT_WAIT: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub struct Channels {
    pulling: Pulling,
    offering: Offering,
    to_agent: VecDeque<ToAgent>,
    closed: Vec<ChannelId>,
    /// The last channels to end. A connection for one of them may still be on its way.
    ended: VecDeque<ChannelId>,
    most_in_use: usize,
    silence: Option<Duration>,
}

/// A frame's gather, which is inside its gate.
#[derive(Debug)]
pub struct Gathering {
    leg: LegId,
    pub job: Job,
}

// The agent's side.
impl Channels {
    /// Lets either role hold more than [`CONNECTIONS`], up to this many, while none of them is idle.
    pub fn allow_in_use(&mut self, connections: usize) {
        self.most_in_use = connections;
    }

    /// How long the present agent lets a process be quiet.
    pub fn silence(&self) -> Duration {
        self.silence.unwrap_or(SILENCE)
    }

    /// Takes a connection from the agent, and returns its place among its channel's. With `None`, the
    /// caller closes it.
    pub fn connected(
        &mut self,
        now: Instant,
        connection: &Connection,
        engine: &mut Engine,
    ) -> Option<usize> {
        let (id, pulls) = (connection.channel, matches!(connection.role, Role::Pulling { .. }));
        if self.ended.contains(&id) {
            return None;
        }
        if !self.make_room(now, pulls, id, engine) {
            let why = format!(
                "a worker has {} connections in use, which is its limit; retry, lower the agents' \
                 --connections, or raise the worker's limit of open files",
                self.most_in_use.max(CONNECTIONS)
            );
            self.close(now, id, ErrorKind::Limit.because(why), engine);
            return None;
        }
        if self.channel(id).is_none() {
            let transport =
                if connection.keys.is_some() { Transport::Tls } else { Transport::Plain };
            match connection.role {
                Role::Pulling { agent, source } => {
                    self.pulling.add(id, (agent, source), Channel::new(now, transport))
                }
                Role::Offering { pool } => {
                    self.offering.add(id, pool, Channel::new(now, transport))
                }
            }
        }
        let channel =
            self.channel(id).filter(|channel| channel.connections < CHANNEL_CONNECTIONS)?;
        channel.connections += 1;
        Some(channel.connections - 1)
    }

    /// Closes the channels that have been idle longest, until there is room for one more connection.
    fn make_room(
        &mut self,
        now: Instant,
        pulls: bool,
        spared: ChannelId,
        engine: &mut Engine,
    ) -> bool {
        loop {
            let of_role = || self.all().filter(|(_, pulling, _)| *pulling == pulls);
            let held: usize = of_role().map(|(.., channel)| channel.connections).sum();
            if held < CONNECTIONS {
                return true;
            }
            let idle = of_role().filter(|(id, _, channel)| channel.legs == 0 && *id != spared);
            let Some((id, ..)) = idle.min_by_key(|(.., channel)| channel.used) else {
                return held < self.most_in_use;
            };
            self.close(now, id, idle_error(), engine);
        }
    }

    /// Takes any of the agent's messages that the engine would.
    pub fn handle(&mut self, now: Instant, message: ToWorker, engine: &mut Engine) {
        match message {
            ToWorker::Reroute { leg, channel } => {
                self.pulling.reroute(now, leg, channel, engine, &mut self.to_agent);
            }
            ToWorker::Silence(silence) => self.silence = Some(silence.min(LONGEST_WAIT)),
            ToWorker::ChannelDown { channel, error, retry } => {
                self.remove(now, channel, &error, retry, engine)
            }
            ToWorker::Reply { leg, .. } | ToWorker::Failed { leg, .. } => {
                self.pulling.stays(leg);
                engine.handle(now, message);
            }
            message => engine.handle(now, message),
        }
    }

    /// Sorts the engine's messages, and returns the next one for the agent.
    pub fn poll_message(&mut self, now: Instant, engine: &mut Engine) -> Option<ToAgent> {
        while self.to_agent.is_empty() {
            match engine.poll_message()? {
                ToAgent::Open { leg, pool, agent, open } => {
                    self.pulling.open(now, leg, (pool, agent, open), engine, &mut self.to_agent);
                }
                ToAgent::Start { leg } if self.pulling.send(now, leg, false) => {}
                ToAgent::Close { leg } if self.pulling.send(now, leg, true) => {}
                ToAgent::Reply { leg, reply } if Offering::owns(leg) => {
                    self.offering.reply(leg, reply)
                }
                ToAgent::Ready { leg, bytes } if Offering::owns(leg) => {
                    self.offering.ready(now, leg, bytes)
                }
                ToAgent::Refuse { leg, error } if Offering::owns(leg) => {
                    self.offering.refuse(now, leg, error)
                }
                message => {
                    // Reports go when the agent is woken anyway, and before it counts what they concern.
                    if matches!(message, ToAgent::PullEnded(_) | ToAgent::OfferEnded(_)) {
                        self.report();
                    }
                    self.to_agent.push_back(message);
                }
            }
        }
        self.to_agent.pop_front()
    }

    /// Call this with each heartbeat.
    pub fn tick(&mut self, now: Instant, engine: &mut Engine) {
        // The pulling end closes first, as only it knows that no leg is on its way.
        let idle = self.all().filter(|(_, pulls, channel)| {
            channel.legs == 0 && now >= channel.used + CHANNEL_IDLE * if *pulls { 1 } else { 2 }
        });
        let unexplained = self.pulling.ends.iter().filter_map(|(id, end)| {
            let (since, error) = end.lost.as_ref()?;
            (now >= *since + self.silence() + VERDICT_WAIT).then(|| (*id, error.clone()))
        });
        for (id, error) in
            idle.map(|(id, ..)| (id, idle_error())).chain(unexplained).collect::<Vec<_>>()
        {
            self.close(now, id, error, engine);
        }
        self.report();
        self.to_agent.extend(self.offering.report(now).map(ToAgent::Backlog));
    }

    /// The agent is gone, and the engine has ended every leg.
    pub fn clear(&mut self) {
        let closed = self.all().map(|(id, ..)| id).chain(self.closed.iter().copied()).collect();
        *self = Self { closed, offering: self.offering.emptied(), ..Self::default() };
    }

    fn report(&mut self) {
        let pulling = self.pulling.ends.iter_mut().map(|(id, end)| (id, &mut end.channel));
        let offering = self.offering.ends.iter_mut().map(|(id, end)| (id, &mut end.channel));
        for (&channel, state) in pulling.chain(offering) {
            self.to_agent.extend(state.report().map(|report| ToAgent::Report { channel, report }));
        }
    }
}

// The connections' side.
impl Channels {
    pub fn is_open(&self, id: ChannelId) -> bool {
        self.pulling.ends.contains_key(&id) || self.offering.ends.contains_key(&id)
    }

    /// A channel whose connections must be closed.
    pub fn poll_closed(&mut self) -> Option<ChannelId> {
        self.closed.pop()
    }

    /// A pulling channel that has been given messages to send.
    pub fn poll_pulling(&mut self) -> Option<ChannelId> {
        self.pulling.stirred.pop_first()
    }

    /// An offering channel that has been given something to send.
    pub fn poll_offering(&mut self) -> Option<ChannelId> {
        self.offering.stirred.pop_first()
    }

    /// For an offering channel: whether it has messages to send, and whether it has data.
    pub fn due(&self, id: ChannelId) -> (bool, bool) {
        let end = self.offering.ends.get(&id);
        end.map_or((false, false), |end| (!end.channel.unsent.is_empty(), !end.line.is_empty()))
    }

    /// Says which of the offering channels whose connections have room send their data now. One that
    /// has no room is not waited for, so a slow or frozen peer holds up no other.
    pub fn foremost(&self, free: &[ChannelId]) -> impl Fn(ChannelId) -> bool {
        self.offering.foremost(free)
    }

    /// The messages for the channel's next frame.
    pub fn take_messages(&mut self, id: ChannelId) -> Vec<Message> {
        self.channel(id).map(Channel::take_messages).unwrap_or_default()
    }

    /// A message from the other worker. After an error the caller [closes](Self::close) the channel.
    pub fn receive(
        &mut self,
        now: Instant,
        id: ChannelId,
        message: Message,
        engine: &mut Engine,
    ) -> Result<()> {
        match self.pulling.ends.contains_key(&id) {
            true => self.pulling.receive(now, id, message, engine),
            false => self.offering.receive(now, id, message, engine),
        }
    }

    /// The copy for data that have arrived, whose spans have been checked. It is inside its gate until
    /// [`Engine::scattered`]. With `None` the data are unwanted.
    pub fn scatter(
        &mut self,
        now: Instant,
        id: ChannelId,
        data: &Data,
        engine: &mut Engine,
    ) -> Option<Job> {
        self.pulling.scatter(now, id, data, engine)
    }

    /// The copy for the channel's next data. It is inside its gate until [`Engine::sent`].
    pub fn gather(
        &mut self,
        now: Instant,
        id: ChannelId,
        capacity: usize,
        engine: &mut Engine,
    ) -> Option<Gathering> {
        self.offering.gather(now, id, capacity, engine).map(|(leg, job)| Gathering { leg, job })
    }

    /// What announces the gathered bytes. With `None` they must not be sent.
    pub fn gathered(
        &mut self,
        now: Instant,
        gathering: &Gathering,
        checksum: Result<u64>,
        engine: &mut Engine,
    ) -> Option<Data> {
        self.offering.describe(gathering.leg, engine.vouch(now, &gathering.job, checksum)?)
    }

    /// One of the channel's connections has ended.
    pub fn lost(
        &mut self,
        now: Instant,
        id: ChannelId,
        cause: &std::io::Error,
        engine: &mut Engine,
    ) {
        let error = ErrorKind::Transport.because(format!(
            "the connection between the two workers has ended: {cause}; retry, and if the peer is \
             alive run `kvferry doctor --peer`"
        ));
        self.pulling.unroute(id);
        // A timeout is the network's doing, of which the agent knows no more than we do.
        let explicable = cause.kind() != std::io::ErrorKind::TimedOut;
        match self.pulling.ends.get_mut(&id).filter(|end| end.channel.legs > 0 && explicable) {
            Some(end) => _ = end.lost.get_or_insert((now, error)),
            None => self.close(now, id, error, engine),
        }
    }

    /// Ends the channel and its legs, and tells the agent why.
    pub fn close(&mut self, now: Instant, id: ChannelId, error: Error, engine: &mut Engine) {
        self.remove(now, id, &error, false, engine);
        self.to_agent.push_back(ToAgent::CloseChannel { channel: id, error });
    }

    fn remove(
        &mut self,
        now: Instant,
        id: ChannelId,
        error: &Error,
        retry: bool,
        engine: &mut Engine,
    ) {
        let last = self.channel(id).and_then(Channel::report);
        self.to_agent.extend(last.map(|report| ToAgent::Report { channel: id, report }));
        self.pulling.remove(now, id, error, retry, engine, &mut self.to_agent);
        self.offering.remove(now, id, engine);
        self.closed.push(id);
        self.ended.push_front(id);
        self.ended.truncate(2 * CONNECTIONS);
    }

    fn channel(&mut self, id: ChannelId) -> Option<&mut Channel> {
        let pulling = self.pulling.ends.get_mut(&id).map(|end| &mut end.channel);
        pulling.or_else(|| self.offering.ends.get_mut(&id).map(|end| &mut end.channel))
    }

    /// Each channel, with whether this is its pulling end.
    fn all(&self) -> impl Iterator<Item = (ChannelId, bool, &Channel)> {
        let pulling = self.pulling.ends.iter().map(|(id, end)| (*id, true, &end.channel));
        pulling.chain(self.offering.ends.iter().map(|(id, end)| (*id, false, &end.channel)))
    }
}

fn idle_error() -> Error {
    ErrorKind::Closed.because("the connection between the two workers was closed for being idle")
}
