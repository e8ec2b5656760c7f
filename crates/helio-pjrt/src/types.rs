//! The numbers by which the C interfaces know element types.

use helio::plugin::{MAX_ARRAY_BYTES, MAX_RANK};
use helio::{ArrayShape, ElementType};

use crate::error::{Error, Result};

pub(crate) const TOKEN_CODE: i32 = 23;

/// Each type with its number in `PJRT_Buffer_Type`, and in XLA's FFI.
const TYPE_CODES: [(ElementType, i32, i32); 30] = {
    use ElementType::*;
    [
        (Pred, 1, 1),
        (S8, 2, 2),
        (S16, 3, 3),
        (S32, 4, 4),
        (S64, 5, 5),
        (U8, 6, 6),
        (U16, 7, 7),
        (U32, 8, 8),
        (U64, 9, 9),
        (F16, 10, 10),
        (F32, 11, 11),
        (F64, 12, 12),
        (BF16, 13, 16),
        (C64, 14, 15),
        (C128, 15, 18),
        (F8E5M2, 16, 19),
        (F8E4M3FN, 17, 20),
        (F8E4M3B11FNUZ, 18, 23),
        (F8E5M2FNUZ, 19, 24),
        (F8E4M3FNUZ, 20, 25),
        (S4, 21, 21),
        (U4, 22, 22),
        (S2, 24, 26),
        (U2, 25, 27),
        (F8E4M3, 26, 28),
        (F8E3M4, 27, 29),
        (F8E8M0FNU, 28, 33),
        (F4E2M1FN, 29, 32),
        (F6E2M3FN, 32, 36),
        (F6E3M2FN, 33, 35),
    ]
};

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
