//! One cache group of a pool: its checked shape, and where it keeps a sequence's tokens.

use std::ops::Range;

use super::context::{Seat, Share};
use super::spec::{Form, Kind, PlaneSpec, Shard, Spec};
use super::{Context, CpDivides, Group, Plane, PoolOptions, Sharding, overlap};
use crate::error::{Result, ensure};
use crate::limits;

#[derive(Debug)]
pub(crate) struct GroupLayout {
    pub spec: Spec,
    pub form: Form,
    /// The model's heads that this pool holds.
    pub heads: Range<u32>,
    /// The pool's indices of the group's layers. A pipeline stage may have none.
    pub layers: Vec<usize>,
    pub blocks: usize,
    /// The length of the planes' token axis.
    pub block_rows: usize,
    /// The rows of a circular buffer.
    pub capacity: Option<usize>,
}

/// Some tokens of a sequence.
#[derive(Clone, Debug)]
pub(crate) struct Stretch {
    pub tokens: Range<usize>,
    /// The sequence's length, at which windows end.
    pub end: usize,
}

impl Stretch {
    /// Tokens that reach to the sequence's end.
    pub fn last(tokens: Range<usize>) -> Self {
        Self { end: tokens.end, tokens }
    }
}

impl GroupLayout {
    pub(super) fn new(
        group: Group,
        planes: &[Vec<Plane>],
        options: &PoolOptions,
        shard: &Shard,
    ) -> Result<Self> {
        let Some(&first) = group.layers.first() else {
            return Ok(Self {
                spec: Spec { kv_heads: 1, planes: Vec::new(), kind: Kind::Full },
                form: Form::default(),
                heads: 0..1,
                layers: Vec::new(),
                blocks: 0,
                block_rows: 1,
                capacity: None,
            });
        };
        let kind = kind(&group, first, &planes[first], shard.tp_size)?;
        let shapes = |layer: usize| -> Vec<_> {
            planes[layer].iter().map(|plane| (plane.dtype, plane.view.shape)).collect()
        };
        for &layer in &group.layers {
            ensure!(
                shapes(layer) == shapes(first),
                InvalidLayout,
                "layer {layer} has planes {:?}, but layer {first} of the same group has {:?}; \
                 put layers of another shape or type in a group of their own",
                shapes(layer),
                shapes(first)
            );
            ensure!(
                self::kind(&group, layer, &planes[layer], shard.tp_size)? == kind,
                InvalidLayout,
                "layer {layer}'s opaque pages have other strides than those of layer {first}"
            );
        }

        let [blocks, held, block_rows, _] = planes[first][0].view.shape;
        let opaque = matches!(kind, Kind::Opaque { .. });
        let compared = if opaque { 1 } else { 3 };
        let common = shapes(first)[0].1;
        ensure!(
            shapes(first).iter().all(|(_, shape)| shape[..compared] == common[..compared]),
            InvalidLayout,
            "layer {first}'s planes {:?} differ in blocks, heads or tokens",
            shapes(first)
        );
        // An opaque page is one head of its own on each rank, so it can only go to the same rank.
        let held = if opaque { 1 } else { held as u32 };
        let form = form(&group, &kind, first, held)?;
        let ranks = shard.tp_size / form.ranks_alike(options.context);
        let kv_heads = match (opaque, group.replicated) {
            (true, _) => ranks,
            (_, true) => held,
            _ => kv_heads(&group, options, (first, held), ranks)?,
        };
        let sharding = form.sharding(kv_heads, shard.tp_size, options.context)?;
        ensure!(
            sharding.heads_per_rank == held,
            InvalidLayout,
            "layer {first} holds {held} heads, but {kv_heads} KV heads over {ranks} ranks give each \
             {}; planes are [blocks, heads, tokens, dim]",
            sharding.heads_per_rank
        );
        let specs =
            shapes(first).into_iter().map(|(dtype, shape)| PlaneSpec { dtype, dim: shape[3] });
        let layout = Self {
            spec: Spec { kv_heads, planes: specs.collect(), kind },
            form,
            heads: sharding.heads(shard.tp_rank),
            layers: group.layers,
            blocks,
            block_rows,
            capacity: group.circular.map(|rows| rows as usize),
        };
        layout.share(Seat { context: options.context, rank: shard.tp_rank, tokens: 1 })?;
        Ok(layout)
    }

