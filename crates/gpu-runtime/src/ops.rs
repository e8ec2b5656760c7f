//! The GPU's own operations in their bound form, and how a program's operations are validated into it.

use std::sync::Arc;

use runtime_core::{Access, Invalid};

use crate::LoadError;
use crate::commands::{Command, CommandKind};
use crate::custom_call::{BoundCustomCall, Callees};
use crate::device::KernelHandle;
use crate::gemm::BoundGemm;
use crate::program::GpuOp;

pub(crate) type Binder<'a> = runtime_core::Binder<'a, KernelHandle>;

#[derive(Clone)]
pub(crate) enum BoundOp {
    /// Work that the host only enqueues on the stream.
    Command(CommandKind),
    /// Consecutive commands, with the index of their graph if there are enough to be worth one.
    Batch {
        commands: Arc<[Command]>,
        graph: Option<usize>,
    },
    CustomCall(Arc<BoundCustomCall>),
}

/// Returns `None` for a valid operation that has nothing to do.
pub(crate) fn bind(
    name: &str,
    op: &GpuOp,
    binder: &mut Binder<'_>,
    callees: &Callees<'_>,
) -> Result<Option<BoundOp>, LoadError> {
    let command: Result<_, Invalid> = match *op {
        GpuOp::CustomCall(ref call) => {
            return Ok(Some(BoundOp::CustomCall(BoundCustomCall::new(name, call, binder, callees)?.into())));
        }
        GpuOp::Kernel(ref launch) => CommandKind::launch(launch, binder),
        GpuOp::Gemm(ref gemm) => BoundGemm::new(gemm, binder).map(|gemm| Some(CommandKind::Gemm(gemm.into()))),
        GpuOp::Memset { to, byte } => {
            let size_bytes = to.size_bytes;
            binder
                .slice(to, Access::Write)
                .map(|to| (size_bytes > 0).then_some(CommandKind::Memset { to, byte, size_bytes }))
        }
    };
    Ok(command.map_err(|reason| reason.of_thunk(name))?.map(BoundOp::Command))
}
