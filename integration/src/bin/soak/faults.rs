//! One fault at a time on a node, and its end.

use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;
use kvferry_core::limits::SILENCE;
use kvferry_integration::{Process, Shortage};

use crate::cluster::{Cluster, start_rank};
use crate::tally::Tally;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    AgentKilled,
    WorkerKilled,
    AgentPaused,
    WorkerPaused,
    NodePaused,
    LinkDown,
    LinkSlow,
    LinkLossy,
    Overload,
    NoDescriptors,
    NoAddressSpace,
    LogBlocked,
}
use Fault::*;

const FAULTS: [Fault; 12] = [
    AgentKilled,
    WorkerKilled,
    AgentPaused,
    WorkerPaused,
    NodePaused,
    LinkDown,
    LinkSlow,
    LinkLossy,
    Overload,
    NoDescriptors,
    NoAddressSpace,
    LogBlocked,
];

/// A token bucket that holds ordinary traffic back for seconds.
const SLOW: &str = "rate 4mbit burst 32k latency 200ms";
/// One with room for a single large packet, so that most of any burst is lost.
const LOSSY: &str = "rate 200mbit burst 10k limit 10k";
/// One that carries about half of a [surge](crate::lane) within its timeout.
const NARROW: &str = "rate 80mbit burst 128k latency 50ms";
/// Enough for every lane to begin its request, and for those to end.
const SURGE: Duration = Duration::from_millis(1500);
/// Enough for small allocations, without which a process aborts, and too little for a thread or a ring.
const SPARE_ADDRESS_SPACE: u64 = 1 << 20;

/// Waits a while, does one thing to a node and undoes it.
pub fn inject(cluster: &Cluster, tally: &Tally, random: &mut Rng) {
    sleep(Duration::from_millis(random.u64(..4000)));
    let fault = FAULTS[random.usize(..FAULTS.len())];
    let kills = matches!(fault, AgentKilled | WorkerKilled);
    let index = random.usize(usize::from(kills)..cluster.agents.len());
    let mut agent = cluster.agents[index].lock();
    let (network, node) = (&cluster.network, &agent.node().clone());
    let ranks: Vec<_> = cluster.ranks_on(index).collect();
    let workers: Vec<_> = ranks.iter().map(|rank| rank.pool.lock().worker.clone()).collect();
    assert_eq!(agent.exit_status(), None, "the agent of node {index} has crashed");
    for worker in &workers {
        assert_eq!(worker.exit_status(), None, "a worker of node {index} has crashed");
    }
    let chosen = random.usize(..ranks.len());
    let (rank, worker) = (ranks[chosen], &*workers[chosen]);

    // A long fault ends on either side of the moment when it is taken for a death.
    let time = match random.u8(..4) {
        0 => SILENCE - Duration::from_millis(700) + Duration::from_millis(random.u64(..2000)),
        _ => Duration::from_millis(random.u64(..400)),
    };
    let either = if random.bool() { agent.pid() } else { worker.pid() };
    match fault {
        AgentKilled => {
            agent.kill();
            sleep(time);
            agent.restart();
        }
        WorkerKilled => {
            let geometry = rank.pool.lock().geometry.clone();
            worker.kill();
            sleep(time);
            *rank.pool.lock() = start_rank(&agent, &geometry);
        }
        AgentPaused => pause(&[&agent], time),
        WorkerPaused => pause(&[worker], time),
        NodePaused => {
            let all = workers.iter().map(|worker| &**worker).chain([&**agent]);
            pause(&all.collect::<Vec<_>>(), time);
        }
        LinkDown => {
            network.link_down(node);
            sleep(time);
            network.link_up(node);
        }
        LinkSlow | LinkLossy => {
            network.narrow(node, if fault == LinkSlow { SLOW } else { LOSSY });
            sleep(time);
            tally.add_many(format!("packets dropped, {fault:?}"), network.widen(node));
        }
        Overload => {
            node.run(&format!("tc qdisc add dev eth0 root tbf {NARROW}"));
            *cluster.surge.lock() = Some((Instant::now(), rank.engine));
            sleep(SURGE);
            *cluster.surge.lock() = None;
            node.run("tc qdisc del dev eth0 root");
        }
        NoDescriptors => lack(cluster, time, || Shortage::of_descriptors(node, either)),
        NoAddressSpace => {
            lack(cluster, time, || Shortage::of_address_space(node, either, SPARE_ADDRESS_SPACE))
        }
        LogBlocked => {
            cluster.logs[index].block();
            sleep(time);
            cluster.logs[index].unblock();
        }
    }
    tally.add(format!("fault {fault:?}"));
}

fn pause(processes: &[&Process], time: Duration) {
    processes.iter().for_each(|process| process.freeze());
    sleep(time);
    processes.iter().for_each(|process| process.thaw());
}

fn lack<'a>(cluster: &Cluster, time: Duration, begin: impl FnOnce() -> Shortage<'a>) {
    cluster.shortages.lock().now += 1;
    let shortage = begin();
    sleep(time);
    drop(shortage);
    let mut shortages = cluster.shortages.lock();
    (shortages.now, shortages.ended) = (shortages.now - 1, Some(Instant::now()));
}
