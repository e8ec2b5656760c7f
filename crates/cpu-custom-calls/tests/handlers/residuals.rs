//! Every decomposition is backward stable on the hard matrices: its residual, and the distance of its bases from being
//! orthonormal, are small multiples of the rounding error.

use hlo_ir::ElementType::S32;
use num_complex::Complex64 as C;

use crate::hard_matrices::{Case, Kind, cases, epsilon};
use crate::support::{Matrix, info, lapack};
use crate::{gees, geev, gehrd, geqp3, geqrf, getrf, orgqr, potrf, svd, syevd};

fn norm(a: &Matrix) -> f64 {
    a.2.iter().map(C::norm_sqr).sum::<f64>().sqrt()
}

impl Case {
    fn scaled(&self, a: &Matrix) -> Matrix {
        a.map(|_, _, x| x * self.scale)
    }

    fn unscaled(&self, a: &Matrix) -> Matrix {
        a.map(|_, _, x| x / self.scale)
    }

    /// The relative error that is allowed. Rounding errors add up like a random walk, except that equal elements round
    /// in the same direction.
    fn tolerance(&self) -> f64 {
        let order = self.matrix.0.max(self.matrix.1) as f64;
        epsilon(self.t) * (8.0 + 4.0 * order.sqrt() + if self.kind == Kind::Ones { order } else { 0.0 })
    }

    #[track_caller]
    fn assert_within(&self, size: f64, actual: &Matrix, expected: &Matrix) {
        assert_eq!((actual.0, actual.1), (expected.0, expected.1), "{self}");
        let error = norm(&actual.map(|i, j, x| x - expected.at(i, j)));
        assert!(error <= self.tolerance() * size, "{self}: off by {} epsilon", error / size / epsilon(self.t));
    }

    #[track_caller]
    fn assert_near(&self, actual: &Matrix, expected: &Matrix) {
        self.assert_within(norm(expected), actual, expected);
    }

    #[track_caller]
    fn assert_orthonormal(&self, columns: &Matrix) {
        self.assert_near(&columns.adjoint().times(columns), &Matrix::identity(columns.1));
    }

    #[track_caller]
    fn assert_similar(&self, q: &Matrix, form: &Matrix, a: &Matrix) {
        self.assert_orthonormal(q);
        self.assert_near(&q.times(&self.unscaled(form)), &a.times(q));
    }

    /// The Hermitian matrix with this one's lower triangle, and the input that holds its `uplo` triangle beside rubbish.
    fn hermitian(&self, uplo: char) -> (Matrix, Matrix) {
        let a = &self.matrix;
        let a = a.map(|i, j, x| {
            if i == j {
                x.re.into()
            } else if i > j {
                x
            } else {
                a.at(j, i).conj()
            }
        });
        let input = self.scaled(&a).map(|i, j, x| if is_read(uplo, i, j) { x } else { RUBBISH });
        (a, input)
    }

    /// The Q of a reduction whose reflectors start one row below the diagonal.
    fn q_below_diagonal(&self, reflectors: &Matrix, taus: &Matrix) -> Matrix {
        let n = taus.0;
        let q = orgqr(self.t, &Matrix::new(n, n, |i, j| reflectors.at(i + 1, j)), taus, n);
        Matrix::identity(reflectors.0).map(|i, j, x| if i > 0 && j > 0 { q.at(i - 1, j - 1) } else { x })
    }
}

const RUBBISH: C = C::new(9.0, 0.0);

fn is_read(uplo: char, i: usize, j: usize) -> bool {
    i == j || (i > j) == (uplo == 'L')
}

#[track_caller]
fn assert_other_triangle_is_kept(uplo: char, a: &Matrix) {
    assert!(a.map(|i, j, x| if is_read(uplo, i, j) { x } else { RUBBISH }) == *a);
}

fn with_each_triangle() -> impl Iterator<Item = (Case, char)> {
    cases(true).zip(['L', 'U'].into_iter().cycle())
}

