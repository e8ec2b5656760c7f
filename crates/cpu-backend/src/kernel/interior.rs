//! Finds the tests of padding that a kernel can make once for a whole row.
//!
//! A window over a padded image tests each of its pixels against the borders. Nearly every window is wholly inside. So
//! the loop over the channels is emitted twice: once for such windows, without any test, and once for the others.

use hlo_ir::{BinaryOp, Op};
use kernel_ir::formula::{Expression, Formula, NodeId};

/// Fewer tests than this cost too little to be worth a second loop.
const MIN_TESTS: usize = 4;

/// Returns the conditions of the formula's pads. If all hold, every load in the innermost loop is within its array. The
/// list is empty if that is not so, or if a condition changes within that loop.
pub(super) fn tests(formula: &Formula) -> Vec<NodeId> {
    let Some(&innermost) = formula.variables.last() else { return Vec::new() };
    let mut tests = Vec::new();
    for node in &formula.nodes {
        if let Expression::Apply { op: Op::Select, operands } = &node.expression
            && is_range_test(formula, operands[0])
        {
            if [operands[0], operands[2]].iter().any(|&id| formula[id].variables.contains(innermost)) {
                return Vec::new();
            }
            tests.push(operands[0]);
        }
    }
    let is_plain = formula.reductions.is_empty() && formula.accumulation.is_none();
    if is_plain && tests.len() >= MIN_TESTS { tests } else { Vec::new() }
}

fn is_range_test(formula: &Formula, id: NodeId) -> bool {
    match &formula[id].expression {
        Expression::InRange { .. } => true,
        Expression::Apply { op: Op::Binary(BinaryOp::And), operands } => is_range_test(formula, operands[0]),
        _ => false,
    }
}
