//! Each thing that keeps a ring off its GPU is reported as itself.

use kvferry::ErrorKind;
use kvferry_integration::{Network, Node, Program, quote};

use super::*;
use crate::fixture::{assert_fails, assert_mentions};

/// The agent's variables, the worker's, and the cause with some of its words.
const OBSTACLES: [(&str, &str, &str, &str); 4] = [
    ("CUDA_VISIBLE_DEVICES=", "", "no_gpu", "CUDA_VISIBLE_DEVICES"),
    ("EMULATED_GPU_DRIVER=11080", "", "no_gpu", "supports only CUDA 11.8"),
    ("", "EMULATED_GPU_FAULTS=no-ipc", "no_ipc", "the worker cannot use CUDA IPC"),
    ("EMULATED_GPU_FAULTS=cuIpcGetMemHandle=801", "", "no_ipc", "the agent cannot share"),
];

fn kvferry(machine: &Machine, agent: &Agent, command: &str) -> String {
    let (node, socket) = (agent.node(), quote(&agent.command.socket));
    node.run(
        &machine.env(&format!("{} {command} --socket {socket}", node.program(Program::Kvferry))),
    )
}

#[test]
#[ignore = "needs the emulated GPU"]
fn auto_falls_back_with_the_true_reason_and_holds_no_context() {
    for (of_agent, of_worker, cause, words) in OBSTACLES {
        let machine = Machine::new("");
        let hindered = Member::start(&machine, machine.agent(of_agent), of_worker);
        let healthy = Member::new(&machine);
        hindered.assert_sends(&healthy, "pinned_host");
        healthy.assert_sends(&hindered, "pinned_host");
        assert_fell_back(&hindered.agent, cause, words);
        assert_fell_back(&healthy.agent, "peer_on_host", words);
        assert_eq!(hindered.agent.status().rest["device_bytes"], 0);
        assert!(!machine.gpu(0).contexts.contains(&hindered.agent.pid()), "{cause}");
    }
}

#[test]
#[ignore = "needs the emulated GPU"]
fn device_never_falls_back() {
    let full = ("EMULATED_GPU_FAULTS=cuMemAlloc=2@3", "", "no_memory", "no room for the ring");
    for (of_agent, of_worker, _, words) in OBSTACLES.into_iter().chain([full]) {
        let machine = Machine::new("");
        let agent = machine.agent(of_agent).args("--device-ring device").start();
        let worker = machine.worker(&agent, of_worker);
        assert_fails(worker.try_register(&on_gpu()).map(drop), ErrorKind::Memory, words);
        assert_eq!(rings(&agent), [] as [Value; 0]);
    }
}

/// A node whose kernel has another boot id is another machine, to the agents and to UCX.
fn elsewhere(network: &Network) -> Node {
    let node = network.add_node();
    let file = node.new_dir() + "/boot_id";
    node.write(&file, b"0b0071d0-0000-4000-8000-000000000001\n");
    node.run(&format!("mount --bind {} /proc/sys/kernel/random/boot_id", quote(file)));
    node
}

#[test]
#[ignore = "needs the emulated GPU"]
fn tcp_uses_device_rings_within_a_machine_and_host_rings_between_machines() {
    let (machine, network) = (Machine::new(""), Network::create());
    let [here, near, far] =
        [network.add_node(), network.add_node(), elsewhere(&network)].map(|node| {
            Member::start(
                &machine,
                machine.agent_on(&node, "").args("--metrics 127.0.0.1:9470"),
                "",
            )
        });
    for _ in 0..2 {
        near.assert_sends(&here, "device");
        far.assert_sends(&here, "pinned_host");
        here.assert_sends(&far, "pinned_host");
    }
    for member in [&here, &far] {
        assert_fell_back(&member.agent, "other_machine", "different machines");
        assert_eq!(copies(&machine.calls_of(member.agent.pid())), [], "TCP has moved GPU memory");
    }

    let metrics = here.agent.node().run("curl -s --noproxy '*' http://127.0.0.1:9470/metrics");
    for line in [
        r#"kvferry_rings{location="device",fallback="none"} 1"#.into(),
        r#"kvferry_rings{location="pinned_host",fallback="other_machine"} 1"#.into(),
        format!("kvferry_device_bytes {}", 120 * MIB),
        format!(
            r#"_moved_bytes_total{{location="device"}} {}"#,
            moved_through(&here.agent, "device")
        ),
    ] {
        assert_mentions(&metrics, &line);
    }
    for command in ["status", "doctor"] {
        let text = kvferry(&machine, &here.agent, command);
        for words in ["different machines", "leave 640.0 MiB", "128.0 MiB for each worker"] {
            assert_mentions(&text, words);
        }
    }
}

#[test]
#[ignore = "needs the emulated GPU"]
fn device_keeps_to_the_gpu_even_between_machines() {
    let (machine, network) = (Machine::new(""), Network::create());
    let [here, far] = [network.add_node(), elsewhere(&network)].map(|node| {
        Member::start(&machine, machine.agent_on(&node, "").args("--device-ring device"), "")
    });
    far.assert_sends(&here, "device");
}

#[test]
#[ignore = "needs the emulated GPU"]
fn two_gpus_copy_directly_or_else_say_that_they_cannot() {
    for (faults, ring) in [("", "device"), ("no-peer-access", "pinned_host")] {
        let machine = Machine::new(&format!("EMULATED_GPU_FAULTS={faults}"));
        let (prefill, other) = (Member::new(&machine), machine.agent("").start());
        for agent in [&prefill.agent, &other] {
            let sink = machine.worker(agent, "CUDA_VISIBLE_DEVICES=1").register(&on_gpu());
            assert_moves_through(ring, (&prefill.agent, &prefill.pool), (agent, &sink));
            if ring != "device" {
                assert_fell_back(agent, "no_peer_access", "cannot reach the pulling one's memory");
            }
        }
        let expected = (ring == "device").then(|| ("peer".into(), 2 * on_gpu().bytes(100)));
        assert_eq!(copies(&machine.calls_of(prefill.agent.pid())), Vec::from_iter(expected));
    }
}

/// There is no RDMA card here, so the trial's write goes over loopback, into real UCX's CUDA copies.
#[test]
#[ignore = "needs the emulated GPU"]
fn the_trial_of_gpudirect_passes_only_if_its_write_lands() {
    let (machine, node) = (Machine::new(""), Node::loopback());
    let trial = |variables: &str, device: &str| -> Value {
        let line = format!("{variables} {} gpu-trial 0 {device}", node.program(Program::Kvferry));
        serde_json::from_str(&node.run(&machine.env(&line))).unwrap()
    };
    assert_eq!(trial("", "lo --tcp"), Value::Null);
    assert_eq!(trial("", "absent_card:1")["cause"], "no_gpudirect");
    // Every copy after the one that fills the source reports success, and does nothing.
    let lost = trial("EMULATED_GPU_FAULTS=cuMemcpyAsync=0@2", "lo --tcp");
    assert_mentions(&lost["detail"].to_string(), "its bytes are not in the GPU's memory");
    assert_eq!(trial("EMULATED_GPU_MIB=100", "lo --tcp")["cause"], "no_memory");
    assert_eq!(machine.gpu(0).used, 0);
}
