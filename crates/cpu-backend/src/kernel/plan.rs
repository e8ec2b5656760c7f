//! Chooses which loops of a formula are vectorized, and which are divided among threads.
//!
//! # Vectorization
//!
//! A formula has one nest of loops over its result, and one more for each reduction. In each nest at most one loop is
//! vectorized, so that its iterations become the lanes of a vector. The cost model prices each candidate by the
//! instructions that the kernel would run, and the cheapest wins. A contiguous load is cheap, a short stride needs a
//! shuffle, and any other stride needs a gather.
//!
//! For example, `y[i] = Σ_k x[i, k]` can vectorize `k`, with contiguous loads and a sum across the lanes at the end of
//! each row. Or it can vectorize `i`, which needs a gather but no sum across lanes. Long rows make the first cheaper.
//! In `y[j] = Σ_k x[k, j]`, vectorizing `j` has neither cost, and each lane keeps the sum of its own column.
//!
//! # Threads
//!
//! If the kernel is expensive enough, its outermost loops are flattened into a range of *work items*, which the runtime
//! divides among threads. A reduction's own loops are never divided, so no result depends on the number of threads.

use cpu_runtime::program::EPILOGUE_COLUMN_MULTIPLE;
use hlo_indexing::{Index, Variable, VariableSet, op_cost};
use hlo_ir::{BinaryOp, ElementType, Op};
use kernel_ir::formula::{Combiner, Expression, Formula, Node, NodeId, Reduction, Store};

use super::memory::{MAX_SHUFFLED_STRIDE, repeats_along};
use super::short_rows::{self, RowBlock};
use super::staging::{self, Staged};
use super::{Calling, Vectors, interior, word_halves};

/// Candidates are priced for this many lanes on every target, so that all targets choose alike and sum in the same
/// order.
const NOMINAL_LANES: i64 = 16;
const HORIZONTAL_REDUCTION_COST: f64 = 12.0;
/// Each halving of the lanes of an `argmax` compares and selects both values and positions.
const HORIZONTAL_SELECTION_COST: f64 = 60.0;
/// Each iteration of a reduction waits for the previous one, so it costs the latency of an instruction.
const REDUCTION_STEP_COST: f64 = 3.0;
/// A load, a store and four shuffles.
const TRANSPOSED_VECTOR_COST: f64 = 5.0;
/// A kernel that runs fewer vector instructions than this stays on one thread. Sharing it would cost more than it
/// saves.
const MIN_PARALLEL_COST: f64 = 24_000.0;
const MIN_TASK_COST: f64 = 4_000.0;
/// Loops are flattened into work items until there are this many.
const ENOUGH_ITEMS: i64 = 64;
/// Processing two vectors in each iteration doubles the code, so only kernels with this much work do so.
const MIN_INTERLEAVED_STEP_COST: usize = 40;
const MIN_INTERLEAVED_CHAIN_ELEMENTS: i64 = 1 << 20;
const MIN_INTERLEAVED_ELEMENTS: i64 = 1 << 21;
/// Masking every iteration makes a softmax a third slower without mask registers.
const MIN_PEELED_EXTENT: i64 = 128;
const MIN_PEELED_TRIPS: f64 = 400_000.0;
/// A second version of a loop doubles its compile time, which a shorter kernel would not repay.
const MIN_VERSIONED_COST: f64 = 20_000.0;
/// A kernel this small uses vectors of exactly its length instead of masks. The CPU can then forward its stores to the
/// next kernel's loads.
const TINY_ELEMENTS: i64 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct VectorLoop {
    pub(super) variable: Variable,
    pub(super) lanes: u32,
}

