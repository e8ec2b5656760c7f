//! The types of array elements.

use std::fmt;

/// The type of an array's elements. Types narrower than a byte take the low bits of one byte, the rest zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
#[warn(missing_docs)]
pub enum ElementType {
    /// A boolean: 0 or 1.
    Pred,
    /// A signed integer of 2 bits.
    S2,
    /// A signed integer of 4 bits.
    S4,
    /// A signed integer of 8 bits.
    S8,
    /// A signed integer of 16 bits.
    S16,
    /// A signed integer of 32 bits.
    S32,
    /// A signed integer of 64 bits.
    S64,
    /// An unsigned integer of 2 bits.
    U2,
    /// An unsigned integer of 4 bits.
    U4,
    /// An unsigned integer of 8 bits.
    U8,
    /// An unsigned integer of 16 bits.
    U16,
    /// An unsigned integer of 32 bits.
    U32,
    /// An unsigned integer of 64 bits.
    U64,
    /// 2 bits of exponent and 1 of mantissa, with no infinity or NaN.
    F4E2M1FN,
    /// 3 bits of exponent and 4 of mantissa.
    F8E3M4,
    /// 4 bits of exponent and 3 of mantissa.
    F8E4M3,
    /// As `F8E4M3`, with no infinity.
    F8E4M3FN,
    /// As `F8E4M3`, with a bias of 8, and no infinity or negative zero.
    F8E4M3FNUZ,
    /// As `F8E4M3FNUZ`, with a bias of 11.
    F8E4M3B11FNUZ,
    /// 5 bits of exponent and 2 of mantissa.
    F8E5M2,
    /// As `F8E5M2`, with a bias of 16, and no infinity or negative zero.
    F8E5M2FNUZ,
    /// A power of two, or NaN.
    F8E8M0FNU,
    /// IEEE half precision.
    F16,
    /// The upper half of an `F32`.
    BF16,
    /// IEEE single precision.
    F32,
    /// IEEE double precision.
    F64,
    /// A complex number of two `F32`.
    C64,
    /// A complex number of two `F64`.
    C128,
    /// 2 bits of exponent and 3 of mantissa, with no infinity or NaN.
    F6E2M3FN,
    /// 3 bits of exponent and 2 of mantissa, with no infinity or NaN.
    F6E3M2FN,
}

/// The families of element types.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ElementKind {
    /// Booleans.
    Pred,
    /// Integers in two's complement.
    Signed,
    /// Integers from zero.
    Unsigned,
    /// Real floating-point numbers.
    Float,
    /// Pairs of floats.
    Complex,
}

/// The bit layout of a floating-point type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FloatFormat {
    pub exponent_bits: u32,
    pub mantissa_bits: u32,
    pub bias: i32,
    pub special_values: SpecialValues,
}

/// How a floating-point type encodes what is not a finite number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SpecialValues {
    /// The largest exponent holds the infinities and NaNs.
    Ieee,
    /// No infinity; a magnitude of all ones is NaN.
    NanIsAllOnes,
    /// No infinity and no negative zero, whose bits are the only NaN.
    NanIsNegativeZero,
    /// No infinity and no NaN.
    FiniteOnly,
    /// Powers of two only: no sign, zero or infinity; all ones is NaN.
    ExponentOnly,
}

use ElementKind::{Complex, Float, Signed, Unsigned};
use ElementType as T;

/// In the order of the variants, which index it.
const TYPES: [(ElementType, &str, ElementKind, u32); 30] = [
    (T::Pred, "pred", ElementKind::Pred, 1),
    (T::S2, "s2", Signed, 2),
    (T::S4, "s4", Signed, 4),
    (T::S8, "s8", Signed, 8),
    (T::S16, "s16", Signed, 16),
    (T::S32, "s32", Signed, 32),
    (T::S64, "s64", Signed, 64),
    (T::U2, "u2", Unsigned, 2),
    (T::U4, "u4", Unsigned, 4),
    (T::U8, "u8", Unsigned, 8),
    (T::U16, "u16", Unsigned, 16),
    (T::U32, "u32", Unsigned, 32),
    (T::U64, "u64", Unsigned, 64),
    (T::F4E2M1FN, "f4e2m1fn", Float, 4),
    (T::F8E3M4, "f8e3m4", Float, 8),
    (T::F8E4M3, "f8e4m3", Float, 8),
    (T::F8E4M3FN, "f8e4m3fn", Float, 8),
    (T::F8E4M3FNUZ, "f8e4m3fnuz", Float, 8),
    (T::F8E4M3B11FNUZ, "f8e4m3b11fnuz", Float, 8),
    (T::F8E5M2, "f8e5m2", Float, 8),
    (T::F8E5M2FNUZ, "f8e5m2fnuz", Float, 8),
    (T::F8E8M0FNU, "f8e8m0fnu", Float, 8),
    (T::F16, "f16", Float, 16),
    (T::BF16, "bf16", Float, 16),
    (T::F32, "f32", Float, 32),
    (T::F64, "f64", Float, 64),
    (T::C64, "c64", Complex, 64),
    (T::C128, "c128", Complex, 128),
    (T::F6E2M3FN, "f6e2m3fn", Float, 6),
    (T::F6E3M2FN, "f6e3m2fn", Float, 6),
];

