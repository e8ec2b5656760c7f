//! Writes the chosen units as `fusion` instructions, each with a computation of its own.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use hlo_ir::{Computation, ComputationId, FusionKind, InstrId, Instruction, Op, Operands, Shape};
use rustc_hash::FxHashMap;

use super::is_control_flow;
use super::merging::{Unit, Units};
use super::overwrites::update_targets;

#[derive(Default)]
pub(super) struct Outliner {
    computations: Vec<Computation>,
    /// For each old computation, its plain copy and its fused form, where they are needed.
    new_ids: Vec<[Option<ComputationId>; 2]>,
}

fn push(instructions: &mut Vec<Instruction>, like: &Instruction, op: Op, operands: Operands, shape: Shape) -> InstrId {
    instructions.push(Instruction {
        name: like.name.clone(),
        op,
        operands,
        shape,
        annotations: like.annotations.clone(),
    });
    InstrId::new(instructions.len() - 1)
}

impl Outliner {
    pub(super) fn define(&mut self, plain: Option<ComputationId>, fused: Option<ComputationId>) {
        self.new_ids.push([plain, fused]);
    }

    pub(super) fn finish(self, entry: ComputationId) -> (Vec<Computation>, ComputationId) {
        (self.computations, self.new_ids[entry.index()][1].expect("the entry has been fused"))
    }

    fn add(&mut self, like: &Computation, instructions: Vec<Instruction>, root: InstrId) -> ComputationId {
        self.computations.push(Computation::new(like.name().clone(), instructions, root));
        ComputationId::new(self.computations.len() - 1)
    }

    fn with_new_callees(&self, op: &Op) -> Op {
        let (form, mut op) = (usize::from(is_control_flow(op)), op.clone());
        for callee in op.callees_mut() {
            *callee = self.new_ids[callee.index()][form].expect("a callee precedes its callers");
        }
        op
    }

    pub(super) fn copy(&mut self, computation: &Computation) -> ComputationId {
        let copy = |old: &Instruction| Instruction { op: self.with_new_callees(&old.op), ..old.clone() };
        let instructions = computation.instructions().iter().map(copy).collect();
        self.add(computation, instructions, computation.root())
    }

    pub(super) fn outline(&mut self, old: &Computation, Units { mut units, unit_of }: Units) -> ComputationId {
        let (mut instructions, mut new_id) = (Vec::new(), vec![InstrId::new(0); units.len()]);
        for index in dependency_order(&units, &unit_of) {
            let (unit, like) = (&mut units[index], &old[InstrId::new(index)]);
            if unit.members.is_empty() {
                let operands = like.operands.iter().map(|operand| new_id[operand.index()]).collect();
                new_id[index] =
                    push(&mut instructions, like, self.with_new_callees(&like.op), operands, like.shape.clone());
                continue;
            }
            let (calls, operands) = self.fused_computation(old, unit);
            let kind = match unit.epilogue_of {
                Some(_) => FusionKind::Output,
                None if unit.is_gemm => FusionKind::Custom,
                None => FusionKind::Loop,
            };
            let op = Op::Fusion { kind, calls };
            let operands = operands.iter().map(|operand| new_id[operand.index()]).collect();
            let fusion =
                push(&mut instructions, like, op, operands, self.computations[calls.index()].result_shape().clone());
            for (index, &root) in unit.roots.iter().enumerate() {
                let (element, operands) = (Op::GetTupleElement { index }, Operands::from_slice(&[fusion]));
                new_id[root.index()] = match unit.roots.len() {
                    1 => fusion,
                    _ => push(&mut instructions, &old[root], element, operands, old[root].shape.clone()),
                };
            }
        }
        self.add(old, instructions, new_id[old.root().index()])
    }

    /// Returns the computation of a fusion, and the old instructions that its parameters stand for.
    fn fused_computation(&mut self, old: &Computation, unit: &mut Unit) -> (ComputationId, Vec<InstrId>) {
        unit.members.sort_unstable();
        unit.members.dedup();
        let (mut instructions, mut arguments) = (Vec::with_capacity(unit.members.len() + 4), Vec::new());
        let mut inner: FxHashMap<InstrId, InstrId> = FxHashMap::default();
        if let Some(product) = unit.epilogue_of {
            let (op, shape) = (Op::Parameter { number: 0 }, old[product].shape.clone());
            inner.insert(product, push(&mut instructions, &old[product], op, Operands::new(), shape));
            arguments.push(product);
        }
        for &member in &unit.members {
            let instruction = &old[member];
            let mut operands = Operands::new();
            for (at, &operand) in instruction.operands.iter().enumerate() {
                let mut parameter = || {
                    arguments.push(operand);
                    let op = Op::Parameter { number: arguments.len() - 1 };
                    push(&mut instructions, &old[operand], op, Operands::new(), old[operand].shape.clone())
                };
                // An array that is updated in place gets a parameter that nothing else reads.
                let is_target = at < update_targets(instruction).len();
                operands.push(if is_target { parameter() } else { *inner.entry(operand).or_insert_with(parameter) });
            }
            let op = self.with_new_callees(&instruction.op);
            inner.insert(member, push(&mut instructions, instruction, op, operands, instruction.shape.clone()));
        }
        let outputs: Operands = unit.roots.iter().map(|root| inner[root]).collect();
        let shape = Shape::tuple(unit.roots.iter().map(|&root| old[root].shape.clone()));
        let root = match outputs[..] {
            [only] => only,
            _ => push(&mut instructions, &old[unit.roots[0]], Op::Tuple, outputs, shape),
        };
        self.computations.push(Computation::new(old[unit.roots[0]].name.clone(), instructions, root));
        (ComputationId::new(self.computations.len() - 1), arguments)
    }
}

/// Sorts the units topologically, keeping as close to the original order as merging allows.
fn dependency_order(units: &[Unit], unit_of: &[usize]) -> Vec<usize> {
    let mut waiting_for: Vec<usize> = units.iter().map(|unit| unit.inputs.len()).collect();
    let mut users = vec![Vec::new(); units.len()];
    for (index, unit) in units.iter().enumerate() {
        unit.inputs.iter().for_each(|(input, _)| users[unit_of[input.index()]].push(index));
    }
    let is_ready = |&index: &usize| !units[index].roots.is_empty() && waiting_for[index] == 0;
    let mut ready: BinaryHeap<_> = (0..units.len()).filter(is_ready).map(Reverse).collect();
    let mut order = Vec::new();
    while let Some(Reverse(index)) = ready.pop() {
        order.push(index);
        for &user in &users[index] {
            waiting_for[user] -= 1;
            ready.extend((waiting_for[user] == 0).then_some(Reverse(user)));
        }
    }
    order
}
