//! The arrays of a safetensors file.

use anyhow::Result;
use bytes::Bytes;
use helio::Buffer;
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;

use super::{Contents, Stored};

pub(super) fn read(bytes: &Bytes) -> Result<Vec<(String, Stored)>> {
    let mut tensors = SafeTensors::deserialize(bytes)?.tensors();
    // The library's order varies between runs, and errors should not.
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    let mut arrays = Vec::new();
    for (name, tensor) in tensors {
        // An empty tensor tells the type without a look at the elements.
        let empty = Buffer::try_from(&TensorView::new(tensor.dtype(), vec![0], &[])?).ok();
        let element_type = empty.map(|buffer| buffer.shape().element_type());
        let contents = element_type.map(|_| Contents::InFile(bytes.slice_ref(tensor.data())));
        let type_name = element_type.map_or_else(|| tensor.dtype().to_string(), |known| known.to_string());
        let (element_types, dims) = (element_type.into_iter().collect(), tensor.shape().to_vec());
        arrays.push((name, Stored { element_types, type_name, dims, contents }));
    }
    Ok(arrays)
}