#[derive(Debug)]
pub(crate) struct LoopPlan {
    pub(super) calling: Calling,
    pub(super) vector: Option<VectorLoop>,
    /// The vectorized loop of each reduction. A reduction inside a vectorized loop has none, since it has a total in
    /// each lane of that loop.
    pub(super) reduction_vectors: Vec<Option<VectorLoop>>,
    pub(super) staged: Vec<Staged>,
    pub(super) row_blocks: Vec<RowBlock>,
    /// The loops of reductions whose lanes are in the order of [`word_halves::split`].
    pub(super) split_loops: VariableSet,
    /// The vectorized loops whose partial last iteration is emitted separately.
    pub(super) peeled_loops: VariableSet,
    /// Whether the kernel sums products with fields that it shifts out of words.
    pub(super) unpacks_fields: bool,
    /// The [conditions](interior) under which the innermost loop has a version without tests.
    pub(super) interior_tests: Vec<NodeId>,
    /// How many of the outermost loops are flattened into work items.
    pub(super) parallel_loops: usize,
    pub(crate) items: u64,
    /// The smallest number of work items that is worth a task.
    pub(crate) grain: u64,
    /// The estimated number of vector instructions that the whole kernel runs.
    pub(crate) cost: f64,
    /// The estimated number of iterations of the kernel's innermost loops.
    pub(crate) steps: f64,
}

impl LoopPlan {
    pub(crate) fn new(formula: &Formula, calling: Calling, vectors: Vectors) -> Self {
        let model = CostModel::new(formula, if let Calling::InParallelLoop { trips } = calling { trips } else { 1 });
        let colliding = formula.accumulation.as_ref().map(|how| how.colliding).unwrap_or_default();
        let candidates = formula.variables.iter().rev().filter(|variable| !colliding.contains(**variable));
        let choice = match calling {
            Calling::Epilogue => formula.variables.last().copied(),
            Calling::EpilogueByColumns => formula.variables.first().copied(),
            Calling::Items | Calling::InParallelLoop { .. } => {
                cheapest(candidates.copied(), |choice| model.cost(&model.with_reductions(choice), |_| true))
            }
        };
        let mut choices = model.with_reductions(choice);
        let is_epilogue = matches!(calling, Calling::Epilogue | Calling::EpilogueByColumns);
        if is_epilogue {
            choices.row_blocks.clear();
        }
        let most_lanes = if is_epilogue { EPILOGUE_COLUMN_MULTIPLE as u32 } else { u32::MAX };
        // The columns of transposed short rows are independent of each other, which already hides latency. So such a
        // loop is only one register wide.
        let lanes = |variable| match choices.row_blocks.is_empty() {
            // A pass down the rows takes whole cache lines.
            true if calling == Calling::EpilogueByColumns => {
                fitted(variable, model.register_lanes(variable, vectors).0, 4).min(most_lanes)
            }
            true => model.result_lanes(variable, vectors).min(most_lanes),
            false => model.register_lanes(variable, vectors).0,
        };
        let vector = choice.map(|variable| VectorLoop { variable, lanes: lanes(variable) });
        let own_loop = |variable| VectorLoop { variable, lanes: model.reduction_lanes(variable, vectors) };
        let reduction_vectors: Vec<_> = choices.of_reductions.iter().map(|choice| choice.map(own_loop)).collect();
        let cost = model.cost(&choices, |_| true);
        let staged = staging::find(formula, vector, &reduction_vectors);
        // A staged value is read back in its natural order, so the lanes of its loop must not be permuted.
        let stages = |variable| staged.iter().any(|staged| formula[staged.source].variables.contains(variable));
        let split_loop = |(at, reduction): (usize, &Reduction)| {
            let (lanes, reduced) = match reduction_vectors[at] {
                Some(own) => (own, own.variable),
                None => {
                    (vector.filter(|outer| model.places[at].contains(outer.variable))?, *reduction.variables.last()?)
                }
            };
            // Reductions that share a loop also share what they load in it.
            let sharers = formula.reductions.iter().zip(&reduction_vectors).zip(&model.places);
            let agree = sharers
                .filter(|((other, _), _)| other.variables.contains(&reduced))
                .all(|((_, own), place)| *own == reduction_vectors[at] && *place == model.places[at]);
            (agree && !stages(reduced) && word_halves::suit(formula, lanes, reduced, vectors)).then_some(reduced)
        };
        let split_loops: Vec<_> = formula.reductions.iter().enumerate().filter_map(split_loop).collect();
        // Only the passes over rows are peeled. Any other loop has too much inside it, or is limited by memory.
        let of_reductions = reduction_vectors.iter().flatten();
        let loops = of_reductions.clone().chain(vector.iter().filter(|_| !staged.is_empty()));
        let peeled: Vec<_> = loops.map(|own| own.variable).filter(|&own| model.is_peeled(own, vectors)).collect();
        let mut plan = Self {
            peeled_loops: VariableSet::of(&peeled),
            interior_tests: match vectors.interleaves
                && cost >= MIN_VERSIONED_COST
                && choice == formula.variables.last().copied()
            {
                true => interior::tests(formula),
                false => Vec::new(),
            },
            unpacks_fields: formula.nodes.iter().any(|node| is_field_as_float(formula, node)),
            calling,
            vector,
            reduction_vectors,
            staged,
            split_loops: VariableSet::of(&split_loops),
            parallel_loops: 0,
            items: 1,
            grain: 1,
            cost,
            steps: model.steps(&choices),
            row_blocks: choices.row_blocks,
        };
        if calling == Calling::Epilogue {
            plan.parallel_loops = formula.variables.len() - 1;
        } else if calling == Calling::Items && cost >= MIN_PARALLEL_COST {
            plan.choose_parallel_loops(formula, colliding);
        }
        plan
    }

