//! Products of matrices, cut into tiles that faer computes in parallel.

use executable::Workers;
use faer::linalg::matmul::matmul_with_conj;
use faer::reborrow::ReborrowMut;
use faer::{Accum, Conj, MatMut, MatRef, Par};

use crate::Result;
use crate::matrix::{Matrix, column_mut};
use crate::parallel::{column_strips, for_each, row_strips, task_count};
use crate::scalar::Scalar;
use crate::vector::add_multiple;

/// The multiplications of a task times the bytes of an element: some tens of microseconds of work.
const MIN_TASK_WORK: usize = 4 << 20;

/// faer's kernels are fastest on a multiple of this many rows.
const TILE_ROWS: usize = 48;

/// A matrix that enters a product, perhaps conjugated.
#[derive(Clone, Copy)]
pub(crate) struct Factor<'a, T>(pub(crate) MatRef<'a, T>, pub(crate) Conj);

pub(crate) fn plain<T>(matrix: MatRef<'_, T>) -> Factor<'_, T> {
    Factor(matrix, Conj::No)
}

pub(crate) fn adjoint<T>(matrix: MatRef<'_, T>) -> Factor<'_, T> {
    Factor(matrix.transpose(), Conj::Yes)
}

impl<T> Factor<'_, T> {
    fn rows(self, first: usize, count: usize) -> Self {
        Self(self.0.subrows(first, count), self.1)
    }

    fn columns(self, first: usize, count: usize) -> Self {
        Self(self.0.subcols(first, count), self.1)
    }
}

/// What a product does to its destination.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Update {
    Replace,
    Subtract,
}

#[inline(never)]
fn multiply_tile<T: Scalar>(to: MatMut<'_, T>, update: Update, lhs: Factor<'_, T>, rhs: Factor<'_, T>) {
    let (accumulation, sign) = if update == Update::Replace { (Accum::Replace, T::ONE) } else { (Accum::Add, -T::ONE) };
    matmul_with_conj(to, accumulation, lhs.0, lhs.1, rhs.0, rhs.1, sign, Par::Seq);
}

pub(crate) fn product<T: Scalar>(lhs: Factor<'_, T>, rhs: Factor<'_, T>, workers: Workers<'_>) -> Result<Matrix<T>> {
    let mut result = Matrix::zeros(lhs.0.nrows(), rhs.0.ncols())?;
    multiply(result.view_mut(), Update::Replace, lhs, rhs, workers)?;
    Ok(result)
}

pub(crate) fn multiply<T: Scalar>(
    mut to: MatMut<'_, T>,
    update: Update,
    lhs: Factor<'_, T>,
    rhs: Factor<'_, T>,
    workers: Workers<'_>,
) -> Result {
    if to.row_stride().unsigned_abs() > to.col_stride().unsigned_abs() && to.col_stride() != 0 {
        let [lhs, rhs] = [rhs, lhs].map(|factor| Factor(factor.0.transpose(), factor.1));
        return multiply(to.transpose_mut(), update, lhs, rhs, workers);
    }
    let (rows, columns, depth) = (to.nrows(), to.ncols(), lhs.0.ncols());
    let tasks = task_count((rows * columns).saturating_mul(depth * size_of::<T>()), MIN_TASK_WORK);
    if tasks == 1 {
        multiply_tile(to, update, lhs, rhs);
        return Ok(());
    }
    let [height, width, run] = tile_shape([rows, columns, depth], tasks);
    // Each run of the depth but the first goes to a matrix of its own.
    let mut partials = Matrix::zeros(rows, columns * (depth.div_ceil(run) - 1))?;
    let later_runs = column_strips(partials.view_mut(), columns).map(|(_, partial)| (partial, Update::Replace));
    let mut tiles = Vec::with_capacity(tasks);
    for (index, (destination, update)) in [(to.rb_mut(), update)].into_iter().chain(later_runs).enumerate() {
        let length = run.min(depth - index * run);
        let (lhs, rhs) = (lhs.columns(index * run, length), rhs.rows(index * run, length));
        for (row, strip) in row_strips(destination, height) {
            for (column, tile) in column_strips(strip, width) {
                tiles.push((lhs.rows(row, tile.nrows()), rhs.columns(column, tile.ncols()), tile, update));
            }
        }
    }
    for_each(workers, tiles, |(lhs, rhs, tile, update)| {
        multiply_tile(tile, update, lhs, rhs);
        Ok(())
    })?;
    let sign = if update == Update::Replace { T::ONE } else { -T::ONE };
    for index in 0..partials.columns {
        let mut target = to.rb_mut().col_mut(index % columns);
        match target.rb_mut().try_as_col_major_mut() {
            Some(target) => add_multiple(target.as_slice_mut(), sign, partials.column(index)),
            None => target.iter_mut().zip(partials.column(index)).for_each(|(sum, &term)| *sum += sign * term),
        }
    }
    Ok(())
}

/// Halves the longest side of a product until there are `tasks` tiles. Cutting the rows is cheapest, since tiles in
/// the same rows each pack the same part of the left factor. Cutting the depth is dearest, since it leaves sums to add.
fn tile_shape([mut rows, mut columns, mut depth]: [usize; 3], tasks: usize) -> [usize; 3] {
    for _ in 0..tasks.ilog2() {
        if rows > 2 * TILE_ROWS && 2 * rows >= columns && 4 * rows >= depth {
            rows = rows.div_ceil(2).next_multiple_of(TILE_ROWS / 3);
        } else if 2 * columns >= depth {
            columns = columns.div_ceil(2).next_multiple_of(4);
        } else {
            depth = depth.div_ceil(2);
        }
    }
    [rows, columns, depth]
}

/// Subtracts a product from the lower triangle of `to`, which is stored by columns, and leaves the rest alone.
pub(crate) fn subtract_from_lower<T: Scalar>(
    to: MatMut<'_, T>,
    lhs: Factor<'_, T>,
    rhs: Factor<'_, T>,
    workers: Workers<'_>,
) -> Result {
    let height = if to.nrows() > 8 * TILE_ROWS { 2 * TILE_ROWS } else { TILE_ROWS };
    let workers = if to.nrows() > height + height / 2 { workers } else { Workers::default() };
    for_each(workers, row_strips(to, height), |(first, strip)| {
        let (height, (before, mut square)) = (strip.nrows(), strip.split_at_col_mut(first));
        let lhs = lhs.rows(first, height);
        multiply_tile(before, Update::Subtract, lhs, rhs.columns(0, first));
        let mut terms = Matrix::zeros(height, height)?;
        multiply_tile(terms.view_mut(), Update::Replace, lhs, rhs.columns(first, height));
        for index in 0..height {
            let target = &mut column_mut(square.rb_mut(), index)[index..];
            target.iter_mut().zip(&terms.column(index)[index..]).for_each(|(element, &term)| *element -= term);
        }
        Ok(())
    })
}
