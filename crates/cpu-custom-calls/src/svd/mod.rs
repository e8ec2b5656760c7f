//! The singular value decomposition.

mod bidiagonal_svd;
mod reduce;

use executable::{CallSite, Element, Workers};

use crate::householder::{self, Form, Side};
use crate::matrix::{Matrix, copy, view, view_mut};
use crate::parallel::for_each_matrix;
use crate::rank_one::ascending;
use crate::scalar::{Scalar, all_finite, fill_with_nan, normalize, zeros};
use crate::site::{Batch, Handler, NO_CONVERGENCE, NOT_FINITE, expect_shapes, letter};
use crate::{Result, qr};

/// Whether a call returns V^H, as LAPACK does, or V.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RightVectors {
    Adjoint,
    Plain,
}

/// Serves `gesvd` too. In mode `O`, the matrix is replaced by whichever of the thin U and V^H has its shape: U if both do.
pub(crate) fn gesdd<T: Scalar>(site: &CallSite) -> Result<Handler> {
    handler::<T>(site, letter(site, "mode", "ASON")?, RightVectors::Adjoint)
}

pub(crate) fn handler<T: Scalar>(site: &CallSite, mode: char, right: RightVectors) -> Result<Handler> {
    let batch = Batch::of_operand(site, 0)?;
    let (rows, columns, rank) = (batch.rows, batch.columns, batch.rows.min(batch.columns));
    let is_wide = rows < columns;
    let (u_columns, v_columns) = if mode == 'A' { (rows, columns) } else { (rank, rank) };
    let matrix = |rows, columns| batch.shape(T::TYPE, &[rows, columns]);
    let values = batch.shape(T::Part::TYPE, &[rank]);
    let v = if right == RightVectors::Plain { matrix(columns, v_columns) } else { matrix(v_columns, columns) };
    let mut results = [matrix(rows, columns), values, matrix(rows, u_columns), v, batch.info()];
    let is_used = [is_wide, !is_wide].map(|in_mode_o| mode != 'N' && (mode != 'O' || in_mode_o));
    for (position, _) in [2, 3].into_iter().zip(is_used).filter(|(_, is_used)| !is_used) {
        // JAX leaves room for vectors that it does not ask for.
        if let Some(unused) = site.results().get(position) {
            results[position] = unused.with_element_type(T::TYPE).without_layout();
        }
    }
    expect_shapes(site, &results[..1], &results)?;
    let long_columns = (mode != 'N').then_some(u_columns.max(v_columns));
    Ok(Box::new(move |call| {
        let (mut us, mut vts) = (call.result::<T>(2)?, call.result::<T>(3)?);
        for (vectors, _) in [&mut us, &mut vts].into_iter().zip(is_used).filter(|(_, is_used)| !is_used) {
            std::mem::take(vectors).fill(T::ZERO);
        }
        let arrays =
            (call.result_from_operand::<T>(0, 0)?, call.result::<T::Part>(1)?, us, vts, call.result::<i32>(4)?);
        let work = batch.factorization_work().saturating_mul(16);
        for_each_matrix(call.workers(), batch.count, work, arrays, |(matrix, values, u, vt, info), workers| {
            // If `A^T = L S R^H`, then `A = conj(R) S L^T`.
            let stored = view(matrix, rows, columns);
            let mut tall = Matrix::copy_of(if is_wide { stored.transpose() } else { stored })?;
            let (u, vt) = match mode {
                'O' if is_wide => (u, matrix),
                'O' => (matrix, vt),
                _ => (u, vt),
            };
            let (is_finite, unscale) = (all_finite(&tall.elements), normalize(&mut tall.elements));
            let Some(mut svd) = (if is_finite { decompose(tall, long_columns, workers)? } else { None }) else {
                info[0] = if is_finite { NO_CONVERGENCE } else { NOT_FINITE };
                fill_with_nan(values);
                fill_with_nan(u);
                fill_with_nan(vt);
                return Ok(());
            };
            info[0] = 0;
            values.iter_mut().zip(&svd.values).for_each(|(to, from)| *to = Scalar::of_real(from * unscale));
            if long_columns.is_some() {
                svd.right.elements.iter_mut().for_each(|element| *element = element.conjugated());
                let (first, second) = if is_wide { (svd.right, svd.left) } else { (svd.left, svd.right) };
                u.copy_from_slice(&first.elements);
                match right {
                    RightVectors::Adjoint => copy(view_mut(vt, v_columns, columns), second.view().transpose()),
                    RightVectors::Plain => {
                        vt.iter_mut().zip(&second.elements).for_each(|(to, from)| *to = from.conjugated())
                    }
                }
            }
            Ok(())
        })
    }))
}

