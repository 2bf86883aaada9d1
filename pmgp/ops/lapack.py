"""LAPACK over the blocks of a block-diagonal matrix, in one compiled loop without the GIL.

The blocks lie end to end in a flat buffer, and each keeps its upper triangle in C order, which
LAPACK reads as a lower one. A full matrix is a single block.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic

from pmgp.ops.compiled import Compiled

# Fortran takes every argument by reference. A call is a table of addresses, one row a block.
_MOST_ARGUMENTS = 11
_LETTERS = np.arange(128, dtype=np.uint8)
_LETTERS_AT = _LETTERS.ctypes.data


@cache
def _routine(name: str) -> int:
    module = "cython_blas" if name in ("dtrsm", "dtrsv", "dtrmm", "dsyrk") else "cython_lapack"
    return get_cython_function_address(f"scipy.linalg.{module}", name)


@intrinsic
def _call(typingctx: Any, routine: Any, table: Any, row: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array = context.make_array(table)(context, builder, values[1])
        arguments = []
        for column in range(_MOST_ARGUMENTS):
            index = [values[2], context.get_constant(types.intp, column)]
            address = builder.load(cgutils.get_item_pointer(context, builder, table, array, index))
            arguments.append(builder.inttoptr(address, cgutils.voidptr_t))
        # A C routine ignores arguments past its own, so one signature serves all.
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * _MOST_ARGUMENTS)
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), arguments)
        return context.get_dummy_value()

    return types.none(types.intp, table, types.intp), emit


@Compiled
def _call_each(routine: int, table: np.ndarray) -> None:
    for row in range(table.shape[0]):
        _call(routine, table, row)


class Blocks:
    """The layout of a block-diagonal matrix, and the routines that work on it."""

    def __init__(self, sizes: np.ndarray) -> None:
        self.sizes = np.asarray(sizes, dtype=np.int32)
        wide = self.sizes.astype(np.int64)
        self._numbers = np.arange(len(wide))
        self.starts = np.cumsum(wide) - wide
        self.offsets = np.cumsum(wide**2) - wide**2
        self.length = int(wide @ wide)
        self.block_of = np.repeat(np.arange(len(wide)), wide)
        within = np.arange(len(self.block_of)) - self.starts[self.block_of]
        self.diagonal = self.offsets[self.block_of] + within * (wide[self.block_of] + 1)
        self.ends = (self.starts + wide)[self.block_of]

    def _run(self, name: str, *arguments: Any) -> None:
        """Call `name` for each block. A pair is an array and each block's place in it."""
        bases, places, alive = [0] * _MOST_ARGUMENTS, {}, []
        for column, argument in enumerate(arguments):
            if isinstance(argument, str):
                bases[column] = _LETTERS_AT + ord(argument)
                continue
            if isinstance(argument, np.ndarray):
                argument = argument, self._numbers
            if isinstance(argument, tuple):
                array, places[column] = argument[0], argument[0].itemsize * argument[1]
            else:
                array = np.array(argument, float if type(argument) is float else np.int32)
            alive.append(array)
            bases[column] = array.ctypes.data
        table = np.full((len(self.sizes), _MOST_ARGUMENTS), bases, dtype=np.intp)
        for column, place in places.items() if len(table) > 1 else ():
            table[:, column] += place
        _call_each(_routine(name), table)

    def _in_place(self, name: str, buffer: np.ndarray) -> bool:
        info = np.zeros_like(self.sizes)
        self._run(name, "L", self.sizes, (buffer, self.offsets), self.sizes, info)
        return not info.any()

    def factor(self, buffer: np.ndarray) -> bool:
        """Overwrite each block with its Cholesky factor L, and say whether all exist."""
        return self._in_place("dpotrf", buffer)

    def invert(self, factors: np.ndarray) -> None:
        """Overwrite each factor with the inverse of its matrix."""
        self._in_place("dpotri", factors)

    def _triangular(self, name: str, factors: np.ndarray, R: np.ndarray, flip: str) -> np.ndarray:
        out, k = np.array(R, dtype=float, order="C"), R.shape[1]
        matrix, columns = (factors, self.offsets), (out, self.starts * k)
        if k:
            self._run(name, "R", "L", flip, "N", k, self.sizes, 1.0, matrix, self.sizes, columns, k)
        return out

    def solve(self, factors: np.ndarray, R: np.ndarray, transposed: bool = False) -> np.ndarray:
        """Return L⁻¹R, or L⁻ᵀR."""
        if R.shape[1] != 1:
            return self._triangular("dtrsm", factors, R, "N" if transposed else "T")
        out, matrix = np.array(R, dtype=float, order="C"), (factors, self.offsets)
        flip = "T" if transposed else "N"
        self._run("dtrsv", "L", flip, "N", self.sizes, matrix, self.sizes, (out, self.starts), 1)
        return out

    def solve_ragged(self, factors: np.ndarray, vectors: np.ndarray, counts: np.ndarray) -> None:
        """Overwrite each v with L⁻¹v. `vectors` holds `counts` of them for each block in turn."""
        lengths = counts * self.sizes.astype(np.int64)
        matrix, columns = (factors, self.offsets), (vectors, np.cumsum(lengths) - lengths)
        shape = self.sizes, counts.astype(np.int32)
        self._run("dtrsm", "L", "L", "N", "N", *shape, 1.0, matrix, self.sizes, columns, self.sizes)

    def add_outer(self, buffer: np.ndarray, keep: float, A: np.ndarray) -> None:
        """Overwrite each block M with keep · M + A Aᵀ."""
        A, k = np.ascontiguousarray(A), A.shape[1]
        rows, matrix = (A, self.starts * k), (buffer, self.offsets)
        self._run("dsyrk", "L", "T", self.sizes, k, 1.0, rows, k, float(keep), matrix, self.sizes)

    def colour(self, buffer: np.ndarray, normals: np.ndarray) -> np.ndarray:
        """Return draws whose covariance is the matrix, which may be singular and is overwritten.

        A pivoted Cholesky factor stops where what is left is rounding error.
        """
        n, matrix = len(self.block_of), (buffer, self.offsets)
        pivots, work = np.zeros(n, np.int32), np.empty(2 * n)
        ranks, info = np.zeros_like(self.sizes), np.zeros_like(self.sizes)
        places = (pivots, self.starts), ranks, -1.0, (work, 2 * self.starts)
        self._run("dpstrf", "L", self.sizes, matrix, self.sizes, *places, info)
        first = self.starts[self.block_of]
        inside = np.arange(n) - first < ranks[self.block_of]
        draws = np.empty_like(normals)
        draws[first + pivots - 1] = self._triangular(
            "dtrmm", buffer, normals * inside[:, None], "T"
        )
        return draws
