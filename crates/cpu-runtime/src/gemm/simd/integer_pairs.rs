//! The kernels for [pairs](crate::gemm::words) of 8-bit integers, each widened to 16 bits, on x86 without VNNI.
//!
//! One instruction multiplies the halves of each lane and adds the two products in 32 bits, so no sum saturates.

use std::arch::asm;
use std::arch::x86_64::*;
use std::array;

use super::{integer_words, intrinsics, kernels};
use crate::gemm::vector::{Load, MAX_LANES, Vector};
use crate::gemm::words::{Join, MinExponent, WordKernels};

/// The kernels for AVX-512 and for AVX2, where this CPU can run them.
pub(super) fn detect() -> [Option<&'static WordKernels>; 2] {
    [super::avx512::detect().map(|_| &AVX512), super::avx2::detect().map(|_| &AVX2)]
}

macro_rules! pairs {
    ($kernels:ident, $name:ident($integers:ty), $features:literal, $widths:tt, $multiply_add:expr) => {
        integer_words!($name($integers), has_row_offsets: false, $multiply_add);

        static $kernels: WordKernels = WordKernels {
            depth: 2,
            rhs_type: None,
            fast: kernels!(#[target_feature(enable = $features)] $name, tile_vectors: $widths, reads: []),
            for_subnormals: None,
            join_lines: join_lines::<{ <$integers as Vector>::LANES }>,
            join_lanes,
        };
    };
}

pairs!(AVX2, Avx2Pairs(__m256i), "avx2", [1, 2], multiply_add_256);
pairs!(AVX512, Avx512Pairs(__m512i), "avx512f,avx512bw,avx512vl", [1, 2, 3, 4], multiply_add_512);

/// The tile's sums leave one register free. Given intrinsics, or assembly that it may move loads across, the compiler
/// reorders the steps and then spills.
#[inline]
#[target_feature(enable = "avx2")]
fn multiply_add_256(mut sums: __m256i, a: __m256i, b: __m256i) -> __m256i {
    // SAFETY: these instructions belong to AVX2, and touch only their operands.
    unsafe {
        asm!(
            "vpmaddwd {products}, {a}, {b}",
            "vpaddd {sums}, {sums}, {products}",
            products = out(ymm_reg) _,
            sums = inout(ymm_reg) sums,
            a = in(ymm_reg) a,
            b = in(ymm_reg) b,
            options(nostack, preserves_flags),
        );
    }
    sums
}

intrinsics! {
    fn multiply_add_512(sums: __m512i, a: __m512i, b: __m512i) -> __m512i { sums.add(_mm512_madd_epi16(a, b)) }
}

#[target_feature(enable = "avx2")]
unsafe fn join_lines<const LANES: usize>(&Join { source, target, stride, lines, lanes, .. }: &Join) -> MinExponent {
    for line in (0..lines).step_by(2) {
        for offset in (0..lanes.div_ceil(LANES)).map(|vector| vector * size_of::<[i32; LANES]>()) {
            // SAFETY: the caller vouches for the bounds.
            unsafe {
                let load = |line: usize| source.add(line * stride + offset).cast::<[i32; LANES]>().read();
                // An odd depth is padded with zeros, so whatever pads the left operand adds nothing.
                let (low, high) = (load(line), if line + 1 < lines { load(line + 1) } else { [0; LANES] });
                let pairs: [i32; LANES] = array::from_fn(|lane| low[lane] & 0xffff | high[lane] << 16);
                target.add(line / 2 * stride + offset).cast::<[i32; LANES]>().write(pairs);
            }
        }
    }
    MinExponent::NONE
}

#[target_feature(enable = "avx2")]
unsafe fn join_lanes(&Join { source, target, stride, lines, lanes, .. }: &Join) -> MinExponent {
    for line in 0..lines {
        for group in 0..lanes.div_ceil(MAX_LANES) {
            // SAFETY: the caller vouches for the bounds, which include a whole number of the widest vectors.
            unsafe {
                let [low, high] = source.add(line * stride).cast::<[__m256i; 2]>().add(group).read_unaligned();
                // The narrowing works within each half of a vector, so the quarters come out of order.
                let pairs = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packs_epi32(low, high));
                target.add(line * stride).cast::<__m256i>().add(group).write_unaligned(pairs);
            }
        }
    }
    MinExponent::NONE
}
