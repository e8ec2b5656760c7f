//! AVX2 with FMA and F16C: 16 registers of 32 bytes.

use std::arch::x86_64::*;

use bytemuck::{cast, cast_mut};
use half::{bf16, f16};

use super::bytes::Byte;
use super::{KernelSet, intrinsics, kernels};
use crate::gemm::vector::{Load, MAX_LANES, Vector};

pub(super) fn detect() -> Option<&'static KernelSet> {
    let detected =
        is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
    detected.then_some(&KERNELS)
}

static KERNELS: KernelSet = [
    kernels!(#[target_feature(enable = "avx2,fma,f16c")] f32: __m256, tile_vectors: [1, 2]),
    kernels!(#[target_feature(enable = "avx2,fma,f16c")] __m256d, tile_vectors: [1, 2], reads: [F64: f64]),
    kernels!(#[target_feature(enable = "avx2")] __m256i, tile_vectors: [1, 2], reads: [S32: i32, S8: i8, U8: u8]),
];

intrinsics! {
    fn first_words(count: usize) -> __m256i {
        _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
    }
}

impl Vector for __m256 {
    type Scalar = f32;

    intrinsics! {
        fn splat(value: f32) -> Self { _mm256_set1_ps(value) }
        fn add(self, other: Self) -> Self { _mm256_add_ps(self, other) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { _mm256_fmadd_ps(self, factor, addend) }
        fn store_first(self, to: *mut f32, count: usize) { _mm256_maskstore_ps(to, first_words(count), self) }
        fn interleave(self, other: Self) -> [Self; 2] {
            let (low, high) = (_mm256_unpacklo_ps(self, other), _mm256_unpackhi_ps(self, other));
            [_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high)]
        }
        fn transpose(square: &mut [Self; MAX_LANES]) {
            // The two quarters off the diagonal change places. Then two perfect shuffles, which stay within the halves
            // of a vector, transpose each quarter. It takes half the instructions of three whole shuffles.
            for row in 0..4 {
                let (top, bottom) = (square[row], square[row + 4]);
                square[row] = _mm256_permute2f128_ps::<0x20>(top, bottom);
                square[row + 4] = _mm256_permute2f128_ps::<0x31>(top, bottom);
            }
            for first in [0, 4, 0, 4] {
                let [a, b, c, d] = [square[first], square[first + 1], square[first + 2], square[first + 3]];
                (square[first], square[first + 1]) = (_mm256_unpacklo_ps(a, c), _mm256_unpackhi_ps(a, c));
                (square[first + 2], square[first + 3]) = (_mm256_unpacklo_ps(b, d), _mm256_unpackhi_ps(b, d));
            }
        }
    }
}

impl Load<f32> for __m256 {
    intrinsics! {
        fn load(from: *const f32) -> Self { _mm256_loadu_ps(from) }
        fn load_first(from: *const f32, count: usize) -> Self { _mm256_maskload_ps(from, first_words(count)) }
    }
}

impl Load<bf16> for __m256 {
    intrinsics! {
        fn load(from: *const bf16) -> Self {
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))))
        }
    }
}

impl Load<f16> for __m256 {
    intrinsics! {
        fn load(from: *const f16) -> Self { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) }
    }
}

impl<E: Byte> Load<E> for __m256 {
    intrinsics! {
        fn load(from: *const E) -> Self {
            if E::BITS == 8 {
                return _mm256_cvtepi32_ps(Load::load(from));
            }
            // Shifts and conversions would compete for the same units. So each value, made positive by flipping its
            // sign bit, goes into the low bits of 2²³, where a float counts in ones.
            let bytes = _mm256_broadcastq_epi64(_mm_loadl_epi64(from.cast()));
            let lanes = _mm256_shuffle_epi8(bytes, _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
            let zero = _mm256_set1_ps(if E::IS_SIGNED { 8_388_616.0 } else { 8_388_608.0 });
            let values = _mm256_castsi256_ps(_mm256_and_si256(lanes, _mm256_set1_epi32(0xf)));
            _mm256_sub_ps(_mm256_xor_ps(values, zero), zero)
        }
    }
}

impl Vector for __m256d {
    type Scalar = f64;

    intrinsics! {
        fn splat(value: f64) -> Self { _mm256_set1_pd(value) }
        fn add(self, other: Self) -> Self { _mm256_add_pd(self, other) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { _mm256_fmadd_pd(self, factor, addend) }
        fn store_first(self, to: *mut f64, count: usize) { _mm256_maskstore_pd(to, first_words(2 * count), self) }
        fn interleave(self, other: Self) -> [Self; 2] {
            let (low, high) = (_mm256_unpacklo_pd(self, other), _mm256_unpackhi_pd(self, other));
            [_mm256_permute2f128_pd::<0x20>(low, high), _mm256_permute2f128_pd::<0x31>(low, high)]
        }
    }
}

impl Load<f64> for __m256d {
    intrinsics! {
        fn load(from: *const f64) -> Self { _mm256_loadu_pd(from) }
        fn load_first(from: *const f64, count: usize) -> Self { _mm256_maskload_pd(from, first_words(2 * count)) }
    }
}

/// The lanes only move through the vectors of `f32`, so every bit pattern survives.
impl Vector for __m256i {
    type Scalar = i32;

    intrinsics! {
        fn splat(value: i32) -> Self { _mm256_set1_epi32(value) }
        fn add(self, other: Self) -> Self { _mm256_add_epi32(self, other) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { _mm256_add_epi32(_mm256_mullo_epi32(self, factor), addend) }
        fn store_first(self, to: *mut i32, count: usize) { cast::<_, __m256>(self).store_first(to.cast(), count) }
        fn interleave(self, other: Self) -> [Self; 2] { cast(cast::<_, __m256>(self).interleave(cast(other))) }
        fn transpose(square: &mut [Self; MAX_LANES]) { __m256::transpose(cast_mut(square)) }
    }
}

impl Load<i32> for __m256i {
    intrinsics! {
        fn load(from: *const i32) -> Self { from.cast::<Self>().read_unaligned() }
        fn load_first(from: *const i32, count: usize) -> Self { cast(__m256::load_first(from.cast::<f32>(), count)) }
    }
}

impl<E: Byte> Load<E> for __m256i {
    intrinsics! {
        fn load(from: *const E) -> Self {
            let bytes = _mm_loadl_epi64(from.cast());
            debug_assert_eq!(E::BITS, 8, "only vectors of floats read 4-bit integers");
            if E::IS_SIGNED { _mm256_cvtepi8_epi32(bytes) } else { _mm256_cvtepu8_epi32(bytes) }
        }
    }
}
