//! Thunks in their validated form, and the loop that runs them.

use std::ptr;
use std::sync::Arc;

use executable::{Communicator, CustomCallRegistry, DeviceId, ExecuteError, ExecuteOptions, TargetMachineOptions};

use crate::LoadError;
use crate::addresses::{Access, Address, Addresses, Binder, BoundKernel, require_disjoint};
use crate::collective::CollectiveStep;
use crate::custom_call::CustomCallStep;
use crate::error::{Invalid, invalid, require};
use crate::fft::FftPlanners;
use crate::gemm::{ContractionStep, InstructionSet};
use crate::program::{Thunk, ThunkKind};
use crate::scratch::ScratchSize;
use crate::sort::{SortStep, TopKStep};
use crate::team::{Pointer, Team};

/// Bounds the recursion over loops and conditionals.
const MAX_NESTING: usize = 512;

/// Copies are divided in units that keep each piece aligned like the whole.
const COPY_UNIT_BYTES: usize = 4096;
const COPY_GRAIN_UNITS: usize = 16;

/// A routine of the runtime, bound to its slices.
pub(crate) trait Routine: Send + Sync {
    fn scratch_size(&self) -> ScratchSize;

    /// # Safety
    /// `addresses` is the resolved table of this routine's program, and the team has the scratch that it asked for.
    unsafe fn run(&self, addresses: Addresses<'_>, team: &mut Team<'_>);
}

pub(crate) enum Step {
    SerialKernel { kernel: BoundKernel, items: usize },
    ParallelKernel { kernel: BoundKernel, items: usize, grain: usize },
    Copy { from: Address, to: Address, size_bytes: usize },
    Routine(Box<dyn Routine>),
    CustomCall(Box<CustomCallStep>),
    Collective(Box<CollectiveStep>),
    DeviceId { id: DeviceId, num_partitions: usize, output: Address },
    RngState { output: Address },
    While { condition: Box<[Step]>, predicate: Address, body: Box<[Step]> },
    Conditional { index: Address, branches: Box<[Box<[Step]>]> },
}

pub(crate) struct StepBuilder<'a> {
    pub(crate) binder: Binder<'a>,
    pub(crate) scratch_size: ScratchSize,
    registry: &'a CustomCallRegistry,
    target: &'a Arc<TargetMachineOptions>,
    fft_planners: FftPlanners,
}

impl<'a> StepBuilder<'a> {
    pub(crate) fn new(
        binder: Binder<'a>,
        registry: &'a CustomCallRegistry,
        target: &'a Arc<TargetMachineOptions>,
    ) -> Self {
        Self { binder, scratch_size: ScratchSize::default(), registry, target, fft_planners: FftPlanners::default() }
    }

    pub(crate) fn build(&mut self, thunks: &[Thunk], nesting: usize) -> Result<Box<[Step]>, LoadError> {
        let mut steps = Vec::with_capacity(thunks.len());
        for thunk in thunks {
            let locate = |Invalid(reason)| LoadError::InvalidThunk { thunk: thunk.name.clone(), reason };
            if nesting > MAX_NESTING {
                return Err(locate(invalid!("it is inside more than {MAX_NESTING} loops and conditionals")));
            }
            steps.push(match &thunk.kind {
                ThunkKind::While { condition, predicate, body } => Step::While {
                    condition: self.build(condition, nesting + 1)?,
                    predicate: self.binder.array(*predicate, Access::Read, 1, 1).map_err(locate)?,
                    body: self.build(body, nesting + 1)?,
                },
                ThunkKind::Conditional { branches, .. } if branches.is_empty() => {
                    return Err(locate(invalid!("it has no branch")));
                }
                ThunkKind::Conditional { index, branches } => Step::Conditional {
                    index: self.binder.array(*index, Access::Read, 1, size_of::<i32>()).map_err(locate)?,
                    branches: branches
                        .iter()
                        .map(|branch| self.build(branch, nesting + 1))
                        .collect::<Result<_, _>>()?,
                },
                ThunkKind::CustomCall(call) => Step::CustomCall(CustomCallStep::new(
                    &thunk.name,
                    call,
                    &mut self.binder,
                    self.registry,
                    self.target,
                )?),
                ThunkKind::Collective(collective) => {
                    Step::Collective(CollectiveStep::new(&thunk.name, collective, &mut self.binder).map_err(locate)?)
                }
                kind => match self.build_computation(kind).map_err(locate)? {
                    Step::SerialKernel { items: 0, .. } => continue,
                    step => step,
                },
            });
        }
        Ok(steps.into())
    }

