"""Calls that do not wait, and Ctrl-C."""

import pytest

ENDLESS = """
    import os, signal, threading

    @jax.jit
    def endless(x):
        return jax.lax.while_loop(lambda x: x < 2, jnp.sin, x)

    @jax.jit
    def endless_with_callback(x):
        return jax.lax.cond(x > 5, lambda: jax.pure_callback(np.cos, x, x), lambda: endless(x))

    @jax.jit
    def long_on_little_memory(x):
        return jax.lax.fori_loop(0, 30, lambda _, x: jnp.sin(x[:, None, None] * x[:, None] - x).sum((1, 2)), x)

    def press_ctrl_c():
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()

    signal.signal(signal.SIGINT, signal.default_int_handler)
    jax.block_until_ready([endless(3.0), endless_with_callback(3.0)])
"""


def test_a_call_returns_before_its_result_and_the_process_can_end(run_python):
    program = ENDLESS + "\n    x = endless(1.0)\n    print(x.is_ready(), (x + 1).is_ready(), jnp.add(1, 1))"
    assert run_python(program).stdout.split() == ["False", "False", "2"]


@pytest.mark.parametrize(
    "waiting",
    [
        "endless(1.0).block_until_ready()",
        "float(endless(1.0))",
        "float(endless_with_callback(1.0))",
        "long_on_little_memory(np.ones(2000)).block_until_ready()",
        "[endless(1.0) for _ in range(100)]",
    ],
)
def test_ctrl_c_stops_a_computation_and_later_ones_run(run_python, waiting):
    program = f"""{ENDLESS}
    for _ in range(2):
        # Jupyter does this before each cell.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            press_ctrl_c()
            {waiting}
        except KeyboardInterrupt:
            print(endless(3.0))
    """
    assert run_python(program).stdout.split() == ["3.0", "3.0"]


def test_a_program_with_its_own_handler_keeps_its_computation(run_python):
    program = f"""{ENDLESS}
    import time
    signal.signal(signal.SIGINT, lambda *_: print("handled"))
    x = endless(1.0)
    press_ctrl_c()
    time.sleep(2)
    print(x.is_ready())
    """
    assert run_python(program).stdout.split() == ["handled", "False"]


def test_the_state_of_a_loop_of_short_steps_survives_ctrl_c(run_python):
    program = f"""{ENDLESS}
    step, state = jax.jit(lambda x: x + 1), jnp.zeros(4_000_000)
    try:
        press_ctrl_c()
        while True:
            state = step(state)
    except KeyboardInterrupt:
        print(state[0] == state[-1] > 0)
    """
    assert run_python(program).stdout.split() == ["True"]
