//! The step that joins two solved halves in divide and conquer, for eigenvalues and for singular values.
//!
//! In the bases of its halves, a tridiagonal matrix is `D + z z^T`. A bidiagonal one is D with a zero in one place, and
//! with `z^T` for that row, so that its Gram matrix is `D^2 + z z^T`. Either way the new values are roots of a secular
//! equation, the new vectors follow from a formula, and matrix products turn them back into the original basis.
//!
//! First, deflation sets aside every value that is already right: one whose element of `z` is negligible, or can be made
//! zero by a rotation with a nearly equal value. Values are computed in `f64`, and vectors in the matrix's precision.

mod secular;

use executable::Workers;
use faer::MatMut;
use faer::reborrow::{Reborrow, ReborrowMut};

use self::secular::{Equation, Root};
use crate::Result;
use crate::matrix::{Matrix, column, column_mut, copy};
use crate::parallel::{for_each, task_count};
use crate::product::{Update, multiply, plain};
use crate::rotation::Rotation;
use crate::scalar::{Scalar, largest_part, unit_scale, zeros};
use crate::vector::sum_of_squares;

/// Smaller matrices are left to QR iteration.
pub(crate) const MAX_LEAF_ORDER: usize = 24;

/// The halves of a smaller matrix run side by side. Those of a larger one can each keep all threads busy.
const MAX_FORKED_ORDER: usize = 512;

const MIN_TASK_TERMS: usize = 2048;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Spectrum {
    Eigen,
    Singular,
}

/// The halves in whose rows a column of a basis may be other than zero.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Support {
    Top,
    Both,
    Bottom,
}

/// Solves both halves of a matrix of `order`, and returns whether both converged.
pub(crate) fn solve_halves<H: Send>(
    order: usize,
    halves: [H; 2],
    workers: Workers<'_>,
    solve: impl Fn(H, Workers<'_>) -> Result<bool> + Sync,
) -> Result<bool> {
    let mut converged = [false; 2];
    let (outer, inner) =
        if order <= MAX_FORKED_ORDER { (workers, Workers::default()) } else { (Workers::default(), workers) };
    for_each(outer, halves.into_iter().zip(&mut converged), |(half, converged)| {
        *converged = solve(half, inner)?;
        Ok(())
    })?;
    Ok(converged == [true; 2])
}

/// The indices that put `values` in ascending order.
pub(crate) fn ascending(values: &[f64]) -> Vec<usize> {
    let mut order: Vec<_> = (0..values.len()).collect();
    order.sort_by(|&a, &b| values[a].total_cmp(&values[b]));
    order
}

/// Two solved halves. The bases are block diagonal, and their bottom halves start at row and column `split`.
pub(crate) struct Halves<'a, P> {
    /// In no order, before and after the merge.
    pub(crate) values: &'a mut [f64],
    pub(crate) z: Vec<f64>,
    pub(crate) split: usize,
    /// The eigenvectors, or the right singular vectors.
    pub(crate) right: MatMut<'a, P>,
    /// The left singular vectors. With these, the row of `z` is the last of the top half, and its value is zero. Its
    /// right vector may reach into the bottom half.
    pub(crate) left: Option<MatMut<'a, P>>,
}

