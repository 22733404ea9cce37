//! Pool descriptions. One that is accepted must carry a transfer to its twin.

use kvferry::{Blocks, DType, ErrorKind, Group, PoolOptions, Result};
use kvferry_core::engine::{Layout, NewPull};

use super::input::Input;
use super::pair::{Memory, Pair};

const BYTES: usize = 1024;

/// Both sides have the same description and tables, so a byte goes to the offset that it came from.
/// A byte that is written twice then shows as a count that falls short.
pub fn pool(input: &[u8]) {
    let memories = [Memory::new(BYTES, |at| (at % 255 + 1) as u8), Memory::new(BYTES, |_| 0)];
    let (mut input, mut twin) = (Input(input), Input(input));
    let Ok((source, groups)) = describe(&mut input, &memories[0]) else { return };
    let (sink, _) = describe(&mut twin, &memories[1]).unwrap();

    let tables = (0..groups).map(|_| {
        let entry = |&byte: &u8| (byte < 200).then_some(u32::from(byte) % 16);
        input.bytes(8).iter().map(entry).collect::<Vec<_>>()
    });
    let (blocks, tokens) = (Blocks::groups(tables), input.number());
    let mut pair = Pair::new([source, sink], false, BYTES);
    let Ok(offer) = pair.offer(blocks.clone(), tokens, true) else { return };
    pair.advance(offer, None, None);
    let (tokens, skip_tokens) = (input.flag().then(|| input.number()), input.number());
    let _ = pair.pull(NewPull { tokens, skip_tokens, ..pair.new_pull(blocks) });
    pair.assert_all_ends();

    let [source, sink] = memories.map(|memory| memory.bytes());
    let written = source.iter().zip(&sink).filter(|(_, to)| **to != 0);
    let written = written.inspect(|(from, to)| assert_eq!(from, to)).count() as u64;
    match pair.pulled.pop() {
        Some(Ok(stats)) => assert_eq!(written, stats.bytes),
        Some(Err(error)) => {
            let refusals = [ErrorKind::InvalidBlocks, ErrorKind::TokenMismatch];
            assert!(refusals.contains(&error.kind()) && written == 0, "{error}");
        }
        None => assert_eq!(written, 0),
    }
}

/// A layout, and how many groups it has.
fn describe(input: &mut Input<'_>, memory: &Memory) -> Result<(Layout, usize)> {
    let (mut layers, mut groups) = (Vec::new(), Vec::new());
    for _ in 0..=input.below(3) {
        let dtype = DType::Other { code: 0, size: input.byte().wrapping_add(1) };
        let shape = [(); 4].map(|()| input.number().wrapping_add(1));
        let mut members = Vec::new();
        for _ in 0..(1 + input.below(3)) % 3 {
            let planes = (0..=input.below(2)).map(|_| match (input.number(), input.flag()) {
                (offset, false) => memory.region().plane(offset, dtype, shape),
                (offset, true) => {
                    let strides = [(); 4].map(|()| input.number());
                    memory.region().strided_plane(offset, dtype, shape, strides)
                }
            });
            let planes = planes.collect::<Result<_>>()?;
            members.push(layers.len());
            layers.push(planes);
        }
        let group = Group::new(members);
        groups.push(match input.below(5) {
            0 => group,
            1 => group.window(input.number() as u32),
            2 => group.opaque("state"),
            3 => group.kv_heads(input.number() as u32),
            _ => Group::new(input.bytes(3).iter().map(|&layer| layer.into())),
        });
    }
    let count = groups.len();
    let mut options = PoolOptions::default().groups(groups);
    for _ in 0..input.below(5) {
        let set = [
            PoolOptions::kv_heads,
            PoolOptions::tp_rank,
            PoolOptions::tp_size,
            PoolOptions::first_layer,
            PoolOptions::total_layers,
        ];
        options = set[input.below(5)](options, input.number() as u32);
    }
    Ok((Layout::new(layers, &options)?, count))
}
