//! Lets the general product multiply narrow operands several positions of the depth at a time. Packing joins
//! those positions into one *word* of 32 bits.
//!
//! AVX-512 BF16 has an instruction that computes `sum + a0 * b0 + a1 * b1`, where each 32-bit lane of an operand holds
//! a *pair* of `bf16` values. The result has the same bits as two multiply-adds, except that the instruction flushes
//! subnormals to zero. So packing records the smallest exponent of each operand, and a block in which a subnormal could
//! arise is given to slower kernels that unpack the same pairs.
//!
//! Every x86 CPU with AVX2 has a like instruction for 16-bit integers, which serves operands of `s8` and `u8`.
//!
//! VNNI and Arm's dot products take *quads* of bytes. But VNNI needs one operand signed and the other unsigned, and Arm
//! needs both alike. So packing adds a *bias* of 128 or -128 to a right operand of the wrong kind. Each sum is then too
//! large by the bias times the sum of its row of the left operand. Packing that row stores the opposite of this after its
//! last word, and the microkernel starts its sums from there.

use hlo_ir::ElementType;

use super::kernels::Kernels;

/// The arguments for converting packed lines, whose 32-bit values were widened from at most 16 bits, to words. The
/// source and the target have the same stride, in bytes.
pub(super) struct Join {
    pub(super) source: *const u8,
    /// Each line of the target is written up to a whole number of vectors.
    pub(super) target: *mut u8,
    pub(super) stride: usize,
    pub(super) lines: usize,
    pub(super) lanes: usize,
    pub(super) bias: i32,
}

pub(super) struct WordKernels {
    /// The number of positions of the depth in a word.
    pub(super) depth: usize,
    /// The type that the kernels take the right operand's bytes for, if they care.
    pub(super) rhs_type: Option<ElementType>,
    pub(super) fast: Kernels,
    /// If the fast kernels flush subnormals to zero, kernels that unpack each pair for two ordinary multiply-adds.
    pub(super) for_subnormals: Option<Kernels>,
    /// Merges every few lines into one line of words, for the right operand.
    pub(super) join_lines: unsafe fn(&Join) -> MinExponent,
    /// Merges every few neighbouring lanes into one word, for the left operand. The target may be the source.
    pub(super) join_lanes: unsafe fn(&Join) -> MinExponent,
}

/// The biased exponent of the smallest nonzero magnitude among some `bf16` values.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct MinExponent(u16);

const MANTISSA_BITS: u16 = 7;
const EXPONENT_BIAS: u16 = 127;

impl MinExponent {
    pub(super) const NONE: Self = Self::of_magnitude(u16::MAX);

    pub(super) const fn of_magnitude(bits: u16) -> Self {
        Self(bits >> MANTISSA_BITS)
    }
}

impl WordKernels {
    /// What packing adds to a right operand of this type.
    pub(super) fn bias(&self, rhs_type: ElementType) -> i32 {
        match (rhs_type, self.rhs_type) {
            (ElementType::S8, Some(ElementType::U8)) => 128,
            (ElementType::U8, Some(ElementType::S8)) => -128,
            _ => 0,
        }
    }

    /// Chooses the fast kernels if no subnormal can arise.
    ///
    /// Every value of an operand is a multiple of the unit in the last place of its smallest value. So every sum is a
    /// multiple of the product of the two units, and if that product is normal, every nonzero sum is normal too.
    pub(super) fn for_operands(&self, MinExponent(lhs): MinExponent, MinExponent(rhs): MinExponent) -> &Kernels {
        let is_normal = lhs > 0 && rhs > 0 && lhs + rhs > EXPONENT_BIAS + 2 * MANTISSA_BITS;
        self.for_subnormals.as_ref().filter(|_| !is_normal).unwrap_or(&self.fast)
    }
}
