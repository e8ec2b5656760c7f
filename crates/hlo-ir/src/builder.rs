//! Modules made one instruction at a time, with inferred shapes.
//!
//! A computation is opened inside another, and may use the values of those around it. Such a value becomes an extra
//! parameter, a capture, which the instruction that calls the computation passes in.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::infer::{check_limits, ensure};
use crate::interface::without_suffix;
use crate::limits::{MAX_CALL_DEPTH, MAX_INSTRUCTIONS};
use crate::names::sanitized;
use crate::{
    Annotations, Computation, ComputationId, InstrId, Instruction, Metadata, Module, ModuleConfig, Op, Operands, Shape,
    ShapeError, infer_shape,
};

type Result<T> = std::result::Result<T, ShapeError>;

/// An instruction of one of a builder's computations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ValueId {
    draft: usize,
    instruction: InstrId,
}

#[derive(Clone, Default)]
struct Draft {
    serial: usize,
    instructions: Vec<Instruction>,
    parameter_count: usize,
    /// The values from outside that the last parameters stand for.
    captures: Vec<ValueId>,
    imported: FxHashMap<ValueId, InstrId>,
}

impl Draft {
    fn push(&mut self, instruction: Instruction) -> InstrId {
        self.instructions.push(instruction);
        InstrId::new(self.instructions.len() - 1)
    }

    fn push_unnamed(&mut self, op: Op, operands: Operands, shape: Shape) -> InstrId {
        let name = format!("{}.{}.{}", op.name(), self.serial, self.instructions.len()).into();
        self.push(Instruction { name, op, operands, shape, annotations: None })
    }

    fn push_parameter(&mut self, shape: Shape) -> InstrId {
        self.parameter_count += 1;
        self.push_unnamed(Op::Parameter { number: self.parameter_count - 1 }, Operands::new(), shape)
    }

    fn push_tuple(&mut self, elements: Operands) -> InstrId {
        let shape = Shape::tuple(elements.iter().map(|id| self.instructions[id.index()].shape.clone()));
        self.push_unnamed(Op::Tuple, elements, shape)
    }

    /// The only result, or a tuple of them.
    fn push_root(&mut self, results: Operands) -> InstrId {
        if results.len() == 1 { results[0] } else { self.push_tuple(results) }
    }
}

/// A computation that has been closed, and that no instruction calls yet.
pub struct Closure {
    draft: Draft,
    results: Operands,
}

impl Closure {
    /// Makes the parameters elements of one tuple, the first instruction. `skipped` elements lie between the arguments
    /// and the captures.
    fn taking_tuple(self, tuple: Shape, skipped: usize) -> Self {
        let Self { draft: old, results } = self;
        let argument_count = old.parameter_count - old.captures.len();
        let shifted = |ids: &Operands| ids.iter().map(|id| InstrId::new(id.index() + 1)).collect();
        let mut draft = Draft { serial: old.serial, ..Draft::default() };
        let name = format!("state.{}", old.serial).into();
        let state = draft
            .push(Instruction { name, ..Instruction::unnamed(Op::Parameter { number: 0 }, Operands::new(), tuple) });
        for mut instruction in old.instructions {
            instruction.operands = shifted(&instruction.operands);
            if let Op::Parameter { number } = instruction.op {
                let index = if number < argument_count { number } else { number + skipped };
                instruction.op = Op::GetTupleElement { index };
                instruction.operands.push(state);
            }
            draft.push(instruction);
        }
        Self { draft, results: shifted(&results) }
    }
}

/// A module under construction. Instructions go into the innermost open computation, at first the entry.
#[derive(Clone)]
pub struct ModuleBuilder {
    computations: Vec<Computation>,
    open: Vec<Draft>,
    draft_count: usize,
    annotations: Option<Arc<Annotations>>,
}

impl Default for ModuleBuilder {
    fn default() -> Self {
        Self { computations: Vec::new(), open: vec![Draft::default()], draft_count: 1, annotations: None }
    }
}

impl ModuleBuilder {
    /// Sets the source location in the metadata of the instructions that follow.
    pub fn locate(&mut self, source_file: &str, source_line: u32) {
        let is_here = |metadata: &Metadata| metadata.source_line == source_line && metadata.source_file == source_file;
        if !self.annotations.as_ref().is_some_and(|annotations| is_here(&annotations.metadata)) {
            let metadata = Metadata { source_file: source_file.to_owned(), source_line, ..Metadata::default() };
            self.annotations = Some(Arc::new(Annotations { metadata, ..Annotations::default() }));
        }
    }

