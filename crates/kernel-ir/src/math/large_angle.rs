//! Payne and Hanek's reduction of an angle of any size: its significand is multiplied by those bits of 2/π that decide
//! the quadrant and the fraction.
//!
//! Earlier bits only add whole turns, and later ones are too small to show. So the exponent picks a window of three
//! words, and the low words of the integer product are the angle as a fixed-point fraction of a turn.

use std::f64::consts::{FRAC_1_PI, FRAC_PI_2, PI, TAU};

use hlo_ir::{BinaryOp, ElementType};

use super::{by_type, exponent_bias, mantissa_bits, round_product, two_to};
use crate::{Cast, Predicate, Scalar, Value, elemental};

/// The bits of 2/π, from the one of weight 2⁶³ down.
const TWO_OVER_PI: [u64; 20] = [
    0x0000_0000_0000_0000,
    0xa2f9_836e_4e44_1529,
    0xfc27_57d1_f534_ddc0,
    0xdb62_9599_3c43_9041,
    0xfe51_63ab_debb_c561,
    0xb724_6e3a_424d_d2e0,
    0x0649_2eea_09d1_921c,
    0xfe1d_eb1c_b129_a73e,
    0xe882_35f5_2ebb_4484,
    0xe99c_7026_b45f_7e41,
    0x3991_d639_8353_39f4,
    0x9c84_5f8b_bdf9_283b,
    0x1ff8_97ff_de05_980f,
    0xef2f_118b_5a0a_6d1f,
    0x6d36_7ecf_27cb_09b7,
    0x4f46_3f66_9e5f_ea2d,
    0x7527_bac7_ebe5_f17b,
    0x3d07_39f7_8a52_92ea,
    0x6bfb_5fb1_1f8d_5d08,
    0x5603_3046_fc7b_6bab,
];

/// What `FRAC_PI_2` lacks of π/2.
const HALF_PI_TAIL: f64 = 6.123233995736766e-17;

/// The angle whose multiples are subtracted.
#[derive(Clone, Copy)]
pub(super) enum AngleUnit {
    HalfTurn,
    QuarterTurn,
}

/// An angle is large if its magnitude is above two to this power.
pub(super) fn least_exponent(x: Value<'_>) -> i64 {
    by_type(x, 17, 20)
}

/// The 64 bits of [`TWO_OVER_PI`] from `position` on.
fn bits_at(position: usize) -> u64 {
    let pair = u128::from(TWO_OVER_PI[position / 64]) << 64 | u128::from(TWO_OVER_PI[position / 64 + 1]);
    (pair << (position % 64) >> 64) as u64
}

/// The fraction of a turn in a large `|x|`, as a high and a low word that are each as wide as `x`.
fn fraction_of_turn(x: Value<'_>) -> [Value<'_>; 2] {
    let (bits, width) = (x.abs().to_bits(), i64::from(x.scalar().bits()));
    let significand = (bits & ((1_i64 << mantissa_bits(x)) - 1)) | (1_i64 << mantissa_bits(x));
    let offset = (bits >> mantissa_bits(x)) - (exponent_bias(x) + least_exponent(x));

    // Each bit of the offset halves the list of words in which the window can lie, which needs no table in memory.
    let (first_bit, mut choices) = (62 + least_exponent(x) - mantissa_bits(x), by_type(x, 4, 16));
    let word = |number: i64| bits.like((bits_at((first_bit + number * width) as usize) >> (64 - width)) as i64);
    let mut words: Vec<_> = (0..choices + 3).map(word).collect();
    while choices > 1 {
        choices /= 2;
        let is_later = (offset & (choices * width)).ne(0);
        let pairs = words.iter().zip(&words[choices as usize..]);
        words = pairs.map(|(&earlier, &later)| is_later.select(later, earlier)).collect();
    }
    let shift = offset & (width - 1);
    let window = |at: usize| (words[at] << shift) | (words[at + 1] >> 1 >> (shift ^ (width - 1)));

    let unsigned = by_type(x, ElementType::U32, ElementType::U64);
    let high_half = |at: usize| elemental::binary(BinaryOp::Mulhi, unsigned, significand, window(at));
    let low = significand * window(1) + high_half(2);
    let carry = low.compare(Predicate::LtUnsigned, high_half(2)).cast(Cast::Unsigned, bits.scalar());
    [significand * window(0) + high_half(1) + carry, low]
}

/// Whether an `F32` is too large for [`reduce_moderate`].
pub(super) fn is_huge(x: Value<'_>) -> Value<'_> {
    x.abs().gt(two_to(40))
}

/// For an `F32` that is not huge: the number of half turns nearest to `|x| + quarter_turns * π/2`, and the angle left.
/// An `F64` has enough spare bits to subtract them directly, in a third of the steps that a window of bits takes.
pub(super) fn reduce_moderate(x: Value<'_>, quarter_turns: i64) -> (Value<'_>, Value<'_>) {
    let (magnitude, offset) = (x.abs().cast(Cast::Signed, Scalar::F64), quarter_turns as f64 / 2.0);
    let half_turns = round_product(magnitude.mul_add(FRAC_1_PI, offset), 1.0, 0);
    let count = half_turns.value - offset;
    let rest = count.fma(-2.0 * HALF_PI_TAIL, count.fma(-PI, magnitude));
    (half_turns.bits.cast(Cast::Unsigned, Scalar::I32), rest.cast(Cast::Signed, Scalar::F32))
}

/// For a large `F32`: the number of steps nearest to `|x| + quarter_turns * π/2`, within a turn, and the angle left.
pub(super) fn reduce_single(x: Value<'_>, quarter_turns: i64, step: AngleUnit) -> (Value<'_>, Value<'_>) {
    let [high, low] = fraction_of_turn(x);
    let high = high + (quarter_turns << 30);
    let step_bits: i64 = if let AngleUnit::HalfTurn = step { 31 } else { 30 };
    let steps = (high + (1_i64 << (step_bits - 1))) >> step_bits;
    let [head, tail] = [high - (steps << step_bits), low >> 1].map(|word| word.cast(Cast::Signed, Scalar::F64));
    let rest = (tail.mul_add(two_to(-31), head) * (TAU * two_to(-32))).cast(Cast::Signed, Scalar::F32);
    // The product with zero turns an infinite angle into NaN.
    (steps, x.mul_add(0.0, rest))
}

/// For a large `F64`: the number of quarter turns nearest to `|x|`, modulo 4, and the angle left.
pub(super) fn reduce_double(x: Value<'_>) -> (Value<'_>, Value<'_>) {
    let [high, low] = fraction_of_turn(x);
    // The top two bits count quarter turns, and the other 126 are the fraction of one.
    let quarter_turns = (high + (1 << 61)) >> 62;
    let fraction = high - (quarter_turns << 62);
    let head = fraction.cast(Cast::Signed, Scalar::F64);
    let rounded_off = (fraction - head.cast(Cast::Signed, Scalar::I64)).cast(Cast::Signed, Scalar::F64);
    let tail = low.cast(Cast::Unsigned, Scalar::F64).fma(two_to(-64), rounded_off);
    let rest = head.fma(FRAC_PI_2, head.fma(HALF_PI_TAIL, tail * FRAC_PI_2));
    (quarter_turns, rest.fma(two_to(-62), x * 0.0))
}
