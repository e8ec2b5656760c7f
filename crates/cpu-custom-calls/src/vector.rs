//! SIMD kernels on vectors, and on a matrix and a vector. Matrices are stored by columns.
//!
//! Half of the work of a reduction to tridiagonal or bidiagonal form is here, and is bound by reading the matrix. So
//! kernels take several columns at a time, and do all that they can with a column while it is in the nearest cache.

use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{MatMut, MatRef, c32, c64};
use pulp::Simd;

use crate::matrix::{column, column_mut};
use crate::scalar::{Scalar, largest_part, unit_scale};

/// The columns that share each load of the vector.
pub(crate) const GROUP: usize = 4;

/// Shorter vectors are done before the choice of an instruction set would pay.
const MIN_SIMD_LENGTH: usize = 8;

/// Evaluates the body with the best instruction set that the CPU has. What it calls must be inlined to profit.
macro_rules! with_simd {
    (|$simd:ident| $body:expr) => {{
        #[cfg(target_arch = "x86_64")]
        let best = pulp::x86::V3::try_new();
        #[cfg(target_arch = "aarch64")]
        let best = pulp::aarch64::Neon::try_new();
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let best = None::<pulp::Scalar>;
        match best {
            Some($simd) => pulp::Simd::vectorize(
                $simd,
                #[inline(always)]
                || $body,
            ),
            None => {
                let $simd = pulp::Scalar::new();
                $body
            }
        }
    }};
}
pub(crate) use with_simd;

/// pulp's operations on an element type, under names that do not depend on the type.
pub(crate) trait Lanes: Sized {
    type Vector<S: Simd>: Copy + 'static;

    fn vectors<S: Simd>(elements: &[Self]) -> (&[Self::Vector<S>], &[Self]);
    fn vectors_mut<S: Simd>(elements: &mut [Self]) -> (&mut [Self::Vector<S>], &mut [Self]);
    fn broadcast<S: Simd>(simd: S, value: Self) -> Self::Vector<S>;
    /// `a * b + c`.
    fn multiply_add<S: Simd>(simd: S, operands: [Self::Vector<S>; 3]) -> Self::Vector<S>;
    /// `conj(a) * b + c`.
    fn conjugate_multiply_add<S: Simd>(simd: S, operands: [Self::Vector<S>; 3]) -> Self::Vector<S>;
    fn total<S: Simd>(simd: S, vector: Self::Vector<S>) -> Self;
}

macro_rules! lanes {
    ($($type:ty: $vector:ident $view:ident $view_mut:ident $splat:ident $fma:ident $conj_fma:ident $sum:ident;)*) => {$(
        impl Lanes for $type {
            type Vector<S: Simd> = S::$vector;

            #[inline(always)]
            fn vectors<S: Simd>(elements: &[Self]) -> (&[S::$vector], &[Self]) {
                S::$view(elements)
            }

            #[inline(always)]
            fn vectors_mut<S: Simd>(elements: &mut [Self]) -> (&mut [S::$vector], &mut [Self]) {
                S::$view_mut(elements)
            }

            #[inline(always)]
            fn broadcast<S: Simd>(simd: S, value: Self) -> S::$vector {
                simd.$splat(value)
            }

            #[inline(always)]
            fn multiply_add<S: Simd>(simd: S, [a, b, c]: [S::$vector; 3]) -> S::$vector {
                simd.$fma(a, b, c)
            }

            #[inline(always)]
            fn conjugate_multiply_add<S: Simd>(simd: S, [a, b, c]: [S::$vector; 3]) -> S::$vector {
                simd.$conj_fma(a, b, c)
            }

            #[inline(always)]
            fn total<S: Simd>(simd: S, vector: S::$vector) -> Self {
                simd.$sum(vector)
            }
        }
    )*};
}

lanes! {
    f32: f32s as_simd_f32s as_mut_simd_f32s splat_f32s mul_add_e_f32s mul_add_e_f32s reduce_sum_f32s;
    f64: f64s as_simd_f64s as_mut_simd_f64s splat_f64s mul_add_e_f64s mul_add_e_f64s reduce_sum_f64s;
    c32: c32s as_simd_c32s as_mut_simd_c32s splat_c32s mul_add_e_c32s conj_mul_add_e_c32s reduce_sum_c32s;
    c64: c64s as_simd_c64s as_mut_simd_c64s splat_c64s mul_add_e_c64s conj_mul_add_e_c64s reduce_sum_c64s;
}

