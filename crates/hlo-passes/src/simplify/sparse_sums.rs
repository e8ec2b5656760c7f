//! Adds an array that is zero but for a few parts to a total, by updating just those parts of the total.
//!
//! The gradient of `x[i]` is `total + zeros.at[i].set(g)`, which becomes `total.at[i].add(g)`. If the loop reads a view
//! of `x`, such as `x.T[i]` or `x[:, 1][i]`, the gradient passes the sparse array through the view's inverse. Those ops
//! are moved onto the updated part and its position first.

use hlo_ir::{ArrayShape, BinaryOp, Computation, ElementType, InstrId, Literal, Op, Operands, UnaryOp};

use super::bounds;
use super::graph::Graph;
use super::import::Importer;
use super::partial_updates::MAX_UPDATES;

/// How many ops may lie between an update of zeros and the sum.
const MAX_VIEW_DEPTH: usize = 6;

/// An array that is zero outside one update, and whether it is subtracted.
type SparseTerm = (InstrId, bool);

/// The only part of an array that is not zero, and its position as `s64` scalars that need no clamping.
struct Part {
    values: InstrId,
    starts: Vec<InstrId>,
}

impl Importer<'_, '_> {
    /// Rewrites `total` plus or minus an array that is zero outside a few updates, as in-place updates of `total`.
    pub(super) fn add_sparse(&mut self, total: InstrId, sparse: SparseTerm) -> Option<InstrId> {
        if !self.graph.is_in_loop() {
            return None;
        }
        let terms = self.sparse_terms(sparse)?;
        // A sum of two sparse arrays is itself sparse. It is rewritten later, when it is added to a dense total.
        if self.sparse_terms((total, false)).is_some() {
            return None;
        }
        let graph = &self.graph;
        let shape = graph[total].array().clone();
        let has_duplicates = |term: InstrId| matches!(&graph[term].op, Op::Scatter(scatter) if !scatter.unique_indices);
        let is_exact = shape.element_type().is_integer()
            || (graph.never_negative_zero.contains(&total)
                && matches!(terms[..], [(only, _)] if !has_duplicates(only)));
        // A `pad` fuses with the work that makes the total, so it is only worth replacing if there is no such work.
        let is_stored = matches!(graph[total].op, Op::GetTupleElement { .. } | Op::DynamicUpdateSlice | Op::Scatter(_));
        let pays = graph.is_small_part(terms.iter().map(|term| term.0), total)
            && (is_stored || terms.iter().any(|term| !matches!(graph[term.0].op, Op::Pad(_))));
        if !pays || !(is_exact || self.simplifier.options.platform_dependent_math) {
            return None;
        }
        let sum = terms.into_iter().rev().fold(total, |total, term| self.add_in_place(total, term));
        let graph = &mut self.graph;
        let sum = graph.reshape(sum, shape.dims());
        graph.never_negative_zero.extend(is_exact.then_some(sum));
        Some(sum)
    }

    /// The updates whose sum `sparse` is, from the last to the first, if it is zero elsewhere.
    fn sparse_terms(&mut self, sparse: SparseTerm) -> Option<Vec<SparseTerm>> {
        let (graph, mut pending, mut terms) = (&mut self.graph, vec![sparse], Vec::new());
        for _ in 0..4 * MAX_UPDATES {
            let Some((id, is_subtracted)) = pending.pop() else { return (!terms.is_empty()).then_some(terms) };
            let operands = graph[id].operands.clone();
            match &graph[id].op {
                _ if graph.is_zero(id) => {}
                Op::Reshape | Op::Binary(BinaryOp::Add) => {
                    pending.extend(operands.iter().map(|&id| (id, is_subtracted)))
                }
                Op::Unary(UnaryOp::Negate) => pending.push((operands[0], !is_subtracted)),
                Op::DynamicUpdateSlice if graph.is_zero(operands[0]) => terms.push((id, is_subtracted)),
                Op::Scatter(scatter) => {
                    // Overwriting zeros is adding to them, unless one element is written twice.
                    let combiner = &self.simplifier.computations[scatter.combiner.index()];
                    let is_one_update = graph[operands[2]].array().rank() == scatter.update_window_dims.len();
                    let fills_zeros = combiner.root() == combiner.parameters()[1]
                        && graph.is_zero(operands[0])
                        && (scatter.unique_indices || is_one_update);
                    terms.push((is_sum(combiner) || fills_zeros).then_some((id, is_subtracted))?);
                    pending.push((operands[0], is_subtracted));
                }
                _ => {
                    let update = graph.as_update_of_zeros(id).or_else(|| graph.pads_with_zeros(id).then_some(id))?;
                    terms.push((update, is_subtracted));
                }
            }
        }
        None
    }

