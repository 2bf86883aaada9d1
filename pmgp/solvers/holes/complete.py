"""What a solver for a full lattice offers, so that missing cells (holes) can be left out."""

from __future__ import annotations

from abc import abstractmethod

import numpy as np

from pmgp.algebra.points import Gradient, Points
from pmgp.solvers.seam import Plan, Score, Solver

Array = np.ndarray


def with_holes_last(cell: Array, size: int) -> Array:
    """Return the cells of the observed rows, which are distinct, and then the others in order."""
    return np.concatenate([cell, np.flatnonzero(np.bincount(cell, minlength=size) == 0)])


class FullLatticePlan(Plan):
    """The plan for a lattice with a row in every cell. `holes` of them are not observed."""

    cell: Array  # of each observed row, and then of each hole
    holes: int
    probe_seconds: float  # what the holes add to its solver's own work

    @abstractmethod
    def solver(self, points: Points, noise: Array) -> FullLattice:
        """Return the solver for every cell, given the points and noise of the observed rows."""


class FullLattice(Solver):
    """K, R and results by row cover the observed rows and then the holes. `points` has no holes."""

    log_determinant: float

    def __init__(self, plan: FullLatticePlan, points: Points, noise: Array) -> None:
        super().__init__(plan, points, noise)
        self.rows = len(plan.cell)

    @abstractmethod
    def probe(self, rows: Array) -> tuple[Array, Array]:
        """Return K⁻¹[rows, rows], and K⁻¹[rows, :] in whatever basis the solver works in."""

    @abstractmethod
    def score(
        self, R: Array, replicates: float, gradient: Gradient, probed: Array | None = None
    ) -> Score:
        """`probed` holds combinations of `probe`'s rows, which count as more columns of K⁻¹R."""
