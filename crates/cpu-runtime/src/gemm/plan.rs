//! What is decided at load. The order of summation is fixed here, from sizes, strides and types alone.

use std::ops::Range;
use std::{mem, slice};

use hlo_ir::ElementType;

use super::simd::{InstructionSet, Kernels, MAX_LANES, Readers};
use super::walk::Walk;
use crate::error::{Invalid, checked_product, invalid, require};
use crate::program::{Axis, Contraction};

/// The longest chain of additions. Longer depths are summed in blocks.
pub(super) const MAX_BLOCK_DEPTH: usize = 384;

/// The blocks of [`Method::DotColumns`], which has at least 8 chains.
pub(super) const MAX_DOT_DEPTH: usize = 8 * MAX_BLOCK_DEPTH;

/// Shorter dot products spend their time adding lanes together.
const MIN_DOT_DEPTH: usize = 8;

/// With less depth, transposing the output costs more than it can save.
const MIN_TRANSPOSED_DEPTH: usize = 24;

/// Blocks start at multiples of this, which keeps vectors along the depth whole.
const DEPTH_UNIT: usize = 16;

/// An output with fewer pieces than this is too small to share among threads, so the depth is split as well.
const MIN_OUTPUT_PIECES: usize = 8;
const MAX_SEGMENTS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Method {
    Tiles,
    /// One row, and a matrix with contiguous columns.
    SumScaledRows,
    /// One row, and a matrix with contiguous depth.
    DotColumns,
}

pub(super) struct Operand {
    pub(super) batch: Walk,
    /// The rows or the columns.
    pub(super) outer: Walk,
    pub(super) depth: Walk,
    pub(super) element_type: ElementType,
    pub(super) element_bytes: usize,
    /// One more than the index of the last element that can be read.
    pub(super) extent: usize,
    pub(super) readers: Readers,
}

impl Operand {
    fn new(
        [batch, outer, depth, starts]: [&[Axis]; 4],
        stride: fn(&Axis) -> usize,
        element_type: ElementType,
        kernels: &Kernels,
    ) -> Result<Self, Invalid> {
        let readers = kernels.readers.iter().find(|readers| readers.0 == element_type);
        let readers = readers.ok_or_else(|| invalid!("an operand of {element_type} does not suit its output"))?.1;
        let mut extent = 1usize;
        for axis in batch.iter().chain(outer).chain(depth).chain(starts) {
            extent = extent.saturating_add(checked_product([axis.size - 1, stride(axis)])?);
        }
        let element_bytes = element_type.size_bytes();
        checked_product([extent, element_bytes])?;
        let walk = |axes: &[Axis]| Walk::new(axes.iter().map(|axis| (axis.size, stride(axis))), element_bytes);
        let [batch, outer, depth] = [batch, outer, depth].map(walk);
        Ok(Self { batch, outer, depth, element_type, element_bytes, extent, readers })
    }

    pub(super) fn is_contiguous(&self, walk: &Walk) -> bool {
        walk.step() == self.element_bytes
    }

    /// Whether two strides describe a batch.
    pub(super) fn is_matrix(&self) -> bool {
        self.outer.is_one_run() && self.depth.is_one_run()
    }
}

/// The left operand is read in place and the right is packed, so it can pay to exchange them and transpose the output.
fn transposing_pays(lhs: &Operand, rhs: &Operand, [rows, columns, depth]: [usize; 3]) -> bool {
    let fills_vectors_better = columns < MAX_LANES && rows >= 2 * MAX_LANES && lhs.is_contiguous(&lhs.outer);
    let rhs_is_a_large_transpose =
        rhs.is_contiguous(&rhs.depth) && rows >= MAX_LANES / 2 && columns >= 4 * rows && depth >= 3 * rows;
    let rhs_is_a_window = lhs.is_matrix() && !rhs.depth.is_one_run() && rows >= MAX_LANES && columns >= 2 * MAX_LANES;
    depth >= MIN_TRANSPOSED_DEPTH && (fills_vectors_better || rhs_is_a_large_transpose || rhs_is_a_window)
}

