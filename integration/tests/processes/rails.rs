//! Several cards on each node. Over `tcp` an interface stands for a card, so that no RDMA is needed.

use kvferry::ErrorKind::*;
use kvferry_integration::{
    Agent, AgentCommand, Geometry, Identity, Network, Node, Pool, Process, Worker, wait_for,
    wait_until,
};
use serde_json::Value;

use crate::fixture::{Halfway, Pair, assert_fails, attempt, transfer};

pub const CARDS: [&str; 2] = ["rail0", "rail1"];

/// Two nodes whose cards are joined in pairs. Their agents listen on a third network.
pub struct Fabric {
    pub source: Pool,
    pub sink: Pool,
    pub agents: [Agent; 2],
}

impl Fabric {
    pub fn new() -> Self {
        let (network, identity) = (Network::create(), Identity::create());
        let nodes = [(); 2].map(|()| network.add_node());
        let far = Process::start(&nodes[1], "a process of the far node", "cat");
        for (rail, card) in CARDS.iter().enumerate() {
            nodes[0]
                .run(&format!("ip link add {card} type veth peer name {card} netns {}", far.pid()));
            for (number, node) in (1..).zip(&nodes) {
                node.run(&format!("ip address add 10.78.{rail}.{number}/24 dev {card}"));
            }
            set_link(&nodes, card, "up");
        }
        let agents = nodes.map(|node| {
            let wrapper = format!("env KVFERRY_TEST_INTERFACES={}", CARDS.join(","));
            AgentCommand { wrapper, ..AgentCommand::new(&node, &identity, "tcp") }.start()
        });
        // Its last layer alone fills slots on both rails.
        let geometry = Geometry { dim: 256, ..Geometry::default() };
        let [source, sink] =
            agents.each_ref().map(|agent| Worker::start(agent).register(&geometry));
        Self { source, sink, agents }
    }

    pub fn set_link(&self, card: usize, state: &str) {
        set_link(&self.agents.each_ref().map(|agent| agent.node().clone()), CARDS[card], state);
    }

    /// Makes a checked pull, and returns the percentage of it that each link carried.
    fn shares(&self) -> [u64; 2] {
        let received = |card| -> u64 {
            let file = format!("cat /sys/class/net/{card}/statistics/rx_bytes");
            self.agents[1].node().run(&file).parse().unwrap()
        };
        let before = CARDS.map(received);
        let bytes = transfer(&self.source, &self.sink, 1000).bytes;
        [0, 1].map(|card| 100 * (received(CARDS[card]) - before[card]) / bytes)
    }

    pub fn wait_for_both_cards(&self) {
        wait_for("one pull on both cards", || {
            let shares = self.shares();
            shares.iter().all(|share| *share >= 10).then_some(()).ok_or(shares)
        });
    }
}

fn set_link(nodes: &[Node; 2], card: &str, state: &str) {
    nodes.iter().for_each(|node| drop(node.run(&format!("ip link set {card} {state}"))));
    let is_up = |node: &Node| node.run(&format!("ip link show {card}")).contains("state UP");
    wait_until("the carrier", || nodes.iter().all(|node| is_up(node) == (state == "up")));
}

fn rails(agent: &Agent) -> Vec<Value> {
    agent.status().rest["peer_details"][0]["rails"].as_array().unwrap().clone()
}

#[test]
fn a_pull_survives_the_loss_of_either_card_which_then_comes_back() {
    let fabric = Fabric::new();
    for card in 0..2 {
        fabric.wait_for_both_cards();
        let errors = || fabric.agents[0].status().rest["cards"][card]["errors"].as_u64().unwrap();
        let before = errors();
        // The other card may happen to take all that is left of a pull.
        while errors() == before {
            let halfway = Halfway::between(&fabric.source, &fabric.sink);
            fabric.set_link(card, "down");
            halfway.finish(&fabric.sink);
            if errors() == before {
                fabric.set_link(card, "up");
            }
        }
        assert!(fabric.shares()[1 - card] >= 100);
        fabric.set_link(card, "up");
    }
    fabric.wait_for_both_cards();
    fabric.agents.iter().for_each(|agent| drop(agent.wait_idle()));
    let log = fabric.agents[0].log();
    assert_eq!(log.matches("or its path to a peer, has failed").count(), 2, "{log}");
}

#[test]
fn a_slow_card_takes_a_small_share() {
    let fabric = Fabric::new();
    fabric.wait_for_both_cards();
    fabric.agents[0]
        .node()
        .run("tc qdisc add dev rail0 root tbf rate 80mbit burst 64k latency 50ms");
    wait_for("a small share", || {
        let shares = fabric.shares();
        (shares[0] < 10).then_some(()).ok_or(shares)
    });
}

#[test]
fn with_no_card_left_a_pull_fails_and_says_so() {
    let fabric = Fabric::new();
    (0..2).for_each(|card| fabric.set_link(card, "down"));
    assert_fails(attempt(&fabric.source, &fabric.sink), Transport, "no network card");
    fabric.set_link(1, "up");
    assert!(fabric.shares()[1] >= 100);
}

#[test]
fn slots_go_by_the_cards_threads_and_not_by_way_of_the_link() {
    let pair = Pair::new("tcp");
    let bytes = [1, 1000].map(|tokens| transfer(&pair.source, &pair.sink, tokens).bytes);
    let bytes = bytes.iter().sum::<u64>();
    assert_eq!(rails(pair.prefill())[0]["bytes_sent"], bytes);
    assert_eq!(rails(pair.decode())[0]["bytes_received"], bytes);
}

#[test]
fn where_a_firewall_drops_the_listen_port_slots_go_by_way_of_the_link_until_it_opens() {
    let pair = Pair::new("tcp");
    let port = pair.prefill().address.port();
    pair.prefill().node().run(&format!("ip rule add ipproto tcp sport {port} blackhole"));
    assert_eq!(transfer(&pair.source, &pair.sink, 1000).transport, "tcp");
    assert!(rails(pair.decode()).is_empty());
    pair.decode().wait_for_log("through the firewall");
    pair.assert_serves();

    pair.prefill().node().run(&format!("ip rule del ipproto tcp sport {port} blackhole"));
    pair.decode().wait_for_log("can be reached again");
    let bytes = transfer(&pair.source, &pair.sink, 1000).bytes;
    assert_eq!(rails(pair.decode())[0]["bytes_received"], bytes);
}

#[test]
fn a_worker_that_overwrites_its_queue_is_cut_off_and_harms_no_other() {
    let pair = Pair::new("tcp");
    let rogue = Worker::start(pair.decode()).register(&pair.sink.geometry);
    let maps = format!("/proc/{}/maps", rogue.worker.pid());
    let maps = pair.decode().node().run(&format!("grep memfd {maps}"));
    let ranges = maps.lines().map(|line| {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        [start, end].map(|address| u64::from_str_radix(address, 16).unwrap())
    });
    let [queue, _] = ranges.min_by_key(|[start, end]| end - start).unwrap();
    pair.under_load(|| {
        // Only the worker's own counters, or it would notice before its agent and leave.
        let (pid, counters) = (rogue.worker.pid(), queue + 256);
        let memory = format!("of=/proc/{pid}/mem seek={counters} oflag=seek_bytes");
        pair.decode()
            .node()
            .run(&format!("yes | head -c 128 | dd {memory} conv=notrunc status=none"));
        pair.decode().wait_for_log("counters have been overwritten");
    });
    rogue.wait_registered();
    wait_for("the worker's return", || attempt(&pair.source, &rogue));
}
