//! Speeds up reductions over `bf16` by loading the even elements into some lanes and the odd elements into others.
//!
//! A `bf16` widens to `f32` by becoming the high half of a 32-bit word. In a loaded register `a b c d`, the odd
//! elements `b d` are high halves already, and need only a mask. The even elements `a c` need only a shift. Widening in
//! the original order would take a shuffle as well. The totals are put back in order after the loop, so the result does
//! not change. The vectors may run along the rows that are reduced or across columns, and the loop may have any length.

use hlo_indexing::Variable;
use hlo_ir::ElementType;
use kernel_ir::Value;
use kernel_ir::formula::{Expression, Formula, Node, NodeId, symbols};

use super::Vectors;
use super::plan::VectorLoop;

/// A loop with fewer iterations does not repay putting the totals back in order.
const MIN_STEPS: i64 = 8;

/// Whether permuting the lanes is possible and pays, for the vectors along `along` inside the loop over `reduced`. It
/// is possible if every such vector is computed lane by lane from contiguous loads. It pays if most of those loads are
/// of `bf16`, because each other load needs a shuffle to match.
pub(super) fn reads_mostly_bf16(formula: &Formula, along: Variable, reduced: Variable) -> bool {
    let is_inside = |node: &&Node| node.variables.contains(along) && node.variables.contains(reduced);
    // A vector from outside the loop would have its lanes in the usual order.
    let matches = |&id: &NodeId| !formula[id].variables.contains(along) || is_inside(&&formula[id]);
    let surplus = |node: &Node| match &node.expression {
        Expression::Load { index, .. }
            if index.stride_along(along) == Some(1) && !symbols(index).iter().any(|&id| is_inside(&&formula[id])) =>
        {
            Some(if node.element_type == ElementType::BF16 { 1 } else { -1 })
        }
        Expression::Apply { operands, .. } => operands.iter().all(matches).then_some(0),
        _ => None,
    };
    let mut reductions = formula.reductions.iter().filter(|reduction| reduction.variables.contains(&reduced));
    formula.nodes.iter().filter(is_inside).map(surplus).sum::<Option<i32>>().is_some_and(|surplus| surplus > 0)
        && reductions.all(|reduction| {
            reduction.inputs.iter().all(matches)
                && reduction.initial.iter().all(|&initial| !formula[initial].variables.contains(along))
        })
}

/// Whether the reduction over `reduced` should separate the even and odd elements of its vectors, which run along
/// `vector`.
pub(super) fn suit(formula: &Formula, vector: VectorLoop, reduced: Variable, vectors: Vectors) -> bool {
    let step = if vector.variable == reduced { vector.lanes.into() } else { 1 };
    reduced.extent >= MIN_STEPS * step
        && vector.lanes.is_multiple_of(2 * words(vectors))
        && reads_mostly_bf16(formula, vector.variable, reduced)
}

fn words(vectors: Vectors) -> u32 {
    vectors.register_bits / 32
}

/// Moves the even elements of each register before the odd ones.
pub(super) fn split(value: Value<'_>, vectors: Vectors) -> Value<'_> {
    within_registers(value, vectors, |lane, words| lane % words * 2 + lane / words)
}

/// Undoes [`split`].
pub(super) fn join(value: Value<'_>, vectors: Vectors) -> Value<'_> {
    within_registers(value, vectors, |lane, words| lane % 2 * words + lane / 2)
}

fn within_registers(value: Value<'_>, vectors: Vectors, source: fn(u32, u32) -> u32) -> Value<'_> {
    let (words, halves) = (words(vectors), 2 * words(vectors));
    value.shuffle((0..value.lanes()).map(|lane| lane - lane % halves + source(lane % halves, words)))
}
