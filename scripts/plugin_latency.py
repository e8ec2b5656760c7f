"""Times the fixed costs of the PJRT plugin: compiling a module of one kernel, and calling a tiny function from JAX.

    JAX_PLATFORMS=helio python scripts/plugin_latency.py

It needs the wheel and pypjrt. A compile is timed at the C interface, so JAX's own lowering is left out.
"""

from __future__ import annotations

import statistics
import time
import timeit

import helio_jax
import jax
import numpy as np
import pypjrt


def module(size: int, factor: int, function: str) -> str:
    array = f"tensor<{size}xf32>"
    return f"""func.func @main(%x: {array}) -> {array} {{
        %factor = stablehlo.constant dense<{factor}.5> : {array}
        %scaled = stablehlo.multiply %x, %factor : {array}
        %result = stablehlo.{function} %scaled : {array}
        return %result : {array}
    }}"""


def median_compile_ms(client: pypjrt.Client, modules: list[str]) -> float:
    times = []
    for text in modules:
        start = time.perf_counter()
        executable = client.compile(text)
        times.append(1e3 * (time.perf_counter() - start))
        executable.close()
    return statistics.median(times)


def main() -> None:
    client = pypjrt.Client(pypjrt.Plugin(helio_jax.library_path()))
    print("elements function      new kernel, ms   known kernel, ms")
    for size in (64, 1000, 100_000, 1_000_000):
        for function in ("abs", "exponential"):
            # Each factor makes another kernel.
            modules = [module(size, size + factor, function) for factor in range(50)]
            new, known = (median_compile_ms(client, modules) for _ in range(2))
            print(f"{size:<9}{function:<14}{new:14.2f}{known:19.2f}")
    add_one = jax.jit(lambda x: x + 1)
    for backend in ("helio", "xla"):
        x = jax.device_put(np.ones(8, np.float32), jax.devices(backend)[0])
        seconds = min(timeit.repeat("add_one(x)", number=10_000, globals={"add_one": add_one, "x": x})) / 10_000
        print(f"a call on {backend}: {1e6 * seconds:.1f} µs")


if __name__ == "__main__":
    main()
