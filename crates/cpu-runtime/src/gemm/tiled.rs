//! The loops around the microkernel, as one thread runs them:
//!
//! ```text
//! for each task                         a rectangle of the output
//!   for each block of the depth         pack the right operand, unless that was done ahead
//!     for each group of 8 rows of tiles pack these rows of the left operand, if it needs packing
//!       for each row of tiles           plan what to prefetch, and call the microkernel
//!         for each panel                one tile
//!       after the last block            run the epilogue on the group while it is in cache
//! ```
//!
//! So the rows of one tile stay in the first-level cache while the panels stream past them from the second.

use std::ops::Range;

use super::job::{Job, Task};
use super::loop_nest::{Run, Runs};
use super::pack::Pack;
use super::panels::{Block, PanelRun, Panels};
use super::plan::GemmPlan;
use super::prefetch_queue::PrefetchQueue;
use super::rows::{GROUP_TILES, Rows};
use super::tile::{RowTiles, StripCopies, TileRow, prefetch_interval};
use super::tiling::{LhsPacking, Tiling};
use crate::scratch::{carve, carved_bytes};
use crate::team::{Tasks, part};

/// The epilogue runs once this much of the output is waiting for it, so that it finds that in the first-level cache.
const MAX_UNFINISHED_BYTES: usize = 12 << 10;

/// The scratch memory and packing state that one thread keeps from task to task.
struct Worker<'a> {
    job: &'a Job<'a>,
    tiling: &'a Tiling,
    rows: Rows<'a>,
    panels: Panels<'a>,
    depth_runs: &'a mut [Run],
    prefetches: PrefetchQueue<'a>,
    /// Where a task's tiles are summed if they have to be transposed into the output.
    staged_output: *mut u8,
}

fn staged_bytes(plan: &GemmPlan, tiling: &Tiling) -> usize {
    let rows = if plan.stages_output() { tiling.max_task_rows.min(plan.rows) } else { 0 };
    rows * tiling.block_columns * plan.element_bytes
}

pub(super) fn scratch_bytes(plan: &GemmPlan, tiling: &Tiling) -> usize {
    Panels::scratch_bytes(plan, tiling)
        + staged_bytes(plan, tiling)
        + Rows::scratch_bytes(plan, tiling.lhs_packing)
        + PrefetchQueue::scratch_bytes(plan, tiling)
        + carved_bytes(plan.block_depth, size_of::<Run>())
}

/// Runs this thread's tasks.
///
/// # Safety
/// No other thread runs the same tasks.
pub(super) unsafe fn run(job: &Job<'_>, tiling: &Tiling, mut tasks: Tasks<'_>, scratch: &mut [u8]) {
    let (plan, scratch) = (job.plan, &mut &mut *scratch);
    let mut worker = Worker {
        job,
        tiling,
        panels: Panels::new(plan, tiling, scratch),
        rows: Rows::new(plan, tiling.lhs_packing, scratch),
        staged_output: carve::<u8>(scratch, staged_bytes(plan, tiling)).as_mut_ptr(),
        depth_runs: carve(scratch, plan.block_depth),
        prefetches: PrefetchQueue::new(plan, tiling, scratch),
    };
    let block = |task: &Task, start| Block {
        source: task.rhs,
        depth: plan.depth_block(start, task.depth.end),
        columns: task.columns.clone(),
    };
    while let Some(index) = tasks.next() {
        let task = job.task(index);
        for depth in plan.depth_blocks(task.depth.clone()) {
            let next_block = if !tiling.prefetches_rhs {
                None
            } else if depth.end < task.depth.end {
                Some(block(&task, depth.end))
            } else {
                tasks.likely_next().map(|index| job.task(index)).map(|task| block(&task, task.depth.start))
            };
            // SAFETY: the plan was checked against the slices, and the task is ours.
            unsafe { worker.multiply_block(&task, &block(&task, depth.start), next_block) };
        }
    }
}

/// Transposes finished `rows` of a task from `staged` into the output.
///
/// # Safety
/// `staged` holds the sums of the task, whose `rows` are complete.
unsafe fn transpose_output(plan: &GemmPlan, task: &Task, rows: Range<usize>, staged: *const u8, stride: usize) {
    let pack = Pack {
        source: staged,
        lanes: Runs {
            runs: &[Run { offset: (rows.start - task.rows.start) * stride, count: rows.len() }],
            step: stride,
        },
        lines: Runs { runs: &[Run { offset: 0, count: task.columns.len() }], step: plan.element_bytes },
        target: task.output.wrapping_add((task.columns.start * plan.rows + rows.start) * plan.element_bytes),
        target_stride: plan.rows * plan.element_bytes,
        may_pad: false,
    };
    // SAFETY: this part of the output belongs to the task.
    unsafe { (plan.kernels.readers[0].1.pack)(&pack) };
}

