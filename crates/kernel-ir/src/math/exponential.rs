//! Exponentials: `exp(x) = 2ᵏ exp(r)`, where `r = x - k ln(2)` is small enough for a polynomial.

use std::f64::consts::LOG2_E;

use super::coefficients::{EXP, EXP2, EXPM1, LN_2_PARTS};
use super::{
    Rounded, at_most, by_type, clamp, exponent_bias, from_exponent, horner, numbers, polynomial, round_product, two_to,
};
use crate::Value;

/// Gives `k`, with `offset` added to its bits, and `r`.
fn reduce(x: Value<'_>, offset: i64) -> (Rounded<'_>, Value<'_>) {
    let k = round_product(x, LOG2_E, offset);
    (k, numbers(x, LN_2_PARTS).iter().fold(x, |rest, &part| k.value.mul_add(-part, rest)))
}

/// `x * 2ᵏ`, where the bits of `k` are offset by twice the exponent bias. The power is applied as two factors, because
/// one float cannot cover the range from subnormal results to infinite ones. Only the second product rounds.
pub(super) fn scale<'b>(x: Value<'b>, k: Rounded<'b>) -> Value<'b> {
    let half = k.bits >> 1;
    x * from_exponent(half) * from_exponent(k.bits - half)
}

/// Limits `x` to just outside the range where `exp(x)` is finite and not zero.
pub(super) fn clamp_argument(x: Value<'_>) -> Value<'_> {
    clamp(x, underflow_limit(x), overflow_limit(x))
}

fn underflow_limit(x: Value<'_>) -> f64 {
    by_type(x, -105.0, -746.0)
}

/// An argument at which even `exp(x) / 2` overflows.
fn overflow_limit(x: Value<'_>) -> f64 {
    by_type(x, 90.0, 711.0)
}

/// `exp(r)` times two to the `exponent`.
fn scaled_polynomial(r: Value<'_>, exponent: i64) -> Value<'_> {
    horner(r, &numbers(r, EXP).iter().map(|&coefficient| coefficient * two_to(exponent)).collect::<Vec<_>>())
}

pub(crate) fn exp(x: Value<'_>) -> Value<'_> {
    // Part of the scale is moved into the polynomial, so that for the lowest `k` one of the two factors is exactly
    // zero. The masked scores of a softmax then give zero without an underflow, which CPUs handle slowly.
    let lead = 2 * exponent_bias(x) + (underflow_limit(x) * LOG2_E).round() as i64 - 1;
    let (k, r) = reduce(clamp_argument(x), 2 * exponent_bias(x) - lead);
    scale(scaled_polynomial(r, lead), k)
}

/// `exp(x) / 2` for `x >= 0`.
pub(super) fn half_exp(x: Value<'_>) -> Value<'_> {
    let (k, r) = reduce(at_most(x, overflow_limit(x)), 2 * exponent_bias(x) - 1);
    scale(polynomial(r, EXP), k)
}

pub(crate) fn exp2(x: Value<'_>) -> Value<'_> {
    let x = clamp(x, by_type(x, -152.0, -1077.0), by_type(x, 129.0, 1025.0));
    let k = round_product(x, 1.0, 2 * exponent_bias(x));
    scale(polynomial(x - k.value, EXP2), k)
}

pub(crate) fn expm1(x: Value<'_>) -> Value<'_> {
    // Half of the result is computed, since 2ᵏ overflows a little before the result does.
    let (k, r) = reduce(clamp(x, -40.0, by_type(x, 89.0, 710.0)), exponent_bias(x) - 1);
    let half_scale = from_exponent(k.bits);
    let half = (r * r).mul_add(polynomial(r, EXPM1), r).mul_add(half_scale, half_scale - 0.5);
    x.abs().lt(two_to(-60)).select(x, half + half)
}

pub(crate) fn logistic(x: Value<'_>) -> Value<'_> {
    // The exponential is never large here, so a single factor can reach the subnormals if the polynomial is scaled
    // down.
    let headroom: i64 = 64;
    let (k, r) = reduce(clamp(x, underflow_limit(x), 40.0), exponent_bias(x) + headroom);
    let exponential = scaled_polynomial(r, -headroom) * from_exponent(k.bits);
    exponential / (exponential + 1.0)
}
