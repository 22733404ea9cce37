//! The real [`Channels`](kvferry_core::channels::Channels), driven as `client::state::wires` and
//! `client::threads::network` drive it. Each connection has a thread of its own.
#![allow(unsafe_code)]

use kvferry::{Error, ErrorKind};
use kvferry_core::channels::Gathering;
use kvferry_core::engine::Job;
use kvferry_core::wire::ChannelId;
use kvferry_core::wire::channel::Connection;
use kvferry_core::wire::frame::Head;

use super::{Arrival, Descriptor, Frame, OFFERING};
use crate::agent::assert_no_accusation;
use crate::faults::Fault;
use crate::memory::ROOM;
use crate::time::Who;
use crate::worker::Worker;
use crate::world::World;

/// One connection, as its worker has it.
#[derive(Clone, Copy)]
struct Thread {
    worker: usize,
    channel: ChannelId,
    fd: Descriptor,
}

fn damaged() -> Error {
    ErrorKind::Corrupt.because("a frame arrived damaged")
}

// What the worker's other threads do.
impl World {
    pub fn take_connection(&mut self, index: usize, connection: &Connection, fd: Descriptor) {
        let now = self.clock(index);
        let Worker { channels, engine, .. } = &mut self.workers[index];
        let Some(place) = channels.connected(now, connection, engine) else {
            return self.close_descriptor(fd);
        };
        self.end(fd).channel = Some((connection.channel, place));
        self.wake(fd);
    }

    /// Does what the channels have asked for.
    pub fn catch_up(&mut self, index: usize) {
        while let Some(id) = self.workers[index].channels.poll_closed() {
            self.connections(index, id).into_iter().for_each(|fd| self.close_descriptor(fd));
        }
        while let Some(id) = self.workers[index].channels.poll_pulling() {
            let Some(&first) = self.connections(index, id).first() else { continue };
            loop {
                let messages = self.workers[index].channels.take_messages(id);
                if messages.is_empty() {
                    break;
                }
                self.send_frame(first, Head { messages, data: None }, Vec::new());
            }
        }
        while let Some(id) = self.workers[index].channels.poll_offering() {
            self.connections(index, id).into_iter().take(1).for_each(|first| self.wake(first));
        }
    }

    /// In the order in which the worker took them.
    fn connections(&mut self, worker: usize, id: ChannelId) -> Vec<Descriptor> {
        let mut fds = self.descriptors_of(Who::Worker(worker));
        fds.retain(|&fd| self.end(fd).channel.is_some_and(|(channel, _)| channel == id));
        fds.sort_by_key(|&fd| self.end(fd).channel);
        fds
    }

    pub(super) fn wake(&mut self, fd: Descriptor) {
        let end = self.end(fd);
        if let (Some(Who::Worker(worker)), Some((channel, _)), false) =
            (end.holder, end.channel, end.busy)
        {
            self.occupy(Thread { worker, channel, fd }, Self::turn);
        }
    }

    /// The thread takes this step after a while, and nothing else until then.
    fn occupy(&mut self, thread: Thread, step: impl FnOnce(&mut Self, Thread) + 'static) {
        self.end(thread.fd).busy = true;
        let delay = self.latency(self.workers[thread.worker].seat.node);
        self.after(delay, Who::Worker(thread.worker), move |world| {
            world.end(thread.fd).busy = false;
            step(world, thread);
            world.react(thread.worker);
        });
    }
}

// The connection's own thread.
impl World {
    /// Works until it has a copy to make, or nothing to do.
    fn turn(&mut self, thread: Thread) {
        let Thread { worker, channel, fd } = thread;
        while !self.end(fd).busy
            && self.end(fd).holder.is_some()
            && self.workers[worker].channels.is_open(channel)
        {
            match self.end(fd).arrived.pop_front() {
                Some(arrival) => self.receive(thread, arrival),
                None if fd.side == OFFERING && self.send(thread) => {}
                None => return,
            }
            self.publish(worker);
        }
    }

