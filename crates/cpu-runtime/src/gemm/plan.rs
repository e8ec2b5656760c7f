//! Chooses, at load time, the method of a contraction and its order of summation.
//!
//! The order depends on sizes, strides and types alone. The depth is split into segments, and each segment into blocks.
//! A block is summed from zero, the blocks of a segment are added in order, and then the segments are. For example, a
//! 64 by 64 output is too small to share among threads, so a depth of 2,048 is split into 2 segments of 1,024 that two
//! threads can sum. Each segment has blocks of 352, 352 and 320.

use std::num::Wrapping;
use std::ops::Range;
use std::{mem, slice};

use hlo_ir::ElementType;
use runtime_core::{Invalid, checked_product, invalid, require};

use super::borders::Borders;
use super::kernels::{Kernels, OperandKernels};
use super::loop_nest::LoopNest;
use super::simd::InstructionSet;
use super::vector::MAX_LANES;
use crate::program::{Axis, Contraction};

/// The longest chain of additions. A greater depth is summed in blocks, which limits the rounding error.
pub(super) const MAX_BLOCK_DEPTH: usize = 384;

/// The greatest depth of a block for [`Method::DotColumns`], which spreads a block over at least 8 chains of additions.
pub(super) const MAX_DOT_DEPTH: usize = 8 * MAX_BLOCK_DEPTH;

/// The greatest number of columns in a task that multiplies a vector. Their sums fit in the first-level cache.
pub(super) const MAX_VECTOR_COLUMNS: usize = 4096;

/// Tasks start at multiples of this column, so that none splits a stored panel.
pub(super) const MAX_STORED_PANEL_COLUMNS: usize = 64;

/// The number of lines of [interleaved](GemmPlan::interleaved_batches) matrices that a task reads.
pub(super) const INTERLEAVED_LINES: usize = 64;

/// [`Method::DotColumns`] needs this depth. Shorter dot products spend most of their time adding lanes together.
const MIN_DOT_DEPTH: usize = 8;

/// Below this depth, transposing the output costs more than swapping the operands can save.
const MIN_TRANSPOSED_DEPTH: usize = 24;

/// Blocks start at multiples of this depth, so that a vector loaded along the depth never straddles two blocks.
const DEPTH_UNIT: usize = 16;

/// An output that yields fewer tasks than this is too small to share among threads, so the depth is split as well.
const MIN_OUTPUT_PIECES: usize = 8;
const MAX_SEGMENTS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Method {
    /// The general product, in [`tiled`](super::tiled).
    Tiles,
    /// A vector times a matrix whose rows are contiguous. Each row is scaled and added to the output.
    SumScaledRows,
    /// A vector times a matrix whose columns are contiguous. Each output is one dot product.
    DotColumns,
}

/// Where the elements of one operand lie in memory.
pub(super) struct Operand {
    pub(super) batch: LoopNest,
    /// The rows of the left operand, or the columns of the right operand.
    pub(super) outer: LoopNest,
    pub(super) depth: LoopNest,
    pub(super) element_type: ElementType,
    pub(super) element_bytes: usize,
    /// One more than the index of the last element that can be read.
    pub(super) extent: usize,
    pub(super) readers: OperandKernels,
}

impl Operand {
    fn new(
        [batch, outer, depth, starts]: [&[Axis]; 4],
        stride: fn(&Axis) -> usize,
        element_type: ElementType,
        kernels: &Kernels,
    ) -> Result<Self, Invalid> {
        let readers = kernels.reader(element_type);
        let readers = readers.ok_or_else(|| invalid!("an operand of {element_type} does not suit its output"))?;
        let mut extent = 1usize;
        for axis in batch.iter().chain(outer).chain(depth).chain(starts) {
            extent = extent.saturating_add(checked_product([axis.size - 1, stride(axis)])?);
        }
        let element_bytes = element_type.size_bytes();
        checked_product([extent, element_bytes])?;
        let loops = |axes: &[Axis]| LoopNest::new(axes.iter().map(|axis| (axis.size, stride(axis))), element_bytes);
        let [batch, outer, depth] = [batch, outer, depth].map(loops);
        Ok(Self { batch, outer, depth, element_type, element_bytes, extent, readers })
    }

    /// Whether consecutive positions of `loops`, one of this operand's indices, are adjacent in memory.
    pub(super) fn is_contiguous(&self, loops: &LoopNest) -> bool {
        loops.step() == self.element_bytes
    }

    /// Whether each batch is a plain matrix with two strides, unlike the windows of a convolution.
    pub(super) fn is_matrix(&self) -> bool {
        self.outer.is_one_run() && self.depth.is_one_run()
    }

