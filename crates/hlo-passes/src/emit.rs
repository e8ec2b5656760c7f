//! Appends instructions to a computation that a pass is building.

use std::cell::RefCell;
use std::sync::Arc;

use hlo_ir::{
    Annotations, ArrayShape, Computation, ComputationId, ElementType, InstrId, Instruction, Literal, Op, Shape,
};

use crate::PassError;
use crate::node::Node;

pub(crate) struct Emitter<'m> {
    /// The finished computations of the new module, which are all that the new instructions may call.
    computations: &'m RefCell<Vec<Computation>>,
    instructions: RefCell<Vec<Instruction>>,
    /// New instructions take the name and annotations of the one they replace, for errors and profiles.
    origin: RefCell<(Arc<str>, Option<Arc<Annotations>>)>,
    /// While a computation is rebuilt, what each of its instructions so far has become.
    replaced: RefCell<Vec<InstrId>>,
}

/// Rebuilds `module`. Each instruction that `applies` selects is passed to `rule`, which may emit a replacement of the
/// same shape.
///
/// An instruction's callees are rebuilt before the instruction is. The instructions that `rule` emits are not passed to
/// `rule` again. If `applies` selects nothing, the module is returned without being copied.
pub(crate) fn rewrite(
    module: hlo_ir::Module,
    applies: impl Fn(&Instruction, &Computation) -> bool,
    mut rule: impl for<'e> FnMut(&'e Emitter<'e>, &Instruction, &[Node<'e>]) -> Result<Option<Node<'e>>, PassError>,
) -> Result<hlo_ir::Module, PassError> {
    let chosen = (module.computations().iter())
        .map(|computation| {
            computation.instructions().iter().map(|old| applies(old, computation).then_some(())).collect()
        })
        .collect();
    rewrite_planned(module, chosen, |emitter, (), instruction, operands| rule(emitter, instruction, operands))
}

/// Like [`rewrite`], where `plans` has an entry for each instruction of each computation. An instruction that has a plan
/// is passed to `rule` with it.
pub(crate) fn rewrite_planned<P>(
    module: hlo_ir::Module,
    plans: Vec<Vec<Option<P>>>,
    mut rule: impl for<'e> FnMut(&'e Emitter<'e>, P, &Instruction, &[Node<'e>]) -> Result<Option<Node<'e>>, PassError>,
) -> Result<hlo_ir::Module, PassError> {
    if plans.iter().flatten().all(Option::is_none) {
        return Ok(module);
    }
    let (config, old_computations, entry) = module.into_parts();
    let computations = RefCell::new(Vec::new());
    let mut new_ids: Vec<ComputationId> = Vec::new();
    for (computation, plans) in old_computations.into_iter().zip(plans) {
        let (name, root) = (computation.name().clone(), computation.root());
        let emitter = Emitter::new(&computations, &name);
        for (mut instruction, plan) in computation.into_instructions().into_iter().zip(plans) {
            instruction.operands.iter_mut().for_each(|operand| *operand = emitter.replacement(*operand).id());
            instruction.op.callees_mut().into_iter().for_each(|callee| *callee = new_ids[callee.index()]);
            let mut replacement = None;
            if let Some(plan) = plan {
                emitter.set_origin(&instruction);
                let operands: Vec<_> = instruction.operands.iter().map(|&id| emitter.node(id)).collect();
                replacement = rule(&emitter, plan, &instruction, &operands)?.map(Node::id);
            }
            let new = replacement.unwrap_or_else(|| emitter.append(instruction));
            emitter.replaced.borrow_mut().push(new);
        }
        new_ids.push(emitter.finish(name, emitter.replacement(root).id()));
    }
    Ok(hlo_ir::Module::new(config, computations.into_inner(), new_ids[entry.index()]))
}

/// Gives `module` a new entry, which `body` emits from the old one. The computations keep their ids.
pub(crate) fn replace_entry(
    module: hlo_ir::Module,
    body: impl for<'e> FnOnce(&'e Emitter<'e>, &Computation) -> Node<'e>,
) -> hlo_ir::Module {
    let (config, computations, entry) = module.into_parts();
    let (old, computations) = (computations[entry.index()].clone(), RefCell::new(computations));
    let emitter = Emitter::new(&computations, old.name());
    let entry = emitter.finish(old.name().clone(), body(&emitter, &old).id());
    hlo_ir::Module::new(config, computations.take(), entry)
}

impl<'m> Emitter<'m> {
    fn new(computations: &'m RefCell<Vec<Computation>>, name: &Arc<str>) -> Self {
        let origin = RefCell::new((name.clone(), None));
        Self { computations, instructions: RefCell::default(), origin, replaced: RefCell::default() }
    }

