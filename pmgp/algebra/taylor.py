"""Arithmetic on truncated Taylor series in two variables, shaped (a + 1, b + 1, …).

The variables move the left and the right input of a kernel, so coefficients give its derivatives.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

Array = np.ndarray


def times(first: Array, second: Array) -> Array:
    rows, columns = first.shape[:2]
    if rows == columns == 1:
        return first * second
    product = np.zeros(np.broadcast_shapes(first.shape, second.shape))
    for a, b in np.ndindex(rows, columns):
        product[a:, b:] += first[a, b] * second[: rows - a, : columns - b]
    return product


def constant(value: Array | float, shape: tuple[int, ...]) -> Array:
    series = np.zeros(shape)
    series[0, 0] = value
    return series


def ends(here: Array, there: Array) -> tuple[Array, Array]:
    """Return series in the left variable alone and in the right one alone as series in both."""
    left, right = np.zeros((2, len(here), len(there), *here.shape[1:]))
    left[:, 0], right[0, :] = here, there
    return left, right


def powers(series: Array) -> list[Array]:
    """Return δ⁰, δ¹, … for δ = series − its constant, as far as they are not zero."""
    result = [constant(1.0, series.shape)]
    for _ in range(series.shape[0] + series.shape[1] - 2):
        result.append(times(result[-1], series - constant(series[0, 0], series.shape)))
    return result


def compose(derivative: Callable[[Array, int], Array], series: Array) -> Array:
    """Return f(series), where `derivative(x, j)` is the j-th derivative of f at x."""
    if series.shape[:2] == (1, 1):
        return derivative(series, 0)
    total = np.zeros_like(series)
    for j, power in enumerate(powers(series)):
        total += power * (derivative(series[0, 0], j) / math.factorial(j))
    return total


def cosine(x: Array, j: int) -> Array:
    return (np.sin(x) if j % 2 else np.cos(x)) * (1, -1, -1, 1)[j % 4]


def sine(x: Array, j: int) -> Array:
    return cosine(x, j + 3)
