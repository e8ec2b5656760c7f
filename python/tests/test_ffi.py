"""Handlers that were written in C++ for XLA."""

import ctypes
import gc
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ffi

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(scope="module", autouse=True)
def library(tmp_path_factory):
    path, source = tmp_path_factory.mktemp("ffi") / "handlers.so", Path(__file__).with_name("handlers.cc")
    subprocess.run(["g++", "-std=c++17", "-shared", "-fPIC", "-I", ffi.include_dir(), source, "-o", path], check=True)
    library = ctypes.CDLL(path)
    library.counter_type_id.restype = library.counter_type_info.restype = ctypes.c_void_p

    def capsule(address):
        return ffi.pycapsule(ctypes.CFUNCTYPE(None)(address))

    ffi.register_ffi_type(
        "counter", {"type_id": capsule(library.counter_type_id()), "type_info": capsule(library.counter_type_info())}
    )
    stages = {"instantiate": ffi.pycapsule(library.new_counter), "execute": ffi.pycapsule(library.count)}
    ffi.register_ffi_target("count", stages)
    ffi.register_ffi_target("affine", ffi.pycapsule(library.affine))
    ffi.register_ffi_target("double_later", ffi.pycapsule(library.double_later))
    return library


def affine(x, name="ok", **options):
    attributes = {"scale": np.float32(0.5), "offsets": np.array([10, -20], np.int16), "more": {"negates": True}}
    return ffi.ffi_call("affine", x, **options)(x, name=name, **attributes)


@pytest.mark.parametrize("options", [{}, {"input_output_aliases": {0: 0}}, {"input_layouts": [(1, 0)]}])
def test_a_handler_gives_what_it_gives_under_xla(options):
    f = jax.jit(lambda x: affine(x + 1, **options))
    np.testing.assert_array_equal(f(X), f(jax.device_put(X, jax.devices("xla")[0])))
    assert f(X)[0, 0] == 9.5


def test_a_handlers_error_keeps_its_code_and_its_text():
    with pytest.raises(jax.errors.JaxRuntimeError, match='INVALID_ARGUMENT.*"affine" failed: the name is "é"'):
        affine(X, name='"é"').block_until_ready()


def test_state_lives_as_long_as_the_program(library):
    def f(x):
        results = ffi.abstract_token, jax.ShapeDtypeStruct((), np.int32)
        return x + ffi.ffi_call("count", results, has_side_effect=True)(jax.lax.create_token(), first=np.int32(7))[1]

    compiled = jax.jit(f).lower(x := jax.device_put(0, jax.devices()[1])).compile()
    assert [compiled(x), compiled(x), library.counters_alive()] == [107, 108, 1]
    del compiled
    jax.clear_caches()
    gc.collect()
    assert library.counters_alive() == 0


def test_a_handler_may_finish_on_another_thread():
    double = ffi.ffi_call("double_later", X)
    np.testing.assert_array_equal(double(X), 2 * X)
    # After a function's first call, JAX raises a `ValueError` for any backend's error.
    with pytest.raises(ValueError, match="negative"):
        double(X - 1).block_until_ready()


def test_a_missing_handler_is_named():
    with pytest.raises(jax.errors.JaxRuntimeError, match="NOT_FOUND: No FFI handler registered for absent"):
        ffi.ffi_call("absent", X)(X)


def test_jaxlibs_lapack_can_replace_helios(run_python):
    program = """
        x = np.random.default_rng(0).normal(size=(40, 40)).astype(np.float32)
        print((jnp.linalg.svd(x)[0] == np.asarray(jnp.linalg.svd(jax.device_put(x, jax.devices("xla")[0]))[0])).all())
    """
    assert run_python(program, HELIO_LAPACK="jaxlib").stdout == "True\n"
    assert run_python(program).stdout == "False\n"
    assert jnp.linalg.det(2 * jnp.eye(4)) == 16
