//! Sine, cosine and tangent. The argument is reduced by subtracting a multiple of π/2, and the remainder goes to a
//! polynomial. π/2 is split into several floats that are subtracted in turn, which keeps the remainder accurate.

use std::f64::consts::{FRAC_1_PI, FRAC_2_PI};

use super::coefficients::{COS, COT, FUSED_SIN, HALF_PI_PARTS, SIN, WIDE_HALF_PI_PARTS};
use super::large_angle::{self, AngleUnit};
use super::{horner, odd_polynomial_of, polynomial, round_product, two_to};
use crate::{Cast, Library, Scalar, Value};

/// `x - count * quarter_turns * π/2`.
fn subtract_parts<'b>(x: Value<'b>, count: Value<'b>, quarter_turns: f64, parts: &[f64]) -> Value<'b> {
    parts.iter().fold(x, |rest, &part| count.mul_add(-part * quarter_turns, rest))
}

/// Like [`subtract_parts`] for an `F32`, but computed in `F64` and rounded once.
fn subtract_widened<'b>(x: Value<'b>, count: Value<'b>, quarter_turns: f64) -> Value<'b> {
    let (x, count) = (x.cast(Cast::Signed, Scalar::F64), count.cast(Cast::Signed, Scalar::F64));
    subtract_parts(x, count, quarter_turns, WIDE_HALF_PI_PARTS).cast(Cast::Signed, Scalar::F32)
}

/// Runs `of_large_angle` only if the multiple of π/2 in some lane is too large to subtract accurately.
fn with_large_angles<'b>(x: Value<'b>, usual: Value<'b>, of_large_angle: impl FnOnce() -> Value<'b>) -> Value<'b> {
    let is_large = x.abs().gt(two_to(large_angle::least_exponent(x)));
    x.builder().replace_if_any(is_large, usual, || is_large.select(of_large_angle(), usual))
}

/// A scalar's large angles are left to the runtime, if there is one. Written out they would be no faster, and would
/// double the compile time of programs with many scalar angles.
fn is_left_to_library(x: Value<'_>) -> bool {
    x.lanes() == 1 && x.builder().arithmetic().has_library
}

/// Replaces `usual` by the runtime's `function`, or else by `written_out`, where the angle is large.
fn finish<'b>(x: Value<'b>, usual: Value<'b>, function: Library, written_out: impl FnOnce() -> Value<'b>) -> Value<'b> {
    with_large_angles(x, usual, || if is_left_to_library(x) { x.call(function) } else { written_out() })
}

/// `sin(|x| + quarter_turns * π/2)` of a large `F64`.
fn large_double_sine(x: Value<'_>, quarter_turns: i64) -> Value<'_> {
    let (quadrant, r) = large_angle::reduce_double(x);
    sine_in_quadrant(r, quadrant + quarter_turns)
}

/// The angle within π/2 whose sine is that of `|x| + quarter_turns * π/2`, for a large `F32`.
fn reduce_large_single(x: Value<'_>, quarter_turns: i64) -> Value<'_> {
    let ((half_turns, r), is_huge) = (large_angle::reduce_moderate(x, quarter_turns), large_angle::is_huge(x));
    let moderate = negated_if_odd(r, half_turns);
    x.builder().replace_if_any(is_huge, moderate, || {
        let (half_turns, r) = large_angle::reduce_single(x, quarter_turns, AngleUnit::HalfTurn);
        is_huge.select(negated_if_odd(r, half_turns), moderate)
    })
}

fn negated_if_odd<'b>(single: Value<'b>, count: Value<'b>) -> Value<'b> {
    (single.to_bits() ^ (count << 31)).to_float_bits()
}

/// An odd function of `x`, given its value at `|x|`.
fn odd<'b>(x: Value<'b>, of_magnitude: Value<'b>) -> Value<'b> {
    x.lt(0.0).select(-of_magnitude, of_magnitude)
}

/// The sine of a reduced argument. Fused and unfused arithmetic have separate coefficients, so that both give exactly 1
/// at π/2.
fn reduced_sine<'b>(r: Value<'b>, square: Value<'b>) -> Value<'b> {
    odd_polynomial_of(r, square, if r.builder().arithmetic().fuse_multiply_add { FUSED_SIN } else { SIN })
}

/// `sin(x - count * π)` of an `F32`, negated if `parity` is odd. The difference `x - count * π` is within π/2. Where
/// `x` is large, `reduce_large` supplies that difference, already negated if need be.
///
/// In a scalar loop the latency is that of the longest chain of instructions, which passes through the square of the
/// difference. To shorten that chain, the square is taken before the sign is applied and before the last part of π is
/// subtracted. That part matters only if the difference is so small that its cube is negligible.
fn single_sine<'b>(
    x: Value<'b>,
    count: Value<'b>,
    parity: Value<'b>,
    function: Library,
    reduce_large: impl FnOnce() -> Value<'b>,
) -> Value<'b> {
    let (rough, r) = if x.builder().arithmetic().fuse_multiply_add {
        let (leading, last) = HALF_PI_PARTS.single.split_at(HALF_PI_PARTS.single.len() - 1);
        let rough = subtract_parts(x, count, 2.0, leading);
        (rough, subtract_parts(rough, count, 2.0, last))
    } else {
        let r = subtract_widened(x, count, 2.0);
        (r, r)
    };
    if is_left_to_library(x) {
        return with_large_angles(x, reduced_sine(negated_if_odd(r, parity), rough * rough), || x.call(function));
    }
    let r = with_large_angles(x, negated_if_odd(r, parity), reduce_large);
    reduced_sine(r, with_large_angles(x, rough * rough, || r * r))
}

