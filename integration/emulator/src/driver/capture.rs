//! Graph capture: which calls are refused while a stream captures, and which spoil the capture.
//!
//! Graphs are never run, so a capture records only which of its nodes each stream comes after.

use std::collections::BTreeSet;

use super::{ContextId, Driver, Handle, Mode, thread};
use crate::code::{Code, Result, require};

/// The values of `CUstreamCaptureStatus`.
const NOT_CAPTURING: u32 = 0;
const ACTIVE: u32 = 1;
const INVALIDATED: u32 = 2;

pub struct Capture {
    pub context: ContextId,
    mode: Mode,
    thread: usize,
    /// The stream on which it began, and must end.
    origin: Handle,
    nodes: usize,
    invalidated: bool,
}

/// Where a stream or an event is within a capture.
#[derive(Clone)]
pub struct Position {
    pub capture: Handle,
    after: BTreeSet<usize>,
}

impl Driver {
    pub fn begin_capture(&mut self, origin: Handle, mode: Mode) -> Result {
        require(!self.is_legacy(origin), Code::STREAM_CAPTURE_UNSUPPORTED)?;
        require(self.capture_of(origin).is_none(), Code::ILLEGAL_STATE)?;
        let (capture, context, thread) =
            (self.new_handle(), self.streams[&origin].context, thread::id());
        self.captures.insert(
            capture,
            Capture { context, mode, thread, origin, nodes: 0, invalidated: false },
        );
        self.stream_mut(origin).capture = Some(Position { capture, after: BTreeSet::new() });
        Ok(())
    }

    /// Ends the stream's capture, and returns its graph.
    pub fn end_capture(&mut self, stream: Handle) -> Result<Handle> {
        let (handle, capture) = self.capture_of(stream).ok_or(Code::ILLEGAL_STATE)?;
        if capture.origin != stream {
            return Err(self.invalidate(&[handle], Code::STREAM_CAPTURE_UNMATCHED));
        }
        let on_its_thread = capture.mode == Mode::Relaxed || capture.thread == thread::id();
        let after = self.streams[&stream].capture.as_ref().map(|at| at.after.len());
        let outcome = require(on_its_thread, Code::STREAM_CAPTURE_WRONG_THREAD)
            .and(require(!capture.invalidated, Code::STREAM_CAPTURE_INVALIDATED))
            .and(require(after == Some(capture.nodes), Code::STREAM_CAPTURE_UNJOINED));
        self.captures.remove(&handle);
        outcome?;
        self.graphs.push(handle);
        Ok(handle)
    }

    /// The stream's `CUstreamCaptureStatus`. Asking spoils nothing.
    pub fn capture_status(&self, stream: Handle) -> Result<u32> {
        require(self.implicit_captures(stream).is_empty(), Code::STREAM_CAPTURE_IMPLICIT)?;
        Ok(match self.capture_of(stream) {
            None => NOT_CAPTURING,
            Some((_, capture)) if capture.invalidated => INVALIDATED,
            Some(_) => ACTIVE,
        })
    }

    /// Checks a call that CUDA calls "potentially unsafe", against this thread's capture mode.
    pub fn check_no_capture_forbids(&mut self) -> Result {
        let mode = thread::CAPTURE_MODE.get();
        self.refuse_during(|capture| {
            let own = capture.thread == thread::id() && capture.mode != Mode::Relaxed;
            match mode {
                Mode::Global => own || capture.mode == Mode::Global,
                Mode::ThreadLocal => own,
                Mode::Relaxed => false,
            }
        })
    }

    /// Checks a call that concerns every stream of a context, which no capture mode permits.
    pub fn check_no_capture_in(&mut self, context: ContextId) -> Result {
        self.refuse_during(|capture| capture.context == context)
    }

    /// Checks a call that a graph cannot hold, such as waiting for the stream.
    pub fn check_not_capturing(&mut self, stream: Handle) -> Result {
        match self.capture_of(stream) {
            Some((capture, _)) => {
                Err(self.invalidate(&[capture], Code::STREAM_CAPTURE_UNSUPPORTED))
            }
            None => Ok(()),
        }
    }

