//! Rules for elementwise ops, and constant folding. None of them changes a value.

use hlo_ir::{ArrayShape, BinaryOp, Dims, ElementKind, InstrId, Literal, Op, Operands, UnaryOp};

use super::graph::Graph;

/// Larger results are not folded. Folding them would cost compile time and file size, and gain almost nothing.
const MAX_FOLDED_ELEMENTS: usize = 64;

impl Graph {
    pub(super) fn simplify_elementwise(
        &mut self,
        op: &Op,
        operands: &[InstrId],
        shape: &ArrayShape,
    ) -> Option<InstrId> {
        let simpler = match op {
            Op::Convert | Op::BitcastConvert if self[operands[0]].array() == shape => {
                self.rule(op, "the operand has that type already", |_| Some(operands[0]))
            }
            Op::Select if operands[1] == operands[2] => self.rule(op, "both choices are equal", |_| Some(operands[1])),
            Op::Select => self.rule(op, "the predicate is a constant", |graph| {
                graph.as_uniform(operands[0]).map(|known| operands[if known.bits(0) == 0 { 2 } else { 1 }])
            }),
            &Op::Compare { direction, .. } => self.rule(op, "the bounds of the operands decide it", |graph| {
                graph.decide_comparison(direction, operands, shape)
            }),
            &Op::Binary(binary) => self.with_known_operand(binary, operands[0], operands[1], shape).or_else(|| {
                self.rule(op, "the terms that change least often are combined first", |graph| {
                    graph.with_early_terms_first(binary, operands, shape)
                })
            }),
            _ => None,
        };
        let reason = "there are fewer elements to compute before the broadcast";
        simpler.or_else(|| self.rule(op, reason, |graph| graph.before_broadcast(op, operands, shape)))
    }

    fn with_known_operand(&mut self, op: BinaryOp, lhs: InstrId, rhs: InstrId, shape: &ArrayShape) -> Option<InstrId> {
        use BinaryOp::*;
        let element_type = shape.element_type();
        let commutes = hlo_indexing::may_be_reordered(op);
        let (unknown, known_id) = if commutes && self.as_uniform(rhs).is_none() { (rhs, lhs) } else { (lhs, rhs) };
        let known = self.as_uniform(known_id).filter(|_| op != Complex)?;
        // The identity of float addition is -0, since `x + 0` changes a negative zero. Some floats of 8 bits or fewer
        // lack the infinities that are the identities of `minimum` and `maximum`.
        let has_identity = commutes && (!element_type.is_float() || element_type.bits() >= 16);
        if has_identity && *known == hlo_indexing::identity_of(op, element_type) {
            return self.rule(&Op::Binary(op), "an operand is the identity of the op", |_| Some(unknown));
        }
        match (op, element_type.kind()) {
            (Subtract | ShiftLeft | ShiftRightLogical | ShiftRightArithmetic, _)
                if known.bits(0) == 0 && element_type.bits() >= 16 =>
            {
                self.rule(&Op::Binary(op), "the second operand is zero", |_| Some(unknown))
            }
            (Multiply | And, ElementKind::Pred | ElementKind::Signed | ElementKind::Unsigned) if known.bits(0) == 0 => {
                self.rule(&Op::Binary(op), "an operand is an integer zero", |_| Some(known_id))
            }
            (Divide, ElementKind::Float) => {
                let divisor = known.float(0);
                let reciprocal = Literal::from_f64(element_type, divisor.recip());
                let is_power_of_two = divisor.is_normal() && divisor.to_bits() << 12 == 0;
                if !is_power_of_two || reciprocal.float(0) * divisor != 1.0 {
                    return None;
                }
                self.log("rewritten", &Op::Binary(op), "multiplying by the reciprocal of a power of two is exact");
                let reciprocal = self.constant(reciprocal);
                let reciprocal = self.splat(reciprocal, shape);
                Some(self.add(Op::Binary(Multiply), &[unknown, reciprocal], shape.clone()))
            }
            _ => None,
        }
    }

    /// Rewrites `op(broadcast(a), broadcast(b))` as `broadcast(op(a, b))`, if the operands are broadcast in the same
    /// way.
    fn before_broadcast(&mut self, op: &Op, operands: &[InstrId], shape: &ArrayShape) -> Option<InstrId> {
        let mut common = Dims::new();
        for &operand in operands {
            match &self[operand].op {
                _ if self.as_splat(operand).is_some() => {}
                Op::Broadcast { dimensions } if common.is_empty() || common == *dimensions => {
                    common = dimensions.clone()
                }
                _ => return None,
            }
        }
        let changes_width = *op == Op::BitcastConvert && self[operands[0]].array().rank() != shape.rank();
        if shape.rank() == 0 || changes_width {
            return None;
        }
        let dims: Dims = common.iter().map(|&dim| shape.dims()[dim]).collect();
        let source = |&operand: &InstrId| match self.as_splat(operand) {
            Some(scalar) => self.splat(scalar, &ArrayShape::new(self[scalar].array().element_type(), &dims)),
            None => self[operand].operands[0],
        };
        let sources: Operands = operands.iter().map(source).collect();
        let small = self.add(op.clone(), &sources, ArrayShape::new(shape.element_type(), &dims));
        Some(self.add(Op::Broadcast { dimensions: common }, &[small], shape.clone()))
    }

    pub(super) fn fold(&mut self, op: &Op, operands: &[InstrId], shape: &ArrayShape) -> Option<InstrId> {
        if operands.is_empty() || shape.element_count() > MAX_FOLDED_ELEMENTS || !is_exact(op) {
            return None;
        }
        let literal = |&operand: &InstrId| match &self[operand].op {
            Op::Constant(literal) if !literal.shape().element_type().is_complex() => Some(&**literal),
            _ => None,
        };
        literal(&operands[0])?;
        let folded = hlo_interpreter::fold(op, &operands.iter().map(literal).collect::<Option<Vec<_>>>()?, shape, &[])?;
        Some(self.constant(folded))
    }
}

/// Whether `op` has exactly one correct result. Other ops are not folded, because the interpreter's math functions and
/// order of summation differ from those of generated code in the last bit.
fn is_exact(op: &Op) -> bool {
    use UnaryOp::*;
    match op {
        Op::Unary(op) => matches!(op, Abs | Ceil | Clz | Floor | IsFinite | Negate | Not | Popcount | Sign | Sqrt),
        Op::Binary(op) => !matches!(op, BinaryOp::Power | BinaryOp::Atan2),
        Op::Reshape | Op::Transpose { .. } | Op::Reverse { .. } | Op::Slice(_) | Op::Concatenate { .. } => true,
        op => hlo_indexing::is_elementwise(op),
    }
}
