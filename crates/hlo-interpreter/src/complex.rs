//! Functions of complex numbers, with their principal branches.

use std::f64::consts::{LN_2, LOG2_E};

use hlo_ir::{BinaryOp, UnaryOp};
use num_complex::Complex64 as C;

pub(crate) fn unary(op: UnaryOp, z: C) -> C {
    use UnaryOp::*;
    match op {
        Abs => abs(z).into(),
        Real => z.re.into(),
        Imag => z.im.into(),
        Negate => -z,
        Sign if z == C::ZERO => z,
        Sign => z / abs(z),
        Sqrt => sqrt(z),
        Rsqrt if z == C::ZERO => C::new(f64::INFINITY, f64::NAN),
        Rsqrt => divide(C::ONE, sqrt(z)),
        Exp => exp(z),
        Exp2 => polar(libm::exp2(z.re), z.im * LN_2),
        Expm1 => {
            let half_sine = libm::sin(z.im / 2.0);
            C::new(libm::expm1(z.re) * libm::cos(z.im) - 2.0 * half_sine * half_sine, exp(z).im)
        }
        Log => log(z),
        Log2 => log(z) * LOG2_E,
        Log1p => log1p(z),
        Logistic => divide(C::ONE, exp(-z) + 1.0),
        Sinh => sinh(z),
        Cosh => cosh(z),
        Tanh => tanh(z),
        Asinh => over_i(asin(times_i(z))),
        Acosh => {
            let angle = acos(z);
            C::new(angle.im.abs(), angle.re.copysign(z.im))
        }
        Atanh => (log1p(z) - log1p(-z)) * 0.5,
        Sin => over_i(sinh(times_i(z))),
        Cos => cosh(times_i(z)),
        Tan => over_i(tanh(times_i(z))),
        Asin => asin(z),
        Acos => acos(z),
        _ => unreachable!("the verifier refuses {op:?} of complex numbers"),
    }
}

pub(crate) fn binary(op: BinaryOp, a: C, b: C) -> C {
    use BinaryOp::*;
    match op {
        Add => a + b,
        Subtract => a - b,
        Multiply => a * b,
        Divide => divide(a, b),
        Power if b == C::ZERO || a == C::ONE => C::ONE,
        Power if a == C::ZERO && b.re > 0.0 => C::ZERO,
        Power => {
            let logarithm = log(a);
            polar(libm::pow(abs(a), b.re) * libm::exp(-b.im * logarithm.im), (b * logarithm).im)
        }
        Atan2 => over_i(log(divide(b + times_i(a), sqrt(a * a + b * b)))),
        Maximum | Minimum if a.is_nan() => a,
        Maximum | Minimum if b.is_nan() => b,
        Maximum | Minimum if ((a.re, a.im) >= (b.re, b.im)) == (op == Maximum) => a,
        Maximum | Minimum => b,
        _ => unreachable!("the verifier refuses {op:?} of complex numbers"),
    }
}

fn times_i(z: C) -> C {
    C::new(-z.im, z.re)
}

fn over_i(z: C) -> C {
    C::new(z.im, -z.re)
}

fn abs(z: C) -> f64 {
    libm::hypot(z.re, z.im)
}

/// Keeps an exact zero, which an infinite scale would turn into NaN.
fn scaled(scale: f64, factor: f64) -> f64 {
    if factor == 0.0 { factor * 1f64.copysign(scale) } else { scale * factor }
}

pub(crate) fn polar(radius: f64, angle: f64) -> C {
    C::new(radius * libm::cos(angle), scaled(radius, libm::sin(angle)))
}

