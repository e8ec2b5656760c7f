//! Ops that read or write at positions which are known only at run time, in a dimension that is divided.
//!
//! Every device has the position, and subtracts the start of its own part. A read yields the element on the device that has
//! it and zero on the others, and those are added up. A write outside a device's part is dropped there.

use hlo_ir::{BinaryOp, Dims, ElementType, Gather, Op, Scatter};

use super::build::{Build, Id};
use super::ops::{Parts, Site};
use super::reductions::addition;
use crate::Result;
use crate::grid::Axes;
use crate::rules::{Role, reducing_op};

impl Build<'_> {
    /// Converts positions to a signed type from which an offset can be subtracted.
    fn signed(&mut self, id: Id) -> Result<Id> {
        match self.element_type(id)? {
            own if own == self.index_type => Ok(id),
            ElementType::U64 => {
                let limited = self.with_integer(Op::Binary(BinaryOp::Minimum), id, i64::MAX)?;
                self.convert(limited, ElementType::S64)
            }
            _ => self.convert(id, ElementType::S64),
        }
    }

    fn clamped(&mut self, id: Id, range: std::ops::RangeInclusive<i64>) -> Result<Id> {
        let signed = self.signed(id)?;
        let raised = self.with_integer(Op::Binary(BinaryOp::Maximum), signed, *range.start())?;
        self.with_integer(Op::Binary(BinaryOp::Minimum), raised, *range.end())
    }

    /// Makes positions relative to this device's part.
    fn relative(&mut self, positions: Id, axes: &Axes, part_size: usize) -> Result<Id> {
        let first = self.offset(axes, part_size)?;
        self.with_scalar(Op::Binary(BinaryOp::Subtract), positions, first)
    }

    /// Narrows `is_held` to the relative `positions` that lie in this device's part.
    fn require_held(&mut self, positions: Id, part_size: usize, is_held: &mut Option<Id>) -> Result<()> {
        let here = self.is_within(positions, 0..part_size as i64)?;
        *is_held = Some(is_held.map_or(Ok(here), |before| self.add(Op::Binary(BinaryOp::And), &[before, here]))?);
        Ok(())
    }

    /// Takes the one element of a divided dimension at the scalar `position`, which means something where `is_held`.
    pub(super) fn pick(
        &mut self,
        id: Id,
        dim: usize,
        axes: &Axes,
        position: Id,
        is_held: &mut Option<Id>,
    ) -> Result<Id> {
        let part_size = self.dims(id)?[dim];
        let position = self.relative(position, axes, part_size)?;
        self.require_held(position, part_size, is_held)?;
        self.slice_from(id, dim, position, 1)
    }

    /// The partial results of a read. The other devices add a negative zero, which keeps even the sign of a zero.
    pub(super) fn where_held(&mut self, id: Id, is_held: Option<Id>) -> Result<Parts> {
        let Some(is_held) = is_held else { return Ok((vec![id], None)) };
        let op = addition(self.element_type(id)?);
        let nothing = self.identity(op, self.element_type(id)?)?;
        Ok((vec![self.masked(id, is_held, nothing)?], Some(op)))
    }

    pub(super) fn dynamic_slice(&mut self, mut site: Site<'_>) -> Result<Parts> {
        let mut is_held = None;
        for (dim, axes) in site.divided(0, Role::Reduced) {
            let position = self.clamped(site.operands[1 + dim], 0..=site.whole(0)[dim] as i64 - 1)?;
            site.operands[0] = self.pick(site.operands[0], dim, axes, position, &mut is_held)?;
        }
        let sliced = self.unchanged(&site, Op::DynamicSlice)?.0[0];
        self.where_held(sliced, is_held)
    }

    /// Each device rewrites the window of its part that is nearest to the update, and keeps what the update does not cover.
    /// So the work follows the size of the update.
    pub(super) fn dynamic_update(&mut self, site: &Site<'_>) -> Result<Id> {
        let (target, mut update, part) = (site.operands[0], site.operands[1], site.part());
        let mut starts = Vec::new();
        for (dim, &start) in site.operands[2..].iter().enumerate() {
            let start = self.clamped(start, 0..=(site.whole(0)[dim] - site.whole(1)[dim]) as i64)?;
            starts.push(self.convert(start, self.index_type)?);
        }
        let mut shifts = Vec::new();
        for (dim, axes) in site.divided(0, Role::Shifted) {
            let (length, start) = (site.whole(1)[dim], self.relative(starts[dim], axes, part[dim])?);
            let window = length.min(part[dim]);
            starts[dim] = self.clamped(start, 0..=(part[dim] - window) as i64)?;
            let shift = self.add(Op::Binary(BinaryOp::Subtract), &[starts[dim], start])?;
            let (padded, begin) = (
                self.extended(update, dim, [window; 2])?,
                self.with_integer(Op::Binary(BinaryOp::Add), shift, window as i64)?,
            );
            update = self.slice_from(padded, dim, begin, window)?;
            shifts.push((dim, shift, length));
        }
        let (dims, mut is_covered) = (self.dims(update)?, None);
        for (dim, shift, length) in shifts {
            let positions = self.positions(&dims, dim, shift)?;
            self.require_held(positions, length, &mut is_covered)?;
        }
        if let Some(is_covered) = is_covered {
            let old = self.shaped(Op::DynamicSlice, &[&[target], &starts[..]].concat(), &dims)?;
            update = self.add(Op::Select, &[is_covered, update, old])?;
        }
        self.add(Op::DynamicUpdateSlice, &[&[target, update], &starts[..]].concat())
    }

    /// Replaces each component of the index vectors along `vector_dim` by what `change` makes of its number and values.
    fn map_components(
        &mut self,
        indices: Id,
        vector_dim: usize,
        mut change: impl FnMut(&mut Self, usize, Id) -> Result<Id>,
    ) -> Result<Id> {
        let (indices, dims) = (self.signed(indices)?, self.dims(indices)?);
        let Some(&count) = dims.get(vector_dim) else { return change(self, 0, indices) };
        let component = |at: usize| self.slice(indices, vector_dim, at..at + 1).and_then(|old| change(self, at, old));
        let components = (0..count).map(component).collect::<Result<Vec<_>>>()?;
        self.add(Op::Concatenate { dimension: vector_dim }, &components)
    }

    pub(super) fn gather(&mut self, mut site: Site<'_>, whole: &Gather) -> Result<Parts> {
        let (part, picked, mut is_held) = (self.dims(site.operands[0])?, site.divided(0, Role::Reduced), None);
        let mut local = whole.clone();
        local.slice_sizes.iter_mut().zip(&part).for_each(|(size, &part)| *size = part.min(*size));
        local.indices_are_sorted = false;
        if !picked.is_empty() {
            site.operands[1] =
                self.map_components(site.operands[1], whole.index_vector_dim, |build, at, positions| {
                    let Some(&(dim, axes)) = picked.iter().find(|(dim, _)| *dim == whole.start_index_map[at]) else {
                        return Ok(positions);
                    };
                    let positions = build.clamped(positions, 0..=site.whole(0)[dim] as i64 - 1)?;
                    let positions = build.relative(positions, axes, part[dim])?;
                    build.require_held(positions, part[dim], &mut is_held).map(|()| positions)
                })?;
        }
        let gathered = self.unchanged(&site, Op::Gather(Box::new(local)))?.0[0];
        if let Some(mask) = &mut is_held {
            let dimensions: Dims = (0..site.part().len()).filter(|dim| !whole.offset_dims.contains(dim)).collect();
            let batch =
                self.shaped(Op::Reshape, &[*mask], &Vec::from_iter(dimensions.iter().map(|&dim| site.part()[dim])))?;
            *mask = self.shaped(Op::Broadcast { dimensions }, &[batch], site.part())?;
        }
        self.where_held(gathered, is_held)
    }

    pub(super) fn scatter(&mut self, mut site: Site<'_>, whole: &Scatter) -> Result<Parts> {
        let (indices, shifted) = (site.shapes.len(), site.divided(0, Role::Shifted));
        if !shifted.is_empty() {
            site.operands[indices] =
                self.map_components(site.operands[indices], whole.index_vector_dim, |build, at, positions| {
                    let Some(&(dim, axes)) =
                        shifted.iter().find(|(dim, _)| *dim == whole.scatter_dims_to_operand_dims[at])
                    else {
                        return Ok(positions);
                    };
                    // A position that is far out of range must not wrap around into it.
                    let positions = build.clamped(positions, -1..=site.whole(0)[dim] as i64)?;
                    build.relative(positions, axes, site.part()[dim])
                })?;
        }
        let combiner = reducing_op(&site.graph.module[whole.combiner])
            .filter(|_| !site.divided(indices, Role::Reduced).is_empty());
        if let Some(op) = combiner {
            let identity = self.identity(op, self.element_type(site.operands[2])?)?;
            self.fill_padding(&mut site, 2, identity)?;
            site.operands[0] = self.counted_once(&site, site.operands[0], op)?;
        }
        // Indices in padding may be anything.
        let local = Scatter { indices_are_sorted: false, unique_indices: false, ..whole.clone() };
        Ok((self.unchanged(&site, Op::Scatter(Box::new(local)))?.0, combiner))
    }
}
