//! Splits a large reduction into two stages, so that it runs in parallel and reads memory in order.
//!
//! For example, the sum of an `f32[1048576]` is reshaped to `f32[16,65536]`. Threads share the sums of the 16 rows, and
//! a second reduction adds up the 16 results. The blocks depend on the shape alone, so the result does not depend on
//! the number of threads.

use hlo_indexing::{identity_of, simple_combiner};
use hlo_ir::{ComputationId, Dims};

use crate::expand::build::working_type;
use crate::node::Node;

/// Smaller reductions run on one thread, from its cache.
const MIN_SPLIT_ELEMENTS: usize = 1 << 16;

/// A reduction along rows needs no splitting if it has this many rows, because threads can share them.
const ENOUGH_ROWS: usize = 8;

/// A block of a reduction down columns is read once per vector of columns, so it should stay in the cache.
const COLUMN_BLOCK_ELEMENTS: usize = 1 << 14;

const MIN_BLOCK_LENGTH: usize = 32;
const MIN_ROW_LENGTH: usize = 16;

pub(super) fn in_two_stages<'e>(operands: &[Node<'e>], reduced: &[usize], combiner: ComputationId) -> Option<Node<'e>> {
    let &[input, init] = operands else { return None };
    let (mut dims, count) = (input.dims(), input.array().element_count());
    if count < MIN_SPLIT_ELEMENTS {
        return None;
    }
    let op = simple_combiner(&input.emitter().callee(combiner))?;
    // Innermost reduced dimensions that are too short to fill a vector are left for the second stage.
    let row_start = (0..dims.len()).rfind(|dim| !reduced.contains(dim)).map_or(0, |kept| kept + 1);
    let (all_reduced, has_short_rows) = (reduced, dims[row_start..].iter().product::<usize>() < MIN_ROW_LENGTH);
    let reduced: Dims = reduced.iter().copied().filter(|&dim| dim < row_start || !has_short_rows).collect();
    let length: usize = reduced.iter().map(|&dim| dims[dim]).product();
    let columns: usize = (0..dims.len()).rev().take_while(|dim| !reduced.contains(dim)).map(|dim| dims[dim]).product();
    let wanted_length = match columns {
        1 if count / length >= ENOUGH_ROWS => return None,
        1 => length / (2 * ENOUGH_ROWS),
        _ => (COLUMN_BLOCK_ELEMENTS / columns).max(2 * MIN_BLOCK_LENGTH),
    };

    // A block covers the innermost reduced dimensions completely, and a divisor of the next reduced dimension.
    let (mut block_length, mut within_block) = (1, Dims::new());
    let mut candidates = (0..dims.len()).rev().filter(|dim| reduced.contains(dim));
    let split = loop {
        let dim = candidates.next()?;
        if block_length * dims[dim] > wanted_length {
            break dim;
        }
        block_length *= dims[dim];
        within_block.push(dim + 1);
    };
    let size = dims[split];
    let part = (size.div_ceil(wanted_length / block_length)..=size).take(256).find(|blocks| size % blocks == 0)?;
    if block_length * (size / part) < MIN_BLOCK_LENGTH {
        return None;
    }
    dims[split] = part;
    dims.insert(split + 1, size / part);
    within_block.push(split + 1);
    within_block.reverse();
    let remaining = (0..dims.len()).filter(|dim| !within_block.contains(dim));
    let is_reduced = |dim: usize| all_reduced.contains(&(dim - usize::from(dim > split)));
    let across_blocks: Dims = remaining.enumerate().filter(|&(_, dim)| is_reduced(dim)).map(|(at, _)| at).collect();

    let element_type = input.element_type();
    let sum_type = working_type(element_type);
    let identity = input.emitter().constant(identity_of(op, sum_type));
    let partial = input.convert(sum_type).reshape(&dims).reduce(op, identity, &within_block);
    Some(partial.reduce(op, init.convert(sum_type), &across_blocks).convert(element_type))
}
