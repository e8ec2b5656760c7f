//! Turns complex arithmetic into real arithmetic.
//!
//! The first rewrite replaces each complex op by real ops on the `real` and `imag` of its operands, and joins the
//! results with `complex`. Between neighbouring ops these cancel, since `real(complex(a, b))` is `a`. The second
//! rewrite turns those that remain into bitcasts, since in memory a complex array is a real one with a last dimension
//! of two.

mod combiners;
mod functions;
mod interleaved;
mod number;
mod products;

use hlo_ir::{ArrayShape, BinaryOp, Computation, Dims, ElementType, Instruction, Literal, Module, Op, UnaryOp};

use self::number::Complex;
use super::build::reinterpret;
use crate::PassError;
use crate::emit::{Emitter, rewrite};
use crate::node::Node;

/// Afterwards only `fft`, custom calls and bitcasts to pairs of reals look into a complex array; other ops pass it on.
///
/// Tuples must be flat, combiners free of calls, and the operands of a complex dot or convolution of its type.
pub(crate) fn run(module: Module) -> Result<Module, PassError> {
    let module = rewrite(module, interleaved::is_small_scatter, interleaved::without_combiner)?;
    let module = rewrite(module, applies, split)?;
    rewrite(module, |instruction, _| is_part(&instruction.op) || instruction.op == Op::Binary(BinaryOp::Complex), pack)
}

fn is_part(op: &Op) -> bool {
    matches!(op, Op::Unary(UnaryOp::Real | UnaryOp::Imag))
}

pub(crate) fn applies(instruction: &Instruction, computation: &Computation) -> bool {
    let is_complex =
        |value: &Instruction| value.shape.as_array().is_some_and(|array| array.element_type().is_complex());
    is_part(&instruction.op)
        || is_complex(instruction)
        || instruction.operands.iter().any(|&operand| is_complex(&computation[operand]))
}

fn split<'e>(
    emitter: &'e Emitter<'e>,
    instruction: &Instruction,
    operands: &[Node<'e>],
) -> Result<Option<Node<'e>>, PassError> {
    if let Some(value) = interleaved::on_pairs(instruction, operands) {
        return Ok(Some(value));
    }
    let op = &instruction.op;
    let z = |position: usize| Complex::of(operands[position]);
    let unsupported = || PassError::unsupported(instruction, format!("{} of complex numbers", op.name()));
    let value = match op {
        Op::Binary(BinaryOp::Complex) => return Ok(None),
        Op::Unary(UnaryOp::Real) => return Ok(Some(z(0).re)),
        Op::Unary(UnaryOp::Imag) => return Ok(Some(z(0).im)),
        Op::Unary(UnaryOp::Abs) => return Ok(Some(z(0).abs())),
        Op::Compare { direction, .. } => return Ok(Some(z(0).compare(*direction, z(1)))),
        Op::Convert if instruction.array().element_type() == ElementType::Pred => {
            let Complex { re, im } = z(0);
            return Ok(Some(re.convert(ElementType::Pred) | im.convert(ElementType::Pred)));
        }
        Op::Convert if !instruction.array().element_type().is_complex() => {
            return Ok(Some(z(0).re.convert(instruction.array().element_type())));
        }
        Op::Bitcast | Op::BitcastConvert => return Ok(Some(bitcast(operands[0], instruction.array()))),
        Op::Reduce { .. } | Op::ReduceWindow { .. } | Op::Scatter(_) | Op::Sort { .. } => {
            return Ok(Some(combiners::split(emitter, instruction, operands)));
        }
        Op::Constant(literal) => Complex::from_fn(|part| emitter.constant(literal_part(literal, part))),
        Op::Iota { dimension } => Complex::of(emitter.iota(part_shape(instruction.array()), *dimension)),
        // The zero is made in the result's type, because the operand's may have none.
        Op::Convert if !operands[0].element_type().is_complex() => {
            Complex::of(operands[0].convert(instruction.array().element_type().real_type()))
        }
        Op::Convert => z(0).map(|part| part.convert(instruction.array().element_type().real_type())),
        Op::Unary(function) => functions::unary(*function, z(0)).ok_or_else(unsupported)?,
        Op::Binary(function) => functions::binary(*function, z(0), z(1)).ok_or_else(unsupported)?,
        Op::Clamp => z(1).maximum(z(0)).minimum(z(2)),
        Op::Dot(dot) if let Some(product) = products::dot(dot, operands, instruction.array()) => {
            return Ok(Some(product));
        }
        Op::Dot(_) | Op::Convolution(_) => {
            let shape = part_shape(instruction.array());
            z(0).product(z(1), |lhs, rhs| emitter.push(op.clone(), &[lhs, rhs], shape.clone()))
        }
        Op::Select
        | Op::Copy
        | Op::Reshape
        | Op::Broadcast { .. }
        | Op::Transpose { .. }
        | Op::Reverse { .. }
        | Op::Slice(_)
        | Op::Pad(_)
        | Op::Concatenate { .. }
        | Op::DynamicSlice
        | Op::DynamicUpdateSlice
        | Op::Gather(_) => on_each_part(op, operands, instruction.array()),
        Op::ReducePrecision { .. } | Op::TopK { .. } => return Err(unsupported()),
        _ => return Ok(None),
    };
    Ok(Some(value.join()))
}

