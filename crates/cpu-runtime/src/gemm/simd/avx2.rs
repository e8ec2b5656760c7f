//! AVX2 with FMA and F16C: 16 registers of 32 bytes.

use std::arch::x86_64::*;

use half::{bf16, f16};

use super::{Kernels, Load, MAX_LANES, Vector, intrinsics, kernels};

pub(super) fn detect() -> Option<&'static [Kernels; 2]> {
    let detected =
        is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
    detected.then_some(&KERNELS)
}

static KERNELS: [Kernels; 2] = [
    kernels!(
        #[target_feature(enable = "avx2,fma,f16c")]
        __m256, tile_vectors: [1, 2], reads: [F32: f32, BF16: bf16, F16: f16]
    ),
    kernels!(#[target_feature(enable = "avx2,fma,f16c")] __m256d, tile_vectors: [1, 2], reads: [F64: f64]),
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
