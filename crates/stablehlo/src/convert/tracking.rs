//! What is known of small arrays of integers, which may hold sizes.

use hlo_ir::{ArrayShape, BinaryOp, Dims, ElementKind, Literal, Op, Shape, ValueId};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{Converter, Values};
use crate::error::{Error, Result};
use crate::ir::Integers;
use crate::limits::MAX_TRACKED_ELEMENTS;

/// How small arrays were computed. This tells the difference of two arrays even if neither is known.
#[derive(Default)]
pub(super) struct Expressions {
    /// The first value that each expression was computed as. The operands in a key are such first values too.
    firsts: FxHashMap<(Op, Values, Shape), ValueId>,
    /// The first value that is computed in the same way as each later one.
    repeats: FxHashMap<ValueId, ValueId>,
    sums: FxHashMap<ValueId, [ValueId; 2]>,
}

impl Expressions {
    fn first(&self, value: ValueId) -> ValueId {
        *self.repeats.get(&value).unwrap_or(&value)
    }

    fn record(&mut self, op: Op, operands: &[ValueId], shape: Shape, value: ValueId) {
        if let (Op::Binary(BinaryOp::Add), &[lhs, rhs]) = (&op, operands) {
            self.sums.insert(value, [lhs, rhs]);
        }
        let key = (op, operands.iter().map(|&operand| self.first(operand)).collect(), shape);
        self.repeats.insert(value, *self.firsts.entry(key).or_insert(value));
    }

    /// The value that was added to `start` to give `end`, if `end` was computed so.
    pub(super) fn difference(&self, end: ValueId, start: ValueId) -> Option<ValueId> {
        let &[lhs, rhs] = self.sums.get(&end)?;
        let is_start = |value| self.first(value) == self.first(start);
        is_start(lhs).then_some(rhs).or(is_start(rhs).then_some(lhs))
    }
}

impl Converter<'_> {
    /// The contents of a value, if they are tracked.
    pub(super) fn known(&self, value: ValueId) -> Option<&Literal> {
        match &self.builder.instruction(value).ok()?.op {
            Op::Constant(literal) if self.symbols.tracks_values && is_trackable(literal.shape()) => Some(literal),
            _ => None,
        }
    }

    /// The contents of an operand that HLO needs as an attribute. `what` names it.
    pub(super) fn known_integers(&self, value: ValueId, what: &str) -> Result<Integers> {
        let Some(literal) = self.known(value) else {
            return Err(Error::unsupported(format_args!("taking {what} from data that is known only at run time")));
        };
        let saturated = |index| literal.integer(index).try_into().unwrap_or(i64::MAX);
        Ok((0..literal.shape().element_count()).map(saturated).collect())
    }

    pub(super) fn known_dims(&self, value: ValueId, what: &str) -> Result<Dims> {
        let integers = self.known_integers(value, what)?;
        let negative = |_| Error::invalid(format_args!("{what} cannot be {integers:?}"));
        integers.iter().map(|&size| size.try_into().map_err(negative)).collect()
    }

    /// Adds an op, or the constant that it folds to.
    pub(super) fn add_tracked(&mut self, op: Op, operands: &[ValueId], declared: Option<Shape>) -> Result<ValueId> {
        if !is_cheap(&op) {
            return Ok(self.builder.add(op, operands, declared)?);
        }
        if !matches!(op, Op::Constant(_))
            && let Some(literal) = self.fold(&op, operands, declared.as_ref())
        {
            return self.constant(literal);
        }
        let value = self.builder.add(op, operands, declared)?;
        let instruction = self.builder.instruction(value)?;
        if instruction.shape.as_array().is_some_and(is_trackable) {
            self.expressions.record(instruction.op.clone(), operands, instruction.shape.clone(), value);
        }
        Ok(value)
    }

    fn fold(&self, op: &Op, operands: &[ValueId], declared: Option<&Shape>) -> Option<Literal> {
        if declared.is_some_and(|shape| !shape.as_array().is_some_and(is_trackable)) {
            return None;
        }
        let literals: SmallVec<[_; 3]> = operands.iter().map(|&operand| self.known(operand)).collect::<Option<_>>()?;
        let shapes: SmallVec<[_; 3]> =
            operands.iter().map(|&operand| self.shape(operand).ok()).collect::<Option<_>>()?;
        let shape = hlo_ir::infer_shape(op, &shapes, declared, &[]).ok()?;
        hlo_interpreter::fold(op, &literals, shape.as_array().filter(|array| is_trackable(array))?, &[])
    }
}

/// Whether the op is pure, and its work is in proportion to its operands and its result.
fn is_cheap(op: &Op) -> bool {
    use Op::*;
    matches!(op, Constant(_) | Unary(_) | Binary(_) | Compare { .. } | Select | Clamp | Convert | BitcastConvert)
        || matches!(op, Reshape | Broadcast { .. } | Transpose { .. } | Reverse { .. } | Iota { .. })
        || matches!(op, Slice(_) | Concatenate { .. } | DynamicSlice | DynamicUpdateSlice)
}

fn is_trackable(array: &ArrayShape) -> bool {
    let volume = array.dims().iter().fold(1usize, |volume, &size| volume.saturating_mul(size.max(1)));
    !matches!(array.element_type().kind(), ElementKind::Float | ElementKind::Complex)
        && volume <= MAX_TRACKED_ELEMENTS
        && array.rank() <= 2
}
