//! Chooses LLVM's optimization level for each kernel.
//!
//! O0 compiles much faster than the other levels, but gives slower code. So each kernel gets a penalty, the run time
//! that O0 is estimated to add. Kernels are then given O0, smallest penalty first, until their penalties add up to the
//! share of the module's run time that the preset allows. With a share of 1%, a kernel that computes a few scalars gets
//! O0 if the module also has a large matrix product.

use cpu_runtime::program::{Axis, CpuOp, SortOrder, Thunk, ThunkKind};
use llvm_codegen::CodegenLevel;
use runtime_core::Outputs;

use crate::CompileOptions;
use crate::kernel::LoopPlan;
use crate::kernels::Kernels;

/// The trip count that is assumed for every loop. It is high, so that a kernel in a loop is rarely thought negligible.
pub(crate) const ASSUMED_TRIPS: f64 = 10_000.0;
/// The multiply-adds that the GEMM does in the time of one of a kernel's vector instructions.
const GEMM_SPEED: f64 = 16.0;

const COPY_COST_PER_BYTE: f64 = 1.0 / 16.0;
/// For each byte that a sort, a top-k, an FFT or a custom call writes.
const ROUTINE_COST_PER_BYTE: f64 = 8.0;

/// O0 keeps values in registers only within a block, so it adds about this much to every iteration of a loop. That
/// is several times the work of a short loop, and little beside a long chain of vector arithmetic.
const O0_COST_PER_STEP: f64 = 10.0;

/// The estimated cost of one call of a kernel, in vector instructions.
#[derive(Clone, Copy)]
pub(crate) struct Cost {
    /// The work, if each `while` in it runs once.
    pub(crate) work: f64,
    /// What O0 would add, if each `while` runs [`ASSUMED_TRIPS`] times.
    pub(crate) o0_penalty: f64,
}

impl Cost {
    pub(crate) fn of(plan: &LoopPlan) -> Self {
        Self { work: plan.cost, o0_penalty: plan.steps * O0_COST_PER_STEP }
    }

    /// The cost of a product with these batch, row, column and depth axes, which the GEMM computes.
    pub(crate) fn of_product(axes: [&[Axis]; 4]) -> Self {
        let [batch, rows, columns, depth] = axes.map(|axes| axes.iter().map(|axis| axis.size as f64).product::<f64>());
        // A product with few rows is limited by reading its right operand, and takes as long as one with four.
        Self { work: batch * rows.max(4.0) * columns * depth / GEMM_SPEED, o0_penalty: 0.0 }
    }
}

/// The level for each kernel, and the estimated work of running every thunk once.
pub(crate) fn choose(thunks: &[Thunk], kernels: &Kernels, options: &CompileOptions) -> (Vec<CodegenLevel>, f64) {
    let costs = kernels.costs();
    let mut tally = Tally { costs: &costs, penalties: vec![0.0; costs.len()], certain: 0.0, in_routines: 0.0 };
    tally.add(thunks, 1.0);
    // The guessed trips of loops must not make the work outside them look negligible.
    let mut allowance = options.o0_slowdown_allowed() * tally.certain + options.o0_instructions_allowed();
    let mut cheapest_first: Vec<usize> = (0..costs.len()).collect();
    cheapest_first.sort_by(|&a, &b| tally.penalties[a].total_cmp(&tally.penalties[b]));
    let mut levels = vec![options.codegen_level(); costs.len()];
    for kernel in cheapest_first {
        allowance -= tally.penalties[kernel].max(1.0);
        if allowance >= 0.0 {
            levels[kernel] = CodegenLevel::O0;
        }
    }
    (levels, tally.certain + tally.in_routines)
}

struct Tally<'c> {
    costs: &'c [Cost],
    /// For each kernel, the time that O0 would add over all its calls.
    penalties: Vec<f64>,
    /// The work of running every thunk once.
    certain: f64,
    /// A guess at the work of copies and of the other routines. It is too rough to justify slower kernels.
    in_routines: f64,
}

impl Tally<'_> {
    fn kernel(&mut self, kernel: usize, calls: f64, trips: f64) {
        self.penalties[kernel] += self.costs[kernel].o0_penalty * calls * trips;
        self.certain += self.costs[kernel].work * calls;
    }

    fn add(&mut self, thunks: &[Thunk], trips: f64) {
        for thunk in thunks {
            self.in_routines += match &thunk.kind {
                ThunkKind::Op(CpuOp::Kernel { .. } | CpuOp::Contraction(_)) => 0.0,
                ThunkKind::Op(op) => {
                    op.outputs().iter().map(|slice| slice.size_bytes as f64 * ROUTINE_COST_PER_BYTE).sum()
                }
                ThunkKind::Copy { to, .. } => to.size_bytes as f64 * COPY_COST_PER_BYTE,
                _ => 0.0,
            };
            match &thunk.kind {
                ThunkKind::Op(CpuOp::Kernel { call, .. }) => self.kernel(call.kernel, 1.0, trips),
                ThunkKind::Op(CpuOp::Contraction(gemm)) => {
                    self.certain += Cost::of_product([&gemm.batch, &gemm.rows, &gemm.columns, &gemm.depth]).work;
                    gemm.epilogue.iter().for_each(|call| self.kernel(call.kernel, 1.0, trips));
                }
                ThunkKind::Op(CpuOp::Sort(sort)) => {
                    if let SortOrder::Comparator { kernel } = sort.order {
                        self.kernel(
                            kernel,
                            (sort.outer * sort.length * sort.inner) as f64 * (sort.length as f64).log2(),
                            trips,
                        );
                    }
                }
                ThunkKind::While { condition, body, .. } => {
                    [condition, body].into_iter().for_each(|inner| self.add(inner, trips * ASSUMED_TRIPS))
                }
                ThunkKind::Conditional { branches, .. } => branches.iter().for_each(|branch| self.add(branch, trips)),
                _ => {}
            }
        }
    }
}
