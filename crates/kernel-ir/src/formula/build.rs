//! Makes the formulas of a fusion: chooses what the loops run over, and adds the stores.

use std::collections::BTreeMap;

use hlo_indexing::{Atom, Index, Loops, Position, RuntimeStart, VariableSet, linearize};
use hlo_ir::{
    ArrayShape, Computation, Direction, ElementType, InstrId, Instruction, Literal, Module, Op, Order, Scatter,
};

use super::evaluate::Evaluator;
use super::{
    Accumulation, Binding, BoundFormula, Expression, Node, NodeId, ScalarFunction, Store, Unsupported, refine,
};

/// What the caller needs of a formula's loops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// The loops are as few and as long as possible.
    Free,
    /// Like `Free`, but the innermost loops cover exactly this many elements if possible, as a GEMM's epilogue needs.
    Columns(usize),
    /// Like `Free`, but for a GPU, where all iterations run at once. No loop is tiled for a cache. A scatter's
    /// colliding variables include every variable along which two writes can meet, whatever order the loops run in.
    Threads,
    /// A contraction stays a reduction, however short.
    Contraction,
}

/// The formulas that together compute a fused computation: one, or one for each piece of a `concatenate` that does not
/// interleave its pieces.
///
/// A `dynamic-update-slice` or `scatter` writes only its updates, into results that already hold its operands.
pub fn of_fusion(module: &Module, fused: &Computation, layout: Layout) -> Result<Vec<BoundFormula>, Unsupported> {
    let root = &fused[fused.root()];
    let operands: Vec<&ArrayShape> = fused.parameters().iter().map(|&id| fused[id].array()).collect();
    let results = root.shape.leaves();
    let formula = |dims: &[usize], add_stores: &dyn Fn(&mut Evaluator<'_>, &Position)| {
        let mut evaluator = Evaluator::new(module, fused, dims);
        if layout == Layout::Contraction {
            evaluator.unroll_budget = 0;
        }
        let position = evaluator.loops.aligned_position(dims).expect("the loops are over these dimensions");
        add_stores(&mut evaluator, &position);
        let variable_count = evaluator.loops.variable_count();
        let mut formula = evaluator.finish()?;
        refine::simplify_loops(&mut formula, variable_count, layout);
        Ok(bind(formula, &operands, &results, layout))
    };
    let dims_of = |id: InstrId| fused[id].array().dims();
    let whole = match &root.op {
        // Separate loops would each make a pass over all of the result's memory.
        &Op::Concatenate { dimension } if layout == Layout::Free && hlo_indexing::interleaves(fused, root) => {
            let dims = dims_of(root.operands[0]);
            formula(dims, &|evaluator, position| {
                for (number, &piece) in root.operands.iter().enumerate() {
                    let offset = (number * dims[dimension] * results[0].strides()[dimension]) as i64;
                    let index = linearize(position, results[0].dims()) + offset;
                    let value = evaluator.evaluate(piece, position);
                    evaluator.formula.stores.push(Store { argument: 0, index, value });
                }
            })
        }
        &Op::Concatenate { dimension } => {
            let mut start = 0;
            let piece = |&piece: &InstrId| {
                let offset = (start * results[0].strides()[dimension]) as i64;
                start += dims_of(piece)[dimension];
                formula(dims_of(piece), &|evaluator, position| {
                    let value = evaluator.evaluate(piece, position);
                    evaluator.store(linearize(position, results[0].dims()) + offset, &[value]);
                })
            };
            return root.operands.iter().map(piece).collect();
        }
        Op::DynamicUpdateSlice => formula(dims_of(root.operands[1]), &|evaluator, position| {
            let target = hlo_indexing::update_target(fused, root, position, &mut |start| evaluator.start(start));
            let value = evaluator.evaluate(root.operands[1], position);
            evaluator.store(linearize(&target, results[0].dims()), &[value]);
        }),
        Op::Scatter(scatter) => formula(dims_of(root.operands[results.len() + 1]), &|evaluator, position| {
            evaluator.scatter(root, scatter, position, layout)
        }),
        Op::Reduce { .. } | Op::ReduceWindow { .. } => formula(results[0].dims(), &|evaluator, position| {
            let values = evaluator.reduce(root, position);
            evaluator.store(linearize(position, results[0].dims()), &values);
        }),
        op => {
            let outputs = if *op == Op::Tuple { &root.operands[..] } else { &[fused.root()] };
            let largest = results.iter().max_by_key(|result| result.element_count()).expect("a fusion has a result");
            formula(largest.dims(), &|evaluator, _| {
                for &output in outputs {
                    let position =
                        evaluator.loops.aligned_position(dims_of(output)).expect("fusion merges only nested loops");
                    let value = evaluator.evaluate(output, &position);
                    evaluator.store(linearize(&position, dims_of(output)), &[value]);
                }
            })
        }
    };
    Ok(vec![whole?])
}

