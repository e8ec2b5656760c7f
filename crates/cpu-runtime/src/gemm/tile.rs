//! The microkernel, which computes one tile of the output: up to 6 rows times a few vectors of columns.
//!
//! The sums stay in registers for a whole block. One *step* handles one position of the depth: it loads a line of the
//! panel, and for each row it broadcasts one element of the left operand and adds that element times the line to the
//! row's sums. With AVX-512 a step is 4 vector loads, 6 broadcasts and 24 multiply-adds.
//!
//! Multiplying keeps the load and store units only half busy, so the kernel uses them to prefetch and pack the operands
//! of later tiles. Every few steps it prefetches one *strip*, four consecutive cache lines, and copies another.

use std::ops::Range;
use std::ptr;

use super::loop_nest::Runs;
use super::vector::{Vector, prefetch, prefetch_for_writing};

pub(super) const MAX_TILE_ROWS: usize = 6;

pub(super) const CACHE_LINE_BYTES: usize = 64;

/// The size of a strip, the unit in which the microkernel prefetches and copies.
pub(super) const STRIP_BYTES: usize = 4 * CACHE_LINE_BYTES;

/// How many strips before its copy a strip is prefetched. This distance covers the latency of memory, yet the strip is
/// still in the first-level cache when it is copied.
pub(super) const STRIPS_AHEAD: usize = 6;

/// Without unrolling, an eighth of the instructions count steps, which costs time when two threads share a core.
const UNROLLED_STEPS: usize = 4;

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

/// Strips of the right operand that the microkernel copies into the next packed block. They come from the same columns,
/// at consecutive positions of the depth.
#[derive(Clone, Copy)]
pub(super) struct StripCopies {
    pub(super) count: usize,
    pub(super) source: *const u8,
    pub(super) source_stride: usize,
    pub(super) target: *mut u8,
    /// The distance between two packed panels. A strip that is wider than a panel is spread over several.
    pub(super) panel_bytes: usize,
}

impl StripCopies {
    pub(super) const NONE: Self =
        Self { count: 0, source: ptr::null(), source_stride: 0, target: ptr::null_mut(), panel_bytes: 0 };
}

/// The arguments of the microkernel: a row of tiles that share their rows of the left operand, and each have their own
/// panel. One call computes the whole row, because each tile evicts the caller's state from the first-level cache,
/// which makes returning to the caller slow.
///
/// Both operands have the type of the output. Strides are in bytes.
pub(super) struct TileRow<'a> {
    /// The address of each row of the left operand, to which `depth` adds its offsets.
    pub(super) lhs_rows: &'a [*const u8],
    pub(super) depth: Runs<'a>,
    pub(super) tiles: usize,
    /// The first panel, which has a line of whole vectors for each position of the depth.
    pub(super) rhs: *const u8,
    /// The distance between two lines of a panel.
    pub(super) rhs_step: usize,
    pub(super) panel_stride: usize,
    pub(super) output: *mut u8,
    pub(super) output_stride: usize,
    /// How many lanes of a tile's last vector are columns of the output. The other lanes are not stored.
    pub(super) last_lanes: usize,
    /// Whether the sums are added to the output, rather than replacing it.
    pub(super) accumulate: bool,
    /// The addresses of strips to prefetch.
    pub(super) prefetches: &'a [usize],
    pub(super) strips: StripCopies,
    /// The number of steps between two prefetches, and between two copies. It must be small enough for all of `strips`
    /// to be copied before the last tile ends.
    pub(super) prefetch_interval: usize,
}

/// The interval that spreads `prefetches` evenly over `tiles` tiles of `steps` steps each. A burst of prefetches would
/// delay the tile's own loads.
#[inline]
pub(super) fn prefetch_interval(prefetches: usize, tiles: usize, steps: usize) -> usize {
    if prefetches == 0 {
        return steps;
    }
    let interval = steps / prefetches.div_ceil(tiles);
    if interval < UNROLLED_STEPS { interval.max(1) } else { interval - interval % UNROLLED_STEPS }
}

#[inline(always)]
pub(super) fn prefetch_lines(address: usize, size_bytes: usize) {
    for line in 0..size_bytes.div_ceil(CACHE_LINE_BYTES) {
        prefetch(ptr::without_provenance(address + line * CACHE_LINE_BYTES));
    }
}

#[inline(always)]
pub(super) fn prefetch_strip(address: usize) {
    prefetch_lines(address, STRIP_BYTES);
}

/// The sums of one tile, which stay in registers.
struct Sums<V, const ROWS: usize, const VECTORS: usize>([[V; VECTORS]; ROWS]);

