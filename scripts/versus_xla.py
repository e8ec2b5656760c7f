"""Times `helio` beside XLA:CPU on a folder of HLO files: same arguments, same cores, in alternation.

    python scripts/versus_xla.py FOLDER [--preset fast_compile] [--compile_only]    (needs jax 0.12.1)

It prints a Markdown table. Each figure is the best of --rounds rounds, and a round's run time is the median of its
runs. XLA is charged neither for Python's cost per call nor for its one-time start-up; Helio starts cold each round.
"""

from __future__ import annotations

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxlib import _hlo, _jax
from jaxlib.cpu import _lapack

IDENTITY = "HloModule m\nENTRY e { ROOT x = f32[] parameter(0) }"
WARM_UP = "HloModule m\nENTRY e { x = f32[] parameter(0)\nROOT y = f32[] tanh(x) }"


@dataclass
class Times:
    compile_ms: float = math.inf
    run_ms: float = math.inf


def start_jax() -> None:
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    _lapack.initialize()


def computation(text: str) -> Any:
    return _hlo.XlaComputation(_hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto())


class XlaExecutable:
    def __init__(self, text: str, preset: str, platform: str = "cpu") -> None:
        self.device = jax.devices(platform)[0]
        program = _jax.mlir.hlo_to_stablehlo(computation(text).as_serialized_hlo_module_proto())
        flags: list[tuple[str, object]] = [("xla_cpu_opt_preset", f"CPU_OPT_PRESET_{preset.upper()}")]
        if preset == "fast_compile":  # Otherwise jaxlib's default of O3 overrides the preset's O1.
            flags.append(("xla_backend_optimization_level", 1))
        options = _jax.CompileOptions()
        options.env_option_overrides = flags
        start = time.perf_counter()
        self.loaded = self.device.client.compile_and_load(program, [self.device], options)
        compiled = time.perf_counter()
        # jaxlib takes only StableHLO. Its conversion back to HLO is not charged.
        _jax.mlir.mlir_module_to_xla_computation(program)
        self.compile_ms = 1e3 * max(2 * compiled - start - time.perf_counter(), (compiled - start) / 2)

    def run(self, arguments: list[np.ndarray], repeats: int) -> tuple[list[np.ndarray], float]:
        placed: list[Any] = []
        times = []
        for repeat in range(repeats):
            if repeat == 0 or any(array.is_deleted() for array in placed):
                placed = jax.block_until_ready([jax.device_put(np.array(a), self.device) for a in arguments])
            start = time.perf_counter()
            results = self.loaded.execute(placed)
            for result in results:
                result.block_until_ready()
            times.append(1e3 * (time.perf_counter() - start))
        return [np.asarray(result) for result in results], statistics.median(times)


def leaves(shape: Any) -> list[Any]:
    return [leaf for element in shape.tuple_shapes() for leaf in leaves(element)] if shape.is_tuple() else [shape]


def is_inexact(dtype: np.dtype) -> bool:
    return "float" in dtype.name or "complex" in dtype.name


def make_argument(shape: Any, rng: np.random.Generator) -> np.ndarray:
    """Values on the scale of trained weights, so that deep models stay finite."""
    dims, dtype = shape.dimensions(), shape.numpy_dtype()
    if not is_inexact(dtype):
        return np.asarray(rng.integers(0, 2 if dtype.kind == "b" else 3, dims)).astype(dtype)
    if len(dims) < 2:
        return np.asarray(rng.uniform(0.5, 1, dims)).astype(dtype)
    return (rng.standard_normal(dims, np.float32) / math.sqrt(max(1, math.prod(dims[:-1])))).astype(dtype)


