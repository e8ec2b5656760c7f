//! NEON: 32 registers of 16 bytes.

use std::arch::aarch64::*;

use half::{bf16, f16};

use super::bytes::Byte;
use super::{KernelSet, intrinsics, kernels};
use crate::gemm::vector::{Load, Vector};

pub(super) static KERNELS: KernelSet = [
    kernels!(#[target_feature(enable = "neon")] f32: float32x4_t, tile_vectors: [1, 2, 3, 4]),
    kernels!(#[target_feature(enable = "neon")] float64x2_t, tile_vectors: [1, 2, 3, 4], reads: [F64: f64]),
    kernels!(#[target_feature(enable = "neon")] int32x4_t, tile_vectors: [1, 2, 3, 4], reads: [S32: i32, S8: i8, U8: u8]),
];

impl Vector for float32x4_t {
    type Scalar = f32;

    intrinsics! {
        fn splat(value: f32) -> Self { vdupq_n_f32(value) }
        fn add(self, other: Self) -> Self { vaddq_f32(self, other) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { vfmaq_f32(addend, self, factor) }
        fn interleave(self, other: Self) -> [Self; 2] { [vzip1q_f32(self, other), vzip2q_f32(self, other)] }
    }
}

impl Load<f32> for float32x4_t {
    intrinsics! {
        fn load(from: *const f32) -> Self { vld1q_f32(from) }
    }
}

impl Load<bf16> for float32x4_t {
    intrinsics! {
        fn load(from: *const bf16) -> Self { vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(from.cast()))) }
    }
}

impl Load<f16> for float32x4_t {
    intrinsics! {
        fn load(from: *const f16) -> Self { vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from.cast()))) }
    }
}

impl<E: Byte> Load<E> for float32x4_t {
    intrinsics! {
        fn load(from: *const E) -> Self { vcvtq_f32_s32(Load::load(from)) }
    }
}

impl Vector for float64x2_t {
    type Scalar = f64;

    intrinsics! {
        fn splat(value: f64) -> Self { vdupq_n_f64(value) }
        fn add(self, other: Self) -> Self { vaddq_f64(self, other) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { vfmaq_f64(addend, self, factor) }
        fn interleave(self, other: Self) -> [Self; 2] { [vzip1q_f64(self, other), vzip2q_f64(self, other)] }
    }
}

impl Load<f64> for float64x2_t {
    intrinsics! {
        fn load(from: *const f64) -> Self { vld1q_f64(from) }
    }
}

impl Vector for int32x4_t {
    type Scalar = i32;

    intrinsics! {
        fn splat(value: i32) -> Self { vdupq_n_s32(value) }
        fn add(self, other: Self) -> Self { vaddq_s32(self, other) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { vmlaq_s32(addend, self, factor) }
        fn interleave(self, other: Self) -> [Self; 2] { [vzip1q_s32(self, other), vzip2q_s32(self, other)] }
    }
}

impl Load<i32> for int32x4_t {
    intrinsics! {
        fn load(from: *const i32) -> Self { vld1q_s32(from) }
    }
}

impl<E: Byte> Load<E> for int32x4_t {
    intrinsics! {
        fn load(from: *const E) -> Self { vld1q_s32(from.cast::<[E; 4]>().read().map(E::value).as_ptr()) }
    }
}
