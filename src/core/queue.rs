//! A message queue in shared memory, between a worker and the agent's thread for one network card.
//!
//! Each direction is a circular buffer of frames. A side that is about to sleep says so, and only
//! then does the other wake it through a socket, the *doorbell*. Neither side trusts what it reads:
//! it checks the other's counters against its own, and copies bytes out before it decodes them.
#![allow(unsafe_code)]

use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use nix::sys::socket::{MsgFlags, send};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, ErrorKind, Result, ensure};
use crate::storage::{HostOptions, HostStorage};
use crate::wire::codec::{self, Frames};
use crate::wire::socket::{Incoming, Outgoing};

/// Holds a thousand ordinary messages. A longer one passes in pieces.
const BUFFER_BYTES: usize = 64 << 10;
const COUNTER_BYTES: usize = 4096;
const QUEUE_BYTES: usize = COUNTER_BYTES + 2 * BUFFER_BYTES;
const CACHE_LINE: usize = 64;

/// Each side has one of each, on a cache line of its own.
#[derive(Clone, Copy)]
enum Counter {
    /// Bytes since the queue was made.
    Written,
    Read,
    /// Set by a side that wants the bell, and cleared by the other as it rings.
    Asleep,
    /// Set while a side has bytes that wait for room.
    Blocked,
}

/// One side's end.
#[derive(Debug)]
pub struct Queue {
    memory: HostStorage,
    bell: Arc<UnixStream>,
    /// 0 for the agent, and 1 for the worker.
    side: usize,
    written: u64,
    read: u64,
    unsent: Vec<u8>,
    frames: Frames,
    /// How many rings this side has asked for, and not heard.
    rings_due: usize,
}

impl Queue {
    /// The agent's end, and the descriptor from which the worker [opens](Self::open) the other.
    pub fn create() -> Result<(Self, OwnedFd)> {
        let memory =
            HostStorage::with_options(QUEUE_BYTES, &HostOptions::default().shareable(true))?;
        let file = memory.fd().expect("it is shareable").try_clone_to_owned().map_err(shortage)?;
        let (ours, theirs) = UnixStream::pair().map_err(shortage)?;
        let mut greeting = Outgoing::default();
        greeting.push(&(), Some(file));
        greeting.flush(&ours).map_err(shortage)?;
        Ok((Self::new(memory, ours, 0)?, theirs.into()))
    }

    /// `None` stands for a descriptor that this process had no room for.
    pub fn open(bell: Option<OwnedFd>) -> Result<Self> {
        let dropped = || shortage(io::Error::other("no descriptor is free"));
        let (bell, mut greeting) =
            (UnixStream::from(bell.ok_or_else(dropped)?), Incoming::default());
        greeting.fill(&bell).map_err(shortage)?;
        let file = greeting.fds.pop_front().flatten().ok_or_else(dropped)?;
        Self::new(HostStorage::import(file, QUEUE_BYTES)?, bell, 1)
    }

    fn new(memory: HostStorage, bell: UnixStream, side: usize) -> Result<Self> {
        bell.set_nonblocking(true).map_err(shortage)?;
        let (unsent, frames) = (Vec::new(), Frames::default());
        Ok(Self {
            memory,
            bell: bell.into(),
            side,
            written: 0,
            read: 0,
            unsent,
            frames,
            rings_due: 0,
        })
    }

    fn counter(&self, side: usize, which: Counter) -> &AtomicU64 {
        let offset = (4 * side + which as usize) * CACHE_LINE;
        // SAFETY: the place is aligned, and lies in the first page of memory that `self` keeps mapped.
        // Every bit pattern is a number, and this process touches it only as an atomic.
        unsafe { AtomicU64::from_ptr(self.memory.as_mut_ptr().add(offset).cast()) }
    }

    fn ours(&self, which: Counter) -> &AtomicU64 {
        self.counter(self.side, which)
    }

    fn theirs(&self, which: Counter) -> &AtomicU64 {
        self.counter(1 - self.side, which)
    }

    pub fn push(&mut self, message: &impl Serialize) {
        codec::push_frame(message, &mut self.unsent);
    }

    /// Bytes that wait for room.
    pub fn backlog(&self) -> usize {
        self.unsent.len()
    }

    /// Writes what there is room for, and wakes the other side if it sleeps.
    pub fn flush(&mut self) -> Result<()> {
        if self.unsent.is_empty() {
            return Ok(());
        }
        // This comes before the look at the room, so that a reader which makes more then rings.
        self.ours(Counter::Blocked).store(1, SeqCst);
        let len = self.room()?.min(self.unsent.len());
        let mut bytes = &self.unsent[..len];
        for (offset, len) in pieces(self.side, self.written, len) {
            self.memory.write_at(offset, bytes.split_off(..len).expect("they add up"))?;
        }
        self.unsent.drain(..len);
        self.written += len as u64;
        self.ours(Counter::Written).store(self.written, SeqCst);
        self.ours(Counter::Blocked).store(u64::from(!self.unsent.is_empty()), SeqCst);
        if len > 0 {
            self.ring();
        }
        Ok(())
    }

    fn room(&self) -> Result<usize> {
        Ok(BUFFER_BYTES - distance(self.theirs(Counter::Read).load(SeqCst), self.written)?)
    }

