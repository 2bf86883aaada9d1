"""The loops that NumPy's operations are recorded as.

An operand is a strided matrix: its address, and its strides between and along rows, in doubles.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from scipy import special

from pmgp.jit.addresses import doubles_at, words_at
from pmgp.jit.compiled import Compiled, compiled_sums, inlined
from pmgp.jit.elementary import digamma, erfcx, exp, log_gamma

type Operand = tuple[int, int, int]

_PART = 1024

# Set in each variant's copy of this module's globals.
_FUNCTION: Any = None

# The ufuncs that can be recorded, each with a function that Numba compiles to the same values.
UFUNCS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.positive: operator.pos,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
    np.equal: operator.eq,
    np.exp: exp,
    special.gammaln: log_gamma,
    special.digamma: digamma,
    special.erf: math.erf,
    special.erfc: math.erfc,
    special.erfcx: erfcx,
    **{each: each for each in (np.absolute, np.sign, np.maximum, np.minimum, np.fmod)},
    **{each: each for each in (np.floor, np.rint, np.trunc, np.isnan, np.isinf, np.isfinite)},
    **{each: each for each in (np.sqrt, np.power, np.log, np.log1p, np.expm1, np.logaddexp)},
    **{each: each for each in (np.cos, np.sin, np.tan, np.arctan, np.cosh, np.sinh, np.tanh)},
}


@inlined
def _row(operand: Operand, i: int) -> Any:
    return doubles_at(operand[0] + 8 * i * operand[1])


def _unary(rows: int, count: int, out: Operand, a: Operand) -> None:
    for i in range(rows):
        z, x = _row(out, i), _row(a, i)
        if out[2] == a[2] == 1:
            for j in range(count):
                z[j] = _FUNCTION(x[j])
        else:
            for j in range(count):
                z[j * out[2]] = _FUNCTION(x[j * a[2]])


def _binary(rows: int, count: int, out: Operand, a: Operand, b: Operand) -> None:
    for i in range(rows):
        z, x, y = _row(out, i), _row(a, i), _row(b, i)
        if out[2] == a[2] == 1 and b[2] == 0:
            second = y[0]
            for j in range(count):
                z[j] = _FUNCTION(x[j], second)
        else:
            # LLVM adds a version of this loop for strides of 1.
            for j in range(count):
                z[j * out[2]] = _FUNCTION(x[j * a[2]], y[j * b[2]])


@cache
def elementwise(ufunc: np.ufunc) -> Compiled:
    loop = _unary if ufunc.nin == 1 else _binary
    return Compiled(loop, variant=ufunc.__name__, _FUNCTION=UFUNCS[ufunc])


@Compiled
def select(rows: int, count: int, out: Operand, test: Operand, a: Operand, b: Operand) -> None:
    for i in range(rows):
        z, t, x, y = _row(out, i), _row(test, i), _row(a, i), _row(b, i)
        for j in range(count):
            z[j * out[2]] = x[j * a[2]] if t[j * test[2]] != 0.0 else y[j * b[2]]


@Compiled
def fill(out: int, count: int, value: float) -> None:
    for j in range(count):
        doubles_at(out)[j] = value


@compiled_sums
def add_products(rows: int, count: int, out: Operand, a: Operand, b: Operand) -> None:
    """out += a · b. Where `out` has a stride of 0, that is a sum."""
    for i in range(rows):
        z, x, y = _row(out, i), _row(a, i), _row(b, i)
        for j in range(count if out[2] else 0):
            z[j * out[2]] += x[j * a[2]] * y[j * b[2]]
        # A long sum goes in parts, or its rounding would show in the log density.
        for start in range(0, 0 if out[2] else count, _PART):
            total, stop = 0.0, min(start + _PART, count)
            if b[2]:
                for j in range(start, stop):
                    total += x[j * a[2]] * y[j * b[2]]
            else:
                for j in range(start, stop):
                    total += x[j * a[2]] * y[0]
            z[0] += total


@Compiled
def move(count: int, out: int, source: int, places: int, gather: bool) -> None:
    """Copy from the `places` of the source if `gather`, or else to those of `out`."""
    z, x, at = doubles_at(out), doubles_at(source), words_at(places)
    if gather:
        for j in range(count):
            z[j] = x[at[j]]
    else:
        for j in range(count):
            z[at[j]] = x[j]


@Compiled
def least(count: int, sign: float, source: int, out: int) -> None:
    """Find the least entry, or with a `sign` of −1 the greatest. Any NaN wins."""
    x, found = doubles_at(source), np.inf
    for j in range(count):
        found = sign * x[j] if sign * x[j] < found or x[j] != x[j] else found
    doubles_at(out)[0] = sign * found


@Compiled
def all_between(count: int, source: int, low: float, high: float) -> bool:
    """Whether low < x < high throughout."""
    x, inside = doubles_at(source), True
    for j in range(count):
        inside &= (x[j] > low) & (x[j] < high)
    return inside
