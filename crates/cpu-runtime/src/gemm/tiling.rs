//! The choices of the general product that affect its speed alone. The constants come from the `gemm` benchmark.

use hlo_ir::ElementType;

use super::pairs::PairKernels;
use super::plan::Plan;
use super::tile::{CACHE_LINE_BYTES, MAX_TILE_ROWS, STRIP_BYTES};

/// With longer steps along the depth, a tile's rows no longer fit in the first-level cache.
const MAX_IN_PLACE_STEP_BYTES: usize = 512;

/// With fewer to use it, a packed copy of the left operand pays only if the operand cannot be read in place.
const MIN_PANELS_FOR_PACKED_LHS: usize = 4;

/// A smaller left operand is assumed to be in cache.
const MIN_STREAMED_LHS_BYTES: usize = 5 << 18;

/// A smaller right operand is assumed to be in cache, although it is often weights, which are not.
const MIN_STREAMED_RHS_BYTES: usize = 128 << 10;

/// With so few tiles to use it, a packed copy of the right operand does not pay.
const MAX_ROWS_FOR_RHS_IN_PLACE: usize = 3 * MAX_TILE_ROWS;

/// With fewer, joining the right operand into pairs costs more than the multiplications that it saves.
const MIN_ROWS_FOR_PAIRS: usize = 8;

/// A packed left operand is packed again for each block, so its blocks are wide.
const PACKED_LHS_BLOCK_BYTES: usize = 4 * STRIP_BYTES;
const MAX_TASK_OUTPUT_BYTES: usize = 256 << 10;

/// The sizes that follow from the caches.
struct Budget {
    /// Two blocks of this width, and the output of a task, share the second-level cache.
    block_bytes: usize,
    /// The same output if the left operand is packed, when longer tasks save packing the right one again.
    max_packed_task_output_bytes: usize,
    /// Longer steps along the depth slow the tiles enough that a packed copy of the left operand pays.
    max_cheap_step_bytes: usize,
}

/// CPUs with AVX-512 have at least 1 MiB of second-level cache for each core.
const LARGE_CACHES: Budget = Budget {
    block_bytes: 2 * STRIP_BYTES,
    max_packed_task_output_bytes: MAX_TASK_OUTPUT_BYTES,
    max_cheap_step_bytes: MAX_IN_PLACE_STEP_BYTES,
};

/// The others often have half as much.
const SMALL_CACHES: Budget = Budget {
    block_bytes: STRIP_BYTES,
    max_packed_task_output_bytes: 4 * MAX_TASK_OUTPUT_BYTES,
    max_cheap_step_bytes: 128,
};

/// How the left operand reaches the tiles. A packed copy has its depth contiguous.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LhsSupply {
    InPlace,
    /// Packed from a narrower type.
    Converted,
    /// Packed from an operand whose depth is not contiguous.
    Transposed,
}

/// How the right operand reaches the tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RhsSupply {
    /// Only a last panel that is not whole vectors is packed.
    InPlace,
    /// Each block is packed just before its tiles run.
    Packed,
    /// The tiles of a block copy the next block.
    CopiedAhead,
    /// The tiles of a block prefetch the next block, which is packed between them.
    PackedAhead,
}

pub(super) struct Tiling {
    /// The width of a whole tile, a power of two.
    pub(super) panel_columns: usize,
    /// The most columns that a task has.
    pub(super) block_columns: usize,
    /// Narrower tasks would spend too much of their time packing the left operand, unless they have as few rows.
    pub(super) min_task_columns: usize,
    pub(super) max_task_rows: usize,
    pub(super) lhs_supply: LhsSupply,
    /// Tasks that start before this column prefetch the left operand.
    pub(super) lhs_prefetch_columns: usize,
    pub(super) rhs_supply: RhsSupply,
    pub(super) prefetches_rhs: bool,
    /// If there are any, both operands are packed as pairs along the depth.
    pub(super) pairs: Option<&'static PairKernels>,
}

