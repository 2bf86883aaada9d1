"""The prior, in the form of a posterior whose observations have infinite noise."""

from __future__ import annotations

import numpy as np

from pmgp.algebra.covariance import prior_spread
from pmgp.algebra.form import KernelTerm
from pmgp.algebra.points import Gradient, Points, Target
from pmgp.conditioning.conditioned import Conditioned
from pmgp.errors import Declined
from pmgp.solvers.method import Choice
from pmgp.solvers.observations import Batch, Observations
from pmgp.solvers.planner import Planner
from pmgp.solvers.seam import Plan, Score, Solver, Spread

Array = np.ndarray


class _NoData(Solver):
    """K⁻¹ = 0, as if the noise were infinite."""

    def whiten(self, R: Array) -> tuple[Array, float]:
        return np.zeros_like(R), 0.0

    def solve(self, R: Array) -> Array:
        return np.zeros_like(R)

    def precision_diagonal(self) -> Array:
        return np.zeros(self.rows)

    def score(self, R: Array, replicates: float, gradient: Gradient) -> Score:
        raise Declined("A prior has no evidence to differentiate.")

    def predict(self, R: Array, target: Target, spread: Spread) -> tuple[Array, Array]:
        prior = prior_spread(target.among(self.terms), target.points, spread)
        return np.zeros((len(target.points), R.shape[1])), prior


class _NoDataPlan(Plan):
    name, seconds, column_seconds, memory = "prior", 0.0, 0.0, 0.0

    def __init__(self, terms: tuple[KernelTerm, ...]) -> None:
        self.terms = terms

    def solver(self, points: Points, noise: Array) -> Solver:
        return _NoData(self, points, noise)

    def block_size(self, n: int) -> int:
        return 2**14


class NoDataPlanner(Planner):
    """Plans a batch of one uninformative row, since the kernel code needs a training input."""

    def batches(self, observations: Observations) -> list[Batch]:
        row, k = np.arange(1), len(observations.y)
        return [
            Batch(slice(None), row, observations.points.take(row), np.ones(1), np.zeros((1, k)))
        ]

    def choice(self, points: Points, noise: Array) -> Choice:
        return Choice(_NoDataPlan(self.form.terms), {}, {})

    def explain(self, points: Points, noise: Array) -> str:
        return "No solver runs: a prior has seen no data."


class Unconditioned(Conditioned):
    """A `Conditioned` with K⁻¹ = 0, so that each of its results is the prior's."""

    def evidence_terms(self) -> tuple[Array, Array, Array]:
        return np.zeros(self.k), np.zeros(self.k), np.zeros(self.k)
