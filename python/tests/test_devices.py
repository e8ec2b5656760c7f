"""JAX on the simulated GPU, and the modules that JAX lowers for CUDA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src import config
from jax._src.lax import linalg as lax_linalg
from jax.experimental.sparse.linalg import spsolve


def test_jax_trains_on_the_simulated_gpu(run_python):
    program = """
        loss = lambda w, x: jnp.sum(jnp.tanh(x @ w) ** 2) + jnp.linalg.det(w[:4])
        step = jax.jit(lambda w, x: w - 0.01 * jax.grad(loss)(w, x), donate_argnums=0)
        w, x = jax.random.normal(jax.random.key(0), (32, 4)), np.eye(24, 32, dtype=np.float32)
        for _ in range(4):
            w = step(w, x)
        moved = jax.device_put(w, jax.devices()[1]) + 1
        jax.jit(lambda v: jax.debug.print("{}", v[0, 0]))(w)
        print(np.abs(moved).sum())
    """
    on_host, simulated = (run_python(program, HELIO_DEVICE=device).stdout.split() for device in ("host", "gpu_sim"))
    np.testing.assert_allclose(np.array(simulated, float), np.array(on_host, float), rtol=1e-4)


def test_the_simulated_gpu_gets_ptx(run_python, tmp_path):
    run_python("jnp.sin(np.arange(3.0)).block_until_ready()", HELIO_DEVICE="gpu_sim", HELIO_DUMP_TO="dumps")
    assert any(tmp_path.rglob("*.ptx"))


def test_an_unknown_device_fails_loudly(run_python):
    done = run_python("jax.devices()", check=False, HELIO_DEVICE="abacus")
    assert done.returncode == 1 and "host, gpu and gpu_sim" in done.stderr


def positive(a):
    return a @ a.conj().mT + jnp.eye(a.shape[-2], dtype=a.dtype)


def recomposed(a, algorithm, full_matrices=False):
    svd = functools.partial(lax.linalg.svd, full_matrices=full_matrices)
    u, s, vh = lax.platform_dependent(a, cuda=functools.partial(svd, algorithm=algorithm), default=svd)
    return s, (u[..., : s.shape[-1]] * s[..., None, :]) @ vh[..., : s.shape[-1], :]


def eigen(a):
    values, vectors = jnp.linalg.eigh(positive(a))
    return values, (vectors * values[..., None, :]) @ vectors.conj().mT


def eigen_residual(a, implementation):
    values, left, right = lax.linalg.eig(a[0, :4], implementation=implementation)
    residuals = a[0, :4] @ right - right * values, left.conj().T @ a[0, :4] - values[:, None] * left.conj().T
    return jnp.sort(abs(values)), *residuals, jnp.linalg.norm(right, axis=0)


def tridiagonal_solve(a):
    return lax.linalg.tridiagonal_solve(a[..., 0].at[:, 0].set(0), a[..., 1] + 9, a[..., 2].at[:, -1].set(0), a)


def sparse_solve(a):
    """On the CPU, JAX would call back into SciPy."""
    values, b = a[0, :4, 0], a[1, :3, 0]
    rows, columns, starts = np.array([0, 1, 1, 2]), np.int32([1, 0, 2, 2]), np.int32([0, 1, 3, 4])
    return lax.platform_dependent(
        cuda=lambda: spsolve(values, columns, starts, b),
        default=lambda: jnp.linalg.solve(jnp.zeros((3, 3), a.dtype).at[rows, columns].set(values), b),
    )


def special(name):
    """JAX emits these targets only if its CUDA plugin is installed."""

    def function(a):
        on_cuda = jax.ffi.ffi_call(f"cu_{name}_ffi", jax.ShapeDtypeStruct(a.shape, np.float32))
        return lax.platform_dependent(abs(a), cuda=on_cuda, default=getattr(lax, name))

    return function


SVD, EIG = lax.linalg.SvdAlgorithm, lax.linalg.EigImplementation

# For each target, a function that calls it, whose results do not depend on a routine's choice of signs or order.
CALLERS = {
    "cusolver_getrf_ffi": lambda a: lax.linalg.lu(a)[:2],
    "cu_lu_pivots_to_permutation": lambda a: lax.linalg.lu(a)[2],
    "cusolver_geqrf_ffi": lambda a: jnp.linalg.qr(a, "r"),
    "cusolver_orgqr_ffi": lambda a: jnp.linalg.qr(a, "complete"),
    "cusolver_ormqr_ffi": lambda a: lax.linalg.ormqr(*lax_linalg.geqrf(a), a, transpose=True),
    "cuhybrid_geqp3": lambda a: lax.linalg.qr(a, pivoting=True),
    "cusolver_potrf_ffi": lambda a: jnp.linalg.cholesky(positive(a)),
    "cusolver_sytrd_ffi": lambda a: lax.linalg.tridiagonal(positive(a.mT))[1:],
    "cusolver_syevd_ffi": eigen,
    "cusolver_gesvd_ffi": lambda a: (recomposed(a, SVD.QR), recomposed(a.mT, SVD.QR), recomposed(a.mT, SVD.QR, True)),
    "cusolver_gesvdj_ffi": lambda a: (recomposed(a, SVD.JACOBI), recomposed(a.mT, SVD.JACOBI), jnp.linalg.svdvals(a)),
    "cusolver_gesvdp_ffi": lambda a: recomposed(a, SVD.POLAR),
    "cuhybrid_eig": lambda a: eigen_residual(a, EIG.LAPACK),
    "cusparse_gtsv2_ffi": tridiagonal_solve,
    "cu_cholesky_update_ffi": lambda a: lax.linalg.cholesky_update(
        jnp.linalg.cholesky(positive(a.real[0]), upper=True), a.real[1, :, 0]
    ),
    "cusolver_syrk_ffi": lambda a: lax.linalg.symmetric_product(
        a.real[0], a.real[1] @ a.real[1].T, alpha=2.0, beta=0.5, symmetrize_output=True
    ),
    "cusolver_csrlsvqr_ffi": sparse_solve,
    "cu_lgamma_ffi": special("lgamma"),
    "cu_digamma_ffi": special("digamma"),
    "cu_threefry2x32_ffi": lambda a: jax.random.bits(jax.random.key(jnp.argmax(abs(a))), (5, 3)),
}


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize("target", CALLERS)
def test_a_module_lowered_for_cuda_runs(target, dtype, through_plugin, tmp_path):
    parts = np.random.default_rng(0).standard_normal((2, 6, 4, 2)).astype(np.float32)
    a = parts.view(dtype)[..., 0].copy()
    function = jax.jit(CALLERS[target])
    with config.threefry_gpu_kernel_lowering(True):
        lowered = function.trace(a).lower(lowering_platforms=("cuda",)).as_text()
    assert target in lowered
    (tmp_path / "f.mlir").write_text(lowered)
    np.savez(tmp_path / "in.npz", a)
    through_plugin("f.mlir", "--inputs=in.npz", "--outputs=out.npz", HELIO_DEVICE="gpu_sim")
    expected = jax.tree.leaves(function(jax.device_put(a, jax.devices("xla")[0])))
    for ours, theirs in zip(np.load(tmp_path / "out.npz").values(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
