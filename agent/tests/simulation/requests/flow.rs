//! What sets a request apart from one prefill that serves one decoder all of its tokens.

use crate::time::{Micros, SECOND};
use crate::world::World;

#[derive(Debug, Default)]
pub struct Flow {
    /// Whether each model that pulls gives a name, and waits long for the offers.
    pub named: bool,
    /// Another model that pulls too, and how much later.
    pub second_reader: Option<(usize, Micros)>,
    /// Whether the offers serve any number of readers, and so end only with their leases.
    pub endless: bool,
    /// How long after the pulls the offers come.
    pub offer_delay: Micros,
    pub first_token: usize,
    pub attachment: Vec<u8>,
    /// Whether an offer that is made in steps has it only with the last.
    pub attaches_late: bool,
}

impl Flow {
    pub fn readers(&self) -> Option<usize> {
        (!self.endless).then_some(1 + usize::from(self.second_reader.is_some()))
    }
}

impl World {
    /// For a request of `tokens` that the model `sink` pulls.
    pub(super) fn draw_flow(&mut self, sink: usize, tokens: usize, fickle: bool) -> Flow {
        if self.log.is_some() || self.rng.bool() {
            return Flow::default();
        }
        let named = !self.one_in(4);
        let other = (sink + 1) % self.models.len();
        let second_reader = (named && self.one_in(3)).then(|| (other, self.spread(SECOND)));
        let mut attachment = vec![0; self.pick([0, 0, 0, 3, 3, 3, 5000, 5000])];
        if self.one_in(60) {
            attachment.resize(140_000, 0);
        }
        self.rng.fill(&mut attachment);
        Flow {
            named,
            second_reader,
            endless: fickle && self.one_in(4),
            offer_delay: if named && self.one_in(3) { self.spread(4 * SECOND) } else { 0 },
            first_token: if self.one_in(3) { self.rng.usize(..tokens) } else { 0 },
            attachment,
            attaches_late: named && self.rng.bool(),
        }
    }
}