    fn receive(&mut self, thread: Thread, arrival: Arrival) {
        let (Thread { worker, channel, fd }, now) = (thread, self.clock(thread.worker));
        let frame = match arrival {
            Arrival::Frame(frame) => frame,
            Arrival::Garbage => return self.refuse_damage(thread),
            Arrival::Ended(cause) => {
                self.trace(Who::Worker(worker), format_args!("loses {channel:?}: {cause}"));
                let Worker { channels, engine, .. } = &mut self.workers[worker];
                channels.lost(now, channel, &cause.into(), engine);
                // The thread lets go of the socket, which stays open until its channel is closed.
                self.end(fd).busy = true;
                return;
            }
        };
        self.trace(Who::Worker(worker), format_args!("from {channel:?}: {:?}", frame.head));
        if fd.side != OFFERING {
            self.streams[fd.stream].room += 1;
            if self.streams[fd.stream].room == 1 {
                self.wake(fd.other());
            }
        }
        let Frame { head, data: mut bytes, forged } = frame;
        for message in head.messages {
            let Worker { channels, engine, ledger, .. } = &mut self.workers[worker];
            ledger.hear_peer(channel, &message);
            if let Err(error) = channels.receive(now, channel, message, engine) {
                assert_no_accusation(&error);
                return channels.close(now, channel, error, engine);
            }
        }
        let Some(data) = head.data else { return };
        self.publish(worker);
        let Worker { channels, engine, copying, .. } = &mut self.workers[worker];
        let Some(job) = channels.scatter(now, channel, &data, engine) else {
            self.note("frame unwanted");
            if forged {
                self.refuse_damage(thread);
            }
            return;
        };
        *copying += 1;
        self.occupy(thread, move |world, thread| {
            world.scatter(thread, job, (!forged).then_some(&mut bytes));
            world.turn(thread);
        });
    }

    /// With no `bytes`, they have failed to decrypt.
    fn scatter(&mut self, thread: Thread, job: Job, bytes: Option<&mut Vec<u8>>) {
        let (now, forged) = (self.clock(thread.worker), bytes.is_none());
        let checksum = bytes.ok_or_else(damaged).map(|bytes| {
            assert_eq!(job.len, bytes.len());
            // SAFETY: the pool is in host memory, and the bytes hold the job.
            unsafe { job.copy_on_host(bytes.as_mut_ptr() as usize) }
        });
        let worker = &mut self.workers[thread.worker];
        worker.cache.audit();
        worker.copying -= 1;
        worker.engine.scattered(now, job, checksum);
        self.publish(thread.worker);
        if forged && self.workers[thread.worker].channels.is_open(thread.channel) {
            self.refuse_damage(thread);
        }
    }

    fn refuse_damage(&mut self, Thread { worker, channel, .. }: Thread) {
        self.note("frame refused as damaged");
        let now = self.clock(worker);
        let Worker { channels, engine, .. } = &mut self.workers[worker];
        channels.close(now, channel, damaged(), engine);
    }

    /// Begins one frame, and says whether there was one and room for it.
    fn send(&mut self, thread: Thread) -> bool {
        let (Thread { worker, channel, fd }, now) = (thread, self.clock(thread.worker));
        if self.workers[worker].channels.due(channel) == (false, false) {
            return false;
        }
        if self.streams[fd.stream].room == 0 {
            self.note("connection full");
            self.wake_senders(thread);
            return false;
        }
        let capacity = self.pick([ROOM / 8, ROOM / 4, ROOM / 2]);
        let Worker { channels, engine, copying, .. } = &mut self.workers[worker];
        let Some(gathering) = channels.gather(now, channel, capacity, engine) else {
            let messages = channels.take_messages(channel);
            self.send_frame(fd, Head { messages, data: None }, Vec::new());
            return true;
        };
        *copying += 1;
        if channels.due(channel).1 {
            self.wake_senders(thread);
        }
        // Otherwise the reactor's timer would nearly always end a lease before this copy does.
        if self.suffers(self.workers[worker].seat.node, Fault::Lag, 20) {
            self.after(0, Who::Nature, move |world| world.freeze(Who::Worker(worker)));
        }
        self.occupy(thread, move |world, thread| {
            world.gather(thread, gathering);
            world.turn(thread);
        });
        true
    }

    fn gather(&mut self, Thread { worker: index, channel, fd }: Thread, gathering: Gathering) {
        let (now, mut bytes) = (self.clock(index), vec![0; gathering.job.len]);
        // SAFETY: the pool is in host memory, and the bytes hold the job.
        let checksum = unsafe { gathering.job.copy_on_host(bytes.as_mut_ptr() as usize) };
        let Worker { channels, engine, ledger, cache, copying, .. } = &mut self.workers[index];
        cache.audit();
        *copying -= 1;
        let data = channels.gathered(now, &gathering, Ok(checksum), engine);
        match &data {
            Some(data) => ledger.assert_frame_leased(now, channel, data.leg),
            None => bytes.clear(),
        }
        let head = Head { messages: channels.take_messages(channel), data };
        engine.sent(gathering.job);
        self.publish(index);
        if self.end(fd).channel.is_some_and(|(_, place)| place > 0) {
            self.note("frame on a further connection");
        }
        self.send_frame(fd, head, bytes);
    }

    /// Wakes the channel's other connections, unless they wait for room.
    fn wake_senders(&mut self, thread: Thread) {
        for fd in self.connections(thread.worker, thread.channel) {
            if fd.stream != thread.fd.stream && self.streams[fd.stream].room > 0 {
                self.wake(fd);
            }
        }
    }
}
