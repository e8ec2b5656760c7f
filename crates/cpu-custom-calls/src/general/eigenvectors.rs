//! Eigenvectors from a Schur decomposition, by back substitution.
//!
//! Until the end, the vectors of a real matrix are packed: the two columns of a conjugate pair hold the real and the
//! imaginary part of the vector whose eigenvalue has the positive imaginary part.

use std::array;
use std::ops::Range;

use executable::Workers;
use faer::c64;

use super::balance::Balance;
use super::schur::{Schur, block_before, diagonal_blocks, eigenvalue, negligible};
use super::small;
use crate::Result;
use crate::householder::Side;
use crate::matrix::Matrix;
use crate::parallel::for_each;
use crate::product::{plain, product};
use crate::scalar::{Scalar, scale, zeros};
use crate::vector::{divide, norm, subtract_product};

const MIN_PARALLEL_ORDER: usize = 32;

/// Writes the eigenvectors of the matrix from before it was balanced. Each has the norm one, and unless it is real, its
/// largest element is real and positive.
pub(super) fn store<T: Scalar>(
    vectors: &mut [T::Complex],
    side: Side,
    schur: &Schur<T>,
    balance: &Balance,
    workers: Workers<'_>,
) -> Result {
    let order = schur.form.rows;
    let of_form = if side == Side::Right {
        right_vectors(&schur.form, workers)?
    } else {
        // Left vectors are right vectors of the adjoint, which is a Schur form again with its rows and columns reversed.
        // Reversing back exchanges the parts of a packed pair. That conjugates it, as is needed, and turns its phase.
        let reversed = |row, column| schur.form[(order - 1 - column, order - 1 - row)].conjugated();
        let mut vectors = right_vectors(&Matrix::from_fn(order, order, reversed)?, workers)?;
        vectors.elements.reverse();
        vectors
    };
    let packed = product(plain(schur.vectors.view()), plain(of_form.view()), workers)?;
    let mut vector = zeros::<c64>(order)?;
    for block in diagonal_blocks(&schur.form) {
        let parts = &packed.elements[block.start * order..block.end * order];
        for (row, (&origin, &factor)) in balance.origins.iter().zip(&balance.scales).enumerate() {
            vector[origin] = element(parts, order, row) * if side == Side::Right { factor } else { factor.recip() };
        }
        standardize(&mut vector);
        let (first, second) = vectors[block.start * order..block.end * order].split_at_mut(order);
        first.iter_mut().zip(&vector).for_each(|(to, from)| *to = from.cast());
        second.iter_mut().zip(&vector).for_each(|(to, from)| *to = from.conj().cast());
    }
    Ok(())
}

/// An element of a vector that takes one column, or two if it is packed.
#[inline]
fn element<T: Scalar>(parts: &[T], order: usize, row: usize) -> c64 {
    parts
        .get(order + row)
        .map_or(parts[row].widen(), |imaginary| c64::new(parts[row].real_part(), imaginary.real_part()))
}

#[inline]
fn set_element<T: Scalar>(parts: &mut [T], order: usize, row: usize, value: c64) {
    parts[row] = T::narrow(value);
    if let Some(imaginary) = parts.get_mut(order + row) {
        *imaginary = T::of_real(value.im);
    }
}

fn standardize(vector: &mut [c64]) {
    let length = norm(vector);
    divide(vector, length.into());
    if vector.iter().any(|element| element.im != 0.0) {
        let size = |row: usize| vector[row].norm_sqr();
        let largest = (1..vector.len()).fold(0, |best, row| if size(row) > size(best) { row } else { best });
        let rotation = vector[largest].conj() / size(largest).sqrt();
        vector.iter_mut().for_each(|element| *element *= rotation);
        vector[largest].im = 0.0;
    }
}

fn right_vectors<T: Scalar>(form: &Matrix<T>, workers: Workers<'_>) -> Result<Matrix<T>> {
    let order = form.rows;
    let mut vectors = Matrix::zeros(order, order)?;
    let mut rest = &mut vectors.elements[..];
    let blocks = diagonal_blocks(form).map_while(|block| Some((rest.split_off_mut(block.start * order..)?, block)));
    for_each(if order < MIN_PARALLEL_ORDER { Workers::default() } else { workers }, blocks, |(parts, block)| {
        substitute(form, block, parts);
        Ok(())
    })?;
    Ok(vectors)
}

/// Solves `(form - value) x = 0` upward from the eigenvalue's own block. Above the part that is solved, `parts` holds
/// the right-hand side.
///
/// A nearly equal eigenvalue higher up makes a tiny pivot. It is raised only to the rounding error of the eigenvalue
/// itself, so that clusters of any size are resolved, and the vector is scaled down whenever it would grow too much.
fn substitute<T: Scalar>(form: &Matrix<T>, mut block: Range<usize>, parts: &mut [T]) {
    let (order, value) = (form.rows, eigenvalue(form, &block));
    let min_pivot = (T::EPSILON * value.size()).max(negligible::<T>());
    if block.len() == 1 {
        parts[block.start] = T::ONE;
    } else {
        let above = form[(block.start, block.start + 1)].real_part();
        let larger = above.abs().max(value.im).copysign(above);
        set_element(parts, order, block.start, (above / larger).into());
        set_element(parts, order, block.start + 1, c64::new(0.0, value.im / larger));
    }
    while block.start > 0 {
        for part in parts.chunks_mut(order) {
            let (side, solved) = part.split_at_mut(block.start);
            subtract_product(side, form.block(0..block.start, block.clone()), solved);
        }
        block = block_before(form, 0..block.start);
        match block.len() {
            1 => solve_block::<T, 1>(form, block.start, value, min_pivot, parts),
            _ => solve_block::<T, 2>(form, block.start, value, min_pivot, parts),
        }
    }
}

#[inline]
fn solve_block<T: Scalar, const N: usize>(form: &Matrix<T>, first: usize, value: c64, min_pivot: f64, parts: &mut [T]) {
    let shifted = |i, j| form[(first + i, first + j)].widen() - if i == j { value } else { c64::ZERO };
    let system: [[c64; N]; N] = array::from_fn(|i| array::from_fn(|j| shifted(i, j)));
    let (solution, factor) = small::solve(system, array::from_fn(|i| element(parts, form.rows, first + i)), min_pivot);
    scale(parts, factor);
    solution.into_iter().enumerate().for_each(|(i, x)| set_element(parts, form.rows, first + i, x));
}
