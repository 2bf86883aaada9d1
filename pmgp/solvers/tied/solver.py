"""Replaces rows with equal inputs by their precision-weighted mean, which has less noise.

Each row's difference from its mean is independent noise. With one noise variance and constant y,
the sum of their squares is a constant, so the cost of a gradient does not grow with the ties.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pmgp.algebra.form import KernelTerm, leaves_of
from pmgp.algebra.integrals import Integrals
from pmgp.algebra.points import Gradient, Points, Target
from pmgp.errors import Declined
from pmgp.jit.arrays import log_sum, sums_by
from pmgp.solvers import costs
from pmgp.solvers.repeats import DistinctInputs, few_distinct_inputs
from pmgp.solvers.seam import Plan, PlanRequest, Score, Solver, Spread

Array = np.ndarray


class TiedPlan(Plan):
    def __init__(
        self,
        terms: tuple[KernelTerm, ...],
        request: PlanRequest,
        choose: Callable[[PlanRequest], Plan],
        repeats: DistinctInputs | None = None,
    ) -> None:
        leaves, n = leaves_of(terms), len(request.points)
        if not (terms and request.noise.min() > 0) or any(
            x.slot in request.varying for x in leaves
        ):
            raise Declined("It needs noise, and inputs that stay equal.")
        self.repeats = repeats or few_distinct_inputs(leaves, request, 0.8 * n)
        self.counts, self.one_noise = 1.0 * np.bincount(self.repeats.codes), len(request.noise) == 1
        points, noise = request.points.take(self.repeats.first), self.pooled(request.noise)
        self.inner = inner = choose(replace(request, points=points, noise=noise))
        self.terms, self.name, self.can_extend = terms, inner.name, inner.can_extend
        self.approximation = inner.approximation
        # Fewer rows have no more distinct inputs, so a dense solver of those costs no more.
        self.is_dense, self.is_linear = inner.is_dense, inner.is_linear or inner.is_dense
        self.ample_jitter = inner.ample_jitter * self.counts.max()
        self.block_of = None if inner.block_of is None else inner.block_of[self.repeats.codes]
        self.detail = ", ".join(filter(None, [inner.detail, f"at {len(points):,} distinct inputs"]))
        self.seconds, self.column_seconds = costs.tied(n, inner.seconds, inner.column_seconds)
        self.memory = inner.memory + 64.0 * n

    def pooled(self, noise: Array) -> Array:
        """Return the noise of each mean, as one value if that will do."""
        if len(noise) > 1:
            return 1 / sums_by(self.repeats.codes, 1 / noise, len(self.counts))
        return noise / (self.counts if np.ptp(self.counts) else self.counts[:1])

    def fits(self, points: Points, noise: Array) -> bool:
        if self.one_noise != (len(noise) == 1) or not self.repeats.still_hold(points):
            return False
        return self.inner.fits(points.take(self.repeats.first), self.pooled(noise))

    @property
    def rounded_terms(self) -> tuple[KernelTerm, ...]:
        return self.inner.rounded_terms

    def least_jitter(self, noise: Array) -> float:
        return self.inner.least_jitter(noise)

    @property
    def gains_from_threads(self) -> bool:
        return self.inner.gains_from_threads

    def seconds_by_point(self, new: Points) -> float:
        return self.inner.seconds_by_point(new)

    def block_size(self, n: int) -> int:
        return self.inner.block_size(len(self.counts))

    def solver(self, points: Points, noise: Array) -> Tied:
        return Tied(self, points, noise)


class Tied(Solver):
    def __init__(self, plan: TiedPlan, points: Points, noise: Array) -> None:
        super().__init__(plan, points, noise)
        self.codes, self.counts, pooled = plan.repeats.codes, plan.counts, plan.pooled(noise)
        self.inner = plan.inner.solver(points.take(plan.repeats.first), pooled)
        # Each row's weight in its mean.
        self.shares = 1 / self.counts[self.codes] if plan.one_noise else pooled[self.codes] / noise
        if plan.one_noise:
            spare = len(points) - len(self.counts)
            self.own_determinant = spare * log_sum(noise) + np.log(self.counts).sum()
        else:
            self.own_determinant = log_sum(noise) - log_sum(pooled)

    def _means(self, R: Array) -> Array:
        return sums_by(self.codes, R * self.shares[:, None], len(self.counts))

    def _split(self, R: Array) -> tuple[Array, Array]:
        means = self._means(R)
        return means, R - means.take(self.codes, axis=0)

    def _spread_out(self, by_mean: Array) -> Array:
        return by_mean.take(self.codes, axis=0) * self.shares[:, None]

    def whiten(self, R: Array) -> tuple[Array, float]:
        means, left = self._split(R)
        white, log_determinant = self.inner.whiten(means)
        own = left / np.sqrt(self.noise)[:, None]
        return np.vstack([white, own]), log_determinant + self.own_determinant

    def solve(self, R: Array) -> Array:
        means, left = self._split(R)
        return left / self.noise[:, None] + self._spread_out(self.inner.solve(means))

    def score(self, R: Array, replicates: float, gradient: Gradient) -> Score:
        return self.score_less(R, np.zeros((1, 1)), replicates, gradient)

    def score_less(self, R: Array, level: Array, replicates: float, gradient: Gradient) -> Score:
        (means, left), noise = self._split(R), self.noise
        gradient.in_values = "rows" if len(noise) > 1 else gradient.in_values
        by_row = gradient.in_values == "rows"
        inner = self.inner.score_less(means, level, replicates, gradient)
        by_values = inner.by_values
        if by_row:
            own, by_means = left / noise[:, None], self._spread_out(inner.by_values)
            by_values = by_means - own
        if len(noise) == 1:
            squares = np.einsum("ij,ij->j", left, left) / noise
            spare, counts = len(R) - len(self.counts), self.counts[: len(inner.by_noise)]
            by_noise = (
                0.5 * (squares.sum() - replicates * spare) / noise + (inner.by_noise / counts).sum()
            )
        else:
            squares = np.einsum("ij,ij->j", left, own)
            alone = (
                np.einsum("ij,ij->i", own, own - 2 * by_means)
                - replicates * (1 - self.shares) / noise
            )
            by_noise = 0.5 * alone + self.shares**2 * inner.by_noise[self.codes]
        log_determinant = inner.log_determinant + self.own_determinant
        return Score(inner.quadratic + squares, log_determinant, by_values, by_noise)

    def predict(self, R: Array, target: Target, spread: Spread) -> tuple[Array, Array]:
        return self.inner.predict(self._means(R), target, spread)

    def integrate(self, R: Array, integrals: Integrals) -> tuple[Array, Array]:
        return self.inner.integrate(self._means(R), integrals)

    def _diagonal(self, of_means: Array) -> Array:
        return (1 - self.shares) / self.noise + self.shares**2 * of_means[self.codes]

    def precision_diagonal(self) -> Array:
        return self._diagonal(self.inner.precision_diagonal())

    def precision_bound(self) -> Array | None:
        bound = self.inner.precision_bound()
        return None if bound is None else self._diagonal(bound)

    def precision_blocks(self, groups: list[Array]) -> list[Array]:
        found = [np.unique(self.codes[rows], return_inverse=True) for rows in groups]
        blocks, noise = [], np.broadcast_to(self.noise, len(self.codes))
        inner = self.inner.precision_blocks([means for means, _ in found])
        for rows, (_, place), block in zip(groups, found, inner, strict=True):
            shares, tied = self.shares[rows], place[:, None] == place
            own = (np.eye(len(rows)) - tied * shares) / noise[rows, None]
            blocks.append(own + np.outer(shares, shares) * block[np.ix_(place, place)])
        return blocks

    def sampling_variance(self, target: Target, true_noise: Array) -> Array:
        pooled = sums_by(self.codes, self.shares**2 * true_noise, len(self.counts))
        return self.inner.sampling_variance(target, pooled)
