//! What the general product needs to multiply `bf16` operands two steps of the depth at a time, with the same bits.

#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only x86 has kernels for pairs"))]

use super::simd::Kernels;

/// Lines of `f32` lanes that came from `bf16`, to be joined into pairs. Both sides have the same stride, in bytes.
pub(super) struct Join {
    pub(super) source: *const u8,
    /// Written in whole vectors.
    pub(super) target: *mut u8,
    pub(super) stride: usize,
    pub(super) lines: usize,
    pub(super) lanes: usize,
}

pub(super) struct PairKernels {
    pub(super) flushing: Kernels,
    pub(super) exact: Kernels,
    /// Makes one line of every two.
    pub(super) join_lines: unsafe fn(&Join) -> Smallest,
    /// Makes one lane of every two, and may work in place.
    pub(super) join_lanes: unsafe fn(&Join) -> Smallest,
}

/// The biased exponent of the smallest of some `bf16` values that is not zero.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Smallest(u16);

const MANTISSA_BITS: u16 = 7;
const EXPONENT_BIAS: u16 = 127;

impl Smallest {
    pub(super) const NONE: Self = Self::of_magnitude(u16::MAX);

    pub(super) const fn of_magnitude(bits: u16) -> Self {
        Self(bits >> MANTISSA_BITS)
    }
}

impl PairKernels {
    /// Every sum is a multiple of the product of the operands' last places. If that is normal, nothing is flushed.
    pub(super) fn for_operands(&self, Smallest(lhs): Smallest, Smallest(rhs): Smallest) -> &Kernels {
        let is_normal = lhs > 0 && rhs > 0 && lhs + rhs > EXPONENT_BIAS + 2 * MANTISSA_BITS;
        if is_normal { &self.flushing } else { &self.exact }
    }
}
