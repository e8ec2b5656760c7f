//! C's `fmod`, which is exact.

use super::{copy_sign, exponent_bias, from_exponent, mantissa_bits, two_to};
use crate::{Binary, Cast, Scalar, Value};

/// The integer significand and the biased exponent of a float's magnitude, as `I64`.
fn significand_and_exponent(x: Value<'_>) -> (Value<'_>, Value<'_>) {
    let bits = x.abs().to_bits().cast(Cast::Unsigned, Scalar::I64);
    let exponent = (bits >> mantissa_bits(x)).binary(Binary::Max, 1);
    (bits - ((exponent - 1) << mantissa_bits(x)), exponent)
}

/// Long division of the significands, by as many bits at a time as fit in 64.
pub(crate) fn remainder<'b>(x: Value<'b>, y: Value<'b>) -> Value<'b> {
    let builder = x.builder();
    if builder.arithmetic().has_library {
        return x.binary(Binary::Remainder, y);
    }
    let (x, y) = (x.splat(y.lanes()), y.splat(x.lanes()));
    let ((dividend, high), (divisor, low)) = (significand_and_exponent(x), significand_and_exponent(y));
    let state = builder.begin_loop(&[dividend, (high - low).binary(Binary::Max, 0)]);
    let step = state[1].binary(Binary::Min, 63 - mantissa_bits(x));
    let rest = (state[0] << step).binary(Binary::RemainderUnsigned, divisor.binary(Binary::Max, 1));
    let bits_left = state[1] - step;
    builder.repeat_while(bits_left.gt(0).any(), &[rest, bits_left]);
    let scale = from_exponent(low.binary(Binary::Min, 2 * exponent_bias(x)).cast(Cast::Signed, x.to_bits().scalar()));
    let reduced = copy_sign(rest.cast(Cast::Signed, x.scalar()) * two_to(-mantissa_bits(x)) * scale, x);
    let is_defined = x.abs().lt(f64::INFINITY) & y.abs().gt(0.0);
    is_defined.select(x.abs().lt(y.abs()).select(x, reduced), f64::NAN)
}
