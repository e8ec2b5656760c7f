//! Floats of fewer than 32 bits, to and from the `F32` that holds them in a register.
//!
//! A *code* is an element's bits without the sign. Codes order as magnitudes do.

use hlo_ir::{ElementType, FloatFormat, SpecialValues};

use super::storage_scalar;
use crate::math::{at_most, copy_sign, two_to};
use crate::{Binary, Cast, Scalar, Value};

const INFINITY_BITS: i64 = 0x7f80_0000;
const QUIET_NAN_BITS: i64 = 0x7fc0_0000;
/// 2⁻¹²⁷, the smallest `f8e8m0fnu`, which is subnormal as an `f32`.
const SMALLEST_POWER_BITS: i64 = 0x0040_0000;

/// The numbers that the conversions need, derived from a `FloatFormat`.
#[derive(Clone, Copy)]
struct Layout {
    special_values: SpecialValues,
    mantissa_bits: i64,
    /// The bits of an `f32` mantissa that the type lacks.
    dropped_bits: i64,
    /// How far the sign bit is from that of an `f32`.
    sign_shift: i64,
    code_mask: i64,
    /// The exponent of the smallest normal number.
    min_exponent: i64,
    /// What a magnitude that is too large becomes: infinity, NaN or the largest number.
    overflow_code: i64,
}

fn layout(ty: ElementType) -> Layout {
    let FloatFormat { exponent_bits, mantissa_bits, bias, special_values } =
        ty.float_format().expect("a narrow float has a format");
    let (code_bits, mantissa_bits) = (i64::from(exponent_bits + mantissa_bits), i64::from(mantissa_bits));
    let code_mask = (1_i64 << code_bits) - 1;
    let overflow_code = match special_values {
        SpecialValues::Ieee => (code_mask >> mantissa_bits) << mantissa_bits,
        SpecialValues::NanIsNegativeZero => code_mask + 1,
        SpecialValues::NanIsAllOnes | SpecialValues::FiniteOnly | SpecialValues::ExponentOnly => code_mask,
    };
    Layout {
        special_values,
        mantissa_bits,
        dropped_bits: 23 - mantissa_bits,
        sign_shift: 31 - code_bits,
        code_mask,
        min_exponent: 1 - i64::from(bias),
        overflow_code,
    }
}

/// The magnitude that a code would have if no code were special.
fn finite_value(layout: Layout, code: i64) -> f64 {
    let steps = ((code >> layout.mantissa_bits) - 1).max(0);
    (code - (steps << layout.mantissa_bits)) as f64 * two_to(layout.min_exponent + steps - layout.mantissa_bits)
}

fn in_hardware(ty: ElementType, x: Value<'_>) -> bool {
    ty == ElementType::F16 && x.builder().arithmetic().half_conversions
}

/// The bits of the `f32` that [`decode`] gives.
pub(super) fn decode_constant(ty: ElementType, stored: u32) -> u32 {
    let (layout, stored) = (layout(ty), i64::from(stored));
    let code = stored & layout.code_mask;
    let magnitude = match layout.special_values {
        SpecialValues::Ieee if code >= layout.overflow_code => INFINITY_BITS | (code << layout.dropped_bits),
        SpecialValues::NanIsAllOnes | SpecialValues::ExponentOnly if code == layout.overflow_code => QUIET_NAN_BITS,
        SpecialValues::NanIsNegativeZero if stored == layout.overflow_code => QUIET_NAN_BITS,
        SpecialValues::ExponentOnly => (code << 23).max(SMALLEST_POWER_BITS),
        _ => i64::from((finite_value(layout, code) as f32).to_bits()),
    };
    (magnitude | ((stored - code) << layout.sign_shift)) as u32
}

