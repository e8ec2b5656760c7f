//! Pieces that several expansions emit.

use hlo_ir::{ArrayShape, Computation, ComputationId, Direction, ElementType, Instruction, Op, Shape};

use crate::emit::Emitter;
use crate::node::Node;

/// The narrower of `s32` and `s64` that holds `count`.
pub(super) fn index_type(count: usize) -> ElementType {
    if i32::try_from(count).is_ok() { ElementType::S32 } else { ElementType::S64 }
}

/// The type in which arithmetic of several steps is done, so that a narrow float is rounded only once.
pub(crate) fn working_type(element_type: ElementType) -> ElementType {
    if element_type.is_narrow_float() { ElementType::F32 } else { element_type }
}

pub(crate) fn zeros<'e>(emitter: &'e Emitter<'e>, shape: &ArrayShape) -> Node<'e> {
    emitter.scalar(shape.element_type(), 0.0).splat(shape.dims())
}

/// A value of `shape` whose arrays are `leaves`, and zeros once those run out.
pub(super) fn assemble<'e>(
    emitter: &'e Emitter<'e>,
    shape: &Shape,
    leaves: &mut dyn Iterator<Item = Node<'e>>,
) -> Node<'e> {
    match shape {
        // Any `bitcast` of this value has already been expanded, so the layout no longer matters.
        Shape::Array(array) => leaves.next().unwrap_or_else(|| zeros(emitter, array)),
        Shape::Tuple(shapes) => {
            emitter.tuple(&shapes.iter().map(|shape| assemble(emitter, shape, leaves)).collect::<Vec<_>>())
        }
        Shape::Token => emitter.infer(Op::AfterAll, &[]),
    }
}

/// The elements of a tuple, or any other value alone.
pub(super) fn parts(value: Node<'_>) -> Vec<Node<'_>> {
    match value.shape().as_tuple() {
        Some(shapes) => (0..shapes.len()).map(|index| value.element(index)).collect(),
        None => vec![value],
    }
}

/// The value of `shape` that has these [`parts`].
pub(super) fn from_parts<'e>(emitter: &'e Emitter<'e>, shape: &Shape, parts: &[Node<'e>]) -> Node<'e> {
    if shape.as_tuple().is_some() { emitter.tuple(parts) } else { parts[0] }
}

/// Calls a computation that has parameters.
pub(super) fn call<'e>(to_apply: ComputationId, arguments: &[Node<'e>]) -> Node<'e> {
    arguments[0].emitter().infer(Op::Call { to_apply }, arguments)
}

/// Reinterprets the row-major bytes of `node` as an array of another type and other dimensions.
pub(super) fn reinterpret<'e>(node: Node<'e>, element_type: ElementType, dims: &[usize]) -> Node<'e> {
    if node.element_type() != element_type {
        node.emitter().push(Op::Bitcast, &[node], ArrayShape::new(element_type, dims))
    } else if node.dims().as_slice() != dims {
        node.reshape(dims)
    } else {
        node
    }
}

/// The start indices of a slice that is at `index` in `dimension` and whole in the others.
fn starts<'e>(rank: usize, dimension: usize, index: Node<'e>) -> Vec<Node<'e>> {
    let mut starts = vec![index.like(0.0); rank];
    starts[dimension] = index;
    starts
}

/// The slice of size one at `index` in `dimension`.
pub(super) fn slice_at<'e>(array: Node<'e>, dimension: usize, index: Node<'e>) -> Node<'e> {
    let mut dims = array.dims();
    dims[dimension] = 1;
    let mut operands = vec![array];
    operands.extend(starts(dims.len(), dimension, index));
    array.emitter().push(Op::DynamicSlice, &operands, ArrayShape::new(array.element_type(), &dims))
}

/// Replaces what `slice_at` reads.
pub(super) fn update_at<'e>(array: Node<'e>, dimension: usize, index: Node<'e>, update: Node<'e>) -> Node<'e> {
    let mut operands = vec![array, update];
    operands.extend(starts(array.dims().len(), dimension, index));
    array.emitter().push(Op::DynamicUpdateSlice, &operands, array.shape())
}

