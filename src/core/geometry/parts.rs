//! The bytes that pass between two pools, as both sides number them, and their packing into slots.

use std::collections::VecDeque;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::layout::Layout;
use super::route::Want;
use super::spec::Kind;
use crate::copy::{Tile, View};
use crate::error::{ErrorKind, Result, ensure};
use crate::limits;

/// Some heads of one plane over all the tokens to move. Both pools derive equally long lists of
/// equally large parts from the same wants; only the views differ.
#[derive(Clone, Debug)]
pub(crate) struct Part {
    /// The pool's own index of the layer.
    pub layer: usize,
    pub region: usize,
    /// Whether the part may be read before the sequence has its final length.
    pub streams: bool,
    /// The whole part, as a tile at the start of a slot.
    pub tile: Tile,
}

/// Consecutive tokens of one part. A slot holds a list of these, back to back.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub part: usize,
    pub tokens: Range<usize>,
}

impl Part {
    pub fn token_bytes(&self) -> usize {
        self.tile.heads.len() * self.tile.view.shape[3] * self.tile.view.element
    }

    /// The table entries that the part touches.
    pub fn entries(&self) -> Range<usize> {
        let Tile { view, tokens, .. } = &self.tile;
        tokens.start / view.shape[2]..tokens.end.div_ceil(view.shape[2])
    }
}

/// Lists the parts of `wants` over `tokens`. The wants may come from a peer.
pub(crate) fn parts(layout: &Layout, wants: &[Want], tokens: Range<usize>) -> Result<Vec<Part>> {
    let mut parts = Vec::new();
    let mut previous = None;
    for want in wants {
        let layer = want.layer.wrapping_sub(layout.shard.layers.start) as usize;
        ensure!(
            layer < layout.layers.len() && previous.replace(layer) < Some(layer),
            Protocol,
            "layer {} was asked for twice, or of a pool that does not hold it",
            want.layer
        );
        let table = layout.layers[layer].group;
        let group = &layout.groups[table];
        let (held, heads) = (&group.heads, &want.heads);
        ensure!(
            held.start <= heads.start && heads.start < heads.end && heads.end <= held.end,
            Protocol,
            "heads {heads:?} were asked of a pool that holds {held:?}"
        );
        if tokens.is_empty() {
            continue;
        }
        let heads = (heads.start - held.start) as usize..(heads.end - held.start) as usize;
        for &(view, region) in &layout.layers[layer].planes {
            let tokens = match group.spec.kind {
                Kind::Opaque { .. } => rows(&view, &want.pages)?,
                _ => group.kept(tokens.clone()),
            };
            // One token of a part has to fit any slot.
            let step = limits::SMALLEST_SLOT_BYTES / (view.shape[3] * view.element);
            parts.extend(heads.clone().step_by(step).map(|head| {
                let heads = head..heads.end.min(head + step);
                let tile = Tile { view, table, heads, tokens: tokens.clone(), offset: 0 };
                Part { layer, region, streams: group.spec.kind == Kind::Full, tile }
            }));
        }
    }
    Ok(parts)
}

fn rows(view: &View, pages: &Range<usize>) -> Result<Range<usize>> {
    let end = pages.end.saturating_mul(view.shape[2]);
    ensure!(
        !pages.is_empty(),
        InvalidBlocks,
        "the pull names no page for an opaque group, whose state would be left out"
    );
    ensure!(
        end <= i32::MAX as usize,
        InvalidBlocks,
        "the opaque pages {pages:?} are too many to move"
    );
    Ok(pages.start * view.shape[2]..end)
}