    /// Takes in what has been written, which is one buffer's worth at most. Pop it all before the next call.
    pub fn fill(&mut self) -> Result<()> {
        self.room()?;
        let len = distance(self.read, self.theirs(Counter::Written).load(SeqCst))?;
        if len == 0 {
            return Ok(());
        }
        for (offset, len) in pieces(1 - self.side, self.read, len) {
            self.memory.read_at(offset, self.frames.grow(len))?;
        }
        self.read += len as u64;
        self.ours(Counter::Read).store(self.read, SeqCst);
        if self.theirs(Counter::Blocked).load(SeqCst) != 0 {
            self.ring();
        }
        Ok(())
    }

    pub fn pop<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        self.frames.pop()
    }

    fn ring(&self) {
        if self.theirs(Counter::Asleep).swap(0, SeqCst) != 0 {
            // A bell that is full has been rung, and one that is closed has nobody to wake.
            let _ =
                send(self.bell.as_raw_fd(), &[0], MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL);
        }
    }

    /// Asks to be rung, and says whether it is safe to sleep until then.
    pub fn prepare_to_sleep(&mut self) -> bool {
        self.rings_due += usize::from(self.ours(Counter::Asleep).swap(1, SeqCst) == 0);
        self.theirs(Counter::Written).load(SeqCst) == self.read
            && (self.unsent.is_empty() || self.room() == Ok(0))
    }

    /// This side is looking at the queue by itself again.
    pub fn wake_up(&mut self) {
        let unrung = self.ours(Counter::Asleep).swap(0, SeqCst) != 0;
        self.rings_due = self.rings_due.saturating_sub(usize::from(unrung));
    }

    /// What to sleep on.
    pub fn bell(&self) -> &Arc<UnixStream> {
        &self.bell
    }

    /// Call this when the bell is readable. Says whether the other side is still there.
    pub fn silence_bell(&mut self) -> Result<bool> {
        match (&*self.bell).read(&mut [0; 64]) {
            Ok(rings) => {
                ensure!(rings <= self.rings_due, Protocol, "a queue's bell was rung for no reason");
                self.rings_due -= rings;
                Ok(rings > 0)
            }
            Err(cause) => Ok(cause.kind() == io::ErrorKind::WouldBlock),
        }
    }
}

fn distance(read: u64, written: u64) -> Result<usize> {
    let len = written.wrapping_sub(read);
    ensure!(len <= BUFFER_BYTES as u64, Protocol, "a queue's counters have been overwritten");
    Ok(len as usize)
}

/// Where `len` bytes of a side's stream lie, from `position` on: up to the buffer's end, and from its start.
fn pieces(side: usize, position: u64, len: usize) -> [(usize, usize); 2] {
    let (buffer, start) = (COUNTER_BYTES + side * BUFFER_BYTES, position as usize % BUFFER_BYTES);
    let first = len.min(BUFFER_BYTES - start);
    [(buffer + start, first), (buffer, len - first)]
}

fn shortage(cause: io::Error) -> Error {
    ErrorKind::Limit.because(format!(
        "cannot set up a queue between worker and agent: {cause}; raise `ulimit -n`"
    ))
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::fd::AsFd;

    use nix::poll::{PollFd, PollFlags, poll};

    use super::*;

    fn pair() -> (Queue, Queue) {
        let (agent, bell) = Queue::create().unwrap();
        (agent, Queue::open(Some(bell)).unwrap())
    }

    fn is_rung(queue: &Queue, within_ms: u16) -> bool {
        poll(&mut [PollFd::new(queue.bell.as_fd(), PollFlags::POLLIN)], within_ms).unwrap() > 0
    }

    /// A lost wake-up would show as a bell that stays silent.
    fn sleep(queue: &mut Queue) {
        if queue.prepare_to_sleep() {
            assert!(is_rung(queue, 30_000));
            queue.silence_bell().unwrap();
        }
        queue.wake_up();
    }

    #[test]
    fn messages_of_every_length_arrive_in_order_between_sides_that_sleep() {
        let (mut agent, mut worker) = pair();
        let mut rng = fastrand::Rng::with_seed(1);
        let mut text = |n: usize| {
            n.to_string().repeat(if rng.u8(..50) == 0 { 60_000 } else { rng.usize(..40) })
        };
        let sent: Vec<_> = (0..2000).map(&mut text).collect();
        let mut received = Vec::<String>::new();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for message in &sent {
                    agent.push(message);
                    agent.flush().unwrap();
                    while agent.backlog() > 0 {
                        sleep(&mut agent);
                        agent.flush().unwrap();
                    }
                }
            });
            while received.len() < sent.len() {
                sleep(&mut worker);
                worker.fill().unwrap();
                received.extend(std::iter::from_fn(|| worker.pop::<String>().unwrap()));
            }
        });
        assert!(received == sent);
    }

    #[test]
    fn only_a_side_that_sleeps_is_rung() {
        let (mut agent, mut worker) = pair();
        agent.push(&1u8);
        agent.flush().unwrap();
        assert!(!is_rung(&worker, 0) && !worker.prepare_to_sleep());
        worker.fill().unwrap();
        assert!(worker.prepare_to_sleep());
        agent.push(&2u8);
        agent.flush().unwrap();
        assert!(is_rung(&worker, 0));
    }

    #[test]
    fn overwritten_counters_and_needless_rings_are_refused() {
        let (mut agent, worker) = pair();
        worker.ours(Counter::Written).store(BUFFER_BYTES as u64 + 1, SeqCst);
        assert!(agent.fill().is_err());
        worker.ours(Counter::Written).store(0, SeqCst);
        worker.ours(Counter::Read).store(1, SeqCst);
        assert!(agent.fill().is_err());
        agent.push(&1u8);
        assert!(agent.flush().is_err());
        (&*worker.bell).write_all(&[0; 8]).unwrap();
        assert!(agent.silence_bell().is_err());
    }
}
