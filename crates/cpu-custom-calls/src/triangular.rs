//! Triangular solves.

use executable::{CallSite, Workers};
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Conj, MatMut};

use crate::Result;
use crate::matrix::{Matrix, copy, view, view_mut};
use crate::parallel::{column_strips, for_each, for_each_matrix, task_count};
use crate::product::{Factor, Update, multiply};
use crate::scalar::Scalar;
use crate::site::{Batch, Handler, expect_shapes, letter};
use crate::vector::{divide, subtract_product};

const MAX_UNBLOCKED_ORDER: usize = 32;

/// The right-hand sides that are solved together in vector lanes: at least the first, and at most the second.
const VECTOR_SIDES: [usize; 2] = [6, 128];

const MIN_TASK_WORK: usize = 1 << 17;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Diagonal {
    Stored,
    Unit,
}

pub(crate) fn trsm<T: Scalar>(site: &CallSite) -> Result<Handler> {
    let batch = Batch::of_operand(site, 1)?;
    let (rows, columns, on_right) = (batch.rows, batch.columns, letter(site, "side", "LR")? == 'R');
    let diagonal = if letter(site, "diag", "NU")? == 'U' { Diagonal::Unit } else { Diagonal::Stored };
    let transposition = letter(site, "trans_x", "NTC")?;
    let conjugation = if transposition == 'C' { Conj::Yes } else { Conj::No };
    // Transposing both sides moves the triangle to the left, and reversing them makes it lower.
    let transposed = (transposition != 'N') != on_right;
    let reversed = (letter(site, "uplo", "LU")? == 'U') != transposed;
    let order = if on_right { columns } else { rows };
    let operands = [batch.shape(T::TYPE, &[order, order]), batch.shape(T::TYPE, &[rows, columns])];
    expect_shapes(site, &operands, &operands[1..])?;
    Ok(Box::new(move |call| {
        let arrays = (call.operand::<T>(0)?, call.result_from_operand::<T>(0, 1)?);
        let work = (rows * columns).saturating_mul(order);
        for_each_matrix(call.workers(), batch.count, work, arrays, |(triangle, sides), workers| {
            let (triangle, sides) = (view(triangle, order, order), view_mut(sides, rows, columns));
            let triangle = if transposed { triangle.transpose() } else { triangle };
            let sides = if on_right { sides.transpose_mut() } else { sides };
            let (triangle, sides) =
                if reversed { (triangle.reverse_rows_and_cols(), sides.reverse_rows_mut()) } else { (triangle, sides) };
            solve_lower(Factor(triangle, conjugation), diagonal, sides, workers)
        })
    }))
}

/// Replaces `sides` by the solution of a lower triangular system. Both may have any strides.
pub(crate) fn solve_lower<T: Scalar>(
    triangle: Factor<'_, T>,
    diagonal: Diagonal,
    sides: MatMut<'_, T>,
    workers: Workers<'_>,
) -> Result {
    let (order, count) = sides.shape();
    let tasks = task_count((order * order).saturating_mul(count), MIN_TASK_WORK);
    // Strips of sides need nothing of each other, but each reads the whole triangle, so they must be wide beside it.
    let strips = tasks.min(task_count(count, (order / 4).max(MAX_UNBLOCKED_ORDER)));
    if strips > 1 && (strips >= 8 || order <= 4 * MAX_UNBLOCKED_ORDER) {
        return for_each(workers, column_strips(sides, count.div_ceil(strips)), |(_, strip)| {
            solve_by_halves(triangle, diagonal, strip, Workers::default())
        });
    }
    solve_by_halves(triangle, diagonal, sides, workers)
}

fn solve_by_halves<T: Scalar>(
    triangle: Factor<'_, T>,
    diagonal: Diagonal,
    sides: MatMut<'_, T>,
    workers: Workers<'_>,
) -> Result {
    if sides.nrows() <= MAX_UNBLOCKED_ORDER {
        return substitute(triangle, diagonal, sides);
    }
    let half = (sides.nrows() / 2).next_multiple_of(MAX_UNBLOCKED_ORDER / 2);
    let (Factor(triangle, conjugation), (mut top, mut bottom)) = (triangle, sides.split_at_row_mut(half));
    let (l11, _, l21, l22) = triangle.split_at(half, half);
    solve_lower(Factor(l11, conjugation), diagonal, top.rb_mut(), workers)?;
    multiply(bottom.rb_mut(), Update::Subtract, Factor(l21, conjugation), Factor(top.rb(), Conj::No), workers)?;
    solve_lower(Factor(l22, conjugation), diagonal, bottom, workers)
}

/// Forward substitution. Many sides are first transposed, so that each step is a vector operation across them.
fn substitute<T: Scalar>(
    Factor(triangle, conjugation): Factor<'_, T>,
    diagonal: Diagonal,
    sides: MatMut<'_, T>,
) -> Result {
    let (order, count) = sides.shape();
    let element = |row, column| {
        let stored: T = triangle[(row, column)];
        if conjugation == Conj::Yes { stored.conjugated() } else { stored }
    };
    if count < VECTOR_SIDES[0] {
        for mut side in sides.col_iter_mut() {
            for step in 0..order {
                let solved = if diagonal == Diagonal::Unit { side[step] } else { side[step].over(element(step, step)) };
                side[step] = solved;
                (step + 1..order).for_each(|row| side[row] -= element(row, step) * solved);
            }
        }
        return Ok(());
    }
    let mut weights = [T::ZERO; MAX_UNBLOCKED_ORDER];
    for (_, strip) in column_strips(sides, VECTOR_SIDES[1]) {
        let mut unknowns = Matrix::copy_of(strip.rb().transpose())?;
        for step in 0..order {
            (0..step).for_each(|earlier| weights[earlier] = element(step, earlier));
            let (solved, next) = unknowns.split_at_column(0, step);
            subtract_product(next, solved, &weights);
            if diagonal == Diagonal::Stored {
                divide(next, element(step, step));
            }
        }
        copy(strip.transpose_mut(), unknowns.view());
    }
    Ok(())
}
