//! Decides which operands of the general product are packed and prefetched, and how large a task is.
//!
//! These choices affect speed and never a result. The constants come from the `gemm` benchmark.

use super::plan::{GemmPlan, MAX_BLOCK_DEPTH};
use super::tile::{CACHE_LINE_BYTES, MAX_TILE_ROWS, STRIP_BYTES};
use super::words::WordKernels;

/// The left operand is packed if its stride along the depth is greater than this. Read in place, the rows of one tile
/// would no longer fit in the first-level cache.
const MAX_IN_PLACE_STEP_BYTES: usize = 512;

/// Each panel reuses the packed left operand. With fewer panels than this, the left operand is packed only if it cannot
/// be read in place.
const MIN_PANELS_FOR_PACKED_LHS: usize = 4;

/// A left operand smaller than this is assumed to be in cache, and is not prefetched.
const MIN_STREAMED_LHS_BYTES: usize = 5 << 18;

/// A right operand smaller than this is not prefetched. The limit is lower than the left operand's, because the right
/// operand is often weights, which no recent kernel has brought into the cache.
const MIN_STREAMED_RHS_BYTES: usize = 128 << 10;

/// With at most this many rows, too few tiles reuse a packed right operand to repay the copy.
const MAX_ROWS_FOR_RHS_IN_PLACE: usize = 3 * MAX_TILE_ROWS;

/// With fewer rows than this, packing the right operand as [words](super::words) costs more than it saves.
const MIN_ROWS_FOR_WORDS: usize = 8;

/// The width of a block if the left operand is packed. Each range of columns packs the left operand again, so wider
/// blocks mean fewer copies.
const PACKED_LHS_BLOCK_BYTES: usize = 4 * STRIP_BYTES;
const MAX_WIDENING: usize = 4;
const MAX_TASK_OUTPUT_BYTES: usize = 256 << 10;

/// The sizes that depend on how large the CPU's caches are.
struct CacheBudget {
    /// The width of a block. Two packed blocks and the output of a task must fit in the second-level cache together.
    block_bytes: usize,
    /// The size of a task's output if the left operand is packed. Taller tasks pack the right operand less often.
    max_packed_task_output_bytes: usize,
    /// In a wide product, the left operand is packed if its stride along the depth is greater than this.
    max_cheap_step_bytes: usize,
}

/// CPUs with AVX-512 have at least 1 MiB of second-level cache for each core.
const LARGE_CACHES: CacheBudget = CacheBudget {
    block_bytes: 2 * STRIP_BYTES,
    max_packed_task_output_bytes: MAX_TASK_OUTPUT_BYTES,
    max_cheap_step_bytes: MAX_IN_PLACE_STEP_BYTES,
};

/// Other CPUs often have half as much second-level cache.
const SMALL_CACHES: CacheBudget = CacheBudget {
    block_bytes: STRIP_BYTES,
    max_packed_task_output_bytes: 4 * MAX_TASK_OUTPUT_BYTES,
    max_cheap_step_bytes: 128,
};

/// Whether and why the left operand is packed. A packed row is contiguous along the depth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LhsPacking {
    InPlace,
    /// The operand is contiguous along the depth, but its type is narrower than the output's.
    Converted,
    /// The operand is not contiguous along the depth, and its stride is too long or its type too narrow to read in
    /// place.
    Transposed,
}

/// Whether and when the right operand is packed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RhsPacking {
    /// The microkernel reads the operand itself. Only a last panel that ends in a partial vector is packed.
    InPlace,
    /// Each block is packed just before its tiles run. Only an operand that is stored in panels is prefetched for that.
    Packed,
    /// Packing is a plain copy, so the microkernel copies the next block while it multiplies the current one.
    CopiedAhead,
    /// Packing converts or transposes. The microkernel prefetches the next block, a part of which is packed after each
    /// row of tiles.
    PackedAhead,
}

pub(super) struct Tiling {
    /// The number of columns in a whole panel, and so in a whole tile. It is a power of two.
    pub(super) panel_columns: usize,
    /// The greatest number of columns in a block, and so in a task.
    pub(super) block_columns: usize,
    /// A narrower task would spend too much of its time packing the left operand. A task with fewer rows than this may
    /// still be as narrow as it is tall.
    pub(super) min_task_columns: usize,
    pub(super) max_task_rows: usize,
    pub(super) lhs_packing: LhsPacking,
    /// Tasks that start before this column prefetch the left operand. So 0 turns prefetching off, and 1 limits it to
    /// the first range of columns.
    pub(super) lhs_prefetch_columns: usize,
    pub(super) rhs_packing: RhsPacking,
    pub(super) prefetches_rhs: bool,
    /// The kernels for words, if this product uses them. Both operands are then packed as words.
    pub(super) words: Option<&'static WordKernels>,
}

