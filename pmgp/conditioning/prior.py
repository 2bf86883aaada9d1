"""Prior draws. Terms are independent, so each is drawn by its own cheapest exact method.

Terms that the user has `Vecchia` approximate are drawn by that, together.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from pmgp.algebra.features import MOST_HARMONICS, Loadings, width
from pmgp.algebra.form import GROUPS, OPAQUE, SCALINGS, SERIES, Term, leaves_of
from pmgp.algebra.leaf import Leaf
from pmgp.algebra.points import Points, distinct, keys_of
from pmgp.errors import Declined
from pmgp.solvers.banded import solver as banded
from pmgp.solvers.dense.solver import DensePlan
from pmgp.solvers.kronecker.draws import on_a_grid
from pmgp.solvers.memory import require_memory
from pmgp.solvers.planner import Planner
from pmgp.solvers.seam import PlanRequest
from pmgp.solvers.state_space.solver import StateSpacePlan
from pmgp.solvers.toeplitz.draws import along_a_column
from pmgp.solvers.vecchia.draws import NearestDraws

Array = np.ndarray
type Terms = tuple[Term, ...]


class PriorSampler:
    """Draws sums of terms. The planner keeps each term's sorted inputs from call to call."""

    def __init__(self, planner: Planner) -> None:
        self.varying, self.evaluations = planner.varying, planner.evaluations
        self._recursions, option = planner.plans_for_draws, planner.approximation
        self._nearest = option and NearestDraws(planner.form.terms, option, self._recursions)

    def draw(
        self,
        terms: Terms,
        points: Points,
        harmonics: Mapping[Leaf, int],
        count: int,
        rng: np.random.Generator,
        data: int = 0,
    ) -> Array:
        """Return `count` draws of the sum of `terms`, as columns.

        The first `data` rows may lie on a lattice that the others do not.
        """
        request = PlanRequest(points, np.zeros(1), self.varying, self.evaluations, harmonics)
        total = np.zeros((len(points), count))
        if self._nearest and (local := tuple(x for x in terms if x in self._nearest.terms)):
            total += self._nearest.draw(local, points, count, rng)
            terms = tuple(term for term in terms if term not in local)
        if any(points.scale(term) < 0 for term in terms):
            return total + _by_factoring(terms, points, count, rng)
        left: dict[tuple[Leaf, ...], list[Term]] = {}
        for term in terms:
            draws = self._by_structure(term, request, count, rng)
            for method in (on_a_grid, along_a_column):
                draws = method(term, points, data, count, rng) if draws is None else draws
            if draws is None:
                left.setdefault(term.having(GROUPS), []).append(term)
            else:
                total += draws
        for together in left.values():
            total += _by_factoring(tuple(together), points, count, rng)
        return total

    def _by_structure(
        self, term: Term, request: PlanRequest, count: int, rng: np.random.Generator
    ) -> Array | None:
        points, n = request.points, len(request.points)
        series = [request.harmonics.get(leaf, math.inf) for leaf in term.having(SERIES)]
        if max(series, default=0) > MOST_HARMONICS:
            return None
        with suppress(Declined):
            return banded.draw(term, points, count, rng)
        # Bumps must reach every point that is drawn, and not just the data.
        bells = (
            x for leaf in term.leaves if leaf.has_bumps for x in leaf.by_axis() if x.width == 1
        )
        cuts = {**request.harmonics, **{axis: axis.cut(points) for axis in bells}}
        most = max(n, 100) if term.is_finite else n / 4
        if (
            all(x.has_features(cuts) for x in term.leaves)
            and width(term.leaves, points, cuts) <= most
        ):
            features = Loadings(term.leaves, points, points, cuts).values
            weights = rng.standard_normal((features.shape[1], count))
            return features @ (math.sqrt(points.scale(term)) * weights)
        with suppress(Declined):
            # A plan may outlive its model, as PyTensor takes Ops of the same form for one.
            key = term.index, *series, width(term.having(SCALINGS), points, {})
            plan = self._recursions.get(key) or StateSpacePlan((term,), request)
            self._recursions[key] = plan
            if plan.size < max(n / 10, 20):
                return plan.draw(points, rng.standard_normal((n, count)))
        return None


def _dense_plan(terms: Terms, points: Points) -> DensePlan:
    common = [leaf for leaf in terms[0].having(GROUPS) if all(leaf in t.leaves for t in terms)]
    keys = [points.inputs(leaf)[:, 0] for leaf in common]
    plan = DensePlan(terms, len(points), distinct(keys, len(points))[0] if common else None)
    require_memory(
        8.0 * float(plan.sizes.astype(float) @ plan.sizes),
        f"A joint draw of {terms[0].name} at {len(points):,} inputs",
        "Draw at fewer points, or use a kernel with a state-space form, such as Matern52.",
    )
    return plan


def _by_factoring(terms: Terms, points: Points, count: int, rng: np.random.Generator) -> Array:
    codes = first = np.arange(len(points))
    if not leaves_of(terms, OPAQUE):
        codes, first = distinct(keys_of(points, leaves_of(terms)), len(points))
    rows = points.take(first)
    return _dense_plan(terms, rows).draw(rows, rng.standard_normal((len(first), count)))[codes]
