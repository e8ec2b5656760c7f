//! Encodes keys as unsigned integers, so that every sort is an ascending sort of integers.
//!
//! Flipping the sign bit orders signed integers: the `s8` values -1, 0 and 1 become 0x7f, 0x80 and 0x81. Floats store a
//! sign and a magnitude, so a negative float also has its other bits flipped. Flipping every bit reverses the order.

use bytemuck::Pod;
use hlo_ir::ElementType;
use num_traits::PrimInt;
use runtime_core::{Invalid, invalid, require};

use crate::program::KeyEncoding;

/// An unsigned integer that the algorithms sort: an encoded key, alone or joined with its position.
pub(super) trait Word: PrimInt + Pod + Send + Sync {
    const BITS: usize = 8 * size_of::<Self>();

    fn truncate(bits: u64) -> Self;
    fn low_bits(self) -> u64;

    /// Puts a key in the upper half of a word and its position in the lower half. Equal keys are then ordered by
    /// position, so any algorithm sorts such words stably.
    #[inline(always)]
    fn with_position(key: impl Word, position: usize) -> Self {
        Self::truncate(key.low_bits()) << (Self::BITS / 2) | Self::truncate(position as u64)
    }

    #[inline(always)]
    fn position(self) -> usize {
        (self & Self::max_value() >> (Self::BITS / 2)).low_bits() as usize
    }
}

macro_rules! words {
    ($($word:ty),*) => {
        $(impl Word for $word {
            #[inline(always)]
            fn truncate(bits: u64) -> Self {
                bits as Self
            }

            #[inline(always)]
            fn low_bits(self) -> u64 {
                self as u64
            }
        })*
    };
}

words!(u8, u16, u32, u64, u128);

/// The bits of an element that serves as a key.
pub(super) trait Key: Word {
    /// A word with room for the key and any position.
    type WithPosition: Word;
    /// A word with room for the key and a position in a row that is short enough for the sorting network.
    type WithShortPosition: Word;
}

macro_rules! keys {
    ($($key:ty => $with_position:ty, $short:ty;)*) => {
        $(impl Key for $key {
            type WithPosition = $with_position;
            type WithShortPosition = $short;
        })*
    };
}

keys!(u8 => u64, u32; u16 => u64, u32; u32 => u64, u64; u64 => u128, u128;);

/// Calls a function that is generic over a [`Key`] of the given size.
macro_rules! with_key_type {
    ($bytes:expr, $receiver:ident.$method:ident($($argument:expr),*)) => {
        match $bytes {
            1 => $receiver.$method::<u8>($($argument),*),
            2 => $receiver.$method::<u16>($($argument),*),
            4 => $receiver.$method::<u32>($($argument),*),
            _ => $receiver.$method::<u64>($($argument),*),
        }
    };
}

pub(super) use with_key_type;

/// How to encode a key. Every encoding and direction uses the same branch-free formula with different constants.
#[derive(Clone, Copy)]
pub(super) struct KeyOrder {
    pub(super) key_bytes: usize,
    /// The bits to flip in every key.
    flip: u64,
    flip_if_negative: u64,
    /// Magnitudes above this are NaNs, which all get the same key.
    max_magnitude: u64,
    /// Magnitudes below this are zeros, which get the same key whatever their sign.
    min_magnitude: u64,
}

impl KeyOrder {
    pub(super) fn new(encoding: KeyEncoding, key_bytes: usize, descending: bool) -> Result<Self, Invalid> {
        require!(matches!(key_bytes, 1 | 2 | 4 | 8), "a key has {key_bytes} bytes");
        let sign = 1 << (8 * key_bytes - 1);
        let (flip, flip_if_negative, max_magnitude, min_magnitude) = match encoding {
            KeyEncoding::Unsigned => (0, 0, sign - 1, 0),
            KeyEncoding::Signed => (sign, 0, sign - 1, 0),
            KeyEncoding::Float => (sign, sign - 1, sign - 1, 0),
            KeyEncoding::NanLast(float) => {
                let infinity = match (float, key_bytes) {
                    (ElementType::F16, 2) => half::f16::INFINITY.to_bits().into(),
                    (ElementType::BF16, 2) => half::bf16::INFINITY.to_bits().into(),
                    (ElementType::F32, 4) => f32::INFINITY.to_bits().into(),
                    (ElementType::F64, 8) => f64::INFINITY.to_bits(),
                    _ => return Err(invalid!("a key of {key_bytes} bytes cannot be ordered as {float}")),
                };
                (sign, sign - 1, infinity, 1)
            }
        };
        Ok(Self {
            key_bytes,
            flip: if descending { !flip } else { flip },
            flip_if_negative,
            max_magnitude,
            min_magnitude,
        })
    }

    /// The canonical bits of zero and of NaN, if this order treats all zeros as equal and all NaNs as equal.
    pub(super) fn merged_classes<K: Key>(self) -> impl Iterator<Item = K> {
        [K::zero(), K::max_value() >> 1].into_iter().filter(move |_| self.min_magnitude > 0)
    }

    /// Maps every zero to +0 and every NaN to one NaN, if this order treats them as equal.
    #[inline(always)]
    pub(super) fn canonical<K: Key>(self, bits: K) -> K {
        let magnitude_mask = K::max_value() >> 1;
        let magnitude = bits & magnitude_mask;
        let bits = if magnitude < K::truncate(self.min_magnitude) { K::zero() } else { bits };
        if magnitude > K::truncate(self.max_magnitude) { magnitude_mask } else { bits }
    }

    #[inline(always)]
    pub(super) fn encode<K: Key>(self, bits: K) -> K {
        self.flip_negative(self.canonical(bits)) ^ K::truncate(self.flip)
    }

    /// Inverts [`Self::encode`], except that zeros and NaNs come back in their canonical form.
    #[inline(always)]
    pub(super) fn decode<K: Key>(self, key: K) -> K {
        self.flip_negative(key ^ K::truncate(self.flip))
    }

    #[inline(always)]
    fn flip_negative<K: Key>(self, bits: K) -> K {
        bits ^ (bits.signed_shr(K::BITS as u32 - 1) & K::truncate(self.flip_if_negative))
    }
}
