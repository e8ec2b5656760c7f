//! Computes several neighbouring dot products, or windows, in one pass, so that they share their loads.
//!
//! A lone dot product loads two vectors for each multiply-add, and each addition waits for the one before. Unrolling
//! the two innermost loops of the result by 3 and 4 gives 12 independent sums, which need 7 loads for 12 multiply-adds.
//! The copies of the reduction keep its loop variables, so the emitter runs them all in the same loops.
//!
//! A depthwise convolution with a 3 by 3 window likewise takes 18 loads for 9 multiply-adds. Four neighbouring windows
//! share all their weights and half of their pixels, and take 27 loads for 36. A larger window keeps its loop over
//! rows, and shares the pixels of each row. Likewise, a few rows that multiply weights of 4 bits share the work of
//! unpacking them.

use hlo_indexing::{Index, Variable, VariableSet};
use hlo_ir::{BinaryOp, Op};
use kernel_ir::formula::{Combiner, Expression, Formula, Node, NodeId, Reduction, symbols};

use super::plan::LoopPlan;
use super::unroll;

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
/// The copies of a longer sum would not fit in the registers.
const MAX_SUM_NODES: usize = 320;
/// The taps in one row of a window are written out if there are at most this many.
const MAX_ROW_TAPS: i64 = 9;
/// A cheaper kernel would not repay the time to compile what [`sums_in_lanes`] makes of it.
const MIN_ACROSS_LANES_COST: f64 = 50_000.0;
/// Windows with a stride share few pixels. They are unrolled only in an image this narrow, where that decides most tests.
const MAX_STRIDED_COLUMNS: i64 = 14;

/// Returns the unrolled formula, if `formula` with the loops of `plan` would gain. If the code `is_portable`, the
/// order of its sums stays the same.
pub(crate) fn unrolled(formula: &Formula, plan: &LoopPlan, is_portable: bool) -> Option<Formula> {
    if formula.reductions.is_empty() {
        windows(formula, plan)
    } else {
        products(formula, plan).or_else(|| sums_in_lanes(formula, plan, is_portable))
    }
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
    Some(unroll::results(formula, *column, factor))
}

/// Unrolls a formula in which each lane sums products of its own, such as a large depthwise window or a product with
/// weights of 4 bits. The unrolled loop is one that the weights do not depend on, so its copies share each vector of them.
fn sums_in_lanes(formula: &Formula, plan: &LoopPlan, is_portable: bool) -> Option<Formula> {
    let ((&lanes, outer), [store]) = (formula.variables.split_last()?, &formula.stores[..]) else { return None };
    let is_sum = |sum: &Reduction| sum.combiner == Combiner::Simple(vec![BinaryOp::Add]);
    let suits = plan.vector?.variable == lanes
        && plan.row_blocks.is_empty()
        && plan.cost >= MIN_ACROSS_LANES_COST
        && formula.nodes.len() <= MAX_SUM_NODES
        && formula.accumulation.is_none()
        && formula.reductions.iter().all(is_sum);
    let is_in_sum = |id: NodeId| !formula[id].variables.without(VariableSet::of(&formula.variables)).is_empty();
    let shares_a_factor = |variable: Variable, node: &Node| {
        let Expression::Apply { op: Op::Binary(BinaryOp::Multiply), operands } = &node.expression else { return false };
        let is_shared = |&id: &NodeId| {
            is_in_sum(id) && formula[id].variables.contains(lanes) && !formula[id].variables.contains(variable)
        };
        node.variables.contains(variable) && operands.iter().any(is_shared)
    };
    let (variable, factor) = outer.iter().rev().filter(|_| suits).find_map(|&variable| {
        let factor = WINDOW_FACTORS.into_iter().find(|factor| variable.extent % factor == 0)?;
        let gains = store.index.variables().contains(variable)
            && formula.nodes.iter().any(|node| shares_a_factor(variable, node));
        gains.then_some((variable, factor))
    })?;
    // Neighbouring windows overlap, which shows only once the taps of a row are written out.
    let overlaps = |tap: Variable, index: &Index| {
        (1..tap.extent)
            .any(|taps| index.coefficient(tap) > 0 && index.coefficient(variable) == taps * index.coefficient(tap))
    };
    match &formula.reductions[..] {
        [sum]
            if let [_, .., tap] = sum.variables[..]
                && !is_portable
                && tap.extent <= MAX_ROW_TAPS
                && formula[sum.inputs[0]].variables.contains(tap)
                && formula.indices().any(|index| overlaps(tap, index)) =>
        {
            Some(unroll::results(&unroll::innermost_terms(formula), variable, factor))
        }
        // Sharing a weight pays only if it has to be unpacked. Plain weights are read faster without unrolling.
        _ => plan.unpacks_fields.then(|| unroll::results(formula, variable, factor)),
    }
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
            blocked = Some(unroll::results(blocked.as_ref().unwrap_or(formula), variable, factor));
            room /= factor;
        }
    }
    blocked
}
