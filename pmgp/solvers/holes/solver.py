"""The solver for a lattice with holes.

If P is the inverse of the complete lattice's covariance and M are the holes, then given the data
the holes have the covariance P[M, M]⁻¹ = V Vᵀ. With their means filled in, the complete lattice has
the observed rows' quadratic form, solves and predictions. The columns of V, set in the holes, add
what not knowing them adds: to variances, and to the gradient of log det K.
"""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np
from scipy import linalg

from pmgp.algebra.points import Gradient, Points, Target
from pmgp.errors import NotPositiveDefiniteError
from pmgp.jit.recording import stop_recording
from pmgp.solvers import costs
from pmgp.solvers.holes.complete import FullLatticePlan
from pmgp.solvers.low_rank.solver import WoodburySolver
from pmgp.solvers.seam import BLOCK_ENTRIES, Plan, Score, Solver, Spread, explained

Array = np.ndarray

# How many times a hole's variance may exceed what it would be if the other holes were observed.
_MOST_LOSS = 1e6


class HolesPlan(Plan):
    def __init__(self, inner: FullLatticePlan) -> None:
        self.inner, self.name, self.terms = inner, inner.name, inner.terms
        self.can_extend, size, holes = inner.can_extend, len(inner.cell), inner.holes
        self.detail = f"{inner.detail}, with {holes:,} hole(s)"
        self.seconds = inner.seconds + inner.probe_seconds
        self.column_seconds = 2 * inner.column_seconds + 4 * costs.PRODUCT * size * holes
        self.memory = inner.memory + 8.0 * holes * (5 * size + 3 * holes)

    def fits(self, points: Points, noise: Array) -> bool:
        return self.inner.fits(points, noise)

    def seconds_by_point(self, new: Points) -> float:
        return self.inner.seconds_by_point(new)

    def block_size(self, n: int) -> int:
        most = max(BLOCK_ENTRIES // self.inner.holes, len(self.inner.cell))
        return min(self.inner.block_size(len(self.inner.cell)), most)

    def solver(self, points: Points, noise: Array) -> Holes:
        stop_recording("Its time goes in a few large products, so it stays in NumPy.")
        return Holes(self, points, noise)


class Holes(Solver):
    def __init__(self, plan: HolesPlan, points: Points, noise: Array) -> None:
        super().__init__(plan, points, noise)
        self.n, self.holes = len(points), plan.inner.holes
        self.inner = plan.inner.solver(points, noise)
        block, self.probed = self.inner.probe(self.n + np.arange(self.holes))
        factor, failed = linalg.lapack.dpotrf(block)
        self.V = linalg.lapack.dtrtri(factor)[0]
        if failed or not np.all(explained(self.V, "diagonal") * np.diag(block) < _MOST_LOSS):
            raise NotPositiveDefiniteError("The holes are too wide for noise this small.")
        self.log_determinant = self.inner.log_determinant + 2 * np.log(np.diag(factor)).sum()

    def _padded(self, R: Array) -> Array:
        return np.vstack([R, np.zeros((self.holes, R.shape[1]))])

    def _in_holes(self, values: Array) -> Array:
        return np.vstack([np.zeros((self.n, values.shape[1])), values])

    def _filled(self, R: Array) -> Array:
        filled = self._padded(R)
        # Zeros are far from the means, so the first pass leaves rounding error for a second.
        for _ in range(2):
            filled[self.n :] -= self.V @ (self.V.T @ self.inner.solve(filled)[self.n :])
        return filled

    def whiten(self, R: Array) -> tuple[Array, float]:
        return self.inner.whiten(self._filled(R))[0], self.log_determinant

    def evidence(self, R: Array) -> tuple[Array, float]:
        return self.inner.evidence(self._filled(R))[0], self.log_determinant

    def solve(self, R: Array) -> Array:
        return self.inner.solve(self._filled(R))[: self.n]

    def score(self, R: Array, replicates: float, gradient: Gradient) -> Score:
        probed = (math.sqrt(replicates) * self.V.T) @ self.probed
        found = self.inner.score(self._filled(R), replicates, gradient, probed)
        by_values, by_noise = found.by_values[: self.n], found.by_noise[: self.n]
        return Score(found.quadratic, self.log_determinant, by_values, by_noise)

    def predict(self, R: Array, target: Target, spread: Spread) -> tuple[Array, Array]:
        k, columns = R.shape[1], self._filled(R)
        if spread != "none":
            columns = np.hstack([columns, self._in_holes(self.V)])
        means, variances = self.inner.predict(columns, target, spread)
        return means[:, :k], variances + explained(means[:, k:], spread)

    @cached_property
    def _correction(self) -> Array:
        """U with K⁻¹ = P − U Uᵀ on the observed rows."""
        return self.inner.solve(self._in_holes(self.V))[: self.n]

    def precision_bound(self) -> Array:
        return self.inner.precision_diagonal()[: self.n]

    def precision_diagonal(self) -> Array:
        return self.precision_bound() - explained(self._correction, "diagonal")

    def precision_blocks(self, groups: list[Array]) -> list[Array]:
        pairs = zip(groups, self.inner.precision_blocks(groups), strict=True)
        return [block - explained(self._correction[rows], "full") for rows, block in pairs]

    def innovations(self, R: Array) -> tuple[Array, Array]:
        n, m = self.n, self.holes
        columns = np.hstack([self._in_holes(np.eye(m)), self._padded(R)])
        errors, variances = self.inner.innovations(columns)
        # The holes' own standardised errors are unseen standard normals: weights in a regression.
        own = errors[n:] / np.sqrt(variances[n:, None])
        loadings = np.linalg.solve(own[:, :m].T, errors[:n, :m].T).T
        known = errors[:n, m:] - loadings @ own[:, m:]
        return WoodburySolver.sequential_regression(np.hstack([loadings, known]), variances[:n], m)
