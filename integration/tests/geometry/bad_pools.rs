//! Descriptions that are not a KV cache are refused when the pool is registered.

use std::sync::Arc;

use kvferry::DType::{self, BF16, F16};
use kvferry::ErrorKind::InvalidLayout;
use kvferry::{Group, HostStorage, Plane, PoolOptions, Region};
use kvferry_core::engine::Layout;

use crate::scene::assert_names;

const SHAPE: [usize; 4] = [8, 2, 4, 8];
const BYTES: usize = 8 * 2 * 4 * 8 * 2;

/// Room for four planes of `SHAPE`.
fn memory() -> Region {
    Region::new(Arc::new(HostStorage::new(4 * BYTES).unwrap()))
}

fn plane(shape: [usize; 4]) -> Plane {
    memory().plane(0, BF16, shape).unwrap()
}

fn two_layers() -> Vec<Vec<Plane>> {
    vec![vec![plane(SHAPE), plane(SHAPE)], vec![plane(SHAPE), plane(SHAPE)]]
}

#[track_caller]
fn assert_refused(layers: Vec<Vec<Plane>>, options: PoolOptions, words: &str) {
    assert_names(Layout::new(layers, &options), InvalidLayout, words);
}

#[test]
fn a_plane_that_runs_outside_its_memory_is_refused() {
    let memory = memory();
    memory.plane(3 * BYTES, BF16, SHAPE).unwrap();
    for outside in [
        memory.plane(3 * BYTES + 1, BF16, SHAPE),
        memory.plane(usize::MAX, BF16, SHAPE),
        memory.plane(0, BF16, [1 << 31; 4]),
        memory.strided_plane(0, BF16, SHAPE, [BYTES, 32, 8, 1]),
        memory.strided_plane(0, BF16, SHAPE, [64, 32, 8, 1 << 63]),
        memory.strided_plane(BYTES, BF16, SHAPE, [-64_isize as usize, 32, 8, 1]),
    ] {
        assert_names(outside, InvalidLayout, "runs outside its memory");
    }
}

#[test]
fn an_empty_axis_or_element_is_refused() {
    assert_names(memory().plane(0, BF16, [8, 0, 4, 8]), InvalidLayout, "empty");
    for size in [0, 17] {
        let plane = memory().plane(0, DType::Other { code: 0, size }, [1; 4]);
        assert_names(plane, InvalidLayout, "use 1 to 16");
    }
}

#[test]
fn strides_that_would_write_a_byte_twice_are_refused() {
    let memory = memory();
    for strides in [[0, 32, 8, 1], [64, 32, 7, 1], [63, 32, 8, 1], [64, 32, 8, 0]] {
        let plane = memory.strided_plane(0, BF16, SHAPE, strides).unwrap();
        assert_refused(vec![vec![plane]], PoolOptions::default(), "overlaps itself");
    }
    let at = |offset| memory.plane(offset, BF16, SHAPE).unwrap();
    assert_refused(vec![vec![at(0), at(BYTES - 1)]], PoolOptions::default(), "a byte twice");
    assert_refused(vec![vec![at(0)], vec![at(0)]], PoolOptions::default(), "a byte twice");
    let apart = PoolOptions::default().groups([Group::new([0]), Group::new([1])]);
    Layout::new(vec![vec![at(0)], vec![at(0)]], &apart).unwrap();
}

#[test]
fn a_tensor_parallel_size_that_does_not_fit_the_heads_is_refused() {
    let of = |tp_size| PoolOptions::default().tp_size(tp_size);
    assert_refused(two_layers(), of(4).kv_heads(6), "size of 4 does not fit 6 KV heads");
    assert_refused(two_layers(), of(2).kv_heads(8), "holds 2 heads");
    assert_refused(two_layers(), of(1).kv_heads(0), "does not fit 0 KV heads");
    assert_refused(two_layers(), of(2).tp_rank(2), "tp_rank 2 of tp_size 2");
    assert_refused(two_layers(), of(0), "tp_size 0");
    assert_refused(vec![vec![plane([8, 1, 4, 8])]], of(2), "give kv_heads");
}

#[test]
fn layers_outside_the_model_are_refused() {
    let stage = |first| PoolOptions::default().first_layer(first);
    assert_refused(two_layers(), stage(3).total_layers(4), "layers 3..5 of 4");
    assert_refused(two_layers(), stage(u32::MAX), "inside a model");
    assert_refused(Vec::new(), stage(0), "at least one layer");
    assert_refused(vec![Vec::new()], stage(0), "0 planes");
}

#[test]
fn layers_of_one_group_that_differ_are_refused() {
    let other_type = memory().plane(0, F16, SHAPE).unwrap();
    for other in [plane([8, 2, 4, 4]), plane([7, 2, 4, 8]), other_type] {
        let layers = vec![vec![plane(SHAPE)], vec![other]];
        assert_refused(layers, PoolOptions::default(), "a group of their own");
    }
    let uneven = vec![vec![plane(SHAPE), plane([8, 2, 2, 8])]];
    assert_refused(uneven, PoolOptions::default(), "differ in blocks, heads or tokens");
}

#[test]
fn groups_that_do_not_divide_the_layers_are_refused() {
    let both = || Group::new(0..2);
    for (groups, words) in [
        (vec![Group::new([0])], "layer 1 is in no group"),
        (vec![both(), Group::new([1])], "listed twice"),
        (vec![Group::new(0..3)], "names layer 2"),
        (vec![both().window(0)], "window of 0"),
        (vec![both().window(4).opaque("state")], "no window"),
        (vec![both().opaque("x".repeat(257))], "tag of at most 256"),
    ] {
        assert_refused(two_layers(), PoolOptions::default().groups(groups), words);
    }
}

#[test]
fn opaque_pages_with_gaps_are_refused() {
    let gapped = memory().strided_plane(0, BF16, SHAPE, [128, 64, 16, 1]).unwrap();
    let options = PoolOptions::default().groups([Group::new([0]).opaque("state")]);
    assert_refused(vec![vec![gapped]], options, "have gaps");
}