impl Tiling {
    pub(super) fn new(plan: &GemmPlan) -> Self {
        let (lhs, rhs, element_bytes) = (&plan.lhs, &plan.rhs, plan.element_bytes);
        let budget = if plan.kernels.lanes * element_bytes == CACHE_LINE_BYTES { LARGE_CACHES } else { SMALL_CACHES };
        let panel_columns = plan.kernels.lanes * plan.kernels.tile_vectors;
        let is_wide = plan.columns >= MIN_PANELS_FOR_PACKED_LHS * panel_columns;
        let max_step_bytes = if is_wide { budget.max_cheap_step_bytes } else { MAX_IN_PLACE_STEP_BYTES };
        let lhs_packing = if lhs.element_bytes == element_bytes && lhs.depth.step() <= max_step_bytes {
            LhsPacking::InPlace
        } else if lhs.is_contiguous(&lhs.depth) {
            LhsPacking::Converted
        } else {
            LhsPacking::Transposed
        };
        let lhs_has_strips = match lhs_packing {
            LhsPacking::Transposed => lhs.is_contiguous(&lhs.outer),
            _ => lhs.is_contiguous(&lhs.depth) && lhs.depth.is_one_run(),
        };
        // The hardware prefetches an operand that is read in place from its start to its end.
        let is_sequential = lhs_packing == LhsPacking::InPlace
            && plan.depth <= plan.block_depth
            && lhs.outer.step() == plan.depth * element_bytes;
        let lhs_prefetch_columns =
            if is_sequential || !lhs_has_strips || lhs.extent * lhs.element_bytes < MIN_STREAMED_LHS_BYTES {
                0
            } else if lhs_packing == LhsPacking::InPlace {
                // Only the first range of columns has to fetch the left operand from memory. The later ranges find it in
                // cache, and prefetching for them costs up to 6%.
                1
            } else {
                plan.columns
            };

        let is_addressable = rhs.is_matrix() && rhs.element_bytes == element_bytes && rhs.is_contiguous(&rhs.outer);
        let is_streamed = rhs.extent * rhs.element_bytes >= MIN_STREAMED_RHS_BYTES;
        let is_like_a_panel = rhs.depth.step() <= STRIP_BYTES && rhs.depth.step().is_multiple_of(CACHE_LINE_BYTES);
        let is_packed = rhs.element_bytes == element_bytes && rhs.stored_panel_columns() == Some(panel_columns);
        let rhs_packing = if is_packed
            || (is_addressable && (plan.rows <= MAX_ROWS_FOR_RHS_IN_PLACE || is_like_a_panel))
        {
            RhsPacking::InPlace
        } else if is_addressable && is_streamed {
            RhsPacking::CopiedAhead
        } else if rhs.is_matrix() && is_streamed && (rhs.is_contiguous(&rhs.outer) || rhs.is_contiguous(&rhs.depth)) {
            RhsPacking::PackedAhead
        } else {
            RhsPacking::Packed
        };

        // A shallow block can be wider in the same memory. Its tiles are short, so longer rows of them save time.
        let widening = (MAX_BLOCK_DEPTH / plan.block_depth).clamp(1, MAX_WIDENING);
        let (min_task_panels, block_bytes, max_task_output_bytes) = match lhs_packing {
            LhsPacking::InPlace => (0, budget.block_bytes * widening, MAX_TASK_OUTPUT_BYTES),
            _ => (MIN_PANELS_FOR_PACKED_LHS, PACKED_LHS_BLOCK_BYTES, budget.max_packed_task_output_bytes),
        };
        let block_columns =
            (block_bytes / element_bytes).min(plan.columns.next_multiple_of(STRIP_BYTES / element_bytes));
        Self {
            words: plan.kernels.words([lhs.element_type, rhs.element_type]).filter(|_| plan.rows >= MIN_ROWS_FOR_WORDS),
            panel_columns,
            block_columns,
            min_task_columns: min_task_panels * panel_columns,
            max_task_rows: max_task_output_bytes / (block_columns * element_bytes),
            lhs_packing,
            lhs_prefetch_columns,
            rhs_packing,
            prefetches_rhs: is_streamed && (rhs_packing != RhsPacking::Packed || rhs.stored_panel_columns().is_some()),
        }
    }

    /// The number of iterations of the microkernel that cover `depth` positions.
    #[inline]
    pub(super) fn steps(&self, depth: usize) -> usize {
        self.words.map_or(depth, |words| (depth + words.depth - 1) >> words.depth.trailing_zeros())
    }
}
