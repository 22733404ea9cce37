//! A drawn pool: one rank's share of a model, how it lies in memory, and where a sequence lies in it.

use std::ops::Range;

use fastrand::Rng;
use kvferry::{Blocks, Group, PoolOptions};

use crate::model::{Keeps, Kind, Model, Seat, one_in, pick};

/// The axes of a group's memory. Every layout is some order of them.
const LAYER: usize = 0;
const PLANE: usize = 1;
const BLOCK: usize = 2;
const HEAD: usize = 3;
const TOKEN: usize = 4;
const DIM: usize = 5;

pub const LAYOUTS: [(&str, [usize; 6]); 6] = [
    ("head-major", [LAYER, PLANE, BLOCK, HEAD, TOKEN, DIM]),
    ("token-major", [LAYER, PLANE, BLOCK, TOKEN, HEAD, DIM]),
    ("transposed", [LAYER, PLANE, BLOCK, HEAD, DIM, TOKEN]),
    ("cross-layer", [BLOCK, HEAD, LAYER, PLANE, TOKEN, DIM]),
    ("K and V in one block", [LAYER, BLOCK, PLANE, TOKEN, HEAD, DIM]),
    ("K and V in one row", [LAYER, BLOCK, HEAD, TOKEN, PLANE, DIM]),
];

/// A multiple of every element size that is drawn.
const ANY_ELEMENT: usize = 48;

#[derive(Debug)]
pub struct Rank {
    pub seat: Seat,
    /// What it offers, or pulls.
    pub tokens: Range<usize>,
    /// The model's layers that it holds.
    pub layers: Range<usize>,
    pub groups: Vec<CacheGroup>,
    /// The planes of each of its layers.
    pub planes: Vec<Vec<Strided>>,
    /// The length of each allocation.
    pub regions: Vec<usize>,
    /// Whether its groups lie over the same memory, and share out its blocks.
    pub overlaid: bool,
}

#[derive(Debug)]
pub struct CacheGroup {
    pub kind: usize,
    /// Counted from the rank's first layer.
    pub layers: Vec<usize>,
    /// The length of the planes' token axis.
    pub block_tokens: usize,
    /// The length of a circular buffer.
    pub capacity: usize,
    pub layout: &'static str,
    pub table: Vec<Option<u32>>,
}

/// `offset` is in bytes and `strides` in elements, as the library takes them.
#[derive(Clone, Debug)]
pub struct Strided {
    pub region: usize,
    pub offset: usize,
    pub shape: [usize; 4],
    pub strides: [usize; 4],
}

/// What a rank's tables must name.
pub struct Need {
    /// The table reaches the end of these tokens, and may have holes before their start.
    pub tokens: Range<usize>,
    /// The length at which windows are taken.
    pub window_end: usize,
    /// Whether it has all of the opaque pages, or only some.
    pub all_pages: bool,
}

impl Rank {
    pub fn draw(
        rng: &mut Rng,
        model: &Model,
        seat: Seat,
        layers: Range<usize>,
        need: &Need,
    ) -> Self {
        let groups = draw_groups(rng, model, seat, &layers, need);
        let (planes, overlaid) = (vec![Vec::new(); layers.len()], groups.len() > 1 && rng.bool());
        let tokens = need.tokens.clone();
        let mut rank = Self { seat, tokens, layers, groups, planes, regions: Vec::new(), overlaid };
        rank.place(rng, model);
        rank
    }

