//! Parlett and Reinsch's balancing: exact similarity transformations that make eigenvalues easier to compute.

use std::ops::Range;

use crate::Result;
use crate::matrix::Matrix;
use crate::scalar::{Scalar, largest_part, scale, zeros};
use crate::vector::norm;

/// Each sweep must shrink the norm, so this is reached only by a long chain of scales, and stopping early is harmless.
const MAX_SWEEPS: usize = 256;

/// Keeps the ratio of any two scales finite.
const MAX_EXPONENT: i32 = 480;

/// The balanced matrix is `D^-1 P^T A P D`.
pub(super) struct Balance {
    /// The row of the original matrix that each row came from.
    pub(super) origins: Vec<usize>,
    /// The diagonal of D, in powers of two.
    pub(super) scales: Vec<f64>,
    /// Outside of these rows and columns the matrix is triangular.
    pub(super) active: Range<usize>,
}

impl Balance {
    /// Moves to the ends every eigenvalue that is alone in its row or column, and so needs no computing.
    pub(super) fn permute<T: Scalar>(matrix: &mut Matrix<T>) -> Result<Self> {
        let order = matrix.rows;
        let (mut origins, mut active): (Vec<_>, _) = ((0..order).collect(), 0..order);
        let mut exchange = |matrix: &mut Matrix<T>, a: usize, b: usize| {
            origins.swap(a, b);
            (0..order).for_each(|row| matrix.elements.swap(a * order + row, b * order + row));
            (0..order).for_each(|column| matrix.column_mut(column).swap(a, b));
        };
        while let Some(row) = active.clone().rfind(|&i| active.clone().all(|j| i == j || matrix[(i, j)] == T::ZERO)) {
            active.end -= 1;
            exchange(matrix, row, active.end);
        }
        while let Some(column) = active.clone().find(|&j| active.clone().all(|i| i == j || matrix[(i, j)] == T::ZERO)) {
            exchange(matrix, column, active.start);
            active.start += 1;
        }
        Ok(Self { origins, scales: vec![1.0; order], active })
    }

    /// Also gives each row a norm like that of its column. Without this, a few large elements swamp the eigenvalues.
    /// The norms include the diagonal, which holds back scalings that would only cost the eigenvectors accuracy.
    pub(super) fn permute_and_scale<T: Scalar>(matrix: &mut Matrix<T>) -> Result<Self> {
        let mut balance = Self::permute(matrix)?;
        let (active, mut row) = (balance.active.clone(), zeros::<T>(matrix.rows)?);
        for _ in 0..MAX_SWEEPS {
            let mut changed = false;
            for index in active.clone() {
                row.iter_mut().enumerate().for_each(|(column, element)| *element = matrix[(index, column)]);
                let (row_norm, column_norm) = (norm(&row[active.clone()]), norm(&matrix.column(index)[active.clone()]));
                let wanted = ((row_norm.log2() - column_norm.log2()) / 2.0).round();
                if wanted == 0.0 || !wanted.is_finite() {
                    continue;
                }
                let current = libm::ilogb(balance.scales[index]);
                let factor = libm::scalbn(1.0, (current + wanted as i32).clamp(-MAX_EXPONENT, MAX_EXPONENT) - current);
                let helps = column_norm * factor + row_norm / factor < 0.95 * (column_norm + row_norm);
                let largest = (largest_part(matrix.column(index)) * factor).max(largest_part(&row) / factor);
                if helps && largest < T::MAX_FINITE {
                    let diagonal = matrix[(index, index)];
                    scale(matrix.column_mut(index), factor);
                    row.iter().enumerate().for_each(|(column, x)| matrix[(index, column)] = x.scaled(factor.recip()));
                    matrix[(index, index)] = diagonal;
                    balance.scales[index] *= factor;
                    changed = true;
                }
            }
            if !changed {
                break;
            }
        }
        Ok(balance)
    }
}
