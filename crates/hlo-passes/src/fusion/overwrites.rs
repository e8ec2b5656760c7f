//! Finds the arrays that are updated in place, and the reads that must come first.
//!
//! A swap reads `x[i]` for its second update. Fused into that update, the read would need the old `x` after the first
//! update has changed it, and so force a copy of the whole array. Fusion stores such a read instead.

use hlo_ir::{Computation, ComputationId, InstrId, Instruction, Module, Op};
use rustc_hash::FxHashMap;

/// How many views and conversions may lie between a read and its array.
const MAX_VIEW_DEPTH: usize = 8;

/// For each array that is updated in place, the last instruction that does so.
pub(super) struct Overwrites(FxHashMap<InstrId, InstrId>);

/// The operands that `instruction` updates in place.
pub(super) fn update_targets(instruction: &Instruction) -> &[InstrId] {
    match instruction.op {
        Op::DynamicUpdateSlice => &instruction.operands[..1],
        Op::Scatter(_) => &instruction.operands[..instruction.operands.len() / 2],
        _ => &[],
    }
}

/// The instruction that owns the memory of `id`. A reshape or a bitcast shares the memory of its operand.
pub(super) fn storage_of(computation: &Computation, mut id: InstrId) -> InstrId {
    while matches!(computation[id].op, Op::Reshape | Op::Bitcast) {
        id = computation[id].operands[0];
    }
    id
}

impl Overwrites {
    pub(super) fn of(module: &Module, computation: &Computation) -> Self {
        let may_update = |branch: &ComputationId| {
            let updates = |inner: &Instruction| super::is_control_flow(&inner.op) || !update_targets(inner).is_empty();
            module[*branch].instructions().iter().any(updates)
        };
        let mut by_array = FxHashMap::default();
        for (id, instruction) in computation.iter() {
            let elements = |tuple: &InstrId| computation[*tuple].operands.iter().copied();
            let arrays: Vec<InstrId> = match &instruction.op {
                &Op::While { body, .. } => {
                    let (body, state) = (&module[body], elements(&instruction.operands[0]));
                    let next = body[body.root()].operands.iter().map(|&next| &body[next]);
                    let is_passed_on = |index: usize, next: &Instruction| {
                        next.op == Op::GetTupleElement { index } && next.operands[0] == body.parameters()[0]
                    };
                    let varying = state.zip(next).enumerate().filter(|(index, (_, next))| !is_passed_on(*index, next));
                    varying.map(|(_, (array, _))| array).collect()
                }
                Op::Conditional { branches } => {
                    let updating = branches.iter().zip(&instruction.operands[1..]).filter(|pair| may_update(pair.0));
                    updating.flat_map(|(_, tuple)| elements(tuple)).collect()
                }
                _ => update_targets(instruction).to_vec(),
            };
            by_array.extend(arrays.into_iter().map(|array| (storage_of(computation, array), id)));
        }
        Self(by_array)
    }

    pub(super) fn is_updated(&self, storage: InstrId) -> bool {
        self.0.contains_key(&storage)
    }

    /// If `instruction` reads part of an array that is updated in place, returns the instruction that makes the update.
    pub(super) fn after_reading(&self, computation: &Computation, instruction: &Instruction) -> Option<InstrId> {
        let (&operand, result) = (instruction.operands.first()?, instruction.shape.as_array()?);
        if self.0.is_empty() || result.element_count() >= computation[operand].array().element_count() {
            return None;
        }
        let source = |&id: &InstrId| {
            use Op::*;
            let view = &computation[id];
            matches!(
                view.op,
                Transpose { .. } | Reverse { .. } | Slice(_) | Pad(_) | Convert | BitcastConvert | Unary(_)
            )
            .then(|| storage_of(computation, view.operands[0]))
        };
        let sources = std::iter::successors(Some(storage_of(computation, operand)), source);
        sources.take(MAX_VIEW_DEPTH).find_map(|array| self.0.get(&array).copied())
    }
}
