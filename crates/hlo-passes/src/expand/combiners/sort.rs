//! `sort`: a merge sort of the elements' offsets, from the bottom up.
//!
//! Each pass merges pairs of neighbouring sorted runs in every row, which doubles their width. A pass is one loop that
//! writes one offset in each step, taken from the left or the right run of the pair that it is in. A tie takes from the
//! left, so the sort is stable.

use hlo_ir::ElementType::S64;
use hlo_ir::{ArrayShape, BinaryOp, ComputationId, Dims, Direction, Gather, Op};

use super::{call_if, flatten, load, other_dims, store_each};
use crate::expand::build::counted_loop;
use crate::node::Node;

pub(super) fn expand<'e>(operands: &[Node<'e>], dimension: usize, comparator: ComputationId) -> Vec<Node<'e>> {
    let (emitter, shape) = (operands[0].emitter(), operands[0].array());
    let (length, count) = (shape.dims()[dimension], shape.element_count());
    let mut rows_last = other_dims(shape.rank(), &[dimension]);
    rows_last.push(dimension);
    let rows = emitter.iota(ArrayShape::new(S64, &[count]), 0).reshape(shape.dims()).transpose(&rows_last);
    let (order, inputs) = (rows.reshape(&[count]), flatten(operands));

    let pass_count = length.next_power_of_two().ilog2() as usize;
    let sorted = counted_loop(pass_count, &[&[order], &inputs[..]].concat(), |pass, state| {
        let width = pass.convert(S64);
        [&[merge_runs(state, width.like(1.0) << width, length, comparator)], &state[1..]].concat()
    })[0];

    let mut inverse: Dims = (0..shape.rank()).collect();
    inverse.sort_unstable_by_key(|&position| rows_last[position]);
    let offsets = sorted.reshape(&rows.dims()).transpose(&inverse).reshape(&[count]);
    let only = Dims::from_slice(&[0]);
    let gather = Op::Gather(Box::new(Gather {
        collapsed_slice_dims: only.clone(),
        start_index_map: only,
        index_vector_dim: 1,
        slice_sizes: Dims::from_slice(&[1]),
        ..Gather::default()
    }));
    inputs.iter().map(|&input| emitter.infer(gather.clone(), &[input, offsets])).collect()
}

/// One pass. `arrays` are the offsets, in sorted runs of `width`, and then the flat operands.
fn merge_runs<'e>(arrays: &[Node<'e>], width: Node<'e>, length: usize, comparator: ComputationId) -> Node<'e> {
    let zero = width.like(0.0);
    let state = [&[zero.splat(&arrays[0].dims()), zero, zero, width], arrays].concat();
    counted_loop(arrays[0].dims()[0], &state, |step, state| {
        let (left, right, width, order, inputs) = (state[1], state[2], state[3], state[4], &state[5..]);
        let position = step.convert(S64);
        let column = position.binary(BinaryOp::Remainder, length as f64);
        let row_end = position - column + length as f64;
        let start = position - column.binary(BinaryOp::Remainder, width * 2.0);
        let [middle, end] = [width, width * 2.0].map(|size| (start + size).binary(BinaryOp::Minimum, row_end));
        let is_new_pair = position.compare(Direction::Eq, start);
        let (left, right) = (is_new_pair.select(start, left), is_new_pair.select(middle, right));

        let (has_left, has_right) = (left.compare(Direction::Lt, middle), right.compare(Direction::Lt, end));
        let candidates = [right, left].map(|cursor| load(order, cursor));
        let pairs: Vec<_> = inputs.iter().flat_map(|&input| candidates.map(|offset| load(input, offset))).collect();
        let takes_right = call_if(has_left & has_right, comparator, &pairs, &[has_right])[0];
        let merged = store_each(&state[..1], position, &[takes_right.select(candidates[0], candidates[1])])[0];
        let cursors = [takes_right.select(left, left + 1.0), takes_right.select(right + 1.0, right)];
        [&[merged], &cursors[..], &state[3..]].concat()
    })[0]
}
