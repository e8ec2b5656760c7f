//! Combines small exchanges among the same groups into one, since each costs a round of messages whatever its size.
//!
//! The *depth* of an instruction is the most exchanges on any path that leads to it. Exchanges of one depth cannot
//! depend on each other, and combining them makes no cycle, because every path leads to a greater depth. So the
//! all-reduces of a model's small gradients become one all-gather, or one all-to-all and one all-gather. The operands
//! are laid side by side, and the result is cut up again. The kernels that sum are as before, so no bit changes.
//!
//! Devices that take different branches may meet in exchanges of different computations, which would no longer match if
//! only one side were combined. So whatever a branch can reach is left alone.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use hlo_ir::{
    ArrayShape, Collective, CollectiveKind, Computation, ElementType, InstrId, Instruction, Module, Op, Operands,
    SliceDim,
};
use rustc_hash::FxHashMap;

use crate::summary::side_effects;

/// An exchange is small if a device sends at most this much to each peer. Copying that into a batch takes less time
/// than a message's latency.
const MAX_PIECE_BYTES: usize = 16 << 10;
/// The limits of a batch, which bound the memory that it keeps alive and the size of the kernel that fills it.
const MAX_BATCH_BYTES: usize = 32 << 20;
const MAX_BATCH_MEMBERS: usize = 32;

pub(crate) fn run(module: Module) -> Module {
    if module.config().device_count() == 1 {
        return module;
    }
    let (has_side_effect, is_in_branch) = (side_effects(&module), reachable_from_branches(&module));
    let (config, computations, entry) = module.into_parts();
    let rewrite = |(computation, is_in_branch): (Computation, bool)| {
        let batches = if is_in_branch { Vec::new() } else { find_batches(&computation, &has_side_effect) };
        if batches.is_empty() {
            return computation;
        }
        rebuild(&computation, &order(&computation, &batches, &has_side_effect))
    };
    Module::new(config, computations.into_iter().zip(is_in_branch).map(rewrite).collect(), entry)
}

fn reachable_from_branches(module: &Module) -> Vec<bool> {
    let mut is_reached = vec![false; module.computations().len()];
    for (caller, computation) in module.computations().iter().enumerate().rev() {
        for Instruction { op, .. } in computation.instructions() {
            if is_reached[caller] || matches!(op, Op::Conditional { .. }) {
                op.callees().for_each(|callee| is_reached[callee.index()] = true);
            }
        }
    }
    is_reached
}

/// The rows of an exchange's operand and of its result, when each is seen as a matrix with a row for each piece.
fn row_counts(collective: &Collective) -> [usize; 2] {
    match collective.kind {
        CollectiveKind::AllGather => [1, collective.groups[0].len()],
        CollectiveKind::AllToAll => [collective.groups[0].len(); 2],
        _ => [1, 1],
    }
}

/// What the members of a batch have in common. No exchange moves past another kind of side effect, so the key has the
/// number of those that come before it.
#[derive(PartialEq, Eq, Hash)]
struct Key<'c> {
    kind: CollectiveKind,
    groups: &'c [Vec<usize>],
    element_type: ElementType,
    depth: usize,
    earlier_effects: usize,
}

/// Returns the batches of two or more exchanges.
fn find_batches(computation: &Computation, has_side_effect: &impl Fn(&Op) -> bool) -> Vec<Vec<InstrId>> {
    let (mut depths, mut earlier_effects) = (Vec::new(), 0);
    let (mut batches, mut open) = (Vec::<(Vec<InstrId>, usize)>::new(), FxHashMap::default());
    for (id, instruction) in computation.iter() {
        let depth = instruction.operands.iter().map(|operand| depths[operand.index()]).max().unwrap_or(0);
        let Op::Collective(collective) = &instruction.op else {
            earlier_effects += usize::from(has_side_effect(&instruction.op));
            depths.push(depth);
            continue;
        };
        depths.push(depth + 1);
        let (element_type, size_bytes) = (instruction.array().element_type(), instruction.array().size_bytes());
        if size_bytes / row_counts(collective)[1] > MAX_PIECE_BYTES {
            continue;
        }
        let key = Key { kind: collective.kind, groups: &collective.groups, element_type, depth, earlier_effects };
        let batch = open.entry(key).or_insert(usize::MAX);
        let has_room = |(members, total_bytes): &(Vec<InstrId>, usize)| {
            members.len() < MAX_BATCH_MEMBERS && total_bytes + size_bytes <= MAX_BATCH_BYTES
        };
        if !batches.get(*batch).is_some_and(has_room) {
            *batch = batches.len();
            batches.push((Vec::new(), 0));
        }
        batches[*batch].0.push(id);
        batches[*batch].1 += size_bytes;
    }
    batches.into_iter().map(|(members, _)| members).filter(|members| members.len() > 1).collect()
}

