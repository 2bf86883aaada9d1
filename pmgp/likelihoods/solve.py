"""(K + noise)⁻¹R as a differentiable Op, on any solver."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pmgp.algebra.points import Gradient, Points
from pmgp.conditioning.likelihood import without_jitter
from pmgp.graphs.formula import Formula, Gradients, Map, Shape
from pmgp.jit.arrays import DOUBLE, contiguous, dot
from pmgp.solvers.options import PlannerOptions, kept_planner
from pmgp.solvers.seam import NEXT_TO_NONE, Score, Solver

Array = np.ndarray

_FIRST_SLOT = 2


def score_difference(
    solver: Solver, points: Points, slots: frozenset[int], p: Array, q: Array, replicates: float
) -> tuple[Score, Score, dict[int, Array]]:
    """Return the scores of two columns, and by slot the first's gradient less the second's.

    That gives the gradient of a product of two different columns. Only the first has `replicates`.
    """
    first, second = Gradient(points, slots), Gradient(points, slots)
    scores = (
        solver.score(p[:, None], replicates + NEXT_TO_NONE, first),
        solver.score(q[:, None], NEXT_TO_NONE, second),
    )
    return *scores, {slot: first.slots[slot] - second.slots[slot] for slot in slots}


@dataclass(frozen=True)
class SolveColumns(Formula):
    """(K + noise)⁻¹R for several columns, and the log determinant, from one factorisation.

    Its inputs are R, the noise and the slots. It has no gradient.
    """

    options: PlannerOptions
    on_failure = np.nan

    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [shapes[0], (1,)]

    def values(self, *arrays: Array) -> Sequence[Array]:
        (R, noise, *slots), size = arrays, DOUBLE.empty(1)

        def work(solver: Solver) -> Array:
            size[0] = solver.evidence(contiguous(R[:, :1]))[1]
            return solver.solve(R)

        points, planner = (
            Points(slots, self.options.form.roles),
            kept_planner(self.options, frozenset()),
        )
        return [without_jitter(planner, points, noise, work), size]


@dataclass(frozen=True)
class Solve(Map):
    """(K + noise)⁻¹R. Its inputs are one column R, the noise and the slots."""

    options: PlannerOptions

    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [shapes[0]]

    def _run[T](
        self, arrays: Sequence[Array], slots: frozenset[int], work: Callable[[Solver], T]
    ) -> T:
        points = Points(arrays[_FIRST_SLOT:], self.options.form.roles, slack=self.options.slack)
        return without_jitter(kept_planner(self.options, slots), points, arrays[1], work)

    def values(self, *arrays: Array) -> Sequence[Array]:
        return [self._run(arrays, frozenset(), lambda x: x.solve(arrays[0][:, None]))[:, 0]]

    def pull(
        self, arrays: Sequence[Array], wanted: frozenset[int], value: Array, adjoint: Array
    ) -> Gradients:
        R, points = arrays[0], Points(arrays[_FIRST_SLOT:], self.options.form.roles)
        slots = frozenset(i - _FIRST_SLOT for i in wanted if i >= _FIRST_SLOT)
        # Columns of one size lose no digits in their sum and their difference.
        scale = np.sqrt((dot(R, R) + 1e-100) / (dot(adjoint, adjoint) + 1e-100))
        columns = R - scale * adjoint, R + scale * adjoint
        less, more, by_slot = self._run(
            arrays, slots, lambda x: score_difference(x, points, slots, *columns, 0.0)
        )
        found = {
            0: (less.by_values - more.by_values)[:, 0],
            1: less.by_noise - more.by_noise,
            **{_FIRST_SLOT + slot: each for slot, each in by_slot.items()},
        }
        return {place: found[place] * (0.5 / scale) for place in wanted}
