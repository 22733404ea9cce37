//! Waiting for a state, which is what keeps tests independent of the machine's speed.

use std::fmt::Debug;
use std::thread::sleep;
use std::time::{Duration, Instant};

/// What takes longer than this has hung, even on a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Tries until `attempt` succeeds. After [`PATIENCE`] it panics with the last error.
#[track_caller]
pub fn wait_for<T, E: Debug>(what: &str, mut attempt: impl FnMut() -> Result<T, E>) -> T {
    let start = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(last) => assert!(start.elapsed() < PATIENCE, "gave up on {what}: {last:?}"),
        }
        sleep((start.elapsed() / 4).clamp(Duration::from_millis(5), Duration::from_millis(200)));
    }
}

/// Waits until `holds` is true, for at most [`PATIENCE`].
#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()).ok_or("it never happened"));
}
