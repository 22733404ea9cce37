//! A checked description of a pool.

use std::ops::Range;

use super::overlap::{self, Overlay};
use super::spec::{Kind, PlaneSpec, Shard, Spec};
use super::{Group, Plane, PoolOptions, Region, Sharding};
use crate::copy::View;
use crate::error::{ErrorKind, Result, ensure};
use crate::limits;
use crate::storage::MemoryDescriptor;

/// A pool whose planes lie inside their memory, and apart from the others of their group. It keeps
/// that memory allocated.
#[derive(Debug)]
pub struct Layout {
    pub shard: Shard,
    pub device: Option<u32>,
    /// Whether the pool has opted in to the direct path.
    pub direct: bool,
    pub(crate) groups: Vec<GroupLayout>,
    pub(crate) layers: Vec<Layer>,
    /// The distinct pieces of memory that the planes point into.
    pub(crate) regions: Vec<Region>,
    /// A layer that a pull could not write.
    pub(crate) read_only: Option<usize>,
    pub(super) overlays: Vec<Overlay>,
}

#[derive(Debug)]
pub(crate) struct GroupLayout {
    pub spec: Spec,
    /// The model's heads that this pool holds.
    pub heads: Range<u32>,
    /// The pool's indices of the group's layers. A pipeline stage may have none.
    pub layers: Vec<usize>,
    pub blocks: usize,
    pub block_tokens: usize,
}

#[derive(Debug)]
pub(crate) struct Layer {
    pub group: usize,
    /// Each plane, and the index of its region.
    pub planes: Vec<(View, usize)>,
}

impl Layout {
    /// Checks the planes of each layer against one another and against `options`.
    pub fn new(planes: Vec<Vec<Plane>>, options: &PoolOptions) -> Result<Self> {
        let count = u32::try_from(planes.len()).unwrap_or(u32::MAX);
        let end = options.first_layer.saturating_add(count);
        let shard = Shard {
            tp_rank: options.tp_rank,
            tp_size: options.tp_size,
            layers: options.first_layer..end,
            total_layers: options.total_layers.unwrap_or(end),
        };
        shard.check()?;
        let device = check_planes(&planes)?;
        let groups = options.groups.clone().unwrap_or_else(|| vec![Group::new(0..planes.len())]);
        let membership = membership(&groups, planes.len())?;
        let groups: Vec<_> = groups
            .into_iter()
            .map(|group| GroupLayout::new(group, &planes, options))
            .collect::<Result<_>>()?;
        let overlays = overlays(&planes, &membership)?;
        let read_only =
            planes.iter().position(|layer| layer.iter().any(|plane| !plane.region.writable));

        let mut regions: Vec<Region> = Vec::new();
        let mut layers = Vec::new();
        for (planes, group) in planes.into_iter().zip(membership) {
            let opaque = matches!(groups[group].spec.kind, Kind::Opaque { .. });
            let planes = planes.into_iter().map(|Plane { region, view, .. }| {
                let known = regions.iter().position(|other| other.is(&region));
                let index = known.unwrap_or_else(|| {
                    regions.push(region);
                    regions.len() - 1
                });
                (if opaque { as_rows(&view) } else { view }, index)
            });
            layers.push(Layer { group, planes: planes.collect() });
        }
        Ok(Self {
            shard,
            device,
            direct: options.direct,
            groups,
            layers,
            regions,
            read_only,
            overlays,
        })
    }

    /// Each plane's layer, and the addresses from its first byte to its last.
    pub fn extents(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        let extent = |View { addr, element, shape, strides }: View| {
            let last: usize = (0..4).map(|axis| (shape[axis] - 1) * strides[axis]).sum();
            addr..addr + last + element
        };
        self.layers.iter().enumerate().flat_map(move |(index, layer)| {
            layer.planes.iter().map(move |(view, _)| (index, extent(*view)))
        })
    }

    /// The size of each region, and its owner if the region is the whole of a `S`.
    pub fn storages<S: MemoryDescriptor + 'static>(
        &self,
    ) -> impl Iterator<Item = (usize, Option<&S>)> {
        self.regions.iter().map(|region| {
            let whole =
                |storage: &&S| (storage.addr(), storage.size()) == (region.addr, region.len);
            (region.len, region.owner.downcast_ref().filter(whole))
        })
    }

    /// Where the pool sits in its model.
    pub fn shard(&self) -> &Shard {
        &self.shard
    }
}