pub(super) struct Plan {
    pub(super) kernels: &'static Kernels,
    pub(super) method: Method,
    /// Whether the operands have changed places, and with them the rows and the columns.
    pub(super) is_transposed: bool,
    pub(super) lhs: Operand,
    pub(super) rhs: Operand,
    /// Of the output.
    pub(super) element_bytes: usize,
    pub(super) batches: usize,
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) depth: usize,
    /// Parts of the depth that are summed apart, each block by block, and then added in order.
    pub(super) segments: usize,
    segment_depth: usize,
    pub(super) block_depth: usize,
}

impl Plan {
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

        let is_transposed = rows > 1 && (columns == 1 || transposing_pays(&lhs, &rhs, [rows, columns, depth]));
        if is_transposed {
            mem::swap(&mut lhs, &mut rhs);
            mem::swap(&mut rows, &mut columns);
        }
        let is_plain_vector = rows == 1 && lhs.depth.is_one_run() && rhs.is_matrix();
        let method = if is_plain_vector && rhs.is_contiguous(&rhs.depth) && depth >= MIN_DOT_DEPTH {
            Method::DotColumns
        } else if is_plain_vector && rhs.is_contiguous(&rhs.outer) {
            Method::SumScaledRows
        } else {
            Method::Tiles
        };

        // The size of a piece of output, and the depth that makes it worth a task of its own.
        let (piece_rows, piece_columns, min_segment_depth, max_block_depth) = match method {
            Method::Tiles => (192, 64, 768, MAX_BLOCK_DEPTH),
            Method::SumScaledRows => (1, 4096, (1usize << 16).div_ceil(columns).max(128), MAX_BLOCK_DEPTH),
            Method::DotColumns => (1, 16, 4 * MAX_DOT_DEPTH, MAX_DOT_DEPTH),
        };
        let pieces = batches * rows.div_ceil(piece_rows) * columns.div_ceil(piece_columns);
        let wanted =
            if pieces < MIN_OUTPUT_PIECES { (MAX_SEGMENTS / pieces).min(depth / min_segment_depth) } else { 1 };
        let segment_depth = depth.div_ceil(1 << wanted.max(1).ilog2()).next_multiple_of(DEPTH_UNIT);
        let block_depth = segment_depth.div_ceil(segment_depth.div_ceil(max_block_depth)).next_multiple_of(DEPTH_UNIT);
        Ok(Self {
            kernels,
            method,
            is_transposed,
            lhs,
            rhs,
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

    /// Whether tiles are summed in scratch memory, to be transposed into the output. One row is its own transpose.
    pub(super) fn stages_output(&self) -> bool {
        self.is_transposed && self.rows > 1
    }

    pub(super) fn output_count(&self) -> usize {
        self.batches * self.rows * self.columns
    }

    pub(super) fn segment(&self, segment: usize) -> Range<usize> {
        segment * self.segment_depth..self.depth.min((segment + 1) * self.segment_depth)
    }

    /// The block of a segment that starts at `start`.
    pub(super) fn depth_block(&self, start: usize, segment_end: usize) -> Range<usize> {
        start..segment_end.min(start + self.block_depth)
    }

    pub(super) fn depth_blocks(&self, segment: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let block = move |start| (start < segment.end).then(|| self.depth_block(start, segment.end));
        std::iter::successors(block(segment.start), move |previous| block(previous.end))
    }

    /// # Safety
    /// Both hold `count` elements of the output's type, and do not overlap.
    pub(super) unsafe fn add(&self, sums: *mut u8, addends: *const u8, count: usize) {
        unsafe fn add<T: Copy + std::ops::AddAssign>(sums: *mut u8, addends: *const u8, count: usize) {
            // SAFETY: the caller's promises are the same.
            let (sums, addends) = unsafe {
                (slice::from_raw_parts_mut(sums.cast::<T>(), count), slice::from_raw_parts(addends.cast(), count))
            };
            sums.iter_mut().zip(addends).for_each(|(sum, &addend)| *sum += addend);
        }
        let add = if self.element_bytes == size_of::<f32>() { add::<f32> } else { add::<f64> };
        // SAFETY: the caller's promises are the same.
        unsafe { add(sums, addends, count) }
    }
}