impl<P: Scalar> Halves<'_, P> {
    fn spectrum(&self) -> Spectrum {
        if self.left.is_some() { Spectrum::Singular } else { Spectrum::Eigen }
    }

    pub(crate) fn merge(mut self, workers: Workers<'_>) -> Result {
        let (spectrum, factor) = (self.spectrum(), self.normalize());
        let mut supports: Vec<_> = (0..self.values.len())
            .map(|index| if index < self.split { Support::Top } else { Support::Bottom })
            .collect();
        let (kept, deflated) = self.deflate(&mut supports);
        let pick = |from: &[f64], indices: &[usize]| -> Vec<f64> { indices.iter().map(|&index| from[index]).collect() };
        let (values, z) = (pick(self.values, &kept), pick(&self.z, &kept));
        let tolerance = (P::EPSILON / 64.0).max(2.0 * f64::EPSILON);
        let equation = Equation { spectrum, values: &values, z: &z, tolerance };
        let (count, mut roots) = (kept.len(), vec![Root::default(); kept.len()]);
        let group = count.div_ceil(task_count(count * count, MIN_TASK_TERMS)).max(1);
        for_each(workers, roots.chunks_mut(group).enumerate(), |(task, roots)| {
            roots.iter_mut().enumerate().for_each(|(offset, root)| *root = equation.root(task * group + offset));
            Ok(())
        })?;

        // With the old vectors grouped by support, each half of the new ones is a product without blocks of zeros.
        let mut grouped: Vec<_> = (0..count).collect();
        grouped.sort_by_key(|&position| supports[kept[position]]);
        let (values, z) = (pick(&values, &grouped), pick(&equation.exact_z(&roots), &grouped));
        let [right, left] = small_vectors(spectrum, [&values, &z], &roots, group, workers)?;
        let sources: Vec<_> = grouped.iter().map(|&position| kept[position]).chain(deflated.iter().copied()).collect();
        let bounds =
            [Support::Both, Support::Bottom].map(|end| sources[..count].partition_point(|&i| supports[i] < end));
        change_basis(self.right, self.split, &sources, bounds, &right, workers)?;
        if let Some(basis) = self.left {
            change_basis(basis, self.split, &sources, bounds, &left, workers)?;
        }
        let merged = roots.iter().map(|&root| spectrum.value(root)).chain(pick(self.values, &deflated));
        self.values.iter_mut().zip(merged).for_each(|(slot, value)| *slot = value / factor);
        Ok(())
    }

    /// Scales the matrix to a norm near one, and returns the factor.
    fn normalize(&mut self) -> f64 {
        let is_eigen = self.spectrum() == Spectrum::Eigen;
        let coupling = if is_eigen { sum_of_squares(&self.z) } else { largest_part(&self.z) };
        let factor = unit_scale(largest_part(self.values).max(coupling));
        let z_factor = if is_eigen { factor.sqrt() } else { factor };
        self.values.iter_mut().for_each(|value| *value *= factor);
        self.z.iter_mut().for_each(|z| *z *= z_factor);
        factor
    }

    /// Returns the indices of the values that stay in the equation, in ascending order of value, and the others.
    fn deflate(&mut self, supports: &mut [Support]) -> (Vec<usize>, Vec<usize>) {
        let tolerance = 2.0 * P::EPSILON;
        let (mut kept, mut deflated) = (Vec::new(), Vec::new());
        let z_row = self.left.is_some().then(|| self.split - 1);
        // An element of z enters a tridiagonal matrix multiplied by the whole of z.
        let weight = if z_row.is_some() { 1.0 } else { sum_of_squares(&self.z).sqrt() };
        if let Some(index) = z_row {
            self.z[index] = self.z[index].abs().max(tolerance * tolerance).copysign(self.z[index]);
            supports[index] = Support::Both;
            kept.push(index);
        }
        for index in ascending(self.values).into_iter().filter(|&index| Some(index) != z_row) {
            if weight * self.z[index].abs() <= tolerance {
                deflated.push(index);
            } else if let Some(&near) = kept.last().filter(|&&near| self.values[index] - self.values[near] <= tolerance)
            {
                let rotation;
                (rotation, self.z[near]) = Rotation::zeroing(self.z[near], self.z[index]);
                rotation.apply_to_view(self.right.rb_mut(), near, index);
                // Beside the row of z a value is as good as zero, and so its own row needs no rotation.
                if let Some(left) = self.left.as_mut().filter(|_| Some(near) != z_row) {
                    rotation.apply_to_view(left.rb_mut(), near, index);
                }
                if supports[near] != supports[index] {
                    supports[near] = Support::Both;
                }
                deflated.push(index);
            } else {
                kept.push(index);
            }
        }
        (kept, deflated)
    }
}

/// The right and the left vectors of the deflated problem, a column for each root. The second is empty for eigenvalues.
fn small_vectors<P: Scalar>(
    spectrum: Spectrum,
    [values, z]: [&[f64]; 2],
    roots: &[Root],
    group: usize,
    workers: Workers<'_>,
) -> Result<[Matrix<P>; 2]> {
    let count = roots.len();
    let left_rows = if spectrum == Spectrum::Singular { count } else { 0 };
    let (mut right, mut left) = (Matrix::zeros(count, count)?, Matrix::zeros(left_rows, count)?);
    let mut lefts = left.elements.chunks_mut((group * left_rows).max(1));
    let rights = right.elements.chunks_mut((group * count).max(1));
    let tasks = roots.chunks(group).zip(rights).map(|(roots, right)| (roots, right, lefts.next()));
    for_each(workers, tasks, |(roots, right, mut left)| {
        let store_normalized = |to: &mut [P], vector: &[f64]| {
            let factor = sum_of_squares(vector).sqrt().recip();
            to.iter_mut().zip(vector).for_each(|(slot, element)| *slot = P::of_real(element * factor));
        };
        let mut vector = zeros::<f64>(count)?;
        for (index, &root) in roots.iter().enumerate() {
            let terms = vector.iter_mut().zip(values).zip(z);
            terms.for_each(|((element, &value), z)| *element = z / spectrum.distance(value, root));
            store_normalized(&mut right[index * count..], &vector);
            if let Some(left) = &mut left {
                // Only the row of z has the value zero, and its product with the right vector is -1 by the equation.
                let terms = vector.iter_mut().zip(values);
                terms.for_each(|(element, &value)| *element = if value == 0.0 { -1.0 } else { *element * value });
                store_normalized(&mut left[index * count..], &vector);
            }
        }
        Ok(())
    })?;
    Ok([right, left])
}

/// Puts the columns of `basis` in the order of `sources`, and multiplies the leading ones by `vectors`. Of those, the
/// ones before `bottom_start` are zero in the bottom half, and the ones from `top_end` on are zero in the top half.
fn change_basis<P: Scalar>(
    mut basis: MatMut<'_, P>,
    split: usize,
    sources: &[usize],
    [bottom_start, top_end]: [usize; 2],
    vectors: &Matrix<P>,
    workers: Workers<'_>,
) -> Result {
    let (rows, count) = (basis.nrows(), vectors.columns);
    let mut old = Matrix::zeros(rows, sources.len())?;
    for (position, &source) in sources.iter().enumerate() {
        column_mut(old.view_mut(), position).copy_from_slice(column(basis.rb(), source));
    }
    for (rows, used) in [(0..split, 0..top_end), (split..rows, bottom_start..count)] {
        let (lhs, rhs) = (plain(old.block(rows.clone(), used.clone())), plain(vectors.block(used, 0..count)));
        multiply(basis.rb_mut().get_mut(rows, ..count), Update::Replace, lhs, rhs, workers)?;
    }
    copy(basis.get_mut(.., count..sources.len()), old.block(0..rows, count..sources.len()));
    Ok(())
}
