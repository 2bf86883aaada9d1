"""A kernel that only PyTensor can evaluate. Its slot holds its whole matrix."""

from __future__ import annotations

import numpy as np

from pmgp.algebra.leaf import Evaluated, Leaf
from pmgp.algebra.pairs import PairList
from pmgp.algebra.points import Gradient, Points

Array = np.ndarray


class Opaque(Leaf):
    is_opaque = True
    can_extend, effort = False, 12.0

    @property
    def is_always_valid(self) -> bool:
        return False

    def evaluate(self, left: Points, right: Points, pairs: PairList) -> Evaluated:
        i, j = pairs.indices()
        i, j = left.places(i), right.places(j)
        table = left.values[self.slot] if left is right else left.crosses[self.slot]
        entries = i if table.ndim == 1 else i * table.shape[1] + j

        def pull(adjoint: Array, gradient: Gradient) -> None:
            if self.slot in gradient.wanted:
                gradient.slots[self.slot].reshape(-1)[entries] += adjoint

        return table.take(entries) if table.flags.c_contiguous else table.flat[entries], pull

    def smoothness(self, points: Points) -> float:
        return 0
