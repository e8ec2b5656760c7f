//! Rewrites ops into the canonical forms that fusion and `hlo-indexing` expect, and that run fast.

mod contraction;
mod input_dilation;
mod reduce;
mod thin_products;
mod window;

use hlo_ir::{ElementKind, ElementType, Instruction, Module, Op, Shape};

use crate::emit::rewrite;
use crate::node::Node;
use crate::{PassError, PassOptions};

pub(crate) use contraction::{runs_as_gemm, widens_quantized};

pub(crate) fn run(module: Module, options: PassOptions) -> Result<Module, PassError> {
    let applies = |instruction: &Instruction, _: &_| {
        matches!(
            instruction.op,
            Op::OptBarrier
                | Op::Dot(_)
                | Op::Convolution(_)
                | Op::Reduce { .. }
                | Op::ReduceWindow { .. }
                | Op::TopK { .. }
                | Op::Conditional { .. }
        )
    };
    rewrite(module, applies, |_, instruction, operands| {
        Ok(match &instruction.op {
            // The barrier only had to keep simplification away from its operand, and simplification is over.
            Op::OptBarrier => Some(operands[0]),
            Op::Dot(_) => Some(contraction::accumulated(
                instruction.op.clone(),
                [operands[0], operands[1]],
                instruction.array(),
                options,
            )),
            Op::Convolution(convolution) => {
                Some(contraction::convolution(convolution, operands, instruction.array(), options))
            }
            Op::Reduce { .. } if options.target.splits_long_reductions => None,
            Op::Reduce { dimensions, combiner } => reduce::in_two_stages(operands, dimensions, *combiner),
            Op::ReduceWindow { window, combiner } => Some(window::reduce_window(operands, window, *combiner)),
            // The runtime selects a branch by an integer. True converts to 1, so the true branch must come second.
            Op::Conditional { branches } => (operands[0].element_type() == ElementType::Pred).then(|| {
                let swapped = Op::Conditional { branches: vec![branches[1], branches[0]] };
                let operands = [operands[0].convert(ElementType::S32), operands[2], operands[1]];
                operands[0].emitter().push(swapped, &operands, instruction.shape.clone())
            }),
            _ => top_k_of_whole_bytes(instruction, operands[0]),
        })
    })
}

/// Widens the operand of a top-k if the runtime cannot order its type: signed integers narrower than a byte, and floats
/// narrower than 16 bits.
fn top_k_of_whole_bytes<'e>(instruction: &Instruction, operand: Node<'e>) -> Option<Node<'e>> {
    let narrow = operand.element_type();
    let wide = match narrow.kind() {
        ElementKind::Signed if narrow.bits() < 8 => ElementType::S8,
        ElementKind::Float if narrow.bits() < 16 => ElementType::F32,
        _ => return None,
    };
    let shapes = instruction.shape.leaves();
    let shape = Shape::tuple([shapes[0].with_element_type(wide).into(), shapes[1].clone().into()]);
    let top = operand.emitter().push(instruction.op.clone(), &[operand.convert(wide)], shape);
    Some(operand.emitter().tuple(&[top.element(0).convert(narrow), top.element(1)]))
}
