//! Matrix multiplication (GEMM), which runs the contraction thunks that dots and convolutions compile to.
//!
//! A contraction computes `output[batch, row, column] = Σ lhs[batch, row, depth] * rhs[batch, depth, column]`. Other
//! libraries call the rows M, the columns N and the depth K. Each of the four indices may stand for several axes with
//! arbitrary strides ([`loop_nest`]), which is how a convolution reads its windows without copying them.
//!
//! A product with a single row or column goes to [`matrix_vector`], and a large convolution with a 3 by 3 window may go
//! to [`winograd`]. Any other product is divided up as follows, from the largest part to the smallest. Generated code may
//! instead do its own dividing, and call the [`primitives`].
//!
//! | Part | What it is | File |
//! |---|---|---|
//! | Segment | A range of the depth with its own copy of the output. Only small outputs have more than one | [`plan`] |
//! | Task | A rectangle of the output, summed over one segment by one thread | [`job`] |
//! | Block | A task's columns of the right operand, over at most 384 positions of the depth | [`tiled`] |
//! | Panel | As many columns of a block as the microkernel handles at once, such as 64 | [`panels`] |
//! | Tile | Up to 6 rows times one panel. The microkernel keeps a tile's sums in registers | [`tile`] |
//!
//! # Layers
//!
//! Each file imports only from its own layer and those below it, and no imports form a cycle.
//!
//! | Layer | Files |
//! |---|---|
//! | One thread's loops | [`tiled`], [`vector_tasks`], [`winograd`], [`primitives`] |
//! | One execution's state | [`job`], [`epilogue`], [`panels`], [`rows`], [`prefetch_queue`], [`start_index`], [`panel_product`] |
//! | Choices made at load time | [`plan`], [`tiling`], [`borders`], [`winograd_weights`] |
//! | The kernels of each instruction set | [`simd`], [`words`], [`kernels`] |
//! | Kernels for any vector | [`tile`], [`pack`], [`matrix_vector`], [`transforms`] |
//! | Foundations | [`vector`], [`loop_nest`] |
//!
//! # Packing
//!
//! The *microkernel* is the innermost loop, which computes one tile. A *line* is a panel's elements at one position of
//! the depth, such as `a0 a1` below. For each position, the microkernel loads one line as whole vectors, and broadcasts
//! one element from each of its rows of the left operand. Broadcasts work at any stride, so the left operand is usually
//! read in place. The right operand is usually *packed*: copied to scratch memory, panel by panel, in exactly the order
//! in which the microkernel loads it. With panels of 2 columns, a block of depth 3 and 4 columns is packed like this:
//!
//! ```text
//!    right operand        packed block
//!     a0 a1 a2 a3         a0 a1 b0 b1 c0 c1   a2 a3 b2 b3 c2 c3
//!     b0 b1 b2 b3         └─── panel 0 ───┘   └─── panel 1 ───┘
//!     c0 c1 c2 c3
//! ```
//!
//! In the operand, `b0` may lie kilobytes after `a0`, on another page and in the same cache set. In the packed block it
//! follows at once. Packing also widens narrow types and undoes any transposition, so one microkernel serves all
//! types and layouts. The copy is made once, and every row of tiles in the task then reads it from the second-level
//! cache. [`tiling`] decides whether that pays for each operand, and [`panels`] explains how the next block is packed
//! while the current one is being multiplied.
//!
//! # Order of summation
//!
//! Segments and blocks fix the order of additions, and [`plan`] derives both from sizes, strides and types. Tasks,
//! panels and tiles only divide the output, so neither the number of threads nor the instruction set changes a result.

mod borders;
mod epilogue;
mod job;
mod kernels;
mod loop_nest;
mod matrix_vector;
mod pack;
mod panel_product;
mod panels;
mod plan;
mod prefetch_queue;
mod primitives;
mod rows;
mod simd;
mod start_index;
#[cfg(test)]
mod tests;
mod tile;
mod tiled;
mod tiling;
mod transforms;
mod vector;
mod vector_tasks;
mod winograd;
mod winograd_weights;
mod words;

use std::ops::Range;

use bytes::Bytes;
use runtime_core::{Access, Allocation, Invalid, Place, Slice, require_disjoint};

use self::epilogue::Epilogue;
use self::job::Job;
use self::plan::{GemmPlan, Method};
pub(crate) use self::primitives::{multiply_v1, pack_v1};
pub(crate) use self::simd::InstructionSet;
use self::start_index::BoundStartIndex;
use self::tiling::Tiling;
use self::winograd::Winograd;
pub(crate) use self::winograd_weights::KeptWeights;
use crate::CpuDevice;
use crate::addresses::{Addresses, Binder, Pointer};
use crate::ops::Routine;
use crate::program::Contraction;
use crate::scratch::ScratchSize;
use crate::team::{Tasks, Team};

/// A product with fewer vector multiply-adds than this, about three microseconds of work, runs on one thread.
const MIN_PARALLEL_OPERATIONS: usize = 20_000;

/// A product with few rows is limited by its loads, and takes as long as a product with this many rows.
const MIN_EFFECTIVE_ROWS: usize = 4;

/// A contraction thunk that has been validated and planned, and is ready to run.
pub(crate) struct ContractionRoutine {
    plan: GemmPlan,
    tiling: Tiling,
    /// If present, this runs in place of the plan.
    winograd: Option<Winograd>,
    is_parallel: bool,
    lhs: Place,
    rhs: Place,
    start_indices: Vec<BoundStartIndex>,
    output: Place,
    epilogue: Option<Epilogue>,
}

