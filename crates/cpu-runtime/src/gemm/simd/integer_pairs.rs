//! The kernels for [pairs](crate::gemm::pairs) of 8-bit integers, each widened to 16 bits, on x86.
//!
//! One instruction multiplies the halves of each lane and adds the two products in 32 bits, so no sum saturates.

use std::arch::asm;
use std::arch::x86_64::*;
use std::array;

use super::{intrinsics, kernels};
use crate::gemm::pairs::{Join, MinExponent, PairKernels};
use crate::gemm::vector::{Load, MAX_LANES, Vector};

/// The kernels for AVX-512 and for AVX2, where this CPU can run them.
pub(super) fn detect() -> [Option<&'static PairKernels>; 2] {
    let widest = if is_x86_feature_detected!("avx512vnni") { &VNNI } else { &AVX512 };
    [super::avx512::detect().map(|_| widest), super::avx2::detect().map(|_| &AVX2)]
}

/// Defines a vector whose lanes are pairs if it is an operand, and `i32` values if it is a sum, and its kernels.
macro_rules! pairs {
    ($kernels:ident, $name:ident($integers:ty), $features:literal, $widths:tt, $multiply_add:expr) => {
        #[derive(Clone, Copy)]
        #[repr(transparent)]
        struct $name($integers);

        impl Vector for $name {
            type Scalar = i32;

            intrinsics! {
                fn splat(value: i32) -> Self { Self(Vector::splat(value)) }
                fn add(self, other: Self) -> Self { Self(self.0.add(other.0)) }
                fn store_first(self, to: *mut i32, count: usize) { self.0.store_first(to, count) }
                fn interleave(self, other: Self) -> [Self; 2] { self.0.interleave(other.0).map(Self) }
                fn mul_add(self, factor: Self, addend: Self) -> Self { Self($multiply_add(addend.0, self.0, factor.0)) }
            }
        }

        impl Load<i32> for $name {
            intrinsics! {
                fn load(from: *const i32) -> Self { Self(Load::load(from)) }
                fn load_first(from: *const i32, count: usize) -> Self { Self(Load::load_first(from, count)) }
            }
        }

        static $kernels: PairKernels = PairKernels {
    fast: kernels!(#[target_feature(enable = $features)] $name, tile_vectors: $widths, reads: []),
            for_subnormals: None,
            join_lines: join_lines::<{ <$integers as Vector>::LANES }>,
            join_lanes,
        };
    };
}

pairs!(AVX2, Avx2Pairs(__m256i), "avx2", [1, 2], multiply_add_256);
pairs!(AVX512, Avx512Pairs(__m512i), "avx512f,avx512bw,avx512vl", [1, 2, 3, 4], multiply_add_512);
pairs!(VNNI, VnniPairs(__m512i), "avx512f,avx512bw,avx512vl,avx512vnni", [1, 2, 3, 4], _mm512_dpwssd_epi32);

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
unsafe fn join_lines<const LANES: usize>(&Join { source, target, stride, lines, lanes }: &Join) -> MinExponent {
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
unsafe fn join_lanes(&Join { source, target, stride, lines, lanes }: &Join) -> MinExponent {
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
