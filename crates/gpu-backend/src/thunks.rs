//! The leaf thunks of the GPU's steps.

use backend::{ThunkEmitter, describe_call};
use buffer_plan::Placement;
use gpu_runtime::program::{GpuOp, Launch, ThunkKind};

use crate::kernels::Call;
use crate::lower::Work;

pub(crate) struct GpuThunks;

impl ThunkEmitter for GpuThunks {
    type Work = Work;
    type Op = GpuOp;

    const REPEATS_COUNTED_LOOPS: bool = true;

    fn operation(&mut self, work: &Work, placement: &Placement) -> Vec<ThunkKind> {
        let op = |launch: &backend::lower::Launch<Call>| match launch.kernel.clone() {
            Call::Kernel { kernel, blocks, threads_per_block, scalars } => {
                GpuOp::Kernel(Launch { call: launch.call(kernel, placement), blocks, threads_per_block, scalars })
            }
            Call::Fill(byte) => GpuOp::Memset { to: launch.writes[0].slice(placement), byte },
        };
        match work {
            Work::Runtime(make) => vec![make(placement)],
            Work::Launches(launches) => launches.iter().map(op).map(ThunkKind::Op).collect(),
        }
    }
}

/// An operation as `--xla_dump_to` shows it.
pub(crate) fn describe(op: &GpuOp) -> String {
    match op {
        GpuOp::Kernel(Launch { call, blocks, threads_per_block, .. }) => {
            format!("{}, {blocks} blocks of {threads_per_block}", describe_call(call))
        }
        other => format!("{other:?}"),
    }
}