/// Whether a complex array lies in memory as pairs, instead of being computed here from its parts. A scalar never
/// counts as stored, because it may be inside a combiner, which has no memory.
fn is_stored(node: Node<'_>) -> bool {
    let array = node.array();
    node.op() != Op::Binary(BinaryOp::Complex) && array.element_count() > 1 && array.rank() < hlo_ir::limits::MAX_RANK
}

fn part_shape(shape: &ArrayShape) -> ArrayShape {
    shape.with_element_type(shape.element_type().real_type())
}

/// Emits `op` once for the real parts and once for the imaginary ones. Operands such as indices serve both.
fn on_each_part<'e>(op: &Op, operands: &[Node<'e>], result: &ArrayShape) -> Complex<'e> {
    Complex::from_fn(|part| {
        let parts: Vec<_> = (operands.iter())
            .map(|&operand| if operand.element_type().is_complex() { number::part(operand, part) } else { operand })
            .collect();
        operands[0].emitter().push(op.clone(), &parts, part_shape(result))
    })
}

/// The place of `real` or `imag` in a pair.
fn part_index(part: UnaryOp) -> usize {
    usize::from(part == UnaryOp::Imag)
}

fn literal_part(literal: &Literal, part: UnaryOp) -> Literal {
    let shape = part_shape(literal.shape());
    let parts = literal.bytes().chunks_exact(shape.element_type().size_bytes());
    let bytes: Vec<u8> = parts.skip(part_index(part)).step_by(2).flatten().copied().collect();
    Literal::from_bytes(&shape, bytes).expect("each part is half of the bytes")
}

fn with_last_dim(dims: &[usize], size: usize) -> Dims {
    dims.iter().copied().chain([size]).collect()
}

/// The bytes of `node` as the real array that has the bytes of `shape`.
fn as_reals<'e>(node: Node<'e>, shape: &ArrayShape) -> Node<'e> {
    if !shape.element_type().is_complex() {
        return node;
    }
    reinterpret(node, shape.element_type().real_type(), &with_last_dim(shape.dims(), 2))
}

fn bitcast<'e>(operand: Node<'e>, result: &ArrayShape) -> Node<'e> {
    reinterpret(as_reals(as_reals(operand, &operand.array()), result), result.element_type(), result.dims())
}

fn pack<'e>(
    emitter: &'e Emitter<'e>,
    instruction: &Instruction,
    operands: &[Node<'e>],
) -> Result<Option<Node<'e>>, PassError> {
    let result = instruction.array();
    if let Op::Unary(part) = instruction.op {
        let (pairs, index) = (as_reals(operands[0], &operands[0].array()), part_index(part));
        return Ok(Some(pairs.slice_in(result.rank(), index..index + 1).reshape(result.dims())));
    }
    let parts = [operands[0], operands[1]].map(|part| part.reshape(&with_last_dim(result.dims(), 1)));
    Ok(Some(reinterpret(emitter.concatenate(&parts, result.rank()), result.element_type(), result.dims())))
}
