"""Make a kernel from a plain function of two points."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pytensor.tensor as pt
from pymc.gp.cov import Covariance
from pytensor.graph.replace import vectorize_graph
from pytensor.tensor import TensorLike, TensorVariable

from pmgp.cov.arguments import ActiveDims, active_columns, check_columns
from pmgp.cov.term import TakesNames
from pmgp.graphs.interpreter import interpret, known_shape
from pmgp.graphs.tensors import as_tensor

_HOW_TO_WRITE = (
    "Write it with operators and pytensor.tensor: pt.exp for math.exp, pt.switch for if, "
    "pt.eq for ==."
)


class FunctionKernel(TakesNames, Covariance):
    """The kernel that `from_function` returns."""

    def __init__(self, k: Callable, input_dim: int, active_dims: ActiveDims = None) -> None:
        super().__init__(input_dim, active_dims)
        check_columns(self)
        self.k = k
        self._pair = [pt.tensor(dtype="float64", shape=(self.n_dims,)) for _ in range(2)]
        try:
            value = as_tensor("The result of k", k(*self._pair))
        except Exception as error:
            raise TypeError(f"PyTensor cannot trace k(x, x′): {error}. {_HOW_TO_WRITE}") from error
        if value.ndim and known_shape(value) != (1,) * value.ndim and not all(value.broadcastable):
            raise ValueError(
                "k(x, x′) returned more than one value. It takes two points, each a vector of "
                f"{self.n_dims} value(s), and must return a scalar: sum over the columns."
            )
        self._value = value.sum() if value.ndim else value
        self._compare_with_numpy()

    def _compare_with_numpy(self) -> None:
        """Catch ``x == y``, which traces without complaint and is always False."""
        tie = np.ones(self.n_dims), np.ones(self.n_dims)
        direct = None
        with suppress(Exception), np.errstate(all="ignore"):  # k need not accept arrays at all
            direct = np.asarray(self.k(*tie), dtype=float)
        if direct is not None:
            traced = interpret(self._pair, self._value)(*tie)
            if not np.allclose(direct, traced, atol=0, equal_nan=True):
                raise TypeError(f"k(x, x′) gives other values when traced. {_HOW_TO_WRITE}")

    def _over(self, X: TensorVariable, Xs: TensorVariable) -> TensorVariable:
        value = vectorize_graph(self._value, dict(zip(self._pair, (X, Xs), strict=True)))
        # k may ignore one of its arguments, or both.
        return value + pt.zeros_like(X[..., 0] + Xs[..., 0])

    def full(self, X: TensorLike, Xs: TensorLike | None = None) -> TensorVariable:
        X = active_columns(self, X)
        return self._over(X[:, None], (X if Xs is None else active_columns(self, Xs))[None])

    def diag(self, X: TensorLike) -> TensorVariable:
        X = active_columns(self, X)
        return self._over(X, X)


def from_function(k: Callable, input_dim: int, active_dims: ActiveDims = None) -> Covariance:
    """Turn a function of two points into a covariance function.

    Nothing makes ``k`` a valid kernel: test the result with `check`.

    Parameters
    ----------
    k : callable
        Takes two vectors, the active columns of two rows, and returns a scalar. Write it with
        ``pytensor.tensor``; it may use random variables.
    input_dim : int
        Number of columns of ``X``.
    active_dims : list of int or str, optional
        The columns to use.

    Examples
    --------
    >>> cauchy = from_function(lambda x, y: 1 / (1 + pt.sum((x - y) ** 2)), input_dim=1)
    >>> cauchy([[0.0], [1.0]]).eval(mode="FAST_COMPILE").tolist()
    [[1.0, 0.5], [0.5, 1.0]]
    """
    return FunctionKernel(k, input_dim, active_dims)
