//! Each factorization is multiplied out again, in all four types and in batches.

mod hard_matrices;
mod residuals;
mod support;

use executable::{Buffer, CustomCallError};
use hlo_ir::ElementType::{self, BF16, C64, C128, F32, F64, S32, S64};
use hlo_ir::{ArrayShape, Literal};
use num_complex::Complex64 as C;

use crate::support::{Array, Matrix, TYPES, batched, buffer, call, elements, info, lapack, target};

const SIZES: [(usize, usize); 8] = [(0, 0), (0, 3), (3, 0), (1, 1), (2, 5), (7, 7), (70, 37), (35, 40)];

fn cases() -> impl Iterator<Item = (ElementType, usize, usize)> {
    TYPES.into_iter().flat_map(|t| SIZES.map(|(m, n)| (t, m, n)))
}

fn getrf(t: ElementType, a: &Matrix) -> Vec<Matrix> {
    lapack("getrf", &[], &[(a, 2)], &[(t, &[a.0, a.1]), (S32, &[a.0.min(a.1)]), (S32, &[])]).unwrap()
}

#[test]
fn lu_pivots_and_reports_as_lapack_does() {
    let singular = getrf(F32, &Matrix::real(3, &[1.0, 2.0, 0.0, 2.0, 4.0, 0.0, 0.0, 0.0, 5.0]));
    assert_eq!(singular[0], Matrix::real(3, &[2.0, 0.5, 0.0, 4.0, 0.0, 0.0, 0.0, 0.0, 5.0]));
    assert_eq!((&singular[1], info(&singular)), (&Matrix::real(3, &[2.0, 2.0, 3.0]), 2.0));
    // The second has the smaller modulus, but the larger sum of parts.
    assert_eq!(getrf(C128, &Matrix(2, 1, vec![C::new(5.0, 0.0), C::new(3.0, 3.0)]))[1].2, [2.0.into()]);
}

fn potrf(t: ElementType, uplo: char, a: &Matrix) -> Vec<Matrix> {
    lapack("potrf", &[("uplo", uplo)], &[(a, 2)], &[(t, &[a.0, a.0]), (S32, &[])]).unwrap()
}

#[test]
fn cholesky_reports_the_first_bad_pivot() {
    assert_eq!(info(&potrf(F32, 'U', &Matrix::identity(100).map(|i, _, x| if i == 80 { -x } else { x }))), 81.0);
    assert_eq!(info(&potrf(F64, 'L', &Matrix::real(2, &[1.0, 2.0, 2.0, 1.0]))), 2.0);
    assert_eq!(info(&potrf(F64, 'L', &Matrix::real(1, &[f64::NAN]))), 1.0);
}

#[test]
fn triangular_solves_in_every_mode() {
    for ((t, m, n), mode) in cases().flat_map(|case| (0..24).map(move |mode| (case, mode))) {
        let [side, uplo, diag] = [['L', 'R'][mode % 2], ['L', 'U'][mode / 2 % 2], ['N', 'U'][mode / 4 % 2]];
        let (trans, order) = (['N', 'T', 'C'][mode / 8], if side == 'L' { m } else { n });
        let a = Matrix::random(t, order, order).map(|i, j, x| if i == j { x + 3.0 } else { x / 8.0 });
        let b = Matrix::random(t, m, n);
        let letters = [("side", side), ("uplo", uplo), ("diag", diag), ("trans_x", trans)];
        let x = &lapack("trsm", &letters, &[(&a, 2), (&b, 2)], &[(t, &[m, n])]).unwrap()[0];
        let a = a.part(order, order, |i, j| i == j || (i > j) == (uplo == 'L'));
        let a = a.map(|i, j, x| if i == j && diag == 'U' { C::ONE } else { x });
        let a = [a.clone(), a.adjoint().map(|_, _, x| x.conj()), a.adjoint()][mode / 8].clone();
        if side == 'L' { a.times(x) } else { x.times(&a) }.assert_near(&b, t);
    }
}

