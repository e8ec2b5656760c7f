//! Exchanges with other GPUs, and the numbers of this one.

use backend::CompileError;
use backend::lower::{LibraryCall, Site};
use executable::{DeviceId, Exchange};
use gpu_runtime::program::{Collective, ThunkKind};
use hlo_ir::Op;

use super::Work;

pub(super) fn lower(site: &mut Site<'_, Work>) -> Result<(), CompileError> {
    let id = if site.instruction.op == Op::ReplicaId { DeviceId::Replica } else { DeviceId::Partition };
    let exchange = match &site.instruction.op {
        Op::Collective(collective) => Some(
            Exchange::of(collective, site.module.config())
                .ok_or_else(|| CompileError::unsupported(site.instruction))?,
        ),
        _ => None,
    };
    LibraryCall::push(site, |call| {
        Work::Runtime(Box::new(move |placement| {
            let [operands, results] = call.placed(placement);
            let output = results[0].1;
            match exchange.clone() {
                Some(exchange) => ThunkKind::Collective(Box::new(Collective::new(exchange, operands[0].1, output))),
                None => ThunkKind::DeviceId { id, output },
            }
        }))
    });
    Ok(())
}
