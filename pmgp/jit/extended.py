"""NumPy arrays of double-double numbers, so that one formula serves both precisions."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import numpy as np
from numba.extending import register_jitable

from pmgp.jit.compiled import Compiled
from pmgp.jit.extended_type import double_double

_BINARY = {np.add: 0, np.subtract: 1, np.multiply: 2, np.divide: 3}
_UNARY = {np.exp: 0, np.expm1: 1, np.cos: 2, np.sin: 3, np.sqrt: 4, np.log1p: 5}
_LOG_2 = (0.6931471805599453, 2.3190468138462996e-17)
_TWO_PI = (6.283185307179586, 2.4492935982947064e-16)
# 1/11!, 1/10!, …, 1, each as a double and the rest.
_EXP_SERIES = tuple(
    (float(each), float(each - Fraction(float(each))))
    for each in (Fraction(1, math.factorial(j)) for j in range(11, 0, -1))
)


class ExtendedArray(np.ndarray):
    """Complex storage whose real part is the value as a double, and imaginary part the rest.

    Arithmetic, `sum` and a few elementary functions keep 32 digits. Functions that drop the
    subclass, such as `np.where` and `np.stack`, must not be used: assign into slices.
    """

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        out = options.pop("out", None)
        result: np.ndarray
        if ufunc is np.add and method == "reduce":
            result = _sum(as_extended(inputs[0]), options.get("axis"))
        elif method != "__call__" or options:
            return NotImplemented
        elif ufunc is np.negative:
            result = -1.0 * self
        elif ufunc is np.matmul:
            result = _matmul(*map(as_extended, inputs))
        elif ufunc is np.square or (ufunc is np.power and inputs[1] == 2):
            result = self * self
        elif ufunc in _BINARY or ufunc in _UNARY:
            result = np.empty(np.broadcast(*inputs).shape, complex).view(ExtendedArray)
            flat = [np.broadcast_to(as_extended(each), result.shape).ravel() for each in inputs]
            if ufunc in _BINARY:
                _binary(_BINARY[ufunc], *flat, result.reshape(-1))
            else:
                _unary(_UNARY[ufunc], *flat, result.reshape(-1))
        else:
            return NotImplemented
        if out is None:
            return result
        out[0][...] = result
        return out[0]

    def __getitem__(self, index: Any) -> Any:
        # A lone element would come back as a complex scalar, with complex arithmetic.
        return as_extended(super().__getitem__(index))


def as_extended(values: Any) -> ExtendedArray:
    """Return `values` as double-double numbers."""
    return np.asarray(values, dtype=complex).view(ExtendedArray)


def rounded(values: Any) -> np.ndarray:
    """Return doubles or double-doubles as doubles."""
    return np.asarray(values).real


def _sum(values: ExtendedArray, axis: int | None) -> ExtendedArray:
    lined = values.reshape(-1) if axis is None else np.moveaxis(values, axis, -1)
    totals = as_extended(np.zeros(lined.shape[:-1]))
    _add_rows(np.ascontiguousarray(lined).reshape(totals.size, lined.shape[-1]), totals.reshape(-1))
    return totals


def _matmul(left: ExtendedArray, right: ExtendedArray) -> ExtendedArray:
    """Multiply matrices, or stacks of them."""
    stack = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    result = as_extended(np.zeros((*stack, left.shape[-2], right.shape[-1])))
    flat = (
        np.array(np.broadcast_to(each, stack + each.shape[-2:]), order="C").reshape(
            math.prod(stack), *each.shape[-2:]
        )
        for each in (left, right)
    )
    _add_products(*flat, result.reshape(math.prod(stack), *result.shape[-2:]))
    return result


@Compiled
def _add_products(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    for matrix in range(out.shape[0]):
        for i in range(out.shape[1]):
            total = out[matrix, i]
            for k in range(left.shape[2]):
                weight, row = left[matrix, i, k], right[matrix, k]
                for j in range(total.size):
                    total[j] += weight * row[j]


def is_extended(values: np.ndarray) -> bool:
    return values.dtype.kind == "c"


@Compiled
def _add_rows(values: np.ndarray, totals: np.ndarray) -> None:
    for i in range(values.shape[0]):
        for j in range(values.shape[1]):
            totals[i] += values[i, j]


@Compiled
def _binary(operation: int, a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    for i in range(out.size):
        if operation == 0:
            out[i] = a[i] + b[i]
        elif operation == 1:
            out[i] = a[i] - b[i]
        elif operation == 2:
            out[i] = a[i] * b[i]
        else:
            out[i] = a[i] / b[i]


@register_jitable
def _exponential(x: Any) -> tuple[Any, Any]:
    """Return exp(x) and exp(x) − 1: Taylor's series on a small argument, then doubling."""
    if x.hi < -700.0:
        return double_double(0.0, 0.0), double_double(-1.0, 0.0)
    power = np.rint(x.hi / _LOG_2[0])
    small = (x - double_double(_LOG_2[0], _LOG_2[1]) * power) * 2.0**-6
    excess = double_double(0.0, 0.0)
    for high, low in _EXP_SERIES:
        excess = small * (excess + double_double(high, low))
    for _ in range(6):
        excess = excess * (excess + 2.0)
    value = (excess + 1.0) * 2.0**power
    return value, excess if power == 0.0 else value - 1.0


@register_jitable
def _rotation(x: Any) -> tuple[Any, Any]:
    """Return cos(x) and sin(x), in the same way."""
    small = (x - double_double(_TWO_PI[0], _TWO_PI[1]) * np.rint(x.hi / _TWO_PI[0])) * 2.0**-6
    deficit, sine = double_double(0.0, 0.0), double_double(0.0, 0.0)
    for term in range(17, 0, -1):
        deficit, sine = small * sine / float(term), small * (1.0 - deficit) / float(term)
    for _ in range(6):
        deficit, sine = 2.0 * sine * sine, 2.0 * sine * (1.0 - deficit)
    return 1.0 - deficit, sine


@Compiled
def _unary(operation: int, x: np.ndarray, out: np.ndarray) -> None:
    for i in range(out.size):
        if operation < 2:
            out[i] = _exponential(x[i])[operation]
        elif operation < 4:
            out[i] = _rotation(x[i])[operation - 2]
        elif operation == 5:
            # One of Newton's steps doubles the digits.
            rough = double_double(math.log1p(x[i].hi), 0.0)
            value, excess = _exponential(rough)
            out[i] = rough + (x[i] - excess) / value
        else:
            root = double_double(math.sqrt(x[i].hi), 0.0)
            out[i] = (root + x[i] / root) * 0.5 if root.hi > 0.0 else root
