"""Passes the handlers and the types that `jax.ffi` registers for the CPU on to both XLA and Helio."""

from __future__ import annotations

import ctypes
from typing import Any

from jaxlib import _jax, xla_client

from helio_jax._library import Function, require

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

# An `XLA_FFI_TypeInfo` has its deleter after a size and a list of extensions.
_DELETER_OFFSET = 2 * ctypes.sizeof(ctypes.c_void_p)


def install() -> None:
    """JAX keeps the first handler of registrations that it is given, so these must come before XLA's backend starts."""
    xla_client.register_custom_call_handler("cpu", _register_target)
    xla_client.register_custom_type_handler("cpu", _register_type)


def _address(capsule: Any) -> int:
    return 0 if capsule is None else int(_capsule_pointer(capsule, _capsule_name(capsule)))


def _register_target(name: str | bytes, handler: Any, platform: str, api_version: int = 0, traits: Any = 0) -> None:
    # XLA goes first, and raises for a malformed handler or a name that is taken.
    _jax.register_custom_call_target(name, handler, platform, api_version, traits)
    stages = {} if api_version == 0 else handler if isinstance(handler, dict) else {"execute": handler}
    target = name.decode() if isinstance(name, bytes) else name
    require(Function.REGISTER_HANDLER, target, _address(stages.get("instantiate")), _address(stages.get("execute")))


def _register_type(type_name: str, type_id: Any, /) -> None:
    # XLA goes first, and writes the id that the type's handlers will use.
    _jax.register_custom_type(type_name, type_id)
    capsules = type_id if isinstance(type_id, dict) else {"type_id": type_id}
    number = ctypes.c_int64.from_address(_address(capsules["type_id"])).value
    info = _address(capsules.get("type_info"))
    require(Function.REGISTER_TYPE, type_name, number, info and info + _DELETER_OFFSET)
