"""Bands on the scale of a monotone function of f."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pmgp.graphs.evaluator import unknowns
from pmgp.graphs.interpreter import interpret

Array = np.ndarray

# The trapezoid rule on a normal density.
_NODES = np.linspace(-9, 9, 73)
_WEIGHTS = np.exp(-(_NODES**2) / 2) / np.exp(-(_NODES**2) / 2).sum()


class Transform:
    """A function written in NumPy or in PyTensor, applied to each entry."""

    def __init__(self, function: Any) -> None:
        if not callable(function):
            raise TypeError(f"transform is {function!r}. Pass a function, such as np.exp.")
        self.function: Callable[[Array], Array] = function
        with np.errstate(all="ignore"):
            tried = function(np.array([0.25, 0.5]))
        if isinstance(tried, Variable):
            if unknowns([tried]):
                raise ValueError(
                    "transform uses a random variable. Put that into mean_func or cov_func, or "
                    "apply it to post.draw(Xnew)."
                )
            f = pt.dvector()
            self.function = interpret([f], function(f))
        if np.shape(self.function(np.array([0.25, 0.5]))) != (2,):
            raise ValueError("transform must give one value for each that it gets, as np.exp does.")

    def __call__(self, values: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(self.function(values.ravel()), float).reshape(values.shape)

    def mean(self, means: Array, scales: Array, df: Array) -> Array:
        """Return its mean under the mixture, whose parts run along the first axis."""
        if np.isfinite(df).any():
            raise ValueError(
                "With scale_prior the posterior is Student-t, and a transform of it may have no "
                "mean. Apply the function to the band's lower and upper yourself."
            )
        parts = (
            w * self(means + x * scales).mean(axis=0) for x, w in zip(_NODES, _WEIGHTS, strict=True)
        )
        return np.sum(list(parts), axis=0)

    def edges(self, lower: Array, upper: Array) -> tuple[Array, Array]:
        values = self(np.linspace(lower, upper, 17))
        steps, rounding = np.diff(values, axis=0), 1e-12 * np.abs(values[1:])
        if np.isnan(values).any() or (np.any(steps > rounding) and np.any(steps < -rounding)):
            raise ValueError(
                "transform must be defined, and monotone, across the band. For any other function, "
                "apply it to post.draw(Xnew)."
            )
        return np.minimum(values[0], values[-1]), np.maximum(values[0], values[-1])
