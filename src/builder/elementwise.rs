//! Ops that treat each element alike, and Rust's operators.

use std::ops;

use hlo_ir::{BinaryOp, Direction, Op, Order, Shape, UnaryOp};

use super::{Operand, Value};
use crate::{ElementKind, ElementType};

macro_rules! unary {
    ($($name:ident => $op:ident, $doc:literal;)*) => {$(
        #[doc = $doc]
        #[track_caller]
        pub fn $name(self) -> Self {
            self.apply(Op::Unary(UnaryOp::$op))
        }
    )*};
}

macro_rules! binary {
    ($($name:ident => $op:expr, $doc:literal;)*) => {$(
        #[doc = $doc]
        #[track_caller]
        pub fn $name(self, other: impl Operand<'b>) -> Self {
            elementwise($op, [self, self.operand(other)])
        }
    )*};
}

fn ieee(direction: Direction) -> Op {
    Op::Compare { direction, order: Order::Partial }
}

/// # Elementwise ops
impl<'b> Value<'b> {
    unary! {
        abs => Abs, "The magnitude, which is real for a complex number.";
        acos => Acos, "The inverse cosine.";
        acosh => Acosh, "The inverse hyperbolic cosine.";
        asin => Asin, "The inverse sine.";
        asinh => Asinh, "The inverse hyperbolic sine.";
        atanh => Atanh, "The inverse hyperbolic tangent.";
        cbrt => Cbrt, "The cube root.";
        ceil => Ceil, "Rounds up to an integer.";
        clz => Clz, "The number of leading zero bits.";
        cos => Cos, "The cosine.";
        cosh => Cosh, "The hyperbolic cosine.";
        erf => Erf, "The error function.";
        exp => Exp, "`e^x`.";
        exp2 => Exp2, "`2^x`.";
        expm1 => Expm1, "`e^x - 1`, accurate near zero.";
        floor => Floor, "Rounds down to an integer.";
        imag => Imag, "The imaginary part.";
        is_finite => IsFinite, "Whether the element is neither infinite nor NaN.";
        log => Log, "The natural logarithm.";
        log1p => Log1p, "`log(1 + x)`, accurate near zero.";
        log2 => Log2, "The logarithm to base 2.";
        logistic => Logistic, "`1 / (1 + e^-x)`.";
        popcount => Popcount, "The number of one bits.";
        real => Real, "The real part.";
        round_nearest_afz => RoundNearestAfz, "Rounds to an integer, with ties away from zero.";
        round_nearest_even => RoundNearestEven, "Rounds to an integer, with ties to even.";
        rsqrt => Rsqrt, "`1 / sqrt(x)`.";
        sign => Sign, "-1 or 1. Zeros and NaN stay as they are.";
        sin => Sin, "The sine.";
        sinh => Sinh, "The hyperbolic sine.";
        sqrt => Sqrt, "The square root.";
        tan => Tan, "The tangent.";
        tanh => Tanh, "The hyperbolic tangent.";
    }

    binary! {
        atan2 => Op::Binary(BinaryOp::Atan2), "The angle of the point `(other, self)`.";
        complex => Op::Binary(BinaryOp::Complex), "The complex number `self + i * other`.";
        max => Op::Binary(BinaryOp::Maximum), "The greater element, or NaN if either is.";
        min => Op::Binary(BinaryOp::Minimum), "The lesser element, or NaN if either is.";
        mulhi => Op::Binary(BinaryOp::Mulhi), "The upper half of the full product of two integers.";
        pow => Op::Binary(BinaryOp::Power), "`self` to the power of `other`.";
        shift_right_arithmetic => Op::Binary(BinaryOp::ShiftRightArithmetic), "Shifts in copies of the top bit.";
        shift_right_logical => Op::Binary(BinaryOp::ShiftRightLogical), "Shifts in zeros.";
        eq => ieee(Direction::Eq), "`self == other`, as a `pred` array.";
        ne => ieee(Direction::Ne), "`self != other`, as a `pred` array.";
        lt => ieee(Direction::Lt), "`self < other`, as a `pred` array.";
        le => ieee(Direction::Le), "`self <= other`, as a `pred` array.";
        gt => ieee(Direction::Gt), "`self > other`, as a `pred` array.";
        ge => ieee(Direction::Ge), "`self >= other`, as a `pred` array.";
    }

    /// `self < other` in the order -NaN < -inf < -0 < +0 < +inf < +NaN, which suits a sort.
    #[track_caller]
    pub fn total_lt(self, other: impl Operand<'b>) -> Self {
        self.total_compare(Direction::Lt, self.operand(other))
    }

    /// `self == other` in the order of [`total_lt`](Self::total_lt).
    #[track_caller]
    pub fn total_eq(self, other: impl Operand<'b>) -> Self {
        self.total_compare(Direction::Eq, self.operand(other))
    }

    #[track_caller]
    fn total_compare(self, direction: Direction, other: Self) -> Self {
        let order = if self.array().element_type().is_float() { Order::Total } else { Order::Partial };
        elementwise(Op::Compare { direction, order }, [self, other])
    }

    /// `on_true` where this `pred` array is true, and `on_false` elsewhere.
    ///
    /// A number takes its element type from the other choice. Two numbers give `f32`, or `s32` if both are integers.
    /// For another type, make one of them a [`scalar`](super::Builder::scalar).
    #[track_caller]
    pub fn select(self, on_true: impl Operand<'b>, on_false: impl Operand<'b>) -> Self {
        let [on_true, on_false] = self.builder.operand_pair(on_true, on_false);
        elementwise(Op::Select, [self, on_true, on_false])
    }

