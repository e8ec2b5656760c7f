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
use super::tile::{CACHE_LINE_BYTES, MAX_TILE_ROWS, RowTiles, STRIP_BYTES};
use super::tiling::LhsPacking;
use super::words::{Join, MinExponent, WordKernels};
use crate::scratch::{carve, carved_bytes};

/// The height of a group, in tiles. A group of rows is packed together, and passed to the epilogue together.
pub(super) const GROUP_TILES: usize = 8;
const GROUP_ROWS: usize = GROUP_TILES * MAX_TILE_ROWS;

pub(super) struct Rows<'a> {
    plan: &'a GemmPlan,
    packing: LhsPacking,
    packed: *mut u8,
    runs: &'a mut [Run],
    /// The address of each row of the current group, in the operand or in the packed copy.
    pub(super) starts: [*const u8; GROUP_ROWS],
    /// Room for the [gathered](super::borders) windows of one tile.
    gathered: *mut u8,
    /// Rows whose windows are known to be interior.
    interior: Range<usize>,
}

impl<'a> Rows<'a> {
    /// A packed row is padded by a cache line, so that the rows do not all map to a few sets of the cache.
    fn packed_row_bytes(plan: &GemmPlan) -> usize {
        plan.block_depth * plan.element_bytes + CACHE_LINE_BYTES
    }

    fn packed_bytes(plan: &GemmPlan, packing: LhsPacking) -> usize {
        if packing == LhsPacking::InPlace { 0 } else { GROUP_ROWS * Self::packed_row_bytes(plan) }
    }

    fn gathered_bytes(plan: &GemmPlan) -> usize {
        plan.borders.as_ref().map_or(0, |_| MAX_TILE_ROWS * Self::packed_row_bytes(plan))
    }

    pub(super) fn scratch_bytes(plan: &GemmPlan, packing: LhsPacking) -> usize {
        Self::packed_bytes(plan, packing) + Self::gathered_bytes(plan) + carved_bytes(GROUP_ROWS, size_of::<Run>())
    }

    pub(super) fn new(plan: &'a GemmPlan, packing: LhsPacking, scratch: &mut &'a mut [u8]) -> Self {
        let packed = carve::<u8>(scratch, Self::packed_bytes(plan, packing)).as_mut_ptr();
        let gathered = carve::<u8>(scratch, Self::gathered_bytes(plan)).as_mut_ptr();
        let (runs, starts) = (carve(scratch, GROUP_ROWS), [ptr::null(); GROUP_ROWS]);
        Self { plan, packing, packed, runs, starts, gathered, interior: 0..0 }
    }

    /// The end of the leading `rows` that can be read in place.
    #[inline]
    fn interior_end(&mut self, rows: &Range<usize>) -> usize {
        let Some(borders) = &self.plan.borders else { return rows.end };
        if rows.start < self.interior.start || rows.end > self.interior.end {
            self.interior = rows.start..borders.interior_end(rows.start);
        }
        self.interior.end.min(rows.end)
    }

    /// If the current group is read in place, and a window of the tile `rows` overhangs a border, gathers the tile's
    /// windows and returns their addresses. The group begins with the row `first`.
    ///
    /// # Safety
    /// The tile is part of the current group, and `depth` is a block.
    #[inline]
    pub(super) unsafe fn gather_tile(
        &mut self,
        first: usize,
        rows: &Range<usize>,
        depth: &Range<usize>,
    ) -> Option<[*const u8; MAX_TILE_ROWS]> {
        let borders = self.plan.borders.as_ref()?;
        if self.packing != LhsPacking::InPlace || self.interior_end(rows) == rows.end {
            return None;
        }
        let targets: [_; MAX_TILE_ROWS] =
            std::array::from_fn(|row| self.gathered.wrapping_add(row * Self::packed_row_bytes(self.plan)));
        for (row, target) in rows.clone().zip(targets) {
            // SAFETY: the group's addresses are those of its windows, and each target has room for a block.
            unsafe { borders.gather(row, self.starts[row - first], depth, target) };
        }
        Some(targets.map(<*mut u8>::cast_const))
    }

    /// Packs `rows` over the positions `depth`, which lie at `depth_runs`.
    ///
    /// # Safety
    /// As for [`Self::prepare_group`].
    unsafe fn pack(&mut self, source: *const u8, rows: &Range<usize>, depth: &Range<usize>, depth_runs: Runs<'_>) {
        let (lhs, target_stride, mut row) = (&self.plan.lhs, Self::packed_row_bytes(self.plan), rows.start);
        let (whole_window, one_row) = ([Run { offset: 0, count: depth.len() }], [Run { offset: 0, count: 1 }]);
        while row < rows.end {
            let (end, target) =
                (self.interior_end(&(row..rows.end)), self.packed.wrapping_add((row - rows.start) * target_stride));
            // SAFETY: the caller vouches for the bounds, and the scratch has room for a group and for a window.
            unsafe {
                let (source, lanes, lines) = match &self.plan.borders {
                    Some(borders) if end == row => {
                        borders.gather(row, source.wrapping_add(lhs.outer.offset(row)), depth, self.gathered);
                        let lanes = Runs { runs: &whole_window, step: lhs.element_bytes };
                        (self.gathered.cast_const(), lanes, Runs { runs: &one_row, step: target_stride })
                    }
                    _ => (source, depth_runs, lhs.outer.runs(row..end, self.runs)),
                };
                (lhs.readers.pack)(&Pack { source, lanes, lines, target, target_stride, may_pad: true });
            }
            row = end.max(row + 1);
        }
    }

    /// Makes `rows` the current group, and packs them if the tiling says so. `depth_runs` are the offsets of `depth`.
    ///
    /// # Safety
    /// There are no more `rows` than a group has, `depth` is no longer than a block, and both are in bounds.
    pub(super) unsafe fn prepare_group(
        &mut self,
        source: *const u8,
        rows: Range<usize>,
        depth: &Range<usize>,
        depth_runs: Runs<'_>,
    ) {
        let whole_group = [Run { offset: 0, count: rows.len() }];
        let (source, rows) = if self.packing == LhsPacking::InPlace {
            (source, self.plan.lhs.outer.runs(rows, self.runs))
        } else {
            // SAFETY: the caller's promises are the same.
            unsafe { self.pack(source, &rows, depth, depth_runs) };
            (self.packed.cast_const(), Runs { runs: &whole_group, step: Self::packed_row_bytes(self.plan) })
        };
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
