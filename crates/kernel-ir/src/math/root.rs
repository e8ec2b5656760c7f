//! Roots.

use super::coefficients::CBRT;
use super::logarithm::split;
use super::{copy_sign, exponent_bias, from_exponent, horner, mantissa_bits, polynomial, round_product, two_to};
use crate::{Scalar, Unary, Value};

pub(crate) fn rsqrt(x: Value<'_>) -> Value<'_> {
    x.like(1.0) / x.unary(Unary::Sqrt)
}

pub(crate) fn cbrt(x: Value<'_>) -> Value<'_> {
    let (k, m) = split(x.abs());
    let third = round_product(k, 1.0 / 3.0, exponent_bias(x));
    // At -1, 0 and 1, the only possible arguments, this polynomial equals two to that power.
    let reduced = m * horner(third.value.mul_add(-3.0, k), &[1.0, 0.75, 0.25]);
    let rough = polynomial(reduced, CBRT);
    let estimate =
        if x.scalar() == Scalar::F32 { rough } else { rough.mul_add(2.0, reduced / (rough * rough)) * (1.0 / 3.0) };
    // The estimate is rounded to a third of the mantissa's bits, so that its cube is exact. The binomial series then
    // corrects it to almost the nearest float.
    let shifter = two_to(mantissa_bits(x) - mantissa_bits(x) / 3);
    let short = estimate + shifter - shifter;
    let cube = short * short * short;
    let error = (reduced - cube) / cube;
    let root = (short * error).mul_add(horner(error, &[1.0 / 3.0, -1.0 / 9.0, 5.0 / 81.0]), short);
    (x.ne(0.0) & x.abs().lt(f64::INFINITY)).select(copy_sign(root * from_exponent(third.bits), x), x)
}
