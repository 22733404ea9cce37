//! `rdma` as it runs on EFA: NIXL's LIBFABRIC plugin, here over libfabric's `tcp` provider.

use kvferry::Remedy;
use kvferry_integration::{
    AgentCommand, Geometry, Identity, Memory, Network, Worker, wait_for, wait_until,
};

use crate::fixture::{Halfway, Pair, assert_mentions, attempt, transfer, with_libfabric};

/// The bytes that TCP has brought to the node's open sockets. The agents' own link is UDP.
fn bytes_over_tcp(pair: &Pair) -> u64 {
    let sockets = pair.decode().node().run("ss --tcp --info --numeric");
    let counters = sockets.split_whitespace().filter_map(|it| it.strip_prefix("bytes_received:"));
    counters.map(|bytes| bytes.parse::<u64>().unwrap()).sum()
}

/// Starts a pull whose last layer is in the middle of a write, on a link that is then fast again.
fn interrupt_a_write(pair: &Pair, interrupt: impl FnOnce()) -> Halfway {
    let halfway = pair.halfway();
    halfway.pull.wait_layers(3).unwrap();
    let node = pair.prefill().node();
    node.run("tc qdisc add dev eth0 root tbf rate 4mbit burst 32k latency 50ms");
    let before = bytes_over_tcp(pair);
    halfway.offer.advance(None, None);
    wait_until("a write starting", || bytes_over_tcp(pair) > before + 20_000);
    interrupt();
    pair.unthrottle();
    halfway
}

fn wait_until_it_serves(pair: &Pair) {
    pair.source.wait_registered();
    pair.sink.wait_registered();
    wait_for("a pull", || attempt(&pair.source, &pair.sink));
    transfer(&pair.source, &pair.sink, 1000);
}

#[test]
#[ignore = "needs libfabric: run scripts/test"]
fn the_bytes_travel_through_libfabric_and_are_staged_even_under_path_direct() {
    let geometry = Geometry { memory: Memory::Shareable, direct: true, ..Geometry::default() };
    let pair = Pair::with("libfabric", &geometry, |agent| agent.args("--path direct"));
    let pulled = transfer(&pair.source, &pair.sink, 1000);
    assert_eq!((&*pulled.transport, &*pulled.path), ("rdma", "staged"));
    assert!(bytes_over_tcp(&pair) >= pulled.bytes);
    for agent in &pair.agents {
        let maps = agent.node().run(&format!("cat /proc/{}/maps", agent.pid()));
        assert!(maps.contains("libplugin_LIBFABRIC"));
        assert_mentions(&agent.log(), "only for tests");
        assert_mentions(&agent.log(), "every pull is staged");
        agent.terminate();
        assert!(agent.wait_for_exit().success());
    }
}

/// The plugin reports a write as complete while its bytes are still in the sender's socket.
#[test]
#[ignore = "needs libfabric: run scripts/test"]
fn a_slot_is_not_reported_before_its_bytes_have_landed() {
    let pair = Pair::new("libfabric");
    pair.assert_serves();
    // Only TCP is slowed, so the agents' messages overtake it.
    pair.prefill().node().run(
        "tc qdisc add dev eth0 root handle 1: htb && \
         tc class add dev eth0 parent 1: classid 1:1 htb rate 40mbit quantum 9014 && \
         tc filter add dev eth0 parent 1: protocol ip u32 match ip protocol 6 0xff flowid 1:1",
    );
    transfer(&pair.source, &pair.sink, 500);
}

#[test]
#[ignore = "needs libfabric: run scripts/test"]
fn a_receiver_frozen_in_mid_write_delays_no_other_and_is_served_again() {
    let pair = Pair::new("libfabric");
    let (_other, sink) = pair.add_peer();
    let source = pair.source.worker.register(&pair.source.geometry);
    let halfway = interrupt_a_write(&pair, || pair.decode().freeze());
    transfer(&source, &sink, 1000);
    assert_eq!(halfway.pull.wait().unwrap_err().remedy(), Remedy::Retry);
    pair.sink.write_canaries(&halfway.received.blocks);
    // The write is stopped by destroying its NIXL agent.
    pair.prefill().wait_status("giving up", |status| (status.legs, status.slots_in_use) == (0, 0));
    transfer(&source, &sink, 1000);

    pair.decode().thaw();
    pair.decode().wait_idle();
    pair.sink.assert_untouched();
    wait_until_it_serves(&pair);
}

#[test]
#[ignore = "needs libfabric: run scripts/test"]
fn a_sender_frozen_in_mid_write_spoils_nothing_when_it_thaws() {
    let pair = Pair::new("libfabric");
    let halfway = interrupt_a_write(&pair, || pair.prefill().freeze());
    assert_eq!(halfway.pull.wait().unwrap_err().remedy(), Remedy::Retry);
    pair.decode().wait_idle();
    pair.sink.write_canaries(&halfway.received.blocks);
    pair.prefill().thaw();
    halfway.offer.revoke();
    pair.wait_idle();
    pair.sink.assert_untouched();
    wait_until_it_serves(&pair);
}

#[test]
#[ignore = "needs libfabric: run scripts/test"]
fn either_agent_outlives_the_other_being_killed_in_mid_write() {
    let mut pair = Pair::new("libfabric");
    for side in [0, 1] {
        let halfway = interrupt_a_write(&pair, || pair.agents[side].kill());
        assert_eq!(halfway.pull.wait().unwrap_err().remedy(), Remedy::Retry);
        halfway.offer.revoke();
        pair.agents[side].restart();
        wait_until_it_serves(&pair);
    }
}

/// An agent that sees an active EFA card in sysfs, although libfabric has only its `tcp` provider here.
fn with_a_pretended_card(network: &Network, identity: &Identity, transport: &str) -> AgentCommand {
    let node = network.add_node();
    let dev = node.new_dir();
    let pretend = format!(
        "cd /sys && mount -t tmpfs tmpfs class && cd class && card=infiniband/rdmap0 && \
         mkdir -p $card/ports/1 $card/device infiniband_verbs/uverbs0 {dev}/infiniband && \
         echo 4: ACTIVE >$card/ports/1/state && ln -s drivers/efa $card/device/driver && \
         echo rdmap0 >infiniband_verbs/uverbs0/ibdev && \
         touch {dev}/infiniband/uverbs0 {dev}/null {dev}/urandom && \
         mount --bind /dev/null {dev}/null && mount --bind /dev/urandom {dev}/urandom && \
         mount --rbind {dev} /dev"
    );
    let wrapper =
        format!(r#"unshare --mount sh -c '{pretend} && exec "$@"' - env FI_PROVIDER=tcp"#);
    with_libfabric(AgentCommand { wrapper, ..AgentCommand::new(&node, identity, transport) })
}

#[test]
#[ignore = "needs libfabric: run scripts/test"]
fn rdma_refuses_a_provider_that_is_not_a_fabric_and_auto_steps_down() {
    let (network, identity) = (Network::create(), Identity::create());
    let refusal = with_a_pretended_card(&network, &identity, "rdma").refusal();
    assert_mentions(&refusal, "FI_PROVIDER is ignored");
    assert_mentions(&refusal, "rdma takes no other provider");

    let agents = [(); 2].map(|()| with_a_pretended_card(&network, &identity, "auto").start());
    let pools = agents.each_ref().map(|agent| Worker::start(agent).register(&Geometry::default()));
    assert_eq!(transfer(&pools[0], &pools[1], 100).transport, "tls");
    assert_mentions(&agents[0].log(), "rdma takes no other provider");
}