/// One pass over `N` columns. With `DOTS`, returns the dot product of each conjugated column with `x`. With `SUM`, adds
/// the columns times `weights` to `y`.
///
/// Its loops are over indices, because adapters and closures would not be inlined into the SIMD code.
#[inline(always)]
fn pass<T: Scalar, S: Simd, const N: usize, const DOTS: bool, const SUM: bool>(
    simd: S,
    columns: [&[T]; N],
    x: &[T],
    weights: [T; N],
    y: &mut [T],
) -> [T; N] {
    let length = if DOTS { x.len() } else { y.len() };
    let (x_vectors, x_rest) = T::vectors::<S>(if DOTS { x } else { &[] });
    let (y_vectors, y_rest) = T::vectors_mut::<S>(if SUM { &mut y[..length] } else { &mut [] });
    let (vector_count, rest_count) =
        if DOTS { (x_vectors.len(), x_rest.len()) } else { (y_vectors.len(), y_rest.len()) };
    let mut parts = [T::vectors::<S>(&columns[0][..length]); N];
    for k in 1..N {
        parts[k] = T::vectors::<S>(&columns[k][..length]);
    }
    let mut dots = [T::ZERO; N];
    if vector_count > 0 {
        let zero = T::broadcast(simd, T::ZERO);
        let (mut sums, mut factors) = ([zero; N], [zero; N]);
        for k in 0..N {
            factors[k] = T::broadcast(simd, weights[k]);
        }
        for i in 0..vector_count {
            let mut total = if SUM { y_vectors[i] } else { zero };
            for k in 0..N {
                let elements = parts[k].0[i];
                if DOTS {
                    sums[k] = T::conjugate_multiply_add(simd, [elements, x_vectors[i], sums[k]]);
                }
                if SUM {
                    total = T::multiply_add(simd, [elements, factors[k], total]);
                }
            }
            if SUM {
                y_vectors[i] = total;
            }
        }
        for k in 0..if DOTS { N } else { 0 } {
            dots[k] = T::total(simd, sums[k]);
        }
    }
    for i in 0..rest_count {
        for k in 0..N {
            if DOTS {
                dots[k] += parts[k].1[i].conjugated() * x_rest[i];
            }
            if SUM {
                y_rest[i] += parts[k].1[i] * weights[k];
            }
        }
    }
    dots
}

#[inline(always)]
fn dots<T: Scalar, S: Simd, const N: usize>(simd: S, columns: [&[T]; N], x: &[T]) -> [T; N] {
    pass::<T, S, N, true, false>(simd, columns, x, [T::ZERO; N], &mut [])
}

#[inline(always)]
fn add_columns<T: Scalar, S: Simd, const N: usize>(simd: S, y: &mut [T], columns: [&[T]; N], weights: [T; N]) {
    pass::<T, S, N, false, true>(simd, columns, &[], weights, y);
}

/// `N` columns from `first`, without the rows before `first_row`.
#[inline(always)]
fn group<T, const N: usize>(matrix: MatRef<'_, T>, first_row: usize, first: usize) -> [&[T]; N] {
    let mut columns: [&[T]; N] = [&[]; N];
    for (offset, slot) in columns.iter_mut().enumerate() {
        *slot = &column(matrix, first + offset)[first_row..];
    }
    columns
}

/// Evaluates the body for the first column of each whole group, and then for each column that is left. `N` is the
/// number of columns.
macro_rules! for_groups {
    ($columns:expr, |$simd:ident, $first:ident, $n:ident| $body:expr) => {{
        let columns = $columns;
        with_simd!(|$simd| {
            for index in 0..columns / GROUP {
                const $n: usize = GROUP;
                let $first = index * GROUP;
                $body;
            }
            for $first in columns / GROUP * GROUP..columns {
                const $n: usize = 1;
                $body;
            }
        })
    }};
}

/// The dot product of conjugated `a` with `b`.
#[inline(never)]
pub(crate) fn dot<T: Scalar>(a: &[T], b: &[T]) -> T {
    with_simd!(|simd| dots(simd, [a], b)[0])
}

/// `y += weight * x`.
#[inline(never)]
pub(crate) fn add_multiple<T: Scalar>(y: &mut [T], weight: T, x: &[T]) {
    with_simd!(|simd| add_columns(simd, y, [x], [weight]));
}

/// `y += sign * A x`.
#[inline(never)]
pub(crate) fn add_product<T: Scalar>(y: &mut [T], sign: T, matrix: MatRef<'_, T>, x: &[T]) {
    for_groups!(matrix.ncols(), |simd, first, N| {
        let weights: [T; N] = std::array::from_fn(|k| sign * x[first + k]);
        add_columns(simd, y, group(matrix, 0, first), weights)
    });
}

/// `y -= A x`.
#[inline]
pub(crate) fn subtract_product<T: Scalar>(y: &mut [T], matrix: MatRef<'_, T>, x: &[T]) {
    if matrix.ncols() > 0 {
        add_product(y, -T::ONE, matrix, x);
    }
}

