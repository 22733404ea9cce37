//! The channels that an agent dials for its workers: making them, watching them, and nonsense.

use kvferry::Transport::Tls;
use kvferry::{Error, ErrorKind};
use kvferry_agent::protocol::limits::{CHANNEL_DIALS, CHANNELS, LINK_IDLE};
use kvferry_agent::protocol::peer::{ToSink, ToSource, Verdict};
use kvferry_agent::protocol::{Action, Connect, Handover, LinkId, Measure};
use kvferry_core::wire::channel::{Report, Role};
use kvferry_core::wire::local::{ToAgent, ToWorker};
use kvferry_core::wire::{ChannelId, LegId, PoolId};

use crate::rig::*;

const SOURCE: PoolId = PoolId(99);
const ACCEPTED: Result<Verdict, String> = Ok(Verdict::Accepted { version: 3 });

impl Rig {
    pub fn connects(&mut self) -> Vec<Connect> {
        take!(self, Action::Connect(connect) => *connect)
    }

    pub fn answer(&mut self, to: &Connect, outcome: Result<Verdict, String>) -> Option<Handover> {
        let channel = to.claim.channel.map(|channel| channel.id);
        let handover = self.core.connected(self.now, to.link, channel, outcome);
        self.settle();
        handover
    }

    /// The worker pulls from the agent on `port`, and is given a new channel.
    pub fn channel(&mut self, worker: Worker, port: usize, source: PoolId) -> (LinkId, ChannelId) {
        let leg = self.ask_for(worker, port, open(source));
        let connect = self.connects()[0];
        let channel = self.answer(&connect, ACCEPTED).unwrap().channel;
        assert_eq!(self.reroutes(), [(leg, channel)]);
        (connect.link, channel)
    }

    fn reroutes(&mut self) -> Vec<(LegId, ChannelId)> {
        take!(self, Action::ToWorker(_, ToWorker::Reroute { leg, channel }) => (*leg, *channel))
    }

    /// Why channels have gone down, and whether their legs may be tried again.
    pub fn downs(&mut self) -> Vec<(Error, bool)> {
        take!(self, Action::ToWorker(_, ToWorker::ChannelDown { error, retry, .. }) => (error.clone(), *retry))
    }

    pub fn counted_failures(&self) -> usize {
        self.measures.iter().filter(|it| matches!(it, Measure::Failed(..))).count()
    }

    fn told_source(&mut self) -> Vec<ErrorKind> {
        take!(self, Action::ToSource(_, ToSource::CloseChannel { error, .. }) => error.kind())
    }
}

fn rig() -> (Rig, Worker) {
    let mut rig = Rig::over(&[Tls]);
    let worker = rig.worker();
    (rig, worker)
}

#[test]
fn legs_of_one_pool_share_a_channel_and_are_then_forgotten() {
    let (mut rig, worker) = rig();
    let legs = [(); 3].map(|()| rig.ask_for(worker, 2, open(SOURCE)));
    rig.says(worker, ToAgent::Close { leg: legs[1] });
    let [connect] = rig.connects()[..] else { panic!("one channel is dialled") };
    let Connect { link, claim, connections, .. } = connect;
    assert_eq!((claim.link, claim.secret, connections), (their_name(link), SECRET, 2));

    let Handover { channel, role, version, .. } = rig.answer(&connect, ACCEPTED).unwrap();
    assert_eq!((role, version), (Role::Pulling { agent: address(2), source: SOURCE }, 2));
    let later = rig.ask_for(worker, 2, open(SOURCE));
    assert_eq!(rig.reroutes(), [legs[0], legs[2], later].map(|leg| (leg, channel)));
    rig.says(worker, ToAgent::Close { leg: later });
    let status = rig.core.status();
    assert_eq!((status.legs, status.channels, status.lent_segments), (0, 1, 0));
    assert!(rig.connects().is_empty() && rig.goodbyes().is_empty());
}

#[test]
fn two_workers_of_one_agent_need_no_channel() {
    let (mut rig, worker) = rig();
    let source = rig.worker();
    rig.ask_for(worker, 1, open(source.pool));
    assert_eq!(take!(rig, Action::ToWorker(id, ToWorker::Open { .. }) => *id), [source.id]);
    assert!(rig.connects().is_empty());
}

#[test]
fn a_refused_claim_fails_only_the_legs_that_wait_for_it() {
    let (mut rig, worker) = rig();
    rig.ask_for(worker, 2, open(SOURCE));
    let other = rig.ask_for(worker, 2, open(PoolId(100)));
    let connects = rig.connects();
    rig.answer(&connects[0], Ok(Verdict::Refused(ErrorKind::SourceLost.because("gone"))));
    assert_error(&rig.failures(), ErrorKind::SourceLost, "gone");
    rig.answer(&connects[1], ACCEPTED);
    assert_eq!(rig.reroutes()[0].0, other);
}