#[test]
fn tridiagonal_solves_pivot() {
    let gtsv = |t, [dl, d, du]: [&Matrix; 3], b: &Matrix| {
        let diagonal = (t, &[b.0][..]);
        let results = [diagonal, diagonal, diagonal, (t, &[b.0, b.1]), (S32, &[])];
        lapack("gtsv", &[], &[(dl, 1), (d, 1), (du, 1), (b, 2)], &results).unwrap()
    };
    for (t, m, n) in cases().filter(|case| case.1 < 10) {
        let (a, b) = (Matrix::random(t, m + 1, m + 1), Matrix::random(t, m, n));
        let band = |offset: usize| Matrix::new(m, 1, |i, _| a.at(i, (i + offset).saturating_sub(1)));
        let out = gtsv(t, [&band(0), &band(1), &band(2)], &b);
        a.part(m, m, |i, j| i.abs_diff(j) <= 1).times(&out[3]).assert_near(&b, t);
    }
    let ones = Matrix::real(2, &[1.0, 1.0]);
    assert_eq!(info(&gtsv(F32, [&ones; 3], &ones)), 2.0);
}

fn geqrf(t: ElementType, a: &Matrix) -> Vec<Matrix> {
    lapack("geqrf", &[], &[(a, 2)], &[(t, &[a.0, a.1]), (t, &[a.0.min(a.1)])]).unwrap()
}

/// The first `columns` columns of the Q of some reflectors.
fn orgqr(t: ElementType, reflectors: &Matrix, taus: &Matrix, columns: usize) -> Matrix {
    let operands = [(&reflectors.part(reflectors.0, columns, |_, j| j < reflectors.1), 2), (taus, 1)];
    lapack("orgqr", &[], &operands, &[(t, &[reflectors.0, columns])]).unwrap().remove(0)
}

fn geqp3(t: ElementType, a: &Matrix, fixed: &[usize]) -> Vec<Matrix> {
    let marks = Matrix::new(a.1, 1, |j, _| f64::from(fixed.contains(&j)).into());
    let results = [(t, &[a.0, a.1][..]), (S32, &[a.1]), (t, &[a.0.min(a.1)])];
    batched(&target("geqp3", t), "", &[(t, a, 2), (S32, &marks, 1)], &results).unwrap()
}

#[test]
fn pivoted_qr_puts_marked_columns_first() {
    let a = Matrix::identity(4).map(|i, _, x| x * [2.0, 4.0, 1.0, 3.0][i]);
    assert_eq!(geqp3(F32, &a, &[])[1], Matrix::real(4, &[2.0, 4.0, 1.0, 3.0]));
    assert_eq!(geqp3(C128, &a, &[0, 2])[1], Matrix::real(4, &[1.0, 3.0, 2.0, 4.0]));
}

#[test]
fn q_multiplies_from_either_side() {
    for (t, m, n) in cases().chain([(F64, 130, 60), (C64, 130, 49)]) {
        let [reflectors, taus] = &geqrf(t, &Matrix::random(t, m, n))[..] else { panic!() };
        let q = orgqr(t, reflectors, taus, m);
        for (left, transpose) in [(true, false), (true, true), (false, false), (false, true)] {
            let c = if left { Matrix::random(t, m, n + 1) } else { Matrix::random(t, n + 1, m) };
            let attributes = format!("left = {left}, transpose = {transpose}");
            let operands = [(t, reflectors, 2), (t, taus, 1), (t, &c, 2)];
            let actual = &batched(&target("ormqr", t), &attributes, &operands, &[(t, &[c.0, c.1])]).unwrap()[0];
            let q = if transpose { q.adjoint() } else { q.clone() };
            actual.assert_near(&if left { q.times(&c) } else { c.times(&q) }, t);
        }
    }
}

#[test]
fn qr_has_lapacks_signs() {
    let huge = 2f64.powi(700);
    let expected = [Matrix::real(2, &[-5.0 * huge, 0.5]), Matrix::real(1, &[1.6])];
    assert_eq!(geqrf(F64, &Matrix::real(2, &[3.0 * huge, 4.0 * huge])), expected);
    assert_eq!(geqrf(F64, &Matrix::real(2, &[3.0, 0.0])), [Matrix::real(2, &[3.0, 0.0]), Matrix::real(1, &[0.0])]);
}

