//! What the first release lacks: it is refused by name where an old library would have to do it, and
//! works wherever only an agent is old.

use std::time::Duration;

use kvferry::{ErrorKind, Key};
use kvferry_integration::{Agent, Memory, OfferArgs, Pool, PullArgs, Sequence, quote};

use crate::release::Release::{self, New, Old};
use crate::release::{BOTH, Cluster};
use crate::requests::{decode_pool, prefill_pool};

over_each_transport!(
    new_workers_have_every_flow_through_old_agents,
    an_old_source_refuses_new_pulls_and_serves_one_with_an_id,
    an_old_sink_is_refused_new_offers_and_served_one_with_an_id,
);

const WAIT: Option<Duration> = Some(Duration::from_secs(60));

struct Pair {
    source: Pool,
    sink: Pool,
    sent: Sequence,
    received: Sequence,
    agents: [Agent; 2],
    cluster: Cluster,
}

fn pair(transport: &'static str, agents: Release, [from, to]: [Release; 2]) -> Pair {
    let cluster = Cluster::new(transport);
    let agents = [(); 2].map(|()| cluster.agent(agents));
    let source = cluster.worker(from, &agents[0]).register(&prefill_pool(Memory::Host));
    let sink = cluster.worker(to, &agents[1]).register(&decode_pool(Memory::Host));
    let (sent, received) = (Sequence::new(1, 3..10, 100), Sequence::new(1, 20..25, 100));
    source.fill(&sent);
    Pair { source, sink, sent, received, agents, cluster }
}

fn new_workers_have_every_flow_through_old_agents(transport: &'static str) {
    let Pair { source, sink, sent, received, .. } = &pair(transport, Old, [New, New]);
    let (attachment, key) = ("long ".repeat(50_000), "secret");
    let ticket = kvferry::ticket_from(&source.address().unwrap(), &Key::new(key), 40);
    let pull_as = |reader: &str| {
        let reader = Some(reader.into());
        let args = PullArgs { reader, offer_wait: WAIT, skip_tokens: 40, ..PullArgs::default() };
        sink.pull_with([&ticket], &received.blocks, args).unwrap()
    };
    let early = pull_as("first");
    let args = OfferArgs {
        key: Some(key.into()),
        readers: Some(2),
        first_token: 40,
        attachment: attachment.clone(),
        ..OfferArgs::default()
    };
    let offer = source.offer_with(sent, args).unwrap();
    assert!(early.wait().unwrap().attachment == attachment);
    assert!(pull_as("second").wait().unwrap().attachment == attachment);
    sink.assert_holds_only(&received.part(40..100));
    assert_eq!(offer.wait(), "released");
}

fn an_old_source_refuses_new_pulls_and_serves_one_with_an_id(transport: &'static str) {
    for agents in BOTH {
        let Pair { source, sink, sent, received, .. } = &pair(transport, agents, [Old, New]);
        let offer = source.offer_with(sent, OfferArgs::default()).unwrap();
        let pull = |args| sink.pull_with([&offer.ticket], &received.blocks, args).unwrap().wait();
        let named = PullArgs { reader: Some("decode".into()), ..PullArgs::default() };
        for args in [named, PullArgs { offer_wait: WAIT, ..PullArgs::default() }] {
            assert_eq!(pull(args).unwrap_err().kind(), ErrorKind::Incompatible);
        }
        sink.assert_canaries(received.blocks.clone());
        pull(PullArgs { request_id: Some("id".into()), ..PullArgs::default() }).unwrap();
        sink.assert_holds_only(received);
        assert_eq!(offer.wait(), "released");
    }
}

fn an_old_sink_is_refused_new_offers_and_served_one_with_an_id(transport: &'static str) {
    for agents in BOTH {
        let Pair { source, sink, sent, received, .. } = &pair(transport, agents, [New, Old]);
        let pull = |args| {
            let offer = source.offer_with(sent, args).unwrap();
            let pull = sink.pull_with([&offer.ticket], &received.blocks, PullArgs::default());
            pull.and_then(|pull| pull.wait()).map(|_| offer.wait())
        };
        let attached = OfferArgs { attachment: "token".into(), ..OfferArgs::default() };
        for args in [attached, OfferArgs { first_token: 40, ..OfferArgs::default() }] {
            assert_eq!(pull(args).unwrap_err().kind(), ErrorKind::Incompatible);
        }
        sink.assert_canaries(received.blocks.clone());
        let labelled = OfferArgs { request_id: Some("id".into()), ..OfferArgs::default() };
        assert_eq!(pull(labelled).unwrap(), "released");
        sink.assert_holds_only(received);
    }
}

#[test]
#[ignore = "needs the old release: run scripts/test-compat"]
fn a_list_of_transfers_says_who_is_too_old_for_it() {
    for (agents, words) in [(Old, "incompatible"), (New, "gave no list")] {
        let Pair { agents, cluster, .. } = &pair("quic", agents, [Old, Old]);
        let socket = quote(&agents[0].command.socket);
        let status = format!("{} status --transfers --socket {socket} 2>&1 || true", New.kvferry());
        let said = cluster.node(New).run(&status);
        assert!(said.contains(words), "{said}");
    }
}
