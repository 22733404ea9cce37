//! Starts and runs the agent.
//!
//! Its main thread, called the *front* thread, serves the workers' Unix socket and the QUIC
//! connections to other agents. It passes their events to the protocol's state machine, and carries
//! out the actions that come back.

mod hub;
mod neighbour;
mod socket;
mod startup;
mod worker;
mod worker_socket;

use std::cell::RefCell;
use std::net::{TcpListener, UdpSocket};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use kvferry_core::wire::local::{PathPolicy, Welcome};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::task::{LocalSet, spawn_local};
use tokio::time::{sleep, sleep_until};

use self::hub::Hub;
use self::socket::Listener;
use self::startup::Candidates;
use crate::config::{Config, DeviceRingChoice, PathChoice};
use crate::control::{Control, Host};
use crate::endings::Endings;
use crate::identity::Identity;
use crate::metrics;
use crate::planes::one_sided::{OneSided, devices};
use crate::planes::sockets::Sockets;
use crate::planes::{Done, Planes};
use crate::policy::DialPolicy;
use crate::probe::Prober;
use crate::protocol::negotiation::spell;
use crate::protocol::{Core, DeviceRings};

const DRAIN_CHECK: Duration = Duration::from_millis(10);

/// Serves until a signal, and drains. The process must have no other thread yet but the log's.
pub fn run(config: &Config) -> Result<()> {
    // Each host segment holds a descriptor.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;

    let identity = Identity::load(&config.identity)?;
    let http = config.metrics.map(metrics::bind).transpose()?;
    let mut candidates = Candidates::new(config);
    let (udp, tcp) = candidates.bind(config.listen)?;
    let (report, done) = unbounded_channel();
    let one_sided = candidates.start_one_sided(config, udp.local_addr()?, &report)?;
    let parts = Parts { identity, udp, tcp, http, candidates, one_sided, done };

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let tasks = LocalSet::new();
    tasks.block_on(&runtime, serve(config, parts))?;
    // Workers take a closed socket to mean that nothing writes to them any more, and peers' writes may
    // still be landing. Only the process's exit makes both safe.
    std::mem::forget((tasks, runtime));
    Ok(())
}

/// What is opened before the front thread's runtime starts.
struct Parts {
    identity: Identity,
    udp: UdpSocket,
    tcp: Option<TcpListener>,
    http: Option<TcpListener>,
    candidates: Candidates,
    one_sided: OneSided,
    /// What the threads of `one_sided` have finished.
    done: UnboundedReceiver<Done>,
}

async fn serve(config: &Config, parts: Parts) -> Result<()> {
    let Parts { identity, udp, tcp, http, candidates, one_sided, done } = parts;
    let Candidates { transports, stepped_down } = candidates;
    let (address, transport) = (config.advertised(udp.local_addr()?), transports[0]);
    let (subject, devices, list) =
        (identity.subject(), one_sided.devices().join(","), spell(&transports));
    let identity = Rc::new(RefCell::new(identity));
    let control =
        Rc::new(Control::new(udp, identity.clone(), address, &transports, config.silence)?);
    let hardware = one_sided.hardware();
    let over_efa = one_sided.devices().into_iter().any(devices::is_fabric);
    let planes =
        Planes::new(one_sided, Sockets::new(identity, config.listen.ip(), tcp, config.silence)?);
    let path = match config.path {
        PathChoice::Direct if over_efa => {
            tracing::warn!("--path direct is ignored: over EFA every pull is staged");
            PathPolicy::Staged
        }
        _ if over_efa => PathPolicy::Staged,
        PathChoice::Auto => PathPolicy::Auto,
        PathChoice::Staged => PathPolicy::Staged,
        PathChoice::Direct => PathPolicy::Direct,
    };
    let device_rings = match config.device_ring {
        DeviceRingChoice::Auto => DeviceRings::WherePossible,
        DeviceRingChoice::Device => DeviceRings::Always,
        DeviceRingChoice::Host => DeviceRings::Never,
    };
    let policy = DialPolicy::new(config.allow_peers.clone());
    let endings = Endings::new(address, config.log_slower_than);
    let mut core = Core::new(Instant::now(), Welcome { address, transport, path }, policy)
        .with_transports(transports, config.connections)
        .with_silence(config.silence)
        .with_endings(endings.threshold())
        .with_gpus(device_rings, neighbour::this_process());
    if let Some(hardware) = hardware {
        core = core.with_hardware(hardware);
    }
    if let Some(bytes) = config.fill_bytes {
        core = core.with_fill_bytes(bytes);
    }
    let prober = Prober::new(config.socket.clone());
    let hub = Hub::new(core, planes, control.clone(), prober, endings, stepped_down);
    if let Some(listener) = http {
        hub.snapshot();
        spawn_local(answer_scrapes(hub.clone(), metrics::serve(listener)?));
    }

    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut signalled = async || {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    };
    // The socket comes last, so that its presence says that the agent is ready.
    let socket = Listener::bind(&config.socket, config.socket_group)?;
    tracing::info!(%address, %transport, transports = list, devices, socket = ?config.socket, subject, "serving");
    tell_systemd(NotifyState::Ready);

    spawn_local(control.clone().accept(hub.clone()));
    spawn_local(keep_time(hub.clone(), control.clone()));
    spawn_local(collect(hub.clone(), done));
    spawn_local(control.clone().follow_renewals()?);
    let leave = async {
        signalled().await;
        tell_systemd(NotifyState::Stopping);
        tracing::info!(within = ?config.drain_timeout, "draining; a second signal stops at once");
        tokio::select! {
            biased;
            () = drain(&hub) => return tracing::info!("drained"),
            () = sleep(config.drain_timeout) => {}
            () = signalled() => {}
        }
        let status = hub.status();
        tracing::warn!(status.offers, status.pulls, "stopping before the drain has finished");
    };
    tokio::select! { () = socket.accept(&hub) => {}, () = leave => {} }
    drop(socket);
    control.close().await;
    hub.endings(Endings::finish);
    Ok(())
}

/// This does nothing unless systemd has asked to be told.
fn tell_systemd(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!(%error, "cannot reach systemd on NOTIFY_SOCKET");
    }
}

async fn keep_time(hub: Hub, control: Rc<Control>) {
    loop {
        control.pauses.note_running(Instant::now());
        hub.endings(|endings| endings.tick(Instant::now()));
        let next = hub.with(|core| {
            core.handle_timeout(Instant::now());
            core.poll_timeout()
        });
        sleep_until(next.into()).await;
    }
}

async fn collect(hub: Hub, mut done: UnboundedReceiver<Done>) {
    let mut batch = Vec::new();
    while done.recv_many(&mut batch, 64).await > 0 {
        hub.finished(batch.drain(..));
    }
}

async fn answer_scrapes(hub: Hub, mut scrapes: metrics::Scrapes) {
    while let Some(scrape) = scrapes.recv().await {
        let _ = scrape.send(hub.snapshot());
    }
}

async fn drain(hub: &Hub) {
    hub.with(Core::drain);
    while !hub.with(|core| core.is_drained()) {
        sleep(DRAIN_CHECK).await;
    }
}
