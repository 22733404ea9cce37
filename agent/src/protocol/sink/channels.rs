//! The channels that this agent makes for its pulling workers.

use std::collections::{BTreeMap, BTreeSet};

use kvferry::{Error, ErrorKind, Result, Transport};
use kvferry_core::wire::channel::{Report, Role};
use kvferry_core::wire::{ChannelId, PoolId};

use crate::protocol::action::{Action, Connect, Handover};
use crate::protocol::channel::Watched;
use crate::protocol::context::Context;
use crate::protocol::ids::{LinkId, WorkerId};
use crate::protocol::limits;
use crate::protocol::peer::{ChannelClaim, Claim, ToSource};
use crate::protocol::refusal::within;

/// A worker has one channel for each source pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ChannelKey {
    pub link: LinkId,
    pub worker: WorkerId,
    pub source: PoolId,
}

pub(crate) enum Progress {
    /// The worker has all of its connections.
    Ready(ChannelId),
    Pending,
}

#[derive(Debug, Default)]
pub(crate) struct PullingChannels {
    channels: BTreeMap<ChannelId, PullingChannel>,
    by_key: BTreeMap<ChannelKey, ChannelId>,
    of_worker: BTreeSet<(WorkerId, ChannelId)>,
    /// Those that are being dialled, and that their workers have not heard of.
    dialling: BTreeSet<(LinkId, ChannelId)>,
}

#[derive(Debug)]
struct PullingChannel {
    key: ChannelKey,
    watched: Watched,
    /// Legs that were sent to it after the worker's last report.
    rerouted: usize,
}

impl PullingChannels {
    pub fn count(&self) -> usize {
        self.channels.len()
    }

    pub fn legs(&self) -> usize {
        self.channels.values().map(|channel| channel.watched.legs).sum()
    }

    pub fn uses(&self, link: LinkId) -> bool {
        let first = ChannelKey { link, worker: WorkerId(0), source: PoolId(0) };
        self.by_key.range(first..).next().is_some_and(|(key, _)| key.link == link)
    }

    /// Finds the channel for one more leg, and has it dialled if there is none.
    pub fn want(
        &mut self,
        key: ChannelKey,
        transport: Transport,
        cx: &mut Context,
    ) -> Result<Progress> {
        let ChannelKey { link, worker, source } = key;
        if let Some(&id) = self.by_key.get(&key) {
            if self.dialling.contains(&(link, id)) {
                return Ok(Progress::Pending);
            }
            let channel = self.channels.get_mut(&id).expect("it has a key");
            channel.rerouted = (channel.rerouted + 1).min(limits::LEGS);
            cx.used(link, transport);
            return Ok(Progress::Ready(id));
        }
        if self.dialling.range(all_of(link)).count() < limits::CHANNEL_DIALS {
            let room = self.of_worker.range(all_of(worker)).count() < limits::CHANNELS;
            within(room, limits::CHANNELS, "source pools that one client pulls from at once")?;
            let id = cx.last_channel.fresh();
            let watched = Watched { worker, link, transport, legs: 0 };
            self.channels.insert(id, PullingChannel { key, watched, rerouted: 0 });
            self.by_key.insert(key, id);
            self.of_worker.insert((worker, id));
            self.dialling.insert((link, id));
            let claim = ChannelClaim { id, pool: source, version: cx.version_of(worker) };
            connect(link, transport, Some(claim), cx);
        }
        Ok(Progress::Pending)
    }

    /// Whose channel this is, if it is still being dialled on the link.
    pub fn dialling(&self, link: LinkId, id: ChannelId) -> Option<ChannelKey> {
        self.dialling.contains(&(link, id)).then(|| self.channels[&id].key)
    }

    /// Every connection of a channel that was being dialled is accepted, by a worker of `version`.
    pub fn dialled(&mut self, id: ChannelId, version: u16, cx: &Context) -> Handover {
        let ChannelKey { link, worker, source } = self.channels[&id].key;
        self.dialling.remove(&(link, id));
        let role = Role::Pulling { agent: cx.links[&link].address, source };
        Handover { worker, channel: id, role, version: version.min(cx.version_of(worker)) }
    }

    /// Forgets a channel, and tells its source, which may have been given some of its connections.
    pub fn abandon(&mut self, id: ChannelId, error: Error, cx: &mut Context) {
        let (channel, _) = self.remove(id);
        cx.tell_source(channel.key.link, ToSource::CloseChannel { channel: id, error });
    }

