//! Packs blocks of the right operand into panels. The [parent module](super) shows the packed layout.
//!
//! A large right operand comes from main memory, and packing a block just before its use would leave the multipliers
//! idle during that wait. So each thread has two buffers. While the tiles read the current block from one, the next
//! block is fetched into the other, a part during each row of tiles. Then the buffers are swapped.
//!
//! The unit of fetching is a *strip*: 256 contiguous bytes of the operand. A *band* is all the strips that cover the
//! same columns, or the same depth if the operand is contiguous along the depth. For example, take an `f32` block of
//! depth 384 and 128 columns, in a task of 96 rows. A strip holds 64 columns, so the block is 2 bands of 384 strips
//! each. At 6 rows to a tile, the task has 16 rows of tiles, so each row of tiles fetches 48 strips. If packing is a
//! plain copy, the microkernel copies those strips itself. Otherwise the microkernel prefetches them, and
//! [`Panels::after_tiles`] converts or transposes them while they are in cache.
//!
//! Weights that the compiler has packed are stored in panels already. They are only prefetched, and are read in place if
//! they have the output's type and the microkernel's width.
//!
//! For each block, call [`Panels::begin`]; then [`Panels::plan_lookahead`], the microkernel and [`Panels::after_tiles`]
//! for each row of tiles; and last [`Panels::end`].

use std::mem;
use std::ops::Range;

use smallvec::SmallVec;

use super::loop_nest::Run;
use super::pack::Pack;
use super::plan::GemmPlan;
use super::prefetch_queue::{PanelPrefetches, PrefetchQueue};
use super::tile::{STRIP_BYTES, STRIPS_AHEAD, StripCopies, prefetch_strip};
use super::tiling::{RhsPacking, Tiling};
use super::words::{Join, MinExponent};
use crate::scratch::{carve, carved_bytes};

/// A block that was not prefetched is packed in slices of this depth, each across all panels. That reads memory in
/// whole rows, which is faster than going down one panel at a time.
const COLD_SLICE_DEPTH: usize = 16;

/// For [words](super::words), lines are first packed in 32 bits and then joined. Doing so for this much depth at a time
/// keeps the intermediate copy in the first-level cache.
const UNJOINED_DEPTH: usize = 32;

/// The part of the right operand that is packed as a unit. Its ranges are always in bounds.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Block {
    pub(super) source: *const u8,
    pub(super) depth: Range<usize>,
    pub(super) columns: Range<usize>,
}

/// Neighbouring panels of one width, which one call of the microkernel multiplies. The other fields than the first are
/// as in a [`TileRow`](super::tile::TileRow).
pub(super) struct PanelRun {
    pub(super) column: usize,
    pub(super) panels: usize,
    pub(super) vectors: usize,
    pub(super) last_lanes: usize,
    pub(super) rhs: *const u8,
    pub(super) rhs_step: usize,
    pub(super) panel_stride: usize,
}

/// A buffer for one packed block: panel after panel, each with a line of columns for every position of the depth.
struct PackedBlock {
    start: *mut u8,
    /// The block that the buffer holds, so that a task which needs the same block does not pack it again.
    holds: Option<Block>,
    /// The smallest exponent in the block, if the block is packed as words.
    min_exponent: MinExponent,
}

/// How much of the next block has been fetched.
///
/// A strip is contiguous in memory, so it lies *along* the operand's contiguous index, which is either the columns or
/// the depth. The other index runs *across* the strips. A band is all the strips with the same range along. The block
/// is fetched band by band.
struct Lookahead {
    block: Block,
    /// The range along the strips that the current band and the later bands cover.
    along: Range<usize>,
    across: Range<usize>,
    /// The position, across the strips, of the next strip to fetch in the current band.
    position: usize,
    strips_per_tile_row: usize,
}

/// One thread's two packed blocks, and its progress in filling the next one.
pub(super) struct Panels<'a> {
    plan: &'a GemmPlan,
    tiling: &'a Tiling,
    current: PackedBlock,
    next: PackedBlock,
    /// Scratch for lines that have been packed in 32 bits but not yet joined into words.
    unjoined: *mut u8,
    /// The microkernel reads the current block's columns before this one in place, and the others from the packed copy.
    first_packed_column: usize,
    /// The distance between two panels that are read in place.
    source_panel_stride: usize,
    lookahead: Option<Lookahead>,
    /// This takes the place of `lookahead` if the operand is stored in panels.
    stored_panels: Option<PanelPrefetches>,
    /// The ranges of columns and depth that the running row of tiles prefetches, and that `after_tiles` will pack.
    prefetched: SmallVec<[[Range<usize>; 2]; 8]>,
    lane_runs: &'a mut [Run],
    line_runs: &'a mut [Run],
}

