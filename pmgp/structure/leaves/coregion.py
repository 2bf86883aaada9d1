"""k = B[i, j], for a column that numbers the outputs."""

from __future__ import annotations

import numpy as np
from pymc.gp import cov

from pmgp.algebra.leaf import Cuts, Evaluated, Leaf
from pmgp.algebra.pairs import PairList
from pmgp.algebra.points import Gradient, Points
from pmgp.errors import InvalidKernelError
from pmgp.jit.arrays import pinned, sums_by

Array = np.ndarray


class Coregion(Leaf):
    reads = (cov.Coregion,)
    parameter_names = may_be_zero = matrices = ("B",)
    reads_positions = scales_state = True
    effort = 1.5

    @property
    def is_always_valid(self) -> bool:
        return False

    def outputs(self, points: Points) -> Array:
        """Return each row's output."""
        count, given = len(points.values[self.slot_of("B")]), pinned(points.inputs(self)[:, 0])
        outputs = np.clip(given, 0, count - 1).astype(np.intp)
        if np.any(outputs != given):
            raise InvalidKernelError(
                f"Column {self.columns[0]} of the inputs holds {given[outputs != given][0]:g}, but "
                f"Coregion has {count} outputs. Number them with whole numbers from 0 to "
                f"{count - 1}."
            )
        return outputs

    def evaluate(self, left: Points, right: Points, pairs: PairList) -> Evaluated:
        B, (i, j) = right.values[self.slot_of("B")], pairs.indices()
        entries = self.outputs(left)[i] * len(B) + self.outputs(right)[j]

        def pull(adjoint: Array, gradient: Gradient) -> None:
            by_entry = sums_by(entries, adjoint, B.size).reshape(B.shape)
            gradient.add(self.slot_of("B"), (by_entry + by_entry.T) / 2)

        return ((B + B.T) / 2).ravel()[entries], pull

    def feature_count(self, points: Points, cuts: Cuts) -> int:
        return len(points.values[self.slot_of("B")])

    def sides(self, points: Points) -> tuple[Evaluated, Evaluated]:
        """The state has a copy for each output. h picks the row's own, and u is that row of B."""
        B, outputs = points.values[self.slot_of("B")], self.outputs(points)

        def pull(adjoint: Array, gradient: Gradient) -> None:
            by_row = sums_by(outputs, adjoint, len(B))
            gradient.add(self.slot_of("B"), (by_row + by_row.T) / 2)

        left, right = (each[outputs][None] for each in (np.eye(len(B)), (B + B.T) / 2))
        if points.order:
            left, right = (
                np.pad(each, ((0, points.order), (0, 0), (0, 0))) for each in (left, right)
            )
        return (left, lambda *_: None), (right, pull)

    def smoothness(self, points: Points) -> float:
        return 0
