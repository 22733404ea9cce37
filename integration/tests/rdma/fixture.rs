//! Two nodes with RDMA devices, each with an agent and a worker.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{ChildStdin, ChildStdout};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use kvferry_core::limits::{HOST_SLOT_BYTES, SEGMENT_SLOTS};
use kvferry_integration::{
    Agent, AgentCommand, Geometry, Identity, Memory, Node, Offer, OfferArgs, Pool, Process, Pull,
    PullArgs, Pulled, Sequence, Worker,
};
use parking_lot::Mutex;

/// A lease or a timeout. An emulated guest moves a few MB a second, and can outlast the defaults.
const LONG: Duration = Duration::from_secs(600);

/// Prefill's node, then decode's. Each one's folder is removed when this process ends.
pub static NODES: LazyLock<[Node; 2]> = LazyLock::new(|| {
    let variable = |name| std::env::var(name).expect("scripts/test-rdma runs these tests");
    let (config, nodes) = (variable("KVFERRY_RDMA_SSH_CONFIG"), variable("KVFERRY_RDMA_NODES"));
    let (prefill, decode) = nodes.split_once(' ').expect("two nodes");
    [prefill, decode].map(|node| {
        let (host, programs) = node.split_once(',').expect("[USER@]IP,FOLDER");
        let ip = host.rsplit('@').next().and_then(|ip| ip.parse().ok()).expect("an IP address");
        let node = Node::new(["ssh", "-F", &config, host], ip, Some(Path::new(programs)), ());
        let remove = format!(r#"sh -c 'cat; rm -r "${{0%/*}}"' {}"#, node.new_dir());
        std::mem::forget(Process::start(&node, "a cleaner", &remove));
        node
    })
});

/// A shell on each of [`NODES`].
pub static SHELLS: LazyLock<[OpenShell; 2]> =
    LazyLock::new(|| NODES.each_ref().map(OpenShell::start));

/// Agents that a test has left to the next, by their `--path`.
static IDLE: Mutex<BTreeMap<&str, [Agent; 2]>> = Mutex::new(BTreeMap::new());

/// An agent with no variables at all, which dies when its SSH session ends.
pub fn agent(node: &Node, identity: &Identity, transport: &str) -> AgentCommand {
    let wrapper =
        r#"sh -c 'exec 3<&0; (cat <&3; kill -9 $$) >/dev/null 2>&1 & exec env -i "$@"' -"#.into();
    AgentCommand {
        wrapper,
        logs_when_ready: "serving",
        ..AgentCommand::new(node, identity, transport)
    }
}

/// An 8 MiB pool that opts in to the direct path. Its pages are 64 KiB, which `auto` reads directly.
pub fn direct_pool() -> Geometry {
    Geometry {
        blocks: 16,
        block_tokens: 64,
        memory: Memory::Shareable,
        direct: true,
        ..Geometry::default()
    }
}

pub struct Pair {
    pub source: Pool,
    pub sink: Pool,
    pub prefill: Agent,
    pub decode: Agent,
}

impl Pair {
    /// Runs a test on new workers, and agents with `--transport rdma` and this `--path`. On the guests
    /// they keep to the first card. An emulated guest takes many seconds to start an agent, so a test
    /// that passes leaves its agents to the next.
    pub fn run(path: &'static str, geometry: &Geometry, test: impl FnOnce(&mut Self)) {
        let idle = IDLE.lock().remove(path);
        let agents = idle.unwrap_or_else(|| {
            let on_guests = NODES[0].output("test -e /sys/class/infiniband/rxe0").status.success();
            let cards = if on_guests { "--rdma-devices rxe0" } else { "" };
            start_agents([&*format!("--path {path} {cards}"); 2])
        });
        let mut pair = Self::with(agents, geometry);
        test(&mut pair);
        pair.wait_idle();
        IDLE.lock().insert(path, [pair.prefill, pair.decode]);
    }

    /// New agents with `--transport rdma` and these arguments, and no others to disturb the cards' counters.
    pub fn alone(args: [&str; 2], geometry: &Geometry) -> Self {
        IDLE.lock().clear();
        Self::with(start_agents(args), geometry)
    }

    fn with(agents: [Agent; 2], geometry: &Geometry) -> Self {
        LazyLock::force(&SHELLS);
        let [source, sink] = on_both(&agents, |agent| Worker::start(agent).register(geometry));
        let [prefill, decode] = agents;
        Self { source, sink, prefill, decode }
    }

    /// Signals a process on prefill's node, within milliseconds.
    pub fn signal_prefill(&self, signal: &str, process: &Process) {
        SHELLS[0].run(&format!("kill -{signal} {}", process.pid()));
    }

    /// Starts a pull that has its first layer, is moving the next two, and cannot have its last yet.
    pub fn start_streaming(&self) -> (Offer, Pull, Sequence) {
        let (sent, received) = sequences(&self.source, &self.sink);
        self.source.fill(&sent);
        self.sink.write_canaries(&received.blocks);
        let args = OfferArgs { streamed: true, lease: Some(LONG), ..OfferArgs::default() };
        let offer = self.source.offer_with(&sent, args).unwrap();
        let pull = pull_patiently(&self.sink, &offer, &received);
        offer.advance(None, Some(3));
        pull.wait_layers(1).unwrap();
        (offer, pull, received)
    }

    /// Moves a new sequence, and checks every byte, the path and the transport.
    #[track_caller]
    pub fn assert_serves(&self, path: &str) -> Pulled {
        assert_moves(&self.source, &self.sink, path)
    }

    /// Moves a sequence of 6 heads from 2 ranks to 3, so that the middle rank takes from both.
    #[track_caller]
    pub fn assert_reshards(&self, from: &Geometry, to: &Geometry, path: &str) {
        let ranks = |worker: &Worker, geometry: &Geometry, tp_size| -> Vec<_> {
            let rank = |tp_rank| Geometry { kv_heads: 6, tp_rank, tp_size, ..geometry.clone() };
            (0..tp_size).map(|tp_rank| worker.register(&rank(tp_rank))).collect()
        };
        let (sources, sinks) =
            (ranks(&self.source.worker, from, 2), ranks(&self.sink.worker, to, 3));
        let (sent, received) = sequences(&sources[0], &sinks[0]);
        // A prefix hit that ends inside a block on both sides.
        let received = received.part(101..received.tokens.end);
        let offers: Vec<_> = sources.iter().map(|source| source.fill_and_offer(&sent)).collect();
        for (sink, sources) in sinks.iter().zip([1, 2, 1]) {
            let tickets = offers.iter().map(|offer| &offer.ticket);
            let pulled = sink.pull(tickets, &received).wait().unwrap();
            assert_eq!((&*pulled.path, pulled.sources), (path, sources));
            sink.assert_holds_only(&received);
        }
        offers.iter().for_each(|offer| assert_eq!(offer.wait(), "released"));
    }

    #[track_caller]
    pub fn wait_idle(&self) {
        self.prefill.wait_idle();
        self.decode.wait_idle();
    }
}

fn start_agents(args: [&str; 2]) -> [Agent; 2] {
    let identity = Identity::create();
    on_both(&[0, 1], |&side| agent(&NODES[side], &identity, "rdma").args(args[side]).start())
}

fn on_both<T: Sync, R: Send>(sides: &[T; 2], work: impl Fn(&T) -> R + Sync) -> [R; 2] {
    std::thread::scope(|scope| {
        let threads = sides.each_ref().map(|side| scope.spawn(|| work(side)));
        threads.map(|thread| thread.join().expect("both sides succeed"))
    })
}

/// A shell that stays open. A new session on an emulated guest can take a second, and a peer is given
/// up after three.
pub struct OpenShell {
    pipes: Mutex<(ChildStdin, BufReader<ChildStdout>)>,
    _shell: Process,
}

impl OpenShell {
    fn start(node: &Node) -> Self {
        let shell = Process::start(node, "a shell", "sh");
        let (input, output) = shell.take_pipes();
        Self { pipes: Mutex::new((input, BufReader::new(output))), _shell: shell }
    }

    /// Runs a command that must succeed, within milliseconds, and returns what it printed as one line.
    #[track_caller]
    pub fn run(&self, command: &str) -> String {
        self.try_run(command).unwrap_or_else(|said| panic!("`{command}` failed: {said}"))
    }

    pub fn try_run(&self, command: &str) -> Result<String, String> {
        let ((input, output), mut line) = (&mut *self.pipes.lock(), String::new());
        writeln!(input, "said=$({{ {command}; }} 2>&1); echo $? $said").expect("the shell runs");
        output.read_line(&mut line).expect("the shell answers");
        line.strip_prefix('0').map(|said| said.trim().into()).ok_or(line)
    }
}

/// The memory of an agent's receive segments, kept after the agent has let go of them.
pub struct Segments<'a> {
    agent: &'a Agent,
    holders: Vec<Process>,
}

