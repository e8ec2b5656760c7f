//! Compiles a small loop, or a sequence of small steps, into one native function. Dispatching each step as a thunk
//! would take longer than the step's own work.

use backend::lower::{Part, slice_of};
use buffer_plan::{Placement, Region, SMALL_VALUE_BYTES, Step, StepKind, ValueId};
use cpu_runtime::program::{Allocation, KernelCall, Slice};
use indexmap::IndexMap;
use kernel_ir::{Binary, Builder, Memory, Pointer, Scalar, Type, Value};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::kernels::Kernels;
use crate::levels::{ASSUMED_TRIPS, Cost};
use crate::lower::{Launch, Work};

/// The most formula nodes in a native loop and, below, in a sequence of steps. LLVM's compile time grows faster than a
/// function's size, and one function is compiled on only one core.
const MAX_LOOP_SIZE: usize = 2500;
const MAX_RUN_SIZE: usize = 200;
/// A kernel that runs more vector instructions than this stays a thunk, because its dispatch is negligible.
const MAX_RUN_STEP_COST: f64 = 500.0;
/// A larger copy is left to the runtime, which may do it in parallel.
const MAX_COPY_BYTES: usize = 1 << 16;
/// A loop that may do more than this, in vector instructions, polls the stop flag. That is some tens of
/// milliseconds of work at most. A shorter loop is spared, since polling can double the time of a very small body.
const MAX_UNINTERRUPTED_COST: f64 = 1e8;

const STOP_FLAG: Slice = Slice { allocation: Allocation::StopFlag, offset_bytes: 0, size_bytes: 1 };

/// Returns how many of the first `steps` should become one function, or zero if the first should stay a thunk.
pub(crate) fn leading_run(steps: &[Step<Work>], placement: &Placement, kernels: &Kernels) -> usize {
    if let StepKind::Loop { .. } = steps[0].kind {
        return usize::from(size(&steps[0], placement, kernels).is_some_and(|size| size <= MAX_LOOP_SIZE));
    }
    // A formula that is launched from several places stays a function of its own, so that it is compiled only once.
    let is_small_and_unique = |launch: &Launch| {
        kernels.launch_count(launch.kernel) == 1 && kernels.plan(launch.kernel).cost <= MAX_RUN_STEP_COST
    };
    let (mut total, mut launch_count) = (0, 0);
    let joins = |step: &&Step<Work>| {
        let launches = match &step.kind {
            StepKind::Operation(Work::Kernels(launches)) if launches.iter().all(is_small_and_unique) => launches.len(),
            StepKind::Copy { from, .. } if placement.of(*from).size_bytes <= SMALL_VALUE_BYTES => 0,
            _ => return false,
        };
        total += size(step, placement, kernels).unwrap_or(MAX_RUN_SIZE + 1);
        launch_count += if total <= MAX_RUN_SIZE { launches } else { 0 };
        total <= MAX_RUN_SIZE
    };
    let length = steps.iter().take_while(joins).count();
    if length > 1 && launch_count > 0 { length } else { 0 }
}

/// Counts the formula nodes in a step. Returns `None` if some part needs the runtime or several threads.
fn size(step: &Step<Work>, placement: &Placement, kernels: &Kernels) -> Option<usize> {
    match &step.kind {
        StepKind::Operation(Work::Kernels(launches)) => launches
            .iter()
            .map(|launch| {
                (!kernels.plan(launch.kernel).is_parallel()).then(|| kernels.formula(launch.kernel).nodes.len())
            })
            .sum(),
        StepKind::Operation(_) => None,
        StepKind::Copy { from, .. } => (placement.of(*from).size_bytes <= MAX_COPY_BYTES).then_some(1),
        _ => step.regions().iter().flat_map(|region| &region.steps).map(|inner| size(inner, placement, kernels)).sum(),
    }
}

