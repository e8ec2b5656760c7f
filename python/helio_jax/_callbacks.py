"""Calls the Python functions of `pure_callback`, `io_callback`, `debug.print` and `buffer_callback` for the library."""

from __future__ import annotations

import ctypes
import functools
import math
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import jax
import ml_dtypes
import numpy as np
from jaxlib import _jax

from helio_jax._library import Function, call, require


class _Array(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    # Gives the memory at an address, which is valid only during the callback.
    memory_at: Callable[[int], Any]
    position: int

    def view(self, addresses: Any) -> np.ndarray[Any, Any]:
        return np.ndarray(self.shape, self.dtype, self.memory_at(addresses[self.position]))

    def copy(self, addresses: Any) -> np.ndarray[Any, Any]:
        """An array over `bytes` is read-only, as XLA's is."""
        return np.ndarray(self.shape, self.dtype, self.memory_at(addresses[self.position]).raw)


def _dtype(name: str) -> np.dtype[Any]:
    """Translates HLO's name of a type, such as `s32` or `f8e4m3fn`."""
    if name in ("pred", "bf16"):
        return np.dtype(np.bool_ if name == "pred" else ml_dtypes.bfloat16)
    full_name = {"s": "int", "u": "uint", "f": "float", "c": "complex"}[name[0]] + name[1:].replace("e", "_e", 1)
    return np.dtype(getattr(ml_dtypes, full_name, full_name))


@functools.lru_cache(maxsize=1024)
def _parse(signature: bytes) -> tuple[bool, list[_Array | None], list[_Array | None]]:
    """Returns whether the function writes its results in place, the operands and the results. A token is `None`."""
    style, *words = signature.decode().split()
    ports: list[_Array | None] = []
    for word in words:
        name, bracket, dims = word.rstrip("]").partition("[")
        if bracket:
            shape, dtype = tuple(int(size) for size in dims.split(",") if size), _dtype(name)
            position = len(ports) - ports.count(None)
            memory_type = ctypes.c_char * (math.prod(shape) * dtype.itemsize)
            ports.append(_Array(shape, dtype, memory_type.from_address, position))
        else:
            ports.append(None)
    arrow = words.index("->")
    return style == "write", ports[:arrow], ports[arrow + 1 :]


class _Buffer:
    """What `buffer_callback` passes for an operand or a result."""

    def __init__(self, array: np.ndarray[Any, Any], writeable: bool) -> None:
        array.setflags(write=writeable)
        self._array = array
        self.dtype, self.ndim, self.shape, self.writeable = array.dtype, array.ndim, array.shape, writeable
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return np.array(self._array, dtype, copy=copy)


class _Context:
    """What `buffer_callback` passes first."""

    stage = _jax.ffi.ExecutionStage.EXECUTE

    @property
    def stream(self) -> NoReturn:
        raise jax.errors.JaxRuntimeError("INVALID_ARGUMENT: XLA FFI GPU context is not available")


_Words = ctypes.POINTER(ctypes.c_size_t)


@ctypes.CFUNCTYPE(None, ctypes.py_object, ctypes.c_char_p, _Words, _Words)
def _caller(function: Callable[..., Any], signature: bytes, addresses: Any, outcome: Any) -> None:
    try:
        writes_in_place, operands, results = _parse(signature)
        if writes_in_place:
            inputs = [port and _Buffer(port.view(addresses), writeable=False) for port in operands]
            function(_Context(), *inputs, *[port and _Buffer(port.view(addresses), writeable=True) for port in results])
        else:
            # The function may keep its arguments, so it gets copies.
            values = function(*[port and port.copy(addresses) for port in operands])
            for port, value in zip(results, values, strict=True):
                if port:
                    port.view(addresses)[...] = value
        outcome[0] = 1
    except BaseException:
        # Libraries such as Equinox search the message for these words of XLA's.
        outcome[1] = call(Function.CREATE_ERROR, f"CpuCallback error calling callback: {traceback.format_exc()}")


def install() -> None:
    require(Function.SET_CALLER, ctypes.cast(_caller, ctypes.c_void_p).value)
