//! Gathers an offer's blocks into frames, and sends them.
#![allow(unsafe_code)]

use std::io;
use std::time::Instant;

use super::Network;
use crate::client::state::{Guard, MutexGuard, State, Wire};
use kvferry_core::channels::Gathering;
use kvferry_core::error::Result;
use kvferry_core::limits::{DATA_BYTES, SMALLEST_SLOT_BYTES};
use kvferry_core::sockets::Writer;
use kvferry_core::wire::frame::Head;

/// Smaller frames cost more in system calls, and larger ones measured no faster.
const FRAME_BYTES: usize = 512 << 10;
const _: () = assert!(FRAME_BYTES <= DATA_BYTES);

impl Network<'_> {
    /// Sends one frame, if the socket has room. Nothing is gathered until then, so a peer that has stopped
    /// reading holds no gate.
    pub(super) fn send(&mut self, wire: &mut Wire, state: &mut Guard<'_>) -> io::Result<()> {
        let (room, size) = MutexGuard::unlocked(state, || wire.socket.room());
        // The kernel's own test of whether a socket is writable.
        let has_room = room >= size / 3;
        if has_room && state.wants_wire(wire) {
            // The kernel counts its own structures too.
            let capacity = (room - room / 8).clamp(SMALLEST_SLOT_BYTES, FRAME_BYTES);
            let State { channels, engine, .. } = &mut **state;
            match channels.gather(Instant::now(), wire.channel, capacity, engine) {
                Some(gathering) => self.send_data(wire, gathering, state)?,
                None => {
                    let head = Head { messages: channels.take_messages(wire.channel), data: None };
                    MutexGuard::unlocked(state, || {
                        push(&mut wire.writer, &head).flush(&wire.socket)
                    })?;
                }
            }
        }
        if !has_room || wire.writer.as_ref().is_some_and(|writer| writer.backlog() > 0) {
            wire.awaits_room = true;
            self.post.await_room(&wire.socket, wire.token, true);
            state.wires.wake_senders(wire.channel);
        }
        Ok(())
    }

    /// The socket has room again.
    pub(super) fn resume(&mut self, wire: &mut Wire) -> io::Result<()> {
        let Some(writer) = &mut wire.writer else { return Ok(()) };
        writer.flush(&wire.socket)?;
        if writer.backlog() == 0 {
            wire.awaits_room = false;
            self.post.await_room(&wire.socket, wire.token, false);
        }
        Ok(())
    }

    fn send_data(
        &mut self,
        wire: &mut Wire,
        gathering: Gathering,
        state: &mut Guard<'_>,
    ) -> io::Result<()> {
        let (id, job) = (wire.channel, &gathering.job);
        if state.channels.due(id).1 {
            state.wires.wake_senders(id);
        }
        if let Some(runs) = MutexGuard::unlocked(state, || wire.runs_in_place(job)) {
            // SAFETY: these are the job's runs.
            let checksum = MutexGuard::unlocked(state, || unsafe { job.checksum_of(&runs) });
            let head = describe(wire, &gathering, Ok(checksum), state);
            let runs = if head.data.is_some() { &runs[..] } else { &[] };
            // SAFETY: the job keeps its runs allocated, and stays inside its gate until they are sent.
            let send = || unsafe { push(&mut wire.writer, &head).send_runs(&wire.socket, runs) };
            let outcome = MutexGuard::unlocked(state, send);
            state.engine.sent(gathering.job);
            self.shared.publish(state);
            return outcome;
        }

        let (mut buffer, checksum) = MutexGuard::unlocked(state, || {
            let mut buffer = self.buffers.lend(job.device());
            let checksum = buffer.copy(job);
            // The buffer's last frame may have been for another peer.
            job.padding().for_each(|gap| buffer.bytes()[gap].fill(0));
            (buffer, checksum)
        });
        let head = describe(wire, &gathering, checksum, state);
        state.engine.sent(gathering.job);
        self.shared.publish(state);
        MutexGuard::unlocked(state, move || {
            let writer = push(&mut wire.writer, &head);
            match &head.data {
                Some(data) => writer.send(&wire.socket, &mut buffer.bytes()[..=data.chunk.len]),
                None => writer.flush(&wire.socket),
            }
        })
    }
}

/// The head of the frame, which has no data if their offer or leg has ended meanwhile.
fn describe(wire: &Wire, gathering: &Gathering, checksum: Result<u64>, state: &mut State) -> Head {
    let data = state.channels.gathered(Instant::now(), gathering, checksum, &mut state.engine);
    let messages = state.wants_wire(wire).then(|| state.channels.take_messages(wire.channel));
    Head { messages: messages.unwrap_or_default(), data }
}

fn push<'a>(writer: &'a mut Option<Writer>, head: &Head) -> &'a mut Writer {
    let writer = writer.as_mut().expect("only the offering side is asked to send");
    if *head != Head::default() {
        writer.push(head);
    }
    writer
}
