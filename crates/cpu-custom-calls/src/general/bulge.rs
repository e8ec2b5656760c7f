//! The sweeps of the QR algorithm on a Hessenberg matrix.
//!
//! A sweep starts with a reflector that depends on its shifts. That makes a bulge below the subdiagonal, which further
//! reflectors chase down the diagonal and off the end.

use std::ops::Range;

use executable::Workers;
use faer::c64;

use super::schur::Schur;
use super::small;
use crate::Result;
use crate::householder::make_reflector;
use crate::matrix::Matrix;
use crate::scalar::Scalar;
use crate::vector::with_simd;

/// The rows that a bulge of two shifts takes up.
const BULGE_ROWS: usize = 3;

/// A reflector of two or three rows and columns, from `first` on.
#[derive(Clone, Copy)]
pub(super) struct Reflector<T> {
    first: usize,
    second: T,
    third: Option<T>,
    tau: T,
}

impl<T: Scalar> Reflector<T> {
    /// Leaves the reflected `vector` in its place.
    #[inline]
    pub(super) fn new(first: usize, vector: &mut [T]) -> Self {
        let tau = make_reflector(vector);
        let reflector = Self { first, second: vector[1], third: vector.get(2).copied(), tau };
        vector[1..].iter_mut().for_each(|element| *element = T::ZERO);
        reflector
    }

    /// The same reflector, for a matrix that starts `offset` rows and columns later.
    pub(super) fn relative_to(self, offset: usize) -> Self {
        Self { first: self.first - offset, ..self }
    }

    /// Multiplies some columns by the adjoint, from the left.
    pub(super) fn apply_left(self, matrix: &mut Matrix<T>, columns: Range<usize>) {
        let (tau, second, rows) = (self.tau.conjugated(), self.second, matrix.rows);
        let columns = matrix.elements[columns.start * rows..columns.end * rows].chunks_exact_mut(rows);
        match self.third {
            None => columns.for_each(|column| {
                let x = &mut column[self.first..self.first + 2];
                let weight = tau * (x[0] + second.conjugated() * x[1]);
                (x[0], x[1]) = (x[0] - weight, x[1] - weight * second);
            }),
            Some(third) => columns.for_each(|column| {
                let x = &mut column[self.first..self.first + 3];
                let weight = tau * (x[0] + second.conjugated() * x[1] + third.conjugated() * x[2]);
                (x[0], x[1], x[2]) = (x[0] - weight, x[1] - weight * second, x[2] - weight * third);
            }),
        }
    }

    /// Multiplies some rows from the right.
    pub(super) fn apply_right(self, matrix: &mut Matrix<T>, rows: Range<usize>) {
        if rows.is_empty() {
            return;
        }
        let (xs, rest) = matrix.elements[self.first * matrix.rows..].split_at_mut(matrix.rows);
        let (ys, zs) = rest.split_at_mut(matrix.rows);
        let (xs, ys) = (&mut xs[rows.clone()], &mut ys[rows.clone()]);
        let zs = if self.third.is_some() { &mut zs[rows] } else { &mut [] };
        with_simd!(|_simd| self.apply_to_slices(xs, ys, zs));
    }

    #[inline(always)]
    fn apply_to_slices(self, xs: &mut [T], ys: &mut [T], zs: &mut [T]) {
        let Self { second, third, tau, .. } = self;
        let Some(third) = third else {
            for (x, y) in xs.iter_mut().zip(ys) {
                let weight = tau * (*x + second * *y);
                (*x, *y) = (*x - weight, *y - weight * second.conjugated());
            }
            return;
        };
        for ((x, y), z) in xs.iter_mut().zip(ys).zip(zs) {
            let weight = tau * (*x + second * *y + third * *z);
            (*x, *y, *z) = (*x - weight, *y - weight * second.conjugated(), *z - weight * third.conjugated());
        }
    }
}