impl Tiling {
    pub(super) fn new(plan: &Plan) -> Self {
        let (lhs, rhs, element_bytes) = (&plan.lhs, &plan.rhs, plan.element_bytes);
        let budget = if plan.kernels.lanes * element_bytes == CACHE_LINE_BYTES { LARGE_CACHES } else { SMALL_CACHES };
        let panel_columns = plan.kernels.lanes * plan.kernels.tile_vectors;
        let is_wide = plan.columns >= MIN_PANELS_FOR_PACKED_LHS * panel_columns;
        let max_step_bytes = if is_wide { budget.max_cheap_step_bytes } else { MAX_IN_PLACE_STEP_BYTES };
        let lhs_supply = if lhs.element_bytes == element_bytes && lhs.depth.step() <= max_step_bytes {
            LhsSupply::InPlace
        } else if lhs.is_contiguous(&lhs.depth) {
            LhsSupply::Converted
        } else {
            LhsSupply::Transposed
        };
        let lhs_has_strips = match lhs_supply {
            LhsSupply::Transposed => lhs.is_contiguous(&lhs.outer),
            _ => lhs.is_contiguous(&lhs.depth) && lhs.depth.is_one_run(),
        };
        let lhs_prefetch_columns = if !lhs_has_strips || lhs.extent * lhs.element_bytes < MIN_STREAMED_LHS_BYTES {
            0
        } else if lhs_supply == LhsSupply::InPlace {
            // Only the first block of columns finds it in memory, and prefetching for the others costs up to 6%.
            1
        } else {
            plan.columns
        };

        let is_addressable = rhs.is_matrix() && rhs.element_bytes == element_bytes && rhs.is_contiguous(&rhs.outer);
        let is_streamed = rhs.extent * rhs.element_bytes >= MIN_STREAMED_RHS_BYTES;
        let is_like_a_panel = rhs.depth.step() <= STRIP_BYTES && rhs.depth.step().is_multiple_of(CACHE_LINE_BYTES);
        let rhs_supply = if is_addressable && (plan.rows <= MAX_ROWS_FOR_RHS_IN_PLACE || is_like_a_panel) {
            RhsSupply::InPlace
        } else if is_addressable && is_streamed {
            RhsSupply::CopiedAhead
        } else if rhs.is_matrix() && is_streamed && (rhs.is_contiguous(&rhs.outer) || rhs.is_contiguous(&rhs.depth)) {
            RhsSupply::PackedAhead
        } else {
            RhsSupply::Packed
        };

        let (min_task_panels, block_bytes, max_task_output_bytes) = match lhs_supply {
            LhsSupply::InPlace => (0, budget.block_bytes, MAX_TASK_OUTPUT_BYTES),
            _ => (MIN_PANELS_FOR_PACKED_LHS, PACKED_LHS_BLOCK_BYTES, budget.max_packed_task_output_bytes),
        };
        let block_columns =
            (block_bytes / element_bytes).min(plan.columns.next_multiple_of(STRIP_BYTES / element_bytes));
        let suits_pairs =
            [lhs.element_type, rhs.element_type] == [ElementType::BF16; 2] && plan.rows >= MIN_ROWS_FOR_PAIRS;
        Self {
            pairs: plan.kernels.pairs().filter(|_| suits_pairs),
            panel_columns,
            block_columns,
            min_task_columns: min_task_panels * panel_columns,
            max_task_rows: max_task_output_bytes / (block_columns * element_bytes),
            lhs_supply,
            lhs_prefetch_columns,
            rhs_supply,
            prefetches_rhs: is_streamed && rhs_supply != RhsSupply::Packed,
        }
    }

    /// The steps that a tile takes through so much depth.
    #[inline]
    pub(super) fn steps(&self, depth: usize) -> usize {
        if self.pairs.is_some() { depth.div_ceil(2) } else { depth }
    }
}
