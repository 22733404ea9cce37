//! One release's `kvferry status` and `kvferry doctor`, against the other's agents.

use kvferry_integration::{Agent, Geometry, quote};
use serde_json::Value;

use crate::release::Release::{New, Old};
use crate::release::{BOTH, Cluster, Release, carrier};

over_each_transport!(
    status_describes_an_agent_of_the_other_release,
    the_new_agents_status_has_every_member_of_the_old_ones,
    doctor_verifies_a_transfer_in_every_mix_of_command_agent_and_peer,
);

fn run(release: Release, agent: &Agent, args: &str) -> String {
    let socket = quote(&agent.command.socket);
    agent.node().run(&format!("{} {args} --socket {socket}", release.kvferry()))
}

fn json(release: Release, agent: &Agent, args: &str) -> Value {
    serde_json::from_str(&run(release, agent, &format!("{args} --json"))).unwrap()
}

fn status_describes_an_agent_of_the_other_release(transport: &'static str) {
    let cluster = Cluster::new(transport);
    for (command, release) in [(Old, New), (New, Old)] {
        let agent = cluster.agent(release);
        let pool = cluster.worker(release, &agent).register(&Geometry::default());
        let (text, pid) = (run(command, &agent, "status"), pool.worker.pid());
        let transport = carrier(transport, &[command, release]);
        for words in [format!("at {}, over {transport}", agent.address), pid.to_string()] {
            assert!(text.contains(&words), "the {command:?} command omits {words:?}: {text}");
        }
        assert_eq!(json(command, &agent, "status")["worker_details"][0]["pid"], pid);
    }
}

fn the_new_agents_status_has_every_member_of_the_old_ones(transport: &'static str) {
    let cluster = Cluster::new(transport);
    let [old, new] = BOTH.map(|release| {
        let [agent, peer] = [release; 2].map(|release| cluster.agent(release));
        let _pool = cluster.worker(release, &agent).register(&Geometry::default());
        run(release, &agent, &format!("doctor --peer {}", peer.address));
        agent.wait_status("the probe's end", |status| status.workers == 1 && status.peers == 1);
        json(release, &agent, "status")
    });
    assert_extends(&new, &old, "status");
}

/// Asserts that a program which reads `old` finds the same members, of the same types, in `new`.
fn assert_extends(new: &Value, old: &Value, path: &str) {
    assert_eq!(std::mem::discriminant(new), std::mem::discriminant(old), "{path}: {old}, {new}");
    match old {
        Value::Object(members) => {
            for (name, old) in members {
                let path = format!("{path}.{name}");
                assert_extends(new.get(name).expect(&path), old, &path);
            }
        }
        Value::Array(items) => assert_extends(&new[0], items.first().expect(path), path),
        _ => (),
    }
}

fn doctor_verifies_a_transfer_in_every_mix_of_command_agent_and_peer(transport: &'static str) {
    let cluster = Cluster::new(transport);
    let peers = BOTH.map(|release| (release, cluster.agent(release)));
    for local in BOTH {
        let agent = cluster.agent(local);
        for (command, (remote, peer)) in
            BOTH.into_iter().flat_map(|c| peers.iter().map(move |p| (c, p)))
        {
            println!("{command:?} command, {local:?} agent, {remote:?} peer");
            let identity = quote(&agent.command.identity);
            let args = format!("doctor --identity {identity} --peer {}", peer.address);
            let report = json(command, &agent, &args);
            let moved = &report["peer"];
            let transport = carrier(transport, &[command, local, *remote]);
            assert!(moved["verified"] == true && moved["transport"] == transport, "{report:#}");
        }
    }
}
