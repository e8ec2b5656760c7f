//! Merges groups that run the same loops into fusions with several outputs.
//!
//! Two groups are candidates if one reads the other's result, or if both read the same large array at the same
//! position. For example, `m = 0.9 * m + g` and `w = w - m` are both stored, so they are two groups. Merged, they make
//! one pass over memory, and the second takes `m` from a register.
//!
//! The loops of one group must equal those of the other, or be its outer loops. A group may read the other's result
//! only *in step*, which means at the position that is being written, or along the row of exponentials or the like that
//! is being written. And no third step may have to run between the two.

use hlo_indexing::{Position, linearize, op_cost};
use hlo_ir::{Computation, Dims, InstrId, Instruction, Op};
use rustc_hash::{FxHashMap, FxHashSet};

use super::cost::Role;
use super::grouping::{
    Group, MAX_GROUP_SIZE, MAX_GROUP_VARIABLES, MIN_PARALLEL_ELEMENTS, MIN_PARALLEL_ROWS, NEGLIGIBLE_TRIPS,
};
use super::overwrites::update_targets;
use crate::log::log_decision;

/// The most outputs of a fusion. More would defeat the hardware prefetchers, and their addresses would not fit in
/// registers.
const MAX_OUTPUTS: usize = 8;
/// A merge is refused if proving that it makes no cycle takes more steps than this. That also keeps merges local.
const CYCLE_SEARCH_LIMIT: usize = 200;
/// Work that is done once for each row stops being vectorized when it is merged into a loop over the rows. The rows
/// must be this long to hide that cost.
const MIN_ROW_LENGTH: usize = 32;
/// A kernel keeps a row of up to this many values that cost this much each, instead of computing them twice.
const MAX_STAGED_ROW: usize = 4096;
const MIN_TRANSCENDENTAL_COST: usize = 20;

/// A step of the computation after fusion: one instruction that stays as it is, or one fusion.
#[derive(Default)]
pub(super) struct Unit {
    /// The instructions whose values the unit stores.
    pub(super) roots: Vec<InstrId>,
    /// The instructions of a fusion. This is empty if the unit is a single unfused instruction.
    pub(super) members: Vec<InstrId>,
    pub(super) is_gemm: bool,
    /// The stored values that the unit reads, each with whether it is read in step with the unit's outermost loops.
    pub(super) inputs: Vec<(InstrId, bool)>,
    /// The products that the unit reads at other offsets than those that it writes.
    pub(super) reordered: Vec<InstrId>,
    /// The product whose GEMM runs this unit.
    pub(super) epilogue_of: Option<InstrId>,
    /// A root of each unit that reads this one.
    pub(super) users: Vec<InstrId>,
    nest: Option<Nest>,
}

impl Unit {
    /// Whether the unit is one nest of loops over its whole result.
    pub(super) fn is_loop(&self) -> bool {
        self.nest.is_some()
    }
}

/// The loops of a fusion that can take more outputs.
#[derive(Clone)]
struct Nest {
    extents: Dims,
    size: usize,
    variable_count: usize,
    has_column_reduction: bool,
}

pub(super) struct Units {
    /// Indexed by the position of one of the unit's roots. The other entries are empty.
    pub(super) units: Vec<Unit>,
    /// For each stored value, the index of its unit.
    pub(super) unit_of: Vec<usize>,
}

