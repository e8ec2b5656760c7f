"""Model-written tests of JAX on the installed wheel. `scripts/check_wheel.sh` runs them."""

import functools
import os
import subprocess
import sys
import textwrap

import helio_jax
import pytest

os.environ |= {"JAX_PLATFORMS": "helio", "JAX_NUM_CPU_DEVICES": "2"}


@pytest.fixture
def run_python(tmp_path):
    """Runs a program in a new process, with more variables in its environment."""

    def run(program, check=True, **variables):
        source = "import jax, jax.numpy as jnp, numpy as np\n" + textwrap.dedent(program)
        command = [sys.executable, "-c", source]
        done = subprocess.run(
            command, env=os.environ | variables, cwd=tmp_path, capture_output=True, text=True, timeout=300
        )
        assert not check or done.returncode == 0, done.stderr
        return done

    return run


@pytest.fixture
def run_helio(tmp_path):
    """Runs `helio run`, checks its exit status, and returns all that it printed."""

    def run(*arguments, status=0, **variables):
        command = [os.environ["HELIO_RUNNER"], "run", *arguments]
        done = subprocess.run(
            command, env=os.environ | variables, cwd=tmp_path, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    return run


@pytest.fixture
def through_plugin(run_helio):
    return functools.partial(run_helio, f"--pjrt_plugin={helio_jax.library_path()}")
