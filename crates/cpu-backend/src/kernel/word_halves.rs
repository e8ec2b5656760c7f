//! Lets a reduction over `bf16` take the even elements of a register in some lanes and the odd ones in others.
//!
//! They are the low and high halves of its 32-bit words, so a shift or a mask widens them, where widening in order takes
//! a shuffle as well. The totals are put back in order after the loop, so the result is the same.

use hlo_indexing::Variable;
use hlo_ir::ElementType;
use kernel_ir::Value;
use kernel_ir::formula::{Expression, Formula};

use super::Vectors;
use super::plan::VectorLoop;

/// Fewer do not repay putting the totals back in order.
const MIN_STEPS: i64 = 8;

/// Whether all that varies along `variable` is computed lane by lane from consecutive `bf16` elements.
pub(super) fn reads_only_bf16(formula: &Formula, variable: Variable) -> bool {
    let mut varying = formula.nodes.iter().filter(|node| node.variables.contains(variable)).peekable();
    varying.peek().is_some()
        && varying.all(|node| match &node.expression {
            Expression::Load { index, .. } => {
                node.element_type == ElementType::BF16 && index.stride_along(variable) == Some(1)
            }
            other => matches!(other, Expression::Apply { .. }),
        })
}

/// Whether a reduction's own loop is to run with its lanes split.
pub(super) fn suit(formula: &Formula, VectorLoop { variable, lanes }: VectorLoop, vectors: Vectors) -> bool {
    let has_whole_steps = variable.extent % i64::from(lanes) == 0 && variable.extent >= MIN_STEPS * i64::from(lanes);
    has_whole_steps && lanes.is_multiple_of(2 * words(vectors)) && reads_only_bf16(formula, variable)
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
