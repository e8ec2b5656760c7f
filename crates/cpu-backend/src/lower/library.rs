//! The ops that the runtime does by itself: top-k, FFT, custom calls and collectives.

use backend::lower::{LibraryCall, Site};
use cpu_runtime::program::{Collective, CpuOp, CustomCall, Fft, Slice, SortInput, ThunkKind, TopK};
use executable::{DeviceId, Exchange};
use hlo_ir::{ArrayShape, Op};

use super::Work;
use super::sort::total_order;
use crate::CompileError;

type Arrays = Vec<(ArrayShape, Slice)>;

pub(super) fn lower(site: &mut Site<'_, Work>) -> Result<(), CompileError> {
    let make: Box<dyn Fn([Arrays; 2]) -> ThunkKind> = match site.instruction.op.clone() {
        Op::TopK { k, largest } => Box::new(move |[operands, results]| {
            let (shape, slice) = &operands[0];
            let (element_type, length) = (shape.element_type(), shape.dims()[shape.rank() - 1]);
            let input = SortInput { slice: *slice, element_bytes: element_type.size_bytes() };
            let (rows, encoding) = (shape.element_count() / length, total_order(element_type));
            let (values, indices) = (results[0].1, results[1].1);
            ThunkKind::Op(CpuOp::TopK(Box::new(TopK { rows, length, k, input, encoding, largest, values, indices })))
        }),
        Op::Fft { fft_type, lengths } => Box::new(move |[operands, results]| {
            let (shape, input) = &operands[0];
            let (real_type, lengths) = (shape.element_type().real_type(), lengths.to_vec());
            let batch = shape.dims()[..shape.rank() - lengths.len()].iter().product();
            ThunkKind::Op(CpuOp::Fft(Box::new(Fft {
                fft_type,
                real_type,
                batch,
                lengths,
                input: *input,
                output: results[0].1,
            })))
        }),
        Op::CustomCall(call) => Box::new(move |[operands, results]| {
            let (target, backend_config) = (call.target.clone(), call.backend_config.clone());
            ThunkKind::Op(CpuOp::CustomCall(Box::new(CustomCall { target, backend_config, operands, results })))
        }),
        Op::Collective(collective) if let Some(exchange) = Exchange::of(&collective, site.module.config()) => {
            Box::new(move |[operands, results]| {
                let (input, output) = (operands[0].1, results[0].1);
                ThunkKind::Collective(Box::new(Collective::new(exchange.clone(), input, output)))
            })
        }
        Op::ReplicaId => Box::new(|[_, results]| ThunkKind::DeviceId { id: DeviceId::Replica, output: results[0].1 }),
        Op::PartitionId => {
            Box::new(|[_, results]| ThunkKind::DeviceId { id: DeviceId::Partition, output: results[0].1 })
        }
        Op::RngGetAndUpdateState { delta: 0 } => Box::new(|[_, results]| ThunkKind::RngState { output: results[0].1 }),
        _ => return Err(CompileError::unsupported(site.instruction)),
    };
    LibraryCall::push(site, |call| Work::Runtime(Box::new(move |placement, _| make(call.placed(placement)))));
    if matches!(site.instruction.op, Op::Collective(_)) {
        site.make_last_step_asynchronous();
    }
    Ok(())
}
