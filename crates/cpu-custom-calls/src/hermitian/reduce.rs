//! Reduction of a Hermitian matrix to real tridiagonal form.
//!
//! Reflecting both sides by `v` subtracts `v w^H + w v^H`, where `w` follows from `A v`. The subtractions of a panel of
//! columns are put off and done as one matrix product. Until then, whatever is read from the matrix is corrected by the
//! pending `v` and `w`, which are stored in alternate columns.

use executable::Workers;
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{MatMut, MatRef};

use crate::Result;
use crate::householder::{make_reflector, unpack};
use crate::matrix::{Matrix, column, column_mut};
use crate::parallel::{for_each, pass_task_count};
use crate::product::{plain, subtract_from_lower};
use crate::scalar::Scalar;
use crate::vector::{GROUP, add_hermitian_product, add_multiple, adjoint_product, dot, subtract_product};

const PANEL_COLUMNS: usize = 16;

/// Touches only the lower triangle. Leaves the two diagonals in it, and the reflectors below them.
pub(super) fn to_tridiagonal<T: Scalar>(mut matrix: MatMut<'_, T>, taus: &mut [T], workers: Workers<'_>) -> Result {
    let order = matrix.nrows();
    let mut pending = Matrix::<T>::zeros(order, 2 * PANEL_COLUMNS.min(order))?;
    let mut weights = [T::ZERO; 2 * PANEL_COLUMNS];
    for step in 0..order {
        let used = 2 * (step % PANEL_COLUMNS);
        if used == 0 && step > 0 {
            let partners = |index: usize, row| pending[(step + row, index ^ 1)].conjugated();
            let partners = Matrix::from_fn(pending.columns, order - step, partners)?;
            let (lhs, rest) = (pending.block(step..order, 0..pending.columns), matrix.rb_mut().get_mut(step.., step..));
            subtract_from_lower(rest, plain(lhs), plain(partners.view()), workers)?;
        }
        let (current, rest) = matrix.rb_mut().get_mut(step.., step..).split_at_col_mut(1);
        let current = column_mut(current, 0);
        (0..used).for_each(|index| weights[index] = pending[(step, index ^ 1)].conjugated());
        subtract_product(current, pending.block(step..order, 0..used), &weights);
        current[0] = T::of_real(current[0].real_part());
        let Some(tau) = taus.get_mut(step) else { break };
        *tau = make_reflector(&mut current[1..]);
        unpack(&mut pending.column_mut(used)[step + 1..], &current[1..]);

        let (earlier, w) = pending.split_at_column(step + 1, used + 1);
        let (earlier, v) = (earlier.get(.., ..used), column(earlier, used));
        w.fill(T::ZERO);
        if *tau != T::ZERO {
            hermitian_product(w, rest.rb().get(1.., ..), v, workers)?;
            adjoint_product(&mut weights, earlier, v);
            weights[..used].chunks_mut(2).for_each(|pair| pair.swap(0, 1));
            subtract_product(w, earlier, &weights);
            w.iter_mut().for_each(|element| *element *= *tau);
            add_multiple(w, (*tau * dot(w, v)).scaled(-0.5), v);
        }
    }
    Ok(())
}

/// Adds `A x` to `y`. Tasks take strips of the lower triangle that have equal areas.
fn hermitian_product<T: Scalar>(y: &mut [T], lower: MatRef<'_, T>, x: &[T], workers: Workers<'_>) -> Result {
    let order = x.len();
    let tasks = pass_task_count::<T>(order * order / 2);
    if tasks == 1 {
        add_hermitian_product(y, lower, x);
        return Ok(());
    }
    let start = |task: usize| {
        let remaining = order as f64 * (1.0 - task as f64 / tasks as f64).sqrt();
        (order - remaining as usize).next_multiple_of(GROUP).min(order)
    };
    let mut partials = Matrix::zeros(order, tasks)?;
    for_each(workers, partials.elements.chunks_mut(order).enumerate(), |(task, partial)| {
        let (first, end) = (start(task), start(task + 1));
        add_hermitian_product(&mut partial[first..], lower.get(first.., first..end), &x[first..]);
        Ok(())
    })?;
    (0..tasks).for_each(|task| add_multiple(y, T::ONE, partials.column(task)));
    Ok(())
}
