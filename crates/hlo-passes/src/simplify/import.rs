//! Imports HLO into the graph. Calls are inlined, and tuples are replaced by their elements.

use std::rc::Rc;

use hlo_ir::{Computation, ComputationId, InstrId, Instruction, Op, Operands, Shape};

use super::Simplifier;
use super::graph::Graph;
use crate::summary::has_side_effect;

/// A callee with fewer instructions is always inlined. Fusing across the call gains more than compiling it once saves.
const MIN_SHARED_CALL_SIZE: usize = 200;

/// The nodes that hold an instruction's value. A token needs no node, because side effects keep their order anyway.
#[derive(Clone)]
pub(super) enum Value {
    Array(InstrId),
    Tuple(Rc<[Value]>),
    Token,
}

impl Value {
    pub(super) fn array(&self) -> InstrId {
        match self {
            Self::Array(id) => *id,
            _ => unreachable!("the verifier has checked that this is an array"),
        }
    }

    pub(super) fn element(&self, index: usize) -> &Value {
        match self {
            Self::Tuple(elements) => &elements[index],
            _ => unreachable!("the verifier has checked that this is a tuple"),
        }
    }

    pub(super) fn leaves(&self) -> Vec<InstrId> {
        match self {
            Self::Array(id) => vec![*id],
            Self::Tuple(elements) => elements.iter().flat_map(Value::leaves).collect(),
            Self::Token => Vec::new(),
        }
    }

    pub(super) fn from_leaves(shape: &Shape, leaves: &mut impl Iterator<Item = InstrId>) -> Self {
        match shape {
            Shape::Array(_) => Self::Array(leaves.next().expect("there is a leaf for each array")),
            Shape::Tuple(elements) => {
                Self::Tuple(elements.iter().map(|shape| Self::from_leaves(shape, leaves)).collect())
            }
            Shape::Token => Self::Token,
        }
    }
}

fn without_layouts(shape: &Shape) -> Shape {
    match shape {
        Shape::Array(array) => array.without_layout().into(),
        Shape::Tuple(elements) => Shape::tuple(elements.iter().map(without_layouts)),
        Shape::Token => Shape::Token,
    }
}

pub(super) struct Importer<'s, 'm> {
    pub(super) simplifier: &'s mut Simplifier<'m>,
    pub(super) graph: Graph,
    keep_calls: bool,
}

impl<'s, 'm> Importer<'s, 'm> {
    pub(super) fn import(
        simplifier: &'s mut Simplifier<'m>,
        source: &Computation,
        keep_calls: bool,
    ) -> (Graph, InstrId) {
        let mut importer = Self { simplifier, graph: Graph::new(source.name()), keep_calls };
        let parameter = |&id: &InstrId| {
            let Instruction { name, op, shape, annotations, .. } = &source[id];
            importer.graph.origin = (name.clone(), annotations.clone());
            let node = importer.graph.add_unique(op.clone(), Operands::new(), without_layouts(shape));
            importer.graph.pinned.push(node);
            importer.unpack(node)
        };
        let arguments: Vec<Value> = source.parameters().iter().map(parameter).collect();
        let result = importer.inline(source, &arguments);
        let Instruction { name, annotations, .. } = &source[source.root()];
        importer.graph.origin = (name.clone(), annotations.clone());
        let root = importer.pack(&result);
        (importer.graph, root)
    }

    pub(super) fn inline(&mut self, computation: &Computation, arguments: &[Value]) -> Value {
        let caller = self.graph.origin.clone();
        let mut values: Vec<Value> = Vec::with_capacity(computation.instructions().len());
        let mut use_counts = vec![0usize; computation.instructions().len()];
        computation.instructions().iter().flat_map(|user| &user.operands).for_each(|id| use_counts[id.index()] += 1);
        for (instruction, use_count) in computation.instructions().iter().zip(use_counts) {
            let operand = |position: usize| &values[instruction.operands[position].index()];
            let value = match &instruction.op {
                Op::Parameter { number } => arguments[*number].clone(),
                Op::GetTupleElement { index } => operand(0).element(*index).clone(),
                Op::Copy | Op::AddDependency | Op::AsyncUpdate => operand(0).clone(),
                Op::CopyDone => operand(0).element(0).clone(),
                Op::AsyncDone => operand(0).element(1).clone(),
                Op::AfterAll => Value::Token,
                _ => {
                    self.graph.origin = (instruction.name.clone(), instruction.annotations.clone());
                    let operands: smallvec::SmallVec<[Value; 4]> =
                        (0..instruction.operands.len()).map(|position| operand(position).clone()).collect();
                    self.instruction(instruction, &operands)
                }
            };
            if use_count > 1 && matches!(instruction.op, Op::Dot(_)) {
                self.graph.shared_dots.insert(value.array());
            }
            if let Value::Array(array) = value
                && use_count > 1
                && matches!(self.graph[array].op, Op::DynamicUpdateSlice | Op::Scatter(_))
            {
                self.graph.shared_updates.insert(array);
            }
            values.push(value);
        }
        self.graph.origin = caller;
        values.swap_remove(computation.root().index())
    }

