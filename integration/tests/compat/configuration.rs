//! Nodes that the old release set up, with the files of its `deploy/` folder and `kvferry certs`.

use kvferry_integration::{Network, Process, wait_for};

use crate::release::Release::{New, Old};
use crate::release::old_file;

over_each_transport!(the_old_configuration_file_and_authority_serve_a_new_agent);

fn the_old_configuration_file_and_authority_serve_a_new_agent(transport: &'static str) {
    let network = Network::create();
    let [first, second] = [(); 2].map(|()| network.add_node());
    let (home, old, new) = (first.new_dir(), Old.kvferry(), New.kvferry());
    let file = old_file("deploy/agent.toml");
    first.run(&format!("cd {home} && mkdir new old && cp {file} new && cp {file} old"));
    // The old agent is to accept a certificate that the new command issues from the old authority.
    first.run(&format!("{old} certs {home}/new/identity"));
    first.run(&format!("{new} certs {home}/old/identity --authority {home}/new/identity"));

    // The file's socket is outside the test's folders, so that one key gives way to a flag.
    let nodes = [(&first, &new, "new", "", 1), (&second, &old, "old", "--listen 10.0.0.2:7470", 2)];
    let _agents = nodes.map(|(node, kvferry, name, args, host)| {
        node.run(&format!("ip address add 10.0.0.{host}/24 dev eth0"));
        let files = format!("--config {home}/{name}/agent.toml --socket {home}/{name}/agent.sock");
        let command = format!("{kvferry} agent {files} --transport {transport} {args}");
        let agent = Process::start(node, &format!("the {name} agent"), &command);
        wait_for("an agent being ready", || {
            assert_eq!(agent.exit_status(), None, "the {name} agent did not start");
            let ready = node.output("curl -sf --noproxy '*' http://127.0.0.1:9470/readyz");
            if ready.stdout.starts_with(b"ok") { Ok(()) } else { Err(ready) }
        });
        agent
    });

    let doctor = |kvferry, name, peer| {
        format!("{kvferry} doctor --socket {home}/{name}/agent.sock --peer {peer}:7470")
    };
    assert!(first.run(&doctor(&new, "new", "10.0.0.2")).contains("every byte verified"));
    assert!(second.run(&doctor(&old, "old", "10.0.0.1")).contains("every byte verified"));

    // The second node's other address is outside the file's `allow_peers`.
    let outsider = second.ip().to_string();
    let refusal = String::from_utf8(first.output(&doctor(&new, "new", &outsider)).stdout).unwrap();
    assert!(refusal.contains("--allow-peers"), "{refusal}");
}
