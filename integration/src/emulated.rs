//! A machine with emulated GPUs that one test has to itself. docs/emulator.md has its settings.

use std::collections::BTreeMap;
use std::process::Command;

use serde::Deserialize;
use tempfile::TempDir;

use crate::{Agent, AgentCommand, Identity, Node, Worker, quote};

/// Its processes all see the same GPUs, and their calls to the driver are traced.
pub struct Machine {
    dir: TempDir,
    settings: String,
    identity: Identity,
}

/// One GPU, as `emulated-smi` shows it.
#[derive(Clone, Debug, Deserialize)]
pub struct GpuUse {
    /// All the bytes that are taken, contexts included.
    pub used: u64,
    /// The processes that have a context on it.
    pub contexts: Vec<u32>,
    /// The live bytes that each process has allocated, whether or not it is alive itself.
    pub processes: BTreeMap<u32, u64>,
}

/// One call to the driver.
#[derive(Clone, Debug, Deserialize)]
#[allow(missing_docs)]
pub struct Call {
    pub pid: u32,
    pub thread: String,
    pub call: String,
    pub bytes: Option<u64>,
    /// A copy's direction, or a kernel's name.
    pub detail: Option<String>,
}

impl Machine {
    /// `settings` are variables for all of its processes, as shell words.
    pub fn new(settings: &str) -> Self {
        let outer =
            std::env::var_os("EMULATED_GPU_DIR").expect("run this under scripts/emulate-gpu");
        let dir = TempDir::with_prefix_in("machine.", outer).expect("a temporary folder");
        std::fs::create_dir(dir.path().join("gpus")).expect("the folder is ours");
        Self { dir, settings: settings.into(), identity: Identity::create() }
    }

    /// Shell words that run a program on this machine, with further variables.
    pub fn env(&self, variables: &str) -> String {
        let dir = quote(self.dir.path().to_string_lossy());
        let settings = &self.settings;
        format!(
            "env EMULATED_GPU_DIR={dir}/gpus EMULATED_GPU_TRACE={dir}/trace {settings} {variables}"
        )
    }

    /// How to start an agent here, over `tcp`, with variables of its own.
    pub fn agent_on(&self, node: &Node, variables: &str) -> AgentCommand {
        AgentCommand {
            wrapper: self.env(variables),
            ..AgentCommand::new(node, &self.identity, "tcp")
        }
    }

    /// The same on loopback.
    pub fn agent(&self, variables: &str) -> AgentCommand {
        self.agent_on(&Node::loopback(), variables)
    }

    /// Starts a worker beside `agent`, with variables of its own.
    #[track_caller]
    pub fn worker(&self, agent: &Agent, variables: &str) -> Worker {
        Worker::connect(agent.node(), &agent.command.socket, &self.env(variables))
            .expect("it connects")
    }

    /// What is on one GPU now.
    pub fn gpu(&self, index: usize) -> GpuUse {
        smi(&self.env("emulated-smi")).swap_remove(index)
    }

    /// The calls that one process has made so far.
    pub fn calls_of(&self, pid: u32) -> Vec<Call> {
        let trace = std::fs::read_to_string(self.dir.path().join("trace")).unwrap_or_default();
        let whole = trace.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        let calls = whole.map(|line| serde_json::from_str::<Call>(line).expect("a call"));
        calls.filter(|call| call.pid == pid).collect()
    }
}

/// The resident bytes of a process's host rings, and all that it has allocated on this process's
/// emulated GPUs. `None` if there are none.
///
/// The kernel's own count would not do: GPU memory is shared files, which grow as they are touched.
pub fn emulated_shared_bytes(pid: u32) -> Option<u64> {
    std::env::var_os("EMULATED_GPU_DIR")?;
    let on_gpus: u64 = smi("emulated-smi").iter().filter_map(|gpu| gpu.processes.get(&pid)).sum();
    let smaps = std::fs::read_to_string(format!("/proc/{pid}/smaps")).expect("the process runs");
    let resident = smaps.split("/memfd:").skip(1).map(|mapping| {
        let kib = mapping.split_whitespace().skip_while(|&word| word != "Rss:").nth(1);
        kib.and_then(|kib| kib.parse::<u64>().ok()).expect("each mapping has a size") << 10
    });
    Some(on_gpus + resident.sum::<u64>())
}

fn smi(command: &str) -> Vec<GpuUse> {
    let output = Command::new("sh").args(["-c", command]).output().expect("a shell");
    serde_json::from_slice(&output.stdout).expect("emulated-smi is on PATH")
}
