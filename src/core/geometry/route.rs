//! Which source pool sends each head of each layer to a pulling pool.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::layout::Layout;
use super::spec::{Kind, Shard};
use super::{Blocks, Sharding};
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

/// What to take from each of `sources`, in layer order. A source that is not needed gets nothing.
pub(crate) fn route(
    layout: &Layout,
    blocks: &Blocks,
    sources: &[&Shard],
) -> Result<Vec<Vec<Want>>> {
    let own = &layout.shard;
    for source in sources {
        ensure!(
            source.total_layers == own.total_layers,
            PoolMismatch,
            "a ticket is for a model of {} layers and this pool for one of {}; both workers must run \
             the same model, and each pipeline stage must give total_layers",
            source.total_layers,
            own.total_layers
        );
    }
    let pages: Vec<_> = (0..layout.groups.len())
        .map(|group| match layout.groups[group].spec.kind {
            Kind::Opaque { .. } => blocks.extent(group),
            _ => 0..0,
        })
        .collect();

    let mut wants = vec![Vec::new(); sources.len()];
    for (layer, index) in own.layers.clone().zip(layout.layers.iter().map(|layer| layer.group)) {
        let group = &layout.groups[index];
        let ranks = ranks_of(layer, sources)?;
        let tp_size = ranks.len() as u32;
        ensure!(
            !matches!(group.spec.kind, Kind::Opaque { .. }) || tp_size == own.tp_size,
            PoolMismatch,
            "layer {layer} is opaque, so it cannot go from tensor-parallel size {tp_size} to {}",
            own.tp_size
        );
        let theirs = Sharding::new(group.spec.kv_heads, tp_size)
            .map_err(|cause| ErrorKind::PoolMismatch.because(format!("in the tickets, {cause}")))?;
        let ours = Sharding::new(group.spec.kv_heads, own.tp_size)?;

        let mut head = group.heads.start;
        while head < group.heads.end {
            let holders = theirs.holders(head);
            let heads = head..theirs.heads(holders.start).end.min(group.heads.end);
            let replicas: Vec<_> =
                holders.clone().filter_map(|rank| ranks[rank as usize]).collect();
            ensure!(
                !replicas.is_empty(),
                Uncovered,
                "no ticket covers KV heads {heads:?} of layer {layer}: pass the ticket of prefill \
                 rank {} of {tp_size} too",
                holders.start
            );
            head = heads.end;
            let source = share(&replicas, own.tp_rank % ours.replication, ours.replication, layer);
            wants[source].push(Want { layer, group: index, heads, pages: pages[index].clone() });
        }
    }
    Ok(wants)
}

/// For each tensor-parallel rank that holds `layer`, the index of its source if there is one.
fn ranks_of(layer: u32, sources: &[&Shard]) -> Result<Vec<Option<usize>>> {
    let mut ranks = Vec::new();
    for (index, source) in sources.iter().enumerate().filter(|(_, s)| s.layers.contains(&layer)) {
        if ranks.is_empty() {
            ranks.resize(source.tp_size as usize, None);
        }
        ensure!(
            ranks.len() == source.tp_size as usize
                && ranks[source.tp_rank as usize].replace(index).is_none(),
            InvalidTicket,
            "two tickets offer the same part of layer {layer}: pass the tickets of one prefill only"
        );
    }
    ensure!(
        !ranks.is_empty(),
        Uncovered,
        "no ticket covers layer {layer}: pass the tickets of every prefill rank and pipeline stage"
    );
    Ok(ranks)
}

/// Divides the sources that hold a head among the `readers` that need it. A reader with several
/// takes its layers from them in turn.
fn share(replicas: &[usize], reader: u32, readers: u32, layer: u32) -> usize {
    let bound = |reader: u32| reader as usize * replicas.len() / readers as usize;
    let (first, end) = (bound(reader), bound(reader + 1));
    replicas[first + layer as usize % (end - first).max(1)]
}
