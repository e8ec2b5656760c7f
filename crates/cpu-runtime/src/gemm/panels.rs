//! Brings blocks of the right operand to the tiles, working on the next block while they multiply this one.

use std::mem;
use std::ops::Range;

use smallvec::SmallVec;

use super::pack::Pack;
use super::pairs::{Join, Smallest};
use super::plan::Plan;
use super::tile::{STRIP_BYTES, STRIPS_AHEAD, Strips, prefetch_strip};
use super::tiling::{RhsSupply, Tiling};
use super::upcoming::Upcoming;
use super::walk::Run;
use crate::scratch::{carve, carved_bytes};

/// A block that nobody prefetched is packed this much depth at a time, so that memory is read in whole rows.
const COLD_SLICE_DEPTH: usize = 16;

/// Pairs are packed as `f32` first, this much depth at a time, which stays in the first-level cache.
const UNJOINED_DEPTH: usize = 32;

/// A part of the right operand that is packed as a whole. It is in bounds.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Block {
    pub(super) source: *const u8,
    pub(super) depth: Range<usize>,
    pub(super) columns: Range<usize>,
}

/// Memory for a block as panels, each of which has a line of columns for every position of the depth.
struct PackedBlock {
    start: *mut u8,
    holds: Option<Block>,
    /// Of its pairs.
    smallest: Smallest,
}

/// Progress through a block, seen as bands that are one strip wide.
///
/// Strips lie along the columns and follow each other through the depth, or the other way round if it is the depth
/// that is contiguous.
struct Ahead {
    block: Block,
    /// What the bands that remain cover, the current one included.
    along: Range<usize>,
    across: Range<usize>,
    /// The strips of the current band that are done.
    position: usize,
    strips_per_row: usize,
}

pub(super) struct Panels<'a> {
    plan: &'a Plan,
    tiling: &'a Tiling,
    current: PackedBlock,
    next: PackedBlock,
    unjoined: *mut u8,
    /// The first column of the current block that is not read in place.
    first_packed: usize,
    ahead: Option<Ahead>,
    /// The columns and depth that the running tiles prefetch, to be packed after them.
    prefetched: SmallVec<[[Range<usize>; 2]; 8]>,
    lane_runs: &'a mut [Run],
    line_runs: &'a mut [Run],
}

impl<'a> Panels<'a> {
    fn block_bytes(plan: &Plan, tiling: &Tiling) -> usize {
        tiling.steps(plan.block_depth) * tiling.block_columns * plan.element_bytes
    }

    fn unjoined_bytes(plan: &Plan, tiling: &Tiling) -> usize {
        tiling.pairs.map_or(0, |_| UNJOINED_DEPTH * tiling.panel_columns * plan.element_bytes)
    }

    pub(super) fn scratch_bytes(plan: &Plan, tiling: &Tiling) -> usize {
        let runs = |count| carved_bytes(count, size_of::<Run>());
        2 * Self::block_bytes(plan, tiling)
            + Self::unjoined_bytes(plan, tiling)
            + runs(tiling.panel_columns)
            + runs(plan.block_depth)
    }

    pub(super) fn new(plan: &'a Plan, tiling: &'a Tiling, scratch: &mut &'a mut [u8]) -> Self {
        let mut block = || PackedBlock {
            start: carve::<u8>(scratch, Self::block_bytes(plan, tiling)).as_mut_ptr(),
            holds: None,
            smallest: Smallest::NONE,
        };
        let (current, next) = (block(), block());
        let (lane_runs, line_runs) = (carve(scratch, tiling.panel_columns), carve(scratch, plan.block_depth));
        Self {
            plan,
            tiling,
            current,
            next,
            unjoined: carve::<u8>(scratch, Self::unjoined_bytes(plan, tiling)).as_mut_ptr(),
            first_packed: 0,
            ahead: None,
            prefetched: SmallVec::new(),
            lane_runs,
            line_runs,
        }
    }

