//! Transcendental functions of `F32` and `F64` values, as inline code that treats every lane alike.
//!
//! Except for the gamma functions, each stays within 3 ULP whether or not `mul_add` is fused. All keep subnormals, and
//! give the special values that C99 specifies.

mod coefficients;
mod erf;
mod exponential;
mod gamma;
mod hyperbolic;
mod inverse_trigonometry;
mod large_angle;
mod logarithm;
mod power;
mod remainder;
mod root;
mod trigonometry;

pub(crate) use erf::erf;
pub(crate) use exponential::{exp, exp2, expm1, logistic};
pub(crate) use gamma::{digamma, lgamma};
pub(crate) use hyperbolic::{acosh, asinh, atanh, cosh, sinh, tanh};
pub(crate) use inverse_trigonometry::{acos, asin, atan2};
pub(crate) use logarithm::{log, log1p, log2};
pub(crate) use power::pow;
pub(crate) use remainder::remainder;
pub(crate) use root::{cbrt, rsqrt};
pub(crate) use trigonometry::{cos, sin, tan};

use crate::{Binary, Scalar, Value};

/// Numbers for each of the two float types.
#[derive(Clone, Copy)]
struct Table {
    single: &'static [f64],
    double: &'static [f64],
}

fn numbers(x: Value<'_>, table: Table) -> &'static [f64] {
    by_type(x, table.single, table.double)
}

fn by_type<T>(x: Value<'_>, single: T, double: T) -> T {
    if x.scalar() == Scalar::F32 { single } else { double }
}

pub(crate) fn mantissa_bits(x: Value<'_>) -> i64 {
    by_type(x, 23, 52)
}

pub(crate) fn exponent_bias(x: Value<'_>) -> i64 {
    by_type(x, 127, 1023)
}

/// For the exponents of normal `f64` numbers.
pub(crate) fn two_to(exponent: i64) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// The number in every lane of a float, if it is a constant.
pub(crate) fn float_constant(x: Value<'_>) -> Option<f64> {
    x.as_constant().map(|bits| by_type(x, f64::from(f32::from_bits(bits as u32)), f64::from_bits(bits)))
}

/// `min(x, limit)`, keeping a NaN. This takes one instruction, where `Binary::Min` takes several.
pub(crate) fn at_most(x: Value<'_>, limit: f64) -> Value<'_> {
    x.gt(limit).select(x.like(limit), x)
}

pub(crate) fn at_least(x: Value<'_>, limit: f64) -> Value<'_> {
    x.lt(limit).select(x.like(limit), x)
}

fn clamp(x: Value<'_>, low: f64, high: f64) -> Value<'_> {
    at_most(at_least(x, low), high)
}

pub(crate) fn copy_sign<'b>(magnitude: Value<'b>, sign: Value<'b>) -> Value<'b> {
    magnitude.binary(Binary::CopySign, sign)
}

fn horner<'b>(x: Value<'b>, coefficients: &[f64]) -> Value<'b> {
    let last = coefficients.len() - 1;
    coefficients[..last].iter().rev().fold(x.like(coefficients[last]), |sum, &next| sum.mul_add(x, next))
}

fn polynomial(x: Value<'_>, table: Table) -> Value<'_> {
    horner(x, numbers(x, table))
}

/// `x + x³ P(x²)`.
fn odd_polynomial(x: Value<'_>, table: Table) -> Value<'_> {
    odd_polynomial_of(x, x * x, table)
}

fn odd_polynomial_of<'b>(x: Value<'b>, square: Value<'b>, table: Table) -> Value<'b> {
    // For `x = -0` the result must be -0, and for +0 it must be +0. That holds if the product is -0 or has the sign of
    // `x`. So if `P` is negative at zero, the cube is forced to +0.
    let cube = if numbers(x, table)[0] < 0.0 { x.mul_add(square, 0.0) } else { x * square };
    cube.mul_add(polynomial(square, table), x)
}

/// A float rounded to a small integer, by adding a number so large that the sum has no fractional bits. The integer can
/// then be read from the sum's low bits without a conversion.
#[derive(Clone, Copy)]
struct Rounded<'b> {
    value: Value<'b>,
    /// The low bits hold the integer plus an offset; the top half means nothing.
    bits: Value<'b>,
}

/// The integer nearest to `x * factor`.
fn round_product(x: Value<'_>, factor: f64, offset: i64) -> Rounded<'_> {
    let shifter = shifter(x, offset);
    let sum = if factor == 1.0 { x + shifter } else { x.mul_add(factor, shifter) };
    Rounded { value: sum - shifter, bits: sum.to_bits() }
}

/// The large number that is added to make a [`Rounded`].
fn shifter(x: Value<'_>, offset: i64) -> f64 {
    1.5 * two_to(mantissa_bits(x)) + offset as f64
}

/// The power of two whose biased exponent is in the low bits of an integer.
fn from_exponent(biased: Value<'_>) -> Value<'_> {
    let shift: i64 = if biased.scalar() == Scalar::I32 { 23 } else { 52 };
    (biased << shift).to_float_bits()
}
