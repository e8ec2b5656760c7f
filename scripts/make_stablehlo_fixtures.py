"""Writes the files in crates/stablehlo/tests/data that jaxlib makes: other forms of the programs there, and exports.

    JAX_PLATFORMS=cpu python scripts/make_stablehlo_fixtures.py    (needs jax 0.12.1)
"""

from __future__ import annotations

import io
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

DATA = Path(__file__).resolve().parent.parent / "crates/stablehlo/tests/data"


def write_forms(name: str, versions: list[str]) -> None:
    text, generic = Path(f"{name}.mlir").read_text(), Path(f"{name}.generic.mlir")
    with mlir.make_ir_context():
        module = ir.Module.parse(text)
        generic.write_text(module.operation.get_asm(print_generic_op_form=True, enable_debug_info=True))
        bytecode = io.BytesIO()
        module.operation.write_bytecode(bytecode)
        Path(f"{name}.mlirbc").write_bytes(bytecode.getvalue())
        for version in versions:
            artifact = stablehlo.serialize_portable_artifact(ir.Module.parse(text), version, True)
            Path(f"{name}.{version}.vhlo").write_bytes(artifact)


def step(params: dict[str, Any], key: jax.Array, x: jax.Array, *, scale: jax.Array) -> dict[str, Any]:
    """Uses neither `key` nor `params['unused']`, so JAX leaves them out of the module."""
    return {"y": x @ params["layers"][0] * scale, "parts": (x + 1, x.sum())}


def ragged(x: jax.Array, start: jax.Array) -> tuple[jax.Array, ...]:
    """Takes `f32[2 * b, n]`, and reaches each kind of dynamic op."""
    rows, n = x.shape
    flat = x.reshape(-1) + jnp.arange(rows * n)
    looped = jax.lax.fori_loop(0, n, lambda _, total: total + jnp.ones((rows // 2,)), x[::2, 0])
    on_cpu = jax.lax.platform_dependent(x, cpu=lambda v: v + 1, default=lambda v: v - 1)
    window = jax.lax.dynamic_slice(flat, (start,), (n,))
    return window, looped, jnp.pad(on_cpu[0], (n, 0)), jax.lax.top_k(flat, n)[0], jnp.cumsum(x[0]), x[jnp.array([1])]


def dense(params: dict[str, Any], x: jax.Array) -> dict[str, jax.Array]:
    y = x @ params["layer"]["w"] + params["layer"]["bias"]
    return {"y": y, "total": y.sum()}


def checked(x: jax.Array) -> jax.Array:
    """Has a callback that returns nothing, and one that returns a value if `x[0]` is negative."""
    jax.debug.callback(print, x + 1)
    return jax.lax.cond(x[0] < 0, lambda: jax.pure_callback(abs, x, x), lambda: x * 2)


def write_callbacks() -> None:
    lowered = jax.jit(checked).lower(jax.ShapeDtypeStruct((2,), "float32"))
    Path("callbacks.mlir").write_text(lowered.as_text(debug_info=True))
    Path("callbacks.hlo").write_text(lowered.as_text("hlo", debug_info=True))
    Path("callbacks.pb").write_bytes(lowered.compiler_ir("hlo").as_serialized_hlo_module_proto())


def main() -> None:
    os.chdir(DATA)
    # The files should not hold the paths of the machine that made them.
    jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")
    jax.config.update("jax_traceback_in_locations_limit", 1)
    write_forms("ops", ["1.3.0", "1.25.0"])
    write_forms("sharded", ["1.25.0"])
    write_forms("resource", [])
    array = jax.ShapeDtypeStruct
    params = {"layers": [array((2, 2), "float32")], "unused": array((3,), "bfloat16")}
    exported = jax.export.export(jax.jit(step, donate_argnames="x"))
    x, scalar = array((2, 2), "float32"), array((), "float32")
    Path("step.export").write_bytes(exported(params, jax.random.key(0), x, scale=scalar).serialize())
    exported = jax.export.export(jax.jit(ragged), platforms=["cuda", "cpu"])
    rows = array(jax.export.symbolic_shape("2*b, n", constraints=["b*n >= n"]), "float32")
    Path("ragged.export").write_bytes(exported(rows, array((), "int32")).serialize())
    layer = {"layer": {"w": array((4, 256), "float32"), "bias": array((256,), "float32")}}
    batch = array(jax.export.symbolic_shape("b, 4"), "float32")
    Path("dense.export").write_bytes(jax.export.export(jax.jit(dense))(layer, batch).serialize())
    write_callbacks()


if __name__ == "__main__":
    main()
