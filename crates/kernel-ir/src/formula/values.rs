//! Tracks the values of a formula's nodes while a backend emits the formula: which have been emitted, and which can be
//! next. This module also emits their arithmetic. The backend emits loops, indices, loads and stores.

use hlo_indexing::{Variable, VariableSet};
use hlo_ir::{BinaryOp, Direction, ElementKind, ElementType, Op, Order};
use smallvec::SmallVec;

use super::{Combiner, Expression, Formula, NodeId, Reduction};
use crate::{Binary, Builder, Cast, Element, Scalar, Value};

pub struct NodeValues<'b, 'f> {
    builder: &'b Builder,
    formula: &'f Formula,
    values: Vec<Option<Element<'b>>>,
    use_counts: Vec<usize>,
}

impl Reduction {
    /// For a [`Combiner::Selecting`], whether the totals `a` come from an earlier position than `b`. Between two NaNs
    /// `argmax` keeps its left argument, which must therefore be the earlier one.
    pub fn is_earlier<'b>(&self, formula: &Formula, a: &[Value<'b>], b: &[Value<'b>]) -> Value<'b> {
        let positions =
            [a[1], b[1]].map(|position| Element::from_register(formula[self.inputs[1]].element_type, position));
        let compare = Op::Compare { direction: Direction::Le, order: Order::Partial };
        Element::apply(&compare, &positions, ElementType::Pred).register()
    }
}

impl<'b, 'f> NodeValues<'b, 'f> {
    pub fn new(builder: &'b Builder, formula: &'f Formula) -> Self {
        let mut use_counts = vec![0; formula.nodes.len()];
        let operands = (0..formula.nodes.len()).flat_map(|node| formula.operands(NodeId(node as u32)));
        operands.chain(formula.roots()).for_each(|used| use_counts[used.index()] += 1);
        Self { builder, formula, values: vec![None; use_counts.len()], use_counts }
    }

