//! The elementary functions of complex numbers, in forms that neither cancel nor overflow before the result does.
//!
//! The inverse functions follow Kahan, "Branch cuts for complex elementary functions".

use std::f64::consts::{FRAC_PI_2, LN_2, LOG2_E};

use hlo_ir::Direction::{Eq, Ge, Gt, Lt};
use hlo_ir::{BinaryOp, UnaryOp};

use super::number::{Complex, abs, is_infinite, is_zero, times_sign};
use crate::node::Node;

/// Adding one to the square of this number changes nothing, even in `f64`. Yet the square is far from overflow, even in
/// `f32`.
const LARGE: f64 = (1_u64 << 30) as f64;
/// From here on `cosh x` and `|sinh x|` both round to `exp |x| / 2`, even in `f64`.
const HYPERBOLIC_LIMIT: f64 = 20.0;

/// `None` if the op is not defined for complex numbers, or has a real result.
pub(super) fn unary(op: UnaryOp, z: Complex<'_>) -> Option<Complex<'_>> {
    Some(match op {
        UnaryOp::Negate => -z,
        UnaryOp::Sign => sign(z),
        UnaryOp::Exp => exp(z),
        UnaryOp::Exp2 => polar(z.re, UnaryOp::Exp2, z.im * LN_2),
        UnaryOp::Expm1 => expm1(z),
        UnaryOp::Log => log(z),
        UnaryOp::Log1p => log1p(z),
        UnaryOp::Log2 => log(z).map(|part| part * LOG2_E),
        UnaryOp::Logistic => logistic(z),
        // XLA takes the upper root all along the negative axis. Adding zero clears the sign of a negative zero.
        UnaryOp::Sqrt => sqrt(Complex::new(z.re, z.im + 0.0)),
        UnaryOp::Rsqrt => rsqrt(z),
        UnaryOp::Sinh => sinh_and_cosh(z).0,
        UnaryOp::Cosh => sinh_and_cosh(z).1,
        UnaryOp::Tanh => tanh(z),
        UnaryOp::Sin => sinh_and_cosh(z.times_i()).0.over_i(),
        UnaryOp::Cos => sinh_and_cosh(z.times_i()).1,
        UnaryOp::Tan => tanh(z.times_i()).over_i(),
        UnaryOp::Asin => asin_and_acos(z).0,
        UnaryOp::Acos => asin_and_acos(z).1,
        UnaryOp::Asinh => asin_and_acos(z.times_i()).0.over_i(),
        UnaryOp::Acosh => {
            let acos = asin_and_acos(z).1;
            Complex::new(abs(acos.im), times_sign(acos.re, z.im))
        }
        UnaryOp::Atanh => atanh(z),
        _ => return None,
    })
}

/// `None` if the op is not defined for complex numbers.
pub(super) fn binary<'e>(op: BinaryOp, lhs: Complex<'e>, rhs: Complex<'e>) -> Option<Complex<'e>> {
    Some(match op {
        BinaryOp::Add => lhs + rhs,
        BinaryOp::Subtract => lhs - rhs,
        BinaryOp::Multiply => lhs * rhs,
        BinaryOp::Divide => lhs / rhs,
        BinaryOp::Maximum => lhs.maximum(rhs),
        BinaryOp::Minimum => lhs.minimum(rhs),
        BinaryOp::Power => power(lhs, rhs),
        BinaryOp::Atan2 => atan2(lhs, rhs),
        _ => return None,
    })
}

fn argument(z: Complex<'_>) -> Node<'_> {
    z.im.binary(BinaryOp::Atan2, z.re)
}

/// `z` scaled so that its magnitude neither overflows nor is subnormal, and the inverse of the scale's square root.
fn rescaled(z: Complex<'_>) -> (Complex<'_>, Node<'_>) {
    let shrinks = z.larger_part().compare(Gt, 1.0);
    let scale = shrinks.select(z.re.like(0.25), LARGE * LARGE);
    (z.map(|part| part * scale), shrinks.select(z.re.like(2.0), 1.0 / LARGE))
}

fn sign(z: Complex<'_>) -> Complex<'_> {
    let scaled = rescaled(z).0;
    let magnitude = scaled.abs();
    scaled.map(|part| part / magnitude).unless(z.is_zero(), z.like(0.0))
}

/// The number of magnitude `exponential(exponent)` at `angle`.
fn polar<'e>(exponent: Node<'e>, exponential: UnaryOp, angle: Node<'e>) -> Complex<'e> {
    // A part can be finite although the magnitude is not, so a large magnitude is applied as two factors.
    let is_large = exponent.compare(Gt, 80.0);
    let factor = is_large.select(exponent * 0.5, exponent).unary(exponential);
    let second_factor = is_large.select(factor, 1.0);
    let z = unit(angle).map(|part| part * factor * second_factor);
    Complex::new(z.re, is_zero(angle).select(angle, z.im))
}

fn unit(angle: Node<'_>) -> Complex<'_> {
    Complex::new(angle.unary(UnaryOp::Cos), angle.unary(UnaryOp::Sin))
}

fn exp(z: Complex<'_>) -> Complex<'_> {
    polar(z.re, UnaryOp::Exp, z.im)
}

fn expm1(z: Complex<'_>) -> Complex<'_> {
    let (whole, half_sine) = (exp(z), (z.im * 0.5).unary(UnaryOp::Sin));
    let near_zero = z.re.unary(UnaryOp::Expm1) * z.im.unary(UnaryOp::Cos) - half_sine * half_sine * 2.0;
    Complex::new(abs(z.re).compare(Gt, 1.0).select(whole.re - 1.0, near_zero), whole.im)
}

fn logistic(z: Complex<'_>) -> Complex<'_> {
    let is_left = z.re.compare(Lt, 0.0);
    let decay = exp((-z).unless(is_left, z));
    z.like(1.0).unless(is_left, decay) / decay.plus(1.0)
}

fn log_magnitude(z: Complex<'_>) -> Node<'_> {
    let (larger, smaller, ratio) = (z.larger_part(), z.smaller_part(), z.part_ratio());
    let is_near_one = larger.compare(Gt, 0.5) & larger.compare(Lt, 2.0);
    let excess = is_near_one.select((larger - 1.0) * (larger + 1.0) + smaller * smaller, ratio * ratio);
    (!is_near_one).select(larger.unary(UnaryOp::Log), 0.0) + excess.unary(UnaryOp::Log1p) * 0.5
}

fn log(z: Complex<'_>) -> Complex<'_> {
    Complex::new(log_magnitude(z), argument(z))
}

fn log1p(z: Complex<'_>) -> Complex<'_> {
    let far = log(z.plus(1.0));
    let near = (z.re * (z.re + 2.0) + z.im * z.im).unary(UnaryOp::Log1p) * 0.5;
    Complex::new(z.larger_part().compare(Lt, 0.5).select(near, far.re), far.im)
}

/// On the negative axis, the sign of the zero picks the side of the cut.
fn sqrt(z: Complex<'_>) -> Complex<'_> {
    let (scaled, unscale) = rescaled(z);
    let larger = ((abs(scaled.re) + scaled.abs()) * 0.5).unary(UnaryOp::Sqrt) * unscale;
    let smaller = is_zero(larger).select(larger, abs(z.im) / (larger * 2.0));
    let root = Complex::new(larger, smaller)
        .unless(z.re.compare(Lt, 0.0), Complex::new(smaller, larger))
        .unless(is_infinite(z.im), Complex::new(abs(z.im), abs(z.im)));
    Complex::new(root.re, times_sign(root.im, z.im))
}

fn rsqrt(z: Complex<'_>) -> Complex<'_> {
    let (scaled, unscale) = rescaled(z);
    let magnitude = scaled.abs();
    let inverse = sqrt(scaled).conjugate().map(|part| part / magnitude / unscale);
    inverse
        .unless(z.is_zero(), Complex::new(z.re.like(f64::INFINITY), inverse.im))
        .unless(z.is_infinite(), Complex::new(z.re.like(0.0), times_sign(0.0, -z.im)))
}

fn power<'e>(base: Complex<'e>, exponent: Complex<'e>) -> Complex<'e> {
    let logarithm = log(base);
    let product = exponent * logarithm;
    // The real `power` is more accurate than an exponential of a rounded logarithm. But that factor can overflow or
    // underflow even when the whole magnitude does not.
    let magnitude = base.abs().binary(BinaryOp::Power, exponent.re) * (-exponent.im * logarithm.im).unary(UnaryOp::Exp);
    let is_in_range = magnitude.compare(Gt, 0.0) & magnitude.unary(UnaryOp::IsFinite);
    let general = exp(product).unless(is_in_range, unit(product.im).map(|part| part * magnitude));
    let is_real_power = is_zero(exponent.im);
    let (grows, shrinks) = (is_real_power & exponent.re.compare(Gt, 0.0), is_real_power & exponent.re.compare(Lt, 0.0));
    let base_is = |value: f64| base.compare(Eq, base.like(value));
    let is_infinity = base_is(f64::INFINITY);
    general
        .unless((base.is_zero() & exponent.re.compare(Gt, 0.0)) | (is_infinity & shrinks), base.like(0.0))
        .unless(is_infinity & grows, base.like(f64::INFINITY))
        .unless(exponent.is_zero() | base_is(1.0), base.like(1.0))
}

/// `-i log((x + i y) / sqrt(x^2 + y^2))`, which a common positive factor does not change.
fn atan2<'e>(y: Complex<'e>, x: Complex<'e>) -> Complex<'e> {
    let largest = y.larger_part().binary(BinaryOp::Maximum, x.larger_part());
    let (y, x) = (y.map(|part| part / largest), x.map(|part| part / largest));
    let (sum, difference) = (x + y.times_i(), x - y.times_i());
    log(sum / sqrt(sum * difference)).over_i()
}

fn sinh_and_cosh<'e>(z: Complex<'e>) -> (Complex<'e>, Complex<'e>) {
    // As in `polar`, a large magnitude is applied as two factors.
    let is_large = abs(z.re).compare(Gt, HYPERBOLIC_LIMIT);
    let root = (abs(z.re) * 0.5).unary(UnaryOp::Exp);
    let sinh = is_large.select(times_sign(root * 0.5, z.re), z.re.unary(UnaryOp::Sinh));
    let cosh = is_large.select(root * 0.5, z.re.unary(UnaryOp::Cosh));
    let (second_factor, turn) = (is_large.select(root, 1.0), unit(z.im));
    let is_real = is_zero(z.im);
    let combine = |for_re: Node<'e>, for_im: Node<'e>| {
        let im = is_real.select(times_sign(z.im, for_im), for_im * turn.im * second_factor);
        Complex::new(for_re * turn.re * second_factor, im)
    };
    (combine(sinh, cosh), combine(cosh, sinh))
}

fn tanh(z: Complex<'_>) -> Complex<'_> {
    let (sinh, turn) = (z.re.unary(UnaryOp::Sinh), unit(z.im));
    let denominator = sinh * sinh + turn.re * turn.re;
    let near = Complex::new(sinh * z.re.unary(UnaryOp::Cosh), turn.im * turn.re).map(|part| part / denominator);
    let far_im = turn.im * turn.re * 4.0 * (abs(z.re) * -2.0).unary(UnaryOp::Exp);
    let far = Complex::new(times_sign(1.0, z.re), is_infinite(z.re).select(times_sign(0.0, z.im), far_im));
    // As in C, both parts are NaN if only the real part is finite.
    let has_limit = is_infinite(z.re) | z.im.unary(UnaryOp::IsFinite);
    let result = near.unless(abs(z.re).compare(Gt, HYPERBOLIC_LIMIT) & has_limit, far);
    Complex::new(result.re, is_zero(z.im).select(z.im, result.im))
}

fn asin_and_acos(z: Complex<'_>) -> (Complex<'_>, Complex<'_>) {
    let (below, above) = (sqrt((-z).plus(1.0)), sqrt(z.plus(1.0)));
    let is_large = z.larger_part().compare(Ge, LARGE);
    let near_im = (below.conjugate() * above).im.unary(UnaryOp::Asinh);
    let im = is_large.select(times_sign(log_magnitude(z) + LN_2, z.im), near_im);
    let asin_re = argument(Complex::new(is_large.select(abs(z.im), (below * above).re), z.re));
    let near_acos_re = argument(Complex::new(above.re, below.re)) * 2.0;
    let acos_re = is_large.select(argument(Complex::new(z.re, abs(z.im))), near_acos_re);
    (Complex::new(asin_re, im), Complex::new(acos_re, -im))
}

fn atanh(z: Complex<'_>) -> Complex<'_> {
    let x = abs(z.re);
    let gap = -x + 1.0;
    let to_pole = Complex::new(gap, z.im);
    let general_re = (x * 4.0 / (gap * gap + z.im * z.im)).unary(UnaryOp::Log1p) * 0.25;
    let pole_re = (log_magnitude(Complex::new(x + 1.0, z.im)) - log_magnitude(to_pole)) * 0.5;
    let re = to_pole.larger_part().compare(Lt, 1.0 / LARGE).select(pole_re, general_re);
    let near = Complex::new(re, argument(Complex::new(gap * (x + 1.0) - z.im * z.im, z.im * 2.0)) * 0.5);
    let magnitude = z.abs();
    let inverse = Complex::new(x, -z.im).map(|part| part / magnitude / magnitude).unless(z.is_infinite(), z.like(0.0));
    let far = Complex::new(inverse.re, inverse.im + times_sign(FRAC_PI_2, z.im));
    let result = near.unless(z.larger_part().compare(Ge, LARGE), far);
    Complex::new(times_sign(result.re, z.re), result.im)
}
