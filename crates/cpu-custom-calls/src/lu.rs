//! LU factorization with LAPACK's choice of pivots.

use executable::{CallSite, Workers};
use faer::MatMut;
use faer::reborrow::{Reborrow, ReborrowMut};
use hlo_ir::{ArrayShape, ElementType};

use crate::Result;
use crate::matrix::{column, column_mut, view_mut};
use crate::parallel::{column_strips, for_each, for_each_matrix, task_count};
use crate::product::{Update, multiply, plain};
use crate::scalar::Scalar;
use crate::site::{Batch, Handler, expect_shapes, operand_shape};
use crate::triangular::{Diagonal, solve_lower};
use crate::vector::{divide, subtract_product};

/// Narrower products cost more to dispatch than to compute.
const MAX_UNBLOCKED_COLUMNS: usize = 16;

const MIN_SWAPS_PER_TASK: usize = 4096;

/// The dense form of such a system takes up to 1 GiB.
const MAX_SPARSE_ORDER: usize = 8192;

pub(crate) fn getrf<T: Scalar>(site: &CallSite) -> Result<Handler> {
    let batch = Batch::of_operand(site, 0)?;
    let (rows, columns, steps) = (batch.rows, batch.columns, batch.rows.min(batch.columns));
    let results = [batch.shape(T::TYPE, &[rows, columns]), batch.shape(ElementType::S32, &[steps]), batch.info()];
    expect_shapes(site, &results[..1], &results)?;
    Ok(Box::new(move |call| {
        let arrays = (call.result_from_operand::<T>(0, 0)?, call.result::<i32>(1)?, call.result::<i32>(2)?);
        let work = batch.factorization_work();
        for_each_matrix(call.workers(), batch.count, work, arrays, |(matrix, pivots, info), workers| {
            if steps > 0 {
                factor(view_mut(matrix, rows, columns), pivots, workers)?;
            }
            pivots.iter_mut().for_each(|pivot| *pivot += 1);
            info[0] = (0..steps).find(|step| matrix[step * (rows + 1)] == T::ZERO).map_or(0, |step| step as i32 + 1);
            Ok(())
        })
    }))
}

/// Solves a system whose matrix is given as compressed sparse rows, by factoring it as a dense one.
pub(crate) fn solve_sparse<T: Scalar>(site: &CallSite) -> Result<Handler> {
    let (count, order) = (operand_shape(site, 0)?.element_count(), operand_shape(site, 3)?.element_count());
    let operands = [(T::TYPE, count), (ElementType::S32, count), (ElementType::S32, order + 1), (T::TYPE, order)];
    let operands = operands.map(|(element_type, size)| ArrayShape::new(element_type, &[size]));
    expect_shapes(site, &operands, &operands[3..])?;
    if order > MAX_SPARSE_ORDER {
        return Err(format!("a sparse system may have at most {MAX_SPARSE_ORDER} unknowns, not {order}").into());
    }
    Ok(Box::new(move |call| {
        let (values, columns, starts) = (call.operand::<T>(0)?, call.operand::<i32>(1)?, call.operand::<i32>(2)?);
        let (mut matrix, mut pivots) = (vec![T::ZERO; order * order], vec![0; order]);
        for (row, bounds) in starts.windows(2).enumerate() {
            let entries = bounds[0] as usize..bounds[1] as usize;
            let listed = columns.get(entries.clone()).ok_or_else(|| format!("row {row} lies outside the values"))?;
            for (&column, &value) in listed.iter().zip(&values[entries]) {
                let column = usize::try_from(column).ok().filter(|&column| column < order);
                let at = column.ok_or_else(|| format!("row {row} has a column outside the matrix"))? * order + row;
                matrix[at] += value;
            }
        }
        if order > 0 {
            factor(view_mut(&mut matrix, order, order), &mut pivots, call.workers())?;
        }
        let x = call.result_from_operand::<T>(0, 3)?;
        pivots.iter().enumerate().for_each(|(row, &other)| x.swap(row, other as usize));
        let substitute = |x: &mut [T], step: usize, rows: std::ops::Range<usize>| {
            let known = x[step];
            rows.for_each(|row| x[row] -= matrix[step * order + row] * known);
        };
        (0..order).for_each(|step| substitute(x, step, step + 1..order));
        for step in (0..order).rev() {
            x[step] = x[step].over(matrix[step * (order + 1)]);
            substitute(x, step, 0..step);
        }
        Ok(())
    }))
}

