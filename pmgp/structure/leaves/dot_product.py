"""The dot product of rows that PyTensor computes: features, or a scaling of each input."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from pmgp.algebra import pair_loops
from pmgp.algebra.leaf import Cuts, Evaluated, Leaf
from pmgp.algebra.pairs import PairList, coordinates
from pmgp.algebra.points import Gradient, Points
from pmgp.jit.arrays import contiguous

Array = np.ndarray


class DotProduct(Leaf):
    is_dot_product = scales_state = True
    effort = 0.5

    def _values(self, points: Points) -> Array:
        """Return the features as p × n."""
        return coordinates(points, self)

    def evaluate(self, left: Points, right: Points, pairs: PairList) -> Evaluated:
        here, there = (right.number(self._values(each)) for each in (left, right))
        value = np.empty_like(there, shape=pairs.size)
        pair_loops.dot_products(pairs.ranges, here, there, value)

        def pull(adjoint: Array, gradient: Gradient) -> None:
            if gradient.wants(self):
                pulled = right.number.zeros(there.shape)
                pair_loops.pull_coordinates(pairs.ranges, there, adjoint, 0.0, pulled)
                self._pull(right, pulled.T, gradient)

        return value, pull

    def _pull(self, points: Points, adjoint: Array, gradient: Gradient) -> None:
        gradient.add_rows(points, self, adjoint)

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
        return points.series(self), partial(self._pull, points)

    def sides(self, points: Points) -> tuple[Evaluated, Evaluated]:
        return (self.features(points, points, {}),) * 2

    def basis_slots(self) -> tuple[int, ...]:
        return (self.slot,)

    def basis(self, points: Points, data: Points, cuts: Cuts) -> Array:
        return points.series(self)

    def basis_sds(self, points: Points, cuts: Cuts) -> Evaluated:
        return np.ones((1, 1, self.feature_count(points, cuts))), lambda *_: None


class WeightedProduct(DotProduct):
    """k = Σⱼ sⱼ² φⱼ(x) φⱼ(x′). The sds s have their own slot, so the basis φ may be fixed."""

    parameter_names = may_be_zero = matrices = ("sds",)

    def basis_sds(self, points: Points, cuts: Cuts) -> Evaluated:
        slot, count = self.slot_of("sds"), self.feature_count(points, cuts)
        if points.values[slot].size not in (1, count):
            raise ValueError(
                f"{self.name} has {count} features but {points.values[slot].size} prior variances. "
                "Pass one for each feature."
            )
        sds = np.broadcast_to(points.values[slot], (1, 1, count))
        return sds, lambda adjoint, gradient: gradient.add(slot, adjoint)

    def features(self, points: Points, data: Points, cuts: Cuts) -> Evaluated:
        return points.series(self) * self.basis_sds(points, cuts)[0], partial(self._pull, points)

    def _pull(self, points: Points, adjoint: Array, gradient: Gradient) -> None:
        sds, pull_sds = self.basis_sds(points, {})
        pull_sds((adjoint * points.inputs(self)).sum(axis=0), gradient)
        if self.slot in gradient.wanted:
            gradient.add_rows(points, self, adjoint * sds[0])

    def _values(self, points: Points) -> Array:
        if (self, "values") not in points.memo:
            points.memo[self, "values"] = contiguous(
                (points.inputs(self) * self.basis_sds(points, {})[0][0]).T
            )
        return points.memo[self, "values"]

    def expand(self, points: Points, here: Array, there: Array) -> Array:
        return super().expand(points, here * points.values[self.slot_of("sds")] ** 2, there)


class GroupAmplitude(DotProduct):
    """A `ByGroup`'s amplitude. It scales a term's weights, and is not one of their features."""
