//! Bad input. The sender keeps its connection open, so a reader that waited for more would be stuck.

use std::io::{self, Write};
use std::net::TcpStream;
use std::os::fd::AsFd;

use fastrand::Rng;

use super::{CIPHERS, Frame, KEY_IS_DUE, Receiver, announcement, keys, modes, wire};
use crate::error::ErrorKind::{self, Corrupt, Protocol};
use crate::limits::{DATA_BYTES, FRAME_BYTES};
use crate::sockets::Loss;
use crate::sockets::prefix::Prefix;
use crate::sockets::records::{RECORD_BYTES, Records};
use crate::wire::channel::Keys;
use crate::wire::codec;
use crate::wire::frame::Head;

/// How many frames are accepted, and why the next is not.
fn refusal(keys: Option<&Keys>, wire: &[u8]) -> (usize, ErrorKind) {
    let (mut near, mut receiver) = Receiver::new(keys);
    near.write_all(wire).unwrap();
    match receiver.receive(usize::MAX) {
        Err(Loss::Refused(error)) => (receiver.frames.len(), error.kind()),
        other => panic!("{keys:?}: {other:?}"),
    }
}

/// Units as they are on the wire, whatever they say.
fn sealed(keys: Option<&Keys>, units: &[&[u8]]) -> Vec<u8> {
    let Some(keys) = keys else { return units.concat() };
    let (mut records, mut wire) = (Records::new(keys.cipher, &keys.send), Vec::new());
    units.iter().for_each(|unit| records.append(unit, &mut wire));
    wire
}

/// The start of a first frame, with checksums that are right.
fn framed(keys: Option<&Keys>, head: &[u8]) -> Vec<u8> {
    sealed(keys, &[&Prefix::of(0, head).to_bytes(), head])
}

fn flipped(wire: &[u8], at: usize, mask: u8) -> Vec<u8> {
    let mut wire = wire.to_vec();
    wire[at] ^= mask;
    wire
}

/// Plain data are left to the pull's own checksum.
#[test]
fn any_damaged_byte_of_a_prefix_a_head_a_key_update_or_encrypted_data_is_corrupt() {
    let frames = [Frame::new(&mut Rng::with_seed(0), 10, 40)];
    let due = CIPHERS.map(|cipher| Some(keys(cipher, &[7; 32], KEY_IS_DUE)));
    for keys in modes().chain(due) {
        let wire = wire(keys.as_ref(), &frames);
        let guarded = wire.len() - if keys.is_some() { 0 } else { frames[0].data.len() };
        for at in 0..guarded {
            for mask in [1 << (at % 8), 0xFF] {
                let refusal = refusal(keys.as_ref(), &flipped(&wire, at, mask));
                assert_eq!(refusal, (0, Corrupt), "{keys:?}, byte {at}");
            }
        }
    }
}

#[test]
fn damage_around_the_end_of_a_full_record_is_corrupt() {
    let frames = [Frame::new(&mut Rng::with_seed(0), 10, RECORD_BYTES + 10)];
    for keys in modes().flatten() {
        let wire = wire(Some(&keys), &frames);
        for at in wire.len() - 64..wire.len() {
            let refusal = refusal(Some(&keys), &flipped(&wire, at, 1));
            assert_eq!(refusal, (0, Corrupt), "{keys:?}, byte {at}");
        }
    }
}

#[test]
fn a_frame_that_is_replayed_dropped_or_overtaken_is_corrupt() {
    for len in [0, 40] {
        // They are all alike, so only their places tell them apart.
        let frames = vec![Frame::new(&mut Rng::with_seed(0), 10, len); 3];
        for keys in modes() {
            let wire = wire(keys.as_ref(), &frames);
            let each: Vec<_> = wire.chunks(wire.len() / 3).collect();
            let orders =
                [(&[0, 0][..], 1), (&[0, 1, 0], 2), (&[1], 0), (&[0, 2], 1), (&[0, 2, 1], 1)];
            for (order, accepted) in orders {
                let wire: Vec<_> = order.iter().flat_map(|&frame| each[frame]).copied().collect();
                assert_eq!(
                    refusal(keys.as_ref(), &wire),
                    (accepted, Corrupt),
                    "{keys:?}, {order:?}"
                );
            }
        }
    }
}

#[test]
fn frames_under_another_key_or_none_are_corrupt() {
    let frames = [Frame::new(&mut Rng::with_seed(0), 10, 40)];
    let all: Vec<_> = modes().chain([Some(keys(CIPHERS[0], &[8; 32], 1))]).collect();
    for ours in &all {
        for theirs in all.iter().filter(|theirs| *theirs != ours) {
            let refusal = refusal(ours.as_ref(), &wire(theirs.as_ref(), &frames));
            assert_eq!(refusal, (0, Corrupt), "{ours:?} read {theirs:?}");
        }
    }
}

/// Starts of frames that announce too much, or nothing.
fn out_of_range(keys: Option<&Keys>) -> Vec<Vec<u8>> {
    let heads = [0, FRAME_BYTES + 1, u32::MAX as usize].map(|len| {
        let mut prefix = Prefix::of(0, &[]);
        prefix.head_len = len;
        sealed(keys, &[&prefix.to_bytes()])
    });
    let data = [0, DATA_BYTES + 1, usize::MAX].map(|len| {
        framed(keys, &codec::encode(&Head { messages: Vec::new(), data: Some(announcement(len)) }))
    });
    heads.into_iter().chain(data).collect()
}

#[test]
fn a_head_or_data_of_a_size_out_of_range_are_refused_before_they_come() {
    for keys in modes() {
        for (case, wire) in out_of_range(keys.as_ref()).iter().enumerate() {
            assert_eq!(refusal(keys.as_ref(), wire), (0, Protocol), "{keys:?}, case {case}");
        }
    }
}

#[test]
fn what_follows_an_oversized_announcement_is_left_in_the_kernel() {
    const FLOOD: usize = 32 << 10;
    for keys in modes() {
        for wire in out_of_range(keys.as_ref()) {
            let (mut near, mut receiver) = Receiver::new(keys.as_ref());
            near.write_all(&[wire, vec![0; FLOOD]].concat()).unwrap();
            drop(near);
            assert!(matches!(receiver.receive(1), Err(Loss::Refused(_))));
            let mut rest = TcpStream::from(receiver.socket.as_fd().try_clone_to_owned().unwrap());
            let unread = io::copy(&mut rest, &mut io::sink()).unwrap() as usize;
            assert!(unread >= FLOOD / 2, "{keys:?}: only {unread} bytes were left");
        }
    }
}

#[test]
fn a_head_that_is_intact_but_malformed_breaks_the_protocol() {
    let endless_list = codec::encode(&u64::MAX);
    let too_long = [codec::encode(&Head::default()), vec![0]].concat();
    for keys in modes() {
        for head in [&[1, 200][..], &endless_list, &too_long] {
            let refusal = refusal(keys.as_ref(), &framed(keys.as_ref(), head));
            assert_eq!(refusal, (0, Protocol), "{keys:?}, {head:?}");
        }
    }
}
