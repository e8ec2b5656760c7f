//! Hermitian matrices: their tridiagonal form, eigenvalues and eigenvectors.

mod reduce;
mod tridiagonal_eigen;

use executable::{CallSite, Element, Workers};
use faer::reborrow::ReborrowMut;

use crate::Result;
use crate::householder::{self, Form, Side};
use crate::matrix::{Matrix, view, view_mut};
use crate::parallel::for_each_matrix;
use crate::rank_one::ascending;
use crate::scalar::{Scalar, all_finite, fill_with_nan, normalize, zeros};
use crate::site::{Batch, Handler, NO_CONVERGENCE, expect_shapes, letter};

pub(crate) fn sytrd<T: Scalar>(site: &CallSite) -> Result<Handler> {
    let batch = Batch::of_operand(site, 0)?;
    let (order, steps, is_upper) = (batch.rows, batch.rows.saturating_sub(1), letter(site, "uplo", "LU")? == 'U');
    let [main, off] = [order, steps].map(|length| batch.shape(T::Part::TYPE, &[length]));
    let results = [batch.shape(T::TYPE, &[order, order]), main, off, batch.shape(T::TYPE, &[steps]), batch.info()];
    expect_shapes(site, &results[..1], &results)?;
    Ok(Box::new(move |call| {
        let (main, off) = (call.result::<T::Part>(1)?, call.result::<T::Part>(2)?);
        let arrays = (call.result_from_operand::<T>(0, 0)?, main, off, call.result::<T>(3)?);
        call.result::<i32>(4)?.fill(0);
        let work = batch.factorization_work();
        for_each_matrix(call.workers(), batch.count, work, arrays, |(matrix, main, off, taus), workers| {
            // LAPACK reduces an upper triangle from the last column back. That is the reduction of the lower triangle
            // of the matrix with its rows and columns reversed.
            if is_upper {
                matrix.reverse();
            }
            reduce::to_tridiagonal(view_mut(matrix, order, order), taus, workers)?;
            if is_upper {
                matrix.reverse();
                taus.reverse();
            }
            read_diagonal(main, matrix, order, 0);
            read_diagonal(off, matrix, order, if is_upper { order } else { 1 });
            Ok(())
        })
    }))
}

fn read_diagonal<T: Scalar, P: Scalar>(to: &mut [P], matrix: &[T], order: usize, start: usize) {
    to.iter_mut().enumerate().for_each(|(index, slot)| *slot = matrix[start + index * (order + 1)].cast());
}

pub(crate) fn syevd<T: Scalar>(site: &CallSite) -> Result<Handler> {
    let batch = Batch::of_operand(site, 0)?;
    let order = batch.rows;
    let (is_upper, has_vectors) = (letter(site, "uplo", "LU")? == 'U', letter(site, "mode", "VN")? == 'V');
    let results = [batch.shape(T::TYPE, &[order, order]), batch.shape(T::Part::TYPE, &[order]), batch.info()];
    expect_shapes(site, &results[..1], &results)?;
    Ok(Box::new(move |call| {
        let arrays = (call.result_from_operand::<T>(0, 0)?, call.result::<T::Part>(1)?, call.result::<i32>(2)?);
        let work = batch.factorization_work().saturating_mul(8);
        for_each_matrix(call.workers(), batch.count, work, arrays, |(matrix, values, info), workers| {
            let lower = lower_triangle(matrix, order, is_upper)?;
            info[0] = 0;
            if order > 0 && !decompose(lower, values, has_vectors.then_some(&mut *matrix), workers)? {
                info[0] = NO_CONVERGENCE;
                fill_with_nan(values);
                fill_with_nan(matrix);
            }
            Ok(())
        })
    }))
}

/// Copies what LAPACK reads of a Hermitian matrix: one triangle, without the imaginary parts of the diagonal.
fn lower_triangle<T: Scalar>(matrix: &[T], order: usize, is_upper: bool) -> Result<Matrix<T>> {
    let (stored, mut lower) = (view(matrix, order, order), Matrix::zeros(order, order)?);
    for index in 0..order {
        let column = &mut lower.column_mut(index)[index..];
        if is_upper {
            column.iter_mut().zip(index..).for_each(|(slot, row)| *slot = stored[(index, row)].conjugated());
        } else {
            column.copy_from_slice(&matrix[index * (order + 1)..(index + 1) * order]);
        }
        column[0] = T::of_real(column[0].real_part());
    }
    Ok(lower)
}

/// Returns whether the matrix is finite and the iteration converged.
fn decompose<T: Scalar>(
    mut lower: Matrix<T>,
    values: &mut [T::Part],
    vectors: Option<&mut [T]>,
    workers: Workers<'_>,
) -> Result<bool> {
    let order = lower.rows;
    if !all_finite(&lower.elements) {
        return Ok(false);
    }
    let unscale = normalize(&mut lower.elements);
    let (mut taus, mut diagonals) = (zeros(order - 1)?, zeros::<f64>(2 * order - 1)?);
    reduce::to_tridiagonal(lower.view_mut(), &mut taus, workers)?;
    let (main, off) = diagonals.split_at_mut(order);
    read_diagonal(main, &lower.elements, order, 0);
    read_diagonal(off, &lower.elements, order, 1);
    let mut basis = Matrix::<T::Part>::zeros(if vectors.is_some() { order } else { 0 }, order)?;
    if !tridiagonal_eigen::solve(main, off, basis.view_mut(), workers)? {
        return Ok(false);
    }
    let sorted = ascending(main);
    values.iter_mut().zip(&sorted).for_each(|(value, &index)| *value = Scalar::of_real(main[index] * unscale));
    if let Some(vectors) = vectors {
        for (vector, &index) in vectors.chunks_mut(order).zip(&sorted) {
            vector.iter_mut().zip(basis.column(index)).for_each(|(to, from)| *to = from.cast());
        }
        let (reflectors, mut vectors) = (lower.block(1..order, 0..order - 1), view_mut(vectors, order, order));
        householder::apply((reflectors, &taus), Side::Left, Form::Plain, vectors.rb_mut().get_mut(1.., ..), workers)?;
    }
    Ok(true)
}
