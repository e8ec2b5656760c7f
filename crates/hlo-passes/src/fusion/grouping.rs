//! Decides which values are stored in memory, and which are inlined into the loops of their users.
//!
//! A *group* is one future kernel: a stored value, called its root, with all the instructions that are inlined into it.
//! An instruction may be inlined into several groups.
//!
//! # The rule
//!
//! Inlining a value saves storing and loading it, but may compute its elements more than once. So the pass counts. It
//! visits the instructions from last to first, so that all users of a value have been placed before the value is. Each
//! user has left a *use*: its group, and the symbolic position that it reads, such as `[i, j]` or `[i]`. The loop
//! variables in that position give the use's *trips*, the number of elements that inlining would compute for it. The
//! value is then inlined into all the loops that use it, or stored, according to its [`Role`]:
//!
//! | Role | Inlined if |
//! |---|---|
//! | A view, such as a broadcast | It is only index arithmetic, so almost always |
//! | An elementwise op with one use | The trips do not exceed its elements, so nothing is computed twice |
//! | Any other elementwise op | It has at most four uses, and recomputing it is cheaper than storing and loading it |
//! | A reduction | It has one use, nothing is computed twice, and the group's loops stay vectorized and parallel |
//! | Anything else | Never |
//!
//! Recomputing counts as cheaper in three cases. The op costs a few instructions, and each element is computed only a
//! few times. Or the uses together need no more elements than the value has, and the op is fairly cheap. Or the op
//! costs as much as an `exp`, but one group has all its uses, one of them inside a reduction, so the group works on one
//! row at a time. A value that must be stored anyway is loaded, unless it is a reshape or a broadcast. A GEMM inlines
//! only what it can do [while reading an operand](super::gemm_operands).
//!
//! Groups are also limited in size. [`Grouper::decide`] has the exact conditions, each with its reason. A stored value
//! starts a new group, and an inlined value passes its uses on to its own operands.
//!
//! # Example
//!
//! Take a softmax over the rows of `x: f32[64,1000]`, leaving out the maximum:
//!
//! ```text
//! e = exp(x)    s = reduce-sum(e)    b = broadcast(s)    y = divide(e, b)
//! ```
//!
//! 1. `y` is the result, so it is stored. Its group loops over `i < 64` and `j < 1000`, and uses `e[i, j]` and
//!    `b[i, j]`.
//! 2. `b` is a view, and is inlined. That leaves one use of `s[i]`.
//! 3. `s[i]` does not depend on `j`, so it is computed outside that loop: 64 trips for 64 elements. It is inlined,
//!    which adds a loop over `k < 1000` and a use of `e[i, k]`.
//! 4. `e` has two uses, and 128,000 trips for 64,000 elements. An `exp` is too expensive to repeat in general. But both
//!    uses read one row in one group, so the row of `x` is still in cache, and `e` is inlined.
//!
//! The result is one kernel. Had the sum run down the columns, step 3 would find `s[j]` inside the loop over `i`, with
//! 64,000 trips for 1,000 elements. Then `s` would be stored, and so would `e`, which two groups would use.

use hlo_indexing::{Atom, Index, Loops, Position, RuntimeStart, VariableSet};
use hlo_ir::{Computation, InstrId, Instruction, Module, Op};
use rustc_hash::FxHashSet;
use smallvec::{SmallVec, smallvec};

use super::cost::{self, Recomputation, Role};
use super::gemm_operands::GemmOperands;
use super::overwrites::{Overwrites, storage_of, update_targets};
use crate::PassOptions;
use crate::log::log_decision;

/// The most instructions in a group. LLVM's time grows faster than a kernel's size, and the emitters recurse through a
/// group.
pub(super) const MAX_GROUP_SIZE: usize = 320;
/// The most loop variables in a group. The limit leaves room for one more reduction, and for splitting loops later.
pub(super) const MAX_GROUP_VARIABLES: usize = 16;
/// The most terms in a position. Each reshape or transpose in a chain can double the size of an index expression.
const MAX_INDEX_ATOMS: usize = 64;
/// An op that costs at most this many instructions is no more expensive to repeat than to store and load.
const MAX_DUPLICATED_COST: usize = 3;
/// An elementwise op with more uses than this is stored.
const MAX_DUPLICATES: usize = 4;
/// A much more expensive op, such as the `exp` of a softmax, may be repeated if its operand's row is still in cache.
const MAX_ROW_RECOMPUTED_COST: usize = 32;
/// Computing this many elements costs less than calling another kernel.
pub(super) const NEGLIGIBLE_TRIPS: usize = 256;
/// A reduction this short is unrolled, or at least does not decide how its kernel is vectorized.
const SHORT_REDUCTION: usize = 16;
/// Threads divide only the loops outside a kernel's reductions. So a kernel with at least `MIN_PARALLEL_ELEMENTS`
/// elements must keep this many rows outside its reductions.
pub(super) const MIN_PARALLEL_ROWS: usize = 8;
pub(super) const MIN_PARALLEL_ELEMENTS: usize = 1 << 14;
/// How far to search the update of an in-place op for a read of the array being updated.
const SELF_READ_SEARCH_LIMIT: usize = 256;