    pub fn get(&self, id: NodeId) -> Element<'b> {
        self.values[id.index()].expect("operands are emitted before their users")
    }

    pub fn is_known(&self, id: NodeId) -> bool {
        self.values[id.index()].is_some()
    }

    pub fn set(&mut self, id: NodeId, element: Element<'b>) {
        self.values[id.index()] = Some(element);
    }

    /// Drops the values that depend on a loop that has ended.
    pub fn forget(&mut self, variable: Variable) {
        let stale =
            self.values.iter_mut().zip(&self.formula.nodes).filter(|(_, node)| node.variables.contains(variable));
        stale.for_each(|(value, _)| *value = None);
    }

    /// The nodes that `roots` need, that have not been emitted, and that depend only on the `bound` variables, in
    /// dependency order. If `instead` returns a node for some node, that one is needed in place of the node's operands.
    pub fn ready(
        &self,
        roots: &[NodeId],
        bound: VariableSet,
        instead: impl Fn(NodeId) -> Option<NodeId>,
    ) -> Vec<NodeId> {
        let (mut is_seen, mut pending, mut ready) = (vec![false; self.values.len()], roots.to_vec(), Vec::new());
        while let Some(id) = pending.pop() {
            if self.is_known(id) || std::mem::replace(&mut is_seen[id.index()], true) {
                continue;
            }
            let is_ready = self.formula[id].variables.without(bound).is_empty();
            if is_ready {
                ready.push(id);
            }
            match (&self.formula[id].expression, self.fused_product(id)) {
                _ if let Some(other) = instead(id) => pending.push(other),
                // A reduction emits its own operands, inside its own loops.
                (Expression::Reduced { .. }, _) if is_ready => {}
                (_, Some((product, addend))) => {
                    pending.extend(self.formula.operands(product).into_iter().chain([addend]))
                }
                _ => pending.extend(self.formula.operands(id)),
            }
        }
        ready.sort_unstable_by_key(|id| id.0);
        ready
    }

    /// Whether `id` is a multiplication that its one user may fuse with an addition.
    pub fn is_fusable_product(&self, id: NodeId) -> bool {
        matches!(self.formula[id].expression, Expression::Apply { op: Op::Binary(BinaryOp::Multiply), .. })
            && self.use_counts[id.index()] == 1
            && Element::may_fuse_multiply(self.builder, self.formula[id].element_type)
    }

    /// For a sum or difference that becomes a fused multiply-add, the product and the other operand.
    fn fused_product(&self, id: NodeId) -> Option<(NodeId, NodeId)> {
        let Expression::Apply { op: Op::Binary(BinaryOp::Add | BinaryOp::Subtract), operands } =
            &self.formula[id].expression
        else {
            return None;
        };
        let fuses = |(product, _): &(NodeId, NodeId)| {
            self.is_fusable_product(*product) && self.formula[*product].variables == self.formula[id].variables
        };
        [(operands[0], operands[1]), (operands[1], operands[0])].into_iter().find(fuses)
    }

    pub fn factors(&self, product: NodeId) -> [Value<'b>; 2] {
        let operands = self.formula.operands(product);
        [0, 1].map(|at| self.get(operands[at]).register())
    }

    /// Emits a node that applies `op`.
    pub fn apply(&self, id: NodeId, op: &Op, operands: &[NodeId]) -> Element<'b> {
        let element_type = self.formula[id].element_type;
        let Some((product, addend)) = self.fused_product(id) else {
            let operands: SmallVec<[_; 3]> = operands.iter().map(|&operand| self.get(operand)).collect();
            return Element::apply(op, &operands, element_type);
        };
        let ([a, b], c) = (self.factors(product), self.get(addend).register());
        let fused = match op {
            Op::Binary(BinaryOp::Add) => a.fma(b, c),
            _ if product == operands[0] => a.fma(b, -c),
            _ => (-a).fma(b, c),
        };
        Element::from_register(element_type, fused)
    }

    /// A start index that is read at run time, clamped to `0..=max`.
    pub fn clamped(&self, node: NodeId, max: i64, scalar: Scalar) -> Value<'b> {
        let element = self.get(node);
        let mut value = element.register();
        if element.element_type().kind() == ElementKind::Signed {
            value = value.binary(Binary::Max, 0);
        }
        let wider = if value.scalar().bits() > scalar.bits() { value.scalar() } else { scalar };
        value.cast(Cast::Unsigned, wider).binary(Binary::MinUnsigned, max).cast(Cast::Unsigned, scalar)
    }

    /// The simple reductions that can share one pass with `reduction`. They have the same loops, depend on the same
    /// outer variables `place`, and need no reduction that has yet to be emitted.
    pub fn companions(&self, reduction: usize, place: VariableSet) -> Vec<usize> {
        let formula = self.formula;
        let is_simple = |at: usize| matches!(formula.reductions[at].combiner, Combiner::Simple(_));
        let mut members = vec![reduction];
        let mut is_pending = vec![false; formula.nodes.len()];
        for (id, node) in formula.nodes.iter().enumerate().filter(|(id, _)| self.values[*id].is_none()) {
            let waits = formula.operands(NodeId(id as u32)).iter().any(|operand| is_pending[operand.index()]);
            is_pending[id] = waits;
            if let Expression::Reduced { reduction: other, .. } = node.expression {
                is_pending[id] = true;
                let is_alike = node.variables == place
                    && formula.reductions[other].variables == formula.reductions[reduction].variables;
                if is_alike && !waits && is_simple(other) && is_simple(reduction) && !members.contains(&other) {
                    members.push(other);
                }
            }
        }
        members
    }

    /// Records the results of the reductions `members`, one after another.
    pub fn set_reduced(&mut self, members: &[usize], results: &[Element<'b>]) {
        for (id, node) in self.formula.nodes.iter().enumerate() {
            if let Expression::Reduced { reduction, result } = node.expression
                && let Some(member) = members.iter().position(|&member| member == reduction)
            {
                let earlier: usize = members[..member].iter().map(|&at| self.formula.reductions[at].inputs.len()).sum();
                self.values[id] = Some(results[earlier + result]);
            }
        }
    }
}
