//! Programs to the wire. Every struct is taken apart without `..`, so that a new field cannot be forgotten.

use cpu_runtime::program::{
    Allocation, Axis, Collective, Contraction, CpuOp, CustomCall, Fft, KernelCall, KernelSymbol, KeyEncoding, Padding,
    Program, Slice, Sort, SortInput, SortKey, SortOrder, SortOutput, StartIndex, Thunk, ThunkKind, TopK,
};
use executable::{DeviceId, Exchange, Pattern, Signature};
use hlo_ir::{ArrayShape, FftType};

use crate::container::Blobs;
use crate::wire::program::Platform;
use crate::wire::thunk::Kind;
use crate::{Build, wire, write_gpu};

/// Also returns the names of the thunks. The blobs that the message refers to are added to `blobs`.
pub(crate) fn program(build: &Build, blobs: &mut Blobs) -> (wire::Program, Vec<String>) {
    let Build { program, signature: parts, target, required_features, settings: _, compiler: _ } = build;
    let mut thunk_names = Vec::new();
    let platform = match program {
        crate::Program::Cpu(program) => Platform::Cpu(cpu_program(program, &mut thunk_names, blobs)),
        crate::Program::Gpu(program) => Platform::Gpu(write_gpu::program(program, &mut thunk_names, blobs)),
    };
    let program = wire::Program {
        signature: Some(signature(parts)),
        target: Some(wire::TargetMachineOptions {
            triple: target.triple().into(),
            cpu: target.cpu().into(),
            features: target.features().into(),
        }),
        required_features: required_features.clone(),
        custom_call_targets: build.custom_call_targets().into_iter().map(str::to_owned).collect(),
        platform: Some(platform),
    };
    (program, thunk_names)
}

pub(crate) fn cpu_program(program: &Program, thunk_names: &mut Vec<String>, blobs: &mut Blobs) -> wire::CpuProgram {
    let Program { thunks, temp_bytes, constants, objects, kernels } = program;
    let mut sequences = Sequences::default();
    sequences.add(thunks);
    thunk_names.append(&mut sequences.thunk_names);
    wire::CpuProgram {
        sequences: sequences.written,
        temp_bytes: *temp_bytes as u64,
        constants: constants.iter().map(|constant| blobs.add(constant)).collect(),
        objects: objects.iter().map(|object| blobs.add(object)).collect(),
        kernels: kernels.iter().map(kernel_symbol).collect(),
    }
}

pub(crate) fn kernel_symbol(KernelSymbol { object, name }: &KernelSymbol) -> wire::KernelSymbol {
    wire::KernelSymbol { object: *object as u64, name: name.clone() }
}

fn numbers(sizes: &[usize]) -> Vec<u64> {
    sizes.iter().map(|&size| size as u64).collect()
}

fn shape(shape: &ArrayShape) -> wire::Shape {
    wire::Shape {
        element_type: shape.element_type().name().into(),
        dims: numbers(shape.dims()),
        minor_to_major: numbers(shape.minor_to_major().unwrap_or_default()),
    }
}

pub(crate) fn signature(signature: &Signature) -> wire::Signature {
    let alias = |result| {
        Some(wire::signature::Alias { result: result as u64, parameter: signature.aliased_parameter(result)? as u64 })
    };
    let numbers = |sizes: &[usize]| sizes.iter().map(|&size| size as u64).collect();
    let tiles = signature.tiles().into_iter().flat_map(|tiles| tiles.parameters.iter().chain(&tiles.results));
    let tiles = tiles.map(|tiles| wire::Tiles {
        whole: Some(shape(tiles.whole())),
        counts: numbers(tiles.counts()),
        of_partitions: numbers(tiles.of_partitions()),
    });
    wire::Signature {
        tiles: tiles.collect(),
        parameters: signature.parameters().iter().map(shape).collect(),
        results: signature.results().iter().map(shape).collect(),
        aliases: (0..signature.results().len()).filter_map(alias).collect(),
        num_replicas: Some(signature.num_replicas() as u64).filter(|&count| count != 1),
        num_partitions: Some(signature.num_partitions() as u64).filter(|&count| count != 1),
    }
}

/// The names of the parameters, and those of the results.
pub(crate) fn names(signature: &Signature) -> [Vec<String>; 2] {
    let list = |count: usize, name: fn(&Signature, usize) -> Option<&str>| {
        let names = (0..count).map(|position| name(signature, position).unwrap_or_default().to_owned());
        Some(names.collect::<Vec<_>>()).filter(|names| names.iter().any(|name| !name.is_empty())).unwrap_or_default()
    };
    [
        list(signature.parameters().len(), Signature::parameter_name),
        list(signature.results().len(), Signature::result_name),
    ]
}

/// Loops nest deeper than protobuf's readers allow messages to, so their bodies are listed side by side.
#[derive(Default)]
struct Sequences {
    written: Vec<wire::Sequence>,
    thunk_names: Vec<String>,
}