impl Region {
    fn is(&self, other: &Self) -> bool {
        std::sync::Arc::ptr_eq(&self.owner, &other.owner)
            && (self.addr, self.len) == (other.addr, other.len)
    }
}

impl GroupLayout {
    fn new(group: Group, planes: &[Vec<Plane>], options: &PoolOptions) -> Result<Self> {
        let Some(&first) = group.layers.first() else {
            let spec = Spec { kv_heads: 1, planes: Vec::new(), kind: Kind::Full };
            return Ok(Self { spec, heads: 0..1, layers: Vec::new(), blocks: 0, block_tokens: 1 });
        };
        let kind = kind(&group, first, &planes[first], options.tp_size)?;
        let form = |layer: usize| -> Vec<_> {
            planes[layer].iter().map(|plane| (plane.dtype, plane.view.shape)).collect()
        };
        for &layer in &group.layers {
            ensure!(
                form(layer) == form(first),
                InvalidLayout,
                "layer {layer} has planes {:?}, but layer {first} of the same group has {:?}; \
                 put layers of another shape or type in a group of their own",
                form(layer),
                form(first)
            );
            ensure!(
                self::kind(&group, layer, &planes[layer], options.tp_size)? == kind,
                InvalidLayout,
                "layer {layer}'s opaque pages have other strides than those of layer {first}"
            );
        }

        let [blocks, heads, block_tokens, _] = planes[first][0].view.shape;
        let opaque = matches!(kind, Kind::Opaque { .. });
        let compared = if opaque { 1 } else { 3 };
        ensure!(
            form(first).iter().all(|(_, shape)| shape[..compared] == form(first)[0].1[..compared]),
            InvalidLayout,
            "layer {first}'s planes {:?} differ in blocks, heads or tokens",
            form(first)
        );
        // An opaque page is one head of its own on each rank, so it can only go to the same rank.
        let (kv_heads, heads) = match opaque {
            true => (options.tp_size, 1),
            false => (kv_heads(&group, options, first, heads as u32)?, heads as u32),
        };
        let sharding = Sharding::new(kv_heads, options.tp_size)?;
        ensure!(
            sharding.heads_per_rank == heads,
            InvalidLayout,
            "layer {first} holds {heads} heads, but {kv_heads} KV heads over {} ranks give each {}; \
             planes are [blocks, heads, tokens, dim]",
            options.tp_size,
            sharding.heads_per_rank
        );
        let specs =
            form(first).into_iter().map(|(dtype, shape)| PlaneSpec { dtype, dim: shape[3] });
        Ok(Self {
            spec: Spec { kv_heads, planes: specs.collect(), kind },
            heads: sharding.heads(options.tp_rank),
            layers: group.layers,
            blocks,
            block_tokens,
        })
    }
}

fn kv_heads(group: &Group, options: &PoolOptions, layer: usize, held: u32) -> Result<u32> {
    let stated = group.kv_heads.or(options.kv_heads);
    ensure!(
        stated.is_some() || held > 1 || options.tp_size == 1,
        InvalidLayout,
        "layer {layer} holds one head on one of {} ranks, which may be its own or a replica: \
         give kv_heads (1 for MLA)",
        options.tp_size
    );
    Ok(stated.unwrap_or(held.saturating_mul(options.tp_size)))
}

fn kind(group: &Group, layer: usize, planes: &[Plane], tp_size: u32) -> Result<Kind> {
    let Some(tag) = &group.opaque else {
        for Plane { view, .. } in planes {
            let row = view.shape[3] * view.element;
            ensure!(
                row <= limits::SMALLEST_SLOT_BYTES,
                InvalidLayout,
                "layer {layer} has heads of {row} bytes, and the limit is {}; \
                 mark its group opaque if these are state pages",
                limits::SMALLEST_SLOT_BYTES
            );
        }
        ensure!(group.window != Some(0), InvalidLayout, "layer {layer} has a window of 0 tokens");
        return Ok(group.window.map_or(Kind::Full, Kind::Window));
    };
    ensure!(
        group.window.is_none() && tag.len() <= limits::OPAQUE_TAG_BYTES,
        InvalidLayout,
        "layer {layer}'s opaque group can have no window, and a tag of at most {} bytes",
        limits::OPAQUE_TAG_BYTES
    );
    let pages = planes.iter().map(|Plane { view, .. }| {
        let ([_, shape @ ..], [_, strides @ ..]) = (view.shape, view.strides);
        ensure!(
            overlap::span(&overlap::page(view, 0)) == page_bytes(view),
            InvalidLayout,
            "layer {layer}'s opaque pages have gaps; give each page as one dense plane"
        );
        Ok([shape, strides])
    });
    Ok(Kind::Opaque { tag: tag.clone(), tp_size, pages: pages.collect::<Result<_>>()? })
}

