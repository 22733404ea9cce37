//! Streams and events, and the order that they put on work.

use super::capture::Position;
use super::queue::{Job, Queue};
use super::{ContextId, Driver, Handle, Mark, Wait};
use crate::code::{Code, Result, require};

/// `CU_STREAM_LEGACY`, which means the same as null, and `CU_STREAM_PER_THREAD`.
const LEGACY: Handle = 1;
const PER_THREAD: Handle = 2;

pub struct Stream {
    pub context: ContextId,
    pub queue: Queue,
    /// Whether it waits for the legacy stream, and the legacy stream for it.
    pub blocking: bool,
    pub capture: Option<Position>,
    /// A destroyed stream is kept until its work is done, since its context still waits for that.
    destroyed: bool,
}

pub struct Event {
    pub context: ContextId,
    pub(super) recorded: Recorded,
}

#[derive(Clone)]
pub(super) enum Recorded {
    /// An event that was never recorded has no marks, and so is complete.
    Work(Vec<Mark>),
    Captured(Position),
}

impl Event {
    pub fn new(context: ContextId) -> Self {
        Self { context, recorded: Recorded::Work(Vec::new()) }
    }
}

impl Driver {
    pub fn create_stream(&mut self, context: ContextId, blocking: bool) -> Handle {
        self.streams.retain(|_, stream| !(stream.destroyed && stream.queue.mark().is_reached()));
        let (handle, queue) = (self.new_handle(), Queue::default());
        let stream = Stream { context, queue, blocking, capture: None, destroyed: false };
        self.streams.insert(handle, stream);
        handle
    }

    pub fn destroy_stream(&mut self, handle: Handle) -> Result {
        require(handle > PER_THREAD, Code::INVALID_HANDLE)?;
        let (handle, _) = self.find_stream(handle)?;
        self.abandon_capture_from(handle);
        self.stream_mut(handle).destroyed = true;
        Ok(())
    }

    /// Checks the application's handle and its context's health. Returns the handle that the other
    /// methods take, which differs for the legacy stream.
    pub fn find_stream(&self, handle: Handle) -> Result<(Handle, ContextId)> {
        let handle = match handle {
            0 | LEGACY => self.context(self.current()?)?.legacy_stream,
            PER_THREAD => crate::fatal("the per-thread default stream is not emulated"),
            handle => handle,
        };
        let stream = self.streams.get(&handle).filter(|stream| !stream.destroyed);
        let context = stream.ok_or(Code::INVALID_HANDLE)?.context;
        self.check(context)?;
        Ok((handle, context))
    }

    /// As [`find_stream`](Self::find_stream), for a stream that must be of this context.
    pub fn find_stream_in(&self, context: ContextId, handle: Handle) -> Result<Handle> {
        let (handle, owner) = self.find_stream(handle)?;
        require(owner == context, Code::INVALID_HANDLE).map(|()| handle)
    }

    /// Checks an event's handle and its context's health.
    pub fn find_event(&self, handle: Handle) -> Result<ContextId> {
        let context = self.events.get(&handle).ok_or(Code::INVALID_HANDLE)?.context;
        self.check(context).map(|()| context)
    }

    /// Queues a job, unless the stream is capturing: a graph's work is not run.
    pub fn submit(&mut self, stream: Handle, job: Job) -> Result {
        self.check_legacy_use(stream)?;
        if !self.capture_node(stream)? {
            self.push(stream, Vec::new(), job)?;
        }
        Ok(())
    }

    /// The work that a caller who synchronizes with the stream must wait for.
    pub fn stream_work(&mut self, stream: Handle) -> Result<Wait> {
        self.check_legacy_use(stream)?;
        self.check_not_capturing(stream)?;
        let Stream { context, queue, .. } = &self.streams[&stream];
        let mut marks = if self.is_legacy(stream) { self.implied(stream) } else { Vec::new() };
        marks.push(queue.mark());
        Ok(Wait { marks, health: self.context(*context)?.health.clone() })
    }

    pub fn event_work(&mut self, event: Handle) -> Result<Wait> {
        let health = self.context(self.find_event(event)?)?.health.clone();
        match self.events[&event].recorded.clone() {
            Recorded::Work(marks) => Ok(Wait { marks, health }),
            Recorded::Captured(at) => Err(self.invalidate(&[at.capture], Code::CAPTURED_EVENT)),
        }
    }

    pub fn record_event(&mut self, event: Handle, stream: Handle) -> Result {
        let stream = self.find_stream_in(self.find_event(event)?, stream)?;
        self.check_legacy_use(stream)?;
        let recorded = match self.capture_position(stream)? {
            Some(position) => Recorded::Captured(position),
            None => {
                // Recording is itself work on the stream, as far as the legacy stream is concerned.
                if !self.implied(stream).is_empty() {
                    self.push(stream, Vec::new(), Box::new(|_| ()))?;
                }
                Recorded::Work(vec![self.streams[&stream].queue.mark()])
            }
        };
        self.set_event(event, recorded);
        Ok(())
    }

    pub fn record_context(&mut self, event: Handle, context: ContextId) -> Result {
        require(self.find_event(event)? == context, Code::INVALID_HANDLE)?;
        self.check_no_capture_in(context)?;
        let marks = self.all_work(context)?.marks;
        self.set_event(event, Recorded::Work(marks));
        Ok(())
    }

    /// Makes the stream's later work wait for the event, which may be of another context.
    pub fn wait_for_event(&mut self, stream: Handle, event: Handle) -> Result {
        self.find_event(event)?;
        self.check_legacy_use(stream)?;
        match (self.events[&event].recorded.clone(), self.capture_position(stream)?) {
            (Recorded::Captured(position), _) => self.join_capture(stream, position),
            (Recorded::Work(marks), _) if marks.is_empty() => Ok(()),
            (Recorded::Work(marks), None) => self.push(stream, marks, Box::new(|_| ())),
            (Recorded::Work(_), Some(at)) => {
                Err(self.invalidate(&[at.capture], Code::STREAM_CAPTURE_ISOLATION))
            }
        }
    }

    pub(super) fn is_legacy(&self, stream: Handle) -> bool {
        let context = self.context(self.streams[&stream].context);
        context.is_ok_and(|context| context.legacy_stream == stream)
    }

    pub(super) fn stream_mut(&mut self, stream: Handle) -> &mut Stream {
        self.streams.get_mut(&stream).expect("`find_stream` gave the handle")
    }

    fn set_event(&mut self, event: Handle, recorded: Recorded) {
        self.events.get_mut(&event).expect("`find_event` checked the handle").recorded = recorded;
    }

    fn push(&mut self, stream: Handle, mut after: Vec<Mark>, job: Job) -> Result {
        after.extend(self.implied(stream));
        let health = self.context(self.streams[&stream].context)?.health.clone();
        self.stream_mut(stream).queue.push(&health, after, job);
        Ok(())
    }

    /// The unfinished work that a stream's next job waits for because of the legacy stream.
    fn implied(&self, handle: Handle) -> Vec<Mark> {
        let (stream, is_legacy) = (&self.streams[&handle], self.is_legacy(handle));
        let others = self.streams.iter().filter(|&(&other, candidate)| {
            let both_block = stream.blocking && candidate.blocking;
            both_block && candidate.context == stream.context && is_legacy != self.is_legacy(other)
        });
        others.map(|(_, other)| other.queue.mark()).filter(|mark| !mark.is_reached()).collect()
    }
}
