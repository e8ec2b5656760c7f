//! The borders of manual regions, such as the body of a `shard_map`.
//!
//! The region itself needs no mark. Its arrays get their shardings only across its borders, which keep the manual axes
//! out. So no collective that the partitioner adds inside it runs along those axes.

use hlo_ir::Op;

use super::{Importer, Source};
use crate::annotations::{self, Request};
use crate::graph::{Kind, Spec, ValueId, leaves};
use crate::grid::{Axes, Grid, Split, replicated};
use crate::{PartitionError, Result};

impl<'m> Importer<'m> {
    pub(super) fn border(&mut self, source: Source<'m>, operands: &[ValueId]) -> Result<Vec<ValueId>> {
        let (instruction, computation) = source;
        let Op::CustomCall(call) = &instruction.op else { unreachable!("a border is a custom call") };
        let is_entry = matches!(&*call.target, "xla.sdy.GlobalToLocalShape" | "SPMDFullToShardShape");
        // In XLA's older form, the operand of an entry has the sharding, and the entry's own says only "manual".
        let annotated = match (&*call.target, &instruction.operands[..]) {
            ("SPMDFullToShardShape", &[operand]) => &computation[operand],
            _ => instruction,
        };
        let (shapes, given) =
            (leaves(&instruction.shape), annotations::of_instruction(self.module, annotated, operands.len())?);
        if shapes.len() != operands.len() || given.len() < operands.len() {
            return Err(PartitionError::invalid(instruction, "it needs a result and a sharding for each operand"));
        }
        let manual_axes = annotations::frontend_attribute(instruction, "xla.sdy.manual_axes");
        let names: Vec<_> = manual_axes
            .iter()
            .flat_map(|text| text.split('"').skip(1).step_by(2))
            .map(|name| name.trim_end_matches('\\'))
            .collect();
        let cross = |((&operand, shape), annotation): ((&ValueId, &hlo_ir::Shape), Option<annotations::Annotation>)| {
            let (Some(from), Some(to)) = (self.values[operand].shape.as_array().cloned(), shape.as_array()) else {
                let is_token = self.values[operand].shape == *shape;
                return is_token
                    .then_some(operand)
                    .ok_or_else(|| PartitionError::invalid(instruction, "it mixes a token and an array"));
            };
            let (outer, inner) = if is_entry { (&from, to) } else { (to, &from) };
            let misfit = || {
                PartitionError::invalid(instruction, format!("its sharding does not make {inner} the part of {outer}"))
            };
            let annotation = annotation.unwrap_or(annotations::Annotation::Replicated);
            let closed = Spec::closed(replicated(outer.rank()));
            if outer.rank() != inner.rank() || outer.element_type() != inner.element_type() {
                return Err(misfit());
            }
            Ok(match self.meshes.request(instruction, &annotation, outer.rank(), &names)? {
                Request::Foreign(grid, split) => {
                    let manual = manual_part(&grid, &split, [outer.dims(), inner.dims()]).ok_or_else(misfit)?;
                    match is_entry {
                        true => self.derive(source, Kind::Cut(grid, manual), operand, shape, Some(closed)),
                        false => self.derive(source, Kind::Join(grid, manual), operand, shape, None),
                    }
                }
                Request::Native(spec) => {
                    let manual =
                        manual_part(&self.meshes.grid, &spec.split, [outer.dims(), inner.dims()]).ok_or_else(misfit)?;
                    let is_named = |(axes, manual): (&Axes, &Axes)| {
                        axes.iter().all(|axis| manual.contains(axis) == spec.kept_out.contains(axis))
                    };
                    if manual_axes.is_some()
                        && outer.element_count() > 0
                        && !spec.split.iter().zip(&manual).all(is_named)
                    {
                        let cause = format!(
                            "the manual axes must come first in its sharding, and make {inner} the part of {outer}"
                        );
                        return Err(PartitionError::invalid(instruction, cause));
                    }
                    // Without the names of the manual axes, no other axis is known to be free.
                    let spec = if manual_axes.is_some() { spec } else { Spec::closed(spec.split) };
                    let kind = Kind::Border { manual, is_entry };
                    if is_entry {
                        let outside = self.constrained(source, operand, spec);
                        self.derive(source, kind, outside, shape, None)
                    } else {
                        self.derive(source, kind, operand, shape, Some(spec))
                    }
                }
            })
        };
        operands.iter().zip(shapes).zip(given).map(cross).collect()
    }
}

/// The leading axes of each dimension that divide its outer size into its inner one.
fn manual_part(grid: &Grid, split: &Split, [outer, inner]: [&[usize]; 2]) -> Option<Split> {
    let leading = |(axes, (&outer, &inner)): (&Axes, (&usize, &usize))| {
        // Any axes divide an empty dimension, and all of those must count as manual.
        let length = (0..=axes.len()).rfind(|&length| grid.count(&axes[..length]).checked_mul(inner) == Some(outer))?;
        Some(Axes::from_slice(&axes[..length]))
    };
    split.iter().zip(outer.iter().zip(inner)).map(leading).collect()
}
