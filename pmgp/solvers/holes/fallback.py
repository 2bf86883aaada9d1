"""Gives way to the dense solver at the values where a lattice's solver loses too many digits.

The plan stays the same, so the route depends on the present values alone.
"""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from pmgp.algebra.covariance import diagonal
from pmgp.algebra.points import Points
from pmgp.errors import Declined, NotPositiveDefiniteError
from pmgp.solvers.dense.solver import DensePlan
from pmgp.solvers.memory import require_memory
from pmgp.solvers.seam import DOUBLE_LOSS, Plan, Solver

Array = np.ndarray

# A whole dense gradient on fewer rows takes less time than NumPy's calls do here.
_FEWEST_ROWS = 64


class DenseFallback(Plan):
    def __init__(self, quick: Plan, n: int, forced: bool) -> None:
        if n < _FEWEST_ROWS and not forced:
            raise Declined(f"With under {_FEWEST_ROWS} rows, the dense solver is quicker.")
        self.quick, self.dense = quick, DensePlan(quick.terms, n)
        self.name, self.terms, self.detail = quick.name, quick.terms, quick.detail
        self.operations, self.memory = quick.operations, quick.memory
        self.can_extend = quick.can_extend or self.dense.can_extend

    def fits(self, points: Points, noise: Array) -> bool:
        return self.quick.fits(points, noise)

    def block_size(self, n: int) -> int:
        # The dense solver may get these blocks, and should need little more than its matrix.
        return min(self.quick.block_size(n), max(self.dense.block_size(n), 2 * n))

    def solver(self, points: Points, noise: Array) -> Solver:
        if not points.is_extended:
            with suppress(NotPositiveDefiniteError):
                return self.quick.solver(points, noise)
        if self.quick.can_extend:
            with suppress(NotPositiveDefiniteError):
                return self.quick.solver(points.in_extended(), noise)
        require_memory(
            self.dense.memory,
            f"The {self.name} solver loses too many digits at these values, and the dense one",
            "Keep sigma above a thousandth of the kernel's sd, say by truncating its prior. If "
            "evenly spaced inputs are rounded, pass whole numbers of steps as X.",
        )
        solver = self.dense.solver(points, noise)
        if self.dense.can_extend and not points.is_extended and noise.min() > 0:
            # On a lattice, all the other rows can leave far less of a variance than a pivot shows.
            shares = diagonal(self.terms, points) / DOUBLE_LOSS
            if np.any(shares > noise) and np.any(shares * solver.precision_diagonal() > 1):
                raise NotPositiveDefiniteError("The covariance matrix does not factor accurately.")
        return solver
