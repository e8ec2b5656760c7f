//! Shapes and literals on the wire.

use bytes::Bytes;

use super::wire::literal::Data;
use super::{Problem, Result, dims, invalid, numbers, wire};
use crate::infer::check_limits;
use crate::{ArrayShape, Dims, ElementType, Literal, Shape};

const TUPLE: u32 = 13;
const TOKEN: u32 = 17;
const BUFFER: u32 = 34;

/// Gives each type its number, and each that is stored as bytes its field.
macro_rules! wire_types {
    ($($type:ident $number:literal $($field:ident)?),+ $(,)?) => {
        fn type_number(element_type: ElementType) -> u32 {
            match element_type {
                $(ElementType::$type => $number),+
            }
        }

        fn numbered_type(number: u32) -> Option<ElementType> {
            match number {
                $($number => Some(ElementType::$type),)+
                _ => None,
            }
        }

        fn to_data(element_type: ElementType, bytes: Bytes) -> Option<Data> {
            match element_type {
                $($(ElementType::$type => Some(Data::$field(bytes)),)?)+
                _ => None,
            }
        }

        fn from_data(data: Data) -> (ElementType, Bytes) {
            match data {
                $($(Data::$field(bytes) => (ElementType::$type, bytes),)?)+
            }
        }
    };
}

wire_types!(
    Pred 1 Pred, S2 26 S2, S4 21 S4, S8 2 S8, S16 3 S16, S32 4, S64 5, U2 27 U2, U4 22 U4, U8 6 U8, U16 7 U16, U32 8,
    U64 9, F4E2M1FN 32 F4e2m1fn, F8E3M4 29 F8e3m4, F8E4M3 28 F8e4m3, F8E4M3FN 20 F8e4m3fn, F8E4M3FNUZ 25 F8e4m3fnuz,
    F8E4M3B11FNUZ 23 F8e4m3b11fnuz, F8E5M2 19 F8e5m2, F8E5M2FNUZ 24 F8e5m2fnuz, F8E8M0FNU 33 F8e8m0fnu, F16 10 F16,
    BF16 16 Bf16, F32 11 F32, F64 12 F64, C64 15 C64, C128 18 C128, F6E2M3FN 36 F6e2m3fn,
    F6E3M2FN 35 F6e3m2fn,
);

pub(super) fn read_shape(shape: Option<&wire::Shape>) -> Result<Shape> {
    let shape = unchecked_shape(shape.ok_or_else(|| invalid("a shape is missing"))?)?;
    check_limits(&shape)?;
    Ok(shape)
}

/// The decoder bounds the depth of this recursion.
fn unchecked_shape(shape: &wire::Shape) -> Result<Shape> {
    let element_type = match shape.element_type {
        TUPLE => return shape.elements.iter().map(unchecked_shape).collect::<Result<_>>().map(Shape::Tuple),
        TOKEN => return Ok(Shape::Token),
        BUFFER if let [contents] = &shape.elements[..] => return unchecked_shape(contents),
        0 => return Err(invalid("a shape has no element type")),
        number => numbered_type(number).ok_or_else(|| Problem::Unsupported(format!("element type number {number}")))?,
    };
    if shape.is_dynamic.contains(&true) {
        return Err(Problem::Unsupported("a dynamic dimension".into()));
    }
    let array = ArrayShape::new(element_type, &dims(&shape.dimensions));
    let layout = shape.layout.as_ref().filter(|layout| !layout.minor_to_major.is_empty());
    Ok(Shape::Array(match layout {
        Some(layout) => array.with_layout(&dims(&layout.minor_to_major)),
        None => array,
    }))
}

fn minor_to_major(array: &ArrayShape) -> Dims {
    array.minor_to_major().map_or_else(|| (0..array.rank()).rev().collect(), Dims::from_slice)
}

