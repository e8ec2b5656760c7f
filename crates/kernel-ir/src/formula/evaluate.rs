//! Builds the nodes of a formula by symbolic evaluation.
//!
//! To evaluate an instruction at a position, `hlo-indexing` says which positions of its operands it reads, and those
//! are evaluated in turn, back to the fusion's parameters. For example, `negate(transpose(x))` at `[i, j]` needs the
//! transpose at `[i, j]`, which is `x` at `[j, i]`. That gives two nodes: a load and a negation.

use hlo_indexing::{Atom, Index, Loops, Position, RuntimeStart, VariableSet, linearize};
use hlo_ir::{BinaryOp, Computation, ElementKind, ElementType, InstrId, Instruction, Literal, Module, Op};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{Combiner, Expression, Formula, Node, NodeId, Reduction, Unsupported};

/// A reduction or a window up to this long is unrolled, so that the loops around it can be vectorized instead.
const MAX_UNROLLED_REDUCTION: usize = 4;
const MAX_UNROLLED_WINDOW: usize = 9;
/// A reduction over the fields of a word is unrolled up to this length, which makes each shift a constant.
const MAX_UNROLLED_FIELDS: usize = 8;
/// Bounds the nodes that unrolling makes, also when reductions are nested.
const MAX_UNROLLED_NODES: usize = 600;

pub(super) struct Evaluator<'m> {
    pub(super) module: &'m Module,
    pub(super) computation: &'m Computation,
    pub(super) loops: Loops,
    pub(super) formula: Formula,
    /// How many more times the fusion's instructions may be repeated by unrolling.
    pub(super) unroll_budget: usize,
    known_nodes: FxHashMap<(Expression, ElementType), NodeId>,
    evaluated: FxHashMap<InstrId, SmallVec<[(Position, NodeId); 1]>>,
    failure: Option<Unsupported>,
}

impl<'m> Evaluator<'m> {
    pub(super) fn new(module: &'m Module, computation: &'m Computation, dims: &[usize]) -> Self {
        let (loops, size) = (Loops::over(dims), computation.instructions().len());
        Self {
            module,
            computation,
            formula: Formula { variables: loops.result_variables(), ..Formula::default() },
            loops,
            unroll_budget: MAX_UNROLLED_NODES / size,
            known_nodes: FxHashMap::default(),
            evaluated: FxHashMap::default(),
            failure: None,
        }
    }

    pub(super) fn finish(self) -> Result<Formula, Unsupported> {
        self.failure.map_or(Ok(self.formula), Err)
    }

    /// Records the first failure, and returns a placeholder node so that evaluation can go on without error handling.
    pub(super) fn refuse(&mut self, instruction: &Instruction, what: String, element_type: ElementType) -> NodeId {
        self.failure.get_or_insert(Unsupported { instruction: instruction.name.to_string(), what });
        self.add(Expression::Constant(0), element_type)
    }

    pub(super) fn add(&mut self, expression: Expression, element_type: ElementType) -> NodeId {
        let formula = &mut self.formula;
        *self
            .known_nodes
            .entry((expression, element_type))
            .or_insert_with_key(|key| formula.push(key.0.clone(), element_type))
    }

    pub(super) fn literal(&mut self, literal: &Literal) -> NodeId {
        self.add(Expression::Constant(literal.bits(0)), literal.shape().element_type())
    }

    pub(super) fn apply(&mut self, op: Op, operands: &[NodeId], element_type: ElementType) -> NodeId {
        let constant = |at: usize| match self.formula[operands[at]].expression {
            Expression::Constant(bits) => Some(bits),
            _ => None,
        };
        match op {
            Op::Convert if self.formula[operands[0]].element_type == element_type => operands[0],
            Op::Convert if let Some(field) = self.narrowed_field(operands[0]) => self.apply(op, &[field], element_type),
            Op::Select if constant(0).is_some() => operands[if constant(0) == Some(0) { 2 } else { 1 }],
            Op::Binary(BinaryOp::And) if element_type == ElementType::Pred && constant(0) == Some(1) => operands[1],
            Op::Binary(BinaryOp::And) if element_type == ElementType::Pred && constant(1) == Some(1) => operands[0],
            Op::Clamp => {
                let raised = self.apply(Op::Binary(BinaryOp::Maximum), &[operands[1], operands[0]], element_type);
                self.apply(Op::Binary(BinaryOp::Minimum), &[raised, operands[2]], element_type)
            }
            op => self.add(Expression::Apply { op, operands: operands.into() }, element_type),
        }
    }