impl<'a> Segments<'a> {
    const BYTES: usize = SEGMENT_SLOTS * HOST_SLOT_BYTES;

    /// Keeps those that the agent has now.
    pub fn keep(agent: &'a Agent) -> Self {
        let (node, pid, len) = (agent.node(), agent.pid(), Self::BYTES);
        let found = node.run(&format!("find -L /proc/{pid}/fd -maxdepth 1 -size {len}c"));
        assert!(!found.is_empty(), "the agent has no segment of {len} bytes");
        let hold = |file| Process::start(node, "a holder", &format!("cat 3<{file}"));
        Self { agent, holders: found.lines().map(hold).collect() }
    }

    /// Fills them with zeros, so that even a repeat of an earlier write shows. None may be in use.
    pub fn wipe(&self) {
        for file in self.files() {
            let wipe = format!("dd if=/dev/zero of={file} bs={} count=1 conv=notrunc", Self::BYTES);
            self.agent.node().run(&wipe);
        }
    }

    #[track_caller]
    pub fn assert_wiped(&self) {
        for file in self.files() {
            let written = self.agent.node().run(&format!(r"tr -d '\0' <{file} | wc -c"));
            assert_eq!(written, "0", "bytes of a late write have landed");
        }
    }

    fn files(&self) -> impl Iterator<Item = String> {
        self.holders.iter().map(|holder| format!("/proc/{}/fd/3", holder.pid()))
    }
}

