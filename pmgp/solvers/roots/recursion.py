"""The Cholesky factor of a state-space kernel, in the order of time: the Kalman filter undone."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pmgp.algebra.features import MOST_HARMONICS
from pmgp.algebra.form import SERIES, Term, leaves_of
from pmgp.algebra.points import Gradient, Points
from pmgp.errors import InvalidKernelError, NotPositiveDefiniteError
from pmgp.jit.arrays import DOUBLE, all_between
from pmgp.solvers.roots.root import Root
from pmgp.solvers.seam import PlanRequest
from pmgp.solvers.state_space.model import StateVectors
from pmgp.solvers.state_space.solver import StateSpacePlan
from pmgp.solvers.state_space.sweep import Sweep

Array = np.ndarray


class Recursion(Root):
    """The factor is unique, so it does not jump where a series gains a harmonic."""

    def __init__(self, terms: tuple[Term, ...], request: PlanRequest) -> None:
        self.terms, self.request = terms, request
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
        vectors = StateVectors(model, points, DOUBLE, model.by_row)
        sweep = Sweep(vectors, timeline, jitter, plan.evaluations)
        precisions = sweep.filter(R, record=R.size > 0).precisions
        if not all_between(precisions, 0.0):
            raise NotPositiveDefiniteError("The covariance does not factor with this jitter.")
        return sweep, timeline.unsort(1.0 / np.sqrt(precisions))

    def colour(self, points: Points, jitter: Array, z: Array) -> Array:
        sweep, sd = self._filter(points, jitter, np.empty((len(z), 0)))
        return sweep.timeline.unsort(sweep.colour(sweep.timeline.sort((sd * z)[:, None])))[:, 0]

    def pullback(
        self, points: Points, jitter: Array, z: Array, f: Array, by_f: Array, gradient: Gradient
    ) -> tuple[Array, Array]:
        sweep, sd = self._filter(points, jitter, f[:, None])
        by_errors, by_jitter = sweep.reverse(0.0, gradient, by_f[:, None])
        return sd * by_errors[:, 0], by_jitter