/// Halves the columns recursively, so that nearly all work is in products. Pivots count from zero.
fn factor<T: Scalar>(mut matrix: MatMut<'_, T>, pivots: &mut [i32], workers: Workers<'_>) -> Result {
    if matrix.ncols() <= MAX_UNBLOCKED_COLUMNS {
        eliminate(matrix, pivots);
        return Ok(());
    }
    let half = (matrix.ncols() / 2).next_multiple_of(MAX_UNBLOCKED_COLUMNS).min(pivots.len());
    let (first, second) = pivots.split_at_mut(half);
    factor(matrix.rb_mut().subcols_mut(0, half), first, workers)?;
    swap_rows(matrix.rb_mut().get_mut(.., half..), first, workers)?;
    let (l11, mut u12, l21, mut rest) = matrix.split_at_mut(half, half);
    solve_lower(plain(l11.rb()), Diagonal::Unit, u12.rb_mut(), workers)?;
    if second.is_empty() {
        return Ok(());
    }
    multiply(rest.rb_mut(), Update::Subtract, plain(l21.rb()), plain(u12.rb()), workers)?;
    factor(rest, second, workers)?;
    swap_rows(l21, second, workers)?;
    second.iter_mut().for_each(|pivot| *pivot += half as i32);
    Ok(())
}

/// Factors one column after another, bringing each up to date only when its turn comes.
fn eliminate<T: Scalar>(mut matrix: MatMut<'_, T>, pivots: &mut [i32]) {
    for step in 0..matrix.ncols() {
        let (done, rest) = matrix.rb_mut().split_at_col_mut(step);
        let solved = step.min(pivots.len());
        let (upper, lower) = column_mut(rest, 0).split_at_mut(solved);
        for earlier in 0..solved {
            let (head, factors) = (upper[earlier], &column(done.rb(), earlier)[earlier + 1..]);
            upper[earlier + 1..].iter_mut().zip(factors).for_each(|(element, &factor)| *element -= factor * head);
        }
        let Some(pivot_row) = pivots.get_mut(step) else { continue };
        subtract_product(lower, done.rb().get(step.., ..), upper);
        let offset = position_of_largest(lower);
        *pivot_row = (step + offset) as i32;
        for index in 0..matrix.ncols() {
            column_mut(matrix.rb_mut(), index).swap(step, step + offset);
        }
        let (upper, factors) = column_mut(matrix.rb_mut(), step).split_at_mut(step + 1);
        if upper[step] != T::ZERO {
            divide(factors, upper[step]);
        }
    }
}

/// The first of the largest elements. A NaN is chosen only if it comes first.
fn position_of_largest<T: Scalar>(elements: &[T]) -> usize {
    const RUN: usize = 16;
    let (mut largest, mut position) = (elements[0].size(), 0);
    for (index, run) in elements.chunks(RUN).enumerate() {
        // Most runs of a long column hold nothing larger, which vector instructions find out quickly.
        if run.len() < RUN || run.iter().fold(false, |found, element| found | (element.size() > largest)) {
            for (offset, element) in run.iter().enumerate() {
                if element.size() > largest {
                    (largest, position) = (element.size(), index * RUN + offset);
                }
            }
        }
    }
    position
}

fn swap_rows<T: Scalar>(matrix: MatMut<'_, T>, pivots: &[i32], workers: Workers<'_>) -> Result {
    let swap_in = |(_, mut strip): (usize, MatMut<'_, T>)| {
        for index in 0..strip.ncols() {
            let column = column_mut(strip.rb_mut(), index);
            pivots.iter().enumerate().for_each(|(row, &pivot)| column.swap(row, pivot as usize));
        }
        Ok(())
    };
    match task_count(matrix.ncols() * pivots.len(), MIN_SWAPS_PER_TASK) {
        1 => swap_in((0, matrix)),
        tasks => {
            let width = matrix.ncols().div_ceil(tasks);
            for_each(workers, column_strips(matrix, width), swap_in)
        }
    }
}