    /// Makes `block` the current one, and plans to prepare `following` during `tile_rows` rows of tiles.
    pub(super) fn begin(&mut self, block: &Block, following: Option<Block>, tile_rows: usize) {
        let Block { columns, .. } = block;
        self.first_packed = match self.tiling.rhs_supply {
            RhsSupply::InPlace if columns.len() & (self.plan.kernels.lanes - 1) == 0 => columns.end,
            RhsSupply::InPlace => columns.end - columns.len() % self.tiling.panel_columns,
            _ => columns.start,
        };
        if self.first_packed < columns.end && self.current.holds.as_ref() != Some(block) {
            if self.next.holds.as_ref() == Some(block) {
                mem::swap(&mut self.current, &mut self.next);
            } else {
                self.pack_current(block);
            }
        }
        let following = following.filter(|following| following != block && self.next.holds.as_ref() != Some(following));
        if following.is_some() {
            self.next.smallest = Smallest::NONE;
        }
        self.ahead = following.map(|block| {
            let [along, across] = self.orient([block.columns.clone(), block.depth.clone()]);
            let bands = along.len().div_ceil(self.strip_length());
            let mut strips_per_row = across.len().div_ceil((tile_rows / bands).max(1));
            if self.tiling.rhs_supply != RhsSupply::CopiedAhead {
                strips_per_row = (bands * across.len()).div_ceil(tile_rows).next_multiple_of(self.strip_multiple());
            }
            Ahead { block, along, position: across.start, across, strips_per_row }
        });
    }

    fn pack_current(&mut self, block: &Block) {
        let (rhs, columns) = (&self.plan.rhs, self.first_packed..block.columns.end);
        let is_sliced =
            self.tiling.prefetches_rhs && rhs.is_contiguous(&rhs.outer) && columns.len() > self.tiling.panel_columns;
        let slice_depth = if is_sliced { COLD_SLICE_DEPTH } else { block.depth.len() };
        let mut start = block.depth.start;
        self.current.smallest = Smallest::NONE;
        while start < block.depth.end {
            let part = [columns.clone(), start..block.depth.end.min(start + slice_depth)];
            self.current.smallest = self.pack(block, part, self.current.start).min(self.current.smallest);
            start += slice_depth;
        }
        self.current.holds = Some(block.clone());
    }

    /// Turns columns and depth into along and across the strips, and back.
    fn orient<T>(&self, [first, second]: [T; 2]) -> [T; 2] {
        if self.plan.rhs.is_contiguous(&self.plan.rhs.outer) { [first, second] } else { [second, first] }
    }

    fn strip_length(&self) -> usize {
        STRIP_BYTES >> self.plan.rhs.element_bytes.trailing_zeros()
    }

    /// Columns are packed in whole vectors, and the depth in whole steps.
    fn strip_multiple(&self) -> usize {
        self.orient([self.plan.kernels.lanes, 1 + usize::from(self.tiling.pairs.is_some())])[1]
    }

    fn line_bytes(&self) -> usize {
        self.tiling.panel_columns * self.plan.element_bytes
    }

    fn source(&self, block: &Block, [column, depth]: [usize; 2]) -> *const u8 {
        block.source.wrapping_add(column * self.plan.rhs.outer.step() + depth * self.plan.rhs.depth.step())
    }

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

    /// Of the pairs of the current block.
    pub(super) fn smallest(&self) -> Smallest {
        self.current.smallest
    }

    /// The panel of the current block that starts at `column`, its step along the depth, and the distance to the next.
    #[inline]
    pub(super) fn panel(&self, block: &Block, column: usize) -> (*const u8, usize, usize) {
        let corner = [column, block.depth.start];
        if column < self.first_packed {
            (self.source(block, corner), self.plan.rhs.depth.step(), self.line_bytes())
        } else {
            (self.target(self.current.start, block, corner), self.line_bytes(), self.panel_bytes())
        }
    }

