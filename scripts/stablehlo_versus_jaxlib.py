"""Times Helio's readers of StableHLO beside jaxlib's, on programs of 10 MB, and prints a Markdown table.

    cargo build --release -p stablehlo --example time_reading
    JAX_PLATFORMS=cpu python scripts/stablehlo_versus_jaxlib.py    (needs jax 0.12.1)

Each figure is the best of three, from bytes in memory. jaxlib's parser verifies what it reads.
"""

from __future__ import annotations

import io
import subprocess
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

READER = Path(__file__).resolve().parent.parent / "target/release/examples/time_reading"
TARGET_BYTES = 10_000_000


def many_ops(layers: int) -> str:
    """A chain of layers in one function. Each op has a name and a line of its own, as in a model that JAX traced."""
    matrix, row = "tensor<8x8xf32>", "tensor<8xf32>"
    lines = [f"func.func @main(%x0: {matrix}, %w: {matrix}) -> {matrix} {{"]
    for i in range(layers):
        ops = [
            f"%a{i} = stablehlo.dot_general %x{i}, %w, contracting_dims = [1] x [0] : ({matrix}, {matrix}) -> {matrix}",
            f"%b{i} = stablehlo.tanh %a{i} : {matrix}",
            f"%c{i} = stablehlo.constant dense<{i}.0> : tensor<f32>",
            f"%d{i} = stablehlo.reduce(%b{i} init: %c{i}) applies stablehlo.add across dimensions = [1]"
            f" : ({matrix}, tensor<f32>) -> {row}",
            f"%e{i} = stablehlo.broadcast_in_dim %d{i}, dims = [0] : ({row}) -> {matrix}",
            f"%f{i} = stablehlo.divide %b{i}, %e{i} : {matrix}",
            f"%x{i + 1} = stablehlo.add %f{i}, %x{i} : {matrix}",
        ]
        lines += [f'{op} loc("jit(f)/layer{i}/op{n}"("model.py":{n + 1}:4))' for n, op in enumerate(ops)]
    return "\n".join([*lines, f"return %x{layers} : {matrix}", "}"])


def weights(count: int) -> str:
    values = np.random.default_rng(0).normal(size=count).astype(np.float32)
    return str(jax.jit(lambda x: x + jnp.asarray(values)).lower(values).as_text())


def write(text: str, form: str) -> bytes:
    with mlir.make_ir_context():
        module = ir.Module.parse(text)
        if form == "portable":
            return bytes(stablehlo.serialize_portable_artifact(module, stablehlo.get_current_version()))
        if form == "bytecode":
            module.operation.write_bytecode(output := io.BytesIO())
            return output.getvalue()
        return str(module.operation.get_asm(enable_debug_info=True, print_generic_op_form=form == "generic")).encode()


def jaxlib_ms(program: bytes, form: str) -> float:
    with mlir.make_ir_context() as context:
        start = time.perf_counter()
        module = (
            stablehlo.deserialize_portable_artifact(context, program)
            if form == "portable"
            else ir.Module.parse(program)
        )
        elapsed = time.perf_counter() - start
        del module
        return elapsed * 1e3


def main() -> None:
    jax.config.update("jax_embedded_constants_max_bytes", 2**31 - 1)
    print("| Program | Form | MB | Helio reads, ms | … and converts, ms | jaxlib, ms |\n|---|---|--:|--:|--:|--:|")
    for name, make, sample in [("Ops", many_ops, 5000), ("Weights", weights, 100_000)]:
        for form in ["text", "generic", "bytecode", "portable"]:
            program = write(make(sample * TARGET_BYTES // len(write(make(sample), form))), form)
            with tempfile.NamedTemporaryFile() as file:
                Path(file.name).write_bytes(program)
                runs = [
                    (*map(float, subprocess.check_output([READER, file.name]).split()), jaxlib_ms(program, form))
                    for _ in range(3)
                ]
            best = " | ".join(f"{min(column):.1f}" for column in zip(*runs, strict=True))
            print(f"| {name} | {form} | {len(program) / 1e6:.1f} | {best} |", flush=True)


if __name__ == "__main__":
    main()
