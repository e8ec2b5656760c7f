//! The error function.

use super::coefficients::{ERF, ERFC};
use super::{at_most, by_type, copy_sign, polynomial};
use crate::Value;

/// For `|x| > 1`, a polynomial approximates the fourth root of `1 - erf(x)`. That needs no exponential, and the result
/// never exceeds 1.
pub(crate) fn erf(x: Value<'_>) -> Value<'_> {
    let small = x.mul_add(polynomial(x * x, ERF), x);
    let fourth_root = polynomial(at_most(x.abs(), by_type(x, 4.0, 6.0)) - 1.0, ERFC);
    let root = fourth_root * fourth_root;
    x.abs().lt(1.0).select(small, copy_sign(root.mul_add(root, -1.0), x))
}
