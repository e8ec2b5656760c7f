//! Computes several neighbouring dot products, or windows, in one pass, so that they share their loads.
//!
//! A lone dot product loads two vectors for each multiply-add, and each addition waits for the one before. Unrolling
//! the two innermost loops of the result by 3 and 4 gives 12 independent sums, which need 7 loads for 12 multiply-adds.
//! The copies of the reduction keep its loop variables, so the emitter runs them all in the same loops.
//!
//! A depthwise convolution with a 3 by 3 window likewise takes 18 loads for 9 multiply-adds. Four neighbouring windows
//! share all their weights and half of their pixels, and take 27 loads for 36.

use hlo_indexing::{Atom, Index, Variable};
use hlo_ir::{BinaryOp, ElementType, Op};
use kernel_ir::formula::{Combiner, Expression, Formula, NodeId, Reduction, Store, symbols};
use rustc_hash::FxHashMap;

use super::plan::LoopPlan;

/// With their operands, this many sums fit in 16 registers.
const MAX_SUMS: i64 = 12;
const MAX_FACTOR: i64 = 4;
/// The code grows with the number of sums, so only a small formula that runs long is unrolled.
const MAX_NODES: usize = 32;
const MIN_COST: f64 = 500_000.0;
/// Unrolling must leave this many iterations of the result's loops, so that threads can still share them.
const MIN_BLOCKS: i64 = 16;

/// The numbers of windows that are computed at once, from the best to the worst. One of them must divide the width.
const WINDOW_FACTORS: [i64; 6] = [4, 5, 7, 3, 2, 6];
const MAX_WINDOW_NODES: usize = 96;
/// Windows with a stride share few pixels. They are unrolled only in an image this narrow, where that decides most tests.
const MAX_STRIDED_COLUMNS: i64 = 14;

/// Returns the unrolled formula, if `formula` with the loops of `plan` would gain.
pub(crate) fn unrolled(formula: &Formula, plan: &LoopPlan) -> Option<Formula> {
    if formula.reductions.is_empty() { windows(formula, plan) } else { products(formula, plan) }
}

/// Unrolls the loop over the columns of a padded image, whose features are in the lanes.
fn windows(formula: &Formula, plan: &LoopPlan) -> Option<Formula> {
    let ([.., column, features], [store]) = (&formula.variables[..], &formula.stores[..]) else { return None };
    let loads = || formula.nodes.iter().filter(|node| matches!(node.expression, Expression::Load { .. }));
    let along_features = loads().filter(|node| node.variables.contains(*features));
    let weights = along_features.filter(|node| !node.variables.contains(*column)).count();
    let is_strided =
        loads().filter_map(|node| node.expression.index()).any(|at| at.coefficient(*column) > features.extent);
    let suits = (!is_strided || column.extent <= MAX_STRIDED_COLUMNS)
        && !plan.interior_tests.is_empty()
        && formula.nodes.len() <= MAX_WINDOW_NODES
        && weights >= plan.interior_tests.len()
        && store.index.variables().contains(*column)
        && formula.indices().all(|at| symbols(at).is_empty());
    let factor = WINDOW_FACTORS.into_iter().find(|factor| column.extent % factor == 0).filter(|_| suits)?;
    Some(unroll(formula, *column, factor))
}

/// Unrolls a formula whose only reduction is a sum of products. `plan` must vectorize either the loop of that sum, or a
/// loop over transposed short rows.
fn products(formula: &Formula, plan: &LoopPlan) -> Option<Formula> {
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
    let mut known = FxHashMap::default();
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
            copies[at] = decided(&unrolled, &mut expression).unwrap_or_else(|| {
                let key = (expression.clone(), node.element_type);
                *known.entry(key).or_insert_with(|| unrolled.push(expression, node.element_type))
            });
        }
        let copy = |store: &Store| Store { index: at_step(&store.index), value: copies[store.value.index()], ..*store };
        unrolled.stores.extend(formula.stores.iter().map(copy));
    }
    unrolled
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
