//! Turns whole-array ops that change only part of an array into updates of that part, which can then work in place.
//!
//! Two such ops are common in loops. `where(p, x.at[i].add(1), x)` chooses between arrays that differ in one row, and
//! the gradient of `x[i]` adds an array that is zero but for one row. As written, each makes its loop quadratic.
//! This file handles the first, and [`super::sparse_sums`] the second.

use hlo_ir::{ArrayShape, BinaryOp, ElementKind, ElementType, InstrId, Literal, Op};

use super::graph::Graph;
use super::import::Importer;

/// A pass over a smaller array takes about as long as starting an update does.
const MIN_ELEMENTS: usize = 256;
/// The array must have at least this many times as many elements as the updates.
const MIN_RATIO: usize = 4;
/// How many updates are searched for, on each side of a choice or in one sum.
pub(super) const MAX_UPDATES: usize = 32;

impl Importer<'_, '_> {
    pub(super) fn as_partial_update(&mut self, op: &Op, operands: &[InstrId], shape: &ArrayShape) -> Option<InstrId> {
        match op {
            _ if shape.element_count() < MIN_ELEMENTS => None,
            Op::Select => self.select_within_updates(operands[0], [operands[1], operands[2]]),
            Op::Binary(BinaryOp::Add) => (self.add_sparse(operands[0], (operands[1], false)))
                .or_else(|| self.add_sparse(operands[1], (operands[0], false))),
            Op::Binary(BinaryOp::Subtract) => self.add_sparse(operands[0], (operands[1], true)),
            _ => None,
        }
    }

    /// Rewrites a `select` between two arrays that are both updates of one base array, so that it touches only the
    /// updated parts.
    ///
    /// Normally each update is guarded by the predicate: `select(p, update(x, i, v), x)` becomes `update(x, i,
    /// select(p, v, x[i]))`. But if something else reads a side, that side is needed whatever the choice. For example,
    /// a sampler's predicate reads the updated array to accept or reject a move. That side's updates are then made as
    /// written, and undone where the predicate chooses the other side.
    fn select_within_updates(&mut self, predicate: InstrId, sides: [InstrId; 2]) -> Option<InstrId> {
        let graph = &mut self.graph;
        let mut chains = sides.map(|side| graph.history(side));
        let base = *chains[0].iter().find(|array| chains[1].contains(array))?;
        chains.iter_mut().for_each(|chain| chain.retain(|&array| array > base));
        let can_guard = |side: usize| {
            chains[side].iter().all(|&update| match &graph[update].op {
                Op::Scatter(scatter) => {
                    graph.as_splat(predicate).is_some() && !scatter.scatter_dims_to_operand_dims.is_empty()
                }
                _ => true,
            })
        };
        let must_undo =
            |side: usize| !can_guard(side) || chains[side].iter().any(|update| graph.shared_updates.contains(update));
        let first = usize::from(!must_undo(0));
        if !graph.is_small_part(chains.iter().flatten().copied(), base) || !can_guard(1 - first) {
            return None;
        }
        let array = match must_undo(first) {
            true => self.undo_unless_chosen(predicate, first, &chains[first], base),
            false => graph.update_if_chosen(predicate, first, &chains[first], base),
        };
        Some(self.graph.update_if_chosen(predicate, 1 - first, &chains[1 - first], array))
    }

    /// Restores `base` in the parts that `updates` wrote, from the last one, where `predicate` does not choose `side`.
    fn undo_unless_chosen(&mut self, predicate: InstrId, side: usize, updates: &[InstrId], base: InstrId) -> InstrId {
        let graph = &mut self.graph;
        let mut restored: Vec<(InstrId, InstrId)> = Vec::new();
        for &update in updates {
            let mut choices = [graph.read_part(base, update); 2];
            choices[side] = graph.read_part(updates[0], update);
            let chosen = graph.select_in_part(predicate, update, choices);
            // Equal reads are shared, so a part that is updated twice gives the same value twice.
            let is_same_part = |&(other, value): &(InstrId, InstrId)| {
                value == chosen && graph.part_indices(other) == graph.part_indices(update)
            };
            if !restored.iter().any(is_same_part) {
                restored.push((update, chosen));
            }
        }
        let mut result = updates[0];
        for (update, values) in restored {
            let mut op = self.graph[update].op.clone();
            if let Op::Scatter(scatter) = &mut op {
                scatter.combiner = self.simplifier.combiner(self.graph[base].array().element_type(), None);
            }
            result = self.graph.update_like(update, op, result, values);
        }
        result
    }
}

