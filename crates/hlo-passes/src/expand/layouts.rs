//! Turns the layouts of `bitcast` and of custom calls into explicit transposes, so that every array can be row-major.
//! Also replaces the custom calls that stand for ordinary ops.

use hlo_ir::{ArrayShape, CustomCall, Dims, ElementType, Instruction, Module, Op, Shape, UnaryOp};

use super::build::{assemble, from_parts, parts, reinterpret};
use super::composite::random_bits::threefry;
use crate::PassError;
use crate::emit::{Emitter, rewrite};
use crate::node::Node;

/// JAX's generator of random bits, when it lowers for CUDA. The operands are two keys and the two words of a block.
const CUDA_THREEFRY: &str = "cu_threefry2x32_ffi";

/// Afterwards no layout has any meaning. A `bitcast` remains only where no conversion can reinterpret the bytes.
pub(crate) fn run(module: Module) -> Result<Module, PassError> {
    rewrite(module, |instruction, _| applies(&instruction.op), expand)
}

fn applies(op: &Op) -> bool {
    match op {
        Op::Bitcast => true,
        Op::CustomCall(call) => {
            call.operand_layouts.is_some()
                || call.is_intrinsic()
                || named_function(call).is_some()
                || call.target == CUDA_THREEFRY
        }
        _ => false,
    }
}

fn expand<'e>(
    emitter: &'e Emitter<'e>,
    instruction: &Instruction,
    operands: &[Node<'e>],
) -> Result<Option<Node<'e>>, PassError> {
    let value = match &instruction.op {
        Op::CustomCall(call) if call.is_identity() => operands[0],
        Op::CustomCall(call) if call.is_top_k() => {
            let values = instruction.shape.leaves()[0];
            emitter.infer(Op::TopK { k: values.dims()[values.rank() - 1], largest: true }, operands)
        }
        Op::CustomCall(call) if call.is_approx_top_k() => approx_top_k(call, operands, &instruction.shape),
        Op::CustomCall(call) if call.is_allocation() => assemble(emitter, &instruction.shape, &mut std::iter::empty()),
        Op::CustomCall(call) if let Some(function) = math_function(call, instruction, operands) => {
            operands[0].unary(function)
        }
        Op::CustomCall(call) if call.target == CUDA_THREEFRY && is_threefry(instruction, operands) => {
            emitter.tuple(&threefry([operands[0], operands[1]], [operands[2], operands[3]]))
        }
        Op::CustomCall(call) if call.operand_layouts.is_none() => return Ok(None),
        Op::CustomCall(call) => row_major_call(emitter, instruction, call, operands),
        _ => from_physical(to_physical(operands[0], &operands[0].array()), instruction.array()),
    };
    // A later `bitcast` of this value reads the declared layout from it, so a copy keeps that layout.
    let lost_layout = instruction.shape.as_array().is_some() && value.shape() != instruction.shape;
    Ok(Some(if lost_layout { emitter.push(Op::Copy, &[value], instruction.shape.clone()) } else { value }))
}

fn named_function(call: &CustomCall) -> Option<UnaryOp> {
    match call.target.as_str() {
        "cpu_lgamma_ffi" | "cu_lgamma_ffi" => Some(UnaryOp::Lgamma),
        "cpu_digamma_ffi" | "cu_digamma_ffi" => Some(UnaryOp::Digamma),
        _ => None,
    }
}

/// The elementwise op that a call stands for. A call with other shapes is left for its handler to refuse.
fn math_function(call: &CustomCall, instruction: &Instruction, operands: &[Node<'_>]) -> Option<UnaryOp> {
    let ([operand], Shape::Array(result)) = (operands, &instruction.shape) else { return None };
    let is_alike = operand.shape().without_layout() == instruction.shape.without_layout();
    let is_laid_out_alike = call.operand_layouts.iter().flatten().all(|layout| *layout == instruction.shape);
    named_function(call).filter(|_| is_alike && is_laid_out_alike && result.element_type().is_float())
}

fn is_threefry(instruction: &Instruction, operands: &[Node<'_>]) -> bool {
    let Some(Shape::Array(first)) = operands.first().map(|operand| operand.shape()) else { return false };
    let words = Shape::array(ElementType::U32, first.dims());
    operands.len() == 4
        && operands.iter().all(|operand| operand.shape().without_layout() == words)
        && instruction.shape.without_layout() == Shape::tuple([words.clone(), words])
}

fn approx_top_k<'e>(call: &CustomCall, operands: &[Node<'e>], shape: &Shape) -> Node<'e> {
    let (emitter, dimension) = (operands[0].emitter(), call.reduction_dim().expect("the verifier has read it"));
    let sort = Op::Sort { dimension, is_stable: true, comparator: call.called_computations[0] };
    let (sorted, k) = (emitter.infer(sort, &operands[..operands.len() / 2]), shape.leaves()[0].dims()[dimension]);
    let starts: Vec<_> = parts(sorted).into_iter().map(|array| array.slice_in(dimension, 0..k)).collect();
    from_parts(emitter, shape, &starts)
}

