//! Integers that take one byte each, which the kernels widen as they load them.

use bytemuck::{Pod, Zeroable};

/// An `s4` in the low half of a byte.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct Int4(u8);

/// A `u4` in the low half of a byte.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct Uint4(u8);

pub(super) trait Byte: Pod {
    const BITS: u32;
    const IS_SIGNED: bool;

    #[inline(always)]
    fn value(self) -> i32 {
        let (unused_bits, byte) = (32 - Self::BITS, u32::from(bytemuck::cast::<Self, u8>(self)));
        let top = byte << unused_bits;
        if Self::IS_SIGNED { top.cast_signed() >> unused_bits } else { (top >> unused_bits).cast_signed() }
    }
}

macro_rules! bytes {
    ($($type:ty: $bits:literal $is_signed:literal),*) => {$(
        impl Byte for $type {
            const BITS: u32 = $bits;
            const IS_SIGNED: bool = $is_signed;
        }
    )*};
}

bytes!(i8: 8 true, u8: 8 false, Int4: 4 true, Uint4: 4 false);

impl From<Int4> for f32 {
    #[inline(always)]
    fn from(element: Int4) -> Self {
        element.value() as f32
    }
}

impl From<Uint4> for f32 {
    #[inline(always)]
    fn from(element: Uint4) -> Self {
        element.value() as f32
    }
}
