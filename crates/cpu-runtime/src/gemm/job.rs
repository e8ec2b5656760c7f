//! Divides one execution of a contraction into tasks for the threads.
//!
//! A task is one combination of a batch, a segment of the depth, a range of rows and a range of columns. The ranges
//! depend on the number of threads, but no sum crosses them, so they never change a result.

use std::ops::Range;

use super::epilogue::Epilogue;
use super::plan::{GemmPlan, INTERLEAVED_LINES, MAX_STORED_PANEL_COLUMNS, MAX_VECTOR_COLUMNS, Method};
use super::prefetch_queue::PrefetchQueue;
use super::tile::MAX_TILE_ROWS;
use super::tiling::Tiling;
use crate::addresses::{Addresses, Pointer};
use crate::program::EPILOGUE_COLUMN_MULTIPLE;
use crate::team::Team;

/// This many tasks for each thread are enough for work stealing to even out the load.
const TASKS_PER_THREAD: usize = 4;

/// Every task packs its own copy of the right operand. A task with fewer rows than this spends too long doing so.
const MIN_TASK_ROWS: usize = 96;

/// The number of partial sums that one task of [`Job::add_segments`] should add.
const REDUCTION_GRAIN_ELEMENTS: usize = 8192;

/// The range `0..total`, split into nearly equal parts whose boundaries are multiples of `unit`.
#[derive(Clone, Copy, Debug)]
struct Partition {
    total: usize,
    unit: usize,
    units: usize,
    parts: usize,
}

impl Partition {
    fn new(total: usize, unit: usize, max_length: usize) -> Self {
        let units = total.div_ceil(unit);
        Self { total, unit, units, parts: units.div_ceil((max_length / unit).max(1)) }
    }

    /// Raises the number of parts, up to `max_parts`, to make about `tasks` tasks in all.
    ///
    /// The other indices already make `others` tasks, so the total is `parts * others`. A total that is a multiple of
    /// `threads` is preferred, because then no thread idles at the end.
    fn refine(&mut self, others: usize, threads: usize, tasks: usize, max_parts: usize) {
        let max_parts = max_parts.min(self.units).max(self.parts);
        let wanted = tasks.div_ceil(others).clamp(self.parts, max_parts);
        let nearby = (wanted..=max_parts).take(threads).chain((self.parts..wanted).rev());
        self.parts = nearby.into_iter().find(|parts| (parts * others).is_multiple_of(threads)).unwrap_or(wanted);
    }

    fn part(self, index: usize) -> Range<usize> {
        if self.parts == 1 {
            return 0..self.total;
        }
        let (size, remainder) = (self.units / self.parts, self.units % self.parts);
        let start = |index: usize| (index * size + index * remainder / self.parts) * self.unit;
        start(index)..start(index + 1).min(self.total)
    }
}

/// A rectangle of one batch's output, summed over one segment of the depth.
pub(super) struct Task {
    batch: usize,
    pub(super) rows: Range<usize>,
    pub(super) columns: Range<usize>,
    pub(super) depth: Range<usize>,
    /// This pointer and the next two are the address of the task's batch in each array.
    pub(super) lhs: *const u8,
    pub(super) rhs: *const u8,
    pub(super) output: *mut u8,
}

/// One execution of a contraction: the addresses of its arrays, and their division into tasks.
pub(super) struct Job<'a> {
    pub(super) plan: &'a GemmPlan,
    lhs: Pointer,
    rhs: Pointer,
    output: Pointer,
    /// The first segment is summed in the output. Each other segment is summed in an array of the same size here.
    partial_outputs: Pointer,
    epilogue: Option<(&'a Epilogue, Addresses<'a>)>,
    rows: Partition,
    columns: Partition,
}

