"""A dense Cholesky factor, or one for each group."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from pmgp.algebra.form import GROUPS, Terms, leaves_of
from pmgp.algebra.points import Gradient, Points
from pmgp.errors import NotPositiveDefiniteError
from pmgp.jit.arrays import DOUBLE, all_finite, contiguous
from pmgp.jit.compiled import Compiled
from pmgp.jit.recording import stop_recording
from pmgp.solvers.dense.solver import DensePlan
from pmgp.solvers.memory import require_memory
from pmgp.solvers.root import (
    ROUNDING_JITTER,
    TOO_LARGE,
    Jitter,
    Root,
    RootPlan,
    can_pool,
    columns_of,
    equal_rows,
    gathered,
)
from pmgp.solvers.seam import PlanRequest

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


def _farthest_first(X: Array) -> Array:
    """Return an order in which each row is the farthest from those before it.

    A factor in this order interpolates each row from earlier ones. In the order of the inputs it
    would extrapolate, and a smooth kernel's rounding errors would grow 1e5 times as large in f.
    """
    unit = (X - X.min(axis=0)) / np.maximum(np.ptp(X, axis=0), 1e-300)
    # Like Chebyshev nodes, early rows favour the edges. Whole numbers tie alike on any machine.
    columns = np.round(2**20 * np.arcsin(0.9 * (2 * unit.T - 1)))
    order, nearest = np.empty(len(X), np.intp), np.full(len(X), np.inf)
    row = (columns**2).sum(axis=0).argmin()
    for place in range(len(X)):
        np.minimum(nearest, ((columns - columns[:, row, None]) ** 2).sum(axis=0), out=nearest)
        order[place], nearest[row] = row, -1.0
        row = nearest.argmax()
    return order


@dataclass(frozen=True)
class CholeskyRootPlan(RootPlan):
    rows: int = 0  # of its largest block, when the model was built
    has_random_inputs: bool = False

    is_dense = True

    @classmethod
    def of(cls, terms: Terms, request: PlanRequest, jitter: Jitter) -> Self:
        """Return one factor for all these terms."""
        X, pools = request.points.values[0], can_pool(terms, request.varying)
        X = X[equal_rows(X, leaves_of(terms))[1]] if pools else X
        rows = np.bincount(equal_rows(X, cls(terms, jitter).groups)[0]).max()
        return cls(terms, jitter, pools, int(rows), 0 in request.varying)

    @classmethod
    def claim(cls, terms: Terms, request: PlanRequest, jitter: Jitter) -> Iterator[Self]:
        """Terms with few distinct inputs get a small factor, and the others share one."""
        X, rest = request.points.values[0], list(terms)
        for some in gathered(terms, lambda term: (term.having(GROUPS), columns_of(term.leaves))):
            if (plan := cls.of(some, request, jitter)).size(X) <= len(X) / 2:
                yield plan
                rest = [term for term in rest if term not in some]
        for some in gathered(rest, lambda term: term.having(GROUPS)):
            yield cls.of(some, request, jitter)

    @property
    def least_share(self) -> float:
        return max(ROUNDING_JITTER, 2 * self.rows * float(np.finfo(float).eps))

    def of_distinct_rows(self, request: PlanRequest) -> Root:
        X = request.points.values[0]
        plan = DensePlan(self.terms, len(X), equal_rows(X, self.groups)[0] if self.groups else None)
        require_memory(2 * plan.memory, f"The Cholesky factor of {len(X):,} rows", TOO_LARGE)
        # With a chosen jitter the rows keep their order, so that z gives the f that PyMC's does.
        if self.jitter.is_least:
            # The order must not move with random inputs, so it only scatters their rows.
            columns = list(columns_of(leaves_of(self.terms)))
            places = np.arange(len(X))[:, None] if self.has_random_inputs else X[:, columns]
            blocks = np.split(plan.sort(np.arange(len(X))), np.cumsum(plan.sizes)[:-1])
            plan.order = np.concatenate([rows[_farthest_first(places[rows])] for rows in blocks])
        return CholeskyRoot(plan)


class CholeskyRoot(Root):
    def __init__(self, plan: DensePlan) -> None:
        self.plan, self.seconds = plan, 3 * plan.seconds
        self.detail = plan.detail or f"a dense Cholesky factor of {plan.sizes[0]:,} rows"

    def _factor(self, points: Points, jitter: Array) -> Array:
        if self.seconds > _MOST_RECORDED_SECONDS:
            stop_recording("The problem is large.")
        blocks, buffer = self.plan.blocks, self.plan.matrix(points)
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
            if not gradient.wanted:  # Then the jitter, which follows the kernel, is fixed too.
                return plan.unsort(by_z), np.full(1, np.nan)
            _fill_outer(blocks.sizes, contiguous(by_z), contiguous(plan.sort(z)), twice)
            blocks.solve_both_sides(factors, twice)
        plan.pull(points, twice, gradient)
        return plan.unsort(by_z), 0.5 * twice[blocks.diagonal].sum(keepdims=True)
