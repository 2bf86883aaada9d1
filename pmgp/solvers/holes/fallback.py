"""Gives way to a safer solver at the values where a lattice's solver loses too many digits.

That solver also makes the predictions at which it is the quicker. The plan stays the same,
so the route depends on the present values alone.
"""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property
from typing import cast

import numpy as np

from pmgp.algebra.points import Gradient, Points, Target
from pmgp.errors import NotPositiveDefiniteError
from pmgp.solvers.dense.solver import DensePlan
from pmgp.solvers.memory import require_memory
from pmgp.solvers.seam import MORE_NOISE, Plan, Score, Shortcut, Solver, Spread

Array = np.ndarray

# The most memory that the safer solver may take where it only saves time.
_SPARE_BYTES = 2**28


class FallbackPlan(Plan):
    """A lattice's plan, with a `safer` one behind it.

    `safer` is the dense solver, unless the choice has found a cheaper one that also applies.
    """

    def __init__(self, quick: Plan, n: int) -> None:
        self.quick, self.safer = quick, cast(Plan, DensePlan(quick.terms, n))
        self.name, self.terms, self.detail = quick.name, quick.terms, quick.detail
        self.seconds, self.column_seconds = quick.seconds, quick.column_seconds
        self.memory = quick.memory

    @property
    def can_extend(self) -> bool:  # type: ignore[override]
        return self.quick.can_extend or self.safer.can_extend

    def fits(self, points: Points, noise: Array) -> bool:
        return self.quick.fits(points, noise) and self.safer.fits(points, noise)

    def seconds_by_point(self, new: Points) -> float:
        return self.quick.seconds_by_point(new)

    def block_size(self, n: int) -> int:
        # The safer solver may get these blocks, and should need little more than its own memory.
        return min(self.quick.block_size(n), max(self.safer.block_size(n), 2 * n))

    def solver(self, points: Points, noise: Array) -> Solver:
        if not points.is_extended:
            with suppress(NotPositiveDefiniteError):
                return _EitherSolver(self, points, noise)
        if self.quick.can_extend:
            with suppress(NotPositiveDefiniteError):
                return self.quick.solver(points.in_extended(), noise)
        require_memory(
            self.safer.memory,
            f"The {self.name} solver loses too many digits here, and the {self.safer.name} one",
            f"{MORE_NOISE} If evenly spaced inputs are rounded, pass whole numbers of steps as X.",
        )
        return self.safer.solver(points, noise)


class _EitherSolver(Shortcut):
    """The quick solver, except for predictions that the safer one makes sooner."""

    def __init__(self, plan: FallbackPlan, points: Points, noise: Array) -> None:
        super().__init__(plan, points, noise)
        self.plan, self._quick = plan, plan.quick.solver(points, noise)

    @property
    def general(self) -> Solver:
        return self._quick

    @cached_property
    def _safer(self) -> Solver:
        return self.plan.safer.solver(self.points, self.noise)

    def evidence(self, R: Array) -> tuple[Array, float]:
        return self._quick.evidence(R)

    def score(self, R: Array, replicates: float, gradient: Gradient) -> Score:
        return self._quick.score(R, replicates, gradient)

    def predict(self, R: Array, target: Target, spread: Spread) -> tuple[Array, Array]:
        safer, new = self.plan.safer, target.points
        if not safer.is_dense and safer.memory <= _SPARE_BYTES:
            seconds = safer.seconds + (R.shape[1] - 1) * safer.column_seconds
            seconds = seconds * (1 + len(new) / self.rows) + safer.seconds_by_point(new)
            if seconds < self.plan.seconds_by_point(new):
                with suppress(NotPositiveDefiniteError):
                    return self._safer.predict(R, target, spread)
        return self._quick.predict(R, target, spread)