fn cost(steps: &[Step<Work>], kernels: &Kernels) -> Cost {
    let mut total = Cost { work: 0.0, o0_penalty: 0.0 };
    for step in steps {
        let (parts, trips): (Vec<Cost>, _) = match &step.kind {
            StepKind::Operation(Work::Kernels(launches)) => {
                (launches.iter().map(|launch| Cost::of(kernels.plan(launch.kernel))).collect(), 1.0)
            }
            kind => {
                let trips = if let StepKind::Loop { .. } = kind { ASSUMED_TRIPS } else { 1.0 };
                (step.regions().iter().map(|region| cost(&region.steps, kernels)).collect(), trips)
            }
        };
        for part in parts {
            total.work += part.work;
            total.o0_penalty += part.o0_penalty * trips;
        }
    }
    total
}

/// The most work that a step can do, in vector instructions. It is `None` if the step is or contains a loop that must
/// poll the stop flag, because its trips are unknown or add up to too much.
fn bounded_cost(step: &Step<Work>, kernels: &Kernels) -> Option<f64> {
    let inner = step.regions().into_iter().flat_map(|region| &region.steps);
    let inner_cost = 1.0 + inner.map(|inner| bounded_cost(inner, kernels)).sum::<Option<f64>>()?;
    match &step.kind {
        StepKind::Operation(Work::Kernels(launches)) => {
            Some(launches.iter().map(|launch| kernels.plan(launch.kernel).cost).sum())
        }
        StepKind::Loop { trips, .. } => {
            Some((*trips)? as f64 * inner_cost).filter(|&cost| cost <= MAX_UNINTERRUPTED_COST)
        }
        _ => Some(inner_cost),
    }
}

pub(crate) fn compile(steps: &[Step<Work>], placement: &Placement, kernels: &mut Kernels) -> KernelCall {
    let mut touched = Touched { placement, allocations: IndexMap::default() };
    touched.add(steps);
    if steps.iter().any(|step| bounded_cost(step, kernels).is_none()) {
        touched.allocations.insert(STOP_FLAG.allocation, (STOP_FLAG.size_bytes, false));
    }
    touched.allocations.sort_by_key(|_, (_, is_written)| *is_written);
    let builder = kernels.builder();
    let mut inliner = Inliner { builder: &builder, kernels, placement, touched: &touched, locals: None };
    match steps {
        [only @ Step { kind: StepKind::Loop { .. }, .. }] => inliner.loop_over_locals(only),
        _ => inliner.steps(steps),
    }
    let slices = |written: bool| {
        let chosen = touched.allocations.iter().filter(|(_, (_, is_written))| *is_written == written);
        chosen.map(|(&allocation, &(size_bytes, _))| Slice { allocation, offset_bytes: 0, size_bytes }).collect()
    };
    KernelCall::new(kernels.add_function(builder.finish(), cost(steps, kernels)), slices(false), slices(true))
}

/// The arguments of a function: each allocation, with how far into it the function reaches and whether it writes.
struct Touched<'p> {
    placement: &'p Placement,
    allocations: IndexMap<Allocation, (usize, bool), FxBuildHasher>,
}

impl Touched<'_> {
    fn add(&mut self, steps: &[Step<Work>]) {
        for step in steps {
            for (value, is_written) in
                step.reads().iter().map(|&value| (value, false)).chain(step.written().map(|value| (value, true)))
            {
                let slice = slice_of(self.placement, value);
                let known = self.allocations.entry(slice.allocation).or_default();
                *known = (known.0.max(slice.offset_bytes + slice.size_bytes), known.1 || is_written);
            }
            step.regions().into_iter().for_each(|region| self.add(&region.steps));
        }
    }

    fn pointer(&self, slice: Slice) -> Pointer {
        let argument = self.allocations.get_index_of(&slice.allocation).expect("every allocation was listed");
        Pointer { memory: Memory::Argument(argument), offset_bytes: slice.offset_bytes }
    }
}

struct Inliner<'a> {
    builder: &'a Builder,
    kernels: &'a Kernels,
    placement: &'a Placement,
    touched: &'a Touched<'a>,
    /// Inside a loop, the local variable that replaces the memory of each small value.
    locals: Option<FxHashMap<Slice, Pointer>>,
}

