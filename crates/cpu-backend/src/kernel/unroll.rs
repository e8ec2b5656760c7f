//! Unrolls a loop of a formula, and shares the nodes that its copies have in common.

use hlo_indexing::{Atom, Index, Variable};
use hlo_ir::{BinaryOp, ElementType, Op};
use kernel_ir::formula::{Expression, Formula, NodeId, Store};
use rustc_hash::FxHashMap;

/// Copies the nodes of a formula, with other values for one of its variables.
struct Copier<'f> {
    old: &'f Formula,
    variable: Variable,
    new: Formula,
    /// The latest copy of each old node.
    copies: Vec<NodeId>,
    known: FxHashMap<(Expression, ElementType), NodeId>,
}

/// Makes each step of `variable`, a loop over the result, do the work of `factor` steps.
pub(super) fn results(formula: &Formula, variable: Variable, factor: i64) -> Formula {
    let (shorter, mut copier) =
        (Variable { extent: variable.extent / factor, ..variable }, Copier::new(formula, variable));
    let loops = formula.variables.iter().map(|&other| if other == variable { shorter } else { other });
    copier.new.variables = loops.filter(|variable| variable.extent > 1).collect();
    for step in 0..factor {
        let value = Index::from(shorter) * factor + step;
        // A node that does not depend on the variable is copied only once.
        for at in (0..formula.nodes.len()).filter(|&at| step == 0 || formula.nodes[at].variables.contains(variable)) {
            copier.copy(at, &value);
        }
        copier.copy_stores(&value);
    }
    copier.new
}

/// Removes the innermost loop of the formula's only reduction, which is a sum. The terms of that loop are written out and
/// added, and their total becomes one term of the remaining loops. That changes the order of summation.
pub(super) fn innermost_terms(formula: &Formula) -> Formula {
    let (&variable, outer) = formula.reductions[0].variables.split_last().expect("a reduction has a loop");
    let (input, mut copier) = (formula.reductions[0].inputs[0], Copier::new(formula, variable));
    copier.new.variables = formula.variables.clone();
    let is_term = |at: &usize| formula.nodes[*at].variables.contains(variable);
    for at in (0..formula.nodes.len()).filter(|at| !is_term(at)) {
        if let Expression::Reduced { .. } = formula.nodes[at].expression {
            let mut sum = None;
            for step in 0..variable.extent {
                (0..at).filter(is_term).for_each(|term| copier.copy(term, &Index::from(step)));
                let term = copier.copies[input.index()];
                let plus = |sum| Expression::Apply {
                    op: Op::Binary(BinaryOp::Add),
                    operands: [sum, term].into_iter().collect(),
                };
                sum = Some(sum.map_or(term, |sum| copier.new.push(plus(sum), formula[input].element_type)));
            }
            copier.copies[input.index()] = sum.expect("the loop is not empty");
        }
        copier.copy(at, &Index::from(0));
    }
    copier.new.reductions[0].variables = outer.to_vec();
    copier.copy_stores(&Index::from(0));
    copier.new
}

impl<'f> Copier<'f> {
    fn new(old: &'f Formula, variable: Variable) -> Self {
        let new = Formula { extents: old.extents.clone(), ..Formula::default() };
        Self { old, variable, new, copies: vec![NodeId(0); old.nodes.len()], known: FxHashMap::default() }
    }

    fn index(&self, index: &Index, value: &Index) -> Index {
        index.substitute(&|atom| match *atom {
            Atom::Variable(variable) => (variable == self.variable).then(|| value.clone()),
            Atom::Symbol { key, max, .. } => {
                let copy = self.copies[key as usize];
                Some(Atom::Symbol { key: copy.0, max, variables: self.new[copy].variables }.into())
            }
            _ => None,
        })
    }

    /// Copies the node `at`, whose operands have been copied, with `value` for the variable.
    fn copy(&mut self, at: usize, value: &Index) {
        let (mut expression, element_type) = (self.old.nodes[at].expression.clone(), self.old.nodes[at].element_type);
        let latest = |id: &mut NodeId| *id = self.copies[id.index()];
        match &mut expression {
            Expression::Apply { operands, .. } => operands.iter_mut().for_each(latest),
            Expression::Reduced { reduction, .. } => {
                let mut copy = self.old.reductions[*reduction].clone();
                copy.inputs.iter_mut().chain(&mut copy.initial).for_each(latest);
                *reduction = self.new.reductions.len();
                self.new.reductions.push(copy);
            }
            other => other.index_mut().into_iter().for_each(|index| *index = self.index(index, value)),
        }
        self.copies[at] = decided(&self.new, &mut expression).unwrap_or_else(|| {
            *self
                .known
                .entry((expression.clone(), element_type))
                .or_insert_with(|| self.new.push(expression, element_type))
        });
    }

    fn copy_stores(&mut self, value: &Index) {
        for store in &self.old.stores {
            let copy =
                Store { index: self.index(&store.index, value), value: self.copies[store.value.index()], ..*store };
            self.new.stores.push(copy);
        }
    }
}

/// Folds the tests of padding that unrolling has decided. Returns the operand that `expression` then equals, if any.
fn decided(formula: &Formula, expression: &mut Expression) -> Option<NodeId> {
    let outcome = |id: NodeId| match formula[id].expression {
        Expression::Constant(bits) if formula[id].element_type == ElementType::Pred => Some(bits != 0),
        _ => None,
    };
    match expression {
        Expression::InRange { index, size } => {
            let (min, max) = index.bounds();
            if index.is_within(*size) || max < 0 || min >= *size {
                *expression = Expression::Constant(index.is_within(*size).into());
            }
            None
        }
        Expression::Apply { op: Op::Select, operands } => Some(operands[if outcome(operands[0])? { 1 } else { 2 }]),
        Expression::Apply { op: Op::Binary(BinaryOp::And), operands } => {
            (0..2).find_map(|at| Some(operands[if outcome(operands[at])? { 1 - at } else { at }]))
        }
        _ => None,
    }
}