/// A `while` loop that gives `step` each index below `count` and the state. Returns the final state.
pub(crate) fn counted_loop<'e>(
    count: usize,
    state: &[Node<'e>],
    step: impl for<'b> FnOnce(Node<'b>, &[Node<'b>]) -> Vec<Node<'b>>,
) -> Vec<Node<'e>> {
    let emitter = state[0].emitter();
    let mut elements = state.to_vec();
    elements.push(emitter.scalar(index_type(count), 0.0));
    let initial = emitter.tuple(&elements);
    let (shape, length) = ([initial.shape()], state.len());
    let condition =
        emitter.computation(&shape, |_, parameters| parameters[0].element(length).compare(Direction::Lt, count as f64));
    let body = emitter.computation(&shape, |inner, parameters| {
        let index = parameters[0].element(length);
        let current: Vec<_> = (0..length).map(|position| parameters[0].element(position)).collect();
        let mut next = step(index, &current);
        next.push(index + 1.0);
        inner.tuple(&next)
    });
    let result = emitter.push(Op::While { condition, body }, &[initial], initial.shape());
    (0..length).map(|position| result.element(position)).collect()
}

/// Like [`counted_loop`], for the indices from one scalar up to another.
pub(crate) fn loop_between<'e>(
    [begin, end]: [Node<'e>; 2],
    state: &[Node<'e>],
    step: impl for<'b> FnOnce(Node<'b>, &[Node<'b>]) -> Vec<Node<'b>>,
) -> Vec<Node<'e>> {
    let emitter = begin.emitter();
    let initial = emitter.tuple(&[state, &[begin, end]].concat());
    let (shape, length) = ([initial.shape()], state.len());
    let condition = emitter.computation(&shape, |_, parameters| {
        parameters[0].element(length).compare(Direction::Lt, parameters[0].element(length + 1))
    });
    let body = emitter.computation(&shape, |inner, parameters| {
        let current = parts(parameters[0]);
        let index = current[length];
        inner.tuple(&[step(index, &current[..length]), vec![index + 1.0, current[length + 1]]].concat())
    });
    let result = emitter.push(Op::While { condition, body }, &[initial], initial.shape());
    (0..length).map(|position| result.element(position)).collect()
}

/// Evaluates `computation` on `arguments`, calling `emit` for the value of each instruction that is not a parameter.
pub(super) fn replay<'e>(
    computation: &Computation,
    arguments: &[Node<'e>],
    mut emit: impl FnMut(&Instruction, Vec<Node<'e>>) -> Node<'e>,
) -> Node<'e> {
    let mut values: Vec<Node<'e>> = Vec::with_capacity(computation.instructions().len());
    for instruction in computation.instructions() {
        let value = match instruction.op {
            Op::Parameter { number } => arguments[number],
            _ => emit(instruction, instruction.operands.iter().map(|id| values[id.index()]).collect()),
        };
        values.push(value);
    }
    values[computation.root().index()]
}

/// Emits `instruction` again, on other operands of the same shapes.
pub(super) fn repeat<'e>(emitter: &'e Emitter<'e>, instruction: &Instruction, operands: &[Node<'e>]) -> Node<'e> {
    emitter.push(instruction.op.clone(), operands, instruction.shape.clone())
}

/// Emits the instructions of `computation` in place of a call to it.
pub(super) fn inline<'e>(emitter: &'e Emitter<'e>, computation: &Computation, arguments: &[Node<'e>]) -> Node<'e> {
    replay(computation, arguments, |instruction, operands| repeat(emitter, instruction, &operands))
}

/// The shapes of a combiner's parameters.
pub(super) fn scalar_shapes(types: &[ElementType]) -> Vec<Shape> {
    types.iter().map(|&element_type| Shape::array(element_type, &[])).collect()
}
