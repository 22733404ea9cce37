//! One card's part in sending a leg.

use std::cmp::Reverse;

use kvferry_core::limits::SMALLEST_SLOT_BYTES;
use kvferry_core::order::Place;
use kvferry_core::wire::LegId;

use crate::protocol::ids::RingId;
use crate::protocol::peer::LaneId;

/// With this many parts, filling and draining the pipeline is a small share of a leg's time.
const PARTS: u64 = 16;
/// Below this, a part costs more in wake-ups than it saves by overlapping.
const SMALLEST_PART: usize = 512 << 10;
/// Slots are set larger than this only where each costs much whatever it holds.
const LARGEST_SPLIT_SLOT: usize = 8 << 20;

/// How much of a leg is still to be sent. The cards of a striped leg do not divide it beforehand: each
/// asks the worker for its next bytes whenever it has room, and so takes as much as it can deliver.
#[derive(Debug)]
pub(crate) struct Flow {
    pub lane: LaneId,
    pub ring: RingId,
    /// The sink's name for the leg.
    pub theirs: LegId,
    pub priority: i8,
    pub started: bool,
    /// Whether its worker can gather bytes again, which one of the first release cannot.
    pub repeatable: bool,
    pub share: Share,
    /// `None` until the worker has said. An eager leg is given one slot before that, which saves a
    /// round trip.
    pub(super) ready: Option<u64>,
    /// Bytes that this card has had gathered, and room in its slots that are being filled.
    pub(super) assigned: u64,
    /// Whether the worker has left a slot unused since it last said what is ready.
    pub(super) dry: bool,
    /// Its place in its lane's line.
    pub(super) place: Option<Place>,
}

/// Where a flow stands among those of its leg.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Share {
    /// 0 for the fastest rail.
    pub rank: u64,
    pub rails: u64,
    /// Its rail's rate, as a part of the fastest's.
    pub weight: f64,
}

impl Share {
    pub const WHOLE: Self = Self { rank: 0, rails: 1, weight: 1.0 };
}

impl Flow {
    pub fn new(lane: LaneId, ring: RingId, theirs: LegId, priority: i8) -> Self {
        let (started, share, ready, assigned, dry, place) =
            (false, Share::WHOLE, None, 0, false, None);
        Self {
            lane,
            ring,
            theirs,
            priority,
            started,
            repeatable: false,
            share,
            ready,
            assigned,
            dry,
            place,
        }
    }

    /// The worker has this many bytes to send, counted from the leg's start.
    pub fn set_ready(&mut self, bytes: Option<u64>) {
        self.dry &= self.ready == bytes;
        self.ready = bytes;
    }

    /// `None` unless it wants a slot. A short leg leaves the slower rails alone.
    pub(super) fn due_place(&self, leg: LegId) -> Option<Place> {
        let left_to_others = self.share.rank * SMALLEST_PART as u64;
        let wants =
            self.started && !self.dry && self.assigned + left_to_others < self.ready.unwrap_or(1);
        wants.then(|| Place { priority: Reverse(self.priority), leg, left: self.left() })
    }

    pub(super) fn left(&self) -> u64 {
        self.ready.map_or(u64::MAX, |ready| ready.saturating_sub(self.assigned))
    }

    /// How much of a slot to fill. Unless it is wanted `whole`, a short leg goes in several parts, so
    /// that its stages overlap. A slow rail takes less, so that its slots last no longer than the
    /// others', and the leg's end does not wait for them.
    pub(super) fn portion(&self, slot_len: usize, whole: bool) -> usize {
        let part = self.ready.unwrap_or(0) / (PARTS * self.share.rails);
        let part = match whole || slot_len > LARGEST_SPLIT_SLOT {
            true => slot_len,
            false => usize::try_from(part).unwrap_or(slot_len).max(SMALLEST_PART).min(slot_len),
        };
        ((part as f64 * self.share.weight) as usize).max(SMALLEST_SLOT_BYTES).min(part)
    }
}
