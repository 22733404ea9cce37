//! Whether strided views share bytes.

use crate::copy::View;

/// Steps that one search may take. Nested strides, which real layouts have, need a few dozen; past
/// this the views count as overlapping, which refuses a pool and never corrupts one.
const SEARCH_BUDGET: u32 = 100_000;

/// Bytes from a view's first byte to just past its last.
pub(super) fn span(view: &View) -> usize {
    view.element + (0..4).map(|axis| view.strides[axis] * (view.shape[axis] - 1)).sum::<usize>()
}

/// One block of a view.
pub(super) fn page(view: &View, block: usize) -> View {
    let [_, heads, tokens, dim] = view.shape;
    View { addr: view.addr + block * view.strides[0], shape: [1, heads, tokens, dim], ..*view }
}

/// Whether each axis steps over everything that the finer ones reach, so that no two elements meet.
pub(super) fn is_nested(view: &View) -> bool {
    let mut axes = [0, 1, 2, 3];
    axes.sort_by_key(|&axis| view.strides[axis]);
    let mut reach = view.element;
    axes.into_iter().filter(|&axis| view.shape[axis] > 1).all(|axis| {
        let clear = view.strides[axis] >= reach;
        reach += view.strides[axis] * (view.shape[axis] - 1);
        clear
    })
}

/// Whether some byte belongs to both views.
pub(super) fn intersect(a: &View, b: &View) -> bool {
    let b_last = b.addr + span(b) - 1;
    if b_last < a.addr || a.addr + span(a) <= b.addr {
        return false;
    }
    // A shared byte is reached forwards from a's first byte and backwards from b's last, so the
    // steps taken in both add up to the distance between the two.
    let mut steps = [(1, a.element + b.element - 2); 9];
    for (step, (view, axis)) in steps.iter_mut().zip((0..4).flat_map(|axis| [(a, axis), (b, axis)]))
    {
        *step = (view.strides[axis], view.shape[axis] - 1);
    }
    steps.sort_unstable_by(|x, y| y.cmp(x));
    let merged: Vec<_> = steps
        .chunk_by(|x, y| x.0 == y.0)
        .map(|equal| (equal[0].0, equal.iter().map(|step| step.1).sum()))
        .filter(|&(stride, most)| stride > 0 && most > 0)
        .collect();
    reachable(&merged, b_last - a.addr, &mut { SEARCH_BUDGET })
}

/// Whether `distance` is a sum of the strides, largest first, each taken at most its count of times.
fn reachable(steps: &[(usize, usize)], distance: usize, budget: &mut u32) -> bool {
    let Some((&(stride, most), finer)) = steps.split_first() else {
        return distance == 0;
    };
    let reach: usize = finer.iter().map(|(stride, most)| stride * most).sum();
    (distance.saturating_sub(reach).div_ceil(stride)..=most.min(distance / stride)).any(|count| {
        *budget = budget.saturating_sub(1);
        *budget == 0 || reachable(finer, distance - count * stride, budget)
    })
}

/// Planes of two groups that lie over the same memory, so that a pull must keep their blocks apart.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Overlay {
    pub groups: [usize; 2],
    views: [View; 2],
}

impl Overlay {
    /// Only the distance between the views matters, so the overlays of most layers come out equal.
    pub fn new(groups: [usize; 2], views: [View; 2]) -> Self {
        let base = views[0].addr.min(views[1].addr);
        Self { groups, views: views.map(|view| View { addr: view.addr - base, ..view }) }
    }

    /// A block of each group that share bytes. `second` is sorted.
    pub fn collision(
        &self,
        mut first: impl Iterator<Item = u32>,
        second: &[u32],
    ) -> Option<[u32; 2]> {
        let [a, b] = &self.views;
        let b_page = span(&page(b, 0));
        first.find_map(|one| {
            let target = page(a, one as usize);
            let start = |other: u32| b.addr + other as usize * b.strides[0];
            let near = second.partition_point(|&other| start(other) + b_page <= target.addr);
            second[near..]
                .iter()
                .take_while(|&&other| start(other) < target.addr + span(&target))
                .find(|&&other| intersect(&target, &page(b, other as usize)))
                .map(|&other| [one, other])
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn bytes(view: &View) -> Vec<usize> {
        (0..4).fold((view.addr..view.addr + view.element).collect(), |bytes: Vec<_>, axis| {
            let offsets = (0..view.shape[axis]).map(|index| index * view.strides[axis]);
            offsets.flat_map(|offset| bytes.iter().map(move |byte| byte + offset)).collect()
        })
    }

    #[test]
    fn the_search_agrees_with_listing_every_byte() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut draw = || View {
            addr: rng.usize(..60),
            element: rng.usize(1..4),
            shape: std::array::from_fn(|_| rng.usize(1..3)),
            strides: std::array::from_fn(|_| rng.usize(..70)),
        };
        let (mut apart, mut nested) = (0, 0);
        for _ in 0..5000 {
            let (a, b) = (draw(), draw());
            let in_a: HashSet<_> = bytes(&a).into_iter().collect();
            let shared = bytes(&b).iter().any(|byte| in_a.contains(byte));
            assert_eq!(intersect(&a, &b), shared, "{a:?} {b:?}");
            assert!(!is_nested(&a) || in_a.len() == bytes(&a).len(), "{a:?}");
            apart += usize::from(!shared);
            nested += usize::from(is_nested(&a));
        }
        assert!((500..4500).contains(&apart) && (500..4900).contains(&nested));
    }
}
