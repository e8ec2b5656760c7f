//! Dots and convolutions whose operands have other types than the result.
//!
//! A dot's `algorithm` rounds nothing, as on XLA:CPU: frameworks convert the operands themselves.

use hlo_ir::{ArrayShape, ElementType, Op};

use crate::canonical::widens_quantized;
use crate::node::Node;

/// Matrix kernels widen floats and quantized integers as they read them, which saves a converted copy.
pub(super) fn needs_conversion(operand: ElementType, result: ElementType) -> bool {
    operand != result && !(operand.is_float() && result.is_float()) && !widens_quantized(operand, result)
}

/// Emits the dot or convolution `op` on operands that a matrix kernel accepts.
pub(super) fn product<'e>(op: &Op, operands: &[Node<'e>], result: &ArrayShape) -> Node<'e> {
    let result_type = result.element_type();
    let converted = [operands[0], operands[1]].map(|operand| {
        if needs_conversion(operand.element_type(), result_type) { operand.convert(result_type) } else { operand }
    });
    operands[0].emitter().push(op.clone(), &converted, result.without_layout())
}
