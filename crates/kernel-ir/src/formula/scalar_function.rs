//! Combiners and comparators: computations from scalars to scalars.

use hlo_ir::{BinaryOp, Computation, Direction, ElementType, Op};
use smallvec::SmallVec;

use super::evaluate::Evaluator;
use super::{Combiner, Expression, Node, NodeId, Reduction, ScalarFunction};
use crate::{Builder, Element};

/// The size limit of a scalar function, which is inlined as straight-line code wherever it is applied.
const MAX_INSTRUCTIONS: usize = 2000;

impl Evaluator<'_> {
    pub(super) fn scalar_function(&mut self, computation: &Computation) -> ScalarFunction {
        let mut inner = Evaluator::new(self.module, computation, &[]);
        let mut nodes: Vec<NodeId> = Vec::with_capacity(computation.instructions().len());
        for (id, instruction) in computation.iter() {
            let operands: SmallVec<[NodeId; 3]> =
                instruction.operands.iter().map(|operand| nodes[operand.index()]).collect();
            let scalar = instruction.shape.as_array().filter(|shape| shape.element_count() == 1);
            let scalar = scalar.map(|shape| shape.element_type()).filter(|element_type| !element_type.is_complex());
            nodes.push(match (&instruction.op, scalar) {
                (Op::Tuple, _) if id == computation.root() => operands[0],
                (Op::Parameter { number }, Some(element_type)) => inner.add(Expression::Input(*number), element_type),
                (Op::Constant(literal), Some(_)) => inner.literal(literal),
                (Op::Reshape | Op::Broadcast { .. }, Some(_)) => operands[0],
                (op, Some(element_type)) if hlo_indexing::is_elementwise(op) && id.index() < MAX_INSTRUCTIONS => {
                    inner.apply(op.clone(), &operands, element_type)
                }
                (op, _) => {
                    let what = match id.index() < MAX_INSTRUCTIONS {
                        true => format!("{} of shape {} in a combiner or comparator", op.name(), instruction.shape),
                        false => format!("a combiner or comparator of more than {MAX_INSTRUCTIONS} instructions"),
                    };
                    self.refuse(instruction, what, ElementType::Pred);
                    inner.always()
                }
            });
        }
        let root = &computation[computation.root()];
        let results = if root.op == Op::Tuple { &root.operands[..] } else { &[computation.root()] };
        ScalarFunction {
            results: results.iter().map(|result| nodes[result.index()]).collect(),
            nodes: inner.formula.nodes,
        }
    }

    pub(super) fn combiner(&mut self, computation: &Computation) -> Combiner {
        let function = self.scalar_function(computation);
        match (0..function.results.len()).map(|result| function.simple_op(result)).collect() {
            Some(ops) => Combiner::Simple(ops),
            None if function.selects_by_position() => Combiner::Selecting(function),
            None => Combiner::Ordered(function),
        }
    }

    /// Makes an `argmax` keep its positions in `s32`, if they are `s64` only because they were converted. Comparing
    /// positions then gives masks as wide as those from comparing `f32` values. A CPU without mask registers would
    /// otherwise convert between the two widths in every step. Returns `None` if the reduction is left as it is.
    pub(super) fn narrow_positions(&mut self, reduction: &mut Reduction) -> Option<()> {
        let Combiner::Selecting(function) = &mut reduction.combiner else { return None };
        let (input, initial) = (&self.formula[reduction.inputs[1]], &self.formula[reduction.initial[1]]);
        let (Expression::Apply { op: Op::Convert, operands }, &Expression::Constant(bits), ElementType::S64) =
            (&input.expression, &initial.expression, input.element_type)
        else {
            return None;
        };
        let narrow = Some(operands[0]).filter(|&source| self.formula[source].element_type == ElementType::S32)?;
        let start = i32::try_from(bits as i64).ok()?;
        for position in function.position_nodes()? {
            function.nodes[position].element_type = ElementType::S32;
        }
        reduction.inputs[1] = narrow;
        reduction.initial[1] = self.add(Expression::Constant((start as u32).into()), ElementType::S32);
        Some(())
    }

    pub(super) fn inline(&mut self, function: &ScalarFunction, arguments: &[NodeId]) -> Vec<NodeId> {
        let mut nodes: Vec<NodeId> = Vec::with_capacity(function.nodes.len());
        for node in &function.nodes {
            nodes.push(match &node.expression {
                Expression::Input(number) => arguments[*number],
                Expression::Apply { op, operands } => {
                    let operands: SmallVec<[NodeId; 3]> =
                        operands.iter().map(|operand| nodes[operand.index()]).collect();
                    self.apply(op.clone(), &operands, node.element_type)
                }
                constant => self.add(constant.clone(), node.element_type),
            });
        }
        function.results.iter().map(|result| nodes[result.index()]).collect()
    }
}

