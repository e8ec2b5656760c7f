//! Makes a dot read quantized weights as they are stored, so that their floats are never written out.
//!
//! Quantized weights reach a dot as `convert(q) * scale`, perhaps with a zero point subtracted first or a minimum added
//! after. Those *coefficients* stay the same over a *block* of the depth, which is all of it if they are by channel.
//! So they can be applied to each block's sum instead of to each weight:
//!
//! ```text
//! Σ x * ((q - zero) * scale)  =  Σ over blocks of (Σ x * q  -  zero * Σ x) * scale
//! ```
//!
//! Reshapes keep the order of the elements, so every array on the way is seen as `[before, blocks, block, after]`,
//! where the middle two make up the depth. This is a rule of the simplifier so that it comes before hoisting, which
//! would move the floats out of a loop that decodes.

use hlo_ir::{ArrayShape, BinaryOp, Dims, Dot, ElementType, InstrId, Op, SliceDim};

use super::import::Importer;
use crate::canonical::widens_quantized;
use crate::packing::MAX_PANEL_COLUMNS;

/// The floats of fewer weights stay in cache, so writing them costs little.
const MIN_WEIGHTS: usize = 4096;
/// Each block's sums are stored. They must be this many times fewer than the weights, or the floats would be cheaper.
const MIN_WEIGHTS_PER_SUM: usize = 4;
const MAX_STEPS: usize = 4;

/// Weights that are `integers`, converted, and then combined with one coefficient after another.
struct Dequantized {
    integers: InstrId,
    steps: Vec<(BinaryOp, InstrId)>,
    block: usize,
}

/// The sizes of an operand as `[before, depth, after]`.
fn around(dims: &[usize], depth: usize) -> [usize; 3] {
    [dims[..depth].iter().product(), dims[depth], dims[depth + 1..].iter().product()]
}

impl Importer<'_, '_> {
    pub(super) fn as_quantized_product(
        &mut self,
        op: &Op,
        operands: &[InstrId],
        shape: &ArrayShape,
    ) -> Option<InstrId> {
        let Op::Dot(dot) = op else { return None };
        if !self.simplifier.options.target.gemm_widens_bytes || shape.element_count() == 0 {
            return None;
        }
        let unconverted = [operands[0], operands[1]].map(|operand| match self.graph[operand].operands[..] {
            [source] if self.is_widening(operand) && self.type_of(operand) == shape.element_type() => source,
            _ => operand,
        });
        if unconverted != operands {
            return Some(self.graph.add(op.clone(), &unconverted, shape.clone()));
        }
        let may_reorder = self.simplifier.options.may_round_differently(&dot.precision)
            && matches!(shape.element_type(), ElementType::F32 | ElementType::BF16 | ElementType::F16)
            && dot.lhs_batch.is_empty();
        let (&[lhs_depth], &[rhs_depth], true) = (&dot.lhs_contracting[..], &dot.rhs_contracting[..], may_reorder)
        else {
            return None;
        };
        let sides = [(operands[0], lhs_depth), (operands[1], rhs_depth)];
        self.scaled_after(sides, 1, shape).or_else(|| self.scaled_after(sides, 0, shape))
    }

    fn type_of(&self, id: InstrId) -> ElementType {
        self.graph[id].array().element_type()
    }

    fn is_widening(&self, id: InstrId) -> bool {
        self.graph[id].op == Op::Convert && widens_quantized(self.type_of(self.graph[id].operands[0]), self.type_of(id))
    }

    /// Follows weights of the sizes `[_, depth, after]` back to their integers.
    fn dequantized(&self, mut id: InstrId, [_, depth, after]: [usize; 3]) -> Option<Dequantized> {
        let (mut steps, mut block) = (Vec::new(), depth);
        while steps.len() <= MAX_STEPS {
            let operands = &self.graph[id].operands;
            id = match self.graph[id].op {
                Op::Convert if self.is_widening(id) => {
                    steps.reverse();
                    return Some(Dequantized { integers: operands[0], steps, block });
                }
                Op::Reshape => operands[0],
                Op::Binary(op @ (BinaryOp::Add | BinaryOp::Subtract | BinaryOp::Multiply | BinaryOp::Divide)) => {
                    let commutes = matches!(op, BinaryOp::Add | BinaryOp::Multiply);
                    let mut sides = [1, 0].into_iter().take(1 + usize::from(commutes));
                    let (side, repeats) = sides.find_map(|side| Some((side, self.repeats(operands[side], after)?)))?;
                    steps.push((op, operands[side]));
                    block = hlo_indexing::gcd(block as i64, repeats as i64) as usize;
                    operands[1 - side]
                }
                _ => return None,
            };
        }
        None
    }

    /// If `id` is a broadcast, the length of the aligned runs in which it is constant, at steps of `stride` elements.
    fn repeats(&self, id: InstrId, stride: usize) -> Option<usize> {
        let id = if self.graph[id].op == Op::Reshape { self.graph[id].operands[0] } else { id };
        let Op::Broadcast { dimensions } = &self.graph[id].op else { return None };
        // The value is constant from the stride `low` up to `high`, as far as the dimensions have been visited.
        let (mut low, mut high) = (1, 1);
        for (dim, &size) in self.graph[id].array().dims().iter().enumerate().rev() {
            let varies = size > 1 && dimensions.contains(&dim);
            if varies && high > stride {
                break;
            }
            high *= size;
            low = if varies { high } else { low };
        }
        (stride.is_multiple_of(low) && high.is_multiple_of(stride) && high > stride).then_some(high / stride)
    }

