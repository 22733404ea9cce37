//! Probes: a visitor asks a peer, through this agent, to offer a test pattern.
//!
//! They have messages of their own, so that no ticket can make an agent allocate or offer anything.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use kvferry::{Error, ErrorKind, Result};
use kvferry_core::wire::leg::Payload;
use kvferry_core::wire::local::ToWorker;

use super::routes::Routes;
use crate::protocol::context::Context;
use crate::protocol::peer::ToSource;
use crate::protocol::refusal::{relayable, violation};
use crate::protocol::{LinkId, WorkerId};

/// Who waits for each link's answer.
#[derive(Debug, Default)]
pub(crate) struct Probes(BTreeMap<LinkId, WorkerId>);

impl Probes {
    pub fn ask(&mut self, who: WorkerId, agent: SocketAddr, routes: &mut Routes, cx: &mut Context) {
        let error = match routes.link(agent, cx) {
            Ok(link) if self.0.contains_key(&link) => {
                ErrorKind::Limit.because(format!("another probe of {agent} is starting"))
            }
            Ok(link) => {
                self.0.insert(link, who);
                return cx.tell_source(link, ToSource::Probe);
            }
            Err(error) => error,
        };
        cx.tell_worker(who, ToWorker::Probe(Err(error)));
    }

    pub fn answered(
        &mut self,
        link: LinkId,
        answer: Result<Payload>,
        cx: &mut Context,
    ) -> Result<()> {
        relayable(answer.as_ref().map_or_else(|error| error.to_string().len(), |ok| ok.0.len()))?;
        let who = self.0.remove(&link).ok_or_else(|| violation("a probe came unasked"))?;
        cx.tell_worker(who, ToWorker::Probe(answer));
        Ok(())
    }

    pub fn link_down(&mut self, link: LinkId, error: &Error, cx: &mut Context) {
        if let Some(who) = self.0.remove(&link) {
            cx.tell_worker(who, ToWorker::Probe(Err(error.clone())));
        }
    }
}
