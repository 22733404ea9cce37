//! The sending half of a connection.

use std::io;

use serde::Serialize;

use super::prefix::Prefix;
use super::records::{HEADER_BYTES, RECORD_BYTES, Records, TRAILER_BYTES, header};
use super::socket::Socket;
use crate::copy::Run;
use crate::wire::channel::Keys;
use crate::wire::codec;

/// A frame is always taken whole. What the socket has no room for is copied and kept, so the caller's
/// memory is free again when a call returns.
pub struct Writer {
    records: Option<Records>,
    frames: u64,
    /// Sealed bytes that wait for room, from `sent` on.
    unsent: Vec<u8>,
    sent: usize,
}

impl Writer {
    pub fn new(keys: Option<&Keys>) -> Self {
        let records = keys.map(|keys| Records::new(keys.cipher, &keys.send));
        Self { records, frames: 0, unsent: Vec::new(), sent: 0 }
    }

    pub fn backlog(&self) -> usize {
        self.unsent.len() - self.sent
    }

    /// Queues the start of a frame. If it has data, those must be sent next.
    pub fn push(&mut self, head: &impl Serialize) {
        let head = codec::encode(head);
        let prefix = Prefix::of(self.frames, &head).to_bytes();
        self.frames += 1;
        self.unsent.drain(..std::mem::take(&mut self.sent));
        match &mut self.records {
            Some(records) => {
                records.renew(&mut self.unsent);
                records.append(&prefix, &mut self.unsent);
                records.append(&head, &mut self.unsent);
            }
            None => self.unsent.extend(prefix.into_iter().chain(head)),
        }
    }

    /// Sends as much of the backlog as there is room for.
    pub fn flush(&mut self, socket: &Socket) -> io::Result<()> {
        // SAFETY: there are no runs.
        if self.backlog() > 0 { unsafe { self.send_runs(socket, &[]) } } else { Ok(()) }
    }

    /// Sends a frame's data, which are all of `buffer` but its last byte, and are lost to the caller.
    pub fn send(&mut self, socket: &Socket, buffer: &mut [u8]) -> io::Result<()> {
        const GAP: usize = TRAILER_BYTES + HEADER_BYTES;
        let len = buffer.len() - 1;
        let Some(records) = &mut self.records else {
            // SAFETY: the run is a slice.
            return unsafe { self.send_runs(socket, &[Run::of(&buffer[..len])]) };
        };
        // The records are sealed where they lie. What goes between them is sent from `gaps`.
        let pieces =
            (0..len).step_by(RECORD_BYTES).map(|start| start..len.min(start + RECORD_BYTES));
        let mut gaps = Vec::with_capacity(pieces.len() * GAP);
        for piece in pieces.clone() {
            gaps.extend(header(piece.len()));
            gaps.extend(records.seal(&mut buffer[piece.start..=piece.end]));
        }
        let (first, rest) = gaps.split_at(HEADER_BYTES);
        let others = pieces.zip(rest.chunks(GAP)).flat_map(|(piece, gap)| [&buffer[piece], gap]);
        let runs: Vec<_> = [first].into_iter().chain(others).map(Run::of).collect();
        // SAFETY: the runs are slices.
        unsafe { self.send_runs(socket, &runs) }
    }

    /// Sends a frame's data from where they lie, on a connection that is not encrypted.
    ///
    /// # Safety
    /// The runs are readable.
    pub unsafe fn send_runs(&mut self, socket: &Socket, runs: &[Run]) -> io::Result<()> {
        let all: Vec<_> =
            [Run::of(&self.unsent[self.sent..])].iter().chain(runs).copied().collect();
        // SAFETY: the first run is a slice, and the caller vouches for the others.
        let mut taken = unsafe { socket.send(&all) }?;
        self.sent += taken.min(all[0].len);
        taken = taken.saturating_sub(all[0].len);
        if self.backlog() == 0 {
            // An idle connection keeps no frame's worth of memory.
            self.unsent.clear();
            self.unsent.shrink_to(RECORD_BYTES);
            self.sent = 0;
        }
        for run in runs {
            let skipped = taken.min(run.len);
            let (from, len, end) = (run.addr + skipped, run.len - skipped, self.unsent.len());
            taken -= skipped;
            self.unsent.try_reserve(len)?;
            // SAFETY: the source is the rest of a run, and the target has just been reserved.
            unsafe {
                self.unsent.as_mut_ptr().add(end).copy_from_nonoverlapping(from as *const u8, len);
                self.unsent.set_len(end + len);
            }
        }
        Ok(())
    }
}
