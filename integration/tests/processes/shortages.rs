//! A process that has no descriptors or address space for a moment, and then has them again.

use kvferry::ErrorKind;
use kvferry_integration::{
    Geometry, Memory, OfferArgs, Pool, Sequence, Shortage, Worker, wait_for, wait_until,
};

use crate::fixture::{Pair, assert_fails, sequences, transfer};

over!([tcp, quic]:
    a_segment_that_found_no_descriptor_is_mapped_for_the_next_pull,
    a_segment_that_found_no_address_space_is_mapped_for_the_next_pull,
    an_agent_with_no_descriptor_makes_do_with_the_segments_that_it_has,
);
over!([tls, plain, tcp, quic]:
    a_registration_that_found_no_address_space_can_be_repeated,
    pools_register_again_with_hardly_a_descriptor_to_spare,
    a_pool_that_cannot_register_again_says_why_and_comes_back,
);

/// Less than a segment, once the MiB that storage always leaves is taken off.
const LITTLE: u64 = 2 << 20;

/// The sink's first segment is in use, so a pull from a second pool needs another while it is short.
fn second_segment<'a>(pair: &'a Pair, short: impl FnOnce() -> Shortage<'a>) -> kvferry::Result<()> {
    let [source, sink] = [&pair.source, &pair.sink].map(|it| it.worker.register(&it.geometry));
    let (sent, received) = sequences(&source, &sink, 100);
    let offer = source.fill_and_offer(&sent);
    pair.throttle();
    let halfway = pair.halfway();
    let shortage = short();
    let pull = sink.pull([&offer.ticket], &received);
    // The test's worker would need a thread to wait.
    wait_until("the pull ending", || !pull.is_open());
    drop(shortage);

    let outcome = pull.wait().map(drop);
    if outcome.is_err() {
        sink.pull([&offer.ticket], &received).wait().unwrap();
    }
    sink.assert_holds(&received);
    pair.unthrottle();
    halfway.finish(&pair.sink);
    outcome
}

fn a_segment_that_found_no_descriptor_is_mapped_for_the_next_pull(route: &'static str) {
    let pair = Pair::new(route);
    let short = || Shortage::of_descriptors(pair.decode().node(), pair.sink.worker.pid());
    assert_fails(second_segment(&pair, short), ErrorKind::Limit, "open files");
}

fn a_segment_that_found_no_address_space_is_mapped_for_the_next_pull(route: &'static str) {
    let pair = Pair::new(route);
    let short = || Shortage::of_address_space(pair.decode().node(), pair.sink.worker.pid(), LITTLE);
    assert_fails(second_segment(&pair, short), ErrorKind::Memory, "mmap");
}

fn an_agent_with_no_descriptor_makes_do_with_the_segments_that_it_has(route: &'static str) {
    let pair = Pair::new(route);
    let short = || Shortage::of_descriptors(pair.decode().node(), pair.decode().pid());
    second_segment(&pair, short).unwrap();
}

fn a_registration_that_found_no_address_space_can_be_repeated(route: &'static str) {
    let pair = Pair::new(route);
    let worker = Worker::start(pair.decode());
    let tiny = Geometry { total_layers: 1, kv_heads: 1, blocks: 1, ..Geometry::default() };
    let short = Shortage::of_address_space(pair.decode().node(), worker.pid(), 2 * LITTLE);
    assert_fails(worker.try_register(&tiny).map(drop), ErrorKind::Memory, "mmap");
    drop(short);
    let pool = worker.register(&Geometry::default());
    transfer(&pair.source, &pool, 1000);
    transfer(&pool, &pair.source, 1000);
}

fn pools_register_again_with_hardly_a_descriptor_to_spare(route: &'static str) {
    let mut pair = Pair::new(route);
    let direct =
        Geometry { memory: Memory::Shareable, direct: true, blocks: 1, ..Geometry::default() };
    let worker = pair.source.worker.clone();
    let pools: Vec<Pool> = (0..32).map(|_| worker.register(&direct)).collect();
    let (node, files) = (pair.prefill().node().clone(), worker.usage().descriptors);
    let _short = Shortage::of(&node, worker.pid(), "nofile", files + 12);
    pair.agents[0].restart();
    pools.iter().chain([&pair.source]).for_each(Pool::wait_registered);
    pair.assert_serves();
}

fn a_pool_that_cannot_register_again_says_why_and_comes_back(route: &'static str) {
    let mut pair = Pair::new(route);
    let (node, pid) = (pair.prefill().node().clone(), pair.source.worker.pid());
    pair.prefill().kill();
    wait_for("the old ring being unmapped", || {
        let maps = node.run(&format!("cat /proc/{pid}/maps"));
        if maps.contains("memfd:") { Err(maps) } else { Ok(()) }
    });
    let short = Shortage::of_address_space(&node, pid, LITTLE);
    pair.agents[0].restart();
    let offer = || pair.source.offer_with(&Sequence::new(0, [0], 1), OfferArgs::default());
    wait_for("the pool's refusal", || match offer().map(drop) {
        Err(error) if error.to_string().contains("mmap") => Ok(()),
        other => Err(format!("{other:?}")),
    });
    assert_eq!(pair.prefill().status().workers, 1);
    drop(short);
    pair.source.wait_registered();
    pair.assert_serves();
}

#[test]
fn a_tcp_agent_that_had_no_descriptor_for_a_peer_takes_peers_again() {
    let pair = Pair::new("tcp");
    let (sent, received) = sequences(&pair.source, &pair.sink, 100);
    // So small a pull makes every connection but NIXL's.
    let tiny = Geometry { total_layers: 1, kv_heads: 1, blocks: 1, ..Geometry::default() };
    let [from, to] = [&pair.source, &pair.sink].map(|pool| pool.worker.register(&tiny));
    let offer = pair.source.fill_and_offer(&sent);
    transfer(&from, &to, 1);
    pair.decode().wait_idle();

    let short = Shortage::of_descriptors(pair.decode().node(), pair.decode().pid());
    let pull = pair.sink.pull([&offer.ticket], &received);
    pair.decode().wait_for_log("NIXL cannot accept");
    drop(short);
    pull.wait().unwrap();
    pair.sink.assert_holds(&received);
    let (_agent, other) = pair.add_peer();
    transfer(&other, &pair.sink, 100);
}
