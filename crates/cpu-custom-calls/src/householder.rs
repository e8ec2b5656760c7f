//! Householder reflectors in LAPACK's form.
//!
//! A reflector is `I - tau v v^H`, where `v` starts with a one that is not stored. A matrix holds a sequence of them
//! below its diagonal, and stands for their product Q.

use executable::Workers;
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{MatMut, MatRef};

use crate::Result;
use crate::matrix::{Matrix, column, column_mut};
use crate::parallel::{column_strips, for_each, pass_task_count};
use crate::product::{Update, adjoint, multiply, plain, product};
use crate::scalar::{Scalar, largest_part, scale, unit_scale, zeros};
use crate::vector::{self, GROUP, add_multiple, add_product, divide, is_safe_square, sum_of_squares};

/// The reflectors that are applied together, by matrix products.
pub(crate) const BLOCK_COLUMNS: usize = 48;

/// The side from which a matrix is multiplied.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Side {
    Left,
    Right,
}

/// Whether a matrix is multiplied by Q or by its adjoint.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    Plain,
    Adjoint,
}

/// Whether reflecting `count` vectors of `length` elements is enough work to repay forming a [`Block`].
pub(crate) fn pays_to_block<T: Scalar>(length: usize, count: usize) -> bool {
    count > 16 && length * count * size_of::<T>() > 32 << 10
}

/// Finds the reflector whose adjoint maps `column` to a real multiple of the first unit vector, with the opposite sign
/// of its first element. Leaves that multiple in `column`, followed by `v`, and returns `tau`.
#[inline]
pub(crate) fn make_reflector<T: Scalar>(column: &mut [T]) -> T {
    let tail_square = sum_of_squares(&column[1..]);
    if tail_square == 0.0 && column[0].widen().im == 0.0 && column[1..].iter().all(|&element| element == T::ZERO) {
        return T::ZERO;
    }
    let square = column[0].squared_modulus() + tail_square;
    if is_safe_square::<T>(square) { reflector_of_norm(column, square.sqrt()) } else { rescaled_reflector(column) }
}

#[inline]
fn reflector_of_norm<T: Scalar>(column: &mut [T], norm: f64) -> T {
    let head = column[0].widen();
    let diagonal = -norm.copysign(head.re);
    divide(&mut column[1..], T::narrow(head - diagonal));
    column[0] = T::of_real(diagonal);
    T::narrow((diagonal - head) / diagonal)
}

#[cold]
fn rescaled_reflector<T: Scalar>(column: &mut [T]) -> T {
    let factor = unit_scale(largest_part(column));
    scale(column, factor);
    let tau = reflector_of_norm(column, sum_of_squares(column).sqrt());
    column[0] = column[0].scaled(factor.recip());
    tau
}

/// Writes out the `v` that [`make_reflector`] left in `column`.
pub(crate) fn unpack<T: Scalar>(v: &mut [T], column: &[T]) {
    v.copy_from_slice(column);
    v[0] = T::ONE;
}

/// Multiplies `matrix` from the left by one reflector, whose `v` ends in `tail`.
pub(crate) fn reflect_left<T: Scalar>(tail: &[T], tau: T, matrix: MatMut<'_, T>, workers: Workers<'_>) -> Result {
    if tau == T::ZERO || matrix.ncols() == 0 {
        return Ok(());
    }
    let tasks = pass_task_count::<T>(2 * matrix.nrows() * matrix.ncols());
    if tasks == 1 {
        vector::reflect(tail, tau, matrix);
        return Ok(());
    }
    let width = matrix.ncols().div_ceil(tasks).next_multiple_of(GROUP);
    for_each(workers, column_strips(matrix, width), |(_, strip)| {
        vector::reflect(tail, tau, strip);
        Ok(())
    })
}

/// Multiplies `matrix` from the right by one reflector. `sum` is scratch with an element for each row.
pub(crate) fn reflect_right<T: Scalar>(tail: &[T], tau: T, mut matrix: MatMut<'_, T>, sum: &mut [T]) {
    if tau == T::ZERO {
        return;
    }
    sum.copy_from_slice(column(matrix.rb(), 0));
    add_product(sum, T::ONE, matrix.rb().get(.., 1..), tail);
    for (index, element) in [&T::ONE].into_iter().chain(tail).enumerate() {
        add_multiple(column_mut(matrix.rb_mut(), index), -tau * element.conjugated(), sum);
    }
}

/// The product of several reflectors in the compact form `I - V T V^H`, where T is upper triangular.
pub(crate) struct Block<T> {
    pub(crate) vectors: Matrix<T>,
    pub(crate) triangle: Matrix<T>,
}

impl<T: Scalar> Block<T> {
    pub(crate) fn zeros(length: usize, count: usize) -> Result<Self> {
        Ok(Self { vectors: Matrix::zeros(length, count)?, triangle: Matrix::zeros(count, count)? })
    }

