//! Rust numbers in place of values.

use hlo_ir::Literal;

use super::{Builder, Value};
use crate::{ArrayShape, ElementKind, ElementType};

/// A Rust number that can become a constant of any element type: `f32`, `f64`, `i32`, `i64`, `u32`, `u64` or `usize`.
pub trait Number: sealed::ToLiteral {}

/// A [`Value`], or a [`Number`] that takes its element type from the value that it is combined with.
pub trait Operand<'b>: sealed::ToValue<'b> {}

mod sealed {
    use super::{Builder, ElementType, Literal, Value};

    pub trait ToLiteral: Copy + std::fmt::Display {
        fn to_literal(self, element_type: ElementType) -> Option<Literal>;
    }

    pub trait ToValue<'b> {
        /// A value's element type, or the type that a number gets where no value decides.
        #[track_caller]
        fn default_type(operand: &Self) -> ElementType;

        const IS_NUMBER: bool;

        #[track_caller]
        fn to_value(self, builder: &'b Builder, element_type: ElementType) -> Value<'b>;
    }
}

impl<'b> Operand<'b> for Value<'b> {}

impl<'b> sealed::ToValue<'b> for Value<'b> {
    fn default_type(operand: &Self) -> ElementType {
        operand.array().element_type()
    }

    const IS_NUMBER: bool = false;

    fn to_value(self, _: &'b Builder, _: ElementType) -> Value<'b> {
        self
    }
}

macro_rules! numbers {
    ($to_literal:ident($wide:ty), $default_type:ident: $($number:ty),*) => {$(
        impl Number for $number {}

        impl sealed::ToLiteral for $number {
            fn to_literal(self, element_type: ElementType) -> Option<Literal> {
                $to_literal(self as $wide, element_type)
            }
        }

        impl Operand<'_> for $number {}

        impl<'b> sealed::ToValue<'b> for $number {
            fn default_type(_: &Self) -> ElementType {
                ElementType::$default_type
            }

            const IS_NUMBER: bool = true;

            fn to_value(self, builder: &'b Builder, element_type: ElementType) -> Value<'b> {
                builder.scalar(element_type, self)
            }
        }
    )*};
}

numbers!(float_literal(f64), F32: f32, f64);
numbers!(integer_literal(i128), S32: i32, i64, u32, u64, usize);

fn float_literal(number: f64, element_type: ElementType) -> Option<Literal> {
    match element_type.kind() {
        ElementKind::Float => Some(Literal::from_f64(element_type, number)),
        ElementKind::Complex => {
            let mut bytes = Literal::from_f64(element_type.real_type(), number).bytes().to_vec();
            bytes.resize(element_type.size_bytes(), 0);
            Literal::from_bytes(&ArrayShape::scalar(element_type), bytes)
        }
        _ if number.fract() == 0.0 => integer_literal(number as i128, element_type),
        _ => None,
    }
}

fn integer_literal(number: i128, element_type: ElementType) -> Option<Literal> {
    if element_type.is_float() || element_type.is_complex() {
        return float_literal(number as f64, element_type);
    }
    Some(Literal::scalar_from_bits(element_type, number as u64)).filter(|literal| literal.integer(0) == number)
}

impl<'b> Value<'b> {
    /// `operand` as a value, of this one's element type if it is a number.
    #[track_caller]
    pub(super) fn operand(self, operand: impl Operand<'b>) -> Self {
        operand.to_value(self.builder, self.array().element_type())
    }
}

impl Builder {
    /// Two operands as values. A number takes the type of a value, and two numbers are `f32` unless both are integers.
    #[track_caller]
    pub(super) fn operand_pair<'b, A: Operand<'b>, B: Operand<'b>>(&'b self, first: A, second: B) -> [Value<'b>; 2] {
        let first_type = A::default_type(&first);
        let first_decides = !A::IS_NUMBER || (B::IS_NUMBER && first_type.is_float());
        let element_type = if first_decides { first_type } else { B::default_type(&second) };
        [first.to_value(self, element_type), second.to_value(self, element_type)]
    }
}
