//! What two workers send each other on a channel: first as bytes, and then as heads.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use kvferry::{ErrorKind, OfferEnd};
use kvferry_core::channels::Channels;
use kvferry_core::engine::{Job, NewPull};
use kvferry_core::limits::{DATA_BUFFER_BYTES, DATA_BYTES, FRAME_BYTES};
use kvferry_core::sockets::{Loss, Reader, Socket, Writer};
use kvferry_core::wire::channel::{Cipher, Connection, Keys, Role, TrafficKey};
use kvferry_core::wire::frame::{Data, Head, Message};
use kvferry_core::wire::leg::Payload;
use kvferry_core::wire::local::{Chunk, ToAgent, ToWorker};
use kvferry_core::wire::{ChannelId, LegId, codec};

use super::conversation::{SKIPPED, TOKENS, assert_only_requested, blocks, layout, memory};
use super::input::Input;
use super::pair::{POOL, Pair, SINK, SOURCE};

const CHANNEL: ChannelId = ChannelId(1);

pub fn frame(input: &[u8]) {
    if let Ok(head) = codec::decode::<Head>(input) {
        assert_eq!(codec::decode(&codec::encode(&head)), Ok(head));
    }
    read_bytes(Input(input));
    converse(Input(input));
}

/// A reader is given real frames whose bytes the input has spliced. It must accept none but the first
/// of those that were sent, and all of them if nothing has changed.
fn read_bytes(mut input: Input<'_>) {
    let ciphers = [Cipher::Aes128Gcm, Cipher::Aes256Gcm, Cipher::ChaCha20Poly1305];
    // The second is two records before the writer changes its key.
    let key = TrafficKey { secret: vec![7; 32], sequence: [0, (1 << 23) - 2][input.below(2)] };
    let keys = ciphers.get(input.below(6));
    let keys = keys.map(|&cipher| Keys { cipher, send: key.clone(), receive: key });

    let (near, mut far) = UnixStream::pair().unwrap();
    let (mut writer, near) = (Writer::new(keys.as_ref()), Socket::from(OwnedFd::from(near)));
    let mut sent = Vec::new();
    for _ in 0..input.below(4) {
        let (leg, len) = (LegId(input.number() as u64), input.below(64));
        let chunk = Chunk { len, payload: len, contents: Payload(Vec::new()) };
        let data = (len > 0).then(|| Data { leg, reply: Payload(Vec::new()), chunk });
        let head = Head { messages: vec![Message::Start { leg }], data };
        writer.push(&head);
        if len > 0 { writer.send(&near, &mut vec![1; len + 1]) } else { writer.flush(&near) }
            .unwrap();
        sent.push((head, vec![1; len]));
    }
    drop(near);
    let mut honest = Vec::new();
    far.read_to_end(&mut honest).unwrap();
    let mut wire = honest.clone();
    (0..input.below(3)).for_each(|_| input.splice(&mut wire));

    let received = read_all(keys.as_ref(), &wire);
    assert!(wire != honest || received == sent, "honest frames were refused");
    // Anybody can make a plain frame, whose data only the pull's checksum guards.
    assert!(keys.is_none() || sent.starts_with(&received), "a forged frame was accepted");
    read_all(None, input.0);
}

/// The frames that a reader accepts before it refuses one, or the connection ends.
fn read_all(keys: Option<&Keys>, wire: &[u8]) -> Vec<(Head, Vec<u8>)> {
    let (mut near, far) = UnixStream::pair().unwrap();
    // No more than the socket holds.
    near.write_all(&wire[..wire.len().min(16 << 10)]).unwrap();
    drop(near);
    let (mut reader, far) = (Reader::new(keys), Socket::from(OwnedFd::from(far)));
    let mut next = || -> Result<_, Loss> {
        let head = loop {
            reader.begin_turn();
            if let Some(head) = reader.head(&far)? {
                break head;
            }
        };
        let Some(len) = head.data.as_ref().map(|data| data.chunk.len) else {
            return Ok((head, Vec::new()));
        };
        assert!(len <= DATA_BYTES);
        while !reader.has_data(&far)? {
            reader.begin_turn();
        }
        let mut buffer = vec![0; len + (DATA_BUFFER_BYTES - DATA_BYTES)];
        reader.take_data(&far, &mut buffer)?;
        buffer.truncate(len);
        Ok((head, buffer))
    };
    std::iter::from_fn(|| next().ok()).collect()
}

/// Two engines with one channel between them.
struct Channel {
    pair: Pair,
    ends: [Channels; 2],
    /// Frames on their way, each with the side that it goes to.
    frames: VecDeque<(usize, Head, Vec<u8>)>,
    /// Scatters that are inside their gates.
    jobs: VecDeque<(Job, Vec<u8>)>,
}

impl Channel {
    fn new(mut pair: Pair) -> Self {
        let mut ends = [Channels::default(), Channels::default()];
        let agent = pair.engines[SOURCE].agent().unwrap().address;
        let roles = [Role::Offering { pool: POOL }, Role::Pulling { agent, source: POOL }];
        for side in [SOURCE, SINK] {
            let connection =
                Connection { channel: CHANNEL, role: roles[side], version: 2, keys: None };
            ends[side].connected(pair.now, &connection, &mut pair.engines[side]).unwrap();
        }
        Self { pair, ends, frames: VecDeque::new(), jobs: VecDeque::new() }
    }

