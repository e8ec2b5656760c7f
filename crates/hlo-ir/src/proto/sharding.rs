//! Shardings to and from the wire. Fingerprints hash what is written here, so it must never change.

use super::{Result, invalid, named_sharding, numbers, wire};
use crate::ShapeError;
use crate::limits::MAX_NESTING;
use crate::sharding::*;

const MAXIMAL: u32 = 1;
const TUPLE: u32 = 2;
const TILED: u32 = 3;
const REPLICATIONS: [(u32, Replication); 5] = [
    (0, Replication::Replicated),
    (MAXIMAL, Replication::Maximal),
    (4, Replication::Manual),
    (5, Replication::Unknown),
    (6, Replication::Unreduced),
];

const SHARD_AS: u32 = 0;
const SHARD_LIKE: u32 = 1;

pub(super) fn read(written: &wire::Sharding) -> Result<Sharding> {
    read_nested(written, 0)
}

fn read_nested(written: &wire::Sharding, depth: usize) -> Result<Sharding> {
    ShapeError::at_most("the nesting of shardings", depth + 1, MAX_NESTING)?;
    if let Some(named) = &written.named {
        return named_sharding::read(named).map(Sharding::from);
    }
    let placement = match (written.kind, &written.devices[..]) {
        (TUPLE, _) => {
            let elements = written.elements.iter().map(|element| read_nested(element, depth + 1));
            Placement::Tuple(elements.collect::<Result<_>>()?)
        }
        (MAXIMAL, &[device]) => Placement::OneDevice(device.cast_signed()),
        (MAXIMAL, _) => return Err(invalid("a maximal sharding needs exactly one device")),
        (TILED, _) => Placement::Tiled(read_tiling(written)?),
        (other, _) => Placement::Untiled(read_replication(other)?),
    };
    let group = match written.group_kind {
        _ if !written.is_in_group => None,
        kind @ (SHARD_AS | SHARD_LIKE) => Some(ShardGroup { id: written.group_id, is_required: kind == SHARD_AS }),
        other => return Err(invalid(format!("the sharding's group has the unknown kind {other}"))),
    };
    let reduction = written.metadata.iter().find_map(|entry| Reduction::of_metadata(&entry.op_type, &entry.op_name));
    Ok(Sharding { placement, group, reduction: reduction.unwrap_or_default() })
}

fn read_tiling(written: &wire::Sharding) -> Result<Tiling> {
    let devices = match (&written.iota_dimensions[..], &written.iota_permutation[..]) {
        ([], _) if written.devices.is_empty() => return Err(invalid("a tiled sharding has no devices")),
        ([], _) => DeviceOrder::Listed(sizes(&written.devices)),
        (dimensions, []) => {
            DeviceOrder::Iota { dimensions: sizes(dimensions), permutation: (0..dimensions.len()).collect() }
        }
        (dimensions, order) => DeviceOrder::Iota { dimensions: sizes(dimensions), permutation: sizes(order) },
    };
    Ok(Tiling {
        tile_counts: sizes(&written.tiles),
        devices,
        last_tile_dim_replicate: written.last_tile_dim_replicate,
        subgroups: written.last_tile_kinds.iter().map(|&kind| read_replication(kind)).collect::<Result<_>>()?,
    })
}

fn read_replication(kind: u32) -> Result<Replication> {
    let entry = REPLICATIONS.iter().find(|entry| entry.0 == kind);
    entry.map(|entry| entry.1).ok_or_else(|| invalid(format!("the sharding has the unknown kind {kind}")))
}

pub(super) fn sizes(numbers: &[u64]) -> Vec<usize> {
    numbers.iter().map(|&number| number as usize).collect()
}

pub(super) fn write(sharding: &Sharding) -> wire::Sharding {
    let mut written = wire::Sharding::default();
    match &sharding.placement {
        Placement::Tuple(elements) => (written.kind, written.elements) = (TUPLE, elements.iter().map(write).collect()),
        Placement::Untiled(replication) => written.kind = write_replication(replication),
        Placement::OneDevice(device) => {
            (written.kind, written.tiles, written.devices) = (MAXIMAL, vec![1], vec![device.cast_unsigned()]);
        }
        Placement::Tiled(Tiling { tile_counts, devices, last_tile_dim_replicate, subgroups }) => {
            (written.kind, written.tiles) = (TILED, numbers(tile_counts));
            match devices {
                DeviceOrder::Listed(devices) => written.devices = numbers(devices),
                DeviceOrder::Iota { dimensions, permutation } => {
                    (written.iota_dimensions, written.iota_permutation) = (numbers(dimensions), numbers(permutation));
                }
            }
            written.last_tile_dim_replicate = *last_tile_dim_replicate;
            written.last_tile_kinds = subgroups.iter().map(write_replication).collect();
        }
        Placement::Named(mesh, axes) => written.named = Some(named_sharding::write(mesh, axes)),
    }
    if let Some(ShardGroup { id, is_required }) = sharding.group {
        (written.is_in_group, written.group_id) = (true, id);
        written.group_kind = if is_required { SHARD_AS } else { SHARD_LIKE };
    }
    written.metadata.extend(sharding.reduction.metadata_name().map(|name| wire::Metadata {
        op_type: Reduction::METADATA_TYPE.into(),
        op_name: name.into(),
        ..Default::default()
    }));
    written
}

fn write_replication(replication: &Replication) -> u32 {
    REPLICATIONS.iter().find(|entry| entry.1 == *replication).expect("every kind is listed").0
}

impl Sharding {
    /// Reads a serialized `OpSharding`, unless it is malformed.
    pub fn from_proto(bytes: &[u8]) -> Option<Self> {
        read(&prost::Message::decode(bytes).ok()?).ok()
    }

    /// A serialized `OpSharding`.
    pub fn to_proto(&self) -> Vec<u8> {
        prost::Message::encode_to_vec(&write(self))
    }
}
