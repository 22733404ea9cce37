//! One fault at a time on a node, and its end.

use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use kvferry_core::limits::SILENCE;
use kvferry_integration::Worker;

use crate::cluster::Cluster;

/// Waits a while, does one thing to a node and undoes it. Returns what that was.
pub fn inject(cluster: &Cluster, random: &mut Rng) -> String {
    sleep(Duration::from_millis(random.u64(..5000)));
    let kind = random.u8(..5);
    let kills = kind < 2;
    let node = random.usize(usize::from(kills)..cluster.agents.len());
    let mut agent = cluster.agents[node].lock();
    let ranks: Vec<_> = cluster.ranks_on(node).collect();
    assert_eq!(agent.exit_status(), None, "the agent of node {node} has crashed");
    for rank in &ranks {
        assert_eq!(
            rank.pool.lock().worker.exit_status(),
            None,
            "a worker of node {node} has crashed"
        );
    }
    let rank = ranks[random.usize(..ranks.len())];
    let pool = rank.pool.lock().clone();

    // A long fault ends on either side of the moment when it is taken for a death.
    let (length, time) = match random.u8(..4) {
        0 => (
            "long",
            SILENCE - Duration::from_millis(700) + Duration::from_millis(random.u64(..2000)),
        ),
        _ => ("short", Duration::from_millis(random.u64(..400))),
    };
    let what = match kind {
        0 => {
            agent.kill();
            sleep(time);
            agent.restart();
            "agent killed"
        }
        1 => {
            pool.worker.kill();
            sleep(time);
            *rank.pool.lock() = Worker::start(&agent).register(&pool.geometry);
            "worker killed"
        }
        2 => {
            agent.freeze();
            sleep(time);
            agent.thaw();
            "agent stopped"
        }
        3 => {
            pool.worker.freeze();
            sleep(time);
            pool.worker.thaw();
            "worker stopped"
        }
        _ => {
            cluster.network.link_down(agent.node());
            sleep(time);
            cluster.network.link_up(agent.node());
            "link down"
        }
    };
    format!("{what}, {length}")
}