fn svd(name: &str, t: ElementType, mode: char, a: &Matrix) -> Vec<Matrix> {
    let (m, n, k) = (a.0, a.1, a.0.min(a.1));
    let (u, v) = if mode == 'S' { (k, k) } else { (m, n) };
    let results = [(t, &[m, n][..]), (t.real_type(), &[k]), (t, &[m, u]), (t, &[v, n]), (S32, &[])];
    lapack(name, &[("mode", mode)], &[(a, 2)], &results).unwrap()
}

#[test]
fn every_mode_of_svd_gives_the_same_factors() {
    let gesdd = |t, mode, a: &Matrix| svd("gesdd", t, mode, a);
    for (t, m, n) in cases() {
        let (a, k) = (Matrix::random(t, m, n), m.min(n));
        let [_, s, u, vt, _] = &gesdd(t, 'S', &a)[..] else { panic!() };
        let (full, overwritten) = (svd("gesvd", t, 'A', &a), gesdd(t, 'O', &a));
        full[2].part(m, k, |_, _| true).assert_near(u, t);
        full[3].part(k, n, |_, _| true).assert_near(vt, t);
        let [in_u, in_vt] = if m >= n { [0, 3] } else { [2, 0] };
        assert_eq!([&overwritten[1], &overwritten[in_u], &overwritten[in_vt]], [s, u, vt]);
    }
    gesdd(F64, 'N', &Matrix::real(2, &[3e300, 4e300]))[1]
        .map(|_, _, x| x / 5e300)
        .assert_near(&Matrix::identity(1), F64);
    assert_eq!(info(&gesdd(F32, 'S', &Matrix::real(2, &[1.0, f64::NAN]))), -4.0);
}

fn syevd(t: ElementType, mode: char, uplo: char, a: &Matrix) -> Vec<Matrix> {
    let results = [(t, &[a.0, a.0][..]), (t.real_type(), &[a.0]), (S32, &[])];
    lapack("syevd", &[("mode", mode), ("uplo", uplo)], &[(a, 2)], &results).unwrap()
}

/// Reduces rows and columns `low` to `high`, counted from one.
fn gehrd(t: ElementType, [low, high]: [usize; 2], a: &Matrix) -> Result<Vec<Matrix>, CustomCallError> {
    let results = [(t, &[a.0, a.0][..]), (t, &[a.0.saturating_sub(1)]), (S32, &[])];
    batched(&target("gehrd", t), &format!("low = {low} : i32, high = {high} : i32"), &[(t, a, 2)], &results)
}

fn gees(t: ElementType, mode: char, a: &Matrix) -> Vec<Matrix> {
    let (matrix, values) = ((t, &[a.0, a.0][..]), (t, &[a.0][..]));
    let results = [&[matrix, matrix, values, values][..4 - usize::from(t.is_complex())], &[(S32, &[][..]); 2]].concat();
    lapack("gees", &[("mode", mode), ("sort", 'N')], &[(a, 2)], &results).unwrap()
}

#[test]
fn matrices_that_are_not_finite_end_in_a_report_or_in_nan() {
    for (t, bad, n) in TYPES.into_iter().flat_map(|t| [(t, f64::NAN, 3), (t, f64::INFINITY, 80)]) {
        let a = Matrix::random(t, n, n).map(|i, j, x| if (i, j) == (2, 1) { bad.into() } else { x });
        let reports = [svd("gesdd", t, 'A', &a), syevd(t, 'V', 'L', &a), gees(t, 'V', &a), geev(t, ['V', 'V'], &a)];
        assert_eq!(reports.map(|results| info(&results)), [-4.0, 1.0, -4.0, -4.0]);
        for results in [getrf(t, &a), geqrf(t, &a), geqp3(t, &a, &[]), gehrd(t, [1, n], &a).unwrap()] {
            assert!(results[0].2.iter().any(|x| !x.is_finite()));
        }
    }
}

