//! From fused HLO to steps over flat values, ready for the buffer plan. Remaining calls are inlined here.

mod contraction;
mod fusion;
mod library;
pub(crate) mod trips;

use std::rc::Rc;

use buffer_plan::{Dataflow, Home, Placement, Region, Step, ValueId, Write};
use bytes::Bytes;
use executable::Signature;
use hlo_ir::{Computation, ComputationId, InstrId, Instruction, Literal, Module, Op, Shape};
use indexmap::IndexMap;
use runtime_core::{Allocation, Slice};
use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use crate::{Capabilities, CompileError, Origins};

pub use contraction::{Factor, Product, SlicedAxis};
pub use fusion::{FULL_ALIGNMENT_BYTES, Launch, Part, Template, fusion_writes, updated_operand};
pub use library::LibraryCall;

/// What a platform does with the instructions that compute.
pub trait Backend {
    /// What a step does, once its values have places.
    type Work;

    /// What the passes may leave to this backend.
    fn capabilities(&self) -> Capabilities;

    /// Whether the value of an operand is needed. A fusion that nothing needs is left out.
    fn reads_operand(_: &Module, _: &Computation, _: &Instruction, _operand: usize) -> bool {
        true
    }

    /// Adds the steps that compute an instruction.
    fn lower(&mut self, site: &mut Site<'_, Self::Work>) -> Result<(), CompileError>;
}

/// An instruction that is being lowered.
pub struct Site<'a, W> {
    pub module: &'a Module,
    pub computation_id: ComputationId,
    pub computation: &'a Computation,
    pub id: InstrId,
    pub instruction: &'a Instruction,
    /// The instructions that need its value. The root is its own user.
    pub users: &'a [InstrId],
    /// One for each leaf of its shape.
    pub results: &'a [ValueId],
    /// If the instruction is inside a parallel loop, the trips of that loop.
    pub parallel_trips: Option<u64>,
    trees: &'a [Tree],
    dataflow: &'a mut Dataflow,
    steps: &'a mut Vec<Step<W>>,
}

impl<W> Site<'_, W> {
    /// The value of an operand that is an array.
    pub fn operand(&self, number: usize) -> ValueId {
        self.trees[self.instruction.operands[number].index()].leaf()
    }

    /// The leaves of all operands.
    pub fn operands(&self) -> Vec<ValueId> {
        let mut leaves = Vec::with_capacity(self.instruction.operands.len());
        self.instruction.operands.iter().for_each(|operand| self.trees[operand.index()].add_leaves(&mut leaves));
        leaves
    }

    /// Whether anything needs an element of the instruction's tuple.
    pub fn is_used(&self, result: usize) -> bool {
        let takes_another =
            |user: &InstrId| matches!(self.computation[*user].op, Op::GetTupleElement { index } if index != result);
        !self.users.iter().all(takes_another)
    }

    /// A value between two steps of this instruction.
    pub fn scratch(&mut self, size_bytes: usize) -> ValueId {
        self.dataflow.add_value(size_bytes)
    }

    /// Adds a step that has no side effect.
    pub fn push(&mut self, work: W, reads: Vec<ValueId>, writes: Vec<Write>) {
        self.push_step(Step::operation(self.instruction.name.clone(), work, reads, writes, false));
    }

    pub fn push_step(&mut self, step: Step<W>) {
        self.steps.push(step);
    }

    /// Lets the step that was added last go on while later ones run.
    pub fn make_last_step_asynchronous(&mut self) {
        self.steps.last_mut().expect("a step has been added").make_asynchronous();
    }
}

pub(crate) struct Lowered<W> {
    pub(crate) dataflow: Dataflow,
    pub(crate) main: Region<W>,
    pub(crate) constants: Vec<Bytes>,
}

pub fn slice_of(placement: &Placement, value: ValueId) -> Slice {
    let location = placement.of(value);
    let allocation = match location.home {
        Home::Parameter(number) => Allocation::Parameter(number),
        Home::Constant(number) => Allocation::Constant(number),
        Home::Result(number) => Allocation::Result(number),
        Home::Temp => Allocation::Temp,
    };
    Slice { allocation, offset_bytes: location.offset_bytes, size_bytes: location.size_bytes }
}