    /// Shuffles the blocks, and lays the groups out.
    fn place(&mut self, rng: &mut Rng, model: &Model) {
        let mut blocks = vec![0; self.groups.len()];
        let sharing = if self.overlaid { self.groups.len() } else { 1 };
        for (groups, blocks) in self.groups.chunks_mut(sharing).zip(blocks.chunks_mut(sharing)) {
            let entries = groups.iter_mut().flat_map(|group| group.table.iter_mut().flatten());
            let entries: Vec<_> = entries.collect();
            let mut ids: Vec<_> = (0..entries.len() as u32 + rng.u32(1..3)).collect();
            if !one_in(rng, 5) {
                rng.shuffle(&mut ids);
            }
            blocks.fill(ids.len());
            entries.into_iter().zip(ids).for_each(|(entry, id)| *entry = id);
        }

        let margin = pick(rng, &[0, 64, 64, 1, 6]);
        let mut largest_block = 0;
        for (index, &blocks) in blocks.iter().enumerate() {
            if self.groups[index].layers.is_empty() {
                continue;
            }
            let known = !self.regions.is_empty() && (self.overlaid || rng.bool());
            if !known {
                self.regions.push(margin);
            }
            let region = self.regions.len() - 1;
            let bytes = self.lay_out(rng, model, index, blocks, (region, self.regions[region]));
            match self.overlaid {
                true => largest_block = largest_block.max(bytes / blocks),
                false => self.regions[region] += bytes + margin,
            }
        }
        if self.overlaid {
            let block = largest_block.next_multiple_of(ANY_ELEMENT);
            self.regions[0] += block * blocks[0] + margin;
            for (layer, planes) in self.layers.clone().zip(&mut self.planes) {
                let stride = block / model.kind(layer).dtype.size();
                planes.iter_mut().for_each(|plane| plane.strides[0] = stride);
            }
        }
    }

    /// Gives a group's layers their planes, and returns the bytes that they span.
    fn lay_out(
        &mut self,
        rng: &mut Rng,
        model: &Model,
        group: usize,
        blocks: usize,
        (region, start): (usize, usize),
    ) -> usize {
        let group = &mut self.groups[group];
        let kind = &model.kinds[group.kind];
        let (name, mut order) = pick(rng, &LAYOUTS);
        group.layout = name;
        if one_in(rng, 4) {
            rng.shuffle(&mut order);
            group.layout = "shuffled";
        }
        // An opaque page is dense, and overlaid groups keep each block together.
        order.sort_by_key(|&axis| {
            (kind.is_opaque() && axis >= HEAD, !(self.overlaid && axis == BLOCK))
        });

        let widest = *kind.dims.iter().max().unwrap();
        let [heads, tokens, dim] = match kind.keeps {
            Keeps::Pages { rows, .. } => [1, 1, 2 * rows * widest],
            _ => [kind.heads(self.seat).len(), group.block_tokens, widest],
        };
        let extents = [group.layers.len(), kind.dims.len(), blocks, heads, tokens, dim];
        let (mut strides, mut reach, padded) = ([0; 6], 1, one_in(rng, 4));
        for &axis in order.iter().rev() {
            strides[axis] = reach + if padded { pick(rng, &[0, 0, 1, 3]) } else { 0 };
            reach = strides[axis] * extents[axis];
        }

        let size = kind.dtype.size();
        for (index, &layer) in group.layers.iter().enumerate() {
            let planes = kind.dims.iter().enumerate().map(|(plane, &dim)| {
                let (page, within) = match kind.keeps {
                    Keeps::Pages { rows, transposed: false, .. } => {
                        ([2, rows, dim], [rows * dim, dim, 1])
                    }
                    Keeps::Pages { rows, .. } => ([2, rows, dim], [1, 2, 2 * rows]),
                    _ => ([heads, tokens, dim], [strides[HEAD], strides[TOKEN], strides[DIM]]),
                };
                Strided {
                    region,
                    offset: start + (index * strides[LAYER] + plane * strides[PLANE]) * size,
                    shape: [blocks, page[0], page[1], page[2]],
                    strides: [strides[BLOCK], within[0], within[1], within[2]],
                }
            });
            self.planes[layer] = planes.collect();
        }
        reach * size
    }

    pub fn group_of(&self, layer: usize) -> &CacheGroup {
        self.groups.iter().find(|group| group.layers.contains(&layer)).unwrap()
    }

    pub fn blocks(&self) -> Blocks {
        Blocks::groups(self.groups.iter().map(|group| group.table.clone()))
    }