/// The methods need the CPU to have the instruction set, and all that they touch to be in bounds.
impl<V: Vector, const ROWS: usize, const VECTORS: usize> Sums<V, ROWS, VECTORS> {
    /// Starts the tile at `output`, and prefetches that.
    #[inline(always)]
    unsafe fn new(tiles: &TileRow<'_>, rows: &[*const u8; ROWS], output: *mut u8) -> Self {
        for start in (0..ROWS).map(|row| output.addr() + row * tiles.output_stride) {
            (0..VECTORS * size_of::<V>()).step_by(CACHE_LINE_BYTES).for_each(|line| prefetch_for_writing(start + line));
        }
        // SAFETY: the caller vouches for the instruction set and the bounds.
        unsafe {
            let mut sums = [[V::zero(); VECTORS]; ROWS];
            if V::HAS_ROW_OFFSETS {
                for row in 0..ROWS {
                    let after_row = rows[row].add(tiles.depth.runs[0].count * size_of::<V::Scalar>());
                    sums[row] = [V::splat(*after_row.cast()); VECTORS];
                }
            }
            Self(sums)
        }
    }

    /// Adds the products of the line at `rhs` and the elements at `offset` in `rows`.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "the indices name registers")]
    unsafe fn step(&mut self, rows: &[*const u8; ROWS], offset: usize, rhs: *const u8) {
        // SAFETY: the caller vouches for the instruction set and the bounds.
        unsafe {
            let mut columns = [V::zero(); VECTORS];
            for vector in 0..VECTORS {
                columns[vector] = V::load(rhs.add(vector * size_of::<V>()).cast());
            }
            for row in 0..ROWS {
                let factor = V::splat(*rows[row].add(offset).cast());
                for vector in 0..VECTORS {
                    self.0[row][vector] = columns[vector].mul_add(factor, self.0[row][vector]);
                }
            }
        }
    }

    /// Takes `steps` steps, a multiple of [`UNROLLED_STEPS`], along contiguous rows and a whole panel.
    #[inline(always)]
    unsafe fn unrolled_steps(
        &mut self,
        rows: &[*const u8; ROWS],
        offset: &mut usize,
        rhs: &mut *const u8,
        steps: usize,
    ) {
        let (scalar_bytes, line_bytes) = (size_of::<V::Scalar>(), VECTORS * size_of::<V>());
        let end = *offset + steps * scalar_bytes;
        while *offset != end {
            for step in 0..UNROLLED_STEPS {
                // SAFETY: the caller's promises are the same.
                unsafe { self.step(rows, *offset + step * scalar_bytes, rhs.add(step * line_bytes)) };
            }
            *offset += UNROLLED_STEPS * scalar_bytes;
            *rhs = rhs.wrapping_add(UNROLLED_STEPS * line_bytes);
        }
    }

    /// Writes the tile. Its last vector is whole unless it has `last_lanes`.
    #[inline(always)]
    unsafe fn write(&self, mut output: *mut u8, stride: usize, last_lanes: Option<usize>, accumulate: bool) {
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                // SAFETY: the caller vouches for the instruction set and the bounds.
                unsafe {
                    let (to, sum) = (output.add(vector * size_of::<V>()).cast::<V::Scalar>(), self.0[row][vector]);
                    match (last_lanes.filter(|_| vector + 1 == VECTORS), accumulate) {
                        (None, true) => V::load(to).add(sum).store(to),
                        (None, false) => sum.store(to),
                        (Some(lanes), true) => V::load_first(to, lanes).add(sum).store_first(to, lanes),
                        (Some(lanes), false) => sum.store_first(to, lanes),
                    }
                }
            }
            output = output.wrapping_add(stride);
        }
    }
}