impl<'a> Job<'a> {
    pub(super) fn new(
        plan: &'a GemmPlan,
        tiling: &Tiling,
        [lhs, rhs, output, partial_outputs]: [Pointer; 4],
        epilogue: Option<(&'a Epilogue, Addresses<'a>)>,
        threads: usize,
    ) -> Self {
        let (rows, columns) = partition(plan, tiling, threads);
        Self { plan, lhs, rhs, output, partial_outputs, epilogue, rows, columns }
    }

    pub(super) fn task_count(&self) -> usize {
        self.plan.batches * self.plan.segments * self.rows.parts * self.columns.parts
    }

    /// Decodes the number of a task. The columns vary fastest, then the rows, the segment and the batch. An
    /// interleaved batch varies fastest of all.
    pub(super) fn task(&self, mut index: usize) -> Task {
        let plan = self.plan;
        let mut digit = |base: usize| {
            let digit;
            (index, digit) = if base == 1 { (index, 0) } else { (index / base, index % base) };
            digit
        };
        let interleaved_batch = digit(plan.interleaved_batches);
        let (columns, rows, segment) = (digit(self.columns.parts), digit(self.rows.parts), digit(plan.segments));
        let batch = interleaved_batch + index * plan.interleaved_batches;
        Task {
            batch,
            rows: self.rows.part(rows),
            columns: self.columns.part(columns),
            depth: plan.segment(segment),
            lhs: self.lhs.at(plan.lhs.batch.offset(batch)),
            rhs: self.rhs.at(plan.rhs.batch.offset(batch)),
            output: self.segment_output(segment, batch * plan.rows * plan.columns),
        }
    }

    fn segment_output(&self, segment: usize, element: usize) -> *mut u8 {
        match segment {
            0 => self.output.at(element * self.plan.element_bytes),
            _ => {
                self.partial_outputs.at(((segment - 1) * self.plan.output_count() + element) * self.plan.element_bytes)
            }
        }
    }

    /// Except at the end of a task, [`Self::finish`] must be given a multiple of this many rows.
    pub(super) fn row_multiple(&self) -> usize {
        if self.plan.is_transposed { EPILOGUE_COLUMN_MULTIPLE } else { 1 }
    }

    /// Converts the plan's rows and columns to the output's, which differ if the plan swapped the operands.
    fn orient<T>(&self, rows: T, columns: T) -> (T, T) {
        if self.plan.is_transposed { (columns, rows) } else { (rows, columns) }
    }

    /// Converts a rectangle of a task to the epilogue's coordinates, in which rows are numbered through all batches.
    fn output_block(&self, task: &Task, rows: Range<usize>, columns: Range<usize>) -> [Range<usize>; 2] {
        let (rows, columns) = self.orient(rows, columns);
        let first = task.batch * self.orient(self.plan.rows, self.plan.columns).0;
        [first + rows.start..first + rows.end, columns]
    }

    /// Whether [`Self::finish`] runs an epilogue that reads or writes large arrays besides the output.
    pub(super) fn has_streams(&self) -> bool {
        self.plan.segments == 1 && self.epilogue.is_some_and(|(epilogue, _)| epilogue.has_streams())
    }

    /// Queues prefetches of the data that the epilogue will need for a rectangle of a task.
    pub(super) fn prefetch(&self, task: &Task, [rows, columns]: [Range<usize>; 2], prefetches: &mut PrefetchQueue<'_>) {
        if let Some((epilogue, addresses)) = self.epilogue {
            let row_length = self.orient(self.plan.rows, self.plan.columns).1;
            epilogue.prefetch(addresses, self.output_block(task, rows, columns), row_length, prefetches);
        }
    }

    /// Runs the epilogue on `rows` of a task, whose sums are complete. If there are several segments, the epilogue
    /// waits for [`Self::add_segments`] instead.
    ///
    /// # Safety
    /// Each row is finished once, by the thread that runs the task.
    pub(super) unsafe fn finish(&self, task: &Task, rows: Range<usize>) {
        if let (Some((epilogue, addresses)), 1) = (self.epilogue, self.plan.segments) {
            let [rows, columns] = self.output_block(task, rows, task.columns.clone());
            // SAFETY: with one segment, the task owns this part of the output.
            unsafe { addresses.call(epilogue.kernel, [rows.start, rows.end], [columns.start, columns.end]) };
        }
    }

