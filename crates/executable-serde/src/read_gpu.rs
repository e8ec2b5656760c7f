//! GPU programs from the wire.

use gpu_runtime::program::{Callee, CustomCall, Gemm, GpuOp, HostProgram, Launch, Matrices, Program, Thunk, ThunkKind};

use crate::container::Data;
use crate::error::malformed;
use crate::read::{self, Result, ThunkNames, each, element_type, required, slice};
use crate::wire;
use crate::wire::gpu_thunk::Kind;

pub(crate) fn program(program: wire::GpuProgram, names: &mut ThunkNames, data: &Data) -> Result<Program> {
    let wire::GpuProgram { compute_capability, sequences, temp_bytes, constants, objects, kernels, host_programs } =
        program;
    let sequences = sequences.into_iter().map(|sequence| sequence.thunks);
    Ok(Program {
        compute_capability,
        thunks: read::nest(sequences, names, |thunk, name, take| Ok(Thunk { name, kind: kind(thunk, take)? }))?,
        temp_bytes: temp_bytes as usize,
        constants: each(constants, |blob| data.blob(blob))?,
        objects: each(objects, |blob| data.blob(blob))?,
        kernels: kernels.into_iter().map(read::kernel_symbol).collect(),
        host_programs: each(host_programs, |wire::HostProgram { program, signature }| {
            Ok(HostProgram {
                program: read::cpu_program(required(program, "host program")?, names, data)?,
                signature: read::signature(required(signature, "signature")?)?,
            })
        })?,
    })
}

fn kind(thunk: wire::GpuThunk, mut sequence: impl FnMut(u64) -> Result<Vec<Thunk>>) -> Result<ThunkKind> {
    Ok(match required(thunk.kind, "thunk's kind")? {
        Kind::Kernel(wire::Launch { call, blocks, threads_per_block, scalars }) => {
            let call = read::kernel_call(required(call, "kernel")?)?;
            ThunkKind::Op(GpuOp::Kernel(Launch { call, blocks, threads_per_block, scalars }))
        }
        Kind::Gemm(thunk) => ThunkKind::Op(GpuOp::Gemm(gemm(thunk)?.into())),
        Kind::Copy(wire::Copy { from, to }) => ThunkKind::Copy { from: slice(from)?, to: slice(to)? },
        Kind::Memset(wire::Memset { to, byte }) => ThunkKind::Op(GpuOp::Memset {
            to: slice(to)?,
            byte: byte.try_into().map_err(|_| malformed(format!("{byte} is not a byte")))?,
        }),
        Kind::CustomCall(wire::CustomCall { target, backend_config, operands, results }) => {
            custom_call(Callee::Handler { target, backend_config: backend_config.as_str().into() }, operands, results)?
        }
        Kind::HostProgramCall(wire::HostProgramCall { host_program, operands, results }) => {
            custom_call(Callee::HostProgram(host_program as usize), operands, results)?
        }
        Kind::Collective(thunk) => ThunkKind::Collective(read::collective(thunk)?.into()),
        Kind::RngState(thunk) => ThunkKind::RngState { output: slice(thunk.output)? },
        Kind::DeviceId(thunk) => ThunkKind::DeviceId { id: read::device_id(thunk.kind)?, output: slice(thunk.output)? },
        Kind::While(thunk) => ThunkKind::While {
            condition: sequence(thunk.condition_sequence)?,
            predicate: slice(thunk.predicate)?,
            body: sequence(thunk.body_sequence)?,
        },
        Kind::Repeat(wire::Repeat { trips, body_sequence }) => {
            ThunkKind::Repeat { trips, body: sequence(body_sequence)? }
        }
        Kind::Conditional(thunk) => {
            ThunkKind::Conditional { index: slice(thunk.index)?, branches: each(thunk.branch_sequences, sequence)? }
        }
    })
}

fn gemm(thunk: wire::Gemm) -> Result<Gemm> {
    Ok(Gemm {
        batch: thunk.batch as usize,
        rows: thunk.rows as usize,
        columns: thunk.columns as usize,
        depth: thunk.depth as usize,
        lhs: matrices(thunk.lhs)?,
        rhs: matrices(thunk.rhs)?,
        operand_type: element_type(&thunk.operand_type)?,
        output: slice(thunk.output)?,
        output_type: element_type(&thunk.output_type)?,
        allows_tf32: thunk.allows_tf32,
    })
}

fn matrices(matrices: Option<wire::gemm::Matrices>) -> Result<Matrices> {
    let matrices = required(matrices, "GEMM's operand")?;
    Ok(Matrices {
        slice: slice(matrices.slice)?,
        is_transposed: matrices.is_transposed,
        leading_stride: matrices.leading_stride as usize,
        batch_stride: matrices.batch_stride as usize,
    })
}

type Arrays = Vec<wire::custom_call::Array>;

fn custom_call(callee: Callee, operands: Arrays, results: Arrays) -> Result<ThunkKind> {
    let (operands, results) = (each(operands, read::array)?, each(results, read::array)?);
    Ok(ThunkKind::Op(GpuOp::CustomCall(CustomCall { callee, operands, results }.into())))
}
