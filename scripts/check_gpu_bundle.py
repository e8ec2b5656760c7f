"""Checks and times the executables of a bundle from make_gpu_bundle.sh, in which this file is check.py.

    python3 BUNDLE/check.py [--device_type=gpu_sim] [NAME...]    (needs numpy)

It prints a Markdown table, and exits with 1 if a module fails or differs from the CPU's results, or if the counters
cannot be read. If jax 0.12.1 is installed, XLA is timed too: on the GPU, or beside gpu_sim on the CPU.
"""

from __future__ import annotations

import argparse
import ctypes
import importlib.util
import json
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, TimeoutError
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path

import numpy as np

BUNDLE = Path(__file__).resolve().parent

# By the narrowest float that a module mentions: the two devices sum in different orders, and round at different steps.
TOLERANCES = [(r"\bf[48]e\w+\[", 0.26), (r"\bbf16\[", 4e-2), (r"\bf16\[", 5e-3), (r"\b(f32|c64)\[", 1e-3), ("", 1e-9)]


COUNTERS = {
    "gpu": ["cycles", "instructions", "cache_misses", "memory_transactions"],
    "gpu_sim": ["instructions", "memory_transactions", "divergence"],
}


class Failure(Exception):
    pass


@dataclass
class Row:
    case: Path
    verdict: str
    device_count: int = 1
    load_ms: float | None = None
    run_ms: float | None = None
    xla_ms: float | None = None


def helio(*arguments: str | Path, timeout: float | None = None) -> str:
    # Helio finds cuBLAS, NCCL and CUPTI among this Python's packages, even if its environment is not activated.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [BUNDLE / "helio", *arguments]
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False, env=environment, timeout=timeout)
    except subprocess.TimeoutExpired:
        raise Failure(f"helio was still running after {timeout:.0f} s") from None
    if done.returncode != 0:
        raise Failure(done.stderr.strip() or f"helio ended with status {done.returncode}")
    return done.stdout


def count_gpus() -> int:
    count = ctypes.c_int()
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        sys.exit(f"There is no CUDA driver: {error}")
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status != 0 or count.value == 0:
        sys.exit(f"The CUDA driver finds no GPU (status {status})")
    return count.value


def wrong_elements(actual: np.ndarray, expected: np.ndarray, element_type: str, tolerance: float) -> np.ndarray:
    if element_type == "bf16":
        actual, expected = ((a.view(np.uint16).astype(np.uint32) << 16).view(np.float32) for a in (actual, expected))
    elif expected.dtype.kind == "V":
        # Neighbouring floats of eight bits or fewer have neighbouring codes.
        distance = np.abs(actual.view(np.uint8).astype(int) - expected.view(np.uint8))
        return distance > int(element_type.startswith("f"))
    if expected.dtype.kind not in "fc":
        return actual != expected
    actual, expected = actual.astype(np.complex128), expected.astype(np.complex128)
    finite = np.isfinite(expected)
    scale = np.abs(expected[finite]).mean() if finite.any() else 0.0
    close = finite & (np.abs(actual - expected) <= tolerance * (np.abs(expected) + scale))
    return ~(close | (actual == expected) | (np.isnan(actual) & np.isnan(expected)))


def compare(case: Path, shapes: list[str], outputs: Path) -> None:
    text = (case / "module.hlo").read_text()
    tolerance = next(tolerance for pattern, tolerance in TOLERANCES if re.search(pattern, text))
    with np.load(outputs) as ours, np.load(case / "expected.npz") as theirs, np.errstate(all="ignore"):
        for index, shape in enumerate(shapes):
            actual, expected = ours[f"arr_{index}"], theirs[f"arr_{index}"]
            if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
                raise Failure(f"result {index} has another shape or type than on the CPU")
            wrong = np.flatnonzero(wrong_elements(actual.ravel(), expected.ravel(), shape.split("[")[0], tolerance))
            if wrong.size:
                first = f"element {wrong[0]} is {actual.flat[wrong[0]]}, not {expected.flat[wrong[0]]}"
                raise Failure(f"result {index}, {shape}, differs in {wrong.size} elements: {first}")


def check(case: Path, args: argparse.Namespace, gpu_count: int, timeout: float) -> Row:
    signature = json.loads(helio("inspect", case / "gpu.helio", "--json"))
    device_count = signature["num_replicas"] * signature["num_partitions"]
    if device_count > gpu_count:
        return Row(case, f"not run: needs {device_count} GPUs")
    with tempfile.TemporaryDirectory() as scratch:
        outputs, report = Path(scratch, "out.npz"), Path(scratch, "report.json")
        run: list[str | Path] = ["run", case / "gpu.helio", f"--device_type={args.device_type}", f"--report={report}"]
        helio(*run, f"--outputs={outputs}", timeout=timeout)
        compare(case, signature["results"], outputs)
        first = json.loads(report.read_text())
        # The first run enqueues each thunk, the second captures graphs, and the later ones replay them.
        helio(*run, f"--num_repeats={2 + args.num_repeats}", timeout=timeout)
        later = json.loads(report.read_text())
    if later["results_fingerprint"] != first["results_fingerprint"]:
        raise Failure("a later run gives other bits than the first")
    return Row(case, "agree", device_count, later["load_ms"], statistics.median(later["run_ms"][2:]))


