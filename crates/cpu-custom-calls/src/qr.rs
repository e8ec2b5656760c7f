//! QR factorization, with or without column pivoting, and the uses of its Q.

use executable::{CallSite, Workers};
use faer::MatMut;
use faer::reborrow::{Reborrow, ReborrowMut};
use hlo_ir::ElementType;

use crate::Result;
use crate::householder::{self, BLOCK_COLUMNS, Block, Form, Side, make_reflector, pays_to_block, reflect_left};
use crate::matrix::{column, column_mut, view, view_mut};
use crate::parallel::for_each_matrix;
use crate::scalar::{Scalar, zeros};
use crate::site::{Batch, Handler, expect_shapes, operand_shape};
use crate::vector::norm;

/// The blocks in which a panel is itself factored.
const INNER_BLOCK_COLUMNS: usize = 16;

pub(crate) fn geqrf<T: Scalar>(site: &CallSite) -> Result<Handler> {
    let batch = Batch::of_operand(site, 0)?;
    let (rows, columns) = (batch.rows, batch.columns);
    let results = [batch.shape(T::TYPE, &[rows, columns]), batch.shape(T::TYPE, &[rows.min(columns)])];
    expect_shapes(site, &results[..1], &results)?;
    Ok(Box::new(move |call| {
        let arrays = (call.result_from_operand::<T>(0, 0)?, call.result::<T>(1)?);
        for_each_matrix(call.workers(), batch.count, batch.factorization_work(), arrays, |(matrix, taus), workers| {
            factor(view_mut(matrix, rows, columns), taus, workers)
        })
    }))
}

/// The second operand marks with non-zeros the columns that must come first. Its result lists the columns, from one.
pub(crate) fn geqp3<T: Scalar>(site: &CallSite) -> Result<Handler> {
    let batch = Batch::of_operand(site, 0)?;
    let (rows, columns) = (batch.rows, batch.columns);
    let taus = batch.shape(T::TYPE, &[rows.min(columns)]);
    let results = [batch.shape(T::TYPE, &[rows, columns]), batch.shape(ElementType::S32, &[columns]), taus];
    expect_shapes(site, &results[..2], &results)?;
    Ok(Box::new(move |call| {
        let arrays = (call.result_from_operand::<T>(0, 0)?, call.result_from_operand::<i32>(1, 1)?, call.result(2)?);
        let work = batch.factorization_work();
        for_each_matrix(call.workers(), batch.count, work, arrays, |(matrix, order, taus), workers| {
            factor_with_pivoting(view_mut(matrix, rows, columns), order, taus, workers)
        })
    }))
}

pub(crate) fn orgqr<T: Scalar>(site: &CallSite) -> Result<Handler> {
    let batch = Batch::of_operand(site, 0)?;
    let (rows, columns, steps) = (batch.rows, batch.columns, reflector_count(site)?);
    let operands = [batch.shape(T::TYPE, &[rows, columns]), batch.shape(T::TYPE, &[steps])];
    expect_shapes(site, &operands, &operands[..1])?;
    if !(steps..=rows).contains(&columns) {
        return Err(format!("{steps} reflectors cannot make the orthonormal columns of {}", operands[0]).into());
    }
    Ok(Box::new(move |call| {
        let arrays = (call.result_from_operand::<T>(0, 0)?, call.operand::<T>(1)?);
        for_each_matrix(call.workers(), batch.count, batch.factorization_work(), arrays, |(matrix, taus), workers| {
            householder::expand(view_mut(matrix, rows, columns), taus, workers)
        })
    }))
}

pub(crate) fn ormqr<T: Scalar>(site: &CallSite) -> Result<Handler> {
    let (batch, stored, steps) =
        (Batch::of_operand(site, 2)?, Batch::of_operand(site, 0)?.columns, reflector_count(site)?);
    let (rows, columns) = (batch.rows, batch.columns);
    let (side, order) = if site.attributes().bool("left")? { (Side::Left, rows) } else { (Side::Right, columns) };
    let form = if site.attributes().bool("transpose")? { Form::Adjoint } else { Form::Plain };
    let operands = [&[order, stored][..], &[steps], &[rows, columns]].map(|dims| batch.shape(T::TYPE, dims));
    expect_shapes(site, &operands, &operands[2..])?;
    if steps > order.min(stored) {
        return Err(format!("operand 0 is {}, which cannot hold {steps} reflectors", operands[0]).into());
    }
    Ok(Box::new(move |call| {
        let arrays = (call.operand::<T>(0)?, call.operand::<T>(1)?, call.result_from_operand::<T>(0, 2)?);
        let work = (rows * columns).saturating_mul(steps);
        for_each_matrix(call.workers(), batch.count, work, arrays, |(reflectors, taus, matrix), workers| {
            let reflectors = (view(reflectors, order, stored), taus);
            householder::apply(reflectors, side, form, view_mut(matrix, rows, columns), workers)
        })
    }))
}