    /// If `id` narrows the top bits of a word, which a shift has brought down, to a type that holds them all, returns
    /// that shift. Converting it directly saves going through narrow lanes.
    fn narrowed_field(&self, id: NodeId) -> Option<NodeId> {
        let Expression::Apply { op: Op::Convert, operands } = &self.formula[id].expression else { return None };
        let (shift, narrow) = (&self.formula[operands[0]], self.formula[id].element_type);
        let Expression::Apply { op: Op::Binary(op), operands: pair } = &shift.expression else { return None };
        let Expression::Constant(count) = self.formula[pair[1]].expression else { return None };
        let agrees = matches!(
            (op, narrow.kind(), shift.element_type.kind()),
            (BinaryOp::ShiftRightArithmetic, ElementKind::Signed, ElementKind::Signed)
                | (BinaryOp::ShiftRightLogical, ElementKind::Unsigned, _)
        );
        (agrees && count >= u64::from(shift.element_type.bits().saturating_sub(narrow.bits()).max(1)))
            .then_some(operands[0])
    }

    pub(super) fn and(&mut self, a: NodeId, b: NodeId) -> NodeId {
        self.apply(Op::Binary(BinaryOp::And), &[a, b], ElementType::Pred)
    }

    pub(super) fn always(&mut self) -> NodeId {
        self.add(Expression::Constant(1), ElementType::Pred)
    }

    fn in_range(&mut self, index: Index, size: i64) -> NodeId {
        let expression = match index.bounds() {
            (min, max) if min >= 0 && max < size => Expression::Constant(1),
            (min, max) if max < 0 || min >= size => Expression::Constant(0),
            _ => Expression::InRange { index, size },
        };
        self.add(expression, ElementType::Pred)
    }

    pub(super) fn start(&mut self, RuntimeStart { operand, position, max }: RuntimeStart) -> Index {
        if max == 0 {
            return Index::from(0);
        }
        let node = self.evaluate(operand, &position);
        match self.formula[node] {
            Node { expression: Expression::Constant(bits), element_type, .. } => {
                Index::from(Literal::scalar_from_bits(element_type, bits).integer(0).clamp(0, max.into()) as i64)
            }
            Node { variables, .. } => Atom::Symbol { key: node.0, max, variables }.into(),
        }
    }

    pub(super) fn evaluate(&mut self, id: InstrId, position: &Position) -> NodeId {
        if let Some((_, node)) = self.evaluated.get(&id).into_iter().flatten().find(|known| known.0 == *position) {
            return *node;
        }
        let instruction = &self.computation[id];
        let node = match &instruction.op {
            Op::Reduce { .. } | Op::ReduceWindow { .. } | Op::Dot(_) | Op::Convolution(_) => {
                self.reduce(instruction, position)[0]
            }
            _ => self.map(instruction, position),
        };
        self.evaluated.entry(id).or_default().push((position.clone(), node));
        node
    }

    fn operands(&mut self, instruction: &Instruction, position: &Position, reduced: &[Index]) -> SmallVec<[NodeId; 3]> {
        let reads =
            hlo_indexing::reads(self.computation, instruction, position, reduced, &mut |start| self.start(start));
        reads.iter().map(|(operand, position)| self.evaluate(*operand, position)).collect()
    }

    fn map(&mut self, instruction: &Instruction, position: &Position) -> NodeId {
        let (element_type, dims) = (instruction.array().element_type(), instruction.array().dims());
        match &instruction.op {
            Op::Parameter { number } => {
                self.add(Expression::Load { argument: *number, index: linearize(position, dims) }, element_type)
            }
            Op::Constant(literal) => self.literal(literal),
            Op::Iota { dimension } => {
                let index_type =
                    if dims[*dimension] <= i32::MAX as usize { ElementType::S32 } else { ElementType::S64 };
                let index = self.add(Expression::Index(position[*dimension].clone()), index_type);
                self.apply(Op::Convert, &[index], element_type)
            }
            op => {
                let operands = self.operands(instruction, position, &[]);
                match op {
                    Op::Pad(_) | Op::Concatenate { .. } => self.choose(instruction, position, &operands),
                    op if hlo_indexing::is_elementwise(op) => self.apply(op.clone(), &operands, element_type),
                    _ => operands[0],
                }
            }
        }
    }

