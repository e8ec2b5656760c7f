"""Makes Helio JAX's backend `cpu`, and keeps XLA's CPU as the backend `xla`.

JAX picks lowering rules, callbacks, donation and its cache by a backend's name, and gives them all only to `cpu`.
"""

from __future__ import annotations

import atexit
import os
import re
import signal
import threading
from typing import Any

import jax
from jax._src import custom_partitioning, distributed, xla_bridge
from jaxlib import _profiler, xla_client

from helio_jax import _callbacks, _ffi, library_path
from helio_jax._library import Function, require


def take_over(platforms: list[str]) -> None:
    """`platforms` are those that the user has asked for."""
    api = xla_client.load_pjrt_plugin_dynamically("cpu", str(library_path()))
    _profiler.register_plugin_profiler(api)
    _register_custom_partitioning(api)
    _callbacks.install()
    _ffi.install()
    threading.Thread(target=_follow_interrupts, name="helio-interrupts", daemon=True).start()
    xla_bridge.register_backend_factory("xla", _make_xla_client)
    xla_bridge.register_backend_factory("cpu", _make_client, fail_quietly=False)
    xla_bridge._alias_to_platforms["helio"] = ["cpu"]
    renamed = [{"helio": "cpu", "cpu": "xla"}.get(platform, platform) for platform in platforms]
    jax.config.update("jax_platforms", ",".join(dict.fromkeys([*renamed, "xla"])))


def _register_custom_partitioning(api: Any) -> None:
    xla_client.register_custom_call_partitioner(
        custom_partitioning._CUSTOM_PARTITIONING_CALL_NAME,
        custom_partitioning._custom_partitioning_propagate_user_sharding,
        custom_partitioning._custom_partitioning_partition,
        custom_partitioning._custom_partitioning_infer_sharding_from_operands,
        c_api=api,
    )


def _make_xla_client() -> Any:
    if distributed.global_state.client is None:
        return xla_bridge.make_cpu_client()
    # XLA's own client would connect the processes a second time, through Gloo, whether or not the program uses it.
    count = jax.config.jax_num_cpu_devices
    return xla_client.make_cpu_client(
        asynchronous=jax.config.read("jax_cpu_enable_async_dispatch"), num_devices=count if count >= 0 else None
    )


def _make_client() -> Any:
    # This runs before JAX's own handler, which would wait for processes that are waiting for this one in a collective.
    atexit.register(require, Function.LEAVE_JOB)
    # A client that knows the extension for layouts parses a layout's text for each array that NumPy reads, and one that
    # does not takes the array as row-major, which it is. Executables look the extension up themselves, and need it.
    require(Function.OFFER_LAYOUTS, False)
    try:
        return xla_bridge.make_pjrt_c_api_client("cpu", _options)
    finally:
        require(Function.OFFER_LAYOUTS, True)


def _options() -> dict[str, Any]:
    options = {
        "asynchronous": jax.config.read("jax_cpu_enable_async_dispatch"),
        "interruptible": os.environ.get("HELIO_INTERRUPTIBLE") or "true",
    }
    flags = re.findall(r"--xla_force_host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    if jax.config.jax_num_cpu_devices >= 0:
        options["num_devices"] = jax.config.jax_num_cpu_devices
    elif flags:
        options["num_devices"] = int(flags[-1])
    return options


def _follow_interrupts() -> None:
    while True:
        require(Function.WAIT_FOR_INTERRUPT)
        # A program with a handler of its own may mean to finish its step and then save it.
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            require(Function.STOP_LONG_EXECUTIONS)
