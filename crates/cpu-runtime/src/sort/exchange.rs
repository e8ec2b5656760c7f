//! The compare-and-exchange passes of the sorting network, for each instruction set with a vector minimum and maximum.

use bytemuck::Pod;

use super::network::LINE_BYTES;

/// Runs the first stages of a bitonic merge on every group of `span` lines.
///
/// A pass loads `WAYS` lines into registers and runs log2(`WAYS`) stages on them before storing them, which saves trips
/// through memory. If `mirrored`, each group consists of two sorted halves, and the first stage compares the first line
/// with the last, the second with the last but one, and so on.
pub(super) type Pass = unsafe fn(lines: &mut [u8], span: usize, mirrored: bool);

/// The passes that hold 2, 4 and 8 lines in registers.
pub(super) type Passes = [Pass; 3];

trait Register: Pod {
    /// Returns the minimum and the maximum of each lane, where a lane is an unsigned integer of `word_bytes`.
    ///
    /// # Safety
    /// The CPU has the instruction set.
    unsafe fn ordered(self, other: Self, word_bytes: usize) -> [Self; 2];
}

macro_rules! passes {
    ($feature:tt, $register:ty) => {{
        #[target_feature(enable = $feature)]
        unsafe fn enabled<W, const WAYS: usize>(lines: &mut [u8], span: usize, mirrored: bool) {
            // SAFETY: the caller's promise is the same.
            unsafe {
                if mirrored {
                    pass::<$register, W, WAYS, true>(lines, span)
                } else {
                    pass::<$register, W, WAYS, false>(lines, span)
                }
            }
        }
        [enabled::<W, 2> as Pass, enabled::<W, 4>, enabled::<W, 8>]
    }};
}

/// The passes for words of type `W` that this CPU can run, fastest first.
pub(super) fn available<W>() -> impl Iterator<Item = Passes> {
    #[cfg(target_arch = "x86_64")]
    let candidates = [
        is_x86_feature_detected!("avx512bw").then_some(passes!("avx512bw", std::arch::x86_64::__m512i)),
        is_x86_feature_detected!("avx2").then_some(passes!("avx2", std::arch::x86_64::__m256i)),
    ];
    #[cfg(target_arch = "aarch64")]
    let candidates = [Some(passes!("neon", std::arch::aarch64::uint8x16_t))];
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let candidates = [None];
    candidates.into_iter().flatten()
}

#[inline(always)]
unsafe fn pass<R: Register, W, const WAYS: usize, const MIRRORED: bool>(lines: &mut [u8], span: usize) {
    let (step, parts) = (span / WAYS, LINE_BYTES / size_of::<R>());
    for block in bytemuck::cast_slice_mut::<u8, R>(lines).chunks_exact_mut(span * parts) {
        for low in 0..step {
            let starts = [low, if MIRRORED { step - 1 - low } else { low }];
            for part in 0..parts {
                let index = |way: usize| (starts[2 * way / WAYS] + way * step) * parts + part;
                // SAFETY: the caller vouches for the instruction set, and each line is below `WAYS * step`.
                unsafe {
                    let mut group = [R::zeroed(); WAYS];
                    for (way, register) in group.iter_mut().enumerate() {
                        *register = *block.get_unchecked(index(way));
                    }
                    macro_rules! stages {
                        ($($distance:literal: $($low:literal)*;)*) => {$($(
                            if $low + $distance < WAYS {
                                let is_mirrored = MIRRORED && 2 * $distance == WAYS;
                                let low = $low % WAYS;
                                let high = if is_mirrored { WAYS - 1 - low } else { (low + $distance) % WAYS };
                                [group[low], group[high]] = group[low].ordered(group[high], size_of::<W>());
                            }
                        )*)*};
                    }
                    stages!(4: 0 1 2 3; 2: 0 1 4 5; 1: 0 2 4 6;);
                    for (way, &register) in group.iter().enumerate() {
                        *block.get_unchecked_mut(index(way)) = register;
                    }
                }
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    impl super::Register for __m512i {
        #[inline(always)]
        unsafe fn ordered(self, other: Self, word_bytes: usize) -> [Self; 2] {
            // SAFETY: the caller vouches for the instruction set.
            unsafe {
                match word_bytes {
                    1 => [_mm512_min_epu8(self, other), _mm512_max_epu8(self, other)],
                    2 => [_mm512_min_epu16(self, other), _mm512_max_epu16(self, other)],
                    4 => [_mm512_min_epu32(self, other), _mm512_max_epu32(self, other)],
                    _ => [_mm512_min_epu64(self, other), _mm512_max_epu64(self, other)],
                }
            }
        }
    }

    impl super::Register for __m256i {
        #[inline(always)]
        unsafe fn ordered(self, other: Self, word_bytes: usize) -> [Self; 2] {
            // SAFETY: the caller vouches for the instruction set.
            unsafe {
                match word_bytes {
                    1 => [_mm256_min_epu8(self, other), _mm256_max_epu8(self, other)],
                    2 => [_mm256_min_epu16(self, other), _mm256_max_epu16(self, other)],
                    4 => [_mm256_min_epu32(self, other), _mm256_max_epu32(self, other)],
                    _ => {
                        let sign = _mm256_set1_epi64x(i64::MIN);
                        let greater = _mm256_cmpgt_epi64(_mm256_xor_si256(self, sign), _mm256_xor_si256(other, sign));
                        [_mm256_blendv_epi8(self, other, greater), _mm256_blendv_epi8(other, self, greater)]
                    }
                }
            }
        }
    }
}

#[cfg(target_arch = "aarch64")]
mod neon {
    use std::arch::aarch64::*;

    use bytemuck::cast;

    impl super::Register for uint8x16_t {
        #[inline(always)]
        unsafe fn ordered(self, other: Self, word_bytes: usize) -> [Self; 2] {
            // SAFETY: the caller vouches for the instruction set.
            unsafe {
                match word_bytes {
                    1 => [vminq_u8(self, other), vmaxq_u8(self, other)],
                    2 => cast([vminq_u16(cast(self), cast(other)), vmaxq_u16(cast(self), cast(other))]),
                    4 => cast([vminq_u32(cast(self), cast(other)), vmaxq_u32(cast(self), cast(other))]),
                    _ => {
                        let greater = cast(vcgtq_u64(cast(self), cast(other)));
                        [vbslq_u8(greater, other, self), vbslq_u8(greater, self, other)]
                    }
                }
            }
        }
    }
}
