//! Maps segments again that a shortage kept out. A failure ends only the copies that met it.

use std::sync::Arc;

use super::State;
use kvferry_core::wire::SegmentId;
use kvferry_core::wire::local::{ToAgent, ToWorker};

impl State {
    /// Call this before the engine takes the message, so that its copy waits for the new attempt.
    pub fn remap_for(&mut self, message: &ToWorker) {
        if let ToWorker::Fill { slot, .. } | ToWorker::Arrived { slot, .. } = message {
            self.remap(slot.segment);
        }
    }

    pub(super) fn remap_all(&mut self) {
        let ids: Vec<_> = self.segments.keys().copied().collect();
        ids.into_iter().for_each(|id| self.remap(id));
    }

    /// The descriptor may be what was lacking, so the agent has to send the segment again.
    fn remap(&mut self, segment: SegmentId) {
        if let Some(mapping) = self.segments.get_mut(&segment)
            && matches!(mapping.get(), Some(Err(_)))
            && let Some(link) = self.link.as_mut().filter(|link| link.version >= 2)
        {
            *mapping = Arc::default();
            link.outgoing.push(&ToAgent::Remap { segment }, None);
        }
    }
}