    /// A channel that is unknown went down while the worker's message was on its way.
    pub fn report(
        &mut self,
        worker: WorkerId,
        id: ChannelId,
        report: &Report,
        cx: &mut Context,
    ) -> Result<()> {
        let Some(PullingChannel { watched, rerouted, .. }) = self.channels.get_mut(&id) else {
            return Ok(());
        };
        watched.require_owner(worker)?;
        watched.note(report, cx);
        *rerouted = 0;
        cx.received(watched.link, Some(watched.transport), report.bytes);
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
        // It cannot have closed connections that it was never given.
        if !self.dialling.contains(&(channel.key.link, id)) {
            channel.count_failures(error, cx);
            self.abandon(id, error.clone(), cx);
        }
        Ok(())
    }

    pub fn closed_by_source(
        &mut self,
        link: LinkId,
        id: ChannelId,
        error: &Error,
        cx: &mut Context,
    ) {
        if self.channels.get(&id).is_some_and(|channel| channel.key.link == link) {
            self.fail(id, error, error.kind() == ErrorKind::Closed, cx);
        }
    }

    pub fn link_down(&mut self, link: LinkId, error: &Error, retry: bool, cx: &mut Context) {
        let of_link = self.channels.iter().filter(|(_, channel)| channel.key.link == link);
        for id in of_link.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.fail(id, error, retry, cx);
        }
    }

    /// Returns the links that it had channels on.
    pub fn worker_gone(
        &mut self,
        worker: WorkerId,
        error: &Error,
        cx: &mut Context,
    ) -> Vec<LinkId> {
        let ids: Vec<_> = self.of_worker.range(all_of(worker)).map(|(_, id)| *id).collect();
        let close = |id| {
            let link = self.channels[&id].key.link;
            self.fail(id, error, false, cx);
            let error = ErrorKind::Closed.because("the pulling worker has gone");
            cx.tell_source(link, ToSource::CloseChannel { channel: id, error });
            link
        };
        ids.into_iter().map(close).collect()
    }

    /// Has each link whose TCP port was out of reach try it again, once that is due.
    pub fn tick(&self, cx: &mut Context) {
        let mut due = Vec::new();
        for (&id, link) in &mut cx.links {
            if let Some(outage) = link.without_tcp.as_mut().filter(|it| cx.now >= it.retry) {
                outage.retry = cx.now + limits::STEP_UP;
                due.push((id, outage.step.from));
            }
        }
        due.into_iter().for_each(|(link, transport)| connect(link, transport, None, cx));
    }

    fn fail(&mut self, id: ChannelId, error: &Error, retry: bool, cx: &mut Context) {
        if let (channel, true) = self.remove(id) {
            channel.count_failures(error, cx);
            channel.watched.tell_down(id, error, retry, cx);
        }
    }

    /// Also says whether the worker had been given it.
    fn remove(&mut self, id: ChannelId) -> (PullingChannel, bool) {
        let channel = self.channels.remove(&id).expect("it was just seen");
        self.by_key.remove(&channel.key);
        self.of_worker.remove(&(channel.key.worker, id));
        let given = !self.dialling.remove(&(channel.key.link, id));
        (channel, given)
    }
}

impl PullingChannel {
    fn count_failures(&self, error: &Error, cx: &mut Context) {
        if error.kind() != ErrorKind::Closed {
            self.watched.count_failures(self.watched.legs + self.rerouted, error, cx);
        }
    }
}

fn all_of<T: Copy>(owner: T) -> std::ops::RangeInclusive<(T, ChannelId)> {
    (owner, ChannelId(0))..=(owner, ChannelId(u64::MAX))
}

/// With no `channel`, the connection only tries whether the port can be reached.
fn connect(id: LinkId, transport: Transport, channel: Option<ChannelClaim>, cx: &mut Context) {
    let link = &cx.links[&id];
    let source = link.source.as_ref().expect("only an agent that introduces itself has channels");
    cx.act(Action::Connect(Connect {
        link: id,
        address: link.address,
        claim: Claim { link: source.link, secret: source.secret, transport, channel, rail: None },
        connections: if channel.is_some() { cx.connections } else { 1 },
        last_resort: link.ring_transport().is_none(),
    }));
}