pub(super) fn merge(
    computation: &Computation,
    (mut groups, is_stored): (Vec<Group>, Vec<bool>),
    has_side_effect: impl Fn(&Op) -> bool,
) -> Units {
    let mut all =
        Units { units: is_stored.iter().map(|_| Unit::default()).collect(), unit_of: (0..is_stored.len()).collect() };
    let mut last_side_effect = None;
    let mut last_reader: FxHashMap<(InstrId, Position), InstrId> = FxHashMap::default();
    for (id, instruction) in computation.iter().filter(|(id, _)| is_stored[id.index()]) {
        let mut unit = Unit { roots: vec![id], ..Unit::default() };
        let mut partners: Vec<InstrId> = Vec::new();
        if let Some(group) = groups.pop_if(|group| group.root == id) {
            let extents: Dims =
                group.loops.result_variables().iter().map(|variable| variable.extent as usize).collect();
            let can_merge = !matches!(group.role, Role::Root | Role::Gemm) && !group.is_early_read;
            for (value, position) in group.loads {
                let shape = computation[value].array();
                let is_in_step = group.loops.aligned_position(shape.dims()).as_ref() == Some(&position)
                    || reduces_expensive_rows(computation, instruction, value);
                unit.inputs.push((value, is_in_step));
                if can_merge && all.units[value.index()].is_gemm {
                    let dims = instruction.array().dims();
                    let written = group.loops.aligned_position(dims).map(|own| linearize(&own, dims));
                    unit.reordered.extend((written != Some(linearize(&position, shape.dims()))).then_some(value));
                }
                if can_merge {
                    partners.push(value);
                    // Reading a constant again costs nothing that merging could save.
                    let is_shared_work = shape.element_count() >= extents.iter().product::<usize>().max(2)
                        && !matches!(computation[value].op, Op::Constant(_));
                    partners.extend(is_shared_work.then(|| last_reader.insert((value, position), id)).flatten());
                }
            }
            unit.inputs.extend(update_targets(instruction).iter().map(|&target| (target, false)));
            let (variable_count, has_column_reduction) = (group.loops.variable_count(), group.has_column_reduction);
            unit.nest =
                can_merge.then_some(Nest { extents, size: group.sizes[0], variable_count, has_column_reduction });
            (unit.members, unit.is_gemm) = (group.members, group.role == Role::Gemm);
        } else {
            unit.inputs = instruction.operands.iter().map(|&operand| (operand, false)).collect();
            // A side effect gets the previous one as an input, which keeps them in order.
            let earlier = has_side_effect(&instruction.op).then(|| last_side_effect.replace(id)).flatten();
            unit.inputs.extend(earlier.map(|earlier| (earlier, false)));
        }
        for (input, _) in &unit.inputs {
            let users = &mut all.units[all.unit_of[input.index()]].users;
            if users.last() != Some(&id) {
                users.push(id);
            }
        }
        all.units[id.index()] = unit;
        for partner in partners {
            all.try_merge(computation, all.unit_of[partner.index()], all.unit_of[id.index()]);
        }
    }
    // A root that only its own unit reads need not be stored after all.
    let mut is_read = vec![false; is_stored.len()];
    is_read[computation.root().index()] = true;
    all.units.iter().flat_map(|unit| &unit.inputs).for_each(|(input, _)| is_read[input.index()] = true);
    for (index, unit) in all.units.iter_mut().enumerate() {
        unit.roots.retain(|root| is_read[root.index()] || root.index() == index);
        unit.roots.sort_unstable();
    }
    all
}

/// Whether `user` reduces the rows of `value`, which a kernel that computes both would stage.
fn reduces_expensive_rows(computation: &Computation, user: &Instruction, value: InstrId) -> bool {
    let Op::Reduce { dimensions, .. } = &user.op else { return false };
    let dims = computation[value].array().dims();
    user.operands[0] == value
        && op_cost(&computation[value].op) >= MIN_TRANSCENDENTAL_COST
        && dimensions[..] == [dims.len().wrapping_sub(1)]
        && dims[dims.len() - 1] <= MAX_STAGED_ROW
}

