//! The price of computing an element, by which fusion and vectorization weigh their choices.

use hlo_ir::{BinaryOp, Op, UnaryOp};

/// Roughly the vector instructions that `op` takes per element.
pub fn op_cost(op: &Op) -> usize {
    use UnaryOp::*;
    match op {
        Op::Unary(Abs | Ceil | Floor | IsFinite | Negate | Not | Sign | Real | Imag | RoundNearestEven) => 1,
        Op::Unary(Sqrt | Rsqrt | Clz | Popcount | RoundNearestAfz) | Op::Binary(BinaryOp::Divide) => 6,
        Op::Binary(BinaryOp::Power | BinaryOp::Atan2 | BinaryOp::Remainder) => 50,
        Op::Unary(Digamma | Lgamma) => 150,
        Op::Unary(_) => 20,
        Op::Gather(_) | Op::Transpose { .. } => 8,
        Op::Pad(_) | Op::Concatenate { .. } => 2,
        Op::Constant(_) | Op::Iota { .. } | Op::Reshape | Op::Broadcast { .. } | Op::Slice(_) | Op::DynamicSlice => 0,
        _ => 1,
    }
}
