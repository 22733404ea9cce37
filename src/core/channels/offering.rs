//! The offering end: the legs that peers have opened on channels, and which of them sends next.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::channel::Channel;
use crate::engine::{Engine, Job};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::limits::OPEN_TRANSFERS;
use crate::wire::frame::{Data, Message};
use crate::wire::leg::Payload;
use crate::wire::local::{Chunk, Open, ToWorker};
use crate::wire::{ChannelId, LegId, PoolId};

/// The engine knows legs on channels by numbers from here on, which no agent's counter reaches.
const FIRST_LEG: u64 = 1 << 63;

/// With this many parts, the wait for the first frame and the scatter of the last are a small share
/// of a leg's time.
const PARTS: u64 = 8;
/// Below this, a part costs more in system calls than it saves by overlapping.
const SMALLEST_PART: usize = 128 << 10;

/// The highest priority goes first, and within it the leg that has waited longest.
type Turn = (Reverse<i8>, u64, LegId);

#[derive(Debug, Default)]
pub(super) struct Offering {
    pub ends: BTreeMap<ChannelId, End>,
    legs: BTreeMap<LegId, Leg>,
    /// Counts both legs and turns.
    clock: u64,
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
    queue: BTreeSet<Turn>,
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
    turn: Option<Turn>,
}

impl End {
    /// The priority of the leg that sends next.
    pub fn priority(&self) -> Option<i8> {
        self.queue.first().map(|turn| turn.0.0)
    }
}

impl Offering {
    pub fn add(&mut self, id: ChannelId, pool: PoolId, channel: Channel) {
        self.ends.insert(id, End { channel, pool, names: BTreeMap::new(), queue: BTreeSet::new() });
    }

    /// A gather that is still running must not find another leg under its name.
    pub fn emptied(&self) -> Self {
        Self { clock: self.clock, ..Self::default() }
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
                // An honest client has no more pulls than this, and reads the answers to them.
                let crowded = end.names.len().max(end.channel.unsent.len() / 4) >= OPEN_TRANSFERS;
                ensure!(!crowded, Limit, "the limit is {OPEN_TRANSFERS} open pulls on one channel");
                self.clock += 1;
                let id = LegId(FIRST_LEG + self.clock);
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
                    turn: None,
                };
                self.legs.insert(id, leg);
                engine
                    .handle(now, ToWorker::Open { leg: id, open: Open { direct: false, ..open } });
            }
            Message::Start { leg } => {
                end.names
                    .get(&leg)
                    .copied()
                    .into_iter()
                    .for_each(|id| self.update(id, |leg| leg.started = true));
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

    pub fn ready(&mut self, id: LegId, bytes: u64) {
        self.update(id, |leg| leg.ready = bytes);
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
            let queue = &mut self.ends.get_mut(&channel)?.queue;
            let ((.., id), alone) = (queue.pop_first()?, queue.is_empty());
            let leg = self.legs.get_mut(&id).expect("a leg outlives its turn");
            // A short leg goes in several parts, so that its two ends overlap. Other legs do that too.
            let part =
                if alone { ((leg.ready / PARTS) as usize).max(SMALLEST_PART) } else { capacity };
            let job = engine.gather(now, id, part.min(capacity));
            leg.turn = None;
            // With no job, the offer has ended, and the refusal is on its way.
            let Some(job) = job else { continue };
            self.update(id, |leg| leg.gathered += job.payload() as u64);
            return Some((id, job));
        }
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
            engine.handle(now, ToWorker::Close { leg: id });
        }
    }

    fn leg(&mut self, id: LegId) -> Option<(&mut Leg, &mut End)> {
        let leg = self.legs.get_mut(&id)?;
        let end = self.ends.get_mut(&leg.channel)?;
        Some((leg, end))
    }

    /// Changes a leg, and queues it if it now has bytes to send.
    fn update(&mut self, id: LegId, change: impl FnOnce(&mut Leg)) {
        self.clock += 1;
        let clock = self.clock;
        let Some((leg, end)) = self.leg(id) else { return };
        change(leg);
        if leg.started && leg.gathered < leg.ready && leg.turn.is_none() {
            end.queue.insert(*leg.turn.insert((Reverse(leg.priority), clock, id)));
            let channel = leg.channel;
            self.stirred.insert(channel);
        }
    }

    fn forget(&mut self, now: Instant, id: LegId) {
        if let Some((leg, end)) = self.leg(id) {
            end.names.remove(&leg.theirs);
            leg.turn.inspect(|turn| _ = end.queue.remove(turn));
            (end.channel.legs, end.channel.used) = (end.channel.legs - 1, now);
        }
        self.legs.remove(&id);
    }
}
