//! Triangular solves and Cholesky factorization.

use executable::{CallSite, HandlerError};
use faer::linalg::matmul::triangular::{BlockStructure, matmul_with_conj};
use faer::linalg::triangular_solve::{
    solve_lower_triangular_in_place_with_conj, solve_unit_lower_triangular_in_place_with_conj,
};
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Accum, Conj, Mat, MatMut, Par};

use crate::scalar::Scalar;
use crate::site::{Batch, Handler, expect_shapes, letter, nth_matrix, nth_matrix_mut};

/// Smaller products cost faer more to dispatch than to compute: recursing at order 8 takes over a microsecond.
const MAX_UNBLOCKED_ORDER: usize = 12;

pub(crate) fn trsm<T: Scalar>(site: &CallSite) -> Result<Handler, HandlerError> {
    let batch = Batch::of_operand(site, 1)?;
    let (on_right, is_unit) = (letter(site, "side", "LR")? == 'R', letter(site, "diag", "NU")? == 'U');
    let transposition = letter(site, "trans_x", "NTC")?;
    let conjugation = if transposition == 'C' { Conj::Yes } else { Conj::No };
    // Transposing both sides moves the triangle to the left, and reversing them makes it lower.
    let transposed = (transposition != 'N') != on_right;
    let reversed = (letter(site, "uplo", "LU")? == 'U') != transposed;
    let order = if on_right { batch.columns } else { batch.rows };
    let sides = || batch.shape(T::TYPE, &[batch.rows, batch.columns]);
    expect_shapes(site, &[batch.shape(T::TYPE, &[order, order]), sides()], &[sides()])?;
    Ok(Box::new(move |call| {
        let (triangles, sides) = (call.operand::<T>(0)?, call.result_from_operand::<T>(0, 1)?);
        for index in 0..batch.count {
            let triangle = nth_matrix(triangles, index, order, order);
            let triangle = if transposed { triangle.transpose() } else { triangle };
            let side = nth_matrix_mut(sides, index, batch.rows, batch.columns);
            let side = if on_right { side.transpose_mut() } else { side };
            let (triangle, side) =
                if reversed { (triangle.reverse_rows_and_cols(), side.reverse_rows_mut()) } else { (triangle, side) };
            if is_unit {
                solve_unit_lower_triangular_in_place_with_conj(triangle, conjugation, side, Par::Seq);
            } else {
                solve_lower_triangular_in_place_with_conj(triangle, conjugation, side, Par::Seq);
            }
        }
        Ok(())
    }))
}

pub(crate) fn potrf<T: Scalar>(site: &CallSite) -> Result<Handler, HandlerError> {
    let batch = Batch::of_operand(site, 0)?;
    let (order, is_upper) = (batch.rows, letter(site, "uplo", "LU")? == 'U');
    let matrix = || batch.shape(T::TYPE, &[order, order]);
    expect_shapes(site, &[matrix()], &[matrix(), batch.info()])?;
    Ok(Box::new(move |call| {
        let matrices = call.result_from_operand::<T>(0, 0)?;
        // On AVX2, faer's product into a triangle can write beyond it, and the other triangle must be kept.
        let mut copy = (order > MAX_UNBLOCKED_ORDER).then(|| Mat::<T>::zeros(order, order));
        for (index, info) in call.result::<i32>(1)?.iter_mut().enumerate() {
            let matrix = nth_matrix_mut(matrices, index, order, order);
            let mut matrix = if is_upper { matrix.transpose_mut() } else { matrix };
            let outcome = match &mut copy {
                None => cholesky_by_columns(matrix),
                Some(copy) => {
                    copy.copy_from(matrix.rb());
                    let outcome = cholesky(copy.as_mut());
                    matrix.copy_from_triangular_lower(copy.as_ref());
                    outcome
                }
            };
            *info = outcome.err().map_or(0, |row| row as i32 + 1);
        }
        Ok(())
    }))
}

/// Factors the lower triangle in place. Fails with the first row whose pivot is not positive.
fn cholesky<T: Scalar>(matrix: MatMut<'_, T>) -> Result<(), usize> {
    use BlockStructure::{Rectangular, TriangularLower};
    if matrix.nrows() <= MAX_UNBLOCKED_ORDER {
        return cholesky_by_columns(matrix);
    }
    let half = matrix.nrows() / 2;
    let (mut l11, _, mut l21, mut rest) = matrix.split_at_mut(half, half);
    cholesky(l11.rb_mut())?;
    solve_lower_triangular_in_place_with_conj(l11.rb(), Conj::Yes, l21.rb_mut().transpose_mut(), Par::Seq);
    matmul_with_conj(
        rest.rb_mut(),
        TriangularLower,
        Accum::Add,
        l21.rb(),
        Rectangular,
        Conj::No,
        l21.rb().transpose(),
        Rectangular,
        Conj::Yes,
        T::of_real(-1.0),
        Par::Seq,
    );
    cholesky(rest).map_err(|row| half + row)
}

fn cholesky_by_columns<T: Scalar>(mut matrix: MatMut<'_, T>) -> Result<(), usize> {
    for column in 0..matrix.nrows() {
        let reduced = |matrix: &MatMut<'_, T>, row: usize| {
            let term = |earlier: usize| matrix[(row, earlier)] * matrix[(column, earlier)].conjugated();
            (0..column).map(term).fold(matrix[(row, column)], |rest, term| rest - term)
        };
        let pivot = Some(reduced(&matrix, column).widen().re).filter(|&pivot| pivot > 0.0).ok_or(column)?;
        let root = T::of_real(pivot.sqrt());
        matrix[(column, column)] = root;
        for row in column + 1..matrix.nrows() {
            matrix[(row, column)] = reduced(&matrix, row).over(root);
        }
    }
    Ok(())
}
