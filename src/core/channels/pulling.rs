//! The pulling end: which legs go over which channel, and what becomes of them when it goes down.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::channel::Channel;
use crate::engine::{Engine, Job};
use crate::error::{Error, ErrorKind, Result};
use crate::wire::frame::{Data, Message};
use crate::wire::leg::Payload;
use crate::wire::local::{Open, ToAgent, ToWorker};
use crate::wire::{ChannelId, LegId, PoolId};

/// How often a leg is opened before it fails. A channel can be closed for being idle just as a leg is
/// sent on it, and its successor may meet an agent that is restarting.
const TRIES: u8 = 3;

/// The agent is asked again after this long, since it may have found a better transport meanwhile.
const ROUTE_LIFE: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub(super) struct Pulling {
    pub ends: BTreeMap<ChannelId, End>,
    /// The channel to each pool, unless it is known to have ended, and when the agent last named it.
    routes: BTreeMap<(SocketAddr, PoolId), (ChannelId, Instant)>,
    /// Those on channels, and those that the agent may yet put on one.
    legs: BTreeMap<LegId, Leg>,
    /// Channels that have been given messages to send.
    pub stirred: BTreeSet<ChannelId>,
}

#[derive(Debug)]
pub(super) struct End {
    pub channel: Channel,
    pub pool: (SocketAddr, PoolId),
    /// When its connection ended, and how. The agent is about to say why.
    pub lost: Option<(Instant, Error)>,
}

#[derive(Debug)]
struct Leg {
    channel: Option<ChannelId>,
    /// How to open it, until the offering worker has answered.
    opening: Option<(PoolId, SocketAddr, Open)>,
    tries: u8,
    /// Whether its channel had ended before it came, unknown to the agent.
    late: bool,
}

type Agent<'a> = &'a mut VecDeque<ToAgent>;

impl Pulling {
    pub fn add(&mut self, id: ChannelId, pool: (SocketAddr, PoolId), channel: Channel) {
        self.routes.insert(pool, (id, channel.used));
        self.ends.insert(id, End { channel, pool, lost: None });
    }

    pub fn open(
        &mut self,
        now: Instant,
        leg: LegId,
        opening: (PoolId, SocketAddr, Open),
        engine: &mut Engine,
        agent: Agent,
    ) {
        let route = self.routes.get(&(opening.1, opening.2.source)).copied();
        self.legs.insert(leg, Leg { channel: None, opening: Some(opening), tries: 0, late: false });
        match route.filter(|(_, named)| now < *named + ROUTE_LIFE) {
            Some((channel, _)) => self.put_on(now, leg, channel, engine, agent),
            None => _ = self.ask_agent(leg, agent),
        }
    }

    /// Says whether the leg could be opened once more.
    fn ask_agent(&mut self, id: LegId, agent: Agent) -> bool {
        let Some(leg) = self.legs.get_mut(&id).filter(|leg| leg.tries < TRIES) else {
            return false;
        };
        let Some((pool, address, open)) = leg.opening.clone() else { return false };
        (leg.channel, leg.tries) = (None, leg.tries + 1);
        agent.push_back(ToAgent::Open { leg: id, pool, agent: address, open });
        true
    }

    /// The agent has named the leg's channel.
    pub fn reroute(
        &mut self,
        now: Instant,
        id: LegId,
        channel: ChannelId,
        engine: &mut Engine,
        agent: Agent,
    ) {
        if let Some(end) = self.ends.get(&channel).filter(|end| end.lost.is_none()) {
            self.routes.insert(end.pool, (channel, now));
        }
        self.put_on(now, id, channel, engine, agent);
    }

    fn put_on(
        &mut self,
        now: Instant,
        id: LegId,
        channel: ChannelId,
        engine: &mut Engine,
        agent: Agent,
    ) {
        let Some(leg @ Leg { channel: None, opening: Some(_), .. }) = self.legs.get_mut(&id) else {
            return;
        };
        let Some(End { channel: end, lost, .. }) = self.ends.get_mut(&channel) else {
            if !self.ask_agent(id, agent) {
                let why = "this client has no room for another connection; retry, or raise its limit of open files";
                engine.handle(
                    now,
                    ToWorker::Failed { leg: id, error: ErrorKind::Limit.because(why) },
                );
            }
            return;
        };
        (leg.channel, leg.late) = (Some(channel), lost.is_some());
        (end.legs, end.used) = (end.legs + 1, now);
        end.unsent.extend(leg.opening.clone().map(|(.., open)| Message::Open { leg: id, open }));
        self.stirred.insert(channel);
        engine.handle(now, ToWorker::Carried { leg: id, transport: end.transport });
    }

