//! The channels that peers have made to this agent's workers.

use std::collections::BTreeMap;
use std::time::Duration;

use kvferry::{Error, ErrorKind, Result};
use kvferry_core::limits::CHANNEL_CONNECTIONS;
use kvferry_core::wire::channel::{Report, Role};
use kvferry_core::wire::{ChannelId, PoolId};

use crate::protocol::action::Handover;
use crate::protocol::channel::Watched;
use crate::protocol::context::Context;
use crate::protocol::ids::{LinkId, WorkerId};
use crate::protocol::limits;
use crate::protocol::negotiation::uses_channels;
use crate::protocol::peer::{ChannelClaim, Claim, ToSink, Verdict};
use crate::protocol::pools::Pools;
use crate::protocol::refusal::{violation, within};

#[derive(Debug, Default)]
pub(crate) struct OfferingChannels {
    /// How long legs have waited for their turn, as the workers tell it.
    pub waited: Duration,
    channels: BTreeMap<ChannelId, OfferingChannel>,
    /// The same, by each link's sink's names for them.
    by_sink: BTreeMap<(LinkId, ChannelId), ChannelId>,
}

#[derive(Debug)]
struct OfferingChannel {
    watched: Watched,
    /// What its first connection claimed. The others must claim the same.
    claimed: ChannelClaim,
    connections: usize,
}

impl OfferingChannels {
    pub fn count(&self) -> usize {
        self.channels.len()
    }

    pub fn has_any(&self, worker: WorkerId) -> bool {
        self.channels.values().any(|channel| channel.watched.worker == worker)
    }

    pub fn legs(&self) -> usize {
        self.channels.values().map(|channel| channel.watched.legs).sum()
    }

    /// The answer to a connection's claim. It changes nothing, as the answer may never get through.
    pub fn judge(&self, claim: &Claim, pools: &Pools, cx: &Context) -> Verdict {
        let link = cx.links.get(&claim.link);
        let Some(link) = link.filter(|link| link.secret.is_some_and(|it| it == claim.secret))
        else {
            return Verdict::UnknownLink;
        };
        if !uses_channels(claim.transport) || !link.transports.contains(&claim.transport) {
            return Verdict::Refused(violation("a transport was claimed that was not agreed"));
        }
        let Some(wanted) = &claim.channel else { return Verdict::Reachable };
        match self.check(claim, wanted, pools, cx).map(|worker| cx.version_of(worker)) {
            Ok(1) => Verdict::OldWorker,
            Ok(version) => Verdict::Accepted { version },
            Err(error) => Verdict::Refused(error),
        }
    }

    /// Returns the worker that would get the connection.
    fn check(
        &self,
        claim: &Claim,
        wanted: &ChannelClaim,
        pools: &Pools,
        cx: &Context,
    ) -> Result<WorkerId> {
        let worker = pools.wanted(wanted.pool)?.worker;
        if wanted.version < 2 {
            return Err(violation("a channel was claimed for a worker that cannot have one"));
        }
        if let Some(id) = self.by_sink.get(&(claim.link, wanted.id)) {
            let channel = &self.channels[id];
            if channel.claimed != *wanted || channel.watched.transport != claim.transport {
                return Err(violation("two connections of a channel claimed different things"));
            }
            let room = channel.connections < CHANNEL_CONNECTIONS;
            within(room, CHANNEL_CONNECTIONS, "connections in one channel")?;
        } else {
            let all = (claim.link, ChannelId(0))..=(claim.link, ChannelId(u64::MAX));
            let room = self.by_sink.range(all).count() < limits::CHANNELS;
            within(room, limits::CHANNELS, "channels from one peer")?;
        }
        let what = "bytes of requests that wait for the offering worker";
        within(!cx.congested.contains(&worker), limits::CONGESTED_BYTES, what)?;
        Ok(worker)
    }

