"""Programs over a mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding


def mesh():
    return Mesh(jax.devices(), "i")


def sharded(array, *axes):
    return jax.device_put(array, NamedSharding(mesh(), jax.P(*axes)))


def test_shardings_reach_the_results():
    x, w = np.arange(24.0).reshape(4, 6), np.arange(12.0).reshape(6, 2)
    y = jax.jit(jnp.dot)(sharded(x, "i"), w)
    assert y.sharding.spec == jax.P("i")
    assert [shard.data.shape for shard in y.addressable_shards] == [(2, 2), (2, 2)]
    np.testing.assert_array_equal(y, x @ w)


def test_the_text_shows_the_collectives():
    compiled = jax.jit(jnp.sum).lower(sharded(np.ones(8), "i")).compile()
    assert "f32[4]{0} parameter(0)" in compiled.as_text() and "all-reduce(" in compiled.as_text()


def test_shard_map_and_pmap():
    x = np.arange(4.0)
    total = jax.shard_map(lambda part: jax.lax.psum(part, "i"), mesh=mesh(), in_specs=jax.P("i"), out_specs=jax.P())
    np.testing.assert_array_equal(total(x), [2, 4])
    centered = jax.pmap(lambda row: row - jax.lax.pmean(row, "j"), "j")(x.reshape(2, 2))
    np.testing.assert_array_equal(centered, [[-1, -1], [1, 1]])


def test_lapack_divides_a_batch_and_gathers_the_rest():
    a = np.stack([np.eye(4) * 2, np.eye(4) * 4])
    assert "all-gather" not in jax.jit(jnp.linalg.inv).lower(sharded(a, "i")).compile().as_text()
    solve = jax.jit(lambda a, b: jax.lax.linalg.triangular_solve(a, b, left_side=True))
    np.testing.assert_array_equal(solve(a[0], sharded(np.ones((4, 6)), None, "i")), np.full((4, 6), 0.5))


def test_custom_partitioning_runs_the_users_program_on_each_part():
    def partition(mesh, operands, result):
        return mesh, lambda part: jax.lax.psum(part.sum(0), "i"), NamedSharding(mesh, jax.P()), (operands[0].sharding,)

    total = custom_partitioning(lambda x: x.sum(0))
    total.def_partition(partition, sharding_rule="i j -> j")
    x = np.arange(8.0).reshape(4, 2)
    np.testing.assert_array_equal(jax.jit(total)(sharded(x, "i")), [12, 16])


def test_a_donor_takes_a_result_of_its_size():
    x = sharded(np.ones((4, 1)), "i")
    y = jax.jit(lambda x: x.reshape(4) + 1, donate_argnums=0)(x)
    assert x.is_deleted() and y.tolist() == [2] * 4


def test_an_export_for_one_device_runs_on_several():
    one = NamedSharding(Mesh(jax.devices()[:1], "j"), jax.P("j"))
    exported = jax.export.export(jax.jit(jnp.sum, in_shardings=one))(jnp.ones(4))
    assert exported.call(sharded(np.ones(4), "i")) == 4


def test_a_partitioned_callback_sees_each_part():
    seen = []
    jax.jit(lambda x: jax.debug.callback(seen.append, x, partitioned=True))(sharded(np.arange(4), "i"))
    jax.effects_barrier()
    assert sorted(part.tolist() for part in seen) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("size, is_reported", [(1 << 18, True), (64, False)])
def test_gathering_a_large_array_is_reported(capfd, size, is_reported):
    jax.jit(lambda x: jnp.fft.fft(x)).lower(sharded(np.ones(size, np.complex64), "i")).compile()
    message = capfd.readouterr().err
    assert ("test_sharding.py" in message and "the devices gather" in message) == is_reported
