//! Programs from the wire.

use cpu_runtime::program::{
    Allocation, Axis, Collective, Contraction, CpuOp, CustomCall, Fft, KernelCall, KernelSymbol, KeyEncoding, Padding,
    Program, Slice, Sort, SortInput, SortKey, SortOrder, SortOutput, StartIndex, Thunk, ThunkKind, TopK,
};
use executable::{DeviceId, Exchange, Pattern, Signature};
use hlo_ir::limits::{MAX_ARRAY_BYTES, MAX_RANK};
use hlo_ir::sharding::{PortTiles, Tiles};
use hlo_ir::{ArrayShape, ElementType, FftType};
use prost::Message;
use runtime_core::MAX_NESTING;

use crate::container::Data;
use crate::error::{ReadError, malformed};
use crate::wire::program::Platform;
use crate::wire::thunk::Kind;
use crate::{read_gpu, wire};

const _: () = assert!(usize::BITS == u64::BITS, "sizes on the wire are cast to usize");

pub(crate) type Result<T> = std::result::Result<T, ReadError>;

pub(crate) fn required<T>(field: Option<T>, name: &str) -> Result<T> {
    field.ok_or_else(|| malformed(format!("a {name} is missing")))
}

pub(crate) fn each<T, U>(items: Vec<T>, read: impl FnMut(T) -> Result<U>) -> Result<Vec<U>> {
    items.into_iter().map(read).collect()
}

fn known<T: TryFrom<i32>>(number: i32, name: &str) -> Result<T> {
    T::try_from(number).map_err(|_| ReadError::Unknown(format!("{name} {number}")))
}

pub(crate) fn element_type(name: &str) -> Result<ElementType> {
    ElementType::from_name(name).ok_or_else(|| ReadError::Unknown(format!("the element type {name:?}")))
}

fn sizes(numbers: &[u64]) -> Vec<usize> {
    numbers.iter().map(|&number| number as usize).collect()
}

fn shape(shape: wire::Shape) -> Result<ArrayShape> {
    let (array, layout) =
        (ArrayShape::new(element_type(&shape.element_type)?, &sizes(&shape.dims)), sizes(&shape.minor_to_major));
    let size_bytes =
        array.dims().iter().try_fold(array.element_type().size_bytes(), |size, &dim| size.checked_mul(dim.max(1)));
    if array.rank() > MAX_RANK || size_bytes.is_none_or(|size| size > MAX_ARRAY_BYTES) {
        Err(malformed("an array is too large"))
    } else if layout.is_empty() {
        Ok(array)
    } else if layout.len() == array.rank() && (0..array.rank()).all(|dim| layout.contains(&dim)) {
        Ok(array.with_layout(&layout))
    } else {
        Err(malformed(format!("the layout of {array} is no order of its dimensions")))
    }
}

pub(crate) fn signature(signature: wire::Signature) -> Result<Signature> {
    let wire::Signature { parameters, results, aliases, num_replicas, num_partitions, tiles } = signature;
    let [replicas, partitions] = [num_replicas, num_partitions].map(|count| count.unwrap_or(1) as usize);
    let aliases: Vec<_> = aliases.iter().map(|alias| (alias.result as usize, alias.parameter as usize)).collect();
    let mut tiles = each(tiles, self::tiles)?;
    let tiles = (!tiles.is_empty()).then(|| {
        let results = tiles.split_off(parameters.len().min(tiles.len()));
        PortTiles { parameters: tiles, results }.into()
    });
    let signature = Signature::new(&each(parameters, shape)?, &each(results, shape)?, &aliases);
    signature
        .and_then(|signature| signature.with_device_counts(replicas, partitions)?.with_tiles(tiles))
        .map_err(malformed)
}

fn tiles(wire::Tiles { whole, counts, of_partitions }: wire::Tiles) -> Result<Tiles> {
    let whole = shape(required(whole, "whole array")?)?.without_layout();
    Tiles::new(whole, sizes(&counts).into(), sizes(&of_partitions))
        .ok_or_else(|| malformed("an array's tiles do not cover it"))
}

