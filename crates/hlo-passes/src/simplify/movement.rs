//! Rules for the ops that move data. They also remove ops on empty arrays, so that no later stage has to handle those.

use hlo_ir::{ArrayShape, BinaryOp, Dims, InstrId, Literal, Op, Operands, PadDim, SliceDim};

use super::graph::Graph;

/// Slices of a `concatenate` with more pieces are left alone, because finding each slice's piece takes quadratic time.
const MAX_SEARCHED_PIECES: usize = 256;

impl Graph {
    pub(super) fn simplify_movement(&mut self, op: &Op, operands: &[InstrId], shape: &ArrayShape) -> Option<InstrId> {
        const CHANGES_NOTHING: &str = "it changes nothing";
        const EMPTY_OPERAND: &str = "an operand is empty";
        const UNSIGNED_STARTS: &str = "no start index can be negative";
        if let Op::Iota { dimension } = op {
            return self.rule(op, "it counts only to zero", |graph| {
                (shape.dims()[*dimension] == 1).then(|| graph.zeros(shape))
            });
        }
        let &first = operands.first()?;
        let keeps_shape = self[first].shape.as_array() == Some(shape);
        let is_empty = |operand: &InstrId| self[*operand].array().element_count() == 0;
        let (simpler, reason) = match op {
            _ if only_selects(op)
                && let Some(scalar) = self.as_splat(first) =>
            {
                // A broadcast of a scalar is in its simplest form already, so it is not logged as a rewrite.
                if scalar == first && matches!(op, Op::Broadcast { .. }) {
                    return Some(self.splat(scalar, shape));
                }
                (Some(self.splat(scalar, shape)), "all elements of the operand are equal")
            }
            Op::Reshape | Op::Bitcast | Op::Slice(_) | Op::DynamicSlice if keeps_shape => {
                (Some(first), CHANGES_NOTHING)
            }
            Op::Reshape => (self.simplify_reshape(first, shape), "it merges with the reshape or broadcast before it"),
            Op::Bitcast if self[first].array().element_type() == shape.element_type() => {
                (Some(self.reshape(first, shape.dims())), "it is only a reshape")
            }
            Op::Bitcast if self[first].op == Op::Bitcast => {
                (Some(self.add(Op::Bitcast, &[self[first].operands[0]], shape.clone())), "it follows another bitcast")
            }
            Op::Broadcast { dimensions } => {
                (self.simplify_broadcast(first, dimensions, shape), "equal broadcasts must have one canonical form")
            }
            Op::Transpose { permutation } => {
                (self.simplify_transpose(first, permutation, shape), "a reshape, or the op before it, can do its work")
            }
            Op::Reverse { dimensions } => {
                (dimensions.iter().all(|&dim| shape.dims()[dim] == 1).then_some(first), CHANGES_NOTHING)
            }
            Op::Slice(slice) => (
                self.simplify_slice(first, slice, shape),
                "it can read the source of the slice or concatenate before it",
            ),
            Op::DynamicSlice if matches!(self[first].op, Op::Iota { .. }) && shape.element_type().is_integer() => (
                self.slice_of_iota(first, &operands[1..], shape),
                "it counts from its start index, which is within bounds",
            ),
            Op::DynamicSlice => match self.with_known_starts(first, &operands[1..], shape) {
                None => (self.with_unsigned_starts(op, operands, shape), UNSIGNED_STARTS),
                slice => (slice, "the start indices are constants"),
            },
            Op::DynamicUpdateSlice if is_empty(&operands[1]) => (Some(first), EMPTY_OPERAND),
            Op::DynamicUpdateSlice if self[operands[1]].array() == shape => {
                (Some(operands[1]), "the update replaces the whole array")
            }
            Op::DynamicUpdateSlice => (self.with_unsigned_starts(op, operands, shape), UNSIGNED_STARTS),
            Op::Pad(_) if is_empty(&first) => (Some(self.splat(operands[1], shape)), EMPTY_OPERAND),
            Op::Pad(padding) => (padding.iter().all(|dim| *dim == PadDim::default()).then_some(first), CHANGES_NOTHING),
            Op::Concatenate { .. } if operands.len() == 1 => (Some(first), CHANGES_NOTHING),
            Op::Concatenate { .. } if operands.iter().any(is_empty) => {
                let pieces: Operands = operands.iter().copied().filter(|piece| !is_empty(piece)).collect();
                (Some(self.add(op.clone(), &pieces, shape.clone())), EMPTY_OPERAND)
            }
            Op::Dot(_) | Op::Convolution(_) if operands.iter().any(is_empty) => {
                (Some(self.zeros(shape)), EMPTY_OPERAND)
            }
            Op::Dot(dot) => {
                (self.with_long_rows(dot, operands, shape), "a loop reads its tall matrix faster when it is transposed")
            }
            Op::Gather(_) | Op::Fft { .. } if is_empty(&first) => (Some(self.zeros(shape)), EMPTY_OPERAND),
            _ => return None,
        };
        self.rule(op, reason, |_| simpler)
    }

