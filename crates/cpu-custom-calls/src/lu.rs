//! LU factorization. faer's own chooses other complex pivots than LAPACK, and divides by zero ones.

use executable::{CallSite, HandlerError};
use faer::linalg::matmul::matmul;
use faer::linalg::triangular_solve::solve_unit_lower_triangular_in_place;
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Accum, MatMut, Par, unzip, zip};
use hlo_ir::ElementType;

use crate::scalar::Scalar;
use crate::site::{Batch, Handler, expect_shapes, nth, nth_matrix_mut};

/// Narrower products cost faer more to dispatch than to compute.
const MAX_UNBLOCKED_COLUMNS: usize = 8;

pub(crate) fn getrf<T: Scalar>(site: &CallSite) -> Result<Handler, HandlerError> {
    let batch = Batch::of_operand(site, 0)?;
    let (rows, columns, steps) = (batch.rows, batch.columns, batch.rows.min(batch.columns));
    let matrix = || batch.shape(T::TYPE, &[rows, columns]);
    expect_shapes(site, &[matrix()], &[matrix(), batch.shape(ElementType::S32, &[steps]), batch.info()])?;
    Ok(Box::new(move |call| {
        let matrices = call.result_from_operand::<T>(0, 0)?;
        let (pivots, infos) = (call.result::<i32>(1)?, call.result::<i32>(2)?);
        for (index, info) in infos.iter_mut().enumerate() {
            let mut matrix = nth_matrix_mut(matrices, index, rows, columns);
            factor(matrix.rb_mut(), nth(pivots, index, steps));
            *info = (0..steps).find(|&step| matrix[(step, step)].pivot_size() == 0.0).map_or(0, |step| step as i32 + 1);
        }
        pivots.iter_mut().for_each(|pivot| *pivot += 1);
        Ok(())
    }))
}

/// Halves the columns recursively, so that nearly all work is in products. Pivots count from zero.
pub(crate) fn factor<T: Scalar>(mut matrix: MatMut<'_, T>, pivots: &mut [i32]) {
    if matrix.ncols() <= MAX_UNBLOCKED_COLUMNS || pivots.len() <= 1 {
        return eliminate(matrix, pivots);
    }
    let half = pivots.len() / 2;
    let (first, second) = pivots.split_at_mut(half);
    factor(matrix.rb_mut().subcols_mut(0, half), first);
    swap_rows(matrix.rb_mut().get_mut(.., half..), first);
    let (l11, mut u12, l21, mut rest) = matrix.split_at_mut(half, half);
    solve_unit_lower_triangular_in_place(l11.rb(), u12.rb_mut(), Par::Seq);
    matmul(rest.rb_mut(), Accum::Add, l21.rb(), u12.rb(), T::of_real(-1.0), Par::Seq);
    factor(rest, second);
    swap_rows(l21, second);
    second.iter_mut().for_each(|pivot| *pivot += half as i32);
}

/// Factors one column after another.
fn eliminate<T: Scalar>(mut matrix: MatMut<'_, T>, pivots: &mut [i32]) {
    for (step, pivot_row) in pivots.iter_mut().enumerate() {
        let sizes = matrix.rb().get(step.., step).iter().map(|element| element.pivot_size()).zip(step..);
        let (size, row) = sizes.reduce(|best, next| if next.0 > best.0 { next } else { best }).expect("a row is left");
        *pivot_row = row as i32;
        swap_rows(matrix.rb_mut().get_mut(step.., ..), &[(row - step) as i32]);
        let (pivot, heads, mut factors, rest) = matrix.rb_mut().get_mut(step.., step..).split_at_mut(1, 1);
        if size != 0.0 {
            factors.rb_mut().col_mut(0).iter_mut().for_each(|element| *element = element.over(pivot[(0, 0)]));
        }
        for (column, &head) in rest.col_iter_mut().zip(heads.rb().row(0).iter()) {
            zip!(column, factors.rb().col(0)).for_each(|unzip!(element, factor)| *element -= *factor * head);
        }
    }
}

fn swap_rows<T: Scalar>(matrix: MatMut<'_, T>, pivots: &[i32]) {
    for mut column in matrix.col_iter_mut() {
        for (row, other) in pivots.iter().map(|&pivot| pivot as usize).enumerate() {
            (column[row], column[other]) = (column[other], column[row]);
        }
    }
}
