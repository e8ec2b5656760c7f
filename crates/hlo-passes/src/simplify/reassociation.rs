//! Reassociates chains of one integer op, so that the terms which are known earliest are combined first. Floats are
//! left alone, because their result depends on the order.
//!
//! In `(x + key) + 1` with an array `x`, the scalars are then added once instead of once for each element. In a loop,
//! the terms that do not change are combined before the loop, and a running total is combined last.

use hlo_ir::{ArrayShape, BinaryOp, InstrId, Op};

use super::graph::Graph;

/// The depth to which a chain is searched for a loop's variable.
const MAX_DEPTH: usize = 6;

/// A term that depends on more nodes than this is assumed to depend on the loop's variable. Computing such a term would
/// take longer than the rewrite could save.
const MAX_VISITED_NODES: usize = 64;

/// A larger running total has enough independent elements to hide the latency of its ops.
const MAX_TOTAL_ELEMENTS: usize = 64;

/// A term of a chain, and whether it is subtracted.
type Term = (InstrId, bool);

fn is_exact(op: BinaryOp, shape: &ArrayShape) -> bool {
    let element_type = shape.element_type();
    hlo_indexing::may_be_reordered(op) && !element_type.is_float() && !element_type.is_complex()
}

impl Graph {
    /// Orders values by how often they are computed: constants, scalars from the outermost loop inwards, then arrays.
    fn rank(&self, id: InstrId) -> usize {
        match self.as_splat(id) {
            Some(_) if self.as_uniform(id).is_some() => 0,
            Some(scalar) => 1 + self.scope_of[scalar.index()],
            None => usize::MAX,
        }
    }

    /// Rewrites `(late op a) op b` as `late op (a op b)`, if `a` and `b` both have a lower rank than `late`.
    pub(super) fn with_early_terms_first(
        &mut self,
        op: BinaryOp,
        operands: &[InstrId],
        shape: &ArrayShape,
    ) -> Option<InstrId> {
        let by_rank = |pair: &[InstrId]| match self.rank(pair[0]) < self.rank(pair[1]) {
            true => (pair[1], pair[0]),
            false => (pair[0], pair[1]),
        };
        let (chain, b) = by_rank(operands);
        if !is_exact(op, shape) || self[chain].op != Op::Binary(op) {
            return None;
        }
        let (late, a) = by_rank(&self[chain].operands);
        if self.rank(a).max(self.rank(b)) >= self.rank(late) {
            return None;
        }
        let early = self.add(Op::Binary(op), &[a, b], shape.clone());
        Some(self.add(Op::Binary(op), &[late, early], shape.clone()))
    }

    /// Rewrites `next`, the new value of a loop's `variable`, so that the variable enters last. For example, `a +
    /// (variable - b)` becomes `variable - (b - a)`. An iteration then waits for one op of the previous iteration, not
    /// for the whole chain.
    pub(super) fn accumulate_last(&mut self, variable: InstrId, next: InstrId) -> InstrId {
        let Op::Binary(last_op) = self[next].op else { return next };
        let op = if last_op == BinaryOp::Subtract { BinaryOp::Add } else { last_op };
        let shape = self[next].array().clone();
        if !is_exact(op, &shape) || shape.element_count() > MAX_TOTAL_ELEMENTS {
            return next;
        }
        let Some(terms) = self.other_terms(op, variable, next, MAX_DEPTH) else { return next };
        if terms.len() < 2 || self.may_need(terms.iter().map(|term| term.0).collect(), variable) {
            return next;
        }
        let origin = (self[next].name.clone(), self[next].annotations.clone());
        let outer_origin = std::mem::replace(&mut self.origin, origin);
        self.log("rewritten", &Op::Binary(last_op), "combining the running total last shortens each iteration");
        let mut combine = |(lhs, lhs_is_subtracted): Term, (rhs, rhs_is_subtracted): Term| {
            let op = if lhs_is_subtracted == rhs_is_subtracted { op } else { BinaryOp::Subtract };
            (self.add(Op::Binary(op), &[lhs, rhs], shape.clone()), lhs_is_subtracted)
        };
        let rest = terms.into_iter().reduce(&mut combine).expect("there are two terms");
        let (total, _) = combine((variable, false), rest);
        self.origin = outer_origin;
        total
    }

    /// The terms that `op` combines with `variable` to give `total`, innermost first.
    fn other_terms(&self, op: BinaryOp, variable: InstrId, total: InstrId, depth: usize) -> Option<Vec<Term>> {
        if total == variable {
            return Some(Vec::new());
        }
        let subtracts = op == BinaryOp::Add && self[total].op == Op::Binary(BinaryOp::Subtract);
        if depth == 0 || (self[total].op != Op::Binary(op) && !subtracts) {
            return None;
        }
        (0..if subtracts { 1 } else { 2 }).find_map(|side| {
            let mut terms = self.other_terms(op, variable, self[total].operands[side], depth - 1)?;
            terms.push((self[total].operands[1 - side], subtracts));
            Some(terms)
        })
    }

    fn may_need(&self, mut pending: Vec<InstrId>, variable: InstrId) -> bool {
        for _ in 0..MAX_VISITED_NODES {
            match pending.pop() {
                None => return false,
                Some(id) if id == variable => return true,
                Some(id) => pending.extend(self[id].operands.iter().filter(|it| it.index() >= variable.index())),
            }
        }
        true
    }
}
