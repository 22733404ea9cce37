//! The programs of either release, in one cluster on loopback.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use kvferry_integration::{Agent, AgentCommand, Identity, Node, Program, Worker, quote};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Release {
    Old,
    New,
}

pub const BOTH: [Release; 2] = [Release::Old, Release::New];

impl Release {
    /// The folder of its programs.
    pub fn programs(self) -> PathBuf {
        match self {
            Self::Old => from_script("KVFERRY_OLD_RELEASE").join("target/release"),
            Self::New => Program::Kvferry.path().parent().unwrap().into(),
        }
    }

    /// Its `kvferry` command, quoted for a script.
    pub fn kvferry(self) -> String {
        word(self.programs().join(Program::Kvferry.name()))
    }
}

/// The transport that is used when these releases take part. The old one has no `tls`.
pub fn carrier(transport: &'static str, parties: &[Release]) -> &'static str {
    match transport {
        "auto" if parties.contains(&Release::Old) => "quic",
        "auto" => "tls",
        named => named,
    }
}

/// The path in a variable that the script sets.
pub fn from_script(variable: &str) -> PathBuf {
    let path = std::env::var_os(variable);
    path.unwrap_or_else(|| panic!("{variable} is not set: run scripts/test-compat")).into()
}

/// A file of the old release's repository, quoted for a script.
pub fn old_file(path: &str) -> String {
    word(from_script("KVFERRY_OLD_RELEASE").join(path))
}

pub fn word(path: PathBuf) -> String {
    quote(path.to_string_lossy())
}

/// This machine with both releases installed, and an identity that the old one wrote.
pub struct Cluster {
    nodes: [Node; 2],
    identity: Identity,
    transport: &'static str,
}

impl Cluster {
    pub fn new(transport: &'static str) -> Self {
        let nodes = BOTH.map(|release| {
            Node::new(["sh", "-c"], Ipv4Addr::LOCALHOST.into(), Some(&release.programs()), ())
        });
        // The harness fills the folder with the new release's command, so replace what it wrote.
        let identity = Identity::create();
        let folder = word(identity.path());
        nodes[0].run(&format!("rm -r {folder} && {} certs {folder}", Release::Old.kvferry()));
        Self { nodes, identity, transport }
    }

    /// Where the programs are those of `release`.
    pub fn node(&self, release: Release) -> &Node {
        &self.nodes[release as usize]
    }

    /// An agent that reads the old release's configuration file, with flags that keep it on loopback.
    pub fn agent(&self, release: Release) -> Agent {
        let file = old_file("deploy/agent.toml");
        let agent = AgentCommand::new(self.node(release), &self.identity, self.transport)
            .args(&format!("--config {file} --allow-peers 127.0.0.1 --metrics 127.0.0.1:0"))
            .start();
        assert_runs(agent.pid(), release);
        agent
    }

    pub fn worker(&self, release: Release, agent: &Agent) -> Worker {
        let worker = Worker::connect(self.node(release), &agent.command.socket, "").unwrap();
        assert_runs(worker.pid(), release);
        worker
    }

    /// Drains an agent, and starts that of `release` with the same socket, address and files.
    pub fn replace(&self, agent: &mut Agent, release: Release) {
        agent.terminate();
        assert!(agent.wait_for_exit().success());
        *agent = AgentCommand { node: self.node(release).clone(), ..agent.command.clone() }.start();
        assert_runs(agent.pid(), release);
    }
}

/// Without this, a slip in the harness could have one release pass against itself.
fn assert_runs(pid: u32, release: Release) {
    let [old, new] = BOTH.map(|release| release.programs().canonicalize().unwrap());
    assert_ne!(old, new);
    let program = std::fs::read_link(format!("/proc/{pid}/exe")).unwrap();
    assert_eq!(program.parent(), Some([old, new][release as usize].as_path()));
}