impl Graph {
    /// The chain of in-place updates that ends in `array`, from `array` back to the base array.
    fn history(&self, array: InstrId) -> Vec<InstrId> {
        let target = |&id: &InstrId| {
            matches!(self[id].op, Op::DynamicUpdateSlice | Op::Scatter(_)).then(|| self[id].operands[0])
        };
        std::iter::successors(Some(array), target).take(MAX_UPDATES + 1).collect()
    }

    /// The new values of a `dynamic-update-slice`, `scatter` or `pad`.
    pub(super) fn part_values(&self, update: InstrId) -> InstrId {
        match self[update].op {
            Op::Pad(_) => self[update].operands[0],
            Op::DynamicUpdateSlice => self[update].operands[1],
            _ => self[update].operands[2],
        }
    }

    /// The starts of a `dynamic-update-slice`, or the indices of a `scatter`.
    pub(super) fn part_indices(&self, update: InstrId) -> &[InstrId] {
        match self[update].op {
            Op::DynamicUpdateSlice => &self[update].operands[2..],
            _ => &self[update].operands[1..2],
        }
    }

    pub(super) fn is_small_part(&self, updates: impl Iterator<Item = InstrId>, whole: InstrId) -> bool {
        let touched: usize = updates.map(|update| self[self.part_values(update)].array().element_count()).sum();
        (1..=self[whole].array().element_count() / MIN_RATIO).contains(&touched)
    }

    /// The elements of `array` at the places that `update` writes.
    fn read_part(&mut self, array: InstrId, update: InstrId) -> InstrId {
        let shape = self[self.part_values(update)].array().with_element_type(self[array].array().element_type());
        let op = match &self[update].op {
            Op::Scatter(scatter) => {
                Op::Gather(Box::new(hlo_indexing::inverse_gather(scatter, self[update].array().rank(), shape.dims())))
            }
            _ => Op::DynamicSlice,
        };
        self.add(op, &[&[array], self.part_indices(update)].concat(), shape)
    }

    fn select_in_part(&mut self, predicate: InstrId, update: InstrId, [on_true, on_false]: [InstrId; 2]) -> InstrId {
        let predicate = self.read_part(predicate, update);
        self.add(Op::Select, &[predicate, on_true, on_false], self[on_true].array().clone())
    }

    /// Applies `op` to `array` and `values`, at the places that `update` writes.
    pub(super) fn update_like(&mut self, update: InstrId, op: Op, array: InstrId, values: InstrId) -> InstrId {
        let mut operands = self[update].operands.clone();
        operands[0] = array;
        operands[if op == Op::DynamicUpdateSlice { 1 } else { 2 }] = values;
        self.add(op, &operands, self[update].array().clone())
    }

    /// Repeats `updates`, which are listed from the last, in `array`, where `predicate` chooses `side`.
    fn update_if_chosen(&mut self, predicate: InstrId, side: usize, updates: &[InstrId], array: InstrId) -> InstrId {
        updates.iter().rev().fold(array, |array, &update| self.guarded_update(predicate, side, update, array))
    }

    fn guarded_update(&mut self, predicate: InstrId, side: usize, update: InstrId, array: InstrId) -> InstrId {
        let (op, values) = (self[update].op.clone(), self.part_values(update));
        if op == Op::DynamicUpdateSlice {
            let mut choices = [self.read_part(array, update); 2];
            choices[side] = values;
            let values = self.select_in_part(predicate, update, choices);
            return self.update_like(update, op, array, values);
        }
        // A scatter drops the updates whose indices are negative.
        let indices = self.part_indices(update)[0];
        let mut shape = self[indices].array().clone();
        if shape.element_type().kind() != ElementKind::Signed {
            shape = shape.with_element_type(ElementType::S64);
        }
        let negative = self.constant(Literal::from_f64(shape.element_type(), -1.0));
        let scalar = self.as_splat(predicate).expect("only such a predicate can guard a scatter");
        let is_true = self.splat(scalar, &shape.with_element_type(ElementType::Pred));
        let mut choices = [self.splat(negative, &shape); 2];
        choices[side] = self.add(Op::Convert, &[indices], shape.clone());
        let indices = self.add(Op::Select, &[is_true, choices[0], choices[1]], shape);
        self.add(op, &[array, indices, values], self[update].array().clone())
    }
}
