//! Reductions, scatters and sorts of complex arrays, as variadic ones over the parts.

use hlo_ir::{BinaryOp, Computation, ComputationId, ElementType, InstrId, Instruction, Op, Shape, UnaryOp};

use super::number::{Complex, part};
use super::{on_each_part, part_shape};
use crate::emit::Emitter;
use crate::expand::build::{repeat, replay, scalar_shapes};
use crate::node::Node;

/// The instruction's one computation has been split already, but still takes and returns complex scalars.
pub(super) fn split<'e>(emitter: &'e Emitter<'e>, instruction: &Instruction, operands: &[Node<'e>]) -> Node<'e> {
    let computation = emitter.callee(instruction.op.callees().next().expect("the op has a combiner or a comparator"));
    let calling = |callee: ComputationId| {
        let mut op = instruction.op.clone();
        *op.callees_mut()[0] = callee;
        op
    };
    // Two plain sums are vectorized and blocked, where a variadic one is serial.
    if let Some(result) = instruction.shape.as_array().filter(|_| is_sum(&computation)) {
        let parameters = scalar_shapes(&[result.element_type().real_type(); 2]);
        let sum = emitter.computation(&parameters, |_, pair| pair[0] + pair[1]);
        return on_each_part(&calling(sum), operands, result).join();
    }
    let parameters_per_array = if matches!(instruction.op, Op::Sort { .. }) { 2 } else { 1 };
    let op = calling(split_computation(emitter, &computation, parameters_per_array));
    let results = instruction.shape.leaves();
    let mut part_shapes = Vec::new();
    for result in &results {
        part_shapes.extend(vec![Shape::Array(part_shape(result)); part_count(result.element_type())]);
    }
    let parts = emitter.push(op, &flatten(operands), Shape::tuple(part_shapes));
    let mut values = Vec::new();
    let mut index = 0;
    for result in &results {
        let first = parts.element(index);
        let is_complex = result.element_type().is_complex();
        values.push(if is_complex { Complex::new(first, parts.element(index + 1)).join() } else { first });
        index += part_count(result.element_type());
    }
    if instruction.shape.as_array().is_some() { values[0] } else { emitter.tuple(&values) }
}

fn part_count(element_type: ElementType) -> usize {
    if element_type.is_complex() { 2 } else { 1 }
}

/// Replaces each complex value with its two parts.
fn flatten<'e>(values: &[Node<'e>]) -> Vec<Node<'e>> {
    let mut flat = Vec::new();
    for &value in values {
        if value.element_type().is_complex() {
            flat.extend([part(value, UnaryOp::Real), part(value, UnaryOp::Imag)]);
        } else {
            flat.push(value);
        }
    }
    flat
}

pub(super) fn is_sum(computation: &Computation) -> bool {
    let adds_parts = |sum: InstrId, which: UnaryOp| {
        let has_term = |parameter: &InstrId| {
            let mut terms = computation[sum].operands.iter().map(|&term| &computation[term]);
            terms.any(|term| term.op == Op::Unary(which) && term.operands[0] == *parameter)
        };
        computation[sum].op == Op::Binary(BinaryOp::Add) && computation.parameters().iter().all(has_term)
    };
    let root = &computation[computation.root()];
    root.op == Op::Binary(BinaryOp::Complex)
        && adds_parts(root.operands[0], UnaryOp::Real)
        && adds_parts(root.operands[1], UnaryOp::Imag)
}

/// Rewrites a computation of complex scalars to take and return their parts. A comparator has two consecutive
/// parameters for each array, and so gets two for each part.
fn split_computation(emitter: &Emitter<'_>, computation: &Computation, parameters_per_array: usize) -> ComputationId {
    let array_types: Vec<_> = (computation.parameters().iter().step_by(parameters_per_array))
        .map(|&parameter| computation[parameter].array().element_type())
        .collect();
    let part_types: Vec<_> = (array_types.iter())
        .flat_map(|&array_type| vec![array_type.real_type(); part_count(array_type) * parameters_per_array])
        .collect();
    emitter.computation(&scalar_shapes(&part_types), |inner, parameters| {
        let mut arguments = Vec::new();
        let mut start = 0;
        for &array_type in &array_types {
            arguments.extend((start..start + parameters_per_array).map(|index| {
                let first = parameters[index];
                if array_type.is_complex() {
                    Complex::new(first, parameters[index + parameters_per_array]).join()
                } else {
                    first
                }
            }));
            start += part_count(array_type) * parameters_per_array;
        }
        let root = replay(computation, &arguments, |instruction, operands| match instruction.op {
            Op::Unary(which @ (UnaryOp::Real | UnaryOp::Imag)) => part(operands[0], which),
            _ => repeat(inner, instruction, &operands),
        });
        let results = flatten(&elements(root));
        if results.len() == 1 { results[0] } else { inner.tuple(&results) }
    })
}

/// The elements of a tuple, or an array alone.
fn elements(value: Node<'_>) -> Vec<Node<'_>> {
    let Some(count) = value.shape().as_tuple().map(|shapes| shapes.len()) else { return vec![value] };
    let is_built_here = value.op() == Op::Tuple;
    (0..count).map(|index| if is_built_here { value.operand(index) } else { value.element(index) }).collect()
}
