//! Square matrices without symmetry: their Hessenberg and Schur forms, eigenvalues and eigenvectors.
//!
//! A real matrix stays real throughout, so that its real eigenvalues are exactly real and its conjugate pairs are exact
//! and adjacent. It has two results for the real and imaginary parts of its eigenvalues.

mod balance;
mod bulge;
mod early_deflation;
mod eigenvectors;
mod hessenberg;
mod schur;
mod small;

use executable::{Call, CallSite, Element, Workers};
use faer::c64;

use self::balance::Balance;
use self::schur::Schur;
use crate::Result;
use crate::householder::Side;
use crate::matrix::{Matrix, view, view_mut};
use crate::parallel::for_each_matrix;
use crate::scalar::{Scalar, all_finite, fill_with_nan, normalize, zeros};
use crate::site::{Batch, Handler, NO_CONVERGENCE, NOT_FINITE, expect_shapes, letter};

/// The multiplications of a Schur decomposition, over the cube of the order.
const SCHUR_WORK: usize = 32;

/// The attributes `low` and `high` count from one, and bound the part that is not triangular already.
pub(crate) fn gehrd<T: Scalar>(site: &CallSite) -> Result<Handler> {
    let batch = Batch::of_operand(site, 0)?;
    let order = batch.rows;
    let (low, high): (usize, usize) = (site.attributes().integer("low")?, site.attributes().integer("high")?);
    let results =
        [batch.shape(T::TYPE, &[order, order]), batch.shape(T::TYPE, &[order.saturating_sub(1)]), batch.info()];
    expect_shapes(site, &results[..1], &results)?;
    if !(1..=order.max(1)).contains(&low) || !(low.min(order)..=order).contains(&high) {
        return Err(format!(
            "attributes \"low\" and \"high\" are {low} and {high}, expected 1 <= low <= high <= {order}"
        )
        .into());
    }
    Ok(Box::new(move |call| {
        let arrays = (call.result_from_operand::<T>(0, 0)?, call.result::<T>(1)?);
        call.result::<i32>(2)?.fill(0);
        for_each_matrix(call.workers(), batch.count, batch.factorization_work(), arrays, |(matrix, taus), workers| {
            taus.fill(T::ZERO);
            hessenberg::reduce(view_mut(matrix, order, order), low - 1..high, taus, workers)
        })
    }))
}

/// The result before `info` counts the eigenvalues that sorting has selected. XLA has no way to sort, so it is zero.
pub(crate) fn gees<T: Scalar>(site: &CallSite) -> Result<Handler> {
    let batch = Batch::of_operand(site, 0)?;
    let (order, has_vectors) = (batch.rows, letter(site, "mode", "VN")? == 'V');
    letter(site, "sort", "N")?;
    let mut results = vec![batch.shape(T::TYPE, &[order, order]); 2];
    results.extend(vec![batch.shape(T::TYPE, &[order]); value_results::<T>()]);
    results.extend([batch.info(), batch.info()]);
    expect_shapes(site, &results[..1], &results)?;
    Ok(Box::new(move |call| {
        call.result::<i32>(2 + value_results::<T>())?.fill(0);
        let (values, infos) = (take_values::<T>(call, 2)?, call.result::<i32>(3 + value_results::<T>())?);
        let arrays = (call.result_from_operand::<T>(0, 0)?, call.result::<T>(1)?, values, infos);
        let work = batch.factorization_work().saturating_mul(SCHUR_WORK);
        for_each_matrix(call.workers(), batch.count, work, arrays, |(matrix, vectors, values, info), workers| {
            let wanted = if has_vectors { Wanted::Vectors } else { Wanted::Form };
            let outcome = decompose(view(matrix, order, order), wanted, Balance::permute, values, info, workers)?;
            let Some((schur, balance, unscale)) = outcome else {
                fill_with_nan(matrix);
                fill_with_nan(vectors);
                return Ok(());
            };
            matrix.iter_mut().zip(&schur.form.elements).for_each(|(to, from)| *to = from.scaled(unscale));
            vectors.fill(T::ZERO);
            for (index, vector) in vectors.chunks_mut(order.max(1)).enumerate() {
                balance
                    .origins
                    .iter()
                    .zip(schur.vectors.column(index))
                    .for_each(|(&row, &element)| vector[row] = element);
            }
            Ok(())
        })
    }))
}

/// Eigenvectors are always complex.
pub(crate) fn geev<T: Scalar>(site: &CallSite) -> Result<Handler> {
    let batch = Batch::of_operand(site, 0)?;
    let order = batch.rows;
    let wants = [letter(site, "compute_left", "VN")? == 'V', letter(site, "compute_right", "VN")? == 'V'];
    let mut results = vec![batch.shape(T::TYPE, &[order]); value_results::<T>()];
    let vectors = || batch.shape(T::Complex::TYPE, &[order, order]);
    results.extend([vectors(), vectors(), batch.info()]);
    expect_shapes(site, &[batch.shape(T::TYPE, &[order, order])], &results)?;
    Ok(Box::new(move |call| {
        let (values, next) = (take_values::<T>(call, 0)?, value_results::<T>());
        let (left, right) = (call.result::<T::Complex>(next)?, call.result::<T::Complex>(next + 1)?);
        let arrays = (call.operand::<T>(0)?, values, left, right, call.result::<i32>(next + 2)?);
        let work = batch.factorization_work().saturating_mul(SCHUR_WORK);
        for_each_matrix(call.workers(), batch.count, work, arrays, |(matrix, values, left, right, info), workers| {
            eigenpairs(view(matrix, order, order), wants, values, [left, right], info, workers)
        })
    }))
}

