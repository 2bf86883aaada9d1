"""What a solver for a complete lattice offers, so that holes can be cut from it."""

from __future__ import annotations

from abc import abstractmethod

import numpy as np

from pmgp.algebra.points import Gradient, Points
from pmgp.solvers.seam import Plan, Score, Solver

Array = np.ndarray


def with_holes_last(cell: Array, size: int) -> Array:
    """Return the cells of the observed rows, which are distinct, and then the others in order."""
    return np.concatenate([cell, np.flatnonzero(np.bincount(cell, minlength=size) == 0)])


class CompletePlan(Plan):
    cell: Array  # of each observed row, and then of each hole
    holes: int
    probe_seconds: float  # what the holes add to its solver's own work

    @abstractmethod
    def solver(self, points: Points, noise: Array) -> Complete:
        """Return the solver for every cell, given the points and noise of the observed rows."""


class Complete(Solver):
    """K, R and results by row cover the observed rows and then the holes. `points` has no holes."""

    log_determinant: float

    def __init__(self, plan: CompletePlan, points: Points, noise: Array) -> None:
        super().__init__(plan, points, noise)
        self.rows = len(plan.cell)

    @abstractmethod
    def probe(self, rows: Array) -> tuple[Array, Array]:
        """Return the block of K⁻¹ at these rows, and its whole rows in the solver's own basis."""

    @abstractmethod
    def score(
        self, R: Array, replicates: float, gradient: Gradient, probed: Array | None = None
    ) -> Score:
        """`probed` holds combinations of `probe`'s rows, which count as more columns of K⁻¹R."""
