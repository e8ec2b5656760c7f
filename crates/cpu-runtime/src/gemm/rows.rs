//! Gives the microkernel the addresses of its rows of the left operand, after packing the rows if they need it.
//!
//! Rows are prepared in groups of up to 48. Unlike panels, packed rows are not interleaved: each is simply contiguous
//! along the depth, so the microkernel reads packed rows and rows in place with the same code.

use std::ops::Range;
use std::ptr;

use super::loop_nest::{Run, Runs};
use super::pack::Pack;
use super::plan::GemmPlan;
use super::prefetch_queue::PrefetchQueue;
use super::tile::{CACHE_LINE_BYTES, MAX_TILE_ROWS, STRIP_BYTES};
use super::tiling::LhsPacking;
use super::words::{Join, MinExponent, WordKernels};
use crate::scratch::{carve, carved_bytes};

/// The height of a group, in tiles. A group of rows is packed together, and passed to the epilogue together.
pub(super) const GROUP_TILES: usize = 8;
const GROUP_ROWS: usize = GROUP_TILES * MAX_TILE_ROWS;

/// A task's rows, split into tiles of nearly equal height: 13 rows become 5, 4 and 4 rather than 6, 6 and 1. A very
/// short tile has too few independent sums to keep the multipliers busy.
#[derive(Clone, Copy)]
pub(super) struct RowTiles {
    pub(super) count: usize,
    first_row: usize,
    /// The height of a short tile. The first `long_tiles` tiles have one row more.
    short_rows: usize,
    long_tiles: usize,
}

impl RowTiles {
    pub(super) fn new(rows: &Range<usize>) -> Self {
        let count = rows.len().div_ceil(MAX_TILE_ROWS);
        Self { count, first_row: rows.start, short_rows: rows.len() / count, long_tiles: rows.len() % count }
    }

    /// The rows of `tiles` tiles, beginning with tile `first`. Tiles past the last have no rows.
    #[inline]
    pub(super) fn rows(self, first: usize, tiles: usize) -> Range<usize> {
        let start = |tile: usize| self.first_row + tile.min(self.count) * self.short_rows + tile.min(self.long_tiles);
        start(first)..start(first + tiles)
    }
}

pub(super) struct Rows<'a> {
    plan: &'a GemmPlan,
    packing: LhsPacking,
    packed: *mut u8,
    runs: &'a mut [Run],
    /// The address of each row of the current group, in the operand or in the packed copy.
    pub(super) starts: [*const u8; GROUP_ROWS],
}

impl<'a> Rows<'a> {
    /// A packed row is padded by a cache line, so that the rows do not all map to a few sets of the cache.
    fn packed_row_bytes(plan: &GemmPlan) -> usize {
        plan.block_depth * plan.element_bytes + CACHE_LINE_BYTES
    }

    fn packed_bytes(plan: &GemmPlan, packing: LhsPacking) -> usize {
        if packing == LhsPacking::InPlace { 0 } else { GROUP_ROWS * Self::packed_row_bytes(plan) }
    }

    pub(super) fn scratch_bytes(plan: &GemmPlan, packing: LhsPacking) -> usize {
        Self::packed_bytes(plan, packing) + carved_bytes(GROUP_ROWS, size_of::<Run>())
    }

    pub(super) fn new(plan: &'a GemmPlan, packing: LhsPacking, scratch: &mut &'a mut [u8]) -> Self {
        let packed = carve::<u8>(scratch, Self::packed_bytes(plan, packing)).as_mut_ptr();
        Self { plan, packing, packed, runs: carve(scratch, GROUP_ROWS), starts: [ptr::null(); GROUP_ROWS] }
    }

    /// Makes `rows` the current group, and packs them if the tiling says so.
    ///
    /// # Safety
    /// There are no more `rows` than a group has, `depth` is no longer than a block, and both are in bounds.
    pub(super) unsafe fn prepare_group(&mut self, mut source: *const u8, rows: Range<usize>, depth: Runs<'_>) {
        let lhs = &self.plan.lhs;
        let whole_group = [Run { offset: 0, count: rows.len() }];
        let mut rows = lhs.outer.runs(rows, self.runs);
        if self.packing != LhsPacking::InPlace {
            let (target, target_stride) = (self.packed, Self::packed_row_bytes(self.plan));
            // SAFETY: the caller vouches for the bounds.
            unsafe {
                (lhs.readers.pack)(&Pack { source, lanes: depth, lines: rows, target, target_stride, may_pad: true })
            };
            (source, rows) = (target, Runs { runs: &whole_group, step: target_stride });
        }
        let mut starts = &mut self.starts[..];
        for run in rows.runs {
            let these;
            (these, starts) = starts.split_at_mut(run.count);
            for (row, start) in these.iter_mut().enumerate() {
                *start = source.wrapping_add(run.offset + row * rows.step);
            }
        }
    }

    /// Converts the packed rows of the current group to [words](super::words), in place.
    ///
    /// # Safety
    /// The group was packed with this number of rows and this depth.
    pub(super) unsafe fn join(&mut self, words: &WordKernels, rows: usize, depth: usize) -> MinExponent {
        let (target, stride) = (self.packed, Self::packed_row_bytes(self.plan));
        let bias = words.bias(self.plan.rhs.element_type);
        // SAFETY: a packed row has room for whole vectors.
        unsafe { (words.join_lanes)(&Join { source: target, target, stride, lines: rows, lanes: depth, bias }) }
    }

    /// Queues the prefetches of later rows that `tile` is to issue.
    ///
    /// Rows that are read in place are fetched one tile ahead, and rows that are packed one group ahead. If packing
    /// transposes, strips run along the rows, so each tile fetches a share of the depth for the whole next group.
    #[inline]
    pub(super) fn prefetch(
        &self,
        source: *const u8,
        tiles: RowTiles,
        tile: usize,
        depth: &Range<usize>,
        prefetches: &mut PrefetchQueue<'_>,
    ) {
        let (lhs, whole_depth) = (&self.plan.lhs, (&self.plan.lhs.depth, depth.clone()));
        let ((along, along_range), (across, across_range)) = match self.packing {
            LhsPacking::InPlace => (whole_depth, (&lhs.outer, tiles.rows(tile + 1, 1))),
            LhsPacking::Converted => (whole_depth, (&lhs.outer, tiles.rows(tile + GROUP_TILES, 1))),
            LhsPacking::Transposed => {
                let index = tile % GROUP_TILES;
                let start = |index: usize| depth.start + depth.len() * index / GROUP_TILES;
                let next_group = tiles.rows(tile - index + GROUP_TILES, GROUP_TILES);
                ((&lhs.outer, next_group), (&lhs.depth, start(index)..start(index + 1)))
            }
        };
        along.for_runs(along_range, |run| {
            for strip in 0..(run.count * lhs.element_bytes).div_ceil(STRIP_BYTES) {
                let start = source.addr() + run.offset + strip * STRIP_BYTES;
                across
                    .for_runs(across_range.clone(), |run| prefetches.add(start + run.offset, across.step(), run.count));
            }
        });
    }
}