    /// Adds the partial outputs to the output in the order of their segments, and then runs the epilogue.
    ///
    /// # Safety
    /// All tasks are done.
    pub(super) unsafe fn add_segments(&self, team: &mut Team<'_>) {
        let plan = self.plan;
        let (rows, columns) = self.orient(plan.rows, plan.columns);
        let grain = REDUCTION_GRAIN_ELEMENTS.div_ceil(columns * plan.segments);
        team.for_ranges(plan.batches * rows, grain, |rows, _| {
            let (first, count) = (rows.start * columns, rows.len() * columns);
            // SAFETY: these rows belong to this task, in every segment's output.
            unsafe {
                for segment in 1..plan.segments {
                    plan.add(self.segment_output(0, first), self.segment_output(segment, first), count);
                }
                if let Some((epilogue, addresses)) = self.epilogue {
                    addresses.call(epilogue.kernel, [rows.start, rows.end], [0, columns]);
                }
            }
        });
    }
}

/// Splits the rows and the columns, first so that a task fits in the cache, and then so that every thread has work.
fn partition(plan: &GemmPlan, tiling: &Tiling, threads: usize) -> (Partition, Partition) {
    let (column_unit, max_columns) = match plan.method {
        Method::Tiles => {
            let stored = plan.rhs.stored_panel_columns().unwrap_or(EPILOGUE_COLUMN_MULTIPLE);
            (tiling.panel_columns.max(stored.min(tiling.block_columns)), tiling.block_columns)
        }
        Method::SumScaledRows => (MAX_STORED_PANEL_COLUMNS, MAX_VECTOR_COLUMNS),
        Method::DotColumns if plan.interleaved_batches > 1 => (EPILOGUE_COLUMN_MULTIPLE, INTERLEAVED_LINES),
        Method::DotColumns => (EPILOGUE_COLUMN_MULTIPLE, MAX_VECTOR_COLUMNS),
    };
    let mut columns = Partition::new(plan.columns, column_unit, max_columns);
    // The rows of a transposed plan are the columns of the epilogue.
    let row_unit = if plan.is_transposed { 3 * EPILOGUE_COLUMN_MULTIPLE } else { MAX_TILE_ROWS };
    let mut rows = Partition::new(plan.rows, row_unit, tiling.max_task_rows);
    if threads > 1 {
        let (others, tasks) = (plan.batches * plan.segments, threads * TASKS_PER_THREAD);
        // Splitting the rows makes every thread read all of the right operand. In return each thread works on the same
        // rows as in the kernels before and after this one, so those rows stay in its cache. Split the rows unless the
        // right operand is larger than the left operand and the output together.
        if plan.depth.saturating_mul(plan.columns) <= plan.rows.saturating_mul(plan.depth + plan.columns) {
            rows.refine(others, threads, tasks.div_ceil(columns.parts), plan.rows / MIN_TASK_ROWS);
        }
        // Splitting the columns shortens the contiguous pieces that `SumScaledRows` reads, which slows it down. So that
        // method gets only one task for each thread, unless it reads panels.
        let column_tasks = if plan.method == Method::SumScaledRows && plan.rhs.is_matrix() { threads } else { tasks };
        let min_columns = tiling.min_task_columns.min(plan.rows / rows.parts).max(1);
        columns.refine(others * rows.parts, threads, column_tasks, plan.columns.div_ceil(min_columns));
        let count = others * rows.parts * columns.parts;
        if count < tasks && !count.is_multiple_of(threads) {
            rows.refine(others * columns.parts, threads, threads, usize::MAX);
        }
    }
    (rows, columns)
}
