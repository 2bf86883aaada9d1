"""The solver for noise alone, which is what remains inside a model of features only."""

from __future__ import annotations

import numpy as np

from pmgp.algebra.covariance import prior_spread
from pmgp.algebra.integrals import Integrals
from pmgp.algebra.points import Gradient, Points, Target
from pmgp.errors import NotPositiveDefiniteError
from pmgp.jit.arrays import log_sum
from pmgp.solvers import costs
from pmgp.solvers.seam import (
    BLOCK_ENTRIES,
    PIVOT_FLOOR,
    Plan,
    Score,
    Solver,
    Spread,
    explained,
    like_noise,
)

Array = np.ndarray


class DiagonalPlan(Plan):
    # It is a state-space model with no state.
    name, terms, detail = "state_space", (), "independent noise"
    is_linear = True

    def __init__(self, n: int) -> None:
        self.memory, self.block_of = 8.0 * n, np.arange(n)
        self.seconds, self.column_seconds = costs.diagonal(n)

    def least_jitter(self, noise: Array) -> float:
        return PIVOT_FLOOR

    def solver(self, points: Points, noise: Array) -> Diagonal:
        return Diagonal(self, points, noise)

    def block_size(self, n: int) -> int:
        return BLOCK_ENTRIES


class Diagonal(Solver):
    def __init__(self, plan: Plan, points: Points, noise: Array) -> None:
        super().__init__(plan, points, noise)
        if not noise.min() > 0:
            raise NotPositiveDefiniteError("The observations have no variance.")
        self.variances = np.broadcast_to(noise, len(points))

    def whiten(self, R: Array) -> tuple[Array, float]:
        return R / np.sqrt(self.noise)[:, None], log_sum(self.noise) * (len(R) / len(self.noise))

    def solve(self, R: Array) -> Array:
        return R / self.noise[:, None]

    def score(self, R: Array, replicates: float, gradient: Gradient) -> Score:
        solved = self.solve(R)
        by_noise = 0.5 * (explained(solved, "diagonal") - replicates / self.noise)
        return Score(*self.evidence(R), -solved, like_noise(by_noise, self.noise))

    def predict(self, R: Array, target: Target, spread: Spread) -> tuple[Array, Array]:
        return np.zeros((len(target.points), R.shape[1])), prior_spread((), target.points, spread)

    def precision_diagonal(self) -> Array:
        return 1 / self.variances

    def precision_blocks(self, groups: list[Array]) -> list[Array]:
        return [np.diag(1 / self.variances[rows]) for rows in groups]

    def innovations(self, R: Array) -> tuple[Array, Array]:
        return R, self.variances

    def integrate(self, R: Array, integrals: Integrals) -> tuple[Array, Array]:
        return np.zeros((len(integrals), R.shape[1])), integrals.prior((), self.points)

    def sampling_variance(self, target: Target, true_noise: Array) -> Array:
        return np.zeros(len(target.points))
