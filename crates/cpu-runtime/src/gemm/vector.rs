//! What the kernels need of a vector. [`simd`](super::simd) provides it for each instruction set.

use bytemuck::{Pod, Zeroable};

pub(super) const MAX_LANES: usize = 16;

/// A vector of floats, or of integers whose arithmetic wraps. Its functions need the CPU to have its instruction set,
/// and pointers to be valid for the lanes that they touch, though aligned only for one element.
pub(super) trait Vector: Load<Self::Scalar> {
    type Scalar: Pod;
    const LANES: usize = size_of::<Self>() / size_of::<Self::Scalar>();
    /// Whether the kernels are worth the size of unrolled loops and special cases.
    const IS_UNROLLED: bool = true;
    /// Whether the lanes of an operand are [words](super::words), which are never packed by a plain copy.
    const HAS_WORDS: bool = false;
    /// Whether each row of the left operand is followed by the value from which its sums [start](super::words).
    const HAS_ROW_OFFSETS: bool = false;

    unsafe fn splat(value: Self::Scalar) -> Self;
    unsafe fn add(self, other: Self) -> Self;
    /// `self * factor + addend`.
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// Alternates the lanes of the two vectors: `abcd` and `wxyz` give `awbx` and `cydz`.
    unsafe fn interleave(self, other: Self) -> [Self; 2];

    /// Transposes the square matrix that the first `LANES` vectors of `square` form.
    #[inline(always)]
    unsafe fn transpose(square: &mut [Self; MAX_LANES]) {
        // A perfect shuffle rotates the bits of each element's position by one. After log2(LANES) shuffles, the bits of
        // the row and those of the lane have changed places.
        macro_rules! shuffle_if_lanes_reach {
            ($($lanes:literal),*) => {$(
                if Self::LANES >= $lanes {
                    let before = *square;
                    for pair in 0..Self::LANES / 2 {
                        let (low, high) = (before[pair], before[pair + Self::LANES / 2]);
                        // SAFETY: the caller vouches for the instruction set.
                        [square[2 * pair], square[2 * pair + 1]] = unsafe { low.interleave(high) };
                    }
                }
            )*};
        }
        shuffle_if_lanes_reach!(2, 4, 8, 16);
    }

    #[inline(always)]
    unsafe fn zero() -> Self {
        // SAFETY: the caller vouches for the instruction set.
        unsafe { Self::splat(Zeroable::zeroed()) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut Self::Scalar) {
        // SAFETY: the caller vouches for the pointer.
        unsafe { to.cast::<Self>().write_unaligned(self) }
    }

    /// Stores the first `count` lanes, where `count` is at most the number of lanes.
    #[inline(always)]
    unsafe fn store_first(self, to: *mut Self::Scalar, count: usize) {
        // SAFETY: the caller vouches for the pointer, and a vector is an array of its lanes.
        unsafe { to.copy_from_nonoverlapping((&raw const self).cast(), count) }
    }
}

/// A vector that can be loaded from elements of type `E` without rounding. Its safety conditions are those of
/// [`Vector`].
pub(super) trait Load<E: Pod>: Copy {
    unsafe fn load(from: *const E) -> Self;

    /// Loads the first `count` lanes, where `count` is at most the number of lanes. The other lanes are zero.
    #[inline(always)]
    unsafe fn load_first(from: *const E, count: usize) -> Self {
        /// Inlined at every use, this would be most of the code of the kernels that read narrow types.
        #[inline(never)]
        unsafe fn padded<E: Pod>(from: *const E, count: usize) -> [E; MAX_LANES] {
            let mut elements = [E::zeroed(); MAX_LANES];
            // SAFETY: the caller vouches for the pointer, and the array holds any vector.
            unsafe { from.copy_to_nonoverlapping(elements.as_mut_ptr(), count) };
            elements
        }
        // SAFETY: the caller's promises are the same.
        unsafe { Self::load(padded(from, count).as_ptr()) }
    }
}

/// Prefetches the cache line at `address`, which need not be valid.
#[inline(always)]
pub(super) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags));
    }
}

/// Like [`prefetch`], for a line that will be written. If another core has the line, this saves a second request for it.
#[inline(always)]
pub(super) fn prefetch_for_writing(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and an x86-64 CPU that lacks this one ignores it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nomem, nostack, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nomem, nostack, preserves_flags));
    }
}