/// The rows and columns of the epilogue's arrays that one row of tiles prefetches.
///
/// These are normally the tiles' own rows. In a transposed output those rows are 6 columns, much less than a strip. So
/// each row of tiles then takes all the rows of its group, and a share of the columns.
fn block_to_prefetch(plan: &GemmPlan, task: &Task, tiles: RowTiles, tile: usize) -> [Range<usize>; 2] {
    if !plan.is_transposed {
        return [tiles.rows(tile, 1), task.columns.clone()];
    }
    let first_tile = tile - tile % GROUP_TILES;
    let share = part(task.columns.len(), GROUP_TILES.min(tiles.count - first_tile), tile - first_tile);
    [tiles.rows(first_tile, GROUP_TILES), task.columns.start + share.start..task.columns.start + share.end]
}

impl Worker<'_> {
    /// Multiplies the task's rows by `block`, and meanwhile prepares `next_block`.
    ///
    /// # Safety
    /// Both blocks are in bounds, and no other thread runs this task.
    unsafe fn multiply_block(&mut self, task: &Task, block: &Block, next_block: Option<Block>) {
        let (plan, tiling) = (self.job.plan, self.tiling);
        let (element_bytes, steps) = (plan.element_bytes, tiling.steps(block.depth.len()));
        let (output, output_stride) = if plan.stages_output() {
            (self.staged_output, tiling.block_columns * element_bytes)
        } else {
            let first = task.rows.start * plan.columns + task.columns.start;
            (task.output.wrapping_add(first * element_bytes), plan.columns * element_bytes)
        };
        let (tiles, mut finished) = (RowTiles::new(&task.rows), task.rows.start);
        self.panels.begin(block, next_block, tiles.count);
        let panel_runs = self.panels.runs(block);

        let lhs_depth = plan.lhs.depth.runs(block.depth.clone(), self.depth_runs);
        let packed_depth = Runs { runs: &[Run { offset: 0, count: steps }], step: element_bytes };
        let depth = if tiling.lhs_packing == LhsPacking::InPlace { lhs_depth } else { packed_depth };

        let is_last = block.depth.end == task.depth.end;
        let has_streams = is_last && self.job.has_streams();
        for first_tile in (0..tiles.count).step_by(GROUP_TILES) {
            let group = tiles.rows(first_tile, GROUP_TILES);
            // SAFETY: the rows and the depth are the task's.
            let kernels = unsafe {
                self.rows.prepare_group(task.lhs, group.clone(), &block.depth, lhs_depth);
                tiling.words.map_or(plan.kernels, |words| {
                    words
                        .for_operands(self.rows.join(words, group.len(), block.depth.len()), self.panels.min_exponent())
                })
            };
            for tile in first_tile..tiles.count.min(first_tile + GROUP_TILES) {
                let rows = tiles.rows(tile, 1);
                if block.columns.start < tiling.lhs_prefetch_columns {
                    self.rows.prefetch(task.lhs, tiles, tile, &block.depth, &mut self.prefetches);
                }
                if has_streams {
                    self.job.prefetch(task, block_to_prefetch(plan, task, tiles, tile), &mut self.prefetches);
                }
                // SAFETY: the tile is part of the group that was just prepared.
                let gathered = unsafe { self.rows.gather_tile(group.start, &rows, &block.depth) };
                let (lhs_rows, depth) = match &gathered {
                    Some(windows) => (&windows[..], packed_depth),
                    None => (&self.rows.starts[rows.start - group.start..], depth),
                };
                let mut strips = self.panels.plan_lookahead(steps, &mut self.prefetches);
                let mut prefetches = self.prefetches.take();
                for &PanelRun { column, panels, vectors, last_lanes, rhs, rhs_step, panel_stride } in &panel_runs {
                    // SAFETY: the tiles are part of the task, and their panels are packed or whole vectors in place.
                    unsafe {
                        kernels.tiles[rows.len() - 1][vectors - 1](&TileRow {
                            lhs_rows,
                            depth,
                            tiles: panels,
                            rhs,
                            rhs_step,
                            panel_stride,
                            output: output.add(
                                (rows.start - task.rows.start) * output_stride
                                    + (column - task.columns.start) * element_bytes,
                            ),
                            output_stride,
                            last_lanes,
                            accumulate: block.depth.start != task.depth.start,
                            prefetches,
                            strips,
                            prefetch_interval: prefetch_interval(strips.count.max(prefetches.len()), panels, steps),
                        });
                    }
                    (strips, prefetches) = (StripCopies::NONE, &[]);
                }
                self.panels.after_tiles();
                // The epilogue runs now. By the end of the group, its data would have left the cache.
                let fills_cache = (rows.end - finished) * task.columns.len() * element_bytes >= MAX_UNFINISHED_BYTES;
                if is_last && (has_streams || fills_cache) && !plan.is_transposed {
                    // SAFETY: this was the last block of these rows.
                    unsafe { self.job.finish(task, finished..rows.end) };
                    finished = rows.end;
                }
            }
            if is_last && finished < group.end {
                let end =
                    if group.end < task.rows.end { group.end - group.end % self.job.row_multiple() } else { group.end };
                // SAFETY: this was the last block of these rows.
                unsafe {
                    if plan.stages_output() {
                        transpose_output(plan, task, finished..end, output, output_stride);
                    }
                    self.job.finish(task, finished..end);
                }
                finished = end;
            }
        }
        self.panels.end();
    }
}
