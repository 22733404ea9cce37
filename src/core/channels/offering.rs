//! The offering end: the legs that peers have opened on channels, and which of them sends next.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::channel::Channel;
use crate::engine::{Engine, Job};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::limits::CHANNEL_LEGS;
use crate::order::{self, Line, Place, Waits};
use crate::wire::frame::{Data, Message};
use crate::wire::leg::Payload;
use crate::wire::local::{Backlog, Chunk, Open, ToWorker};
use crate::wire::{ChannelId, LegId, PoolId};

/// The engine knows legs on channels by numbers from here on, which no agent's counter reaches.
const FIRST_LEG: u64 = 1 << 63;

/// With this many parts, the wait for the first frame and the scatter of the last are a small share
/// of a leg's time.
const PARTS: u64 = 8;
/// Below this, a part costs more in system calls than it saves by overlapping.
const SMALLEST_PART: usize = 128 << 10;

#[derive(Debug, Default)]
pub(super) struct Offering {
    pub ends: BTreeMap<ChannelId, End>,
    legs: BTreeMap<LegId, Leg>,
    /// How many legs it has ever had.
    opened: u64,
    waits: Waits,
    /// What the agent was last told of them.
    reported: Backlog,
    /// Channels that have been given something to send.
    pub stirred: BTreeSet<ChannelId>,
}

#[derive(Debug)]
pub(super) struct End {
    pub channel: Channel,
    pool: PoolId,
    /// The engine's name for each leg, by the pulling worker's.
    names: BTreeMap<LegId, LegId>,
    /// The legs that have bytes to send.
    pub line: Line,
}

#[derive(Debug)]
struct Leg {
    channel: ChannelId,
    theirs: LegId,
    priority: i8,
    started: bool,
    reply: Option<Payload>,
    /// Payload bytes, counted from the leg's start.
    ready: u64,
    gathered: u64,
    place: Option<Place>,
}

impl Offering {
    pub fn add(&mut self, id: ChannelId, pool: PoolId, channel: Channel) {
        self.ends.insert(id, End { channel, pool, names: BTreeMap::new(), line: Line::default() });
    }

    /// A gather that is still running must not find another leg under its name.
    pub fn emptied(&self) -> Self {
        Self { opened: self.opened, ..Self::default() }
    }

    pub fn owns(leg: LegId) -> bool {
        leg.0 >= FIRST_LEG
    }

    pub fn receive(
        &mut self,
        now: Instant,
        channel: ChannelId,
        message: Message,
        engine: &mut Engine,
    ) -> Result<()> {
        let Some(end) = self.ends.get_mut(&channel) else { return Ok(()) };
        match message {
            Message::Open { leg: theirs, open } => {
                ensure!(
                    open.source == end.pool,
                    Protocol,
                    "a leg names another pool than its channel"
                );
                ensure!(!end.names.contains_key(&theirs), Protocol, "a leg was opened twice");
                // An honest client has no more legs than this, and reads the answers to them.
                let crowded = end.names.len().max(end.channel.unsent.len() / 2) >= CHANNEL_LEGS;
                ensure!(!crowded, Limit, "the limit is {CHANNEL_LEGS} open legs on one channel");
                self.opened += 1;
                let id = LegId(FIRST_LEG + self.opened);
                end.names.insert(theirs, id);
                (end.channel.legs, end.channel.used) = (end.channel.legs + 1, now);
                let (priority, started) = (open.priority, open.eager);
                let leg = Leg {
                    channel,
                    theirs,
                    priority,
                    started,
                    reply: None,
                    ready: 0,
                    gathered: 0,
                    place: None,
                };
                self.legs.insert(id, leg);
                engine.open(now, id, &Open { direct: false, ..open }, end.channel.transport);
            }
            Message::Start { leg } => {
                end.names
                    .get(&leg)
                    .copied()
                    .into_iter()
                    .for_each(|id| self.update(now, id, |leg| leg.started = true));
            }
            Message::Close { leg } => {
                if let Some(id) = end.names.get(&leg).copied() {
                    self.forget(now, id);
                    engine.handle(now, ToWorker::Close { leg: id });
                }
            }
            _ => return Err(ErrorKind::Protocol.because("the pulling worker tried to offer")),
        }
        Ok(())
    }

    pub fn reply(&mut self, id: LegId, reply: Payload) {
        if let Some((leg, end)) = self.leg(id) {
            leg.reply = Some(reply.clone());
            end.channel.unsent.push_back(Message::Reply { leg: leg.theirs, reply });
            let channel = leg.channel;
            self.stirred.insert(channel);
        }
    }

    pub fn ready(&mut self, now: Instant, id: LegId, bytes: u64) {
        self.update(now, id, |leg| leg.ready = bytes);
    }