pub(crate) fn named(signature: Signature, parameters: Vec<String>, results: Vec<String>) -> Result<Signature> {
    let list = |names: Vec<String>, count: usize| {
        if !names.is_empty() && names.len() != count {
            return Err(malformed("its arrays and their names differ in number"));
        }
        Ok(names.into_iter().map(|name| Some(name).filter(|name| !name.is_empty())).collect())
    };
    let (parameters, results) =
        (list(parameters, signature.parameters().len())?, list(results, signature.results().len())?);
    Ok(signature.with_names(parameters, results))
}

/// Refuses a message that has a field which this build does not know.
pub(crate) fn message(encoded: &[u8]) -> Result<wire::Executable> {
    let message = wire::Executable::decode(encoded).map_err(malformed)?;
    // Decoding drops unknown fields, so a message that had any now encodes shorter.
    if message.encoded_len() != encoded.len() {
        return Err(ReadError::Unknown("one of its thunks or fields".into()));
    }
    Ok(message)
}

/// The names that no thunk has taken yet.
pub(crate) type ThunkNames = std::vec::IntoIter<String>;

fn wrong_name_count() -> ReadError {
    malformed("its thunks and their names differ in number")
}

pub(crate) fn program(program: Platform, thunk_names: Vec<String>, data: &Data) -> Result<crate::Program> {
    let mut names = thunk_names.into_iter();
    let program = match program {
        Platform::Cpu(program) => crate::Program::Cpu(cpu_program(program, &mut names, data)?),
        Platform::Gpu(program) => crate::Program::Gpu(read_gpu::program(program, &mut names, data)?),
    };
    if names.next().is_some() { Err(wrong_name_count()) } else { Ok(program) }
}

pub(crate) fn cpu_program(program: wire::CpuProgram, names: &mut ThunkNames, data: &Data) -> Result<Program> {
    let wire::CpuProgram { sequences, temp_bytes, constants, objects, kernels } = program;
    let sequences = sequences.into_iter().map(|sequence| sequence.thunks);
    Ok(Program {
        thunks: nest(sequences, names, |thunk, name, take| Ok(Thunk { name, kind: kind(thunk, take)? }))?,
        temp_bytes: temp_bytes as usize,
        constants: each(constants, |blob| data.blob(blob))?,
        objects: each(objects, |blob| data.blob(blob))?,
        kernels: kernels.into_iter().map(kernel_symbol).collect(),
    })
}

pub(crate) fn kernel_symbol(wire::KernelSymbol { object, name }: wire::KernelSymbol) -> KernelSymbol {
    KernelSymbol { object: object as usize, name }
}

/// Rebuilds the tree of thunks. The file lists sequences side by side, inner ones first, and a loop or a conditional
/// refers to them by index. This moves each sequence into the thunk that refers to it, and returns the outermost.
pub(crate) fn nest<W, T>(
    sequences: impl Iterator<Item = Vec<W>>,
    names: &mut ThunkNames,
    read_thunk: impl Fn(W, String, &mut dyn FnMut(u64) -> Result<Vec<T>>) -> Result<T>,
) -> Result<Vec<T>> {
    // The sequences that no thunk has taken yet, each with the depth of its nesting.
    let mut unused: Vec<Option<(Vec<T>, usize)>> = Vec::new();
    for sequence in sequences {
        let mut depth = 0;
        let mut take = |index: u64| match unused.get_mut(index as usize).and_then(Option::take) {
            Some((_, MAX_NESTING..)) => Err(malformed(format!("its thunks nest more than {MAX_NESTING} deep"))),
            Some((thunks, inner_depth)) => {
                depth = depth.max(inner_depth + 1);
                Ok(thunks)
            }
            None => Err(malformed(format!("sequence {index} is used twice, or before it is listed"))),
        };
        let thunks = each(sequence, |thunk| read_thunk(thunk, names.next().ok_or_else(wrong_name_count)?, &mut take))?;
        unused.push(Some((thunks, depth)));
    }
    let (main, _) = required(unused.pop().flatten(), "sequence")?;
    if unused.iter().any(Option::is_some) { Err(malformed("a sequence is never used")) } else { Ok(main) }
}

