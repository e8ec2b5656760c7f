//! Verified modules to the wire.

use bytes::Bytes;
use prost::Message;

use super::literal::{write_literal, write_shape};
use super::write_op::write_op;
use super::{numbers, sharding, wire};
use crate::names::{sanitized, unique_names};
use crate::{Computation, ComputationId, InstrId, Instruction, Literal, Module, Op, Shape};

impl Module {
    /// This module as an `HloModuleProto`, without the counts of devices.
    pub fn to_module_proto(&self) -> Vec<u8> {
        // XLA wants names to be unique in the whole module, and ids to be too.
        let computation_names = unique_names(self.computations().iter().map(|computation| &**computation.name()));
        let instructions = self.computations().iter().flat_map(Computation::instructions);
        let names = unique_names(instructions.map(|instruction| &*instruction.name));
        let (proto_id, mut first) = (self.proto_ids(), 0);
        let computations = self.computations().iter().enumerate().map(|(position, computation)| {
            let id_of = |id: &InstrId| proto_id(ComputationId::new(position), *id);
            let instructions = computation.iter().map(|(id, instruction)| {
                let mut callee_ids: Vec<_> = instruction.op.callees().map(|callee| callee.index() as u64 + 1).collect();
                if matches!(instruction.op, Op::While { .. }) {
                    callee_ids.reverse();
                }
                encoded(&wire::Instruction {
                    name: names[first + id.index()].to_string(),
                    id: id_of(&id),
                    operand_ids: instruction.operands.iter().map(id_of).collect(),
                    control_predecessor_ids: instruction.control_predecessors().iter().map(id_of).collect(),
                    callee_ids,
                    metadata: write_metadata(instruction),
                    ..write_meaning(instruction)
                })
            });
            let written = wire::Computation {
                name: computation_names[position].to_string(),
                instructions: instructions.collect(),
                program_shape: Some(program_shape(computation)),
                id: position as u64 + 1,
                root_id: id_of(&computation.root()),
            };
            first += computation.instructions().len();
            encoded(&written)
        });
        let aliases = self.config().aliases.iter().map(|alias| wire::Alias {
            output: numbers(&alias.output),
            source: alias.parameter as u64,
            source_index: numbers(&alias.parameter_index),
            kind: 1 + u32::from(alias.must_alias),
        });
        let module = wire::Module {
            name: sanitized(&self.config().name).into_owned(),
            entry_name: computation_names[self.entry_id().index()].to_string(),
            computations: computations.collect(),
            program_shape: Some(program_shape(self.entry())),
            entry_id: self.entry_id().index() as u64 + 1,
            aliases: Some(wire::Aliases { entries: aliases.collect() }),
            device_assignment: None,
            stack_frame_index: None,
            frontend_attributes: self.config().meshes.text().map(|value| wire::FrontendAttributes {
                entries: vec![wire::frontend_attributes::Entry { key: crate::text::MeshTable::KEY.to_owned(), value }],
            }),
            payloads: Vec::new(),
        };
        module.encode_to_vec()
    }

    /// Tells the id that an instruction has in this module's proto.
    pub fn proto_ids(&self) -> impl Fn(ComputationId, InstrId) -> u64 + use<> {
        let mut firsts = vec![1];
        for (position, computation) in self.computations().iter().enumerate() {
            firsts.push(firsts[position] + computation.instructions().len());
        }
        move |computation: ComputationId, id: InstrId| (firsts[computation.index()] + id.index()) as u64
    }

    /// This module as an `HloProto`.
    pub fn to_hlo_proto(&self) -> Vec<u8> {
        wire::Envelope { inner: self.to_module_proto().into(), arguments: Vec::new() }.encode_to_vec()
    }

    /// This module as an `HloSnapshot`. The caller has checked that `arguments` match the leaves of the parameters.
    pub fn to_snapshot_proto(&self, arguments: &[Literal]) -> Vec<u8> {
        let (entry, mut leaves) = (self.entry(), arguments.iter());
        let arguments = entry.parameters().iter().map(|&id| write_argument(&entry[id].shape, &mut leaves));
        wire::Envelope { inner: self.to_hlo_proto().into(), arguments: arguments.collect() }.encode_to_vec()
    }
}

impl Instruction {
    /// An encoding of all but the name, the metadata, and the references to instructions and computations. It is the
    /// same whichever form the instruction was read from, and fingerprints rely on its never changing.
    pub fn canonical_bytes(&self) -> Vec<u8> {
        let mut written = write_meaning(self);
        if let Some(attributes) = &mut written.frontend_attributes {
            attributes.entries.sort_by(|a, b| a.key.cmp(&b.key));
        }
        // Published fingerprints do not cover a sharding with a negative device.
        let sharding = self.annotations.as_ref().and_then(|annotations| annotations.sharding.as_ref());
        if sharding.is_some_and(|sharding| sharding.names_reserved_device()) {
            written.sharding = None;
        }
        written.encode_to_vec()
    }
}

impl Shape {
    /// A serialized `ShapeProto`.
    pub fn to_proto(&self) -> Vec<u8> {
        write_shape(self).encode_to_vec()
    }
}

fn encoded(message: &impl Message) -> Bytes {
    message.encode_to_vec().into()
}

fn program_shape(computation: &Computation) -> wire::ProgramShape {
    let parameters = || computation.parameters().iter().map(|&id| &computation[id]);
    wire::ProgramShape {
        parameters: parameters().map(|parameter| write_shape(&parameter.shape)).collect(),
        result: Some(write_shape(computation.result_shape())),
        parameter_names: parameters().map(|parameter| parameter.name.to_string()).collect(),
    }
}

fn write_argument<'a>(shape: &Shape, leaves: &mut impl Iterator<Item = &'a Literal>) -> Bytes {
    if let Shape::Array(array) = shape {
        return encoded(&write_literal(leaves.next().expect("the caller has checked the arguments"), array));
    }
    let elements = shape.as_tuple().unwrap_or_default().iter().map(|element| write_argument(element, leaves));
    encoded(&wire::Literal { shape: Some(write_shape(shape)), elements: elements.collect(), ..Default::default() })
}

fn write_metadata(instruction: &Instruction) -> Option<wire::Metadata> {
    let metadata = &instruction.annotations.as_ref()?.metadata;
    Some(wire::Metadata {
        op_type: metadata.op_type.clone(),
        op_name: metadata.op_name.clone(),
        source_file: metadata.source_file.clone(),
        source_line: metadata.source_line as i32,
        stack_frame_id: metadata.stack_frame_id as i32,
    })
}

fn write_meaning(instruction: &Instruction) -> wire::Instruction {
    let (opcode, shape) = (instruction.op.name().to_owned(), Some(write_shape(&instruction.shape)));
    let mut written = wire::Instruction { opcode, shape, ..Default::default() };
    if let Some(annotations) = &instruction.annotations {
        let entry = |(key, value): &(String, String)| wire::frontend_attributes::Entry {
            key: key.clone(),
            value: value.clone(),
        };
        let entries: Vec<_> = annotations.frontend_attributes.iter().map(entry).collect();
        written.frontend_attributes = (!entries.is_empty()).then_some(wire::FrontendAttributes { entries });
        written.sharding = annotations.sharding.as_deref().map(sharding::write);
        written.backend_config = annotations.backend_config.clone().into();
    }
    write_op(instruction, &mut written);
    written
}
