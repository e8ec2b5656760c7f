//! The custom calls that JAX emits for the CPU or for CUDA, so that `jnp.linalg` and `jax.scipy` run without jaxlib.
//!
//! As in LAPACK, matrices are stored by columns; leading dimensions are a batch. faer supplies views and products of
//! matrices. The factorizations are written here, because callers need LAPACK's forms of them, and because their
//! results must not depend on the number of threads. This crate never depends on LLVM or on a runtime.

#![forbid(unsafe_code)]

mod cholesky;
mod cuda;
mod general;
mod hermitian;
mod householder;
mod lu;
mod matrix;
mod parallel;
mod product;
mod qr;
mod rank_one;
mod rotation;
mod scalar;
mod site;
mod sparse;
mod special;
mod svd;
mod triangular;
mod tridiagonal;
mod vector;

use executable::{CustomCallRegistry, HandlerError, Platform};
use faer::{c32, c64};

use crate::scalar::Scalar;
use crate::site::Instantiate;

/// Once a call is instantiated, a routine fails only for lack of working memory.
type Result<T = ()> = std::result::Result<T, HandlerError>;

/// A registry that holds every handler of this crate.
pub fn registry() -> CustomCallRegistry {
    let mut registry = CustomCallRegistry::new();
    register_lapack::<f32>(&mut registry, 's');
    register_lapack::<f64>(&mut registry, 'd');
    register_lapack::<c32>(&mut registry, 'c');
    register_lapack::<c64>(&mut registry, 'z');
    registry.register_with_instantiate("tridiagonal_solve_perturbed_ffi", Platform::Cpu, tridiagonal::solve_perturbed);
    registry.register_with_instantiate("cpu_csr_sparse_dense_ffi", Platform::Cpu, sparse::csr_times_dense);
    registry.register_with_instantiate("cpu_lgamma_ffi", Platform::Cpu, |site| special::map(site, libm::lgamma));
    registry.register_with_instantiate("cpu_digamma_ffi", Platform::Cpu, |site| special::map(site, special::digamma));
    cuda::register(&mut registry);
    registry
}

fn register_lapack<T: Scalar>(registry: &mut CustomCallRegistry, prefix: char) {
    let routines: [(&str, Instantiate); 15] = [
        ("getrf", lu::getrf::<T>),
        ("potrf", cholesky::potrf::<T>),
        ("trsm", triangular::trsm::<T>),
        ("gtsv", tridiagonal::gtsv::<T>),
        ("geqrf", qr::geqrf::<T>),
        ("geqp3", qr::geqp3::<T>),
        (if T::IS_REAL { "orgqr" } else { "ungqr" }, qr::orgqr::<T>),
        (if T::IS_REAL { "ormqr" } else { "unmqr" }, qr::ormqr::<T>),
        ("gesdd", svd::gesdd::<T>),
        ("gesvd", svd::gesdd::<T>),
        (if T::IS_REAL { "sytrd" } else { "hetrd" }, hermitian::sytrd::<T>),
        (if T::IS_REAL { "syevd" } else { "heevd" }, hermitian::syevd::<T>),
        ("gehrd", general::gehrd::<T>),
        ("gees", general::gees::<T>),
        ("geev", general::geev::<T>),
    ];
    for (name, instantiate) in routines {
        registry.register_with_instantiate(format!("lapack_{prefix}{name}_ffi"), Platform::Cpu, instantiate);
    }
}
