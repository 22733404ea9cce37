//! Collects the workers' lists of open transfers, for `kvferry status --transfers`.

use std::collections::BTreeSet;
use std::time::Instant;

use kvferry_core::wire::local::ToWorker;
use kvferry_core::wire::transfer::Listing;

use super::{Core, WorkerId, limits};

/// Workers get one question at a time, however many commands ask.
#[derive(Debug, Default)]
pub(super) struct Inquiries {
    running: Option<Inquiry>,
    /// Those who have asked since it began, and so have missed some of its answers.
    later: BTreeSet<WorkerId>,
}

#[derive(Debug)]
struct Inquiry {
    askers: BTreeSet<WorkerId>,
    /// The workers that have not answered. Those before version 3 never will.
    silent: BTreeSet<WorkerId>,
    deadline: Instant,
}

impl Core {
    pub(super) fn inquire(&mut self, asker: WorkerId) {
        self.inquiries.later.insert(asker);
        self.advance_inquiries();
    }

    pub(super) fn listed(&mut self, worker: WorkerId, mut listing: Listing) {
        let Some(inquiry) = &mut self.inquiries.running else { return };
        self.cx.name_transports(&mut listing.transfers);
        if inquiry.silent.remove(&worker) {
            let pid = self.workers[&worker].pid;
            for &asker in inquiry.askers.iter().filter(|id| self.workers.contains_key(id)) {
                self.cx.tell_worker(asker, ToWorker::Transfers { pid, listing: listing.clone() });
            }
        }
        self.advance_inquiries();
    }

    /// Ends the inquiry if nobody is worth waiting for, and begins the next.
    pub(super) fn advance_inquiries(&mut self) {
        let Self { inquiries, workers, cx, .. } = self;
        let is_attached = |id: &WorkerId| workers.get(id).is_some_and(|it| it.is_attached());
        loop {
            if let Some(Inquiry { askers, silent, deadline }) = &mut inquiries.running {
                silent.retain(is_attached);
                if cx.now < *deadline && silent.iter().any(|&id| cx.version_of(id) >= 3) {
                    return;
                }
                let silent: Vec<_> = silent.iter().map(|id| workers[id].pid).collect();
                for &asker in askers.iter().filter(|id| workers.contains_key(id)) {
                    cx.tell_worker(asker, ToWorker::Listed { silent: silent.clone() });
                }
                inquiries.running = None;
            }
            if inquiries.later.is_empty() {
                return;
            }
            let silent: BTreeSet<_> = workers.keys().copied().filter(is_attached).collect();
            for &id in &silent {
                if cx.version_of(id) >= 3 && !cx.congested.contains(&id) {
                    cx.tell_worker(id, ToWorker::ListTransfers);
                }
            }
            let (askers, deadline) =
                (std::mem::take(&mut inquiries.later), cx.now + limits::LISTING_WAIT);
            inquiries.running = Some(Inquiry { askers, silent, deadline });
        }
    }
}
