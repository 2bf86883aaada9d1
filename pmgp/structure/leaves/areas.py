"""k = share · (the covariance of u) + (1 − share) · [same area]. On an island, share is 0."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from pmgp.algebra.leaf import Evaluated, Leaf, share_of
from pmgp.algebra.pairs import PairList
from pmgp.algebra.points import Gradient, Points
from pmgp.jit.arrays import dot, pinned
from pmgp.sparse.adjacency import Adjacency


@dataclass(frozen=True)
class AreasLeaf(Leaf):
    """The BYM2 kernel of a map of areas.

    Its map is in the numbers that the column is encoded as, and so is None until those are.
    """

    borders: Adjacency | None = field(kw_only=True)

    parameter_names = may_be_zero = ("share",)
    reads_positions, can_extend, effort = True, False, 3.0
    __hash__ = Leaf.__hash__

    @property
    def adjacency(self) -> Adjacency | None:
        return self.borders

    @property
    def without_state(self) -> str:
        return "Areas lie on no line."

    def evaluate(self, left: Points, right: Points, pairs: PairList) -> Evaluated:
        assert self.borders is not None
        areas = [pinned(each.inputs(self))[:, 0] for each in (left, right)]
        (here, is_joined), (there, is_too) = map(self.borders.nodes_of, areas)
        i, j = pairs.indices()
        same = 1.0 * (areas[0][i] == areas[1][j])
        slope = is_joined[i] * is_too[j] * (self.borders.covariance_of(here[i], there[j]) - same)

        def pull(adjoint: np.ndarray, gradient: Gradient) -> None:
            gradient.add(self.slot_of("share"), dot(adjoint, slope))

        return same + share_of(self, right) * slope, pull

    def smoothness(self, points: Points) -> float:
        return 0