    /// The agent has answered for the leg, so it stays with the agents.
    pub fn stays(&mut self, id: LegId) {
        self.legs.extract_if(id..=id, |_, leg| leg.channel.is_none()).for_each(drop);
    }

    /// Sends a `Start` or a `Close` on its leg's channel, and says whether the leg has one.
    pub fn send(&mut self, now: Instant, id: LegId, closes: bool) -> bool {
        let channel = self.legs.get(&id).and_then(|leg| leg.channel);
        if closes {
            self.legs.remove(&id);
        }
        if let Some(End { channel: end, .. }) = channel.and_then(|id| self.ends.get_mut(&id)) {
            (end.legs, end.used) = (end.legs - u32::from(closes), now);
            end.unsent.push_back(if closes {
                Message::Close { leg: id }
            } else {
                Message::Start { leg: id }
            });
            self.stirred.extend(channel);
        }
        channel.is_some()
    }

    /// A message may cross its leg's `Close`, and then means nothing.
    pub fn receive(
        &mut self,
        now: Instant,
        channel: ChannelId,
        message: Message,
        engine: &mut Engine,
    ) -> Result<()> {
        match message {
            Message::Reply { leg, reply } => _ = self.answer(now, channel, leg, &reply, engine),
            Message::Refuse { leg, error } => {
                if let Some(state) =
                    self.legs.get_mut(&leg).filter(|it| it.channel == Some(channel))
                {
                    state.opening = None;
                    self.ends.entry(channel).and_modify(|end| end.channel.failed(error.kind()));
                    engine.handle(now, ToWorker::Failed { leg, error });
                }
            }
            _ => return Err(ErrorKind::Protocol.because("the offering worker tried to pull")),
        }
        Ok(())
    }

    /// Passes on the first copy of a leg's reply, and says whether the channel has this leg.
    fn answer(
        &mut self,
        now: Instant,
        channel: ChannelId,
        id: LegId,
        reply: &Payload,
        engine: &mut Engine,
    ) -> bool {
        let Some(leg) = self.legs.get_mut(&id).filter(|leg| leg.channel == Some(channel)) else {
            return false;
        };
        if leg.opening.take().is_some() {
            engine.handle(now, ToWorker::Reply { leg: id, reply: reply.clone() });
        }
        true
    }

    pub fn scatter(
        &mut self,
        now: Instant,
        channel: ChannelId,
        data: &Data,
        engine: &mut Engine,
    ) -> Option<Job> {
        self.ends.get_mut(&channel)?.channel.moved(data.chunk.payload.min(data.chunk.len));
        let ours = self.answer(now, channel, data.leg, &data.reply, engine);
        ours.then(|| engine.scatter(now, data.leg, &data.chunk))?
    }

    /// No new leg goes on the channel.
    pub fn unroute(&mut self, id: ChannelId) {
        if let Some(pool) = self.ends.get(&id).map(|end| end.pool) {
            self.routes.extract_if(pool..=pool, |_, route| route.0 == id).for_each(drop);
        }
    }

    pub fn remove(
        &mut self,
        now: Instant,
        id: ChannelId,
        error: &Error,
        retry: bool,
        engine: &mut Engine,
        agent: Agent,
    ) {
        self.unroute(id);
        self.ends.remove(&id);
        // A caller would take `Closed` for a mistake of its own.
        let kind =
            if error.kind() == ErrorKind::Closed { ErrorKind::Transport } else { error.kind() };
        let legs = self.legs.iter().filter(|(_, leg)| leg.channel == Some(id)).map(|(id, _)| *id);
        for leg in legs.collect::<Vec<_>>() {
            if (retry || self.legs[&leg].late) && self.ask_agent(leg, agent) {
                // The agent names a leg's transport only if it is not its first.
                if let Ok(transport) = engine.agent().map(|agent| agent.transport) {
                    engine.handle(now, ToWorker::Carried { leg, transport });
                }
            } else {
                engine
                    .handle(now, ToWorker::Failed { leg, error: kind.because(error.to_string()) });
            }
        }
    }
}