impl ScalarFunction {
    /// Emits the function's results for `arguments`, which may be vectors.
    pub fn emit<'b>(&self, builder: &'b Builder, arguments: &[Element<'b>]) -> Vec<Element<'b>> {
        let mut values: Vec<Element<'b>> = Vec::with_capacity(self.nodes.len());
        for node in &self.nodes {
            values.push(match &node.expression {
                Expression::Input(number) => arguments[*number],
                Expression::Constant(bits) => Element::constant(builder, node.element_type, *bits),
                Expression::Apply { op, operands } => {
                    let operands: SmallVec<[_; 3]> = operands.iter().map(|operand| values[operand.index()]).collect();
                    Element::apply(op, &operands, node.element_type)
                }
                _ => unreachable!("a scalar function has no loops and no memory"),
            });
        }
        self.results.iter().map(|result| values[result.index()]).collect()
    }

    /// Whether a combiner gives the same results however a sequence of values is grouped. With `may_round_differently`,
    /// so do sums and products of `f32` and `f64`.
    pub fn is_associative(&self, may_round_differently: bool) -> bool {
        (0..self.results.len()).all(|result| {
            let Node { expression, element_type, .. } = &self.nodes[self.results[result].index()];
            match self.simple_op(result) {
                Some(BinaryOp::Add | BinaryOp::Multiply) if element_type.is_float() => {
                    may_round_differently && element_type.bits() >= 32
                }
                Some(_) => true,
                None => *expression == Expression::Input(self.results.len() + result),
            }
        })
    }

    /// Whether the value of a parameter is used.
    pub fn reads(&self, parameter: usize) -> bool {
        let is_it = |id: &NodeId| self.nodes[id.index()].expression == Expression::Input(parameter);
        let uses_it =
            |node: &Node| matches!(&node.expression, Expression::Apply { operands, .. } if operands.iter().any(is_it));
        self.results.iter().any(is_it) || self.nodes.iter().any(uses_it)
    }

    /// Whether `operands` are the old and the new value of one result, in either order.
    fn is_pair(&self, operands: &[NodeId], result: usize) -> bool {
        let has =
            |number| operands.iter().any(|operand| self.nodes[operand.index()].expression == Expression::Input(number));
        has(result) && has(result + self.results.len())
    }

    fn simple_op(&self, result: usize) -> Option<BinaryOp> {
        match &self.nodes[self.results[result].index()].expression {
            Expression::Apply { op: Op::Binary(op), operands } if hlo_indexing::may_be_reordered(*op) => {
                self.is_pair(operands, result).then_some(*op)
            }
            _ => None,
        }
    }

    /// The nodes of a selecting function that hold a position, provided that positions are only compared with each
    /// other and selected among.
    fn position_nodes(&self) -> Option<Vec<usize>> {
        let mut is_position: Vec<bool> = Vec::with_capacity(self.nodes.len());
        for node in &self.nodes {
            let holds_position = match &node.expression {
                Expression::Input(number) => number % 2 == 1,
                Expression::Apply { op, operands } => {
                    match (op, operands.iter().filter(|operand| is_position[operand.index()]).count()) {
                        (_, 0) | (Op::Compare { .. }, 2) => false,
                        (Op::Select, 2) => true,
                        _ => return None,
                    }
                }
                _ => false,
            };
            is_position.push(holds_position);
        }
        Some((0..is_position.len()).filter(|&node| is_position[node]).collect())
    }

    /// Whether this has the form of `argmax`: a value and an index are each selected, the values are tested for a
    /// tie, and the indices are compared.
    fn selects_by_position(&self) -> bool {
        let selects = |result: usize| {
            matches!(&self.nodes[self.results[result].index()].expression,
                Expression::Apply { op: Op::Select, operands } if self.is_pair(&operands[1..], result))
        };
        let compares = |result: usize, wanted: &[Direction]| {
            self.nodes.iter().any(|node| {
                matches!(&node.expression, Expression::Apply { op: Op::Compare { direction, .. }, operands }
                    if wanted.contains(direction) && self.is_pair(operands, result))
            })
        };
        self.results.len() == 2
            && selects(0)
            && selects(1)
            && compares(0, &[Direction::Eq])
            && compares(1, &[Direction::Lt, Direction::Gt])
    }
}
