//! The kernels for [pairs](crate::gemm::words) of `bf16`, on AVX-512.
//!
//! The dot-product instruction rounds like two multiply-adds, of which the high halves of the lanes come first.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{intrinsics, kernels};
use crate::gemm::vector::{Load, Vector};
use crate::gemm::words::{Join, MinExponent, WordKernels};

pub(super) fn detect() -> Option<&'static WordKernels> {
    // Only AMD's CPUs have SSE4a, so it serves to detect them. On Intel's, the published timings make the instruction
    // slower than two multiply-adds.
    let detected = is_x86_feature_detected!("avx512bf16") && is_x86_feature_detected!("sse4a");
    (detected && super::avx512::detect().is_some()).then_some(&KERNELS)
}

static KERNELS: WordKernels = WordKernels {
    depth: 2,
    rhs_type: None,
    fast: kernels!(
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512bf16")]
        Pairs<true>, tile_vectors: [1, 2, 3, 4], reads: []
    ),
    for_subnormals: Some(kernels!(
        #[target_feature(enable = "avx512f,avx512bw,avx512vl")]
        Pairs<false>, tile_vectors: [1, 2, 3, 4], reads: []
    )),
    join_lines,
    join_lanes,
};

/// A vector whose lanes are pairs if it is an operand, and `f32` values if it is a sum.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Pairs<const FLUSHES: bool>(__m512);

intrinsics! {
    fn halves(pairs: __m512) -> [__m512; 2] {
        let pairs = _mm512_castps_si512(pairs);
        let (high, low) = (_mm512_and_si512(pairs, _mm512_set1_epi32(!0xffff)), _mm512_slli_epi32::<16>(pairs));
        [_mm512_castsi512_ps(high), _mm512_castsi512_ps(low)]
    }
}

impl<const FLUSHES: bool> Vector for Pairs<FLUSHES> {
    type Scalar = f32;
    const HAS_WORDS: bool = true;

    intrinsics! {
        fn splat(value: f32) -> Self { Self(Vector::splat(value)) }
        fn add(self, other: Self) -> Self { Self(self.0.add(other.0)) }
        fn store_first(self, to: *mut f32, count: usize) { self.0.store_first(to, count) }
        fn interleave(self, other: Self) -> [Self; 2] { self.0.interleave(other.0).map(Self) }
        fn mul_add(self, factor: Self, addend: Self) -> Self {
            if FLUSHES {
                let pairs = transmute::<__m512, __m512bh>;
                return Self(_mm512_dpbf16_ps(addend.0, pairs(self.0), pairs(factor.0)));
            }
            let ([high, low], [high_factor, low_factor]) = (halves(self.0), halves(factor.0));
            Self(low.mul_add(low_factor, high.mul_add(high_factor, addend.0)))
        }
    }
}

impl<const FLUSHES: bool> Load<f32> for Pairs<FLUSHES> {
    intrinsics! {
        fn load(from: *const f32) -> Self { Self(Load::load(from)) }
        fn load_first(from: *const f32, count: usize) -> Self { Self(Load::load_first(from, count)) }
    }
}

/// Finds the smallest nonzero magnitude. It stores each magnitude minus one, so that zero wraps around to the largest.
struct Least(__m512i);

impl Least {
    #[target_feature(enable = "avx512f,avx512bw")]
    fn new() -> Self {
        Self(_mm512_set1_epi16(-1))
    }

    #[target_feature(enable = "avx512f,avx512bw")]
    fn note(&mut self, pairs: __m512i) {
        let magnitudes = _mm512_and_si512(pairs, _mm512_set1_epi16(i16::MAX));
        self.0 = _mm512_min_epu16(self.0, _mm512_sub_epi16(magnitudes, _mm512_set1_epi16(1)));
    }

    fn finish(self) -> MinExponent {
        let least = bytemuck::cast::<_, [u16; 32]>(self.0).into_iter().fold(u16::MAX, u16::min);
        MinExponent::of_magnitude(least.saturating_add(1))
    }
}

const LANES: usize = <__m512 as Vector>::LANES;

#[target_feature(enable = "avx512f,avx512bw,avx512vl")]
unsafe fn join_lines(&Join { source, target, stride, lines, lanes, .. }: &Join) -> MinExponent {
    let mut least = Least::new();
    for line in (0..lines).step_by(2) {
        for offset in (0..lanes.div_ceil(LANES)).map(|vector| vector * size_of::<__m512>()) {
            // SAFETY: the caller vouches for the bounds.
            unsafe {
                let load = |line: usize| _mm512_loadu_si512(source.add(line * stride + offset).cast());
                // An odd depth is padded so that the last product is -0, which changes no sum, not even a sum of -0.
                let second = if line + 1 < lines { load(line + 1) } else { _mm512_set1_epi32(i32::MIN) };
                let pairs = _mm512_or_si512(load(line), _mm512_srli_epi32::<16>(second));
                least.note(pairs);
                _mm512_storeu_si512(target.add(line / 2 * stride + offset).cast(), pairs);
            }
        }
    }
    least.finish()
}

#[target_feature(enable = "avx512f,avx512bw,avx512vl")]
unsafe fn join_lanes(&Join { source, target, stride, lines, lanes, .. }: &Join) -> MinExponent {
    let high_halves: [u16; 32] = const {
        let (mut indices, mut at) = ([0; 32], 0);
        while at < indices.len() {
            (indices[at], at) = (2 * (at as u16 ^ 1) + 1, at + 1);
        }
        indices
    };
    let mut least = Least::new();
    for line in 0..lines {
        for lane in (0..lanes).step_by(2 * LANES) {
            // SAFETY: the caller vouches for the bounds.
            unsafe {
                let load = |lane: usize| {
                    let from = source.wrapping_add(line * stride).cast::<f32>().wrapping_add(lane);
                    _mm512_castps_si512(Load::load_first(from, lanes.saturating_sub(lane).min(LANES)))
                };
                let pairs = _mm512_permutex2var_epi16(load(lane), bytemuck::cast(high_halves), load(lane + LANES));
                least.note(pairs);
                _mm512_storeu_si512(target.add(line * stride + lane * size_of::<u16>()).cast(), pairs);
            }
        }
    }
    least.finish()
}