#[test]
fn reports_feed_status_and_a_link_with_a_channel_is_not_idle() {
    let (mut rig, worker) = rig();
    let (_, channel) = rig.channel(worker, 2, SOURCE);
    let report = Report { bytes: 700, legs: 3, failures: vec![ErrorKind::Expired] };
    rig.says(worker, ToAgent::Report { channel, report });
    rig.wait(2 * LINK_IDLE);
    let status = rig.core.status();
    assert_eq!((status.legs, status.bytes_received, status.moved_through.host), (3, 700, 0));
    assert_eq!((status.peer_details[0].bytes_received, rig.counted_failures()), (700, 1));

    rig.says(worker, ToAgent::CloseChannel { channel, error: ErrorKind::Closed.because("idle") });
    assert_eq!((rig.told_source(), rig.downs()), (vec![ErrorKind::Closed], vec![]));
    assert_eq!((rig.core.status().legs, rig.counted_failures()), (0, 1));
    rig.wait(2 * LINK_IDLE);
    assert_error(&rig.closes(), ErrorKind::Closed, "idle");
}

#[test]
fn a_lost_link_takes_its_channels_and_a_restart_allows_one_more_try() {
    let error = ErrorKind::PeerUnavailable.because("lost");
    for restarted in [false, true] {
        let (mut rig, worker) = rig();
        let (link, _) = rig.channel(worker, 2, SOURCE);
        rig.ask_for(worker, 2, open(PoolId(100)));
        let stale = rig.connects()[0];
        rig.core.link_down(rig.now, link, &error, restarted);
        assert_eq!(rig.answer(&stale, ACCEPTED), None);
        assert_eq!(rig.downs(), [(error.clone(), restarted)]);
        if restarted {
            assert_eq!(rig.failures(), []);
            let again = rig.connects()[0].link;
            rig.core.link_down(rig.now, again, &error, true);
            rig.settle();
        }
        assert_error(&rig.failures(), ErrorKind::PeerUnavailable, "lost");
        assert_eq!(rig.core.status().legs + rig.core.status().channels, 0);
    }
}

#[test]
fn the_worker_hears_why_the_source_has_closed_its_channel() {
    let (mut rig, worker) = rig();
    for (kind, retry, failures) in [(ErrorKind::Closed, true, 0), (ErrorKind::SourceLost, false, 1)]
    {
        let ((link, channel), error) = (rig.channel(worker, 2, SOURCE), kind.because("why"));
        rig.source_says(link, ToSink::CloseChannel { channel, error: error.clone() });
        assert_eq!((rig.downs(), rig.counted_failures()), (vec![(error, retry)], failures));
    }
}

#[test]
fn a_worker_that_goes_takes_its_channels_even_those_being_dialled() {
    let (mut rig, worker) = rig();
    rig.channel(worker, 2, SOURCE);
    rig.ask_for(worker, 2, open(PoolId(100)));
    let connect = rig.connects()[0];
    rig.core.worker_gone(rig.now, worker.id);
    assert_eq!(rig.answer(&connect, ACCEPTED), None);
    assert_eq!(rig.told_source(), [ErrorKind::Closed; 2]);
    assert_eq!(rig.core.status().legs + rig.core.status().channels, 0);
}

#[test]
fn nobody_but_its_worker_and_its_source_can_touch_a_channel() {
    let (mut rig, worker) = rig();
    let (_, channel) = rig.channel(worker, 2, SOURCE);
    let (other_link, _) = rig.channel(worker, 3, SOURCE);
    let error = ErrorKind::Closed.because("mine");
    rig.source_says(other_link, ToSink::CloseChannel { channel, error: error.clone() });
    let report = Report::default();
    for message in [ToAgent::Report { channel, report }, ToAgent::CloseChannel { channel, error }] {
        let stranger = rig.worker();
        rig.says(stranger, message);
        assert_error(&rig.goodbyes(), ErrorKind::Protocol, "a channel of another");
    }
    assert_eq!((rig.downs(), rig.core.status().channels), (vec![], 2));
}

#[test]
fn channels_are_dialled_a_few_at_a_time_up_to_a_limit() {
    let (mut rig, worker) = rig();
    (0..CHANNEL_DIALS as u64 + 1).for_each(|pool| _ = rig.ask_for(worker, 2, open(PoolId(pool))));
    let connects = rig.connects();
    assert_eq!(connects.len(), CHANNEL_DIALS);
    // A peer that does not answer keeps no other waiting.
    rig.channel(worker, 3, SOURCE);
    connects.iter().for_each(|connect| _ = rig.answer(connect, ACCEPTED));
    assert_eq!((rig.connects().len(), rig.reroutes().len()), (1, CHANNEL_DIALS));

    for pool in CHANNEL_DIALS + 2..CHANNELS {
        rig.channel(worker, 2, PoolId(pool as u64));
        rig.actions.clear();
    }
    rig.ask_for(worker, 4, open(SOURCE));
    assert_error(&rig.failures(), ErrorKind::Limit, &CHANNELS.to_string());
}
