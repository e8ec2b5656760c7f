//! Classifies ops by how they can be fused, and estimates the cost of recomputing a value.

use hlo_indexing::op_cost;
use hlo_ir::{Computation, InstrId, Instruction, Op};

use crate::PassOptions;
use crate::canonical::runs_as_gemm;

/// An inlined `concatenate` evaluates every piece for every element, so one with more pieces than this is stored.
const MAX_INLINED_PIECES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// The op is never part of a fusion.
    Opaque,
    /// The op only changes indices, or needs no operand, so repeating it costs almost nothing.
    View,
    /// The op does a fixed amount of work for each element.
    Map,
    /// The op runs a loop for each element.
    Reduction,
    /// The op can be the root of a fusion, but cannot be inlined into another op.
    Root,
    /// The op is a product that runs on the GEMM. Its fusion holds only ops that describe how the operands are read.
    Gemm,
}

pub(super) fn role(computation: &Computation, instruction: &Instruction, options: PassOptions) -> Role {
    if instruction.shape.leaves().iter().any(|leaf| leaf.element_type().is_complex() || leaf.element_count() == 0) {
        return Role::Opaque;
    }
    match &instruction.op {
        Op::Constant(literal) if literal.shape().rank() == 0 => Role::View,
        Op::Iota { .. }
        | Op::Reshape
        | Op::Broadcast { .. }
        | Op::Transpose { .. }
        | Op::Reverse { .. }
        | Op::Slice(_) => Role::View,
        Op::Concatenate { .. } if instruction.operands.len() > MAX_INLINED_PIECES => Role::Root,
        Op::Pad(_) | Op::Concatenate { .. } | Op::DynamicSlice | Op::Gather(_) => Role::Map,
        Op::DynamicUpdateSlice | Op::Scatter(_) => Role::Root,
        Op::Reduce { .. } | Op::ReduceWindow { .. } if instruction.operands.len() > 2 => Role::Root,
        Op::Reduce { .. } | Op::ReduceWindow { .. } => Role::Reduction,
        op @ (Op::Dot(_) | Op::Convolution(_)) => {
            let operands = [0, 1].map(|side| computation[instruction.operands[side]].array());
            let is_gemm = runs_as_gemm(op, operands, instruction.array(), options);
            if is_gemm { Role::Gemm } else { Role::Reduction }
        }
        op if hlo_indexing::is_elementwise(op) => Role::Map,
        _ => Role::Opaque,
    }
}

/// The cost of computing one element of a value from the nearest values that are likely to be stored anyway.
#[derive(Clone, Copy, Default)]
pub(super) struct Recomputation {
    /// The number of vector instructions, roughly.
    pub(super) cost: usize,
    /// The bytes that are loaded from arrays about as large as the value. Smaller arrays are assumed to stay in cache.
    pub(super) loaded_bytes: usize,
    /// Whether one of those arrays is the result of a GEMM, whose epilogue could compute and store the value for free.
    follows_gemm: bool,
}

/// Estimates the cost for every instruction. An operand's cost is included if the operand is a view, or an elementwise
/// op with no other user, because it would be recomputed too. Any other operand counts as a load.
pub(super) fn recomputations(computation: &Computation, roles: &[Role]) -> Vec<Recomputation> {
    let mut last_user: Vec<Option<InstrId>> = vec![None; roles.len()];
    let mut is_shared = vec![false; roles.len()];
    for (id, instruction) in computation.iter() {
        for operand in &instruction.operands {
            is_shared[operand.index()] |= last_user[operand.index()].replace(id).is_some_and(|other| other != id);
        }
    }
    let mut all: Vec<Recomputation> = Vec::with_capacity(roles.len());
    for (id, instruction) in computation.iter() {
        let mut total = Recomputation { cost: op_cost(&instruction.op), ..Recomputation::default() };
        if matches!(roles[id.index()], Role::View | Role::Map) {
            let is_large = |operand: InstrId| {
                computation[operand].array().element_count() * 4 > instruction.array().element_count()
            };
            for (at, &operand) in instruction.operands.iter().enumerate() {
                if !is_large(operand) || instruction.operands[..at].contains(&operand) {
                    continue;
                }
                let pads_epilogue = matches!(instruction.op, Op::Pad(_)) && all[operand.index()].follows_gemm;
                let part = match roles[operand.index()] {
                    Role::View => all[operand.index()],
                    Role::Map if !is_shared[operand.index()] && !pads_epilogue => all[operand.index()],
                    role => Recomputation {
                        follows_gemm: role == Role::Gemm || (role == Role::Map && all[operand.index()].follows_gemm),
                        cost: 0,
                        loaded_bytes: computation[operand].array().element_type().size_bytes(),
                    },
                };
                total.follows_gemm |= part.follows_gemm;
                total.cost = total.cost.saturating_add(part.cost);
                total.loaded_bytes = total.loaded_bytes.saturating_add(part.loaded_bytes);
            }
        }
        all.push(total);
    }
    all
}
