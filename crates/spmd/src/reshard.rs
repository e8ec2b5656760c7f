//! Plans how an array gets from one sharding to another.
//!
//! Each step is the cheapest that makes progress. Slicing is free and shrinks what the later steps move. A permutation or
//! an all-to-all moves one part. An all-gather moves several, and comes last.

use crate::grid::{Axes, Axis, Grid, Split, shared_length, uses};

pub(crate) enum Step {
    /// Appends axes to a dimension: each device keeps some of what it has.
    Slice { dim: usize, axes: Axes },
    /// Removes the last axes of a dimension.
    Gather { dim: usize, axes: Axes },
    /// Moves the last axes of one dimension to the end of another.
    AllToAll { from: usize, to: usize, axes: Axes },
    /// Changes to a sharding whose parts have the same size.
    Permute(Split),
}

impl Step {
    pub(crate) fn apply(&self, split: &mut Split) {
        match self {
            Self::Slice { dim, axes } => split[*dim].extend_from_slice(axes),
            Self::Gather { dim, axes } => split[*dim].retain(|axis| !axes.contains(axis)),
            Self::AllToAll { from, to, axes } => {
                split[*from].retain(|axis| !axes.contains(axis));
                split[*to].extend_from_slice(axes);
            }
            Self::Permute(target) => split.clone_from(target),
        }
    }
}

/// Whether dividing the parts along `outer` further, by `inner`, gives the parts along both. Padding can prevent that:
/// 5 elements are 3 + 2 on two devices, but 2 + 2 + 1 + 0 on four.
pub(crate) fn nests(grid: &Grid, size: usize, outer: &[Axis], inner: &[Axis]) -> bool {
    outer.is_empty() || grid.part_size(size, outer).is_multiple_of(grid.count(inner))
}

pub(crate) fn plan(grid: &Grid, dims: &[usize], from: &Split, to: &Split) -> Vec<Step> {
    let (mut current, mut steps) = (from.clone(), Vec::new());
    while current != *to {
        let step = next_step(grid, dims, &current, to);
        step.apply(&mut current);
        steps.push(step);
    }
    steps
}

/// The number of elements that a device receives.
pub(crate) fn cost(grid: &Grid, dims: &[usize], from: &Split, to: &Split) -> usize {
    let mut current = from.clone();
    let of_step = |step: Step| {
        step.apply(&mut current);
        if matches!(step, Step::Slice { .. }) { 0 } else { grid.part_dims(dims, &current).iter().product() }
    };
    plan(grid, dims, from, to).into_iter().map(of_step).fold(0, usize::saturating_add)
}

fn next_step(grid: &Grid, dims: &[usize], from: &Split, to: &Split) -> Step {
    // The leading axes of each dimension that can stay until the end.
    let kept = |dim: usize| {
        let length = shared_length(&from[dim], &to[dim]);
        let holds = |axes: &Axes| nests(grid, dims[dim], &axes[..length], &axes[length..]);
        if holds(&from[dim]) && holds(&to[dim]) { length } else { 0 }
    };
    let surplus = |dim: usize| &from[dim][kept(dim)..];
    // The longest run of available axes that a dimension can get next. Padding may rule out stopping half-way: 5 elements
    // cannot get from one part to four by way of two.
    let wanted = |dim: usize, is_available: &dyn Fn(&[Axis]) -> bool| {
        let start = from[dim].len();
        let ends = (start + 1..=to[dim].len()).rev().filter(|_| surplus(dim).is_empty());
        let mut ends = ends.filter(|&end| {
            is_available(&to[dim][start..end]) && nests(grid, dims[dim], &to[dim][..end], &to[dim][end..])
        });
        ends.next().map(|end| Axes::from_slice(&to[dim][start..end]))
    };
    let all = 0..dims.len();
    let is_unused = |axes: &[Axis]| axes.iter().all(|&axis| !uses(from, axis));
    if let Some(step) = all.clone().find_map(|dim| Some(Step::Slice { dim, axes: wanted(dim, &is_unused)? })) {
        return step;
    }
    if all.clone().all(|dim| grid.count(&from[dim]) == grid.count(&to[dim])) {
        return Step::Permute(to.clone());
    }
    for (source, target) in all.clone().flat_map(|source| all.clone().map(move |target| (source, target))) {
        let ends_source = |axes: &[Axis]| {
            surplus(source).ends_with(axes)
                && nests(grid, dims[source], &from[source][..from[source].len() - axes.len()], axes)
        };
        if let Some(axes) = wanted(target, &ends_source) {
            return Step::AllToAll { from: source, to: target, axes };
        }
    }
    // If the parts only have to shrink, any unused axis can do that, and a permutation then puts them in their places.
    let lacking = |dim: usize| grid.count(&to[dim]) / grid.count(&from[dim]);
    let shrinks = |dim: usize| {
        grid.count(&to[dim]).is_multiple_of(grid.count(&from[dim])) && dims[dim].is_multiple_of(grid.count(&to[dim]))
    };
    if all.clone().all(|dim| from[dim] == to[dim] || shrinks(dim)) {
        for dim in all.clone() {
            let helps = |axis: &&Axis| !uses(from, **axis) && lacking(dim).is_multiple_of(grid.size(**axis));
            if let Some(&axis) = to.iter().flatten().find(helps) {
                return Step::Slice { dim, axes: Axes::from_slice(&[axis]) };
            }
        }
    }
    // A dimension with too many parts can give any axis to one with too few, and a permutation then follows.
    for (source, target) in all.clone().flat_map(|source| all.clone().map(move |target| (source, target))) {
        let Some(&axis) = surplus(source).last() else { continue };
        let exceeds = |more: &Axes, fewer: &Axes| grid.count(more).is_multiple_of(grid.count(fewer) * grid.size(axis));
        let is_even = dims[source].is_multiple_of(grid.count(&from[source]))
            && dims[target].is_multiple_of(grid.count(&to[target]));
        if is_even && exceeds(&from[source], &to[source]) && exceeds(&to[target], &from[target]) {
            return Step::AllToAll { from: source, to: target, axes: Axes::from_slice(&[axis]) };
        }
    }
    // An axis that another dimension wants may yet get there by an all-to-all, so the others are gathered first.
    let dim = all
        .filter(|&dim| !surplus(dim).is_empty())
        .min_by_key(|&dim| from[dim].last().is_some_and(|&axis| uses(to, axis)));
    let dim = dim.expect("a sharding with no surplus axis can be sliced");
    let unwanted = surplus(dim).iter().rev().take_while(|&&axis| !uses(to, axis)).count();
    let rest = from[dim].len() - unwanted;
    let is_partial = unwanted > 0 && nests(grid, dims[dim], &from[dim][..rest], &from[dim][rest..]);
    Step::Gather { dim, axes: Axes::from_slice(if is_partial { &from[dim][rest..] } else { surplus(dim) }) }
}
