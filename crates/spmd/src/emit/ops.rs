//! Emits one op on the parts of its operands. Most ops need nothing but their new shapes.

use hlo_ir::{BinaryOp, Direction, ElementType, Op, Order, Shape};

use super::build::{Build, Id};
use super::scan::Scan;
use crate::Result;
use crate::graph::{Graph, Kind, Node};
use crate::grid::{Axes, Split, is_replicated};
use crate::rules::{Role, Rule};

/// An op whose operands are divided as its factors are.
pub(super) struct Site<'a> {
    pub(super) graph: &'a Graph<'a>,
    pub(super) node: &'a Node<'a>,
    pub(super) rule: &'a Rule,
    pub(super) assignment: &'a [Axes],
    /// Of the operands, and then of the results.
    pub(super) splits: &'a [Split],
    pub(super) operands: Vec<Id>,
    /// The shapes of this device's parts of the results.
    pub(super) shapes: Vec<Shape>,
}

/// This device's parts of the results. If the op has reduced factors and these are partial, also what combines them.
pub(super) type Parts = (Vec<Id>, Option<BinaryOp>);

impl<'a> Site<'a> {
    /// The dimensions of a whole operand or result.
    pub(super) fn whole(&self, array: usize) -> &'a [usize] {
        self.graph.values[self.node.arrays().nth(array).expect("the op has this array")].dims()
    }

    pub(super) fn part(&self) -> &[usize] {
        self.shapes[0].as_array().expect("the first result is an array").dims()
    }

    pub(super) fn first_result(&self) -> usize {
        self.operands.len()
    }

    /// The dimensions of an operand or result that have a divided factor of this role, each with that factor's axes.
    pub(super) fn divided(&self, array: usize, role: Role) -> Vec<(usize, &'a Axes)> {
        let factors = (0..self.assignment.len()).filter(|&factor| self.rule.factors[factor].role == role);
        let divided = factors.filter(|&factor| !self.assignment[factor].is_empty());
        divided.filter_map(|factor| Some((self.rule.dim_of(array, factor)?, &self.assignment[factor]))).collect()
    }
}

impl Build<'_> {
    pub(super) fn op(&mut self, site: Site<'_>) -> Result<Parts> {
        let (node, op) = (site.node, &site.node.source.0.op);
        let only = |id: Result<Id>| id.map(|id| (vec![id], None));
        match op {
            _ if let Kind::Concatenate { dimension, ranges } = &node.kind => {
                only(self.concatenate(&site, *dimension, ranges))
            }
            _ if is_replicated(site.assignment) => self.unchanged(&site, op.clone()),
            &Op::Iota { dimension } if !site.splits[0][dimension].is_empty() => {
                let first = self.offset(&site.splits[0][dimension], site.part()[dimension])?;
                let positions = self.positions(site.part(), dimension, first)?;
                only(self.convert(positions, node.source.0.array().element_type()))
            }
            Op::Reverse { dimensions } => only(self.reverse(&site, dimensions)),
            Op::Slice(slice) => self.static_slice(site, slice),
            Op::Pad(padding) => self.pad(site, padding),
            Op::ReduceWindow { window, combiner } if let Some(scan) = Scan::of(&site, window, *combiner) => {
                only(self.scan(&site, &scan))
            }
            Op::ReduceWindow { window, combiner } => self.reduce_window(site, window, *combiner),
            Op::SelectAndScatter { window, scatter, .. } => self.select_and_scatter(site, window, *scatter),
            Op::Convolution(convolution) => self.convolution(site, convolution),
            Op::Dot(_) => self.product(site, op.clone()),
            Op::Reduce { dimensions, combiner } => self.reduce(site, dimensions, *combiner),
            Op::TopK { .. } => self.top_k(&site),
            Op::DynamicSlice => self.dynamic_slice(site),
            Op::DynamicUpdateSlice => only(self.dynamic_update(&site)),
            Op::Gather(gather) => self.gather(site, gather),
            Op::Scatter(scatter) => self.scatter(site, scatter),
            Op::RngBitGenerator(_) => self.random_bits(&site),
            _ => self.unchanged(&site, op.clone()),
        }
    }

    pub(super) fn unchanged(&mut self, site: &Site<'_>, op: Op) -> Result<Parts> {
        Ok((self.same_op(site.node, op, &site.operands, &site.shapes)?, None))
    }

    /// Each device advances Philox's counter to its own rows. The state is a key and one or two words of the counter, and
    /// with only one, the key doubles as the high word.
    fn random_bits(&mut self, site: &Site<'_>) -> Result<Parts> {
        let (state, bits) = (site.operands[0], site.shapes[1].as_array().expect("the bits are an array"));
        let count = self.dims(state)?[0];
        let [key, low, high] = [0, 1, if count > 2 { 2 } else { 0 }].map(|word| self.slice(state, 0, word..word + 1));
        let (key, low, high, element_bytes) = (key?, low?, high?, bits.element_type().size_bytes().max(4));
        let advanced = |build: &mut Self, blocks: Id, count: usize| {
            let sum = build.with_scalar(Op::Binary(BinaryOp::Add), low, blocks)?;
            let carry = build.add(Op::Compare { direction: Direction::Lt, order: Order::Partial }, &[sum, low])?;
            let carry = build.convert(carry, ElementType::U64)?;
            let words = [key, sum, build.add(Op::Binary(BinaryOp::Add), &[high, carry])?];
            build.add(Op::Concatenate { dimension: 0 }, &words[..count])
        };
        let part = self.offset(&site.splits[2][0], 1)?;
        let part = self.convert(part, ElementType::U64)?;
        let skipped = self.with_integer(
            Op::Binary(BinaryOp::Multiply),
            part,
            (bits.element_count() * element_bytes / 16) as i64,
        )?;
        let own = advanced(self, skipped, 3)?;
        let shapes = [Shape::array(ElementType::U64, &[3]), bits.clone().into()];
        let drawn = self.same_op(site.node, Op::RngBitGenerator(hlo_ir::RngAlgorithm::Philox), &[own], &shapes)?;
        let all = self
            .integer(ElementType::U64, (site.whole(2).iter().product::<usize>() * element_bytes).div_ceil(16) as i64)?;
        Ok((vec![advanced(self, all, count)?, drawn[1]], None))
    }
}