fn reflector_count(site: &CallSite) -> Result<usize> {
    Ok(operand_shape(site, 1)?.dims().last().copied().unwrap_or(0))
}

/// Leaves R in the upper triangle, and the reflectors below it.
pub(crate) fn factor<T: Scalar>(mut matrix: MatMut<'_, T>, taus: &mut [T], workers: Workers<'_>) -> Result {
    let width = if matrix.ncols() > 2 * BLOCK_COLUMNS { BLOCK_COLUMNS } else { INNER_BLOCK_COLUMNS };
    let mut first = 0;
    while first < taus.len() {
        let (mut rest, count) = (matrix.rb_mut().get_mut(first.., first..), width.min(taus.len() - first));
        if pays_to_block::<T>(rest.nrows(), rest.ncols() - count) {
            let ((mut panel, later), taus) = (rest.split_at_col_mut(count), &mut taus[first..first + count]);
            factor(panel.rb_mut(), taus, workers)?;
            Block::new(panel.rb(), taus, workers)?.apply(Side::Left, Form::Adjoint, later, workers)?;
            first += count;
        } else {
            taus[first] = eliminate_first_column(rest.rb_mut(), workers)?;
            first += 1;
        }
    }
    Ok(())
}

fn eliminate_first_column<T: Scalar>(matrix: MatMut<'_, T>, workers: Workers<'_>) -> Result<T> {
    let (first, later) = matrix.split_at_col_mut(1);
    let first = column_mut(first, 0);
    let tau = make_reflector(first);
    reflect_left(&first[1..], tau.conjugated(), later, workers)?;
    Ok(tau)
}

/// Each step eliminates the column whose remaining rows have the largest norm. A step shortens those norms by
/// Pythagoras, and a norm is computed afresh once that has cancelled half of its digits (Drmač and Bujanović).
fn factor_with_pivoting<T: Scalar>(
    mut matrix: MatMut<'_, T>,
    order: &mut [i32],
    taus: &mut [T],
    workers: Workers<'_>,
) -> Result {
    let swap_columns = |matrix: MatMut<'_, T>, first: usize, second: usize| {
        if first < second {
            let (before, after) = matrix.split_at_col_mut(second);
            column_mut(before, first).swap_with_slice(column_mut(after, 0));
        }
    };
    let (columns, mut fixed) = (order.len(), 0);
    for index in 0..columns {
        if std::mem::replace(&mut order[index], index as i32 + 1) != 0 {
            swap_columns(matrix.rb_mut(), fixed, index);
            order.swap(fixed, index);
            fixed += 1;
        }
    }
    let fixed = fixed.min(taus.len());
    factor(matrix.rb_mut(), &mut taus[..fixed], workers)?;
    let mut norms = zeros::<f64>(columns)?;
    (fixed..columns).for_each(|index| norms[index] = norm(&column(matrix.rb(), index)[fixed..]));
    let mut fresh_norms = norms.clone();
    for (step, tau) in taus.iter_mut().enumerate().skip(fixed) {
        let pivot = (step..columns).fold(step, |best, index| if norms[index] > norms[best] { index } else { best });
        swap_columns(matrix.rb_mut(), step, pivot);
        order.swap(step, pivot);
        (norms[pivot], fresh_norms[pivot]) = (norms[step], fresh_norms[step]);
        *tau = eliminate_first_column(matrix.rb_mut().get_mut(step.., step..), workers)?;
        for index in step + 1..columns {
            if norms[index] == 0.0 {
                continue;
            }
            let remaining = &column(matrix.rb(), index)[step..];
            let share = (1.0 - (remaining[0].widen() / norms[index]).norm_sqr()).max(0.0);
            if share * (norms[index] / fresh_norms[index]).powi(2) <= T::EPSILON.sqrt() {
                norms[index] = norm(&remaining[1..]);
                fresh_norms[index] = norms[index];
            } else {
                norms[index] *= share.sqrt();
            }
        }
    }
    Ok(())
}
