//! A complex dot as one real dot, which reads the larger operand once, with its parts interleaved as they are stored.
//!
//! The parts of the smaller operand are stacked along a new dimension. If the pairs of the larger one lie along a
//! free dimension, they become one more free dimension, and the result holds the four products of parts. If they lie
//! along a contracting dimension, they are contracted too: with `(re, -im)` for the real part of the result, and with
//! `(im, re)` for the imaginary part.

use hlo_ir::{ArrayShape, Dims, Dot, Op};

use super::number::Complex;
use super::{as_reals, is_stored};
use crate::expand::build::reinterpret;
use crate::node::Node;

/// A smaller matrix makes a product that is a fused loop, not a GEMM.
const MIN_ELEMENTS: usize = 256;

/// The dimension numbers of one operand.
struct Side {
    batch: Dims,
    contracting: Dims,
}

impl Side {
    /// Makes room for a new dimension at `position`.
    fn insert_dimension(&mut self, position: usize) {
        self.batch.iter_mut().chain(&mut self.contracting).for_each(|dim| *dim += usize::from(*dim >= position));
    }
}

pub(super) fn dot<'e>(dot: &Dot, operands: &[Node<'e>], result: &ArrayShape) -> Option<Node<'e>> {
    let counts = [0, 1].map(|side| operands[side].array().element_count());
    let large = usize::from(counts[1] >= counts[0]);
    let (large_dims, small) = (operands[large].dims(), 1 - large);
    let mut sides = [(&dot.lhs_batch, &dot.lhs_contracting), (&dot.rhs_batch, &dot.rhs_contracting)]
        .map(|(batch, contracting)| Side { batch: batch.clone(), contracting: contracting.clone() });
    let innermost = large_dims.iter().rposition(|&size| size > 1)?;
    let has_room = operands[small].dims().len().max(result.rank()) + 2 <= hlo_ir::limits::MAX_RANK;
    if counts[large] < MIN_ELEMENTS
        || !is_stored(operands[large])
        || sides[large].batch.contains(&innermost)
        || !has_room
    {
        return None;
    }

    let Complex { re, im } = Complex::of(operands[small]);
    let contracted = sides[large].contracting.iter().position(|&dim| dim == innermost);
    let rows = contracted.map_or([re, im], |at| {
        let position = sides[small].contracting[at] + 1;
        sides[small].insert_dimension(position);
        sides[small].contracting.push(position);
        sides[large].contracting.push(large_dims.len());
        [stack([re, -im], position), stack([im, re], position)]
    });
    // The last dimension of the right operand is the last of the result, where the parts of a complex array belong.
    let gives_pairs = contracted.is_some() && small == 1;
    let position = if gives_pairs { rows[0].dims().len() } else { 0 };
    sides[small].insert_dimension(position);
    let mut reals = [as_reals(operands[large], &operands[large].array()); 2];
    reals[small] = stack(rows, position);

    // The result's dimensions are the batch, the free ones of the left operand, and those of the right.
    let (batch_end, lhs_end) = (dot.lhs_batch.len(), reals[0].dims().len() - sides[0].contracting.len());
    let [lhs, rhs] = sides;
    let op = Op::Dot(Box::new(Dot {
        lhs_batch: lhs.batch,
        rhs_batch: rhs.batch,
        lhs_contracting: lhs.contracting,
        rhs_contracting: rhs.contracting,
        precision: dot.precision.clone(),
    }));
    let product = re.emitter().infer(op, &reals);
    if gives_pairs {
        return Some(reinterpret(product, result.element_type(), result.dims()));
    }
    let of_small = |part: usize| product.slice_in(if small == 0 { batch_end } else { lhs_end }, part..part + 1);
    if contracted.is_some() {
        return Some(Complex::new(of_small(0), of_small(1)).map(|part| part.reshape(result.dims())).join());
    }
    let pair_dim = if large == 0 { lhs_end } else { product.dims().len() } - 1;
    let term = |small: usize, large: usize| of_small(small).slice_in(pair_dim, large..large + 1).reshape(result.dims());
    Some(Complex::new(term(0, 0) - term(1, 1), term(0, 1) + term(1, 0)).join())
}

/// Joins two arrays along a new dimension.
fn stack(pieces: [Node<'_>; 2], position: usize) -> Node<'_> {
    let mut dims = pieces[0].dims();
    dims.insert(position, 1);
    pieces[0].emitter().concatenate(&pieces.map(|piece| piece.reshape(&dims)), position)
}
