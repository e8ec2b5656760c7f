//! Elementwise formulas written with Rust's operators.

use std::cell::RefCell;
use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Sub};

use hlo_ir::{BinaryOp, Dims, Direction, ElementType, Literal, Op, Order, UnaryOp, ValueId};

use super::Converter;
use crate::error::{Error, Result};

/// Operators cannot return errors, so the first one waits here until the formula is complete.
struct Formula<'f, 'a> {
    converter: RefCell<&'f mut Converter<'a>>,
    error: RefCell<Option<Error>>,
}

/// Hides the lifetimes of a [`Formula`] from its terms.
trait Emit {
    /// Returns `None` if `step` or an earlier one has failed.
    fn emit(&self, step: &mut dyn FnMut(&mut Converter) -> Result<ValueId>) -> Option<ValueId>;
}

impl Emit for Formula<'_, '_> {
    fn emit(&self, step: &mut dyn FnMut(&mut Converter) -> Result<ValueId>) -> Option<ValueId> {
        let mut error = self.error.borrow_mut();
        if error.is_some() {
            return None;
        }
        step(&mut self.converter.borrow_mut()).map_err(|cause| *error = Some(cause)).ok()
    }
}

/// An array in a formula.
#[derive(Clone, Copy)]
pub(super) struct Term<'t> {
    formula: &'t dyn Emit,
    value: ValueId,
}

/// A term, or a number that takes the shape of the term that it meets.
pub(super) trait Operand<'t> {
    fn like(self, other: Term<'t>) -> Term<'t>;
}

impl<'t> Operand<'t> for Term<'t> {
    fn like(self, _: Term<'t>) -> Term<'t> {
        self
    }
}

impl<'t> Operand<'t> for f64 {
    fn like(self, other: Term<'t>) -> Term<'t> {
        other.step(|converter| {
            let (element, dims) = (converter.element(other.value)?, converter.dims(other.value)?);
            let scalar = converter.constant(Literal::from_f64(element.real_type(), self))?;
            let scalar = converter.convert_to(scalar, element)?;
            converter.broadcast(scalar, Dims::new(), &dims)
        })
    }
}

impl Converter<'_> {
    pub(super) fn formula<const N: usize>(
        &mut self,
        operands: [ValueId; N],
        write: impl for<'t> FnOnce([Term<'t>; N]) -> Term<'t>,
    ) -> Result<ValueId> {
        let formula = Formula { converter: RefCell::new(self), error: RefCell::new(None) };
        let value = write(operands.map(|value| Term { formula: &formula, value })).value;
        formula.error.into_inner().map_or(Ok(value), Err)
    }
}

impl<'t> Term<'t> {
    fn step(self, mut step: impl FnMut(&mut Converter) -> Result<ValueId>) -> Self {
        Self { value: self.formula.emit(&mut step).unwrap_or(self.value), ..self }
    }

    fn op(self, op: Op, operands: &[ValueId]) -> Self {
        self.step(|converter| converter.add(op.clone(), operands))
    }

    /// An array of this shape that is `value` throughout.
    pub(super) fn filled(self, value: f64) -> Self {
        value.like(self)
    }

    pub(super) fn apply(self, op: UnaryOp) -> Self {
        self.op(Op::Unary(op), &[self.value])
    }

    pub(super) fn combine(self, op: BinaryOp, rhs: impl Operand<'t>) -> Self {
        self.op(Op::Binary(op), &[self.value, rhs.like(self).value])
    }

    pub(super) fn compare(self, direction: Direction, rhs: impl Operand<'t>) -> Self {
        self.op(Op::Compare { direction, order: Order::Partial }, &[self.value, rhs.like(self).value])
    }

    pub(super) fn equals(self, rhs: impl Operand<'t>) -> Self {
        self.compare(Direction::Eq, rhs)
    }

    pub(super) fn differs(self, rhs: impl Operand<'t>) -> Self {
        self.compare(Direction::Ne, rhs)
    }

    pub(super) fn below(self, rhs: impl Operand<'t>) -> Self {
        self.compare(Direction::Lt, rhs)
    }

    /// `self` is the condition.
    pub(super) fn select(self, on_true: impl Operand<'t>, on_false: Self) -> Self {
        self.op(Op::Select, &[self.value, on_true.like(on_false).value, on_false.value])
    }

    pub(super) fn convert(self, element: ElementType) -> Self {
        self.step(|converter| converter.convert_to(self.value, element))
    }

    pub(super) fn bitcast(self, element: ElementType) -> Self {
        self.step(|converter| converter.add_shaped(Op::BitcastConvert, &[self.value], element, &[]))
    }

    /// The polynomial with these coefficients, from that of the highest power, at `self`.
    pub(super) fn polynomial(self, coefficients: &[f64]) -> Self {
        coefficients[1..].iter().fold(self.filled(coefficients[0]), |sum, &coefficient| sum * self + coefficient)
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $op:ident),+) => {$(
        impl<'t, Rhs: Operand<'t>> $trait<Rhs> for Term<'t> {
            type Output = Self;

            fn $method(self, rhs: Rhs) -> Self {
                self.combine(BinaryOp::$op, rhs)
            }
        }
    )+};
}

operators!(Add add Add, Sub sub Subtract, Mul mul Multiply, Div div Divide, BitAnd bitand And, BitOr bitor Or);

impl Neg for Term<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.apply(UnaryOp::Negate)
    }
}