const NEEDED_IN_MEMORY: &str = "it is a result, or another user needs it in memory";

pub(super) struct Group {
    pub(super) root: InstrId,
    pub(super) role: Role,
    pub(super) loops: Loops,
    /// The root and the instructions that are inlined into it.
    pub(super) members: Vec<InstrId>,
    /// For each kernel of the group, the number of members, each counted once for every position at which it is
    /// computed. Only a `concatenate` has several kernels.
    pub(super) sizes: SmallVec<[usize; 1]>,
    /// The stored values that the group reads, with the positions. Arrays that the group updates in place are not
    /// listed.
    pub(super) loads: Vec<(InstrId, Position)>,
    pub(super) has_column_reduction: bool,
    /// Whether the group copies part of an array that is about to be updated in place. Such a group must run before the
    /// update, so it is never merged with later work.
    pub(super) is_early_read: bool,
}

/// Identifies one future kernel. That is a group, or one piece of a group whose root is a `concatenate`.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Site {
    group: usize,
    piece: usize,
}

/// A read of a value by a kernel, at a position that is an expression in the kernel's loop variables.
struct Use {
    site: Site,
    position: Position,
}

/// Whether a value is inlined into the loops that use it, with the reason for the log.
#[derive(Clone, Copy)]
enum Decision {
    Inline(&'static str),
    Store(&'static str),
}

struct Grouper<'c> {
    computation: &'c Computation,
    options: PassOptions,
    roles: Vec<Role>,
    recomputations: Vec<Recomputation>,
    uses: Vec<SmallVec<[Use; 1]>>,
    must_store: Vec<bool>,
    overwrites: Overwrites,
    groups: Vec<Group>,
    symbol_count: u32,
}

/// Returns the groups from the last to the first, and which instructions yield a stored value.
pub(super) fn group(module: &Module, computation: &Computation, options: PassOptions) -> (Vec<Group>, Vec<bool>) {
    let roles: Vec<Role> =
        computation.instructions().iter().map(|instruction| cost::role(computation, instruction, options)).collect();
    let mut grouper = Grouper {
        computation,
        options,
        recomputations: cost::recomputations(computation, &roles),
        uses: roles.iter().map(|_| SmallVec::new()).collect(),
        must_store: vec![false; roles.len()],
        roles,
        overwrites: Overwrites::of(module, computation),
        groups: Vec::new(),
        symbol_count: 0,
    };
    grouper.must_store[computation.root().index()] = true;
    for (id, instruction) in computation.iter().rev() {
        grouper.visit(id, instruction);
    }
    (grouper.groups, grouper.must_store)
}

impl Grouper<'_> {
    /// Inlines an instruction into its users or stores it. GEMMs and loops can inline different things, so the two
    /// kinds of user are decided separately, and a value is stored if either kind needs that.
    fn visit(&mut self, id: InstrId, instruction: &Instruction) {
        let (role, uses) = (self.roles[id.index()], std::mem::take(&mut self.uses[id.index()]));
        let is_pinned = matches!(instruction.op, Op::Parameter { .. } | Op::CustomCall(_) | Op::Collective(_))
            || super::is_control_flow(&instruction.op);
        self.must_store[id.index()] |= is_pinned;
        // A product that is fused as a loop reads its right operand many times. If that operand is a transpose, storing
        // it pays, because the reads are then contiguous.
        if let (Role::Reduction, Op::Dot(_) | Op::Convolution(_)) = (role, &instruction.op) {
            let rhs = &self.computation[instruction.operands[1]];
            let is_reused = instruction.array().element_count() >= NEGLIGIBLE_TRIPS;
            self.must_store[instruction.operands[1].index()] |= is_reused && matches!(rhs.op, Op::Transpose { .. });
        }
        let (by_gemms, by_loops): (SmallVec<[Use; 1]>, SmallVec<[Use; 1]>) =
            uses.into_iter().partition(|usage| self.groups[usage.site.group].role == Role::Gemm);
        let gemms_inline = by_gemms.iter().all(|usage| self.gemm_reads_through(id, usage));
        self.must_store[id.index()] |= !gemms_inline;
        let is_early_read = role != Role::Opaque && self.outlives_its_operand(instruction, &by_loops);
        let in_loops = (!by_loops.is_empty()).then(|| match is_early_read {
            true => Decision::Store("its operand is updated in place before its users run"),
            false => self.decide(id, instruction, &by_loops),
        });
        let in_gemms = (!by_gemms.is_empty()).then_some(match gemms_inline {
            true => Decision::Inline("the GEMM can read its operand directly"),
            false => Decision::Store("a GEMM must read it from memory"),
        });
        self.log(id, [(in_gemms, &by_gemms), (in_loops, &by_loops)]);
        let loops_inline = !matches!(in_loops, Some(Decision::Store(_)));
        self.must_store[id.index()] |= !loops_inline;
        for (uses, is_inlined) in [(by_gemms, gemms_inline), (by_loops, loops_inline)] {
            for Use { site, position } in uses {
                match is_inlined {
                    true => self.compute(site, id, &position),
                    false => self.groups[site.group].loads.push((id, position)),
                }
            }
        }
        if !self.must_store[id.index()] {
            return;
        }
        // A stored reshape shares its operand's memory, and a stored constant is data, so neither needs a kernel.
        if role != Role::Opaque && !matches!(instruction.op, Op::Reshape | Op::Constant(_)) {
            return self.start_group(id, instruction, role, is_early_read);
        }
        instruction.operands.iter().for_each(|operand| self.must_store[operand.index()] = true);
    }

