//! Decides which transfer a source sends next, both between rings and on channels.
//!
//! Decode cannot start on half of a cache, so legs (the parts of pulls that this source serves) are
//! sent one after another instead of taking turns. The highest priority goes first, and within a
//! priority the oldest leg. A much shorter leg may overtake the oldest. Legs that overtake share at
//! most half of the bytes sent, so the oldest is never starved.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::wire::LegId;
use crate::wire::local::Backlog;

/// A leg passes one that has this many times as much left. Legs of like sizes keep their order.
const MUCH_LONGER: u64 = 4;

/// A leg that has bytes to send. Legs are numbered as they arrive, so the least place is the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub priority: Reverse<i8>,
    pub leg: LegId,
    /// Bytes that are ready and unsent, or `u64::MAX` while that is not known.
    pub left: u64,
}

impl Place {
    pub fn may_pass(&self, first: &Self) -> bool {
        self.priority == first.priority && self.left <= first.left / MUCH_LONGER
    }
}

/// The legs that wait for one lane or one channel.
#[derive(Debug, Default)]
pub struct Line {
    by_arrival: BTreeSet<Place>,
    by_length: BTreeSet<(Reverse<i8>, u64, LegId)>,
    /// Bytes that have passed its first leg, less those of that leg's last turn.
    passed: i64,
}

/// The leg that sends next, of some lines that are known by a `K`.
#[derive(Clone, Copy, Debug)]
pub struct Turn<K> {
    pub line: K,
    pub leg: LegId,
    /// The line of the first leg, which is to be [charged](Line::charge).
    pub first: K,
    pub passes: bool,
}

impl Line {
    pub fn insert(&mut self, place: Place) {
        self.by_arrival.insert(place);
        self.by_length.insert((place.priority, place.left, place.leg));
    }

    pub fn remove(&mut self, place: Place) {
        self.by_arrival.remove(&place);
        self.by_length.remove(&(place.priority, place.left, place.leg));
    }

    pub fn len(&self) -> usize {
        self.by_arrival.len()
    }

    pub fn is_empty(&self) -> bool {
        self.by_arrival.is_empty()
    }

    pub fn first(&self) -> Option<Place> {
        self.by_arrival.first().copied()
    }

    /// Of those with the highest priority.
    pub fn shortest(&self) -> Option<Place> {
        self.by_length.first().map(|&(priority, left, leg)| Place { priority, leg, left })
    }

    /// Counts a turn that this line's first leg has had, or that another has taken ahead of it.
    pub fn charge(&mut self, passes: bool, bytes: usize) {
        let bytes = bytes as i64;
        self.passed = if passes { self.passed + bytes } else { self.passed.max(0) - bytes };
    }
}

/// Whose turn it is, among lines that could each send now.
pub fn next<'a, K: Copy>(lines: impl IntoIterator<Item = (K, &'a Line)>) -> Option<Turn<K>> {
    let (mut first, mut shortest) = (None::<(Place, K, i64)>, None::<(Place, K)>);
    let length = |place: &Place| (place.priority, place.left, place.leg);
    for (key, line) in lines {
        let Some((oldest, short)) = line.first().zip(line.shortest()) else { continue };
        if first.is_none_or(|(best, ..)| oldest < best) {
            first = Some((oldest, key, line.passed));
        }
        if shortest.is_none_or(|(best, _)| length(&short) < length(&best)) {
            shortest = Some((short, key));
        }
    }
    let ((oldest, first, passed), (short, line)) = first.zip(shortest)?;
    Some(match passed <= 0 && short.may_pass(&oldest) {
        true => Turn { line, leg: short.leg, first, passes: true },
        false => Turn { line: first, leg: oldest.leg, first, passes: false },
    })
}

/// The legs that are in a line and have sent nothing yet.
#[derive(Debug, Default)]
pub struct Waits {
    since: BTreeMap<LegId, Instant>,
    ended: Duration,
}

impl Waits {
    pub fn set(&mut self, now: Instant, leg: LegId, waits: bool) {
        if waits {
            self.since.entry(leg).or_insert(now);
        } else if let Some(since) = self.since.remove(&leg) {
            self.ended = self.ended.saturating_add(now.saturating_duration_since(since));
        }
    }

    pub fn backlog(&self, now: Instant) -> Backlog {
        let longest = self.since.values().min().map(|since| now.saturating_duration_since(*since));
        let (legs, waited) = (self.since.len() as u64, self.ended);
        Backlog { legs, longest: longest.unwrap_or_default(), waited }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The legs that get each turn of at most 100 bytes, given their priorities and lengths.
    fn turns(legs: &[(i8, u64)]) -> Vec<u64> {
        let place =
            |(leg, &(priority, left))| Place { priority: Reverse(priority), leg: LegId(leg), left };
        let mut places: Vec<_> = (0..).zip(legs).map(place).collect();
        let (mut line, mut order) = (Line::default(), Vec::new());
        places.iter().for_each(|place| line.insert(*place));
        while let Some(turn) = next([((), &line)]) {
            let place = &mut places[turn.leg.0 as usize];
            let bytes = place.left.min(100);
            line.charge(turn.passes, bytes as usize);
            line.remove(*place);
            place.left -= bytes;
            if place.left > 0 {
                line.insert(*place);
            }
            order.push(turn.leg.0);
        }
        order
    }

    #[test]
    fn legs_of_like_sizes_go_whole_by_priority_and_then_by_arrival() {
        assert_eq!(turns(&[(0, 300), (0, 200), (1, 200), (-1, 1)]), [2, 2, 0, 0, 0, 1, 1, 3]);
    }

    #[test]
    fn short_legs_pass_a_long_one_and_get_half_of_the_bytes() {
        let legs = [[(0, 1000)].as_slice(), &[(0, 50); 6]].concat();
        assert_eq!(turns(&legs)[..10], [1, 0, 2, 3, 0, 4, 5, 0, 6, 0]);
    }
}
