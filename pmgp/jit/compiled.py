"""Numba functions that compile on first use and are cached on disk."""

from __future__ import annotations

import hashlib
import re
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import register_jitable

from pmgp.jit.addresses import adapter, call_at
from pmgp.jit.cache import cached
from pmgp.jit.extended_type import DOUBLE_DOUBLE

# Numba watches only the file that defines a function, and compiled functions call across files.
_SOURCES = (path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
SOURCE_DIGEST = hashlib.sha256(
    b"".join(
        source for source in _SOURCES if re.search(rb"numba|inlined|unroll|from_compiled", source)
    )
).hexdigest()

_COMPILING = threading.RLock()
# Of the words that Numba passes an array as, this one points to its values.
_DATA_WORD = 4

# For a function that compiled ones call. A real call would copy every array of its tuples.
inlined = register_jitable(forceinline=True, _nrt=False)
callable_from_compiled = register_jitable(error_model="numpy", fastmath={"contract"}, _nrt=False)


class _Active(threading.local):
    recording: Any = None


active = _Active()


def describe(value: object) -> Hashable:
    """Return a cheap, printable stand-in for the Numba types of a tuple of arguments."""
    if not isinstance(value, tuple):
        return "float" if isinstance(value, float) else type(value).__name__
    return tuple(
        [
            (item.dtype.char, item.ndim, item.flags.c_contiguous)
            if isinstance(item, np.ndarray)
            else describe(item)
            for item in value
        ]
    )


def numba_type(value: object) -> types.Type:
    """Return the Numba type of `value`. Complex storage holds double-double numbers."""
    if isinstance(value, np.ndarray):
        if not value.flags.c_contiguous:
            raise TypeError("Compiled kernels take C-contiguous arrays.")
        element = DOUBLE_DOUBLE if value.dtype.kind == "c" else numba.from_dtype(value.dtype)
        return numba.types.Array(element, value.ndim, "C")
    if isinstance(value, tuple):
        return numba.types.BaseTuple.from_types([numba_type(item) for item in value], type(value))
    return numba.typeof(value)


def variant_of(function: Callable[..., Any], variant: Hashable, **names: Any) -> Any:
    """Return a copy of `function` with `names` among its globals, and its own cache file."""
    label = hashlib.sha256(repr((SOURCE_DIGEST, numba.__version__, variant)).encode())
    copy = FunctionType(function.__code__, function.__globals__ | names, function.__name__)
    copy.__qualname__ = f"{function.__name__}_{label.hexdigest()[:20]}"
    return copy


class MachineCode:
    """`function`, compiled for these arguments alone. Calls to `entry` skip type checks.

    The code that takes many arrays from Python is as slow to compile as a short loop. So a function
    that `is_one_of_many` with the same signature shares that code, and must return nothing.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        fastmath: tuple[str, ...] = ("contract",),
        is_one_of_many: bool = False,
    ) -> None:
        signature = tuple(numba_type(argument) for argument in arguments)
        # Double-double arithmetic recovers each rounding error, so nothing in it may be fused.
        flags = False if DOUBLE_DOUBLE.name in str(signature) else set(fastmath)
        options = {"nogil": True, "error_model": "numpy", "fastmath": flags, "_nrt": False}
        options |= {"no_cfunc_wrapper": True, "no_cpython_wrapper": is_one_of_many}
        with _COMPILING:
            self._dispatcher = cached(numba.njit(**options)(function), function)
            entry = self._dispatcher.compile(signature)
        self.entry: Callable[..., Any] = self._by_address if is_one_of_many else entry
        self._caller: Callable[..., None] | None = None

    def _by_address(self, *arguments: Any) -> None:
        given = self.addresses[1], arguments
        self._caller = self._caller or _call_at.code_for(given).entry
        self._caller(*given)

    @cached_property
    def _result(self) -> Any:
        [result] = self._dispatcher.overloads.values()
        return result

    def _flat_types(self, kinds: Sequence[types.Type]) -> list[ir.Type]:
        """Return the LLVM types of the words that arguments of these Numba types are passed as."""
        return self._result.target_context.get_arg_packer(kinds).argument_types

    @cached_property
    def addresses(self) -> tuple[int, int]:
        """Its adapter and its own address, for `invoke`."""
        own = self._result.fndesc
        kinds = self._flat_types(own.argtypes)
        names = tuple("ptr" if isinstance(each, ir.PointerType) else str(each) for each in kinds)
        with _COMPILING:
            address = self._result.library.get_pointer_to_function(own.llvm_func_name)
        return adapter(names, "numba"), address

    @cached_property
    def result_type(self) -> type | None:
        """The Python type of its result, if one word holds that exactly."""
        kinds = {numba.none: type(None), numba.boolean: bool, numba.int64: int}
        return kinds.get(numba.types.unliteral(self._result.fndesc.restype))

    @cached_property
    def may_write(self) -> list[bool]:
        """For each flattened argument: whether it is an array that LLVM cannot prove unwritten."""
        own, found = self._result.fndesc, []
        with _COMPILING:
            function = self._result.library._get_module_for_linking().get_function(
                own.llvm_func_name
            )
            # The first two words are for the result and an exception.
            words = [set(each.attributes) for each in function.arguments][2:]
        for kind in _flattened(own.argtypes):
            is_array = isinstance(kind, numba.types.Array)
            found.append(is_array and words[_DATA_WORD].isdisjoint([b"readonly", b"readnone"]))
            del words[: len(self._flat_types([kind]))]
        return found


def _flattened(kinds: Iterable[types.Type]) -> Iterator[types.Type]:
    for kind in kinds:
        yield from _flattened(kind) if isinstance(kind, numba.types.BaseTuple) else [kind]


class Compiled:
    """A function of arrays that allocates nothing and runs without the GIL.

    It returns nothing, a truth value or a whole number. Each of `names` becomes a global of it, and
    `variant` must tell those apart.
    """

    is_one_of_many = False

    def __init__(
        self,
        function: Callable[..., Any],
        fastmath: tuple[str, ...] = ("contract",),
        variant: Hashable = None,
        **names: Any,
    ) -> None:
        self.function, self.fastmath, self.variant, self.names = function, fastmath, variant, names
        self.__doc__ = function.__doc__
        self._codes: dict[Hashable, MachineCode] = {}

    def code_for(self, arguments: tuple[Any, ...]) -> MachineCode:
        key = describe(arguments)
        if (code := self._codes.get(key)) is None:
            function = variant_of(self.function, (key, self.variant), **self.names)
            code = self._codes[key] = MachineCode(
                function, arguments, self.fastmath, self.is_one_of_many
            )
        return code

    def __call__(self, *arguments: Any) -> Any:
        if active.recording is not None:
            return active.recording.call(self.code_for, arguments)
        return self.code_for(arguments).entry(*arguments)

    def interruptibly(self, is_long: bool, *arguments: Any) -> Any:
        """Make a long call on another thread, so that Ctrl-C can interrupt the wait for it."""
        if active.recording is not None or not is_long:
            return self(*arguments)
        entry, results, errors = self.code_for(arguments).entry, [], []

        def work() -> None:
            try:
                results.append(entry(*arguments))
            except Exception as error:  # It is raised below, on the caller's thread.
                errors.append(error)

        worker = threading.Thread(target=work, daemon=True)
        worker.start()
        worker.join()
        if errors:
            raise errors[0]
        return results[0]


@Compiled
def _call_at(address: int, arguments: tuple[Any, ...]) -> None:
    call_at(address, arguments)


def compiled_sums(function: Callable[..., Any]) -> Compiled:
    """Compile `function`, and let its sums be reordered so that they vectorise."""
    return Compiled(function, fastmath=("contract", "reassoc"))