    /// If the operand is stored as several [panels](super::panels), as packed weights are, returns their width.
    pub(super) fn stored_panel_columns(&self) -> Option<usize> {
        let columns = self.outer.run_length();
        let has_lines = self.is_contiguous(&self.outer) && self.depth.step() == columns * self.element_bytes;
        let is_whole_vectors = columns.is_power_of_two() && (MAX_LANES..=MAX_STORED_PANEL_COLUMNS).contains(&columns);
        (has_lines && is_whole_vectors && self.depth.is_one_run() && !self.outer.is_one_run()).then_some(columns)
    }
}

/// Cuts `depth` into blocks of nearly equal depth, at most `max_block_depth`, and returns the depth of a whole one.
fn cut_depth(depth: usize, max_block_depth: usize) -> usize {
    depth.div_ceil(depth.div_ceil(max_block_depth)).next_multiple_of(DEPTH_UNIT)
}

/// The depth of a block of tiles, in a segment of this depth.
pub(super) fn block_depth(depth: usize) -> usize {
    cut_depth(depth, MAX_BLOCK_DEPTH)
}

/// Whether to compute `A * B` as the transpose of `Bᵀ * Aᵀ`.
///
/// The microkernel treats its operands differently: vectors run along the columns, and only the right operand must be
/// packed. So swapping pays if there are too few columns to fill a vector, or if the right operand is much more
/// expensive to pack than the left.
fn transposing_pays(lhs: &Operand, rhs: &Operand, [rows, columns, depth]: [usize; 3]) -> bool {
    let fills_vectors_better = columns < MAX_LANES && rows >= 2 * MAX_LANES && lhs.is_contiguous(&lhs.outer);
    let rhs_is_a_large_transpose =
        rhs.is_contiguous(&rhs.depth) && rows >= MAX_LANES / 2 && columns >= 4 * rows && depth >= 3 * rows;
    let rhs_is_a_window = lhs.is_matrix() && !rhs.depth.is_one_run() && rows >= MAX_LANES && columns >= 2 * MAX_LANES;
    depth >= MIN_TRANSPOSED_DEPTH && (fills_vectors_better || rhs_is_a_large_transpose || rhs_is_a_window)
}

/// The sizes, the method and the order of summation of one contraction.
pub(super) struct GemmPlan {
    pub(super) kernels: &'static Kernels,
    pub(super) method: Method,
    /// Whether the operands have been swapped. The fields below describe the product after the swap, whose rows are the
    /// columns of the real output.
    pub(super) is_transposed: bool,
    /// If vectors multiply matrices whose lines alternate in memory, as the heads of an attention's cache do, the number of
    /// consecutive batches that alternate. Otherwise 1. A thread takes a few lines through all of those batches before it
    /// goes on, and so reads memory in order.
    pub(super) interleaved_batches: usize,
    pub(super) lhs: Operand,
    pub(super) rhs: Operand,
    /// Present if the left operand is padded. Its offsets then count from the corner of the padding.
    pub(super) borders: Option<Borders>,
    /// The size of one element of the output.
    pub(super) element_bytes: usize,
    pub(super) batches: usize,
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) depth: usize,
    /// The number of parts of the depth that are summed separately, each block by block, and then added in order.
    pub(super) segments: usize,
    segment_depth: usize,
    pub(super) block_depth: usize,
}