    /// Logs the decisions for the GEMMs and for the loops that use a value. Ops that are never fused are left out.
    fn log(&self, id: InstrId, decisions: [(Option<Decision>, &[Use]); 2]) {
        if self.roles[id.index()] == Role::Opaque {
            return;
        }
        let name = &self.computation[id].name;
        if self.must_store[id.index()]
            && decisions.iter().all(|(decision, _)| !matches!(decision, Some(Decision::Store(_))))
        {
            log_decision!("fusion", name, "stored", NEEDED_IN_MEMORY);
        }
        for (decision, uses) in decisions {
            let (verb, reason) = match decision {
                Some(Decision::Inline(reason)) => ("inlined", reason),
                Some(Decision::Store(reason)) => ("stored", reason),
                None => continue,
            };
            log_decision!("fusion", name, verb, reason, uses = uses.len(), trips = self.total_trips(uses));
        }
    }

    /// Starts the group that computes a stored value. The loops of an in-place update cover only the updated elements.
    fn start_group(&mut self, root: InstrId, instruction: &Instruction, role: Role, is_early_read: bool) {
        let computation = self.computation;
        let targets = update_targets(instruction);
        let updates = match instruction.op {
            Op::DynamicUpdateSlice => &instruction.operands[1..2],
            _ => &instruction.operands[instruction.operands.len() - targets.len()..],
        };
        let dims = updates.first().map_or(instruction, |&update| &computation[update]).shape.leaves()[0].dims();
        let is_concatenation = matches!(instruction.op, Op::Concatenate { .. });
        let role = if is_concatenation { Role::Root } else { role };
        let loops = Loops::over(dims);
        let position = loops.aligned_position(dims).expect("the loops are over these dimensions");
        let site = Site { group: self.groups.len(), piece: 0 };
        self.groups.push(Group {
            root,
            role,
            loops,
            members: vec![root],
            sizes: smallvec![1; if is_concatenation { instruction.operands.len() } else { 1 }],
            loads: Vec::new(),
            has_column_reduction: false,
            is_early_read,
        });
        if is_concatenation {
            // Each piece will get loops of its own, unless the pieces are interleaved. For counting trips, it is close
            // enough to treat every piece as the leading part of the result.
            let shares_loops =
                self.options.target.interleaves_concatenations && hlo_indexing::interleaves(computation, instruction);
            for (number, &piece) in instruction.operands.iter().enumerate() {
                let piece_dims = computation[piece].array().dims();
                let within = position.iter().zip(piece_dims).map(|(index, &size)| match index.terms() {
                    [(Atom::Variable(variable), _)] => {
                        hlo_indexing::Variable { extent: size as i64, ..*variable }.into()
                    }
                    _ => Index::from(0),
                });
                let piece_site = if shares_loops { site } else { Site { piece: number, ..site } };
                self.add_use(piece, piece_site, within.collect());
            }
        } else if targets.is_empty() {
            self.compute(site, root, &position);
        } else {
            hlo_indexing::update_target(computation, instruction, &position, &mut |start| self.read_start(site, start));
            if let Op::Scatter(_) = instruction.op
                && let indices = instruction.operands[targets.len()]
                && computation[indices].array().element_count() == 0
            {
                self.add_use(indices, site, Position::from([]));
            }
            targets.iter().for_each(|target| self.must_store[target.index()] = true);
            // An update or an index that is computed from the target could see elements that the kernel has already
            // overwritten, so it is stored first. A single element is safe, because it is read before it is written.
            if dims.iter().product::<usize>() > 1 {
                for &operand in &instruction.operands[targets.len()..] {
                    self.must_store[storage_of(computation, operand).index()] |= self.reads_any(operand, targets);
                }
            }
            updates.iter().for_each(|&update| self.add_use(update, site, position.clone()));
        }
    }