def agrees(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    """A coarse check that the same work was done."""
    a, e = (array.view(expected.dtype).astype(np.complex128).ravel() for array in (actual, expected))
    finite = np.isfinite(e)
    scale = np.sqrt(np.mean(np.abs(e[finite]) ** 2)) if finite.any() else 0.0
    allowed = tolerance * (np.abs(e) + scale) + 1e-7 if is_inexact(expected.dtype) else 0.0
    return not e.size or bool(np.where(finite, np.abs(a - e) <= allowed, ~np.isfinite(a)).mean() >= 0.98)


def measure(path: Path, args: argparse.Namespace, scratch: Path, call_ms: float) -> tuple[Times, Times]:
    text = path.read_text()
    if "{...}" in text:  # Both sides get the values that XLA makes up for elided constants.
        text = computation(text).as_hlo_text(print_large_constants=True)
    module, inputs, outputs, report = (scratch / name for name in ("m.hlo", "in.npz", "out.npz", "report.json"))
    module.write_text(text)
    rng = np.random.default_rng(0)
    shapes = [] if args.compile_only else computation(text).program_shape().parameter_shapes()
    arguments = [make_argument(leaf, rng) for shape in shapes for leaf in leaves(shape)]
    np.savez(inputs, *(a.view(f"V{a.itemsize}") if a.dtype.type.__module__ == "ml_dtypes" else a for a in arguments))

    xla, helio = Times(), Times()
    for _ in range(args.rounds):
        executable = XlaExecutable(text, args.preset)
        xla.compile_ms = min(xla.compile_ms, executable.compile_ms)
        flags = ["--compile_only"]
        if not args.compile_only:
            expected, first_ms = executable.run(arguments, 2)
            repeats = int(np.clip(300 / first_ms, 3, 200))
            run_ms = executable.run(arguments, repeats)[1]
            xla.run_ms = min(xla.run_ms, max(run_ms - call_ms, run_ms / 2))
            flags = [f"--inputs={inputs}", f"--outputs={outputs}", f"--num_repeats={repeats + 1}"]
        command = [args.helio, "run", module, f"--opt_preset={args.preset}", f"--report={report}", *flags]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise RuntimeError(done.stderr.strip())
        times = json.loads(report.read_text())
        helio.compile_ms = min(helio.compile_ms, times["compile_ms"])
        if not args.compile_only:
            helio.run_ms = min(helio.run_ms, statistics.median(times["run_ms"][1:]))
            tolerance = 0.1 if "f16[" in text else 0.01
            with np.load(outputs) as actual, np.errstate(all="ignore"):
                if not all(agrees(actual[f"arr_{i}"], e, tolerance) for i, e in enumerate(expected)):
                    raise RuntimeError("the results differ from XLA's")
    return xla, helio


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--helio", default=Path(__file__).resolve().parent.parent / "target/release/helio")
    parser.add_argument("--preset", choices=["fast_runtime", "fast_compile"], default="fast_runtime")
    parser.add_argument("--compile_only", action="store_true")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()

    start_jax()
    call_ms = XlaExecutable(IDENTITY, args.preset).run([np.zeros((), np.float32)], 500)[1]
    XlaExecutable(WARM_UP, args.preset)

    measures = ["compile"] if args.compile_only else ["compile", "run"]
    print("| Module |" + "".join(f" XLA {m}, ms | Helio {m}, ms | Speed-up |" for m in measures))
    print("|---|" + "--:|" * 3 * len(measures))
    speedups: list[list[float]] = []
    paths = sorted(args.folder.glob("*.hlo"))
    for path in paths:
        try:
            with tempfile.TemporaryDirectory() as scratch:
                both = measure(path, args, Path(scratch), call_ms)
        except RuntimeError as error:
            print(f"{path.name}: {error}", file=sys.stderr)
            continue
        pairs = [[getattr(times, f"{m}_ms") for times in both] for m in measures]
        speedups.append([xla / helio for xla, helio in pairs])
        print(f"| {path.stem} |" + "".join(f" {x:.4g} | {h:.4g} | {x / h:.2f} |" for x, h in pairs), flush=True)
    columns = list(zip(*speedups, strict=True))
    print("| Geometric mean |" + "".join(f" | | {statistics.geometric_mean(column):.2f} |" for column in columns))
    print("| Median |" + "".join(f" | | {statistics.median(column):.2f} |" for column in columns))
    return 0 if paths and len(speedups) == len(paths) else 1


if __name__ == "__main__":
    sys.exit(main())