fn kind(thunk: wire::Thunk, mut sequence: impl FnMut(u64) -> Result<Vec<Thunk>>) -> Result<ThunkKind> {
    Ok(match required(thunk.kind, "thunk's kind")? {
        Kind::Kernel(wire::Kernel { call, items, grain, scratch_bytes }) => {
            let call = kernel_call(required(call, "kernel")?)?;
            ThunkKind::Op(CpuOp::Kernel { call, items, grain, scratch_bytes: scratch_bytes as usize })
        }
        Kind::Copy(wire::Copy { from, to }) => ThunkKind::Copy { from: slice(from)?, to: slice(to)? },
        Kind::Contraction(thunk) => ThunkKind::Op(CpuOp::Contraction(contraction(thunk)?.into())),
        Kind::Sort(thunk) => ThunkKind::Op(CpuOp::Sort(sort(thunk)?.into())),
        Kind::TopK(thunk) => ThunkKind::Op(CpuOp::TopK(top_k(thunk)?.into())),
        Kind::Fft(thunk) => ThunkKind::Op(CpuOp::Fft(fft(thunk)?.into())),
        Kind::CustomCall(thunk) => ThunkKind::Op(CpuOp::CustomCall(custom_call(thunk)?.into())),
        Kind::Collective(thunk) => ThunkKind::Collective(collective(thunk)?.into()),
        Kind::RngState(thunk) => ThunkKind::RngState { output: slice(thunk.output)? },
        Kind::DeviceId(thunk) => ThunkKind::DeviceId { id: device_id(thunk.kind)?, output: slice(thunk.output)? },
        Kind::While(thunk) => ThunkKind::While {
            condition: sequence(thunk.condition_sequence)?,
            predicate: slice(thunk.predicate)?,
            body: sequence(thunk.body_sequence)?,
        },
        Kind::Conditional(thunk) => {
            ThunkKind::Conditional { index: slice(thunk.index)?, branches: each(thunk.branch_sequences, sequence)? }
        }
    })
}

pub(crate) fn slice(slice: impl Into<Option<wire::Slice>>) -> Result<Slice> {
    use wire::slice::Allocation as Wire;
    let wire::Slice { allocation, index, offset_bytes, size_bytes } = required(slice.into(), "slice")?;
    let allocation = match known(allocation, "the kind of allocation")? {
        Wire::Temp => Allocation::Temp,
        Wire::Parameter => Allocation::Parameter(index as usize),
        Wire::Result => Allocation::Result(index as usize),
        Wire::Constant => Allocation::Constant(index as usize),
        Wire::StopFlag => Allocation::StopFlag,
    };
    Ok(Slice { allocation, offset_bytes: offset_bytes as usize, size_bytes: size_bytes as usize })
}

pub(crate) fn kernel_call(call: wire::KernelCall) -> Result<KernelCall> {
    let wire::KernelCall { kernel, reads, writes, alignments_bytes } = call;
    Ok(KernelCall {
        kernel: kernel as usize,
        reads: each(reads, slice)?,
        writes: each(writes, slice)?,
        alignments_bytes: sizes(&alignments_bytes),
    })
}

fn contraction(thunk: wire::Contraction) -> Result<Contraction> {
    let axis = |wire::contraction::Axis { size, lhs_stride, rhs_stride }| Axis {
        size: size as usize,
        lhs_stride: lhs_stride as usize,
        rhs_stride: rhs_stride as usize,
    };
    let [batch, rows, columns, depth] =
        [thunk.batch, thunk.rows, thunk.columns, thunk.depth].map(|axes| axes.into_iter().map(axis).collect());
    let start = |start: wire::contraction::Start| {
        let (index, index_type) = (slice(start.index)?, element_type(&start.index_type)?);
        Ok(StartIndex { axis: axis(required(start.axis, "start's axis")?), index, index_type })
    };
    let padded = |wire::contraction::Padding { row_axis, depth_axis, before, last }| {
        let [row_axis, depth_axis, before, last] = [row_axis, depth_axis, before, last].map(|number| number as usize);
        Padding { row_axis, depth_axis, before, last }
    };
    Ok(Contraction {
        batch,
        rows,
        columns,
        depth,
        starts: each(thunk.starts, start)?,
        padding: thunk.padding.into_iter().map(padded).collect(),
        lhs: slice(thunk.lhs)?,
        lhs_type: element_type(&thunk.lhs_type)?,
        rhs: slice(thunk.rhs)?,
        rhs_type: element_type(&thunk.rhs_type)?,
        output: slice(thunk.output)?,
        output_type: element_type(&thunk.output_type)?,
        portable: thunk.portable,
        allows_winograd: thunk.allows_winograd,
        epilogue: thunk.epilogue.map(kernel_call).transpose()?,
    })
}

