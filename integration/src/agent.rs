//! `kvferry agent` as a process, its identity and its status.

use std::net::SocketAddr;
use std::ops::Deref;
use std::path::PathBuf;

use serde::Deserialize;
use serde_json::Value;
use tempfile::TempDir;

use crate::node::Shell;
use crate::{Node, Process, Program, quote, wait_for};

/// A folder on this machine that `kvferry certs` has filled.
pub struct Identity(TempDir);

impl Identity {
    /// The identity of a new cluster.
    pub fn create() -> Self {
        Self::certs("")
    }

    /// Another certificate from this cluster's authority. `args` go to `kvferry certs`.
    pub fn issue(&self, args: &str) -> Self {
        Self::certs(&format!("--authority {} {args}", quote(self.path().to_string_lossy())))
    }

    fn certs(args: &str) -> Self {
        let identity = Self(TempDir::with_prefix("kvferry-test.").expect("a temporary folder"));
        let [kvferry, dir] =
            [Program::Kvferry.path(), identity.path()].map(|path| quote(path.to_string_lossy()));
        Shell::local("").run(&format!("{kvferry} certs {dir} {args}"), b"");
        identity
    }

    /// The folder.
    pub fn path(&self) -> PathBuf {
        self.0.path().join("identity")
    }

    /// The contents of one of its files.
    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path().join(name)).expect("the identity has this file")
    }

    /// Copies what an agent needs into a folder on a node.
    pub fn install(&self, node: &Node, dir: &str) {
        for name in ["ca.crt", "tls.crt", "tls.key"] {
            node.write(&format!("{dir}/{name}"), &self.read(name));
        }
    }
}

/// What `kvferry status --json` prints.
#[derive(Clone, Debug, Deserialize)]
#[allow(missing_docs)]
pub struct Status {
    pub address: SocketAddr,
    pub transport: String,
    pub draining: bool,
    pub offers: u64,
    pub pulls: u64,
    pub workers: u64,
    pub peers: u64,
    pub held_blocks: u64,
    pub legs: u64,
    pub slots_in_use: u64,
    pub lent_segments: u64,
    pub quarantined_segments: u64,
    pub ring_bytes: u64,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    /// The other members, such as `worker_details`.
    #[serde(flatten)]
    pub rest: Value,
}

impl Status {
    /// Whether nothing is held for any transfer.
    pub fn is_idle(&self) -> bool {
        let transfers = [self.offers, self.pulls, self.held_blocks, self.legs];
        let rings = [self.slots_in_use, self.lent_segments, self.quarantined_segments];
        transfers == [0; 4] && rings == [0; 3]
    }
}

/// How to start an agent.
#[derive(Clone)]
pub struct AgentCommand {
    /// Where it runs.
    pub node: Node,
    /// Its `--socket`, a path on the node.
    pub socket: String,
    /// Its `--identity`, a folder on the node.
    pub identity: String,
    /// Its `--listen`: at first the node's address with port 0.
    pub listen: SocketAddr,
    /// Shell words before the program, such as `env RUST_LOG=debug` or `prlimit --memlock=0`.
    pub wrapper: String,
    /// Shell words after the three flags above.
    pub args: String,
    /// What it must have logged before its status is asked for, on a node where asking slows its start.
    pub logs_when_ready: &'static str,
}

impl AgentCommand {
    /// An agent with a socket and a copy of `identity` to itself.
    pub fn new(node: &Node, identity: &Identity, transport: &str) -> Self {
        let dir = node.new_dir();
        identity.install(node, &dir);
        Self {
            node: node.clone(),
            socket: format!("{dir}/agent.sock"),
            identity: dir,
            listen: SocketAddr::new(node.ip(), 0),
            wrapper: String::new(),
            args: format!("--transport {transport}"),
            logs_when_ready: "",
        }
    }

    /// Adds arguments, as shell words.
    #[must_use]
    pub fn args(self, args: &str) -> Self {
        Self { args: format!("{} {args}", self.args), ..self }
    }

    /// Starts the agent, and waits until it serves.
    #[track_caller]
    pub fn start(mut self) -> Agent {
        let process = self.spawn();
        let address = wait_for("an agent starting", || {
            assert_eq!(process.exit_status(), None, "the agent did not start");
            if !process.log().contains(self.logs_when_ready) {
                return Err(format!("it has not logged {:?}", self.logs_when_ready));
            }
            self.status().map(|status| status.address)
        });
        if self.listen.port() == 0 {
            self.listen.set_port(address.port());
        }
        Agent { process, address, command: self }
    }

    /// Starts an agent that must refuse to run, and returns what it says.
    #[track_caller]
    pub fn refusal(&self) -> String {
        let process = self.spawn();
        let status = process.wait_for_exit();
        assert!(matches!(status.code(), Some(1 | 2)), "the agent ended with {status}");
        process.log()
    }

    fn spawn(&self) -> Process {
        let Self { node, socket, identity, listen, wrapper, args, .. } = self;
        let command = format!(
            "{wrapper} {} agent --socket {} --identity {} --listen '{listen}' {args}",
            node.program(Program::Kvferry),
            quote(socket),
            quote(identity),
        );
        Process::start(node, &format!("the agent on {}", node.ip()), &command)
    }

    /// The status of the agent on the socket, or why there is none.
    pub fn status(&self) -> Result<Status, String> {
        let (kvferry, socket) = (self.node.program(Program::Kvferry), quote(&self.socket));
        let output = self.node.output(&format!("exec {kvferry} status --json --socket {socket}"));
        if !output.status.success() {
            return Err(String::from_utf8_lossy(&output.stderr).into());
        }
        Ok(serde_json::from_slice(&output.stdout).expect("status has its documented form"))
    }
}

/// A running agent. It is a [`Process`], which can be frozen and killed.
pub struct Agent {
    process: Process,
    /// The address in its tickets.
    pub address: SocketAddr,
    /// What starts it again on the same socket and address.
    pub command: AgentCommand,
}

impl Agent {
    /// Starts an agent with default settings, and waits until it serves.
    #[track_caller]
    pub fn start(node: &Node, identity: &Identity, transport: &str) -> Self {
        AgentCommand::new(node, identity, transport).start()
    }

    /// Where it runs.
    pub fn node(&self) -> &Node {
        &self.command.node
    }

    /// Kills it if it runs, and starts another on the same socket and address.
    #[track_caller]
    pub fn restart(&mut self) {
        self.kill();
        *self = self.command.clone().start();
    }

    /// Its status now.
    #[track_caller]
    pub fn status(&self) -> Status {
        self.command.status().expect("the agent answers")
    }

    /// Waits for a status that satisfies `holds`.
    #[track_caller]
    pub fn wait_status(&self, what: &str, holds: impl Fn(&Status) -> bool) -> Status {
        wait_for(what, || {
            assert_eq!(self.exit_status(), None, "the agent has ended");
            let status = self.command.status()?;
            if holds(&status) { Ok(status) } else { Err(format!("{status:?}")) }
        })
    }

    /// Waits until it holds nothing for any transfer.
    #[track_caller]
    pub fn wait_idle(&self) -> Status {
        self.wait_status("an agent holding nothing", Status::is_idle)
    }
}

impl Deref for Agent {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}
