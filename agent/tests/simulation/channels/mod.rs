//! The TCP connections of `tls` and `plain`. Each keeps its own order, and none keeps pace with another.
//!
//! Frames travel as values. Their bytes, and what a reader makes of damage to them, are tested beside
//! `kvferry_core::sockets`.

mod dial;
mod threads;

use std::collections::VecDeque;
use std::io;

use kvferry::Transport;
use kvferry_core::wire::ChannelId;
use kvferry_core::wire::frame::Head;

use crate::faults::Fault;
use crate::time::{Micros, SECOND, Who};
use crate::world::World;

const PULLING: usize = 0;
const OFFERING: usize = 1;

/// What the agents of a schedule that uses channels are set up with.
#[derive(Clone, Debug)]
pub struct Setup {
    pub transports: Vec<Transport>,
    pub connections: usize,
}

impl Setup {
    /// One schedule in four has channels, and most of those can step down.
    pub fn draw(seed: u64) -> Option<Self> {
        let mut rng = fastrand::Rng::with_seed(!seed);
        let best = rng.choice([Transport::Tls, Transport::Plain]).unwrap();
        let transports = match rng.u32(..6) {
            0 => vec![best],
            1 | 2 => vec![Transport::Rdma, best],
            _ => vec![best, Transport::Tcp],
        };
        (seed % 4 == 3).then(|| Self { transports, connections: rng.usize(1..=3) })
    }
}

/// Names one end of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Descriptor {
    stream: usize,
    side: usize,
}

impl Descriptor {
    fn other(self) -> Self {
        Self { side: 1 - self.side, ..self }
    }
}

/// One TCP connection.
pub struct Stream {
    ends: [End; 2],
    encrypted: bool,
    /// How many frames the offering end can send that have not been read.
    room: usize,
    /// Whether nothing more gets through.
    broken: bool,
}

struct End {
    node: usize,
    /// Whose death closes it, until it is closed.
    holder: Option<Who>,
    /// Set once a worker has taken it, with its place among the channel's connections.
    channel: Option<(ChannelId, usize)>,
    arrived: VecDeque<Arrival>,
    /// When the last frame reaches it.
    last: Micros,
    /// Whether its thread is about to run, or is in a copy.
    busy: bool,
}

enum Arrival {
    Frame(Frame),
    /// A frame whose prefix or head fails its check.
    Garbage,
    Ended(io::ErrorKind),
}

struct Frame {
    head: Head,
    data: Vec<u8>,
    /// Whether a record of its data fails to decrypt.
    forged: bool,
}

impl Stream {
    pub fn is_closed(&self) -> bool {
        self.ends.iter().all(|end| end.holder.is_none())
    }
}

impl World {
    fn end(&mut self, fd: Descriptor) -> &mut End {
        &mut self.streams[fd.stream].ends[fd.side]
    }

    fn descriptors_of(&self, who: Who) -> Vec<Descriptor> {
        let both = |stream| [PULLING, OFFERING].map(|side| Descriptor { stream, side });
        let all = (0..self.streams.len()).flat_map(both);
        all.filter(|fd| self.streams[fd.stream].ends[fd.side].holder == Some(who)).collect()
    }

    /// The process has died.
    pub fn close_descriptors(&mut self, who: Who) {
        self.descriptors_of(who).into_iter().for_each(|fd| self.close_descriptor(fd));
    }

    /// The other end reads what was sent before, unless a reset overtakes that.
    pub fn close_descriptor(&mut self, fd: Descriptor) {
        if self.end(fd).holder.take().is_none() {
            return;
        }
        if !self.end(fd).arrived.is_empty() && self.rng.bool() {
            self.break_stream(fd.stream, io::ErrorKind::ConnectionReset, self.pace);
        }
        self.carry(fd.other(), Arrival::Ended(io::ErrorKind::UnexpectedEof));
    }

    /// What is on its way is lost, and each end learns of it `within` this time.
    fn break_stream(&mut self, stream: usize, cause: io::ErrorKind, within: Micros) {
        self.streams[stream].broken = true;
        for side in [PULLING, OFFERING] {
            let (fd, delay) = (Descriptor { stream, side }, self.spread(within));
            self.weather.unsettle(self.now + delay + SECOND);
            self.after(delay, Who::Nature, move |world| world.arrive(fd, Arrival::Ended(cause)));
        }
    }

    fn send_frame(&mut self, from: Descriptor, head: Head, data: Vec<u8>) {
        if head == Head::default() || self.end(from).holder.is_none() {
            return;
        }
        self.streams[from.stream].room -= usize::from(from.side == OFFERING);
        let (node, mut frame) = (self.end(from).node, Frame { head, data, forged: false });
        if self.suffers(node, Fault::FailedTransfer, 30) {
            self.note("connection broken");
            let cause = self.pick([io::ErrorKind::ConnectionReset, io::ErrorKind::TimedOut]);
            return self.break_stream(from.stream, cause, 3 * SECOND);
        }
        if self.suffers(node, Fault::Corruption, 20) {
            if frame.data.is_empty() || self.one_in(3) {
                return self.carry(from.other(), Arrival::Garbage);
            }
            let at = self.rng.usize(..frame.data.len());
            frame.data[at] ^= 1 << self.rng.u32(..8);
            frame.forged = self.streams[from.stream].encrypted;
        }
        self.carry(from.other(), Arrival::Frame(frame));
    }

    fn carry(&mut self, to: Descriptor, arrival: Arrival) {
        let node = self.end(to).node;
        let mut at = self.now + self.latency(node);
        if self.suffers(node, Fault::SlowTransfer, 20) {
            self.note("connection stalled");
            at += self.spread(6 * SECOND);
            self.weather.unsettle(at + SECOND);
        }
        let last = &mut self.end(to).last;
        *last = at.max(*last);
        let at = *last;
        self.at(at, Who::Nature, move |world| {
            if !world.streams[to.stream].broken {
                world.arrive(to, arrival);
            }
        });
    }

    fn arrive(&mut self, to: Descriptor, arrival: Arrival) {
        self.end(to).arrived.push_back(arrival);
        self.wake(to);
    }
}
