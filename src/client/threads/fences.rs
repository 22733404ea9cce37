//! The thread that watches the caller's GPU work, for the steps that wait for it.

use std::time::Duration;

use crate::client::state::{MutexGuard, Shared};

/// CUDA has no descriptor to sleep on. Polls start quick, for work that is nearly done, and back off
/// to a small share of a core for a long prefill.
const POLLS: [Duration; 2] = [Duration::from_micros(10), Duration::from_micros(250)];

/// Polls with the lock released, since the driver can hold any call up while it frees memory.
pub fn run(shared: &Shared) {
    let (mut watched, mut pause) = (Vec::new(), POLLS[0]);
    let mut state = shared.state.lock();
    while !state.closed {
        pause = if state.fences.is_empty() { (pause + pause / 4).min(POLLS[1]) } else { POLLS[0] };
        watched.append(&mut state.fences);
        let unwanted: Vec<_> = watched.extract_if(.., |(_, step)| !state.wants(*step)).collect();
        let passed = MutexGuard::unlocked(&mut state, || {
            drop(unwanted);
            let mut passed = Vec::new();
            watched.retain_mut(|(fence, step)| {
                let done = fence.is_done();
                let waiting = done == Ok(false);
                passed.extend((!waiting).then(|| (*step, done.map(drop))));
                waiting
            });
            passed
        });
        passed.into_iter().for_each(|(step, work)| state.take(step, work));
        shared.publish(&mut state);
        if state.fences.is_empty() && !state.closed {
            match watched.is_empty() {
                true => shared.fences.wait(&mut state),
                false => shared.fences.wait_for(&mut state, pause),
            }
        }
    }
}
