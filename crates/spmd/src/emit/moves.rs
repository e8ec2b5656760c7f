//! The collectives that change an array's sharding, or that complete partial results.

use hlo_ir::{ArrayShape, BinaryOp, CollectiveKind, Dims, Op};

use super::build::{Build, Id};
use crate::grid::{Axes, Grid, Split, uses};
use crate::reshard::{self, Step};
use crate::{Result, choose};

impl Build<'_> {
    /// `dims` are those of the whole array.
    pub(super) fn reshard(&mut self, grid: &Grid, mut id: Id, dims: &[usize], [from, to]: [&Split; 2]) -> Result<Id> {
        if dims.contains(&0) {
            return self.zeros(&ArrayShape::new(self.element_type(id)?, &grid.part_dims(dims, to)));
        }
        let mut current = from.clone();
        for step in reshard::plan(grid, dims, from, to) {
            let before = current.clone();
            step.apply(&mut current);
            let part = grid.part_dims(dims, &current);
            id = match step {
                Step::Slice { dim, axes } => {
                    let padded = self.padded_to(id, dim, part[dim] * grid.count(&axes))?;
                    let start = self.table(|device| (grid.index(&axes, device) * part[dim]) as i64)?;
                    self.slice_from(padded, dim, start, part[dim])?
                }
                Step::Gather { dim, axes } => {
                    let all = self.collective(CollectiveKind::AllGather, id, grid.groups(&axes), Some(dim), None)?;
                    self.slice(all, dim, 0..part[dim])?
                }
                Step::AllToAll { from, to, axes } => self.all_to_all(grid, id, [from, to], &axes, &part)?,
                Step::Permute(_) => {
                    self.collective(CollectiveKind::Permute, id, pairs(grid, &before, &current), None, None)?
                }
            };
        }
        Ok(id)
    }

    fn padded_to(&mut self, id: Id, dim: usize, size: usize) -> Result<Id> {
        self.extended(id, dim, [0, size - self.dims(id)?[dim]])
    }

    /// HLO's op splits and joins the same dimension, so the blocks that arrive are then moved to the other one.
    fn all_to_all(&mut self, grid: &Grid, id: Id, [from, to]: [usize; 2], axes: &Axes, part: &[usize]) -> Result<Id> {
        let count = grid.count(axes);
        let padded = self.padded_to(id, to, part[to] * count)?;
        let exchanged = self.collective(CollectiveKind::AllToAll, padded, grid.groups(axes), Some(to), None)?;
        let mut dims = self.dims(exchanged)?;
        dims[to] = part[to];
        let blocks = self.shaped(Op::Reshape, &[exchanged], &[&dims[..to], &[count], &dims[to..]].concat())?;
        let mut permutation: Dims = (0..=dims.len()).filter(|&dim| dim != to).collect();
        permutation.insert(from, to);
        let moved = self.add(Op::Transpose { permutation }, &[blocks])?;
        dims[from] *= count;
        let joined = self.shaped(Op::Reshape, &[moved], &dims)?;
        self.slice(joined, from, 0..part[from])
    }

    /// Combines the partial results of the devices along `axes`, and returns the sharding that it reaches on the way from
    /// `from` to `to`.
    pub(super) fn combine(
        &mut self,
        mut id: Id,
        dims: &[usize],
        [from, to]: [&Split; 2],
        axes: &Axes,
        op: BinaryOp,
    ) -> Result<(Split, Id)> {
        let (grid, mut reached) = (self.grid, from.clone());
        for (dim, along) in choose::scattered(grid, dims, from, to, axes) {
            reached[dim].extend_from_slice(&along);
            let padded = self.padded_to(id, dim, grid.part_size(dims[dim], &reached[dim]) * grid.count(&along))?;
            id = self.collective(CollectiveKind::ReduceScatter, padded, grid.groups(&along), Some(dim), Some(op))?;
        }
        let rest: Axes = axes.iter().copied().filter(|&axis| !uses(&reached, axis)).collect();
        if !rest.is_empty() {
            id = self.collective(CollectiveKind::AllReduce, id, grid.groups(&rest), None, Some(op))?;
        }
        Ok((reached, id))
    }
}

/// The source and the target of each device's part, between two shardings with the same counts of parts. The axes that
/// neither uses stay as they are, since they may be manual.
fn pairs(grid: &Grid, from: &Split, to: &Split) -> Vec<Vec<usize>> {
    let [old, new] = [from, to].map(|split| split.iter().flatten().copied().collect::<Axes>());
    let [only_old, only_new] = [(&old, to), (&new, from)]
        .map(|(axes, other)| axes.iter().copied().filter(|&axis| !uses(other, axis)).collect::<Axes>());
    let pair = |target: usize| {
        let holder = grid.neighbour(target, &old, grid.index(&new, target));
        vec![grid.neighbour(holder, &only_new, grid.index(&only_old, target)), target]
    };
    (0..grid.device_count()).map(pair).collect()
}
