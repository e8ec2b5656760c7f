//! Compiles a small loop, or a sequence of small steps, into one native function. Dispatching each step as a thunk
//! would take longer than the step's own work.

use std::cell::RefCell;

use backend::lower::slice_of;
use buffer_plan::{Placement, SMALL_VALUE_BYTES, Step, StepKind, ValueId};
use cpu_runtime::program::{Allocation, KernelCall, Slice};
use indexmap::IndexMap;
use kernel_ir::{Memory, Pointer};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::inliner::{Inliner, STOP_FLAG, cost, polls};
use crate::kernels::Kernels;
use crate::lower::{Launch, Work};

/// The most formula nodes in a native loop and, below, in a sequence of steps. LLVM's compile time grows faster than a
/// function's size, and one function is compiled on only one core.
const MAX_LOOP_SIZE: usize = 2500;
const MAX_RUN_SIZE: usize = 200;
/// A kernel that runs more vector instructions than this stays a thunk, because its dispatch is negligible.
const MAX_RUN_STEP_COST: f64 = 500.0;
/// A larger copy is left to the runtime, which may do it in parallel.
const MAX_COPY_BYTES: usize = 1 << 16;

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

pub(crate) fn compile(steps: &[Step<Work>], placement: &Placement, kernels: &mut Kernels) -> KernelCall {
    let mut touched = Touched { placement, allocations: IndexMap::default() };
    touched.add(steps);
    let stop_flag = steps.iter().any(|step| polls(step, kernels)).then_some(STOP_FLAG);
    touched.allocations.extend(stop_flag.map(|flag| (flag.allocation, (flag.size_bytes, false))));
    touched.allocations.sort_by_key(|_, (_, is_written)| *is_written);

    // A loop keeps its small values in registers. Those are loaded before the loop and stored after it.
    let (builder, locals) = (kernels.builder(), RefCell::new(FxHashMap::default()));
    let is_loop = matches!(steps, [Step { kind: StepKind::Loop { .. }, .. }]);
    let is_local = |value: &ValueId| is_loop && placement.of(*value).size_bytes <= SMALL_VALUE_BYTES;
    let locate = |value: ValueId| match slice_of(placement, value) {
        slice if is_local(&value) => {
            *locals.borrow_mut().entry(slice).or_insert_with(|| builder.local(slice.size_bytes))
        }
        slice => touched.pointer(slice),
    };
    let places = |value| (touched.pointer(slice_of(placement, value)), locate(value), placement.of(value).size_bytes);
    for (memory, local, size_bytes) in
        steps[0].reads().iter().copied().chain(steps[0].written()).filter(is_local).map(places)
    {
        builder.copy(memory, local, size_bytes);
    }
    let stop_flag = stop_flag.map(|flag| touched.pointer(flag));
    Inliner { builder: &builder, kernels, placement, locate: &locate, stop_flag, packing: None }.steps(steps);
    for (memory, local, size_bytes) in steps[0].written().filter(is_local).map(places) {
        builder.copy(local, memory, size_bytes);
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