def read_counters(device_type: str, timeout: float) -> dict[str, float]:
    """Returns the totals of a profile."""
    names = COUNTERS[device_type]
    with tempfile.TemporaryDirectory() as scratch:
        trace = Path(scratch, "trace.json")
        flags = [f"--device_type={device_type}", f"--profile_counters={','.join(names)}", f"--trace_dump_to={trace}"]
        helio("run", BUNDLE / "profiled.helio", *flags, timeout=timeout)
        events = json.loads(trace.read_text())["traceEvents"]
    totals = {name: sum(float(event.get("args", {}).get(name, 0)) for event in events) for name in names}
    if not (totals["instructions"] > 0 and totals["memory_transactions"] > 0):
        raise Failure(f"the kernels seem to have done nothing: {totals}")
    return totals


def time_xla(case: Path, platform: str, repeats: int) -> float:
    os.environ["JAX_PLATFORMS"] = platform
    import versus_xla

    versus_xla.start_jax()
    text = (case / "module.hlo").read_text()
    rng = np.random.default_rng(0)
    shapes = versus_xla.computation(text).program_shape().parameter_shapes()
    arguments = [versus_xla.make_argument(leaf, rng) for shape in shapes for leaf in versus_xla.leaves(shape)]
    executable = versus_xla.XlaExecutable(text, "fast_runtime", platform)
    executable.run(arguments, 2)
    return executable.run(arguments, repeats)[1]


def add_times_of_xla(rows: list[Row], platform: str, repeats: int, deadline: float) -> None:
    """Starts with the slowest modules, whose times say most, in case the deadline comes first."""
    worker = None
    for row in sorted(rows, key=lambda row: -(row.run_ms or 0)):
        # XLA aborts on some modules, so it runs in another process, which is replaced when it dies.
        worker = worker or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            row.xla_ms = worker.submit(time_xla, row.case, platform, repeats).result(deadline - time.monotonic())
        except TimeoutError:
            print("The time is up, so XLA is not timed on the remaining modules", file=sys.stderr)
            break
        except Exception as error:  # Without its plugin for CUDA, JAX even fails an assertion.
            print(f"{row.case.name}: XLA cannot run it: {error!r:.200}", file=sys.stderr)
            worker = None if isinstance(error, BrokenProcessPool) else worker
    for child in multiprocessing.active_children():
        child.kill()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="folders of cases/; the default is all")
    parser.add_argument("--device_type", choices=["gpu", "gpu_sim"], default="gpu")
    parser.add_argument("--num_repeats", type=int, help="timed runs; the default is 20, and 1 on gpu_sim")
    parser.add_argument("--max_minutes", type=float, default=9, help="when to give up; the default is 9")
    args = parser.parse_args()
    is_real = args.device_type == "gpu"
    if args.num_repeats is None:
        args.num_repeats = 20 if is_real else 1
    if args.num_repeats < 1 or not args.max_minutes > 0:
        parser.error("--num_repeats and --max_minutes must be positive")
    deadline = time.monotonic() + 60 * args.max_minutes
    gpu_count = count_gpus() if is_real else sys.maxsize

    def patience() -> float:
        """A run that hangs must leave time for the others."""
        remaining = deadline - time.monotonic()
        if remaining <= 0:
            raise Failure("the time is up; raise --max_minutes")
        return min(remaining / 2 + 1, 10 * args.max_minutes)

    try:
        totals = read_counters(args.device_type, patience())
        counters, has_counters = ", ".join(f"{name} {total:.0f}" for name, total in totals.items()), True
    except Failure as failure:
        counters, has_counters = f"FAILED: {failure}", False

    rows = []
    for case in [BUNDLE / "cases" / name for name in args.names] or sorted((BUNDLE / "cases").iterdir()):
        try:
            rows.append(check(case, args, gpu_count, patience()))
            print(f"{case.name}: {rows[-1].verdict}", file=sys.stderr)
        except Failure as failure:
            rows.append(Row(case, "FAILED"))
            print(f"{case.name}: FAILED: {failure}", file=sys.stderr)
    agreeing = [row for row in rows if row.verdict == "agree"]
    platform = "cuda" if is_real else "cpu"
    if importlib.util.find_spec("jax") is not None:
        add_times_of_xla([row for row in agreeing if row.device_count == 1], platform, args.num_repeats, deadline)

    print(f"| Module | Results | Load, ms | Run on {args.device_type}, ms | XLA on {platform}, ms |")
    print("|---|---|--:|--:|--:|")
    for row in rows:
        times = ("" if ms is None else f"{ms:.4g}" for ms in (row.load_ms, row.run_ms, row.xla_ms))
        print(f"| {row.case.name} | {row.verdict} | {' | '.join(times)} |")
    print(f"\n{len(agreeing)} of {len(rows)} modules agree with the CPU\nCounters: {counters}")
    return 0 if has_counters and all(row.verdict != "FAILED" for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
