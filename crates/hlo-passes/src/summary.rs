//! What inlining, unrolling and ordering need to know about each computation.

use hlo_indexing::is_elementwise;
use hlo_ir::{Module, Op};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Summary {
    /// The number of instructions once everything that it calls is inlined.
    pub(crate) inlined_size: usize,
    pub(crate) call_sites: usize,
    /// Whether all the computation's work could be fused into one loop.
    pub(crate) is_elementwise: bool,
    pub(crate) has_side_effect: bool,
}

/// Whether `op` itself has a side effect, so that it must not be dropped, shared or moved. Its callees are not
/// examined.
pub(crate) fn has_side_effect(op: &Op) -> bool {
    // Devices may take different branches, so one that drops, shares or moves a collective may leave another waiting.
    matches!(op, Op::CustomCall(call) if call.has_side_effect) || matches!(op, Op::Collective(_))
}

/// Tells whether an op of `module`, or anything that it calls, has a side effect.
pub fn side_effects(module: &Module) -> impl Fn(&Op) -> bool + use<> {
    let summaries = summarize(module);
    move |op| has_side_effect(op) || op.callees().any(|callee| summaries[callee.index()].has_side_effect)
}

pub(crate) fn summarize(module: &Module) -> Vec<Summary> {
    let mut summaries: Vec<Summary> = Vec::with_capacity(module.computations().len());
    for computation in module.computations() {
        let mut summary = Summary { is_elementwise: true, ..Summary::default() };
        for instruction in computation.instructions() {
            let op = &instruction.op;
            let is_plumbing =
                matches!(op, Op::Parameter { .. } | Op::Tuple | Op::GetTupleElement { .. } | Op::Call { .. });
            let is_view = matches!(op, Op::Constant(_) | Op::Broadcast { .. } | Op::Reshape | Op::Slice(_));
            summary.inlined_size = summary.inlined_size.saturating_add(1);
            summary.is_elementwise &= is_plumbing || is_view || is_elementwise(op);
            summary.has_side_effect |= has_side_effect(op);
            for callee in op.callees() {
                let callee = &mut summaries[callee.index()];
                callee.call_sites += 1;
                summary.inlined_size = summary.inlined_size.saturating_add(callee.inlined_size);
                summary.is_elementwise &= callee.is_elementwise;
                summary.has_side_effect |= callee.has_side_effect;
            }
        }
        summaries.push(summary);
    }
    summaries
}
