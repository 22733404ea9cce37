//! The agent's end of a shared queue, against a worker that writes what it likes to the memory.

use std::io::Write;
use std::os::unix::net::UnixStream;

use kvferry::HostStorage;
use kvferry_core::queue::Queue;
use kvferry_core::wire::local::{Slot, ToAgent};
use kvferry_core::wire::socket::Incoming;
use kvferry_core::wire::{SegmentId, codec};

use super::input::Input;

/// A page of counters, each on a cache line, comes before a buffer for each direction.
const COUNTER_BYTES: usize = 4096;
const CACHE_LINE: usize = 64;
const BUFFER_BYTES: usize = 64 << 10;
const WORKER_WRITTEN: usize = 4 * CACHE_LINE;
const WORKER_BUFFER: usize = COUNTER_BYTES + BUFFER_BYTES;

/// The agent may cut the worker off, but not before it has misbehaved, and may never panic.
pub fn queue(input: &[u8]) {
    let (mut agent, bell) = Queue::create().unwrap();
    let (bell, mut greeting) = (UnixStream::from(bell), Incoming::default());
    greeting.fill(&bell).unwrap();
    let file = greeting.fds.pop_front().flatten().unwrap();
    let memory = HostStorage::import(file, WORKER_BUFFER + BUFFER_BYTES).unwrap();
    bell.set_nonblocking(true).unwrap();
    let set =
        |offset, value: usize| memory.write_at(offset, &(value as u64).to_ne_bytes()).unwrap();

    let (mut input, mut honest) = (Input(input), true);
    let (mut written, mut sent, mut heard) = (0, Vec::new(), Vec::new());
    while !input.0.is_empty() {
        let step = input.below(12);
        honest &= step < 8;
        let outcome = match step {
            0..=2 | 8 => {
                let slot = Slot { segment: SegmentId(input.number() as u64), index: 0 };
                let mut frame = Vec::new();
                sent.push(ToAgent::Emptied { slot });
                codec::push_frame(&sent[sent.len() - 1], &mut frame);
                if step == 8 {
                    input.splice(&mut frame);
                }
                if written + frame.len() > BUFFER_BYTES {
                    return;
                }
                memory.write_at(WORKER_BUFFER + written, &frame).unwrap();
                written += frame.len();
                set(WORKER_WRITTEN, written);
                Ok(())
            }
            3 | 4 => agent.fill().and_then(|()| {
                while let Some(message) = agent.pop::<ToAgent>()? {
                    heard.push(message);
                }
                assert!(!honest || heard == sent);
                Ok(())
            }),
            5 => {
                agent.push(&"x".repeat(input.number() % (2 * BUFFER_BYTES)));
                agent.flush()
            }
            6 => {
                assert!(!agent.prepare_to_sleep() || !honest || heard == sent);
                Ok(())
            }
            7 => {
                agent.wake_up();
                agent.silence_bell().map(drop)
            }
            9 => {
                // A bell that is full has been rung enough.
                let _ = (&bell).write(input.bytes(4));
                Ok(())
            }
            _ => {
                set(input.below(8) * CACHE_LINE, input.number());
                Ok(())
            }
        };
        if let Err(error) = outcome {
            return assert!(!honest, "an honest worker was cut off: {error}");
        }
    }
}
