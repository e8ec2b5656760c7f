//! The QR algorithm, which takes a Hessenberg matrix to Schur form.
//!
//! The Schur form of a complex matrix is triangular. That of a real matrix has a block of two rows on its diagonal for
//! each conjugate pair of eigenvalues.

use std::iter;
use std::ops::Range;

use executable::Workers;
use faer::c64;
use faer::reborrow::Reborrow;

use super::small;
use crate::Result;
use crate::matrix::{Matrix, copy};
use crate::product::{adjoint, plain, product};
use crate::rotation::Rotation;
use crate::scalar::{Scalar, largest_part};

/// From this order on, early deflation and sweeps with many shifts pay.
const MIN_MULTISHIFT_ORDER: usize = 75;

/// If early deflation finds this share of its window, more of it is likelier to help than a sweep is.
const SKIP_SWEEP_PERCENT: usize = 14;

/// After this many iterations without progress the shifts are made up, to break a cycle such as that of a permutation.
const EXCEPTIONAL_PERIOD: usize = 10;

/// After this many, accuracy relative to the whole matrix will do.
const PATIENT_ITERATIONS: usize = 40;
const MAX_ITERATIONS: usize = 400;

/// Beside a normalized matrix, nothing this small matters.
pub(super) fn negligible<T: Scalar>() -> f64 {
    T::MIN_NORMAL / T::EPSILON
}

/// The matrix is `vectors * form * vectors^H`.
pub(super) struct Schur<T> {
    pub(super) form: Matrix<T>,
    /// Has no rows if it is not wanted.
    pub(super) vectors: Matrix<T>,
    /// Without this, only the blocks on the diagonal of the form are right.
    pub(super) keeps_form: bool,
}

/// The last diagonal block within `range` of a Schur form.
pub(super) fn block_before<T: Scalar>(form: &Matrix<T>, range: Range<usize>) -> Range<usize> {
    let is_pair = T::IS_REAL && range.len() >= 2 && form[(range.end - 1, range.end - 2)] != T::ZERO;
    range.end - 1 - usize::from(is_pair)..range.end
}

/// The diagonal blocks of a Schur form, from the last to the first.
pub(super) fn diagonal_blocks<T: Scalar>(form: &Matrix<T>) -> impl Iterator<Item = Range<usize>> {
    let before = |end: usize| (end > 0).then(|| block_before(form, 0..end));
    iter::successors(before(form.rows), move |block| before(block.start))
}

/// The eigenvalue of a diagonal block in standard form. Of a pair, it is the one with the positive imaginary part.
pub(super) fn eigenvalue<T: Scalar>(form: &Matrix<T>, block: &Range<usize>) -> c64 {
    let (first, last) = (block.start, block.end - 1);
    if first == last {
        return form[(first, first)].widen();
    }
    let (above, below) = (form[(first, last)].size(), form[(last, first)].size());
    let imaginary = if above == below { above } else { above.sqrt() * below.sqrt() };
    c64::new(form[(first, first)].real_part(), imaginary)
}

impl<T: Scalar> Schur<T> {
    /// Returns whether it converged. Blocks of two rows are left in no particular form, and may have real eigenvalues.
    pub(super) fn iterate(&mut self, workers: Workers<'_>) -> Result<bool> {
        let order = self.form.rows;
        let (mut end, mut iterations, mut floor) = (order, 0, negligible::<T>());
        while end > 0 {
            let start = (1..end).rfind(|&row| self.splits_before(row, floor)).unwrap_or(0);
            if start > 0 {
                self.form[(start, start - 1)] = T::ZERO;
            }
            if end - start <= if T::IS_REAL { 2 } else { 1 } {
                (end, iterations, floor) = (start, 0, negligible::<T>());
                continue;
            }
            iterations += 1;
            if iterations == PATIENT_ITERATIONS {
                floor = floor.max(T::EPSILON * largest_part(&self.form.elements));
            } else if iterations == MAX_ITERATIONS {
                return Ok(false);
            }
            if order >= MIN_MULTISHIFT_ORDER {
                self.multishift_iteration(start..end, iterations, workers)?;
            } else {
                let shifts = self.shifts_for(start..end, iterations);
                self.sweep(start..end, &shifts[..if T::IS_REAL { 2 } else { 1 }]);
            }
        }
        Ok(true)
    }

