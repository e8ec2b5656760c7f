//! The leaf thunks of the CPU's steps.

use backend::{ThunkEmitter, describe_call};
use buffer_plan::{Placement, Step};
use cpu_runtime::program::{Axis, CpuOp, ThunkKind};

use crate::kernels::Kernels;
use crate::lower::{Launch, Work};
use crate::{native, parallel_loop};

impl ThunkEmitter for Kernels {
    type Work = Work;
    type Op = CpuOp;

    const REPEATS_COUNTED_LOOPS: bool = false;

    fn operation(&mut self, work: &Work, placement: &Placement) -> Vec<ThunkKind> {
        match work {
            Work::Runtime(make) => vec![make(placement, self)],
            Work::Gemm(gemm) => vec![CpuOp::Contraction(gemm.thunk(placement, self).into()).into()],
            Work::Kernels(launches) => {
                let thunk = |launch: &Launch| {
                    let (call, plan) = (self.call(launch, placement), self.plan(launch.kernel));
                    CpuOp::Kernel { call, items: plan.items, grain: plan.grain, scratch_bytes: 0 }.into()
                };
                launches.iter().map(thunk).collect()
            }
        }
    }

    fn merge_leading(&mut self, steps: &[Step<Work>], placement: &Placement) -> Option<(usize, CpuOp)> {
        if let Some(kernel) = parallel_loop::compile(&steps[0], placement, self) {
            return Some((1, kernel));
        }
        let count @ 1.. = native::leading_run(steps, placement, self) else { return None };
        let call = native::compile(&steps[..count], placement, self);
        Some((count, CpuOp::Kernel { call, items: 1, grain: 1, scratch_bytes: 0 }))
    }
}

/// An operation as `--xla_dump_to` shows it.
pub(crate) fn describe(op: &CpuOp) -> String {
    match op {
        CpuOp::Kernel { call, items, grain, scratch_bytes } => {
            let scratch =
                if *scratch_bytes > 0 { format!(", {scratch_bytes} bytes of scratch") } else { String::new() };
            format!("{}, {items} items by {grain}{scratch}", describe_call(call))
        }
        CpuOp::Contraction(gemm) => {
            let axis = |axis: &Axis| format!("{}({},{})", axis.size, axis.lhs_stride, axis.rhs_stride);
            let starts = gemm.starts.iter().map(|start| start.axis).collect();
            let [batch, rows, columns, depth, starts] = [&gemm.batch, &gemm.rows, &gemm.columns, &gemm.depth, &starts]
                .map(|axes| axes.iter().map(axis).collect::<Vec<_>>().join(" "));
            let epilogue = gemm.epilogue.as_ref().map(describe_call).unwrap_or_default();
            let padded = if gemm.padding.is_empty() { "" } else { "padded " };
            format!(
                "gemm batch [{batch}] rows [{rows}] columns [{columns}] depth [{depth}] starts [{starts}] {padded}{epilogue}"
            )
        }
        other => format!("{other:?}"),
    }
}
