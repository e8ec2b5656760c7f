"""When the plugin takes over, and what happens if it cannot."""

import shutil
import subprocess
import sys
from pathlib import Path

import helio_jax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

VERSION = "print(jax.devices()[0].client.platform_version)"


def test_helio_is_the_cpu_and_xla_stays_available():
    assert jax.default_backend() == "cpu" and len(jax.devices()) == 2
    assert jax.devices()[0].client.platform_version.startswith("helio")
    assert jax.devices("helio") == jax.devices()
    xla = jax.devices("xla")[0]
    assert xla.client.platform_version == "cpu"
    on_xla = jnp.sin(jax.device_put(jnp.arange(3.0), xla))
    assert on_xla.device == xla
    np.testing.assert_allclose(jnp.sin(jnp.arange(3.0)), on_xla, rtol=1e-6)


def test_the_plugin_does_nothing_unless_it_is_asked_for(run_python):
    program = f"{VERSION}; print('libhelio' in open('/proc/self/maps').read())"
    assert run_python(program, JAX_PLATFORMS="cpu").stdout.split() == ["cpu", "False"]


def test_a_program_that_asks_for_the_cpu_stays_on_helio(run_python):
    assert run_python(f"jax.config.update('jax_platforms', 'cpu'); {VERSION}").stdout.startswith("helio")


def test_a_bad_option_fails_loudly(run_python):
    done = run_python(VERSION, check=False, HELIO_OPT_PRESET="fastest")
    assert done.returncode == 1 and 'HELIO_OPT_PRESET is "fastest"' in done.stderr


def test_a_damaged_library_fails_loudly(run_python, tmp_path):
    # The program's folder comes first on its path.
    ignore = shutil.ignore_patterns("*.so")
    package = shutil.copytree(Path(helio_jax.__file__).parent, tmp_path / "helio_jax", ignore=ignore)
    (package / helio_jax.library_path().name).write_text("damaged")
    done = run_python(VERSION, check=False)
    assert done.returncode == 1 and "Helio's plugin cannot start" in done.stderr


def test_the_preset_comes_from_the_environment_or_the_options(run_python):
    assert "fast_compile" in run_python(VERSION, HELIO_OPT_PRESET="fast_compile").stdout
    # Only `fast_runtime` keeps the sum in f32.
    x, f = jnp.bfloat16(256), lambda x: x + 1 - x
    assert jax.jit(f, compiler_options={"helio_opt_preset": "fast_compile"})(x) == 0
    assert jax.jit(f, compiler_options={"xla_cpu_enable_fast_math": False})(x) == 1
    with pytest.raises(jax.errors.JaxRuntimeError, match="No such compile option: 'helio_preset'"):
        jax.jit(f, compiler_options={"helio_preset": "fast_compile"})(x)


def test_the_library_exports_one_symbol_and_needs_no_llvm():
    def output(*command):
        return subprocess.run([*command, helio_jax.library_path()], capture_output=True, text=True, check=True).stdout

    assert output("nm", "--dynamic", "--defined-only", "--format=just-symbols").split() == ["GetPjrtApi"]
    assert "llvm" not in output("ldd").lower()


def test_a_second_client_finds_no_fault():
    command = [sys.executable, "-m", "pypjrt.conform", helio_jax.library_path()]
    assert "· 0 FAIL" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