    pub fn refuse(&mut self, now: Instant, id: LegId, error: Error) {
        if let Some((leg, end)) = self.leg(id) {
            end.channel.failed(error.kind());
            end.channel.unsent.push_back(Message::Refuse { leg: leg.theirs, error });
            let channel = leg.channel;
            self.stirred.insert(channel);
            self.forget(now, id);
        }
    }

    /// Begins the channel's next frame, of at most `capacity` bytes.
    pub fn gather(
        &mut self,
        now: Instant,
        channel: ChannelId,
        capacity: usize,
        engine: &mut Engine,
    ) -> Option<(LegId, Job)> {
        loop {
            let line = &mut self.ends.get_mut(&channel)?.line;
            let turn = order::next([((), &*line)])?;
            let (id, alone) = (turn.leg, line.len() == 1);
            let leg = self.legs.get_mut(&id).expect("a leg outlives its place");
            // A short leg goes in several parts, so that its two ends overlap. Other legs do that too.
            let part =
                if alone { ((leg.ready / PARTS) as usize).max(SMALLEST_PART) } else { capacity };
            let Some(job) = engine.gather(now, id, part.min(capacity)) else {
                // The offer has ended, and the refusal is on its way.
                leg.place.take().into_iter().for_each(|place| line.remove(place));
                continue;
            };
            line.charge(turn.passes, job.payload());
            self.update(now, id, |leg| leg.gathered += job.payload() as u64);
            return Some((id, job));
        }
    }

    /// Of the channels whose connections have room, those that send a frame each now: the one with the
    /// first leg, and those with a leg that may pass it or is too short to hold it up.
    pub fn foremost(&self, free: &[ChannelId]) -> impl Fn(ChannelId) -> bool {
        let first = free.iter().filter_map(|id| self.ends.get(id)?.line.first()).min();
        move |id| {
            let Some((first, End { line, .. })) = first.zip(self.ends.get(&id)) else {
                return false;
            };
            let slight =
                |it: Place| it.priority == first.priority && it.left <= SMALLEST_PART as u64;
            line.first() == Some(first)
                || line.shortest().is_some_and(|it| it.may_pass(&first) || slight(it))
        }
    }

    /// What waits now, and what has waited since the last report. `None` if there is nothing new.
    pub fn report(&mut self, now: Instant) -> Option<Backlog> {
        let backlog = self.waits.backlog(now);
        let last = std::mem::replace(&mut self.reported, backlog);
        (backlog != last).then(|| Backlog { waited: backlog.waited - last.waited, ..backlog })
    }

    /// What announces the gathered bytes, unless the leg has been closed meanwhile.
    pub fn describe(&mut self, id: LegId, chunk: Chunk) -> Option<Data> {
        let (leg, end) = self.leg(id)?;
        end.channel.moved(chunk.payload);
        Some(Data { leg: leg.theirs, reply: leg.reply.clone()?, chunk })
    }

    pub fn remove(&mut self, now: Instant, channel: ChannelId, engine: &mut Engine) {
        for id in self.ends.remove(&channel).into_iter().flat_map(|end| end.names.into_values()) {
            self.legs.remove(&id);
            self.waits.set(now, id, false);
            engine.handle(now, ToWorker::Close { leg: id });
        }
    }

    fn leg(&mut self, id: LegId) -> Option<(&mut Leg, &mut End)> {
        let leg = self.legs.get_mut(&id)?;
        let end = self.ends.get_mut(&leg.channel)?;
        Some((leg, end))
    }

    /// Changes a leg, and gives it a place in its line if it now has bytes to send.
    fn update(&mut self, now: Instant, id: LegId, change: impl FnOnce(&mut Leg)) {
        let Some((leg, end)) = self.leg(id) else { return };
        change(leg);
        leg.place.take().into_iter().for_each(|place| end.line.remove(place));
        let (left, channel) = (leg.ready.saturating_sub(leg.gathered), leg.channel);
        let (wants, untouched) = (leg.started && left > 0, leg.gathered == 0);
        if wants {
            let place = Place { priority: Reverse(leg.priority), leg: id, left };
            end.line.insert(*leg.place.insert(place));
            self.stirred.insert(channel);
        }
        self.waits.set(now, id, wants && untouched);
    }

    fn forget(&mut self, now: Instant, id: LegId) {
        if let Some((leg, end)) = self.leg(id) {
            end.names.remove(&leg.theirs);
            leg.place.into_iter().for_each(|place| end.line.remove(place));
            (end.channel.legs, end.channel.used) = (end.channel.legs - 1, now);
        }
        self.legs.remove(&id);
        self.waits.set(now, id, false);
    }
}
