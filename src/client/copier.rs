//! Runs the engine's copy jobs.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};

use super::segment::Segment;
use super::shared::{Shared, State};
use kvferry_core::copy::{DeviceCopier, Direction};
use kvferry_core::engine::Job;
use kvferry_core::error::{ErrorKind, Result};

/// A kernel may queue behind the model's, so the reactor, which sends the heartbeats, never waits for
/// one. Two threads overlap one slot's launch with another's run.
pub(super) const DEVICE_THREADS: usize = 2;

/// One thread for every eight cores, up to one for each slot of a segment. With fewer than two, the
/// reactor copies, which saves a wake-up for each slot.
pub(super) fn host_threads() -> usize {
    let share = std::thread::available_parallelism().map_or(0, |cores| cores.get() / 8);
    if share < 2 { 0 } else { share.min(kvferry_core::limits::SEGMENT_SLOTS) }
}

/// Starts copy threads until there are `count`.
pub(super) fn spawn(shared: &Arc<Shared>, count: usize) -> Result<()> {
    let running = shared.state.lock().copy_threads;
    for _ in running..count {
        shared.spawn("kvferry-copy", run)?;
        shared.state.lock().copy_threads += 1;
    }
    Ok(())
}

fn run(shared: &Shared) {
    let mut state = shared.state.lock();
    while !state.closed {
        if !run_next(shared, &mut state) {
            shared.jobs.wait(&mut state);
        }
    }
}

/// Runs one job with the lock released, if there is one.
pub(super) fn run_next(shared: &Shared, state: &mut MutexGuard<'_, State>) -> bool {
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
    copiers.with(device, |copier| {
        if segment.is_on_device() && job.direction() == Direction::Scatter {
            copier.gpu().flush_remote_writes()?;
        }
        // SAFETY: `address` has checked that the pool's GPU reaches `job.len` bytes at `slot`.
        unsafe { job.copy_on_device(copier, slot, !segment.is_on_device()) }
    })
}

/// For each GPU that has had a pool, one copier for each copy thread.
#[derive(Default)]
pub(super) struct Copiers {
    idle: Mutex<Vec<DeviceCopier>>,
    devices: Mutex<Vec<u32>>,
}

impl Copiers {
    /// Makes the GPU's copiers, unless it has them.
    pub fn add(&self, device: u32, threads: usize) -> Result<()> {
        let mut devices = self.devices.lock();
        if !devices.contains(&device) {
            let made = (0..threads).map(|_| DeviceCopier::new(device));
            let made = made.collect::<Result<Vec<_>>>()?;
            self.idle.lock().extend(made);
            devices.push(device);
        }
        Ok(())
    }

    /// Frees them, once the threads have ended.
    pub fn clear(&self) {
        self.idle.lock().clear();
    }

    fn with<T>(&self, device: u32, work: impl FnOnce(&mut DeviceCopier) -> T) -> T {
        let found = self.idle.lock().extract_if(.., |idle| idle.gpu().ordinal == device).next();
        let mut copier = found.expect("a pool is registered only once each thread has a copier");
        let outcome = work(&mut copier);
        self.idle.lock().push(copier);
        outcome
    }
}
