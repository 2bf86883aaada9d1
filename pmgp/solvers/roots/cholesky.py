"""A dense Cholesky factor, or one for each group."""

from __future__ import annotations

import numpy as np

from pmgp.algebra.covariance import Covariance
from pmgp.algebra.form import Term
from pmgp.algebra.points import Gradient, Points
from pmgp.errors import NotPositiveDefiniteError
from pmgp.jit.arrays import DOUBLE, all_finite, contiguous
from pmgp.jit.compiled import Compiled
from pmgp.jit.recording import stop_recording
from pmgp.solvers.dense.solver import DensePlan, copy_runs
from pmgp.solvers.roots.root import Root

Array = np.ndarray

# Past this, Python's share of the time is nothing, and a recording would only hold memory.
_MOST_RECORDED_SECONDS = 0.02


@Compiled
def _fill_outer(sizes: Array, a: Array, b: Array, buffer: Array) -> None:
    """Give each block the entries a[max(i, j)] · b[min(i, j)]."""
    start = at = 0
    for size in sizes:
        for i in range(start, start + size):
            for j in range(start, start + size):
                buffer[at] = a[max(i, j)] * b[min(i, j)]
                at += 1
        start += size


class Cholesky(Root):
    def __init__(self, terms: tuple[Term, ...], n: int, block_of: Array | None) -> None:
        self.terms, self.plan = terms, DensePlan(terms, n, block_of)
        self.detail = self.plan.detail or f"a dense Cholesky factor of {n:,} rows"
        self.seconds, self.memory = 3 * self.plan.seconds, 2 * self.plan.memory

    def _factor(self, points: Points, jitter: Array) -> Array:
        if self.seconds > _MOST_RECORDED_SECONDS:
            stop_recording("The problem is large.")
        blocks = self.plan.blocks
        buffer = DOUBLE.empty(blocks.length)
        for places, panel in self.plan.triangle:
            values = Covariance(self.terms, points, points, panel).values()
            copy_runs(places, panel.lengths, values, buffer, True)
        buffer[blocks.diagonal] = buffer[blocks.diagonal] + jitter
        if not (blocks.factor(buffer) and all_finite(buffer[blocks.diagonal])):
            raise NotPositiveDefiniteError("The covariance does not factor with this jitter.")
        return buffer

    def colour(self, points: Points, jitter: Array, z: Array) -> Array:
        plan = self.plan
        with plan.threads():
            factors = self._factor(points.take(plan.order), jitter)
            return plan.unsort(plan.blocks.multiply(factors, plan.sort(z[:, None])))[:, 0]

    def pullback(
        self, points: Points, jitter: Array, z: Array, f: Array, by_f: Array, gradient: Gradient
    ) -> tuple[Array, Array]:
        # Twice the gradient in K is L⁻ᵀ M L⁻¹, where M mirrors the lower triangle of by_z zᵀ.
        plan, blocks, points = self.plan, self.plan.blocks, points.take(self.plan.order)
        with plan.threads():
            factors, twice = self._factor(points, jitter), DOUBLE.empty(blocks.length)
            by_z = blocks.multiply(factors, plan.sort(by_f[:, None]), transposed=True)[:, 0]
            _fill_outer(blocks.sizes, contiguous(by_z), contiguous(plan.sort(z)), twice)
            blocks.solve_both_sides(factors, twice)
        for places, panel in plan.triangle:
            adjoint = DOUBLE.empty(panel.size)
            copy_runs(places, panel.lengths, adjoint, twice, False)
            Covariance(self.terms, points, points, panel).pull(adjoint, gradient)
        return plan.unsort(by_z), 0.5 * twice[blocks.diagonal].sum(keepdims=True)