impl<'a> Panels<'a> {
    fn block_bytes(plan: &GemmPlan, tiling: &Tiling) -> usize {
        tiling.steps(plan.block_depth) * tiling.block_columns * plan.element_bytes
    }

    fn unjoined_bytes(plan: &GemmPlan, tiling: &Tiling) -> usize {
        tiling.words.map_or(0, |_| UNJOINED_DEPTH * tiling.panel_columns * plan.element_bytes)
    }

    pub(super) fn scratch_bytes(plan: &GemmPlan, tiling: &Tiling) -> usize {
        let runs = |count| carved_bytes(count, size_of::<Run>());
        2 * Self::block_bytes(plan, tiling)
            + Self::unjoined_bytes(plan, tiling)
            + runs(tiling.panel_columns)
            + runs(plan.block_depth)
    }

    pub(super) fn new(plan: &'a GemmPlan, tiling: &'a Tiling, scratch: &mut &'a mut [u8]) -> Self {
        let mut block = || PackedBlock {
            start: carve::<u8>(scratch, Self::block_bytes(plan, tiling)).as_mut_ptr(),
            holds: None,
            min_exponent: MinExponent::NONE,
        };
        let (current, next) = (block(), block());
        let (lane_runs, line_runs) = (carve(scratch, tiling.panel_columns), carve(scratch, plan.block_depth));
        Self {
            plan,
            tiling,
            current,
            next,
            unjoined: carve::<u8>(scratch, Self::unjoined_bytes(plan, tiling)).as_mut_ptr(),
            first_packed_column: 0,
            source_panel_stride: plan.rhs.outer.offset(tiling.panel_columns),
            lookahead: None,
            stored_panels: None,
            prefetched: SmallVec::new(),
            lane_runs,
            line_runs,
        }
    }

    /// Makes `block` the current block, and packs it unless a buffer already holds it. Also divides the fetching of
    /// `next_block` among `tile_rows` rows of tiles.
    pub(super) fn begin(&mut self, block: &Block, next_block: Option<Block>, tile_rows: usize) {
        let Block { columns, .. } = block;
        self.first_packed_column = match self.tiling.rhs_packing {
            RhsPacking::InPlace if columns.len() & (self.plan.kernels.lanes - 1) == 0 => columns.end,
            RhsPacking::InPlace => columns.end - columns.len() % self.tiling.panel_columns,
            _ => columns.start,
        };
        if self.first_packed_column < columns.end && self.current.holds.as_ref() != Some(block) {
            if self.next.holds.as_ref() == Some(block) {
                mem::swap(&mut self.current, &mut self.next);
            } else {
                self.pack_current(block);
            }
        }
        let next_block =
            next_block.filter(|next_block| next_block != block && self.next.holds.as_ref() != Some(next_block));
        if let Some(width) = self.plan.rhs.stored_panel_columns() {
            self.stored_panels = next_block.map(|block| {
                let first = self.source(&block, [block.columns.start, block.depth.start]);
                let panels = block.columns.len().div_ceil(width);
                let sizes = [block.depth.len() * self.plan.rhs.depth.step(), self.plan.rhs.outer.offset(width)];
                PanelPrefetches::new(first.addr(), panels, sizes, tile_rows)
            });
            return;
        }
        if next_block.is_some() {
            self.next.min_exponent = MinExponent::NONE;
        }
        self.lookahead = next_block.map(|block| {
            let [along, across] = self.orient([block.columns.clone(), block.depth.clone()]);
            let bands = along.len().div_ceil(self.strip_length());
            let mut strips_per_tile_row = across.len().div_ceil((tile_rows / bands).max(1));
            if self.tiling.rhs_packing != RhsPacking::CopiedAhead {
                strips_per_tile_row =
                    (bands * across.len()).div_ceil(tile_rows).next_multiple_of(self.strip_multiple());
            }
            Lookahead { block, along, position: across.start, across, strips_per_tile_row }
        });
    }

    fn pack_current(&mut self, block: &Block) {
        let (rhs, columns) = (&self.plan.rhs, self.first_packed_column..block.columns.end);
        let is_sliced = self.tiling.prefetches_rhs
            && rhs.is_matrix()
            && rhs.is_contiguous(&rhs.outer)
            && columns.len() > self.tiling.panel_columns;
        let slice_depth = if is_sliced { COLD_SLICE_DEPTH } else { block.depth.len() };
        let mut start = block.depth.start;
        self.current.min_exponent = MinExponent::NONE;
        while start < block.depth.end {
            let part = [columns.clone(), start..block.depth.end.min(start + slice_depth)];
            self.current.min_exponent = self.pack(block, part, self.current.start).min(self.current.min_exponent);
            start += slice_depth;
        }
        self.current.holds = Some(block.clone());
    }