    pub(super) fn zeros(&mut self, shape: &ArrayShape) -> InstrId {
        let scalar = ArrayShape::scalar(shape.element_type());
        let zero = Literal::from_bytes(&scalar, vec![0; scalar.size_bytes()]).expect("the sizes agree");
        let zero = self.constant(zero);
        self.splat(zero, shape)
    }

    pub(super) fn reshape(&mut self, operand: InstrId, dims: &[usize]) -> InstrId {
        self.add(Op::Reshape, &[operand], ArrayShape::new(self[operand].array().element_type(), dims))
    }

    fn simplify_reshape(&mut self, operand: InstrId, shape: &ArrayShape) -> Option<InstrId> {
        let inner = &self[operand];
        match &inner.op {
            Op::Reshape => Some(self.reshape(inner.operands[0], shape.dims())),
            Op::Broadcast { dimensions } => {
                let (from, to) = (long_dims(inner.array().dims()), long_dims(shape.dims()));
                let only_unit_dims_change =
                    from.iter().map(|&dim| inner.array().dims()[dim]).eq(to.iter().map(|&dim| shape.dims()[dim]));
                let moved = |dim| from.iter().position(|long| long == dim).map(|at| to[at]);
                let dimensions =
                    only_unit_dims_change.then(|| dimensions.iter().map(moved).collect::<Option<Dims>>())??;
                Some(self.add(Op::Broadcast { dimensions }, &[inner.operands[0]], shape.clone()))
            }
            _ => None,
        }
    }

    /// Puts a broadcast in a canonical form, so that CSE finds equal ones. In that form the operand is not itself a
    /// broadcast, and has no dimension of size one.
    fn simplify_broadcast(&mut self, operand: InstrId, dimensions: &[usize], shape: &ArrayShape) -> Option<InstrId> {
        let inner = &self[operand];
        let (long, dims) = (long_dims(inner.array().dims()), inner.array().dims());
        if inner.array().element_count() == shape.element_count() && dimensions.is_sorted() && !dims.is_empty() {
            return Some(self.reshape(operand, shape.dims()));
        }
        let (source, kept) = match &inner.op {
            Op::Broadcast { dimensions } => (inner.operands[0], dimensions.clone()),
            _ if long.len() < dims.len() => {
                let squeezed: Dims = long.iter().map(|&dim| dims[dim]).collect();
                (self.reshape(operand, &squeezed), long)
            }
            _ => return None,
        };
        let dimensions = kept.iter().map(|&dim| dimensions[dim]).collect();
        Some(self.add(Op::Broadcast { dimensions }, &[source], shape.clone()))
    }

