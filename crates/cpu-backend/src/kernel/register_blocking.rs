//! Computes several neighbouring dot products in one pass, so that they share their loads.
//!
//! A lone dot product loads two vectors for each multiply-add, and each addition waits for the one before. Unrolling
//! the two innermost loops of the result by 3 and 4 gives 12 independent sums, which need 7 loads for 12 multiply-adds.
//! The copies of the reduction keep its loop variables, so the emitter runs them all in the same loops.

use hlo_indexing::{Atom, Index, Variable};
use hlo_ir::{BinaryOp, Op};
use kernel_ir::formula::{Combiner, Expression, Formula, NodeId, Reduction, Store, symbols};

use super::plan::LoopPlan;

/// With their operands, this many sums fit in 16 registers.
const MAX_SUMS: i64 = 12;
const MAX_FACTOR: i64 = 4;
/// The code grows with the number of sums, so only a small formula that runs long is unrolled.
const MAX_NODES: usize = 32;
const MIN_COST: f64 = 500_000.0;
/// Unrolling must leave this many iterations of the result's loops, so that threads can still share them.
const MIN_BLOCKS: i64 = 16;

/// Returns the unrolled formula, if the formula's only reduction is a sum of products. `plan` must vectorize either the
/// loop of that sum, or a loop over transposed short rows.
pub(crate) fn unrolled(formula: &Formula, plan: &LoopPlan) -> Option<Formula> {
    let [Reduction { inputs, combiner: Combiner::Simple(_), .. }] = &formula.reductions[..] else { return None };
    let along = match plan.vector {
        None => plan.reduction_vectors[0]?,
        Some(across_rows) => (!plan.row_blocks.is_empty()).then_some(across_rows)?,
    };
    let (&[product], None) = (&inputs[..], &formula.accumulation) else { return None };
    let Expression::Apply { op: Op::Binary(BinaryOp::Multiply), operands } = &formula[product].expression else {
        return None;
    };
    if plan.cost < MIN_COST || formula.nodes.len() > MAX_NODES || formula.indices().any(|at| !symbols(at).is_empty()) {
        return None;
    }
    let is_shared_along = |variable: Variable| {
        let is_shared = |&factor: &NodeId| {
            formula[factor].variables.contains(along.variable) && !formula[factor].variables.contains(variable)
        };
        formula[product].variables.contains(variable)
            && operands.iter().any(is_shared)
            && formula.stores.iter().all(|store| store.index.variables().contains(variable))
    };
    let results: i64 = formula.variables.iter().map(|variable| variable.extent).product();
    let (mut blocked, mut room) = (None, MAX_SUMS.min(results / MIN_BLOCKS));
    for &variable in formula.variables.iter().rev().take(2).filter(|&&variable| is_shared_along(variable)) {
        if let Some(factor) = (2..=room.min(MAX_FACTOR)).rfind(|factor| variable.extent % factor == 0) {
            blocked = Some(unroll(blocked.as_ref().unwrap_or(formula), variable, factor));
            room /= factor;
        }
    }
    blocked
}

/// Makes each step of `variable` do the work of `factor` steps.
fn unroll(formula: &Formula, variable: Variable, factor: i64) -> Formula {
    let shorter = Variable { extent: variable.extent / factor, ..variable };
    let loops = formula.variables.iter().map(|&other| if other == variable { shorter } else { other });
    let mut unrolled = Formula {
        variables: loops.filter(|variable| variable.extent > 1).collect(),
        extents: formula.extents.clone(),
        ..Formula::default()
    };
    // The latest copy of each node. One that does not depend on the variable is made only once.
    let mut copies = vec![NodeId(0); formula.nodes.len()];
    for step in 0..factor {
        let at_step = |index: &Index| {
            index.substitute(&|atom| (*atom == Atom::Variable(variable)).then(|| Index::from(shorter) * factor + step))
        };
        for (at, node) in formula.nodes.iter().enumerate() {
            if step > 0 && !node.variables.contains(variable) {
                continue;
            }
            let (mut expression, latest) = (node.expression.clone(), |id: &mut NodeId| *id = copies[id.index()]);
            match &mut expression {
                Expression::Apply { operands, .. } => operands.iter_mut().for_each(latest),
                Expression::Reduced { reduction, .. } => {
                    let mut copy = formula.reductions[*reduction].clone();
                    copy.inputs.iter_mut().chain(&mut copy.initial).for_each(latest);
                    *reduction = unrolled.reductions.len();
                    unrolled.reductions.push(copy);
                }
                other => other.index_mut().into_iter().for_each(|index| *index = at_step(index)),
            }
            copies[at] = unrolled.push(expression, node.element_type);
        }
        let copy = |store: &Store| Store { index: at_step(&store.index), value: copies[store.value.index()], ..*store };
        unrolled.stores.extend(formula.stores.iter().map(copy));
    }
    unrolled
}
