"""What can be asked of a compiled function, and how it is stored."""

import gzip
import os
import subprocess

import helio_jax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable

X, W = np.full((4, 8), 0.5, np.float32), np.eye(8, 2, dtype=np.float32)


def layer(x, w):
    return jnp.tanh(x @ w)


def test_a_compiled_function_describes_itself():
    compiled = jax.jit(layer).lower(X, W).compile()
    assert "tanh(" in compiled.as_text() and "fusion(" in compiled.as_text()
    assert compiled.cost_analysis()["flops"] == 2 * 4 * 8 * 2 + 4 * 2
    assert "copies" not in jax.jit(lambda x: x).lower(X).compile().as_text()
    memory = compiled.memory_analysis()
    assert (memory.argument_size_in_bytes, memory.output_size_in_bytes) == (X.nbytes + W.nbytes, 32)


def test_fingerprints_do_not_depend_on_what_was_compiled_before(run_python):
    program = (
        "print(jax.jit(lambda x: jnp.exp(x @ x).sum(0)).lower(np.eye(64)).compile().runtime_executable().fingerprint)"
    )
    first = run_python(program).stdout
    assert (
        first
        == run_python(f"jnp.exp(np.eye(64)).sum(0); jax.jit(lambda x: jnp.exp(x @ x))(np.eye(64))\n{program}").stdout
    )
    assert first != run_python(program.replace("exp", "sin")).stdout


def test_a_serialized_function_runs_again():
    compiled = jax.jit(layer).lower(X, W).compile()
    loaded = serialize_executable.deserialize_and_load(
        *serialize_executable.serialize(compiled), None, jax.devices()[:1]
    )
    np.testing.assert_array_equal(loaded(X, W), compiled(X, W))


def test_the_persistent_cache_serves_a_second_process(run_python, tmp_path):
    program = """
        jax.monitoring.register_event_listener(lambda event, **_: event.endswith("cache_hits") and print("hit"))
        print(jax.jit(lambda x: jnp.linalg.det(x) + 1)(2 * np.eye(3)))
    """
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    assert run_python(program, **cache).stdout.split() == ["9.0"]
    assert run_python(program, **cache).stdout.split() == ["hit", "9.0"]
    assert run_python(program, HELIO_OPT_PRESET="fast_compile", **cache).stdout.split() == ["9.0"]


def test_a_saved_function_gives_the_same_bits_in_the_runner(tmp_path):
    compiled = jax.jit(lambda x, w: jnp.linalg.svd(layer(x, w) + x[:, :2] ** 2)).lower(X, W).compile()
    helio_jax.save(compiled, tmp_path / "f.helio")
    np.savez(tmp_path / "in.npz", w=W, x=X)
    command = [os.environ["HELIO_RUNNER"], "run", "f.helio", "--inputs=in.npz", "--outputs=out.npz"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    for saved, direct in zip(np.load(tmp_path / "out.npz").values(), compiled(X, W), strict=True):
        np.testing.assert_array_equal(saved, direct)


def test_a_function_of_xlas_cannot_be_saved(tmp_path):
    compiled = jax.jit(layer).lower(*jax.device_put((X, W), jax.devices("xla")[0])).compile()
    with pytest.raises(ValueError, match="not compiled by Helio"):
        helio_jax.save(compiled, tmp_path / "f.helio")
    assert not any(tmp_path.iterdir())


def test_a_profile_has_the_ops_of_each_program(tmp_path):
    with jax.profiler.trace(tmp_path, create_perfetto_trace=True):
        jax.block_until_ready([jax.jit(layer)(X, W), jnp.cumsum(jnp.ones(1_000_000))])
    space = jax.profiler.ProfileData.from_file(str(next(tmp_path.rglob("*.xplane.pb"))))
    lines = [line for line in space.find_plane_with_name("/host:CPU").lines if line.name.startswith("Helio")]
    events = [event for line in lines for event in line.events]
    assert {"jit_layer", "jit_cumsum"} <= {dict(event.stats).get("hlo_module") for event in events}
    assert all(0 <= event.start_ns < 300e9 for event in events)
    assert b"Helio: Device 0" in gzip.decompress(next(tmp_path.rglob("perfetto_trace.json.gz")).read_bytes())


def test_ten_thousand_compiles_leave_memory_and_mappings_bounded(run_python):
    program = """
        import helio_jax, pypjrt
        client = pypjrt.Client(pypjrt.Plugin(helio_jax.library_path()))

        def compile_all(numbers):
            for number in numbers:
                client.compile(f'''func.func @main(%x: tensor<i32>) -> tensor<i32> {{
                    %0 = stablehlo.constant dense<{number}> : tensor<i32>
                    %1 = stablehlo.xor %x, %0 : tensor<i32>
                    return %1 : tensor<i32>
                }}''').close()
            print(len(open("/proc/self/maps").readlines()), 4096 * int(open("/proc/self/statm").read().split()[1]))

        compile_all(range(100))
        compile_all(range(100, 10_100))
    """
    mappings, resident_bytes, later_mappings, later_resident_bytes = map(int, run_python(program).stdout.split())
    assert later_mappings < mappings + 20 and later_resident_bytes < resident_bytes + 64e6
