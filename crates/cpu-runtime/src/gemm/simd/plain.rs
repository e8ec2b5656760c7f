//! Arrays of 16 bytes in plain Rust, which the compiler turns into SSE2 or whatever else the baseline has.

use std::array;
use std::ops::{Add, Mul};

use bytemuck::Pod;

use super::{KernelSet, intrinsics, kernels};
use crate::gemm::kernels::Kernels;
use crate::gemm::vector::{Load, Vector};

pub(super) static UNFUSED: KernelSet = [
    kernels!(#[inline(never)] f32: Plain<f32, 4, false>, tile_vectors: [1, 2]),
    kernels!(#[inline(never)] Plain<f64, 2, false>, tile_vectors: [1, 2], reads: [F64: f64]),
    INTEGERS,
];

pub(super) static FUSED: KernelSet = [
    kernels!(#[inline(never)] f32: Plain<f32, 4, true>, tile_vectors: [1]),
    kernels!(#[inline(never)] Plain<f64, 2, true>, tile_vectors: [1], reads: [F64: f64]),
    INTEGERS,
];

const INTEGERS: Kernels =
    kernels!(#[inline(never)] Plain<i32, 4, false>, tile_vectors: [1], reads: [S32: i32, S8: i8, U8: u8]);

#[derive(Clone, Copy)]
#[repr(C, align(16))]
struct Plain<T, const LANES: usize, const IS_FUSED: bool>([T; LANES]);

trait Lane: Pod {
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn fused<const LANES: usize>(a: [Self; LANES], b: [Self; LANES], c: [Self; LANES]) -> [Self; LANES];
}

macro_rules! lanes {
    ($($type:ty: $plus:expr, $times:expr, $fused:expr;)*) => {$(
        impl Lane for $type {
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                $times(self, other)
            }

            #[inline(never)]
            fn fused<const LANES: usize>(a: [Self; LANES], b: [Self; LANES], c: [Self; LANES]) -> [Self; LANES] {
                array::from_fn(|lane| $fused(a[lane], b[lane], c[lane]))
            }
        }
    )*};
}

lanes! {
    f32: Add::add, Mul::mul, crate::fma::fmaf;
    f64: Add::add, Mul::mul, libm::fma;
    i32: i32::wrapping_add, i32::wrapping_mul, |a: i32, b, c| a.times(b).plus(c);
}

impl<T: Lane, const LANES: usize, const IS_FUSED: bool> Vector for Plain<T, LANES, IS_FUSED> {
    type Scalar = T;
    const IS_UNROLLED: bool = false;

    intrinsics! {
        fn splat(value: T) -> Self { Self([value; LANES]) }
        fn add(self, other: Self) -> Self { Self(array::from_fn(|lane| self.0[lane].plus(other.0[lane]))) }
        fn mul_add(self, factor: Self, addend: Self) -> Self {
            if IS_FUSED {
                Self(T::fused(self.0, factor.0, addend.0))
            } else {
                Self(array::from_fn(|lane| self.0[lane].times(factor.0[lane]).plus(addend.0[lane])))
            }
        }
        fn interleave(self, other: Self) -> [Self; 2] {
            let half = |first: usize| Self(array::from_fn(|lane| [self, other][lane % 2].0[first + lane / 2]));
            [half(0), half(LANES / 2)]
        }
    }
}

impl<E: Pod, T: From<E> + Copy, const LANES: usize, const IS_FUSED: bool> Load<E> for Plain<T, LANES, IS_FUSED> {
    intrinsics! {
        fn load(from: *const E) -> Self {
            // These kernels are a last resort, so small code matters more than the speed of their rarer types.
            if size_of::<E>() < size_of::<T>() && (IS_FUSED || size_of::<E>() == 1) {
                return Self(widened(from, LANES));
            }
            Self(from.cast::<[E; LANES]>().read().map(T::from))
        }
        fn load_first(from: *const E, count: usize) -> Self { Self(widened(from, count)) }
    }
}

/// # Safety
/// `from` has `count` elements.
#[inline(never)]
unsafe fn widened<E: Pod, T: From<E>, const LANES: usize>(from: *const E, count: usize) -> [T; LANES] {
    // SAFETY: the caller vouches for the pointer.
    array::from_fn(|lane| T::from(if lane < count { unsafe { from.add(lane).read() } } else { E::zeroed() }))
}