impl ContractionRoutine {
    pub(crate) fn new(
        contraction: &Contraction,
        instruction_set: InstructionSet,
        binder: &mut Binder<'_>,
    ) -> Result<Self, Invalid> {
        let plan = GemmPlan::new(contraction, instruction_set)?;
        let &Contraction { lhs, rhs, output, .. } = contraction;
        require_disjoint(&[lhs, rhs], &[output])?;
        // The epilogue writes while other threads still read the operands.
        contraction.epilogue.iter().try_for_each(|call| require_disjoint(&[lhs, rhs], &call.writes))?;
        let (lhs, rhs) = if plan.is_transposed { (rhs, lhs) } else { (lhs, rhs) };
        let vectors = plan.batches * plan.rows.max(MIN_EFFECTIVE_ROWS) * plan.columns.div_ceil(plan.kernels.lanes);
        Ok(Self {
            tiling: Tiling::new(&plan),
            winograd: Winograd::new(contraction, instruction_set),
            is_parallel: vectors.saturating_mul(plan.depth) >= MIN_PARALLEL_OPERATIONS,
            lhs: binder.array(lhs, Access::Read, plan.lhs.extent, plan.lhs.element_bytes)?,
            rhs: binder.array(rhs, Access::Read, plan.rhs.extent, plan.rhs.element_bytes)?,
            start_indices: contraction
                .starts
                .iter()
                .map(|start| BoundStartIndex::new(start, &plan, binder))
                .collect::<Result<_, _>>()?,
            output: binder.array(output, Access::Write, plan.output_count(), plan.element_bytes)?,
            epilogue: contraction
                .epilogue
                .as_ref()
                .map(|call| Epilogue::new(call, output, plan.output_count(), binder))
                .transpose()?,
            plan,
        })
    }

    /// If the product transforms its right operand, and that is among `constants`, transforms it now and only once.
    pub(crate) fn keep_weights(&mut self, contraction: &Contraction, constants: &[Bytes], device: &CpuDevice) {
        let Slice { allocation, offset_bytes, .. } = contraction.rhs;
        if let (Some(winograd), Allocation::Constant(number)) = (&mut self.winograd, allocation) {
            // SAFETY: `new` checked that this slice of the constant holds the right operand.
            unsafe { winograd.keep_weights(constants[number].slice(offset_bytes..), device) };
        }
    }
}

impl Routine for ContractionRoutine {
    fn scratch_size(&self) -> ScratchSize {
        if let Some(winograd) = &self.winograd {
            return winograd.scratch_size();
        }
        let plan = &self.plan;
        let per_thread = if plan.method == Method::Tiles {
            tiled::scratch_bytes(plan, &self.tiling)
        } else {
            vector_tasks::SCRATCH_BYTES
        };
        ScratchSize { per_thread, shared: (plan.segments - 1) * plan.output_count() * plan.element_bytes }
    }

    unsafe fn run(&self, addresses: Addresses<'_>, team: &mut Team<'_>) {
        let (mut lhs, mut rhs) = (addresses.get(self.lhs), addresses.get(self.rhs));
        if let Some(borders) = &self.plan.borders {
            lhs = Pointer(lhs.0.wrapping_sub(borders.before * self.plan.lhs.element_bytes));
        }
        if let Some(winograd) = &self.winograd {
            let (input, weights) = if self.plan.is_transposed { (rhs, lhs) } else { (lhs, rhs) };
            let finish = |rows: Range<usize>, columns: &Range<usize>| {
                if let Some(epilogue) = &self.epilogue {
                    // SAFETY: this part of the output is complete, and only this thread has it.
                    unsafe { addresses.call(epilogue.kernel, [rows.start, rows.end], [columns.start, columns.end]) };
                }
            };
            // SAFETY: `new` checked the axes against the slices, and the caller vouches for the scratch.
            return unsafe { winograd.run([input, weights, addresses.get(self.output)], team, finish) };
        }
        for index in &self.start_indices {
            // SAFETY: the caller's promises are the same.
            let [in_lhs, in_rhs] = unsafe { index.offsets(addresses) };
            lhs = Pointer(lhs.at(in_lhs * self.plan.lhs.element_bytes));
            rhs = Pointer(rhs.at(in_rhs * self.plan.rhs.element_bytes));
        }
        let arrays = [lhs, rhs, addresses.get(self.output), team.shared_scratch()];
        let threads = if self.is_parallel { team.threads() } else { 1 };
        let job = Job::new(
            &self.plan,
            &self.tiling,
            arrays,
            self.epilogue.as_ref().map(|epilogue| (epilogue, addresses)),
            threads,
        );
        // SAFETY: `new` checked the plan against the slices, and the team hands out each task once.
        let work = |tasks: Tasks<'_>, scratch: &mut [u8]| unsafe {
            match self.plan.method {
                Method::Tiles => tiled::run(&job, &self.tiling, tasks, scratch),
                _ => tasks.for_each(|index| vector_tasks::run(&job, &job.task(index), scratch)),
            }
        };
        if self.is_parallel {
            team.run(job.task_count(), &work);
        } else {
            team.run_alone(job.task_count(), work);
        }
        if self.plan.segments > 1 {
            // SAFETY: the team has finished.
            unsafe { job.add_segments(team) };
        }
    }
}
