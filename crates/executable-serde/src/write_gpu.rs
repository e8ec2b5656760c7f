//! GPU programs to the wire. Every struct is taken apart without `..`, so that a new field cannot be forgotten.

use gpu_runtime::program::{Callee, CustomCall, Gemm, GpuOp, HostProgram, Launch, Matrices, Program, Thunk, ThunkKind};

use crate::container::Blobs;
use crate::wire;
use crate::wire::gpu_thunk::Kind;
use crate::write::{self, slice};

pub(crate) fn program(program: &Program, thunk_names: &mut Vec<String>, blobs: &mut Blobs) -> wire::GpuProgram {
    let Program { compute_capability, thunks, temp_bytes, constants, objects, kernels, host_programs } = program;
    let mut sequences = Sequences { written: Vec::new(), thunk_names };
    sequences.add(thunks);
    wire::GpuProgram {
        compute_capability: *compute_capability,
        sequences: sequences.written,
        temp_bytes: *temp_bytes as u64,
        constants: constants.iter().map(|constant| blobs.add(constant)).collect(),
        objects: objects.iter().map(|object| blobs.add(object)).collect(),
        kernels: kernels.iter().map(write::kernel_symbol).collect(),
        host_programs: host_programs
            .iter()
            .map(|HostProgram { program, signature }| wire::HostProgram {
                program: Some(write::cpu_program(program, thunk_names, blobs)),
                signature: Some(write::signature(signature)),
            })
            .collect(),
    }
}

struct Sequences<'a> {
    written: Vec<wire::GpuSequence>,
    thunk_names: &'a mut Vec<String>,
}

impl Sequences<'_> {
    fn add(&mut self, thunks: &[Thunk]) -> u64 {
        let written =
            thunks.iter().map(|Thunk { name: _, kind }| wire::GpuThunk { kind: Some(self.kind(kind)) }).collect();
        self.written.push(wire::GpuSequence { thunks: written });
        self.thunk_names.extend(thunks.iter().map(|thunk| thunk.name.clone()));
        self.written.len() as u64 - 1
    }

    fn kind(&mut self, kind: &ThunkKind) -> Kind {
        match kind {
            ThunkKind::Op(GpuOp::Kernel(thunk)) => launch(thunk),
            ThunkKind::Op(GpuOp::Gemm(thunk)) => gemm(thunk),
            ThunkKind::Copy { from, to } => Kind::Copy(wire::Copy { from: Some(slice(from)), to: Some(slice(to)) }),
            ThunkKind::Op(GpuOp::Memset { to, byte }) => {
                Kind::Memset(wire::Memset { to: Some(slice(to)), byte: (*byte).into() })
            }
            ThunkKind::Op(GpuOp::CustomCall(thunk)) => custom_call(thunk),
            ThunkKind::Collective(thunk) => Kind::Collective(write::collective(thunk)),
            ThunkKind::RngState { output } => Kind::RngState(wire::RngState { output: Some(slice(output)) }),
            ThunkKind::DeviceId { id, output } => Kind::DeviceId(write::device_id(*id, output)),
            ThunkKind::While { condition, predicate, body } => Kind::While(wire::While {
                condition_sequence: self.add(condition),
                predicate: Some(slice(predicate)),
                body_sequence: self.add(body),
            }),
            ThunkKind::Repeat { trips, body } => {
                Kind::Repeat(wire::Repeat { trips: *trips, body_sequence: self.add(body) })
            }
            ThunkKind::Conditional { index, branches } => Kind::Conditional(wire::Conditional {
                index: Some(slice(index)),
                branch_sequences: branches.iter().map(|branch| self.add(branch)).collect(),
            }),
        }
    }
}

fn launch(&Launch { ref call, blocks, threads_per_block, ref scalars }: &Launch) -> Kind {
    let call = Some(write::kernel_call(call));
    Kind::Kernel(wire::Launch { call, blocks, threads_per_block, scalars: scalars.clone() })
}

fn gemm(thunk: &Gemm) -> Kind {
    let &Gemm { batch, rows, columns, depth, lhs, rhs, operand_type, output, output_type, allows_tf32 } = thunk;
    let matrices = |Matrices { slice: place, is_transposed, leading_stride, batch_stride }| wire::gemm::Matrices {
        slice: Some(slice(&place)),
        is_transposed,
        leading_stride: leading_stride as u64,
        batch_stride: batch_stride as u64,
    };
    Kind::Gemm(wire::Gemm {
        batch: batch as u64,
        rows: rows as u64,
        columns: columns as u64,
        depth: depth as u64,
        lhs: Some(matrices(lhs)),
        rhs: Some(matrices(rhs)),
        operand_type: operand_type.name().into(),
        output: Some(slice(&output)),
        output_type: output_type.name().into(),
        allows_tf32,
    })
}

fn custom_call(CustomCall { callee, operands, results }: &CustomCall) -> Kind {
    let [operands, results] = [operands, results].map(|arrays| arrays.iter().map(write::array).collect());
    match callee.clone() {
        Callee::Handler { target, backend_config } => Kind::CustomCall(wire::CustomCall {
            target,
            backend_config: backend_config.raw().to_owned(),
            operands,
            results,
        }),
        Callee::HostProgram(index) => {
            Kind::HostProgramCall(wire::HostProgramCall { host_program: index as u64, operands, results })
        }
    }
}
