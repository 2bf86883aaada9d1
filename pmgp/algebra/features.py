"""Products of finite leaves as Φ Φᵀ."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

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


class FeatureProduct:
    """The features of a product of leaves: the Kronecker product, row by row, of theirs.

    Each of `parts` is a Taylor series (order + 1, n, p), and the function that adds its gradient.
    """

    def __init__(self, parts: Sequence[tuple[Array, Any]], order: int, n: int) -> None:
        self.parts = parts
        series = parts[0][0] if parts else taylor.constant(1.0, (order + 1, 1, n, 1))[:, 0]
        for part, _ in parts[1:]:
            product = taylor.times(series[:, None, :, :, None], part[:, None, :, None, :])
            series = product.reshape(order + 1, n, -1)
        self.series = series

    def pull(self, leaves: Sequence[Leaf], adjoint: Array, gradient: Gradient) -> None:
        """Add to `gradient`, given the adjoint of the values and the leaf of each part."""
        if not any(map(gradient.wants, leaves)):
            return
        n, count = len(adjoint), len(self.parts)
        # Each leaf's features lie along an axis of their own.
        factors = [
            series[0].reshape(n, *(-1 if axis == place else 1 for axis in range(count)))
            for place, (series, _) in enumerate(self.parts)
        ]
        adjoint = adjoint.reshape(n, *(series.shape[2] for series, _ in self.parts))
        for place, (leaf, (_, pull)) in enumerate(zip(leaves, self.parts, strict=True)):
            if gradient.wants(leaf):
                others = [axis for axis in range(count) if axis != place]
                share = math.prod((factors[axis] for axis in others), start=adjoint)
                pull(share.sum(axis=tuple(1 + x for x in others)) if others else share, gradient)


def basis_of(
    leaves: Sequence[Leaf], points: Points, cuts: Cuts, data: Points | None = None
) -> Array:
    """Return the product of these leaves' bases, (n, count), at the data or at other points.

    The features are this times `sds_of`. Most parameters move those alone, which costs no rows.
    """
    bases = [(x.basis(points, points if data is None else data, cuts), None) for x in leaves]
    return points.derivative(FeatureProduct(bases, points.order, len(points)).series)


def sds_of(leaves: Sequence[Leaf], points: Points, cuts: Cuts) -> FeatureProduct:
    """Return the prior sds of the weights on `basis_of`, as one row of features."""
    return FeatureProduct([leaf.basis_sds(points, cuts) for leaf in leaves], 0, 1)


class Loadings(FeatureProduct):
    """The features Φ of a product of leaves at `points`. Bumps are placed to cover `data`."""

    def __init__(self, leaves: Sequence[Leaf], points: Points, data: Points, cuts: Cuts) -> None:
        super().__init__(
            [x.features(points, data, cuts) for x in leaves], points.order, len(points)
        )
        self.points = points

    @property
    def values(self) -> Array:
        return self.points.derivative(self.series)
