//! Rules that change how the operands and the result of a dot lie in memory.

use hlo_ir::{ArrayShape, Dims, Dot, InstrId, Op};

use super::graph::Graph;

/// A matrix-vector product with rows this short spends most of its time between rows. 1000 rows of 8 take four times as
/// long as their transpose, while rows of 64 are no slower than theirs.
const MAX_SHORT_ROW: usize = 48;
/// The matrix needs this many rows. With fewer, the rows of its transpose would be too short to gain much.
const MIN_LONG_ROW: usize = 256;

/// A larger matrix is limited by memory bandwidth in either layout, and copying it would be expensive.
const MAX_COPIED_ELEMENTS: usize = 1 << 18;

impl Graph {
    /// Rewrites `transpose(dot(a, b))` with `dot(b, a)`, if that removes the transpose or leaves one that moves whole
    /// rows.
    pub(super) fn with_operands_swapped(
        &mut self,
        product: InstrId,
        permutation: &[usize],
        shape: &ArrayShape,
    ) -> Option<InstrId> {
        let (Op::Dot(dot), &[lhs, rhs]) = (&self[product].op, &self[product].operands[..]) else { return None };
        let dims = self[product].array().dims();
        let (batch_end, lhs_end) = (dot.lhs_batch.len(), self[lhs].array().rank() - dot.lhs_contracting.len());
        let innermost = permutation.iter().copied().rfind(|&dim| dims[dim] != 1);
        let rhs_is_a_vector = dims[lhs_end..].iter().all(|&size| size == 1);
        let ends_like_lhs = innermost == (batch_end..lhs_end).rfind(|&dim| dims[dim] != 1);
        if rhs_is_a_vector || !ends_like_lhs || self.shared_dots.contains(&product) {
            return None;
        }
        let order: Dims = (0..batch_end).chain(lhs_end..dims.len()).chain(batch_end..lhs_end).collect();
        let swapped_dims: Dims = order.iter().map(|&dim| dims[dim]).collect();
        let place = |dim| order.iter().position(|old| old == dim).expect("both list every dimension");
        let permutation = permutation.iter().map(place).collect();
        let mut swapped = dot.clone();
        std::mem::swap(&mut swapped.lhs_batch, &mut swapped.rhs_batch);
        std::mem::swap(&mut swapped.lhs_contracting, &mut swapped.rhs_contracting);
        swapped.precision.operands.reverse();
        let swapped = self.add(Op::Dot(swapped), &[rhs, lhs], ArrayShape::new(shape.element_type(), &swapped_dims));
        Some(self.add(Op::Transpose { permutation }, &[swapped], shape.clone()))
    }

    /// If a loop multiplies a tall, narrow matrix by vectors, as a regression does with its data, transposes the matrix
    /// once before the loop.
    pub(super) fn with_long_rows(&mut self, dot: &Dot, operands: &[InstrId], shape: &ArrayShape) -> Option<InstrId> {
        let side = usize::from(self[operands[0]].array().rank() == 1);
        let (matrix, vector) = (operands[side], operands[1 - side]);
        let (&[rows, columns], &[_]) = (self[matrix].array().dims(), self[vector].array().dims()) else { return None };
        let is_tall = (2..=MAX_SHORT_ROW).contains(&columns) && rows >= MIN_LONG_ROW;
        let is_outside_the_loop = self.scope_for(&[matrix]) < self.scope_for(operands);
        if !is_tall || rows * columns > MAX_COPIED_ELEMENTS || dot.lhs_contracting.is_empty() || !is_outside_the_loop {
            return None;
        }
        let (mut dot, mut operands) = (dot.clone(), [operands[0], operands[1]]);
        let contracting = if side == 0 { &mut dot.lhs_contracting } else { &mut dot.rhs_contracting };
        contracting[0] = 1 - contracting[0];
        let wide = ArrayShape::new(self[matrix].array().element_type(), &[columns, rows]);
        // If a dot made the matrix, a copy is cheaper than a second product.
        self.shared_dots.insert(matrix);
        operands[side] = self.add(Op::Transpose { permutation: Dims::from_slice(&[1, 0]) }, &[matrix], wide);
        Some(self.add(Op::Dot(Box::new(dot)), &operands, shape.clone()))
    }
}
