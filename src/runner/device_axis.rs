//! The leading axis along which the arrays of several devices are stacked.

use std::ops::Range;

use super::failed;
use crate::{ArgumentError, ArrayShape, Buffer, Cluster, Error, Signature};

/// A single device has no such axis.
pub(super) fn stacked(shape: &ArrayShape, device_count: usize) -> ArrayShape {
    match device_count {
        1 => shape.clone(),
        _ => ArrayShape::new(shape.element_type(), &[&[device_count][..], shape.dims()].concat()),
    }
}

/// The arguments of each of `devices`.
pub(super) fn split(
    arrays: Vec<Buffer>,
    signature: &Signature,
    devices: Range<usize>,
) -> Result<Vec<Vec<Buffer>>, Error> {
    let parameters = signature.parameters();
    if arrays.len() != parameters.len() {
        return Err(failed(ArgumentError::WrongCount { expected: parameters.len(), actual: arrays.len() }));
    }
    let mut lists: Vec<Vec<Buffer>> = devices.clone().map(|_| Vec::new()).collect();
    for (parameter, (array, shape)) in arrays.into_iter().zip(parameters).enumerate() {
        let (expected, actual) = (stacked(shape, signature.device_count()), array.shape().without_layout());
        if expected != actual {
            return Err(failed(ArgumentError::WrongShape {
                parameter,
                expected: expected.with_label(signature.parameter_name(parameter)).into(),
                actual: actual.into(),
            }));
        }
        for (list, device) in lists.iter_mut().zip(devices.clone()) {
            let bytes = &array.as_bytes()[device * shape.size_bytes()..][..shape.size_bytes()];
            list.push(Buffer::from_bytes(shape.clone(), bytes).map_err(failed)?);
        }
    }
    Ok(lists)
}

/// Stacks the results of all devices on rank 0. `local` has those of this process's devices.
pub(super) fn gather(cluster: &Cluster, signature: &Signature, local: &[&[Buffer]]) -> Result<Vec<Buffer>, Error> {
    let mut results = Vec::new();
    for (position, shape) in signature.results().iter().enumerate() {
        let size_bytes = shape.size_bytes();
        let mut all = None;
        if cluster.rank() == 0 {
            all = Some(Buffer::zeroed(stacked(shape, signature.device_count())).map_err(failed)?);
        }
        for (local_index, arrays) in local.iter().enumerate() {
            let parts = cluster.gather("gathering the results", arrays[position].as_bytes())?;
            let Some(all) = &mut all else { continue };
            for (rank, part) in parts.iter().enumerate() {
                let device = rank * local.len() + local_index;
                all.as_bytes_mut()[device * size_bytes..][..size_bytes].copy_from_slice(part);
            }
        }
        results.extend(all);
    }
    Ok(results)
}