    pub(crate) fn is_parallel(&self) -> bool {
        self.parallel_loops > 0
    }

    pub(super) fn lanes_of(&self, variable: Variable) -> u32 {
        self.vector.filter(|vector| vector.variable == variable).map_or(1, |vector| vector.lanes)
    }

    pub(super) fn steps_of(&self, variable: Variable) -> i64 {
        (variable.extent as u64).div_ceil(self.lanes_of(variable).into()) as i64
    }

    /// Flattens outer loops into work items, until there are enough items or the next loop cannot be divided.
    fn choose_parallel_loops(&mut self, formula: &Formula, colliding: VariableSet) {
        let mut items = 1;
        for (depth, &variable) in formula.variables.iter().enumerate() {
            // Flattening this loop too would repeat a store or a reduction that belongs outside it.
            let outer = VariableSet::of(&formula.variables[..depth]);
            let is_outside = |variables: VariableSet| variables.without(outer).is_empty();
            let is_repeated =
                |node: &Node| matches!(node.expression, Expression::Reduced { .. }) && is_outside(node.variables);
            let would_repeat = formula.stores.iter().any(|store| is_outside(store.index.variables()))
                || (depth > 0 && formula.nodes.iter().any(is_repeated));
            // Along a colliding variable, two threads could write the same element of a scatter's result.
            if items >= ENOUGH_ITEMS || colliding.contains(variable) || would_repeat {
                break;
            }
            items *= self.steps_of(variable);
            self.parallel_loops = if items > 1 { depth + 1 } else { 0 };
            // Short rows are transposed once for all the loops inside the vector loop, so those loops stay in one work
            // item.
            if self.lanes_of(variable) > 1 && !self.row_blocks.is_empty() {
                break;
            }
        }
        self.items = items as u64;
        self.grain = ((MIN_TASK_COST * items as f64 / self.cost).ceil() as u64).clamp(1, (self.items / 2).max(1));
    }
}

fn is_field_as_float(formula: &Formula, node: &Node) -> bool {
    let Expression::Apply { op: Op::Convert, operands } = &node.expression else { return false };
    let Expression::Apply { op: Op::Binary(op), .. } = &formula[operands[0]].expression else { return false };
    node.element_type.is_float() && matches!(op, BinaryOp::ShiftRightArithmetic | BinaryOp::ShiftRightLogical)
}

/// The cheapest loop to vectorize, or `None` if scalar code is cheaper. A tie goes to the earliest candidate.
fn cheapest(candidates: impl Iterator<Item = Variable>, cost: impl Fn(Option<Variable>) -> f64) -> Option<Variable> {
    let priced = candidates.map(Some).chain([None]).map(|choice| (choice, cost(choice)));
    priced.min_by(|a, b| a.1.total_cmp(&b.1)).and_then(|(choice, _)| choice)
}