    /// Whether computing `from` inline could read any of `arrays`. The search gives up after a fixed number of values.
    fn reads_any(&self, from: InstrId, arrays: &[InstrId]) -> bool {
        let (mut pending, mut seen) = (vec![from], FxHashSet::default());
        while let Some(id) = pending.pop().filter(|_| seen.len() < SELF_READ_SEARCH_LIMIT) {
            let storage = storage_of(self.computation, id);
            if arrays.iter().any(|&array| storage_of(self.computation, array) == storage) {
                return true;
            }
            if matches!(self.roles[id.index()], Role::View | Role::Map | Role::Reduction) && seen.insert(id) {
                pending.extend(&self.computation[id].operands);
            }
        }
        false
    }

    fn add_use(&mut self, id: InstrId, site: Site, position: Position) {
        let uses = &mut self.uses[id.index()];
        // Only the latest uses are checked for a duplicate. A group's uses arrive close together, and missing a
        // duplicate only overestimates the cost.
        if !uses.iter().rev().take(16).any(|known| known.site == site && known.position == position) {
            uses.push(Use { site, position });
        }
    }

    fn read_start(&mut self, site: Site, RuntimeStart { operand, position, max }: RuntimeStart) -> Index {
        let variables = Loops::variables_of(&position);
        self.add_use(operand, site, position);
        self.symbol_count += 1;
        Atom::Symbol { key: self.symbol_count, max, variables }.into()
    }

    /// Inlines `id` into a group at `position`, and records the resulting uses of its operands.
    fn compute(&mut self, site: Site, id: InstrId, position: &Position) {
        let (computation, instruction) = (self.computation, &self.computation[id]);
        let owner = &mut self.groups[site.group];
        if owner.members.last() != Some(&id) {
            owner.members.push(id);
        }
        // Only the indices of a gather can be empty. They are never read, but stay its operand.
        let empty = instruction.operands.iter().filter(|&&operand| computation[operand].array().element_count() == 0);
        for &operand in empty {
            self.must_store[operand.index()] = true;
            owner.loads.push((operand, Position::from([])));
        }
        owner.sizes[site.piece] += usize::from(!matches!(instruction.op, Op::Constant(_)) && !is_splat(instruction));
        let mut reduced = None;
        if let Some(extents) = hlo_indexing::reduced_extents(computation, instruction) {
            owner.has_column_reduction |= !is_row_reduction(computation, instruction);
            reduced = owner.loops.reduction(position, &extents);
            if reduced.is_none() {
                // The group has run out of loop variables. Kernel generation will report that as an error.
                let operands = instruction.operands.iter();
                return operands.for_each(|&operand| {
                    self.must_store[operand.index()] = true;
                    self.groups[site.group].loads.push((operand, Position::from([])));
                });
            }
        }
        let reduced = reduced.as_deref().unwrap_or_default();
        let reads =
            hlo_indexing::reads(computation, instruction, position, reduced, &mut |start| self.read_start(site, start));
        for (operand, position) in reads {
            self.add_use(operand, site, position);
        }
    }

