//! Arrays of numbers in attributes.

use std::sync::Arc;

use bytes::Bytes;
use hlo_ir::{ArrayShape, ElementType, Literal};

use super::{Attribute, TensorType};
use crate::error::{Result, bail};
use crate::limits::MAX_LIST_LENGTH;

/// A constant array. Its data is shared with the input wherever the two have the same bytes.
#[derive(Debug)]
pub(crate) struct Elements {
    pub(crate) shape: ArrayShape,
    /// Every element, or a scalar that all of them equal.
    pub(crate) literal: Literal,
}

impl Elements {
    /// Reads MLIR's raw data, which is one element or all of them.
    pub(crate) fn from_raw(tensor: &TensorType, data: Bytes) -> Result<Self> {
        let shape = tensor.static_shape()?;
        let element = shape.element_type();
        let data = if element == ElementType::Pred { unpack_booleans(data, shape.element_count()) } else { data };
        let data = clear_high_bits(data, element);
        let length = data.len();
        let scalar = || Literal::from_bytes(&ArrayShape::scalar(element), data.clone());
        match Literal::from_bytes(&shape, data.clone()).or_else(scalar) {
            Some(literal) => Ok(Self { shape, literal }),
            None => bail!("{length} bytes are not the data of a {tensor}"),
        }
    }

    /// The elements in row-major order, unless they are complex or too many for a list.
    pub(crate) fn numbers(&self) -> Option<impl Iterator<Item = Attribute>> {
        let (count, element) = (self.shape.element_count(), self.shape.element_type());
        let step = self.literal.shape().rank().min(1);
        (count <= MAX_LIST_LENGTH && !element.is_complex())
            .then(|| (0..count).map(move |index| Attribute::number(element, self.literal.bits(index * step))))
    }
}

impl Attribute {
    /// A constant of a type that HLO lacks is an error only once an op uses it.
    pub(crate) fn dense(tensor: &TensorType, data: Bytes) -> Result<Self> {
        if tensor.element.storage().is_err() {
            return Ok(Self::Opaque(format!("a constant of {}", tensor.element).into()));
        }
        Ok(Self::Elements(Arc::new(Elements::from_raw(tensor, data)?)))
    }
}

/// Most versions of MLIR store a bit for each boolean, and the byte 0 or 255 for an array of equal ones. Others store a
/// byte for each. The length tells which.
fn unpack_booleans(data: Bytes, count: usize) -> Bytes {
    match data[..] {
        [0xff] => Bytes::from_static(&[1]),
        _ if data.len() != count && data.len() == count.div_ceil(8) => {
            (0..count).map(|index| data[index / 8] >> (index % 8) & 1).collect()
        }
        _ => data,
    }
}

/// HLO requires the unused bits of a narrow element to be zero, and MLIR does not.
fn clear_high_bits(data: Bytes, element: ElementType) -> Bytes {
    let mask = u8::MAX >> 8u32.saturating_sub(element.bits());
    if mask == u8::MAX || data.iter().all(|&byte| byte <= mask) {
        return data;
    }
    data.iter().map(|byte| byte & mask).collect()
}
