//! The fuzz targets as ordinary tests: inputs that once failed, and a quick seeded share of new ones.

#[path = "../fuzz/src/replay.rs"]
mod replay;
#[path = "../fuzz/src/lib.rs"]
mod targets;

use replay::{replay, replay_with};

#[test]
fn no_ticket_panics_a_worker() {
    replay("ticket", targets::ticket);
}

#[test]
fn a_pool_that_is_accepted_has_no_byte_written_twice() {
    replay("pool", targets::pool);
}

#[test]
fn nothing_that_an_agent_says_panics_a_worker_or_writes_outside_a_pull() {
    replay("local", targets::local);
}

#[test]
fn nothing_that_another_worker_says_panics_a_worker_or_writes_outside_a_pull() {
    replay("leg", targets::leg);
}

#[test]
fn no_frame_on_a_channel_panics_a_worker_or_writes_outside_a_pull() {
    replay("frame", targets::frame);
}

#[test]
fn nothing_in_a_shared_queue_panics_its_agent() {
    // Each input maps new shared memory, which takes a while.
    replay_with(2000, "queue", targets::queue);
}