    /// `min(max(self, low), high)`.
    #[track_caller]
    pub fn clamp(self, low: impl Operand<'b>, high: impl Operand<'b>) -> Self {
        elementwise(Op::Clamp, [self.operand(low), self, self.operand(high)])
    }

    /// `self * factor + addend`, rounded once.
    #[track_caller]
    pub fn fma(self, factor: impl Operand<'b>, addend: impl Operand<'b>) -> Self {
        elementwise(Op::Fma, [self, self.operand(factor), self.operand(addend)])
    }

    /// The nearest values of another type. From float to integer, it truncates and saturates.
    #[track_caller]
    pub fn convert(self, element_type: ElementType) -> Self {
        self.builder.add(Op::Convert, &[self], Some(Shape::array(element_type, &[])))
    }

    /// The same bits as another type. A narrower type adds a last dimension, and a wider one removes it.
    #[track_caller]
    pub fn bitcast_convert(self, element_type: ElementType) -> Self {
        self.builder.add(Op::BitcastConvert, &[self], Some(Shape::array(element_type, &[])))
    }

    /// Rounds as if to a float with these widths, and keeps the type.
    #[track_caller]
    pub fn reduce_precision(self, exponent_bits: u32, mantissa_bits: u32) -> Self {
        self.apply(Op::ReducePrecision { exponent_bits, mantissa_bits })
    }

    #[track_caller]
    fn shift_right(self) -> BinaryOp {
        match self.array().element_type().kind() {
            ElementKind::Signed => BinaryOp::ShiftRightArithmetic,
            _ => BinaryOp::ShiftRightLogical,
        }
    }
}

/// Applies `op` to the operands, broadcast against one another.
#[track_caller]
fn elementwise<const N: usize>(op: Op, mut operands: [Value<'_>; N]) -> Value<'_> {
    let builder = operands[0].builder;
    // From the last dimension to the first.
    let mut dims: Vec<usize> = Vec::new();
    for operand in operands {
        let shape = operand.array();
        dims.resize(dims.len().max(shape.rank()), 1);
        for (common, &size) in dims.iter_mut().zip(shape.dims().iter().rev()) {
            if *common == 1 {
                *common = size;
            } else if size != 1 && size != *common {
                let shapes = Shape::tuple(builder.shapes(&operands));
                return builder.fail(format!("{}{shapes}: sizes {common} and {size} do not broadcast", op.name()));
            }
        }
    }
    dims.reverse();
    for operand in &mut operands {
        *operand = operand.broadcast_to(&dims);
    }
    builder.add(op, &operands, None)
}

macro_rules! operators {
    ($($trait:ident::$method:ident => $op:ident),*) => {$(
        impl<'b, R: Operand<'b>> ops::$trait<R> for Value<'b> {
            type Output = Self;

            #[track_caller]
            fn $method(self, other: R) -> Self {
                elementwise(Op::Binary(BinaryOp::$op), [self, self.operand(other)])
            }
        }

        operators!(@number $trait::$method => $op, f64);
        operators!(@number $trait::$method => $op, i64);
    )*};
    (@number $trait:ident::$method:ident => $op:ident, $number:ty) => {
        impl<'b> ops::$trait<Value<'b>> for $number {
            type Output = Value<'b>;

            #[track_caller]
            fn $method(self, other: Value<'b>) -> Value<'b> {
                elementwise(Op::Binary(BinaryOp::$op), [other.operand(self), other])
            }
        }
    };
}

operators!(
    Add::add => Add, Sub::sub => Subtract, Mul::mul => Multiply, Div::div => Divide, Rem::rem => Remainder,
    BitAnd::bitand => And, BitOr::bitor => Or, BitXor::bitxor => Xor, Shl::shl => ShiftLeft
);

/// As in Rust, arithmetic for a signed type and logical for an unsigned one.
impl<'b, R: Operand<'b>> ops::Shr<R> for Value<'b> {
    type Output = Self;

    #[track_caller]
    fn shr(self, other: R) -> Self {
        elementwise(Op::Binary(self.shift_right()), [self, self.operand(other)])
    }
}

macro_rules! assignments {
    ($($trait:ident::$method:ident => $operator:tt),*) => {$(
        /// Makes the variable refer to a new value. Copies of the old value do not change.
        impl<'b, R: Operand<'b>> ops::$trait<R> for Value<'b> {
            #[track_caller]
            fn $method(&mut self, other: R) {
                *self = *self $operator other;
            }
        }
    )*};
}

assignments!(
    AddAssign::add_assign => +, SubAssign::sub_assign => -, MulAssign::mul_assign => *, DivAssign::div_assign => /,
    RemAssign::rem_assign => %, BitAndAssign::bitand_assign => &, BitOrAssign::bitor_assign => |,
    BitXorAssign::bitxor_assign => ^, ShlAssign::shl_assign => <<, ShrAssign::shr_assign => >>
);

impl ops::Neg for Value<'_> {
    type Output = Self;

    #[track_caller]
    fn neg(self) -> Self {
        self.apply(Op::Unary(UnaryOp::Negate))
    }
}

impl ops::Not for Value<'_> {
    type Output = Self;

    #[track_caller]
    fn not(self) -> Self {
        self.apply(Op::Unary(UnaryOp::Not))
    }
}
