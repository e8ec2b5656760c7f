//! The kernels for [quads](crate::gemm::words) of 8-bit integers, with VNNI or with Arm's dot products.

use std::array;

use hlo_ir::ElementType::{self, S8, U8};

use super::{integer_words, intrinsics, kernels};
use crate::gemm::vector::{Load, Vector};
use crate::gemm::words::{Join, MinExponent, WordKernels};

const QUAD: usize = 4;

/// Defines the kernels for a signed and for an unsigned left operand, each with the type that it needs on the right.
macro_rules! quads {
    ($kernels:ident, $integers:ty, $features:literal, $widths:tt, $($name:ident: $rhs_type:ident, $multiply_add:expr;)*) => {
        $(integer_words!($name($integers), has_row_offsets: true, $multiply_add);)*

        static $kernels: [WordKernels; 2] = [$(WordKernels {
            depth: QUAD,
            rhs_type: Some($rhs_type),
            fast: kernels!(#[target_feature(enable = $features)] $name, tile_vectors: $widths, reads: []),
            for_subnormals: None,
            join_lines: kernels!(@join #[target_feature(enable = $features)] join_lines::<{ <$integers as Vector>::LANES }>),
            join_lanes: kernels!(@join #[target_feature(enable = $features)] join_lanes),
        }),*];
    };
}

#[cfg(target_arch = "x86_64")]
mod native {
    use std::arch::x86_64::*;

    use super::*;

    // The instruction takes the unsigned operand first.
    intrinsics! {
        fn swapped_512(sums: __m512i, rhs: __m512i, lhs: __m512i) -> __m512i { _mm512_dpbusd_epi32(sums, lhs, rhs) }
        fn swapped_256(sums: __m256i, rhs: __m256i, lhs: __m256i) -> __m256i { _mm256_dpbusd_avx_epi32(sums, lhs, rhs) }
    }

    quads!(
        AVX512, __m512i, "avx512f,avx512bw,avx512vl,avx512vnni", [1, 2, 3, 4],
        Signed512: U8, _mm512_dpbusd_epi32;
        Unsigned512: S8, swapped_512;
    );
    quads!(
        AVX, __m256i, "avx2,avxvnni", [1, 2],
        Signed256: U8, _mm256_dpbusd_avx_epi32;
        Unsigned256: S8, swapped_256;
    );

    pub(super) fn detect() -> [Option<&'static [WordKernels; 2]>; 2] {
        let has_wide = is_x86_feature_detected!("avx512vnni") && super::super::avx512::detect().is_some();
        let has_narrow = is_x86_feature_detected!("avxvnni") && super::super::avx2::detect().is_some();
        [has_wide.then_some(&AVX512), has_narrow.then_some(&AVX)]
    }
}

#[cfg(target_arch = "aarch64")]
mod native {
    use std::arch::aarch64::int32x4_t;
    use std::arch::{asm, is_aarch64_feature_detected};

    use super::*;

    /// Stable Rust has no intrinsics for these instructions.
    macro_rules! dot_products {
        ($($name:ident),*) => {$(
            #[inline]
            #[target_feature(enable = "neon,dotprod")]
            fn $name(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
                // SAFETY: the instruction belongs to `dotprod`, and touches only its operands.
                unsafe {
                    asm!(
                        concat!(stringify!($name), " {0:v}.4s, {1:v}.16b, {2:v}.16b"),
                        inout(vreg) sums, in(vreg) a, in(vreg) b,
                        options(pure, nomem, nostack, preserves_flags),
                    );
                }
                sums
            }
        )*};
    }

    dot_products!(sdot, udot);
    quads!(NEON, int32x4_t, "neon,dotprod", [1, 2, 3, 4], Signed: S8, sdot; Unsigned: U8, udot;);

    pub(super) fn detect() -> [Option<&'static [WordKernels; 2]>; 1] {
        [is_aarch64_feature_detected!("dotprod").then_some(&NEON)]
    }
}

/// The kernels that this CPU has for a left operand of `s8` or `u8`.
pub(super) fn detect(lhs_type: ElementType) -> impl Iterator<Item = &'static WordKernels> {
    native::detect().into_iter().flatten().map(move |kernels| &kernels[usize::from(lhs_type == U8)])
}

#[inline(always)]
unsafe fn join_lines<const LANES: usize>(&Join { source, target, stride, lines, lanes, bias }: &Join) {
    for first in (0..lines).step_by(QUAD) {
        for offset in (0..lanes.div_ceil(LANES)).map(|vector| vector * size_of::<[i32; LANES]>()) {
            // A last word that is not full is padded with zeros, so whatever pads the left operand adds nothing.
            let mut words = [0; LANES];
            for line in 0..QUAD {
                if first + line < lines {
                    // SAFETY: the caller vouches for the bounds.
                    let values = unsafe { source.add((first + line) * stride + offset).cast::<[i32; LANES]>().read() };
                    words = array::from_fn(|lane| words[lane] | (values[lane].wrapping_add(bias) & 0xff) << (8 * line));
                }
            }
            // SAFETY: the caller vouches for the bounds.
            unsafe { target.add(first / QUAD * stride + offset).cast::<[i32; LANES]>().write(words) };
        }
    }
}

#[inline(always)]
unsafe fn join_lanes(&Join { source, target, stride, lines, lanes, bias }: &Join) {
    const GROUP: usize = crate::gemm::vector::MAX_LANES;
    for line in 0..lines {
        // SAFETY: the caller vouches for the bounds, which include a whole number of the widest vectors. Each group is
        // read before its bytes are written, and those never reach a later group.
        unsafe {
            let (from, to) = (source.add(line * stride).cast::<i32>(), target.add(line * stride));
            let sum = std::slice::from_raw_parts(from, lanes).iter().fold(0i32, |sum, &value| sum.wrapping_add(value));
            for group in 0..lanes.div_ceil(GROUP) {
                let values = from.cast::<[i32; GROUP]>().add(group).read();
                to.cast::<[u8; GROUP]>().add(group).write(array::from_fn(|lane| values[lane] as u8));
            }
            to.cast::<i32>().add(lanes.div_ceil(QUAD)).write(sum.wrapping_mul(-bias));
        }
    }
}
