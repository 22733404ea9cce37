//! Several peers that stop at once, and hold all that they can, delay no healthy one. Each claim is
//! about order: the healthy pull is done while the others have not been given up.

use kvferry_integration::{Agent, AgentCommand, Geometry, OfferArgs, Pool, Sequence, Worker};

use crate::fixture::{FOREVER, Pair, transfer};

over!([tls, plain, tcp, quic]:
    frozen_decoders_delay_no_other_and_get_their_bytes_when_they_thaw,
    frozen_sources_delay_no_other_and_send_their_bytes_when_they_thaw,
);

/// Between rings each holds four of the source's 16 send slots, or is asked for eight of the sink's 32 segments.
const BAD: usize = 5;
const POOLS: usize = 8;

fn patient(agent: AgentCommand) -> AgentCommand {
    agent.args("--slot-size 256KiB --silence 60s")
}

fn bad_nodes(pair: &Pair) -> Vec<(Agent, Worker)> {
    let start = |_| {
        let node = pair.network().add_node();
        let agent = patient(AgentCommand::new(&node, &pair.identity, pair.transport)).start();
        let worker = Worker::start(&agent);
        (agent, worker)
    };
    (0..BAD).map(start).collect()
}

fn freeze((agent, worker): &(Agent, Worker)) {
    agent.freeze();
    worker.freeze();
}

fn thaw((agent, worker): &(Agent, Worker)) {
    agent.thaw();
    worker.thaw();
}

fn frozen_decoders_delay_no_other_and_get_their_bytes_when_they_thaw(route: &'static str) {
    let pair = Pair::with(route, &Geometry::default(), patient);
    pair.assert_serves();
    let nodes = bad_nodes(&pair);
    let sinks: Vec<_> = nodes.iter().map(|(_, it)| it.register(&pair.sink.geometry)).collect();
    let source = pair.source.worker.register(&pair.source.geometry);
    let sequence = Sequence::new(7, 0..64, 1024);
    source.fill(&sequence);
    let start = |(node, sink): (&(Agent, Worker), &Pool)| {
        let args = OfferArgs { streamed: true, lease: Some(FOREVER), ..OfferArgs::default() };
        let offer = source.offer_with(&sequence, args).unwrap();
        let pull = sink.pull([&offer.ticket], &sequence);
        offer.advance(None, Some(1));
        pull.wait_layers(1).unwrap();
        node.0.wait_status("every slot granted again", |status| status.slots_in_use == 0);
        freeze(node);
        offer.advance(None, None);
        (pull, offer)
    };
    let stuck: Vec<_> = nodes.iter().zip(&sinks).map(start).collect();
    if !pair.bypasses_agents() {
        pair.prefill().wait_status("every slot held", |status| status.slots_in_use == 16);
    }

    transfer(&pair.source, &pair.sink, 1000);
    assert_eq!(
        pair.prefill().status().peers as usize,
        BAD + 1,
        "it waited for a frozen peer's end"
    );
    nodes.iter().for_each(thaw);
    for ((pull, _), sink) in stuck.iter().zip(&sinks) {
        pull.wait().unwrap();
        sink.assert_holds(&sequence);
    }
}

fn frozen_sources_delay_no_other_and_send_their_bytes_when_they_thaw(route: &'static str) {
    let small = Geometry { blocks: 1, ..Geometry::default() };
    let pair = Pair::with(route, &Geometry::default(), patient);
    pair.assert_serves();
    let nodes = bad_nodes(&pair);
    // Between them they have more pools than the sink's ring has segments.
    let pools = nodes.iter().flat_map(|(_, worker)| (0..POOLS).map(|_| worker.register(&small)));
    let pools: Vec<_> = pools.collect();
    let sinks: Vec<_> = pools.iter().map(|_| pair.sink.worker.register(&small)).collect();
    (0..BAD).for_each(|node| _ = transfer(&pools[POOLS * node], &sinks[POOLS * node], 16));
    let sequence = Sequence::new(7, [0], 16);
    let lease = || OfferArgs { lease: Some(FOREVER), ..OfferArgs::default() };
    pools.iter().for_each(|pool| pool.fill(&sequence));
    let offers: Vec<_> =
        pools.iter().map(|it| it.offer_with(&sequence, lease()).unwrap()).collect();
    // Over `tcp` the sink lends a segment as it opens a leg, if the two agents have a rail.
    pair.decode().wait_status("no loans", |status| status.lent_segments == 0);
    nodes.iter().for_each(freeze);
    let pulls: Vec<_> = offers
        .iter()
        .zip(&sinks)
        .map(|(offer, sink)| sink.pull([&offer.ticket], &sequence))
        .collect();
    if !pair.bypasses_agents() {
        pair.decode().wait_status("every segment lent", |status| status.lent_segments >= 32);
    }

    transfer(&pair.source, &pair.sink, 1000);
    assert!(pulls.iter().all(|pull| pull.is_open()), "it waited for a frozen peer's end");
    nodes.iter().for_each(thaw);
    for (pull, sink) in pulls.iter().zip(&sinks) {
        pull.wait().unwrap();
        sink.assert_holds(&sequence);
    }
}