/// The vectorized variable, if any, of the result's loops and of each reduction's loops.
struct Choices {
    of_result: Option<Variable>,
    of_reductions: Vec<Option<Variable>>,
    row_blocks: Vec<RowBlock>,
}

struct CostModel<'f> {
    formula: &'f Formula,
    /// How often the kernel is known to run, which can make longer code worthwhile.
    repeats: u64,
    /// How often the body of each variable's loop runs, without vectors.
    trips: [f64; VariableSet::CAPACITY],
    /// For each reduction, the outer variables that its result depends on.
    places: Vec<VariableSet>,
    /// The best vector loop for each reduction, if it is free to have its own.
    preferred: Vec<Option<Variable>>,
}

impl<'f> CostModel<'f> {
    fn new(formula: &'f Formula, repeats: u64) -> Self {
        let count = formula.reductions.len();
        let mut model = Self {
            formula,
            repeats,
            trips: [1.0; _],
            places: vec![VariableSet::default(); count],
            preferred: Vec::new(),
        };
        model.nest(VariableSet::default(), &formula.variables);
        for node in formula.nodes.iter().rev() {
            if let Expression::Reduced { reduction, .. } = node.expression {
                model.places[reduction] = node.variables;
                model.nest(node.variables, &formula.reductions[reduction].variables);
            }
        }
        model.preferred = (0..count).map(|reduction| model.preference(reduction)).collect();
        model
    }

    fn nest(&mut self, place: VariableSet, variables: &[Variable]) {
        let mut trips = self.trips_of(place);
        for variable in variables {
            trips *= variable.extent as f64;
            self.trips[usize::from(variable.id)] = trips;
        }
    }

    fn trips_of(&self, variables: VariableSet) -> f64 {
        variables.ids().map(|id| self.trips[id]).fold(1.0, f64::max)
    }

    fn preference(&self, reduction: usize) -> Option<Variable> {
        let own = &self.formula.reductions[reduction];
        let candidates = own.variables.iter().rev().filter(|_| !matches!(own.combiner, Combiner::Ordered(_)));
        cheapest(candidates.copied(), |choice| {
            let of_reductions = (0..self.places.len()).map(|other| choice.filter(|_| other == reduction)).collect();
            self.cost(&Choices { of_result: None, of_reductions, row_blocks: Vec::new() }, |variables| {
                variables.intersects(VariableSet::of(&own.variables))
            })
        })
    }

    /// Completes a choice for the result's loops. Each reduction gets its preferred loop, unless it lies inside a loop
    /// that is already vectorized. The list is walked backwards, because an outer reduction follows those inside it.
    fn with_reductions(&self, of_result: Option<Variable>) -> Choices {
        let (mut in_lanes, mut of_reductions) = (VariableSet::of(of_result.as_slice()), self.preferred.clone());
        for (choice, place) in of_reductions.iter_mut().zip(&self.places).rev() {
            *choice = choice.filter(|_| !place.intersects(in_lanes));
            in_lanes = in_lanes | VariableSet::of(choice.as_slice());
        }
        let row_blocks = of_result.map(|vector| short_rows::find(self.formula, vector)).unwrap_or_default();
        Choices { of_result, of_reductions, row_blocks }
    }

