//! The elementwise ops, on one element.

use std::cmp::Ordering;

use hlo_ir::{BinaryOp, Direction, ElementKind, ElementType, Op, Order, SpecialValues, UnaryOp};
use num_complex::Complex64;

use crate::array::Bits;
use crate::complex;
use crate::number::Number;

#[derive(Clone, Copy)]
pub(crate) enum Function {
    Unary(UnaryOp),
    Binary(BinaryOp),
    Compare(Direction, Order),
    Select,
    Clamp,
    Fma,
    Convert,
    ReducePrecision { exponent_bits: u32, mantissa_bits: u32 },
}

impl Function {
    pub(crate) fn of(op: &Op) -> Option<Self> {
        Some(match *op {
            Op::Unary(op) => Self::Unary(op),
            Op::Binary(op) => Self::Binary(op),
            Op::Compare { direction, order } => Self::Compare(direction, order),
            Op::Select => Self::Select,
            Op::Clamp => Self::Clamp,
            Op::Fma => Self::Fma,
            Op::Convert => Self::Convert,
            Op::ReducePrecision { exponent_bits, mantissa_bits } => {
                Self::ReducePrecision { exponent_bits, mantissa_bits }
            }
            _ => return None,
        })
    }

    /// `from` is the type of the first input.
    #[inline]
    pub(crate) fn apply(self, from: ElementType, to: ElementType, inputs: &[Bits]) -> Bits {
        let float = |position: usize| f64::decode(from, inputs[position]);
        match self {
            Self::Unary(op) => match from.kind() {
                ElementKind::Float => float_unary(op, float(0)).encode(to),
                ElementKind::Complex => complex::unary(op, Complex64::decode(from, inputs[0])).encode(to),
                _ => wrapped(to, integer_unary(op, from, inputs[0])),
            },
            Self::Binary(op) => binary(op, from, inputs[0], inputs[1]),
            Self::Compare(direction, order) => holds(direction, compare(order, from, inputs[0], inputs[1])).into(),
            Self::Select => inputs[if inputs[0] != 0 { 1 } else { 2 }],
            Self::Clamp => {
                binary(BinaryOp::Minimum, to, binary(BinaryOp::Maximum, to, inputs[0], inputs[1]), inputs[2])
            }
            Self::Fma if to == ElementType::F64 => libm::fma(float(0), float(1), float(2)).encode(to),
            // The product of narrower floats is exact.
            Self::Fma => sum_rounded_to_odd(float(0) * float(1), float(2)).encode(to),
            Self::Convert => convert(from, to, inputs[0]),
            Self::ReducePrecision { exponent_bits, mantissa_bits } => {
                reduce_precision(to, inputs[0], exponent_bits, mantissa_bits)
            }
        }
    }
}

/// The value of an integer or a `pred`.
#[inline]
pub(crate) fn integer(element_type: ElementType, bits: Bits) -> i128 {
    if element_type.kind() == ElementKind::Signed { sign_extended(element_type, bits) } else { bits as i128 }
}

fn sign_extended(element_type: ElementType, bits: Bits) -> i128 {
    let unused_bits = 64 - element_type.bits();
    ((bits as i64) << unused_bits >> unused_bits).into()
}

/// The low bits of an integer; for `pred`, whether it is not zero.
#[inline]
pub(crate) fn wrapped(element_type: ElementType, value: i128) -> Bits {
    match element_type {
        ElementType::Pred => (value != 0).into(),
        _ => (value as u64 & u64::MAX >> (64 - element_type.bits())).into(),
    }
}

/// Rounding this again to a narrower type gives what rounding the exact sum would.
fn sum_rounded_to_odd(a: f64, b: f64) -> f64 {
    let sum = a + b;
    let error = if a.abs() >= b.abs() { (a - sum) + b } else { (b - sum) + a };
    match sum {
        _ if !sum.is_finite() || error == 0.0 || sum.to_bits() & 1 == 1 => sum,
        _ if error > 0.0 => sum.next_up(),
        _ => sum.next_down(),
    }
}

pub(crate) fn convert(from: ElementType, to: ElementType, bits: Bits) -> Bits {
    match (from.kind(), to.kind()) {
        _ if from == to => bits,
        (ElementKind::Complex, ElementKind::Pred) => (Complex64::decode(from, bits) != Complex64::ZERO).into(),
        (ElementKind::Float | ElementKind::Complex, _) => Complex64::decode(from, bits).encode(to),
        (_, ElementKind::Float | ElementKind::Complex) => {
            let value = integer(from, bits);
            let (high, low) = ((value >> 32) as f64 * 4_294_967_296.0, f64::from(value as u32));
            if to.real_type() == ElementType::F64 { high + low } else { sum_rounded_to_odd(high, low) }.encode(to)
        }
        _ => wrapped(to, integer(from, bits)),
    }
}