    fn simplify_transpose(&mut self, operand: InstrId, permutation: &[usize], shape: &ArrayShape) -> Option<InstrId> {
        let inner = &self[operand];
        if permutation.iter().filter(|&&dim| inner.array().dims()[dim] != 1).is_sorted() {
            return Some(self.reshape(operand, shape.dims()));
        }
        match &inner.op {
            Op::Transpose { permutation: first } => {
                let permutation = permutation.iter().map(|&dim| first[dim]).collect();
                Some(self.add(Op::Transpose { permutation }, &[inner.operands[0]], shape.clone()))
            }
            Op::Dot(_) => self.with_operands_swapped(operand, permutation, shape),
            _ => None,
        }
    }

    fn simplify_slice(&mut self, operand: InstrId, slice: &[SliceDim], shape: &ArrayShape) -> Option<InstrId> {
        let inner = &self[operand];
        let (source, slice) = match &inner.op {
            Op::Slice(first) => {
                let compose = |((first, second), &size): ((&SliceDim, &SliceDim), &usize)| {
                    let start = first.start + second.start * first.stride;
                    let stride = if size == 1 { 1 } else { first.stride * second.stride };
                    SliceDim { start, limit: start + (size - 1) * stride + 1, stride }
                };
                (inner.operands[0], first.iter().zip(slice).zip(shape.dims()).map(compose).collect())
            }
            &Op::Concatenate { dimension } if inner.operands.len() <= MAX_SEARCHED_PIECES => {
                let mut slice = slice.to_vec();
                let wanted = &mut slice[dimension];
                let mut pieces = inner.operands.iter().map(|&piece| (piece, self[piece].array().dims()[dimension]));
                let piece = loop {
                    match pieces.next()? {
                        (piece, size) if wanted.limit <= size => break piece,
                        (_, size) => {
                            (wanted.start, wanted.limit) = (wanted.start.checked_sub(size)?, wanted.limit - size)
                        }
                    }
                };
                (piece, slice)
            }
            _ => return None,
        };
        // Rewriting through a long chain of concatenations would recurse as deep as the chain is long.
        if matches!(self[source].op, Op::Concatenate { .. }) && self[source].array() != shape {
            return Some(self.add_shared(Op::Slice(slice), [source][..].into(), shape.clone().into()));
        }
        Some(self.add(Op::Slice(slice), &[source], shape.clone()))
    }

    /// A loop over `arange(n)` reads its own counter in this way.
    fn slice_of_iota(&mut self, operand: InstrId, starts: &[InstrId], shape: &ArrayShape) -> Option<InstrId> {
        let Op::Iota { dimension } = self[operand].op else { return None };
        let ((min, max), whole) = (self.bounds(starts[dimension]), self[operand].array().dims()[dimension]);
        if min < 0 || max > (whole - shape.dims()[dimension]) as i128 {
            return None;
        }
        let start = self.add(Op::Convert, &[starts[dimension]], ArrayShape::scalar(shape.element_type()));
        let terms = [self.add(Op::Iota { dimension }, &[], shape.clone()), self.splat(start, shape)];
        Some(self.add(Op::Binary(BinaryOp::Add), &terms, shape.clone()))
    }

    fn with_known_starts(&mut self, operand: InstrId, starts: &[InstrId], shape: &ArrayShape) -> Option<InstrId> {
        let slice_dim = |((&start, &size), &whole): ((&InstrId, &usize), &usize)| {
            let start = self.as_uniform(start)?.integer(0).clamp(0, (whole - size) as i128) as usize;
            Some(SliceDim { start, limit: start + size, stride: 1 })
        };
        let slice = starts.iter().zip(shape.dims()).zip(self[operand].array().dims()).map(slice_dim);
        Some(self.add(Op::Slice(slice.collect::<Option<_>>()?), &[operand], shape.clone()))
    }
}

/// Whether every element that `op` gives is an element of its first operand.
pub(super) fn only_selects(op: &Op) -> bool {
    use Op::*;
    matches!(op, Reshape | Broadcast { .. } | Transpose { .. } | Reverse { .. } | Slice(_) | DynamicSlice | Gather(_))
}

/// The numbers of the dimensions that have more than one element.
fn long_dims(dims: &[usize]) -> Dims {
    (0..dims.len()).filter(|&dim| dims[dim] != 1).collect()
}
