//! Modules from the wire.

use std::sync::Arc;

use bytes::Bytes;
use prost::Message;
use rustc_hash::{FxHashMap, FxHashSet};

use super::literal::{read_literal, read_shape};
use super::read_op::read_op;
use super::{Problem, ProtoError, Result, dims, invalid, refuse_fields, sharding, wire};
use crate::groups::count_listed_ids;
use crate::limits::{MAX_INSTRUCTIONS, MAX_NESTING};
use crate::names::sanitized;
use crate::order::{Cycle, sort_computations, sort_instructions};
use crate::spelling::TILED_BITCAST;
use crate::stack_frames::StackFrames;
use crate::text::{MeshTable, shardy_shardings};
use crate::{
    Alias, Annotations, Computation, ComputationId, InstrId, Instruction, Literal, Metadata, Module, ModuleConfig, Op,
    Operands, Shape, ShapeError,
};

/// A module, and the arrays of the arguments if it was saved with any.
#[derive(Debug)]
pub struct Snapshot {
    pub module: Module,
    pub arguments: Vec<Literal>,
}

/// Tells a binary proto from HLO text. A proto opens with the tag of one of its first three fields, and has other tags
/// that are control characters, which no text contains.
pub fn is_proto(bytes: &[u8]) -> bool {
    matches!(bytes, [0x0a | 0x12 | 0x1a, ..])
        && bytes.iter().any(|byte| byte.is_ascii_control() && !byte.is_ascii_whitespace())
}

/// Reads an `HloModuleProto`, an `HloProto` or an `HloSnapshot`, without verifying the module.
pub fn parse_proto(bytes: Bytes) -> Result<Snapshot, ProtoError> {
    let in_file = |problem: Problem| problem.at("the HLO proto");
    let (module, saved) = unwrap(bytes).map_err(in_file)?;
    let mut arguments = Vec::new();
    for (position, argument) in saved.into_iter().enumerate() {
        read_leaves(argument, 0, &mut arguments).map_err(|problem| problem.at(&format!("argument {position}")))?;
    }
    let mut ids = FxHashMap::default();
    let mut computations = Vec::new();
    for bytes in &module.computations {
        let computation = wire::Computation::decode(bytes.clone()).map_err(|error| in_file(error.into()))?;
        if ids.insert(computation.id, ComputationId::new(computations.len())).is_some() {
            return Err(invalid("another computation has the same id").at(&computation.name));
        }
        computations.push(computation);
    }
    let entry = *ids.get(&module.entry_id).ok_or_else(|| in_file(invalid("there is no entry computation")))?;
    let mut reader =
        Reader { computation_ids: ids, payloads: &module.payloads, instruction_count: 0, listed_id_count: 0 };
    let computations = computations.into_iter().map(|computation| reader.computation(computation));
    let computations = computations.collect::<Result<Vec<_>, _>>()?;
    let mut config = ModuleConfig::named(&sanitized(&module.name));
    config.aliases = module.aliases.iter().flat_map(|aliases| &aliases.entries).map(read_alias).collect();
    let attributes = module.frontend_attributes.iter().flat_map(|attributes| &attributes.entries);
    attributes
        .filter(|entry| entry.key == MeshTable::KEY)
        .for_each(|entry| config.meshes = MeshTable::read(&entry.value));
    if let Some(wire::DeviceAssignment { replica_count, partition_count }) = module.device_assignment {
        [config.replica_count, config.num_partitions] =
            [replica_count, partition_count].map(|count| count.max(1) as usize);
    }
    let (written_order, frames) = (0..computations.len(), stack_frames(module.stack_frame_index.unwrap_or_default()));
    let (module, _) = sort_computations(config, computations, written_order, entry).map_err(cycle)?;
    Ok(Snapshot { module: frames.locate_custom_calls(module), arguments })
}

fn stack_frames(wire::StackFrameIndex { file_names, locations, frames }: wire::StackFrameIndex) -> StackFrames {
    StackFrames {
        file_names: file_names.iter().map(|name| String::from_utf8_lossy(name).into_owned()).collect(),
        locations: locations.iter().map(|location| (location.file_name_id, location.line)).collect(),
        frames: frames.iter().map(|frame| frame.location_id).collect(),
    }
}