/// By the reflection formula, then the recurrence, then the first terms of the asymptotic series.
fn digamma(x: f64) -> f64 {
    use std::f64::consts::PI;
    match x {
        ..0.0 if x == x.round() => f64::NAN,
        ..0.0 => digamma(1.0 - x) - PI / libm::tan(PI * (x - x.round())),
        ..100.0 => digamma(x + 1.0) - 1.0 / x,
        _ => libm::log(x) - 0.5 / x - (1.0 / 12.0 - (1.0 / 120.0 - 1.0 / 252.0 / (x * x)) / (x * x)) / (x * x),
    }
}

fn float_unary(op: UnaryOp, x: f64) -> f64 {
    use UnaryOp::*;
    match op {
        Abs => x.abs(),
        Acos => libm::acos(x),
        Acosh if x < 1.0 => f64::NAN,
        Acosh => libm::acosh(x),
        Asin => libm::asin(x),
        Asinh => libm::asinh(x),
        Atanh => libm::atanh(x),
        Cbrt => libm::cbrt(x),
        Ceil => x.ceil(),
        Cos => libm::cos(x),
        Cosh => libm::cosh(x),
        Digamma => digamma(x),
        Erf => libm::erf(x),
        Exp => libm::exp(x),
        Exp2 => libm::exp2(x),
        Expm1 => libm::expm1(x),
        Floor => x.floor(),
        Imag => 0.0,
        IsFinite => x.is_finite().into(),
        Lgamma => libm::lgamma(x),
        Log => libm::log(x),
        Log1p => libm::log1p(x),
        Log2 => libm::log2(x),
        Logistic if x < 0.0 => libm::exp(x) / (1.0 + libm::exp(x)),
        Logistic => 1.0 / (1.0 + libm::exp(-x)),
        Negate => -x,
        Real => x,
        RoundNearestAfz => x.round(),
        RoundNearestEven => x.round_ties_even(),
        Rsqrt => 1.0 / x.sqrt(),
        Sign if x == 0.0 => x,
        Sign => x.signum(),
        Sin => libm::sin(x),
        Sinh => libm::sinh(x),
        Sqrt => x.sqrt(),
        Tan => libm::tan(x),
        Tanh => libm::tanh(x),
        Clz | Not | Popcount => unreachable!("the verifier refuses {op:?} of floats"),
    }
}

fn integer_unary(op: UnaryOp, element_type: ElementType, bits: Bits) -> i128 {
    let value = integer(element_type, bits);
    match op {
        UnaryOp::Abs => value.abs(),
        UnaryOp::Sign => value.signum(),
        UnaryOp::Negate => -value,
        UnaryOp::Not if element_type == ElementType::Pred => (value == 0).into(),
        UnaryOp::Not => !value,
        UnaryOp::Clz => (bits.leading_zeros() - (Bits::BITS - element_type.bits())).into(),
        UnaryOp::Popcount => bits.count_ones().into(),
        _ => unreachable!("the verifier refuses {op:?} of integers"),
    }
}

#[inline]
fn binary(op: BinaryOp, element_type: ElementType, a: Bits, b: Bits) -> Bits {
    match element_type.kind() {
        ElementKind::Float if op == BinaryOp::Complex => a | b << element_type.bits(),
        ElementKind::Float => {
            float_binary(op, f64::decode(element_type, a), f64::decode(element_type, b)).encode(element_type)
        }
        ElementKind::Complex => {
            complex::binary(op, Complex64::decode(element_type, a), Complex64::decode(element_type, b))
                .encode(element_type)
        }
        _ => wrapped(element_type, integer_binary(op, element_type, a, b)),
    }
}

fn float_binary(op: BinaryOp, x: f64, y: f64) -> f64 {
    use BinaryOp::*;
    match op {
        Add => x + y,
        Subtract => x - y,
        Multiply => x * y,
        Divide => x / y,
        Remainder => x % y,
        Power => libm::pow(x, y),
        Atan2 => libm::atan2(x, y),
        Maximum | Minimum if x.is_nan() => x,
        Maximum | Minimum if y.is_nan() => y,
        Maximum => std::cmp::max_by(x, y, f64::total_cmp),
        Minimum => std::cmp::min_by(x, y, f64::total_cmp),
        _ => unreachable!("the verifier refuses {op:?} of floats"),
    }
}

