"""A square root of `Areas`: a normal for each node of the smooth part, and each area of X."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from pmgp.algebra.form import KernelTerm, Terms
from pmgp.algebra.points import Gradient, Points, distinct
from pmgp.jit.arrays import DOUBLE, dot, sums_by
from pmgp.solvers import costs
from pmgp.solvers.areas.solver import OnAreas
from pmgp.solvers.method import DrawRequest
from pmgp.solvers.root import Jitter, Root, RootPlan, equal_rows
from pmgp.solvers.seam import PlanRequest
from pmgp.sparse import loops

Array = np.ndarray


@dataclass(frozen=True)
class AreasRootPlan(RootPlan):
    nodes: int = 0

    takes_jitter = False

    @classmethod
    def claim(cls, terms: Terms, request: PlanRequest, jitter: Jitter) -> Iterator[Self]:
        for term in terms:
            if len(term.leaves) == 1 and (adjacency := term.leaves[0].adjacency):
                yield cls((term,), jitter, nodes=adjacency.size)

    @property
    def share(self) -> float:
        return 0.0

    def size(self, X: Array) -> int:
        return self.nodes + len(equal_rows(X, self.terms[0].leaves)[1])

    def of_distinct_rows(self, request: PlanRequest) -> Root:
        return _AreasRoot(self.terms[0], request.points)


class _AreasRoot(Root):
    """u is a draw with each part's root at zero, less the part's mean."""

    def __init__(self, term: KernelTerm, points: Points) -> None:
        self.at = OnAreas(term, points)
        self.adjacency = adjacency = self.at.adjacency
        self.codes, first = distinct([self.at.areas], len(points))
        self.size, self.lists = adjacency.size + len(first), adjacency.pattern.lists
        self.weights, variances = adjacency.prior.factor.posterior
        self.sds, self.counts = np.sqrt(variances)[:, None], adjacency.counts[adjacency.parts, None]
        self.detail = f"a sparse factor of {len(self.weights):,} entries"
        self.seconds = 2 * costs.areas(adjacency.size, len(self.weights), 0)[1]

    def _centred(self, table: Array) -> Array:
        return table - self.adjacency.totals(table) / self.counts

    def _parts(self, z: Array) -> tuple[Array, Array]:
        """Return u and v at the rows, for normals of (size, k)."""
        table = DOUBLE.copy(self.sds * z[: self.adjacency.size])
        loops.solve(self.lists, self.weights, table)
        return self.at.gather(self._centred(table)), z.take(len(table) + self.codes, axis=0)

    def coloured(self, points: Points, z: Array) -> Array:
        (t, own), (u, v) = self.at.variances(points), self._parts(z)
        return np.sqrt(t) * u + np.sqrt(own)[:, None] * v

    def colour(self, points: Points, jitter: Array, z: Array) -> Array:
        return self.coloured(points, z[:, None])[:, 0]

    def pullback(
        self, points: Points, jitter: Array, z: Array, f: Array, by_f: Array, gradient: Gradient
    ) -> tuple[Array, Array]:
        u, v = self._parts(z[:, None])
        sd, sds = (np.sqrt(each) for each in self.at.variances(points))
        # A part with no variance has no slope that a sampler could use.
        by_t, by_own = dot(by_f, u[:, 0]) * sd / (2 * sd**2 + 1e-300), by_f * v[:, 0] * sds
        self.at.pull(points, by_t, by_own / (2 * sds**2 + 1e-300), gradient)
        table = DOUBLE.copy(self._centred(self.at.scatter(sd * by_f[:, None])))
        loops.solve_transposed(self.lists, self.weights, table)
        by_v = sums_by(self.codes, sds * by_f, self.size - len(table))
        return np.concatenate([(self.sds * table)[:, 0], by_v]), np.zeros(1)


def draw(term: KernelTerm, job: DrawRequest) -> Array:
    root = _AreasRoot(term, job.request.points)
    return root.coloured(job.request.points, job.rng.standard_normal((root.size, job.count)))