    /// Not inlined, so that the frames of the recursion stay small.
    #[inline(never)]
    fn build_computation(&mut self, kind: &ThunkKind) -> Result<Step, Invalid> {
        let binder = &mut self.binder;
        let routine: Box<dyn Routine> = match kind {
            ThunkKind::Kernel { call, items, grain } => {
                let (kernel, items, grain) = (binder.kernel(call)?, *items as usize, (*grain as usize).max(1));
                return Ok(match items / grain {
                    0 | 1 => Step::SerialKernel { kernel, items },
                    _ => Step::ParallelKernel { kernel, items, grain },
                });
            }
            &ThunkKind::Copy { from, to } => {
                require!(from.size_bytes == to.size_bytes, "it copies {} bytes to {}", from.size_bytes, to.size_bytes);
                require_disjoint(&[from], &[to])?;
                let size_bytes = to.size_bytes;
                return Ok(Step::Copy {
                    from: binder.slice(from, Access::Read)?,
                    to: binder.slice(to, Access::Write)?,
                    size_bytes,
                });
            }
            &ThunkKind::DeviceId { id, output } => {
                let output = binder.array(output, Access::Write, 1, size_of::<u32>())?;
                return Ok(Step::DeviceId { id, num_partitions: binder.signature().num_partitions(), output });
            }
            &ThunkKind::RngState { output } => {
                return Ok(Step::RngState { output: binder.array(output, Access::Write, 2, size_of::<u64>())? });
            }
            ThunkKind::Contraction(contraction) => {
                Box::new(ContractionStep::new(contraction, InstructionSet::best(), binder)?)
            }
            ThunkKind::Sort(sort) => Box::new(SortStep::new(sort, binder)?),
            ThunkKind::TopK(top_k) => Box::new(TopKStep::new(top_k, binder)?),
            ThunkKind::Fft(fft) => self.fft_planners.plan(fft, binder)?,
            ThunkKind::While { .. }
            | ThunkKind::Conditional { .. }
            | ThunkKind::CustomCall(_)
            | ThunkKind::Collective(_) => {
                unreachable!("`build` handles these")
            }
        };
        self.scratch_size = self.scratch_size.max(routine.scratch_size());
        Ok(Step::Routine(routine))
    }
}

/// # Safety
/// `addresses` is the resolved table of the steps' program, and the team has the scratch that the builder asked for.
pub(crate) unsafe fn run(
    steps: &[Step],
    addresses: Addresses<'_>,
    options: &ExecuteOptions,
    communicator: Option<&dyn Communicator>,
    team: &mut Team<'_>,
) -> Result<(), Box<ExecuteError>> {
    for step in steps {
        // SAFETY: the builder checked the bounds, alignment and overlap of each slice.
        unsafe {
            match *step {
                Step::SerialKernel { kernel, items } => kernel.call(addresses, [0, items], [0, 0]),
                Step::ParallelKernel { kernel, items, grain } => {
                    team.for_ranges(items, grain, move |items, _| {
                        kernel.call(addresses, [items.start, items.end], [0, 0])
                    });
                }
                Step::Copy { from, to, size_bytes } => copy(addresses.get(from), addresses.get(to), size_bytes, team),
                Step::Routine(ref routine) => routine.run(addresses, team),
                Step::CustomCall(ref call) => call.run(addresses, team)?,
                Step::Collective(ref collective) => collective.run(addresses, communicator)?,
                Step::DeviceId { id, num_partitions, output } => {
                    *addresses.get(output).at(0) = id.of(communicator, num_partitions)
                }
                Step::RngState { output } => {
                    *addresses.get(output).at(0) = options.initial_rng_state(communicator).to_le_bytes()
                }
                Step::While { ref condition, predicate, ref body } => loop {
                    run(condition, addresses, options, communicator, team)?;
                    if *addresses.get(predicate).0 == 0 {
                        break;
                    }
                    run(body, addresses, options, communicator, team)?;
                },
                Step::Conditional { index, ref branches } => {
                    // Read without its sign, a negative index is out of range too.
                    let index = *addresses.get(index).at::<u32>(0) as usize;
                    run(&branches[index.min(branches.len() - 1)], addresses, options, communicator, team)?;
                }
            }
        }
    }
    Ok(())
}

/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
pub(crate) unsafe fn copy(from: Pointer, to: Pointer, size_bytes: usize, team: &mut Team<'_>) {
    // SAFETY: the caller vouches for the whole, and the pieces are disjoint parts of it.
    let copy =
        move |start, end: usize| unsafe { ptr::copy_nonoverlapping(from.at::<u8>(start), to.at(start), end - start) };
    let units = size_bytes.div_ceil(COPY_UNIT_BYTES);
    if units < 2 * COPY_GRAIN_UNITS {
        return copy(0, size_bytes);
    }
    team.for_ranges(units, COPY_GRAIN_UNITS, move |units, _| {
        copy(units.start * COPY_UNIT_BYTES, size_bytes.min(units.end * COPY_UNIT_BYTES));
    });
}

/// The targets of all custom calls, at any depth.
pub(crate) fn custom_call_targets(thunks: &[Thunk]) -> Vec<&str> {
    let (mut targets, mut pending) = (Vec::new(), vec![thunks]);
    while let Some(thunks) = pending.pop() {
        for thunk in thunks {
            match &thunk.kind {
                ThunkKind::CustomCall(call) => targets.push(call.target.as_str()),
                ThunkKind::While { condition, body, .. } => pending.extend([condition.as_slice(), body]),
                ThunkKind::Conditional { branches, .. } => pending.extend(branches.iter().map(Vec::as_slice)),
                _ => {}
            }
        }
    }
    targets
}
