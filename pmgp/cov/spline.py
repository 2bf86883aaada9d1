"""The kernel of a penalised cubic regression spline."""

from __future__ import annotations

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.tensor import TensorLike, TensorVariable
from scipy import interpolate, linalg

from pmgp.cov.arguments import ActiveDims, active_columns, check_columns
from pmgp.cov.features import FiniteFeatures
from pmgp.data.tables import numbers
from pmgp.graphs.interpreter import interpret
from pmgp.jit.threads import one_blas_thread

Array = np.ndarray
MOST_KNOTS = 1000


class Spline(FiniteFeatures):
    """Natural cubic splines on given knots, with the prior density exp(−½ ∫ f″(x)² dx).

    The curves are linear beyond the outer knots. The straight line is not part of the kernel: at
    the knots, every curve has a mean of 0 and a least-squares slope of 0. With a constant and a
    line added, it is mgcv's ``bs="cr"``, and the noise variance over the kernel's factor is the
    smoothing parameter.

    Parameters
    ----------
    input_dim : int
        Number of columns of ``X``.
    knots : array
        From 3 to 1,000 distinct numbers, such as quantiles of the column.
    active_dims : list of int or str, optional
        The one column to use.

    Examples
    --------
    >>> Spline(1, knots=[0, 1, 2])([[0.0], [1.0]]).eval(mode="FAST_COMPILE").round(3).tolist()
    [[0.019, -0.037], [-0.037, 0.074]]
    """

    def __init__(self, input_dim: int, knots: ArrayLike, active_dims: ActiveDims = None) -> None:
        super().__init__(input_dim, active_dims)
        check_columns(self, single=True)
        self.knots = np.sort(numbers("knots", knots).ravel())
        if not 3 <= len(self.knots) <= MOST_KNOTS:
            raise ValueError(
                f"knots has {len(self.knots):,} value(s). Pass from 3 to {MOST_KNOTS:,} positions, "
                "such as np.quantile(x, np.linspace(0, 1, 20))."
            )
        if not (np.isfinite(self.knots).all() and np.diff(self.knots).all()):
            raise ValueError("knots has a repeat, NaN or infinity. Pass distinct finite numbers.")
        with one_blas_thread:
            self._pieces = _pieces(self.knots)

    def basis(self, X: TensorLike) -> TensorVariable:
        x = active_columns(self, X)
        piece = (x >= self.knots).sum(axis=1)
        along = x - pt.constant(np.append(self.knots[0], self.knots))[piece, None]
        total, *others = (pt.constant(each)[piece] for each in self._pieces)
        for coefficients in others:
            total = total * along + coefficients
        return total

    def weight_factor(self) -> TensorVariable:
        return pt.constant(np.ones(len(self.knots) - 2))

    def mean_variance(self, x: Array) -> float:
        """Give the kernel's variance, averaged over these values of its column.

        Examples
        --------
        >>> round(Spline(1, knots=[0, 1, 2]).mean_variance(np.array([0.0, 2.0])), 3)
        0.019
        """
        variances = self.diag(np.tile(x[:, None], self.input_dim))
        return float(interpret([], variances)().mean())


def _pieces(knots: Array) -> Array:
    """Return the basis's cubics, (4, knots + 1, knots − 2), from the line on the left onwards.

    Each has the highest power first, in the distance from the knot at which it starts.
    """
    # f″ is linear between its values at the inner knots, and ∫ f″² is a quadratic form in those.
    gaps = np.diff(knots)
    beside = np.diag(gaps[1:-1] / 6, 1)
    root = linalg.cholesky(np.diag((gaps[:-1] + gaps[1:]) / 3) + beside + beside.T)
    bends = np.pad(linalg.solve_triangular(root, np.eye(len(root))), ((1, 1), (0, 0)))
    pieces = np.stack([np.diff(bends, axis=0) / gaps[:, None], bends[:-1]])
    curves = interpolate.PPoly(pieces, knots).antiderivative(2)

    values, centred = curves(knots), knots - knots.mean()
    slope = centred @ values / (centred @ centred)
    values = values - values.mean(axis=0) - np.outer(centred, slope)
    starts = np.r_[0, : len(knots)]
    found = np.pad(curves.c, ((0, 0), (1, 1), (0, 0)))
    found[2], found[3] = (curves(knots, 1) - slope)[starts], values[starts]

    # Functions that are orthogonal at the knots keep the solvers' digits. Their signs are fixed.
    left, _, turn = linalg.svd(values, full_matrices=False)
    largest = np.argmax(np.abs(left) * np.linspace(1, 1.001, len(left))[:, None], axis=0)
    return found @ (turn.T * np.sign(left[largest, np.arange(len(turn))]))
