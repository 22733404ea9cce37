//! What the tests of GPUs' pools add to the [`Rig`].

use kvferry::{Error, ErrorKind};
use kvferry_agent::protocol::peer::{Lane, Lent, ToSource};
use kvferry_agent::protocol::{Action, Fallback, LinkId, Purpose, RingId};
use kvferry_core::limits::SEGMENT_SLOTS;
use kvferry_core::wire::{PoolId, SegmentId};

use crate::rig::*;

/// The most bytes of a reason that an agent keeps or passes on.
pub const MOST_DETAIL: usize = 512;

/// A device segment that CUDA IPC can open.
pub const NEARBY: Lent = Lent::Device { handle: Some([7; 64]), insist: false };

/// As [`loan`], from the ring of a pool on a GPU.
pub fn loan_as(lent: Lent, source: PoolId, id: u64) -> ToSource {
    let (lane, segment) = (Lane { source, ring: RingId(id) }, remote(id, 2 * SLOT as u64));
    ToSource::LendAs { lent, lane, segment, slots: 2, slot_len: SLOT, free: 0b11 }
}

pub fn no_memory() -> Error {
    ErrorKind::Memory.because("there is no room")
}

pub fn is_for_host(purpose: &Purpose) -> bool {
    matches!(purpose, Purpose::Send | Purpose::Receive)
}

pub fn is_for_device(purpose: &Purpose) -> bool {
    matches!(purpose, Purpose::DeviceSend | Purpose::DeviceReceive)
}

impl Rig {
    /// The one segment that was lent to the link since the last call, and where it is said to be.
    #[track_caller]
    pub fn loan_to(&mut self, to: LinkId) -> (SegmentId, Lent) {
        let mut loans = take!(self, Action::ToSource(link, ToSource::LendAs { segment, lent, .. })
            if *link == to => (segment.id, lent.clone()));
        assert_eq!(loans.len(), 1, "{:?}", self.actions);
        loans.remove(0)
    }

    /// The worker pulls from the agent on `port`, which must be lent a device segment.
    #[track_caller]
    pub fn lend_device(&mut self, worker: Worker, port: usize) -> (LinkId, SegmentId) {
        let link = self.pull(worker, port, open(PoolId(0))).link;
        let (segment, lent) = self.loan_to(link);
        assert!(matches!(lent, Lent::Device { .. }), "{lent:?}");
        (link, segment)
    }

    /// What `kvferry status` gives as the reason for host memory, for the first ring that has one.
    pub fn fallback(&self) -> Option<Fallback> {
        let workers = self.core.status().worker_details;
        workers.into_iter().flat_map(|worker| worker.rings).find_map(|ring| ring.fallback)
    }

    /// Fails the one order that has been held.
    #[track_caller]
    pub fn fail_order(&mut self) {
        let orders = take!(self, Action::Allocate(order) => order.id);
        assert_eq!(orders.len(), 1);
        self.core.allocated(self.now, orders[0], Err(no_memory()));
        self.settle();
    }

    /// Answers the one request for a new key, which must be for this segment.
    #[track_caller]
    pub fn rekey(&mut self, id: SegmentId, succeeds: bool) {
        assert_eq!(take!(self, Action::Rekey(id) => *id), [id]);
        let remote = remote(id.0, (SEGMENT_SLOTS * SLOT) as u64);
        self.core.rekeyed(self.now, id, if succeeds { Ok(remote) } else { Err(no_memory()) });
        self.settle();
    }

    /// Answers the one request to reach a segment.
    #[track_caller]
    pub fn reach(&mut self, outcome: Result<(), Error>) {
        let asked = take!(self, Action::Reach(reach) => (reach.link, reach.to.id));
        assert_eq!(asked.len(), 1);
        self.core.reached(asked[0].0, asked[0].1, outcome);
        self.settle();
    }

    pub fn quarantined(&self) -> u64 {
        self.core.status().quarantined_segments
    }

    pub fn freed(&mut self) -> Vec<SegmentId> {
        take!(self, Action::Free { segment, .. } => *segment)
    }
}