/// `y = A^H x`.
#[inline(never)]
pub(crate) fn adjoint_product<T: Scalar>(y: &mut [T], matrix: MatRef<'_, T>, x: &[T]) {
    for_groups!(matrix.ncols(), |simd, first, N| {
        y[first..first + N].copy_from_slice(&dots::<T, _, N>(simd, group(matrix, 0, first), x))
    });
}

/// Adds to `y` the terms of `A x` that come from `strip`: the first columns of the lower triangle of a Hermitian `A`.
#[inline(never)]
pub(crate) fn add_hermitian_product<T: Scalar>(y: &mut [T], strip: MatRef<'_, T>, x: &[T]) {
    for_groups!(strip.ncols(), |simd, first, N| {
        let (weights, end): ([T; N], _) = (std::array::from_fn(|k| x[first + k]), first + N);
        let mut sums = pass::<T, _, N, true, true>(simd, group(strip, end, first), &x[end..], weights, &mut y[end..]);
        for (k, triangle) in group::<T, N>(strip, first, first).into_iter().enumerate() {
            sums[k] += T::of_real(triangle[k].real_part()) * weights[k];
            for row in k + 1..N {
                sums[k] += triangle[row].conjugated() * weights[row];
                sums[row] += triangle[row] * weights[k];
            }
            y[first + k] += sums[k];
        }
    });
}

/// Multiplies `matrix` from the left by `I - tau v v^H`, where `v` is a one followed by `tail`.
#[inline(never)]
pub(crate) fn reflect<T: Scalar>(tail: &[T], tau: T, mut matrix: MatMut<'_, T>) {
    for_groups!(matrix.ncols(), |simd, first, N| {
        for (k, sum) in dots::<T, _, N>(simd, group(matrix.rb(), 1, first), tail).into_iter().enumerate() {
            let (head, rest) = column_mut(matrix.rb_mut(), first + k).split_at_mut(1);
            let weight = tau * (head[0] + sum.conjugated());
            head[0] -= weight;
            add_columns(simd, rest, [tail], [-weight]);
        }
    });
}

/// The two products of a step of bidiagonalization, in one pass over `matrix`. With `r` for its first row, this sets
/// `y = tau (y + A^H u)`, then adds `r^H - y` to `c`, and then adds `A c` to `sum`.
#[inline(never)]
pub(crate) fn two_sided_products<T: Scalar>(matrix: MatRef<'_, T>, u: &[T], tau: T, [y, c, sum]: [&mut [T]; 3]) {
    for_groups!(matrix.ncols(), |simd, first, N| {
        let columns = group::<T, N>(matrix, 0, first);
        let mut weights = dots(simd, columns, u);
        for (k, weight) in weights.iter_mut().enumerate() {
            y[first + k] = tau * (y[first + k] + *weight);
            c[first + k] += columns[k][0].conjugated() - y[first + k];
            *weight = c[first + k];
        }
        add_columns(simd, sum, columns, weights)
    });
}

/// Divides each element. A complex divisor is inverted once, unless its inverse would be inexact or infinite.
#[inline]
pub(crate) fn divide<T: Scalar>(elements: &mut [T], divisor: T) {
    if !T::IS_REAL && (T::MIN_NORMAL..T::MIN_NORMAL.recip()).contains(&divisor.size()) {
        let inverse = T::ONE.over(divisor);
        elements.iter_mut().for_each(|element| *element *= inverse);
    } else {
        elements.iter_mut().for_each(|element| *element = element.over(divisor));
    }
}

/// The square of the Euclidean norm. It is accurate if it [`is_safe_square`].
#[inline]
pub(crate) fn sum_of_squares<T: Scalar>(elements: &[T]) -> f64 {
    /// Sums of longer runs would lose accuracy in single precision.
    const RUN: usize = 512;
    if elements.len() < MIN_SIMD_LENGTH {
        elements.iter().fold(0.0, |sum, element| sum + element.squared_modulus())
    } else {
        elements.chunks(RUN).map(|run| dot(run, run).real_part()).sum()
    }
}

/// Whether no term of a sum of squares overflowed, and none that matters underflowed.
#[inline]
pub(crate) fn is_safe_square<T: Scalar>(sum: f64) -> bool {
    (T::MIN_NORMAL / (T::EPSILON * T::EPSILON)..T::MAX_FINITE).contains(&sum)
}

/// The Euclidean norm, without overflow or underflow in the squares.
pub(crate) fn norm<T: Scalar>(elements: &[T]) -> f64 {
    let square = sum_of_squares(elements);
    if is_safe_square::<T>(square) {
        return square.sqrt();
    }
    let scale = unit_scale(largest_part(elements));
    elements.iter().fold(0.0, |sum, element| sum + (element.widen() * scale).norm_sqr()).sqrt() / scale
}
