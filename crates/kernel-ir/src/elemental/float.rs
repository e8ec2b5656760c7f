//! Ops on floats.

use hlo_ir::{BinaryOp, ElementType, UnaryOp};

use super::round;
use crate::math::{self, at_least, at_most, copy_sign, float_constant, mantissa_bits, two_to};
use crate::{Binary, Unary, Value};

fn is_16_bit(ty: ElementType) -> bool {
    matches!(ty, ElementType::F16 | ElementType::BF16)
}

fn round_inexact(ty: ElementType, x: Value<'_>) -> Value<'_> {
    if is_16_bit(ty) && x.builder().arithmetic().excess_precision { x } else { round(ty, x) }
}

/// Rounds the result of an op, such as `floor`, that is exact in any 16-bit type. Smaller types still need rounding:
/// some have no negative zero, and in some the next integer is out of range.
fn round_exact(ty: ElementType, x: Value<'_>) -> Value<'_> {
    if is_16_bit(ty) { x } else { round(ty, x) }
}

pub(super) fn unary(op: UnaryOp, ty: ElementType, x: Value<'_>) -> Value<'_> {
    let inexact = match op {
        UnaryOp::Abs => return x.abs(),
        UnaryOp::IsFinite => return x.abs().lt(f64::INFINITY),
        UnaryOp::Sign => return x.abs().gt(0.0).select(copy_sign(x.like(1.0), x), x),
        UnaryOp::Negate => return round_exact(ty, -x),
        UnaryOp::Ceil => return round_exact(ty, x.unary(Unary::Ceil)),
        UnaryOp::Floor => return round_exact(ty, x.unary(Unary::Floor)),
        UnaryOp::RoundNearestEven => return round_exact(ty, x.unary(Unary::RoundEven)),
        UnaryOp::RoundNearestAfz => return round_exact(ty, round_half_away(x)),
        UnaryOp::Acos => math::acos(x),
        UnaryOp::Acosh => math::acosh(x),
        UnaryOp::Asin => math::asin(x),
        UnaryOp::Asinh => math::asinh(x),
        UnaryOp::Atanh => math::atanh(x),
        UnaryOp::Cbrt => math::cbrt(x),
        UnaryOp::Cos => math::cos(x),
        UnaryOp::Cosh => math::cosh(x),
        UnaryOp::Digamma => math::digamma(x),
        UnaryOp::Erf => math::erf(x),
        UnaryOp::Exp => math::exp(x),
        UnaryOp::Exp2 => math::exp2(x),
        UnaryOp::Expm1 => math::expm1(x),
        UnaryOp::Lgamma => math::lgamma(x),
        UnaryOp::Log => math::log(x),
        UnaryOp::Log1p => math::log1p(x),
        UnaryOp::Log2 => math::log2(x),
        UnaryOp::Logistic => math::logistic(x),
        UnaryOp::Rsqrt => math::rsqrt(x),
        UnaryOp::Sin => math::sin(x),
        UnaryOp::Sinh => math::sinh(x),
        UnaryOp::Sqrt => x.unary(Unary::Sqrt),
        UnaryOp::Tan => math::tan(x),
        UnaryOp::Tanh => math::tanh(x),
        UnaryOp::Clz | UnaryOp::Imag | UnaryOp::Not | UnaryOp::Popcount | UnaryOp::Real => {
            unreachable!("{op:?} is not arithmetic on {ty}")
        }
    };
    round_inexact(ty, inexact)
}

/// Rounds to an integer, with ties away from zero. It adds the float just below one half before truncating, because
/// adding one half itself would round that very float up to 1.
fn round_half_away(x: Value<'_>) -> Value<'_> {
    let below_half = 0.5 - two_to(-mantissa_bits(x) - 2);
    (x + copy_sign(x.like(below_half), x)).unary(Unary::Trunc)
}

pub(super) fn binary<'b>(op: BinaryOp, ty: ElementType, x: Value<'b>, y: Value<'b>) -> Value<'b> {
    let keeps_excess = x.builder().arithmetic().excess_precision;
    let inexact = match op {
        BinaryOp::Maximum => return extremum(Binary::Max, x, y),
        BinaryOp::Minimum => return extremum(Binary::Min, x, y),
        BinaryOp::Remainder => return round_exact(ty, math::remainder(x, y)),
        BinaryOp::Add => x + y,
        BinaryOp::Subtract => x - y,
        BinaryOp::Multiply => x * y,
        BinaryOp::Divide if keeps_excess && ty.bits() == 16 && y.lanes() < x.lanes() => divide_by_scalar(x, y),
        BinaryOp::Divide => x / y,
        BinaryOp::Atan2 => math::atan2(x, y),
        BinaryOp::Power => math::pow(x, y),
        BinaryOp::And
        | BinaryOp::Complex
        | BinaryOp::Mulhi
        | BinaryOp::Or
        | BinaryOp::ShiftLeft
        | BinaryOp::ShiftRightArithmetic
        | BinaryOp::ShiftRightLogical
        | BinaryOp::Xor => unreachable!("{op:?} is not arithmetic on {ty}"),
    };
    if ty == ElementType::BF16 && !keeps_excess && !matches!(op, BinaryOp::Atan2 | BinaryOp::Power) {
        // The operands were `bf16`, so a NaN result has zeros in its low half, and this rounding cannot change it.
        let bits = inexact.to_bits();
        return ((bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff_0000_i64).to_float_bits();
    }
    round_inexact(ty, inexact)
}

/// Divides 16-bit floats by multiplying with the reciprocal. The error is two `f32` roundings, which is thousands of
/// times finer than the type. A tiny divisor is scaled first so that its reciprocal stays finite, and the scaling
/// overflows only if the quotient would.
fn divide_by_scalar<'b>(x: Value<'b>, divisor: Value<'b>) -> Value<'b> {
    let scale = divisor.abs().lt(2f64.powi(-64)).select(divisor.like(2f64.powi(64)), 1.0);
    x * scale * (divisor.like(1.0) / (divisor * scale))
}

/// Emits `Min` or `Max`. If one operand is a constant, a single comparison handles both NaN and the signs of zeros.
fn extremum<'b>(op: Binary, x: Value<'b>, y: Value<'b>) -> Value<'b> {
    let (x, y) = if x.as_constant().is_some() { (y, x) } else { (x, y) };
    let Some(limit) = float_constant(y).filter(|limit| !limit.is_nan()) else {
        return x.binary(op, y);
    };
    let x = x.splat(y.lanes());
    match op {
        Binary::Max if limit == 0.0 && limit.is_sign_positive() => x.le(y).select(y, x),
        Binary::Max => at_least(x, limit),
        _ if limit == 0.0 && limit.is_sign_negative() => x.ge(y).select(y, x),
        _ => at_most(x, limit),
    }
}
