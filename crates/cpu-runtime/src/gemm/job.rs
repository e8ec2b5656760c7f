//! One run of a contraction, divided into tasks. How it is divided never changes a result.

use std::ops::Range;

use super::epilogue::Epilogue;
use super::matrix_vector;
use super::plan::{Method, Plan};
use super::tile::MAX_TILE_ROWS;
use super::tiling::Tiling;
use super::upcoming::Upcoming;
use crate::addresses::Addresses;
use crate::program::EPILOGUE_COLUMN_MULTIPLE;
use crate::team::{Pointer, Team};

/// Enough tasks for stealing to even out the load.
const TASKS_PER_THREAD: usize = 4;

/// With fewer rows, packing the right operand once more costs too much.
const MIN_TASK_ROWS: usize = 96;

const REDUCTION_GRAIN_ELEMENTS: usize = 8192;

/// A range cut into nearly equal parts at multiples of a unit.
#[derive(Clone, Copy, Debug)]
struct Cut {
    total: usize,
    unit: usize,
    units: usize,
    parts: usize,
}

impl Cut {
    fn new(total: usize, unit: usize, max_length: usize) -> Self {
        let units = total.div_ceil(unit);
        Self { total, unit, units, parts: units.div_ceil((max_length / unit).max(1)) }
    }

    /// Adds parts, up to `max_parts`, until they and `others` make a multiple of `threads` that reaches `tasks`.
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

/// A block of one batch's output, summed over one segment of the depth.
pub(super) struct Task {
    batch: usize,
    pub(super) rows: Range<usize>,
    pub(super) columns: Range<usize>,
    pub(super) depth: Range<usize>,
    /// Where the batch starts in each array.
    pub(super) lhs: *const u8,
    pub(super) rhs: *const u8,
    pub(super) output: *mut u8,
}

pub(super) struct Job<'a> {
    pub(super) plan: &'a Plan,
    lhs: Pointer,
    rhs: Pointer,
    output: Pointer,
    /// One more output for each segment but the first.
    partial_outputs: Pointer,
    epilogue: Option<(&'a Epilogue, Addresses<'a>)>,
    rows: Cut,
    columns: Cut,
}

impl<'a> Job<'a> {
    pub(super) fn new(
        plan: &'a Plan,
        tiling: &Tiling,
        [lhs, rhs, output, partial_outputs]: [Pointer; 4],
        epilogue: Option<(&'a Epilogue, Addresses<'a>)>,
        threads: usize,
    ) -> Self {
        let (rows, columns) = cut(plan, tiling, threads);
        Self { plan, lhs, rhs, output, partial_outputs, epilogue, rows, columns }
    }

    pub(super) fn task_count(&self) -> usize {
        self.plan.batches * self.plan.segments * self.rows.parts * self.columns.parts
    }

    pub(super) fn task(&self, mut index: usize) -> Task {
        let plan = self.plan;
        let mut digit = |base: usize| {
            let digit;
            (index, digit) = if base == 1 { (index, 0) } else { (index / base, index % base) };
            digit
        };
        let (columns, rows, segment) = (digit(self.columns.parts), digit(self.rows.parts), digit(plan.segments));
        let batch = index;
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

    /// Rows are finished in multiples of this, up to the last of a task.
    pub(super) fn row_multiple(&self) -> usize {
        if self.plan.is_transposed { EPILOGUE_COLUMN_MULTIPLE } else { 1 }
    }

    /// Turns the plan's rows and columns into the output's.
    fn orient<T>(&self, rows: T, columns: T) -> (T, T) {
        if self.plan.is_transposed { (columns, rows) } else { (rows, columns) }
    }

    /// The rows, counted through all batches, and the columns of the output that a block of a task's batch is.
    fn output_block(&self, task: &Task, rows: Range<usize>, columns: Range<usize>) -> [Range<usize>; 2] {
        let (rows, columns) = self.orient(rows, columns);
        let first = task.batch * self.orient(self.plan.rows, self.plan.columns).0;
        [first + rows.start..first + rows.end, columns]
    }

    /// Whether [`Self::finish`] goes through large arrays besides the output.
    pub(super) fn has_streams(&self) -> bool {
        self.plan.segments == 1 && self.epilogue.is_some_and(|(epilogue, _)| epilogue.has_streams())
    }

    /// Asks for what finishing a block of a task needs.
    pub(super) fn prefetch(&self, task: &Task, [rows, columns]: [Range<usize>; 2], upcoming: &mut Upcoming<'_>) {
        if let Some((epilogue, addresses)) = self.epilogue {
            let row_length = self.orient(self.plan.rows, self.plan.columns).1;
            epilogue.prefetch(addresses, self.output_block(task, rows, columns), row_length, upcoming);
        }
    }

    /// Reports that `rows` of a task are in the output.
    ///
    /// # Safety
    /// It is reported once, by the thread that runs the task.
    pub(super) unsafe fn finish(&self, task: &Task, rows: Range<usize>) {
        if let (Some((epilogue, addresses)), 1) = (self.epilogue, self.plan.segments) {
            let [rows, columns] = self.output_block(task, rows, task.columns.clone());
            // SAFETY: with one segment, the task owns this part of the output.
            unsafe { epilogue.kernel.call(addresses, [rows.start, rows.end], [columns.start, columns.end]) };
        }
    }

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
                    epilogue.kernel.call(addresses, [rows.start, rows.end], [0, columns]);
                }
            }
        });
    }
}

fn cut(plan: &Plan, tiling: &Tiling, threads: usize) -> (Cut, Cut) {
    let (column_unit, max_columns) = match plan.method {
        Method::Tiles => (tiling.panel_columns.max(EPILOGUE_COLUMN_MULTIPLE), tiling.block_columns),
        Method::SumScaledRows => (4 * EPILOGUE_COLUMN_MULTIPLE, matrix_vector::MAX_COLUMNS),
        Method::DotColumns => (EPILOGUE_COLUMN_MULTIPLE, matrix_vector::MAX_COLUMNS),
    };
    let mut columns = Cut::new(plan.columns, column_unit, max_columns);
    // The rows of a transposed plan are the columns of the epilogue.
    let row_unit = if plan.is_transposed { 3 * EPILOGUE_COLUMN_MULTIPLE } else { MAX_TILE_ROWS };
    let mut rows = Cut::new(plan.rows, row_unit, tiling.max_task_rows);
    if threads > 1 {
        let (others, tasks) = (plan.batches * plan.segments, threads * TASKS_PER_THREAD);
        // Threads that divide the rows each read all of the right operand. But they keep the rows that the kernels
        // before and after this one give them.
        if plan.depth.saturating_mul(plan.columns) <= plan.rows.saturating_mul(plan.depth + plan.columns) {
            rows.refine(others, threads, tasks.div_ceil(columns.parts), plan.rows / MIN_TASK_ROWS);
        }
        // Short rows of a matrix are read more slowly than long ones.
        let column_tasks = if plan.method == Method::SumScaledRows { threads } else { tasks };
        let min_columns = tiling.min_task_columns.min(plan.rows / rows.parts).max(1);
        columns.refine(others * rows.parts, threads, column_tasks, plan.columns.div_ceil(min_columns));
        let count = others * rows.parts * columns.parts;
        if count < tasks && !count.is_multiple_of(threads) {
            rows.refine(others * columns.parts, threads, threads, usize::MAX);
        }
    }
    (rows, columns)
}
