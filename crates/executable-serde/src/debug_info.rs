//! Debug information to and from the wire.

use bytes::Bytes;
use executable::{BufferHome, DebugInfo, InstructionRef, PlannedBuffer, Signature, ThunkOrigin};
use hlo_ir::{ComputationId, InstrId, Module};
use prost::Message;

use crate::error::{ReadError, malformed};
use crate::read::required;
use crate::wire::{self, debug_info, slice::Allocation};

pub(crate) fn encode(DebugInfo { module, thunks, buffers }: &DebugInfo) -> Bytes {
    let place = |&(computation, id): &InstructionRef| debug_info::Instruction {
        computation: computation.index() as u64,
        position: id.index() as u64,
    };
    let thunk = |ThunkOrigin { instructions, is_partial }: &_| debug_info::Thunk {
        instructions: instructions.iter().map(place).collect(),
        is_partial: *is_partial,
    };
    let buffer = |&PlannedBuffer { instruction, leaf, home, offset_bytes, size_bytes, lifetime }: &_| {
        let (allocation, index) = match home {
            BufferHome::Parameter(index) => (Allocation::Parameter, index),
            BufferHome::Result(index) => (Allocation::Result, index),
            BufferHome::Constant(index) => (Allocation::Constant, index),
            BufferHome::Temp => (Allocation::Temp, 0),
        };
        let [index, offset_bytes, size_bytes, leaf] = [index, offset_bytes, size_bytes, leaf].map(|n| n as u64);
        let slice = Some(wire::Slice { allocation: allocation.into(), index, offset_bytes, size_bytes });
        let [first_step, last_step] = lifetime.map(|step| step as u64);
        debug_info::Buffer { instruction: Some(place(&instruction)), leaf, slice, first_step, last_step }
    };
    let (thunks, buffers) = (thunks.iter().map(thunk).collect(), buffers.iter().map(buffer).collect());
    wire::DebugInfo { module: module.to_module_proto(), thunks, buffers }.encode_to_vec().into()
}

pub(crate) fn decode(encoded: &[u8], signature: &Signature) -> Result<DebugInfo, ReadError> {
    let wire::DebugInfo { module, thunks, buffers } = wire::DebugInfo::decode(encoded).map_err(malformed)?;
    let module = read_module(module.into(), signature)?;
    let place = |debug_info::Instruction { computation, position }| {
        let (computation, position) = (computation as usize, position as usize);
        let found = module.computations().get(computation).and_then(|whole| whole.instructions().get(position));
        found.ok_or_else(|| malformed("its debug information names an instruction that does not exist"))?;
        Ok::<_, ReadError>((ComputationId::new(computation), InstrId::new(position)))
    };
    let thunks = thunks.into_iter().map(|debug_info::Thunk { instructions, is_partial }| {
        Ok(ThunkOrigin { instructions: instructions.into_iter().map(place).collect::<Result<_, _>>()?, is_partial })
    });
    let buffers = buffers.into_iter().map(|debug_info::Buffer { instruction, leaf, slice, first_step, last_step }| {
        let slice = required(slice, "slice")?;
        let home = match slice.allocation() {
            Allocation::Parameter => BufferHome::Parameter(slice.index as usize),
            Allocation::Result => BufferHome::Result(slice.index as usize),
            Allocation::Constant => BufferHome::Constant(slice.index as usize),
            Allocation::Temp => BufferHome::Temp,
            Allocation::StopFlag => return Err(malformed("a buffer is planned in the stop flag")),
        };
        Ok(PlannedBuffer {
            instruction: place(required(instruction, "instruction")?)?,
            leaf: leaf as usize,
            home,
            offset_bytes: slice.offset_bytes as usize,
            size_bytes: slice.size_bytes as usize,
            lifetime: [first_step as usize, last_step as usize],
        })
    });
    let (thunks, buffers) = (thunks.collect::<Result<_, ReadError>>()?, buffers.collect::<Result<_, ReadError>>()?);
    Ok(DebugInfo { module, thunks, buffers })
}

pub(crate) fn read_module(encoded: Bytes, signature: &Signature) -> Result<Module, ReadError> {
    let (mut config, computations, entry) = hlo_ir::parse_proto(encoded).map_err(malformed)?.module.into_parts();
    (config.replica_count, config.num_partitions) = (signature.num_replicas(), signature.num_partitions());
    let module = Module::new(config, computations, entry);
    hlo_ir::verify(&module).map_err(malformed)?;
    Ok(module)
}