    /// Converts `[columns, depth]` to `[along, across]` the strips, or the reverse.
    fn orient<T>(&self, [first, second]: [T; 2]) -> [T; 2] {
        if self.plan.rhs.is_contiguous(&self.plan.rhs.outer) { [first, second] } else { [second, first] }
    }

    /// The number of elements in a strip.
    fn strip_length(&self) -> usize {
        STRIP_BYTES >> self.plan.rhs.element_bytes.trailing_zeros()
    }

    /// Strips are packed in multiples of this count. If the columns run across the strips, it is a whole vector of
    /// them. If the depth does, it is one step of the microkernel.
    fn strip_multiple(&self) -> usize {
        self.orient([self.plan.kernels.lanes, self.tiling.words.map_or(1, |words| words.depth)])[1]
    }

    fn line_bytes(&self) -> usize {
        self.tiling.panel_columns * self.plan.element_bytes
    }

    /// The address of an element in the operand.
    fn source(&self, block: &Block, [column, depth]: [usize; 2]) -> *const u8 {
        block.source.wrapping_add(self.plan.rhs.outer.offset(column) + depth * self.plan.rhs.depth.step())
    }

    /// The address of an element in the packed block that begins at `start`.
    fn target(&self, start: *mut u8, block: &Block, [column, depth]: [usize; 2]) -> *mut u8 {
        let (column, depth) = (column - block.columns.start, depth - block.depth.start);
        let lane = column & (self.tiling.panel_columns - 1);
        let [step, steps] = [depth, self.plan.block_depth].map(|depth| self.tiling.steps(depth));
        let element = (column - lane) * steps + step * self.tiling.panel_columns + lane;
        start.wrapping_add(element * self.plan.element_bytes)
    }

    fn panel_bytes(&self) -> usize {
        self.tiling.steps(self.plan.block_depth) * self.line_bytes()
    }

    /// The smallest exponent in the current block, if the block is packed as words.
    pub(super) fn min_exponent(&self) -> MinExponent {
        self.current.min_exponent
    }

    /// Locates the panels of the current block: first all the whole ones, and then any partial one.
    pub(super) fn runs(&self, block: &Block) -> SmallVec<[PanelRun; 2]> {
        let (panel_columns, lanes) = (self.tiling.panel_columns, self.plan.kernels.lanes);
        let (mut runs, mut column) = (SmallVec::new(), block.columns.start);
        while column < block.columns.end {
            let (rest, corner) = (block.columns.end - column, [column, block.depth.start]);
            let (width, panels) = (panel_columns.min(rest), (rest >> panel_columns.trailing_zeros()).max(1));
            let vectors = (width + lanes - 1) >> lanes.trailing_zeros();
            let (rhs, rhs_step, panel_stride) = if column < self.first_packed_column {
                (self.source(block, corner), self.plan.rhs.depth.step(), self.source_panel_stride)
            } else {
                (self.target(self.current.start, block, corner).cast_const(), self.line_bytes(), self.panel_bytes())
            };
            let last_lanes = width - (vectors - 1) * lanes;
            runs.push(PanelRun { column, panels, vectors, last_lanes, rhs, rhs_step, panel_stride });
            column += panels * width;
        }
        runs
    }

    /// Plans the part of the next block that one row of tiles fetches, where each tile takes `steps` steps.
    ///
    /// Returns the strips that the microkernel is to copy, and adds those that it is to prefetch to `prefetches`. Run
    /// that row of tiles next, then call [`Self::after_tiles`].
    #[inline]
    pub(super) fn plan_lookahead(&mut self, steps: usize, prefetches: &mut PrefetchQueue<'_>) -> StripCopies {
        if let Some(stored_panels) = &mut self.stored_panels {
            stored_panels.queue_share(prefetches);
        }
        let Some(lookahead) = &self.lookahead else { return StripCopies::NONE };
        let [_, stride] = self.orient([self.plan.rhs.outer.step(), self.plan.rhs.depth.step()]);
        let mut budget = lookahead.strips_per_tile_row;
        if self.tiling.rhs_packing == RhsPacking::CopiedAhead && lookahead.along.len() >= self.strip_length() {
            let Some([along, across]) = self.advance(budget.min(steps)) else { return StripCopies::NONE };
            let (block, corner) =
                (&self.lookahead.as_ref().expect("it has advanced").block, [along.start, across.start]);
            let (source, target) = (self.source(block, corner), self.target(self.next.start, block, corner));
            if across.start == block.depth.start {
                (0..STRIPS_AHEAD).for_each(|strip| prefetch_strip(source.addr() + strip * stride));
            }
            let panel_bytes = self.panel_bytes();
            return StripCopies { count: across.len(), source, source_stride: stride, target, panel_bytes };
        }
        while let Some([along, across]) = self.advance(budget) {
            let block = &self.lookahead.as_ref().expect("it has advanced").block;
            prefetches.add(self.source(block, self.orient([along.start, across.start])).addr(), stride, across.len());
            budget = budget.saturating_sub(across.len().next_multiple_of(self.strip_multiple()));
            if self.tiling.rhs_packing != RhsPacking::InPlace {
                self.prefetched.push(self.orient([along, across]));
            }
            if self.prefetched.len() == self.prefetched.inline_size() {
                break;
            }
        }
        StripCopies::NONE
    }

