//! Splits work into tasks for the threads of the execution.
//!
//! How work is split follows from shapes alone, and partial results are combined in the order of the tasks. So every
//! number of threads gives the same bits.

use std::iter;
use std::sync::{Mutex, OnceLock, PoisonError};

use executable::Workers;
use faer::MatMut;

use crate::Result;
use crate::scalar::Scalar;

const MAX_TASKS: usize = 64;

/// The bytes of a matrix that a task of a pass over it should read: a few microseconds of work.
const MIN_PASS_BYTES: usize = 128 << 10;

/// The multiplications in a task of a batch.
const MIN_BATCH_WORK: usize = 1 << 14;

/// What any routine costs besides its multiplications, counted in multiplications.
const CALL_WORK: usize = 256;

/// In a short batch, a matrix with this much work is better shared among the threads than given to one.
const MIN_SHARED_WORK: usize = 1 << 24;
const MAX_SHORT_BATCH: usize = 8;

/// A power of two, which divides evenly among the usual numbers of threads.
pub(crate) fn task_count(work: usize, min_work_per_task: usize) -> usize {
    1 << (work / min_work_per_task).clamp(1, MAX_TASKS).ilog2()
}

/// The number of tasks for one pass over `elements` of a matrix.
pub(crate) fn pass_task_count<T: Scalar>(elements: usize) -> usize {
    task_count(elements * size_of::<T>(), MIN_PASS_BYTES).min(MAX_TASKS / 4)
}

/// Runs `task` on each item, in parallel.
pub(crate) fn for_each<I: Send>(
    workers: Workers<'_>,
    items: impl IntoIterator<Item = I>,
    task: impl Fn(I) -> Result + Sync,
) -> Result {
    let slots: Vec<_> = items.into_iter().map(|item| Mutex::new(Some(item))).collect();
    let take = |index: usize| slots[index].lock().unwrap_or_else(PoisonError::into_inner).take();
    try_run(workers, slots.len(), &|index| task(take(index).expect("each task runs once")))
}

fn try_run(workers: Workers<'_>, count: usize, task: &(dyn Fn(usize) -> Result + Sync)) -> Result {
    let failure = OnceLock::new();
    workers.run(count, &|index| {
        if let Err(error) = task(index) {
            failure.get_or_init(|| error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}

/// Strips of at most `width` columns, each with the index of its first column.
pub(crate) fn column_strips<T>(matrix: MatMut<'_, T>, width: usize) -> impl Iterator<Item = (usize, MatMut<'_, T>)> {
    let (columns, mut rest) = (matrix.ncols(), Some(matrix));
    (0..columns).step_by(width.max(1)).map_while(move |start| {
        let (strip, later) = rest.take()?.split_at_col_mut(width.min(columns - start));
        rest = Some(later);
        Some((start, strip))
    })
}

/// Strips of at most `height` rows, each with the index of its first row.
pub(crate) fn row_strips<T>(matrix: MatMut<'_, T>, height: usize) -> impl Iterator<Item = (usize, MatMut<'_, T>)> {
    column_strips(matrix.transpose_mut(), height).map(|(start, strip)| (start, strip.transpose_mut()))
}

/// Arrays that hold the same number of elements for each matrix of a batch.
pub(crate) trait Batched: Send + Sized {
    /// Cuts the arrays of `count` matrices into groups of `group_size`. Empty groups follow without end.
    fn groups(self, count: usize, group_size: usize) -> impl Iterator<Item = Self>;
}

impl<T: Send> Batched for &mut [T] {
    fn groups(mut self, count: usize, group_size: usize) -> impl Iterator<Item = Self> {
        let length = self.len() / count * group_size;
        iter::from_fn(move || self.split_off_mut(..length.min(self.len())))
    }
}

impl<T: Sync> Batched for &[T] {
    fn groups(mut self, count: usize, group_size: usize) -> impl Iterator<Item = Self> {
        let length = self.len() / count * group_size;
        iter::from_fn(move || self.split_off(..length.min(self.len())))
    }
}

macro_rules! batched_tuples {
    ($(($($array:ident $position:tt),*))*) => {$(
        impl<$($array: Batched),*> Batched for ($($array,)*) {
            fn groups(self, count: usize, group_size: usize) -> impl Iterator<Item = Self> {
                let mut groups = ($(self.$position.groups(count, group_size),)*);
                iter::from_fn(move || Some(($(groups.$position.next()?,)*)))
            }
        }
    )*};
}

batched_tuples!((A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4) (A 0, B 1, C 2, D 3, E 4, F 5));

/// Runs `routine` on the part of `arrays` that belongs to each of `count` matrices, which take about `work`
/// multiplications each. Either the matrices run in parallel, or `routine` is given the threads.
pub(crate) fn for_each_matrix<B: Batched>(
    workers: Workers<'_>,
    count: usize,
    work: usize,
    arrays: B,
    routine: impl Fn(B, Workers<'_>) -> Result + Sync,
) -> Result {
    if count == 0 {
        return Ok(());
    }
    let run_group = |arrays: B, size: usize, workers: Workers<'_>| {
        arrays.groups(size, 1).take(size).try_for_each(|arrays| routine(arrays, workers))
    };
    let tasks = task_count(work.saturating_add(CALL_WORK).saturating_mul(count), MIN_BATCH_WORK).min(count);
    if tasks == 1 || (work >= MIN_SHARED_WORK && count <= MAX_SHORT_BATCH) {
        return run_group(arrays, count, workers);
    }
    let group_size = count.div_ceil(tasks);
    let sizes = (0..count).step_by(group_size).map(|start| group_size.min(count - start));
    for_each(workers, sizes.zip(arrays.groups(count, group_size)), |(size, arrays)| {
        run_group(arrays, size, Workers::default())
    })
}
