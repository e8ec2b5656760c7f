//! The arrays of an instruction that a runtime or a handler computes.

use buffer_plan::{Placement, Step, ValueId, Write};
use hlo_ir::{ArrayShape, Op, Shape};
use runtime_core::Slice;

use super::{Site, slice_of};

/// The leaves of the operands and of the result. An operand that a result aliases is reached through that result.
pub struct LibraryCall {
    pub operands: Vec<(ArrayShape, ValueId)>,
    pub results: Vec<(ArrayShape, ValueId)>,
}

impl LibraryCall {
    /// Adds the one step of an instruction, which does the `work` that is made for its arrays.
    pub fn push<W>(site: &mut Site<'_, W>, work: impl FnOnce(Self) -> W) {
        let (instruction, results) = (site.instruction, site.results);
        let operand_shape = |at: usize| &site.computation[instruction.operands[at]].shape;
        let mut writes: Vec<Write> = results.iter().map(|&value| Write::new(value, None)).collect();
        let mut passed = site.operands();
        let aliases = if let Op::CustomCall(call) = &instruction.op { &call.aliases[..] } else { &[] };
        for alias in aliases {
            let earlier_operands: usize = (0..alias.operand).map(|at| operand_shape(at).leaves().len()).sum();
            let sources =
                leaf_range(operand_shape(alias.operand), &alias.operand_index).map(|leaf| earlier_operands + leaf);
            for (source, result) in sources.zip(leaf_range(&instruction.shape, &alias.output)) {
                writes[result].updates = Some(std::mem::replace(&mut passed[source], results[result]));
            }
        }
        let reads = passed.iter().copied().filter(|value| !results.contains(value)).collect();
        let operand_shapes = (0..instruction.operands.len()).flat_map(|at| operand_shape(at).leaves());
        let call = Self {
            operands: operand_shapes.cloned().zip(passed).collect(),
            results: instruction.shape.leaves().into_iter().cloned().zip(results.iter().copied()).collect(),
        };
        let has_side_effect = matches!(&instruction.op, Op::CustomCall(call) if call.has_side_effect)
            || matches!(instruction.op, Op::Collective(_));
        site.push_step(Step::operation(instruction.name.clone(), work(call), reads, writes, has_side_effect));
    }

    /// The operands and the results.
    pub fn placed(&self, placement: &Placement) -> [Vec<(ArrayShape, Slice)>; 2] {
        [&self.operands, &self.results]
            .map(|arrays| arrays.iter().map(|(shape, value)| (shape.clone(), slice_of(placement, *value))).collect())
    }
}

/// The numbers of the leaves under `path`.
fn leaf_range(shape: &Shape, path: &[usize]) -> std::ops::Range<usize> {
    let (Some((&element, rest)), Some(elements)) = (path.split_first(), shape.as_tuple()) else {
        return 0..shape.leaves().len();
    };
    let (before, inside) = (
        elements[..element].iter().map(|shape| shape.leaves().len()).sum::<usize>(),
        leaf_range(&elements[element], rest),
    );
    before + inside.start..before + inside.end
}
