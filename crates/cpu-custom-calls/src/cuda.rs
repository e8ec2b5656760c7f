//! The custom calls that JAX emits for CUDA, served by the routines for the CPU.
//!
//! cuSOLVER's routines are LAPACK's, so most calls differ only in their names and in how they spell their attributes.

use executable::{CallSite, CustomCallRegistry, Element, Platform};
use faer::{c32, c64};
use hlo_ir::{ArrayShape, ElementType};

use crate::scalar::Scalar;
use crate::site::{Batch, Handler, Instantiate, expect_shapes, operand_shape};
use crate::svd::RightVectors;
use crate::{Result, cholesky, general, hermitian, lu, qr, svd, tridiagonal};

const ROUTINE_COUNT: usize = 18;

fn routines<T: Scalar>() -> [(&'static str, Instantiate); ROUTINE_COUNT] {
    [
        ("cusolver_getrf_ffi", lu::getrf::<T>),
        ("cusolver_geqrf_ffi", qr::geqrf::<T>),
        ("cusolver_orgqr_ffi", qr::orgqr::<T>),
        ("cusolver_ormqr_ffi", qr::ormqr::<T>),
        ("cuhybrid_geqp3", qr::geqp3::<T>),
        ("cusolver_potrf_ffi", |site| cholesky::potrf::<T>(&with_letters(site, &[triangle(site)?]))),
        ("cusolver_sytrd_ffi", |site| hermitian::sytrd::<T>(&with_letters(site, &[triangle(site)?]))),
        ("cusolver_syevd_ffi", |site| hermitian::syevd::<T>(&with_letters(site, &[triangle(site)?, ("mode", 'V')]))),
        ("cusolver_gesvd_ffi", gesvd::<T>),
        ("cusolver_gesvdj_ffi", gesvdj::<T>),
        ("cusolver_gesvdp_ffi", gesvdj::<T>),
        ("cusolver_geev_ffi", |site| general::packed_geev::<T>(site, wanted_sides(site)?)),
        ("cuhybrid_eig_real", hybrid_eig::<T>),
        ("cuhybrid_eig_comp", hybrid_eig::<T>),
        ("cusparse_gtsv2_ffi", tridiagonal::gtsv2::<T>),
        ("cusolver_syrk_ffi", symmetric_product::<T>),
        ("cusolver_csrlsvqr_ffi", lu::solve_sparse::<T>),
        ("cu_cholesky_update_ffi", cholesky_update::<T>),
    ]
}

/// They are registered for the CPU, where a GPU's executable finds them too.
pub(crate) fn register(registry: &mut CustomCallRegistry) {
    for (position, (name, _)) in routines::<f32>().into_iter().enumerate() {
        // One name serves every type.
        registry.register_with_instantiate(name, Platform::Cpu, move |site| {
            let matrix = operand_shape(site, 0)?;
            let routines = match matrix.element_type() {
                ElementType::F32 => routines::<f32>(),
                ElementType::F64 => routines::<f64>(),
                ElementType::C64 => routines::<c32>(),
                ElementType::C128 => routines::<c64>(),
                _ => return Err(format!("operand 0 is {matrix}, expected f32, f64, c64 or c128").into()),
            };
            routines[position].1(site)
        });
    }
    registry.register_with_instantiate("cu_tridiagonal_solve_perturbed", Platform::Cpu, tridiagonal::solve_perturbed);
    registry.register_with_instantiate("cu_lu_pivots_to_permutation", Platform::Cpu, pivots_to_permutation);
}

/// The same call with LAPACK's option letters as its attributes.
fn with_letters(site: &CallSite, letters: &[(&str, char)]) -> CallSite {
    let entries: Vec<_> = letters.iter().map(|&(name, letter)| format!("{name} = {} : ui8", letter as u8)).collect();
    let attributes = format!("{{{}}}", entries.join(", ")).as_str().into();
    site.restated(attributes, site.operands().to_vec(), site.results().to_vec())
}

fn triangle(site: &CallSite) -> Result<(&'static str, char)> {
    Ok(("uplo", if site.attributes().bool("lower")? { 'L' } else { 'U' }))
}

fn wanted_sides(site: &CallSite) -> Result<[bool; 2]> {
    Ok([site.attributes().bool("left")?, site.attributes().bool("right")?])
}

fn hybrid_eig<T: Scalar>(site: &CallSite) -> Result<Handler> {
    let [left, right] = wanted_sides(site)?.map(|is_wanted| if is_wanted { 'V' } else { 'N' });
    general::geev::<T>(&with_letters(site, &[("compute_left", left), ("compute_right", right)]))
}

fn svd_mode(site: &CallSite) -> Result<char> {
    Ok(match (site.attributes().bool("compute_uv")?, site.attributes().bool("full_matrices")?) {
        (false, _) => 'N',
        (true, true) => 'A',
        (true, false) => 'S',
    })
}

fn gesvdj<T: Scalar>(site: &CallSite) -> Result<Handler> {
    svd::handler::<T>(site, svd_mode(site)?, RightVectors::Plain)
}

/// cuSOLVER takes no wide matrix. JAX then passes every matrix by rows, which is its transpose by columns.
fn gesvd<T: Scalar>(site: &CallSite) -> Result<Handler> {
    let (is_transposed, rank) = (site.attributes().bool("transposed")?, operand_shape(site, 0)?.rank());
    let by_columns = |shape: &ArrayShape| {
        let mut dims = shape.dims().to_vec();
        if is_transposed && rank >= 2 && dims.len() == rank {
            dims.swap(rank - 2, rank - 1);
        }
        ArrayShape::new(shape.element_type(), &dims)
    };
    let [operands, results] = [site.operands(), site.results()].map(|shapes| shapes.iter().map(by_columns).collect());
    svd::handler::<T>(
        &site.restated(site.attributes().clone(), operands, results),
        svd_mode(site)?,
        RightVectors::Adjoint,
    )
}

/// Applies each row's swaps, which count from zero, to the identity. A swap with a row that does not exist is skipped.
fn pivots_to_permutation(site: &CallSite) -> Result<Handler> {
    let pivots = operand_shape(site, 0)?;
    let size = site.results().first().and_then(|result| result.dims().last().copied());
    let (Some((&steps, batch)), Some(size)) = (pivots.dims().split_last(), size) else {
        return Err("the operand and the result must each have a dimension".into());
    };
    let shape = |length: usize| ArrayShape::new(ElementType::S32, &[batch, &[length]].concat());
    expect_shapes(site, &[shape(steps)], &[shape(size)])?;
    if steps > size {
        return Err(format!("{steps} swaps are too many for a permutation of {size}").into());
    }
    Ok(Box::new(move |call| {
        let pivots = call.operand::<i32>(0)?;
        for (number, permutation) in call.result::<i32>(0)?.chunks_mut(size.max(1)).enumerate() {
            permutation.iter_mut().zip(0..).for_each(|(slot, row)| *slot = row);
            for (row, &other) in pivots[number * steps..][..steps].iter().enumerate() {
                permutation.swap(row, usize::try_from(other).ok().filter(|&other| other < size).unwrap_or(row));
            }
        }
        Ok(())
    }))
}

/// Turns the upper factor of `A`, stored by rows, into that of `A + w w^T`, by rotating `w` into each of its rows.
fn cholesky_update<T: Scalar>(site: &CallSite) -> Result<Handler> {
    let batch = Batch::of_operand(site, 0)?;
    let order = batch.rows;
    let shapes = [batch.shape(T::Part::TYPE, &[order, order]), batch.shape(T::Part::TYPE, &[order])];
    expect_shapes(site, &shapes, &shapes)?;
    Ok(Box::new(move |call| {
        let (factors, vectors) = (call.result_from_operand::<T>(0, 0)?, call.result_from_operand::<T>(1, 1)?);
        for (factor, vector) in factors.chunks_mut((order * order).max(1)).zip(vectors.chunks_mut(order.max(1))) {
            for (step, row) in factor.chunks_mut(order).enumerate() {
                let (pivot, entry) = (row[step].real_part(), vector[step].real_part());
                let length = pivot.hypot(entry);
                let (cosine, sine) = if entry == 0.0 { (1.0, 0.0) } else { (pivot / length, entry / length) };
                for (own, other) in row[step..].iter_mut().zip(&mut vector[step..]) {
                    (*own, *other) = (own.scaled(cosine) + other.scaled(sine), other.scaled(cosine) - own.scaled(sine));
                }
            }
        }
        Ok(())
    }))
}

/// Computes the lower triangle of `alpha A A^T + beta C`, for matrices that are stored by rows.
fn symmetric_product<T: Scalar>(site: &CallSite) -> Result<Handler> {
    let batch = Batch::of_operand(site, 0)?;
    let (order, depth, scalar) = (batch.rows, batch.columns, ArrayShape::new(T::TYPE, &[]));
    let square = batch.shape(T::TYPE, &[order, order]);
    expect_shapes(site, &[batch.shape(T::TYPE, &[order, depth]), square.clone(), scalar.clone(), scalar], &[square])?;
    if site.attributes().bool("transpose")? {
        return Err("the attribute transpose must be false".into());
    }
    Ok(Box::new(move |call| {
        let (rows, alpha, beta) = (call.operand::<T>(0)?, call.operand::<T>(2)?[0], call.operand::<T>(3)?[0]);
        for (row, sums) in call.result_from_operand::<T>(0, 1)?.chunks_mut(order.max(1)).enumerate() {
            for (column, sum) in sums[..=row % order].iter_mut().enumerate() {
                let [left, right] = [row, row - row % order + column].map(|at| &rows[at * depth..][..depth]);
                let product = left.iter().zip(right).fold(T::ZERO, |total, (&a, &b)| total + a * b);
                *sum = if beta == T::ZERO { alpha * product } else { alpha * product + beta * *sum };
            }
        }
        Ok(())
    }))
}
