//! The numbers by which the C interfaces know element types.

pub(crate) use helio::plugin::TOKEN_CODE;
use helio::plugin::{MAX_ARRAY_BYTES, MAX_RANK, TYPE_CODES};
use helio::{ArrayShape, ElementType};

use crate::error::{Error, Result};

fn codes(element_type: ElementType) -> &'static (ElementType, i32, i32) {
    TYPE_CODES.iter().find(|entry| entry.0 == element_type).expect("every type has its codes")
}

/// The number of a type in PJRT. `None` is a token.
pub(crate) fn type_code(element_type: Option<ElementType>) -> i32 {
    element_type.map_or(TOKEN_CODE, |element_type| codes(element_type).1)
}

pub(crate) fn ffi_type_code(element_type: ElementType) -> i32 {
    codes(element_type).2
}

/// Whether XLA packs several elements into a byte. Helio and NumPy give each a byte.
pub(crate) fn is_sub_byte(element_type: ElementType) -> bool {
    element_type != ElementType::Pred && element_type.bits() < 8
}

pub(crate) fn shape_of(code: i32, dims: &[i64]) -> Result<ArrayShape> {
    if code == TOKEN_CODE {
        return Ok(token_shape());
    }
    let entry = TYPE_CODES.iter().find(|entry| entry.1 == code);
    let entry =
        entry.ok_or_else(|| Error::unimplemented(format!("Helio has no element type with the number {code}")))?;
    let sizes: Option<Vec<usize>> = dims.iter().map(|&size| size.try_into().ok()).collect();
    let shape = sizes.map(|sizes| ArrayShape::new(entry.0, &sizes));
    shape
        .filter(|shape| shape.rank() <= MAX_RANK && shape.size_bytes() <= MAX_ARRAY_BYTES)
        .ok_or_else(|| Error::invalid(format!("an array cannot have the dimensions {dims:?}")))
}

/// The shape that stands for a token.
pub(crate) fn token_shape() -> ArrayShape {
    ArrayShape::new(ElementType::Pred, &[0])
}