#[test]
fn lu() {
    for case in cases(false) {
        let (a, m, n) = (&case.matrix, case.matrix.0, case.matrix.1);
        let (out, k, mut rows) = (getrf(case.t, &case.scaled(a)), m.min(n), Vec::from_iter(0..m));
        out[1].2.iter().enumerate().for_each(|(row, pivot)| rows.swap(row, pivot.re as usize - 1));
        let l = out[0].part(m, k, |i, j| i > j).map(|i, j, x| x + f64::from(i == j));
        assert!(l.2.iter().all(|x| x.norm() < 1.5), "{case}");
        case.assert_near(
            &l.times(&case.unscaled(&out[0].part(k, n, |i, j| i <= j))),
            &a.map(|i, j, _| a.at(rows[i], j)),
        );
        assert!(case.kind != Kind::Dense || info(&out) == 0.0);
    }
}

#[test]
fn cholesky() {
    for (mut case, uplo) in with_each_triangle() {
        let (n, gram) = (case.matrix.0, case.matrix.times(&case.matrix.adjoint()));
        let size = norm(&gram).max(1.0);
        case.matrix = gram.map(|i, j, x| x / size + f64::from(i == j) * 4.0 * case.tolerance());
        let (a, input) = case.hermitian(uplo);
        let out = potrf(case.t, uplo, &input);
        let factor = out[0].part(n, n, |i, j| is_read(uplo, i, j)).map(|_, _, x| x / case.scale.sqrt());
        let l = if uplo == 'L' { factor } else { factor.adjoint() };
        case.assert_near(&l.times(&l.adjoint()), &a);
        assert_other_triangle_is_kept(uplo, &out[0]);
        assert_eq!(info(&out), 0.0, "{case}");
    }
}

#[test]
fn qr() {
    for (case, is_full) in cases(false).zip([true, false].into_iter().cycle()) {
        let (m, n, out) = (case.matrix.0, case.matrix.1, geqrf(case.t, &case.scaled(&case.matrix)));
        let q = orgqr(case.t, &out[0], &out[1], if is_full { m } else { m.min(n) });
        case.assert_orthonormal(&q);
        case.assert_near(&q.times(&case.unscaled(&out[0].part(q.1, n, |i, j| i <= j))), &case.matrix);
    }
}

#[test]
fn pivoted_qr() {
    for case in cases(false) {
        let (a, k) = (&case.matrix, case.matrix.0.min(case.matrix.1));
        let [out, order, taus] = &geqp3(case.t, &case.scaled(a), &[])[..] else { panic!() };
        let (q, r) = (orgqr(case.t, out, taus, k), case.unscaled(&out.part(k, a.1, |i, j| i <= j)));
        case.assert_orthonormal(&q);
        case.assert_near(&q.times(&r), &a.map(|i, j, _| a.at(i, order.2[j].re as usize - 1)));
        let noise = case.tolerance() * norm(a);
        assert!((1..k).all(|i| r.at(i, i).norm() <= 1.01 * r.at(i - 1, i - 1).norm() + noise), "{case}");
    }
}

#[test]
fn singular_values() {
    for (case, mode) in cases(false).zip(['A', 'S'].into_iter().cycle()) {
        let input = case.scaled(&case.matrix);
        let [_, s, u, vt, _] = &svd("gesdd", case.t, mode, &input)[..] else { panic!() };
        let s = case.unscaled(s);
        case.assert_orthonormal(u);
        case.assert_orthonormal(&vt.adjoint());
        let weighted = Matrix::new(u.1, vt.1, |i, j| if i < s.0 { s.2[i] * vt.at(i, j) } else { C::ZERO });
        case.assert_near(&u.times(&weighted), &case.matrix);
        assert!(s.2.iter().chain([&C::ZERO]).is_sorted_by(|a, b| a.re >= b.re), "{case}");
        case.assert_near(&case.unscaled(&svd("gesdd", case.t, 'N', &input)[1]), &s);
    }
}

#[test]
fn hermitian_eigenvalues() {
    for (case, uplo) in with_each_triangle() {
        let (a, input) = case.hermitian(uplo);
        let [v, w, _] = &syevd(case.t, 'V', uplo, &input)[..] else { panic!() };
        let w = case.unscaled(w);
        case.assert_orthonormal(v);
        case.assert_near(&v.map(|_, j, x| x * w.2[j]), &a.times(v));
        assert!(w.2.is_sorted_by(|a, b| a.re <= b.re), "{case}");
        case.assert_near(&case.unscaled(&syevd(case.t, 'N', uplo, &input)[1]), &w);
    }
}

