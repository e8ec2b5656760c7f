//! Expands the ops that are algorithms rather than single loops.

mod batch_norm;
mod bitcast_convert;
mod branchless;
mod cholesky;
pub(super) mod map;
mod matrices;
mod mixed_types;
mod ragged_dot;
pub(super) mod random_bits;
pub(super) mod select_and_scatter;
mod stochastic_convert;
mod triangular_solve;

use hlo_ir::{Computation, ElementType, Instruction, Module, Op};

use crate::PassError;
use crate::emit::rewrite;

/// Combiners and mapped computations must contain no calls. The returned module may have nested tuples.
pub(crate) fn run(module: Module) -> Result<Module, PassError> {
    rewrite(branchless::run(module)?, applies, |emitter, instruction, operands| {
        Ok(Some(match &instruction.op {
            Op::BatchNorm { kind, epsilon_bits, feature_index } => {
                batch_norm::expand(*kind, f32::from_bits(*epsilon_bits), *feature_index, operands, &instruction.shape)
            }
            Op::BitcastConvert => bitcast_convert::expand(operands[0], instruction.array()),
            Op::Cholesky { lower } => cholesky::expand(operands[0], *lower),
            Op::Convolution(_) | Op::Dot(_) => mixed_types::product(&instruction.op, operands, instruction.array()),
            Op::GetDimensionSize { dimension } => {
                emitter.scalar(ElementType::S32, operands[0].dims()[*dimension] as f64)
            }
            Op::Map { to_apply } => map::expand(emitter, &emitter.callee(*to_apply), operands, instruction.array()),
            Op::RaggedDot(ragged) => ragged_dot::expand(ragged, operands, instruction.array()),
            Op::RngBitGenerator(algorithm) => {
                random_bits::expand(*algorithm, operands[0], instruction.shape.leaves()[1])
            }
            Op::SelectAndScatter { window, select, scatter } => {
                select_and_scatter::expand(window, *select, *scatter, operands)
            }
            Op::StochasticConvert => {
                stochastic_convert::expand(operands[0], operands[1], instruction.array().element_type())
            }
            Op::TriangularSolve(options) => triangular_solve::expand(*options, operands[0], operands[1]),
            _ => return Ok(None),
        }))
    })
}

pub(crate) fn applies(instruction: &Instruction, computation: &Computation) -> bool {
    let mut operands = instruction.operands.iter().map(|&id| computation[id].array());
    match instruction.op {
        Op::BatchNorm { .. }
        | Op::Cholesky { .. }
        | Op::GetDimensionSize { .. }
        | Op::Map { .. }
        | Op::RaggedDot(_)
        | Op::RngBitGenerator(_)
        | Op::SelectAndScatter { .. }
        | Op::StochasticConvert
        | Op::TriangularSolve(_) => true,
        Op::Conditional { .. } => branchless::could_be_combiner(computation),
        Op::BitcastConvert => operands.any(|operand| operand.rank() != instruction.array().rank()),
        Op::Convolution(_) | Op::Dot(_) => {
            let result_type = instruction.array().element_type();
            operands.any(|operand| mixed_types::needs_conversion(operand.element_type(), result_type))
        }
        _ => false,
    }
}
