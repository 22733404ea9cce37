//! Device segments whose borrower was lost, and what proves that it can write to them no more.
//!
//! A lost loan of host memory is simply replaced. GPU memory is too scarce for that, so the segment
//! itself must come back. What that takes depends on how its borrower could write to it:
//!
//! - An RDMA card on another machine needs the segment's key, so a new key is enough.
//! - An agent on this machine has the segment mapped, and nothing can take a mapping away. It must
//!   exit, or say on a later link that its writes have ended.
//! - So must any agent that writes over TCP. Where the kernel cannot report its exit, another agent
//!   that answers on its address does.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Instant;

use kvferry::Transport;
use kvferry_core::wire::SegmentId;

use crate::protocol::card::context::{Context, Report};
use crate::protocol::peer::{Introduction, ToSource};
use crate::protocol::{Action, RailId, limits};

#[derive(Debug, Default)]
pub(crate) struct Quarantine(BTreeMap<SegmentId, Case>);

#[derive(Debug)]
struct Case {
    address: SocketAddr,
    /// `None` for an agent of the first release. Only a newer agent on its address proves it gone.
    borrower: Option<Introduction>,
    since: Instant,
    dialled: Instant,
    /// When the segment may be lent again, once that is known.
    safe: Option<Instant>,
}

impl Case {
    fn incarnation(&self) -> Option<u64> {
        self.borrower.as_ref().map(|borrower| borrower.process.incarnation)
    }
}

impl Quarantine {
    /// The segment's rail is going down.
    pub fn admit(&mut self, id: SegmentId, rail: RailId, cx: &mut Context) {
        let (address, borrower) = (cx.rails[&rail].address, cx.rails[&rail].source.clone());
        let mut safe = None;
        if let Some(Introduction { process, .. }) = &borrower {
            if cx.settings.process.is_neighbour_of(process) {
                cx.act(Action::Watch { incarnation: process.incarnation, pid: process.pid });
            } else if cx.ring_transport(rail) == Some(Transport::Rdma)
                && cx.settings.has_keys
                && !cx.settings.process.may_share_machine_with(process)
            {
                safe = Some(cx.now);
            }
        }
        self.0.insert(id, Case { address, borrower, since: cx.now, dialled: cx.now, safe });
    }

    pub fn exited(&mut self, incarnation: u64, now: Instant) {
        self.clear(now, |case| case.incarnation() == Some(incarnation));
    }

    /// A link that this agent has dialled has come up, or has outlived one of its rails.
    pub fn met(&mut self, rail: RailId, cx: &mut Context) {
        let (address, source) = (cx.rails[&rail].address, cx.rails[&rail].source.clone());
        let process = source.map(|source| source.process);
        let incarnation = process.as_ref().map(|process| process.incarnation);
        let open = self.0.values().filter(|case| case.safe.is_none());
        let theirs = open.filter(|case| case.incarnation() == incarnation);
        let lost: BTreeSet<_> =
            theirs.filter_map(|case| Some(case.borrower.as_ref()?.link)).collect();
        for lost in lost {
            cx.tell_source(rail, ToSource::Settle { link: lost });
        }
        self.clear(cx.now, |case| {
            // A neighbour may have given up its address and still be running. Its exit is reported.
            let watched = |it: &Introduction| cx.settings.process.is_neighbour_of(&it.process);
            let replaced = case.address == address && case.incarnation() != incarnation;
            replaced && !case.borrower.as_ref().is_some_and(watched)
        });
    }

    /// The source on `rail` says that the writes of its rail `lost` have ended.
    pub fn settled(&mut self, rail: RailId, lost: RailId, cx: &Context) {
        let speaker = cx.rails[&rail].source.as_ref().map(|source| source.process.incarnation);
        self.clear(cx.now, |case| {
            case.incarnation() == speaker
                && case.borrower.as_ref().is_some_and(|it| it.link == lost)
        });
    }

    fn clear(&mut self, now: Instant, proved: impl Fn(&Case) -> bool) {
        for case in self.0.values_mut().filter(|case| proved(case)) {
            case.safe.get_or_insert(now + limits::QUARANTINE_GRACE);
        }
    }

    /// Dials the borrowers that have yet to be heard from, as they may never be pulled from again.
    /// The longer one has been away, the less often.
    pub fn tick(&mut self, cx: &mut Context) {
        for case in self.0.values_mut().filter(|case| case.safe.is_none()) {
            let away = case.dialled.saturating_duration_since(case.since);
            if cx.now >= case.dialled + (away / 8).clamp(limits::NOTICE_RETRY, limits::LOST_RETRY) {
                case.dialled = cx.now;
                cx.report(Report::Absent(case.address));
            }
        }
    }

    /// Takes out the segments that nobody can write to any more, once they have a new key.
    pub fn release(&mut self, now: Instant) -> Vec<SegmentId> {
        let due = self.0.extract_if(.., |_, case| case.safe.is_some_and(|safe| safe <= now));
        due.map(|(id, _)| id).collect()
    }
}
