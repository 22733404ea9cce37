//! The small cluster that most claims are about.

use std::fmt::Debug;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use kvferry::{Error, ErrorKind};
use kvferry_integration::script::Command;
use kvferry_integration::{
    Agent, AgentCommand, Geometry, Identity, Network, Node, Offer, OfferArgs, Pool, Pull, Pulled,
    Sequence, Worker, quote, wait_until,
};

/// Longer than any test, for leases and timeouts that must not be what ends a transfer.
pub const FOREVER: Duration = Duration::from_secs(600);

/// For claims about transfers that are large next to the rings, whatever size those have by default.
pub fn small_slots(agent: AgentCommand) -> AgentCommand {
    agent.args("--slot-size 256KiB")
}

/// An agent that finds the libfabric which `scripts/test` installs.
pub fn with_libfabric(agent: AgentCommand) -> AgentCommand {
    let libraries = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(".cache/libfabric/lib");
    assert!(libraries.is_dir(), "there is no {libraries:?}: run scripts/test");
    assert!(!agent.node.ip().is_loopback(), "libfabric runs only in a namespace with no way out");
    let libraries = quote(libraries.to_string_lossy());
    AgentCommand { wrapper: format!("{} env LD_LIBRARY_PATH={libraries}", agent.wrapper), ..agent }
}

/// The agent of a route that is not `local`.
fn agent_for(route: &str, node: &Node, identity: &Identity) -> AgentCommand {
    if route != "libfabric" {
        return AgentCommand::new(node, identity, route);
    }
    let wrapper = "env KVFERRY_TEST_LIBFABRIC_TCP=1".into();
    with_libfabric(AgentCommand { wrapper, ..AgentCommand::new(node, identity, "rdma") })
}

pub struct Pair {
    pub source: Pool,
    pub sink: Pool,
    /// Prefill's, then decode's unless they share one.
    pub agents: Vec<Agent>,
    pub identity: Identity,
    pub transport: &'static str,
    route: &'static str,
    network: Option<Network>,
}

impl Pair {
    /// `route` is a transport between two namespaces, or `local` for two workers of one agent, or
    /// `libfabric` for `rdma` as it runs on EFA, over libfabric's `tcp` provider.
    pub fn new(route: &'static str) -> Self {
        Self::with(route, &Geometry::default(), |agent| agent)
    }

    pub fn with(
        route: &'static str,
        geometry: &Geometry,
        change: impl Fn(AgentCommand) -> AgentCommand,
    ) -> Self {
        Self::on(Some(Network::create()), route, [geometry; 2], change)
    }

    pub fn on_loopback(
        route: &'static str,
        geometries: [&Geometry; 2],
        change: impl Fn(AgentCommand) -> AgentCommand,
    ) -> Self {
        Self::on(None, route, geometries, change)
    }

    fn on(
        network: Option<Network>,
        route: &'static str,
        [source, sink]: [&Geometry; 2],
        change: impl Fn(AgentCommand) -> AgentCommand,
    ) -> Self {
        let identity = Identity::create();
        let (count, route) = if route == "local" { (1, "quic") } else { (2, route) };
        let transport = if route == "libfabric" { "rdma" } else { route };
        let nodes =
            (0..count).map(|_| network.as_ref().map_or_else(Node::loopback, Network::add_node));
        let start = |node| change(agent_for(route, &node, &identity)).start();
        let agents: Vec<_> = nodes.map(start).collect();
        let source = Worker::start(&agents[0]).register(source);
        let sink = Worker::start(&agents[count - 1]).register(sink);
        Self { source, sink, agents, identity, transport, route, network }
    }

    pub fn prefill(&self) -> &Agent {
        &self.agents[0]
    }

    pub fn decode(&self) -> &Agent {
        &self.agents[self.agents.len() - 1]
    }

    pub fn network(&self) -> &Network {
        self.network.as_ref().expect("the pair is in namespaces")
    }

    /// Whether the bytes go from worker to worker, so that a frozen agent does not stop them.
    pub fn bypasses_agents(&self) -> bool {
        matches!(self.transport, "tls" | "plain")
    }

    /// One more node of this cluster, with a worker.
    pub fn add_peer(&self) -> (Agent, Pool) {
        let agent = agent_for(self.route, &self.network().add_node(), &self.identity).start();
        let pool = Worker::start(&agent).register(&self.sink.geometry);
        (agent, pool)
    }

    /// Slows what prefill sends to 4 MB/s, so that a large pull always has bytes on the wire.
    pub fn throttle(&self) {
        self.prefill()
            .node()
            .run("tc qdisc add dev eth0 root tbf rate 32mbit burst 128k latency 50ms");
    }

    pub fn unthrottle(&self) {
        self.prefill().node().run("tc qdisc del dev eth0 root");
    }

    /// Starts a pull that has its first layer, and cannot finish until the offer's last is advanced.
    pub fn halfway(&self) -> Halfway {
        Halfway::between(&self.source, &self.sink)
    }

    #[track_caller]
    pub fn assert_serves(&self) {
        transfer(&self.source, &self.sink, 100);
    }

