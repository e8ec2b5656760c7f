//! Cholesky factorization.

use executable::{CallSite, Workers};
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Conj, MatMut};

use crate::Result;
use crate::matrix::{column_mut, view_mut};
use crate::parallel::for_each_matrix;
use crate::product::{Factor, adjoint, plain, subtract_from_lower};
use crate::scalar::Scalar;
use crate::site::{Batch, Handler, expect_shapes, letter};
use crate::triangular::{Diagonal, solve_lower};
use crate::vector::{divide, subtract_product};

const MAX_UNBLOCKED_ORDER: usize = 64;

pub(crate) fn potrf<T: Scalar>(site: &CallSite) -> Result<Handler> {
    let batch = Batch::of_operand(site, 0)?;
    let (order, is_upper) = (batch.rows, letter(site, "uplo", "LU")? == 'U');
    let results = [batch.shape(T::TYPE, &[order, order]), batch.info()];
    expect_shapes(site, &results[..1], &results)?;
    // The transpose of an upper factor is the lower factor of the transposed matrix.
    let orient = move |matrix: &mut [T]| {
        for column in (0..order).filter(|_| is_upper) {
            (0..column).for_each(|row| matrix.swap(column * order + row, row * order + column));
        }
    };
    Ok(Box::new(move |call| {
        let arrays = (call.result_from_operand::<T>(0, 0)?, call.result::<i32>(1)?);
        for_each_matrix(call.workers(), batch.count, batch.factorization_work(), arrays, |(matrix, info), workers| {
            orient(matrix);
            info[0] = factor(view_mut(matrix, order, order), workers)?.map_or(0, |row| row as i32 + 1);
            orient(matrix);
            Ok(())
        })
    }))
}

/// Factors the lower triangle in place. Stops at the first row whose pivot is not positive, and returns it.
fn factor<T: Scalar>(matrix: MatMut<'_, T>, workers: Workers<'_>) -> Result<Option<usize>> {
    if matrix.nrows() <= MAX_UNBLOCKED_ORDER {
        return Ok(factor_by_columns(matrix));
    }
    let half = (matrix.nrows() / 2).next_multiple_of(16);
    let (mut l11, _, mut l21, mut rest) = matrix.split_at_mut(half, half);
    if let Some(row) = factor(l11.rb_mut(), workers)? {
        return Ok(Some(row));
    }
    solve_lower(Factor(l11.rb(), Conj::Yes), Diagonal::Stored, l21.rb_mut().transpose_mut(), workers)?;
    subtract_from_lower(rest.rb_mut(), plain(l21.rb()), adjoint(l21.rb()), workers)?;
    Ok(factor(rest, workers)?.map(|row| half + row))
}

fn factor_by_columns<T: Scalar>(mut matrix: MatMut<'_, T>) -> Option<usize> {
    let mut weights = [T::ZERO; MAX_UNBLOCKED_ORDER];
    for step in 0..matrix.nrows() {
        let (done, rest) = matrix.rb_mut().get_mut(step.., ..).split_at_col_mut(step);
        (0..step).for_each(|earlier| weights[earlier] = done[(0, earlier)].conjugated());
        let column = column_mut(rest, 0);
        subtract_product(column, done.rb(), &weights);
        let pivot = column[0].real_part();
        if pivot <= 0.0 || pivot.is_nan() {
            return Some(step);
        }
        let root = T::of_real(pivot.sqrt());
        column[0] = root;
        divide(&mut column[1..], root);
    }
    None
}