    /// Whether the subdiagonal element of `row` can be dropped. Beyond being small beside its neighbours, it must not
    /// move the eigenvalues of its block of two rows, which matters for a graded matrix (Ahues and Tisseur).
    fn splits_before(&self, row: usize, floor: f64) -> bool {
        let size = |row, column| self.form[(row, column)].size();
        let (below, mut nearby) = (size(row, row - 1), size(row - 1, row - 1) + size(row, row));
        if below <= floor {
            return true;
        }
        if nearby == 0.0 {
            nearby += if row >= 2 { size(row - 1, row - 2) } else { 0.0 };
            nearby += if row + 1 < self.form.rows { size(row + 1, row) } else { 0.0 };
        }
        if below > T::EPSILON * nearby {
            return false;
        }
        let (above, last) = (size(row - 1, row), size(row, row));
        let gap = (self.form[(row - 1, row - 1)] - self.form[(row, row)]).size();
        let scale = below.max(above) + last.max(gap);
        below * (above / scale) <= floor.max(T::EPSILON * last * (gap / scale))
    }

    /// Francis's shifts, which are the eigenvalues of the last two rows. If those are real, the nearer serves twice.
    fn shifts_for(&self, active: Range<usize>, iterations: usize) -> [c64; 2] {
        if iterations.is_multiple_of(EXCEPTIONAL_PERIOD) {
            let at_bottom = iterations.is_multiple_of(2 * EXCEPTIONAL_PERIOD);
            return self.exceptional_shifts(if at_bottom { active.end - 1 } else { active.start + 1 });
        }
        let [near, far] = small::eigenvalues::<T>(small::block(&self.form, active.end - 2));
        if near.im == 0.0 { [near; 2] } else { [near, far] }
    }

    /// A conjugate pair at about the distance of the subdiagonal from the diagonal element of `row`.
    fn exceptional_shifts(&self, row: usize) -> [c64; 2] {
        let radius =
            self.form[(row, row - 1)].size() + if row >= 2 { self.form[(row - 1, row - 2)].size() } else { 0.0 };
        [0.66, -0.66].map(|imaginary| self.form[(row, row)].widen() + c64::new(0.75, imaginary) * radius)
    }

    fn multishift_iteration(&mut self, active: Range<usize>, iterations: usize, workers: Workers<'_>) -> Result {
        let shift_count = match self.form.rows {
            ..150 => 12,
            order @ 150..600 => order / order.ilog2() as usize * 2 / 3,
            600..3000 => 64,
            _ => 128,
        };
        // A small block is solved as one window, so that the rest of the matrix is updated by matrix products.
        let is_small = active.len() < MIN_MULTISHIFT_ORDER;
        let window = if is_small { active.len() } else { (shift_count * 3 / 2).min(active.len() / 2) };
        let mut deflation = self.deflate_early(&active, window, workers)?;
        if 100 * deflation.count > SKIP_SWEEP_PERCENT * window {
            return Ok(());
        }
        let active = active.start..active.end - deflation.count;
        if deflation.shifts.is_empty() || iterations.is_multiple_of(EXCEPTIONAL_PERIOD / 2) {
            let rows = (active.start + 1..active.end).rev().step_by(2).take(shift_count / 2);
            deflation.shifts = rows.map(|row| self.exceptional_shifts(row)).collect();
        }
        deflation.shifts.truncate(shift_count / 2);
        if active.len() < 3 { Ok(()) } else { self.sweep_many(active, &deflation.shifts, workers) }
    }

