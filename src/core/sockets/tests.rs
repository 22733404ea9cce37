//! Frames over loopback TCP, read as a worker's network thread reads them.

mod interop;
mod refusals;

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use fastrand::Rng;
use nix::libc;
use nix::poll::{PollFd, PollFlags, poll};

use super::records::{KEY_UPDATE_BYTES, RECORD_BYTES};
use super::{Loss, Reader, Socket, Writer};
use crate::copy::Run;
use crate::limits::{DATA_BUFFER_BYTES, DATA_BYTES};
use crate::wire::LegId;
use crate::wire::channel::{Cipher, Keys, TrafficKey};
use crate::wire::frame::{Data, Head, Message};
use crate::wire::leg::Payload;
use crate::wire::local::Chunk;

const CIPHERS: [Cipher; 3] = [Cipher::Aes128Gcm, Cipher::Aes256Gcm, Cipher::ChaCha20Poly1305];

/// The record from which a writer changes its key.
const KEY_IS_DUE: u64 = 1 << 23;

/// Milliseconds after which a reader counts as stuck.
const PATIENCE: u16 = 30_000;

/// Both directions have the same key, so that one value serves a writer and its reader.
fn keys(cipher: Cipher, secret: &[u8], sequence: u64) -> Keys {
    let key = TrafficKey { secret: secret.into(), sequence };
    Keys { cipher, send: key.clone(), receive: key }
}

/// `plain`, and then `tls` with each cipher.
fn modes() -> impl Iterator<Item = Option<Keys>> {
    [None].into_iter().chain(CIPHERS.map(|cipher| Some(keys(cipher, &[7; 32], 1))))
}

#[derive(Clone, PartialEq)]
struct Frame {
    head: Head,
    data: Vec<u8>,
}

impl Frame {
    /// With a reply of `reply` bytes in its head, and `len` bytes of data.
    fn new(rng: &mut Rng, reply: usize, len: usize) -> Self {
        let leg = LegId(rng.u64(..));
        let messages = vec![Message::Reply { leg, reply: Payload(bytes(rng, reply)) }];
        let data = (len > 0).then(|| announcement(len));
        Self { head: Head { messages, data }, data: bytes(rng, len) }
    }

    /// Sizes are of every magnitude up to `most`, and often next to a record's end.
    fn random(rng: &mut Rng, most: usize) -> Self {
        let mut size = |most: usize| match rng.u32(..4) {
            0 => 0,
            1 => (rng.usize(1..4) * RECORD_BYTES + rng.usize(..3) - 1).min(most),
            _ => rng.usize(..=most) >> rng.u32(..12),
        };
        let (reply, len) = (size(most / 8), size(most));
        Self::new(rng, reply, len)
    }

    fn send(&self, writer: &mut Writer, socket: &Socket) {
        writer.push(&self.head);
        if self.data.is_empty() {
            return writer.flush(socket).unwrap();
        }
        let mut buffer = [&self.data[..], &[0]].concat();
        writer.send(socket, &mut buffer).unwrap();
        // What the socket had no room for must have been copied.
        buffer.fill(0);
        std::hint::black_box(buffer);
    }
}

fn announcement(len: usize) -> Data {
    let chunk = Chunk { len, payload: len, contents: Payload(vec![1]) };
    Data { leg: LegId(1), reply: Payload(vec![2]), chunk }
}

fn bytes(rng: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng.fill(&mut bytes);
    bytes
}

/// Both ends block, so only the flags of each call keep a writer or a reader from waiting.
fn pair() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    near.set_nodelay(true).unwrap();
    (near, listener.accept().unwrap().0)
}

fn socket(stream: TcpStream) -> Socket {
    OwnedFd::from(stream).into()
}

fn is_ready(socket: &Socket, flags: PollFlags, millis: u16) -> bool {
    poll(&mut [PollFd::new(socket.as_fd(), flags)], millis).unwrap() > 0
}

fn flush_all(writer: &mut Writer, socket: &Socket) {
    while writer.backlog() > 0 {
        assert!(is_ready(socket, PollFlags::POLLOUT, PATIENCE), "the socket stays full");
        writer.flush(socket).unwrap();
    }
}

/// The bytes that a writer sends for these frames.
fn wire(keys: Option<&Keys>, frames: &[Frame]) -> Vec<u8> {
    let ((near, mut far), mut wire) = (pair(), Vec::new());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let (mut writer, near) = (Writer::new(keys), socket(near));
            frames.iter().for_each(|frame| frame.send(&mut writer, &near));
            flush_all(&mut writer, &near);
        });
        far.read_to_end(&mut wire).unwrap();
    });
    wire
}