    /// Whether the GEMM of a use can read this instruction's operand directly.
    fn gemm_reads_through(&self, id: InstrId, usage: &Use) -> bool {
        let group = &self.groups[usage.site.group];
        let gemm = GemmOperands {
            computation: self.computation,
            target: self.options.target,
            roles: &self.roles,
            overwrites: &self.overwrites,
            product: &self.computation[group.root],
            loops: &group.loops,
        };
        let has_room = group.sizes[usage.site.piece] < MAX_GROUP_SIZE || self.computation[id].op == Op::Convert;
        has_room && gemm.reads_through(id, &usage.position)
    }

    /// The grouping rule: whether to inline a value into all the loops that use it. The first case that applies wins.
    fn decide(&self, id: InstrId, instruction: &Instruction, uses: &[Use]) -> Decision {
        use Decision::{Inline, Store};
        let is_stored = self.must_store[id.index()];
        match self.roles[id.index()] {
            Role::Opaque | Role::Root | Role::Gemm => Store("this op cannot be computed inside the loops of another"),
            _ if instruction.operands.is_empty() => Inline("it has no operand to load"),
            _ if !is_splat(instruction) && uses.iter().any(|usage| !self.has_room(usage)) => {
                Store("a group that uses it has reached the limit on its size or its indices")
            }
            // Even if a reshape or a broadcast is stored too, reading its operand costs no more than reading the copy.
            Role::View if !is_stored || matches!(instruction.op, Op::Reshape | Op::Broadcast { .. }) => {
                Inline("it is only index arithmetic")
            }
            _ if is_stored => Store(NEEDED_IN_MEMORY),
            Role::Reduction => match uses {
                [only] if self.trips(only) > instruction.array().element_count() => {
                    Store("the loops of its user would repeat the reduction")
                }
                [only] if self.suits_reduction(instruction, only) => Inline("its only user needs each total once"),
                [_] => Store("the loops of its user would be too many, or no longer vectorized or parallel"),
                _ => Store("each of its uses would repeat the reduction"),
            },
            Role::View | Role::Map => self.decide_by_cost(id, instruction, uses),
        }
    }

    /// Weighs recomputing the elements of an elementwise op against storing and loading them.
    fn decide_by_cost(&self, id: InstrId, instruction: &Instruction, uses: &[Use]) -> Decision {
        let (count, total_trips) = (instruction.array().element_count(), self.total_trips(uses));
        if uses.len() == 1 && total_trips <= count {
            return Decision::Inline("its only user needs each element at most once");
        } else if uses.len() == 1 && total_trips <= NEGLIGIBLE_TRIPS {
            return Decision::Inline("it is too little work for a kernel of its own");
        } else if let Op::Concatenate { dimension } = instruction.op
            && (NEGLIGIBLE_TRIPS..=count).contains(&total_trips)
            && uses.iter().all(|usage| usage.site == uses[0].site && usage.position[dimension].terms().is_empty())
        {
            // A gather reads its stacked indices in this way.
            return Decision::Inline("each use always reads the same piece, and computes only that piece");
        } else if uses.len() > MAX_DUPLICATES {
            return Decision::Store("it has too many uses to repeat it for each");
        }
        let Recomputation { cost, loaded_bytes, .. } = self.recomputations[id.index()];
        let is_cheap = cost <= MAX_DUPLICATED_COST && loaded_bytes <= instruction.array().element_type().size_bytes();
        // The cheapest ops may be repeated nine times, so that they can be inlined into a 3 by 3 window.
        let is_repeated_little = total_trips <= count.saturating_mul(if cost <= 2 { 9 } else { MAX_DUPLICATES });
        let is_one_row = uses.iter().all(|usage| usage.site == uses[0].site && self.trips(usage) <= count)
            && uses.iter().any(|usage| self.is_inside_reduction(usage));
        if is_cheap && is_repeated_little {
            Decision::Inline("repeating it is no more expensive than storing and loading it")
        } else if is_one_row && cost <= MAX_ROW_RECOMPUTED_COST {
            Decision::Inline("one kernel repeats it on a row that is still in cache")
        } else if total_trips <= count && count > NEGLIGIBLE_TRIPS && cost <= 2 * MAX_DUPLICATED_COST {
            Decision::Inline("its uses together need no more elements than it has")
        } else {
            Decision::Store("repeating it is more expensive than storing and loading it")
        }
    }