/// The matrix is `left * values * right^H`. The values descend.
struct Svd<T> {
    values: Vec<f64>,
    left: Matrix<T>,
    right: Matrix<T>,
}

/// Decomposes a matrix with at least as many rows as columns, unless the iteration fails. Without a number of left
/// vectors, it computes no vectors at all.
fn decompose<T: Scalar>(
    mut tall: Matrix<T>,
    left_columns: Option<usize>,
    workers: Workers<'_>,
) -> Result<Option<Svd<T>>> {
    let (rows, order) = (tall.rows, tall.columns);
    if order == 0 {
        let left = Matrix::identity(rows, left_columns.unwrap_or(0))?;
        return Ok(Some(Svd { values: Vec::new(), left, right: Matrix::zeros(0, 0)? }));
    }
    let mut taus = zeros(order)?;
    // QR factorization is nearly all matrix products, so it is the cheaper way to be rid of many rows.
    let svd = if rows >= 2 * order {
        qr::factor(tall.view_mut(), &mut taus, workers)?;
        let triangle =
            Matrix::from_fn(order, order, |row, column| if row <= column { tall[(row, column)] } else { T::ZERO })?;
        decompose(triangle, left_columns.map(|_| order), workers)?
    } else {
        decompose_bidiagonal(&mut tall, &mut taus, left_columns.is_some(), workers)?
    };
    let Some(mut svd) = svd else { return Ok(None) };
    if let Some(left_columns) = left_columns {
        if rows > order {
            svd.left = Matrix::around(&svd.left, rows, left_columns)?;
        }
        householder::apply((tall.view(), &taus), Side::Left, Form::Plain, svd.left.view_mut(), workers)?;
    }
    Ok(Some(svd))
}

/// Leaves the reflectors from the left in `tall` and `taus`, for the caller to apply to the left vectors.
fn decompose_bidiagonal<T: Scalar>(
    tall: &mut Matrix<T>,
    taus: &mut [T],
    has_vectors: bool,
    workers: Workers<'_>,
) -> Result<Option<Svd<T>>> {
    let order = tall.columns;
    let (mut right_reflectors, mut right_taus) = (Matrix::zeros(order - 1, order - 1)?, zeros(order - 1)?);
    reduce::to_bidiagonal(tall, taus, &mut right_reflectors, &mut right_taus, workers)?;
    let diagonal = |matrix: &Matrix<T>| (0..matrix.columns).map(|i| matrix[(i, i)].real_part()).collect::<Vec<_>>();
    let (mut main, mut off) = (diagonal(tall), diagonal(&right_reflectors));
    let vector_rows = if has_vectors { order } else { 0 };
    let [mut left, mut right] = [Matrix::<T::Part>::zeros(vector_rows, order)?, Matrix::zeros(vector_rows, order)?];
    if !bidiagonal_svd::solve(&mut main, &mut off, left.view_mut(), right.view_mut(), workers)? {
        return Ok(None);
    }
    // Sorting the negatives keeps equal values in their order.
    main.iter_mut().for_each(|value| *value = -*value);
    let sorted = ascending(&main);
    let in_order = |vectors: &Matrix<T::Part>| {
        Matrix::from_fn(vector_rows, order, |row, column| vectors[(row, sorted[column])].cast::<T>())
    };
    let values = sorted.iter().map(|&index| -main[index]).collect();
    let mut svd = Svd { values, left: in_order(&left)?, right: in_order(&right)? };
    if has_vectors {
        let (reflectors, vectors) =
            ((right_reflectors.view(), &right_taus[..]), svd.right.block_mut(1..order, 0..order));
        householder::apply(reflectors, Side::Left, Form::Plain, vectors, workers)?;
    }
    Ok(Some(svd))
}