    pub(crate) fn new(reflectors: MatRef<'_, T>, taus: &[T], workers: Workers<'_>) -> Result<Self> {
        let mut block = Self::zeros(reflectors.nrows(), taus.len())?;
        for index in 0..taus.len() {
            unpack(&mut block.vectors.column_mut(index)[index..], &column(reflectors, index)[index..]);
        }
        let overlaps = product(adjoint(block.vectors.view()), plain(block.vectors.view()), workers)?;
        for (index, &tau) in taus.iter().enumerate() {
            block.extend_triangle(tau, &overlaps.column(index)[..index]);
        }
        Ok(block)
    }

    /// Fills the next column of T, given the dot products of the earlier vectors with the next one.
    pub(crate) fn extend_triangle(&mut self, tau: T, overlaps: &[T]) {
        let index = overlaps.len();
        let (earlier, next) = self.triangle.split_at_column(0, index);
        add_product(next, -tau, earlier, overlaps);
        next[index] = tau;
    }

    pub(crate) fn apply(&self, side: Side, form: Form, matrix: MatMut<'_, T>, workers: Workers<'_>) -> Result {
        let (vectors, triangle) = (self.vectors.view(), self.triangle.view());
        let triangle = if form == Form::Adjoint { adjoint(triangle) } else { plain(triangle) };
        if side == Side::Left {
            let projections = product(adjoint(vectors), plain(matrix.rb()), workers)?;
            let weights = product(triangle, plain(projections.view()), workers)?;
            multiply(matrix, Update::Subtract, plain(vectors), plain(weights.view()), workers)
        } else {
            let projections = product(plain(matrix.rb()), plain(vectors), workers)?;
            let weights = product(plain(projections.view()), triangle, workers)?;
            multiply(matrix, Update::Subtract, plain(weights.view()), adjoint(vectors), workers)
        }
    }
}

/// Multiplies `matrix` by the Q of `reflectors`, or by its adjoint.
pub(crate) fn apply<T: Scalar>(
    (reflectors, taus): (MatRef<'_, T>, &[T]),
    side: Side,
    form: Form,
    mut matrix: MatMut<'_, T>,
    workers: Workers<'_>,
) -> Result {
    let count = if side == Side::Left { matrix.ncols() } else { matrix.nrows() };
    let width = if pays_to_block::<T>(reflectors.nrows(), count) { BLOCK_COLUMNS } else { 1 };
    let mut sum = zeros(if side == Side::Right { count } else { 0 })?;
    let (blocks, is_forward) = (taus.len().div_ceil(width), (side == Side::Left) == (form == Form::Adjoint));
    for turn in 0..blocks {
        let first = width * if is_forward { turn } else { blocks - 1 - turn };
        let (reflectors, taus) = (reflectors.get(first.., first..), &taus[first..taus.len().min(first + width)]);
        let part = match side {
            Side::Left => matrix.rb_mut().get_mut(first.., ..),
            Side::Right => matrix.rb_mut().get_mut(.., first..),
        };
        let (tail, tau) =
            (&column(reflectors, 0)[1..], if form == Form::Adjoint { taus[0].conjugated() } else { taus[0] });
        match (taus.len(), side) {
            (1, Side::Left) => reflect_left(tail, tau, part, workers)?,
            (1, Side::Right) => reflect_right(tail, tau, part, &mut sum),
            _ => Block::new(reflectors, taus, workers)?.apply(side, form, part, workers)?,
        }
    }
    Ok(())
}

/// Replaces reflectors by the leading columns of their Q. Working from the last reflector to the first, each one
/// meets only the rows and columns from its own on: the rest is still that of the identity.
pub(crate) fn expand<T: Scalar>(mut matrix: MatMut<'_, T>, taus: &[T], workers: Workers<'_>) -> Result {
    let set_to_identity = |mut matrix: MatMut<'_, T>, columns: std::ops::Range<usize>| {
        for index in columns {
            let column = column_mut(matrix.rb_mut(), index);
            column.fill(T::ZERO);
            column[index] = T::ONE;
        }
    };
    let (rows, columns) = matrix.shape();
    set_to_identity(matrix.rb_mut(), taus.len()..columns);
    for (index, taus) in taus.chunks(BLOCK_COLUMNS).enumerate().rev() {
        let first = index * BLOCK_COLUMNS;
        if pays_to_block::<T>(rows - first, columns - first) {
            let block = Block::new(matrix.rb().get(first.., first..), taus, workers)?;
            set_to_identity(matrix.rb_mut(), first..first + taus.len());
            block.apply(Side::Left, Form::Plain, matrix.rb_mut().get_mut(first.., first..), workers)?;
            continue;
        }
        for (step, &tau) in (first..first + taus.len()).zip(taus).rev() {
            let (done, later) = matrix.rb_mut().split_at_col_mut(step + 1);
            let (head, tail) = column_mut(done, step).split_at_mut(step + 1);
            reflect_left(tail, tau, later.get_mut(step.., ..), workers)?;
            head.fill(T::ZERO);
            head[step] = T::ONE - tau;
            tail.iter_mut().for_each(|element| *element = -tau * *element);
        }
    }
    Ok(())
}
