//! A real transfer whose messages the input drops, repeats, reorders and rewrites.
//!
//! Whatever is said, neither engine may panic, write outside the pull's tokens, or hold anything past
//! its deadline.

use std::time::Duration;

use kvferry::{Blocks, DType, ErrorKind, Group, OfferEnd, PoolOptions};
use kvferry_core::engine::{Layout, NewPull};
use kvferry_core::wire::Hello;
use kvferry_core::wire::codec::{self, Frames};
use kvferry_core::wire::leg::{Payload, Request};
use kvferry_core::wire::local::{ToAgent, ToWorker};
use kvferry_core::wire::rider::Rider;

use super::input::Input;
use super::pair::{Memory, Pair, SINK, SOURCE};

/// Three layers of one plane: full attention, a window and opaque state.
const SHAPE: [usize; 4] = [4, 2, 4, 4];
const BLOCK: usize = 2 * 4 * 4;
pub(super) const TOKENS: usize = 7;
pub(super) const SKIPPED: usize = 1;
const WINDOW: usize = 2;

/// The protocol between a worker and its agent: any byte of a message may change.
pub fn local(input: &[u8]) {
    let mut frames = Frames::default();
    frames.extend(input);
    if let Ok(Some(hello)) = frames.pop::<Hello>() {
        let _ = Hello::default().negotiate(&hello);
    }
    while let Ok(Some(_)) = frames.pop::<ToWorker>() {}
    if let Ok(message) = codec::decode::<ToAgent>(input) {
        assert_eq!(codec::decode(&codec::encode(&message)), Ok(message));
    }

    converse(Input(input), |message, input| input.rewrite(message));
}

/// The protocol between two workers: the agents are honest, and only what they carry changes.
pub fn leg(input: &[u8]) {
    converse(Input(input), |message, input| {
        if let ToWorker::Open { open, .. } = message
            && input.flag()
        {
            return rewrite_rider(&mut open.request, input);
        }
        let Payload(bytes) = match message {
            ToWorker::Open { open, .. } => &mut open.request,
            ToWorker::Arrived { chunk, .. } => &mut chunk.contents,
            ToWorker::Reply { reply: payload, .. }
            | ToWorker::Ask { question: payload, .. }
            | ToWorker::Notify { notice: payload, .. } => payload,
            _ => return,
        };
        input.splice(bytes);
    });
}

/// A rider is sent as text, of which a changed byte would seldom decode.
fn rewrite_rider(payload: &mut Payload, input: &mut Input<'_>) {
    let Ok(mut request) = payload.read::<Request>() else { return };
    if let Ok(Some(mut rider)) = Rider::take_from(&mut request) {
        input.rewrite(&mut rider);
        request.specs.push(rider.to_spec());
        *payload = Payload::of_version_3(&request);
    }
}

pub(super) fn layout(memory: &Memory) -> Layout {
    let plane =
        |layer: usize| vec![memory.region().plane(layer * 4 * BLOCK, DType::U8, SHAPE).unwrap()];
    let groups =
        [Group::new([0]), Group::new([1]).window(WINDOW as u32), Group::new([2]).opaque("state")];
    Layout::new((0..3).map(plane).collect(), &PoolOptions::default().groups(groups)).unwrap()
}

pub(super) fn memory(byte: u8) -> Memory {
    Memory::new(3 * 4 * BLOCK, |_| byte)
}

pub(super) fn blocks() -> Blocks {
    Blocks::groups([[Some(2), Some(0)], [None, Some(3)], [None, Some(1)]])
}

/// Whether a pull of `tokens` into [`blocks`] may write the byte at `offset`.
fn is_requested(offset: usize, tokens: Option<usize>) -> bool {
    // A pull that names no length takes the source's word for it, up to the end of its table.
    let window = tokens.map_or(4, |tokens| tokens - WINDOW);
    let (within, end) = (offset % 16 / 4, tokens.unwrap_or(8));
    match (offset / (4 * BLOCK), offset / BLOCK % 4) {
        (0, 2) => within >= SKIPPED,
        (0, 0) => 4 + within < end,
        (1, 3) => (window..end).contains(&(4 + within)),
        (2, 1) => true,
        _ => false,
    }
}

fn converse(mut input: Input<'_>, tamper: impl Fn(&mut ToWorker, &mut Input<'_>)) {
    let memories = [memory(0xFF), memory(0)];
    let mut pair = Pair::new(memories.each_ref().map(layout), input.flag(), 48);
    let tokens = input.flag().then_some(TOKENS);
    pair.attachment = vec![7; [0, 0, 9, 5000][input.below(4)]];
    let pull = NewPull { tokens, skip_tokens: SKIPPED, ..pair.new_pull(blocks()) };
    let (pull, mut offer) = (pair.pull(pull).unwrap(), None);

    while !input.0.is_empty() {
        pair.collect();
        let now = pair.now;
        match (input.below(16), pair.queue.front_mut()) {
            (0..=3, _) => {
                pair.queue.pop_front().into_iter().for_each(|(to, it)| pair.deliver(to, it));
                pair.finish_job();
            }
            (4, _) => pair.queue.pop_front().into_iter().for_each(|(to, it)| pair.deliver(to, it)),
            (5..=7, Some((_, message))) => tamper(message, &mut input),
            (8, Some(first)) => {
                let copy = first.clone();
                pair.queue.push_back(copy);
            }
            // The slot's rail has failed.
            (9, Some((side, message @ ToWorker::Arrived { .. }))) if input.flag() => {
                if let ToWorker::Arrived { leg, chunk, .. } = message.clone() {
                    (*side, *message) = (SOURCE, ToWorker::Unsent { leg, chunk });
                }
            }
            (9, Some(_)) => pair.queue.rotate_left(1),
            (10, Some((side, _))) if input.flag() => *side = 1 - *side,
            (10, _) => drop(pair.queue.pop_front()),
            (11, _) => pair.now += Duration::from_secs(input.below(32) as u64),
            (12, _) => pair.engines[SINK].end_pull(now, pull, ErrorKind::Cancelled.because("")),
            (13, _) => {
                offer.inspect(|&id| pair.engines[SOURCE].end_offer(id, OfferEnd::Revoked));
            }
            (step, _) => {
                // The offer is refused if a rewritten message has said that the agent drains.
                offer = offer.or_else(|| pair.offer(blocks(), TOKENS, false).ok());
                let Some(id) = offer else { continue };
                let mut some = || (step == 14).then(|| input.below(9));
                pair.advance(id, some(), some());
            }
        }
    }
    pair.assert_all_ends();
    assert_only_requested(memories, tokens);
    for offset in pair.read_into.into_iter().flatten() {
        assert!(is_requested(offset as usize, tokens), "byte {offset} is outside the pull");
    }
}

/// The offering pool began as all ones, and the pulling pool as zeros.
pub(super) fn assert_only_requested(memories: [Memory; 2], tokens: Option<usize>) {
    let [source, sink] = memories.map(|memory| memory.bytes());
    assert!(source.iter().all(|&byte| byte == 0xFF), "the offering pool was written");
    for offset in (0..sink.len()).filter(|&offset| sink[offset] != 0) {
        assert!(is_requested(offset, tokens), "byte {offset} is outside the pull");
    }
}
