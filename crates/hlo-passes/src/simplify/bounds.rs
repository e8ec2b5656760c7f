//! Bounds on integers, from constants, iotas and loop counters, and the rules that use them.
//!
//! JAX tests every index for being negative, and corrects every quotient and remainder for its signs. Where the bounds
//! decide such a test, the correction disappears.

use hlo_ir::{ArrayShape, BinaryOp, Direction, ElementKind, ElementType, InstrId, Literal, Op, Operands};

use super::graph::Graph;

/// For a larger slice, the cost of clamping the start index is negligible beside that of moving the elements.
const MAX_UNSIGNED_SLICE_ELEMENTS: usize = 256;

/// The least and the greatest value that any element can have.
pub(super) type Bounds = (i128, i128);

pub(super) fn of_type(element_type: ElementType) -> Bounds {
    let bits = element_type.bits();
    match element_type.kind() {
        ElementKind::Signed => (-(1 << (bits - 1)), (1 << (bits - 1)) - 1),
        _ => (0, (1 << bits) - 1),
    }
}

impl Graph {
    /// The bounds of `id`, which must be an array of integers.
    pub(super) fn bounds(&self, id: InstrId) -> Bounds {
        self.known_bounds.get(&id).copied().unwrap_or_else(|| of_type(self[id].array().element_type()))
    }

    /// Records bounds that were computed without overflow. If they exceed the type's range, the value may wrap around,
    /// and nothing is recorded.
    pub(super) fn set_bounds(&mut self, id: InstrId, (min, max): Bounds) {
        let (least, greatest) = of_type(self[id].array().element_type());
        if least <= min && max <= greatest {
            self.known_bounds.insert(id, (min, max));
        }
    }

    /// The bounds of a new node, if it holds integers and its operands say anything about them.
    pub(super) fn derive_bounds(&self, id: InstrId) -> Option<Bounds> {
        let node = &self[id];
        let shape = node.shape.as_array().filter(|shape| shape.element_type().is_integer())?;
        let of = |operand: usize| self.bounds(node.operands[operand]);
        match &node.op {
            Op::Constant(literal) if shape.rank() == 0 => Some((literal.integer(0), literal.integer(0))),
            Op::Iota { dimension } => Some((0, shape.dims()[*dimension] as i128 - 1)),
            Op::Convert if self[node.operands[0]].array().element_type().is_integer() => Some(of(0)),
            Op::Select => Some((of(1).0.min(of(2).0), of(1).1.max(of(2).1))),
            Op::Clamp => of_binary(BinaryOp::Minimum, of_binary(BinaryOp::Maximum, of(0), of(1))?, of(2)),
            Op::Binary(op) => of_binary(*op, of(0), of(1)),
            op if super::movement::only_selects(op) => Some(of(0)),
            _ => None,
        }
    }

    pub(super) fn decide_comparison(
        &mut self,
        direction: Direction,
        operands: &[InstrId],
        shape: &ArrayShape,
    ) -> Option<InstrId> {
        if !self[operands[0]].array().element_type().is_integer() {
            return None;
        }
        let (lhs, rhs) = (self.bounds(operands[0]), self.bounds(operands[1]));
        let is_less = |a: Bounds, b: Bounds| if a.1 < b.0 { Some(true) } else { (a.0 >= b.1).then_some(false) };
        let differs = (lhs.1 < rhs.0 || rhs.1 < lhs.0).then_some(true);
        let answer = match direction {
            Direction::Lt => is_less(lhs, rhs)?,
            Direction::Gt => is_less(rhs, lhs)?,
            Direction::Ge => !is_less(lhs, rhs)?,
            Direction::Le => !is_less(rhs, lhs)?,
            Direction::Ne => differs?,
            Direction::Eq => !differs?,
        };
        let answer = self.constant(Literal::scalar_from_bits(ElementType::Pred, answer.into()));
        Some(self.splat(answer, shape))
    }

    /// Converts the start indices of a small `dynamic-slice` or `dynamic-update-slice` to unsigned, if none can be
    /// negative. An unsigned index needs clamping only from above.
    pub(super) fn with_unsigned_starts(
        &mut self,
        op: &Op,
        operands: &[InstrId],
        shape: &ArrayShape,
    ) -> Option<InstrId> {
        let (arrays, starts) = operands.split_at(operands.len() - shape.rank());
        let slice = arrays.get(1).map_or(shape, |&update| self[update].array());
        let start_type = self[*starts.first()?].array().element_type();
        let is_small = slice.element_count() <= MAX_UNSIGNED_SLICE_ELEMENTS;
        if !is_small || start_type.kind() != ElementKind::Signed || starts.iter().any(|&start| self.bounds(start).0 < 0)
        {
            return None;
        }
        let unsigned = ArrayShape::scalar(ElementType::unsigned(start_type.bits())?);
        let starts = starts.iter().map(|&start| self.add(Op::Convert, &[start], unsigned.clone()));
        let operands: Operands = arrays.iter().copied().chain(starts).collect();
        Some(self.add(op.clone(), &operands, shape.clone()))
    }
}

fn of_binary(op: BinaryOp, a: Bounds, b: Bounds) -> Option<Bounds> {
    match op {
        BinaryOp::Add => Some((a.0 + b.0, a.1 + b.1)),
        BinaryOp::Subtract => Some((a.0 - b.1, a.1 - b.0)),
        BinaryOp::Minimum => Some((a.0.min(b.0), a.1.min(b.1))),
        BinaryOp::Maximum => Some((a.0.max(b.0), a.1.max(b.1))),
        BinaryOp::Multiply if a.0 >= 0 && b.0 >= 0 => Some((a.0.checked_mul(b.0)?, a.1.checked_mul(b.1)?)),
        BinaryOp::Divide if a.0 >= 0 && b.0 > 0 => Some((a.0 / b.1, a.1 / b.0)),
        BinaryOp::Remainder if a.0 >= 0 && b.0 > 0 => Some((0, a.1.min(b.1 - 1))),
        BinaryOp::And if a.0 >= 0 => Some((0, a.1)),
        BinaryOp::And if b.0 >= 0 => Some((0, b.1)),
        _ => None,
    }
}
