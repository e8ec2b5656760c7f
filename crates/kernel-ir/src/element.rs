//! A value of an HLO element type, in either its stored form or its register form.
//!
//! The two differ for narrow types: a `bf16` is 16 bits in memory, but an `f32` in a register. A value is converted
//! only when the other form is needed. So data that is only moved stays in its stored form, which is faster and keeps
//! every bit of a NaN.

use hlo_ir::{BinaryOp, ElementType, Op, UnaryOp};

use crate::{Builder, Value, elemental};

#[derive(Clone, Copy)]
pub struct Element<'b> {
    element_type: ElementType,
    form: Form<'b>,
}

#[derive(Clone, Copy)]
enum Form<'b> {
    Constant(&'b Builder, u64),
    Stored(Value<'b>),
    /// A narrow float here may hold excess precision.
    Register(Value<'b>),
}

impl<'b> Element<'b> {
    pub fn constant(builder: &'b Builder, element_type: ElementType, bits: u64) -> Self {
        Self { element_type, form: Form::Constant(builder, bits) }
    }

    pub fn from_stored(element_type: ElementType, value: Value<'b>) -> Self {
        Self { element_type, form: Form::Stored(value) }
    }

    pub fn from_register(element_type: ElementType, value: Value<'b>) -> Self {
        Self { element_type, form: Form::Register(value) }
    }

    pub fn element_type(self) -> ElementType {
        self.element_type
    }

    /// The bits to put in memory.
    pub fn stored(self) -> Value<'b> {
        match self.form {
            Form::Constant(builder, bits) => builder.constant(elemental::storage_scalar(self.element_type), bits),
            Form::Stored(value) => value,
            Form::Register(value) => elemental::to_storage(self.element_type, value),
        }
    }

    /// The value to compute with.
    pub fn register(self) -> Value<'b> {
        match self.form {
            Form::Constant(builder, bits) => elemental::constant(builder, self.element_type, bits),
            Form::Stored(value) => elemental::from_storage(self.element_type, value),
            Form::Register(value) => value,
        }
    }

    /// The value without excess precision, so that it equals a stored copy of itself.
    fn rounded(self) -> Value<'b> {
        match self.form {
            Form::Register(value) if value.builder().arithmetic().excess_precision => {
                elemental::round(self.element_type, value)
            }
            _ => self.register(),
        }
    }

    /// Whether a multiplication of this type may be fused with an addition.
    pub fn may_fuse_multiply(builder: &Builder, element_type: ElementType) -> bool {
        let arithmetic = builder.arithmetic();
        let keeps_precision = element_type.bits() >= 32 || (element_type.bits() == 16 && arithmetic.excess_precision);
        arithmetic.fuse_multiply_add && element_type.is_float() && keeps_precision
    }

    pub fn binary(self, op: BinaryOp, other: Self) -> Self {
        Self::from_register(
            self.element_type,
            elemental::binary(op, self.element_type, self.register(), other.register()),
        )
    }

    pub fn select(condition: Value<'b>, on_true: Self, on_false: Self) -> Self {
        let element_type = on_true.element_type;
        match (on_true.form, on_false.form) {
            (Form::Register(_), _) | (_, Form::Register(_)) => {}
            _ if element_type == ElementType::Pred => {}
            _ => return Self::from_stored(element_type, condition.select(on_true.stored(), on_false.stored())),
        }
        Self::from_register(element_type, condition.select(on_true.register(), on_false.register()))
    }

    /// Applies an elementwise op other than `clamp`.
    pub fn apply(op: &Op, operands: &[Self], result_type: ElementType) -> Self {
        let (first, from) = (operands[0], operands[0].element_type);
        let register = match *op {
            Op::Select => return Self::select(first.register(), operands[1], operands[2]),
            Op::Binary(op) => return first.binary(op, operands[1]),
            Op::BitcastConvert => {
                let bits = first.stored().cast(crate::Cast::Bits, elemental::storage_scalar(result_type));
                return Self::from_stored(result_type, bits);
            }
            Op::Convert if from == ElementType::F32 && result_type.is_narrow_float() => {
                return Self::from_stored(result_type, elemental::to_storage(result_type, first.register()));
            }
            Op::Convert if result_type.is_float() => elemental::convert(from, result_type, first.register()),
            Op::Convert => elemental::convert(from, result_type, first.rounded()),
            Op::Unary(UnaryOp::IsFinite) => elemental::unary(UnaryOp::IsFinite, from, first.rounded()),
            Op::Unary(op) => elemental::unary(op, from, first.register()),
            Op::Compare { direction, order } => {
                elemental::compare(direction, order, from, first.rounded(), operands[1].rounded())
            }
            Op::Fma => elemental::fma(from, first.register(), operands[1].register(), operands[2].register()),
            Op::ReducePrecision { exponent_bits, mantissa_bits } => {
                elemental::reduce_precision(from, exponent_bits, mantissa_bits, first.rounded())
            }
            _ => unreachable!("{} is not elementwise", op.name()),
        };
        Self::from_register(result_type, register)
    }
}