/// Computes a row of tiles of `ROWS` rows and `VECTORS` vectors. A whole panel is `PANEL_VECTORS` vectors wide.
///
/// # Safety
/// The CPU has the instruction set, and all that `tiles` describes is in bounds.
#[inline(always)]
pub(super) unsafe fn multiply<V: Vector, const ROWS: usize, const VECTORS: usize, const PANEL_VECTORS: usize>(
    tiles: &TileRow<'_>,
) {
    let &TileRow { depth, rhs_step, output_stride, mut prefetches, mut strips, .. } = tiles;
    if V::HAS_WORDS {
        // There are none, and saying so leaves their code out.
        debug_assert_eq!(strips.count, 0);
        strips = StripCopies::NONE;
    }
    let rows: &[*const u8; ROWS] =
        &{ *tiles.lhs_rows.first_chunk().expect("the kernel was chosen by the number of rows") };
    let (scalar_bytes, line_bytes) = (size_of::<V::Scalar>(), PANEL_VECTORS * size_of::<V>());
    let starts =
        |tile: usize| (tiles.rhs.wrapping_add(tile * tiles.panel_stride), tiles.output.wrapping_add(tile * line_bytes));
    // Only the common tile sizes are unrolled, which keeps the code small. The middle run shows whether the runs are
    // long enough to unroll, since the block's boundaries may cut the first and the last short.
    let is_common = V::IS_UNROLLED && ROWS + 2 >= MAX_TILE_ROWS && VECTORS == PANEL_VECTORS;
    let is_dense = depth.step == scalar_bytes && rhs_step == line_bytes;
    let is_unrolled = is_common && is_dense && depth.runs[depth.runs.len() / 2].count >= 2 * UNROLLED_STEPS;
    // A shallow tile would spend a tenth of its time on the tests and the spilled state of the general loop below.
    if let (true, &[run]) = (is_unrolled && ROWS == MAX_TILE_ROWS && !V::HAS_WORDS, depth.runs)
        && run.count.is_multiple_of(UNROLLED_STEPS)
        && (prefetches.len(), strips.count, tiles.last_lanes, tiles.accumulate) == (0, 0, V::LANES, false)
    {
        for (mut rhs, output) in (0..tiles.tiles).map(starts) {
            // SAFETY: the caller vouches for the instruction set and the bounds.
            unsafe {
                let mut sums = Sums::<V, ROWS, VECTORS>::new(tiles, rows, output);
                sums.unrolled_steps(rows, &mut { run.offset }, &mut rhs, run.count);
                sums.write(output, output_stride, None, false);
            }
        }
        return;
    }
    for (mut rhs, output) in (0..tiles.tiles).map(starts) {
        // SAFETY: the caller vouches for the instruction set and the bounds.
        unsafe {
            let mut sums = Sums::<V, ROWS, VECTORS>::new(tiles, rows, output);
            let mut runs = depth.runs.iter();
            while (is_unrolled || !prefetches.is_empty() || strips.count > 0)
                && let Some(run) = runs.next()
            {
                let (mut offset, mut remaining) = (run.offset, run.count);
                while remaining > 0 {
                    let mut steps = remaining;
                    if let Some((&address, later)) = prefetches.split_first() {
                        prefetch_strip(address);
                        (prefetches, steps) = (later, remaining.min(tiles.prefetch_interval));
                    }
                    if strips.count > 0 {
                        prefetch_strip(strips.source.addr() + STRIPS_AHEAD * strips.source_stride);
                        for vector in 0..STRIP_BYTES / size_of::<V>() {
                            let target =
                                vector / PANEL_VECTORS * strips.panel_bytes + vector % PANEL_VECTORS * size_of::<V>();
                            V::load(strips.source.add(vector * size_of::<V>()).cast())
                                .store(strips.target.add(target).cast());
                        }
                        strips.source = strips.source.wrapping_add(strips.source_stride);
                        strips.target = strips.target.wrapping_add(line_bytes);
                        for panel in 0..STRIP_BYTES / line_bytes {
                            prefetch_lines(strips.target.addr() + panel * strips.panel_bytes, line_bytes);
                        }
                        (strips.count, steps) = (strips.count - 1, remaining.min(tiles.prefetch_interval));
                    }
                    remaining -= steps;
                    if is_unrolled {
                        sums.unrolled_steps(rows, &mut offset, &mut rhs, steps - steps % UNROLLED_STEPS);
                        steps %= UNROLLED_STEPS;
                    }
                    for _ in 0..steps {
                        sums.step(rows, offset, rhs);
                        (offset, rhs) = (offset + depth.step, rhs.wrapping_add(rhs_step));
                    }
                }
            }
            // Nothing is left to prefetch or copy. The runs of a convolution's window have only a few steps each, so
            // they need this loop, which has no other overhead.
            for run in runs {
                let (mut offset, mut steps) = (run.offset, run.count);
                loop {
                    sums.step(rows, offset, rhs);
                    (offset, rhs, steps) = (offset + depth.step, rhs.wrapping_add(rhs_step), steps - 1);
                    if steps == 0 {
                        break;
                    }
                }
            }
            // The vectors that fill a cache line have masks that cost nothing, so their rarer tiles spare the code.
            let has_whole_stores = is_common || size_of::<V>() < CACHE_LINE_BYTES;
            match (has_whole_stores && tiles.last_lanes == V::LANES, tiles.accumulate) {
                (true, true) => sums.write(output, output_stride, None, true),
                (true, false) => sums.write(output, output_stride, None, false),
                (false, accumulate) => sums.write(output, output_stride, Some(tiles.last_lanes), accumulate),
            }
        }
    }
}
