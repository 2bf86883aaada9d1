"""k = 1 where a column is equal, and 0 elsewhere."""

from __future__ import annotations

import numpy as np

from pmgp.algebra.leaf import Cuts, Evaluated, Leaf
from pmgp.algebra.pairs import PairList, ends
from pmgp.algebra.points import Points


class SameGroup(Leaf):
    splits_groups = True

    def evaluate(self, left: Points, right: Points, pairs: PairList) -> Evaluated:
        return 1.0 * np.equal(*ends(self, left, right, pairs)), lambda *_: None

    def smoothness(self, points: Points) -> float:
        return 0

    # Its features mark the groups of the data, so they say nothing of a new group.

    def feature_count(self, points: Points, cuts: Cuts) -> int:
        return len(np.unique(points.inputs(self)))

    def features(self, points: Points, data: Points, cuts: Cuts) -> Evaluated:
        return self.basis(points, data, cuts), lambda *_: None

    def basis_slots(self) -> tuple[int, ...]:
        return (self.slot,)

    def basis(self, points: Points, data: Points, cuts: Cuts) -> np.ndarray:
        is_value = np.eye(points.order + 1, 1)[:, :, None]
        return is_value * (points.inputs(self) == np.unique(data.inputs(self)))

    def basis_sds(self, points: Points, cuts: Cuts) -> Evaluated:
        return np.ones((1, 1, self.feature_count(points, cuts))), lambda *_: None
