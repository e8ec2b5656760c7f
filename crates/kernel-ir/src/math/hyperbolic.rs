//! The hyperbolic functions and their inverses.

use std::f64::consts::{LN_2, LOG2_E};

use super::coefficients::{SINH, TANH};
use super::exponential::half_exp;
use super::{clamp, copy_sign, exponent_bias, from_exponent, log1p, odd_polynomial, round_product};
use crate::{Unary, Value};

/// Adding 1 to a float this large changes nothing, yet its square does not overflow.
const HUGE: f64 = 1e17;

/// Splits `x` as `a + r` with `a = k ln(2) / 2`, and applies the addition formula for tanh. That needs only a
/// polynomial for `tanh(r)`, since `tanh(a)` is `(2ᵏ - 1) / (2ᵏ + 1)`.
pub(crate) fn tanh(x: Value<'_>) -> Value<'_> {
    let x = clamp(x, -20.0, 20.0);
    let k = round_product(x, 2.0 * LOG2_E, exponent_bias(x));
    let rest = odd_polynomial(k.value.mul_add(-0.5 * LN_2, x), TANH);
    let power = from_exponent(k.bits);
    let above = power + 1.0;
    // Negated, so that a zero is -0 and leaves the sign of `rest` alone.
    let below = -(x.like(1.0) - power);
    above.mul_add(rest, below) / below.mul_add(rest, above)
}

pub(crate) fn sinh(x: Value<'_>) -> Value<'_> {
    let half = half_exp(x.abs());
    x.abs().lt(1.0).select(odd_polynomial(x, SINH), copy_sign(half - x.like(0.25) / half, x))
}

pub(crate) fn cosh(x: Value<'_>) -> Value<'_> {
    let half = half_exp(x.abs());
    half + x.like(0.25) / half
}

/// `log1p(usual)`, or `log(2x)` if `x` is so large that `usual` may have overflowed.
fn log1p_or_log_of_double<'b>(usual: Value<'b>, x: Value<'b>) -> Value<'b> {
    let huge = x.gt(HUGE);
    log1p(huge.select(x, usual)) + huge.select(x.like(LN_2), 0.0)
}

pub(crate) fn asinh(x: Value<'_>) -> Value<'_> {
    let square = x * x;
    let usual = x.abs() + square / ((square + 1.0).unary(Unary::Sqrt) + 1.0);
    copy_sign(log1p_or_log_of_double(usual, x.abs()), x)
}

pub(crate) fn acosh(x: Value<'_>) -> Value<'_> {
    let excess = x - 1.0;
    let usual = excess + excess.mul_add(excess, excess + excess).unary(Unary::Sqrt);
    x.lt(1.0).select(x.like(f64::NAN), log1p_or_log_of_double(usual, x))
}

pub(crate) fn atanh(x: Value<'_>) -> Value<'_> {
    let magnitude = x.abs();
    let half_ratio = magnitude + x * x / (x.like(1.0) - magnitude);
    magnitude.gt(1.0).select(x.like(f64::NAN), copy_sign(log1p(half_ratio + half_ratio) * 0.5, x))
}
