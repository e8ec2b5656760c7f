//! Writes shardings in XLA's syntax.

use std::fmt::{self, Display, Formatter};

use super::print::joined;
use crate::sharding::*;
use crate::spelling::Spelled;

impl Display for Sharding {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str("{")?;
        match &self.placement {
            Placement::Tuple(elements) => joined(elements, ", ", |f, element| element.fmt(f)).fmt(f)?,
            Placement::Untiled(replication) => f.write_str(replication.name())?,
            Placement::OneDevice(device) => write!(f, "maximal device={device}")?,
            Placement::Tiled(tiling) => write_tiling(f, tiling)?,
            Placement::Named(mesh, axes) => write_named(f, mesh, axes)?,
        }
        if let Some(ShardGroup { id, is_required }) = self.group {
            write!(f, " {} {id}", if is_required { "shard_as" } else { "shard_like" })?;
        }
        if let Some(name) = self.reduction.metadata_name() {
            write!(f, " metadata={{op_type={:?} op_name={name:?}}}", Reduction::METADATA_TYPE)?;
        }
        f.write_str("}")
    }
}

fn list(numbers: &[usize]) -> impl Display {
    joined(numbers, ",", |f, number| number.fmt(f))
}

fn write_tiling(f: &mut Formatter<'_>, tiling: &Tiling) -> fmt::Result {
    write!(f, "devices=[{}]", list(&tiling.tile_counts))?;
    match &tiling.devices {
        DeviceOrder::Listed(devices) => list(devices).fmt(f)?,
        DeviceOrder::Iota { dimensions, permutation } => {
            write!(f, "<=[{}]", list(dimensions))?;
            if !permutation.iter().copied().eq(0..dimensions.len()) {
                write!(f, "T({})", list(permutation))?;
            }
        }
    }
    if tiling.last_tile_dim_replicate {
        f.write_str(" last_tile_dim_replicate")?;
    }
    if !tiling.subgroups.is_empty() {
        write!(f, " last_tile_dims={{{}}}", joined(&tiling.subgroups, ", ", |f, kind| f.write_str(kind.name())))?;
    }
    Ok(())
}

fn write_named(f: &mut Formatter<'_>, mesh: &Mesh, axes: &AxisSharding) -> fmt::Result {
    if let Some(device) = mesh.only_device() {
        return write!(f, "maximal_mesh[device_id={device}]");
    }
    write!(f, "mesh[{}]", joined(&mesh.axes, ",", |f, axis| write!(f, "{}={}", quoted(&axis.name), axis.size)))?;
    match &mesh.devices {
        DeviceOrder::Listed(devices) if devices.is_empty() => {}
        DeviceOrder::Listed(devices) => write!(f, ", device_ids=({})", list(devices))?,
        DeviceOrder::Iota { dimensions, permutation } => {
            write!(f, ", device_ids=([{}]T({}))", list(dimensions), list(permutation))?;
        }
    }
    let AxisSharding { dimensions, replicated, unreduced, reduction, manual } = axes;
    if dimensions.is_empty() && replicated.is_empty() && unreduced.is_empty() {
        if manual.is_empty() {
            return f.write_str(", replicated");
        } else if *manual == mesh.every_axis() {
            return f.write_str(", manual");
        }
    }
    let dimensions = joined(dimensions, ", ", |f, dimension| {
        let gap = if dimension.axes.is_empty() { "" } else { ", " };
        write!(f, "{{{}", axis_list(&dimension.axes))?;
        if dimension.is_open { write!(f, "{gap}?}}") } else { f.write_str("}") }
    });
    write!(f, ", [{dimensions}]")?;
    let reduction = if *reduction == Reduction::Sum { "" } else { reduction.name() };
    let sets = [("replicated", "", replicated), ("unreduced", reduction, unreduced), ("manual", "", manual)];
    for (name, prefix, set) in sets.into_iter().filter(|(.., set)| !set.is_empty()) {
        write!(f, ", {name}={prefix}{{{}}}", axis_list(set))?;
    }
    Ok(())
}

fn axis_list(axes: &[AxisRef]) -> impl Display {
    joined(axes, ", ", |f, axis| {
        quoted(&axis.name).fmt(f)?;
        axis.sub_axis.map_or(Ok(()), |SubAxis { major_size, size }| write!(f, ":({major_size}){size}"))
    })
}

/// The names of axes have no escapes, so a name with an apostrophe needs double quotes.
fn quoted(name: &str) -> impl Display {
    let quote = if name.contains('\'') { '"' } else { '\'' };
    fmt::from_fn(move |f| write!(f, "{quote}{name}{quote}"))
}