    fn instruction(&mut self, instruction: &Instruction, operands: &[Value]) -> Value {
        let source = self.simplifier.source;
        match &instruction.op {
            Op::Tuple => Value::Tuple(operands.into()),
            Op::Call { to_apply } if self.stays_a_call(*to_apply) => {
                self.graph.log("kept", &instruction.op, "a large callee with several callers is optimized only once");
                self.operation(instruction, operands)
            }
            Op::Call { to_apply: callee } | Op::Fusion { calls: callee, .. } => {
                self.graph.log(
                    "inlined",
                    &instruction.op,
                    "its ops can then be simplified and fused with the caller's",
                );
                self.inline(&source[*callee], operands)
            }
            Op::CopyStart => self.started(instruction, [operands[0].clone(), operands[0].clone()]),
            Op::AsyncStart { calls } => {
                let result = self.inline(&source[*calls], operands);
                self.started(instruction, [Value::Tuple(operands.into()), result])
            }
            Op::OptBarrier => {
                let barrier = |leaf: InstrId| {
                    let shape = self.graph[leaf].shape.clone();
                    self.graph.add_unique(Op::OptBarrier, [leaf][..].into(), shape)
                };
                Value::from_leaves(&instruction.shape, &mut operands[0].leaves().into_iter().map(barrier))
            }
            Op::While { condition, body } => self.import_loop(*condition, *body, &operands[0], &instruction.shape),
            Op::Conditional { branches } => self.import_conditional(branches, operands, &instruction.shape),
            _ => self.operation(instruction, operands),
        }
    }

    fn stays_a_call(&self, callee: ComputationId) -> bool {
        let summary = self.simplifier.summaries[callee.index()];
        self.keep_calls
            && summary.call_sites > 1
            && summary.inlined_size >= MIN_SHARED_CALL_SIZE
            && !summary.has_side_effect
    }

    /// The tuple that an asynchronous op's start returns. The op has already run, and its context is filled with zeros.
    fn started(&mut self, instruction: &Instruction, known: [Value; 2]) -> Value {
        let context_shapes = instruction.shape.as_tuple().into_iter().flatten().skip(known.len());
        let context = context_shapes.map(|shape| {
            Value::from_leaves(
                shape,
                &mut shape.leaves().into_iter().map(|leaf| self.graph.zeros(&leaf.without_layout())),
            )
        });
        Value::Tuple(known.into_iter().chain(context).collect())
    }

    fn operation(&mut self, instruction: &Instruction, operands: &[Value]) -> Value {
        let operands: Operands = operands.iter().map(|operand| self.pack(operand)).collect();
        let (mut op, shape) = (instruction.op.clone(), without_layouts(&instruction.shape));
        if let Some(leaves) = self.with_nothing_to_combine(&op, &operands, &shape) {
            self.graph.log("rewritten", &op, "there are no elements to combine");
            return Value::from_leaves(&shape, &mut leaves.into_iter());
        }
        let is_call = matches!(op, Op::Call { .. });
        for callee in op.callees_mut() {
            *callee = self.simplifier.callee(*callee, is_call);
        }
        let node = match shape {
            shape if has_side_effect(&op) => {
                let node = self.graph.add_unique(op, operands, shape);
                self.graph.pinned.push(node);
                node
            }
            Shape::Array(array) if let Some(update) = self.as_partial_update(&op, &operands, &array) => {
                self.graph.log(
                    "rewritten",
                    &op,
                    "it changes only a small part of an array, which can be done in place",
                );
                update
            }
            Shape::Array(array) if let Some(product) = self.as_quantized_product(&op, &operands, &array) => {
                self.graph.log("rewritten", &op, "it can read its quantized operand as that is stored");
                product
            }
            Shape::Array(array) => self.graph.add(op, &operands, array),
            shape => self.graph.add_shared(op, operands, shape),
        };
        self.unpack(node)
    }

    /// The results of a reduction of an empty array, or of a scatter with no updates.
    fn with_nothing_to_combine(&mut self, op: &Op, operands: &[InstrId], shape: &Shape) -> Option<Vec<InstrId>> {
        let is_empty = |operand: &InstrId| self.graph[*operand].array().element_count() == 0;
        let (first_half, second_half) = operands.split_at(operands.len() / 2);
        match op {
            Op::Scatter(_) if operands.last().is_some_and(is_empty) => Some(first_half.to_vec()),
            Op::Reduce { .. } | Op::ReduceWindow { .. } if is_empty(&operands[0]) => {
                let broadcast = Op::Broadcast { dimensions: Default::default() };
                let results = second_half.iter().zip(shape.leaves());
                Some(results.map(|(&init, leaf)| self.graph.add(broadcast.clone(), &[init], leaf.clone())).collect())
            }
            _ => None,
        }
    }

    pub(super) fn unpack(&mut self, node: InstrId) -> Value {
        match self.graph[node].shape.clone() {
            Shape::Array(array) if array.element_count() == 0 => Value::Array(self.graph.add(Op::Reshape, &[], array)),
            Shape::Array(_) => Value::Array(node),
            Shape::Token => Value::Token,
            Shape::Tuple(shapes) => {
                let element = |(index, shape): (usize, &Shape)| {
                    let element =
                        self.graph.add_shared(Op::GetTupleElement { index }, [node][..].into(), shape.clone());
                    self.unpack(element)
                };
                Value::Tuple(shapes.iter().enumerate().map(element).collect())
            }
        }
    }

    fn pack(&mut self, value: &Value) -> InstrId {
        match value {
            Value::Array(id) => *id,
            Value::Token => self.graph.add_unique(Op::AfterAll, Operands::new(), Shape::Token),
            Value::Tuple(elements) => {
                let elements: Operands = elements.iter().map(|element| self.pack(element)).collect();
                let shape = Shape::tuple(elements.iter().map(|&element| self.graph[element].shape.clone()));
                self.graph.add_unique(Op::Tuple, elements, shape)
            }
        }
    }
}
