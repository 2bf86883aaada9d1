"""Numba functions that compile on first use and are cached on disk."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np

from pmgp.jit.cache import cached
from pmgp.jit.extended_type import DOUBLE_DOUBLE

# Numba watches only the file that defines a function, and these call across files.
_SOURCE_DIGEST = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
).hexdigest()
_COMPILING = threading.RLock()
_KEPT_ALIVE: list[Any] = []


def describe(value: Any) -> Hashable:
    """Return a cheap, printable stand-in for the Numba types of a tuple of arguments."""
    if not isinstance(value, tuple):
        return type(value).__name__
    return tuple(
        [
            (item.dtype.char, item.ndim, item.flags.c_contiguous)
            if isinstance(item, np.ndarray)
            else describe(item)
            for item in value
        ]
    )


def numba_type(value: Any) -> Any:
    """Return the Numba type of `value`. Complex storage holds double-double numbers."""
    if isinstance(value, np.ndarray):
        if not value.flags.c_contiguous:
            raise TypeError("Compiled kernels take C-contiguous arrays.")
        element = DOUBLE_DOUBLE if value.dtype.kind == "c" else numba.from_dtype(value.dtype)
        return numba.types.Array(element, value.ndim, "C")
    if isinstance(value, tuple):
        return numba.types.BaseTuple.from_types([numba_type(item) for item in value], type(value))
    return numba.typeof(value)


def variant_of(function: Any, variant: Hashable, **names: Any) -> Any:
    """Return a copy of `function` with `names` among its globals, and its own cache file."""
    label = hashlib.sha256(repr((_SOURCE_DIGEST, numba.__version__, variant)).encode())
    copy = FunctionType(function.__code__, function.__globals__ | names, function.__name__)
    copy.__qualname__ = f"{function.__name__}_{label.hexdigest()[:20]}"
    return copy


def compile_for(
    function: Any, arguments: tuple[Any, ...], fastmath: tuple[str, ...] = ("contract",)
) -> Callable[..., Any]:
    """Compile `function` for these arguments alone. Calls to the result skip type checks."""
    signature = tuple(numba_type(argument) for argument in arguments)
    # Double-double arithmetic recovers each rounding error, so nothing in it may be fused.
    flags = False if DOUBLE_DOUBLE.name in str(signature) else set(fastmath)
    with _COMPILING:
        options = {"nogil": True, "error_model": "numpy", "fastmath": flags, "_nrt": False}
        dispatcher = cached(numba.njit(**options)(function), function)
        entry = dispatcher.compile(signature)
    _KEPT_ALIVE.append(dispatcher)
    return entry


class Compiled:
    """A function of arrays that allocates nothing and runs without the GIL."""

    def __init__(
        self, function: Callable[..., Any], fastmath: tuple[str, ...] = ("contract",)
    ) -> None:
        self.function = function
        self.fastmath = fastmath
        self.__doc__ = function.__doc__
        self._entries: dict[Hashable, Callable[..., Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        key = describe(arguments)
        entry = self._entries.get(key)
        if entry is None:
            entry = compile_for(variant_of(self.function, key), arguments, self.fastmath)
            self._entries[key] = entry
        return entry(*arguments)


def compiled_sums(function: Callable[..., Any]) -> Compiled:
    """Compile `function`, and let its sums be reordered so that they vectorise."""
    return Compiled(function, fastmath=("contract", "reassoc"))