    /// Selects the operand of a `pad` or `concatenate` in which `position` lies.
    fn choose(&mut self, instruction: &Instruction, position: &[Index], operands: &[NodeId]) -> NodeId {
        let (computation, element_type) = (self.computation, instruction.array().element_type());
        let size = |operand: usize, dim: usize| computation[instruction.operands[operand]].array().dims()[dim] as i64;
        let (&last, others) = operands.split_last().expect("it has operands");
        let (mut chosen, mut offset) = (last, 0);
        for (at, &operand) in others.iter().enumerate() {
            let mut is_inside = self.always();
            match &instruction.op {
                Op::Pad(padding) => {
                    for (dim, padding) in padding.iter().enumerate() {
                        let index = position[dim].clone() + padding.low.wrapping_neg();
                        let step = if size(at, dim) == 1 { 1 } else { padding.interior as i64 + 1 };
                        let is_on_grid = self.in_range(index.rem_floor(step), 1);
                        let is_within = self.in_range(index, (size(at, dim) - 1) * step + 1);
                        let both = self.and(is_on_grid, is_within);
                        is_inside = self.and(is_inside, both);
                    }
                }
                &Op::Concatenate { dimension } => {
                    is_inside = self.in_range(position[dimension].clone() + -offset, size(at, dimension));
                    offset += size(at, dimension);
                }
                _ => unreachable!("only these two choose between operands"),
            }
            chosen = self.apply(Op::Select, &[is_inside, operand, chosen], element_type);
        }
        chosen
    }

    /// The values that a reducing op combines in one iteration of its loops, and its initial values.
    fn terms(&mut self, instruction: &Instruction, position: &Position, reduced: &[Index]) -> [Vec<NodeId>; 2] {
        let operands = self.operands(instruction, position, reduced);
        if let Op::Dot(_) | Op::Convolution(_) = instruction.op {
            let element_type = instruction.array().element_type();
            let product = self.apply(Op::Binary(BinaryOp::Multiply), &operands, element_type);
            return [vec![product], vec![self.add(Expression::Constant(0), element_type)]];
        }
        let (inputs, initial) = operands.split_at(operands.len() / 2);
        [inputs.to_vec(), initial.to_vec()]
    }

    /// Whether `id` is a product whose second factor is a field that shifts cut out of a word.
    fn is_scaled_field(&self, id: InstrId) -> bool {
        let computation = self.computation;
        let Op::Binary(BinaryOp::Multiply) = computation[id].op else { return false };
        let mut field = &computation[computation[id].operands[1]];
        while let Op::Convert | Op::Reshape | Op::Slice(_) | Op::DynamicSlice = field.op {
            field = &computation[field.operands[0]];
        }
        matches!(field.op, Op::Binary(BinaryOp::ShiftRightArithmetic | BinaryOp::ShiftRightLogical))
    }