    /// Hands out the errands of a row of tiles that take `steps` steps each. It must run, and then `after_tiles`.
    #[inline]
    pub(super) fn errands(&mut self, steps: usize, upcoming: &mut Upcoming<'_>) -> Strips {
        let Some(ahead) = &self.ahead else { return Strips::NONE };
        let [_, stride] = self.orient([self.plan.rhs.outer.step(), self.plan.rhs.depth.step()]);
        let mut budget = ahead.strips_per_row;
        if self.tiling.rhs_supply == RhsSupply::CopiedAhead && ahead.along.len() >= self.strip_length() {
            let Some([along, across]) = self.advance(budget.min(steps)) else { return Strips::NONE };
            let (block, corner) = (&self.ahead.as_ref().expect("it has advanced").block, [along.start, across.start]);
            let (source, target) = (self.source(block, corner), self.target(self.next.start, block, corner));
            if across.start == block.depth.start {
                (0..STRIPS_AHEAD).for_each(|strip| prefetch_strip(source.addr() + strip * stride));
            }
            let panel_bytes = self.panel_bytes();
            return Strips { count: across.len(), source, source_stride: stride, target, panel_bytes };
        }
        while let Some([along, across]) = self.advance(budget) {
            let block = &self.ahead.as_ref().expect("it has advanced").block;
            upcoming.add(self.source(block, self.orient([along.start, across.start])).addr(), stride, across.len());
            budget = budget.saturating_sub(across.len().next_multiple_of(self.strip_multiple()));
            if self.tiling.rhs_supply != RhsSupply::InPlace {
                self.prefetched.push(self.orient([along, across]));
            }
            if self.prefetched.len() == self.prefetched.inline_size() {
                break;
            }
        }
        Strips::NONE
    }

    /// Takes up to `strips` strips of one band of the following block.
    #[inline]
    fn advance(&mut self, strips: usize) -> Option<[Range<usize>; 2]> {
        let strip_length = self.strip_length();
        let ahead = self.ahead.as_mut().filter(|ahead| strips > 0 && !ahead.along.is_empty())?;
        let along = ahead.along.start..ahead.along.end.min(ahead.along.start + strip_length);
        let across = ahead.position..ahead.across.end.min(ahead.position + strips);
        (ahead.along.start, ahead.position) =
            if across.end < ahead.across.end { (along.start, across.end) } else { (along.end, ahead.across.start) };
        Some([along, across])
    }

    #[inline]
    pub(super) fn after_tiles(&mut self) {
        while let Some(part) = self.prefetched.pop() {
            self.pack_ahead(part);
        }
    }

    /// Packs what the tiles have left of the following block.
    pub(super) fn end(&mut self) {
        if self.tiling.rhs_supply != RhsSupply::InPlace {
            while let Some(part) = self.advance(usize::MAX / 2) {
                self.pack_ahead(self.orient(part));
            }
            if let Some(ahead) = self.ahead.take() {
                self.next.holds = Some(ahead.block);
            }
        }
    }

    fn pack_ahead(&mut self, part: [Range<usize>; 2]) {
        let block = self.ahead.as_ref().expect("parts come from the following block").block.clone();
        self.next.smallest = self.pack(&block, part, self.next.start).min(self.next.smallest);
    }

    fn pack(&mut self, block: &Block, [columns, depth]: [Range<usize>; 2], packed: *mut u8) -> Smallest {
        let (stride, panel_columns) = (self.line_bytes(), self.tiling.panel_columns);
        let (mut start, mut smallest) = (columns.start, Smallest::NONE);
        while start < columns.end {
            let end = columns.end.min(start + panel_columns - ((start - block.columns.start) & (panel_columns - 1)));
            if let Some(pairs) = self.tiling.pairs {
                for first in depth.clone().step_by(UNJOINED_DEPTH) {
                    let (lines, lanes) = (UNJOINED_DEPTH.min(depth.end - first), end - start);
                    let (source, target) = (self.unjoined, self.target(packed, block, [start, first]));
                    self.pack_lines(block, [start..end, first..first + lines], source);
                    // SAFETY: these lines were just packed, and their pairs are part of a `PackedBlock`.
                    smallest =
                        unsafe { (pairs.join_lines)(&Join { source, target, stride, lines, lanes }) }.min(smallest);
                }
            } else {
                self.pack_lines(block, [start..end, depth.clone()], self.target(packed, block, [start, depth.start]));
            }
            start = end;
        }
        smallest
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