pub(crate) fn lower<B: Backend>(
    module: &Module,
    signature: &Signature,
    backend: &mut B,
    origins: &mut Origins,
) -> Result<Lowered<B::Work>, CompileError> {
    let mut lowerer = Lowerer {
        module,
        backend,
        origins,
        dataflow: Dataflow::default(),
        constants: IndexMap::default(),
        parallel_trips: None,
    };
    let mut homes: Vec<Home> = (0..signature.parameters().len()).map(Home::Parameter).collect();
    for result in 0..signature.results().len() {
        if let Some(parameter) = signature.aliased_parameter(result) {
            homes[parameter] = Home::Result(result);
        }
    }
    let mut inputs = signature
        .parameters()
        .iter()
        .zip(homes)
        .map(|(shape, home)| lowerer.dataflow.add_input(shape.size_bytes(), home));
    let entry = module.entry();
    let arguments: Vec<Tree> =
        entry.parameters().iter().map(|&id| Tree::from_leaves(&entry[id].shape, &mut inputs)).collect();
    let main = lowerer.region(module.entry_id(), &arguments)?;
    Ok(Lowered { dataflow: lowerer.dataflow, main, constants: lowerer.constants.into_keys().collect() })
}

/// The values of an instruction. A token, or an instruction that no step computes, is an empty tuple.
#[derive(Clone)]
enum Tree {
    Leaf(ValueId),
    Tuple(Rc<[Tree]>),
}

impl Tree {
    fn nothing() -> Self {
        Self::Tuple(Rc::new([]))
    }

    fn from_leaves(shape: &Shape, leaves: &mut impl Iterator<Item = ValueId>) -> Self {
        match shape {
            Shape::Array(_) => leaves.next().map_or_else(Self::nothing, Self::Leaf),
            Shape::Tuple(elements) => {
                Self::Tuple(elements.iter().map(|shape| Self::from_leaves(shape, leaves)).collect())
            }
            Shape::Token => Self::nothing(),
        }
    }

    fn add_leaves(&self, leaves: &mut Vec<ValueId>) {
        match self {
            Self::Leaf(value) => leaves.push(*value),
            Self::Tuple(elements) => elements.iter().for_each(|element| element.add_leaves(leaves)),
        }
    }

    fn leaves(&self) -> Vec<ValueId> {
        let mut leaves = Vec::new();
        self.add_leaves(&mut leaves);
        leaves
    }

    fn leaf(&self) -> ValueId {
        let Self::Leaf(value) = self else { unreachable!("the verifier has checked that this is an array") };
        *value
    }
}

struct Lowerer<'a, B> {
    module: &'a Module,
    backend: &'a mut B,
    origins: &'a mut Origins,
    dataflow: Dataflow,
    constants: IndexMap<Bytes, ValueId, FxBuildHasher>,
    parallel_trips: Option<u64>,
}