    pub fn options(&self, model: &Model) -> PoolOptions {
        let Seat { tp_rank, tp_size, cp_rank, cp_size, interleave } = self.seat;
        let (all, cp_rank, cp_size) = (PoolOptions::default(), cp_rank as u32, cp_size as u32);
        let options = match interleave {
            Some(tokens) => all.cp_interleaved(cp_rank, cp_size, tokens as u32),
            None => all.cp_split(cp_rank, cp_size),
        };
        let options = options
            .kv_heads(model.kinds[0].kv_heads as u32)
            .tp_rank(tp_rank as u32)
            .tp_size(tp_size as u32)
            .first_layer(self.layers.start as u32)
            .total_layers(model.layers.len() as u32);
        let Kind { keeps, per_entry, replicated, cp_divides, .. } = &model.kinds[0];
        let is_plain =
            (keeps, per_entry, replicated, cp_divides) == (&Keeps::All, &1, &false, &None);
        if self.groups.len() == 1 && is_plain {
            return options;
        }
        options.groups(self.groups.iter().map(|CacheGroup { kind, layers, capacity, .. }| {
            let Kind { kv_heads, keeps, per_entry, replicated, cp_divides, .. } =
                &model.kinds[*kind];
            let group = Group::new(layers.clone()).kv_heads(*kv_heads as u32);
            let group = group.tokens_per_entry(*per_entry as u32).replicated(*replicated);
            let group = cp_divides.iter().copied().fold(group, Group::cp_divides);
            match keeps {
                Keeps::All => group,
                Keeps::Window(window) => group.window(*window as u32),
                Keeps::Circular(window) => group.circular(*capacity as u32).window(*window as u32),
                Keeps::State(_) => group.state(true),
                Keeps::Pages { .. } => group.opaque(format!("state {kind}")),
            }
        }))
    }
}

/// A group or two for each kind, in any order, with tables whose blocks are still to be chosen.
fn draw_groups(
    rng: &mut Rng,
    model: &Model,
    seat: Seat,
    layers: &Range<usize>,
    need: &Need,
) -> Vec<CacheGroup> {
    let mut groups = Vec::new();
    for (index, kind) in model.kinds.iter().enumerate() {
        let own = (0..layers.len()).filter(|layer| model.layers[layers.start + layer] == index);
        let split = one_in(rng, 6);
        let (some, rest): (Vec<_>, Vec<_>) = own.partition(|_| split && rng.bool());
        for layers in [rest, some].into_iter().take(1 + usize::from(split)) {
            let longest = if kind.dims[0] > 128 { 3 } else { 128 };
            let block_tokens = pick(rng, &[1, 2, 3, 4, 5, 8, 16, 16, 16, 32, 128]).min(longest);
            let (block_tokens, capacity) = match kind.keeps {
                Keeps::State(rows) => (rows, rows),
                Keeps::Circular(window) => (block_tokens, window + pick(rng, &[0, 0, 1, 5])),
                _ => (block_tokens, 0),
            };
            let table = match kind.keeps {
                Keeps::State(_) | Keeps::Circular(_) => {
                    vec![Some(0); capacity.div_ceil(block_tokens)]
                }
                _ => draw_table(rng, kind, seat, block_tokens, need),
            };
            groups.push(CacheGroup {
                kind: index,
                layers,
                block_tokens,
                capacity,
                layout: "",
                table,
            });
        }
    }
    rng.shuffle(&mut groups);
    groups
}

fn draw_table(
    rng: &mut Rng,
    kind: &Kind,
    seat: Seat,
    block_tokens: usize,
    need: &Need,
) -> Vec<Option<u32>> {
    let spare = rng.usize(..2);
    if let Keeps::Pages { entries, .. } = &kind.keeps {
        let mut held = entries.clone();
        if !need.all_pages {
            held.start = rng.usize(held.clone());
            held.end = rng.usize(held.clone()) + 1;
        }
        return (0..held.end + spare).map(|entry| held.contains(&entry).then_some(0)).collect();
    }
    let first = need.tokens.start.max(kind.first_kept(need.window_end)) / kind.per_entry;
    let held = || kind.entries(seat, need.tokens.end);
    let holes =
        if rng.bool() { held().filter(|&entry| entry < first).count() / block_tokens } else { 0 };
    let entries = held().count().div_ceil(block_tokens) + spare;
    (0..entries).map(|entry| (entry >= holes).then_some(0)).collect()
}
