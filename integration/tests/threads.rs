//! A client whose threads meet trouble in the application's subscriber. A subscriber belongs to the whole
//! process, so these tests have a binary of their own.

use std::sync::{Arc, Once};
use std::thread;
use std::time::Duration;

use kvferry::{
    Client, DType, ErrorKind, HostStorage, OfferEnd, OfferOptions, Pool, PoolOptions, PullOptions,
    Region,
};
use kvferry_integration::{
    Agent, Geometry, Identity, Node, PATIENCE, Sequence, Worker, wait_for, wait_until,
};
use parking_lot::Mutex;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

const FOREVER: Duration = Duration::from_secs(600);

/// A warning waits for this, as for a pipe that nobody reads.
static PIPE: Mutex<()> = Mutex::new(());
static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Panics when one of a client's threads ends a pull, or an offer because it has expired. The engine is
/// then halfway through a change.
struct Trouble;

impl<S: Subscriber> Layer<S> for Trouble {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let text = format!("{event:?}");
        if *event.metadata().level() == Level::WARN {
            drop(PIPE.lock());
            WARNINGS.lock().push(text);
        } else if thread::current().name().is_some_and(|name| name.starts_with("kvferry")) {
            assert!(!text.contains("pull ended") && !text.contains("expired"), "on purpose");
        }
    }
}

fn connect(agent: &Agent) -> (Client, Pool) {
    static SUBSCRIBE: Once = Once::new();
    SUBSCRIBE.call_once(|| {
        tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Trouble))
            .unwrap();
    });
    let geometry = Geometry::default();
    let shape = [geometry.blocks, geometry.kv_heads, geometry.block_tokens, geometry.dim];
    let plane = |_| {
        let memory = HostStorage::new(2 * shape.iter().product::<usize>()).unwrap();
        Region::new(Arc::new(memory)).plane(0, DType::BF16, shape).unwrap()
    };
    let layers = geometry.layers().map(|_| (0..geometry.planes).map(plane));
    let client = Client::connect_blocking(&agent.command.socket).unwrap();
    let pool = client.register_blocking(layers, PoolOptions::default()).unwrap();
    (client, pool)
}

fn offer(pool: &Pool, lease: Duration) -> kvferry::Result<kvferry::Offer> {
    pool.offer([0], 16, OfferOptions::default().lease(lease).ready(lease != FOREVER))
}

#[track_caller]
fn assert_blames_the_panic<T: std::fmt::Debug>(outcome: kvferry::Result<T>, thread: &str) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Closed, "{error}");
    assert!(
        error.to_string().contains(thread) && error.to_string().contains("on purpose"),
        "{error}"
    );
}

#[test]
fn a_panic_while_a_pull_lands_ends_every_transfer_and_frees_the_peer() {
    let (node, identity) = (Node::loopback(), Identity::create());
    for transport in ["tls", "plain", "tcp", "quic"] {
        let [prefill, decode] = [(); 2].map(|()| Agent::start(&node, &identity, transport));
        let source = Worker::start(&prefill).register(&Geometry::default());
        let theirs = source.fill_and_offer(&Sequence::new(1, [0], 16));
        let (client, pool) = connect(&decode);
        let idle = offer(&pool, FOREVER).unwrap();

        let pull = pool.pull([&theirs.ticket], [1], PullOptions::default()).unwrap();
        let thread = if matches!(transport, "tls" | "plain") { "kvferry-net" } else { "kvferry" };
        assert_blames_the_panic(pull.wait_blocking(Some(PATIENCE)), thread);
        assert_eq!(idle.wait_blocking(Some(PATIENCE)), Ok(OfferEnd::Revoked));
        assert_blames_the_panic(offer(&pool, FOREVER), thread);
        decode.wait_status("the worker leaving", |now| now.workers == 0 && now.is_idle());
        theirs.revoke();
        prefill.wait_idle();
        client.close();
    }
}

#[test]
fn a_panic_in_the_thread_that_keeps_time_ends_every_transfer() {
    let agent = Agent::start(&Node::loopback(), &Identity::create(), "quic");
    let (_client, pool) = connect(&agent);
    let idle = offer(&pool, FOREVER).unwrap();
    let waiting = pool.pull([idle.ticket()], [1], PullOptions::default()).unwrap();
    let brief = offer(&pool, Duration::from_millis(100)).unwrap();

    assert_blames_the_panic(waiting.wait_blocking(Some(PATIENCE)), "thread kvferry ");
    for offer in [brief, idle] {
        offer.wait_blocking(Some(PATIENCE)).unwrap();
    }
    agent.wait_status("the worker leaving", |now| now.workers == 0 && now.is_idle());
    offer(&connect(&agent).1, FOREVER).unwrap().revoke();
}

#[test]
fn a_subscriber_that_blocks_holds_up_no_client_and_hears_the_warning_later() {
    let mut agent = Agent::start(&Node::loopback(), &Identity::create(), "quic");
    let (_client, pool) = connect(&agent);
    let idle = offer(&pool, FOREVER).unwrap();

    let blocked = PIPE.lock();
    agent.freeze();
    wait_until("the agent's silence", || pool.address().is_err());
    agent.restart();
    assert_eq!(idle.wait_blocking(Some(PATIENCE)), Ok(OfferEnd::AgentLost));
    wait_for("the client reconnecting", || offer(&pool, FOREVER)).revoke();
    drop(blocked);
    wait_until("the warning", || WARNINGS.lock().iter().any(|it| it.contains("does not answer")));
}