/// cuSOLVER's form of `geev`. It returns the matrix first, and complex eigenvalues. For a real matrix, the columns of a
/// conjugate pair hold the real and the imaginary parts of the first one's vector.
pub(crate) fn packed_geev<T: Scalar>(site: &CallSite, wants: [bool; 2]) -> Result<Handler> {
    let batch = Batch::of_operand(site, 0)?;
    let (order, square) = (batch.rows, || batch.shape(T::TYPE, &[batch.rows, batch.rows]));
    let results = [square(), batch.shape(T::Complex::TYPE, &[order]), square(), square(), batch.info()];
    expect_shapes(site, &results[..1], &results)?;
    Ok(Box::new(move |call| {
        let (matrices, values) = (call.result_from_operand::<T>(0, 0)?, call.result::<T::Complex>(1)?);
        let arrays = (matrices, values, call.result::<T>(2)?, call.result::<T>(3)?, call.result::<i32>(4)?);
        let work = batch.factorization_work().saturating_mul(SCHUR_WORK);
        for_each_matrix(call.workers(), batch.count, work, arrays, |(matrix, values, left, right, info), workers| {
            let (mut parts, mut imaginary) = (zeros::<T>(order)?, zeros::<T>(if T::IS_REAL { order } else { 0 })?);
            let mut vectors = [zeros::<T::Complex>(order * order)?, zeros(order * order)?];
            let both = vectors.each_mut().map(Vec::as_mut_slice);
            eigenpairs(view(matrix, order, order), wants, (&mut parts, &mut imaginary), both, info, workers)?;
            let imaginary_part = |column: usize| imaginary.get(column).map_or(0.0, |part| part.real_part());
            for (column, (value, part)) in values.iter_mut().zip(parts).enumerate() {
                *value = Scalar::narrow(part.widen() + c64::new(0.0, imaginary_part(column)));
            }
            for (packed, vectors) in [left, right].into_iter().zip(vectors) {
                for (position, (to, from)) in packed.iter_mut().zip(vectors).enumerate() {
                    let is_second_of_pair = imaginary_part(position / order) < 0.0;
                    *to = if is_second_of_pair { T::of_real(-from.widen().im) } else { from.cast() };
                }
            }
            Ok(())
        })
    }))
}

/// Stores the eigenvalues, and the left and the right vectors where `wants` asks for them.
fn eigenpairs<T: Scalar>(
    matrix: faer::MatRef<'_, T>,
    wants: [bool; 2],
    values: Values<'_, T>,
    vectors: [&mut [T::Complex]; 2],
    info: &mut [i32],
    workers: Workers<'_>,
) -> Result {
    let wanted = if wants.contains(&true) { Wanted::Vectors } else { Wanted::Values };
    let outcome = decompose(matrix, wanted, Balance::permute_and_scale, values, info, workers)?;
    for ((vectors, side), is_wanted) in vectors.into_iter().zip([Side::Left, Side::Right]).zip(wants) {
        match &outcome {
            None => fill_with_nan(vectors),
            Some((schur, balance, _)) if is_wanted => eigenvectors::store(vectors, side, schur, balance, workers)?,
            Some(_) => vectors.fill(Scalar::of_real(0.0)),
        }
    }
    Ok(())
}

const fn value_results<T: Scalar>() -> usize {
    if T::IS_REAL { 2 } else { 1 }
}

/// The results that hold eigenvalues. The second is empty for a complex type.
type Values<'a, T> = (&'a mut [T], &'a mut [T]);

fn take_values<'a, T: Scalar>(call: &mut Call<'a>, first: usize) -> Result<Values<'a, T>> {
    Ok((call.result(first)?, if T::IS_REAL { call.result(first + 1)? } else { &mut [] }))
}

/// How much of a Schur decomposition is computed. Each includes the one before it.
#[derive(Clone, Copy, PartialEq)]
enum Wanted {
    Values,
    Form,
    Vectors,
}

/// Stores the eigenvalues and `info`. Unless that reports a failure, returns the decomposition of the balanced and
/// scaled matrix, the balance, and the factor that undoes the scaling.
fn decompose<T: Scalar>(
    matrix: faer::MatRef<'_, T>,
    wanted: Wanted,
    balance: fn(&mut Matrix<T>) -> Result<Balance>,
    (values, imaginary_parts): Values<'_, T>,
    info: &mut [i32],
    workers: Workers<'_>,
) -> Result<Option<(Schur<T>, Balance, f64)>> {
    fill_with_nan(values);
    fill_with_nan(imaginary_parts);
    let mut form = Matrix::copy_of(matrix)?;
    if !all_finite(&form.elements) {
        info[0] = NOT_FINITE;
        return Ok(None);
    }
    let balance = balance(&mut form)?;
    let unscale = normalize(&mut form.elements);
    let vectors = hessenberg::decompose(&mut form, balance.active.clone(), wanted == Wanted::Vectors, workers)?;
    let mut schur = Schur { form, vectors, keeps_form: wanted != Wanted::Values };
    if !schur.iterate(workers)? {
        info[0] = NO_CONVERGENCE;
        return Ok(None);
    }
    schur.standardize();
    for block in schur::diagonal_blocks(&schur.form) {
        let value = schur::eigenvalue(&schur.form, &block) * unscale;
        for (index, value) in block.zip([value, c64::conj(&value)]) {
            values[index] = T::narrow(value);
            if T::IS_REAL {
                imaginary_parts[index] = T::of_real(value.im);
            }
        }
    }
    info[0] = 0;
    Ok(Some((schur, balance, unscale)))
}
