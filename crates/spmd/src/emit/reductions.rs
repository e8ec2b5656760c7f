//! Ops that sum over a divided dimension, or that combine its elements in another way.

use hlo_ir::{BinaryOp, CollectiveKind, ComputationId, Dims, Direction, ElementType, Gather, Op, Shape};

use super::build::{Build, Id};
use super::ops::{Parts, Site};
use crate::rules::{Role, reducing_op};
use crate::{Result, choose};

/// The op that adds two values of this type.
pub(super) fn addition(element_type: ElementType) -> BinaryOp {
    if element_type == ElementType::Pred { BinaryOp::Or } else { BinaryOp::Add }
}

/// Sums of narrow floats stay in `f32` until they are complete.
fn sum_type(element_type: ElementType) -> ElementType {
    if element_type.is_narrow_float() { ElementType::F32 } else { element_type }
}

impl Build<'_> {
    /// Fills the padding of the reduced factors of one operand.
    pub(super) fn fill_padding(&mut self, site: &mut Site<'_>, operand: usize, fill: Id) -> Result<()> {
        for (factor, axes) in
            site.assignment.iter().enumerate().filter(|(factor, _)| site.rule.factors[*factor].role == Role::Reduced)
        {
            if let Some(dim) = site.rule.dim_of(operand, factor) {
                site.operands[operand] =
                    self.without_padding(site.operands[operand], dim, site.rule.factors[factor].size, axes, fill)?;
            }
        }
        Ok(())
    }

    /// `id` on the first device of each group that has partial results, and the identity of `op` on the others.
    pub(super) fn counted_once(&mut self, site: &Site<'_>, id: Id, op: BinaryOp) -> Result<Id> {
        let part = self.offset(&choose::reduced_axes(site.rule, site.assignment), 1)?;
        let (is_first, identity) = (self.compare(part, Direction::Eq, 0)?, self.identity(op, self.element_type(id)?)?);
        self.masked(id, is_first, identity)
    }

    /// A dot or a convolution.
    pub(super) fn product(&mut self, mut site: Site<'_>, op: Op) -> Result<Parts> {
        let element_type = site.node.source.0.array().element_type();
        if !site.divided(1, Role::Reduced).is_empty() {
            for operand in 0..2 {
                let zero = self.zero(self.element_type(site.operands[operand])?)?;
                self.fill_padding(&mut site, operand, zero)?;
            }
            site.shapes[0] = Shape::array(sum_type(element_type), site.part());
        }
        Ok((self.unchanged(&site, op)?.0, Some(addition(element_type))))
    }

    pub(super) fn reduce(&mut self, mut site: Site<'_>, dimensions: &Dims, combiner: ComputationId) -> Result<Parts> {
        let (op, count) = (Op::Reduce { dimensions: dimensions.clone(), combiner }, site.shapes.len());
        if site.divided(0, Role::Reduced).is_empty() {
            return self.unchanged(&site, op);
        }
        if let Some(binary) = reducing_op(&site.graph.module[combiner]) {
            let narrow = self.element_type(site.operands[0])?;
            let wide = if binary == BinaryOp::Add { sum_type(narrow) } else { narrow };
            let identity = self.identity(binary, narrow)?;
            self.fill_padding(&mut site, 0, identity)?;
            let initial = self.counted_once(&site, site.operands[1], binary)?;
            let operands = [self.convert(site.operands[0], wide)?, self.convert(initial, wide)?];
            let combiner = self.combiner(binary, wide)?;
            return Ok((
                vec![self.add(Op::Reduce { dimensions: dimensions.clone(), combiner }, &operands)?],
                Some(binary),
            ));
        }
        // Any other combiner, such as that of `argmax`, is applied again to the results of all devices.
        for operand in 0..count {
            let initial = site.operands[count + operand];
            self.fill_padding(&mut site, operand, initial)?;
        }
        let (partial, groups) =
            (self.unchanged(&site, op)?.0, self.grid.groups(&choose::reduced_axes(site.rule, site.assignment)));
        for (operand, id) in partial.into_iter().enumerate() {
            let row = self.shaped(Op::Reshape, &[id], &[&[1], site.part()].concat())?;
            site.operands[operand] = self.collective(CollectiveKind::AllGather, row, groups.clone(), Some(0), None)?;
        }
        self.unchanged(&site, Op::Reduce { dimensions: Dims::from_slice(&[0]), combiner })
    }

    /// The best of a divided row are among the best of its parts. Those are gathered in order, so ties still go to the
    /// lower position.
    pub(super) fn top_k(&mut self, site: &Site<'_>) -> Result<Parts> {
        let op = &site.node.source.0.op;
        let own = self.unchanged(site, op.clone())?.0;
        let [(dim, axes)] = site.divided(0, Role::Reduced)[..] else { return Ok((own, None)) };
        let first = self.offset(axes, self.dims(site.operands[0])?[dim])?;
        let candidates = [own[0], self.with_scalar(Op::Binary(BinaryOp::Add), own[1], first)?];
        let [values, positions] = candidates
            .map(|id| self.collective(CollectiveKind::AllGather, id, self.grid.groups(axes), Some(dim), None));
        let best = self.same_op(site.node, op.clone(), &[values?], &site.shapes)?;
        let (batch, last): (Dims, _) = ((0..dim).collect(), Dims::from_slice(&[dim]));
        let along_rows = Gather {
            collapsed_slice_dims: last.clone(),
            start_index_map: last,
            operand_batching_dims: batch.clone(),
            start_indices_batching_dims: batch,
            index_vector_dim: dim + 1,
            slice_sizes: Dims::from_elem(1, dim + 1),
            ..Gather::default()
        };
        Ok((vec![best[0], self.add(Op::Gather(Box::new(along_rows)), &[positions?, best[1]])?], None))
    }
}
