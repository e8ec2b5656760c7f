//! Shardings over the named axes of a mesh, to and from the wire, where an axis is referred to by its number.

use super::sharding::sizes;
use super::{Numbered, Result, invalid, numbers, wire};
use crate::ShapeError;
use crate::limits::MAX_RANK;
use crate::names::sanitized;
use crate::sharding::*;

impl Numbered for Reduction {
    const VALUES: &[Self] = &[Self::Sum, Self::Max, Self::Min];
}

pub(super) fn read(written: &wire::NamedSharding) -> Result<Placement> {
    let mesh = written.mesh.as_ref().map(read_mesh).transpose()?.unwrap_or_default();
    if mesh.only_device().is_some() {
        return Ok(Placement::Named(mesh, AxisSharding::default()));
    } else if mesh.axes.is_empty() {
        return Ok(Placement::Untiled(Replication::Replicated));
    }
    let axis = |&wire::AxisRef { index, part }: &wire::AxisRef| {
        let axis = mesh.axes.get(index as usize).ok_or_else(|| invalid(format!("the mesh has no axis {index}")))?;
        let sub_axis = part.map(|part| SubAxis { major_size: part.major_size as usize, size: part.size as usize });
        Ok(AxisRef { name: axis.name.clone(), sub_axis })
    };
    let set = |axes: &[wire::AxisRef]| axes.iter().map(axis).collect::<Result<Vec<_>>>();
    let dimension = |dim: &wire::named_sharding::Dim| {
        Ok(DimSharding { axes: set(&dim.axes)?, is_open: !dim.is_closed, priority: None })
    };
    let axes = AxisSharding {
        dimensions: written.dimensions.iter().map(dimension).collect::<Result<_>>()?,
        replicated: set(&written.replicated)?,
        unreduced: set(&written.unreduced)?,
        reduction: if written.unreduced.is_empty() {
            Reduction::Sum
        } else {
            Reduction::from_number(written.reduction)?
        },
        manual: set(&written.manual)?,
    };
    Ok(Placement::Named(mesh, axes))
}

fn read_mesh(written: &wire::Mesh) -> Result<Mesh> {
    ShapeError::at_most("the number of axes of a mesh", written.axes.len(), MAX_RANK)?;
    // The text has no escapes for the names of axes, so only a sanitized name is sure to be read back.
    let axis = |axis: &wire::mesh::Axis| MeshAxis { name: sanitized(&axis.name).into(), size: axis.size as usize };
    let devices = match &written.iota {
        Some(iota) if !written.axes.is_empty() => {
            DeviceOrder::Iota { dimensions: sizes(&iota.dimensions), permutation: sizes(&iota.permutation) }
        }
        _ => DeviceOrder::Listed(sizes(&written.device_ids)),
    };
    Ok(Mesh { axes: written.axes.iter().map(axis).collect(), devices })
}

pub(super) fn write(mesh: &Mesh, axes: &AxisSharding) -> wire::NamedSharding {
    let axis = |AxisRef { name, sub_axis }: &AxisRef| wire::AxisRef {
        index: mesh.axes.iter().position(|axis| axis.name == *name).expect("the readers check every axis") as u64,
        part: sub_axis.map(|sub| wire::axis_ref::Part { major_size: sub.major_size as u64, size: sub.size as u64 }),
    };
    let set = |axes: &[AxisRef]| axes.iter().map(axis).collect();
    let dimension = |dim: &DimSharding| wire::named_sharding::Dim { axes: set(&dim.axes), is_closed: !dim.is_open };
    wire::NamedSharding {
        mesh: Some(write_mesh(mesh)),
        dimensions: axes.dimensions.iter().map(dimension).collect(),
        replicated: set(&axes.replicated),
        unreduced: set(&axes.unreduced),
        manual: set(&axes.manual),
        reduction: axes.reduction.number(),
    }
}

fn write_mesh(mesh: &Mesh) -> wire::Mesh {
    let axis = |axis: &MeshAxis| wire::mesh::Axis { name: axis.name.to_string(), size: axis.size as u64 };
    let (device_ids, iota) = match &mesh.devices {
        DeviceOrder::Listed(devices) => (numbers(devices), None),
        DeviceOrder::Iota { dimensions, permutation } => {
            (Vec::new(), Some(wire::mesh::Iota { dimensions: numbers(dimensions), permutation: numbers(permutation) }))
        }
    };
    wire::Mesh { axes: mesh.axes.iter().map(axis).collect(), device_ids, iota }
}
