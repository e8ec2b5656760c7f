//! The Rust types as which the elements of an array can be read and written.

use bytemuck::{CheckedBitPattern, NoUninit, Pod};
use hlo_ir::ElementType;
use num_complex::Complex;

use crate::Sealed;

/// A Rust number with the representation of an element type. Every pattern of its bits is a valid value.
pub trait Element: Pod + Send + Sync + Sealed {
    /// The element type that the number represents.
    const TYPE: ElementType;
}

macro_rules! elements {
    ($($rust:ty => $hlo:ident),*) => {
        $(impl Sealed for $rust {}

        impl Element for $rust {
            const TYPE: ElementType = ElementType::$hlo;
        })*
    };
}

elements!(
    i8 => S8, i16 => S16, i32 => S32, i64 => S64, u8 => U8, u16 => U16, u32 => U32, u64 => U64,
    half::f16 => F16, half::bf16 => BF16, f32 => F32, f64 => F64, Complex<f32> => C64, Complex<f64> => C128
);

/// An [`Element`], or `bool` for `pred`. Arrays of the types that Rust lacks are read and written as bytes.
///
/// `bool` is not an `Element` because only the bytes 0 and 1 are valid for it. Viewing an array as `bool` checks that.
pub trait NativeType: NoUninit + CheckedBitPattern + Send + Sync + Sealed {
    /// The element type that the Rust type represents.
    const ELEMENT_TYPE: ElementType;
}

impl<T: Element> NativeType for T {
    const ELEMENT_TYPE: ElementType = T::TYPE;
}

impl Sealed for bool {}

impl NativeType for bool {
    const ELEMENT_TYPE: ElementType = ElementType::Pred;
}