    fn add_in_place(&mut self, total: InstrId, (update, is_subtracted): SparseTerm) -> InstrId {
        let graph = &mut self.graph;
        let (shape, mut values) = (graph[update].array().clone(), graph.part_values(update));
        let (total, part) = (graph.reshape(total, shape.dims()), graph[values].array().clone());
        let starts: Operands = match graph[update].op.clone() {
            Op::Scatter(mut scatter) => {
                if is_subtracted {
                    values = graph.add(Op::Unary(UnaryOp::Negate), &[values], part);
                }
                scatter.combiner = self.simplifier.combiner(shape.element_type(), Some(BinaryOp::Add));
                return graph.update_like(update, Op::Scatter(scatter), total, values);
            }
            Op::Pad(padding) => padding.iter().map(|dim| graph.start(dim.low)).collect(),
            _ => graph.part_indices(update).into(),
        };
        let old = graph.add(Op::DynamicSlice, &[&[total], &starts[..]].concat(), part.clone());
        let op = if is_subtracted { BinaryOp::Subtract } else { BinaryOp::Add };
        let new = graph.add(Op::Binary(op), &[old, values], part);
        graph.add(Op::DynamicUpdateSlice, &[&[total, new], &starts[..]].concat(), shape)
    }
}

fn is_sum(combiner: &Computation) -> bool {
    let root = &combiner[combiner.root()];
    root.op == Op::Binary(BinaryOp::Add) && combiner.parameters().iter().all(|id| root.operands.contains(id))
}

impl Graph {
    /// Whether every element of `id` is known to be positive zero.
    pub(super) fn is_zero(&self, id: InstrId) -> bool {
        let Some(Op::Constant(literal)) = self.as_splat(id).map(|scalar| &self[scalar].op) else { return false };
        literal.bytes().iter().all(|&byte| byte == 0) && literal.shape().element_type() != ElementType::F8E8M0FNU
    }

    /// Whether `id` puts a border of zeros around its operand.
    fn pads_with_zeros(&self, id: InstrId) -> bool {
        let Op::Pad(padding) = &self[id].op else { return false };
        padding.iter().all(|dim| dim.low >= 0 && dim.high >= 0 && dim.interior == 0)
            && self.is_zero(self[id].operands[1])
    }

    fn start(&mut self, position: i64) -> InstrId {
        self.constant(Literal::scalar_from_bits(ElementType::S64, position as u64))
    }

    /// A `dynamic-update-slice` of zeros that equals `id`, but perhaps for the sign of those zeros.
    fn as_update_of_zeros(&mut self, id: InstrId) -> Option<InstrId> {
        let Part { values, starts } = self.nonzero_part(id, MAX_VIEW_DEPTH)?;
        let shape = self[id].array().clone();
        let operands = [self.zeros(&shape), values].into_iter().chain(starts).collect();
        Some(self.add_shared(Op::DynamicUpdateSlice, operands, shape.into()))
    }

