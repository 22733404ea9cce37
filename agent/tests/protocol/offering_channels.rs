//! The channels that peers make to an agent's workers: judging claims, and watching.

use kvferry::Transport::{Plain, Quic, Tls};
use kvferry::{Error, ErrorKind};
use kvferry_agent::protocol::limits::CHANNELS;
use kvferry_agent::protocol::peer::{ChannelClaim, Claim, Secret, ToSink, ToSource, Verdict};
use kvferry_agent::protocol::{Action, LinkId, RingId};
use kvferry_core::limits::CHANNEL_CONNECTIONS;
use kvferry_core::wire::channel::{Report, Role};
use kvferry_core::wire::local::ToAgent;
use kvferry_core::wire::{ChannelId, LegId, PoolId};

use crate::rig::*;

/// The sink's name for its channel.
const THEIRS: ChannelId = ChannelId(77);

fn claim(link: LinkId, id: ChannelId, pool: PoolId) -> Claim {
    let channel = Some(ChannelClaim { id, pool, version: 3 });
    Claim { link, secret: SECRET, transport: Tls, channel, rail: None }
}

/// An agent with a worker, and a claim to its pool from a peer that has dialled.
fn rig() -> (Rig, Worker, Claim) {
    let mut rig = Rig::over(&[Tls, Quic]);
    let (worker, link) = (rig.worker(), rig.sink());
    (rig, worker, claim(link, THEIRS, worker.pool))
}

impl Rig {
    fn admit(&mut self, claim: &Claim) -> ChannelId {
        assert_eq!(self.core.judge(claim), Verdict::Accepted { version: 2 });
        self.core.accepted(self.now, claim).unwrap().channel
    }

    fn told_sink(&mut self) -> Vec<Error> {
        take!(self, Action::ToSink(_, ToSink::CloseChannel { channel: THEIRS, error }) => error.clone())
    }

    #[track_caller]
    fn assert_refuses(&self, claim: &Claim, kind: ErrorKind, words: &str) {
        let Verdict::Refused(error) = self.core.judge(claim) else { panic!("it is not refused") };
        assert_error(&[error], kind, words);
    }
}

#[test]
fn each_connection_goes_to_the_pools_worker_up_to_a_limit() {
    let (mut rig, worker, first) = rig();
    let handover = rig.core.accepted(rig.now, &first).unwrap();
    assert_eq!((handover.worker, handover.version), (worker.id, 2));
    assert_eq!(handover.role, Role::Offering { pool: worker.pool });
    (1..CHANNEL_CONNECTIONS).for_each(|_| assert_eq!(rig.admit(&first), handover.channel));
    rig.assert_refuses(&first, ErrorKind::Limit, "connections in one channel");

    let other = |id| claim(first.link, ChannelId(1000 + id as u64), worker.pool);
    (1..CHANNELS).for_each(|id| _ = rig.admit(&other(id)));
    rig.assert_refuses(&other(0), ErrorKind::Limit, "channels from one peer");
}

#[test]
fn a_claim_needs_the_links_secret_an_agreed_transport_and_a_pool() {
    let (mut rig, _, good) = rig();
    for stranger in [
        Claim { secret: Secret([8; 16]), ..good },
        Claim { link: LinkId(50), ..good },
        Claim { link: LinkId::LOCAL, secret: Secret::default(), ..good },
    ] {
        assert_eq!(rig.core.judge(&stranger), Verdict::UnknownLink);
        assert_eq!(rig.core.accepted(rig.now, &stranger), None);
    }
    for transport in [Plain, Quic] {
        rig.assert_refuses(&Claim { transport, ..good }, ErrorKind::Protocol, "not agreed");
    }
    rig.assert_refuses(&claim(good.link, THEIRS, PoolId(99)), ErrorKind::SourceLost, "pool");
    assert_eq!(rig.core.judge(&Claim { channel: None, ..good }), Verdict::Reachable);

    rig.admit(&good);
    let other = rig.worker();
    rig.assert_refuses(&claim(good.link, THEIRS, other.pool), ErrorKind::Protocol, "different");
    rig.worker_version = 1;
    let old = rig.worker();
    assert_eq!(rig.core.judge(&claim(good.link, ChannelId(1), old.pool)), Verdict::OldWorker);
}

#[test]
fn both_sides_hear_of_a_pool_or_worker_that_goes() {
    for dies in [false, true] {
        let (mut rig, worker, claim) = rig();
        rig.admit(&claim);
        match dies {
            true => rig.core.worker_gone(rig.now, worker.id),
            false => rig.says(worker, ToAgent::Unregister { pool: worker.pool }),
        }
        rig.settle();
        let told = rig.told_sink();
        assert_error(&told, ErrorKind::SourceLost, if dies { "has died" } else { "has closed" });
        assert_eq!((rig.downs(), rig.core.status().channels), (vec![(told[0].clone(), false)], 0));

        // A connection whose verdict was already on its way.
        assert_eq!(rig.core.accepted(rig.now, &claim), None);
        rig.settle();
        assert_error(&rig.told_sink(), ErrorKind::SourceLost, "not at its agent");
    }
}

#[test]
fn the_worker_hears_of_a_sink_that_closes_or_is_lost() {
    let (mut rig, _, claim) = rig();
    rig.admit(&claim);
    let error = ErrorKind::Closed.because("idle");
    rig.sink_says(claim.link, ToSource::CloseChannel { channel: THEIRS, error: error.clone() });
    assert_eq!(rig.downs(), [(error, true)]);
    rig.admit(&claim);
    rig.lose(claim.link);
    assert_eq!(rig.downs()[0].0.kind(), ErrorKind::PeerUnavailable);
    assert_eq!(rig.core.judge(&claim), Verdict::UnknownLink);
}

#[test]
fn a_connection_that_ends_is_no_failure_of_the_offering_side() {
    let (mut rig, worker, claim) = rig();
    let channel = rig.admit(&claim);
    for _ in 0..2 {
        let report = Report { bytes: u64::MAX, legs: 2, failures: Vec::new() };
        rig.says(worker, ToAgent::Report { channel, report });
    }
    let status = rig.core.status();
    assert_eq!((status.legs, status.bytes_sent), (2, u64::MAX));
    assert_eq!(status.peer_details[0].transport, Some(Tls));
    for _ in 0..2 {
        let error = ErrorKind::Transport.because("it ended");
        rig.says(worker, ToAgent::CloseChannel { channel, error });
    }
    assert_error(&rig.told_sink(), ErrorKind::Transport, "it ended");
    assert_eq!((rig.counted_failures(), rig.core.status().legs, rig.goodbyes()), (0, 0, vec![]));
}

#[test]
fn a_link_with_no_transport_between_rings_relays_no_leg() {
    let mut rig = Rig::over(&[Tls]);
    let (worker, link) = (rig.worker(), rig.sink());
    rig.sink_says(link, ToSource::Open { leg: LegId(1), ring: RingId(1), open: open(worker.pool) });
    assert_error(&rig.closes(), ErrorKind::Protocol, "no transport between rings");
}
