"""Python functions that are called from inside a program."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import buffer_callback, io_callback


@pytest.mark.parametrize("dtype", ["bool", "int4", "uint8", "bfloat16", "float8_e4m3fn", "float32", "complex64"])
@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
def test_arrays_pass_in_and_out(dtype, shape):
    x = (np.arange(np.prod(shape)).reshape(shape) + 1).astype(dtype)
    np.testing.assert_array_equal(jax.jit(lambda x: jax.pure_callback(np.transpose, x.T, x))(x), x.T)


def test_ordered_effects_keep_their_order_across_calls():
    seen = []

    @jax.jit
    def count_from(start):
        lax.fori_loop(0, 3, lambda i, _: io_callback(seen.append, None, start + i, ordered=True), None)

    for start in (0, 3, 6):
        count_from(start)
    jax.effects_barrier()
    assert seen == list(range(9))


def test_debug_print(capsys):
    jax.jit(lambda x: jax.debug.print("x is {}", x))(3)
    jax.effects_barrier()
    assert capsys.readouterr().out == "x is 3\n"


def test_a_callback_may_run_programs_that_have_callbacks():
    def outer(x):
        inner = jax.jit(lambda x: jax.pure_callback(np.negative, x, x))
        return inner(jnp.cumsum(jnp.full(1_000_000, x))[-1])

    f = jax.jit(lambda x: jax.pure_callback(outer, x, x) + jax.pure_callback(np.square, x, x))
    assert f(2) == -2_000_000 + 4


def test_threads_get_their_own_callbacks():
    results = {}

    def work(number):
        f = jax.jit(lambda x: lax.fori_loop(0, 50, lambda _, x: jax.pure_callback(lambda x: x + number, x, x), x))
        results[number] = int(f(0))

    threads = [threading.Thread(target=work, args=[number]) for number in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert results == {0: 0, 1: 50, 2: 100, 3: 150}


def test_an_exception_fails_the_call_with_its_text_and_its_place():
    def fail(x):
        raise ValueError("négative \0 \ud800")

    with pytest.raises(jax.errors.JaxRuntimeError, match="(?s)test_callbacks.py.*ValueError: négative"):
        jax.jit(lambda x: jax.pure_callback(fail, x, x))(1.0).block_until_ready()
    assert jnp.add(1, 1) == 2


def test_a_buffer_callback_writes_in_place():
    def double(context, out, x):
        np.asarray(out)[...] = 2 * np.asarray(x)

    x = jnp.arange(3.0)
    assert buffer_callback.buffer_callback(double, x)(x).tolist() == [0, 2, 4]