fn page_bytes(view: &View) -> usize {
    view.shape[1..].iter().product::<usize>() * view.element
}

/// Dense pages as equal rows of bytes, which then move like tokens, however large a page is.
fn as_rows(view: &View) -> View {
    let page = page_bytes(view);
    let row = (1..=page.min(limits::SMALLEST_SLOT_BYTES))
        .rev()
        .find(|&row| page.is_multiple_of(row))
        .unwrap_or(1);
    View {
        addr: view.addr,
        element: 1,
        shape: [view.shape[0], 1, page / row, row],
        strides: [view.strides[0], page, row, 1],
    }
}

/// Checks each plane on its own, and returns the device that they all lie on.
fn check_planes(layers: &[Vec<Plane>]) -> Result<Option<u32>> {
    let device = layers[0].first().and_then(|plane| plane.region.device);
    let place = |device: Option<u32>| device.map_or("the host".into(), |gpu| format!("GPU {gpu}"));
    for (layer, planes) in layers.iter().enumerate() {
        ensure!(
            (1..=limits::PLANES).contains(&planes.len()),
            InvalidLayout,
            "layer {layer} has {} planes; give 1 to {}",
            planes.len(),
            limits::PLANES
        );
        for Plane { region, view, .. } in planes {
            ensure!(
                region.device == device,
                InvalidLayout,
                "layer {layer} is on {} and layer 0 on {}; register a pool for each",
                place(region.device),
                place(device)
            );
            ensure!(
                overlap::is_nested(view),
                InvalidLayout,
                "layer {layer}: shape {:?} with byte strides {:?} overlaps itself, so a pull would \
                 write a byte twice",
                view.shape,
                view.strides
            );
        }
    }
    Ok(device)
}

/// The group of each layer.
fn membership(groups: &[Group], layers: usize) -> Result<Vec<usize>> {
    ensure!(
        groups.len() <= limits::GROUPS,
        InvalidLayout,
        "{} groups is past the limit of {}",
        groups.len(),
        limits::GROUPS
    );
    let mut found = vec![None; layers];
    for (index, group) in groups.iter().enumerate() {
        for &layer in &group.layers {
            ensure!(
                layer < layers,
                InvalidLayout,
                "group {index} names layer {layer}, but the pool has {layers}; \
                 count from the pool's first layer"
            );
            ensure!(
                found[layer].replace(index).is_none(),
                InvalidLayout,
                "layer {layer} is listed twice in the groups"
            );
        }
    }
    let missing = |layer| ErrorKind::InvalidLayout.because(format!("layer {layer} is in no group"));
    found
        .into_iter()
        .enumerate()
        .map(|(layer, group)| group.ok_or_else(|| missing(layer)))
        .collect()
}

/// Finds the planes that share memory, which only those of different groups may. Each pair is listed
/// both ways round.
fn overlays(layers: &[Vec<Plane>], membership: &[usize]) -> Result<Vec<Overlay>> {
    let views: Vec<_> = (0..layers.len())
        .flat_map(|layer| layers[layer].iter().map(move |plane| (layer, plane.view)))
        .collect();
    let mut overlays = Vec::new();
    for (index, (one, a)) in views.iter().enumerate() {
        for (other, b) in views[index + 1..].iter().filter(|(_, b)| overlap::intersect(a, b)) {
            let groups = [membership[*one], membership[*other]];
            ensure!(
                groups[0] != groups[1],
                InvalidLayout,
                "a plane of layer {one} overlaps one of layer {other}, so a pull would write a byte \
                 twice; only different groups may share memory"
            );
            let mirror = Overlay::new([groups[1], groups[0]], [*b, *a]);
            for overlay in [Overlay::new(groups, [*a, *b]), mirror] {
                if !overlays.contains(&overlay) {
                    overlays.push(overlay);
                }
            }
        }
    }
    Ok(overlays)
}
