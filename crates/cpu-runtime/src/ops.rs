//! The CPU's own operations in their bound form, and how a program's operations are validated into it.

use std::sync::Arc;

use bytes::Bytes;
use executable::{CustomCallRegistry, TargetMachineOptions};
use runtime_core::{Concurrency, Invalid, invalid};

use crate::addresses::{Addresses, Binder, BoundKernel};
use crate::custom_call::BoundCustomCall;
use crate::fft::FftPlanners;
use crate::gemm::{ContractionRoutine, InstructionSet};
use crate::program::CpuOp;
use crate::scratch::ScratchSize;
use crate::sort::{SortRoutine, TopKRoutine};
use crate::team::Team;
use crate::{CpuDevice, LoadError};

/// An algorithm that is written in Rust in the runtime, such as a matrix product or a sort, bound to its slices.
pub(crate) trait Routine: Send + Sync {
    fn scratch_size(&self) -> ScratchSize;

    /// # Safety
    /// `addresses` are those of an execution of this routine's program, and the team has the scratch that it asked for.
    unsafe fn run(&self, addresses: Addresses<'_>, team: &mut Team<'_>);
}

/// No machine has more memory, and sums of such sizes do not overflow.
const MAX_SCRATCH_BYTES: usize = 1 << 56;

/// A kernel whose work items each need memory of their own.
struct KernelWithScratch {
    kernel: BoundKernel,
    items: usize,
    grain: usize,
    scratch_bytes: usize,
}

impl Routine for KernelWithScratch {
    fn scratch_size(&self) -> ScratchSize {
        ScratchSize { per_thread: self.scratch_bytes, shared: 0 }
    }

    unsafe fn run(&self, addresses: Addresses<'_>, team: &mut Team<'_>) {
        team.for_ranges(self.items, self.grain, |items, scratch| {
            let scratch = scratch.as_mut_ptr().expose_provenance();
            // SAFETY: the caller vouches for the addresses, and the team gives each item to one thread.
            unsafe { addresses.call(self.kernel, [items.start, items.end], [scratch, 0]) };
        });
    }
}

#[repr(u8)]
pub(crate) enum BoundOp {
    /// A kernel with too few items to share among threads.
    SerialKernel {
        kernel: BoundKernel,
        items: usize,
    },
    ParallelKernel {
        kernel: BoundKernel,
        items: usize,
        grain: usize,
    },
    Routine(Box<dyn Routine>),
    CustomCall(Box<BoundCustomCall>),
}

/// Validates the operations of one program.
pub(crate) struct OpBinder<'a> {
    /// The most scratch that any routine so far needs.
    pub(crate) scratch_size: ScratchSize,
    registry: &'a CustomCallRegistry,
    target: &'a Arc<TargetMachineOptions>,
    device: &'a CpuDevice,
    constants: &'a [Bytes],
    fft_planners: FftPlanners,
}

impl<'a> OpBinder<'a> {
    pub(crate) fn new(
        registry: &'a CustomCallRegistry,
        target: &'a Arc<TargetMachineOptions>,
        device: &'a CpuDevice,
        constants: &'a [Bytes],
    ) -> Self {
        Self {
            scratch_size: ScratchSize::default(),
            registry,
            target,
            device,
            constants,
            fft_planners: FftPlanners::default(),
        }
    }

    /// Returns `None` for a kernel without items.
    pub(crate) fn bind(
        &mut self,
        name: &str,
        op: &CpuOp,
        binder: &mut Binder<'_>,
    ) -> Result<Option<BoundOp>, LoadError> {
        let locate = |reason: Invalid| reason.of_thunk(name);
        let routine: Box<dyn Routine> = match op {
            &CpuOp::Kernel { ref call, items, grain, scratch_bytes } => {
                let (items, grain) = (items as usize, (grain as usize).max(1));
                let concurrency = if items > 1 { Concurrency::Parallel } else { Concurrency::Serial };
                let kernel = binder.kernel(call, concurrency).map_err(locate)?;
                match (items, scratch_bytes) {
                    (0, _) => return Ok(None),
                    (_, 0) if items / grain <= 1 => return Ok(Some(BoundOp::SerialKernel { kernel, items })),
                    (_, 0) => return Ok(Some(BoundOp::ParallelKernel { kernel, items, grain })),
                    (_, 1..=MAX_SCRATCH_BYTES) => Box::new(KernelWithScratch { kernel, items, grain, scratch_bytes }),
                    _ => return Err(locate(invalid!("it needs {scratch_bytes} bytes of scratch memory")).into()),
                }
            }
            CpuOp::CustomCall(call) => {
                let call = BoundCustomCall::new(name, call, binder, self.registry, self.target)?;
                return Ok(Some(BoundOp::CustomCall(Box::new(call))));
            }
            CpuOp::Contraction(contraction) => {
                let mut routine =
                    ContractionRoutine::new(contraction, InstructionSet::best(), binder).map_err(locate)?;
                routine.keep_weights(contraction, self.constants, self.device);
                Box::new(routine)
            }
            CpuOp::Sort(sort) => Box::new(SortRoutine::new(sort, binder).map_err(locate)?),
            CpuOp::TopK(top_k) => Box::new(TopKRoutine::new(top_k, binder).map_err(locate)?),
            CpuOp::Fft(fft) => self.fft_planners.plan(fft, binder).map_err(locate)?,
        };
        self.scratch_size = self.scratch_size.max(routine.scratch_size());
        Ok(Some(BoundOp::Routine(routine)))
    }
}