/// A formula with one argument for each parameter of `comparator`, and one for its answer.
pub fn of_comparator(module: &Module, comparator: &Computation) -> Result<super::Formula, Unsupported> {
    let mut evaluator = Evaluator::new(module, comparator, &[]);
    let function = evaluator.scalar_function(comparator);
    let arguments: Vec<NodeId> =
        comparator.parameters().iter().map(|&id| evaluator.evaluate(id, &Position::from([]))).collect();
    let value = evaluator.inline(&function, &arguments)[0];
    evaluator.formula.stores.push(Store { argument: arguments.len(), index: Index::from(0), value });
    evaluator.formula.extents = vec![1; arguments.len() + 1];
    evaluator.finish()
}

pub fn of_scalar_function(module: &Module, computation: &Computation) -> Result<ScalarFunction, Unsupported> {
    let mut evaluator = Evaluator::new(module, computation, &[]);
    let function = evaluator.scalar_function(computation);
    evaluator.finish().map(|_| function)
}

impl Evaluator<'_> {
    /// Stores `values` in the next results.
    fn store(&mut self, index: Index, values: &[NodeId]) {
        for &value in values {
            self.formula.stores.push(Store { argument: self.formula.stores.len(), index: index.clone(), value });
        }
    }

    fn scatter(&mut self, instruction: &Instruction, scatter: &Scatter, position: &Position, layout: Layout) {
        let (mut guard, mut of_starts) = (self.always(), VariableSet::default());
        let target = hlo_indexing::update_target(self.computation, instruction, position, &mut |start| {
            of_starts = of_starts | Loops::variables_of(&start.position);
            let fits = self.start_fits(&start);
            guard = self.and(guard, fits);
            self.start(start)
        });
        let updates = &instruction.operands[instruction.operands.len() / 2 + 1..];
        let values: Vec<NodeId> = updates.iter().map(|&update| self.evaluate(update, position)).collect();
        self.store(linearize(&target, instruction.shape.leaves()[0].dims()), &values);

        // A variable that indexes a dimension of the target with no start index added separates the writes: different
        // values give different elements. A window's variable that is added to a start index separates writes only
        // within one update, so its loop must run inside the loops over the updates.
        let [mut separating, mut in_moving_window] = [VariableSet::default(); 2];
        for index in target.iter() {
            let set = if index.is_affine() { &mut separating } else { &mut in_moving_window };
            *set = *set | index.variables();
        }
        let is_window = |dim: &usize| scatter.update_window_dims.contains(dim);
        let of_updates: Vec<Index> =
            (0..position.len()).filter(|dim| !is_window(dim)).map(|dim| position[dim].clone()).collect();
        let mut colliding = Loops::variables_of(&of_updates).without(separating);
        let in_moving_window = in_moving_window.without(of_starts);
        if layout == Layout::Threads && scatter.unique_indices {
            colliding = VariableSet::default();
        } else if layout == Layout::Threads && !colliding.is_empty() {
            colliding = colliding | in_moving_window | of_starts;
        }
        self.formula.variables.sort_by_key(|&variable| in_moving_window.contains(variable));
        let combiner = self.scalar_function(&self.module[scatter.combiner]);
        self.formula.accumulation = Some(Accumulation { guard, combiner, colliding });
    }

    /// Whether a start index needs no clamping.
    fn start_fits(&mut self, start: &RuntimeStart) -> NodeId {
        let value = self.evaluate(start.operand, &start.position);
        if let Expression::Constant(bits) = self.formula[value].expression {
            let known = Literal::scalar_from_bits(self.formula[value].element_type, bits).integer(0);
            return self.add(Expression::Constant((0..=start.max.into()).contains(&known).into()), ElementType::Pred);
        }
        // One unsigned comparison tests both ends, because a negative index converts to a very large one.
        let is_narrow = self.formula[value].element_type.bits() <= 32 && start.max <= i32::MAX.into();
        let unsigned = if is_narrow { ElementType::U32 } else { ElementType::U64 };
        let operands =
            [self.apply(Op::Convert, &[value], unsigned), self.add(Expression::Constant(start.max as u64), unsigned)];
        self.apply(Op::Compare { direction: Direction::Le, order: Order::Partial }, &operands, ElementType::Pred)
    }
}