    /// The sink has been told that its claim is accepted. `None` if that has stopped being true.
    pub fn admit(&mut self, claim: &Claim, pools: &Pools, cx: &mut Context) -> Option<Handover> {
        let (link, wanted, transport) = (claim.link, claim.channel?, claim.transport);
        let version = match self.judge(claim, pools, cx) {
            Verdict::Accepted { version } => version.min(wanted.version),
            Verdict::Refused(error) => {
                self.closed_by_sink(link, wanted.id, &error, cx);
                cx.tell_sink(link, ToSink::CloseChannel { channel: wanted.id, error });
                return None;
            }
            _ => return None,
        };
        let worker = pools.serving(wanted.pool)?.worker;
        let id = *self.by_sink.entry((link, wanted.id)).or_insert_with(|| cx.last_channel.fresh());
        let watched = Watched { worker, link, transport, legs: 0 };
        let new = OfferingChannel { watched, claimed: wanted, connections: 0 };
        self.channels.entry(id).or_insert(new).connections += 1;
        cx.used(link, transport);
        Some(Handover { worker, channel: id, role: Role::Offering { pool: wanted.pool }, version })
    }

    /// A channel that is unknown went down while the worker's message was on its way.
    pub fn report(
        &mut self,
        worker: WorkerId,
        id: ChannelId,
        report: &Report,
        cx: &mut Context,
    ) -> Result<()> {
        let Some(OfferingChannel { watched, .. }) = self.channels.get_mut(&id) else {
            return Ok(());
        };
        watched.require_owner(worker)?;
        watched.note(report, cx);
        cx.sent(watched.link, Some(watched.transport), report.bytes);
        Ok(())
    }

    pub fn closed_by_worker(
        &mut self,
        worker: WorkerId,
        id: ChannelId,
        error: &Error,
        cx: &mut Context,
    ) -> Result<()> {
        let Some(channel) = self.channels.get(&id) else { return Ok(()) };
        channel.watched.require_owner(worker)?;
        let OfferingChannel { watched, claimed, .. } = self.remove(id);
        // An offering worker cannot tell a broken connection from one that the sink is done with.
        if !matches!(error.kind(), ErrorKind::Closed | ErrorKind::Transport) {
            cx.failed(Some(watched.link), error);
        }
        cx.tell_sink(
            watched.link,
            ToSink::CloseChannel { channel: claimed.id, error: error.clone() },
        );
        Ok(())
    }

    /// `theirs` is the sink's name for the channel.
    pub fn closed_by_sink(
        &mut self,
        link: LinkId,
        theirs: ChannelId,
        error: &Error,
        cx: &mut Context,
    ) {
        if let Some(&id) = self.by_sink.get(&(link, theirs)) {
            self.remove(id).watched.tell_down(id, error, error.kind() == ErrorKind::Closed, cx);
        }
    }

    pub fn pool_gone(&mut self, pool: PoolId, error: &Error, cx: &mut Context) {
        for id in self.find(|channel| channel.claimed.pool == pool) {
            let OfferingChannel { watched, claimed, .. } = self.remove(id);
            watched.count_failures(watched.legs, error, cx);
            watched.tell_down(id, error, false, cx);
            let message = ToSink::CloseChannel { channel: claimed.id, error: error.clone() };
            cx.tell_sink(watched.link, message);
        }
    }

    pub fn link_down(&mut self, link: LinkId, error: &Error, cx: &mut Context) {
        for id in self.find(|channel| channel.watched.link == link) {
            self.remove(id).watched.tell_down(id, error, false, cx);
        }
    }

    fn find(&self, chosen: impl Fn(&OfferingChannel) -> bool) -> Vec<ChannelId> {
        self.channels.iter().filter(|(_, channel)| chosen(channel)).map(|(id, _)| *id).collect()
    }

    fn remove(&mut self, id: ChannelId) -> OfferingChannel {
        let channel = self.channels.remove(&id).expect("it was just seen");
        self.by_sink.remove(&(channel.watched.link, channel.claimed.id));
        channel
    }
}