fn sort_input(input: wire::SortInput) -> Result<SortInput> {
    Ok(SortInput { slice: slice(input.slice)?, element_bytes: input.element_bytes as usize })
}

fn key_encoding(encoding: i32, float_type: &str) -> Result<KeyEncoding> {
    Ok(match known(encoding, "the encoding of keys")? {
        wire::KeyEncoding::Unsigned => KeyEncoding::Unsigned,
        wire::KeyEncoding::Signed => KeyEncoding::Signed,
        wire::KeyEncoding::Float => KeyEncoding::Float,
        wire::KeyEncoding::NanLast => KeyEncoding::NanLast(element_type(float_type)?),
    })
}

fn sort(thunk: wire::Sort) -> Result<Sort> {
    let key = |wire::sort::Key { input, encoding, float_type, descending }| {
        Ok(SortKey { input: input as usize, encoding: key_encoding(encoding, &float_type)?, descending })
    };
    let output = |output: wire::sort::Output| {
        Ok(SortOutput { slice: slice(output.slice)?, input: output.input.map(|input| input as usize) })
    };
    Ok(Sort {
        outer: thunk.outer as usize,
        length: thunk.length as usize,
        inner: thunk.inner as usize,
        inputs: each(thunk.inputs, sort_input)?,
        outputs: each(thunk.outputs, output)?,
        order: match required(thunk.order, "sort's order")? {
            wire::sort::Order::Keys(order) => SortOrder::Keys(each(order.keys, key)?),
            wire::sort::Order::ComparatorKernel(kernel) => SortOrder::Comparator { kernel: kernel as usize },
        },
    })
}

fn top_k(thunk: wire::TopK) -> Result<TopK> {
    Ok(TopK {
        rows: thunk.rows as usize,
        length: thunk.length as usize,
        k: thunk.k as usize,
        input: sort_input(required(thunk.input, "top-k's input")?)?,
        encoding: key_encoding(thunk.encoding, &thunk.float_type)?,
        largest: thunk.largest,
        values: slice(thunk.values)?,
        indices: slice(thunk.indices)?,
    })
}

fn fft(thunk: wire::Fft) -> Result<Fft> {
    Ok(Fft {
        fft_type: match known(thunk.fft_type, "the type of FFT")? {
            wire::fft::Type::Fft => FftType::Fft,
            wire::fft::Type::Ifft => FftType::Ifft,
            wire::fft::Type::Rfft => FftType::Rfft,
            wire::fft::Type::Irfft => FftType::Irfft,
        },
        real_type: element_type(&thunk.real_type)?,
        batch: thunk.batch as usize,
        lengths: sizes(&thunk.lengths),
        input: slice(thunk.input)?,
        output: slice(thunk.output)?,
    })
}

pub(crate) fn array(array: wire::custom_call::Array) -> Result<(ArrayShape, Slice)> {
    Ok((shape(required(array.shape, "shape")?)?, slice(array.slice)?))
}

fn custom_call(wire::CustomCall { target, backend_config, operands, results }: wire::CustomCall) -> Result<CustomCall> {
    Ok(CustomCall {
        target,
        backend_config: backend_config.as_str().into(),
        operands: each(operands, array)?,
        results: each(results, array)?,
    })
}

pub(crate) fn collective(thunk: wire::Collective) -> Result<Collective> {
    let wire::Collective { pattern, groups, input, output, channel, overlapped_thunks } = thunk;
    let pattern = match known(pattern, "the pattern of collective")? {
        wire::collective::Pattern::AllGather => Pattern::AllGather,
        wire::collective::Pattern::AllToAll => Pattern::AllToAll,
        wire::collective::Pattern::Permute => Pattern::Permute,
        wire::collective::Pattern::Broadcast => Pattern::Broadcast,
    };
    let exchange = Exchange { pattern, groups: groups.iter().map(|group| sizes(&group.devices)).collect(), channel };
    Ok(Collective {
        exchange,
        input: slice(input)?,
        output: slice(output)?,
        overlapped_thunks: overlapped_thunks as usize,
    })
}

pub(crate) fn device_id(kind: i32) -> Result<DeviceId> {
    Ok(match known(kind, "the kind of device id")? {
        wire::device_id::Kind::Replica => DeviceId::Replica,
        wire::device_id::Kind::Partition => DeviceId::Partition,
    })
}