#[test]
fn tridiagonal_form() {
    for (case, uplo) in with_each_triangle() {
        let (t, n, (a, input)) = (case.t, case.matrix.0, case.hermitian(uplo));
        let short = [n.saturating_sub(1)];
        let results = [(t, &[n, n][..]), (t.real_type(), &[n]), (t.real_type(), &short), (t, &short), (S32, &[])];
        let [out, d, e, taus, _] = &lapack("sytrd", &[("uplo", uplo)], &[(&input, 2)], &results).unwrap()[..] else {
            panic!()
        };
        // The reflectors of an upper triangle mirror those of a lower one.
        let mirror = |a: &Matrix| a.map(|i, j, x| if uplo == 'L' { x } else { a.at(a.0 - 1 - i, a.1 - 1 - j) });
        let q = mirror(&case.q_below_diagonal(&mirror(out), &mirror(taus)));
        let form = Matrix::new(n, n, |i, j| [d, e].get(i.abs_diff(j)).map_or(C::ZERO, |diagonal| diagonal.2[i.min(j)]));
        case.assert_similar(&q, &form, &a);
        assert_other_triangle_is_kept(uplo, out);
    }
}

#[test]
fn hessenberg_form() {
    for (case, margin) in cases(true).zip([0, 1].into_iter().cycle()) {
        let n = case.matrix.0;
        let (low, high) = if n > 2 { (margin, n - margin) } else { (0, n) };
        let a = case.matrix.part(n, n, |i, j| i <= j || (j >= low && i < high));
        let out = gehrd(case.t, [low + 1, high], &case.scaled(&a)).unwrap();
        case.assert_similar(&case.q_below_diagonal(&out[0], &out[1]), &out[0].part(n, n, |i, j| i <= j + 1), &a);
    }
}

#[test]
fn schur_form() {
    for case in cases(true) {
        let (n, input) = (case.matrix.0, case.scaled(&case.matrix));
        let out = gees(case.t, 'V', &input);
        case.assert_similar(&out[1], &out[0], &case.matrix);
        assert!(gees(case.t, 'N', &input)[0] == out[0], "{case}");
        let (form, imaginary) = (&out[0], |i: usize| if case.t.is_complex() { 0.0 } else { out[3].2[i].re });
        assert!(*form == form.part(n, n, |i, j| i <= j || (i == j + 1 && imaginary(j) > 0.0)), "{case}");
        assert!((0..n).all(|i| form.at(i, i) == out[2].2[i]), "{case}");
        for i in (0..n).filter(|&i| imaginary(i) > 0.0) {
            assert!(out[2].2[i] == out[2].2[i + 1] && imaginary(i) == -imaginary(i + 1), "{case}");
            let product = form.at(i, i + 1).re / case.scale * (form.at(i + 1, i).re / case.scale);
            let error = ((-product).sqrt() - imaginary(i) / case.scale).abs();
            assert!(error <= case.tolerance() * norm(&case.matrix), "{case}");
        }
    }
}

#[test]
fn general_eigenvalues() {
    for case in cases(true) {
        let (a, input) = (&case.matrix, case.scaled(&case.matrix));
        let [w, left, right, _] = &geev(case.t, ['V', 'V'], &input)[..] else { panic!() };
        let w = case.unscaled(w);
        for (a, vectors, w) in [(a, right, &w), (&a.adjoint(), left, &w.map(|_, _, x| x.conj()))] {
            case.assert_within(norm(a) * norm(vectors), &a.times(vectors), &vectors.map(|_, j, x| x * w.2[j]));
            let lengths = w.map(|j, _, _| (0..a.0).map(|i| vectors.at(i, j).norm_sqr()).sum::<f64>().into());
            case.assert_near(&lengths, &w.map(|_, _, _| C::ONE));
        }
        // The sum is well conditioned, whereas the eigenvalues of a defective matrix are not.
        let sum = |values: Vec<C>| Matrix(1, 1, vec![values.into_iter().sum()]);
        let values = case.unscaled(&geev(case.t, ['N', 'N'], &input)[0]).2;
        case.assert_within(norm(a) * (a.0 as f64).sqrt(), &sum(values), &sum((0..a.0).map(|i| a.at(i, i)).collect()));
    }
}
