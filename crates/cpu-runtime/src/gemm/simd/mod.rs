//! Vectors of each instruction set, and the tables of kernels compiled for them.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "x86_64")]
mod bf16_pairs;
mod bytes;
#[cfg(target_arch = "x86_64")]
mod integer_pairs;
#[cfg(target_arch = "aarch64")]
mod neon;
mod plain;
mod quads;

use hlo_ir::ElementType;

use super::kernels::Kernels;
use super::words::WordKernels;

/// Defines methods that are each one expression of intrinsics.
macro_rules! intrinsics {
    ($(fn $name:ident($($parameters:tt)*) $(-> $result:ty)? $body:block)*) => {
        $(
            #[inline(always)]
            #[allow(unused_unsafe)]
            unsafe fn $name($($parameters)*) $(-> $result)? {
                // SAFETY: the caller vouches for the instruction set and for any pointer.
                unsafe { $body }
            }
        )*
    };
}

/// The kernels for `f32`, `f64` and `s32` outputs.
type KernelSet = [Kernels; 3];

/// Compiles the kernels for a vector type, with the attribute that enables its instructions. The first form is for
/// vectors of `f32`, which read the same types on every instruction set.
macro_rules! kernels {
    (#[$enable:meta] f32: $vector:ty, tile_vectors: $widths:tt) => {{
        use half::{bf16, f16};

        use crate::gemm::kernels::Kernels;
        use crate::gemm::simd::bytes::{Int4, Uint4};
        use crate::gemm::transforms::{self, Transform, Transforms};

        Kernels {
            transforms: Some(Transforms {
                input: kernels!(@reader #[$enable] transforms::input::<$vector>, Transform),
                weights: kernels!(@reader #[$enable] transforms::weights::<$vector>, Transform),
                output: kernels!(@reader #[$enable] transforms::output::<$vector>, Transform),
            }),
            ..kernels!(
                #[$enable] $vector, tile_vectors: $widths,
                reads: [F32: f32, BF16: bf16, F16: f16, S8: i8, U8: u8, S4: Int4, U4: Uint4]
            )
        }
    }};
    (#[$enable:meta] $vector:ty, tile_vectors: $widths:tt, reads: [$($name:ident: $element:ty),*]) => {{
        use crate::gemm::kernels::Kernels;
        use crate::gemm::simd::kernels;
        use crate::gemm::tile;
        use crate::gemm::vector::Vector;

        #[$enable]
        unsafe fn multiply<const ROWS: usize, const VECTORS: usize>(tiles: &tile::TileRow<'_>) {
            // SAFETY: the caller's promises are the same.
            unsafe { tile::multiply::<$vector, ROWS, VECTORS, { $widths.len() }>(tiles) }
        }

        Kernels {
            lanes: <$vector>::LANES,
            tile_vectors: $widths.len(),
            tiles: [
                kernels!(@tiles 1, $widths),
                kernels!(@tiles 2, $widths),
                kernels!(@tiles 3, $widths),
                kernels!(@tiles 4, $widths),
                kernels!(@tiles 5, $widths),
                kernels!(@tiles 6, $widths),
            ],
            readers: &[$((
                hlo_ir::ElementType::$name,
                {
                    use crate::gemm::matrix_vector::{self, MatrixVector};
                    use crate::gemm::{pack, kernels::OperandKernels};
                    OperandKernels {
                        pack: kernels!(@reader #[$enable] pack::pack::<$vector, $element>, pack::Pack<'_>),
                        sum_scaled_rows: kernels!(
                            @reader #[$enable] matrix_vector::sum_scaled_rows::<$vector, $element>, MatrixVector
                        ),
                        dot_columns: kernels!(
                            @reader #[$enable] matrix_vector::dot_columns::<$vector, $element>, MatrixVector
                        ),
                    }
                },
            )),*],
            transforms: None,
        }
    }};
    (@tiles $rows:literal, [$($vectors:literal),*]) => { &[$(multiply::<$rows, $vectors>),*] };
    (@join #[$enable:meta] $function:expr) => {{
        #[$enable]
        unsafe fn enabled(join: &Join) -> MinExponent {
            // SAFETY: the caller's promises are the same.
            unsafe { $function(join) };
            MinExponent::NONE
        }
        enabled
    }};
    (@reader #[$enable:meta] $function:expr, $argument:ty) => {{
        #[$enable]
        unsafe fn enabled(argument: &$argument) {
            // SAFETY: the caller's promises are the same.
            unsafe { $function(argument) }
        }
        enabled
    }};
}

/// Defines a vector whose lanes are words of small integers if it is an operand, and `i32` values if it is a sum.
/// `multiply_add` takes the sums, the right operand and the left.
macro_rules! integer_words {
    ($name:ident($integers:ty), has_row_offsets: $has_row_offsets:literal, $multiply_add:expr) => {
        #[derive(Clone, Copy)]
        #[repr(transparent)]
        struct $name($integers);

        impl Vector for $name {
            type Scalar = i32;
            const HAS_WORDS: bool = true;
            const HAS_ROW_OFFSETS: bool = $has_row_offsets;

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
    };
}

use {integer_words, intrinsics, kernels};

/// The kernels of an instruction set that this CPU has.
#[derive(Clone, Copy)]
pub(crate) struct InstructionSet {
    fastest: &'static KernelSet,
    /// Kernels whose multiply-adds round once, even if the CPU has to emulate that slowly.
    fused: &'static KernelSet,
}

impl Kernels {
    /// The fastest kernels for words of these operands whose panels are laid out like these kernels', if this CPU has any.
    pub(super) fn words(&self, operands: [ElementType; 2]) -> Option<&'static WordKernels> {
        use ElementType::{S8, S32, U8};
        let suits =
            |words: &&WordKernels| (words.fast.lanes, words.fast.tile_vectors) == (self.lanes, self.tile_vectors);
        match (operands, self.readers[0].0) {
            ([S8 | U8, S8 | U8], S32) => {
                let candidates = quads::detect(operands[0]);
                #[cfg(target_arch = "x86_64")]
                let candidates = candidates.chain(integer_pairs::detect().into_iter().flatten());
                { candidates }.find(suits)
            }
            #[cfg(target_arch = "x86_64")]
            ([ElementType::BF16, ElementType::BF16], _) => bf16_pairs::detect().filter(suits),
            _ => None,
        }
    }
}

impl InstructionSet {
    /// The instruction sets that this CPU has, from the fastest to the slowest.
    pub(super) fn available() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let with_fma = [avx512::detect(), avx2::detect()];
        #[cfg(target_arch = "aarch64")]
        let with_fma = [Some(&neon::KERNELS)];
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let with_fma = [None];
        let with_fma = with_fma.into_iter().flatten().map(|kernels| Self { fastest: kernels, fused: kernels });
        with_fma.chain([Self { fastest: &plain::UNFUSED, fused: &plain::FUSED }])
    }

    pub(crate) fn best() -> Self {
        Self::available().next().expect("the plain kernels run anywhere")
    }

    pub(super) fn kernels(self, output_type: ElementType, portable: bool) -> Option<&'static Kernels> {
        let [single, double, integer] = if portable { self.fused } else { self.fastest };
        match output_type {
            ElementType::F32 => Some(single),
            ElementType::F64 => Some(double),
            ElementType::S32 => Some(integer),
            _ => None,
        }
    }
}