/// The direction of the first column of the product of `H - shift` over the shifts, for the block that starts at `first`.
#[inline]
fn first_column<T: Scalar>(form: &Matrix<T>, first: usize, shifts: &[c64]) -> [T; BULGE_ROWS] {
    let [a, b, c, d] = small::block(form, first);
    let column = match *shifts {
        [one, other] => {
            let scale = ((a - other).size() + c.size()).max(f64::MIN_POSITIVE);
            let (c, below) = (c / scale, form[(first + 2, first + 1)].widen());
            [c * b + (a - one) * ((a - other) / scale), c * ((a - one) + (d - other)), c * below]
        }
        _ => [a - shifts[0], c, c64::ZERO],
    };
    let scale = column.iter().map(|element| element.size()).sum::<f64>().max(f64::MIN_POSITIVE);
    column.map(|element| T::narrow(element / scale))
}

impl<T: Scalar> Schur<T> {
    /// The reflector that moves a bulge of `rows` rows from the column before `step` to column `step`. It has already been
    /// applied to the former.
    #[inline]
    fn chase(&mut self, step: usize, rows: usize, end: usize) -> Reflector<T> {
        Reflector::new(step, &mut self.form.column_mut(step - 1)[step..end.min(step + rows)])
    }

    /// One sweep with one or two shifts, applied directly to the whole matrix.
    pub(super) fn sweep(&mut self, active: Range<usize>, shifts: &[c64]) {
        let (rows, outer) = (shifts.len() + 1, self.outer(&active));
        // A sweep may start below two small subdiagonal elements, if the fill that this makes to the left is negligible.
        // On a graded matrix, a bulge from the top would lose its shifts there.
        let may_start = |&step: &usize| {
            let (column, size) = (first_column(&self.form, step, shifts), |i, j| self.form[(i, j)].size());
            let nearby = size(step - 1, step - 1) + size(step, step) + size(step + 1, step + 1);
            size(step, step - 1) * (column[1].size() + column[2].size()) <= T::EPSILON * column[0].size() * nearby
        };
        let start = (active.start + 1..=active.end - rows).rfind(may_start).unwrap_or(active.start);
        for step in start..active.end - 1 {
            let reflector = if step == start {
                Reflector::new(step, &mut first_column(&self.form, step, shifts)[..rows])
            } else {
                self.chase(step, rows, active.end)
            };
            if step == start && start > active.start {
                self.form[(step, step - 1)] *= T::ONE - reflector.tau.conjugated();
            }
            reflector.apply_left(&mut self.form, step..outer.end);
            reflector.apply_right(&mut self.form, outer.start..active.end.min(step + rows + 1));
            let vector_rows = 0..self.vectors.rows;
            reflector.apply_right(&mut self.vectors, vector_rows);
        }
    }

    /// A sweep for each pair of shifts, with the bulges following each other closely (Braman, Byers and Mathias).
    ///
    /// The chain of bulges moves by its own length at a time, inside a window on the diagonal. Its reflectors are applied
    /// to the window alone and gathered in one matrix, which matrix products then apply to everything else.
    pub(super) fn sweep_many(&mut self, active: Range<usize>, pairs: &[[c64; 2]], workers: Workers<'_>) -> Result {
        let (steps, trail) = (active.len() - 1, BULGE_ROWS * (pairs.len() - 1));
        let stride = trail + BULGE_ROWS;
        for time in (0..steps + trail).step_by(stride) {
            let first = active.start + time.saturating_sub(trail);
            let window = first..active.end.min(active.start + time + stride + BULGE_ROWS - 1);
            let mut gathered = Matrix::identity(window.len(), window.len())?;
            for (bulge, shifts) in pairs.iter().enumerate() {
                let position = |time: usize| active.start + time.saturating_sub(BULGE_ROWS * bulge).min(steps);
                for step in position(time)..position(time + stride) {
                    let reflector = if step == active.start {
                        Reflector::new(step, &mut first_column(&self.form, step, shifts))
                    } else {
                        self.chase(step, BULGE_ROWS, active.end)
                    };
                    reflector.apply_left(&mut self.form, step..window.end);
                    reflector.apply_right(&mut self.form, first..active.end.min(step + BULGE_ROWS + 1));
                    // The other rows of these columns are still zero: each earlier bulge has filled two more below.
                    let filled = position(time) - first..window.len().min(step - first + BULGE_ROWS + 2 * bulge);
                    reflector.relative_to(first).apply_right(&mut gathered, filled);
                }
            }
            self.transform_outside(window, &gathered, &active, workers)?;
        }
        Ok(())
    }
}
