//! Starts and stops a client's threads.

mod chores;
mod copier;
mod fences;
mod network;
mod reactor;
mod rescue;

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::state::{Shared, exhausted};
use kvferry_core::error::{ErrorKind, Result};

/// `wait` is how long the first connection may take to find an agent.
pub fn start(path: &Path, wait: Duration) -> Result<Arc<Shared>> {
    let network_threads = kvferry_core::limits::network_lanes();
    let shared = Arc::new(Shared::new(path, network_threads)?);
    let start_network = |index| spawn(&shared, "kvferry-net", move |it| network::run(it, index));
    spawn(&shared, "kvferry", move |it| reactor::run(it, wait))
        .and_then(|()| spawn(&shared, "kvferry-chores", chores::run))
        .and_then(|()| (0..network_threads).try_for_each(start_network))
        .and_then(|()| start_copiers(&shared, copier::host_threads()))
        .inspect_err(|_| stop(&shared))?;
    Ok(shared)
}

pub fn start_for_gpu(shared: &Arc<Shared>) -> Result<()> {
    let mut started = shared.has_gpu_threads.lock();
    if !*started {
        start_copiers(shared, copier::DEVICE_THREADS)?;
        spawn(shared, "kvferry-fences", fences::run)?;
        *started = true;
    }
    Ok(())
}

/// Starts copy threads until there are `count`.
fn start_copiers(shared: &Arc<Shared>, count: usize) -> Result<()> {
    let running = shared.state.lock().copy_threads;
    for _ in running..count {
        spawn(shared, "kvferry-copy", copier::run)?;
        shared.state.lock().copy_threads += 1;
    }
    Ok(())
}

fn spawn(
    shared: &Arc<Shared>,
    name: &str,
    run: impl FnOnce(&Shared) + Send + 'static,
) -> Result<()> {
    let own = shared.clone();
    shared.crew.lock().running += 1;
    let thread = std::thread::Builder::new().name(name.into());
    let thread =
        thread.spawn(move || rescue::guard(&own, run)).inspect_err(|_| rescue::leave(shared));
    shared.threads.lock().push(thread.map_err(|cause| exhausted("a thread", cause))?);
    Ok(())
}

/// Wakes the threads that sleep on anything but connections, so that they see the client closed.
fn wake_all(shared: &Shared) {
    for threads in [&shared.jobs, &shared.fences, &shared.chores] {
        threads.notify_all();
    }
    let _ = shared.wake.write(1);
}

/// Ends every transfer, waits for the threads, and frees what they used.
pub fn stop(shared: &Shared) {
    let closing = shared.with(|state| {
        state.closed = true;
        state.wires.wake_all();
        state.end_all(ErrorKind::Closed.because("the client was closed"));
    });
    if closing.is_ok() {
        wake_all(shared);
        // The lock makes a second closer wait for the first.
        let mut threads = shared.threads.lock();
        let others =
            threads.drain(..).filter(|thread| thread.thread().id() != std::thread::current().id());
        others.for_each(|thread| drop(thread.join()));
        drop(threads);
        let pools = std::mem::take(&mut shared.state.lock().pools);
        for id in pools.keys() {
            shared.state.lock().engine.remove_pool(Instant::now(), *id);
        }
        let chores = std::mem::take(&mut shared.state.lock().chores);
        drop(chores);
        shared.copiers.clear();
    }
}
