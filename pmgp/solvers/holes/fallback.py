"""Gives way to a safer solver at the values where a lattice's solver loses too many digits.

The plan stays the same, so the route depends on the present values alone.
"""

from __future__ import annotations

from contextlib import suppress
from typing import cast

import numpy as np

from pmgp.algebra.points import Points
from pmgp.errors import NotPositiveDefiniteError
from pmgp.solvers.dense.solver import DensePlan
from pmgp.solvers.memory import require_memory
from pmgp.solvers.seam import Plan, Solver

Array = np.ndarray


class Fallback(Plan):
    """`safer` is the dense solver, unless the choice has found a cheaper one that also applies."""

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

    def block_size(self, n: int) -> int:
        # The safer solver may get these blocks, and should need little more than its own memory.
        return min(self.quick.block_size(n), max(self.safer.block_size(n), 2 * n))

    def solver(self, points: Points, noise: Array) -> Solver:
        if not points.is_extended:
            with suppress(NotPositiveDefiniteError):
                return self.quick.solver(points, noise)
        if self.quick.can_extend:
            with suppress(NotPositiveDefiniteError):
                return self.quick.solver(points.in_extended(), noise)
        require_memory(
            self.safer.memory,
            f"The {self.name} solver loses too many digits here, and the {self.safer.name} one",
            "Keep sigma above a thousandth of the kernel's sd, say by truncating its prior. If "
            "evenly spaced inputs are rounded, pass whole numbers of steps as X.",
        )
        return self.safer.solver(points, noise)