impl Sequences {
    fn add(&mut self, thunks: &[Thunk]) -> u64 {
        let written =
            thunks.iter().map(|Thunk { name: _, kind }| wire::Thunk { kind: Some(self.kind(kind)) }).collect();
        self.written.push(wire::Sequence { thunks: written });
        self.thunk_names.extend(thunks.iter().map(|thunk| thunk.name.clone()));
        self.written.len() as u64 - 1
    }

    fn kind(&mut self, kind: &ThunkKind) -> Kind {
        match kind {
            &ThunkKind::Op(CpuOp::Kernel { ref call, items, grain, scratch_bytes }) => Kind::Kernel(wire::Kernel {
                call: Some(kernel_call(call)),
                items,
                grain,
                scratch_bytes: scratch_bytes as u64,
            }),
            ThunkKind::Copy { from, to } => Kind::Copy(wire::Copy { from: Some(slice(from)), to: Some(slice(to)) }),
            ThunkKind::Op(CpuOp::Contraction(thunk)) => contraction(thunk),
            ThunkKind::Op(CpuOp::Sort(thunk)) => sort(thunk),
            ThunkKind::Op(CpuOp::TopK(thunk)) => top_k(thunk),
            ThunkKind::Op(CpuOp::Fft(thunk)) => fft(thunk),
            ThunkKind::Op(CpuOp::CustomCall(thunk)) => custom_call(thunk),
            ThunkKind::Collective(thunk) => Kind::Collective(collective(thunk)),
            ThunkKind::RngState { output } => Kind::RngState(wire::RngState { output: Some(slice(output)) }),
            ThunkKind::DeviceId { id, output } => Kind::DeviceId(device_id(*id, output)),
            ThunkKind::While { condition, predicate, body } => Kind::While(wire::While {
                condition_sequence: self.add(condition),
                predicate: Some(slice(predicate)),
                body_sequence: self.add(body),
            }),
            ThunkKind::Repeat { .. } => unreachable!("neither the CPU's compiler nor its reader makes a counted loop"),
            ThunkKind::Conditional { index, branches } => Kind::Conditional(wire::Conditional {
                index: Some(slice(index)),
                branch_sequences: branches.iter().map(|branch| self.add(branch)).collect(),
            }),
        }
    }
}

pub(crate) fn slice(&Slice { allocation, offset_bytes, size_bytes }: &Slice) -> wire::Slice {
    use wire::slice::Allocation as Wire;
    let (allocation, index) = match allocation {
        Allocation::Temp => (Wire::Temp, 0),
        Allocation::Parameter(index) => (Wire::Parameter, index),
        Allocation::Result(index) => (Wire::Result, index),
        Allocation::Constant(index) => (Wire::Constant, index),
        Allocation::StopFlag => (Wire::StopFlag, 0),
    };
    let [index, offset_bytes, size_bytes] = [index, offset_bytes, size_bytes].map(|number| number as u64);
    wire::Slice { allocation: allocation.into(), index, offset_bytes, size_bytes }
}

pub(crate) fn kernel_call(KernelCall { kernel, reads, writes, alignments_bytes }: &KernelCall) -> wire::KernelCall {
    let [reads, writes] = [reads, writes].map(|slices| slices.iter().map(slice).collect());
    wire::KernelCall { kernel: *kernel as u64, reads, writes, alignments_bytes: numbers(alignments_bytes) }
}

fn contraction(thunk: &Contraction) -> Kind {
    let Contraction {
        batch,
        rows,
        columns,
        depth,
        starts,
        padding,
        lhs,
        lhs_type,
        rhs,
        rhs_type,
        output,
        output_type,
        portable,
        allows_winograd,
        epilogue,
    } = thunk;
    let axis = |&Axis { size, lhs_stride, rhs_stride }: &_| wire::contraction::Axis {
        size: size as u64,
        lhs_stride: lhs_stride as u64,
        rhs_stride: rhs_stride as u64,
    };
    let [batch, rows, columns, depth] = [batch, rows, columns, depth].map(|axes| axes.iter().map(axis).collect());
    let start = |StartIndex { axis: along, index, index_type }: &_| wire::contraction::Start {
        axis: Some(axis(along)),
        index: Some(slice(index)),
        index_type: index_type.name().into(),
    };
    let padded = |&Padding { row_axis, depth_axis, before, last }: &_| {
        let [row_axis, depth_axis, before, last] = [row_axis, depth_axis, before, last].map(|number| number as u64);
        wire::contraction::Padding { row_axis, depth_axis, before, last }
    };
    Kind::Contraction(wire::Contraction {
        batch,
        rows,
        columns,
        depth,
        starts: starts.iter().map(start).collect(),
        padding: padding.iter().map(padded).collect(),
        lhs: Some(slice(lhs)),
        lhs_type: lhs_type.name().into(),
        rhs: Some(slice(rhs)),
        rhs_type: rhs_type.name().into(),
        output: Some(slice(output)),
        output_type: output_type.name().into(),
        portable: *portable,
        allows_winograd: *allows_winograd,
        epilogue: epilogue.as_ref().map(kernel_call),
    })
}

