"""Many calls of one BLAS or LAPACK routine, in one compiled loop without the GIL."""

from __future__ import annotations

import re
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import scipy
from numba.extending import get_cython_function_address
from scipy.linalg import cython_blas, cython_lapack

from pmgp.jit.addresses import adapter, ints_at, invoke, stack_words, words_at
from pmgp.jit.compiled import Compiled, active
from pmgp.jit.recording import Varying
from pmgp.jit.threads import ThreadControl, enter_or_leave, one_blas_thread

Array = np.ndarray

# Stands for a routine's last argument, by which it reports a failure.
INFO = object()

_MOST_ARGUMENTS, _MOST_ARRAYS = 13, 4
# A call on a matrix of more rows may take seconds.
_LONG_ROWS = 3000
_DTYPES = {"char": "S1", "int": "i4", "d": "f8"}
_UNUSED = np.empty(0)


class _Routine(NamedTuple):
    adapter: int
    address: int
    dtypes: tuple[np.dtype, ...]  # of what each argument points to


@cache
def _routine(name: str) -> _Routine:
    """Find a routine, with the signature that SciPy declares for it."""
    module = cython_blas if name in cython_blas.__pyx_capi__ else cython_lapack
    declared = repr(module.__pyx_capi__[name])
    kinds = re.findall(r"(char|int|d|\w+?_t) \*", declared)
    blas = scipy.show_config(mode="dicts").get("Build Dependencies", {}).get("blas", {})
    if blas.get("cython blas ilp64") or not set(kinds) <= set(_DTYPES):
        raise RuntimeError(
            "This SciPy was built with 64-bit BLAS integers, and pmgp calls LAPACK with 32-bit "
            "ones. Install a usual build of SciPy, such as PyPI's or conda-forge's."
        )
    address = get_cython_function_address(module.__name__, name)
    return _Routine(
        adapter(("ptr",) * len(kinds)), address, tuple(np.dtype(_DTYPES[k]) for k in kinds)
    )


@Compiled
def _call_each(
    routine: tuple[int, int], switch: ThreadControl, places: Array, owners: Array, arrays: Any
) -> bool:
    """Return whether all succeeded. Argument j of call i is `places[i, j]` bytes into its array."""
    words, info, succeeded = stack_words(_MOST_ARGUMENTS), stack_words(1), True
    own = stack_words(3)
    words_at(info)[0] = words_at(own)[0] = words_at(own)[1] = 0
    limit = switch.shared or own
    if switch.get:
        enter_or_leave(switch, limit, 1)
    for call in range(places.shape[0]):
        for j in range(owners.size):
            start = info if owners[j] < 0 else np.int64(arrays[owners[j]].ctypes.data)
            words_at(words)[j] = start + places[call, j]
        invoke(routine[0], routine[1], words)
        succeeded &= ints_at(info)[0] == 0
    if switch.get:
        enter_or_leave(switch, limit, -1)
    return succeeded


class LapackCalls:
    """A batch of calls to one routine, with the arguments checked and laid out once.

    An argument is a letter or a number for all calls, an integer vector with one value for each
    call, or a pair (which of the arrays passed later, each call's offset into it). Those arrays
    hold doubles, and serve as raw memory where the routine wants integers.
    """

    def __init__(self, name: str, *arguments: Any) -> None:
        self.routine, constants = _routine(name), b""
        count = next(np.size(each[1]) for each in arguments if isinstance(each, tuple))
        self.owners = np.zeros(len(arguments), np.intp)
        self.places = np.zeros((count, len(arguments)), np.intp)
        self.is_long = False
        # BLAS writes to its last array alone, and LAPACK may write to any.
        arrays = [each[0] for each in arguments if isinstance(each, tuple)]
        self.written = arrays[-1:] if name in cython_blas.__pyx_capi__ else arrays
        for j, (argument, dtype) in enumerate(zip(arguments, self.routine.dtypes, strict=True)):
            if argument is INFO:
                self.owners[j] = -1
            elif isinstance(argument, tuple):
                self.owners[j], self.places[:, j] = argument[0] + 1, argument[1] * dtype.itemsize
            else:
                given, value = np.asarray(argument), np.asarray(argument).astype(dtype)
                if given.dtype.kind != dtype.kind.replace("S", "U") or (
                    dtype.kind == "i" and np.any(value != given)
                ):
                    raise TypeError(f"Argument {j} of {name} is {argument!r}, but must be {dtype}.")
                self.is_long |= value.ndim > 0 and bool(np.any(value > _LONG_ROWS))
                self.places[:, j] = len(constants) + np.arange(value.size) * dtype.itemsize
                constants += value.tobytes() + bytes(-value.nbytes % 8)
        self.constants = np.frombuffer(constants, float).copy()

    def __call__(self, *arrays: Array) -> bool:
        """Make the calls, and say whether all succeeded."""
        if not all(each.flags.c_contiguous and each.dtype == float for each in arrays):
            raise TypeError("LAPACK takes C-contiguous arrays of doubles.")
        flat = self.constants, *map(_flat, arrays), *(_UNUSED,) * _MOST_ARRAYS
        recording = active.recording is not None
        switch = (
            one_blas_thread.switch if recording and one_blas_thread.is_held else ThreadControl()
        )
        arguments = self.routine[:2], switch, self.places, self.owners, flat[: _MOST_ARRAYS + 1]
        if recording:
            written = [flat[1 + place] for place in self.written]
            return bool(active.recording.call(_call_each.code_for, arguments, written))
        return bool(_call_each.interruptibly(self.is_long, *arguments))


def _flat(array: Any) -> Any:
    if isinstance(array, Varying):
        return Varying(array.array.reshape(-1), array.memory)
    return array.reshape(-1)


def _as_fortran_sees(matrix: Array) -> tuple[Array, bool]:
    """Return C-contiguous memory, and whether BLAS must transpose it to find matrixᵀ."""
    if matrix.flags.f_contiguous:
        return matrix.T, True
    return matrix if matrix.flags.c_contiguous else matrix.copy(), False


def product(a: Any, b: Any, out: Any) -> None:
    """out = a b."""
    (first, flip_first), (second, flip_second) = _as_fortran_sees(b), _as_fortran_sees(a)
    flips, sizes = ("NT"[flip_first], "NT"[flip_second]), (out.shape[1], len(out), len(b))
    operands = (0, 0), first.shape[1], (1, 0), second.shape[1]
    LapackCalls("dgemm", *flips, *sizes, 1.0, *operands, 0.0, (2, 0), sizes[0])(first, second, out)


def upper_gram(a: Any, out: Any) -> None:
    """Write the upper triangle of a aᵀ."""
    rows, flipped = _as_fortran_sees(a)
    operands = 1.0, (0, 0), rows.shape[1], 0.0, (1, 0), len(a)
    LapackCalls("dsyrk", "L", "TN"[flipped], *a.shape, *operands)(rows, out)
