//! AVX-512: 32 registers of 64 bytes.

use std::arch::x86_64::*;

use bytemuck::{cast, cast_mut};
use half::{bf16, f16};

use super::bytes::Byte;
use super::{KernelSet, intrinsics, kernels};
use crate::gemm::vector::{Load, MAX_LANES, Vector};

pub(super) fn detect() -> Option<&'static KernelSet> {
    let detected = is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512vl");
    detected.then_some(&KERNELS)
}

static KERNELS: KernelSet = [
    kernels!(#[target_feature(enable = "avx512f,avx512bw,avx512vl")] f32: __m512, tile_vectors: [1, 2, 3, 4]),
    kernels!(
        #[target_feature(enable = "avx512f,avx512bw,avx512vl")]
        __m512d, tile_vectors: [1, 2, 3, 4], reads: [F64: f64]
    ),
    kernels!(
        #[target_feature(enable = "avx512f,avx512bw,avx512vl")]
        __m512i, tile_vectors: [1, 2, 3, 4], reads: [S32: i32, S8: i8, U8: u8]
    ),
];

#[inline(always)]
fn first(count: usize) -> u16 {
    ((1u32 << count) - 1) as u16
}

impl Vector for __m512 {
    type Scalar = f32;

    intrinsics! {
        fn splat(value: f32) -> Self { _mm512_set1_ps(value) }
        fn add(self, other: Self) -> Self { _mm512_add_ps(self, other) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { _mm512_fmadd_ps(self, factor, addend) }
        fn store_first(self, to: *mut f32, count: usize) { _mm512_mask_storeu_ps(to, first(count), self) }
        fn interleave(self, other: Self) -> [Self; 2] {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [_mm512_permutex2var_ps(self, low, other), _mm512_permutex2var_ps(self, high, other)]
        }
    }
}

impl Load<f32> for __m512 {
    intrinsics! {
        fn load(from: *const f32) -> Self { _mm512_loadu_ps(from) }
        fn load_first(from: *const f32, count: usize) -> Self { _mm512_maskz_loadu_ps(first(count), from) }
    }
}

impl Load<bf16> for __m512 {
    intrinsics! {
        fn load(from: *const bf16) -> Self { Self::load_first(from, 16) }
        fn load_first(from: *const bf16, count: usize) -> Self {
            let bits = _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(first(count), from.cast()));
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(bits))
        }
    }
}

impl Load<f16> for __m512 {
    intrinsics! {
        fn load(from: *const f16) -> Self { Self::load_first(from, 16) }
        fn load_first(from: *const f16, count: usize) -> Self {
            _mm512_cvtph_ps(_mm256_maskz_loadu_epi16(first(count), from.cast()))
        }
    }
}

impl<E: Byte> Load<E> for __m512 {
    intrinsics! {
        fn load(from: *const E) -> Self { _mm512_cvtepi32_ps(Load::load(from)) }
        fn load_first(from: *const E, count: usize) -> Self { _mm512_cvtepi32_ps(Load::load_first(from, count)) }
    }
}

impl Vector for __m512d {
    type Scalar = f64;

    intrinsics! {
        fn splat(value: f64) -> Self { _mm512_set1_pd(value) }
        fn add(self, other: Self) -> Self { _mm512_add_pd(self, other) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { _mm512_fmadd_pd(self, factor, addend) }
        fn store_first(self, to: *mut f64, count: usize) { _mm512_mask_storeu_pd(to, first(count) as u8, self) }
        fn interleave(self, other: Self) -> [Self; 2] {
            let low = _mm512_setr_epi64(0, 8, 1, 9, 2, 10, 3, 11);
            let high = _mm512_add_epi64(low, _mm512_set1_epi64(4));
            [_mm512_permutex2var_pd(self, low, other), _mm512_permutex2var_pd(self, high, other)]
        }
    }
}

impl Load<f64> for __m512d {
    intrinsics! {
        fn load(from: *const f64) -> Self { _mm512_loadu_pd(from) }
        fn load_first(from: *const f64, count: usize) -> Self { _mm512_maskz_loadu_pd(first(count) as u8, from) }
    }
}

/// The lanes only move through the vectors of `f32`, so every bit pattern survives.
impl Vector for __m512i {
    type Scalar = i32;

    intrinsics! {
        fn splat(value: i32) -> Self { _mm512_set1_epi32(value) }
        fn add(self, other: Self) -> Self { _mm512_add_epi32(self, other) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { _mm512_add_epi32(_mm512_mullo_epi32(self, factor), addend) }
        fn store_first(self, to: *mut i32, count: usize) { cast::<_, __m512>(self).store_first(to.cast(), count) }
        fn interleave(self, other: Self) -> [Self; 2] { cast(cast::<_, __m512>(self).interleave(cast(other))) }
        fn transpose(square: &mut [Self; MAX_LANES]) { __m512::transpose(cast_mut(square)) }
    }
}

impl Load<i32> for __m512i {
    intrinsics! {
        fn load(from: *const i32) -> Self { from.cast::<Self>().read_unaligned() }
        fn load_first(from: *const i32, count: usize) -> Self { cast(__m512::load_first(from.cast::<f32>(), count)) }
    }
}

impl<E: Byte> Load<E> for __m512i {
    intrinsics! {
        fn load(from: *const E) -> Self { Self::load_first(from, 16) }
        fn load_first(from: *const E, count: usize) -> Self {
            let bytes = _mm_maskz_loadu_epi8(first(count), from.cast());
            match (E::BITS, E::IS_SIGNED) {
                (8, true) => _mm512_cvtepi8_epi32(bytes),
                (8, false) => _mm512_cvtepu8_epi32(bytes),
                (_, true) => _mm512_srai_epi32::<28>(_mm512_slli_epi32::<28>(_mm512_cvtepu8_epi32(bytes))),
                (_, false) => _mm512_and_si512(_mm512_cvtepu8_epi32(bytes), _mm512_set1_epi32(0xf)),
            }
        }
    }
}
