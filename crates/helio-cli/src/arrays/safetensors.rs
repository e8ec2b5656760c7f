//! The arrays of a safetensors file.

use anyhow::Result;
use helio::{Buffer, BufferError};
use safetensors::SafeTensors;

use super::Stored;

pub(super) fn read(bytes: &[u8]) -> Result<Vec<(String, Stored)>> {
    let mut tensors = SafeTensors::deserialize(bytes)?.tensors();
    // The library's order varies between runs, and errors should not.
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    let mut arrays = Vec::new();
    for (name, tensor) in tensors {
        let contents = match Buffer::try_from(&tensor) {
            Err(BufferError::NoCounterpart { .. }) => None,
            copied => Some(copied?),
        };
        let element_type = contents.as_ref().map(|buffer| buffer.shape().element_type());
        let type_name = element_type.map_or_else(|| tensor.dtype().to_string(), |known| known.to_string());
        let (element_types, dims) = (element_type.into_iter().collect(), tensor.shape().to_vec());
        arrays.push((name, Stored { element_types, type_name, dims, contents }));
    }
    Ok(arrays)
}