    pub(super) fn reduce(&mut self, instruction: &Instruction, position: &Position) -> Vec<NodeId> {
        let extents = hlo_indexing::reduced_extents(self.computation, instruction).expect("it reduces");
        let types: Vec<ElementType> = instruction.shape.leaves().iter().map(|leaf| leaf.element_type()).collect();
        let combiner = match instruction.op {
            Op::Reduce { combiner, .. } | Op::ReduceWindow { combiner, .. } => self.combiner(&self.module[combiner]),
            _ => Combiner::Simple(vec![BinaryOp::Add]),
        };
        // Narrow floats are summed in f32.
        let is_simple = matches!(combiner, Combiner::Simple(_));
        let widened = |this: &mut Self, nodes: Vec<NodeId>| -> Vec<NodeId> {
            let widen = |node: NodeId| match this.formula[node].element_type.is_narrow_float() && is_simple {
                true => this.apply(Op::Convert, &[node], ElementType::F32),
                false => node,
            };
            nodes.into_iter().map(widen).collect()
        };
        let length = extents.iter().fold(1usize, |length, &extent| length.saturating_mul(extent));
        let is_window = matches!(instruction.op, Op::ReduceWindow { .. } | Op::Convolution(_));
        // A fusion with a scalar result often sits in a small loop, where a vector load would stall on the scalar
        // stores just before it. So longer reductions are unrolled there.
        let is_scalar = self.formula.variables.is_empty();
        let is_short = length <= if is_window || is_scalar { MAX_UNROLLED_WINDOW } else { MAX_UNROLLED_REDUCTION };
        let totals: Vec<NodeId>;
        let is_over_fields = length <= MAX_UNROLLED_FIELDS && self.is_scaled_field(instruction.operands[0]);
        if length == 1 || is_over_fields || (is_short && length <= self.unroll_budget) {
            self.unroll_budget /= length;
            let strides = hlo_ir::ArrayShape::new(ElementType::Pred, &extents).strides();
            let mut terms = Vec::new();
            for step in 0..length {
                let at = |(&stride, &extent): (&usize, &usize)| Index::from((step / stride % extent) as i64);
                let reduced: Vec<Index> = strides.iter().zip(&extents).map(at).collect();
                let [inputs, initial] = self.terms(instruction, position, &reduced).map(|nodes| widened(self, nodes));
                terms.push(if step == 0 { self.combine(&combiner, &initial, &inputs) } else { inputs });
            }
            // A scalar result has no other element whose work could hide latency, so its terms are combined as a tree.
            while is_scalar && is_simple && terms.len() > 2 {
                let pair = |pair: &[Vec<NodeId>]| {
                    pair.get(1).map_or_else(|| pair[0].clone(), |second| self.combine(&combiner, &pair[0], second))
                };
                terms = terms.chunks(2).map(pair).collect();
            }
            totals = terms
                .into_iter()
                .reduce(|totals, inputs| self.combine(&combiner, &totals, &inputs))
                .unwrap_or_default();
        } else if let Some(reduced) = self.loops.reduction(position, &extents) {
            let [inputs, initial] = self.terms(instruction, position, &reduced).map(|nodes| widened(self, nodes));
            let variables = reduced.iter().filter_map(|index| match index.terms() {
                [(Atom::Variable(variable), _)] => Some(*variable),
                _ => None,
            });
            let mut reduction = Reduction { variables: variables.collect(), inputs, initial, combiner };
            self.narrow_positions(&mut reduction);
            let total_types: Vec<_> = reduction.inputs.iter().map(|&input| self.formula[input].element_type).collect();
            self.formula.reductions.push(reduction);
            let reduction = self.formula.reductions.len() - 1;
            let total = |(result, element_type)| self.add(Expression::Reduced { reduction, result }, element_type);
            totals = total_types.into_iter().enumerate().map(total).collect();
        } else {
            let what = format!("looping over more than {} dimensions", VariableSet::CAPACITY);
            totals = types.iter().map(|&element_type| self.refuse(instruction, what.clone(), element_type)).collect();
        }
        totals.iter().zip(types).map(|(&total, element_type)| self.apply(Op::Convert, &[total], element_type)).collect()
    }

    fn combine(&mut self, combiner: &Combiner, totals: &[NodeId], inputs: &[NodeId]) -> Vec<NodeId> {
        match combiner {
            Combiner::Simple(ops) => {
                let one = |at: usize| {
                    let element_type = self.formula[inputs[at]].element_type;
                    let identity = Expression::Constant(hlo_indexing::identity_of(ops[at], element_type).bits(0));
                    if self.formula[totals[at]].expression == identity {
                        return inputs[at];
                    }
                    self.apply(Op::Binary(ops[at]), &[totals[at], inputs[at]], element_type)
                };
                (0..ops.len()).map(one).collect()
            }
            Combiner::Selecting(function) | Combiner::Ordered(function) => {
                self.inline(function, &[totals, inputs].concat())
            }
        }
    }
}