    pub fn is_capturing(&self, stream: Handle) -> bool {
        self.capture_of(stream).is_some()
    }

    /// Refuses the legacy stream while a stream that it would wait for is capturing.
    pub(super) fn check_legacy_use(&mut self, stream: Handle) -> Result {
        match self.implicit_captures(stream) {
            captures if captures.is_empty() => Ok(()),
            captures => Err(self.invalidate(&captures, Code::STREAM_CAPTURE_IMPLICIT)),
        }
    }

    /// Where the stream is in its capture, if it has one.
    pub(super) fn capture_position(&self, stream: Handle) -> Result<Option<Position>> {
        let Some((_, capture)) = self.capture_of(stream) else { return Ok(None) };
        require(!capture.invalidated, Code::STREAM_CAPTURE_INVALIDATED)?;
        Ok(self.streams[&stream].capture.clone())
    }

    /// Adds a node to the stream's capture, and says whether it has one.
    pub(super) fn capture_node(&mut self, stream: Handle) -> Result<bool> {
        let Some(mut position) = self.capture_position(stream)? else { return Ok(false) };
        let capture = self.captures.get_mut(&position.capture).expect("the capture is under way");
        position.after.insert(capture.nodes);
        capture.nodes += 1;
        self.stream_mut(stream).capture = Some(position);
        Ok(true)
    }

    /// Makes a stream wait for a captured event, which draws it into that capture.
    pub(super) fn join_capture(&mut self, stream: Handle, mut event: Position) -> Result {
        require(self.captures.contains_key(&event.capture), Code::CAPTURED_EVENT)?;
        match self.capture_position(stream)? {
            None if self.is_legacy(stream) => {
                return Err(self.invalidate(&[event.capture], Code::STREAM_CAPTURE_IMPLICIT));
            }
            None => {}
            Some(own) if own.capture == event.capture => event.after.extend(own.after),
            Some(own) => {
                let both = [own.capture, event.capture];
                return Err(self.invalidate(&both, Code::STREAM_CAPTURE_MERGE));
            }
        }
        self.stream_mut(stream).capture = Some(event);
        Ok(())
    }

    pub(super) fn abandon_capture_from(&mut self, origin: Handle) {
        self.captures.retain(|_, capture| capture.origin != origin);
    }

    /// Spoils those of the captures that are under way, and passes `code` on.
    pub(super) fn invalidate(&mut self, captures: &[Handle], code: Code) -> Code {
        for handle in captures {
            self.captures.entry(*handle).and_modify(|capture| capture.invalidated = true);
        }
        code
    }

    fn refuse_during(&mut self, conflicts: impl Fn(&Capture) -> bool) -> Result {
        let captures = self.captures.iter().filter(|(_, capture)| conflicts(capture));
        match captures.map(|(&handle, _)| handle).collect::<Vec<_>>() {
            captures if captures.is_empty() => Ok(()),
            captures => Err(self.invalidate(&captures, Code::STREAM_CAPTURE_UNSUPPORTED)),
        }
    }

    /// A stream keeps its position after a capture ends, so only the list of captures says whether
    /// it is still in one.
    fn capture_of(&self, stream: Handle) -> Option<(Handle, &Capture)> {
        let handle = self.streams[&stream].capture.as_ref()?.capture;
        Some((handle, self.captures.get(&handle)?))
    }

    /// For the legacy stream, the captures of its context's blocking streams.
    fn implicit_captures(&self, stream: Handle) -> Vec<Handle> {
        if !self.is_legacy(stream) {
            return Vec::new();
        }
        let context = self.streams[&stream].context;
        let blocking = self.streams.iter().filter(|(_, s)| s.blocking && s.context == context);
        blocking.filter_map(|(&handle, _)| Some(self.capture_of(handle)?.0)).collect()
    }
}