    fn append(&self, instruction: Instruction) -> InstrId {
        let mut instructions = self.instructions.borrow_mut();
        instructions.push(instruction);
        InstrId::new(instructions.len() - 1)
    }

    fn finish(&self, name: Arc<str>, root: InstrId) -> ComputationId {
        let mut computations = self.computations.borrow_mut();
        computations.push(Computation::new(name, self.instructions.take(), root));
        ComputationId::new(computations.len() - 1)
    }

    /// Gives the name and annotations of `instruction` to the instructions that are emitted from now on.
    pub(crate) fn set_origin(&self, instruction: &Instruction) {
        self.origin.replace((instruction.name.clone(), instruction.annotations.clone()));
    }

    pub(crate) fn node(&'m self, id: InstrId) -> Node<'m> {
        Node::new(self, id)
    }

    /// What has become of an instruction of the old computation, which comes before the one being replaced.
    pub(crate) fn replacement(&'m self, old: InstrId) -> Node<'m> {
        self.node(self.replaced.borrow()[old.index()])
    }

    /// Marks a `while` as a [parallel loop](Annotations::is_parallel_loop).
    pub(crate) fn make_parallel(&self, node: Node<'_>) {
        let annotations = &mut self.instructions.borrow_mut()[node.id().index()].annotations;
        Arc::make_mut(annotations.get_or_insert_default()).is_parallel_loop = true;
    }

    pub(crate) fn inspect<T>(&self, id: InstrId, look: impl FnOnce(&Instruction) -> T) -> T {
        look(&self.instructions.borrow()[id.index()])
    }

    /// A copy of a finished computation, such as the combiner of the instruction being replaced.
    pub(crate) fn callee(&self, id: ComputationId) -> Computation {
        self.computations.borrow()[id.index()].clone()
    }

    /// Appends an instruction whose shape is given.
    pub(crate) fn push(&'m self, op: Op, operands: &[Node<'m>], shape: impl Into<Shape>) -> Node<'m> {
        let (name, annotations) = self.origin.borrow().clone();
        let operands = operands.iter().map(|operand| operand.id()).collect();
        self.node(self.append(Instruction { name, op, operands, shape: shape.into(), annotations }))
    }

    /// Appends an instruction whose shape follows from its operands.
    #[track_caller]
    pub(crate) fn infer(&'m self, op: Op, operands: &[Node<'m>]) -> Node<'m> {
        let shape = {
            let instructions = self.instructions.borrow();
            let shapes: Vec<_> = operands.iter().map(|operand| &instructions[operand.id().index()].shape).collect();
            hlo_ir::infer_shape(&op, &shapes, None, &self.computations.borrow())
        };
        self.push(op, operands, shape.expect("passes emit well-formed instructions"))
    }

    /// Adds a computation to the module.
    pub(crate) fn computation(
        &self,
        parameters: &[Shape],
        body: impl for<'e> FnOnce(&'e Emitter<'e>, &[Node<'e>]) -> Node<'e>,
    ) -> ComputationId {
        let name = self.origin.borrow().0.clone();
        let inner = Emitter::new(self.computations, &name);
        let parameter = |(number, shape): (usize, &Shape)| inner.push(Op::Parameter { number }, &[], shape.clone());
        let parameters: Vec<_> = parameters.iter().enumerate().map(parameter).collect();
        let root = body(&inner, &parameters).id();
        inner.finish(name, root)
    }

    pub(crate) fn constant(&'m self, literal: Literal) -> Node<'m> {
        let shape = literal.shape().clone();
        self.push(Op::Constant(Box::new(literal)), &[], shape)
    }

    /// A scalar of any type, rounded as `convert` rounds.
    pub(crate) fn scalar(&'m self, element_type: ElementType, value: f64) -> Node<'m> {
        let real = self.constant(Literal::from_f64(element_type.real_type(), value));
        if element_type.is_complex() { real.convert(element_type) } else { real }
    }

    pub(crate) fn iota(&'m self, shape: ArrayShape, dimension: usize) -> Node<'m> {
        self.push(Op::Iota { dimension }, &[], shape)
    }

    pub(crate) fn tuple(&'m self, elements: &[Node<'m>]) -> Node<'m> {
        self.infer(Op::Tuple, elements)
    }

    pub(crate) fn concatenate(&'m self, pieces: &[Node<'m>], dimension: usize) -> Node<'m> {
        self.infer(Op::Concatenate { dimension }, pieces)
    }
}