#[warn(missing_docs)]
impl ElementType {
    /// Every element type.
    pub fn all() -> impl Iterator<Item = Self> {
        TYPES.iter().map(|entry| entry.0)
    }

    /// The type that HLO text spells `name`.
    pub fn from_name(name: &str) -> Option<Self> {
        TYPES.iter().rev().find(|entry| entry.1 == name).map(|entry| entry.0)
    }

    /// The spelling in HLO text, such as `bf16`.
    pub fn name(self) -> &'static str {
        TYPES[self as usize].1
    }

    /// The bytes that one element takes in memory.
    pub fn size_bytes(self) -> usize {
        self.bits().div_ceil(8) as usize
    }

    /// The bits that an element uses: 1 for `pred`.
    pub fn bits(self) -> u32 {
        TYPES[self as usize].3
    }

    /// The family that the type belongs to.
    pub fn kind(self) -> ElementKind {
        TYPES[self as usize].2
    }

    /// Whether this is a real floating-point type.
    pub fn is_float(self) -> bool {
        self.kind() == Float
    }

    /// Whether this is a signed or an unsigned integer, which `pred` is not.
    pub fn is_integer(self) -> bool {
        matches!(self.kind(), Signed | Unsigned)
    }

    /// Whether this is `c64` or `c128`.
    pub fn is_complex(self) -> bool {
        self.kind() == Complex
    }

    /// Whether this is a float of fewer than 32 bits, whose arithmetic is done in `f32`.
    #[doc(hidden)]
    pub fn is_narrow_float(self) -> bool {
        self.is_float() && self.bits() < 32
    }

    /// The type of a complex number's parts; any other type is its own.
    pub fn real_type(self) -> Self {
        match self {
            T::C64 => T::F32,
            T::C128 => T::F64,
            other => other,
        }
    }

    /// The complex type with parts of this type.
    pub fn complex_type(self) -> Option<Self> {
        match self {
            T::F32 => Some(T::C64),
            T::F64 => Some(T::C128),
            _ => None,
        }
    }

    /// The unsigned integer type of `bits` bits.
    #[doc(hidden)]
    pub fn unsigned(bits: u32) -> Option<Self> {
        Self::all().find(|candidate| candidate.kind() == Unsigned && candidate.bits() == bits)
    }

    #[doc(hidden)]
    pub fn float_format(self) -> Option<FloatFormat> {
        use SpecialValues::*;
        let (exponent_bits, mantissa_bits, bias, special_values) = match self {
            T::F4E2M1FN => (2, 1, 1, FiniteOnly),
            T::F6E2M3FN => (2, 3, 1, FiniteOnly),
            T::F6E3M2FN => (3, 2, 3, FiniteOnly),
            T::F8E3M4 => (3, 4, 3, Ieee),
            T::F8E4M3 => (4, 3, 7, Ieee),
            T::F8E4M3FN => (4, 3, 7, NanIsAllOnes),
            T::F8E4M3FNUZ => (4, 3, 8, NanIsNegativeZero),
            T::F8E4M3B11FNUZ => (4, 3, 11, NanIsNegativeZero),
            T::F8E5M2 => (5, 2, 15, Ieee),
            T::F8E5M2FNUZ => (5, 2, 16, NanIsNegativeZero),
            T::F8E8M0FNU => (8, 0, 127, ExponentOnly),
            T::F16 => (5, 10, 15, Ieee),
            T::BF16 => (8, 7, 127, Ieee),
            T::F32 => (8, 23, 127, Ieee),
            T::F64 => (11, 52, 1023, Ieee),
            _ => return None,
        };
        Some(FloatFormat { exponent_bits, mantissa_bits, bias, special_values })
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
