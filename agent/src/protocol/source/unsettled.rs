//! Tells a sink when the writes of a link that it has lost have ended, so that it can take the
//! segments which it had lent on that link out of quarantine.

use std::collections::{BTreeMap, BTreeSet};

use kvferry::{ErrorKind, Result};

use crate::protocol::LinkId;
use crate::protocol::context::Context;
use crate::protocol::peer::ToSink;
use crate::protocol::refusal::require;

/// Lost links whose writes to GPU memory may still be running, and who has asked.
#[derive(Debug, Default)]
pub(crate) struct Unsettled(BTreeMap<LinkId, BTreeSet<LinkId>>);

impl Unsettled {
    /// The link has been lent a device segment.
    pub fn note(&mut self, link: LinkId) {
        self.0.entry(link).or_default();
    }

    /// The sink on `asker` has lost the link `lost`, which this agent may not have noticed yet.
    pub fn ask(&mut self, asker: LinkId, lost: LinkId, cx: &mut Context) -> Result<()> {
        if let Some(open) = cx.links.get(&lost) {
            let accepted = lost != LinkId::LOCAL && open.introduced && open.source.is_none();
            let theirs = accepted && lost != asker && open.address == cx.links[&asker].address;
            require(theirs, "a link was to be settled that its peer cannot have lost")?;
            // It could be lent a segment yet, by a message on its way.
            self.note(lost);
            cx.doomed.push_back((lost, ErrorKind::Closed.because("its peer has lost it")));
        }
        match self.0.get_mut(&lost) {
            // The last to ask may be a link that the sink has lost as well, so all are answered.
            Some(askers) => {
                askers.retain(|link| cx.is_up(*link));
                askers.insert(asker);
            }
            None => cx.tell_sink(asker, ToSink::Settled { link: lost }),
        }
        Ok(())
    }

    /// The link is down, and its last write has ended.
    pub fn quiet(&mut self, link: LinkId, cx: &mut Context) {
        for asker in self.0.remove(&link).unwrap_or_default() {
            cx.tell_sink(asker, ToSink::Settled { link });
        }
    }
}
