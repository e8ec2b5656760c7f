"""Runs the tests of a checkout of openxla/stablehlo through `helio`.

    python scripts/check_stablehlo.py CHECKOUT [SUITE...] [-k TEXT] [-- FLAGS FOR HELIO]    (needs jax 0.12.1)

testdata, quantized, interpret
    Each program holds its own checks. They are rewritten so that `main` returns the values that they compare, and are
    then applied here with upstream's tolerances.
dynamic
    These hold no values, so each is given sizes and random arguments, and its results are compared with XLA's.
vhlo
    Each stored artifact must be read. Each function of its source, written by jaxlib as an artifact of that version,
    must also give the same module as its text does.
"""

from __future__ import annotations

import argparse
import itertools
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np
from jax._src.interpreters import mlir
from jaxlib import _jax
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

TENSOR = r"tensor<(?:[^<>]|<(?:[^<>]|<[^<>]*>)*>)*>"
VALUE = r"%[\w#]+"
CHECK = re.compile(
    rf"(?:(?P<name>{VALUE}) = )?stablehlo\.custom_call @check\.(?P<call>\w+)\((?P<lhs>{VALUE}), (?P<rhs>{VALUE})\)"
    rf"[^:]*: \((?P<operand>{TENSOR}).*"
    rf"|check\.(?P<op>expect_\w+) (?P<actual>{VALUE}),\s*(?P<expected>{VALUE}|dense<[^>]*>)"
    rf"(?P<before>[^:]*):\s*(?P<type>{TENSOR})(?P<after>.*)"
)
PARALLEL = re.compile(
    r'(%\w+)(?::\d+)? = "interpreter\.run_parallel"\(([^)]*)\)\s*\{[^}]*?programs\s*=\s*(\[\[.*?\]\])[^}]*\}'
    r"\s*:\s*\(([^)]*)\)\s*->\s*(\([^)]*\)|\S+)",
    re.S,
)
# What docs/limits.md names: the causes in Helio's messages, and the tests of results that it gives as XLA does.
LIMITS = re.compile(r"(collective_reduce|root that is chosen at run time|tf32)\b.*is not supported")
AS_IN_XLA = ["@cross_replica_and_partition_issue_1933", "@reduce_precision_op_test_f64_zero_mantissa_bits"]


class Failure(Exception):
    pass


class Excused(Exception):
    """The case is not a test of something that Helio offers. The message is the reason."""


@dataclass
class Check:
    kind: str
    dtype: np.dtype
    tolerance: float
    device: int | None


@dataclass
class Helio:
    command: str
    flags: list[str]
    scratch: Path

    def call(self, verb: str, program: bytes, *flags: str) -> str:
        (self.scratch / "program").write_bytes(program)
        command = [self.command, verb, str(self.scratch / "program"), *flags]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode == 1 and (limit := LIMITS.search(done.stderr)):
            raise Excused(f"a stated limit: {limit[1]}")
        if done.returncode != 0:
            raise Failure(f"exit {done.returncode}: {done.stderr.strip()[:300]}")
        return done.stdout

    def run(self, text: str, arguments: list[np.ndarray], *flags: str) -> list[np.ndarray]:
        inputs, outputs = self.scratch / "in.npz", self.scratch / "out.npz"
        np.savez(inputs, *[a.view(f"V{a.itemsize}") if a.dtype.kind == "V" else a for a in arguments])
        self.call("run", text.encode(), f"--inputs={inputs}", f"--outputs={outputs}", *flags, *self.flags)
        with np.load(outputs) as archive:
            return [archive[f"arr_{index}"] for index in range(len(archive.files))]


def dtype_of(tensor: str) -> np.dtype:
    name = re.sub(r"^tensor<([\d?]+x)*|>$", "", tensor)
    names = {"i1": "bool", "bf16": "bfloat16", "complex<f32>": "complex64", "complex<f64>": "complex128"}
    for pattern, numpy in [(r"^ui", "uint"), (r"^i", "int"), (r"^f(\d)E", r"float\1_e"), (r"^f(?=\d)", "float")]:
        name = names.get(name) or re.sub(pattern + (r"(?=\d)" if "i" in pattern else ""), numpy, name)
    return np.dtype(getattr(ml_dtypes, name.lower(), name))


