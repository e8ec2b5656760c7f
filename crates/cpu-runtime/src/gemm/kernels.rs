//! The tables through which the rest of the GEMM calls the kernels of an instruction set.

use hlo_ir::ElementType;

use super::matrix_vector::MatrixVector;
use super::pack::Pack;
use super::tile::{MAX_TILE_ROWS, TileRow};
use super::transforms::Transforms;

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

impl Kernels {
    /// The kernels for an operand of this type, if the output's type holds its values.
    pub(super) fn reader(&self, element_type: ElementType) -> Option<OperandKernels> {
        self.readers.iter().find(|readers| readers.0 == element_type).map(|readers| readers.1)
    }
}