/// The eigenvalues, the left and right vectors, and `info`.
fn geev(t: ElementType, [left, right]: [char; 2], a: &Matrix) -> Vec<Matrix> {
    let (values, vectors) = ((t, &[a.0][..]), (t.complex_type().unwrap_or(t), &[a.0, a.0][..]));
    let results = &[values, values, vectors, vectors, (S32, &[])][usize::from(t.is_complex())..];
    let mut out = lapack("geev", &[("compute_left", left), ("compute_right", right)], &[(a, 2)], results).unwrap();
    if !t.is_complex() {
        let imaginary = out.remove(1);
        out[0] = out[0].map(|i, _, x| x + C::I * imaginary.2[i]);
    }
    out
}

#[test]
fn eigenvectors_of_a_tight_cluster_are_those_of_its_perturbation() {
    let g = Matrix::random(F64, 12, 12);
    let [w, _, v, _] = &geev(F64, ['N', 'V'], &g.map(|i, j, x| x * 1e-9 + f64::from(i == j)))[..] else { panic!() };
    assert!(w.2.iter().any(|value| value.im != 0.0));
    g.times(v).assert_near(&v.map(|_, j, x| x * (w.2[j] - 1.0) * 1e9), F32);
}

#[test]
fn defective_and_unbalanced_eigenproblems() {
    let defective = Matrix::new(30, 30, |i, j| f64::from(i <= j).into());
    let [_, left, right, _] = &geev(F64, ['V', 'V'], &defective)[..] else { panic!() };
    defective.times(right).assert_near(right, F64);
    defective.adjoint().times(left).assert_near(left, F64);
    let unbalanced_rotation = Matrix::real(2, &[0.0, 1e-100, -1e100, 0.0]);
    geev(F64, ['N', 'N'], &unbalanced_rotation)[0].assert_near(&Matrix(2, 1, vec![C::I, -C::I]), F64);
}

#[test]
fn perturbed_tridiagonal_solves_survive_singular_systems() {
    for t in TYPES {
        let solve = |[dl, d, du]: [&Matrix; 3], b: &Matrix| {
            let operands = [(t, dl, 1), (t, d, 1), (t, du, 1), (t, b, 2)];
            batched("tridiagonal_solve_perturbed_ffi", "", &operands, &[(t, &[b.0, b.1])]).unwrap().remove(0)
        };
        for m in [1, 2, 7] {
            let (a, b) = (Matrix::random(t, m + 1, m + 1), Matrix::random(t, m, 3));
            let band = |offset: usize| Matrix::new(m, 1, |i, _| a.at(i, (i + offset).saturating_sub(1)));
            a.part(m, m, |i, j| i.abs_diff(j) <= 1)
                .times(&solve([&band(0), &band(1), &band(2)], &b))
                .assert_near(&b, t);
        }
        // The zero pivot becomes epsilon, so the solution is a large multiple of the null vector.
        let (ones, large) =
            (Matrix::real(2, &[1.0, 1.0]), if t.real_type() == F32 { 2f64.powi(23) } else { 2f64.powi(52) });
        assert_eq!(solve([&ones; 3], &Matrix::real(2, &[0.0, 1.0])), Matrix::real(2, &[-large, large]));
    }
}