    #[track_caller]
    pub fn wait_idle(&self) {
        for agent in &self.agents {
            agent.wait_idle();
        }
    }

    /// Keeps checked transfers going, in pools of their own, before, during and after `event`.
    pub fn under_load(&self, event: impl FnOnce()) {
        struct SetOnDrop<'a>(&'a AtomicBool);
        impl Drop for SetOnDrop<'_> {
            fn drop(&mut self) {
                self.0.store(true, Relaxed);
            }
        }
        let [source, sink] =
            [&self.source, &self.sink].map(|pool| pool.worker.register(&pool.geometry));
        let (over, done) = (AtomicBool::new(false), AtomicU64::new(0));
        std::thread::scope(|scope| {
            let _stop = SetOnDrop(&over);
            let load = scope.spawn(|| {
                while !over.load(Relaxed) {
                    transfer(&source, &sink, 100);
                    done.fetch_add(1, Relaxed);
                    std::thread::sleep(Duration::from_millis(5));
                }
            });
            let see_transfers = || {
                let goal = done.load(Relaxed) + 3;
                wait_until("transfers", || load.is_finished() || done.load(Relaxed) >= goal);
            };
            see_transfers();
            event();
            see_transfers();
        });
    }
}

pub struct Halfway {
    pub offer: Offer,
    pub pull: Pull,
    pub received: Sequence,
}

impl Halfway {
    pub fn between(source: &Pool, sink: &Pool) -> Self {
        let (sent, received) = sequences(source, sink, 1000);
        source.fill(&sent);
        let args = OfferArgs { streamed: true, lease: Some(FOREVER), ..OfferArgs::default() };
        let offer = source.offer_with(&sent, args).unwrap();
        sink.write_canaries(&received.blocks);
        let pull = sink.pull([&offer.ticket], &received);
        offer.advance(None, Some(source.geometry.layers().len() - 1));
        pull.wait_layers(1).unwrap();
        Self { offer, pull, received }
    }

    #[track_caller]
    pub fn finish(&self, sink: &Pool) {
        self.offer.advance(None, None);
        self.pull.wait().unwrap();
        sink.assert_holds(&self.received);
    }
}

/// A sequence that no other in this run equals, in shuffled blocks of each pool.
pub fn sequences(source: &Pool, sink: &Pool, tokens: usize) -> (Sequence, Sequence) {
    static SEED: AtomicU64 = AtomicU64::new(1);
    let seed = SEED.fetch_add(1, Relaxed);
    let mut random = fastrand::Rng::with_seed(tokens as u64);
    let mut place = |Geometry { blocks, block_tokens, .. }: &Geometry| {
        let mut table: Vec<_> = (0..*blocks as u32).collect();
        random.shuffle(&mut table);
        Sequence::new(seed, table[..tokens.div_ceil(*block_tokens)].to_vec(), tokens)
    };
    (place(&source.geometry), place(&sink.geometry))
}

/// Moves a new sequence at the first try, and checks every byte and that the offer is released.
#[track_caller]
pub fn transfer(source: &Pool, sink: &Pool, tokens: usize) -> Pulled {
    let (sent, received) = sequences(source, sink, tokens);
    sink.write_canaries(&received.blocks);
    let offer = source.fill_and_offer(&sent);
    let pulled = sink.pull([&offer.ticket], &received).wait().unwrap();
    sink.assert_holds(&received);
    assert_eq!(offer.wait(), "released");
    pulled
}

/// The outcome of pulling a new sequence, which must write nothing if it fails.
#[track_caller]
pub fn attempt(source: &Pool, sink: &Pool) -> Result<Pulled, Error> {
    let (sent, received) = sequences(source, sink, 100);
    sink.write_canaries(&received.blocks);
    let offer = source.fill_and_offer(&sent);
    let outcome = sink.pull([&offer.ticket], &received).wait();
    sink.assert_holds(&if outcome.is_ok() { received } else { received.part(0..0) });
    offer.revoke();
    outcome
}

/// Drops a pool's handle in its worker.
pub fn close(pool: Pool) {
    pool.worker.call::<()>(Command::Drop { handle: pool.id }).unwrap();
}

/// Asserts an error of `kind` whose message holds `words`.
#[track_caller]
pub fn assert_fails<T: Debug>(outcome: Result<T, Error>, kind: ErrorKind, words: &str) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert_mentions(&error.to_string(), words);
}

/// Asserts an error of one of `kinds`, where it is a race which news comes first.
#[track_caller]
pub fn assert_fails_with_any<T: Debug>(outcome: Result<T, Error>, kinds: &[ErrorKind]) {
    let error = outcome.unwrap_err();
    assert!(kinds.contains(&error.kind()), "{error:?} is none of {kinds:?}");
}

#[track_caller]
pub fn assert_mentions(text: &str, words: &str) {
    assert!(text.contains(words), "{text:?} does not mention {words:?}");
}

/// One of the kernel's counters for the node's link, such as `tx_bytes`.
pub fn link_counter(node: &Node, name: &str) -> u64 {
    node.run(&format!("cat /sys/class/net/eth0/statistics/{name}")).parse().unwrap()
}