/// Gives the formula its own arguments, each a range of one operand or result, and makes indices relative to those
/// ranges. For example, fusions that read `x[0..8]` and `x[8..16]` then have equal formulas and different bindings.
fn bind(
    mut formula: super::Formula,
    operands: &[&ArrayShape],
    results: &[&ArrayShape],
    layout: Layout,
) -> BoundFormula {
    let may_share = sharing(&formula, operands, results, layout);
    // Each argument, as an array with the inclusive range of its elements that are touched. A single known element
    // is an argument of its own, so that kernels which differ only in such positions are equal.
    let mut spans: Vec<(usize, (i64, i64), bool)> = Vec::new();
    for node in &mut formula.nodes {
        let Expression::Load { argument, index } = &mut node.expression else { continue };
        let (last, (min, max)) = (operands[*argument].element_count() as i64 - 1, index.bounds());
        let (range, is_single) = ((min.clamp(0, last), max.clamp(0, last)), min == max);
        let known = spans.iter().position(|span| span.0 == *argument && !span.2 && !is_single);
        let at = known.unwrap_or(spans.len());
        spans.extend(known.is_none().then_some((*argument, range, is_single)));
        spans[at].1 = (spans[at].1.0.min(range.0), spans[at].1.1.max(range.1));
        *argument = at;
    }
    let read_count = spans.len();
    for store in &mut formula.stores {
        let (first, last) = store.index.bounds();
        match spans.get_mut(read_count + store.argument) {
            Some((_, range, _)) => *range = (range.0.min(first), range.1.max(last)),
            None => spans.push((store.argument, (first, last), false)),
        }
        store.argument += read_count;
    }
    for node in &mut formula.nodes {
        if let Expression::Load { argument, index } = &mut node.expression {
            *index = std::mem::take(index) + -spans[*argument].1.0;
        }
    }
    for store in &mut formula.stores {
        store.index = std::mem::take(&mut store.index) + -spans[store.argument].1.0;
    }
    formula.extents = spans.iter().map(|(_, (first, last), _)| last - first + 1).collect();
    let bindings = |spans: &[(usize, (i64, i64), bool)], shapes: &[&ArrayShape]| {
        let binding = |&(array, (first, last), _): &(usize, (i64, i64), bool)| {
            let element_bytes = shapes[array].element_type().size_bytes();
            Binding {
                array,
                offset_bytes: first as usize * element_bytes,
                size_bytes: (last - first + 1) as usize * element_bytes,
            }
        };
        spans.iter().map(binding).collect()
    };
    let (reads, writes) = (bindings(&spans[..read_count], operands), bindings(&spans[read_count..], results));
    BoundFormula { formula, reads, writes, may_share }
}

/// The pairs of a result and an operand that may share memory, because the operand is read only at the index that the
/// result is written at. A reduction along the row may read it too, if that is over before the row is written.
fn sharing(
    formula: &super::Formula,
    operands: &[&ArrayShape],
    results: &[&ArrayShape],
    layout: Layout,
) -> Vec<(usize, usize)> {
    let row = match formula.variables[..] {
        [_, .., row] if layout == Layout::Free => Some(row).filter(|&row| {
            let is_outside = |node: &Node| !node.variables.contains(row);
            formula.nodes.iter().filter(|node| matches!(node.expression, Expression::Reduced { .. })).all(is_outside)
        }),
        _ => None,
    };
    let along_row = |atom: &Atom| match atom {
        Atom::Variable(reduced) if !formula.variables.contains(reduced) => {
            row.filter(|row| row.extent == reduced.extent).map(Index::from)
        }
        _ => None,
    };
    // For each operand that is read, its index if it is read at only one.
    let mut only_index: BTreeMap<usize, Option<Index>> = BTreeMap::new();
    for node in &formula.nodes {
        if let Expression::Load { argument, index } = &node.expression {
            let index = Some(if row.is_some() && !formula.reductions.is_empty() {
                index.substitute(&along_row)
            } else {
                index.clone()
            });
            only_index
                .entry(*argument)
                .and_modify(|known| _ = known.take_if(|known| Some(&*known) != index.as_ref()))
                .or_insert(index);
        }
    }
    let element_count = formula.variables.iter().map(|variable| variable.extent as usize).product::<usize>();
    let mut pairs = Vec::new();
    for store in formula.stores.iter().filter(|_| formula.accumulation.is_none()) {
        let result = results[store.argument];
        let is_alike = |operand: &ArrayShape| {
            [operand, result].map(ArrayShape::element_count) == [element_count; 2]
                && operand.size_bytes() == result.size_bytes()
        };
        let shareable = only_index
            .iter()
            .filter(|(operand, index)| is_alike(operands[**operand]) && index.as_ref() == Some(&store.index));
        pairs.extend(shareable.map(|(&operand, _)| (store.argument, operand)));
    }
    pairs
}
