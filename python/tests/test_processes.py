"""`jax.distributed` in real MPI jobs on this machine, over shared memory and loopback."""

import json
import os
import shlex
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import helio_jax
import numpy as np

TRAIN = str(Path(__file__).with_name("train.py"))
MPIRUN = shlex.split(
    "mpirun --allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle 1 --mca pml ob1"
    " --mca btl self,vader --mca oob_tcp_if_include lo -n 2"
)
PRELUDE = """
import os, sys
import jax, jax.numpy as jnp, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["RANK"])

def join(process_id=rank):
    jax.distributed.initialize(
        sys.argv[1], 2, process_id, cluster_detection_method="deactivate", coordinator_bind_address=sys.argv[1]
    )

def spread(values, devices):
    sharding = NamedSharding(Mesh(np.array(devices), "x"), P("x"))
    return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)

def say(text):
    os.write(1, f"{text}\\n".encode())
"""


def free_address():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{listener.getsockname()[1]}"


def run(*command, **variables):
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=280, check=False)


def launch(program, **variables):
    source = PRELUDE + textwrap.dedent(program)
    return run(*MPIRUN, sys.executable, "-c", source, free_address(), **variables)


def reports(done):
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_two_processes_train_to_the_loss_of_one():
    first, second = reports(run(*MPIRUN, sys.executable, TRAIN, free_address(), JAX_NUM_CPU_DEVICES="2"))
    (threads,) = reports(run(sys.executable, TRAIN, JAX_NUM_CPU_DEVICES="4"))
    (alone,) = reports(run(sys.executable, TRAIN, JAX_NUM_CPU_DEVICES="1"))
    assert first == second == threads | {"processes": 2}
    assert first["losses"][-1] < first["losses"][0] / 2
    np.testing.assert_allclose(first["losses"], alone["losses"], rtol=1e-4)


def test_a_program_runs_on_the_devices_that_it_is_assigned():
    done = launch("""
        # The processes' ids are not their ranks, and they have different numbers of devices.
        jax.config.update("jax_num_cpu_devices", 3 if rank == 0 else 1)
        join(1 - rank)
        assert jax.process_index() == 1 - rank and [d.id for d in jax.devices()] == [0, 2048, 2049, 2050]
        assert jax.devices()[0].client.platform_version.startswith("helio")
        values = np.arange(24, dtype=np.float32)
        for order in [0, 1, 2, 3], [2, 0, 3, 1], [3, 0]:
            x = spread(values, [jax.devices()[position] for position in order])
            rolled = jax.jit(lambda x: jnp.roll(x, 5) + x.sum(), out_shardings=x.sharding)(x)
            for shard in rolled.addressable_shards:
                np.testing.assert_array_equal(shard.data, (np.roll(values, 5) + values.sum())[shard.index])
        # A program without collectives, or on one process's devices, needs no other process.
        if rank == 0:
            assert (x + 1).addressable_data(0)[0] == 1 and spread(values, jax.local_devices()).sum() == values.sum()
        say(jax.jit(lambda x: jax.pure_callback(np.negative, jax.ShapeDtypeStruct((), x.dtype), x.max()))(x))
        try:
            jax.jit(lambda y: jax.pure_callback(lambda _: x.sum(), y, y))(jnp.float32(0)).block_until_ready()
            say("ran")
        except jax.errors.JaxRuntimeError as error:
            assert "a callback cannot run a program of several processes" in str(error)
    """)
    assert done.returncode == 0 and done.stdout.split() == ["-23.0"] * 2, done.stderr


def test_processes_that_run_different_programs_say_so():
    done = launch("""
        join()
        x = spread(np.arange(8.0), jax.devices())
        try:
            jax.jit(jnp.max if rank else jnp.sum)(x).block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            say(error)
        say(x.sum())
    """)
    assert done.returncode == 0 and done.stdout.count("28.0") == 2, done.stderr
    assert done.stdout.count("the ranks differ in their executable fingerprint: rank 0 has ") == 2


def test_a_process_that_raises_is_not_waited_for():
    done = launch("""
        join()
        x = spread(np.arange(8.0), jax.devices())
        if rank == 1:
            raise SystemExit("no data")
        try:
            x.sum().block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            say(error)
    """)
    assert done.returncode != 0 and "rank 1 has none, as it is exiting" in done.stdout, done.stderr


def test_processes_without_a_launcher_are_told_to_use_one():
    command = [sys.executable, "-c", f"{PRELUDE}join(); jax.devices()", free_address()]
    pair = [subprocess.Popen(command, env=os.environ | {"RANK": rank}, stderr=subprocess.PIPE) for rank in "01"]
    for process in pair:
        assert b"start the 2 with `mpirun -n 2`" in process.communicate(timeout=280)[1] and process.returncode == 1


def test_one_process_needs_no_mpi(run_python):
    assert "libmpi" not in run("ldd", helio_jax.library_path()).stdout
    program = """
        print(jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(jnp.ones(2))[0], "libmpi" in open("/proc/self/maps").read())
    """
    assert run_python(program, HELIO_MPI_LIBRARY="absent.so").stdout.split() == ["2.0", "False"]