/// Rewrites a call so that its handler gets arrays with the logical dimensions, but with bytes in the layout that it
/// asked for.
fn row_major_call<'e>(
    emitter: &'e Emitter<'e>,
    instruction: &Instruction,
    call: &CustomCall,
    operands: &[Node<'e>],
) -> Node<'e> {
    let mut call = call.clone();
    let layouts = call.operand_layouts.take().unwrap_or_default();
    let arranged: Vec<_> =
        operands.iter().zip(&layouts).map(|(&operand, layout)| map_laid_out(operand, layout, arrange)).collect();
    let result = emitter.push(Op::CustomCall(Box::new(call)), &arranged, instruction.shape.without_layout());
    map_laid_out(result, &instruction.shape, from_physical)
}

/// Applies `change` to each array of `value` that is not row-major in `shape`.
fn map_laid_out<'e>(value: Node<'e>, shape: &Shape, change: fn(Node<'e>, &ArrayShape) -> Node<'e>) -> Node<'e> {
    let has_layout = shape.leaves().iter().any(|leaf| leaf.minor_to_major().is_some());
    match shape {
        Shape::Array(array) if has_layout => change(value, array),
        Shape::Tuple(elements) if has_layout => {
            let changed: Vec<_> = (elements.iter().enumerate())
                .map(|(index, element)| map_laid_out(value.element(index), element, change))
                .collect();
            value.emitter().tuple(&changed)
        }
        _ => value,
    }
}

fn major_to_minor(shape: &ArrayShape) -> Option<Dims> {
    shape.minor_to_major().map(|layout| layout.iter().rev().copied().collect())
}

/// The array whose row-major bytes are those of `value` in the layout of `shape`.
fn to_physical<'e>(value: Node<'e>, shape: &ArrayShape) -> Node<'e> {
    major_to_minor(shape).map_or(value, |order| value.transpose(&order))
}

fn arrange<'e>(value: Node<'e>, shape: &ArrayShape) -> Node<'e> {
    to_physical(value, shape).reshape(shape.dims())
}

/// Reads the row-major bytes of `bytes` as an array with the type, dimensions and layout of `shape`.
fn from_physical<'e>(bytes: Node<'e>, shape: &ArrayShape) -> Node<'e> {
    let Some(order) = major_to_minor(shape) else { return retype(bytes, shape.element_type(), shape.dims()) };
    let physical_dims: Dims = order.iter().map(|&dim| shape.dims()[dim]).collect();
    let mut inverse: Dims = (0..order.len()).collect();
    inverse.sort_unstable_by_key(|&position| order[position]);
    retype(bytes, shape.element_type(), &physical_dims).transpose(&inverse)
}

/// Like `reinterpret`, but uses elementwise ops if the elements keep their size. Those ops fuse, and are allowed in a
/// combiner.
fn retype<'e>(bytes: Node<'e>, to: ElementType, dims: &[usize]) -> Node<'e> {
    let from = bytes.element_type();
    let is_one_to_one = from != to && from.size_bytes() == to.size_bytes() && !from.is_complex() && !to.is_complex();
    let Some(unsigned) = ElementType::unsigned(to.bits()).filter(|_| is_one_to_one) else {
        return reinterpret(bytes, to, dims);
    };
    let elements = bytes.reshape(dims);
    // The spare bits of a byte are zero, as they are after widening an unsigned number.
    let bits = match ElementType::unsigned(from.bits()).filter(|_| from != ElementType::Pred) {
        Some(_) if from.bits() == to.bits() => elements,
        Some(narrow) => elements.bitcast_convert(narrow).convert(unsigned),
        None => elements.convert(unsigned),
    };
    bits.bitcast_convert(to)
}
