"""Trains a small model on all of JAX's devices, and prints its losses as JSON.

    python train.py                              one process
    mpirun -n 2 python train.py HOST:PORT        several, of which the first listens at that address
"""

import json
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

if len(sys.argv) > 1:
    jax.distributed.initialize(
        sys.argv[1],
        int(os.environ["OMPI_COMM_WORLD_SIZE"]),
        int(os.environ["OMPI_COMM_WORLD_RANK"]),
        cluster_detection_method="deactivate",
        coordinator_bind_address=sys.argv[1],
    )

# With two processes of two devices, the batch is divided between the processes and the hidden layer within each.
mesh = Mesh(np.array(jax.devices()).reshape(-1, min(2, jax.device_count())), ("data", "model"))
random = np.random.default_rng(0)


def placed(array, *axes):
    array = array.astype(np.float32)
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, PartitionSpec(*axes)), array.__getitem__)


def loss_of(weights, x, y):
    return jnp.mean((jnp.tanh(x @ weights["up"] + weights["bias"]) @ weights["down"] - y) ** 2)


def step(weights, x, y):
    loss, gradients = jax.value_and_grad(loss_of)(weights, x, y)
    return jax.tree.map(lambda weight, gradient: weight - 0.5 * gradient, weights, gradients), loss


weights = {
    "up": placed(random.normal(size=(64, 256)) / 8, "data", "model"),
    "bias": placed(np.zeros(256), "model"),
    "down": placed(random.normal(size=(256, 64)) / 16, "model"),
}
inputs = random.normal(size=(128, 64))
x, y = placed(inputs, "data"), placed(np.sin(inputs), "data")
step = jax.jit(step, donate_argnums=0, out_shardings=(jax.tree.map(lambda w: w.sharding, weights), None))
losses = []
for _ in range(int(os.environ.get("STEPS", "30"))):
    weights, loss = step(weights, x, y)
    losses.append(loss)
report = {"processes": jax.process_count(), "devices": jax.device_count(), "losses": [float(loss) for loss in losses]}
os.write(1, f"{json.dumps(report)}\n".encode())
