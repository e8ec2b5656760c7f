//! The roots of the secular equation `1 + sum(z[j]^2 / (pole[j] - x)) = 0`.
//!
//! One root lies between each two poles, and one beyond the last. Vectors are accurate only if the distance from a root
//! to every pole is, so a root is kept as an offset from its nearest pole, and never as one number.

use super::Spectrum;

/// Far more than the method needs: even bisection alone would have converged.
const MAX_ITERATIONS: usize = 400;

#[derive(Clone, Copy, Default)]
pub(super) struct Root {
    /// The value of the nearest pole.
    origin: f64,
    offset: f64,
}

impl Spectrum {
    /// The difference between the poles of two values. The pole of a singular value is its square.
    #[inline(always)]
    pub(super) fn gap(self, a: f64, b: f64) -> f64 {
        if self == Self::Singular { (a - b) * (a + b) } else { a - b }
    }

    /// The pole of `value` less the root.
    #[inline(always)]
    pub(super) fn distance(self, value: f64, root: Root) -> f64 {
        self.gap(value, root.origin) - root.offset
    }

    /// The eigenvalue or singular value that a root stands for.
    pub(super) fn value(self, Root { origin, offset }: Root) -> f64 {
        if self == Self::Singular { (origin * origin + offset).sqrt() } else { origin + offset }
    }
}

pub(super) struct Equation<'a> {
    pub(super) spectrum: Spectrum,
    /// Distinct and ascending.
    pub(super) values: &'a [f64],
    /// None is zero.
    pub(super) z: &'a [f64],
    /// The relative size of a residual that is small enough.
    pub(super) tolerance: f64,
}

impl Equation<'_> {
    /// The root after pole `index`, by Li's "middle way". The terms on each side of the root are modelled by a constant
    /// and one pole with the same value and slope, which leaves a quadratic equation. Bisection takes over whenever a
    /// step leaves the interval that is known to hold the root.
    pub(super) fn root(&self, index: usize) -> Root {
        let left = self.values[index];
        let right = self.values.get(index + 1).copied();
        let width =
            right.map_or_else(|| 2.0 * self.z.iter().map(|z| z * z).sum::<f64>(), |r| self.spectrum.gap(r, left));
        let mut root = Root { origin: left, offset: width / 2.0 };
        let (mut low, mut high) = (0.0, width);
        for iteration in 0..MAX_ITERATIONS {
            let (before, after) = (self.terms(0..index + 1, root), self.terms(index + 1..self.z.len(), root));
            let residual = 1.0 + before.0 + after.0;
            if residual.abs() <= self.tolerance * (1.0 - before.0 + after.0) {
                break;
            }
            if let (0, true, Some(right)) = (iteration, residual < 0.0, right) {
                (root, high) = (Root { origin: right, offset: -width / 2.0 }, 0.0);
            }
            *if residual < 0.0 { &mut low } else { &mut high } = root.offset;
            let to_left = self.spectrum.distance(left, root);
            let to_right = right.map_or(0.0, |right| self.spectrum.distance(right, root));
            let constant = residual - to_left * before.1 - to_right * after.1;
            let (left_weight, right_weight) = (to_left * to_left * before.1, to_right * to_right * after.1);
            let proposed = match right {
                None => left_weight / constant,
                Some(_) if root.origin == left => model_root(constant, left_weight, right_weight, width),
                Some(_) => -model_root(-constant, right_weight, left_weight, width),
            };
            if (proposed - root.offset).abs() <= 2.0 * f64::EPSILON * root.offset.abs() {
                break;
            }
            let next = if low < proposed && proposed < high { proposed } else { low.midpoint(high) };
            if next == low || next == high {
                break;
            }
            root.offset = next;
        }
        root
    }

    /// The sum of some terms at `root`, and its derivative.
    fn terms(&self, range: std::ops::Range<usize>, root: Root) -> (f64, f64) {
        const LANES: usize = 4;
        let (mut sums, mut slopes) = ([0.0; LANES], [0.0; LANES]);
        let mut add = |lane: usize, value: f64, z: f64| {
            let quotient = z / self.spectrum.distance(value, root);
            sums[lane] += z * quotient;
            slopes[lane] += quotient * quotient;
        };
        let ((values, last_values), (z, last_z)) =
            (self.values[range.clone()].as_chunks::<LANES>(), self.z[range].as_chunks::<LANES>());
        values.iter().zip(z).for_each(|(values, z)| (0..LANES).for_each(|lane| add(lane, values[lane], z[lane])));
        last_values.iter().zip(last_z).for_each(|(&value, &z)| add(0, value, z));
        (sums.iter().sum(), slopes.iter().sum())
    }

    /// The `z` of which the computed roots are the exact ones, by Löwner's formula. Vectors made from it are orthogonal
    /// however close the roots are (Gu and Eisenstat).
    pub(super) fn exact_z(&self, roots: &[Root]) -> Vec<f64> {
        let mut squares = vec![1.0; roots.len()];
        for (&root, &pole) in roots.iter().zip(self.values) {
            for (square, &value) in squares.iter_mut().zip(self.values) {
                let gap = self.spectrum.gap(value, pole);
                *square *= self.spectrum.distance(value, root) / if gap == 0.0 { -1.0 } else { gap };
            }
        }
        squares.iter().zip(self.z).map(|(square, z)| square.abs().sqrt().copysign(*z)).collect()
    }
}

/// The root in `0..width` of `constant - near / x + far / (width - x)`.
fn model_root(constant: f64, near: f64, far: f64, width: f64) -> f64 {
    let linear = constant * width + near + far;
    let radical = ((constant * width + far - near).powi(2) + 4.0 * near * far).sqrt();
    if linear > 0.0 { 2.0 * near * width / (linear + radical) } else { (linear - radical) / (2.0 * constant) }
}
