//! Runs the engine's copy jobs.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::MutexGuard;

use super::segment::Segment;
use super::shared::{Shared, State};
use crate::copy::{self, DeviceCopier, Direction};
use crate::cuda;
use crate::engine::Job;
use crate::error::{ErrorKind, Result};

/// A kernel may queue behind the model's, so the reactor, which sends the heartbeats, never waits for
/// one. Two threads overlap one slot's launch with another's run.
pub(super) const DEVICE_THREADS: usize = 2;

/// One thread for every eight cores, up to one for each slot of a segment. With fewer than two, the
/// reactor copies, which saves a wake-up for each slot.
pub(super) fn host_threads() -> usize {
    let share = std::thread::available_parallelism().map_or(0, |cores| cores.get() / 8);
    if share < 2 { 0 } else { share.min(crate::limits::SEGMENT_SLOTS) }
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
    let mut copier = Copier::default();
    let mut state = shared.state.lock();
    while !state.closed {
        if !copier.run_next(shared, &mut state) {
            shared.jobs.wait(&mut state);
        }
    }
}

/// One thread's CUDA streams.
#[derive(Default)]
pub(super) struct Copier(HashMap<u32, DeviceCopier>);

impl Copier {
    /// Runs one job with the lock released, if there is one.
    pub fn run_next(&mut self, shared: &Shared, state: &mut MutexGuard<'_, State>) -> bool {
        let job = state.engine.poll_job(Instant::now());
        let found = job.is_some();
        if let Some(job) = job {
            let unknown =
                || Err(ErrorKind::Protocol.because("the agent named a ring that it never shared"));
            let segment = state.segments.get(&job.slot.segment).map_or_else(unknown, Clone::clone);
            let checksum = MutexGuard::unlocked(state, || self.copy(&job, &*segment?));
            state.engine.finish_job(Instant::now(), job, checksum);
        }
        shared.publish(state);
        found
    }

    fn copy(&mut self, job: &Job, segment: &Segment) -> Result<u64> {
        let sequence = &job.sequence;
        let slot = segment.address(job.slot.index, job.len, sequence.layout.device)?;
        let Some(device) = sequence.layout.device else {
            // SAFETY: `address` has checked that `job.len` bytes at `slot` are mapped host memory.
            return Ok(unsafe { job.copy_on_host(slot) });
        };
        let copier = match self.0.entry(device) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(DeviceCopier::new(device)?),
        };
        if segment.is_on_device() && job.direction() == Direction::Scatter {
            cuda::flush_remote_writes(device)?;
        }
        let (tables, in_host) = (&sequence.blocks.0, !segment.is_on_device());
        // SAFETY: as for `copy_on_host`, with the slot and the pool both reachable from `device`.
        unsafe {
            copier.copy(
                job.direction(),
                &job.tiles,
                tables,
                &sequence.on_device,
                slot,
                in_host,
                job.checksum.seed,
            )
        }
    }
}

impl Job {
    /// Runs the job, and returns the slot's checksum.
    ///
    /// # Safety
    ///
    /// The pool must be in host memory, and `len` bytes at `slot` must be readable and writable.
    pub unsafe fn copy_on_host(&self, slot: usize) -> u64 {
        // SAFETY: a job's tiles lie in checked blocks of planes that it keeps allocated, and in the
        // slot's first `len` bytes, which the caller vouches for.
        unsafe {
            copy::copy_host(
                self.direction(),
                &self.tiles,
                &self.sequence.blocks.0,
                slot,
                self.checksum,
            )
        }
    }
}
