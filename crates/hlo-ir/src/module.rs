//! Modules, computations and instructions.
//!
//! Both lists are in dependency order: an instruction follows its operands and control predecessors, and a
//! computation follows those it calls. So no walk needs recursion, and a cycle cannot be represented.

use std::ops::Index;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::sharding::{MeshTable, PortTiles, Sharding, ShardySharding};
use crate::{ArrayShape, Op, OperandAlias, Shape, ShapeIndex};

macro_rules! id_type {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $name(u32);

        impl $name {
            pub fn new(index: usize) -> Self {
                Self(u32::try_from(index).expect("the limit on instructions keeps indices small"))
            }

            pub fn index(self) -> usize {
                self.0 as usize
            }
        }
    };
}

id_type!(
    /// The position of an instruction in its computation.
    InstrId
);
id_type!(
    /// The position of a computation in its module.
    ComputationId
);

pub type Operands = SmallVec<[InstrId; 4]>;

/// Keys and values that the front end attached to an instruction.
pub(crate) type FrontendAttributes = Vec<(String, String)>;

/// Where an instruction came from in the user's program.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Metadata {
    pub op_type: String,
    pub op_name: String,
    pub source_file: String,
    pub source_line: u32,
    pub stack_frame_id: u32,
}

/// What an instruction carries besides its meaning.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Annotations {
    pub metadata: Metadata,
    pub sharding: Option<Box<Sharding>>,
    /// The meaning of the frontend attribute `xla.sdy.sharding`: a sharding for each array of the result, or none.
    pub shardy_shardings: Vec<ShardySharding>,
    pub frontend_attributes: FrontendAttributes,
    /// Opaque settings for another compiler. This is empty for a custom call, whose op holds its `backend_config`.
    pub backend_config: String,
    pub control_predecessors: Vec<InstrId>,
    /// Marks a `while` whose trips may run at the same time. The last element of its state counts them from zero, and each
    /// trip updates its own part of the other elements in place. Only a pass sets this, and no file holds it.
    pub is_parallel_loop: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Instruction {
    /// Unique in a computation that was read; passes reuse names, and the printer makes them unique again.
    pub name: Arc<str>,
    pub op: Op,
    pub operands: Operands,
    pub shape: Shape,
    pub annotations: Option<Arc<Annotations>>,
}

impl Instruction {
    pub(crate) fn unnamed(op: Op, operands: Operands, shape: Shape) -> Self {
        Self { name: op.name().into(), op, operands, shape, annotations: None }
    }

    /// The shape of an instruction that is known to yield an array.
    #[track_caller]
    pub fn array(&self) -> &ArrayShape {
        self.shape.as_array().expect("the verifier has checked that this is an array")
    }

    pub fn is_parallel_loop(&self) -> bool {
        matches!(self.op, Op::While { .. }) && self.annotations.as_ref().is_some_and(|known| known.is_parallel_loop)
    }

    pub fn control_predecessors(&self) -> &[InstrId] {
        self.annotations.as_ref().map_or(&[], |annotations| &annotations.control_predecessors)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Computation {
    name: Arc<str>,
    instructions: Vec<Instruction>,
    parameters: Vec<InstrId>,
    root: InstrId,
}

impl Computation {
    /// The verifier checks that `instructions` are in dependency order, with parameters numbered from zero.
    pub fn new(name: Arc<str>, instructions: Vec<Instruction>, root: InstrId) -> Self {
        let numbered = instructions.iter().enumerate().filter_map(|(index, instruction)| match instruction.op {
            Op::Parameter { number } => Some((number, InstrId::new(index))),
            _ => None,
        });
        let mut numbered: Vec<_> = numbered.collect();
        numbered.sort_unstable();
        let parameters = numbered.into_iter().map(|(_, id)| id).collect();
        Self { name, instructions, parameters, root }
    }

    pub fn name(&self) -> &Arc<str> {
        &self.name
    }

    pub fn instructions(&self) -> &[Instruction] {
        &self.instructions
    }

    pub fn into_instructions(self) -> Vec<Instruction> {
        self.instructions
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (InstrId, &Instruction)> + ExactSizeIterator {
        self.instructions.iter().enumerate().map(|(index, instruction)| (InstrId::new(index), instruction))
    }

    /// In the order of their numbers.
    pub fn parameters(&self) -> &[InstrId] {
        &self.parameters
    }

    pub fn root(&self) -> InstrId {
        self.root
    }

    pub fn result_shape(&self) -> &Shape {
        &self[self.root].shape
    }
}

impl Index<InstrId> for Computation {
    type Output = Instruction;

    fn index(&self, id: InstrId) -> &Instruction {
        &self.instructions[id.index()]
    }
}

/// An entry of `input_output_alias`: a result that may take over the memory of a donated argument.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Alias {
    pub output: ShapeIndex,
    pub parameter: usize,
    pub parameter_index: ShapeIndex,
    pub must_alias: bool,
}

impl Alias {
    /// The text and the wire write a custom call's aliases as they do a module's.
    pub(crate) fn into_operand_alias(self) -> OperandAlias {
        OperandAlias { output: self.output, operand: self.parameter, operand_index: self.parameter_index }
    }
}

/// The attributes of a whole module.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModuleConfig {
    pub name: String,
    pub aliases: Vec<Alias>,
    pub replica_count: usize,
    pub num_partitions: usize,
    /// Whether the user says that the SPMD partitioner has run, whatever shardings remain.
    pub is_partitioned: bool,
    /// The name of each array of the result, if the front end has names. HLO's text and protos have no place for them.
    pub result_names: Vec<Option<String>>,
    pub meshes: MeshTable,
    /// If Helio's partitioner has made the module, the whole arrays of which its own are parts.
    pub tiles: Option<Arc<PortTiles>>,
}

impl ModuleConfig {
    pub fn named(name: &str) -> Self {
        let (aliases, result_names, meshes, tiles) = Default::default();
        Self {
            name: name.to_owned(),
            aliases,
            replica_count: 1,
            num_partitions: 1,
            is_partitioned: false,
            result_names,
            meshes,
            tiles,
        }
    }

    pub fn device_count(&self) -> usize {
        self.replica_count.saturating_mul(self.num_partitions)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Module {
    config: ModuleConfig,
    computations: Vec<Computation>,
    entry: ComputationId,
}

impl Module {
    /// The verifier checks that every computation follows those it calls.
    pub fn new(config: ModuleConfig, computations: Vec<Computation>, entry: ComputationId) -> Self {
        Self { config, computations, entry }
    }

    pub fn into_parts(self) -> (ModuleConfig, Vec<Computation>, ComputationId) {
        (self.config, self.computations, self.entry)
    }

    pub fn config(&self) -> &ModuleConfig {
        &self.config
    }

    pub fn config_mut(&mut self) -> &mut ModuleConfig {
        &mut self.config
    }

    pub fn computations(&self) -> &[Computation] {
        &self.computations
    }

    pub fn entry_id(&self) -> ComputationId {
        self.entry
    }

    pub fn entry(&self) -> &Computation {
        &self[self.entry]
    }

    pub fn instruction_count(&self) -> usize {
        self.computations.iter().map(|computation| computation.instructions.len()).sum()
    }
}

impl Index<ComputationId> for Module {
    type Output = Computation;

    fn index(&self, id: ComputationId) -> &Computation {
        &self.computations[id.index()]
    }
}
