//! Which source pool sends each head of each layer to a pulling pool.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::group::GroupLayout;
use super::layout::Layout;
use super::spec::{Kind, Shard};
use super::{Blocks, Context, CpDivides};
use crate::error::{ErrorKind, Result, ensure};

/// Some heads of one layer, both numbered as in the model.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Want {
    pub layer: u32,
    /// The layer's group in the pulling pool.
    pub group: usize,
    pub heads: Range<u32>,
    /// The table entries to move, if the layer is opaque.
    pub pages: Range<usize>,
}

/// A source pool, as its ticket describes it.
pub(crate) type Origin<'a> = (&'a Shard, Context);

/// What to take from each of `sources`, in layer order, for those of the pool's layers that are
/// `wanted`. A source that is not needed gets nothing.
pub(crate) fn route(
    layout: &Layout,
    blocks: &Blocks,
    sources: &[Origin<'_>],
    wanted: impl Fn(usize) -> bool,
) -> Result<Vec<Vec<Want>>> {
    let pages: Vec<_> = (0..layout.groups.len())
        .map(|group| match layout.groups[group].spec.kind {
            Kind::Opaque { .. } => blocks.extent(group),
            _ => 0..0,
        })
        .collect();
    let mut wants = vec![Vec::new(); sources.len()];
    for own in (0..layout.layers.len()).filter(|&own| wanted(own)) {
        let (layer, group) = (layout.shard.layers.start + own as u32, layout.layers[own].group);
        let stage = Stage::of(layer, sources)?;
        stage.divide(layout, &layout.groups[group], |source, heads| {
            wants[source].push(Want { layer, group, heads, pages: pages[group].clone() });
        })?;
    }
    Ok(wants)
}

/// The sources that hold one layer.
struct Stage {
    layer: u32,
    context: Context,
    /// For each rank, the index of its source if there is one.
    ranks: Vec<Option<usize>>,
}

impl Stage {
    fn of(layer: u32, sources: &[Origin<'_>]) -> Result<Self> {
        let holders = sources.iter().enumerate().filter(|(_, it)| it.0.layers.contains(&layer));
        let mut stage = None;
        for (index, &(source, context)) in holders {
            let Self { context: first, ranks, .. } = stage.get_or_insert_with(|| Self {
                layer,
                context,
                ranks: vec![None; source.tp_size as usize],
            });
            ensure!(
                (ranks.len(), *first) == (source.tp_size as usize, context)
                    && ranks[source.tp_rank as usize].replace(index).is_none(),
                InvalidTicket,
                "two tickets offer the same part of layer {layer}, so their offers overlap: pass the \
                 tickets of one prefill only, or of offers that start at different tokens"
            );
        }
        stage.ok_or_else(|| {
            ErrorKind::Uncovered.because(format!(
                "no ticket covers layer {layer}: pass the tickets of every prefill rank and pipeline \
                 stage"
            ))
        })
    }

    /// Calls `take` with each source that the pool needs, and the heads that it needs of it.
    fn divide(
        &self,
        Layout { shard: own, context, .. }: &Layout,
        GroupLayout { spec, form, heads: held, .. }: &GroupLayout,
        mut take: impl FnMut(usize, Range<u32>),
    ) -> Result<()> {
        let (layer, size) = (self.layer, self.ranks.len() as u32);
        if let Kind::Opaque { .. } = spec.kind {
            ensure!(
                (size, self.context) == (own.tp_size, *context),
                PoolMismatch,
                "layer {layer} is opaque, so it cannot go from tensor-parallel size {} to {}, nor \
                 between unlike context-parallel ranks",
                size / self.context.size,
                own.tp_size / context.size
            );
        }
        let theirs = form
            .sharding(spec.kv_heads, size, self.context)
            .map_err(|cause| ErrorKind::PoolMismatch.because(format!("in the tickets, {cause}")))?;
        let ours = form.sharding(spec.kv_heads, own.tp_size, *context)?;
        let [their_context, our_context] = match form.cp_divides {
            CpDivides::Tokens => [self.context, *context],
            _ => [Context::default(); 2],
        };
        let reader = own.tp_rank % ours.replication / our_context.size;
        let readers = ours.replication / our_context.size;
        let meets = |rank: &u32| their_context.meets(*rank, our_context, own.tp_rank);

        let mut head = held.start;
        while head < held.end {
            let holders = theirs.holders(head);
            let heads = head..theirs.heads(holders.start).end.min(held.end);
            head = heads.end;
            for first in holders.clone().take(their_context.size as usize).filter(meets) {
                let alike = (first..holders.end).step_by(their_context.size as usize);
                let replicas: Vec<_> = alike.filter_map(|rank| self.ranks[rank as usize]).collect();
                ensure!(
                    !replicas.is_empty(),
                    Uncovered,
                    "no ticket covers KV heads {heads:?} of layer {layer}: pass the ticket of \
                     prefill {} too",
                    self.name(first)
                );
                take(share(&replicas, reader, readers, layer), heads.clone());
            }
        }
        Ok(())
    }

    fn name(&self, rank: u32) -> String {
        let size = self.context.size;
        let name = format!("rank {} of {}", rank / size, self.ranks.len() as u32 / size);
        match size {
            1 => name,
            _ => format!("{name}, cp_rank {} of {size},", rank % size),
        }
    }
}

/// Divides the sources that hold a head among the `readers` that need it. A reader with several
/// takes its layers from them in turn.
fn share(replicas: &[usize], reader: u32, readers: u32, layer: u32) -> usize {
    let bound = |reader: u32| reader as usize * replicas.len() / readers as usize;
    let (first, end) = (bound(reader), bound(reader + 1));
    replicas[first + layer as usize % (end - first).max(1)]
}