struct Receiver {
    reader: Reader,
    socket: Socket,
    announced: Option<Head>,
    buffer: Vec<u8>,
    /// If set, data are taken straight into runs of this length.
    run_len: Option<usize>,
    frames: Vec<Frame>,
}

impl Receiver {
    /// Also returns the connection's other end.
    fn new(keys: Option<&Keys>) -> (TcpStream, Self) {
        let (near, far) = pair();
        let receiver = Self {
            reader: Reader::new(keys),
            socket: socket(far),
            announced: None,
            buffer: vec![0; DATA_BUFFER_BYTES],
            run_len: None,
            frames: Vec::new(),
        };
        (near, receiver)
    }

    /// Reads until there are `count` frames. Only the socket wakes it, so a missed wake-up fails.
    fn receive(&mut self, count: usize) -> Result<(), Loss> {
        while self.frames.len() < count {
            assert!(is_ready(&self.socket, PollFlags::POLLIN, PATIENCE), "the reader is stuck");
            self.turn()?;
        }
        Ok(())
    }

    fn turn(&mut self) -> Result<(), Loss> {
        self.reader.begin_turn();
        loop {
            if self.announced.is_none() {
                self.announced = self.reader.head(&self.socket)?;
            }
            let Some(head) = &self.announced else { return Ok(()) };
            let len = head.data.as_ref().map_or(0, |data| data.chunk.len);
            if len > 0 {
                if !self.reader.has_data(&self.socket)? {
                    return Ok(());
                }
                self.take(len)?;
            }
            let head = self.announced.take().unwrap();
            self.frames.push(Frame { head, data: self.buffer[..len].into() });
        }
    }

    fn take(&mut self, len: usize) -> Result<(), Loss> {
        let Some(run_len) = self.run_len else {
            return self.reader.take_data(&self.socket, &mut self.buffer);
        };
        let run = |it: &mut [u8]| Run { addr: it.as_mut_ptr() as usize, len: it.len() };
        let runs: Vec<_> = self.buffer[..len].chunks_mut(run_len).map(run).collect();
        self.buffer[len] = 0xAA;
        // SAFETY: the runs are parts of the buffer, which nothing borrows.
        unsafe { self.reader.take_runs(&self.socket, &runs) }?;
        assert_eq!(self.buffer[len], 0xAA, "a byte past the last run was written");
        Ok(())
    }
}

/// Sends the frames from another thread, and checks that they arrive.
fn round_trip(keys: Option<&Keys>, frames: &[Frame]) {
    let (near, mut receiver) = Receiver::new(keys);
    let (mut writer, near) = (Writer::new(keys), &socket(near));
    std::thread::scope(|scope| {
        scope.spawn(move || {
            frames.iter().for_each(|frame| frame.send(&mut writer, near));
            flush_all(&mut writer, near);
        });
        receiver.receive(frames.len()).unwrap();
    });
    assert!(receiver.frames == frames, "{keys:?}");
}

#[test]
fn frames_of_any_size_arrive_whole_and_in_order() {
    for (seed, keys) in (0..).zip(modes()) {
        let mut rng = Rng::with_seed(seed);
        let mut frames: Vec<_> = (0..150).map(|_| Frame::random(&mut rng, DATA_BYTES)).collect();
        frames.extend([1, DATA_BYTES, DATA_BYTES - 1].map(|len| Frame::new(&mut rng, 0, len)));
        round_trip(keys.as_ref(), &frames);
    }
}

#[test]
fn frames_arrive_however_their_bytes_are_trickled_in() {
    let due = CIPHERS.map(|cipher| Some(keys(cipher, &[7; 32], KEY_IS_DUE - 5)));
    for (seed, keys) in (0..).zip(modes().chain(due)) {
        for (most, piece) in [(200, 1), (40_000, 3000)] {
            let mut rng = Rng::with_seed(seed);
            let frames: Vec<_> = (0..12).map(|_| Frame::random(&mut rng, most)).collect();
            let (mut near, mut receiver) = Receiver::new(keys.as_ref());
            let mut rest = &wire(keys.as_ref(), &frames)[..];
            while let Some(piece) = rest.split_off(..rng.usize(1..=piece).min(rest.len().max(1))) {
                assert!(receiver.frames.len() < frames.len(), "a frame came before its last byte");
                near.write_all(piece).unwrap();
                if is_ready(&receiver.socket, PollFlags::POLLIN, 0) {
                    receiver.turn().unwrap();
                }
            }
            receiver.receive(frames.len()).unwrap();
            assert!(receiver.frames == frames, "{keys:?}, pieces of {piece}");
        }
    }
}

