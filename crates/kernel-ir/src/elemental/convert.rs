//! Conversions between element types.
//!
//! A wide number is converted to a narrow float by way of `F32`. Rounding to nearest twice could be wrong: a number
//! just above a tie of the narrow type could first round to the tie, and then down. So the first step rounds *to odd*,
//! which truncates and then sets the last bit if anything was lost. An inexact value then never looks like a tie, and
//! the second rounding gives what a single one would.

use hlo_ir::ElementType;

use super::integer::{is_signed, value_cast, wrap};
use super::{register_scalar, round};
use crate::math::{at_least, copy_sign, mantissa_bits, two_to};
use crate::{Cast, Scalar, Value};

pub fn convert(from: ElementType, to: ElementType, x: Value<'_>) -> Value<'_> {
    if to == ElementType::Pred {
        x.ne(x.builder().constant(x.scalar(), 0))
    } else if to.is_narrow_float() {
        round(to, to_odd_single(from, x))
    } else if !from.is_float() {
        wrap(to, x.cast(value_cast(from), register_scalar(to)))
    } else if to.is_float() {
        x.cast(Cast::Signed, register_scalar(to))
    } else {
        saturate(to, x)
    }
}

/// Truncates a float to the nearest integer that `to` holds. NaN gives 0.
fn saturate(to: ElementType, x: Value<'_>) -> Value<'_> {
    let value_bits = i64::from(to.bits()) - i64::from(is_signed(to));
    let limit = two_to(value_bits);
    // CPUs convert to signed integers of 32 bits or more.
    let (cast, wide) =
        if value_bits < 32 { (Cast::Signed, Scalar::I32) } else { (value_cast(to), register_scalar(to)) };
    let bounded = if is_signed(to) { x.eq(x).select(at_least(x, -limit), 0.0) } else { x.gt(0.0).select(x, 0.0) };
    let largest = x.builder().constant(wide, u64::MAX >> (64 - value_bits));
    x.ge(limit).select(largest, bounded.cast(cast, wide)).cast(Cast::Unsigned, register_scalar(to))
}

/// Rounds to odd, given the nearest float and the exact value minus it. A NaN error counts as none.
fn to_odd<'b>(nearest: Value<'b>, error: Value<'b>) -> Value<'b> {
    let bits = nearest.to_bits();
    let overshot = error.lt(0.0) ^ bits.lt(0);
    error.abs().gt(0.0).select(overshot.select(bits - 1, bits) | 1, bits).to_float_bits()
}

fn narrow_to_odd(x: Value<'_>) -> Value<'_> {
    let nearest = x.cast(Cast::Signed, Scalar::F32);
    to_odd(nearest, x - nearest.cast(Cast::Signed, Scalar::F64))
}

fn to_odd_single(from: ElementType, x: Value<'_>) -> Value<'_> {
    match x.scalar() {
        Scalar::F32 => x,
        Scalar::F64 => narrow_to_odd(x),
        Scalar::Bool | Scalar::I8 | Scalar::I16 => x.cast(value_cast(from), Scalar::F32),
        Scalar::I32 => narrow_to_odd(x.cast(value_cast(from), Scalar::F64)),
        Scalar::I64 => {
            let magnitude = if is_signed(from) { x.abs() } else { x };
            let top_53_bits = (x | ((x & 0x7ff) + 0x7ff)) & !0x7ff_i64;
            narrow_to_odd((magnitude >> 53).eq(0).select(x, top_53_bits).cast(value_cast(from), Scalar::F64))
        }
    }
}

/// `a * b + c` of `F32` values, rounded to odd.
pub(super) fn fma_to_odd<'b>(a: Value<'b>, b: Value<'b>, c: Value<'b>) -> Value<'b> {
    let product = a.cast(Cast::Signed, Scalar::F64) * b.cast(Cast::Signed, Scalar::F64);
    let addend = c.cast(Cast::Signed, Scalar::F64);
    let sum = product + addend;
    let added = sum - product;
    narrow_to_odd(to_odd(sum, (product - (sum - added)) + (addend - added)))
}

/// Rounds to an IEEE format with these widths. If its exponent is narrower than that of `ty`, it has no subnormals.
pub fn reduce_precision(ty: ElementType, exponent_bits: u32, kept_mantissa_bits: u32, x: Value<'_>) -> Value<'_> {
    let format = ty.float_format().expect("the verifier allows only floats");
    let mut reduced = x;
    if kept_mantissa_bits < format.mantissa_bits {
        let dropped = mantissa_bits(x) - i64::from(kept_mantissa_bits);
        let bits = x.to_bits();
        let below_half = (1_i64 << (dropped - 1)) - 1;
        let rounded = (bits + below_half + ((bits >> dropped) & 1)) & (-1_i64 << dropped);
        reduced = x.eq(x).select(rounded.to_float_bits(), x);
    }
    reduced = round(ty, reduced);
    if exponent_bits < format.exponent_bits {
        let bias = (1_i64 << exponent_bits.saturating_sub(1)) - 1;
        let magnitude = reduced.abs();
        let flushed = magnitude.lt(two_to(1 - bias)).select(x.like(0.0), magnitude);
        let limited = magnitude.ge(two_to(bias + 1)).select(x.like(f64::INFINITY), flushed);
        reduced = round(ty, copy_sign(limited, reduced));
    }
    reduced
}
