//! Contractions: every dot and convolution. `docs/runtime.md` gives the design and the order of summation.

mod epilogue;
mod job;
mod matrix_vector;
mod pack;
mod pairs;
mod panels;
mod plan;
mod rows;
mod simd;
mod start;
#[cfg(test)]
mod tests;
mod tile;
mod tiled;
mod tiling;
mod upcoming;
mod walk;

use self::epilogue::Epilogue;
use self::job::Job;
use self::plan::{Method, Plan};
pub(crate) use self::simd::InstructionSet;
use self::start::BoundStart;
use self::tiling::Tiling;
use crate::addresses::{Access, Address, Addresses, Binder, require_disjoint};
use crate::error::Invalid;
use crate::program::Contraction;
use crate::scratch::ScratchSize;
use crate::steps::Routine;
use crate::team::{Pointer, Tasks, Team};

/// About three microseconds of work, in vector multiply-adds.
const MIN_PARALLEL_OPERATIONS: usize = 20_000;

/// A product with few rows is bound by its loads, and takes as long as one with this many.
const MIN_EFFECTIVE_ROWS: usize = 4;

pub(crate) struct ContractionStep {
    plan: Plan,
    tiling: Tiling,
    is_parallel: bool,
    lhs: Address,
    rhs: Address,
    starts: Vec<BoundStart>,
    output: Address,
    epilogue: Option<Epilogue>,
}

impl ContractionStep {
    pub(crate) fn new(
        contraction: &Contraction,
        instruction_set: InstructionSet,
        binder: &mut Binder<'_>,
    ) -> Result<Self, Invalid> {
        let plan = Plan::new(contraction, instruction_set)?;
        let &Contraction { lhs, rhs, output, .. } = contraction;
        require_disjoint(&[lhs, rhs], &[output])?;
        let (lhs, rhs) = if plan.is_transposed { (rhs, lhs) } else { (lhs, rhs) };
        let vectors = plan.batches * plan.rows.max(MIN_EFFECTIVE_ROWS) * plan.columns.div_ceil(plan.kernels.lanes);
        Ok(Self {
            tiling: Tiling::new(&plan),
            is_parallel: vectors.saturating_mul(plan.depth) >= MIN_PARALLEL_OPERATIONS,
            lhs: binder.array(lhs, Access::Read, plan.lhs.extent, plan.lhs.element_bytes)?,
            rhs: binder.array(rhs, Access::Read, plan.rhs.extent, plan.rhs.element_bytes)?,
            starts: contraction
                .starts
                .iter()
                .map(|start| BoundStart::new(start, &plan, binder))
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
}

impl Routine for ContractionStep {
    fn scratch_size(&self) -> ScratchSize {
        let plan = &self.plan;
        let per_thread = if plan.method == Method::Tiles {
            tiled::scratch_bytes(plan, &self.tiling)
        } else {
            matrix_vector::SCRATCH_BYTES
        };
        ScratchSize { per_thread, shared: (plan.segments - 1) * plan.output_count() * plan.element_bytes }
    }

    unsafe fn run(&self, addresses: Addresses<'_>, team: &mut Team<'_>) {
        let (mut lhs, mut rhs) = (addresses.get(self.lhs), addresses.get(self.rhs));
        for start in &self.starts {
            // SAFETY: the caller's promises are the same.
            let [in_lhs, in_rhs] = unsafe { start.offsets(addresses) };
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
                _ => tasks.for_each(|index| matrix_vector::run(&job, &job.task(index), scratch)),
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
