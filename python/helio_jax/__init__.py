"""Runs JAX on Helio in place of XLA. Set `JAX_PLATFORMS=helio`; importing this package is not needed for that."""

from __future__ import annotations

import os
import secrets
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import jax

__all__ = ["library_path", "save"]

_MAGIC = b"\x89HELIO\r\n"
_SIZE_BYTES = 8


def library_path() -> Path:
    """Returns the path of the PJRT plugin, for clients other than JAX."""
    return Path(__file__).with_name("libhelio_pjrt.so")


def save(compiled: jax.stages.Compiled, path: str | os.PathLike[str]) -> None:
    """Writes the result of `jax.jit(f).lower(...).compile()` as a `.helio` file, which appears whole or not at all.

    The file holds the code that JAX runs, so it needs a CPU with the features of this one. Its parameters are the
    leaves of the arguments, without those that `f` does not use unless `jit` was given `keep_unused=True`.
    """
    executable = compiled.runtime_executable()
    if executable is None or not executable.client.platform_version.startswith("helio"):
        raise ValueError("the function was not compiled by Helio; set JAX_PLATFORMS=helio")
    # The plugin's serialized form ends with the file and its size.
    serialized = memoryview(executable.serialize())
    size = int.from_bytes(serialized[-_SIZE_BYTES:], "little")
    contents = serialized[-_SIZE_BYTES - size : -_SIZE_BYTES]
    if contents[: len(_MAGIC)] != _MAGIC:
        raise RuntimeError("this version of JAX serializes executables in a form that helio-jax does not know")
    partial = Path(path).with_name(f".helio-{secrets.token_hex(8)}")
    try:
        partial.write_bytes(contents)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