    /// Claims up to `strips` strips from the current band of the next block, and returns their ranges along and across.
    #[inline]
    fn advance(&mut self, strips: usize) -> Option<[Range<usize>; 2]> {
        let strip_length = self.strip_length();
        let lookahead = self.lookahead.as_mut().filter(|lookahead| strips > 0 && !lookahead.along.is_empty())?;
        let along = lookahead.along.start..lookahead.along.end.min(lookahead.along.start + strip_length);
        let across = lookahead.position..lookahead.across.end.min(lookahead.position + strips);
        (lookahead.along.start, lookahead.position) = if across.end < lookahead.across.end {
            (along.start, across.end)
        } else {
            (along.end, lookahead.across.start)
        };
        Some([along, across])
    }

    /// Packs the strips that the last row of tiles prefetched.
    #[inline]
    pub(super) fn after_tiles(&mut self) {
        while let Some(part) = self.prefetched.pop() {
            self.pack_next(part);
        }
    }

    /// Packs any part of the next block that the rows of tiles did not get to.
    pub(super) fn end(&mut self) {
        if self.tiling.rhs_packing != RhsPacking::InPlace {
            while let Some(part) = self.advance(usize::MAX / 2) {
                self.pack_next(self.orient(part));
            }
            if let Some(lookahead) = self.lookahead.take() {
                self.next.holds = Some(lookahead.block);
            }
        }
    }

    fn pack_next(&mut self, part: [Range<usize>; 2]) {
        let block = self.lookahead.as_ref().expect("parts come from the next_block block").block.clone();
        self.next.min_exponent = self.pack(&block, part, self.next.start).min(self.next.min_exponent);
    }

    /// Packs some columns and depth of `block` into the buffer `packed`, one panel at a time.
    fn pack(&mut self, block: &Block, [columns, depth]: [Range<usize>; 2], packed: *mut u8) -> MinExponent {
        let (stride, panel_columns) = (self.line_bytes(), self.tiling.panel_columns);
        let (mut start, mut min_exponent) = (columns.start, MinExponent::NONE);
        while start < columns.end {
            let end = columns.end.min(start + panel_columns - ((start - block.columns.start) & (panel_columns - 1)));
            if let Some(words) = self.tiling.words {
                for first in depth.clone().step_by(UNJOINED_DEPTH) {
                    let (lines, lanes) = (UNJOINED_DEPTH.min(depth.end - first), end - start);
                    let (source, target) = (self.unjoined, self.target(packed, block, [start, first]));
                    self.pack_lines(block, [start..end, first..first + lines], source);
                    // SAFETY: these lines were just packed, and their words are part of a `PackedBlock`.
                    min_exponent = unsafe {
                        (words.join_lines)(&Join {
                            source,
                            target,
                            stride,
                            lines,
                            lanes,
                            bias: words.bias(self.plan.rhs.element_type),
                        })
                    }
                    .min(min_exponent);
                }
            } else {
                self.pack_lines(block, [start..end, depth.clone()], self.target(packed, block, [start, depth.start]));
            }
            start = end;
        }
        min_exponent
    }

    #[inline]
    fn pack_lines(&mut self, block: &Block, [columns, depth]: [Range<usize>; 2], target: *mut u8) {
        let (rhs, target_stride) = (&self.plan.rhs, self.line_bytes());
        let (lanes, lines) = (rhs.outer.runs(columns, self.lane_runs), rhs.depth.runs(depth, self.line_runs));
        // SAFETY: the ranges are part of a block, which is in bounds, and of one panel, for which `target` has room.
        unsafe {
            (rhs.readers.pack)(&Pack { source: block.source, lanes, lines, target, target_stride, may_pad: true })
        };
    }
}
