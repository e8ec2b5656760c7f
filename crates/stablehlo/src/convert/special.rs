//! The special functions of CHLO that HLO has no op for. Unless one says otherwise, its terms are `f32` or `f64`.

use hlo_ir::BinaryOp::{Power, Remainder};
use hlo_ir::UnaryOp::{Abs, Digamma, Erf, Exp, Floor, Lgamma, Log1p, Not, Sign, Sqrt};
use hlo_ir::{Direction, ElementType};

use super::coefficients::*;
use super::formula::Term;

/// `1 - erf(x)`. From 1 on, that difference would cancel, so `exp(-x²)` is multiplied with a fitted function instead.
pub(super) fn erfc(x: Term, element: ElementType) -> Term {
    let (size, square) = (x.apply(Abs), x * x);
    let decay = (-square).apply(Exp);
    let (tail, near_zero) = if element == ElementType::F64 {
        let ratio = |numerator, denominator| decay * size.polynomial(numerator) / size.polynomial(denominator);
        (size.below(8.0).select(ratio(&ERFC_P_F64, &ERFC_Q_F64), ratio(&ERFC_R_F64, &ERFC_S_F64)), x.apply(Erf))
    } else {
        let inverse_square = x.filled(1.0) / square;
        let fitted =
            size.below(2.0).select(inverse_square.polynomial(&ERFC_P_F32), inverse_square.polynomial(&ERFC_R_F32));
        (decay * (x.filled(1.0) / size) * fitted, x * square.polynomial(&ERF_T_F32))
    };
    let tail = decay.equals(0.0).select(0.0, tail);
    size.below(1.0).select(x.filled(1.0) - near_zero, x.below(0.0).select(x.filled(2.0) - tail, tail))
}

/// A polynomial in `w = -log(1 - x²)` for the centre, and others in `√w` for the tails.
pub(super) fn erf_inv(x: Term, element: ElementType) -> Term {
    let w = -(x * -x).apply(Log1p);
    let root = w.apply(Sqrt);
    let ratio = if element == ElementType::F64 {
        let tail = w
            .below(16.0)
            .select((root - 3.25).polynomial(&ERF_INV_TAIL_F64), (root - 5.0).polynomial(&ERF_INV_END_F64));
        w.below(6.25).select((w - 3.125).polynomial(&ERF_INV_CENTRE_F64), tail)
    } else {
        w.below(5.0).select((w - 2.5).polynomial(&ERF_INV_CENTRE_F32), (root - 3.0).polynomial(&ERF_INV_TAIL_F32))
    };
    x * x.apply(Abs).equals(1.0).select(f64::INFINITY, ratio)
}

/// The modified Bessel function of order 1, times `exp(-|x|)`.
pub(super) fn bessel_i1e(x: Term, element: ElementType) -> Term {
    let (small, large): (&[f64], &[f64]) = match element {
        ElementType::F64 => (&I1E_SMALL_F64, &I1E_LARGE_F64),
        _ => (&I1E_SMALL_F32, &I1E_LARGE_F32),
    };
    let size = x.apply(Abs);
    let near = size * chebyshev(size * 0.5 - 2.0, small);
    let far = chebyshev(x.filled(32.0) / size - 2.0, large) / size.apply(Sqrt);
    x.apply(Sign) * size.compare(Direction::Le, 8.0).select(near, far)
}

/// Clenshaw's recurrence for a Chebyshev series at `x / 2`.
fn chebyshev<'t>(x: Term<'t>, coefficients: &[f64]) -> Term<'t> {
    let step = |[last, before, _]: [Term<'t>; 3], &coefficient: &f64| [x * last - before + coefficient, last, before];
    let [last, _, two_before] = coefficients.iter().fold([x.filled(0.0); 3], step);
    (last - two_before) * 0.5
}

/// Hurwitz's zeta function, the sum of `(q + k)^-x` over `k` from 0. Ten terms are added directly, and the formula of
/// Euler and Maclaurin gives the rest.
pub(super) fn zeta<'t>(x: Term<'t>, q: Term<'t>) -> Term<'t> {
    const DIRECT_TERMS: usize = 10;
    let (mut base, mut sum) = (q, x.filled(0.0));
    for _ in 0..DIRECT_TERMS {
        (base, sum) = (base + 1.0, sum + base.combine(Power, -x));
    }
    let (next, inverse_square) = (base.combine(Power, -x), x.filled(1.0) / (base * base));
    let mut corrections = x.filled(0.0);
    for (k, divisor) in ZETA_DIVISORS.iter().enumerate().skip(1).rev() {
        let rising = (x + (2 * k) as f64) * (x + (2 * k - 1) as f64);
        corrections = rising * (inverse_square * (corrections + 1.0 / divisor));
    }
    let rest = next * (x / base * (corrections + 1.0 / ZETA_DIVISORS[0]) + 0.5);
    // Where the terms have vanished, the corrections may have overflowed.
    let value = next.equals(0.0).select(sum, sum + next * base / (x - 1.0) + rest);

    let (is_whole_x, is_negative_q) = (x.equals(x.apply(Floor)), q.compare(Direction::Le, 0.0));
    let value = (x.below(1.0) | (is_negative_q & is_whole_x.apply(Not))).select(f64::NAN, value);
    // At a pole, the two sides agree only for an even power.
    let at_pole = x.combine(Remainder, 2.0).equals(0.0).select(f64::INFINITY, x.filled(f64::NAN));
    let value = (is_negative_q & q.equals(q.apply(Floor))).select(at_pole, value);
    x.equals(1.0).select(f64::INFINITY, value)
}

/// The derivative of order `n` of the digamma function: `(-1)^(n + 1) n! zeta(n + 1, x)`.
pub(super) fn polygamma<'t>(n: Term<'t>, x: Term<'t>) -> Term<'t> {
    let sign = n.combine(Remainder, 2.0) * 2.0 - 1.0;
    let value = n.equals(0.0).select(x.apply(Digamma), sign * (n + 1.0).apply(Lgamma).apply(Exp) * zeta(n + 1.0, x));
    (n.differs(n.apply(Floor)) | n.below(0.0)).select(f64::NAN, value)
}

/// The float of type `element` that follows `x` in the direction of `y`. `word` is the unsigned type of that width.
pub(super) fn next_after<'t>(x: Term<'t>, y: Term<'t>, element: ElementType, word: ElementType) -> Term<'t> {
    let (bits, sign_bit) = (x.bitcast(word), (1u64 << (word.bits() - 1)) as f64);
    // The bits of a float's magnitude count up as the magnitude grows.
    let grows = x.below(y).equals(x.filled(0.0).below(x));
    let stepped = grows.select(bits + 1.0, bits - 1.0);
    let least = (y.bitcast(word) & sign_bit) | 1.0;
    let next = x.equals(y).select(y, x.equals(0.0).select(least, stepped).bitcast(element));
    (x.differs(x) | y.differs(y)).select(f64::NAN, next)
}
