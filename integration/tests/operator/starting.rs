//! Getting an agent going: the demo, names in place of addresses, systemd, and workers of other users.

use std::os::unix::net::UnixDatagram;

use kvferry::ErrorKind;
use kvferry_integration::{
    Agent, AgentCommand, Geometry, Identity, Network, Node, PATIENCE, Process, Program, Sequence,
    Worker, quote,
};

use crate::assert_mentions;

#[test]
fn the_demo_verifies_a_transfer_whatever_the_real_agents_settings_are() {
    let node = Network::create().add_node();
    let (kvferry, folder) = (node.program(Program::Kvferry), node.new_dir());
    let demo = format!("TMPDIR={folder} KVFERRY_CONFIG=/absent KVFERRY_METRICS=bad {kvferry} demo");
    let said = node.run(&demo);
    assert_mentions(&said, "Moved 134.2 MB over tls");
    assert_mentions(&said, "every byte verified");
    let refused = node.output(&format!("{demo} --transport rdma"));
    assert_eq!(refused.status.code(), Some(1));
    assert_mentions(&String::from_utf8_lossy(&refused.stderr), "has not started");
    assert_eq!(node.run(&format!("ls -A {folder}")), "");
}

/// Runs the command where only these lines give hosts their addresses.
fn with_hosts(node: &Node, hosts: &str, arguments: &str) -> String {
    let (folder, kvferry) = (node.new_dir(), node.program(Program::Kvferry));
    node.write(&format!("{folder}/hosts"), hosts.as_bytes());
    node.write(&format!("{folder}/nsswitch.conf"), b"hosts: files\n");
    let mounts =
        ["hosts", "nsswitch.conf"].map(|it| format!("mount --bind {folder}/{it} /etc/{it}"));
    let script = format!("{} && exec {kvferry} {arguments}", mounts.join(" && "));
    format!("unshare --mount sh -c {}", quote(script))
}

#[test]
fn interfaces_and_hosts_stand_for_their_addresses() {
    let (network, identity) = (Network::create(), Identity::create());
    let nodes = [(); 2].map(|()| network.add_node());
    let hosts = format!("{} prefill-1\n127.0.0.1 localhost\n", nodes[0].ip());
    let flags =
        ["--listen eth0:7470 --metrics localhost:0", "--listen 0.0.0.0:7470 --advertise eth0"];
    let agents = nodes.iter().zip(flags).map(|(node, flags)| {
        let AgentCommand { socket, identity, .. } = AgentCommand::new(node, &identity, "auto");
        let arguments = format!("agent --socket {socket} --identity {identity} {flags}");
        let agent = Process::start(node, flags, &with_hosts(node, &hosts, &arguments));
        agent.wait_for_log(&format!("serving address={}:7470", node.ip()));
        (agent, socket)
    });
    let agents: Vec<_> = agents.collect();
    let doctor = format!("doctor --socket {} --peer prefill-1:7470", agents[1].1);
    assert_mentions(&nodes[1].run(&with_hosts(&nodes[1], &hosts, &doctor)), "every byte verified");
}

#[test]
fn a_name_that_does_not_stand_for_one_reachable_address_is_refused() {
    let node = Network::create().add_node();
    node.run("ip address add 192.0.2.1/24 dev eth0; ip link add bare type veth peer name bare2");
    for (name, words) in [
        ("eth7", "there is no interface or host eth7"),
        ("eth0", "the interface eth0 has several addresses"),
        ("bare", "the interface bare has no address"),
        ("myself", "stands for the loopback address 127.0.1.1"),
    ] {
        let agent = with_hosts(&node, "127.0.1.1 myself\n", &format!("agent --listen {name}:7470"));
        let refusal = node.output(&agent);
        assert_eq!(refusal.status.code(), Some(2));
        assert_mentions(&String::from_utf8_lossy(&refusal.stderr), words);
    }
}

#[test]
fn systemd_is_told_when_the_agent_is_ready_and_when_it_stops() {
    let node = Node::loopback();
    let path = format!("{}/notify", node.new_dir());
    let systemd = UnixDatagram::bind(&path).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let next = || {
        let mut bytes = [0; 64];
        let len = systemd.recv(&mut bytes).unwrap();
        String::from_utf8_lossy(&bytes[..len]).trim().to_owned()
    };
    let command = AgentCommand::new(&node, &Identity::create(), "quic");
    let agent = AgentCommand { wrapper: format!("env NOTIFY_SOCKET={path}"), ..command }.start();
    assert_eq!(next(), "READY=1");
    agent.terminate();
    assert_eq!(next(), "STOPPING=1");
}

#[test]
#[ignore = "needs root: run scripts/test --system"]
fn system_only_members_of_the_sockets_group_transfer() {
    let (identity, folder) = (Identity::create(), tempfile::tempdir_in("/tmp").unwrap());
    let home = folder.path().display();
    let programs = [Program::Kvferry, Program::Worker].map(|it| quote(it.path().to_string_lossy()));
    // Other users may be unable to reach the checkout.
    Node::loopback()
        .run(&format!("cp {} {home}; chown 5001 {home}; chmod 755 {home}", programs.join(" ")));
    let node = Node::new(["sh", "-c"], Node::loopback().ip(), Some(folder.path()), ());
    let as_user = |uid: u32, groups: &str| {
        format!("setpriv --reuid {uid} --regid {uid} {groups} --pdeathsig KILL")
    };
    let agent_as = |groups: &str, name: &str| {
        let command = AgentCommand::new(&node, &identity, "tls").args("--socket-group 6000");
        let (identity, socket) =
            (format!("{home}/{name}.identity"), format!("{home}/{name}/agent.sock"));
        node.run(&format!("cp -rL {} {identity}; chown -R 5001 {identity}", command.identity));
        AgentCommand { wrapper: as_user(5001, groups), identity, socket, ..command }
    };
    assert_mentions(&agent_as("--clear-groups", "outsider").refusal(), "a member of group 6000");

    let agents = ["prefill", "decode"].map(|name| agent_as("--groups 6000", name).start());
    let worker = |agent: &Agent, groups| {
        Worker::connect(&node, &agent.command.socket, &as_user(5002, groups))
    };
    let refusal = worker(&agents[0], "--clear-groups").err().unwrap();
    assert_eq!(refusal.kind(), ErrorKind::AgentUnavailable);
    assert_mentions(&refusal.to_string(), "--socket-group");

    let pool = |agent| worker(agent, "--groups 6000").unwrap().register(&Geometry::default());
    let (source, sequence) = (pool(&agents[0]), Sequence::new(1, [3, 1], 30));
    // Over a channel, and through the rings of one agent.
    for (agent, path) in agents.iter().zip(["local", "staged"]) {
        let (offer, sink) = (source.fill_and_offer(&sequence), pool(agent));
        assert_eq!(sink.pull([&offer.ticket], &sequence).wait().unwrap().path, path);
        sink.assert_holds_only(&sequence);
    }
}
