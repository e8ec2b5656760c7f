//! The leaf thunks of the CPU's steps.

use backend::{ThunkEmitter, describe_call};
use buffer_plan::{Placement, Step};
use cpu_runtime::program::{Axis, CpuOp, ThunkKind};

use crate::kernels::Kernels;
use crate::lower::{Launch, Work};
use crate::native;

impl ThunkEmitter for Kernels {
    type Work = Work;
    type Op = CpuOp;

    const REPEATS_COUNTED_LOOPS: bool = false;

    fn operation(&mut self, work: &Work, placement: &Placement) -> Vec<ThunkKind> {
        match work {
            Work::Runtime(make) => vec![make(placement, self)],
            Work::Kernels(launches) => {
                let thunk = |launch: &Launch| {
                    let (call, plan) = (self.call(launch, placement), self.plan(launch.kernel));
                    CpuOp::Kernel { call, items: plan.items, grain: plan.grain }.into()
                };
                launches.iter().map(thunk).collect()
            }
        }
    }

    fn merge_leading(&mut self, steps: &[Step<Work>], placement: &Placement) -> Option<(usize, CpuOp)> {
        let count @ 1.. = native::leading_run(steps, placement, self) else { return None };
        Some((count, CpuOp::Kernel { call: native::compile(&steps[..count], placement, self), items: 1, grain: 1 }))
    }
}

/// An operation as `--xla_dump_to` shows it.
pub(crate) fn describe(op: &CpuOp) -> String {
    match op {
        CpuOp::Kernel { call, items, grain } => format!("{}, {items} items by {grain}", describe_call(call)),
        CpuOp::Contraction(gemm) => {
            let axis = |axis: &Axis| format!("{}({},{})", axis.size, axis.lhs_stride, axis.rhs_stride);
            let starts = gemm.starts.iter().map(|start| start.axis).collect();
            let [batch, rows, columns, depth, starts] = [&gemm.batch, &gemm.rows, &gemm.columns, &gemm.depth, &starts]
                .map(|axes| axes.iter().map(axis).collect::<Vec<_>>().join(" "));
            let epilogue = gemm.epilogue.as_ref().map(describe_call).unwrap_or_default();
            format!(
                "gemm batch [{batch}] rows [{rows}] columns [{columns}] depth [{depth}] starts [{starts}] {epilogue}"
            )
        }
        other => format!("{other:?}"),
    }
}