pub(super) fn decode(ty: ElementType, stored: Value<'_>) -> Value<'_> {
    if in_hardware(ty, stored) {
        return stored.cast(Cast::FromHalf, Scalar::F32);
    }
    let bits = stored.cast(Cast::Unsigned, Scalar::I32);
    match ty {
        ElementType::BF16 => (bits << 16).to_float_bits(),
        ElementType::F8E8M0FNU => decode_power(bits),
        _ => decode_bits(layout(ty), bits),
    }
}

fn decode_power(code: Value<'_>) -> Value<'_> {
    code.ne(0xff).select((code << 23).binary(Binary::Max, SMALLEST_POWER_BITS), QUIET_NAN_BITS).to_float_bits()
}

fn decode_bits(layout: Layout, bits: Value<'_>) -> Value<'_> {
    let code = bits & layout.code_mask;
    let aligned = code << layout.dropped_bits;
    let normal = aligned + ((layout.min_exponent + 126) << 23);
    // Going through an integer keeps `f32` subnormals, which are slow on many CPUs, out of the arithmetic.
    let subnormal = code.cast(Cast::Signed, Scalar::F32) * finite_value(layout, 1);
    let finite = code.lt(1_i64 << layout.mantissa_bits).select(subnormal.to_bits(), normal);
    let magnitude = match layout.special_values {
        SpecialValues::Ieee => code.lt(layout.overflow_code).select(finite, aligned | INFINITY_BITS),
        SpecialValues::NanIsAllOnes => code.ne(layout.overflow_code).select(finite, QUIET_NAN_BITS),
        SpecialValues::NanIsNegativeZero => bits.ne(layout.overflow_code).select(finite, QUIET_NAN_BITS),
        SpecialValues::FiniteOnly | SpecialValues::ExponentOnly => finite,
    };
    (magnitude | ((bits ^ code) << layout.sign_shift)).to_float_bits()
}

/// Rounds to nearest, with ties to even.
pub(super) fn encode(ty: ElementType, x: Value<'_>) -> Value<'_> {
    if in_hardware(ty, x) {
        return x.cast(Cast::ToHalf, Scalar::I16);
    }
    let bits = match ty {
        ElementType::BF16 => round_top_half(x) >> 16,
        ElementType::F8E8M0FNU => encode_power(x),
        _ => encode_bits(layout(ty), x),
    };
    bits.cast(Cast::Unsigned, storage_scalar(ty))
}

/// Bits whose top half is the nearest `bf16`.
fn round_top_half(x: Value<'_>) -> Value<'_> {
    let bits = x.to_bits();
    // A NaN becomes quiet, since all of its payload may be in the bottom half.
    x.eq(x).select(bits + 0x7fff + ((bits >> 16) & 1), bits | 0x40_0000)
}

/// Ties go up. Zero, negative numbers and overflow give NaN.
fn encode_power(x: Value<'_>) -> Value<'_> {
    let code = x.lt(1.5 * two_to(-127)).select(x.to_bits().like(0), (x.to_bits() + 0x40_0000) >> 23);
    x.gt(0.0).select(code, 0xff)
}

/// Rounds `|x|` to the narrow type's precision by adding a large power of two. The power is chosen so that the last bit
/// of the `f32` sum is worth the narrow type's last bit at this magnitude. Returns the sum and the power. A magnitude
/// that is too large is first limited to the finite value of the overflow code.
fn shifted_magnitude(layout: Layout, x: Value<'_>) -> (Value<'_>, Value<'_>) {
    let magnitude = at_most(x.abs(), finite_value(layout, layout.overflow_code));
    let binade = (magnitude.to_bits() & INFINITY_BITS).binary(Binary::Max, (layout.min_exponent + 127) << 23);
    let shifter = (binade + (layout.dropped_bits << 23)).to_float_bits();
    (magnitude + shifter, shifter)
}

fn encode_bits(layout: Layout, x: Value<'_>) -> Value<'_> {
    let (sum, shifter) = shifted_magnitude(layout, x);
    let lowest_shifter = (layout.min_exponent + 127 + layout.dropped_bits) << 23;
    let code = sum.to_bits() - shifter.to_bits() + ((shifter.to_bits() - lowest_shifter) >> layout.dropped_bits);
    let sign_bit = layout.code_mask + 1;
    let sign = (x.to_bits() >> layout.sign_shift) & sign_bit;
    let is_number = x.eq(x);
    match layout.special_values {
        SpecialValues::Ieee => {
            let payload = (x.to_bits() & 0x7f_ffff) >> layout.dropped_bits;
            let nan = payload.ne(0).select(payload, 1_i64 << (layout.mantissa_bits - 1)) | layout.overflow_code;
            is_number.select(code, nan) | sign
        }
        SpecialValues::NanIsAllOnes => is_number.select(code, layout.overflow_code) | sign,
        SpecialValues::NanIsNegativeZero => is_number.select(code.eq(0).select(code, code | sign), sign_bit),
        // As in ml_dtypes, NaN becomes the zero of the other sign.
        SpecialValues::FiniteOnly | SpecialValues::ExponentOnly => is_number.select(code | sign, sign ^ sign_bit),
    }
}

/// Rounds a register to the precision and range of `ty`, which changes only narrow floats.
pub fn round(ty: ElementType, x: Value<'_>) -> Value<'_> {
    match ty {
        _ if !ty.is_narrow_float() => x,
        ElementType::BF16 => (round_top_half(x) & 0xffff_0000_i64).to_float_bits(),
        ElementType::F8E8M0FNU => decode_power(encode_power(x)),
        _ if in_hardware(ty, x) => decode(ty, encode(ty, x)),
        _ => round_as_float(layout(ty), x),
    }
}

/// What encoding and decoding would give, in fewer instructions.
fn round_as_float(layout: Layout, x: Value<'_>) -> Value<'_> {
    let (sum, shifter) = shifted_magnitude(layout, x);
    let magnitude = sum - shifter;
    let limit = finite_value(layout, layout.overflow_code);
    match layout.special_values {
        SpecialValues::Ieee => copy_sign(magnitude.ne(limit).select(magnitude, f64::INFINITY), x),
        SpecialValues::NanIsAllOnes => copy_sign(magnitude.ne(limit).select(magnitude, f64::NAN), x),
        SpecialValues::NanIsNegativeZero => {
            let nan = x.builder().constant(Scalar::F32, (QUIET_NAN_BITS | (1 << 31)) as u64);
            magnitude.lt(limit).select(copy_sign(magnitude, x) + 0.0, nan)
        }
        SpecialValues::FiniteOnly | SpecialValues::ExponentOnly => {
            x.eq(x).select(copy_sign(magnitude, x), copy_sign(x.like(0.0), -x))
        }
    }
}
