//! Chooses how the factors of one op are divided.
//!
//! Propagation leaves conflicts. In `x @ w` with the rows of both sharded along the same axis, either `w` is gathered and
//! the rows of `x` stay divided, or `x` is resharded and the sum is divided. Each array in turn gets the first say, and
//! the candidate that moves the fewest bytes wins.

use crate::grid::{Axes, Grid, Split, uses};
use crate::reshard;
use crate::rules::{Role, Rule};

/// A device is taken to do this many steps of an op's loops, or to read this many bytes, in the time that it receives one
/// byte. That is an estimate for a network, not a measurement.
const STEPS_PER_BYTE: f64 = 64.0;

/// Only the largest operands get a say, which bounds the time for an op that has many.
const MAX_LEADERS: usize = 4;

/// An operand or a result.
pub(crate) struct Array<'a> {
    pub(crate) dims: &'a [usize],
    pub(crate) element_bytes: usize,
    /// The shardings in which an operand is at hand, or the one that a result is wanted in.
    pub(crate) splits: Vec<&'a Split>,
}

/// Returns the axes of each factor. The results begin at `result` among `arrays`.
pub(crate) fn assignment(rule: &Rule, arrays: &[Array<'_>], result: usize, grid: &Grid) -> Vec<Axes> {
    let projected: Vec<_> =
        arrays.iter().enumerate().map(|(at, array)| rule.project(at, array.splits[0], grid)).collect();
    let (results, mut operands) = (Vec::from_iter(result..arrays.len()), Vec::from_iter(0..result));
    operands.retain(|&operand| projected[operand].iter().any(|axes| !axes.is_empty()));
    operands.sort_by_key(|&operand| std::cmp::Reverse(arrays[operand].dims.iter().product::<usize>()));
    operands.truncate(MAX_LEADERS);
    let led_by = |&leader: &usize| [&[leader], &results[..], &operands].concat();
    let orders = [[&results[..], &operands].concat(), results.clone()].into_iter().chain(operands.iter().map(led_by));
    let mut best = (f64::INFINITY, Vec::new());
    for (number, order) in orders.enumerate() {
        for relocates in [false, true] {
            let candidate = candidate(rule, order.iter().map(|&array| &projected[array]), relocates, grid);
            let [moved, work] = costs(rule, arrays, result, &candidate, grid);
            if number == 0 && moved == 0.0 {
                return candidate;
            } else if moved + work < best.0 {
                best = (moved + work, candidate);
            }
        }
    }
    best.1
}

/// Takes axes from one array after another. If `relocates`, the axes of a factor that must be whole go to another factor,
/// as when a sort along a sharded dimension trades it for a batch dimension.
fn candidate<'a>(
    rule: &Rule,
    arrays: impl Iterator<Item = &'a Vec<Axes>> + Clone,
    relocates: bool,
    grid: &Grid,
) -> Vec<Axes> {
    let mut assignment = vec![Axes::new(); rule.factors.len()];
    for projected in arrays.clone() {
        for (factor, axes) in
            projected.iter().enumerate().filter(|(factor, _)| rule.factors[*factor].role != Role::Whole)
        {
            for &axis in axes.strip_prefix(&assignment[factor][..]).unwrap_or_default() {
                if uses(&assignment, axis) {
                    break;
                }
                assignment[factor].push(axis);
            }
        }
    }
    keep_what_fits(rule, &mut assignment, grid);
    for &axis in arrays.flatten().flatten().filter(|_| relocates) {
        let has_room = |&factor: &usize| {
            let count = grid.count(&assignment[factor]) * grid.size(axis);
            rule.factors[factor].role == Role::Parallel && rule.factors[factor].size.is_multiple_of(count)
        };
        if let Some(factor) = (0..assignment.len()).find(has_room).filter(|_| !uses(&assignment, axis)) {
            assignment[factor].push(axis);
        }
    }
    keep_what_fits(rule, &mut assignment, grid);
    assignment
}

fn keep_what_fits(rule: &Rule, assignment: &mut [Axes], grid: &Grid) {
    for (factor, axes) in rule.factors.iter().zip(&mut *assignment) {
        let fits = |axes: &Axes| {
            let part = grid.part_size(factor.size, axes);
            (!factor.must_divide || part * grid.count(axes) == factor.size)
                && part.is_multiple_of(factor.part_multiple)
                && part >= factor.min_part_size
        };
        while !axes.is_empty() && !fits(axes) {
            axes.pop();
        }
    }
    // A minor factor can be divided only if those before it in every dimension are divided completely.
    let pairs = || rule.arrays.iter().flatten().flat_map(|factors| factors.windows(2));
    while let Some(pair) = pairs()
        .find(|pair| grid.count(&assignment[pair[0]]) < rule.factors[pair[0]].size && !assignment[pair[1]].is_empty())
    {
        assignment[pair[1]].clear();
    }
}

/// The axes along which the devices have partial results.
pub(crate) fn reduced_axes(rule: &Rule, assignment: &[Axes]) -> Axes {
    let reduced = rule.factors.iter().zip(assignment).filter(|(factor, _)| factor.role == Role::Reduced);
    reduced.flat_map(|(_, axes)| axes.iter().copied()).collect()
}

/// The dimensions and axes by which a reduce-scatter of partial results along `axes` gets from `from` towards `to`.
pub(crate) fn scattered(grid: &Grid, dims: &[usize], from: &Split, to: &Split, axes: &[u8]) -> Vec<(usize, Axes)> {
    let of_dim = |dim: usize| {
        let rest = to[dim].strip_prefix(&from[dim][..])?;
        let (taken, left) = rest.split_at(rest.iter().take_while(|axis| axes.contains(axis)).count());
        let nests = reshard::nests(grid, dims[dim], &from[dim], taken)
            && reshard::nests(grid, dims[dim], &to[dim][..from[dim].len() + taken.len()], left);
        (!taken.is_empty() && nests).then(|| (dim, Axes::from_slice(taken)))
    };
    (0..dims.len()).filter_map(of_dim).collect()
}

/// The bytes that a device receives, and its other work in the same unit. Halos count as free.
fn costs(rule: &Rule, arrays: &[Array<'_>], result: usize, assignment: &[Axes], grid: &Grid) -> [f64; 2] {
    let (reduced, mut moved) = (reduced_axes(rule, assignment), 0.0);
    let mut work: f64 =
        rule.factors.iter().zip(assignment).map(|(factor, axes)| grid.part_size(factor.size, axes) as f64).product();
    for (at, Array { dims, element_bytes, splits }) in arrays.iter().enumerate() {
        let (mut split, part) =
            (rule.split(at, assignment), |split: &Split| grid.part_dims(dims, split).iter().product::<usize>());
        work += (part(&split) * element_bytes) as f64;
        let mut elements = 0;
        if at < result {
            elements = splits.iter().map(|from| reshard::cost(grid, dims, from, &split)).min().unwrap_or(0);
        } else {
            if !reduced.is_empty() {
                // In a reduce-scatter, a device receives about as much as it had. An all-reduce also gathers that again.
                let scatters = scattered(grid, dims, &split, splits[0], &reduced);
                elements += if scatters.is_empty() { 0 } else { part(&split) };
                scatters.iter().for_each(|(dim, axes)| split[*dim].extend_from_slice(axes));
                elements += if reduced.iter().all(|&axis| uses(&split, axis)) { 0 } else { 2 * part(&split) };
            }
            elements = elements.saturating_add(reshard::cost(grid, dims, &split, splits[0]));
        }
        moved += elements as f64 * *element_bytes as f64;
    }
    [moved, work / STEPS_PER_BYTE]
}
