//! Plane rotations, and what the QR iterations on tridiagonal and bidiagonal matrices share.

use std::ops::Range;

use faer::MatMut;

use crate::matrix::{Matrix, column_mut};
use crate::scalar::Scalar;

/// Maps `(x, y)` to `(cos x + sin y, cos y - sin x)`.
#[derive(Clone, Copy)]
pub(crate) struct Rotation {
    pub(crate) cos: f64,
    pub(crate) sin: f64,
}

impl Rotation {
    /// The rotation that maps `(x, y)` to `(r, 0)`, and `r`, which has the sign of `x`.
    #[inline]
    pub(crate) fn zeroing(x: f64, y: f64) -> (Self, f64) {
        let square = x * x + y * y;
        if !(1e-290..1e300).contains(&square) {
            return Self::zeroing_rescaled(x, y);
        }
        let length = square.sqrt().copysign(x);
        (Self { cos: x / length, sin: y / length }, length)
    }

    #[cold]
    fn zeroing_rescaled(x: f64, y: f64) -> (Self, f64) {
        if y == 0.0 {
            return (Self { cos: 1.0, sin: 0.0 }, x);
        }
        let largest = x.abs().max(y.abs());
        let (x, y) = (x / largest, y / largest);
        let length = (x * x + y * y).sqrt().copysign(x);
        (Self { cos: x / length, sin: y / length }, length * largest)
    }

    #[inline(always)]
    pub(crate) fn apply<T: Scalar>(self, x: T, y: T) -> (T, T) {
        let (cos, sin) = (T::of_real(self.cos), T::of_real(self.sin));
        (cos * x + sin * y, cos * y - sin * x)
    }

    #[inline(always)]
    fn apply_to_slices<T: Scalar>(self, xs: &mut [T], ys: &mut [T]) {
        xs.iter_mut().zip(ys).for_each(|(x, y)| (*x, *y) = self.apply(*x, *y));
    }

    #[inline]
    pub(crate) fn apply_to_columns<T: Scalar>(self, matrix: &mut Matrix<T>, x: usize, y: usize) {
        let rows = matrix.rows;
        if rows > 0 {
            let columns = matrix.elements.get_disjoint_mut([x * rows..(x + 1) * rows, y * rows..(y + 1) * rows]);
            let [xs, ys] = columns.expect("the columns differ");
            self.apply_to_slices(xs, ys);
        }
    }

    pub(crate) fn apply_to_view<T: Scalar>(self, matrix: MatMut<'_, T>, x: usize, y: usize) {
        let (xs, ys) = matrix.two_cols_mut(x, y);
        self.apply_to_slices(column_mut(xs.as_mat_mut(), 0), column_mut(ys.as_mat_mut(), 0));
    }
}

/// An unreduced block of a tridiagonal or bidiagonal matrix. QR iteration converges at the bottom, and is accurate on
/// a graded matrix only if that is the small end. So a block whose large end is at the bottom is worked on in reverse.
pub(crate) struct Orientation {
    block: Range<usize>,
    pub(crate) is_reversed: bool,
}

impl Orientation {
    pub(crate) fn of(diagonal: &[f64], block: Range<usize>) -> Self {
        Self { is_reversed: diagonal[block.start].abs() < diagonal[block.end - 1].abs(), block }
    }

    /// Reverses the block if it must be. A second call undoes it.
    pub(crate) fn turn(&self, diagonal: &mut [f64], off_diagonal: &mut [f64]) {
        if self.is_reversed {
            diagonal[self.block.clone()].reverse();
            off_diagonal[self.block.start..self.block.end - 1].reverse();
        }
    }

    /// Rotates the vectors that belong to `index` and the next position of the turned block.
    #[inline]
    pub(crate) fn rotate(&self, rotation: Rotation, vectors: &mut Matrix<f64>, index: usize) {
        if self.is_reversed {
            let mirrored = self.block.start + self.block.end - 1 - index;
            rotation.apply_to_columns(vectors, mirrored, mirrored - 1);
        } else {
            rotation.apply_to_columns(vectors, index, index + 1);
        }
    }
}