fn integer_binary(op: BinaryOp, element_type: ElementType, a: Bits, b: Bits) -> i128 {
    use BinaryOp::*;
    let (x, y) = (integer(element_type, a), integer(element_type, b));
    let distance = b.min(element_type.bits().into());
    match op {
        Add => x + y,
        Subtract => x - y,
        Multiply => x.wrapping_mul(y),
        Mulhi => x.wrapping_mul(y) >> element_type.bits(),
        Divide => x.checked_div(y).unwrap_or(-1),
        Remainder => x.checked_rem(y).unwrap_or(x),
        Power if y < 0 && x.abs() != 1 => 0,
        Power => (0..64).rev().fold(1i128, |power, bit| {
            power.wrapping_mul(power).wrapping_mul(if y.abs() >> bit & 1 == 1 { x } else { 1 })
        }),
        Maximum => x.max(y),
        Minimum => x.min(y),
        And => x & y,
        Or => x | y,
        Xor => x ^ y,
        ShiftLeft => (a << distance) as i128,
        ShiftRightLogical => (a >> distance) as i128,
        ShiftRightArithmetic => sign_extended(element_type, a) >> distance,
        Atan2 | Complex => unreachable!("the verifier refuses {op:?} of integers"),
    }
}

pub(crate) fn compare(order: Order, element_type: ElementType, a: Bits, b: Bits) -> Option<Ordering> {
    match element_type.kind() {
        ElementKind::Float if order == Order::Total => {
            Some(total_order_key(element_type, a).cmp(&total_order_key(element_type, b)))
        }
        ElementKind::Float => f64::decode(element_type, a).partial_cmp(&f64::decode(element_type, b)),
        ElementKind::Complex => {
            (Complex64::decode(element_type, a) == Complex64::decode(element_type, b)).then_some(Ordering::Equal)
        }
        _ => Some(integer(element_type, a).cmp(&integer(element_type, b))),
    }
}

fn total_order_key(element_type: ElementType, bits: Bits) -> i128 {
    let sign_bit = 1 << (element_type.bits() - 1);
    match element_type.float_format().map(|format| format.special_values) {
        Some(SpecialValues::ExponentOnly) => bits as i128,
        Some(SpecialValues::NanIsNegativeZero) if bits == sign_bit => i128::MIN,
        _ if bits & sign_bit != 0 => !((bits ^ sign_bit) as i128),
        _ => bits as i128,
    }
}

fn holds(direction: Direction, ordering: Option<Ordering>) -> bool {
    ordering.map_or(direction == Direction::Ne, |ordering| match direction {
        Direction::Eq => ordering.is_eq(),
        Direction::Ne => ordering.is_ne(),
        Direction::Lt => ordering.is_lt(),
        Direction::Le => ordering.is_le(),
        Direction::Gt => ordering.is_gt(),
        Direction::Ge => ordering.is_ge(),
    })
}

/// Rounds the mantissa to even; an exponent out of the narrower range gives an infinity or a zero, never a subnormal.
fn reduce_precision(element_type: ElementType, bits: Bits, exponent_bits: u32, mantissa_bits: u32) -> Bits {
    if element_type.bits() < 16 {
        let wide = reduce_precision(
            ElementType::F32,
            convert(element_type, ElementType::F32, bits),
            exponent_bits,
            mantissa_bits,
        );
        return convert(ElementType::F32, element_type, wide);
    }
    if f64::decode(element_type, bits).is_nan() {
        return bits;
    }
    let format = element_type.float_format().expect("the verifier has checked that this is a float");
    let sign = bits & 1 << (element_type.bits() - 1);
    let mut magnitude = bits ^ sign;
    if mantissa_bits < format.mantissa_bits {
        let dropped = format.mantissa_bits - mantissa_bits;
        magnitude = (magnitude + (1 << (dropped - 1)) - 1 + (magnitude >> dropped & 1)) >> dropped << dropped;
    }
    if exponent_bits < format.exponent_bits {
        let (exponent, bias) =
            ((magnitude >> format.mantissa_bits) as i32 - format.bias, (1 << (exponent_bits - 1)) - 1);
        if exponent > bias {
            magnitude = f64::INFINITY.encode(element_type);
        } else if exponent <= -bias {
            magnitude = 0;
        }
    }
    sign | magnitude
}
