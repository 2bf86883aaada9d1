"""The solver for stationary kernels on evenly spaced inputs, where K is a Toeplitz matrix.

The kernel is evaluated at n lags only. Its gradient at a lag is the sum of the dense solver's
(a aᵀ − replicates · K⁻¹)/2 along the two diagonals that hold that lag.
"""

from __future__ import annotations

import math

import numpy as np

from pmgp.algebra.covariance import matrix, prior_spread
from pmgp.algebra.form import KernelTerm, leaves_of
from pmgp.algebra.points import Gradient, Points, Target
from pmgp.errors import Declined, InvalidKernelError, NotPositiveDefiniteError
from pmgp.jit.arrays import all_finite
from pmgp.jit.recording import stop_recording
from pmgp.solvers import costs
from pmgp.solvers.dense.solver import DensePlan
from pmgp.solvers.holes.complete import FullLattice, FullLatticePlan, with_holes_last
from pmgp.solvers.holes.fallback import FallbackPlan
from pmgp.solvers.holes.solver import HolesPlan
from pmgp.solvers.seam import BLOCK_ENTRIES, Plan, PlanRequest, Score, Spread
from pmgp.solvers.toeplitz.inverse import ToeplitzInverse
from pmgp.solvers.toeplitz.lattice import OFF_LATTICE, Lattice, rounding_of, stationary_column
from pmgp.solvers.toeplitz.shifts import Shifts

Array = np.ndarray

# Moving the inputs onto the lattice may move f by this share of a row's sd given the others.
_MOST_MOVEMENT = 3e-9


def toeplitz_plan(terms: tuple[KernelTerm, ...], request: PlanRequest) -> Plan:
    plan = ToeplitzPlan(terms, request)
    return FallbackPlan(HolesPlan(plan) if plan.holes else plan, len(request.points))


class ToeplitzPlan(FullLatticePlan):
    name = "toeplitz"

    def __init__(self, terms: tuple[KernelTerm, ...], request: PlanRequest) -> None:
        self.terms, n, column = terms, len(request.points), stationary_column(terms)
        if 0 in request.varying:
            raise Declined("X is random, so it need not stay evenly spaced.")
        if not self.fits(request.points, request.noise):
            raise Declined("It takes one noise variance for all rows.")
        self.lattice = lattice = Lattice.of(request.points, column, most_cells=2 * n)
        if len(np.unique(lattice.cell)) < n:
            raise Declined("Some rows have the same input.")
        size = lattice.size
        self.cell, self.holes = with_holes_last(lattice.cell, size), size - n
        self.row_of_cell = np.argsort(self.cell)
        self.dense_extends = DensePlan(terms, n).can_extend
        self.detail = f"{size:,} steps of {lattice.step:.6g}"
        self.seconds, self.column_seconds = costs.toeplitz(size, len(leaves_of(terms)))
        self.probe_seconds = costs.toeplitz_probes(size, self.holes)
        self.memory = 8.0 * size * (40 + 4 * len(leaves_of(terms)))

    def fits(self, points: Points, noise: Array) -> bool:
        return len(noise) == 1

    def seconds_by_point(self, new: Points) -> float:
        x, step = new.values[0][:, self.lattice.column], self.lattice.step
        offsets = x - x.min()
        if np.abs(offsets - step * np.rint(offsets / step)).max() <= rounding_of(x):
            return 0.0
        return len(new) * costs.toeplitz_point(self.lattice.size)

    def block_size(self, n: int) -> int:
        # Each block runs the recursion again, and its memory does not grow with it.
        return max(super().block_size(n), 2 * n)

    def solver(self, points: Points, noise: Array) -> Toeplitz:
        stop_recording("Its time goes in FFTs and one long loop, so it stays in NumPy.")
        return Toeplitz(self, points, noise)


