//! Dots and convolutions: which of them go to the GEMM, and with what types and dimension order.

use hlo_ir::{ArrayShape, Convolution, Dims, ElementType, Op, PadDim};

use super::window::take_padding;
use super::{input_dilation, thin_products};
use crate::PassOptions;
use crate::node::Node;

/// Below this many multiplications for each matrix, the GEMM's packing and dispatch take longer than a generated loop
/// takes for the whole product.
const MIN_GEMM_MULTIPLICATIONS: usize = 2048;

/// With fewer output features per group, as in a depthwise convolution, vectors are better filled across groups.
const MIN_GEMM_FEATURES_PER_GROUP: usize = 4;

/// Whether `op` is a dot or a convolution that goes to the GEMM. Any other is fused as a loop with a sum.
pub(crate) fn runs_as_gemm(op: &Op, [lhs, rhs]: [&ArrayShape; 2], result: &ArrayShape, options: PassOptions) -> bool {
    if options.target.vectorizes_thin_products && thin_products::is_thin(op, [lhs, rhs], result) {
        return false;
    }
    let size_of = |dims: &[usize]| dims.iter().map(|&dim| rhs.dims()[dim]).product::<usize>();
    let (matrix_size, depth) = match op {
        Op::Dot(dot) => (result.element_count() / size_of(&dot.rhs_batch), size_of(&dot.rhs_contracting)),
        Op::Convolution(convolution) => {
            let groups = convolution.feature_group_count * convolution.batch_group_count;
            let features = rhs.dims()[convolution.kernel_output_feature];
            if groups > 1 && features / groups < MIN_GEMM_FEATURES_PER_GROUP {
                return false;
            }
            (result.element_count() / groups, rhs.element_count() / features)
        }
        _ => return false,
    };
    let is_large = matrix_size.saturating_mul(depth) >= MIN_GEMM_MULTIPLICATIONS;
    let has_kernel = match result.element_type() {
        ElementType::S32 => true,
        other => other.is_float() || (options.target.gemm_sums_any_integer && other.is_integer() && other.bits() >= 8),
    };
    has_kernel && matrix_size > 1 && depth > 1 && is_large
}

/// Whether `from` is an integer of 4 or 8 bits, and `to` a type of product that holds all its values.
pub(crate) fn widens_quantized(from: ElementType, to: ElementType) -> bool {
    use ElementType::{BF16, F16, F32, S4, S8, S32, U4, U8};
    matches!((from, to), (S4 | U4 | S8 | U8, BF16 | F16 | F32 | S32))
}

/// Emits `op` with its accumulator's type as its result type, and then converts to the type of `result`.
pub(super) fn accumulated<'e>(
    mut op: Op,
    operands: [Node<'e>; 2],
    result: &ArrayShape,
    options: PassOptions,
) -> Node<'e> {
    let result_type = result.element_type();
    let sum_type = match result_type.is_float() {
        true if [result_type, operands[0].element_type(), operands[1].element_type()].contains(&ElementType::F64) => {
            ElementType::F64
        }
        true => ElementType::F32,
        // The low bits of a sum of products depend only on the low bits of the factors.
        false if sums_in_s32(&op, operands, result, options) => ElementType::S32,
        false => result_type,
    };
    // The GEMM widens narrow types as it reads them. Fusion removes these conversions again in that case.
    let mut operands = operands.map(|operand| match (operand.element_type().bits(), sum_type) {
        (..8, ElementType::S32) => operand.convert(ElementType::S8).convert(sum_type),
        _ => operand.convert(sum_type),
    });
    let thin_depth = thin_products::depth_order(&op, operands.map(Node::array).each_ref(), result);
    if let Some(depth) = thin_depth.filter(|_| options.target.vectorizes_thin_products) {
        operands[1] = thin_products::with_depth_last(&mut op, operands[1], &depth);
    }
    operands[0].emitter().push(op, &operands, result.with_element_type(sum_type)).convert(result_type)
}

/// Whether a product of integers reaches the GEMM only if it is summed in `s32`.
fn sums_in_s32(op: &Op, operands: [Node<'_>; 2], result: &ArrayShape, options: PassOptions) -> bool {
    let (result_type, widened) = (result.element_type(), result.with_element_type(ElementType::S32));
    !options.target.gemm_sums_any_integer
        && result_type.is_integer()
        && result_type.bits() <= 32
        && runs_as_gemm(op, operands.map(Node::array).each_ref(), &widened, options)
}

/// Emits convolutions whose windows only slide: padding, dilation of the input and reversal become ops of their own.
pub(super) fn convolution<'e>(
    original: &Convolution,
    operands: &[Node<'e>],
    result: &ArrayShape,
    options: PassOptions,
) -> Node<'e> {
    let (mut convolution, input, mut kernel) = (original.clone(), operands[0], operands[1]);
    let windows = convolution.window.iter_mut().zip(&original.kernel_spatial);
    let reversed: Dims =
        windows.filter_map(|(window, &dim)| std::mem::take(&mut window.reversed).then_some(dim)).collect();
    if !reversed.is_empty() {
        kernel = kernel.emitter().infer(Op::Reverse { dimensions: reversed }, &[kernel]);
    }
    if let Some(interleaved) = input_dilation::by_phases(&convolution, [input, kernel], result, options) {
        return interleaved;
    }
    let mut padding = vec![PadDim::default(); result.rank()];
    for (window, &dim) in convolution.window.iter_mut().zip(&original.input_spatial) {
        padding[dim] = take_padding(window);
    }
    sliding(convolution, [padded(input, padding), kernel], result, options)
}

/// Pads with zeros. A type that has no zero is widened first.
pub(super) fn padded(array: Node<'_>, padding: Vec<PadDim>) -> Node<'_> {
    match array.element_type() {
        _ if padding.iter().all(|dim| *dim == PadDim::default()) => array,
        ElementType::F8E8M0FNU => array.convert(ElementType::F32).pad(0.0, padding),
        _ => array.pad(0.0, padding),
    }
}

/// Emits a convolution whose window only slides.
pub(super) fn sliding<'e>(
    mut convolution: Convolution,
    [input, kernel]: [Node<'e>; 2],
    result: &ArrayShape,
    options: PassOptions,
) -> Node<'e> {
    let is_grouped = convolution.feature_group_count * convolution.batch_group_count > 1;
    let op = Op::Convolution(Box::new(convolution.clone()));
    if !is_grouped
        || convolution.output_feature <= 1
        || !runs_as_gemm(&op, [&input.array(), &kernel.array()], result, options)
    {
        return accumulated(op, [input, kernel], result, options);
    }
    // Each group is one matrix of the GEMM's batch, so the features must come first in memory.
    let feature = convolution.output_feature;
    let moved = |dim: usize| if dim == feature { 0 } else { dim + usize::from(dim < feature) };
    (convolution.output_feature, convolution.output_batch) = (0, moved(convolution.output_batch));
    convolution.output_spatial.iter_mut().for_each(|dim| *dim = moved(*dim));
    let mut dims = Dims::from_slice(result.dims());
    dims[..=feature].rotate_right(1);
    let shape = ArrayShape::new(result.element_type(), &dims);
    let restore: Dims = (0..result.rank()).map(moved).collect();
    accumulated(Op::Convolution(Box::new(convolution)), [input, kernel], &shape, options).transpose(&restore)
}
