//! Regroups an integer total that a loop carries, so that each iteration waits for one op of the last, not for several.

use hlo_ir::{BinaryOp, InstrId, Op};

use super::graph::Graph;

/// How deep in a chain of one op the variable is looked for.
const MAX_DEPTH: usize = 4;

/// A term with a longer history is assumed to need the variable. Its ops would hide the gain anyway.
const MAX_VISITED_NODES: usize = 64;

impl Graph {
    /// The same value as `next`, the new value of a loop's `variable`: `a + (b + variable)` is `variable + (b + a)`.
    pub(super) fn accumulate_last(&mut self, variable: InstrId, next: InstrId) -> InstrId {
        let Op::Binary(op) = self[next].op else { return next };
        // An array's elements are independent, so the time of its ops is not in their latency.
        let is_one_integer = self[next].array().rank() == 0 && self[next].array().element_type().is_integer();
        if !is_one_integer || !hlo_indexing::may_be_reordered(op) || self[next].operands.contains(&variable) {
            return next;
        }
        let Some(terms) = self.other_terms(op, variable, next, MAX_DEPTH) else { return next };
        if self.may_need(terms.clone(), variable) {
            return next;
        }
        let origin = (self[next].name.clone(), self[next].annotations.clone());
        let outer_origin = std::mem::replace(&mut self.origin, origin);
        let shape = self[next].array().clone();
        let mut combine = |lhs, rhs| self.add(Op::Binary(op), &[lhs, rhs], shape.clone());
        let rest = terms.into_iter().reduce(&mut combine).expect("an op has two operands");
        let total = combine(variable, rest);
        self.origin = outer_origin;
        total
    }

    /// What `op` combines with `variable` to make `total`, from the inside out.
    fn other_terms(&self, op: BinaryOp, variable: InstrId, total: InstrId, depth: usize) -> Option<Vec<InstrId>> {
        if total == variable {
            return Some(Vec::new());
        }
        if depth == 0 || self[total].op != Op::Binary(op) {
            return None;
        }
        (0..2).find_map(|side| {
            let mut terms = self.other_terms(op, variable, self[total].operands[side], depth - 1)?;
            terms.push(self[total].operands[1 - side]);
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
