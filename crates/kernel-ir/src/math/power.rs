//! Powers, computed as `exp(y log|x|)`. The intermediate values have enough extra precision that an exactly
//! representable result, such as 3⁴, comes out exact.

use std::f64::consts::LOG2_E;

use super::coefficients::{EXPM1, LN_2_PARTS, POW_ATANH, POW_EXP2, POW_LOG2};
use super::exponential::{clamp_argument, scale};
use super::logarithm::{split, split_normal, with_special_values};
use super::{
    clamp, copy_sign, exponent_bias, float_constant, from_exponent, horner, polynomial, round_product, two_to,
};
use crate::{Cast, Scalar, Unary, Value};

pub(crate) fn pow<'b>(x: Value<'b>, y: Value<'b>) -> Value<'b> {
    if let Some(power) = float_constant(y).and_then(|exponent| simple_power(x, exponent)) {
        return power.splat(x.lanes().max(y.lanes()));
    }
    // A clamped exponent overflows or underflows just as an infinite one would, but its product with log(1) is zero
    // instead of NaN.
    let y = clamp(y, -two_to(70), two_to(70));
    let magnitude = if x.scalar() == Scalar::F32 { single_power(x.abs(), y) } else { double_power(x.abs(), y) };
    let fractional = y.unary(Unary::Trunc).ne(y);
    let odd = ((y * 0.5).unary(Unary::Trunc) * 2.0 - y).abs().eq(1.0);
    let signed = odd.select(copy_sign(magnitude, x), magnitude);
    let undefined = fractional & x.lt(0.0) & x.gt(f64::NEG_INFINITY);
    (x.eq(1.0) | y.eq(0.0)).select(x.like(1.0), undefined.select(x.like(f64::NAN), signed))
}

fn simple_power(x: Value<'_>, exponent: f64) -> Option<Value<'_>> {
    // Unlike `sqrt`, a power ignores the sign of zero and of infinity.
    let root = || x.eq(f64::NEG_INFINITY).select(x.like(f64::INFINITY), (x + 0.0).unary(Unary::Sqrt));
    Some(match exponent {
        -1.0 => x.like(1.0) / x,
        -0.5 => x.like(1.0) / root(),
        0.0 => x.like(1.0),
        0.5 => root(),
        1.0 => x,
        2.0 => x * x,
        3.0 => x * x * x,
        4.0 => (x * x) * (x * x),
        _ => return None,
    })
}

/// For `x >= 0`, computed in `F64`.
fn single_power<'b>(x: Value<'b>, y: Value<'b>) -> Value<'b> {
    let (x, y) = (x.cast(Cast::Signed, Scalar::F64), y.cast(Cast::Signed, Scalar::F64));
    let (k, m) = split_normal(x);
    let s = (m - 1.0) / (m + 1.0);
    let log2 = with_special_values(x, s.mul_add(horner(s * s, POW_LOG2), k));
    let exponent = clamp(log2 * y, -200.0, 200.0);
    let whole = round_product(exponent, 1.0, exponent_bias(x));
    (horner(exponent - whole.value, POW_EXP2) * from_exponent(whole.bits)).cast(Cast::Signed, Scalar::F32)
}

/// The rounded sum and its error. `large` is zero or has an exponent no lower than that of `small`.
fn exact_sum<'b>(large: Value<'b>, small: Value<'b>) -> (Value<'b>, Value<'b>) {
    let sum = large + small;
    (sum, large - sum + small)
}

/// The rounded product and its error.
fn exact_product<'b>(a: Value<'b>, b: Value<'b>) -> (Value<'b>, Value<'b>) {
    let product = a * b;
    (product, a.fma(b, -product))
}

/// `log(x) / 2` of a positive finite `F64`, as a rounded value and its error.
fn half_log(x: Value<'_>) -> (Value<'_>, Value<'_>) {
    let (k, m) = split(x);
    let (divisor, divisor_error) = exact_sum(x.like(1.0), m);
    let reciprocal = x.like(1.0) / divisor;
    let s = (m - 1.0) * reciprocal;
    let s_error = (-s).mul_add(divisor_error, (-s).fma(divisor, m - 1.0)) * reciprocal;

    // atanh(s) = s + s³/3 + …, where only the first two terms need more than one float.
    let (square, square_error) = exact_product(s, s);
    let (cube, cube_error) = exact_product(square, s);
    let third = cube * (1.0 / 3.0);
    let third_error = (third.fma(-3.0, cube) + square_error.mul_add(s, cube_error)) * (1.0 / 3.0);
    let errors = s_error.mul_add(horner(square, &[1.0, 1.0, 1.0]), third_error);

    let (linear, linear_error) = exact_sum(k * (0.5 * LN_2_PARTS.double[0]), s);
    let (cubic, cubic_error) = exact_sum(linear, third);
    let errors = k.mul_add(0.5 * LN_2_PARTS.double[1], errors + linear_error + cubic_error);
    exact_sum(cubic, (cube * square).mul_add(horner(square, POW_ATANH), errors))
}

/// For `x >= 0`, computed in pairs of `F64`.
fn double_power<'b>(x: Value<'b>, y: Value<'b>) -> Value<'b> {
    let (log, log_error) = half_log(x);
    let (exponent, product_error) = exact_product(with_special_values(x, log), y + y);
    let clamped = clamp_argument(exponent);
    let error = clamped.eq(exponent).select(log_error.mul_add(y + y, product_error), 0.0);

    let k = round_product(clamped, LOG2_E, 2 * exponent_bias(x));
    let (r, r_error) =
        exact_sum(k.value.mul_add(-LN_2_PARTS.double[0], clamped), k.value.mul_add(-LN_2_PARTS.double[1], error));
    let (head, head_error) = exact_sum(x.like(1.0), r);
    scale(head + (r * r).mul_add(polynomial(r, EXPM1), r_error.mul_add(head, head_error)), k)
}
