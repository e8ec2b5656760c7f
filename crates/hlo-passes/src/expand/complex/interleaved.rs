//! Reads and updates part of a stored complex array as a real one with a last dimension of two.
//!
//! Splitting the array into its real and imaginary parts, and joining them again, would cost the whole array for each
//! update.

use hlo_ir::{ArrayShape, BinaryOp, Computation, Instruction, Op, Scatter, Shape, SliceDim};

use super::{as_reals, combiners, is_stored, with_last_dim};
use crate::PassError;
use crate::emit::Emitter;
use crate::expand::build::{counted_loop, reinterpret, scalar_shapes, slice_at};
use crate::expand::on_arrays::{apply_elementwise, is_elementwise};
use crate::node::Node;

/// A scatter works on pairs only if its array has this many times as many elements as its updates. For a larger
/// scatter, splitting the whole array into parts costs little more.
const MIN_RATIO: usize = 8;

/// Emits `instruction` on pairs of reals, if its first operand is stored and the op treats both parts alike.
pub(super) fn on_pairs<'e>(instruction: &Instruction, operands: &[Node<'e>]) -> Option<Node<'e>> {
    let result = instruction.shape.as_array().filter(|result| result.element_type().is_complex())?;
    let (&array, mut op) = (operands.first()?, instruction.op.clone());
    let moves_part = matches!(
        op,
        Op::Reshape | Op::Slice(_) | Op::DynamicSlice | Op::DynamicUpdateSlice | Op::Gather(_) | Op::Scatter(_)
    );
    if !moves_part || !is_stored(array) {
        return None;
    }
    let (emitter, real_type) = (array.emitter(), result.element_type().real_type());
    let mut last_start = None;
    match &mut op {
        Op::Slice(slice) => slice.push(SliceDim { start: 0, limit: 2, stride: 1 }),
        Op::DynamicSlice | Op::DynamicUpdateSlice => last_start = Some(operands[operands.len() - 1].like(0.0)),
        Op::Gather(gather) => {
            gather.offset_dims.push(result.rank());
            gather.slice_sizes.push(2);
        }
        Op::Scatter(scatter) => {
            let combiner = emitter.callee(scatter.combiner);
            let adds = combiners::is_sum(&combiner);
            if !adds && !overwrites(&combiner) {
                return None;
            }
            scatter.update_window_dims.push(operands[2].dims().len());
            scatter.combiner = emitter
                .computation(&scalar_shapes(&[real_type; 2]), |_, pair| if adds { pair[0] + pair[1] } else { pair[1] });
        }
        _ => {}
    }
    let operands: Vec<_> =
        operands.iter().map(|&operand| as_reals(operand, &operand.array())).chain(last_start).collect();
    let pairs = emitter.push(op, &operands, ArrayShape::new(real_type, &with_last_dim(result.dims(), 2)));
    Some(reinterpret(pairs, result.element_type(), result.dims()))
}

fn overwrites(combiner: &Computation) -> bool {
    combiner.root() == combiner.parameters()[1]
}

pub(super) fn is_small_scatter(instruction: &Instruction, computation: &Computation) -> bool {
    let (Op::Scatter(_), Shape::Array(result)) = (&instruction.op, &instruction.shape) else { return false };
    let updates = computation[instruction.operands[2]].array();
    result.element_type().is_complex() && updates.element_count() <= result.element_count() / MIN_RATIO
}

/// Rewrites a scatter whose combiner mixes the parts, as a product does, with gathers and scatters that only overwrite.
pub(super) fn without_combiner<'e>(
    emitter: &'e Emitter<'e>,
    instruction: &Instruction,
    operands: &[Node<'e>],
) -> Result<Option<Node<'e>>, PassError> {
    let Op::Scatter(scatter) = &instruction.op else { return Ok(None) };
    let combiner = emitter.callee(scatter.combiner);
    let is_plain = overwrites(&combiner) || combiner[combiner.root()].op == Op::Binary(BinaryOp::Add);
    Ok((!is_plain && is_elementwise(&combiner)).then(|| gather_and_overwrite(scatter, &combiner, operands)))
}

/// Updates that may hit the same element are made one at a time, by a loop over each dimension that lists updates.
fn gather_and_overwrite<'e>(scatter: &Scatter, combiner: &Computation, operands: &[Node<'e>]) -> Node<'e> {
    let &[array, indices, updates] = operands else { unreachable!("a scatter of one array has three operands") };
    let (emitter, dims) = (array.emitter(), updates.dims());
    let listing = (0..dims.len()).filter(|dim| !scatter.update_window_dims.contains(dim));
    let of_indices = (0..).filter(|&dim| dim != scatter.index_vector_dim);
    let may_meet = |&(dim, index_dim): &(usize, usize)| {
        dims[dim] > 1 && !scatter.unique_indices && !scatter.scatter_indices_batching_dims.contains(&index_dim)
    };
    if let Some((dim, index_dim)) = listing.zip(of_indices).find(may_meet) {
        return counted_loop(dims[dim], operands, |at, state| {
            let one = [state[0], slice_at(state[1], index_dim, at), slice_at(state[2], dim, at)];
            vec![gather_and_overwrite(scatter, combiner, &one), state[1], state[2]]
        })[0];
    }
    let gather = hlo_indexing::inverse_gather(scatter, array.dims().len(), &dims);
    let old = emitter.push(Op::Gather(Box::new(gather)), &[array, indices], updates.shape());
    let new = apply_elementwise(emitter, combiner, &[old, updates])[0].splat(&dims);
    let overwrite = emitter.computation(&scalar_shapes(&[array.element_type(); 2]), |_, pair| pair[1]);
    let op = Op::Scatter(Box::new(Scatter { combiner: overwrite, ..scatter.clone() }));
    emitter.push(op, &[array, indices, new], array.shape())
}
