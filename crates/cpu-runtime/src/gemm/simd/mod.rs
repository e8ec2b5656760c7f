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

use bytemuck::{Pod, Zeroable};
use hlo_ir::ElementType;

use super::matrix_vector::MatrixVector;
use super::pack::Pack;
use super::pairs::PairKernels;
use super::tile::{MAX_TILE_ROWS, TileRow};
use super::winograd::Transforms;

pub(super) const MAX_LANES: usize = 16;

/// A vector of floats, or of integers whose arithmetic wraps. Its functions need the CPU to have its instruction set,
/// and pointers to be valid for the lanes that they touch, though aligned only for one element.
pub(super) trait Vector: Load<Self::Scalar> {
    type Scalar: Pod;
    const LANES: usize = size_of::<Self>() / size_of::<Self::Scalar>();
    /// Whether the kernels are worth the size of unrolled loops and special cases.
    const IS_UNROLLED: bool = true;

    unsafe fn splat(value: Self::Scalar) -> Self;
    unsafe fn add(self, other: Self) -> Self;
    /// `self * factor + addend`.
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// Alternates the lanes of the two vectors: `abcd` and `wxyz` give `awbx` and `cydz`.
    unsafe fn interleave(self, other: Self) -> [Self; 2];

    /// Transposes the square matrix that the first `LANES` vectors of `square` form.
    #[inline(always)]
    unsafe fn transpose(square: &mut [Self; MAX_LANES]) {
        // A perfect shuffle rotates the bits of each element's position by one. After log2(LANES) shuffles, the bits of
        // the row and those of the lane have changed places.
        macro_rules! shuffle_if_lanes_reach {
            ($($lanes:literal),*) => {$(
                if Self::LANES >= $lanes {
                    let before = *square;
                    for pair in 0..Self::LANES / 2 {
                        let (low, high) = (before[pair], before[pair + Self::LANES / 2]);
                        // SAFETY: the caller vouches for the instruction set.
                        [square[2 * pair], square[2 * pair + 1]] = unsafe { low.interleave(high) };
                    }
                }
            )*};
        }
        shuffle_if_lanes_reach!(2, 4, 8, 16);
    }

    #[inline(always)]
    unsafe fn zero() -> Self {
        // SAFETY: the caller vouches for the instruction set.
        unsafe { Self::splat(Zeroable::zeroed()) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut Self::Scalar) {
        // SAFETY: the caller vouches for the pointer.
        unsafe { to.cast::<Self>().write_unaligned(self) }
    }

    /// Stores the first `count` lanes, where `count` is at most the number of lanes.
    #[inline(always)]
    unsafe fn store_first(self, to: *mut Self::Scalar, count: usize) {
        // SAFETY: the caller vouches for the pointer, and a vector is an array of its lanes.
        unsafe { to.copy_from_nonoverlapping((&raw const self).cast(), count) }
    }
}

/// A vector that can be loaded from elements of type `E` without rounding. Its safety conditions are those of
/// [`Vector`].
pub(super) trait Load<E: Pod>: Copy {
    unsafe fn load(from: *const E) -> Self;

    /// Loads the first `count` lanes, where `count` is at most the number of lanes. The other lanes are zero.
    #[inline(always)]
    unsafe fn load_first(from: *const E, count: usize) -> Self {
        /// Inlined at every use, this would be most of the code of the kernels that read narrow types.
        #[inline(never)]
        unsafe fn padded<E: Pod>(from: *const E, count: usize) -> [E; MAX_LANES] {
            let mut elements = [E::zeroed(); MAX_LANES];
            // SAFETY: the caller vouches for the pointer, and the array holds any vector.
            unsafe { from.copy_to_nonoverlapping(elements.as_mut_ptr(), count) };
            elements
        }
        // SAFETY: the caller's promises are the same.
        unsafe { Self::load(padded(from, count).as_ptr()) }
    }
}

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

/// Prefetches the cache line at `address`, which need not be valid.
#[inline(always)]
pub(super) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags));
    }
}

/// The kernels that read an operand of one type.
#[derive(Clone, Copy)]
pub(super) struct OperandKernels {
    pub(super) pack: unsafe fn(&Pack<'_>),
    pub(super) sum_scaled_rows: unsafe fn(&MatrixVector),
    pub(super) dot_columns: unsafe fn(&MatrixVector),
}

pub(super) type TileFn = unsafe fn(&TileRow<'_>);

/// The kernels of one instruction set for one type of output.
pub(super) struct Kernels {
    pub(super) lanes: usize,
    /// The width of the largest tile whose sums fit in registers.
    pub(super) tile_vectors: usize,
    /// The microkernels, indexed by `[rows - 1][vectors - 1]`.
    pub(super) tiles: [&'static [TileFn]; MAX_TILE_ROWS],
    /// The kernels for each type of operand. The first entry is for the type of the output.
    pub(super) readers: &'static [(ElementType, OperandKernels)],
    /// Only the kernels for `f32` have these.
    pub(super) transforms: Option<Transforms>,
}

/// The kernels for `f32`, `f64` and `s32` outputs.
type KernelSet = [Kernels; 3];

/// Compiles the kernels for a vector type, with the attribute that enables its instructions. The first form is for
/// vectors of `f32`, which read the same types on every instruction set.
macro_rules! kernels {
    (#[$enable:meta] f32: $vector:ty, tile_vectors: $widths:tt) => {{
        use half::{bf16, f16};

        use crate::gemm::simd::bytes::{Int4, Uint4};
        use crate::gemm::winograd::{Transform, Transforms, transforms};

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
        use crate::gemm::simd::{Kernels, Vector, kernels};
        use crate::gemm::tile;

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
                    use crate::gemm::{pack, simd::OperandKernels};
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
    (@reader #[$enable:meta] $function:expr, $argument:ty) => {{
        #[$enable]
        unsafe fn enabled(argument: &$argument) {
            // SAFETY: the caller's promises are the same.
            unsafe { $function(argument) }
        }
        enabled
    }};
}

use {intrinsics, kernels};

/// The kernels of an instruction set that this CPU has.
#[derive(Clone, Copy)]
pub(crate) struct InstructionSet {
    fastest: &'static KernelSet,
    /// Kernels whose multiply-adds round once, even if the CPU has to emulate that slowly.
    fused: &'static KernelSet,
}

impl Kernels {
    /// The kernels for pairs of these operands whose panels are laid out like these kernels', if this CPU has any.
    #[cfg(target_arch = "x86_64")]
    pub(super) fn pairs(&self, operands: [ElementType; 2]) -> Option<&'static PairKernels> {
        use ElementType::{BF16, S8, S32, U8};
        let candidates = match (operands, self.readers[0].0) {
            ([BF16, BF16], _) => [bf16_pairs::detect(), None],
            ([S8 | U8, S8 | U8], S32) => integer_pairs::detect(),
            _ => return None,
        };
        let suits =
            |pairs: &&PairKernels| (pairs.fast.lanes, pairs.fast.tile_vectors) == (self.lanes, self.tile_vectors);
        candidates.into_iter().flatten().find(suits)
    }

    #[cfg(not(target_arch = "x86_64"))]
    pub(super) fn pairs(&self, _: [ElementType; 2]) -> Option<&'static PairKernels> {
        None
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