impl Units {
    fn try_merge(&mut self, computation: &Computation, first: usize, second: usize) {
        let (Some(a), Some(b), true) = (&self.units[first].nest, &self.units[second].nest, first != second) else {
            return;
        };
        let outcome = joined(a, b).and_then(|nest| self.check_merge(first, second).map(|()| nest));
        let (verb, reason) = match outcome {
            Ok(_) => ("merged", "they run the same loops over the same data"),
            Err(reason) => ("not merged", reason),
        };
        let name = |unit: usize| &computation.instructions()[unit].name;
        log_decision!("fusion", name(second), verb, reason, with = %name(first));
        let Ok(nest) = outcome else { return };
        let absorbed = std::mem::take(&mut self.units[first]);
        absorbed.roots.iter().for_each(|root| self.unit_of[root.index()] = second);
        let unit = &mut self.units[second];
        unit.roots.extend(absorbed.roots);
        unit.members.extend(absorbed.members);
        unit.inputs.extend(absorbed.inputs);
        unit.users.extend(absorbed.users);
        unit.reordered.extend(absorbed.reordered);
        unit.inputs.retain(|(input, _)| self.unit_of[input.index()] != second);
        unit.users.retain(|user| self.unit_of[user.index()] != second);
        unit.nest = Some(nest);
    }

    /// Fails with the reason why two units cannot be one fusion.
    fn check_merge(&self, first: usize, second: usize) -> Result<(), &'static str> {
        let reads_in_step = |reader: usize, writer: usize| {
            self.units[reader].inputs.iter().all(|(input, in_step)| *in_step || self.unit_of[input.index()] != writer)
        };
        if self.units[first].roots.len() + self.units[second].roots.len() > MAX_OUTPUTS {
            Err("the fusion would have too many outputs")
        } else if !reads_in_step(first, second) || !reads_in_step(second, first) {
            Err("one reads the other's result at a position that is not being written")
        } else if self.may_reach_indirectly(first, second) || self.may_reach_indirectly(second, first) {
            Err("a third step may have to run between them")
        } else {
            Ok(())
        }
    }

    /// Whether `to` may depend on `from` through a third unit. Merging the two would then make a cycle.
    fn may_reach_indirectly(&self, from: usize, to: usize) -> bool {
        let users = |unit: usize| self.units[unit].users.iter().map(|user| self.unit_of[user.index()]);
        let mut pending: Vec<usize> = users(from).take(CYCLE_SEARCH_LIMIT + 1).collect();
        let mut steps = pending.len();
        pending.retain(|&user| user != to);
        let mut seen = FxHashSet::default();
        while let Some(unit) = pending.pop() {
            if unit == to || steps > CYCLE_SEARCH_LIMIT {
                return true;
            }
            if seen.insert(unit) {
                steps += self.units[unit].users.len();
                pending.extend(users(unit).take(CYCLE_SEARCH_LIMIT + 1));
            }
        }
        steps > CYCLE_SEARCH_LIMIT
    }
}

/// The loop nest that serves two fusions, or the reason why there is no good one.
fn joined(a: &Nest, b: &Nest) -> Result<Nest, &'static str> {
    let (outer, whole) = if a.extents.len() <= b.extents.len() { (a, b) } else { (b, a) };
    let [rows, elements] = [outer, whole].map(|nest| nest.extents.iter().product::<usize>());
    let nests_well = rows == elements
        || elements <= NEGLIGIBLE_TRIPS
        || (!outer.has_column_reduction
            && elements / rows >= MIN_ROW_LENGTH
            && (rows >= MIN_PARALLEL_ROWS || elements < MIN_PARALLEL_ELEMENTS));
    let nest = Nest {
        extents: whole.extents.clone(),
        size: a.size + b.size,
        variable_count: a.variable_count + b.variable_count - outer.extents.len(),
        has_column_reduction: a.has_column_reduction || b.has_column_reduction,
    };
    if !whole.extents.starts_with(&outer.extents) {
        Err("their loops differ")
    } else if !nests_well {
        Err("nesting their loops would cost vectorization or parallelism")
    } else if nest.size > MAX_GROUP_SIZE || nest.variable_count > MAX_GROUP_VARIABLES {
        Err("the fusion would be too large")
    } else {
        Ok(nest)
    }
}