#[test]
fn sparse_products_skip_padding_and_refuse_bad_offsets() {
    for (t, index_type) in [S32, S64].into_iter().chain(TYPES).zip([S32, S64].into_iter().cycle()) {
        let array = |t, dims: &[usize], values: &[f64]| buffer((t, dims), &Matrix::real(1, values).2);
        let multiply = |offsets: &[f64], dense: Buffer, dims: &[usize]| {
            let values = array(t, &[5], &[2.0, -1.0, 9.0, 3.0, 9.0]);
            let columns = array(index_type, &[5], &[1.0, 0.0, 2.0, 1.0, 0.0]);
            let operands = [values, array(index_type, &[4], offsets), columns, dense];
            call("cpu_csr_sparse_dense_ffi", "", &operands, vec![ArrayShape::new(t, dims)]).map(|out| elements(&out[0]))
        };
        let (offsets, vector) = ([0.0, 3.0, 3.0, 4.0], || array(t, &[2], &[1.0, 10.0]));
        assert_eq!(multiply(&offsets, vector(), &[3]).unwrap(), [19.0, 0.0, 30.0].map(C::from));
        let product = multiply(&offsets, array(t, &[2, 2], &[1.0, 2.0, 10.0, 20.0]), &[3, 2]).unwrap();
        assert_eq!(product, [19.0, 38.0, 0.0, 0.0, 30.0, 60.0].map(C::from));
        let error = multiply(&[0.0, 3.0, 2.0, 4.0], vector(), &[3]).unwrap_err().to_string();
        assert!(error.contains("the offset of row 2 is 2, expected 3 to 5"), "{error}");
    }
}

#[test]
fn wrong_shapes_and_attributes_are_refused_at_instantiation() {
    let a = Matrix::random(F32, 2, 3);
    let refusal = |name, letters: &[(&str, char)], operands: &[(&Matrix, usize)], results: &[Array<'_>]| {
        let Err(CustomCallError::Refused { error, .. }) = lapack(name, letters, operands, results) else {
            panic!("{name}")
        };
        error.to_string()
    };
    let results = [(F32, &[2, 3][..]), (S32, &[])];
    assert_eq!(
        refusal("potrf", &[("uplo", 'L')], &[(&a, 2)], &results),
        "operand 0 is f32[2,2,3], expected f32[2,2,2]"
    );
    assert!(refusal("potrf", &[("uplo", 'X')], &[(&a, 2)], &results).contains("is 'X'"));
    assert_eq!(refusal("getrf", &[], &[(&a, 2)], &results), "expected 3 results, got 2");
    assert_eq!(refusal("trsm", &[], &[(&a, 2)], &results), "operand 1 is missing");
    assert!(refusal("orgqr", &[], &[(&a, 2), (&Matrix::random(F32, 2, 1), 1)], &results[..1]).contains("cannot make"));
    assert!(refusal("gees", &[("mode", 'V'), ("sort", 'S')], &[(&a, 2)], &results).contains("\"sort\" is 'S'"));
    assert!(gehrd(F32, [2, 4], &Matrix::identity(3)).unwrap_err().to_string().contains("are 2 and 4"));
}

#[test]
fn gamma_functions() {
    let apply = |target, element_type, x: f64| {
        let x = Literal::from_f64(element_type, x);
        let y = call(target, "", &[Buffer::from_bytes(x.shape().clone(), x.bytes()).unwrap()], vec![x.shape().clone()]);
        Literal::from_bytes(x.shape(), y.unwrap()[0].as_bytes().to_vec()).unwrap().float(0)
    };
    assert_eq!(apply("cpu_lgamma_ffi", BF16, 5.0), 3.171875);
    assert_eq!(apply("cpu_lgamma_ffi", F32, -1.0), f64::INFINITY);
    let digamma = |x| apply("cpu_digamma_ffi", F64, x);
    let (euler, ln_4) = (std::f64::consts::EULER_GAMMA, 4f64.ln());
    let harmonic_19 = (1..20).map(|k| 1.0 / f64::from(k)).sum::<f64>();
    for (x, expected) in [(1.0, -euler), (0.5, -euler - ln_4), (-0.5, 2.0 - euler - ln_4), (20.0, harmonic_19 - euler)]
    {
        assert!((digamma(x) - expected).abs() < 2e-15, "{x}: {}", digamma(x));
    }
    assert_eq!([0.0, -0.0, f64::INFINITY].map(digamma), [f64::NEG_INFINITY, f64::INFINITY, f64::INFINITY]);
    assert!([-1.0, f64::NEG_INFINITY, f64::NAN].map(digamma).iter().all(|y| y.is_nan()));
}