    /// Rewrites the dot of `sides`, each an operand and its contracted dimension, if the one at `side` is quantized.
    fn scaled_after(&mut self, sides: [(InstrId, usize); 2], side: usize, shape: &ArrayShape) -> Option<InstrId> {
        let ((mut weights, mut weights_depth), (x, x_depth)) = (sides[side], sides[1 - side]);
        if matches!(&self.graph[weights].op, Op::Transpose { permutation } if permutation[..] == [1, 0]) {
            (weights, weights_depth) = (self.graph[weights].operands[0], 1 - weights_depth);
        }
        let sizes @ [before, depth, after] = around(self.graph[weights].array().dims(), weights_depth);
        let [x_before, _, x_after] = around(self.graph[x].array().dims(), x_depth);
        let (rows, is_large) = (x_before * x_after, before * depth * after >= MIN_WEIGHTS);
        if !is_large || !self.type_of(weights).is_float() || !self.type_of(x).is_float() {
            return None;
        }
        let Dequantized { integers, steps, block } = self.dequantized(weights, sizes)?;
        let blocks = depth / block;
        // Packing turns a constant around if need be.
        let is_packed = self.simplifier.options.target.panel_columns.is_some()
            && matches!(self.graph[integers].op, Op::Constant(_))
            && before.is_multiple_of(MAX_PANEL_COLUMNS)
            && (side == 1 || rows == 1);
        let has_depth_innermost = after == 1 && !is_packed;
        if blocks > 1 && (rows * MIN_WEIGHTS_PER_SUM > block || (has_depth_innermost && rows > 1)) {
            return None;
        }
        let floats = |dims: &[usize]| ArrayShape::new(ElementType::F32, dims);
        let x = self.graph.reshape(x, &[x_before, blocks, block, x_after]);
        if blocks > 1 && has_depth_innermost {
            // The GEMM would visit every row of the weights once for each block. One loop reads them in order.
            let all = floats(&[before, blocks, block]);
            let (x, weights) = (self.graph.reshape(x, &[blocks, block]), self.graph.reshape(weights, all.dims()));
            let factors = [self.spread(x, &[1, 2], &all), self.spread(weights, &[0, 1, 2], &all)];
            let products = self.graph.add(Op::Binary(BinaryOp::Multiply), &factors, all);
            let total = self.sum(products, &[1, 2]);
            return Some(self.as_result(total, shape));
        }

        // The sums have the blocks first, and then the dimensions of the two operands in the order of the dot's.
        let mut operands = [x, self.graph.reshape(integers, &[before, blocks, block, after])];
        let (mut dims, mut places) = ([[x_before, x_after], [before, after]], [[1, 0, 2], [3, 0, 4]]);
        if side == 0 {
            operands.reverse();
            dims.reverse();
            places.reverse();
        }
        let (sums, [of_x, of_weights]) = (floats(&[&[blocks], dims.as_flattened()].concat()), places);
        let (batch, contracting) = (Dims::from_slice(&[1]), Dims::from_slice(&[2]));
        let dot = Dot {
            lhs_batch: batch.clone(),
            rhs_batch: batch,
            lhs_contracting: contracting.clone(),
            rhs_contracting: contracting,
            ..Dot::default()
        };
        let mut total = self.graph.add(Op::Dot(Box::new(dot)), &operands, sums.clone());
        for (op, coefficient) in steps {
            let all = self.graph.reshape(coefficient, &[before, blocks, block, after]);
            let firsts = [before, blocks, 1, after];
            let slice = Op::Slice(firsts.map(|limit| SliceDim { start: 0, limit, stride: 1 }).into());
            let firsts = self.graph.add(slice, &[all], ArrayShape::new(self.type_of(all), &firsts));
            let firsts = self.graph.reshape(firsts, &[before, blocks, after]);
            let mut term = self.spread(firsts, &of_weights, &sums);
            if matches!(op, BinaryOp::Add | BinaryOp::Subtract) {
                let x = self.graph.add(Op::Convert, &[x], floats(&[x_before, blocks, block, x_after]));
                let x_sums = self.sum(x, &[2]);
                let x_sums = self.spread(x_sums, &of_x, &sums);
                term = self.graph.add(Op::Binary(BinaryOp::Multiply), &[term, x_sums], sums.clone());
            }
            total = self.graph.add(Op::Binary(op), &[total, term], sums.clone());
        }
        let total = if blocks > 1 { self.sum(total, &[0]) } else { total };
        Some(self.as_result(total, shape))
    }

    /// Converts `id` to the type of `shape`, and broadcasts it so that its dimensions are at `places`.
    fn spread(&mut self, id: InstrId, places: &[usize], shape: &ArrayShape) -> InstrId {
        let converted =
            self.graph.add(Op::Convert, &[id], self.graph[id].array().with_element_type(shape.element_type()));
        self.graph.add(Op::Broadcast { dimensions: Dims::from_slice(places) }, &[converted], shape.clone())
    }

    fn sum(&mut self, id: InstrId, dimensions: &[usize]) -> InstrId {
        let (element_type, dims) = (self.type_of(id), self.graph[id].array().dims());
        let kept: Dims = (0..dims.len()).filter(|dim| !dimensions.contains(dim)).map(|dim| dims[dim]).collect();
        let zero = self.graph.zeros(&ArrayShape::scalar(element_type));
        let combiner = self.simplifier.combiner(element_type, Some(BinaryOp::Add));
        let op = Op::Reduce { dimensions: Dims::from_slice(dimensions), combiner };
        self.graph.add(op, &[id, zero], ArrayShape::new(element_type, &kept))
    }

    fn as_result(&mut self, total: InstrId, shape: &ArrayShape) -> InstrId {
        let total = self.graph.reshape(total, shape.dims());
        self.graph.add(Op::Convert, &[total], shape.clone())
    }
}
