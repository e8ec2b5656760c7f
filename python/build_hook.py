"""Hatchling's hook that builds the plugin with cargo and puts it in the wheel."""

from __future__ import annotations

import os
import shlex
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LIBRARY = "libhelio_pjrt.so"


class CargoHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # Other packages in the selection change the features of the libraries, and so let an earlier build be reused.
        selection = shlex.split(os.environ.get("HELIO_CARGO_SELECTION", "-p helio-pjrt"))
        subprocess.run(["cargo", "build", "--release", "--locked", *selection], cwd=self.root, check=True)
        target = Path(self.root, os.environ.get("CARGO_TARGET_DIR", "target"))
        (target / "wheel").mkdir(exist_ok=True)
        subprocess.run(["strip", "-o", target / "wheel" / LIBRARY, target / "release" / LIBRARY], check=True)
        build_data["force_include"][str(target / "wheel" / LIBRARY)] = f"helio_jax/{LIBRARY}"
        # The library does not link Python, so one wheel serves every version of it.
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_').replace('.', '_')}"
