//! Reduction to upper Hessenberg form, `H = Q^H A Q`.

use std::ops::Range;

use executable::Workers;
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{MatMut, MatRef};

use crate::Result;
use crate::householder::{self, Block, Form, Side, make_reflector, reflect_left, reflect_right, unpack};
use crate::matrix::{Matrix, column_mut, copy};
use crate::parallel::{for_each, pass_task_count};
use crate::product::{Update, adjoint, multiply, plain};
use crate::scalar::{Scalar, zeros};
use crate::vector::{add_multiple, add_product, adjoint_product, subtract_product};

const PANEL_COLUMNS: usize = 32;
const MAX_UNBLOCKED_ORDER: usize = 64;

/// Replaces `matrix` by H, and returns Q, which has no rows unless it is wanted.
pub(super) fn decompose<T: Scalar>(
    matrix: &mut Matrix<T>,
    active: Range<usize>,
    wants_q: bool,
    workers: Workers<'_>,
) -> Result<Matrix<T>> {
    let order = matrix.rows;
    let (mut q, mut taus) = (Matrix::identity(if wants_q { order } else { 0 }, order)?, zeros(order)?);
    if active.len() < 2 {
        return Ok(q);
    }
    reduce(matrix.view_mut(), active.clone(), &mut taus, workers)?;
    let (rows, columns) = (active.start + 1..active.end, active.start..active.end - 1);
    if wants_q {
        let mut part = q.block_mut(rows.clone(), rows.clone());
        copy(part.rb_mut(), matrix.block(rows, columns.clone()));
        householder::expand(part, &taus[columns.clone()], workers)?;
    }
    columns.for_each(|index| matrix.column_mut(index)[index + 2..].fill(T::ZERO));
    Ok(q)
}

/// Reduces the `active` rows and columns, outside of which the matrix is triangular. Leaves the reflectors below H.
pub(super) fn reduce<T: Scalar>(
    mut matrix: MatMut<'_, T>,
    Range { mut start, end }: Range<usize>,
    taus: &mut [T],
    workers: Workers<'_>,
) -> Result {
    while end - start > MAX_UNBLOCKED_ORDER {
        reduce_panel(matrix.rb_mut().get_mut(..end, start..), &mut taus[start..start + PANEL_COLUMNS], start, workers)?;
        start += PANEL_COLUMNS;
    }
    let mut sum = zeros(end)?;
    for (step, next) in (start..end).zip(start + 1..end) {
        let (done, mut rest) = matrix.rb_mut().get_mut(..end, ..).split_at_col_mut(next);
        let column = &mut column_mut(done, step)[next..];
        taus[step] = make_reflector(column);
        reflect_right(&column[1..], taus[step], rest.rb_mut().get_mut(.., ..end - next), &mut sum);
        reflect_left(&column[1..], taus[step].conjugated(), rest.get_mut(next.., ..), workers)?;
    }
    Ok(())
}

/// Reduces the first columns of `matrix`, whose diagonal starts in row `start`.
///
/// The reflectors gather in a block `I - V T V^H`, together with `Y = A V T`. A column receives the block from both
/// sides only when its turn comes, and the rest of the matrix receives it at the end, by matrix products.
fn reduce_panel<T: Scalar>(matrix: MatMut<'_, T>, taus: &mut [T], start: usize, workers: Workers<'_>) -> Result {
    let (above, mut below) = matrix.split_at_row_mut(start + 1);
    let (length, width) = (below.nrows(), taus.len());
    let (mut block, mut y) = (Block::<T>::zeros(length, width)?, Matrix::zeros(length, width)?);
    let (mut overlaps, mut weights) = ([T::ZERO; PANEL_COLUMNS], [T::ZERO; PANEL_COLUMNS]);
    for (step, tau) in taus.iter_mut().enumerate() {
        let (column, vectors) = (column_mut(below.rb_mut(), step), block.vectors.block(0..length, 0..step));
        (0..step).for_each(|index| weights[index] = vectors[(step - 1, index)].conjugated());
        subtract_product(column, y.block(0..length, 0..step), &weights);
        adjoint_product(&mut overlaps, vectors, column);
        adjoint_product(&mut weights, block.triangle.block(0..step, 0..step), &overlaps[..step]);
        subtract_product(column, vectors, &weights);
        *tau = make_reflector(&mut column[step..]);

        let (earlier, v) = block.vectors.split_at_column(step, step);
        unpack(v, &column[step..]);
        adjoint_product(&mut overlaps, earlier, v);
        let (earlier, next) = y.split_at_column(0, step);
        add_product_in_parallel(next, *tau, below.rb().get(.., step + 1..length + 1), v, workers)?;
        add_product(next, -*tau, earlier, &overlaps);
        block.extend_triangle(*tau, &overlaps[..step]);
    }
    let (rest, vectors) =
        (below.rb_mut().get_mut(.., width..length + 1), block.vectors.block(width - 1..length, 0..width));
    multiply(rest, Update::Subtract, plain(y.view()), adjoint(vectors), workers)?;
    block.apply(Side::Right, Form::Plain, above.get_mut(.., 1..length + 1), workers)?;
    block.apply(Side::Left, Form::Adjoint, below.get_mut(.., width..), workers)
}

fn add_product_in_parallel<T: Scalar>(
    y: &mut [T],
    factor: T,
    matrix: MatRef<'_, T>,
    x: &[T],
    workers: Workers<'_>,
) -> Result {
    let (rows, columns) = matrix.shape();
    let tasks = pass_task_count::<T>(rows * columns);
    let (width, mut partials) = (columns.div_ceil(tasks), Matrix::zeros(rows, tasks)?);
    for_each(workers, x.chunks(width).zip(partials.elements.chunks_mut(rows)).enumerate(), |(task, (x, partial))| {
        add_product(partial, T::ONE, matrix.subcols(task * width, x.len()), x);
        Ok(())
    })?;
    (0..tasks).for_each(|task| add_multiple(y, factor, partials.column(task)));
    Ok(())
}
