"""The module by which JAX finds Helio. It does nothing unless `JAX_PLATFORMS` names `helio`."""

import os
from typing import NoReturn

import jax
from jax._src import xla_bridge


def initialize() -> None:
    platforms = (jax.config.jax_platforms or "").split(",")
    # Many programs set the option to `cpu` to stay off a GPU, and must not undo the user's choice by that.
    if "helio" in os.environ.get("JAX_PLATFORMS", "").split(",") and "helio" not in platforms:
        platforms = ["helio" if platform == "cpu" else platform for platform in platforms]
    if "helio" not in platforms:
        return
    try:
        from helio_jax._backend import take_over

        take_over(platforms)
    except Exception as error:
        cause = error

        def fail() -> NoReturn:
            raise RuntimeError(f"Helio's plugin cannot start: {cause}") from cause

        # JAX only logs an exception from here, but it raises that of a backend which was asked for.
        xla_bridge.register_backend_factory("helio", fail, fail_quietly=False)
        jax.config.update("jax_platforms", ",".join(platforms))