    /// Whether libraries of earlier versions lack this kind of cache.
    pub fn needs_version_3(&self) -> bool {
        let Form { tokens_per_entry, replicated, .. } = self.form;
        tokens_per_entry > 1 || replicated || self.moves_whole()
    }

    /// Whether a pull takes all of it even if it skips every token. To have a sequence's tokens is not
    /// to have its state.
    pub fn moves_whole(&self) -> bool {
        matches!(self.spec.kind, Kind::Circular(_) | Kind::State { .. })
    }

    pub fn tokens_per_entry(&self) -> usize {
        self.form.tokens_per_entry as usize
    }

    /// The entries of the sequence that the group keeps of these tokens. Opaque pages do not follow
    /// tokens.
    pub(super) fn kept(&self, Stretch { tokens, end }: &Stretch) -> Range<usize> {
        let start = match self.spec.kind {
            _ if *end == 0 || (tokens.is_empty() && !self.moves_whole()) => return 0..0,
            Kind::State { rows } => return 0..rows,
            Kind::Circular(window) => end.saturating_sub(window as usize),
            Kind::Window(window) => tokens.start.max(end.saturating_sub(window as usize)),
            Kind::Full | Kind::Opaque { .. } => tokens.start,
        };
        let per_entry = self.tokens_per_entry();
        if start < tokens.end { start / per_entry..tokens.end.div_ceil(per_entry) } else { 0..0 }
    }

    /// Which entries of this group the rank holds.
    pub(super) fn share(&self, seat: Seat) -> Result<Share> {
        match self.form.cp_divides {
            CpDivides::Tokens => seat.share(self.tokens_per_entry()),
            _ => Ok(Share::ALL),
        }
    }

    /// The places in the rank's block table that hold what the group keeps of these tokens, or `None`
    /// for opaque pages.
    pub fn places(&self, stretch: &Stretch, seat: Seat) -> Result<Option<Range<usize>>> {
        let (kept, share) = (self.kept(stretch), self.share(seat)?);
        let rows = match self.capacity {
            Some(capacity) if !kept.is_empty() => 0..capacity,
            _ => share.before(kept.start)..share.before(kept.end),
        };
        Ok(match self.spec.kind {
            Kind::Opaque { .. } => None,
            _ if rows.is_empty() => Some(0..0),
            _ => Some(rows.start / self.block_rows..rows.end.div_ceil(self.block_rows)),
        })
    }

    /// A transfer that started inside an entry would overwrite what it holds of earlier tokens.
    pub fn check_start(&self, what: &str, token: usize) -> Result<()> {
        let per_entry = self.tokens_per_entry();
        ensure!(
            token.is_multiple_of(per_entry),
            InvalidArgument,
            "{what} is {token}, which is inside an entry: layer {} keeps one entry for {per_entry} \
             tokens, and a part of an entry cannot be moved; give {}",
            self.layers[0],
            token / per_entry * per_entry
        );
        Ok(())
    }
}

impl Form {
    /// How many consecutive ranks hold the same heads for being context-parallel.
    fn ranks_alike(self, context: Context) -> u32 {
        if self.cp_divides == CpDivides::Heads { 1 } else { context.size }
    }

    /// How the heads lie on `ranks`, which counts the tensor- and context-parallel ones together.
    pub(super) fn sharding(self, kv_heads: u32, ranks: u32, context: Context) -> Result<Sharding> {
        let alike = if self.replicated { ranks } else { self.ranks_alike(context) };
        let sharding = Sharding::new(kv_heads, ranks / alike)?;
        Ok(Sharding { replication: sharding.replication * alike, ..sharding })
    }
}