    fn total_trips(&self, uses: &[Use]) -> usize {
        uses.iter().map(|usage| self.trips(usage)).fold(0, usize::saturating_add)
    }

    /// The number of elements that inlining a value would compute for this use.
    fn trips(&self, usage: &Use) -> usize {
        let group = &self.groups[usage.site.group];
        let (trips, root) = (group.loops.trips(&usage.position), &self.computation[group.root]);
        match root.op {
            // The group's loops cover the whole result, but this use belongs to one piece. Scale the trips to that
            // piece's length.
            Op::Concatenate { dimension } => {
                let mut longest = 1;
                let variable = group.loops.aligned_position(root.array().dims()).expect("they are its loops")
                    [dimension]
                    .variables();
                usage.position.iter().for_each(|index| {
                    index.visit(&mut |atom| match atom {
                        Atom::Variable(own) if variable.contains(*own) => longest = own.extent as usize,
                        _ => {}
                    })
                });
                (trips / root.array().dims()[dimension]).max(1) * longest
            }
            _ => trips,
        }
    }

    /// Whether the group of a use can take another instruction.
    fn has_room(&self, usage: &Use) -> bool {
        let mut atoms = 0;
        usage.position.iter().for_each(|index| index.visit(&mut |_| atoms += 1));
        self.groups[usage.site.group].sizes[usage.site.piece] < MAX_GROUP_SIZE && atoms <= MAX_INDEX_ATOMS
    }

    /// Whether inlining would move this read of part of an array to after an in-place update of the array. The buffer
    /// plan would then have to copy the whole array.
    fn outlives_its_operand(&self, instruction: &Instruction, uses: &[Use]) -> bool {
        self.overwrites.after_reading(self.computation, instruction).is_some_and(|update| {
            let mut readers = uses.iter().map(|usage| &self.groups[usage.site.group]);
            readers.any(|reader| reader.root > update && !reader.is_early_read)
        })
    }

    fn is_inside_reduction(&self, usage: &Use) -> bool {
        let result_variables = VariableSet::of(&self.groups[usage.site.group].loops.result_variables());
        !Loops::variables_of(&usage.position).without(result_variables).is_empty()
    }

    /// Whether the group's loops would still vectorize and run in parallel around this reduction.
    fn suits_reduction(&self, instruction: &Instruction, usage: &Use) -> bool {
        let group = &self.groups[usage.site.group];
        let extents = hlo_indexing::reduced_extents(self.computation, instruction).unwrap_or_default();
        let length: usize = extents.iter().product();
        if group.loops.variable_count() + extents.iter().filter(|&&extent| extent > 1).count() > MAX_GROUP_VARIABLES {
            return false;
        }
        let result_variables = group.loops.result_variables();
        let (rows, elements) =
            (self.trips(usage), result_variables.iter().map(|v| v.extent as usize).product::<usize>());
        if length <= SHORT_REDUCTION || rows.saturating_mul(length).max(elements) < NEGLIGIBLE_TRIPS {
            return true;
        }
        if group.role == Role::Root {
            return false;
        }
        let is_row = is_row_reduction(self.computation, instruction);
        if self.is_inside_reduction(usage) {
            // Each task would repeat a reduction that is the same all over the result.
            let read = Loops::variables_of(&usage.position);
            let varies = result_variables.first().is_some_and(|&outermost| read.contains(outermost));
            return is_row
                && varies
                && self.options.target.vectorizes_nested_reductions
                && elements >= MIN_PARALLEL_ROWS * MIN_PARALLEL_ROWS;
        }
        rows == elements || (is_row && (rows >= MIN_PARALLEL_ROWS || elements < MIN_PARALLEL_ELEMENTS))
    }
}

fn is_splat(instruction: &Instruction) -> bool {
    matches!(&instruction.op, Op::Broadcast { dimensions } if dimensions.is_empty())
}

/// Whether `instruction` reduces the dimension that is contiguous in memory.
fn is_row_reduction(computation: &Computation, instruction: &Instruction) -> bool {
    let Op::Reduce { dimensions, .. } = &instruction.op else { return false };
    let dims = computation[instruction.operands[0]].array().dims();
    dims.iter().rposition(|&size| size > 1).is_none_or(|innermost| dimensions.contains(&innermost))
}