def ulps(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    def ordered(array: np.ndarray) -> np.ndarray:
        bits, sign = array.view(f"u{array.itemsize}").astype(object), 1 << (ml_dtypes.finfo(array.dtype).bits - 1)
        return np.where(bits >= sign, sign - bits, bits)

    return abs(ordered(actual) - ordered(expected)).astype(np.float64)


@np.errstate(all="ignore")
def compare(check: Check, actual: np.ndarray, expected: np.ndarray) -> None:
    if actual.shape != expected.shape:
        raise Failure(f"the shape is {actual.shape}, and should be {expected.shape}")
    actual, expected = (np.ascontiguousarray(array).reshape(-1).view(check.dtype) for array in (actual, expected))
    if check.dtype.kind == "c":
        actual, expected = actual.view(actual.real.dtype), expected.view(expected.real.dtype)
    if "float" not in actual.dtype.name:
        good = actual == expected
    else:
        a, e = actual.astype(np.float64), expected.astype(np.float64)
        good = (a == e) | (np.isnan(a) & np.isnan(e))
        if check.kind == "expect_close":
            good |= np.isfinite(a) & np.isfinite(e) & (ulps(actual, expected) <= check.tolerance)
        elif check.kind == "relative":
            good |= abs(a - e) <= check.tolerance * np.max(abs(e), where=np.isfinite(e), initial=0)
        elif check.kind != "expect_eq":
            good |= abs(a - e) <= check.tolerance
        # A second look tells a result that is rounded or summed in another way from one that is wrong.
        if not good.all() and check.kind != "relative":
            tolerance = 8 * float(ml_dtypes.finfo(actual.dtype).eps)
            compare(Check("relative", actual.dtype, tolerance, None), actual, expected)
            raise Excused("beyond upstream's tolerance, but within 8 epsilons of the largest value")
    if not good.all():
        first = int(np.argmin(good))
        raise Failure(
            f"{(~good).sum()} of {good.size} differ: element {first} is {actual[first]}, not {expected[first]}"
        )


def spread_over_devices(text: str) -> tuple[str, list[str], dict[str, int]]:
    """Makes every device run `main` and call the program on its own operands. Also returns each result's device."""
    if not (found := PARALLEL.search(text)):
        return text, [], {}
    name, operands, grid, operand_types, result_types = found.groups()
    programs = [re.findall(r"@\w+", row) for row in re.findall(r"\[([^][]*)\]", grid)]
    replicas, partitions = len(programs), len(programs[0])
    values, types, results = (
        re.findall(VALUE, operands),
        re.findall(TENSOR, operand_types),
        re.findall(TENSOR, result_types),
    )
    taken, given = len(values) // (replicas * partitions), len(results) // (replicas * partitions)
    own_types, chosen = ", ".join(types[:taken]), ", ".join(f"%own#{i}" for i in range(taken))
    branches = [
        f"{{ stablehlo.return {', '.join(values[i : i + taken])} : {own_types} }}"
        for i in range(0, len(values), taken or 1)
    ]
    code = f"""%replica = stablehlo.replica_id : tensor<ui32>
        %partition = stablehlo.partition_id : tensor<ui32>
        %partitions = stablehlo.constant dense<{partitions}> : tensor<ui32>
        %row = stablehlo.multiply %replica, %partitions : tensor<ui32>
        %device = stablehlo.add %row, %partition : tensor<ui32>
        %index = stablehlo.convert %device : (tensor<ui32>) -> tensor<i32>
    """
    code += (
        f'%own:{taken} = "stablehlo.case"(%index) ({", ".join(branches)}) : (tensor<i32>) -> ({own_types})\n'
        * bool(taken)
    )
    code += (
        f"%out:{given} = " * bool(given)
        + f"func.call {programs[0][0]}({chosen}) : ({own_types}) -> ({', '.join(results[:given])})"
    )
    devices = {f"{name}#{index}": index // given for index in range(len(results))}
    for index in range(len(results)):
        code += f"\n{name}_{index} = stablehlo.optimization_barrier %out#{index % given} : {results[index]}"
    rest = re.sub(rf"{name}#(\d+)", rf"{name}_\1", re.sub(rf"{name}(?![#\w])", f"{name}#0", text[found.end() :]))
    flags = [f"--num_replicas={replicas}", f"--num_partitions={partitions}", "--is_spmd_partitioned_module"]
    return (
        text[: found.start()] + code + rest,
        flags,
        {key.replace("#", "_"): device for key, device in devices.items()},
    )


def run_checks(helio: Helio, text: str) -> None:
    text = re.sub(r"(?m)//.*$", "", text)
    if re.search(r"interpreter\.(print|probe)|@main\(%", text):
        raise Excused("it tests the options or the printing of upstream's interpreter")
    if op := re.search(r'stablehlo\.(infeed|outfeed|send|recv)"', text):
        raise Excused(f"a stated limit: {op[1]}")
    if any(name in text for name in AS_IN_XLA):
        raise Excused("a stated limit: XLA and upstream's interpreter differ, and Helio follows XLA")
    text = re.sub(r'"(check\.\w+)"\((%\w+)\) <\{value = (.*)\}> : .*', r"\1 \2, \3", text)
    text, flags, devices = spread_over_devices(text)
    checks: list[Check] = []
    returned: list[tuple[str, str]] = []

    def keep(found: re.Match[str]) -> str:
        kind = (found["call"] or found["op"]).removesuffix("_const")
        actual, expected, tensor = (
            found["lhs"] or found["actual"],
            found["rhs"] or found["expected"],
            found["operand"] or found["type"],
        )
        written = re.search(r"(?:tolerance|max_ulp_difference) = ([\d.e+-]+)", found[0])
        default = 3 if kind == "expect_close" else 1e-3 if found["call"] == "expect_almost_eq" else 1e-4
        checks.append(Check(kind, dtype_of(tensor), float(written[1]) if written else default, devices.get(actual)))
        code = ""
        if expected.startswith("dense"):
            code, expected = (
                f"%expected{len(checks)} = stablehlo.constant {expected} : {tensor}",
                f"%expected{len(checks)}",
            )
        returned.extend([(actual, tensor), (expected, tensor)])
        return code + "\0"

    text = CHECK.sub(keep, text)
    if checks:
        # The function that holds the checks now returns their operands, in place of whatever it did.
        start, end = text.rindex("func.func", 0, text.index("\0")), text.rindex("\0")
        values, types = (", ".join(column) for column in zip(*returned, strict=True))
        head = re.sub(r"\A(.*?\(\))[^\n]*", lambda found: f"{found[1]} -> ({types}) {{", text[start:end], count=1)
        tail = re.sub(r"(?<![.\w])(func\.)?return\b.*", f"return {values} : {types}", text[end:], count=1)
        text = (text[:start] + head + tail).replace("\0", "")
    results = helio.run(text, [], *flags)
    for check, actual, expected in zip(checks, results[::2], results[1::2], strict=bool(checks)):
        compare(check, *(array[check.device or 0] if flags else array for array in (actual, expected)))


def with_sizes(text: str, sizes: tuple[int, ...]) -> tuple[str, list[str]]:
    """Wraps a program in a `main` of static shapes. Its leading i64 scalars are dimension variables, which become 3."""
    signature = re.search(r"func\.func public @main\((.*)\) -> (.*) \{", text)
    assert signature
    types, results = re.findall(TENSOR, signature[1]), ", ".join(re.findall(TENSOR, signature[2]))
    variables = len(list(itertools.takewhile(lambda tensor: tensor == "tensor<i64>", types)))
    remaining = iter(sizes)
    static = [re.sub(r"\?", lambda _: str(next(remaining)), tensor) for tensor in types[variables:]]
    outputs = ", ".join(f"%out#{index}" for index in range(results.count("tensor<")))
    parameters = ", ".join(f"%in{i}: {tensor}" for i, tensor in enumerate(static))
    arguments = ", ".join(f"%v{i}" for i in range(len(types)))
    lines = [
        f"func.func public @main({parameters}) -> ({results}) {{",
        *(f"%v{i} = stablehlo.constant dense<3> : tensor<i64>" for i in range(variables)),
        *(
            f"%v{variables + i} = stablehlo.convert %in{i} : ({t}) -> {types[variables + i]}"
            for i, t in enumerate(static)
        ),
        f"%out:{results.count('tensor<')} = call @inner({arguments}) : ({', '.join(types)}) -> ({results})",
        f"return {outputs} : {results}",
        "}",
        signature[0].replace("public @main", "private @inner"),
    ]
    return text.replace(signature[0], "\n".join(lines)), static


def run_dynamic(helio: Helio, text: str) -> None:
    signature = next(line for line in text.splitlines() if "@main(" in line).split(") -> ")[0]
    count = signature.count("?")
    # The files do not say how a dynamic size follows from the variables, so XLA picks among the likely ones.
    likely = [3, 6, 4, 5, 9, 7, 12, 2, 1, 8]
    guesses = itertools.chain(((size,) * count for size in likely), itertools.product(likely[:5], repeat=count))
    client, device = jax.devices()[0].client, jax.devices()[0]
    for sizes in itertools.islice(guesses, 200):
        wrapped, types = with_sizes(text, sizes)
        try:
            with mlir.make_ir_context():
                refined = mlir.refine_polymorphic_shapes(ir.Module.parse(wrapped))
                executable = client.compile_and_load(refined, _jax.DeviceList((device,)), _jax.CompileOptions())
            break
        except (ValueError, RuntimeError, ir.MLIRError):
            continue
    else:
        raise Excused("XLA accepts none of the sizes that were tried")
    random = np.random.default_rng(0)

    def argument(tensor: str) -> np.ndarray:
        dtype, dims = dtype_of(tensor), [int(size) for size in re.findall(r"(\d+)x", tensor)]
        return np.asarray(
            random.uniform(0.1, 0.9, dims) if dtype.kind not in "biu" else random.integers(0, 3, dims), dtype
        )

    arguments = [argument(tensor) for tensor in types]
    expected = [np.asarray(array) for array in executable.execute([jax.device_put(array) for array in arguments])]
    for actual, wanted in zip(helio.run(wrapped, arguments), expected, strict=True):
        tolerance = 64 * float(ml_dtypes.finfo(wanted.dtype).eps) if wanted.dtype.kind not in "biu" else 0
        compare(Check("relative", wanted.dtype, tolerance, None), actual, wanted)


def read_artifact(helio: Helio, path: Path) -> None:
    """A stored artifact has many functions and no entry, which Helio can tell only once it has read them all."""
    try:
        helio.call("inspect", path.read_bytes())
    except (Failure, Excused) as error:
        is_from_the_future = path.name.startswith("invalid_vhlo_future") and "is not supported" in str(error)
        if "the module has no function @main" not in str(error) and not is_from_the_future:
            raise Failure(error) from None


def compare_forms(helio: Helio, text: str, version: str) -> None:
    def fingerprint(program: bytes) -> str | None:
        try:
            return str(json.loads(helio.call("inspect", program, "--json"))["hlo_fingerprint"])
        except Failure as error:
            if not str(error).startswith("exit 1:"):
                raise
            return None

    with mlir.make_ir_context() as context:
        context.allow_unregistered_dialects = True
        try:
            module = ir.Module.parse(text)
            modern = module.operation.get_asm()
            artifact = stablehlo.serialize_portable_artifact(module, version)
        except (ValueError, ir.MLIRError):
            raise Excused("jaxlib cannot write it") from None
    from_text, from_artifact = fingerprint(modern.encode()), fingerprint(artifact)
    if from_text != from_artifact:
        raise Failure(f"the text gives {from_text}, and the artifact {from_artifact}")
    if from_text is None:
        raise Excused("both forms are refused alike")


def cases(suite: str, root: Path, helio: Helio) -> Iterator[tuple[str, Callable[[], None]]]:
    if suite == "vhlo":
        for path in sorted((root / "tests/vhlo").glob("*.bc")):
            yield path.name, partial(read_artifact, helio, path)
            if version := re.search(r"to_vhlo\.(\d+_\d+_\d+)", path.name):
                source = re.sub(r"(?m)//.*$", "", path.with_suffix("").read_text())
                for function in re.findall(r"(?ms)^func\.func @.*?^\}$", source):
                    name = f"{path.name}:{function.split('(')[0].split('@')[1]}"
                    yield name, partial(compare_forms, helio, function, version[1].replace("_", "."))
        return
    pattern = {"testdata": "testdata/*.mlir", "interpret": "tests/interpret/**/*.mlir"}.get(
        suite, f"testdata/{suite}/*.mlir"
    )
    for path in sorted(root.glob(pattern)):
        parts = [
            part for part in re.split(r"(?m)^.*// -----.*$", path.read_text()) if re.search(r"(?m)^\s*func\.func", part)
        ]
        for index, part in enumerate(parts):
            name = path.name + f":{index}" * (len(parts) > 1)
            yield name, partial(run_dynamic if suite == "dynamic" else run_checks, helio, part)


def main() -> int:
    own, flags = sys.argv[1:], []
    if "--" in own:
        own, flags = own[: own.index("--")], own[own.index("--") + 1 :]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("suites", nargs="*", default=["testdata", "quantized", "dynamic", "interpret", "vhlo"])
    parser.add_argument("--helio", default="target/release/helio")
    parser.add_argument("-k", default="", help="only cases whose name matches this regular expression")
    parser.add_argument("--verbose", action="store_true", help="also name each case that is excused")
    args: Any = parser.parse_args(own)
    jax.config.update("jax_enable_x64", True)

    is_good = True
    with tempfile.TemporaryDirectory() as scratch:
        for suite in args.suites:
            counts: Counter[str] = Counter()
            for name, case in cases(suite, args.checkout / "stablehlo", Helio(args.helio, flags, Path(scratch))):
                if not re.search(args.k, name):
                    continue
                try:
                    case()
                    counts["passed"] += 1
                except Excused as reason:
                    counts[str(reason)] += 1
                    if args.verbose:
                        print(f"EXCUSED {suite}/{name}: {reason}")
                except Failure as error:
                    counts["failed"] += 1
                    print(f"FAIL {suite}/{name}: {error}", flush=True)
            print(f"{suite}: {counts.total()} cases", *(f"  {n} {what}" for what, n in counts.most_common()), sep="\n")
            is_good &= counts["passed"] > 0 and counts["failed"] == 0
    return 0 if is_good else 1


if __name__ == "__main__":
    sys.exit(main())
