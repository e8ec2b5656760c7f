//! Cumulative sums and their like, which HLO writes as a window as long as the array.
//!
//! Each device scans its own part. The devices then gather each other's totals, and add those of the parts before theirs.

use hlo_ir::{BinaryOp, CollectiveKind, ComputationId, Dims, Direction, Op, Order, WindowDim};

use super::build::{Build, Id};
use super::ops::Site;
use crate::Result;
use crate::rules::reducing_op;

pub(super) struct Scan {
    dim: usize,
    op: BinaryOp,
    is_reversed: bool,
}

impl Scan {
    /// The scan along a divided dimension that a `reduce-window` is, if it is one.
    pub(super) fn of(site: &Site<'_>, window: &[WindowDim], combiner: ComputationId) -> Option<Self> {
        let mut sliding = (0..window.len()).filter(|&dim| window[dim] != WindowDim::of_size(1));
        let dim = sliding.next().filter(|&dim| sliding.next().is_none() && !site.splits[0][dim].is_empty())?;
        let is_reversed = [false, true].into_iter().find(|&way| window[dim] == scanning(site.whole(0)[dim], way))?;
        Some(Self { dim, op: reducing_op(&site.graph.module[combiner])?, is_reversed })
    }
}

fn scanning(size: usize, is_reversed: bool) -> WindowDim {
    let [pad_low, pad_high] = if is_reversed { [0, size as i64 - 1] } else { [size as i64 - 1, 0] };
    WindowDim { pad_low, pad_high, ..WindowDim::of_size(size) }
}

impl Build<'_> {
    pub(super) fn scan(&mut self, site: &Site<'_>, &Scan { dim, op, is_reversed }: &Scan) -> Result<Id> {
        let (axes, part, initial) = (&site.splits[0][dim], site.part(), site.operands[1]);
        let element_type = self.element_type(initial)?;
        let (combiner, identity) = (self.combiner(op, element_type)?, self.identity(op, element_type)?);
        let own = self.without_padding(site.operands[0], dim, site.whole(0)[dim], axes, identity)?;
        let mut window = vec![WindowDim::of_size(1); part.len()];
        window[dim] = scanning(part[dim], is_reversed);
        let scanned = self.add(Op::ReduceWindow { window, combiner }, &[own, initial])?;

        let last = if is_reversed { 0 } else { part[dim] - 1 };
        let total = self.slice(scanned, dim, last..last + 1)?;
        let totals = self.collective(CollectiveKind::AllGather, total, self.grid.groups(axes), Some(dim), None)?;
        let (zero, index) = (self.zero(self.index_type)?, self.offset(axes, 1)?);
        let parts = self.positions(&self.dims(totals)?, dim, zero)?;
        let direction = if is_reversed { Direction::Gt } else { Direction::Lt };
        let is_before = self.with_scalar(Op::Compare { direction, order: Order::Partial }, parts, index)?;
        let before = self.masked(totals, is_before, identity)?;
        let carried = self.add(Op::Reduce { dimensions: Dims::from_slice(&[dim]), combiner }, &[before, identity])?;
        let dimensions = (0..part.len()).filter(|&other| other != dim).collect();
        let carried = self.shaped(Op::Broadcast { dimensions }, &[carried], part)?;
        self.add(Op::Binary(op), &[carried, scanned])
    }
}