class Toeplitz(FullLattice):
    def __init__(self, plan: ToeplitzPlan, points: Points, noise: Array) -> None:
        super().__init__(plan, points, noise)
        self.plan, self.lattice = plan, plan.lattice
        lags = np.append(np.arange(plan.lattice.size), OFF_LATTICE)
        self.kernel = plan.lattice.kernel(self.terms, points, lags)
        values = self.kernel.values()
        # The sd of the slope of f. Over a whole step, a short period could hide it.
        slope = math.sqrt(2 * abs(values[0] - values[-1])) / (OFF_LATTICE * plan.lattice.step)
        values[0] += noise[0]
        if not all_finite(values):
            raise InvalidKernelError("The covariance holds NaN or infinity.")
        self.inverse = ToeplitzInverse(values[:-1])
        self.log_determinant = self.inverse.log_determinant
        # How far an input may be moved.
        self.tolerated_shift = _MOST_MOVEMENT / max(
            slope * math.sqrt(self.inverse.precision), 1e-300
        )
        if plan.lattice.rounding > self.tolerated_shift:
            raise NotPositiveDefiniteError("The rounding of the inputs would show.")

    def _solve_by_cell(self, R: Array) -> Array:
        return self.inverse.solve(R[self.plan.row_of_cell].T)

    def solve(self, R: Array) -> Array:
        return self._solve_by_cell(R).T[self.plan.cell]

    def whiten(self, R: Array) -> tuple[Array, float]:
        errors = self.inverse.errors(R[self.plan.row_of_cell])
        return errors / np.sqrt(self.inverse.variances)[:, None], self.log_determinant

    def evidence(self, R: Array) -> tuple[Array, float]:
        return np.einsum("ij,ij->j", R, self.solve(R)), self.log_determinant

    def innovations(self, R: Array) -> tuple[Array, Array]:
        cell, gaps = self.plan.cell, np.diff(self.lattice.cell)
        if np.all(gaps < 0):
            cell = len(cell) - 1 - cell
        elif not np.all(gaps > 0):
            raise Declined("The Toeplitz solver steps only along its own column. Order by that.")
        return self.inverse.errors(R[np.argsort(cell)])[cell], self.inverse.variances[cell]

    def probe(self, rows: Array) -> tuple[Array, Array]:
        cells, columns = self.plan.cell[rows], np.empty((len(rows), self.lattice.size))
        for place, column in self.inverse.columns(cells):
            columns[place] = column
        return columns[:, cells], columns

    def score(
        self, R: Array, replicates: float, gradient: Gradient, probed: Array | None = None
    ) -> Score:
        by_cell = self._solve_by_cell(R)
        rows = by_cell if probed is None else np.vstack([by_cell, probed])
        by_lag = np.append(self.inverse.lag_sums(rows, replicates), 0.0)
        by_lag[0] /= 2
        self.kernel.pull(by_lag, gradient)
        solved = by_cell.T[self.plan.cell]
        return Score(np.einsum("ij,ij->j", R, solved), self.log_determinant, -solved, by_lag[:1])

    def precision_diagonal(self) -> Array:
        return self.inverse.diagonal()[self.plan.cell]

    def precision_blocks(self, groups: list[Array]) -> list[Array]:
        cells = [self.plan.cell[rows] for rows in groups]
        blocks = [np.empty((len(rows), len(rows))) for rows in groups]
        lines = [(line, own) for block, own in zip(blocks, cells, strict=True) for line in block]
        for place, column in self.inverse.columns(np.concatenate(cells)):
            line, own = lines[place]
            line[:] = column[own]
        return blocks

    def predict(self, R: Array, target: Target, spread: Spread) -> tuple[Array, Array]:
        # K is that of the lattice, so the covariances with new points must be too.
        terms, new = target.among(self.terms), self.lattice.from_origin(target.points)
        solved, prior = self._solve_by_cell(R), prior_spread(terms, new, spread)
        allowed = min(
            rounding_of(target.points.values[0][:, self.lattice.column]), self.tolerated_shift
        )
        shifts = None if spread == "full" else Shifts.of(terms, new, self.lattice, allowed)
        removed = None
        if shifts:
            means = shifts.means(solved)
            removed = prior if spread == "none" else shifts.explained(self.inverse, prior)
        if removed is None:
            means, removed = self._point_by_point(terms, new, solved, spread)
        # With no noise, nothing is left of the variance at the data in any precision.
        return means, self.unexplained(
            prior, removed, self.plan.dense_extends and self.noise[0] > 0
        )

    def _point_by_point(
        self, terms: tuple[KernelTerm, ...], new: Points, solved: Array, spread: Spread
    ) -> tuple[Array, Array]:
        """Return the means cᵀK⁻¹R, and cᵀK⁻¹c or its diagonal."""
        m, size = len(new), self.lattice.size
        cells = self.lattice.at(self.points, np.arange(size) * self.lattice.step)
        if spread == "full":
            cross = matrix(terms, new, cells)
            removed = cross @ self.inverse.solve(cross).T
            return cross @ solved.T, (removed + removed.T) / 2
        means, removed = np.empty((m, len(solved))), np.zeros(() if spread == "none" else m)
        for rows in np.array_split(np.arange(m), min(m * size // BLOCK_ENTRIES + 1, m)):
            cross = matrix(terms, new.take(rows), cells)
            means[rows] = cross @ solved.T
            if spread == "diagonal":
                removed[rows] = np.einsum("ij,ij->i", cross, self.inverse.solve(cross))
        return means, removed