/// Returns `of_any()`. Where `|x|` is at most `limit`, that must equal the sine of `x - half_turns * π`, or its negation if
/// `half_turns` is not zero.
///
/// Most angles are that small, so a scalar branches on it. Its chain of instructions then does not wait for the count of
/// half turns, and has additions in place of the multiply-adds with that count. Those products are exact, so the result
/// is the same.
fn with_small_angles<'b>(x: Value<'b>, limit: f64, half_turns: f64, of_any: impl FnOnce() -> Value<'b>) -> Value<'b> {
    if !is_left_to_library(x) || !x.builder().arithmetic().fuse_multiply_add {
        return of_any();
    }
    let subtract = |rest: Value<'b>, &part: &f64| if half_turns == 0.0 { rest } else { rest - 2.0 * half_turns * part };
    let (last, leading) = HALF_PI_PARTS.single.split_last().expect("there are parts");
    let rough = leading.iter().fold(x, subtract);
    let r = if half_turns == 0.0 { x } else { -subtract(rough, last) };
    x.builder().replace_if_any(x.abs().gt(limit), reduced_sine(r, rough * rough), of_any)
}

/// `sin(x + quarter_turns * π/2)` of an `F64` that is not large.
pub(super) fn double_sine(x: Value<'_>, quarter_turns: i64) -> Value<'_> {
    let k = round_product(x, FRAC_2_PI, 0);
    let r = subtract_parts(x, k.value, 1.0, HALF_PI_PARTS.double);
    sine_in_quadrant(r, if quarter_turns == 0 { k.bits } else { k.bits + quarter_turns })
}

fn sine_in_quadrant<'b>(r: Value<'b>, quadrant: Value<'b>) -> Value<'b> {
    let value = (quadrant & 1).eq(0).select(reduced_sine(r, r * r), horner(r * r, COS));
    (value.to_bits() ^ ((quadrant >> 1) << 63)).to_float_bits()
}

pub(crate) fn sin(x: Value<'_>) -> Value<'_> {
    if x.scalar() == Scalar::F64 {
        return finish(x, double_sine(x, 0), Library::Sin, || odd(x, large_double_sine(x, 0)));
    }
    with_small_angles(x, 1.57, 0.0, || {
        let k = round_product(x, FRAC_1_PI, 0);
        single_sine(x, k.value, k.bits, Library::Sin, || odd(x, reduce_large_single(x, 0)))
    })
}

pub(crate) fn cos(x: Value<'_>) -> Value<'_> {
    if x.scalar() == Scalar::F64 {
        return finish(x, double_sine(x, 1), Library::Cos, || large_double_sine(x, 1));
    }
    with_small_angles(x.abs(), 3.125, 0.5, || {
        let k = round_product(x.abs().mul_add(FRAC_1_PI, 0.5), 1.0, 0);
        single_sine(x.abs(), k.value - 0.5, k.bits, Library::Cos, || reduce_large_single(x, 1))
    })
}

pub(crate) fn tan(x: Value<'_>) -> Value<'_> {
    let k = round_product(x, FRAC_2_PI, 0);
    let r = if x.scalar() == Scalar::F32 {
        subtract_widened(x, k.value, 1.0)
    } else {
        subtract_parts(x, k.value, 1.0, HALF_PI_PARTS.double)
    };
    finish(x, tangent_in_quadrant(r, k.bits), Library::Tan, || {
        let (quadrant, r) = match x.scalar() {
            Scalar::F32 => large_angle::reduce_single(x, 0, AngleUnit::QuarterTurn),
            _ => large_angle::reduce_double(x),
        };
        odd(x, tangent_in_quadrant(r, quadrant))
    })
}

fn tangent_in_quadrant<'b>(r: Value<'b>, quadrant: Value<'b>) -> Value<'b> {
    let (r_cot_r, even) = (polynomial(r * r, COT), (quadrant & 1).eq(0));
    even.select(r, r_cot_r) / even.select(r_cot_r, -r)
}
