"""The dot product of rows that PyTensor computes: features, or a scaling of each input."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pmgp.algebra import pair_loops
from pmgp.algebra.leaf import Cuts, Evaluated, Leaf
from pmgp.algebra.pairs import PairList, coordinates
from pmgp.algebra.points import Gradient, Points

Array = np.ndarray


class DotProduct(Leaf):
    is_dot_product = True

    def evaluate(self, left: Points, right: Points, pairs: PairList) -> Evaluated:
        here, there = (right.number(coordinates(each, self)) for each in (left, right))
        value = np.empty_like(there, shape=pairs.size)
        pair_loops.dot_products(pairs.ranges, here, there, value)

        def pull(adjoint: Array, gradient: Gradient) -> None:
            if self.slot in gradient.wanted:
                pulled = right.number.zeros(there.shape)
                pair_loops.pull_coordinates(pairs.ranges, there, adjoint, 0.0, pulled)
                gradient.add_rows(right, self, pulled.T)

        return value, pull

    def matrix_with(self, xp: Any, inputs: Any, points: Points) -> Any:
        return inputs @ inputs.T

    def smoothness(self, points: Points) -> float:
        return math.inf

    def expand(self, points: Points, here: Array, there: Array) -> Array:
        return np.einsum("anp,bnp->abn", here, there)

    @property
    def is_finite(self) -> bool:
        return True

    def feature_count(self, points: Points, cuts: Cuts) -> int:
        return points.inputs(self).shape[1]

    def features(self, points: Points, data: Points, cuts: Cuts) -> Evaluated:
        return points.series(self), lambda by, gradient: gradient.add_rows(points, self, by)


class GroupAmplitude(DotProduct):
    """A `ByGroup`'s amplitude. It scales a term's weights, and is not one of their features."""
