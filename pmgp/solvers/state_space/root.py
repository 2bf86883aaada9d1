"""The Cholesky factor of a state-space kernel, in the order of time: the Kalman filter undone."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pmgp.algebra.features import MOST_HARMONICS
from pmgp.algebra.form import GROUPS, SERIES, KernelTerm, Terms, leaves_of
from pmgp.algebra.points import Gradient, Points
from pmgp.errors import Declined, InvalidKernelError, NotPositiveDefiniteError
from pmgp.jit.arrays import DOUBLE, EXTENDED, all_between, as_doubles, log_sum
from pmgp.jit.recording import stop_recording
from pmgp.solvers.root import Jitter, Root, RootPlan, can_pool, gathered
from pmgp.solvers.seam import PlanRequest
from pmgp.solvers.state_space import markov
from pmgp.solvers.state_space.model import StateVectors
from pmgp.solvers.state_space.solver import StateSpacePlan, check_applies
from pmgp.solvers.state_space.sweep import Sweep

Array = np.ndarray


# Doubles will do while the pivots' geometric mean is over this share of the prior's variance. A
# few smaller ones, at close inputs, disturb f only there.
_LEAST_TYPICAL_PIVOT = 1e-7
# A series alone has finite rank, so most of its pivots are jitter. Up to this many rows, a dense
# factor is quicker than double-doubles.
_MOST_DENSE_ROWS = 1200


def _groups_and_inputs(term: KernelTerm) -> Hashable:
    inputs = {(x.slot, x.columns) for x in term.leaves if x.width and not x.splits_groups}
    return frozenset(term.having(GROUPS)), frozenset(inputs)


def _applies(term: KernelTerm, request: PlanRequest) -> bool:
    # Random inputs would change their order, and f would jump where they do.
    with suppress(Declined):
        check_applies((term,))
        return 0 not in request.varying
    return False


@dataclass(frozen=True)
class StateSpaceRootPlan(RootPlan):
    @classmethod
    def claim(cls, terms: Terms, request: PlanRequest, jitter: Jitter) -> Iterator[Self]:
        is_small = len(request.points) <= _MOST_DENSE_ROWS
        for some in gathered((x for x in terms if _applies(x, request)), _groups_and_inputs):
            if jitter.is_least and all(map(markov.applies, some)):
                yield from (cls((term,), jitter, pools_ties=True) for term in some)
            elif not (jitter.is_least and is_small and all(term.is_finite for term in some)):
                yield cls(some, jitter, can_pool(some, request.varying))

    @property
    def _is_markov(self) -> bool:
        return self.jitter.is_least and all(map(markov.applies, self.terms))

    @property
    def least_share(self) -> float:
        return 0.0 if self._is_markov else super().least_share

    def of_distinct_rows(self, request: PlanRequest) -> Root:
        if self._is_markov:
            return markov.MarkovRoot(self.terms[0], request.points)
        return FilterRoot(self.terms, request, self.jitter.is_least)


def _loses_digits(sweep: Sweep, precisions: Array) -> bool:
    losses = precisions * sweep.prior_variances() + 1.0
    return bool(log_sum(losses) > -len(losses) * np.log(_LEAST_TYPICAL_PIVOT))


class FilterRoot(Root):
    """The factor is unique, so it does not jump where a series gains a harmonic.

    It is found in double-doubles where doubles fail, or if `is_careful` where they lose digits.
    """

    def __init__(self, terms: Terms, request: PlanRequest, is_careful: bool) -> None:
        self.terms, self.request, self.is_careful = terms, request, is_careful
        self._plans: dict[tuple[int, ...], StateSpacePlan] = {}
        plan = self._plan(request.points)
        self.detail, self.seconds = f"a recursion on {plan.detail}", 1.5 * plan.seconds

    def _plan(self, points: Points) -> StateSpacePlan:
        cuts = {leaf: leaf.cut(points) for leaf in leaves_of(self.terms, SERIES)}
        if max(key := tuple(cuts.values()), default=0) > MOST_HARMONICS:
            raise InvalidKernelError("Periodic needs too many harmonics at this lengthscale.")
        if key not in self._plans:
            self._plans[key] = StateSpacePlan(self.terms, replace(self.request, harmonics=cuts))
        return self._plans[key]

    def _filter(self, points: Points, jitter: Array, R: Array) -> tuple[Sweep, Array]:
        """Return the sweep, and each row's sd given the earlier ones in the caller's order."""
        plan = self._plan(points)
        model, timeline = plan.model(self.request.points), plan.timeline(points)
        for number in (DOUBLE, EXTENDED):
            vectors = StateVectors(model, points, number, model.by_row)
            sweep = Sweep(vectors, timeline, jitter, plan.evaluations)
            precisions = as_doubles(sweep.filter(R, record=R.size > 0).precisions)
            if all_between(precisions, 0.0) and not (
                number is DOUBLE and self.is_careful and _loses_digits(sweep, precisions)
            ):
                return sweep, timeline.unsort(1.0 / np.sqrt(precisions))
            stop_recording("Double-double arithmetic stays in NumPy.")
        raise NotPositiveDefiniteError("The covariance does not factor with this jitter.")

    def colour(self, points: Points, jitter: Array, z: Array) -> Array:
        sweep, sd = self._filter(points, jitter, np.empty((len(z), 0)))
        return sweep.timeline.unsort(sweep.from_errors(sweep.timeline.sort((sd * z)[:, None])))[
            :, 0
        ]

    def pullback(
        self, points: Points, jitter: Array, z: Array, f: Array, by_f: Array, gradient: Gradient
    ) -> tuple[Array, Array]:
        sweep, sd = self._filter(points, jitter, f[:, None])
        by_errors, by_jitter = sweep.reverse(0.0, gradient, by_f[:, None])
        return sd * by_errors[:, 0], by_jitter
