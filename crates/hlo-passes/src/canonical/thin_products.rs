//! Products with few columns, which a fused loop computes faster than the CPU's GEMM.
//!
//! The GEMM puts columns in the lanes of its vectors, so it would leave most lanes empty. A loop can fill them along
//! the rows, if the depth is short too, as when points are rotated. Or it can fill them along a long depth, as in a
//! convolution that ends in RGB. The small operand is then transposed first, so that it is contiguous along the depth.

use hlo_ir::{ArrayShape, Dims, Dot, Op};

use crate::node::Node;

const MAX_COLUMNS: usize = 3;
/// The contiguous part of the depth must fill a vector.
const MIN_RUN: usize = 16;
/// With less depth, adding up the lanes of each sum takes most of the time.
const MIN_DEPTH: usize = 64;
/// A larger stride takes a gather.
const MAX_STRIDE: usize = 4;
/// Threads divide only the rows of the fused loop, so the product needs this many rows.
const MIN_ROWS: usize = 64;

/// A matrix is small if a loop across the rows of the other operand can transpose their elements in registers.
const MAX_SMALL_COLUMNS: usize = 12;
const MAX_SMALL_DEPTH: usize = 32;
const MAX_SMALL_ELEMENTS: usize = 160;
/// The vectorizer gathers the rows of a smaller array instead of transposing them.
const MIN_TRANSPOSED_ELEMENTS: usize = 4096;

pub(super) fn is_thin(op: &Op, operands: [&ArrayShape; 2], result: &ArrayShape) -> bool {
    matches!(op, Op::Dot(dot) if applies_small_matrix(dot, operands))
        || depth_order(op, operands, result).is_some()
        || strides_across_pixels(op, operands)
}

/// Whether one operand is a small matrix, and the other many short rows along the depth.
fn applies_small_matrix(dot: &Dot, [lhs, rhs]: [&ArrayShape; 2]) -> bool {
    let size_of = |dims: &[usize]| dims.iter().map(|&dim| lhs.dims()[dim]).product::<usize>();
    let (batch, depth) = (size_of(&dot.lhs_batch), size_of(&dot.lhs_contracting));
    let applies = |small: &ArrayShape, large: &ArrayShape, contracting: &[usize], max_depth: usize| {
        let [columns, rows] = [small, large].map(|operand| operand.element_count() / (batch * depth).max(1));
        (2..=MAX_SMALL_COLUMNS).contains(&columns)
            && columns * depth <= MAX_SMALL_ELEMENTS
            && rows >= MIN_ROWS
            && (rows * batch * columns.min(depth) >= MIN_TRANSPOSED_ELEMENTS || columns.max(depth) <= MAX_STRIDE)
            && depth <= max_depth
            && contiguous_run(large, contracting) == depth
    };
    // With the small matrix on the left, the rows are read again for each of its columns.
    applies(rhs, lhs, &dot.lhs_contracting, MAX_SMALL_DEPTH) || applies(lhs, rhs, &dot.rhs_contracting, MAX_STRIDE)
}

/// The number of adjacent elements of `array` that a sum over the dimensions `contracting` reads in one stretch.
fn contiguous_run(array: &ArrayShape, contracting: &[usize]) -> usize {
    let is_summed = |&dim: &usize| contracting.contains(&dim) || array.dims()[dim] == 1;
    (0..array.rank()).rev().take_while(is_summed).map(|dim| array.dims()[dim]).product()
}

fn innermost(array: &ArrayShape) -> Option<usize> {
    array.dims().iter().rposition(|&size| size > 1)
}

/// Decides whether to vectorize `op` along its depth. If so, returns the contracted dimensions of the right operand, in
/// the order that they have in the left operand.
pub(super) fn depth_order(op: &Op, [lhs, rhs]: [&ArrayShape; 2], result: &ArrayShape) -> Option<Dims> {
    let size_of = |dims: &[usize]| dims.iter().map(|&dim| rhs.dims()[dim]).product::<usize>();
    // Pairs of dimensions of the two operands, the number of columns, and the contiguous part of the depth.
    let (mut depth, columns, run): (Vec<(usize, usize)>, _, usize) = match op {
        Op::Dot(dot) => {
            let columns = rhs.element_count().checked_div(size_of(&dot.rhs_contracting) * size_of(&dot.rhs_batch))?;
            let depth = dot.lhs_contracting.iter().copied().zip(dot.rhs_contracting.iter().copied());
            // The GEMM has kernels for one column.
            (columns > 1).then(|| (depth.collect(), columns, contiguous_run(lhs, &dot.lhs_contracting)))?
        }
        Op::Convolution(convolution) => {
            let columns = rhs.dims()[convolution.kernel_output_feature];
            let suits = convolution.feature_group_count * convolution.batch_group_count == 1
                && Some(convolution.input_feature) == innermost(lhs)
                && (columns == 1 || Some(convolution.output_feature) == innermost(result));
            let spatial = convolution.input_spatial.iter().copied().zip(convolution.kernel_spatial.iter().copied());
            let depth = spatial.chain([(convolution.input_feature, convolution.kernel_input_feature)]);
            suits.then(|| (depth.collect(), columns, lhs.dims()[convolution.input_feature]))?
        }
        _ => return None,
    };
    depth.sort_unstable();
    let order: Dims = depth.into_iter().map(|(_, in_rhs)| in_rhs).collect();
    let is_thin = columns <= MAX_COLUMNS && result.element_count() >= MIN_ROWS * columns;
    (is_thin && run >= MIN_RUN && size_of(&order) >= MIN_DEPTH).then_some(order)
}

/// Whether `op` is a convolution to few features that strides along its input's innermost dimension. The GEMM would
/// pack that input element by element, whereas a fused loop across the pixels loads and shuffles whole vectors.
fn strides_across_pixels(op: &Op, [lhs, rhs]: [&ArrayShape; 2]) -> bool {
    let Op::Convolution(convolution) = op else { return false };
    let mut windows = convolution.window.iter().zip(&convolution.input_spatial);
    rhs.dims()[convolution.kernel_output_feature] <= MAX_COLUMNS
        && windows.any(|(window, &dim)| Some(dim) == innermost(lhs) && (2..=MAX_STRIDE).contains(&window.stride))
}

/// Moves the `depth` of the right operand behind its other dimensions, and changes `op` to match.
pub(super) fn with_depth_last<'e>(op: &mut Op, rhs: Node<'e>, depth: &[usize]) -> Node<'e> {
    let renumbered: Vec<&mut usize> = match op {
        Op::Dot(dot) => dot.rhs_batch.iter_mut().chain(&mut dot.rhs_contracting).collect(),
        Op::Convolution(convolution) => {
            let features = [&mut convolution.kernel_input_feature, &mut convolution.kernel_output_feature];
            convolution.kernel_spatial.iter_mut().chain(features).collect()
        }
        _ => unreachable!("only these have a depth"),
    };
    let order: Dims = (0..rhs.dims().len()).filter(|dim| !depth.contains(dim)).chain(depth.iter().copied()).collect();
    for dim in renumbered {
        *dim = order.iter().position(|old| old == dim).expect("the order has every dimension");
    }
    let dims = rhs.dims();
    match order.iter().filter(|&&dim| dims[dim] > 1).is_sorted() {
        true => rhs.reshape(&order.iter().map(|&dim| dims[dim]).collect::<Dims>()),
        false => rhs.transpose(&order),
    }
}