    fn nonzero_part(&mut self, id: InstrId, depth: usize) -> Option<Part> {
        let is_finite = |&factor: &InstrId| {
            self.as_uniform(factor)
                .is_some_and(|literal| !literal.shape().element_type().is_float() || literal.float(0).is_finite())
        };
        let operand = match (&self[id].op, &self[id].operands[..]) {
            (Op::DynamicUpdateSlice, &[target, ..]) if self.is_zero(target) => return Some(self.updated_part(id)),
            (Op::Pad(_), &[operand, _]) if self.pads_with_zeros(id) => operand,
            (Op::Binary(BinaryOp::Multiply), &[operand, factor] | &[factor, operand]) if is_finite(&factor) => operand,
            (Op::Reshape | Op::Transpose { .. } | Op::Reverse { .. } | Op::Convert, &[operand]) => operand,
            _ => return None,
        };
        let Part { values, mut starts } = self.nonzero_part(operand, depth.checked_sub(1)?)?;
        let (op, shape, mut part) = (self[id].op.clone(), self[id].array().clone(), self[values].array().clone());
        let index = ArrayShape::scalar(ElementType::S64);
        let values = match &op {
            Op::Pad(padding) => {
                for (start, dim) in starts.iter_mut().zip(padding) {
                    let low = self.start(dim.low);
                    *start = self.add(Op::Binary(BinaryOp::Add), &[*start, low], index.clone());
                }
                values
            }
            Op::Reverse { dimensions } => {
                for &dim in dimensions {
                    let last = self.start((shape.dims()[dim] - part.dims()[dim]) as i64);
                    starts[dim] = self.add(Op::Binary(BinaryOp::Subtract), &[last, starts[dim]], index.clone());
                }
                self.add(op, &[values], part)
            }
            Op::Transpose { permutation } => {
                starts = permutation.iter().map(|&dim| starts[dim]).collect();
                let dims: Vec<usize> = permutation.iter().map(|&dim| part.dims()[dim]).collect();
                self.add(op, &[values], ArrayShape::new(part.element_type(), &dims))
            }
            Op::Reshape => return self.reshaped_part(Part { values, starts }, operand, &shape),
            Op::Convert => {
                part = part.with_element_type(shape.element_type());
                (shape.element_type() != ElementType::F8E8M0FNU).then(|| self.add(op, &[values], part))?
            }
            _ => {
                let factor = self[id]
                    .operands
                    .iter()
                    .find(|&&other| other != operand)
                    .and_then(|&other| self.as_splat(other))?;
                let factor = self.splat(factor, &part);
                self.add(op, &[values, factor], part)
            }
        };
        Some(Part { values, starts })
    }

    /// The part that a `dynamic-update-slice` writes.
    fn updated_part(&mut self, update: InstrId) -> Part {
        let (values, mut starts) = (self.part_values(update), self.part_indices(update).to_vec());
        for (dim, start) in starts.iter_mut().enumerate() {
            let (shape, room) =
                (self[*start].array().clone(), self[update].array().dims()[dim] - self[values].array().dims()[dim]);
            let last = bounds::of_type(shape.element_type()).1.min(room as i128);
            let [low, high] =
                [0, last].map(|limit| self.constant(Literal::scalar_from_bits(shape.element_type(), limit as u64)));
            let clamped = self.add(Op::Clamp, &[low, *start, high], shape);
            *start = self.add(Op::Convert, &[clamped], ArrayShape::scalar(ElementType::S64));
        }
        Part { values, starts }
    }

    /// A part of `array`, after a reshape to `shape` that only adds and removes dimensions of size one.
    fn reshaped_part(&mut self, Part { values, starts }: Part, array: InstrId, shape: &ArrayShape) -> Option<Part> {
        let zero = self.start(0);
        let old = self[array].array().dims().iter().zip(self[values].array().dims()).zip(starts);
        let mut old = old.filter(|((size, _), _)| **size != 1);
        let moved = |size: &usize| match size {
            1 => Some((1, zero)),
            _ => old.next().filter(|((old_size, _), _)| *old_size == size).map(|((_, &length), start)| (length, start)),
        };
        let (dims, starts): (Vec<usize>, _) = shape.dims().iter().map(moved).collect::<Option<_>>()?;
        Some(Part { values: self.reshape(values, &dims), starts })
    }
}
