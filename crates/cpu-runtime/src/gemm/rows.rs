//! Brings rows of the left operand to the tiles, a group at a time.

use std::ops::Range;
use std::ptr;

use super::pack::Pack;
use super::pairs::{Join, PairKernels, Smallest};
use super::plan::Plan;
use super::tile::{CACHE_LINE_BYTES, MAX_TILE_ROWS, STRIP_BYTES};
use super::tiling::LhsSupply;
use super::upcoming::Upcoming;
use super::walk::{Run, Runs};
use crate::scratch::{carve, carved_bytes};

/// Rows are located, packed if need be, and handed to the epilogue this many tiles at a time.
pub(super) const GROUP_TILES: usize = 8;
const GROUP_ROWS: usize = GROUP_TILES * MAX_TILE_ROWS;

/// A task's rows, cut into tiles of nearly one height, since a short one cannot keep the multipliers busy.
#[derive(Clone, Copy)]
pub(super) struct RowTiles {
    pub(super) count: usize,
    first_row: usize,
    short_rows: usize,
    long_tiles: usize,
}

impl RowTiles {
    pub(super) fn new(rows: &Range<usize>) -> Self {
        let count = rows.len().div_ceil(MAX_TILE_ROWS);
        Self { count, first_row: rows.start, short_rows: rows.len() / count, long_tiles: rows.len() % count }
    }

    /// The rows of those `tiles` tiles, from `first` on, that exist.
    #[inline]
    pub(super) fn rows(self, first: usize, tiles: usize) -> Range<usize> {
        let start = |tile: usize| self.first_row + tile.min(self.count) * self.short_rows + tile.min(self.long_tiles);
        start(first)..start(first + tiles)
    }
}

pub(super) struct Rows<'a> {
    plan: &'a Plan,
    supply: LhsSupply,
    packed: *mut u8,
    runs: &'a mut [Run],
    /// Of the rows of the current group.
    pub(super) starts: [*const u8; GROUP_ROWS],
}

impl<'a> Rows<'a> {
    /// The extra line keeps the rows from crowding into a few sets of the cache.
    fn packed_row_bytes(plan: &Plan) -> usize {
        plan.block_depth * plan.element_bytes + CACHE_LINE_BYTES
    }

    fn packed_bytes(plan: &Plan, supply: LhsSupply) -> usize {
        if supply == LhsSupply::InPlace { 0 } else { GROUP_ROWS * Self::packed_row_bytes(plan) }
    }

    pub(super) fn scratch_bytes(plan: &Plan, supply: LhsSupply) -> usize {
        Self::packed_bytes(plan, supply) + carved_bytes(GROUP_ROWS, size_of::<Run>())
    }

    pub(super) fn new(plan: &'a Plan, supply: LhsSupply, scratch: &mut &'a mut [u8]) -> Self {
        let packed = carve::<u8>(scratch, Self::packed_bytes(plan, supply)).as_mut_ptr();
        Self { plan, supply, packed, runs: carve(scratch, GROUP_ROWS), starts: [ptr::null(); GROUP_ROWS] }
    }

    /// Makes `rows` the current group. If they are packed, their depth becomes contiguous.
    ///
    /// # Safety
    /// `rows` are at most a group, `depth` is at most a block, and both are in bounds.
    pub(super) unsafe fn locate(&mut self, mut source: *const u8, rows: Range<usize>, depth: Runs<'_>) {
        let lhs = &self.plan.lhs;
        let whole_group = [Run { offset: 0, count: rows.len() }];
        let mut rows = lhs.outer.runs(rows, self.runs);
        if self.supply != LhsSupply::InPlace {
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

    /// Joins the depth of the current group into pairs.
    ///
    /// # Safety
    /// The group was packed with so many rows and so much depth.
    pub(super) unsafe fn join(&mut self, pairs: &PairKernels, rows: usize, depth: usize) -> Smallest {
        let (target, stride) = (self.packed, Self::packed_row_bytes(self.plan));
        // SAFETY: a packed row has room for whole vectors.
        unsafe { (pairs.join_lanes)(&Join { source: target, target, stride, lines: rows, lanes: depth }) }
    }

    /// Asks for the part of later rows that is to arrive while `tile` multiplies.
    #[inline]
    pub(super) fn prefetch(
        &self,
        source: *const u8,
        tiles: RowTiles,
        tile: usize,
        depth: &Range<usize>,
        upcoming: &mut Upcoming<'_>,
    ) {
        let (lhs, whole_depth) = (&self.plan.lhs, (&self.plan.lhs.depth, depth.clone()));
        let ((along, along_range), (across, across_range)) = match self.supply {
            LhsSupply::InPlace => (whole_depth, (&lhs.outer, tiles.rows(tile + 1, 1))),
            LhsSupply::Converted => (whole_depth, (&lhs.outer, tiles.rows(tile + GROUP_TILES, 1))),
            LhsSupply::Transposed => {
                let index = tile % GROUP_TILES;
                let start = |index: usize| depth.start + depth.len() * index / GROUP_TILES;
                let next_group = tiles.rows(tile - index + GROUP_TILES, GROUP_TILES);
                ((&lhs.outer, next_group), (&lhs.depth, start(index)..start(index + 1)))
            }
        };
        along.for_runs(along_range, |run| {
            for strip in 0..(run.count * lhs.element_bytes).div_ceil(STRIP_BYTES) {
                let start = source.addr() + run.offset + strip * STRIP_BYTES;
                across.for_runs(across_range.clone(), |run| upcoming.add(start + run.offset, across.step(), run.count));
            }
        });
    }
}
