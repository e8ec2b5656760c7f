//! Logarithms: `log(2ᵏ m) = k ln(2) + 2 atanh((m - 1) / (m + 1))`, with `m` between √½ and √2.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

use super::coefficients::LOG;
use super::{by_type, exponent_bias, from_exponent, mantissa_bits, polynomial, two_to};
use crate::Value;

fn sqrt_half_bits(x: Value<'_>) -> i64 {
    by_type(x, i64::from((FRAC_1_SQRT_2 as f32).to_bits()), FRAC_1_SQRT_2.to_bits() as i64)
}

/// The bits of `x`, moved so that the exponent field steps at √2 rather than at 2.
fn centered_bits(x: Value<'_>) -> Value<'_> {
    x.to_bits() + ((exponent_bias(x) << mantissa_bits(x)) - sqrt_half_bits(x))
}

/// `k + exponent_offset(x)` as a float, made without converting an `I64`, which few CPUs can do in a vector.
fn offset_exponent(x: Value<'_>) -> Value<'_> {
    let width = mantissa_bits(x);
    ((centered_bits(x) >> width) | ((exponent_bias(x) + width) << width)).to_float_bits()
}

fn exponent_offset(x: Value<'_>) -> f64 {
    two_to(mantissa_bits(x)) + exponent_bias(x) as f64
}

fn mantissa(x: Value<'_>) -> Value<'_> {
    let mask = (1_i64 << mantissa_bits(x)) - 1;
    ((centered_bits(x) & mask) + sqrt_half_bits(x)).to_float_bits()
}

/// `k` and `m` of a positive normal number.
pub(super) fn split_normal(x: Value<'_>) -> (Value<'_>, Value<'_>) {
    (offset_exponent(x) - exponent_offset(x), mantissa(x))
}

/// `k` and `m` of a positive finite number.
pub(super) fn split(x: Value<'_>) -> (Value<'_>, Value<'_>) {
    let width = mantissa_bits(x);
    let subnormal = x.lt(two_to(1 - exponent_bias(x)));
    let normal = subnormal.select(x * two_to(width), x);
    let offset = subnormal.select(x.like(exponent_offset(x) + width as f64), exponent_offset(x));
    (offset_exponent(normal) - offset, mantissa(normal))
}

/// `log(1 + f)`, for `1 + f` between √½ and √2. The leading term is the exact `f`, so the rounding error of the
/// quotient affects only a small correction.
fn log_near_one(f: Value<'_>) -> Value<'_> {
    let s = f / (f + 2.0);
    let square = s * s;
    s.mul_add(square.mul_add(polynomial(square, LOG), -f), f)
}

/// The logarithm of `x` in any base, given what it is if `x` is positive and finite.
pub(super) fn with_special_values<'b>(x: Value<'b>, usual: Value<'b>) -> Value<'b> {
    let not_positive = x.eq(0.0).select(x.like(f64::NEG_INFINITY), f64::NAN);
    x.gt(0.0).select(x.lt(f64::INFINITY).select(usual, x), not_positive)
}

pub(crate) fn log(x: Value<'_>) -> Value<'_> {
    let (k, m) = split(x);
    with_special_values(x, k.mul_add(LN_2, log_near_one(m - 1.0)))
}

pub(crate) fn log2(x: Value<'_>) -> Value<'_> {
    let (k, m) = split(x);
    with_special_values(x, log_near_one(m - 1.0).mul_add(LOG2_E, k))
}

pub(crate) fn log1p(x: Value<'_>) -> Value<'_> {
    let sum = x + 1.0;
    // `m - 1` is computed from `x`, because the sum `1 + x` has lost the low bits of `x`. The scale is 4 · 2⁻ᵏ, since
    // 2⁻ᵏ itself may be subnormal.
    let biased = centered_bits(sum) >> mantissa_bits(x);
    let scale = from_exponent(biased.like(2 * exponent_bias(x) + 2) - biased);
    let f = x.mul_add(scale, scale - 4.0) * 0.25;
    let usual = (offset_exponent(sum) - exponent_offset(x)).mul_add(LN_2, log_near_one(f));
    x.eq(0.0).select(x, with_special_values(sum, usual))
}
