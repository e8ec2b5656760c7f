//! Turns an op into loops over single elements if its combiner or comparator cannot be written out inside a kernel.
//!
//! Kernels apply such a computation as straight-line code on scalars. One that holds a loop, a custom call or arrays is
//! instead called from the body of an ordinary `while`, where any op may stand. That is serial and slow, but it visits
//! the elements in the order that the interpreter does, and calls the computation only on the values that it should.

mod reduce;
mod scatter;
mod sort;

use hlo_ir::{ArrayShape, BinaryOp, Computation, ComputationId, Dims, ElementType, Instruction, Module, Op};

use super::build::{assemble, call, from_parts, parts, slice_at, update_at};
use super::on_arrays::is_elementwise;
use crate::PassError;
use crate::emit::rewrite;
use crate::node::Node;

/// The longest computation that kernels accept, since they write it out wherever they apply it.
const MAX_STRAIGHT_LINE_INSTRUCTIONS: usize = 2000;

pub(crate) fn applies(module: &Module) -> bool {
    let mut instructions = module.computations().iter().flat_map(Computation::instructions);
    instructions.any(|instruction| combiner_of(&instruction.op).is_some_and(|id| !is_straight_line(&module[id])))
}

pub(crate) fn run(module: Module) -> Result<Module, PassError> {
    let is_straight: Vec<bool> = module.computations().iter().map(is_straight_line).collect();
    expand_where(module, |op| op.callees().any(|callee| !is_straight[callee.index()]))
}

fn is_straight_line(computation: &Computation) -> bool {
    computation.instructions().len() <= MAX_STRAIGHT_LINE_INSTRUCTIONS && is_elementwise(computation)
}

fn combiner_of(op: &Op) -> Option<ComputationId> {
    let combines = matches!(op, Op::Reduce { .. } | Op::ReduceWindow { .. } | Op::Scatter(_) | Op::Sort { .. });
    op.callees().next().filter(|_| combines)
}

/// Expands the reductions, scatters and sorts that are `chosen`.
pub(super) fn expand_where(module: Module, chosen: impl Fn(&Op) -> bool) -> Result<Module, PassError> {
    let applies =
        |instruction: &Instruction, _: &Computation| combiner_of(&instruction.op).is_some() && chosen(&instruction.op);
    rewrite(module, applies, |emitter, instruction, operands| {
        let shape = &instruction.shape;
        let result = shape.leaves()[0];
        if result.element_count() == 0 {
            return Ok(Some(assemble(emitter, shape, &mut std::iter::empty())));
        }
        let results = match &instruction.op {
            Op::Reduce { dimensions, combiner } => reduce::reduce(operands, dimensions, *combiner),
            Op::ReduceWindow { window, combiner } => reduce::reduce_window(operands, window, result.dims(), *combiner),
            Op::Scatter(options) => scatter::expand(options, operands),
            Op::Sort { dimension, comparator, .. } => sort::expand(operands, *dimension, *comparator),
            _ => return Ok(None),
        };
        let results: Vec<_> = results.into_iter().map(|array| array.reshape(result.dims())).collect();
        Ok(Some(from_parts(emitter, shape, &results)))
    })
}

/// Some of the elements of a flat array, as the size and the stride of each dimension that they span.
struct Grid(Vec<(usize, usize)>);

impl Grid {
    /// The elements of `array` whose index is zero outside `dims`.
    fn along(array: &ArrayShape, dims: &[usize]) -> Self {
        let strides = array.strides();
        Self(dims.iter().map(|&dim| (array.dims()[dim], strides[dim])).collect())
    }

    fn element_count(&self) -> usize {
        self.0.iter().map(|&(size, _)| size).product()
    }

    /// The offset, as an `s64`, of the element that comes at `position` in row-major order.
    fn offset<'e>(&self, position: Node<'e>) -> Node<'e> {
        let mut rest = position.convert(ElementType::S64);
        let mut offset = rest.like(0.0);
        for &(size, stride) in self.0.iter().rev() {
            offset = offset + rest.binary(BinaryOp::Remainder, size as f64) * stride as f64;
            rest = rest / size as f64;
        }
        offset
    }
}

/// The numbers of the dimensions below `rank` that are not `excluded`.
fn other_dims(rank: usize, excluded: &[usize]) -> Dims {
    (0..rank).filter(|dim| !excluded.contains(dim)).collect()
}

fn flatten<'e>(arrays: &[Node<'e>]) -> Vec<Node<'e>> {
    arrays.iter().map(|array| array.reshape(&[array.array().element_count()])).collect()
}

/// One element of a flat array. An offset that is out of range is clamped.
fn load<'e>(array: Node<'e>, offset: Node<'e>) -> Node<'e> {
    slice_at(array, 0, offset).reshape(&[])
}

fn load_each<'e>(arrays: &[Node<'e>], offset: Node<'e>) -> Vec<Node<'e>> {
    arrays.iter().map(|&array| load(array, offset)).collect()
}

/// Replaces what [`load_each`] reads.
fn store_each<'e>(arrays: &[Node<'e>], offset: Node<'e>, values: &[Node<'e>]) -> Vec<Node<'e>> {
    arrays.iter().zip(values).map(|(&array, value)| update_at(array, 0, offset, value.reshape(&[1]))).collect()
}

/// The results of `callee` for `arguments` if `is_wanted`, and else `otherwise`, without running it.
fn call_if<'e>(
    is_wanted: Node<'e>,
    callee: ComputationId,
    arguments: &[Node<'e>],
    otherwise: &[Node<'e>],
) -> Vec<Node<'e>> {
    let emitter = is_wanted.emitter();
    let [arguments, otherwise] = [arguments, otherwise].map(|values| emitter.tuple(values));
    let calling = emitter
        .computation(&[arguments.shape()], |inner, arguments| inner.tuple(&parts(call(callee, &parts(arguments[0])))));
    let passing_on = emitter.computation(&[otherwise.shape()], |_, otherwise| otherwise[0]);
    parts(emitter.infer(Op::Conditional { branches: vec![calling, passing_on] }, &[is_wanted, arguments, otherwise]))
}
