"""What formulas need, beyond NumPy, to serve plain, double-double and recorded arrays alike."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pmgp.jit import extended, traced
from pmgp.jit.compiled import Compiled, active
from pmgp.jit.elementary import add_logarithms
from pmgp.jit.extended import as_extended, is_extended
from pmgp.jit.traced import Traced

Array = np.ndarray
type Shape = int | tuple[int, ...]


class Precision:
    """Makes arrays of doubles. Any array that is written to comes from here, to be recorded."""

    def __call__(self, values: Any) -> Any:
        """Return `values` in this precision, to be read."""
        return values if isinstance(values, Traced) else np.asarray(values)

    def empty(self, shape: Shape) -> Any:
        return np.empty(shape) if active.recording is None else traced.empty(shape)

    def zeros(self, shape: Shape) -> Any:
        return np.zeros(shape) if active.recording is None else traced.full(shape, 0.0)

    def copy(self, values: Any) -> Any:
        out = self.empty(values.shape)
        out[...] = values
        return out


class _Extended(Precision):
    def __call__(self, values: Any) -> Any:
        return as_extended(values)

    def empty(self, shape: Shape) -> Any:
        return as_extended(np.empty(shape, complex))

    def zeros(self, shape: Shape) -> Any:
        return as_extended(np.zeros(shape, complex))


DOUBLE, EXTENDED = Precision(), _Extended()


def as_doubles(values: Any) -> Any:
    return values if isinstance(values, Traced) else extended.rounded(values)


def empty_beside(source: Any, shape: Shape) -> Any:
    """Return an uninitialised array that a recording takes as varying only if `source` is."""
    return traced.empty(shape) if isinstance(source, Traced) else np.empty(shape)


def contiguous(values: Any) -> Any:
    return values if values.flags.c_contiguous else values.copy()


def dot(a: Array, b: Array) -> Any:
    """Return Σ a · b. It avoids BLAS, whose threads chains would fight over."""
    if is_extended(a) or is_extended(b):
        return (a * b).sum()
    return np.einsum("i,i", a, b)


def log_sum(values: Array) -> Any:
    """Return Σ log values."""
    total = DOUBLE.zeros(1)
    add_logarithms(values.ravel(), total)
    return total.item()


def sums_by(codes: Array, values: Array, count: int) -> Array:
    """Return (count, …), whose row c is the sum of the rows i of `values` with codes[i] = c."""
    values = contiguous(values)
    totals = np.zeros_like(values, shape=(count, *values.shape[1:]), order="C")
    width = math.prod(values.shape[1:])
    _add_by(codes, values.reshape(len(codes), width), totals.reshape(count, width))
    return totals


@Compiled
def _add_by(codes: Array, values: Array, totals: Array) -> None:
    for i in range(codes.size):
        for j in range(values.shape[1]):
            totals[codes[i], j] += values[i, j]


def all_between(values: Any, low: float = -math.inf, high: float = math.inf) -> bool:
    """Whether low < values < high throughout. By default, whether they are finite."""
    if isinstance(values, Traced):
        return values.all_between(float(low), float(high))
    if isinstance(values, float):
        return low < values < high
    return not values.size or bool(low < values.min() and values.max() < high)


def all_finite(values: Any) -> bool:
    return all_between(as_doubles(values))


def is_varying(values: object) -> bool:
    """Whether a recording is running, and these values may differ in its replays."""
    return isinstance(values, Traced)


def read_only(values: Any) -> Any:
    """Lock an array that owns its memory, so that a recording can use it without a copy."""
    if isinstance(values, np.ndarray):
        values.flags.writeable = False
    return values


def peek(values: Any) -> Any:
    """Return the present values as a plain array. A replay does not check that they still hold."""
    return np.array(traced.present(values)) if isinstance(values, Traced) else values


def pinned(values: Any) -> Any:
    """Return the present values as a plain array. A replay with other values fails its guard."""
    if isinstance(values, Traced):
        whole = values.in_c_order()
        active.recording.are_equal(whole.array, active.recording.constant(whole.array))
    return peek(values)