/// A new sequence that all but fills both pools, in an order of blocks that lets no two pages merge.
pub fn sequences(source: &Pool, sink: &Pool) -> (Sequence, Sequence) {
    static SEED: AtomicU64 = AtomicU64::new(1);
    let (seed, tokens) = (SEED.fetch_add(1, Relaxed), 1000);
    let blocks = |pool: &Pool| 0..usize::div_ceil(tokens, pool.geometry.block_tokens) as u32;
    (Sequence::new(seed, blocks(source), tokens), Sequence::new(seed, blocks(sink).rev(), tokens))
}

#[track_caller]
pub fn assert_moves(source: &Pool, sink: &Pool, path: &str) -> Pulled {
    let (sent, received) = sequences(source, sink);
    sink.write_canaries(&received.blocks);
    source.fill(&sent);
    let args = OfferArgs { lease: Some(LONG), ..OfferArgs::default() };
    let offer = source.offer_with(&sent, args).unwrap();
    let pulled = pull_patiently(sink, &offer, &received).wait().unwrap();
    assert_eq!((&*pulled.path, &*pulled.transport), (path, "rdma"));
    sink.assert_holds_only(&received);
    assert_eq!(offer.wait(), "released");
    pulled
}

fn pull_patiently(sink: &Pool, offer: &Offer, into: &Sequence) -> Pull {
    let args = PullArgs { timeout: Some(LONG), ..PullArgs::default() };
    sink.pull_with([&offer.ticket], &into.blocks, args).unwrap()
}

/// Repeats a scenario that has to win a race against the product's timeouts, until it does. It asserts
/// what must hold either way, and returns an error if it lost.
#[track_caller]
pub fn until_in_time(mut scenario: impl FnMut() -> Result<(), String>) {
    let lost: Vec<_> = (0..5).map_while(|_| scenario().err()).collect();
    assert!(lost.len() < 5, "the scenario never came about: {lost:#?}");
}
