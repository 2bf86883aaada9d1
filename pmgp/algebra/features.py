"""Products of finite leaves as Φ Φᵀ."""

from __future__ import annotations

import math

import numpy as np

from pmgp.algebra import taylor
from pmgp.algebra.leaf import Cuts, Leaf
from pmgp.algebra.points import Gradient, Points

Array = np.ndarray

# A lengthscale that needs more harmonics than this has no use for a series.
MOST_HARMONICS = 20_000


def width(leaves: tuple[Leaf, ...], points: Points, cuts: Cuts) -> int:
    """Return the number of features in the product of these leaves."""
    return math.prod(leaf.feature_count(points, cuts) for leaf in leaves)


class Loadings:
    """The features of a product of leaves: the Kronecker product of theirs, row by row."""

    def __init__(self, leaves: tuple[Leaf, ...], points: Points, data: Points, cuts: Cuts) -> None:
        self.leaves, self.points = leaves, points
        self.parts = [leaf.features(points, data, cuts) for leaf in leaves]
        order, n = points.order, len(points)
        series = self.parts[0][0] if leaves else taylor.constant(1.0, (order + 1, 1, n, 1))[:, 0]
        for part, _ in self.parts[1:]:
            product = taylor.times(series[:, None, :, :, None], part[:, None, :, None, :])
            series = product.reshape(order + 1, n, -1)
        self.series = series

    @property
    def values(self) -> Array:
        return self.points.derivative(self.series)

    def pull(self, adjoint: Array, gradient: Gradient) -> None:
        n, count = len(adjoint), len(self.parts)
        # Each leaf's features lie along an axis of their own.
        factors = [
            series[0].reshape(n, *(-1 if axis == place else 1 for axis in range(count)))
            for place, (series, _) in enumerate(self.parts)
        ]
        adjoint = adjoint.reshape(n, *(series.shape[2] for series, _ in self.parts))
        for place, (leaf, (_, pull)) in enumerate(zip(self.leaves, self.parts, strict=True)):
            if gradient.wants(leaf):
                others = [axis for axis in range(count) if axis != place]
                share = math.prod((factors[axis] for axis in others), start=adjoint)
                pull(share.sum(axis=tuple(1 + x for x in others)) if others else share, gradient)