    /// Sets the annotations of the instructions that follow, and returns those that were in force.
    pub fn set_annotations(&mut self, annotations: Option<Arc<Annotations>>) -> Option<Arc<Annotations>> {
        std::mem::replace(&mut self.annotations, annotations)
    }

    /// The annotations of an instruction of an open computation, to change.
    pub fn annotations_mut(&mut self, value: ValueId) -> Option<&mut Annotations> {
        let draft = self.open.iter_mut().rev().find(|draft| draft.serial == value.draft)?;
        Some(Arc::make_mut(draft.instructions[value.instruction.index()].annotations.get_or_insert_default()))
    }

    pub fn instruction(&self, value: ValueId) -> Result<&Instruction> {
        let draft = self.open.iter().rev().find(|draft| draft.serial == value.draft);
        let escaped = || ShapeError::Invalid("a value is used outside the closure that made it".into());
        Ok(&draft.ok_or_else(escaped)?.instructions[value.instruction.index()])
    }

    pub fn is_in_entry(&self, value: ValueId) -> bool {
        value.draft == 0
    }

    /// Adds the entry's next parameter.
    pub fn parameter(&mut self, name: &str, shape: Shape) -> Result<ValueId> {
        ensure!(self.open.len() == 1, "parameter {name:?} is made inside a closure");
        check_limits(&shape)?;
        let draft = self.current();
        let instruction = draft.push_parameter(shape);
        let parameter = &mut draft.instructions[instruction.index()];
        parameter.name = name.into();
        // The name of an instruction is changed when it is printed or read, but that in the metadata is not.
        if without_suffix(&sanitized(name)) != name {
            Arc::make_mut(parameter.annotations.get_or_insert_default()).metadata.op_name = name.to_owned();
        }
        Ok(ValueId { draft: draft.serial, instruction })
    }

    /// `declared` is as for [`infer_shape`].
    pub fn add(&mut self, op: Op, operands: &[ValueId], declared: Option<Shape>) -> Result<ValueId> {
        ShapeError::at_most("the number of instructions", self.current().instructions.len(), MAX_INSTRUCTIONS)?;
        let shapes = self.shapes(operands)?;
        let shape = self.infer(&op, &shapes, declared).map_err(|cause| {
            ShapeError::Invalid(format!("{}{}: {cause}", op.name(), Shape::tuple(shapes.iter().cloned())))
        })?;
        let operands = operands.iter().map(|&operand| self.local(operand)).collect::<Result<_>>()?;
        let annotations = self.annotations.clone();
        let draft = self.current();
        let instruction = draft.push_unnamed(op, operands, shape);
        draft.instructions[instruction.index()].annotations = annotations;
        Ok(ValueId { draft: draft.serial, instruction })
    }

    /// Opens a computation, and returns its parameters.
    pub fn open(&mut self, parameters: Vec<Shape>) -> Result<Vec<ValueId>> {
        ShapeError::at_most("the depth of calls", self.open.len(), MAX_CALL_DEPTH)?;
        let mut draft = Draft { serial: self.draft_count, ..Draft::default() };
        let ids = parameters
            .into_iter()
            .map(|shape| ValueId { instruction: draft.push_parameter(shape.without_layout()), draft: draft.serial });
        let ids = ids.collect();
        self.draft_count += 1;
        self.open.push(draft);
        Ok(ids)
    }

    /// Closes the computation that was opened last.
    pub fn close(&mut self, results: &[ValueId]) -> Result<Closure> {
        ensure!(self.open.len() > 1, "no closure is open");
        let results = results.iter().map(|&result| self.local(result)).collect::<Result<_>>()?;
        Ok(Closure { draft: self.open.pop().expect("checked above"), results })
    }

    /// Defines a computation for an op that has no way of passing captures, such as `reduce`.
    pub fn define(&mut self, name: &str, closure: Closure) -> Result<ComputationId> {
        let Closure { mut draft, results } = closure;
        ensure!(draft.captures.is_empty(), "the {name} may use only its own arguments and scalar constants");
        let root = draft.push_root(results);
        Ok(self.finish(name, draft, root))
    }

    /// Adds a finished computation, whose callees belong to this builder.
    pub fn import(&mut self, computation: Computation) -> ComputationId {
        self.computations.push(computation);
        ComputationId::new(self.computations.len() - 1)
    }

    /// Returns a tuple of the closure's results.
    pub fn call(&mut self, closure: Closure, arguments: &[ValueId]) -> Result<ValueId> {
        let operands = [arguments, &closure.draft.captures].concat();
        let to_apply = self.finish_with_tuple("callee", closure);
        self.add(Op::Call { to_apply }, &operands, None)
    }