    /// The total cost of the nodes, stores and reductions whose sets of variables satisfy `counted`.
    fn cost(&self, choices: &Choices, counted: impl Fn(VariableSet) -> bool) -> f64 {
        let price = |variables: VariableSet, unit: &dyn Fn(Option<Variable>) -> f64| {
            let (trips, along) = self.vector_trips(choices, variables);
            if counted(variables) { trips * unit(along) } else { 0.0 }
        };
        let per_lane = |along: Option<Variable>| along.map_or(1, |variable| variable.extent.min(NOMINAL_LANES)) as f64;
        let is_in_block = |argument: usize, index: &Index| {
            let holds = |block: &RowBlock| block.column(self.formula, choices.of_result?, argument, index);
            choices.row_blocks.iter().find_map(holds).is_some()
        };
        let stride = |index: &Index, along: Option<Variable>| along.map(|variable| index.stride_along(variable));
        let access = |argument: usize, index: &Index, along: Option<Variable>| match stride(index, along) {
            None => 1.0,
            Some(_) if is_in_block(argument, index) => 1.0,
            Some(Some(stride)) if stride.abs() <= MAX_SHUFFLED_STRIDE => 2.0 * stride.abs() as f64,
            Some(_)
                if along.is_some_and(|variable| {
                    repeats_along(index, variable).is_some_and(|repeats| NOMINAL_LANES % repeats == 0)
                }) =>
            {
                2.0
            }
            Some(_) => 2.0 * per_lane(along),
        };
        let of_node = |node: &Node| {
            price(node.variables, &|along| match &node.expression {
                Expression::Load { argument, index } => access(*argument, index, along),
                Expression::Apply { op: Op::Binary(BinaryOp::Remainder), .. } => 6.0 * per_lane(along),
                Expression::Apply { op, .. } => op_cost(op) as f64,
                _ => 1.0,
            })
        };
        let of_reduction = |(at, reduction): (usize, &Reduction)| {
            let steps = price(self.places[at] | VariableSet::of(&reduction.variables), &|_| REDUCTION_STEP_COST);
            let is_selecting = matches!(reduction.combiner, Combiner::Selecting(_));
            let horizontal = if is_selecting { HORIZONTAL_SELECTION_COST } else { HORIZONTAL_REDUCTION_COST };
            steps + choices.of_reductions[at].map_or(0.0, |_| self.trips_of(self.places[at]) * horizontal)
        };
        let of_store =
            |store: &Store| price(store.index.variables(), &|along| access(store.argument, &store.index, along));
        let of_block = |block: &RowBlock| {
            price(VariableSet::of(choices.of_result.as_slice()), &|_| TRANSPOSED_VECTOR_COST * block.row_length as f64)
        };
        let Formula { nodes, stores, reductions, .. } = self.formula;
        let of_values = nodes.iter().map(of_node).chain(stores.iter().map(of_store));
        of_values
            .chain(reductions.iter().enumerate().map(of_reduction))
            .chain(choices.row_blocks.iter().map(of_block))
            .sum()
    }

    fn steps(&self, choices: &Choices) -> f64 {
        let of_reductions = self
            .formula
            .reductions
            .iter()
            .zip(&self.places)
            .map(|(reduction, &place)| place | VariableSet::of(&reduction.variables));
        let nests = of_reductions.chain([VariableSet::of(&self.formula.variables)]);
        nests.map(|variables| self.vector_trips(choices, variables).0).sum()
    }

    /// How often work that depends on `variables` runs after vectorization, and which of them is vectorized.
    fn vector_trips(&self, choices: &Choices, variables: VariableSet) -> (f64, Option<Variable>) {
        let mut chosen = choices.of_result.iter().chain(choices.of_reductions.iter().flatten()).copied();
        let along = chosen.find(|&variable| variables.contains(variable));
        let share = along.map_or(1.0, |v| (v.extent as u64).div_ceil(NOMINAL_LANES as u64) as f64 / v.extent as f64);
        (self.trips_of(variables) * share, along)
    }

    /// How many iterations of `variable` fit in one register, and the cost of computing one such vector.
    fn register_lanes(&self, variable: Variable, vectors: Vectors) -> (u32, usize) {
        let (mut widest, mut step_cost, mut wide_surplus) = (8, 0, 0);
        for node in self.formula.nodes.iter().filter(|node| node.variables.contains(variable)) {
            let stored_bits = 8 * node.element_type.size_bytes() as u32;
            let (bits, cost) = match &node.expression {
                Expression::Apply { op, .. } if *op != Op::Select && node.element_type.is_narrow_float() => {
                    (32, op_cost(op))
                }
                Expression::Apply { op, .. } => (stored_bits, op_cost(op)),
                Expression::Load { index, .. } if index.stride_along(variable) == Some(1) => (stored_bits, 1),
                _ => (stored_bits.max(32), 1),
            };
            (widest, step_cost) = (widest.max(bits), step_cost + cost);
            wide_surplus += if bits == 64 { 1 } else { -i32::from(node.element_type != ElementType::Pred) };
        }
        // If only a few values are 64 bits wide, they take two registers each, so that the narrower values can fill
        // theirs.
        let bits = if widest == 64 && wide_surplus < 0 { 32 } else { widest };
        (vectors.register_bits / if step_cost == 0 { 32 } else { bits }, step_cost)
    }

