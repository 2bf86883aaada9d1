"""Validate the arguments that the formulas share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

MAX_ROWS = 10_000


def number(name: str, value: Any, above: float = 0.0, below: float = np.inf) -> float:
    """Require one real number strictly between the bounds."""
    if np.ndim(value) or np.asarray(value).dtype.kind not in "fiu":
        raise TypeError(f"{name} must be one fixed number, not {value!r}.")
    if not above < value < below:
        upper = "finite" if below == np.inf else f"less than {below:g}"
        raise ValueError(f"{name} must be greater than {above:g} and {upper}, not {value}.")
    return float(value)


def smoothness(alpha: Any) -> float:
    """Require α > 1/2, below which the eigenvalues j^(−2α) have no finite sum."""
    return number("alpha", alpha, above=0.5)


def normal_quantile(prob: float) -> float:
    """Give the z for which ±z holds ``prob`` of a standard normal."""
    return float(stats.norm.isf((1 - number("prob", prob, below=1)) / 2))


def check_rows(name: str, X: np.ndarray) -> np.ndarray:
    """Refuse inputs whose square matrix would be too large."""
    if len(X) > MAX_ROWS:
        raise ValueError(
            f"{name} has {len(X):,} rows, but this function forms a matrix for them and takes "
            f"at most {MAX_ROWS:,}. Pass fewer rows."
        )
    return X


def vector(name: str, values: ArrayLike, length: int, each: str) -> np.ndarray:
    """Require ``length`` finite numbers, as a vector or a column."""
    values = np.asarray(values, dtype=float)
    if values.shape not in [(length,), (length, 1)]:
        raise ValueError(
            f"{name} has shape {values.shape}. It must hold {length} values: one for each {each}."
        )
    if not np.isfinite(values).all():
        position = np.flatnonzero(~np.isfinite(values))[0]
        raise ValueError(
            f"{name} is {values.flat[position]} at {each} {position}. Every value must be finite."
        )
    return values.ravel()


def call(name: str, function: Callable, X: np.ndarray) -> np.ndarray:
    """Evaluate a user's function of the inputs."""
    return vector(f"The result of {name}", function(X.copy()), len(X), "input")
