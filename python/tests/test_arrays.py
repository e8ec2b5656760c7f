"""Transfers, donation, devices and memories."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import make_single_device_sharding


def aligned(count, offset_bytes=0):
    memory = np.zeros(4 * count + 128, np.uint8)
    return memory[-memory.ctypes.data % 64 + offset_bytes :][: 4 * count].view(np.float32)


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.complex64, ml_dtypes.int4, np.bool_])
def test_strided_arrays_arrive_in_order(dtype):
    x = (np.arange(5 * 70 * 3) % 7).astype(dtype).reshape(5, 70, 3)
    for view in [x, x.T, x[::-1, ::2], x.transpose(0, 2, 1), np.broadcast_to(x[0], x.shape), x[:, :0], x[1, 1, 1]]:
        np.testing.assert_array_equal(jax.device_put(view), view)


def test_the_unused_bits_of_a_narrow_type_are_ignored():
    x = np.array([0xF1, 0x0F], np.uint8).view(ml_dtypes.uint4)
    assert jax.device_put(x).astype(jnp.int32).tolist() == [1, 15]


def test_numpy_shares_memory_in_both_directions():
    x = aligned(1000)
    y = jax.device_put(x)
    assert y.unsafe_buffer_pointer() == x.ctypes.data == np.asarray(y).ctypes.data


def test_an_array_that_xla_would_copy_is_copied():
    x = aligned(1000, offset_bytes=16)
    y = jax.device_put(x)
    x[:] = 1
    assert y.sum() == 0


def test_dlpack_shares_memory_in_both_directions():
    x = aligned(1000)
    y = jnp.from_dlpack(x)
    assert y.device == jax.devices()[0] and y.unsafe_buffer_pointer() == x.ctypes.data
    z = y + 1
    assert np.from_dlpack(z).ctypes.data == z.unsafe_buffer_pointer()


def test_dlpack_takes_transposed_and_unaligned_arrays():
    for x in [np.arange(6, dtype=np.float32).reshape(2, 3).T, aligned(5, offset_bytes=4)]:
        np.testing.assert_array_equal(jnp.from_dlpack(x) + 1, x + 1)
    with pytest.raises(ValueError, match="requires a copy"):
        jnp.from_dlpack(x, copy=False)


def test_six_bit_floats_round_as_in_numpy():
    x = np.linspace(-30, 30, 961, dtype=np.float32)
    for dtype in [ml_dtypes.float6_e2m3fn, ml_dtypes.float6_e3m2fn]:
        np.testing.assert_array_equal(jnp.asarray(x).astype(dtype), x.astype(dtype))
        np.testing.assert_array_equal(
            jnp.asarray(x.astype(dtype)).astype(np.float32), x.astype(dtype).astype(np.float32)
        )


@pytest.mark.parametrize("count", [10, 1_000_000])
def test_a_donated_array_is_updated_in_place(count):
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    x = jnp.zeros(count)
    address = x.unsafe_buffer_pointer()
    y = step(step(step(x)))
    assert x.is_deleted() and y.unsafe_buffer_pointer() == address and y[-1] == 3


def test_donation_never_changes_what_numpy_sees():
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    x, host = jnp.zeros(100), aligned(100)
    view = np.asarray(x)
    assert step(x)[0] == step(jax.device_put(host))[0] == 1
    assert view[0] == host[0] == 0 and x.is_deleted()


def test_a_view_outlives_the_deletion_of_its_array():
    x = jnp.full(100_000, 7.0)
    view = np.asarray(x)
    x.delete()
    jnp.full(100_000, 9.0).block_until_ready()
    assert view.min() == view.max() == 7


def test_programs_run_where_their_arguments_are():
    second = jax.devices()[1]
    y = jax.device_put(jnp.ones(1_000_000) * 2, second) + 1
    assert y.device == second and y[0] == 3


def test_a_long_chain_of_copies_of_a_pending_array():
    x = jax.jit(lambda n: jax.lax.fori_loop(0, n, lambda _, x: jnp.cos(x), 0.0))(30_000_000)
    for step in range(20_000):
        x = jax.device_put(x, jax.devices()[(step + 1) % 2])
    assert abs(x - np.cos(x)) < 1e-6


def test_only_row_major_layouts_can_be_asked_for():
    def double(major_to_minor):
        layout = Format(Layout(major_to_minor), make_single_device_sharding(jax.devices()[0]))
        return jax.jit(lambda x: 2 * x, out_shardings=layout)(np.eye(2, 3))

    assert double((0, 1)).sum() == 4
    with pytest.raises(jax.errors.JaxRuntimeError, match="row-major order, and the program asks for {0,1}"):
        double((1, 0))


def test_memory_kinds_are_kept():
    pinned = make_single_device_sharding(jax.devices()[0], memory_kind="pinned_host")
    assert jax.device_put(jnp.ones(3), pinned).sharding.memory_kind == "pinned_host"
    y = jax.jit(lambda x: x * 2, out_shardings=pinned)(jnp.ones(3))
    assert y.sharding.memory_kind == "pinned_host" and y.tolist() == [2, 2, 2]


def test_statistics_follow_the_arrays_of_a_device():
    second = jax.devices()[1]
    before = second.memory_stats()["bytes_in_use"]
    x = jax.device_put(np.ones(1000, np.float32), second)
    assert second.memory_stats()["bytes_in_use"] == before + 4000
    x.delete()
    assert second.memory_stats()["bytes_in_use"] == before <= second.memory_stats()["peak_bytes_in_use"] - 4000


def test_the_memory_limit_gives_an_error(run_python):
    done = run_python("jnp.ones(10_000_000).unsafe_buffer_pointer()", check=False, HELIO_MEMORY_LIMIT="1000000")
    assert "RESOURCE_EXHAUSTED" in done.stderr and "the device's limit is 1000000" in done.stderr
