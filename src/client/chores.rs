//! The thread for work that can take long: loading kernels, mapping a GPU's slots, and freeing memory.
//!
//! CUDA makes each of these wait for all the kernels that are queued on the GPU, and a pool's owner
//! may run any code when it is dropped. So none of it happens under the client's lock, inside a
//! transfer's gate, or on the thread that sends the heartbeats.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::MutexGuard;

use super::segment::{Announced, Mapping};
use super::shared::Shared;
use kvferry_core::wire::PoolId;

pub(super) enum Chore {
    /// Gets a pool's GPU ready, and then registers the pool with the agent.
    Prepare(PoolId, u32),
    Map(Announced, Arc<Mapping>),
}

#[derive(Default)]
pub(super) struct Chores {
    pub queue: VecDeque<Chore>,
    /// Memory that is no longer wanted. It is kept here until nobody else holds it, so that the last
    /// to let go is this thread.
    retired: Vec<Arc<dyn Any + Send + Sync>>,
}

impl Chores {
    pub fn retire(&mut self, memory: Arc<dyn Any + Send + Sync>) {
        self.retired.push(memory);
    }

    pub fn are_due(&self) -> bool {
        !self.queue.is_empty() || self.retired.iter().any(is_last)
    }
}

fn is_last(memory: &Arc<dyn Any + Send + Sync>) -> bool {
    Arc::strong_count(memory) == 1
}

pub(super) fn run(shared: &Shared) {
    let mut state = shared.state.lock();
    while !state.closed {
        match state.chores.queue.pop_front() {
            Some(Chore::Prepare(pool, device)) => {
                let threads = state.copy_threads;
                let outcome =
                    MutexGuard::unlocked(&mut state, || shared.copiers.add(device, threads));
                state.prepared(pool, outcome);
            }
            Some(Chore::Map(segment, mapping)) => {
                MutexGuard::unlocked(&mut state, move || _ = mapping.set(segment.map()));
                // A registration or a copy may have been waiting for it.
                let _ = shared.wake.write(1);
            }
            None if state.chores.are_due() => {
                let unused: Vec<_> =
                    state.chores.retired.extract_if(.., |it| is_last(it)).collect();
                MutexGuard::unlocked(&mut state, || drop(unused));
            }
            None => shared.chores.wait(&mut state),
        }
        shared.publish(&mut state);
    }
}