    /// Queues each side's next frame. The agents only carry notices.
    fn collect(&mut self) {
        let Pair { now, ref mut engines, .. } = self.pair;
        for side in [SINK, SOURCE] {
            while let Some(message) = self.ends[side].poll_message(now, &mut engines[side]) {
                if let ToAgent::Notify { pool, notice, .. } = message {
                    engines[SOURCE].handle(now, ToWorker::Notify { pool, notice });
                }
            }
            let (end, engine) = (&mut self.ends[side], &mut engines[side]);
            let mut bytes = Vec::new();
            let data = end.gather(now, CHANNEL, 48, engine).and_then(|gathering| {
                let checksum = copy(&gathering.job, &mut bytes);
                let data = end.gathered(now, &gathering, Ok(checksum), engine);
                engine.sent(gathering.job);
                data
            });
            let head = Head { messages: end.take_messages(CHANNEL), data };
            assert!(codec::encode(&head).len() <= FRAME_BYTES);
            if head != Head::default() {
                self.frames.push_back((1 - side, head, bytes));
            }
        }
    }

    /// Gives a side the next frame, and starts the copy that it may ask for.
    fn deliver(&mut self) {
        let Some((side, head, bytes)) = self.frames.pop_front() else { return };
        let (now, end, engine) =
            (self.pair.now, &mut self.ends[side], &mut self.pair.engines[side]);
        if !end.is_open(CHANNEL) {
            return;
        }
        let receive = |message| end.receive(now, CHANNEL, message, engine);
        if let Err(error) = head.messages.into_iter().try_for_each(receive) {
            return end.close(now, CHANNEL, error, engine);
        }
        let Some(data) = head.data else { return };
        if let Some(job) = end.scatter(now, CHANNEL, &data, engine) {
            assert_eq!((side, job.len), (SINK, data.chunk.len), "a copy does not fit its frame");
            self.jobs.push_back((job, bytes));
        }
    }

    fn finish_jobs(&mut self) {
        for (job, mut bytes) in self.jobs.drain(..) {
            let checksum = copy(&job, &mut bytes);
            self.pair.engines[SINK].scattered(self.pair.now, job, Ok(checksum));
        }
    }

    /// Lets the conversation run to its end, honestly.
    fn settle(&mut self) {
        loop {
            self.finish_jobs();
            self.collect();
            if self.frames.is_empty() {
                return;
            }
            self.deliver();
        }
    }
}

/// Bytes that the frame lacks are not zero, so that they show wherever they land.
fn copy(job: &Job, bytes: &mut Vec<u8>) -> u64 {
    bytes.resize(job.len, 1);
    // SAFETY: the pools are in host memory, and the bytes hold the job.
    unsafe { job.copy_on_host(bytes.as_mut_ptr() as usize) }
}

/// A real transfer whose frames the input drops, repeats, reorders and rewrites. Neither side may
/// panic, write outside the pull's tokens, or hold anything past its deadline.
fn converse(mut input: Input<'_>) {
    let memories = [memory(0xFF), memory(0)];
    let mut channel = Channel::new(Pair::new(memories.each_ref().map(layout), false, 0));
    let (tokens, complete) = (input.flag().then_some(TOKENS), input.flag());
    let pair = &mut channel.pair;
    let pull = NewPull { tokens, skip_tokens: SKIPPED, ..pair.new_pull(blocks()) };
    let (pull, offer) = (pair.pull(pull).unwrap(), pair.offer(blocks(), TOKENS, false).unwrap());
    if complete {
        pair.advance(offer, None, None);
    }

    let mut honest = true;
    while !input.0.is_empty() {
        channel.collect();
        let (step, Channel { pair, ends, frames, .. }) = (input.below(16), &mut channel);
        let now = pair.now;
        honest &= step <= 4;
        match (step, frames.front_mut()) {
            (0..=3, _) => {
                channel.deliver();
                channel.finish_jobs();
            }
            (4, _) => channel.deliver(),
            (5, Some((_, head, _))) => input.rewrite(head),
            (6..=7, Some((_, head, _))) => {
                let mut payloads = payloads(head);
                let chosen = input.below(payloads.len().max(1));
                payloads.get_mut(chosen).into_iter().for_each(|it| input.splice(&mut it.0));
            }
            (8, Some(first)) => {
                let copy = first.clone();
                frames.push_back(copy);
            }
            (9, Some(_)) => frames.rotate_left(1),
            (10, Some((side, ..))) if input.flag() => *side = 1 - *side,
            (10, _) => drop(frames.pop_front()),
            (11, _) => {
                pair.now += Duration::from_secs(input.below(32) as u64);
                for (end, engine) in ends.iter_mut().zip(&mut pair.engines) {
                    end.tick(pair.now, engine);
                }
            }
            (12, _) => pair.engines[SINK].end_pull(now, pull, ErrorKind::Cancelled.because("")),
            (13, _) if input.flag() => pair.engines[SOURCE].end_offer(offer, OfferEnd::Revoked),
            (13, _) => {
                let (side, cause) = (input.below(2), std::io::ErrorKind::UnexpectedEof.into());
                ends[side].lost(now, CHANNEL, &cause, &mut pair.engines[side]);
            }
            (step, _) => {
                let mut some = || (step == 14).then(|| input.below(9));
                pair.advance(offer, some(), some());
            }
        }
    }
    channel.pair.advance(offer, None, None);
    channel.settle();
    channel.pair.assert_all_ends();
    assert!(!honest || matches!(channel.pair.pulled[..], [Ok(_)]), "an honest pull failed");
    assert_only_requested(memories, tokens);
}

/// The parts of a head that only the engines read.
fn payloads(head: &mut Head) -> Vec<&mut Payload> {
    let of_messages = head.messages.iter_mut().filter_map(|message| match message {
        Message::Open { open, .. } => Some(&mut open.request),
        Message::Reply { reply, .. } => Some(reply),
        _ => None,
    });
    let of_data = head.data.iter_mut().flat_map(|data| [&mut data.chunk.contents, &mut data.reply]);
    of_data.chain(of_messages).collect()
}
