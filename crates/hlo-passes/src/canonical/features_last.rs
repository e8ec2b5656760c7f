//! Moves the features of a convolution's images innermost, where that opens the way to Winograd's method.
//!
//! The transposes are views, so fusion joins them with the padding before the convolution and the ops after it. Between
//! two such convolutions they cancel, and the images stay in the new layout.

use hlo_ir::{ArrayShape, Convolution, Dims, ElementType};

use super::contraction;
use crate::PassOptions;
use crate::node::Node;

/// With fewer features or pixels, or with features that leave vectors partly empty, the transposes gain nothing.
const MIN_FEATURES: usize = 32;
const FEATURE_MULTIPLE: usize = 16;
const MIN_PIXELS: usize = 512;
const MIN_SIDE: usize = 7;

/// Emits the convolution with its features innermost, or returns `None` if it should keep its layout.
pub(super) fn transposed<'e>(
    original: &Convolution,
    operands: &[Node<'e>],
    result: &ArrayShape,
    options: PassOptions,
) -> Option<Node<'e>> {
    let (&[input_height, input_width], &[height, width]) = (&original.input_spatial[..], &original.output_spatial[..])
    else {
        return None;
    };
    let input_order = [original.input_batch, input_height, input_width, original.input_feature];
    let output_order = [original.output_batch, height, width, original.output_feature];
    let dims @ [images, height, width, outputs] = output_order.map(|dim| result.dims()[dim]);
    let inputs = operands[0].dims()[original.input_feature];
    let suits = options.target.has_winograd
        && options.may_round_differently(&original.precision)
        && operands[0].element_type() == ElementType::F32
        && original.feature_group_count * original.batch_group_count == 1
        && original
            .window
            .iter()
            .all(|dim| (dim.size, dim.stride, dim.base_dilation, dim.window_dilation) == (3, 1, 1, 1))
        && [inputs, outputs]
            .iter()
            .all(|&features| features >= MIN_FEATURES && features.is_multiple_of(FEATURE_MULTIPLE))
        && height.min(width) >= MIN_SIDE
        && images * height * width >= MIN_PIXELS;
    if !suits || (original.input_feature, original.output_feature) == (3, 3) {
        return None;
    }
    let spatial = Dims::from_slice(&[1, 2]);
    let convolution = Convolution {
        input_batch: 0,
        input_spatial: spatial.clone(),
        input_feature: 3,
        output_batch: 0,
        output_spatial: spatial,
        output_feature: 3,
        ..original.clone()
    };
    let operands = [operands[0].transpose(&input_order), operands[1]];
    let restore = [0, 1, 2, 3].map(|dim| output_order.iter().position(|&old| old == dim).expect("all are listed"));
    let shape = ArrayShape::new(result.element_type(), &dims);
    Some(contraction::convolution(&convolution, &operands, &shape, options).transpose(&restore))
}
