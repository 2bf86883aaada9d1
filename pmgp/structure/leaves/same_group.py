"""k = 1 where a column is equal, and 0 elsewhere."""

from __future__ import annotations

import numpy as np

from pmgp.algebra.leaf import Evaluated, Leaf
from pmgp.algebra.pairs import PairList, ends
from pmgp.algebra.points import Points


class SameGroup(Leaf):
    splits_groups = True

    def evaluate(self, left: Points, right: Points, pairs: PairList) -> Evaluated:
        return 1.0 * np.equal(*ends(self, left, right, pairs)), lambda *_: None

    def smoothness(self, points: Points) -> float:
        return 0