/// The first field of all three messages is either the next message or, in the module, a name. Only the tags of a
/// message are control characters.
fn unwrap(mut bytes: Bytes) -> Result<(wire::Module, Vec<Bytes>)> {
    let mut arguments = Vec::new();
    for _ in 0..2 {
        let envelope = wire::Envelope::decode(bytes.clone())?;
        if !envelope.inner.iter().any(u8::is_ascii_control) {
            break;
        }
        arguments.extend(envelope.arguments);
        bytes = envelope.inner;
    }
    Ok((wire::Module::decode(bytes)?, arguments))
}

pub(super) fn read_leaves(bytes: Bytes, depth: usize, leaves: &mut Vec<Literal>) -> Result<()> {
    ShapeError::at_most("the nesting of tuples", depth, MAX_NESTING)?;
    let literal = wire::Literal::decode(bytes)?;
    match read_shape(literal.shape.as_ref())? {
        Shape::Array(_) => read_literal(literal).map(|leaf| leaves.push(leaf)),
        _ => literal.elements.into_iter().try_for_each(|element| read_leaves(element, depth + 1, leaves)),
    }
}

pub(super) fn read_alias(alias: &wire::Alias) -> Alias {
    let index = |path: &[u64]| dims(path).into_iter().collect();
    let (output, parameter_index) = (index(&alias.output), index(&alias.source_index));
    Alias { output, parameter: alias.source as usize, parameter_index, must_alias: alias.kind == 2 }
}

fn cycle(Cycle(name): Cycle) -> ProtoError {
    invalid("it depends on itself").at(&name)
}

struct Reader<'a> {
    computation_ids: FxHashMap<u64, ComputationId>,
    payloads: &'a [Bytes],
    instruction_count: usize,
    listed_id_count: usize,
}

