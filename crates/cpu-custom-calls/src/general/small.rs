//! Eigenvalues and linear systems of the blocks on the diagonal of a Schur form.

use faer::c64;

use crate::matrix::Matrix;
use crate::scalar::Scalar;

/// No element of a solution is larger than this, which leaves room to multiply it by a normalized matrix.
const MAX_GROWTH: f64 = (1 << 20) as f64;

/// The block of two rows and columns that starts at `first`, by rows.
pub(super) fn block<T: Scalar>(matrix: &Matrix<T>, first: usize) -> [c64; 4] {
    [(0, 0), (0, 1), (1, 0), (1, 1)].map(|(row, column)| matrix[(first + row, first + column)].widen())
}

/// The eigenvalues of a block. The first is the nearer to `d`. Those of a real block are real or exactly conjugate.
pub(super) fn eigenvalues<T: Scalar>([a, b, c, d]: [c64; 4]) -> [c64; 2] {
    let half_gap = (a - d) / 2.0;
    let scale = half_gap.size() + b.size().sqrt() * c.size().sqrt();
    if scale == 0.0 {
        return [d; 2];
    }
    let unit_gap = half_gap / scale;
    let root = square_root(unit_gap * unit_gap + (b / scale) * c / scale);
    if T::IS_REAL && root.im != 0.0 {
        let value = d + half_gap + root * scale;
        return [value, value.conj()];
    }
    let far = half_gap + root * scale.copysign((unit_gap.conj() * root).re);
    [d - b.over(far) * c, d + far]
}

/// A square root of a number of at most about unit size.
fn square_root(x: c64) -> c64 {
    let larger = (x.norm_sqr().sqrt().max(x.re.abs()).midpoint(x.re.abs())).sqrt();
    let smaller = if larger == 0.0 { 0.0 } else { x.im / (2.0 * larger) };
    if x.re >= 0.0 { c64::new(larger, smaller) } else { c64::new(smaller, larger) }
}

/// Solves `A x = scale * b` with complete pivoting, and returns `x` and `scale`, which is one unless `x` would be huge.
/// A pivot smaller than `min_pivot` is replaced by it, so `A` may be singular.
#[inline]
pub(super) fn solve<const N: usize>(mut a: [[c64; N]; N], mut b: [c64; N], min_pivot: f64) -> ([c64; N], f64) {
    let mut unknowns: [usize; N] = std::array::from_fn(|index| index);
    for step in 0..N {
        let (mut largest, mut row, mut column) = (0.0, step, step);
        for (i, j) in (step..N).flat_map(|i| (step..N).map(move |j| (i, j))) {
            if a[i][j].size() > largest {
                (largest, row, column) = (a[i][j].size(), i, j);
            }
        }
        a.swap(step, row);
        b.swap(step, row);
        a.iter_mut().for_each(|row| row.swap(step, column));
        unknowns.swap(step, column);
        if largest < min_pivot {
            a[step][step] = min_pivot.into();
        }
        let (pivot_row, pivot_side) = (a[step], b[step]);
        for (row, side) in a.iter_mut().zip(&mut b).skip(step + 1) {
            let factor = row[step].over(pivot_row[step]);
            row.iter_mut().zip(pivot_row).skip(step + 1).for_each(|(element, above)| *element -= factor * above);
            *side -= factor * pivot_side;
        }
    }
    let mut scale = 1.0;
    for step in (0..N).rev() {
        b[step] = (step + 1..N).fold(b[step], |rest, later| rest - a[step][later] * b[later]);
        if b[step].size() > MAX_GROWTH * a[step][step].size() {
            let factor = a[step][step].size() / b[step].size();
            b[step] = b[step] / b[step].size() * a[step][step].size();
            b.iter_mut().enumerate().filter(|(index, _)| *index != step).for_each(|(_, element)| *element *= factor);
            scale *= factor;
        }
        b[step] = b[step].over(a[step][step]);
    }
    let mut solution = b;
    unknowns.into_iter().zip(b).for_each(|(unknown, element)| solution[unknown] = element);
    (solution, scale)
}
