"""Many calls of one BLAS or LAPACK routine, in one compiled loop without the GIL."""

from __future__ import annotations

import threading
from functools import cache
from typing import Any

import numpy as np
import scipy
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic

from pmgp.jit.compiled import Compiled

_MOST_ARGUMENTS = 12
# A call on a matrix of more rows may take seconds.
_LONG_ROWS = 3000
_BLAS = "dtrsm", "dtrsv", "dtrmm", "dsyrk", "dsymm"


@cache
def _routine(name: str) -> int:
    blas = scipy.show_config(mode="dicts").get("Build Dependencies", {}).get("blas", {})
    if blas.get("cython blas ilp64"):
        raise RuntimeError(
            "This SciPy was built with 64-bit BLAS integers, and pmgp calls LAPACK with 32-bit "
            "ones. Install a usual build of SciPy, such as PyPI's or conda-forge's."
        )
    module = "cython_blas" if name in _BLAS else "cython_lapack"
    return get_cython_function_address(f"scipy.linalg.{module}", name)


@intrinsic
def _call(typingctx: Any, routine: Any, addresses: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(addresses)(context, builder, values[1]).data
        arguments = [
            builder.inttoptr(builder.load(cgutils.gep(builder, data, column)), cgutils.voidptr_t)
            for column in range(_MOST_ARGUMENTS)
        ]
        # A C routine ignores arguments past its own, so one signature serves all.
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * _MOST_ARGUMENTS)
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), arguments)
        return context.get_dummy_value()

    return types.none(types.intp, addresses), emit


@Compiled
def _call_each(routine: int, places: np.ndarray, owners: np.ndarray, work: np.ndarray) -> None:
    """`work` has room for one call's addresses, then each array's address and item size."""
    for call in range(places.shape[0]):
        for column in range(_MOST_ARGUMENTS):
            at = _MOST_ARGUMENTS + 2 * owners[column]
            work[column] = work[at] + work[at + 1] * places[call, column]
        _call(routine, work)


class Calls:
    """A routine's arguments, laid out once. Fortran takes each of them by reference.

    A letter or a number serves every call, and a vector of whole numbers has one for each. A pair
    says which of the arrays given later is meant, and each call's place in it.
    """

    def __init__(self, name: str, *arguments: Any) -> None:
        count = next(len(each[1]) for each in arguments if isinstance(each, tuple))
        self.name, constants = name, b""
        sizes = (each for each in arguments if isinstance(each, np.ndarray) and each.size)
        self.is_long = max((each.max() for each in sizes), default=0) > _LONG_ROWS
        self.owners = np.zeros(_MOST_ARGUMENTS, np.intp)
        self.places = np.zeros((count, _MOST_ARGUMENTS), np.intp)
        for column, argument in enumerate(arguments):
            if isinstance(argument, tuple):
                self.owners[column], self.places[:, column] = argument[0] + 1, argument[1]
                continue
            kind = {str: "S1", float: "d"}.get(type(argument), "i")
            value = np.array(argument, kind)
            self.places[:, column] = len(constants) + np.arange(value.size) * value.itemsize
            constants += value.tobytes() + bytes(-value.nbytes % 8)
        self.constants = np.frombuffer(constants, np.uint8).copy()

    def __call__(self, *arrays: np.ndarray) -> None:
        work = [0] * _MOST_ARGUMENTS
        for array in (self.constants, *arrays) if len(self.places) else ():
            work += array.ctypes.data, array.itemsize
        arguments = _routine(self.name), self.places, self.owners, np.array(work, np.intp)
        if not self.is_long:
            return _call_each(*arguments)
        # Python hears Ctrl-C only between calls, or while it waits. The thread holds the arrays.
        _call_each(arguments[0], self.places[:0], *arguments[2:])
        held = self, arrays
        worker = threading.Thread(target=lambda: (_call_each(*arguments), held), daemon=True)
        worker.start()
        return worker.join()
