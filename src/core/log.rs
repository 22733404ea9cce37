//! A log that never makes its caller wait or fail.
//!
//! Standard error may be a pipe that nobody reads, or a file on a full disk. So lines wait in a bounded
//! queue for the thread `kvferry-log`, and those that do not fit or cannot be written are counted.

use std::collections::VecDeque;
use std::fmt::Display;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{mem, panic, thread};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::SigSet;

use crate::fork::PerProcess;

/// Several thousand lines, which carries a busy agent's debug log over a reader's pause.
const QUEUE_BYTES: usize = 1 << 20;
/// How long a process that is about to end waits for its last lines.
const LAST_WORDS: Duration = Duration::from_secs(1);

static LOG: PerProcess<Log> = PerProcess::new();

/// Standard error, by way of the queue. Each `write` must be whole lines, as a subscriber's is.
pub struct Stderr;

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        push(line.len(), Entry::Line(line.into()));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A warning from a thread that serves. The application's subscriber, which may block, hears of it on
/// the log's thread.
pub fn warn(error: impl Display, what: &'static str) {
    let error = error.to_string();
    push(error.len(), Entry::Warning(error, what));
}

/// Logs a panic in the usual form, which the standard hook would write itself.
pub fn report_panic(panic: &panic::PanicHookInfo<'_>) {
    let thread = thread::current();
    let mut text = format!("thread '{}' {panic}\n", thread.name().unwrap_or("<unnamed>"));
    let trace = std::backtrace::Backtrace::capture();
    if trace.status() == std::backtrace::BacktraceStatus::Captured {
        text += &trace.to_string();
    }
    push(text.len(), Entry::Line(text.into()));
    flush();
}

/// The lines that this process has lost.
pub fn dropped() -> u64 {
    LOG.get().lock().dropped
}

/// Waits until the queue is empty, for a second at most.
pub fn flush() {
    let log = LOG.get();
    drop(log.written.wait_timeout_while(log.lock(), LAST_WORDS, |queue| queue.bytes > 0));
}

enum Entry {
    Line(Vec<u8>),
    Warning(String, &'static str),
}

#[derive(Default)]
struct Log {
    queue: Mutex<Queue>,
    pushed: Condvar,
    written: Condvar,
}

#[derive(Default)]
struct Queue {
    /// Each with its size.
    entries: VecDeque<(usize, Entry)>,
    /// The size of the entries, and of the one that is being written.
    bytes: usize,
    dropped: u64,
    has_thread: bool,
}

impl Queue {
    fn push(&mut self, len: usize, entry: Entry) {
        let size = len + size_of::<(usize, Entry)>();
        if self.bytes + size <= QUEUE_BYTES {
            self.bytes += size;
            self.entries.push_back((size, entry));
        } else {
            self.dropped += 1;
        }
    }
}

fn push(len: usize, entry: Entry) {
    let log = LOG.get();
    let mut queue = log.lock();
    queue.push(len, entry);
    // If no thread can be had now, the next line tries again.
    if !queue.has_thread {
        let builder = thread::Builder::new().name("kvferry-log".into());
        queue.has_thread = builder.spawn(|| log.run()).is_ok();
    }
    drop(queue);
    log.pushed.notify_one();
}

impl Log {
    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self) {
        // A write can raise SIGPIPE, SIGXFSZ or SIGTTOU, which would end or stop the process.
        let _ = SigSet::all().thread_block();
        let (mut output, mut reported) = (Output::default(), 0);
        loop {
            let waited = self.pushed.wait_while(self.lock(), |queue| queue.entries.is_empty());
            let next = waited.unwrap_or_else(PoisonError::into_inner).entries.pop_front();
            let Some((size, entry)) = next else { continue };
            let written = match entry {
                Entry::Line(line) => output.write(&line).is_ok(),
                Entry::Warning(error, what) => tell(|| tracing::warn!(%error, "{what}")),
            };

            let mut queue = self.lock();
            queue.dropped += u64::from(!written);
            if written && queue.entries.is_empty() && queue.dropped > reported {
                let lines = queue.dropped - mem::replace(&mut reported, queue.dropped);
                drop(queue);
                tell(|| {
                    tracing::warn!(lines, "the log could not be written, so lines were dropped")
                });
                queue = self.lock();
            }
            queue.bytes -= size;
            self.written.notify_all();
        }
    }
}

/// Says whether the subscriber took the event. The usual one panics if standard error is closed.
fn tell(event: impl FnOnce() + panic::UnwindSafe) -> bool {
    panic::catch_unwind(event).is_ok()
}

/// Standard error without the standard library's lock, which a blocked write would hold against others.
#[derive(Default)]
struct Output {
    /// Whether a failure has left half a line.
    torn: bool,
}

impl Output {
    fn write(&mut self, line: &[u8]) -> nix::Result<()> {
        if self.torn {
            self.write_all(b"\n")?;
        }
        self.write_all(line)
    }

    fn write_all(&mut self, mut bytes: &[u8]) -> nix::Result<()> {
        let stderr = io::stderr();
        while !bytes.is_empty() {
            match nix::unistd::write(&stderr, bytes) {
                Ok(0) => return Err(Errno::EIO),
                Ok(count) => {
                    bytes = &bytes[count..];
                    self.torn = !bytes.is_empty();
                }
                Err(Errno::EAGAIN | Errno::EINTR) => {
                    let room = PollFd::new(stderr.as_fd(), PollFlags::POLLOUT);
                    poll(&mut [room], PollTimeout::NONE)?;
                }
                Err(errno) => return Err(errno),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_queue_is_bounded_in_bytes_and_counts_what_does_not_fit() {
        let mut queue = Queue::default();
        for len in [QUEUE_BYTES / 2, QUEUE_BYTES / 2, 100, QUEUE_BYTES] {
            queue.push(len, Entry::Line(vec![0; len]));
        }
        assert_eq!((queue.entries.len(), queue.dropped), (2, 2));
    }
}
