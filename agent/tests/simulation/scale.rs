//! Each byte that a worker copies stands for many. So the agents split and share out legs of real
//! sizes, while the pools stay small enough to check after every copy.

use kvferry_core::wire::local::{Chunk, ToAgent, ToWorker};

/// The most with which one token still fits the smallest slot.
pub const SCALE: usize = 2048;

/// As the agent hears it.
pub fn up(mut message: ToAgent) -> ToAgent {
    match &mut message {
        ToAgent::Ready { bytes, .. } => *bytes *= SCALE as u64,
        ToAgent::Filled { chunk: Some(Chunk { len, payload, .. }), .. } => {
            (*len, *payload) = (*len * SCALE, *payload * SCALE);
        }
        _ => {}
    }
    message
}

/// As the worker hears it.
pub fn down(mut message: ToWorker) -> ToWorker {
    match &mut message {
        ToWorker::Fill { capacity, .. } => *capacity /= SCALE,
        ToWorker::Segment { slot_len, .. } => *slot_len /= SCALE,
        ToWorker::Arrived { chunk, .. } | ToWorker::Unsent { chunk, .. } => {
            (chunk.len, chunk.payload) = (chunk.len / SCALE, chunk.payload / SCALE);
        }
        _ => {}
    }
    message
}
