//! Emits planned steps, with their loops and branches, inside one generated function.

use backend::lower::Part;
use buffer_plan::{Placement, Region, Step, StepKind, ValueId};
use cpu_runtime::program::{Allocation, Slice};
use kernel_ir::{Binary, Builder, Pointer, Scalar, Type, Value};

use crate::kernels::Kernels;
use crate::levels::{ASSUMED_TRIPS, Cost};
use crate::lower::Work;
use crate::primitives::ProductCalls;

/// A loop that may do more than this, in vector instructions, polls the stop flag. That is some tens of
/// milliseconds of work at most. A shorter loop is spared, since polling can double the time of a very small body.
const MAX_UNINTERRUPTED_COST: f64 = 1e8;

pub(crate) const STOP_FLAG: Slice = Slice { allocation: Allocation::StopFlag, offset_bytes: 0, size_bytes: 1 };

pub(crate) fn cost(steps: &[Step<Work>], kernels: &Kernels) -> Cost {
    let mut total = Cost { work: 0.0, o0_penalty: 0.0 };
    for step in steps {
        let (parts, trips): (Vec<Cost>, _) = match &step.kind {
            StepKind::Operation(Work::Kernels(launches)) => {
                (launches.iter().map(|launch| Cost::of(kernels.plan(launch.kernel))).collect(), 1.0)
            }
            StepKind::Operation(Work::Gemm(gemm)) => (vec![ProductCalls::cost(gemm)], 1.0),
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
        StepKind::Operation(Work::Gemm(gemm)) => Some(ProductCalls::cost(gemm).work),
        StepKind::Loop { trips, .. } => {
            Some((*trips)? as f64 * inner_cost).filter(|&cost| cost <= MAX_UNINTERRUPTED_COST)
        }
        _ => Some(inner_cost),
    }
}

/// Whether a step is or contains a loop that must poll the stop flag.
pub(crate) fn polls(step: &Step<Work>, kernels: &Kernels) -> bool {
    bounded_cost(step, kernels).is_none()
}

pub(crate) struct Inliner<'a> {
    pub(crate) builder: &'a Builder,
    pub(crate) kernels: &'a Kernels,
    pub(crate) placement: &'a Placement,
    /// Tells where the function has a value.
    pub(crate) locate: &'a dyn Fn(ValueId) -> Pointer,
    /// This must be present if a step [polls].
    pub(crate) stop_flag: Option<Pointer>,
    /// The memory in which products pack their operands. It must be present if there are any.
    pub(crate) packing: Option<Pointer>,
}

impl<'a> Inliner<'a> {
    fn pointer(&self, value: ValueId) -> Pointer {
        (self.locate)(value)
    }

    fn pointer_to_part(&self, part: &Part) -> Pointer {
        let whole = self.pointer(part.value);
        Pointer { offset_bytes: whole.offset_bytes + part.offset_bytes, ..whole }
    }

    /// Whether the loop `step` goes on, given the answer of its own condition.
    pub(crate) fn unless_stopped(&self, step: &Step<Work>, answer: Value<'a>) -> Value<'a> {
        let flag = self.stop_flag.filter(|_| polls(step, self.kernels));
        flag.map_or(answer, |flag| answer & self.builder.poll(flag).eq(0))
    }

    fn read(&self, value: ValueId, scalar: Scalar) -> Value<'a> {
        self.builder.load(Type { scalar, lanes: 1 }, self.pointer(value), self.builder.index(0), None)
    }

    fn answer(&self, condition: &Region<Work>) -> Value<'a> {
        self.steps(&condition.steps);
        self.read(condition.results[0], Scalar::I8).ne(0)
    }

    /// Emits a `while`. If it polls, it also ends when the stop flag is raised. The loops around it then poll too, so
    /// the function soon returns, and the runtime discards its outputs.
    fn repeat(&self, step: &Step<Work>, condition: &Region<Work>, body: &Region<Work>) {
        let builder = self.builder;
        // Testing at the bottom saves a branch in every iteration, at the price of a second copy of the condition.
        // That copy would double at each level if conditions held loops of their own.
        if condition.steps.iter().all(|step| step.regions().is_empty()) {
            return builder.when(self.answer(condition), || {
                builder.begin_loop(&[]);
                self.steps(&body.steps);
                builder.repeat_while(self.unless_stopped(step, self.answer(condition)), &[]);
            });
        }
        builder.begin_loop(&[]);
        let answer = self.answer(condition);
        builder.when(answer, || self.steps(&body.steps));
        builder.repeat_while(self.unless_stopped(step, answer), &[]);
    }

    pub(crate) fn steps(&self, steps: &[Step<Work>]) {
        let builder = self.builder;
        for step in steps {
            match &step.kind {
                StepKind::Operation(Work::Kernels(launches)) => {
                    for launch in launches {
                        let parts = launch.reads.iter().chain(&launch.writes);
                        let pointers: Vec<Pointer> = parts.map(|part| self.pointer_to_part(part)).collect();
                        self.kernels.emit(builder, launch.kernel, &pointers);
                    }
                }
                StepKind::Operation(Work::Gemm(gemm)) => {
                    let calls = ProductCalls::plan(gemm, self.kernels).expect("only products that suit are inlined");
                    let arrays = [self.pointer(gemm.output), self.packing.expect("there is memory for packing")];
                    calls.emit(builder, arrays, |part| self.pointer_to_part(part));
                }
                StepKind::Operation(_) => unreachable!("only generated code is inlined"),
                StepKind::Copy { from, to } => {
                    builder.copy(self.pointer(*from), self.pointer(*to), self.placement.of(*from).size_bytes)
                }
                StepKind::Loop { condition, body, .. } => self.repeat(step, condition, body),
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