fn kv_heads(
    group: &Group,
    options: &PoolOptions,
    (layer, held): (usize, u32),
    ranks: u32,
) -> Result<u32> {
    let stated = group.kv_heads.or(options.kv_heads);
    ensure!(
        stated.is_some() || held > 1 || ranks == 1,
        InvalidLayout,
        "layer {layer} holds one head on one of {ranks} ranks, which may be its own or a replica: \
         give kv_heads (1 for MLA)"
    );
    Ok(stated.unwrap_or(held.saturating_mul(ranks)))
}

fn form(group: &Group, kind: &Kind, layer: usize, held: u32) -> Result<Form> {
    let Group { tokens_per_entry, replicated, cp_divides, .. } = *group;
    let usual = Form::usual(kind);
    ensure!(
        tokens_per_entry == 1 || (tokens_per_entry > 1 && kind.follows_tokens()),
        InvalidLayout,
        "layer {layer} has tokens_per_entry {tokens_per_entry}; give 1 or more, and only 1 for a \
         state, a circular buffer or opaque pages"
    );
    let cp_divides = cp_divides.unwrap_or(usual.cp_divides);
    ensure!(
        cp_divides != CpDivides::Tokens || kind.follows_tokens(),
        InvalidLayout,
        "layer {layer} has no entry for each token, so context-parallel ranks cannot divide its \
         tokens; they may divide its heads, or nothing"
    );
    ensure!(
        !matches!(kind, Kind::Opaque { .. }) || (cp_divides == usual.cp_divides && !replicated),
        InvalidLayout,
        "layer {layer}'s opaque pages belong to one rank each, so its group can be neither \
         replicated nor given cp_divides"
    );
    // A single head is on every rank anyway.
    Ok(Form { tokens_per_entry, replicated: replicated && held > 1, cp_divides })
}

fn kind(group: &Group, layer: usize, planes: &[Plane], ranks: u32) -> Result<Kind> {
    let Some(tag) = &group.opaque else { return kind_with_heads(group, layer, planes) };
    ensure!(
        (group.window, group.circular, group.state) == (None, None, false)
            && tag.len() <= limits::OPAQUE_TAG_BYTES,
        InvalidLayout,
        "layer {layer}'s opaque group can have no window, be neither circular nor a state, and have \
         a tag of at most {} bytes",
        limits::OPAQUE_TAG_BYTES
    );
    let pages = planes.iter().map(|Plane { view, .. }| {
        let ([_, shape @ ..], [_, strides @ ..]) = (view.shape, view.strides);
        ensure!(
            overlap::span(&overlap::page(view, 0)) == view.page_bytes(),
            InvalidLayout,
            "layer {layer}'s opaque pages have gaps; give each page as one dense plane"
        );
        Ok([shape, strides])
    });
    Ok(Kind::Opaque { tag: tag.clone(), tp_size: ranks, pages: pages.collect::<Result<_>>()? })
}

fn kind_with_heads(group: &Group, layer: usize, planes: &[Plane]) -> Result<Kind> {
    for Plane { view, .. } in planes {
        let row = view.shape[3] * view.element;
        ensure!(
            row <= limits::SMALLEST_SLOT_BYTES,
            InvalidLayout,
            "layer {layer} has heads of {row} bytes, and the limit is {}; if this is a recurrent \
             state, give it more and shorter rows, or mark its group opaque",
            limits::SMALLEST_SLOT_BYTES
        );
    }
    ensure!(group.window != Some(0), InvalidLayout, "layer {layer} has a window of 0 tokens");
    if group.state {
        ensure!(
            (group.window, group.circular) == (None, None),
            InvalidLayout,
            "layer {layer} is a state, so it can have no window and cannot be circular"
        );
        return Ok(Kind::State { rows: planes[0].view.shape[2] });
    }
    let Some(capacity) = group.circular else {
        return Ok(group.window.map_or(Kind::Full, Kind::Window));
    };
    let window = group.window.unwrap_or(capacity);
    ensure!(
        (1..=capacity).contains(&window),
        InvalidLayout,
        "layer {layer}'s circular buffer of {capacity} tokens cannot hold a window of {window}; \
         give a length of at least 1, and at least the window"
    );
    Ok(Kind::Circular(window))
}
