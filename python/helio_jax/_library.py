"""Calls the functions that the library offers to this package, in an extension of PJRT that is Helio's own."""

from __future__ import annotations

import ctypes
import enum
import functools
from ctypes import CFUNCTYPE, POINTER, c_int, c_size_t, c_void_p

from helio_jax import library_path

_EXTENSION_TYPE = 0x48454C49
_Function = CFUNCTYPE(c_void_p, c_void_p)


class Function(enum.IntEnum):
    """The positions of the extension's functions, which `helio-pjrt/src/python.rs` describes."""

    SET_CALLER = 0
    CREATE_ERROR = 1
    REGISTER_HANDLER = 2
    REGISTER_TYPE = 3
    WAIT_FOR_INTERRUPT = 4
    STOP_LONG_EXECUTIONS = 5
    OFFER_LAYOUTS = 6
    LEAVE_JOB = 7


class _Extension(ctypes.Structure):
    _fields_ = [("size", c_size_t), ("type", c_int), ("next", c_void_p), ("functions", _Function * len(Function))]


@functools.cache
def _extension() -> _Extension:
    get_api = ctypes.CDLL(str(library_path())).GetPjrtApi
    get_api.restype = POINTER(c_void_p)
    extension = _Extension.from_address(get_api()[1])
    while extension.type != _EXTENSION_TYPE:
        extension = _Extension.from_address(extension.next)
    return extension


def call(function: Function, *fields: int | str | None) -> int | None:
    """Returns the address of the function's error, if it gives one. A field is a word, or text with its length."""
    words: list[int | None] = []
    texts = []
    for field in fields:
        if isinstance(field, str):
            texts.append(ctypes.create_string_buffer(field.encode(errors="backslashreplace")))
            words += [ctypes.addressof(texts[-1]), len(texts[-1]) - 1]
        else:
            words.append(field)
    arguments = (c_void_p * (2 + len(words)))(None, None, *words)
    arguments[0] = ctypes.sizeof(arguments)
    error: int | None = _extension().functions[function](arguments)
    return error


def require(function: Function, *fields: int | str | None) -> None:
    """Calls a function that fails only if this package misuses it."""
    if call(function, *fields):
        raise RuntimeError(f"Helio's library refused {function.name}")
