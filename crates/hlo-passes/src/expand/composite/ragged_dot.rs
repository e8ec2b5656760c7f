//! Expands `ragged-dot` into a loop with one dot for each group.
//!
//! Masks never work by multiplying with zero, because an infinity or a NaN in one group would then reach the others.

use hlo_ir::{ArrayShape, Dims, Direction, ElementType, Op, RaggedDot, WindowDim};

use super::mixed_types::product;
use crate::expand::build::{counted_loop, scalar_shapes, slice_at, update_at, zeros};
use crate::node::Node;

pub(super) fn expand<'e>(ragged: &RaggedDot, operands: &[Node<'e>], result: &ArrayShape) -> Node<'e> {
    let (lhs, rhs, sizes) = (operands[0], operands[1], operands[2].convert(ElementType::S64));
    let (emitter, ragged_dim, mut dot) = (lhs.emitter(), ragged.lhs_ragged[0], ragged.dot.clone());
    if operands.iter().any(|operand| operand.array().element_count() == 0) {
        return zeros(emitter, result);
    }
    let (lhs_rank, outer_rank) = (lhs.dims().len(), sizes.dims().len() - 1);
    if dot.lhs_batch.contains(&ragged_dim) {
        // Batches are independent anyway, so a ragged batch dimension gives an ordinary dot.
        return product(&Op::Dot(Box::new(dot)), operands, result);
    }
    let ends = running_sums(sizes);
    let state = [zeros(emitter, result), lhs, rhs, ends - sizes, ends];
    let outer_sizes = Dims::from_slice(&sizes.dims()[..outer_rank]);
    if let Some(&group_dim) = ragged.rhs_group.first() {
        for dim in dot.rhs_batch.iter_mut().chain(dot.rhs_contracting.iter_mut()) {
            *dim -= usize::from(*dim > group_dim);
        }
    }
    let op = Op::Dot(Box::new(dot.clone()));
    let state = counted_loop(sizes.dims()[outer_rank], &state, |group, state| {
        let (so_far, lhs, rhs) = (state[0], state[1], state[2]);
        let bounds = [state[3], state[4]].map(|all| slice_at(all, outer_rank, group).reshape(&outer_sizes));
        let mut next = state.to_vec();
        next[0] = if let Some(position) = dot.lhs_contracting.iter().position(|&dim| dim == ragged_dim) {
            let sides = [(lhs, &dot.lhs_batch, &dot.lhs_contracting), (rhs, &dot.rhs_batch, &dot.rhs_contracting)];
            let masked = sides.map(|(operand, batch, contracting)| {
                let outer: Dims = batch.iter().chain(contracting.iter()).take(outer_rank).copied().collect();
                is_inside(bounds, &operand.dims(), &outer, contracting[position]).select(operand, 0.0)
            });
            let mut dims = Dims::from_slice(result.dims());
            dims[0] = 1;
            let sums = product(&op, &masked, &ArrayShape::new(result.element_type(), &dims[1..]));
            update_at(so_far, 0, group, sums.reshape(&dims))
        } else {
            let mut dims = rhs.dims();
            dims.remove(ragged.rhs_group[0]);
            let rows = product(&op, &[lhs, slice_at(rhs, ragged.rhs_group[0], group).reshape(&dims)], result);
            // The result has the batch dimensions first, and then the left operand's free ones.
            let outer: Dims = (0..outer_rank).collect();
            let row_dim = ragged.outer_dims(lhs_rank).len();
            is_inside(bounds, result.dims(), &outer, row_dim).select(rows, so_far)
        };
        next
    });
    state[0]
}

/// Which elements of an array of `dims` are from the start up to the end in `ragged_dim`. The bounds span `outer`.
fn is_inside<'e>(bounds: [Node<'e>; 2], dims: &[usize], outer: &[usize], ragged_dim: usize) -> Node<'e> {
    let mut order: Dims = (0..outer.len()).collect();
    order.sort_unstable_by_key(|&position| outer[position]);
    let targets: Dims = order.iter().map(|&position| outer[position]).collect();
    let [start, end] = bounds.map(|bound| bound.transpose(&order).broadcast(dims, &targets));
    let positions = start.emitter().iota(start.array(), ragged_dim);
    positions.compare(Direction::Ge, start) & positions.compare(Direction::Lt, end)
}

/// Inclusive sums along the last dimension, which is not empty.
fn running_sums(values: Node<'_>) -> Node<'_> {
    let (emitter, dims) = (values.emitter(), values.dims());
    let last = dims.len() - 1;
    let mut window = vec![WindowDim::of_size(1); dims.len()];
    window[last] = WindowDim { pad_low: dims[last] as i64 - 1, ..WindowDim::of_size(dims[last]) };
    let combiner = emitter.computation(&scalar_shapes(&[values.element_type(); 2]), |_, pair| pair[0] + pair[1]);
    emitter.push(Op::ReduceWindow { window, combiner }, &[values, values.like(0.0)], values.shape())
}
