//! Reduction to real upper bidiagonal form, by reflectors from the left and from the right in turn.
//!
//! A reflector `u` from the left subtracts `u y^H`, where `y = tau A^H u`. One `v` from the right subtracts `x v^H`,
//! where `x = tau A v`. The subtractions of a panel of columns are put off and done as one matrix product. Until then the
//! matrix stands for `A - P Q^H`, where P holds each `u` and `x`, and Q each `y` and `v`, in alternate columns.
//!
//! Both `A^H u` and `A v` come from one pass over the matrix (Howell and others, 2008). An element of the reflected row
//! `c` is known as soon as its column has been multiplied by `u`, and `v` is `c` but for its first element and a factor.

use executable::Workers;
use faer::MatRef;

use crate::Result;
use crate::householder::{make_reflector, unpack};
use crate::matrix::{Matrix, column};
use crate::parallel::{for_each, pass_task_count};
use crate::product::{Update, adjoint, multiply, plain};
use crate::scalar::{Scalar, zeros};
use crate::vector::{GROUP, add_multiple, add_product, adjoint_product, subtract_product, two_sided_products};

const PANEL_COLUMNS: usize = 16;

/// Leaves the main diagonal on that of `matrix`, above the reflectors from the left. Leaves the other diagonal on that
/// of `right`, above the reflectors from the right, which start at the second column of the matrix.
pub(super) fn to_bidiagonal<T: Scalar>(
    matrix: &mut Matrix<T>,
    left_taus: &mut [T],
    right: &mut Matrix<T>,
    right_taus: &mut [T],
    workers: Workers<'_>,
) -> Result {
    let (rows, columns, width) = (matrix.rows, matrix.columns, 2 * PANEL_COLUMNS.min(matrix.columns));
    let (mut p, mut q, mut sum) = (Matrix::zeros(rows, width)?, Matrix::zeros(columns, width)?, zeros(rows)?);
    let mut weights = [T::ZERO; 2 * PANEL_COLUMNS];
    for (step, left_tau) in left_taus.iter_mut().enumerate() {
        let (used, next) = (2 * (step % PANEL_COLUMNS), step + 1);
        if used == 0 && step > 0 {
            let (lhs, rhs) = (plain(p.block(step..rows, 0..width)), adjoint(q.block(step..columns, 0..width)));
            multiply(matrix.block_mut(step..rows, step..columns), Update::Subtract, lhs, rhs, workers)?;
        }
        let current = &mut matrix.column_mut(step)[step..];
        (0..used).for_each(|index| weights[index] = q[(step, index)].conjugated());
        subtract_product(current, p.block(step..rows, 0..used), &weights);
        *left_tau = make_reflector(current);
        let Some(right_tau) = right_taus.get_mut(step) else { break };
        unpack(&mut p.column_mut(used)[step..], current);

        // The pending corrections go into `y` and `c` first, and the pass adds the terms of the stored matrix.
        let (u, c) = (&p.column(used)[step..], &mut right.column_mut(step)[step..]);
        let (earlier, y) = q.split_at_column(next, used);
        y.fill(T::ZERO);
        adjoint_product(&mut weights, p.block(step..rows, 0..used), u);
        subtract_product(y, earlier, &weights);
        (0..used).for_each(|index| weights[index] = p[(step, index)].conjugated());
        subtract_product(c, earlier, &weights);
        let sum = &mut sum[step..];
        pass(matrix.block(step..rows, next..columns), u, *left_tau, [y, c, sum], workers)?;
        let head = c[0];
        *right_tau = make_reflector(c);
        unpack(&mut q.column_mut(used + 1)[next..], c);

        let (rest, v) = (matrix.block(next..rows, next..columns), &q.column(used + 1)[next..]);
        let (earlier, x) = p.split_at_column(next, used + 1);
        x.fill(T::ZERO);
        if *right_tau == T::ZERO {
            continue;
        }
        if c[0].size() > T::MIN_NORMAL.sqrt() {
            let factor = right_tau.over(head - c[0]);
            let terms = x.iter_mut().zip(&sum[1..]).zip(column(rest, 0));
            terms.for_each(|((x, &sum), &first)| *x = (sum - c[0] * first) * factor);
        } else {
            // The row is so small that its products with the matrix may have underflowed.
            add_product(x, *right_tau, rest, v);
        }
        adjoint_product(&mut weights, q.block(next..columns, 0..used + 1), v);
        add_product(x, -*right_tau, earlier, &weights);
    }
    Ok(())
}

/// [`two_sided_products`] on strips of columns in parallel, starting from a `sum` of zero.
fn pass<T: Scalar>(matrix: MatRef<'_, T>, u: &[T], tau: T, [y, c, sum]: [&mut [T]; 3], workers: Workers<'_>) -> Result {
    let (rows, columns) = matrix.shape();
    let tasks = pass_task_count::<T>(rows * columns);
    sum.fill(T::ZERO);
    if tasks == 1 {
        two_sided_products(matrix, u, tau, [y, c, sum]);
        return Ok(());
    }
    let (width, mut partials) = (columns.div_ceil(tasks).next_multiple_of(GROUP), Matrix::zeros(rows, tasks)?);
    let strips = y.chunks_mut(width).zip(c.chunks_mut(width)).zip(partials.elements.chunks_mut(rows));
    for_each(workers, strips.enumerate(), |(task, ((y, c), partial))| {
        two_sided_products(matrix.subcols(task * width, y.len()), u, tau, [y, c, partial]);
        Ok(())
    })?;
    (0..tasks).for_each(|task| add_multiple(sum, T::ONE, partials.column(task)));
    Ok(())
}