impl Reader<'_> {
    fn computation(&mut self, computation: wire::Computation) -> Result<Computation, ProtoError> {
        let in_computation = |problem: Problem| problem.at(&computation.name);
        // Newer versions of XLA put the computation's id in the high half of some instruction ids.
        let mut ids = FxHashMap::default();
        let mut instructions = Vec::new();
        let mut references = Vec::new();
        let mut tiled = FxHashSet::default();
        for bytes in computation.instructions {
            let mut written = wire::Instruction::decode(bytes).map_err(|error| in_computation(error.into()))?;
            let id = self.instruction(&mut written, &mut instructions).map_err(|problem| problem.at(&written.name))?;
            if ids.insert(written.id as u32, id).is_some() {
                return Err(invalid("another instruction has the same id").at(&written.name));
            }
            let layout = written.shape.and_then(|shape| shape.layout);
            tiled.extend(layout.is_some_and(|layout| !layout.tiles.is_empty()).then_some(id));
            references.push((id, written.operand_ids, written.control_predecessor_ids));
        }
        let resolve =
            |id: &u64| ids.get(&(*id as u32)).copied().ok_or_else(|| invalid(format!("no instruction has id {id}")));
        for (id, operands, predecessors) in references {
            let Instruction { name, op, operands: resolved, annotations, .. } = &mut instructions[id.index()];
            operands
                .iter()
                .try_for_each(|id| resolve(id).map(|id| resolved.push(id)))
                .map_err(|problem| problem.at(name))?;
            if matches!(op, Op::Bitcast) && resolved.iter().chain([&id]).any(|id| tiled.contains(id)) {
                return Err(Problem::Unsupported(TILED_BITCAST.into()).at(name));
            }
            if !predecessors.is_empty() {
                let predecessors =
                    predecessors.iter().map(resolve).collect::<Result<_>>().map_err(|problem| problem.at(name))?;
                Arc::make_mut(annotations.get_or_insert_default()).control_predecessors = predecessors;
            }
        }
        let root = resolve(&computation.root_id).map_err(in_computation)?;
        let (mut instructions, positions) = sort_instructions(instructions).map_err(cycle)?;
        for position in 0..instructions.len() {
            let (earlier, later) = instructions.split_at_mut(position);
            let operand = later[0].operands.first().map(|id| &earlier[id.index()].shape);
            later[0].op.drop_needless_order(operand);
        }
        Ok(Computation::new(sanitized(&computation.name).into(), instructions, InstrId::new(positions[root.index()])))
    }

    fn push(&mut self, instructions: &mut Vec<Instruction>, instruction: Instruction) -> Result<InstrId> {
        self.instruction_count += 1;
        ShapeError::at_most("the number of instructions", self.instruction_count, MAX_INSTRUCTIONS)?;
        count_listed_ids(&instruction.op, &mut self.listed_id_count)?;
        instructions.push(instruction);
        Ok(InstrId::new(instructions.len() - 1))
    }

    /// Leaves the operands and the control predecessors to the caller.
    fn instruction(&mut self, written: &mut wire::Instruction, instructions: &mut Vec<Instruction>) -> Result<InstrId> {
        let (name, shape) = (sanitized(&written.name).into(), read_shape(written.shape.as_ref())?);
        let mut backend_config = self.backend_config(written)?;
        let (op, operands) = match written.literal.take() {
            Some(literal) if written.opcode == "constant" => self.constant(literal, &shape, instructions)?,
            literal => {
                refuse_fields(&written.opcode, &[("literal", literal.is_some())])?;
                let callee = |id| {
                    self.computation_ids.get(id).copied().ok_or_else(|| invalid(format!("no computation has id {id}")))
                };
                let callees = written.callee_ids.iter().map(callee).collect::<Result<_>>()?;
                (read_op(written, &shape, callees, &mut backend_config)?, Operands::new())
            }
        };
        let metadata = written.metadata.take().unwrap_or_default();
        let entries = written.frontend_attributes.take().unwrap_or_default().entries;
        let frontend_attributes: Vec<_> = entries.into_iter().map(|entry| (entry.key, entry.value)).collect();
        let annotations = Annotations {
            metadata: Metadata {
                op_type: metadata.op_type,
                op_name: metadata.op_name,
                source_file: metadata.source_file,
                source_line: metadata.source_line.max(0) as u32,
                stack_frame_id: metadata.stack_frame_id.max(0) as u32,
            },
            sharding: written.sharding.as_ref().map(sharding::read).transpose()?.map(Box::new),
            shardy_shardings: shardy_shardings(&frontend_attributes).map_err(invalid)?,
            frontend_attributes,
            backend_config,
            control_predecessors: Vec::new(),
            is_parallel_loop: false,
        };
        let annotations = (annotations != Annotations::default()).then(|| Arc::new(annotations));
        self.push(instructions, Instruction { name, op, operands, shape, annotations })
    }

    fn backend_config(&self, written: &wire::Instruction) -> Result<String> {
        let bytes = match &written.backend_config_payload {
            Some(wire::Payload { id: Some(id), .. }) => {
                self.payloads.get(*id as usize).ok_or_else(|| invalid(format!("there is no payload {id}")))?
            }
            Some(payload) => &payload.value,
            None => &written.backend_config,
        };
        String::from_utf8(bytes.to_vec()).map_err(|_| Problem::Unsupported("a backend_config that is not UTF-8".into()))
    }

    /// A constant tuple becomes a `tuple` of constants.
    fn constant(
        &mut self,
        literal: wire::Literal,
        shape: &Shape,
        instructions: &mut Vec<Instruction>,
    ) -> Result<(Op, Operands)> {
        let Shape::Tuple(shapes) = shape else {
            return Ok((Op::Constant(Box::new(read_literal(literal)?)), Operands::new()));
        };
        let elements = literal.elements.into_iter().zip(shapes.iter()).map(|(element, shape)| {
            let (op, operands) = self.constant(wire::Literal::decode(element)?, shape, instructions)?;
            self.push(instructions, Instruction::unnamed(op, operands, shape.clone()))
        });
        Ok((Op::Tuple, elements.collect::<Result<_>>()?))
    }
}