impl GemmPlan {
    pub(super) fn new(contraction: &Contraction, instruction_set: InstructionSet) -> Result<Self, Invalid> {
        let Contraction { batch, rows, columns, depth, output_type, .. } = contraction;
        let kernels = instruction_set.kernels(*output_type, contraction.portable);
        let kernels = kernels.ok_or_else(|| invalid!("there is no contraction to {output_type}"))?;
        let starts = &contraction.starts.iter().map(|start| start.axis).collect::<Vec<_>>();
        require!(
            [batch, rows, columns, depth, starts].into_iter().flatten().all(|axis| axis.size > 0),
            "an axis is empty"
        );
        require!(rows.iter().all(|axis| axis.rhs_stride == 0), "a row axis moves in the right operand");
        require!(columns.iter().all(|axis| axis.lhs_stride == 0), "a column axis moves in the left operand");
        let size = |axes: &[Axis]| checked_product(axes.iter().map(|axis| axis.size));
        let sizes = (size(batch)?, size(rows)?, size(columns)?, size(depth)?);
        let mut lhs =
            Operand::new([batch, rows, depth, starts], |axis| axis.lhs_stride, contraction.lhs_type, kernels)?;
        let mut rhs =
            Operand::new([batch, columns, depth, starts], |axis| axis.rhs_stride, contraction.rhs_type, kernels)?;
        let (batches, mut rows, mut columns, depth) = sizes;
        checked_product([batches, rows, columns])?;

        // Only the tiles' left operand can be padded.
        let borders = Borders::new(contraction, lhs.extent)?;
        lhs.extent = borders.as_ref().map_or(lhs.extent, |borders| borders.extent);
        let is_transposed =
            borders.is_none() && rows > 1 && (columns == 1 || transposing_pays(&lhs, &rhs, [rows, columns, depth]));
        if is_transposed {
            mem::swap(&mut lhs, &mut rhs);
            mem::swap(&mut rows, &mut columns);
        }
        let is_in_panels = rhs.stored_panel_columns().is_some();
        let is_plain_vector =
            borders.is_none() && rows == 1 && lhs.depth.is_one_run() && (rhs.is_matrix() || is_in_panels);
        let method = if is_plain_vector && rhs.is_contiguous(&rhs.depth) && depth >= MIN_DOT_DEPTH {
            Method::DotColumns
        } else if is_plain_vector && rhs.is_contiguous(&rhs.outer) {
            Method::SumScaledRows
        } else {
            Method::Tiles
        };

        let mut interleaved_batches = 1;
        if method != Method::Tiles && !is_in_panels {
            let (line_bytes, mut count) = (rhs.depth.step().max(rhs.outer.step()), 1);
            for axis in batch.iter().rev() {
                count *= axis.size;
                if rhs.batch.offset(count - 1) >= line_bytes {
                    break;
                }
                interleaved_batches = count;
            }
        }

        // A piece is the smallest part of the output that is worth a task. A segment must be deep enough to be worth a
        // task too.
        let (piece_rows, piece_columns, min_segment_depth, max_block_depth) = match method {
            Method::Tiles => (192, 64, 768, MAX_BLOCK_DEPTH),
            Method::SumScaledRows if is_in_panels => (1, MAX_STORED_PANEL_COLUMNS, 4096, MAX_BLOCK_DEPTH),
            Method::SumScaledRows => (1, 4096, (1usize << 16).div_ceil(columns).max(128), MAX_BLOCK_DEPTH),
            Method::DotColumns => (1, 16, 4 * MAX_DOT_DEPTH, MAX_DOT_DEPTH),
        };
        let pieces = batches * rows.div_ceil(piece_rows) * columns.div_ceil(piece_columns);
        let wanted = match method {
            Method::SumScaledRows if interleaved_batches > 1 => MAX_SEGMENTS.min(depth / INTERLEAVED_LINES),
            _ if pieces < MIN_OUTPUT_PIECES => (MAX_SEGMENTS / pieces).min(depth / min_segment_depth),
            _ => 1,
        };
        let segment_depth = depth.div_ceil(1 << wanted.max(1).ilog2()).next_multiple_of(DEPTH_UNIT);
        let block_depth = cut_depth(segment_depth, max_block_depth);
        Ok(Self {
            kernels,
            method,
            is_transposed,
            interleaved_batches,
            lhs,
            rhs,
            borders,
            element_bytes: output_type.size_bytes(),
            batches,
            rows,
            columns,
            depth,
            segments: depth.div_ceil(segment_depth),
            segment_depth,
            block_depth,
        })
    }

    /// Whether tiles are summed in scratch memory and then transposed into the output. A single row needs no such step,
    /// because it has the same layout as its transpose.
    pub(super) fn stages_output(&self) -> bool {
        self.is_transposed && self.rows > 1
    }

    pub(super) fn output_count(&self) -> usize {
        self.batches * self.rows * self.columns
    }

    /// The range of the depth that a segment covers.
    pub(super) fn segment(&self, segment: usize) -> Range<usize> {
        segment * self.segment_depth..self.depth.min((segment + 1) * self.segment_depth)
    }

    /// The range of the depth that the block beginning at `start` covers.
    pub(super) fn depth_block(&self, start: usize, segment_end: usize) -> Range<usize> {
        start..segment_end.min(start + self.block_depth)
    }

    pub(super) fn depth_blocks(&self, segment: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let block = move |start| (start < segment.end).then(|| self.depth_block(start, segment.end));
        std::iter::successors(block(segment.start), move |previous| block(previous.end))
    }

    /// Adds `addends` to `sums`, element by element.
    ///
    /// # Safety
    /// Both arrays hold `count` elements of the output's type, and do not overlap.
    pub(super) unsafe fn add(&self, sums: *mut u8, addends: *const u8, count: usize) {
        unsafe fn add<T: Copy + std::ops::AddAssign>(sums: *mut u8, addends: *const u8, count: usize) {
            // SAFETY: the caller's promises are the same.
            let (sums, addends) = unsafe {
                (slice::from_raw_parts_mut(sums.cast::<T>(), count), slice::from_raw_parts(addends.cast(), count))
            };
            sums.iter_mut().zip(addends).for_each(|(sum, &addend)| *sum += addend);
        }
        let add = match self.kernels.readers[0].0 {
            ElementType::F32 => add::<f32>,
            ElementType::F64 => add::<f64>,
            _ => add::<Wrapping<i32>>,
        };
        // SAFETY: the caller's promises are the same.
        unsafe { add(sums, addends, count) }
    }
}