    /// The rows and columns that a transformation of the `active` block must reach.
    pub(super) fn outer(&self, active: &Range<usize>) -> Range<usize> {
        if self.keeps_form { 0..self.form.rows } else { active.clone() }
    }

    /// Completes a similarity transformation by `unitary` that has been applied to `window` alone.
    pub(super) fn transform_outside(
        &mut self,
        window: Range<usize>,
        unitary: &Matrix<T>,
        active: &Range<usize>,
        workers: Workers<'_>,
    ) -> Result {
        let (outer, vector_rows) = (self.outer(active), self.vectors.rows);
        let beside = self.form.block_mut(window.clone(), window.end..outer.end);
        let transformed = product(adjoint(unitary.view()), plain(beside.rb()), workers)?;
        copy(beside, transformed.view());
        for (matrix, rows) in [(&mut self.form, outer.start..window.start), (&mut self.vectors, 0..vector_rows)] {
            let above = matrix.block_mut(rows, window.clone());
            let transformed = product(plain(above.rb()), plain(unitary.view()), workers)?;
            copy(above, transformed.view());
        }
        Ok(())
    }

    /// Gives each block of two rows LAPACK's standard form: triangular if its eigenvalues are real, and otherwise with
    /// equal diagonal elements and the other two of opposite signs.
    pub(super) fn standardize(&mut self) {
        let pairs: Vec<_> = diagonal_blocks(&self.form).filter(|block| block.len() == 2).collect();
        for Range { start: first, .. } in pairs {
            // Making the diagonal equal can show, by rounding, that the eigenvalues are real after all.
            while self.rotate_toward_standard(first) {}
        }
    }

    /// Returns whether the block has changed.
    fn rotate_toward_standard(&mut self, first: usize) -> bool {
        let ([a, b, c, d], last) = (small::block(&self.form, first).map(|element| element.re), first + 1);
        if c == 0.0 || (a == d && b != 0.0 && b.is_sign_negative() != c.is_sign_negative()) {
            return false;
        }
        let (half_gap, coupling) = ((a - d) / 2.0, b.abs().sqrt() * c.abs().sqrt());
        let has_opposite_signs = b.is_sign_negative() != c.is_sign_negative();
        if has_opposite_signs && coupling > half_gap.abs() {
            // The rotation by half of this one's angle makes the diagonal equal.
            let (double, _) = Rotation::zeroing(b + c, d - a);
            let cos = double.cos.midpoint(1.0).sqrt();
            self.rotate(first, Rotation { cos, sin: double.sin / (2.0 * cos) });
            (self.form[(first, first)], self.form[(last, last)]) =
                (T::of_real(a.midpoint(d)), T::of_real(a.midpoint(d)));
            return true;
        }
        let root = match has_opposite_signs {
            true => (half_gap.abs() - coupling).sqrt() * (half_gap.abs() + coupling).sqrt(),
            false => half_gap.hypot(coupling),
        };
        // The eigenvector of the eigenvalue `d + offset` is `(offset, c)`.
        let offset = half_gap + root.copysign(half_gap);
        let (Rotation { cos, sin }, sign) = (Rotation::zeroing(offset, c).0, offset.signum());
        self.rotate(first, Rotation { cos: cos * sign, sin: sin * sign });
        let other = if offset == 0.0 { d } else { d - b / offset * c };
        for (place, value) in [(first, first), (first, last), (last, first), (last, last)].into_iter().zip([
            d + offset,
            b - c,
            0.0,
            other,
        ]) {
            self.form[place] = T::of_real(value);
        }
        true
    }

    fn rotate(&mut self, first: usize, rotation: Rotation) {
        for index in first..self.form.rows {
            let pair = &mut self.form.column_mut(index)[first..first + 2];
            (pair[0], pair[1]) = rotation.apply(pair[0], pair[1]);
        }
        rotation.apply_to_columns(&mut self.form, first, first + 1);
        rotation.apply_to_columns(&mut self.vectors, first, first + 1);
    }
}
