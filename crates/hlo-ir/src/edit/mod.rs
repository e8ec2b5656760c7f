//! Changes that a user asks for, to replay or to debug a verified module. They need no compiler.

mod barriers;
pub(crate) mod feeds;
mod loops;
mod parameters;
mod tokens;

use std::sync::Arc;

pub use barriers::isolate_instructions;
pub use feeds::{OUTFEED_SINK, find_feed, remove_feeds};
pub use loops::force_trip_counts;
pub use parameters::bind_parameters;
pub use tokens::{OPERAND_TOKENS, RESULT_TOKENS, record_token_positions, token_positions};

use crate::{Computation, ComputationId, CustomCall, InstrId, Instruction, Literal, Metadata, Module, Op, Shape};

/// Lets `edit` change the name and the metadata of each custom call that has annotations. The module need not be verified.
pub fn edit_custom_calls(module: Module, mut edit: impl FnMut(&CustomCall, &mut Arc<str>, &mut Metadata)) -> Module {
    let (config, computations, entry) = module.into_parts();
    let edited = computations.into_iter().map(|computation| {
        let (name, root) = (computation.name().clone(), computation.root());
        let mut instructions = computation.into_instructions();
        for instruction in &mut instructions {
            if let (Op::CustomCall(call), Some(annotations)) = (&instruction.op, &mut instruction.annotations) {
                edit(call, &mut instruction.name, &mut Arc::make_mut(annotations).metadata);
            }
        }
        Computation::new(name, instructions, root)
    });
    Module::new(config, edited.collect(), entry)
}

/// A computation being written.
struct Builder {
    instructions: Vec<Instruction>,
    /// New instructions are named after the one that they replace.
    origin: Arc<str>,
}

impl Builder {
    fn new(origin: &Arc<str>) -> Self {
        Self { instructions: Vec::new(), origin: origin.clone() }
    }

    fn append(&mut self, instruction: Instruction) -> InstrId {
        self.instructions.push(instruction);
        InstrId::new(self.instructions.len() - 1)
    }

    fn push(&mut self, op: Op, operands: &[InstrId], shape: Shape) -> InstrId {
        self.append(Instruction { name: self.origin.clone(), op, operands: operands.into(), shape, annotations: None })
    }

    fn shape(&self, id: InstrId) -> Shape {
        self.instructions[id.index()].shape.clone()
    }

    fn constant(&mut self, literal: Literal) -> InstrId {
        let shape = literal.shape().clone().into();
        self.push(Op::Constant(Box::new(literal)), &[], shape)
    }

    fn tuple(&mut self, elements: &[InstrId]) -> InstrId {
        let shape = Shape::tuple(elements.iter().map(|&element| self.shape(element)));
        self.push(Op::Tuple, elements, shape)
    }

    /// Copies the instructions of `source`. Each goes through `place` with its operands renumbered, which returns what
    /// stands for it. Returns what stands for the root.
    fn copy(&mut self, source: Computation, mut place: impl FnMut(&mut Self, Instruction) -> InstrId) -> InstrId {
        let (root, mut placed) = (source.root(), Vec::<InstrId>::new());
        for mut instruction in source.into_instructions() {
            let ordered = instruction.annotations.as_mut().filter(|found| !found.control_predecessors.is_empty());
            let predecessors = ordered.into_iter().flat_map(|found| &mut Arc::make_mut(found).control_predecessors);
            for id in instruction.operands.iter_mut().chain(predecessors) {
                *id = placed[id.index()];
            }
            self.origin = instruction.name.clone();
            placed.push(place(self, instruction));
        }
        placed[root.index()]
    }

    fn finish(self, name: Arc<str>, root: InstrId, computations: &mut Vec<Computation>) -> ComputationId {
        computations.push(Computation::new(name, self.instructions, root));
        ComputationId::new(computations.len() - 1)
    }
}

/// Writes a module again through `place`, as [`Builder::copy`] does. It is told the position of the old computation,
/// and may add to the new computations.
fn rebuild(
    module: Module,
    mut place: impl FnMut(&mut Builder, Instruction, usize, &mut Vec<Computation>) -> InstrId,
) -> Module {
    let (config, old, entry) = module.into_parts();
    let (mut computations, mut new_ids) = (Vec::new(), Vec::<ComputationId>::new());
    for (position, computation) in old.into_iter().enumerate() {
        let name = computation.name().clone();
        let mut builder = Builder::new(&name);
        let root = builder.copy(computation, |builder, mut instruction| {
            instruction.op.callees_mut().into_iter().for_each(|callee| *callee = new_ids[callee.index()]);
            place(builder, instruction, position, &mut computations)
        });
        new_ids.push(builder.finish(name, root, &mut computations));
    }
    Module::new(config, computations, new_ids[entry.index()])
}
