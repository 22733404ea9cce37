//! One receive segment, and the loan that it is on.

use std::collections::BTreeMap;
use std::time::Instant;

use crate::protocol::card::context::Context;
use crate::protocol::peer::{LaneId, Lent, ToSource};
use crate::protocol::placement::Location;
use crate::protocol::{RingId, Segment, WorkerId, limits};

#[derive(Debug)]
pub(super) struct Held {
    /// `None` once the ring is closed.
    pub owner: Option<(WorkerId, RingId)>,
    pub segment: Segment,
    pub location: Location,
    pub state: SegmentState,
    /// The slots that the worker has been given, and when.
    pub scattering: BTreeMap<u32, Instant>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum SegmentState {
    Free,
    Lent {
        lane: LaneId,
        since: Instant,
        recalled: Option<Instant>,
    },
    Quarantined,
    /// A device segment on its way out of quarantine. `ordered` is false between two tries.
    Rekeying {
        ordered: bool,
    },
}

impl Held {
    pub fn is_on_device(&self) -> bool {
        self.location == Location::Device
    }

    pub fn borrower(&self) -> Option<LaneId> {
        match self.state {
            SegmentState::Lent { lane, .. } => Some(lane),
            _ => None,
        }
    }

    /// Whether a lane that waits for this segment can expect to have it soon.
    pub fn is_in_reach(&self, now: Instant) -> bool {
        match self.state {
            SegmentState::Free => true,
            SegmentState::Lent { recalled, .. } => {
                recalled.is_none_or(|at| now < at + limits::TICK)
            }
            SegmentState::Quarantined | SegmentState::Rekeying { .. } => false,
        }
    }

    /// `lent` is `None` for a host pool, and for a source of the first release.
    pub fn lend(&mut self, lane: LaneId, lent: Option<Lent>, cx: &mut Context) {
        let Segment { ref remote, slots, slot_len, .. } = self.segment;
        let free = (0..slots).filter(|index| !self.scattering.contains_key(index));
        let (segment, free) = (remote.clone(), free.map(|index| 1 << index).sum());
        let message = match lent {
            Some(lent) => ToSource::LendAs { lent, lane: lane.1, segment, slots, slot_len, free },
            None => ToSource::Lend { lane: lane.1, segment, slots, slot_len, free },
        };
        cx.tell_source(lane.0, message);
        self.state = SegmentState::Lent { lane, since: cx.now, recalled: None };
    }

    pub fn recall(&mut self, cx: &mut Context) {
        if let SegmentState::Lent { lane, recalled: recalled @ None, .. } = &mut self.state {
            *recalled = Some(cx.now);
            cx.tell_source(lane.0, ToSource::Recall { segment: self.segment.remote.id });
        }
    }
}
