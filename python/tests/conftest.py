"""Model-written tests of JAX on the installed wheel. `scripts/check_wheel.sh` runs them."""

import os
import subprocess
import sys
import textwrap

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
