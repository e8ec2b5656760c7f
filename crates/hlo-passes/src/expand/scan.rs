//! `scan`: a loop over slices, or a running total where it only accumulates with one associative op.

use hlo_indexing::{identity_of, may_be_reordered};
use hlo_ir::{BinaryOp, Computation, Dims, Op, Scan, Shape, WindowDim};

use super::build::{counted_loop, from_parts, parts, scalar_shapes, slice_at, update_at, zeros};
use crate::emit::Emitter;
use crate::node::Node;

pub(super) fn expand<'e>(emitter: &'e Emitter<'e>, scan: Scan, operands: &[Node<'e>], shape: &Shape) -> Node<'e> {
    let Scan { dimension, num_carries, is_reverse, is_associative, to_apply } = scan;
    let shapes: Vec<Shape> = operands.iter().map(|operand| operand.shape()).collect();
    let length = scan.length(&shapes.iter().collect::<Vec<_>>(), Some(shape)).expect("the verifier has found it");
    let (inputs, carries) = operands.split_at(operands.len() - num_carries);
    if let (&[input], &[carry], true) = (inputs, carries, is_associative && length > 0)
        && let Some(op) = accumulating_op(&emitter.callee(to_apply))
    {
        return emitter.tuple(&running_total(op, input, carry, scan));
    }
    let output_count = shape.parts().len() - num_carries;
    let outputs = shape.parts()[..output_count].iter().flat_map(Shape::leaves).map(|output| zeros(emitter, output));
    let results: Vec<_> = outputs.chain(carries.iter().copied()).collect();
    if length == 0 {
        return from_parts(emitter, shape, &results);
    }
    let state = counted_loop(length, &[inputs, &results].concat(), |step, state| {
        let position = if is_reverse { step.like((length - 1) as f64) - step } else { step };
        let (inputs, results) = state.split_at(inputs.len());
        let (outputs, carries) = results.split_at(output_count);
        let slices = inputs.iter().map(|&input| without(dimension, slice_at(input, dimension, position)));
        let arguments: Vec<_> = slices.chain(carries.iter().copied()).collect();
        let mut next = parts(step.emitter().infer(Op::Call { to_apply }, &arguments));
        for (slice, &output) in next.iter_mut().zip(outputs) {
            let mut dims = output.dims();
            dims[dimension] = 1;
            *slice = update_at(output, dimension, position, slice.reshape(&dims));
        }
        [inputs, &next].concat()
    });
    from_parts(emitter, shape, &state[inputs.len()..])
}

/// Removes a dimension of size one.
fn without(dimension: usize, slice: Node<'_>) -> Node<'_> {
    let mut dims = slice.dims();
    dims.remove(dimension);
    slice.reshape(&dims)
}

/// The op of a step that only combines its input with its carry, and returns that as both its output and its carry.
fn accumulating_op(step: &Computation) -> Option<BinaryOp> {
    let root = &step[step.root()];
    let (Op::Tuple, &[output, carry], 4) = (&root.op, &root.operands[..], step.instructions().len()) else {
        return None;
    };
    let (total, Op::Binary(op)) = (&step[output], &step[output].op) else { return None };
    let element_type = total.array().element_type();
    // Most floats of one byte lack the infinity or the negative zero that would be the op's identity.
    let has_identity = !element_type.is_complex() && (!element_type.is_float() || element_type.size_bytes() > 1);
    let takes_both = step.parameters().iter().all(|parameter| total.operands.contains(parameter));
    (output == carry && takes_both && has_identity && may_be_reordered(*op)).then_some(*op)
}

/// The output and the last carry, by the `reduce-window` that the `canonical` pass computes in blocks.
fn running_total<'e>(op: BinaryOp, input: Node<'e>, carry: Node<'e>, scan: Scan) -> [Node<'e>; 2] {
    let (emitter, dims, dimension) = (input.emitter(), input.dims(), scan.dimension);
    let (length, mut window) = (dims[dimension], vec![WindowDim::of_size(1); dims.len()]);
    let (pad_low, pad_high, last) =
        if scan.is_reverse { (0, length as i64 - 1, 0) } else { (length as i64 - 1, 0, length - 1) };
    window[dimension] = WindowDim { pad_low, pad_high, ..WindowDim::of_size(length) };
    let combiner =
        emitter.computation(&scalar_shapes(&[input.element_type(); 2]), |_, pair| pair[0].binary(op, pair[1]));
    let identity = emitter.constant(identity_of(op, input.element_type()));
    let totals = emitter.infer(Op::ReduceWindow { window, combiner }, &[input, identity]);
    let other_dims: Dims = (0..dims.len()).filter(|&dim| dim != dimension).collect();
    let output = totals.binary(op, carry.broadcast(&dims, &other_dims));
    [output, without(dimension, output.slice_in(dimension, last..last + 1))]
}
