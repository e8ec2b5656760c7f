//! The arrays of a whole run, and each device's share of them.
//!
//! If Helio has partitioned the module, each replica has whole arrays, of which its devices have tiles. Otherwise each
//! device has arrays of its own. Several replicas, or several such devices, are stacked along a leading axis.

use std::ops::Range;

use hlo_ir::sharding::Tiles;

use super::failed;
use crate::sharded::{cut_tile, paste_tile};
use crate::{ArgumentError, ArrayShape, Buffer, Cluster, Error, Signature};

/// Adds a leading axis of `count` arrays, unless there is only one.
pub(super) fn stacked(shape: &ArrayShape, count: usize) -> ArrayShape {
    match count {
        1 => shape.clone(),
        _ => ArrayShape::new(shape.element_type(), &[&[count][..], shape.dims()].concat()),
    }
}

/// Returns the bytes of the array of `shape`, within a stack, that `device` draws on. If that array has tiles, the second
/// result says which partition's tile the device has.
fn place(shape: &ArrayShape, tiles: Option<&Tiles>, device: usize) -> (Range<usize>, usize) {
    let partitions = tiles.map_or(1, |tiles| tiles.of_partitions().len());
    let start = device / partitions * shape.size_bytes();
    (start..start + shape.size_bytes(), device % partitions)
}

/// The argument of one device, from the bytes of a parameter's stacked array. It reads only that device's bytes.
pub fn share(signature: &Signature, parameter: usize, device: usize, stacked: &[u8]) -> Result<Buffer, Error> {
    let tiles = signature.tiles().map(|tiles| &tiles.parameters[parameter]);
    let shape = tiles.map_or(&signature.parameters()[parameter], Tiles::whole);
    let (bytes, partition) = place(shape, tiles, device);
    match tiles {
        Some(tiles) => cut_tile(tiles, partition, &stacked[bytes]).map_err(failed),
        None => Buffer::from_bytes(shape.clone(), &stacked[bytes]).map_err(failed),
    }
}

/// The arguments of each of `devices`.
pub(super) fn split(
    arrays: Vec<Buffer>,
    signature: &Signature,
    devices: Range<usize>,
) -> Result<Vec<Vec<Buffer>>, Error> {
    let whole = signature.whole();
    let parameters = whole.parameters();
    if arrays.len() != parameters.len() {
        return Err(failed(ArgumentError::WrongCount { expected: parameters.len(), actual: arrays.len() }));
    }
    let mut lists: Vec<Vec<Buffer>> = devices.clone().map(|_| Vec::new()).collect();
    for (parameter, (array, shape)) in arrays.into_iter().zip(parameters).enumerate() {
        let (expected, actual) = (stacked(shape, whole.device_count()), array.shape().without_layout());
        if expected != actual {
            return Err(failed(ArgumentError::WrongShape {
                parameter,
                expected: expected.with_label(signature.parameter_name(parameter)).into(),
                actual: actual.into(),
            }));
        }
        for (list, device) in lists.iter_mut().zip(devices.clone()) {
            list.push(share(signature, parameter, device, array.as_bytes())?);
        }
    }
    Ok(lists)
}

/// Puts the results of all devices together on rank 0. `local` has those of this process's devices.
pub(super) fn gather(cluster: &Cluster, signature: &Signature, local: &[&[Buffer]]) -> Result<Vec<Buffer>, Error> {
    let (mut results, whole) = (Vec::new(), signature.whole());
    for (position, shape) in whole.results().iter().enumerate() {
        let (mut all, tiles) = (None, signature.tiles().map(|tiles| &tiles.results[position]));
        if cluster.rank() == 0 {
            all = Some(Buffer::zeroed(stacked(shape, whole.device_count())).map_err(failed)?);
        }
        for (local_index, arrays) in local.iter().enumerate() {
            let parts = cluster.gather("gathering the results", arrays[position].as_bytes())?;
            let Some(all) = &mut all else { continue };
            for (rank, part) in parts.iter().enumerate() {
                let (bytes, partition) = place(shape, tiles, rank * local.len() + local_index);
                match tiles {
                    Some(tiles) => paste_tile(tiles, partition, part, &mut all.as_bytes_mut()[bytes]),
                    None => all.as_bytes_mut()[bytes].copy_from_slice(part),
                }
            }
        }
        results.extend(all);
    }
    Ok(results)
}
