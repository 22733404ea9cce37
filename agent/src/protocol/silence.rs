//! Workers that say nothing. The kernel reports a worker's death, so a silent one is only paused, and is
//! left alone unless something waits for it.

use std::collections::BTreeSet;
use std::time::Duration;

use kvferry::ErrorKind;
use kvferry_core::limits::HEARTBEAT;
use kvferry_core::wire::local::ToWorker;

use super::{Core, WorkerId, limits};

impl Core {
    /// The time for which this agent itself was `late` does not count as a worker's silence.
    pub(super) fn watch_workers(&mut self, late: Duration) {
        let (now, silence) = (self.cx.now, self.silence);
        let mut quiet = Vec::new();
        for (&id, worker) in self.workers.iter_mut().filter(|(_, worker)| !worker.is_leaving()) {
            worker.heard = now.min(worker.heard + late);
            worker.spared = now.min(worker.spared + late);
            // Heartbeats would fill the socket of a paused worker.
            if now >= worker.beat && now <= worker.heard + silence {
                worker.beat = now + HEARTBEAT;
                self.cx.tell_worker(id, ToWorker::Heartbeat);
            }
            quiet.extend((now > worker.heard + HEARTBEAT + limits::TICK).then_some(id));
        }
        if quiet.is_empty() {
            return;
        }

        // Slots that wait for a worker are freed only with its rings.
        let mut holds_slots: BTreeSet<_> = self.source.workers().collect();
        self.cx.each_card(|card| holds_slots.extend(card.filling_for(Duration::ZERO)));
        for id in quiet {
            let worker = self.workers.get_mut(&id).expect("it was just seen");
            let in_the_way = !worker.is_attached()
                || worker.holding.pulls > 0
                || holds_slots.contains(&id)
                || self.draining;
            if !in_the_way && !self.source.channels.has_any(id) {
                worker.spared = now;
            } else if now > worker.heard.max(worker.spared) + silence {
                self.give_up_on(id, in_the_way);
            }
        }
    }

    /// A worker that is dropped keeps its offers, and connects again when it runs.
    fn give_up_on(&mut self, id: WorkerId, drops: bool) {
        let silence = self.silence;
        if drops {
            let why = format!(
                "the agent has dropped this worker, which was silent for {silence:?}; retry, or \
                 raise the agent's --silence"
            );
            return self.dismiss(self.cx.now, id, ErrorKind::AgentUnavailable.because(why));
        }
        let error = ErrorKind::SourceLost.because(format!(
            "the offering worker has been silent for {silence:?}, so it is paused or overloaded; \
             retry, or raise its agent's --silence"
        ));
        for (pool, _) in self.pools.of(id) {
            self.source.channels.pool_gone(pool, &error, &mut self.cx);
        }
    }

    /// Drops workers that sit on a slot, although their heartbeats come.
    pub(super) fn drop_stuck_workers(&mut self) {
        let mut stuck = Vec::new();
        self.cx.each_card(|card| stuck.extend(card.filling_for(limits::FILL_STALL)));
        for id in stuck {
            let why = format!(
                "the agent has dropped this worker, which did not fill a slot within {:?}",
                limits::FILL_STALL
            );
            self.dismiss(self.cx.now, id, ErrorKind::AgentUnavailable.because(why));
        }
    }
}