    /// Returns a tuple that starts with the last state.
    pub fn while_loop(&mut self, condition: Closure, body: Closure, state: &[ValueId]) -> Result<ValueId> {
        let returned = body.results.iter().map(|id| body.draft.instructions[id.index()].shape.clone());
        let (expected, returned) = (Shape::tuple(self.shapes(state)?), Shape::tuple(returned));
        ensure!(expected.is_compatible(&returned), "the loop's state is {expected}, but its body returns {returned}");
        let carried = [state, &condition.draft.captures, &body.draft.captures].concat();
        let shapes = self.shapes(&carried)?;
        let tuple = Shape::tuple(shapes.iter().cloned());
        let mut body = body.taking_tuple(tuple.clone(), condition.draft.captures.len());
        for (index, shape) in shapes.into_iter().enumerate().skip(state.len()) {
            let operands = Operands::from_slice(&[InstrId::new(0)]);
            body.results.push(body.draft.push_unnamed(Op::GetTupleElement { index }, operands, shape));
        }
        let condition = self.define("condition", condition.taking_tuple(tuple, 0))?;
        let body = self.finish_with_tuple("body", body);
        let initial = self.add(Op::Tuple, &carried, None)?;
        self.add(Op::While { condition, body }, &[initial], None)
    }

    /// The closures have no parameters of their own. Returns a tuple of the chosen one's results.
    pub fn conditional(&mut self, selector: ValueId, closures: Vec<Closure>) -> Result<ValueId> {
        let (mut operands, mut branches) = (vec![selector], Vec::new());
        for closure in closures {
            let captures = self.add(Op::Tuple, &closure.draft.captures, None)?;
            let tuple = self.instruction(captures)?.shape.clone();
            operands.push(captures);
            branches.push(self.finish_with_tuple("branch", closure.taking_tuple(tuple, 0)));
        }
        self.add(Op::Conditional { branches }, &operands, None)
    }

    /// The entry returns the only result, or a tuple of them. The module is yet to be verified.
    pub fn into_module(self, config: ModuleConfig, results: &[ValueId]) -> Result<Module> {
        self.into_named_module(config, "main", results)
    }

    /// Like [`Self::into_module`], with an entry whose name starts with `name`.
    pub fn into_named_module(mut self, config: ModuleConfig, name: &str, results: &[ValueId]) -> Result<Module> {
        ensure!(self.open.len() == 1, "the module is built inside a closure");
        let results = results.iter().map(|&result| self.local(result)).collect::<Result<_>>()?;
        let mut draft = self.open.remove(0);
        let root = draft.push_root(results);
        let entry = self.finish(name, draft, root);
        Ok(Module::new(config, self.computations, entry))
    }

    fn current(&mut self) -> &mut Draft {
        self.open.last_mut().expect("the entry stays open")
    }

    fn shapes(&self, values: &[ValueId]) -> Result<Vec<Shape>> {
        values.iter().map(|&value| Ok(self.instruction(value)?.shape.clone())).collect()
    }

    fn infer(&self, op: &Op, operands: &[Shape], declared: Option<Shape>) -> Result<Shape> {
        declared.iter().try_for_each(check_limits)?;
        let shape = infer_shape(op, &operands.iter().collect::<Vec<_>>(), declared.as_ref(), &self.computations)?;
        check_limits(&shape)?;
        // The layouts of a custom call's results are part of its meaning.
        Ok(declared.filter(|_| matches!(op, Op::CustomCall(_))).unwrap_or(shape))
    }

    /// The instruction that holds `value` in the innermost computation.
    fn local(&mut self, value: ValueId) -> Result<InstrId> {
        let draft = self.current();
        if value.draft == draft.serial {
            return Ok(value.instruction);
        }
        if let Some(&imported) = draft.imported.get(&value) {
            return Ok(imported);
        }
        let Instruction { op, shape, .. } = self.instruction(value)?.clone();
        let draft = self.current();
        let imported = if matches!(&op, Op::Constant(literal) if literal.shape().rank() == 0) {
            draft.push_unnamed(op, Operands::new(), shape)
        } else {
            draft.captures.push(value);
            draft.push_parameter(shape)
        };
        draft.imported.insert(value, imported);
        Ok(imported)
    }

    fn finish_with_tuple(&mut self, name: &str, closure: Closure) -> ComputationId {
        let Closure { mut draft, results } = closure;
        let root = draft.push_tuple(results);
        self.finish(name, draft, root)
    }

    fn finish(&mut self, name: &str, draft: Draft, root: InstrId) -> ComputationId {
        let name = format!("{name}.{}", draft.serial).into();
        self.computations.push(Computation::new(name, draft.instructions, root));
        ComputationId::new(self.computations.len() - 1)
    }
}
