"""A smooth of one covariate beside a field, through its values at some of the rows: the knots.

No ordering makes the two sparse together, since rows that are near in the one are far in the other.
The data see the cubic through the four nearest knots. New points see the kernel itself.
"""

from __future__ import annotations

import numpy as np
from scipy import sparse

from pmgp.algebra.form import KernelTerm, leaves_of
from pmgp.algebra.points import Points
from pmgp.solvers.grouped.shared import Shared, SharedPlan
from pmgp.solvers.repeats import DistinctInputs
from pmgp.solvers.seam import Plan, PlanRequest, Solver
from pmgp.solvers.vecchia.metric import LagKernel
from pmgp.solvers.vecchia.neighbours import Neighbours

Array = np.ndarray

_ORDER = 4


class KnotsPlan(SharedPlan):
    """A term as its regression on `count` knots, on top of an inner plan.

    It needs more distinct inputs than knots. Each knot is the farthest from those before.
    """

    def __init__(self, term: KernelTerm, count: int, inner: Plan, request: PlanRequest) -> None:
        x = self.x = LagKernel((term,), request.points).inputs(request.points)
        values, first = np.unique(x, return_index=True)
        near = Neighbours(values[:, None], 0, in_turn=False)
        chosen = np.sort(near.rows[near.order[: max(count, _ORDER)]])
        repeats = DistinctInputs(leaves_of((term,)), request)
        repeats.first, count = first[chosen], len(chosen)
        super().__init__((term,), repeats, inner)
        self.detail = f"{term.name} at {count:,} knots, on top of {inner.detail}"
        # A stencil grows towards the nearer knot, so that it reaches across no gap in the data.
        knots = np.r_[-np.inf, values[chosen], np.inf]
        low = high = np.searchsorted(knots, x)
        for _ in range(_ORDER):
            down = x - knots[low - 1] < knots[high] - x
            low, high = low - down, high + ~down
        stencils, weights = low + np.arange(_ORDER), np.ones((len(x), _ORDER))
        for shift in range(1, _ORDER):
            others = np.roll(knots[stencils], shift, axis=1)
            weights *= (x - others) / (knots[stencils] - others)
        entries = weights.ravel(), stencils.ravel() - 1, _ORDER * np.arange(len(x) + 1)
        self.loadings = sparse.csr_array(entries, (len(x), count))

    def fits(self, points: Points, noise: Array) -> bool:
        same = np.array_equal(LagKernel(self.own, points).inputs(points), self.x)
        return same and self.inner.fits(points, noise)

    def solver(self, points: Points, noise: Array) -> Solver:
        return _Knots(self, points, noise)


class _Knots(Shared):
    def __init__(self, plan: KnotsPlan, points: Points, noise: Array) -> None:
        self.loadings = plan.loadings
        super().__init__(plan, points, noise)

    def load(self, latent: Array) -> Array:
        return self.loadings @ latent
