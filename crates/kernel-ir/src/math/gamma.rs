//! The logarithm of the gamma function and its derivative, computed in `F64` for both types.
//!
//! From 8 up, each is its asymptotic series. Below 8, the recurrence `Γ(x + 1) = x Γ(x)` moves the argument into an
//! interval of length one. The function's zero in that interval is factored out of the polynomial, so the error stays
//! relative. Negative arguments are reflected, and their error is relative to the two terms of that formula.

use std::f64::consts::PI;

use super::coefficients::{BERNOULLI, DIGAMMA, DIGAMMA_ROOT_PARTS, LGAMMA};
use super::trigonometry::double_sine;
use super::{horner, log};
use crate::{Cast, Scalar, Unary, Value};

const ASYMPTOTIC_FROM: f64 = 8.0;
const HALF_LOG_TAU: f64 = 0.918_938_533_204_672_8;

pub(crate) fn lgamma(x: Value<'_>) -> Value<'_> {
    with_reflection(x, positive_lgamma, |mirrored, fraction| {
        let reflected = -log(double_sine(fraction.abs() * PI, 0) * PI.recip()) - mirrored;
        fraction.abs().gt(0.0).select(reflected, f64::INFINITY)
    })
}

pub(crate) fn digamma(x: Value<'_>) -> Value<'_> {
    with_reflection(x, positive_digamma, |mirrored, fraction| {
        let cosine = double_sine((-fraction.abs() + 0.5) * PI, 0);
        fraction.abs().gt(0.0).select(mirrored - cosine * PI / double_sine(fraction * PI, 0), f64::NAN)
    })
}

/// For a negative `x`, `reflect` is given the function at `1 - x`, and `x` less the nearest integer.
fn with_reflection<'b>(
    x: Value<'b>,
    of_positive: fn(Value<'b>) -> Value<'b>,
    reflect: impl FnOnce(Value<'b>, Value<'b>) -> Value<'b>,
) -> Value<'b> {
    let wide = x.cast(Cast::Signed, Scalar::F64);
    let is_negative = wide.lt(0.0);
    let usual = of_positive(is_negative.select(-wide + 1.0, wide));
    let reflected = || is_negative.select(reflect(usual, wide - wide.unary(Unary::RoundEven)), usual);
    x.builder().replace_if_any(is_negative, usual, reflected).cast(Cast::Signed, x.scalar())
}

/// `x - 1`, `x - 2` and so on, as far as the recurrence can need them.
fn steps_down(x: Value<'_>) -> impl Iterator<Item = Value<'_>> {
    (1..ASYMPTOTIC_FROM as u8 - 1).map(move |step| x - f64::from(step))
}

/// `Σ B(n) zⁿ⁻² / divisor(n)`, for even `n` from 2.
fn asymptotic_series(z: Value<'_>, divisor: fn(f64) -> f64) -> Value<'_> {
    let coefficient = |(number, k): (&f64, u8)| number / divisor(2.0 * f64::from(k));
    horner(z * z, &BERNOULLI.iter().zip(1..).map(coefficient).collect::<Vec<_>>())
}

fn positive_lgamma(x: Value<'_>) -> Value<'_> {
    // The polynomial covers 1.25 to 2.25. Gamma in that interval is multiplied by `factor` to reach a larger `x`, and
    // divided by it to reach a smaller one.
    let (is_large, is_below) = (x.ge(ASYMPTOTIC_FROM), x.lt(1.25));
    let product = steps_down(x).fold(x.like(1.0), |product, y| y.ge(1.25).select(product * y, product));
    let factor = is_below.select(x.lt(0.25).select(x.mul_add(x, x), x), product);
    let logarithm = log(is_large.select(x, factor));
    let t = x - ((x - 0.25).unary(Unary::Floor) + 1.0);
    let small = t.mul_add(horner(t, LGAMMA), is_below.select(-logarithm, logarithm));

    let inverse = x.like(1.0) / x;
    let rest = inverse.mul_add(asymptotic_series(inverse, |n| n * (n - 1.0)), HALF_LOG_TAU - 0.5);
    is_large.select((x - 0.5).mul_add(logarithm - 1.0, rest), small)
}

fn positive_digamma(x: Value<'_>) -> Value<'_> {
    // The recurrence adds reciprocals. They are brought to one denominator, so that one division serves both ranges.
    let (is_large, is_below) = (x.ge(ASYMPTOTIC_FROM), x.lt(1.0));
    let start = [is_below.select(x.like(-1.0), 0.0), is_below.select(x, 1.0)];
    let [numerator, denominator] = steps_down(x).fold(start, |[numerator, denominator], y| {
        let counts = y.ge(1.0);
        [counts.select(numerator.mul_add(y, denominator), numerator), counts.select(denominator * y, denominator)]
    });
    let quotient = is_large.select(x.like(1.0), numerator) / is_large.select(x, denominator);
    let t = x - x.unary(Unary::Floor);
    let small = (t - DIGAMMA_ROOT_PARTS[0] - DIGAMMA_ROOT_PARTS[1]).mul_add(horner(t - 0.5, DIGAMMA), quotient);

    let rest = quotient * quotient.mul_add(asymptotic_series(quotient, |n| n), 0.5);
    is_large.select(log(x) - rest, small)
}
