//! Collectives on the wire.

use super::{Problem, Result, dims, invalid, numbers, refuse_fields, wire};
use crate::groups::{self, MeshAxis};
use crate::spelling::DYNAMIC_ROOT;
use crate::{Collective, CollectiveKind, ComputationId};

pub(super) fn read(
    from: &wire::Instruction,
    (kind, is_start): (CollectiveKind, bool),
    combiner: Option<ComputationId>,
) -> Result<Collective> {
    if from.has_dynamic_root {
        return Err(Problem::Unsupported(DYNAMIC_ROOT.into()));
    }
    refuse_fields("collective-permute", &[("slice_sizes", !from.dynamic_slice_sizes.is_empty())])?;
    let dimension = match from.dimensions[..] {
        [] => None,
        [dimension] => Some(dimension as usize),
        _ => return Err(invalid("expected at most one dimension")),
    };
    let pairs = from.source_target_pairs.iter().map(|pair| vec![pair.source as usize, pair.target as usize]);
    let groups = if kind == CollectiveKind::Permute { pairs.collect() } else { read_groups(from)? };
    let channel_id = [from.channel_id, from.old_channel_id].into_iter().find(|&id| id > 0);
    let use_global_device_ids = from.use_global_device_ids;
    Ok(Collective { kind, is_start, groups, channel_id, use_global_device_ids, dimension, combiner })
}

fn read_groups(from: &wire::Instruction) -> Result<Vec<Vec<usize>>> {
    if let Some(iota) = &from.iota_groups {
        let ids = groups::transposed_iota(&dims(&iota.dimensions), &dims(&iota.permutation))?;
        return Ok(groups::of_iota(iota.count as usize, iota.size as usize, &ids)?);
    }
    if let Some(wire::MeshGroups { mesh, axes }) = &from.mesh_groups {
        let mesh = mesh.as_ref().ok_or_else(|| invalid("the replica groups have no mesh"))?;
        let ids = match &mesh.iota {
            Some(iota) => groups::transposed_iota(&dims(&iota.dimensions), &dims(&iota.permutation))?,
            None => dims(&mesh.device_ids).to_vec(),
        };
        let sizes: Vec<_> = mesh.axes.iter().map(|axis| axis.size as usize).collect();
        let axis = |axis: &wire::AxisRef| MeshAxis {
            index: axis.index as usize,
            part: axis.part.map(|part| (part.major_size as usize, part.size as usize)),
        };
        return Ok(groups::of_mesh(&sizes, &ids, &axes.iter().map(axis).collect::<Vec<_>>())?);
    }
    let listed = from.listed_groups.as_ref().map_or(&from.old_listed_groups, |list| &list.groups);
    Ok(listed.iter().map(|group| dims(&group.ids).to_vec()).collect())
}

pub(super) fn write(collective: &Collective, to: &mut wire::Instruction) {
    let Collective { kind, is_start: _, groups, channel_id, use_global_device_ids, dimension, combiner: _ } =
        collective;
    // On the wire zero means that there is none, and only having one matters.
    to.channel_id = channel_id.map_or(0, |id| id.max(1));
    (to.use_global_device_ids, to.dimensions) = (*use_global_device_ids, numbers(dimension.as_slice()));
    if *kind == CollectiveKind::Permute {
        let pair = |pair: &Vec<usize>| wire::SourceTarget { source: pair[0] as u64, target: pair[1] as u64 };
        to.source_target_pairs = groups.iter().map(pair).collect();
    } else {
        let groups = groups.iter().map(|group| wire::ReplicaGroup { ids: numbers(group) }).collect();
        to.listed_groups = Some(wire::ListedGroups { groups });
    }
}