/// Lays `spans` out in a slot, and returns the tiles with the bytes that they take. The spans may
/// come from a peer.
pub(crate) fn tiles(parts: &[Part], spans: &[Span]) -> Result<(Vec<Tile>, usize)> {
    let outside = || ErrorKind::Protocol.because("a slot holds tokens that were not asked for");
    if spans.len() > limits::SPANS_PER_SLOT {
        return Err(outside());
    }
    let mut end = 0usize;
    let tiles = spans.iter().map(|Span { part, tokens }| {
        let whole = &parts.get(*part).ok_or_else(outside)?.tile;
        if tokens.is_empty() || tokens.start < whole.tokens.start || tokens.end > whole.tokens.end {
            return Err(outside());
        }
        let offset = end.next_multiple_of(Tile::ALIGN);
        let tile = Tile { tokens: tokens.clone(), offset, ..whole.clone() };
        end = offset + tile.bytes();
        Ok(tile)
    });
    Ok((tiles.collect::<Result<_>>()?, end))
}

/// How far a sender has got in each part.
#[derive(Debug)]
pub(crate) struct Cursor {
    next: Vec<usize>,
    /// Parts before this one are finished.
    first: usize,
    /// What was taken, and must be taken once more.
    again: VecDeque<Span>,
}

impl Cursor {
    pub fn new(parts: &[Part]) -> Self {
        Self {
            next: parts.iter().map(|part| part.tile.tokens.start).collect(),
            first: 0,
            again: VecDeque::new(),
        }
    }

    pub fn is_finished(&self) -> bool {
        self.first == self.next.len() && self.again.is_empty()
    }

    /// Has spans taken again, and returns their bytes. They may come from the agent.
    pub fn put_back(&mut self, parts: &[Part], spans: Vec<Span>) -> Result<usize> {
        let (tiles, _) = tiles(parts, &spans)?;
        let taken = spans.iter().all(|span| span.tokens.end <= self.next[span.part]);
        ensure!(taken, Protocol, "tokens came back that were never sent");
        self.again.extend(spans);
        Ok(tiles.iter().map(Tile::bytes).sum())
    }

    fn take_again(&mut self, parts: &[Part], capacity: usize) -> Vec<Span> {
        let (mut spans, mut used) = (Vec::new(), 0usize);
        while let Some(Span { part, tokens }) = self.again.front_mut() {
            let (offset, token_bytes) =
                (used.next_multiple_of(Tile::ALIGN), parts[*part].token_bytes());
            let end = tokens.end.min(tokens.start + capacity.saturating_sub(offset) / token_bytes);
            if end == tokens.start || spans.len() == limits::SPANS_PER_SLOT {
                break;
            }
            used = offset + (end - tokens.start) * token_bytes;
            spans
                .push(Span { part: *part, tokens: std::mem::replace(&mut tokens.start, end)..end });
            if end == tokens.end {
                self.again.pop_front();
            }
        }
        spans
    }

    /// Takes as much as fits in `capacity` bytes, earliest layer first. `ready` gives the token up
    /// to which a part may be read.
    pub fn take(
        &mut self,
        parts: &[Part],
        capacity: usize,
        ready: impl Fn(&Part) -> usize,
    ) -> Vec<Span> {
        if !self.again.is_empty() {
            return self.take_again(parts, capacity);
        }
        let mut spans = Vec::new();
        let mut used = 0usize;
        for (index, part) in parts.iter().enumerate().skip(self.first) {
            let (start, available) = (self.next[index], ready(part));
            if available <= start {
                continue;
            }
            let offset = used.next_multiple_of(Tile::ALIGN);
            let room = start + capacity.saturating_sub(offset) / part.token_bytes();
            let mut end = available.min(room);
            // Cutting between blocks keeps the sender's reads long.
            let boundary = end - end % part.tile.view.shape[2];
            if end < available && boundary > start {
                end = boundary;
            }
            if end > start {
                spans.push(Span { part: index, tokens: start..end });
                self.next[index] = end;
                used = offset + (end - start) * part.token_bytes();
            }
            if end < available || spans.len() == limits::SPANS_PER_SLOT {
                break;
            }
        }
        while parts
            .get(self.first)
            .is_some_and(|part| self.next[self.first] == part.tile.tokens.end)
        {
            self.first += 1;
        }
        spans
    }
}
