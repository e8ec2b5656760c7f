//! Aggressive early deflation (Braman, Byers and Mathias), which finds converged eigenvalues long before a subdiagonal
//! element is small.
//!
//! Putting a window at the end of the active block in Schur form turns the one element to its left into a column, the
//! spike. An eigenvalue at the bottom of the window whose part of the spike is negligible has converged. Any other is
//! moved to the top, so that the next can be tested. Those that remain are good shifts for the next sweep.

use std::array;
use std::ops::Range;

use executable::Workers;
use faer::c64;

use super::bulge::Reflector;
use super::schur::{Schur, block_before, negligible};
use super::{hessenberg, small};
use crate::Result;
use crate::householder::{self, Form, Side};
use crate::matrix::{Matrix, copy};
use crate::scalar::{Scalar, largest_part, zeros};

pub(super) struct Deflation {
    /// The number of eigenvalues that have converged.
    pub(super) count: usize,
    /// The other eigenvalues of the window, the smallest first. For a real matrix, each pair is real or conjugate.
    pub(super) shifts: Vec<[c64; 2]>,
}

impl<T: Scalar> Schur<T> {
    /// Deflates in the last `size` rows of `active`. Nothing changes if the window's own iteration fails.
    pub(super) fn deflate_early(
        &mut self,
        active: &Range<usize>,
        size: usize,
        workers: Workers<'_>,
    ) -> Result<Deflation> {
        let top = active.end - size;
        let coupling = if top == active.start { T::ZERO } else { self.form[(top, top - 1)] };
        let form = Matrix::copy_of(self.form.block(top..active.end, top..active.end))?;
        let mut window = Schur { form, vectors: Matrix::identity(size, size)?, keeps_form: true };
        if !window.iterate(workers)? {
            return Ok(Deflation { count: 0, shifts: Vec::new() });
        }
        let remaining = window.move_converged_down(coupling.size())?;
        let shifts = window.shifts(remaining);

        // With the spike as a first column, the reduction to Hessenberg form also turns it back into one element.
        let mut bordered = Matrix::zeros(size + 1, size + 1)?;
        copy(bordered.block_mut(1..size + 1, 1..size + 1), window.form.view());
        (0..remaining).for_each(|index| bordered[(index + 1, 0)] = coupling * window.vectors[(0, index)].conjugated());
        let mut taus = zeros(remaining)?;
        hessenberg::reduce(bordered.view_mut(), 0..remaining + 1, &mut taus, workers)?;
        let (reflectors, vectors) =
            (bordered.block(1..remaining + 1, 0..remaining), window.vectors.block_mut(0..size, 0..remaining));
        householder::apply((reflectors, &taus), Side::Right, Form::Plain, vectors, workers)?;
        for column in usize::from(top == active.start)..=size {
            let rows = size.min(column + 1);
            self.form.column_mut(top + column - 1)[top..top + rows].copy_from_slice(&bordered.column(column)[1..=rows]);
        }
        self.transform_outside(top..active.end, &window.vectors, active, workers)?;
        Ok(Deflation { count: size - remaining, shifts })
    }

    /// Returns the number of eigenvalues that have not converged, and which now come first.
    fn move_converged_down(&mut self, coupling: f64) -> Result<usize> {
        let (mut tested, mut end) = (0, self.form.rows);
        while tested < end {
            let mut block = block_before(&self.form, tested..end);
            let mut magnitude = self.form[(end - 1, end - 1)].size();
            if block.len() == 2 {
                magnitude += self.form[(end - 1, end - 2)].size().sqrt() * self.form[(end - 2, end - 1)].size().sqrt();
            }
            let limit = (T::EPSILON * if magnitude == 0.0 { coupling } else { magnitude }).max(negligible::<T>());
            if block.clone().all(|index| coupling * self.vectors[(0, index)].size() <= limit) {
                end = block.start;
                continue;
            }
            while block.start > tested {
                let above = block_before(&self.form, tested..block.start);
                if !self.swap_blocks(above.clone(), block.clone())? {
                    break;
                }
                block = above.start..above.start + block.len();
            }
            tested = block.end;
        }
        Ok(end)
    }

