//! A checked description of a pool.

use std::ops::Range;

use super::context::Seat;
use super::group::GroupLayout;
use super::overlap::{self, Overlay};
use super::spec::{Kind, Shard};
use super::{Context, Group, Plane, PoolOptions, Region};
use crate::copy::View;
use crate::error::{ErrorKind, Result, ensure};
use crate::limits;
use crate::storage::MemoryDescriptor;

/// A pool whose planes lie inside their memory, and apart from the others of their group. It keeps
/// that memory allocated.
#[derive(Debug)]
pub struct Layout {
    pub shard: Shard,
    pub context: Context,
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
pub(crate) struct Layer {
    pub group: usize,
    /// Each plane, and the index of its region.
    pub planes: Vec<(View, usize)>,
}

impl Layout {
    /// Checks the planes of each layer against one another and against `options`.
    pub fn new(planes: Vec<Vec<Plane>>, options: &PoolOptions) -> Result<Self> {
        let shard = shard(options, planes.len())?;
        let device = check_planes(&planes)?;
        let groups = options.groups.clone().unwrap_or_else(|| vec![Group::new(0..planes.len())]);
        let membership = membership(&groups, planes.len())?;
        let groups: Vec<_> = groups
            .into_iter()
            .map(|group| GroupLayout::new(group, &planes, options, &shard))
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
            context: options.context,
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

    /// This rank, with a sequence of `tokens`.
    pub(crate) fn seat(&self, tokens: usize) -> Seat {
        Seat { context: self.context, rank: self.shard.tp_rank, tokens }
    }

    pub(crate) fn used_groups(&self) -> impl Iterator<Item = (usize, &GroupLayout)> {
        self.groups.iter().enumerate().filter(|(_, group)| !group.layers.is_empty())
    }
}

/// Numbers the tensor- and context-parallel ranks together.
fn shard(options: &PoolOptions, layers: usize) -> Result<Shard> {
    let PoolOptions { tp_rank, tp_size, first_layer, cp_rank, context, .. } = *options;
    let end = first_layer.saturating_add(u32::try_from(layers).unwrap_or(u32::MAX));
    let total_layers = options.total_layers.unwrap_or(end);
    let shard = Shard { tp_rank, tp_size, layers: first_layer..end, total_layers };
    shard.check()?;
    let Context { size, interleave } = context;
    ensure!(
        cp_rank < size && size <= limits::TP_SIZE / tp_size && interleave != Some(0),
        InvalidLayout,
        "cp_rank {cp_rank} of cp_size {size}: the rank must be below the size, tp_size times the \
         size at most {}, and an interleave at least 1 token",
        limits::TP_SIZE
    );
    Ok(Shard { tp_rank: tp_rank * size + cp_rank, tp_size: tp_size * size, ..shard })
}

impl Region {
    fn is(&self, other: &Self) -> bool {
        std::sync::Arc::ptr_eq(&self.owner, &other.owner)
            && (self.addr, self.len) == (other.addr, other.len)
    }
}

/// Dense pages as equal rows of bytes, which then move like tokens, however large a page is.
fn as_rows(view: &View) -> View {
    let page = view.page_bytes();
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
