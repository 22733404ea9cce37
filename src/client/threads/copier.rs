//! Runs the engine's copy jobs.
#![allow(unsafe_code)]

use std::time::Instant;

use crate::client::state::{Copiers, MutexGuard, Segment, Shared, State};
use kvferry_core::copy::Direction;
use kvferry_core::engine::Job;
use kvferry_core::error::{ErrorKind, Result};
use kvferry_core::follower::NodeFollower;
use kvferry_core::wire::local::Slot;

/// A kernel may queue behind the model's, so the reactor, which sends the heartbeats, never waits for
/// one. Two threads overlap one slot's launch with another's run.
pub const DEVICE_THREADS: usize = 2;

/// Copies of up to this many bytes in all are answered together, as an answer may cost a wake-up.
const BATCH_BYTES: usize = 64 << 10;
const BATCH_JOBS: usize = 64;

/// One thread for every four of the cores that this process may use, up to one for each send slot. With
/// fewer than two, the reactor copies, which saves a wake-up for each slot.
pub fn host_threads() -> usize {
    let share = std::thread::available_parallelism().map_or(0, |cores| cores.get() / 4);
    if share < 2 { 0 } else { share.min(kvferry_core::limits::HOST_SEND_SLOTS) }
}

pub fn run(shared: &Shared) {
    let mut follower = NodeFollower::new();
    let mut state = shared.state.lock();
    while !state.closed {
        let done = run_next(shared, &mut state, Some(&mut follower));
        shared.publish(&mut state);
        if done.is_none() {
            shared.jobs.wait(&mut state);
        }
    }
}

/// Runs one large job or several small ones, and says whether there was any.
pub fn run_some(shared: &Shared, state: &mut MutexGuard<'_, State>) -> bool {
    let (mut jobs, mut bytes) = (0, 0);
    while jobs < BATCH_JOBS
        && bytes < BATCH_BYTES
        && let Some(len) = run_next(shared, state, None)
    {
        (jobs, bytes) = (jobs + 1, bytes + len);
    }
    shared.publish(state);
    jobs > 0
}

/// Runs one job with the lock released, if there is one, and returns its length.
fn run_next(
    shared: &Shared,
    state: &mut MutexGuard<'_, State>,
    follower: Option<&mut NodeFollower>,
) -> Option<usize> {
    let State { engine, segments, queues, .. } = &mut **state;
    let mapped = |slot: Slot| match segments.get(&slot.segment) {
        Some(mapping) => mapping.get().is_some(),
        None => !queues.brought(slot),
    };
    let job = engine.poll_job_in(Instant::now(), mapped)?;
    let mapping = segments.get(&job.slot.segment).cloned();
    let checksum = MutexGuard::unlocked(state, || {
        let unshared =
            || ErrorKind::Protocol.because("the agent named a ring that it never shared");
        let segment = mapping.as_ref().and_then(|it| it.get()).ok_or_else(unshared)?;
        let segment = segment.as_ref().map_err(Clone::clone)?;
        follower
            .into_iter()
            .zip(segment.numa_node)
            .for_each(|(follower, node)| follower.follow(node));
        copy(&job, segment, &shared.copiers)
    });
    let len = job.len;
    state.engine.finish_job(Instant::now(), job, checksum);
    Some(len)
}

fn copy(job: &Job, segment: &Segment, copiers: &Copiers) -> Result<u64> {
    let slot = segment.address(job.slot.index, job.len, job.device())?;
    let Some(device) = job.device() else {
        // SAFETY: `address` has checked that `job.len` bytes at `slot` are mapped host memory.
        return Ok(unsafe { job.copy_on_host(slot) });
    };
    let copier = &mut copiers.lend(device).copier;
    if segment.is_on_device() && job.direction() == Direction::Scatter {
        copier.gpu().flush_remote_writes()?;
    }
    // SAFETY: `address` has checked that the pool's GPU reaches `job.len` bytes at `slot`.
    unsafe { job.copy_on_device(copier, slot, !segment.is_on_device()) }
}
