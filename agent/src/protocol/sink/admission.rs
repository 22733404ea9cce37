//! Admits the legs that workers open, and sends each on its way: between rings, or over a channel.

use kvferry::{Error, ErrorKind, Result, Transport};
use kvferry_core::wire::ChannelId;
use kvferry_core::wire::local::ToWorker;

use super::Sink;
use super::channels::{ChannelKey, Progress};
use super::waiting::LegRequest;
use crate::protocol::action::Handover;
use crate::protocol::context::Context;
use crate::protocol::ids::LinkId;
use crate::protocol::limits;
use crate::protocol::link::Outage;
use crate::protocol::negotiation::{StepDown, uses_channels};
use crate::protocol::peer::Verdict;
use crate::protocol::pools::Pools;
use crate::protocol::refusal::{relayable, require, violation, within};

impl Sink {
    /// An error is the worker's fault. A leg that cannot be admitted only fails.
    pub fn open(&mut self, request: LegRequest, pools: &Pools, cx: &mut Context) -> Result<()> {
        let LegRequest { worker, leg, pool, .. } = request;
        relayable(request.open.request.0.len())?;
        let known = self.has_leg(worker, leg) || self.waiting.get_mut(worker, leg).is_some();
        require(!known, "a leg was opened twice")?;
        let theirs = pools.serving(pool).is_some_and(|pool| pool.worker == worker);
        require(theirs, "a pull names a pool of another")?;

        let room = self.legs_of(worker) + self.waiting.count_of(worker) < limits::LEGS;
        let admitted = within(room, limits::LEGS, "open pulls in one client").and_then(|()| {
            let link = self.routes.link(request.agent, cx)?;
            let clear =
                !cx.links[&link].congested && self.waiting.bytes(link) <= limits::CONGESTED_BYTES;
            within(clear, limits::CONGESTED_BYTES, "bytes of requests that wait for one peer")?;
            Ok(link)
        });
        match admitted {
            Ok(link) => self.place(link, request, pools, cx),
            Err(error) => request.fail(None, &error, cx),
        }
        Ok(())
    }

    /// Looks again at the legs that wait on links where something has changed.
    pub fn place_waiting(&mut self, pools: &Pools, cx: &mut Context) {
        while let Some(link) = self.waiting.next_changed() {
            for request in self.waiting.take(link, |_| true) {
                self.place(link, request, pools, cx);
            }
        }
    }

    fn place(&mut self, link: LinkId, request: LegRequest, pools: &Pools, cx: &mut Context) {
        let LegRequest { worker, leg, .. } = request;
        let source = request.open.source;
        // Whether a leg can be striped is known only once its source has greeted.
        let known = cx.hardware.is_none() || cx.is_up(link);
        let choice = cx.links[&link].choose(source, cx.version_of(worker));
        let transport = match choice.filter(|_| known) {
            None => return self.waiting.push(link, request),
            Some(Err(error)) => return request.fail(Some(link), &error, cx),
            Some(Ok(transport)) => transport,
        };
        if !uses_channels(transport) {
            return self.relay(link, transport, request, pools, cx);
        }
        match self.channels.want(ChannelKey { link, worker, source }, transport, cx) {
            Ok(Progress::Ready(channel)) => {
                cx.tell_worker(worker, ToWorker::Reroute { leg, channel })
            }
            Ok(Progress::Pending) => self.waiting.push(link, request),
            Err(error) => request.fail(None, &error, cx),
        }
    }

    /// The outcome of dialling a channel or, with none, of trying the source's TCP port again.
    pub fn connected(
        &mut self,
        link: LinkId,
        channel: Option<ChannelId>,
        outcome: Result<Verdict, String>,
        cx: &mut Context,
    ) -> Option<Handover> {
        let state = cx.links.get_mut(&link)?;
        if outcome.is_ok() && state.without_tcp.take().is_some() {
            tracing::info!(peer = %state.address, "the peer's TCP port can be reached again");
        }
        let (id, key) = channel.and_then(|id| Some((id, self.channels.dialling(link, id)?)))?;
        self.waiting.mark_changed(link);
        let refusal = match outcome {
            Ok(Verdict::Accepted { version }) if version >= 2 => {
                return Some(self.channels.dialled(id, version, cx));
            }
            Ok(Verdict::OldWorker) => {
                if state.old_pools.len() >= limits::CHANNELS {
                    state.old_pools.pop_first();
                }
                state.old_pools.insert(key.source);
                None
            }
            Ok(Verdict::Refused(error)) => Some(error),
            Ok(_) => Some(violation("a claim got an answer that does not fit it")),
            Err(why) => step_down(link, &why, cx).err(),
        };
        self.channels.abandon(id, ErrorKind::Closed.because("the channel was not completed"), cx);
        if let Some(error) = refusal {
            self.refuse_waiting(key, &error, false, cx);
        }
        None
    }

    pub(super) fn channel_closed(
        &mut self,
        link: LinkId,
        id: ChannelId,
        error: &Error,
        cx: &mut Context,
    ) {
        if let Some(key) = self.channels.dialling(link, id) {
            self.refuse_waiting(key, error, error.kind() == ErrorKind::Closed, cx);
            self.waiting.mark_changed(link);
        }
        self.channels.closed_by_source(link, id, error, cx);
    }

    /// Fails the legs that wait for a channel. With `retry`, each may wait for one more.
    fn refuse_waiting(&mut self, key: ChannelKey, error: &Error, retry: bool, cx: &mut Context) {
        let waits = |it: &LegRequest| it.worker == key.worker && it.open.source == key.source;
        for request in self.waiting.take(key.link, waits) {
            match retry && !request.repeated {
                true => self.waiting.push(key.link, LegRequest { repeated: true, ..request }),
                false => request.fail(Some(key.link), error, cx),
            }
        }
    }
}

/// TCP does not reach the link's source. An error if there is no transport to step down to.
fn step_down(id: LinkId, why: &str, cx: &mut Context) -> Result<()> {
    let link = cx.links.get_mut(&id).expect("it was just seen");
    let (peer, from): (_, Transport) = (link.address, link.transports[0]);
    let why = format!(
        "the agent at {peer} answers over UDP, but not on TCP port {} ({why}); let that port \
         through the firewall",
        peer.port()
    );
    if link.ring_transport().is_none() {
        return Err(ErrorKind::Transport.because(why));
    }
    let outage = Outage { step: StepDown { from, why }, retry: cx.now + limits::STEP_UP };
    if link.without_tcp.replace(outage.clone()).is_none() {
        cx.stepped_down(peer, &outage.step);
    }
    Ok(())
}