    /// Whether a loop runs so long that it is worth the code of a separate last iteration.
    fn is_peeled(&self, variable: Variable, vectors: Vectors) -> bool {
        let trips = self.trips[usize::from(variable.id)] * self.repeats as f64;
        let is_long = variable.extent >= MIN_PEELED_EXTENT && trips >= MIN_PEELED_TRIPS;
        vectors.interleaves && !vectors.is_portable && is_long && variable.extent % NOMINAL_LANES != 0
    }

    fn result_lanes(&self, variable: Variable, vectors: Vectors) -> u32 {
        let (lanes, step_cost) = self.register_lanes(variable, vectors);
        let elements = self.formula.variables.iter().map(|variable| variable.extent).product::<i64>();
        if variable.extent <= 4 || (variable.extent <= lanes.into() && elements <= TINY_ELEMENTS) {
            return variable.extent as u32;
        }
        // A reduction across these lanes needs several registers of totals to hide its latency.
        let has_totals = self.places.iter().any(|place| place.contains(variable));
        // A long chain of dependent arithmetic also needs a second vector, or the CPU finds nothing to run in parallel.
        let is_long_chain =
            vectors.interleaves && step_cost >= MIN_INTERLEAVED_STEP_COST && elements >= MIN_INTERLEAVED_CHAIN_ELEMENTS;
        let is_narrow = |store: &Store| {
            self.formula[store.value].element_type.size_bytes() * 8 * lanes as usize
                <= vectors.register_bits as usize / 2
        };
        let stores_half_registers =
            vectors.interleaves && elements >= MIN_INTERLEAVED_ELEMENTS && self.formula.stores.iter().all(is_narrow);
        fitted(
            variable,
            lanes,
            if has_totals { registers_for(step_cost) } else { 1 + u32::from(is_long_chain || stores_half_registers) },
        )
    }

    fn reduction_lanes(&self, variable: Variable, vectors: Vectors) -> u32 {
        let vectors =
            if vectors.is_portable { Vectors { register_bits: 32 * NOMINAL_LANES as u32, ..vectors } } else { vectors };
        let (lanes, step_cost) = self.register_lanes(variable, vectors);
        let is_long = variable.extent >= 16 * i64::from(lanes);
        // Two registers of totals are enough to add as fast as the cache delivers. But one loaded register of `bf16`
        // widens to two of `f32`, so such a sum needs four.
        let needs_four = !vectors.is_portable
            && variable.extent >= 32 * i64::from(lanes)
            && word_halves::reads_mostly_bf16(self.formula, variable, variable);
        let most = if needs_four || (self.repeats > 1 && !vectors.is_portable) { 4 } else { 1 + u32::from(is_long) };
        if self.is_peeled(variable, vectors) {
            return lanes.min(32) * 2;
        }
        fitted(variable, lanes.min(32), registers_for(step_cost).min(most))
    }
}

fn registers_for(step_cost: usize) -> u32 {
    match step_cost {
        0..=5 => 4,
        6..=12 => 2,
        _ => 1,
    }
}

/// The width of a vectorized loop: up to `registers` times `lanes`. Fewer registers are used if that avoids a partial
/// last iteration, and the width is at most the loop's extent rounded up to a power of two.
fn fitted(variable: Variable, lanes: u32, mut registers: u32) -> u32 {
    while registers > 1 && variable.extent % i64::from(lanes * registers) != 0 {
        registers /= 2;
    }
    (lanes * registers).min((variable.extent.min(1 << 16) as u32).next_power_of_two())
}
