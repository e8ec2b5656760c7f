//! Values under construction, with operators, so that emitting code reads like a formula.
//!
//! A scalar mixed with a vector is spread over its lanes. A Rust number becomes a constant of the other operand's
//! type: `x * 0.5`, `bits & 0xff`.

use std::ops;

use crate::{Binary, Builder, Cast, Inst, Library, Predicate, Scalar, Type, Unary, ValueId};

#[derive(Clone, Copy)]
pub struct Value<'b> {
    pub(crate) builder: &'b Builder,
    pub(crate) id: ValueId,
    pub(crate) ty: Type,
}

/// A value, or a number that can become one.
pub trait IntoValue<'b>: Copy {
    fn into_value(self, like: Value<'b>) -> Value<'b>;
}

impl<'b> IntoValue<'b> for Value<'b> {
    fn into_value(self, _: Value<'b>) -> Value<'b> {
        self
    }
}

impl<'b> IntoValue<'b> for f64 {
    fn into_value(self, like: Value<'b>) -> Value<'b> {
        match like.scalar() {
            Scalar::F32 => like.builder.constant(Scalar::F32, (self as f32).to_bits().into()),
            Scalar::F64 => like.builder.constant(Scalar::F64, self.to_bits()),
            other => unreachable!("the float {self} is mixed with {other:?}"),
        }
    }
}

impl<'b> IntoValue<'b> for i64 {
    fn into_value(self, like: Value<'b>) -> Value<'b> {
        assert!(!like.scalar().is_float(), "the integer {self} is mixed with a float");
        like.builder.constant(like.scalar(), self as u64)
    }
}

impl<'b> Value<'b> {
    pub fn builder(self) -> &'b Builder {
        self.builder
    }

    pub fn scalar(self) -> Scalar {
        self.ty.scalar
    }

    pub fn lanes(self) -> u32 {
        self.ty.lanes
    }

    /// The bits of every lane, if this is a constant.
    pub fn as_constant(self) -> Option<u64> {
        self.builder.constant_bits(self.id)
    }

    /// A constant of this value's scalar type.
    pub fn like(self, number: impl IntoValue<'b>) -> Self {
        number.into_value(self)
    }

    /// Spreads a scalar over `lanes`. A vector is returned as it is.
    pub fn splat(self, lanes: u32) -> Self {
        if self.ty.lanes > 1 || lanes == 1 {
            return self;
        }
        let inst = self.as_constant().map_or(Inst::Splat(self.id), Inst::Constant);
        self.builder.pure(inst, Type { lanes, ..self.ty })
    }

    fn unify<const N: usize>(values: [Self; N]) -> ([ValueId; N], Type) {
        let lanes = values.iter().map(|value| value.ty.lanes).max().unwrap_or(1);
        let values = values.map(|value| value.splat(lanes));
        assert!(values.iter().all(|value| value.ty == values[0].ty), "operands differ: {:?}", values.map(|v| v.ty));
        (values.map(|value| value.id), values[0].ty)
    }

    pub fn unary(self, op: Unary) -> Self {
        self.builder.pure(Inst::Unary(op, self.id), self.ty)
    }

    pub fn binary(self, op: Binary, other: impl IntoValue<'b>) -> Self {
        let ([lhs, rhs], ty) = Self::unify([self, self.like(other)]);
        self.builder.pure(Inst::Binary(op, lhs, rhs), ty)
    }

    pub fn compare(self, predicate: Predicate, other: impl IntoValue<'b>) -> Self {
        let ([lhs, rhs], ty) = Self::unify([self, self.like(other)]);
        self.builder.pure(Inst::Compare(predicate, lhs, rhs), Type { scalar: Scalar::Bool, ..ty })
    }

    pub fn abs(self) -> Self {
        self.unary(Unary::Abs)
    }

    pub fn eq(self, other: impl IntoValue<'b>) -> Self {
        self.compare(Predicate::Eq, other)
    }

