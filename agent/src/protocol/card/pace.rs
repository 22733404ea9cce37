//! What a rail delivers, and how long its round trip is.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use kvferry_core::limits::{HOST_SLOT_BYTES, SEGMENT_SLOTS, SMALLEST_SLOT_BYTES};

use crate::protocol::limits;

/// The round trip is the shortest of this many, as the others have waited for a busy thread.
const PINGS: usize = 8;
/// The rate is that of about the last so many writes.
const WRITES_REMEMBERED: f64 = 16.0;
/// The front thread hears of a rate that has changed by this factor, and not of its noise.
const GREAT_CHANGE: f64 = 1.5;
/// Slots that are being gathered, written and scattered, however short the round trip is.
const SLOTS_AT_WORK: f64 = 3.0;
/// Slots are counted over at least this long.
const SHORTEST_COUNT: Duration = Duration::from_millis(1);
/// A rail that is given this much work ahead stays busy while its workers wait for a core.
const WORK_AHEAD: Duration = Duration::from_millis(20);
/// The window of a rail whose rate is not known: what one lane would have in flight.
const FIRST_WINDOW: u64 = (SEGMENT_SLOTS * HOST_SLOT_BYTES) as u64;

#[derive(Debug, Default)]
pub(super) struct Pace {
    writing: u32,
    /// When a write last ended, or the first of the present ones began.
    progressed: Option<Instant>,
    /// When its bytes were last found to be moving, and when that was last asked.
    seen_moving: Option<Instant>,
    inspected: Option<Instant>,
    /// When the last write ended, and how long it had been running.
    last_write: Option<(Instant, Duration)>,
    /// Decaying sums over the recent writes.
    bytes: f64,
    seconds: f64,
    reported: Option<f64>,
    /// The slots that have been written since a time.
    counting: Option<(Instant, u32)>,
    slots_a_second: f64,
    pinged: Option<Instant>,
    round_trips: VecDeque<Duration>,
}

impl Pace {
    pub fn write_began(&mut self, now: Instant) {
        self.writing += 1;
        self.progressed.get_or_insert(now);
    }

    pub fn write_ended(&mut self, now: Instant, began: Instant, len: usize) {
        self.last_write = Some((now, now - began));
        let took = self.progressed.map_or(Duration::ZERO, |since| now - since);
        self.writing -= 1;
        self.progressed = (self.writing > 0).then_some(now);
        // A short write shows the delay, and not the rate.
        if len >= SMALLEST_SLOT_BYTES / 2 {
            let kept = 1.0 - 1.0 / WRITES_REMEMBERED;
            self.bytes = self.bytes * kept + len as f64;
            self.seconds = self.seconds * kept + took.as_secs_f64();
        }

        let long_enough = SHORTEST_COUNT.max(4 * self.round_trip());
        let (since, slots) = self.counting.get_or_insert((now, 0));
        let (passed, slots) = (now - *since, slots);
        *slots += 1;
        if passed >= long_enough {
            // A longer count spans a pause between two pulls.
            if passed < 16 * long_enough {
                self.slots_a_second = f64::from(*slots) / passed.as_secs_f64();
            }
            self.counting = Some((now, 0));
        }
    }

    /// Bytes a second while it writes, once that is known.
    pub fn rate(&self) -> Option<f64> {
        (self.seconds > 0.0).then(|| self.bytes / self.seconds)
    }

    /// How many bytes in flight keep it busy.
    pub fn window(&self) -> u64 {
        let time = WORK_AHEAD + 2 * self.round_trip();
        self.rate().map_or(FIRST_WINDOW, |rate| (rate * time.as_secs_f64()) as u64)
    }

    /// Says whether the rate is far from what it was when this last said so.
    pub fn has_news(&mut self) -> bool {
        let Some(rate) = self.rate() else { return false };
        let news = self.reported.is_none_or(|old| rate.max(old) / rate.min(old) > GREAT_CHANGE);
        if news {
            self.reported = Some(rate);
        }
        news
    }

    /// For how long it has had writes running, and none has ended.
    pub fn stalled_for(&self, now: Instant) -> Duration {
        self.progressed.map_or(Duration::ZERO, |since| now - since)
    }

    pub fn is_slow(&self) -> bool {
        self.last_write.is_some_and(|(_, took)| took >= limits::PROMPT)
    }

    pub fn has_just_written(&self, now: Instant) -> bool {
        self.last_write.is_some_and(|(ended, _)| now < ended + limits::PROMPT)
    }

    pub fn is_writing(&self) -> bool {
        self.writing > 0
    }

    /// As `stalled_for`, but a write that is only slow does not count.
    pub fn stuck_for(&self, now: Instant) -> Duration {
        self.stalled_for(now).min(self.seen_moving.map_or(Duration::MAX, |at| now - at))
    }

    pub fn moves(&mut self, now: Instant) {
        self.seen_moving = Some(now);
    }

    /// Says whether to find out if its bytes move, which it then takes to be under way.
    pub fn inspect(&mut self, now: Instant) -> bool {
        let due = self.stuck_for(now) >= limits::OVERDUE_WRITE
            && self.inspected.is_none_or(|at| now >= at + limits::INSPECTION);
        if due {
            self.inspected = Some(now);
        }
        due
    }

    /// Says whether to send a ping, which it then takes to be on its way.
    pub fn ping(&mut self, now: Instant, again: bool) -> bool {
        let in_use = self.counting.is_some_and(|(since, _)| now - since < limits::TICK);
        let due = self.pinged.is_none() && (self.round_trips.is_empty() || (again && in_use));
        if due {
            self.pinged = Some(now);
        }
        due
    }

    /// Says whether a ping was on its way.
    pub fn pong(&mut self, now: Instant) -> bool {
        let Some(since) = self.pinged.take() else { return false };
        self.round_trips.push_front(now - since);
        self.round_trips.truncate(PINGS);
        true
    }

    fn round_trip(&self) -> Duration {
        self.round_trips.iter().min().copied().unwrap_or_default()
    }

    /// How many segments keep the rail busy. A slot is away for two round trips: one for its write,
    /// and one for its report and its credit. While the slots are too few, this asks for more than
    /// there are, so they grow until the rate stops growing.
    pub fn segments(&self) -> u32 {
        let away = self.slots_a_second * 2.0 * self.round_trip().as_secs_f64();
        let segments = ((away + SLOTS_AT_WORK) / SEGMENT_SLOTS as f64).ceil() as u32;
        segments.clamp(1, limits::SEGMENTS_PER_LANE)
    }
}