#[test]
fn a_reader_that_waits_for_the_rest_of_a_frame_owes_no_acknowledgement() {
    let wire = wire(None, &[Frame::new(&mut Rng::with_seed(0), 0, 100_000)]);
    let (mut near, mut receiver) = Receiver::new(None);
    // The kernel then delays them, as it does on a connection that has been answering requests.
    receiver.socket.set(libc::IPPROTO_TCP, libc::TCP_QUICKACK, 0).unwrap();
    near.write_all(&wire[..400]).unwrap();
    assert!(is_ready(&receiver.socket, PollFlags::POLLIN, PATIENCE));
    receiver.turn().unwrap();

    let mut unacknowledged: libc::c_int = -1;
    // SAFETY: the kernel writes only the count.
    unsafe { libc::ioctl(near.as_raw_fd(), libc::TIOCOUTQ, &mut unacknowledged) };
    assert_eq!((receiver.announced.is_some(), unacknowledged), (true, 0));
}

#[test]
fn plain_data_go_from_runs_into_runs_of_another_length() {
    let mut rng = Rng::with_seed(0);
    let frames: Vec<_> = (0..100).map(|_| Frame::random(&mut rng, DATA_BYTES)).collect();
    let (near, mut receiver) = Receiver::new(None);
    let (mut writer, near) = (Writer::new(None), socket(near));
    receiver.run_len = Some(3001);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for Frame { head, data } in &frames {
                writer.push(head);
                let runs: Vec<_> = data.chunks(5003).map(Run::of).collect();
                // SAFETY: the runs are slices.
                unsafe { writer.send_runs(&near, &runs) }.unwrap();
            }
            flush_all(&mut writer, &near);
        });
        receiver.receive(frames.len()).unwrap();
    });
    assert!(receiver.frames == frames);
}

#[test]
fn a_key_that_is_due_is_changed_once_between_two_frames() {
    let mut rng = Rng::with_seed(0);
    let frames: Vec<_> = (0..4).map(|_| Frame::new(&mut rng, 10, 2 * RECORD_BYTES)).collect();
    for cipher in CIPHERS {
        let unchanged = wire(Some(&keys(cipher, &[7; 32], 0)), &frames).len();
        for early in 0..6 {
            let keys = keys(cipher, &[7; 32], KEY_IS_DUE - early);
            assert_eq!(wire(Some(&keys), &frames).len(), unchanged + KEY_UPDATE_BYTES);
            round_trip(Some(&keys), &frames);
        }
    }
}

#[test]
fn a_full_socket_never_blocks_the_writer_and_loses_nothing() {
    for keys in modes() {
        let (near, mut receiver) = Receiver::new(keys.as_ref());
        let (mut writer, near) = (Writer::new(keys.as_ref()), socket(near));
        let (mut rng, mut frames) = (Rng::with_seed(0), Vec::new());
        // Nothing is read yet, so a call that waited for room would never return.
        while writer.backlog() < 2 * DATA_BYTES {
            assert!(frames.len() < 1000, "the socket never filled");
            frames.push(Frame::new(&mut rng, 100, 300_001));
            frames.last().unwrap().send(&mut writer, &near);
        }
        writer.flush(&near).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| flush_all(&mut writer, &near));
            receiver.receive(frames.len()).unwrap();
        });
        assert!(receiver.frames == frames, "{keys:?}");
    }
}

#[test]
fn a_connection_that_ends_at_any_byte_is_reported_as_ended() {
    let frames = [Frame::new(&mut Rng::with_seed(0), 10, 40)];
    for keys in modes() {
        let wire = wire(keys.as_ref(), &frames);
        for len in 0..wire.len() {
            let (mut near, mut receiver) = Receiver::new(keys.as_ref());
            near.write_all(&wire[..len]).unwrap();
            drop(near);
            let loss = receiver.receive(1).unwrap_err();
            let ended =
                matches!(&loss, Loss::Ended(it) if it.kind() == io::ErrorKind::UnexpectedEof);
            assert!(ended, "{keys:?}, after {len} bytes: {loss:?}");
        }
    }
}