/// Smith's method, which forms no square of the divisor, with C99's results for zeros and infinities.
pub(crate) fn divide(a: C, b: C) -> C {
    let quotient = if b.re.abs() >= b.im.abs() {
        let ratio = b.im / b.re;
        C::new(a.re + a.im * ratio, a.im - a.re * ratio) / (b.re + b.im * ratio)
    } else {
        let ratio = b.re / b.im;
        C::new(a.re * ratio + a.im, a.im * ratio - a.re) / (b.re * ratio + b.im)
    };
    let is_infinite = |z: C| z.re.is_infinite() || z.im.is_infinite();
    let direction =
        |z: C| C::new(f64::from(z.re.is_infinite()).copysign(z.re), f64::from(z.im.is_infinite()).copysign(z.im));
    match quotient {
        _ if !(quotient.re.is_nan() && quotient.im.is_nan()) => quotient,
        _ if b == C::ZERO => a * f64::INFINITY.copysign(b.re),
        _ if is_infinite(a) && b.is_finite() => direction(a) * b.conj() * f64::INFINITY,
        _ if is_infinite(b) && a.is_finite() => a * direction(b).conj() * 0.0,
        _ => quotient,
    }
}

fn sqrt(z: C) -> C {
    if z.im.is_infinite() || z == C::ZERO {
        return C::new(z.im.abs(), z.im);
    }
    // Keeps the sum below from overflowing, and from losing bits as a subnormal.
    let scale = if abs(z) > 1.0 { 0.5 } else { f64::from(1 << 30) };
    let shrunk = z * (scale * scale);
    let larger = ((shrunk.re.abs() + abs(shrunk)) / 2.0).sqrt() / scale;
    let smaller = z.im.abs() / (2.0 * larger);
    if z.re >= 0.0 { C::new(larger, smaller.copysign(z.im)) } else { C::new(smaller, larger.copysign(z.im)) }
}

fn exp(z: C) -> C {
    polar(libm::exp(z.re), z.im)
}

fn log(z: C) -> C {
    let (larger, smaller) = (z.re.abs().max(z.im.abs()), z.re.abs().min(z.im.abs()));
    let magnitude = match abs(z) {
        0.5..2.0 => 0.5 * libm::log1p((larger - 1.0) * (larger + 1.0) + smaller * smaller),
        f64::INFINITY => libm::log(abs(z * 0.5)) + LN_2,
        radius => libm::log(radius),
    };
    C::new(magnitude, libm::atan2(z.im, z.re))
}

fn log1p(z: C) -> C {
    if abs(z) < 0.5 {
        return C::new(0.5 * libm::log1p(z.re * (2.0 + z.re) + z.im * z.im), libm::atan2(z.im, 1.0 + z.re));
    }
    log(z + 1.0)
}

fn sinh(z: C) -> C {
    C::new(libm::sinh(z.re) * libm::cos(z.im), scaled(libm::cosh(z.re), libm::sin(z.im)))
}

fn cosh(z: C) -> C {
    C::new(libm::cosh(z.re) * libm::cos(z.im), scaled(libm::sinh(z.re), libm::sin(z.im)))
}

fn tanh(z: C) -> C {
    let (sine, cosine) = libm::sincos(z.im);
    if z.re.abs() > 22.0 && (z.im.is_finite() || z.re.is_infinite()) {
        return C::new(z.re.signum(), 4.0 * sine * cosine * libm::exp(-2.0 * z.re.abs()));
    }
    let hyperbolic_sine = libm::sinh(z.re);
    C::new(hyperbolic_sine * libm::cosh(z.re), sine * cosine) / (hyperbolic_sine * hyperbolic_sine + cosine * cosine)
}

/// Kahan's formulas for `asin` and `acos` use these two roots, which keep the side of each branch cut.
fn roots_about_one(z: C) -> (C, C) {
    (sqrt(C::new(1.0 - z.re, -z.im)), sqrt(C::new(1.0 + z.re, z.im)))
}

fn asin(z: C) -> C {
    let (below, above) = roots_about_one(z);
    C::new(libm::atan2(z.re, (below * above).re), libm::asinh((below.conj() * above).im))
}

fn acos(z: C) -> C {
    let (below, above) = roots_about_one(z);
    C::new(2.0 * libm::atan2(below.re, above.re), libm::asinh((above.conj() * below).im))
}
