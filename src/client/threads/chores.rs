//! The thread for work that can take long: loading kernels, mapping a GPU's slots, and freeing memory.
//!
//! CUDA makes each of these wait for all the kernels that are queued on the GPU, and a pool's owner
//! may run any code when it is dropped. So none of it happens under the client's lock, inside a
//! transfer's gate, or on the thread that sends the heartbeats.

use crate::client::state::{Chore, MutexGuard, Shared};

pub fn run(shared: &Shared) {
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
                let unused = state.chores.take_unused();
                MutexGuard::unlocked(&mut state, || drop(unused));
            }
            None => shared.chores.wait(&mut state),
        }
        shared.publish(&mut state);
    }
}