impl<B: Backend> Lowerer<'_, B> {
    fn region(&mut self, id: ComputationId, arguments: &[Tree]) -> Result<Region<B::Work>, CompileError> {
        let mut steps = Vec::new();
        let results = self.inline(id, arguments, &mut steps)?.leaves();
        Ok(Region { steps, results })
    }

    fn inline(
        &mut self,
        computation_id: ComputationId,
        arguments: &[Tree],
        steps: &mut Vec<Step<B::Work>>,
    ) -> Result<Tree, CompileError> {
        let (module, computation) = (self.module, &self.module[computation_id]);
        let mut users = vec![SmallVec::<[InstrId; 2]>::new(); computation.instructions().len()];
        users[computation.root().index()].push(computation.root());
        for (id, instruction) in computation.iter() {
            let needed = instruction
                .operands
                .iter()
                .enumerate()
                .filter(|(at, _)| B::reads_operand(module, computation, instruction, *at));
            needed.for_each(|(_, operand)| users[operand.index()].push(id));
        }
        let mut trees: Vec<Tree> = Vec::new();
        for (id, instruction) in computation.iter() {
            let operand = |at: usize| trees[instruction.operands[at].index()].clone();
            let operands = || (0..instruction.operands.len()).map(operand).collect::<Vec<_>>();
            let first_step = steps.len();
            let tree = match &instruction.op {
                Op::Parameter { number } => arguments[*number].clone(),
                Op::Constant(literal) => Tree::Leaf(self.constant(literal)),
                Op::ElidedConstant => {
                    return Err(CompileError::ElidedConstant { instruction: instruction.name.to_string() });
                }
                Op::Reshape | Op::Bitcast => operand(0),
                Op::Tuple => Tree::Tuple(operands().into()),
                Op::AfterAll => Tree::nothing(),
                Op::GetTupleElement { index } => match operand(0) {
                    Tree::Tuple(elements) => elements[*index].clone(),
                    Tree::Leaf(_) => unreachable!("the verifier has checked that this is a tuple"),
                },
                Op::Call { to_apply } => self.inline(*to_apply, &operands(), steps)?,
                &Op::While { condition, body } => {
                    let trips = trips::count(module, computation, instruction.operands[0], [condition, body]);
                    self.repeat(instruction, [condition, body], trips, &operand(0), steps)?
                }
                Op::Conditional { branches } => {
                    let branches =
                        branches.iter().enumerate().map(|(at, &branch)| self.region(branch, &[operand(at + 1)]));
                    let (branches, results) =
                        (branches.collect::<Result<_, _>>()?, self.new_values(&instruction.shape));
                    steps.push(Step::conditional(instruction.name.clone(), operand(0).leaf(), branches, &results));
                    Tree::from_leaves(&instruction.shape, &mut results.into_iter())
                }
                Op::Fusion { .. } if users[id.index()].is_empty() => Tree::nothing(),
                _ => {
                    let results = self.new_values(&instruction.shape);
                    self.backend.lower(&mut Site {
                        module,
                        computation_id,
                        computation,
                        id,
                        instruction,
                        users: &users[id.index()],
                        results: &results,
                        parallel_trips: self.parallel_trips,
                        trees: &trees,
                        dataflow: &mut self.dataflow,
                        steps,
                    })?;
                    Tree::from_leaves(&instruction.shape, &mut results.into_iter())
                }
            };
            self.origins.add_instruction((computation_id, id), instruction, || tree.leaves(), &mut steps[first_step..]);
            trees.push(tree);
        }
        Ok(trees.swap_remove(computation.root().index()))
    }

    fn new_values(&mut self, shape: &Shape) -> Vec<ValueId> {
        shape.leaves().into_iter().map(|leaf| self.dataflow.add_value(leaf.size_bytes())).collect()
    }

    fn constant(&mut self, literal: &Literal) -> ValueId {
        let (bytes, home) = (literal.bytes(), Home::Constant(self.constants.len()));
        *self.constants.entry(bytes.clone()).or_insert_with(|| self.dataflow.add_input(bytes.len(), home))
    }

    /// The state is a flat tuple. The elements that the body passes on are read where they are.
    fn repeat(
        &mut self,
        instruction: &Instruction,
        [condition, body]: [ComputationId; 2],
        trips: Option<u64>,
        initial: &Tree,
        steps: &mut Vec<Step<B::Work>>,
    ) -> Result<Tree, CompileError> {
        let (computation, shapes, initial) = (&self.module[body], instruction.shape.leaves(), initial.leaves());
        let is_passed_on = |index: usize| {
            let next = &computation[computation[computation.root()].operands[index]];
            next.op == Op::GetTupleElement { index } && next.operands[0] == computation.parameters()[0]
        };
        let varying: Vec<usize> = (0..initial.len()).filter(|&index| !is_passed_on(index)).collect();
        let mut new_state = || {
            let mut state = initial.clone();
            varying.iter().for_each(|&index| state[index] = self.dataflow.add_value(shapes[index].size_bytes()));
            state
        };
        let (inside, after) = (new_state(), new_state());
        let argument = [Tree::from_leaves(&instruction.shape, &mut inside.iter().copied())];
        let outer_trips = self.parallel_trips;
        self.parallel_trips = trips.filter(|_| instruction.is_parallel_loop()).or(outer_trips);
        let (condition, mut body) = (self.region(condition, &argument)?, self.region(body, &argument)?);
        self.parallel_trips = outer_trips;
        body.results = varying.iter().map(|&index| body.results[index]).collect();
        let writes = varying.iter().map(|&index| Write::new(after[index], Some(initial[index]))).collect();
        let variables = varying.iter().map(|&index| inside[index]).collect();
        let step = steps.push_mut(Step::repeat(instruction.name.clone(), variables, [condition, body], trips, writes));
        if instruction.is_parallel_loop() {
            step.make_parallel();
        }
        Ok(Tree::from_leaves(&instruction.shape, &mut after.into_iter()))
    }
}