/// Orders the batches and the other instructions. The old order is kept where it can be, and a batch takes the place of
/// its last member.
fn order(
    computation: &Computation,
    batches: &[Vec<InstrId>],
    has_side_effect: &impl Fn(&Op) -> bool,
) -> Vec<Vec<InstrId>> {
    let count = computation.instructions().len();
    let mut leader = Vec::from_iter(0..count);
    for members in batches {
        members.iter().for_each(|member| leader[member.index()] = members[members.len() - 1].index());
    }
    let (mut members, mut successors, mut waiting_for) =
        (vec![Vec::new(); count], vec![Vec::new(); count], vec![0; count]);
    let (mut last_effect, mut later_exchanges) = (None, Vec::new());
    for (id, instruction) in computation.iter() {
        let mut predecessors = instruction.operands.to_vec();
        if let Op::Collective(_) = instruction.op {
            predecessors.extend(last_effect);
            later_exchanges.push(id);
        } else if has_side_effect(&instruction.op) {
            predecessors.extend(later_exchanges.drain(..).chain(last_effect.replace(id)));
        }
        let own = leader[id.index()];
        members[own].push(id);
        waiting_for[own] += predecessors.len();
        predecessors.iter().for_each(|predecessor| successors[leader[predecessor.index()]].push(own));
    }
    let is_ready = |&index: &usize| leader[index] == index && waiting_for[index] == 0;
    let (mut ready, mut order) = (BinaryHeap::from_iter((0..count).filter(is_ready).map(Reverse)), Vec::new());
    while let Some(Reverse(index)) = ready.pop() {
        order.push(std::mem::take(&mut members[index]));
        for &successor in &successors[index] {
            waiting_for[successor] -= 1;
            ready.extend((waiting_for[successor] == 0).then_some(Reverse(successor)));
        }
    }
    order
}

fn rebuild(old: &Computation, order: &[Vec<InstrId>]) -> Computation {
    let mut new = Rebuilt { old, instructions: Vec::new(), ids: vec![old.root(); old.instructions().len()] };
    for members in order {
        match members[..] {
            [id] => {
                let operands = old[id].operands.iter().map(|operand| new.ids[operand.index()]).collect();
                new.ids[id.index()] = new.append(Instruction { operands, ..old[id].clone() });
            }
            _ => new.batch(members),
        }
    }
    Computation::new(old.name().clone(), new.instructions, new.ids[old.root().index()])
}

struct Rebuilt<'c> {
    old: &'c Computation,
    instructions: Vec<Instruction>,
    /// What each old instruction has become.
    ids: Vec<InstrId>,
}

impl Rebuilt<'_> {
    fn append(&mut self, instruction: Instruction) -> InstrId {
        self.instructions.push(instruction);
        InstrId::new(self.instructions.len() - 1)
    }

    /// Appends an instruction with the name, the annotations and the element type of `origin`.
    fn push(&mut self, origin: InstrId, op: Op, operands: &[InstrId], dims: &[usize]) -> InstrId {
        let origin = &self.old[origin];
        let (name, annotations) = (origin.name.clone(), origin.annotations.clone());
        let shape = ArrayShape::new(origin.array().element_type(), dims).into();
        self.append(Instruction { name, op, operands: Operands::from_slice(operands), shape, annotations })
    }

    fn batch(&mut self, members: &[InstrId]) {
        let (old, first) = (self.old, members[0]);
        let Op::Collective(collective) = &old[first].op else { unreachable!("a batch consists of exchanges") };
        let [input_rows, rows] = row_counts(collective);
        let width = |member: InstrId| old[member].array().element_count() / rows;
        let as_matrix = |&member: &InstrId| {
            let operand = self.ids[old[member].operands[0].index()];
            self.push(member, Op::Reshape, &[operand], &[input_rows, width(member)])
        };
        let (pieces, total): (Vec<_>, _) =
            (members.iter().map(as_matrix).collect(), members.iter().copied().map(width).sum());
        let input = self.push(first, Op::Concatenate { dimension: 1 }, &pieces, &[input_rows, total]);
        let (output, mut start) = (self.push(first, old[first].op.clone(), &[input], &[rows, total]), 0);
        for &member in members {
            let limit = start + width(member);
            let slice = [(0, rows), (start, limit)].map(|(start, limit)| SliceDim { start, limit, stride: 1 });
            let piece = self.push(member, Op::Slice(slice.into()), &[output], &[rows, width(member)]);
            self.ids[member.index()] = self.push(member, Op::Reshape, &[piece], old[member].array().dims());
            start = limit;
        }
    }
}
