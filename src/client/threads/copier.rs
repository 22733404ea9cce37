//! Runs the engine's copy jobs.
#![allow(unsafe_code)]

use std::time::Instant;

use crate::client::state::{Copiers, MutexGuard, Segment, Shared, State};
use kvferry_core::copy::Direction;
use kvferry_core::engine::Job;
use kvferry_core::error::{ErrorKind, Result};

/// A kernel may queue behind the model's, so the reactor, which sends the heartbeats, never waits for
/// one. Two threads overlap one slot's launch with another's run.
pub const DEVICE_THREADS: usize = 2;

/// One thread for every eight cores, up to one for each slot of a segment. With fewer than two, the
/// reactor copies, which saves a wake-up for each slot.
pub fn host_threads() -> usize {
    let share = std::thread::available_parallelism().map_or(0, |cores| cores.get() / 8);
    if share < 2 { 0 } else { share.min(kvferry_core::limits::SEGMENT_SLOTS) }
}

pub fn run(shared: &Shared) {
    let mut state = shared.state.lock();
    while !state.closed {
        if !run_next(shared, &mut state) {
            shared.jobs.wait(&mut state);
        }
    }
}

/// Runs one job with the lock released, if there is one.
pub fn run_next(shared: &Shared, state: &mut MutexGuard<'_, State>) -> bool {
    let State { engine, segments, .. } = &mut **state;
    let mapped = |id| segments.get(&id).is_none_or(|mapping| mapping.get().is_some());
    let job = engine.poll_job_in(Instant::now(), mapped);
    let found = job.is_some();
    if let Some(job) = job {
        let mapping = segments.get(&job.slot.segment).cloned();
        let checksum =
            MutexGuard::unlocked(state, || match mapping.as_ref().and_then(|it| it.get()) {
                Some(segment) => {
                    copy(&job, segment.as_ref().map_err(Clone::clone)?, &shared.copiers)
                }
                None => {
                    Err(ErrorKind::Protocol.because("the agent named a ring that it never shared"))
                }
            });
        state.engine.finish_job(Instant::now(), job, checksum);
    }
    shared.publish(state);
    found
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
