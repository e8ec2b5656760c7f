//! Seeded matrices of the kinds on which factorizations go wrong.

use std::fmt;

use fastrand::Rng;
use hlo_ir::ElementType::{self, F32};
use num_complex::Complex64 as C;

use crate::support::{Matrix, TYPES, buffer, elements};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Dense,
    /// The identity, plus a perturbation of about the square root of the rounding error.
    NearIdentity,
    /// Three clusters of eigenvalues and singular values, each a few rounding errors wide.
    Clustered,
    /// Singular values that fall evenly by twice the digits of the type.
    GradedSpectrum,
    /// Elements that fall from the top left corner.
    GradedDown,
    GradedUp,
    /// A dense matrix under a diagonal similarity with a wide range.
    Unbalanced,
    LowRank,
    Ones,
    /// Mostly zeros and small integers, so with repeated and defective eigenvalues.
    Sparse,
    /// A cyclic permutation, on which the usual shifts make no progress.
    Cycle,
    /// Wilkinson's tridiagonal matrices glued together, whose eigenvalues come in very close groups.
    Glued,
}

const KINDS: [Kind; 12] = {
    use Kind::*;
    [
        Dense,
        NearIdentity,
        Clustered,
        GradedSpectrum,
        GradedDown,
        GradedUp,
        Unbalanced,
        LowRank,
        Ones,
        Sparse,
        Cycle,
        Glued,
    ]
};

/// The smaller side of each shape is below, between or beyond the orders at which the routines change method.
const SHAPES: [(usize, usize); 9] = [(0, 2), (1, 1), (2, 2), (3, 3), (6, 4), (5, 13), (12, 12), (61, 27), (92, 98)];

/// Large enough for every routine to split its work into tasks.
const LARGE_SHAPE: (usize, usize) = (400, 380);

pub(crate) struct Case {
    pub(crate) t: ElementType,
    pub(crate) kind: Kind,
    /// A power of two, by which the routine's input is to be multiplied.
    pub(crate) scale: f64,
    /// Of moderate size, and exact in the type.
    pub(crate) matrix: Matrix,
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {}[{},{}] times {:e}", self.kind, self.t, self.matrix.0, self.matrix.1, self.scale)
    }
}

pub(crate) fn epsilon(t: ElementType) -> f64 {
    if t.real_type() == F32 { f32::EPSILON.into() } else { f64::EPSILON }
}

/// Every kind in every type and shape. Scales take turns: one, and two whose squares overflow and underflow.
pub(crate) fn cases(only_square: bool) -> impl Iterator<Item = Case> {
    let of_kind = |kind| TYPES.into_iter().flat_map(move |t| SHAPES.map(|shape| (kind, t, shape)));
    let all = KINDS.into_iter().flat_map(of_kind).chain([(Kind::Dense, F32, LARGE_SHAPE)]);
    all.enumerate().map(move |(seed, (kind, t, (m, n)))| {
        let (m, n) = if only_square { (m.min(n), m.min(n)) } else { (m, n) };
        let exponent = [0, 1, -1][(seed + seed / SHAPES.len()) % 3] * if t.real_type() == F32 { 80 } else { 900 };
        let matrix = generate(kind, t, m, n, &mut Rng::with_seed(seed as u64));
        Case { t, kind, scale: 2f64.powi(exponent), matrix: Matrix(m, n, elements(&buffer((t, &[m, n]), &matrix.2))) }
    })
}

fn generate(kind: Kind, t: ElementType, m: usize, n: usize, rng: &mut Rng) -> Matrix {
    let (epsilon, order) = (epsilon(t), m.max(n));
    let mut dense = |m: usize, n: usize| {
        let mut part = |is_used: bool| if is_used { 2.0 * rng.f64() - 1.0 } else { 0.0 };
        Matrix(m, n, (0..m * n).map(|_| C::new(part(true), part(t.is_complex()))).collect())
    };
    let (g, directions) = (dense(m, n), dense(order, 3));
    let grade = |index: usize| epsilon.powf(index as f64 / order as f64);
    let with_spectrum = |value: &dyn Fn(usize) -> f64| {
        let diagonal = Matrix::identity(order).map(|i, _, x| x * value(i));
        let mixed = directions.2.chunks(order.max(1)).fold(diagonal, |a, v| reflect(v, &reflect(v, &a).adjoint()));
        mixed.part(m, n, |_, _| true)
    };
    match kind {
        Kind::Dense => g,
        Kind::NearIdentity => g.map(|i, j, x| x * epsilon.sqrt() / 16.0 + f64::from(i == j)),
        Kind::Clustered => with_spectrum(&|i| [-1.0, 1.0, 0.25][i % 3] + epsilon * (i / 3) as f64),
        Kind::GradedSpectrum => with_spectrum(&|i| grade(i).powi(2)),
        Kind::GradedDown => g.map(|i, j, x| x * grade(i) * grade(j)),
        Kind::GradedUp => g.map(|i, j, x| x * grade(m - 1 - i) * grade(n - 1 - j)),
        Kind::Unbalanced => g.map(|i, j, x| x * grade(i) / grade(j)),
        Kind::LowRank => dense(m, n / 3).times(&dense(n / 3, n)),
        Kind::Ones => g.map(|_, _, _| C::ONE),
        Kind::Sparse => g.map(|_, _, x| if x.re.abs() * (order as f64) < 1.5 { x.re.signum().into() } else { C::ZERO }),
        Kind::Cycle => g.map(|i, j, _| f64::from(i == (j + 1) % order).into()),
        Kind::Glued => g.map(|i, j, _| match i.abs_diff(j) {
            0 => ((i % 21).abs_diff(10) as f64).into(),
            1 => if i.max(j) % 21 == 0 { epsilon.sqrt() } else { 1.0 }.into(),
            _ => C::ZERO,
        }),
    }
}

/// Reflects the columns of `a` in the plane that is normal to `v`.
fn reflect(v: &[C], a: &Matrix) -> Matrix {
    let weights = Matrix(v.len(), 1, v.to_vec()).adjoint().times(a);
    let square: f64 = v.iter().map(C::norm_sqr).sum();
    a.map(|i, j, x| x - v[i] * weights.2[j] * (2.0 / square))
}
