"""K = t G + diag(ν), with one row to an area. G is the covariance of the smooth part u.

t is the spatial share of the scale, and ν is the noise plus the rest of it. Nothing divides by t or
by the independent part's variance, so the share may be 0 or 1.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from pmgp.algebra.covariance import prior_spread
from pmgp.algebra.form import KernelTerm
from pmgp.algebra.leaf import share_of
from pmgp.algebra.points import Gradient, Points, Target
from pmgp.errors import Declined, InvalidKernelError, NotPositiveDefiniteError
from pmgp.jit.arrays import all_between, dot, log_sum, pinned, sums_by
from pmgp.solvers import costs
from pmgp.solvers.seam import (
    DOUBLE_LOSS,
    NEXT_TO_NONE,
    Plan,
    PlanRequest,
    Score,
    Solver,
    Spread,
    like_noise,
)
from pmgp.sparse.adjacency import Adjacency, ZeroSum

Array = np.ndarray


class OnAreas:
    """A term that is one `Areas`, at some points. A row's `is_joined` is 0 on an island, else 1."""

    def __init__(self, term: KernelTerm, points: Points) -> None:
        if len(term.leaves) != 1 or (adjacency := term.leaves[0].adjacency) is None:
            raise Declined(f"{term.name} is not a multiple of one Areas.")
        self.adjacency: Adjacency = adjacency
        self.term, self.leaf = term, term.leaves[0]
        self.areas = pinned(points.inputs(self.leaf))[:, 0]
        self.nodes, self.is_joined = adjacency.nodes_of(self.areas)

    def variances(self, points: Points) -> tuple[Any, Array]:
        """Return t, and the variance of each row's independent part."""
        scale, share = points.scale(self.term), share_of(self.leaf, points)
        if not scale >= 0:
            raise InvalidKernelError("Areas has a negative scale. Square it.")
        return scale * share, scale * (1 - share * self.is_joined)

    def pull(self, points: Points, by_t: Any, by_own: Array, gradient: Gradient) -> None:
        """Add to `gradient`, given that in the two `variances`."""
        by_share = by_t - dot(by_own, self.is_joined)
        share = self.leaf.scalar(points, "share")
        gradient.add(self.term.scale, by_own.sum() + share * by_share)
        gradient.add(self.leaf.slot_of("share"), points.scale(self.term) * by_share)

    def gather(self, table: Array) -> Array:
        return table.take(self.nodes, axis=0) * self.is_joined[:, None]

    def scatter(self, by_row: Array) -> Array:
        return sums_by(self.nodes, by_row * self.is_joined[:, None], self.adjacency.size)


class AreasPlan(Plan):
    name, is_linear, ample_jitter = "areas", True, 10 / DOUBLE_LOSS

    def __init__(self, terms: tuple[KernelTerm, ...], request: PlanRequest) -> None:
        self.terms, self.rows = terms, OnAreas(terms[0], request.points)
        pattern = self.rows.adjacency.pattern
        self.detail = f"a sparse factor of {pattern.entries:,} entries"
        self.seconds, self.column_seconds = costs.areas(
            pattern.size, pattern.entries, len(pattern.pairs.places)
        )
        self.memory = 48.0 * pattern.entries + 200.0 * len(request.points)

    def solver(self, points: Points, noise: Array) -> Solver:
        return _Areas(self, points.in_doubles(), noise)

    def block_size(self, n: int) -> int:
        return 2**20


class _Areas(Solver):
    def __init__(self, plan: AreasPlan, points: Points, noise: Array) -> None:
        super().__init__(plan, points, noise)
        self.at, adjacency = plan.rows, plan.rows.adjacency
        self.t, self.own = self.at.variances(points)
        self.nu = (noise + self.own)[:, None]
        if not all_between(self.t / self.nu, -1.0, DOUBLE_LOSS * points.slack):
            raise NotPositiveDefiniteError("The noise is below the smooth part's rounding.")
        self.u = ZeroSum(adjacency, self.at.scatter(self.t / self.nu)[:, 0])
        change = self.u.log_determinant - adjacency.prior.log_determinant
        self.log_determinant = change + log_sum(self.nu)

    def _fit(self, R: Array) -> tuple[Array, Array]:
        """Return G K⁻¹R at the nodes, which is the smooth part's mean over t; and K⁻¹R."""
        z = self.u.solve(self.at.scatter(R / self.nu))
        return z, (R - self.t * self.at.gather(z)) / self.nu

    def whiten(self, R: Array) -> tuple[Array, float]:
        (z, solved), adjacency = self._fit(R), self.at.adjacency
        steps = z.take(adjacency.edges[0], axis=0) - z.take(adjacency.edges[1], axis=0)
        sds = np.sqrt(self.t) * np.sqrt(adjacency.weights)[:, None]
        return np.vstack([solved * np.sqrt(self.nu), steps * sds]), self.log_determinant

    def solve(self, R: Array) -> Array:
        return self._fit(R)[1]

    @cached_property
    def _leverages(self) -> Array:
        """The diagonal of G K⁻¹."""
        return (self.at.gather(self.u.variances[:, None]) / self.nu)[:, 0]

    def precision_diagonal(self) -> Array:
        return (1 - self.t * self._leverages) / self.nu[:, 0]

    def precision_bound(self) -> Array:
        return 1 / self.nu[:, 0]

    def score(self, R: Array, replicates: float, gradient: Gradient) -> Score:
        z, solved = self._fit(R)
        smooth = np.einsum("ij,ij->j", solved, self.at.gather(z))
        by_t, by_nu = 0.5 * smooth.sum(), 0.5 * np.einsum("ij,ij->i", solved, solved)
        if replicates > NEXT_TO_NONE:
            by_t = by_t - 0.5 * replicates * self._leverages.sum()
            by_nu = by_nu - 0.5 * replicates * self.precision_diagonal()
        self.at.pull(self.points, by_t, by_nu, gradient)
        quadratic = np.einsum("ij,ij->j", solved, solved * self.nu) + self.t * smooth
        return Score(quadratic, self.log_determinant, -solved, like_noise(by_nu, self.noise))

    def predict(self, R: Array, target: Target, spread: Spread) -> tuple[Array, Array]:
        """An area with a row has the share γ of its residual as its independent part's mean."""
        if not target.among(self.terms):
            zeros = np.zeros((len(target.points), R.shape[1]))
            return zeros, prior_spread((), target.points, spread)
        new, order = OnAreas(self.terms[0], target.points), np.argsort(self.at.areas)
        rows = order[np.minimum(np.searchsorted(self.at.areas[order], new.areas), len(order) - 1)]
        is_seen, (z, solved) = 1.0 * (self.at.areas[rows] == new.areas), self._fit(R)
        means = self.t * new.gather(z) + (is_seen * self.own[rows])[:, None] * solved[rows]
        if spread == "none":
            return means, np.zeros(())
        left = 1 - is_seen + is_seen * (self.noise / self.nu[:, 0])[rows]
        own, loadings = new.variances(self.points)[1] * left, left * new.is_joined
        if spread == "diagonal":
            return means, own + self.t * loadings**2 * self.u.variances[new.nodes]
        smooth = self.u.between(new.nodes, new.nodes) * loadings * loadings[:, None]
        return means, own * (1.0 * (new.areas == new.areas[:, None])) + self.t * smooth
