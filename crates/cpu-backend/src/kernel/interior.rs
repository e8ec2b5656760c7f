//! Finds the tests of padding that a kernel can make once for a whole row.
//!
//! A window over a padded image tests each of its pixels against the borders. Nearly every window is wholly inside. So
//! the loop over the channels is emitted twice: once for such windows, without any test, and once for the others.
//! In those, a pixel that is padding is read from a row of zeros, so that only its address depends on the test.

use hlo_indexing::Index;
use hlo_ir::{BinaryOp, Op};
use kernel_ir::elemental::storage_scalar;
use kernel_ir::formula::{Expression, Formula, NodeId};
use kernel_ir::{Builder, Element, Pointer, Scalar, Type};

use super::emit::Emitter;
use super::plan::LoopPlan;

/// The longest row of zeros, which lies on the stack and is filled in each call of the kernel.
const MAX_ZEROS_BYTES: usize = 16 << 10;
const FILLED_WORDS: u32 = 8;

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

/// The test and the load of a pad with zeros that the plan's innermost loop reads contiguously, if `id` is one.
fn padded_load<'f>(formula: &'f Formula, plan: &LoopPlan, id: NodeId) -> Option<(NodeId, usize, &'f Index)> {
    let Expression::Apply { op: Op::Select, operands } = &formula[id].expression else { return None };
    let Expression::Load { argument, index } = &formula[operands[1]].expression else { return None };
    let vector = plan.vector.filter(|vector| vector.variable.extent % i64::from(vector.lanes) == 0)?;
    let suits = plan.interior_tests.contains(&operands[0])
        && formula[operands[2]].expression == Expression::Constant(0)
        && index.stride_along(vector.variable) == Some(1)
        && index.is_affine();
    suits.then_some((operands[0], *argument, index))
}

/// Emits a row of zeros that is long enough for every padded load, unless there is none or the row would be too long.
pub(super) fn row_of_zeros(builder: &Builder, formula: &Formula, plan: &LoopPlan) -> Option<Pointer> {
    let ids = (0..formula.nodes.len() as u32).map(NodeId).filter(|&id| padded_load(formula, plan, id).is_some());
    let size_bytes = ids.map(|id| formula[id].element_type.size_bytes()).max()? * plan.vector?.variable.extent as usize;
    let words = size_bytes.div_ceil(size_of::<u32>()).next_multiple_of(FILLED_WORDS as usize);
    (size_bytes <= MAX_ZEROS_BYTES).then(|| {
        let (zeros, word) = (builder.local(words * size_of::<u32>()), builder.begin_loop(&[builder.index(0)])[0]);
        builder.store(builder.constant(Scalar::I32, 0).splat(FILLED_WORDS), zeros, word, None);
        let next = word + i64::from(FILLED_WORDS);
        builder.repeat_while(next.lt(words as i64), &[next]);
        zeros
    })
}

impl<'b> Emitter<'b, '_> {
    /// Emits the pad `id` as one load, from the image or from the row of zeros, if it has that form.
    pub(super) fn load_or_zeros(&self, id: NodeId) -> Option<Element<'b>> {
        let (zeros, (test, argument, index)) = (self.zeros?, padded_load(self.formula, self.plan, id)?);
        let (vector, element_type) = (self.vector_of(index.variables())?, self.formula[id].element_type);
        let row = self.index(&(index.clone() + Index::from(vector.variable) * -1), None);
        let in_image = self.builder.address(self.pointers[argument]) + row * element_type.size_bytes() as i64;
        let start = self.values.get(test).register().select(in_image, self.builder.address(zeros));
        let ty = Type { scalar: storage_scalar(element_type), lanes: vector.lanes };
        Some(Element::from_stored(element_type, self.builder.load_at(ty, start, vector.value)))
    }
}
