//! The bytes that pass between two pools, as both sides number them, and their packing into slots.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Blocks;
use super::context::{Seat, Share};
use super::group::{GroupLayout, Stretch};
use super::layout::Layout;
use super::picks::{self, Picks};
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
    /// The whole part, as a tile at the start of a slot. Its tokens are the group's entries or, with
    /// `picks`, the numbers of those.
    pub tile: Tile,
    pub picks: Option<Arc<Picks>>,
    tokens_per_entry: usize,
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
        let rows = self.picks.as_ref().map_or(self.tile.tokens.clone(), |picks| picks.reach());
        rows.start / self.tile.view.shape[2]..rows.end.div_ceil(self.tile.view.shape[2])
    }

    /// How far the part reaches in a sequence that has its first `tokens`, and goes on.
    pub fn reached_by(&self, tokens: usize) -> usize {
        let (entries, all) = (tokens / self.tokens_per_entry, &self.tile.tokens);
        self.picks.as_ref().map_or(entries.clamp(all.start, all.end), |picks| picks.before(entries))
    }
}

/// What two ranks pass between them, as one of the two sees it.
#[derive(Clone, Debug)]
pub(crate) struct Passage {
    pub stretch: Stretch,
    pub own: Seat,
    pub other: Seat,
}

impl Passage {
    /// The group's entries that pass, and their picks unless they are consecutive on both sides.
    fn of(&self, group: &GroupLayout) -> Result<(Range<usize>, Option<Arc<Picks>>)> {
        let kept = group.kept(&self.stretch);
        let shares = [group.share(self.own)?, group.share(self.other)?];
        if shares == [Share::ALL; 2] && group.capacity.is_none() {
            return Ok((kept, None));
        }
        let picks = Picks::new(kept, shares, group.capacity)?;
        Ok((0..picks.len(), Some(Arc::new(picks))))
    }
}

/// Lists the parts of `wants`, which may come from a peer. `spend` is told of each pattern's memory.
pub(crate) fn parts(
    layout: &Layout,
    wants: &[Want],
    passage: &Passage,
    mut spend: impl FnMut(usize) -> Result<()>,
) -> Result<Vec<Part>> {
    let mut parts = Vec::new();
    let mut of_groups = vec![None; layout.groups.len()];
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
        let (entries, picks) = match &mut of_groups[table] {
            Some(known) => known,
            unknown => {
                let (entries, picks) = passage.of(group)?;
                picks.iter().try_for_each(|picks| spend(picks.bytes()))?;
                unknown.insert((entries, picks))
            }
        };
        if Range::is_empty(entries) {
            continue;
        }
        let heads = (heads.start - held.start) as usize..(heads.end - held.start) as usize;
        for &(view, region) in &layout.layers[layer].planes {
            let tokens = match group.spec.kind {
                Kind::Opaque { .. } => rows(&view, &want.pages)?,
                _ => entries.clone(),
            };
            if picks.is_some() {
                picks::check_relocatable(&view, want.layer)?;
            }
            // One token of a part has to fit any slot.
            let step = limits::SMALLEST_SLOT_BYTES / (view.shape[3] * view.element);
            parts.extend(heads.clone().step_by(step).map(|head| {
                let heads = head..heads.end.min(head + step);
                let tile = Tile { view, table, heads, tokens: tokens.clone(), offset: 0 };
                let (streams, tokens_per_entry) =
                    (group.spec.kind == Kind::Full, group.tokens_per_entry());
                Part { layer, region, streams, tile, picks: picks.clone(), tokens_per_entry }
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

/// Points the `tiles` of `spans` at their rows in `blocks`, and returns the tables to copy them through.
pub(crate) fn locate(
    parts: &[Part],
    spans: &[Span],
    tiles: &mut [Tile],
    blocks: &Arc<Blocks>,
) -> Arc<Blocks> {
    if spans.iter().all(|span| parts[span.part].picks.is_none()) {
        return blocks.clone();
    }
    let tables = spans.iter().zip(tiles).enumerate().map(|(index, (span, tile))| {
        let rows = match &parts[span.part].picks {
            Some(picks) => picks.rows(span.tokens.clone()),
            None => vec![span.tokens.clone()],
        };
        let table = &blocks.0[std::mem::replace(&mut tile.table, index)];
        picks::relocate(tile, &rows, table)
    });
    Arc::new(Blocks(tables.collect()))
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