fn sort_input(SortInput { slice: place, element_bytes }: &SortInput) -> wire::SortInput {
    wire::SortInput { slice: Some(slice(place)), element_bytes: *element_bytes as u64 }
}

/// The encoding's number, and the type that `NanLast` needs.
fn key_encoding(encoding: KeyEncoding) -> (i32, String) {
    let (encoding, float_type) = match encoding {
        KeyEncoding::Unsigned => (wire::KeyEncoding::Unsigned, ""),
        KeyEncoding::Signed => (wire::KeyEncoding::Signed, ""),
        KeyEncoding::Float => (wire::KeyEncoding::Float, ""),
        KeyEncoding::NanLast(float_type) => (wire::KeyEncoding::NanLast, float_type.name()),
    };
    (encoding.into(), float_type.into())
}

fn sort(Sort { outer, length, inner, inputs, order, outputs }: &Sort) -> Kind {
    let key = |&SortKey { input, encoding, descending }: &_| {
        let (encoding, float_type) = key_encoding(encoding);
        wire::sort::Key { input: input as u64, encoding, float_type, descending }
    };
    let output = |SortOutput { slice: place, input }: &_| wire::sort::Output {
        slice: Some(slice(place)),
        input: input.map(|input| input as u64),
    };
    Kind::Sort(wire::Sort {
        outer: *outer as u64,
        length: *length as u64,
        inner: *inner as u64,
        inputs: inputs.iter().map(sort_input).collect(),
        outputs: outputs.iter().map(output).collect(),
        order: Some(match order {
            SortOrder::Keys(keys) => wire::sort::Order::Keys(wire::sort::Keys { keys: keys.iter().map(key).collect() }),
            SortOrder::Comparator { kernel } => wire::sort::Order::ComparatorKernel(*kernel as u64),
        }),
    })
}

fn top_k(TopK { rows, length, k, input, encoding, largest, values, indices }: &TopK) -> Kind {
    let (encoding, float_type) = key_encoding(*encoding);
    Kind::TopK(wire::TopK {
        rows: *rows as u64,
        length: *length as u64,
        k: *k as u64,
        input: Some(sort_input(input)),
        encoding,
        float_type,
        largest: *largest,
        values: Some(slice(values)),
        indices: Some(slice(indices)),
    })
}

fn fft(Fft { fft_type, real_type, batch, lengths, input, output }: &Fft) -> Kind {
    let fft_type = match fft_type {
        FftType::Fft => wire::fft::Type::Fft,
        FftType::Ifft => wire::fft::Type::Ifft,
        FftType::Rfft => wire::fft::Type::Rfft,
        FftType::Irfft => wire::fft::Type::Irfft,
    };
    Kind::Fft(wire::Fft {
        fft_type: fft_type.into(),
        real_type: real_type.name().into(),
        batch: *batch as u64,
        lengths: numbers(lengths),
        input: Some(slice(input)),
        output: Some(slice(output)),
    })
}

pub(crate) fn array((dims, place): &(ArrayShape, Slice)) -> wire::custom_call::Array {
    wire::custom_call::Array { shape: Some(shape(dims)), slice: Some(slice(place)) }
}

fn custom_call(CustomCall { target, backend_config, operands, results }: &CustomCall) -> Kind {
    let [operands, results] = [operands, results].map(|arrays| arrays.iter().map(array).collect());
    let (target, backend_config) = (target.clone(), backend_config.raw().to_owned());
    Kind::CustomCall(wire::CustomCall { target, backend_config, operands, results })
}

pub(crate) fn collective(
    Collective { exchange: Exchange { pattern, groups, channel }, input, output, overlapped_thunks }: &Collective,
) -> wire::Collective {
    let pattern = match pattern {
        Pattern::AllGather => wire::collective::Pattern::AllGather,
        Pattern::AllToAll => wire::collective::Pattern::AllToAll,
        Pattern::Permute => wire::collective::Pattern::Permute,
        Pattern::Broadcast => wire::collective::Pattern::Broadcast,
    };
    let groups = groups.iter().map(|group| wire::collective::Group { devices: numbers(group) }).collect();
    let (channel, overlapped_thunks) = (*channel, *overlapped_thunks as u64);
    let (input, output) = (Some(slice(input)), Some(slice(output)));
    wire::Collective { pattern: pattern.into(), groups, input, output, channel, overlapped_thunks }
}

pub(crate) fn device_id(id: DeviceId, output: &Slice) -> wire::DeviceId {
    let kind = match id {
        DeviceId::Replica => wire::device_id::Kind::Replica,
        DeviceId::Partition => wire::device_id::Kind::Partition,
    };
    wire::DeviceId { kind: kind.into(), output: Some(slice(output)) }
}