    pub fn ne(self, other: impl IntoValue<'b>) -> Self {
        self.compare(Predicate::Ne, other)
    }

    pub fn lt(self, other: impl IntoValue<'b>) -> Self {
        self.compare(Predicate::Lt, other)
    }

    pub fn le(self, other: impl IntoValue<'b>) -> Self {
        self.compare(Predicate::Le, other)
    }

    pub fn gt(self, other: impl IntoValue<'b>) -> Self {
        self.like(other).lt(self)
    }

    pub fn ge(self, other: impl IntoValue<'b>) -> Self {
        self.like(other).le(self)
    }

    /// `self * factor + addend`, rounded once on every target. On a CPU without FMA, this is a slow library call.
    pub fn fma(self, factor: impl IntoValue<'b>, addend: impl IntoValue<'b>) -> Self {
        let (operands, ty) = Self::unify([self, self.like(factor), self.like(addend)]);
        self.builder.pure(Inst::Fma(operands), ty)
    }

    /// `self * factor + addend`, rounded once or twice as the builder's arithmetic says.
    pub fn mul_add(self, factor: impl IntoValue<'b>, addend: impl IntoValue<'b>) -> Self {
        if self.builder.arithmetic().fuse_multiply_add { self.fma(factor, addend) } else { self * factor + addend }
    }

    /// `on_true` where this `Bool` holds, else `on_false`.
    pub fn select(self, on_true: Self, on_false: impl IntoValue<'b>) -> Self {
        let ([on_true, on_false], ty) = Self::unify([on_true.splat(self.ty.lanes), on_true.like(on_false)]);
        self.builder.pure(Inst::Select([self.id, on_true, on_false]), ty)
    }

    pub fn cast(self, cast: Cast, scalar: Scalar) -> Self {
        if scalar == self.ty.scalar {
            return self;
        }
        self.builder.pure(Inst::Cast(cast, self.id), Type { scalar, ..self.ty })
    }

    /// The bits of a float as an integer.
    pub fn to_bits(self) -> Self {
        self.cast(Cast::Bits, Scalar::integer(self.ty.scalar.bits()))
    }

    /// The float with the bits of this `I32` or `I64`.
    pub fn to_float_bits(self) -> Self {
        self.cast(Cast::Bits, if self.ty.scalar.bits() == 64 { Scalar::F64 } else { Scalar::F32 })
    }

    pub fn shuffle(self, lanes: impl IntoIterator<Item = u32>) -> Self {
        self.shuffle_with(self, lanes)
    }

    /// Picks lanes from two vectors of one type. The lanes of `other` are numbered after those of `self`.
    pub fn shuffle_with(self, other: Self, lanes: impl IntoIterator<Item = u32>) -> Self {
        let lanes: Box<[u32]> = lanes.into_iter().collect();
        let ty = Type { lanes: lanes.len() as u32, ..self.ty };
        self.builder.pure(Inst::Shuffle([self.id, other.id], lanes), ty)
    }

    pub fn any(self) -> Self {
        if self.ty.lanes == 1 { self } else { self.builder.pure(Inst::Any(self.id), Type { lanes: 1, ..self.ty }) }
    }

    pub fn call(self, function: Library) -> Self {
        self.builder.pure(Inst::Library(function, self.id), self.ty)
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $op:ident),*) => {$(
        impl<'b, T: IntoValue<'b>> ops::$trait<T> for Value<'b> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.binary(Binary::$op, other)
            }
        }
    )*};
}

// `>>` fills with zeros; `Binary::ShiftRight` keeps the sign.
operators!(
    Add add Add, Sub sub Subtract, Mul mul Multiply, Div div Divide, BitAnd bitand And, BitOr bitor Or,
    BitXor bitxor Xor, Shl shl ShiftLeft, Shr shr ShiftRightUnsigned
);

impl ops::Neg for Value<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(Unary::Negate)
    }
}

impl ops::Not for Value<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self ^ -1
    }
}