impl<'a> Inliner<'a> {
    /// Emits a loop that keeps its small values in registers. Those values are loaded before the loop and stored after
    /// it.
    fn loop_over_locals(&mut self, step: &Step<Work>) {
        self.locals = Some(FxHashMap::default());
        let mut moves = |values: &mut dyn Iterator<Item = ValueId>| -> Vec<(Pointer, Pointer, usize)> {
            let small = values
                .map(|value| (value, slice_of(self.placement, value)))
                .filter(|(_, slice)| slice.size_bytes <= SMALL_VALUE_BYTES);
            let small: Vec<_> = small.collect();
            small
                .into_iter()
                .map(|(value, slice)| (self.touched.pointer(slice), self.pointer(value), slice.size_bytes))
                .collect()
        };
        let (constant, carried) = (moves(&mut step.reads().iter().copied()), moves(&mut step.written()));
        constant
            .iter()
            .chain(&carried)
            .for_each(|&(memory, local, size_bytes)| self.builder.copy(memory, local, size_bytes));
        self.steps(std::slice::from_ref(step));
        carried.iter().for_each(|&(memory, local, size_bytes)| self.builder.copy(local, memory, size_bytes));
    }

    fn pointer(&mut self, value: ValueId) -> Pointer {
        let slice = slice_of(self.placement, value);
        match &mut self.locals {
            Some(locals) if slice.size_bytes <= SMALL_VALUE_BYTES => {
                *locals.entry(slice).or_insert_with(|| self.builder.local(slice.size_bytes))
            }
            _ => self.touched.pointer(slice),
        }
    }

    fn read(&mut self, value: ValueId, scalar: Scalar) -> Value<'a> {
        self.builder.load(Type { scalar, lanes: 1 }, self.pointer(value), self.builder.index(0), None)
    }

    fn answer(&mut self, condition: &Region<Work>) -> Value<'a> {
        self.steps(&condition.steps);
        self.read(condition.results[0], Scalar::I8).ne(0)
    }

    /// Emits a `while`. If it `polls`, it also ends when the stop flag is raised. The loops around it then poll too, so
    /// the function soon returns, and the runtime discards its outputs.
    fn repeat(&mut self, condition: &Region<Work>, body: &Region<Work>, polls: bool) {
        let (builder, flag) = (self.builder, polls.then(|| self.touched.pointer(STOP_FLAG)));
        let unless_stopped = |answer: Value<'a>| flag.map_or(answer, |flag| answer & builder.poll(flag).eq(0));
        // Testing at the bottom saves a branch in every iteration, at the price of a second copy of the condition.
        // That copy would double at each level if conditions held loops of their own.
        if condition.steps.iter().all(|step| step.regions().is_empty()) {
            return builder.when(self.answer(condition), || {
                builder.begin_loop(&[]);
                self.steps(&body.steps);
                builder.repeat_while(unless_stopped(self.answer(condition)), &[]);
            });
        }
        builder.begin_loop(&[]);
        let answer = self.answer(condition);
        builder.when(answer, || self.steps(&body.steps));
        builder.repeat_while(unless_stopped(answer), &[]);
    }

    fn steps(&mut self, steps: &[Step<Work>]) {
        let builder = self.builder;
        for step in steps {
            match &step.kind {
                StepKind::Operation(Work::Kernels(launches)) => {
                    for launch in launches {
                        let pointer = |part: &Part| {
                            let whole = self.pointer(part.value);
                            Pointer { offset_bytes: whole.offset_bytes + part.offset_bytes, ..whole }
                        };
                        let pointers: Vec<Pointer> = launch.reads.iter().chain(&launch.writes).map(pointer).collect();
                        self.kernels.emit(builder, launch.kernel, &pointers);
                    }
                }
                StepKind::Operation(_) => unreachable!("only generated code is inlined"),
                StepKind::Copy { from, to } => {
                    builder.copy(self.pointer(*from), self.pointer(*to), self.placement.of(*from).size_bytes)
                }
                StepKind::Loop { condition, body, .. } => {
                    self.repeat(condition, body, bounded_cost(step, self.kernels).is_none())
                }
                StepKind::Conditional { selector, branches } => {
                    let taken =
                        self.read(*selector, Scalar::I32).binary(Binary::MinUnsigned, branches.len() as i64 - 1);
                    for (number, branch) in branches.iter().enumerate() {
                        builder.when(taken.eq(number as i64), || self.steps(&branch.steps));
                    }
                }
            }
        }
    }
}