pub(super) fn write_shape(shape: &Shape) -> wire::Shape {
    match shape {
        Shape::Array(array) => wire::Shape {
            element_type: type_number(array.element_type()),
            dimensions: numbers(array.dims()),
            layout: Some(wire::Layout { minor_to_major: numbers(&minor_to_major(array)), tiles: Vec::new() }),
            is_dynamic: vec![false; array.rank()],
            elements: Vec::new(),
        },
        Shape::Tuple(elements) => wire::Shape {
            element_type: TUPLE,
            elements: elements.iter().map(write_shape).collect(),
            ..Default::default()
        },
        Shape::Token => wire::Shape { element_type: TOKEN, ..Default::default() },
    }
}

/// The row-major offset of each element, in the order of the layout.
fn offsets_in_layout(shape: &ArrayShape) -> impl Iterator<Item = usize> {
    let (order, strides) = (minor_to_major(shape), shape.strides());
    (0..shape.element_count()).map(move |position| {
        let step =
            |(offset, rest), &dim: &usize| (offset + rest % shape.dims()[dim] * strides[dim], rest / shape.dims()[dim]);
        order.iter().fold((0, position), step).0
    })
}

pub(super) fn read_literal(literal: wire::Literal) -> Result<Literal> {
    let Shape::Array(shape) = read_shape(literal.shape.as_ref())? else {
        return Err(invalid("a literal is not an array"));
    };
    let element_type = shape.element_type();
    let mut bytes = match (element_type, literal.data.map(from_data)) {
        (ElementType::S32, _) => literal.s32.iter().flat_map(|value| value.to_le_bytes()).collect(),
        (ElementType::S64, _) => literal.s64.iter().flat_map(|value| value.to_le_bytes()).collect(),
        (ElementType::U32, _) => literal.u32.iter().flat_map(|value| value.to_le_bytes()).collect(),
        (ElementType::U64, _) => literal.u64.iter().flat_map(|value| value.to_le_bytes()).collect(),
        (_, Some((stored_type, bytes))) if stored_type == element_type => bytes,
        _ => Bytes::new(),
    };
    if bytes.len() != shape.size_bytes() {
        return Err(invalid(format!("a literal of shape {shape} has {} bytes", bytes.len())));
    }
    if element_type == ElementType::Pred {
        bytes = bytes.iter().map(|&byte| u8::from(byte != 0)).collect();
    } else if element_type.bits() < 8 && bytes.iter().fold(0, |all, byte| all | byte) >> element_type.bits() != 0 {
        bytes = bytes.iter().map(|byte| byte & ((1 << element_type.bits()) - 1)).collect();
    }
    Ok(from_layout_order(&shape, bytes))
}

/// `bytes` have the size of `shape`.
pub(super) fn from_layout_order(shape: &ArrayShape, mut bytes: Bytes) -> Literal {
    if shape.minor_to_major().is_some() {
        let (mut row_major, size) = (vec![0; bytes.len()], shape.element_type().size_bytes());
        for (offset, element) in offsets_in_layout(shape).zip(bytes.chunks(size)) {
            row_major[offset * size..][..size].copy_from_slice(element);
        }
        bytes = row_major.into();
    }
    Literal::from_bytes(shape, bytes).expect("the size was checked")
}

/// `shape` is the literal's, with the layout to write it in.
pub(super) fn write_literal(literal: &Literal, shape: &ArrayShape) -> wire::Literal {
    let (mut bytes, size) = (literal.bytes().clone(), shape.element_type().size_bytes());
    if shape.minor_to_major().is_some() {
        bytes = offsets_in_layout(shape).flat_map(|offset| &bytes[offset * size..][..size]).copied().collect();
    }
    let mut written = wire::Literal { shape: Some(write_shape(&shape.clone().into())), ..Default::default() };
    match shape.element_type() {
        ElementType::S32 => written.s32 = bytes.as_chunks().0.iter().copied().map(i32::from_le_bytes).collect(),
        ElementType::S64 => written.s64 = bytes.as_chunks().0.iter().copied().map(i64::from_le_bytes).collect(),
        ElementType::U32 => written.u32 = bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect(),
        ElementType::U64 => written.u64 = bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect(),
        other => written.data = to_data(other, bytes),
    }
    written
}