    fn shifts(&self, mut end: usize) -> Vec<[c64; 2]> {
        let (mut pairs, mut singles) = (Vec::new(), Vec::new());
        while end > 0 {
            let block = block_before(&self.form, 0..end);
            match block.len() {
                1 => singles.push(self.form[(block.start, block.start)].widen()),
                _ => pairs.push(small::eigenvalues::<T>(small::block(&self.form, block.start))),
            }
            end = block.start;
        }
        singles.sort_by(|a, b| a.size().total_cmp(&b.size()));
        pairs.extend(singles.as_chunks::<2>().0);
        pairs.sort_by(|a, b| a[0].size().total_cmp(&b[0].size()));
        pairs
    }

    /// Exchanges two adjacent diagonal blocks by Bai and Demmel's method, unless that would be inaccurate.
    ///
    /// If X solves `A X - X B = C` for the blocks `[A, C; 0, B]`, the columns of `[-X; I]` span the invariant subspace of
    /// B. The reflectors of their QR factorization bring that subspace, and so B, to the front.
    fn swap_blocks(&mut self, upper: Range<usize>, lower: Range<usize>) -> Result<bool> {
        let (first, end, height, width) = (upper.start, lower.end, upper.len(), lower.len());
        if (height, width) == (1, 1) {
            let (a, c, b) =
                (self.form[(first, first)], self.form[(first, first + 1)], self.form[(first + 1, first + 1)]);
            self.transform(Reflector::new(first, &mut [c, b - a]), first..end);
            (self.form[(first, first)], self.form[(first + 1, first)], self.form[(first + 1, first + 1)]) =
                (b, T::ZERO, a);
            return Ok(true);
        }
        let mut trial =
            Matrix::from_fn(end - first, end - first, |row, column| self.form[(first + row, first + column)])?;
        let rounding = (T::EPSILON * largest_part(&trial.elements)).max(negligible::<T>());
        let mut basis = match height * width {
            2 => invariant_subspace::<T, 2>(&trial, height, rounding)?,
            _ => invariant_subspace::<T, 4>(&trial, height, rounding)?,
        };
        let mut reflectors = [None; 2];
        for (index, slot) in reflectors.iter_mut().enumerate().take(width) {
            let reflector =
                *slot.insert(Reflector::new(first + index, &mut basis.column_mut(index)[index..=index + height]));
            reflector.relative_to(first).apply_left(&mut basis, index + 1..width);
            reflector.relative_to(first).apply_left(&mut trial, 0..end - first);
            reflector.relative_to(first).apply_right(&mut trial, 0..end - first);
        }
        if (0..width).any(|index| largest_part(&trial.column(index)[width..]) > 10.0 * rounding) {
            return Ok(false);
        }
        reflectors.into_iter().flatten().for_each(|reflector| self.transform(reflector, first..end));
        (first..first + width).for_each(|index| self.form.column_mut(index)[first + width..end].fill(T::ZERO));
        Ok(true)
    }

    /// Applies a reflector that lies within `block`, to the left of and below which the form is zero.
    fn transform(&mut self, reflector: Reflector<T>, block: Range<usize>) {
        let order = self.form.rows;
        reflector.apply_left(&mut self.form, block.start..order);
        reflector.apply_right(&mut self.form, 0..block.end);
        reflector.apply_right(&mut self.vectors, 0..order);
    }
}

/// A multiple of `[-X; I]`, for two blocks of which the first has `height` rows. X has `N` elements.
fn invariant_subspace<T: Scalar, const N: usize>(
    blocks: &Matrix<T>,
    height: usize,
    min_pivot: f64,
) -> Result<Matrix<T>> {
    let (width, element) = (blocks.rows - height, |row, column| blocks[(row, column)].widen());
    let places: [_; N] = array::from_fn(|index| (index % height, index / height));
    let system = places.map(|(row, column)| {
        places.map(|(i, j)| {
            let from_upper = if j == column { element(row, i) } else { c64::ZERO };
            if i == row { from_upper - element(height + j, height + column) } else { from_upper }
        })
    });
    let (x, scale) = small::solve(system, places.map(|(row, column)| element(row, height + column)), min_pivot);
    Matrix::from_fn(blocks.rows, width, |row, column| match row.checked_sub(height) {
        None => -T::narrow(x[column * height + row]),
        Some(row) => T::of_real(if row == column { scale } else { 0.0 }),
    })
}
