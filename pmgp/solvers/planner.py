"""Chooses the solver for each data set that a kernel meets, and keeps its plan."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from pmgp.algebra.covariance import diagonal
from pmgp.algebra.features import MOST_HARMONICS
from pmgp.algebra.form import GROUPS, SERIES, Form, leaves_of
from pmgp.algebra.leaf import Cuts, Leaf
from pmgp.algebra.points import Points
from pmgp.algebra.validity import check_semidefinite, check_shapes, has_negative_scale
from pmgp.errors import (
    Declined,
    TooLargeError,
)
from pmgp.jit.arrays import peek, pinned
from pmgp.jit.recording import recording_by, stop_recording
from pmgp.solvers import advice, costs
from pmgp.solvers.choice import AUTOMATIC, REFERENCE, Requested, method_of
from pmgp.solvers.memory import has_room, require_memory
from pmgp.solvers.method import Choice
from pmgp.solvers.observations import Batch, Observations
from pmgp.solvers.seam import Plan, PlanRequest

Array = np.ndarray

# Plans are kept for as many data sets as hold this many rows together.
_KEPT_ROWS = 2_000_000
# A term with this many times the noise's variance needs more care with its rounding.
_VAGUE = 1e6
# The factors on a lengthscale that are tried when a problem does not fit in memory.
_STRETCHES = [1.5**power for power in range(1, 64)]


class Planner:
    """Everything about a GP that outlasts its numbers.

    `varying` names the slots that change between evaluations, and `evaluations` is about how many
    there will be. A plan is kept for each data set, and made again when the data change.
    """

    def __init__(
        self,
        form: Form,
        solver: Requested = "auto",
        varying: frozenset[int] = frozenset(),
        evaluations: int = 1,
        merge_repeats: bool = True,
        data_may_change: bool = True,
    ) -> None:
        self.form, self.method = form, method_of(solver)
        self.varying, self.evaluations = varying, evaluations
        self.merge_repeats = merge_repeats and 0 not in varying
        self.data_may_change, self.adds_jitter = data_may_change, True
        self._finite = tuple(term for term in form.terms if term.is_finite)
        approximated = self.method.approximated(form.terms)
        self._periodic = leaves_of((x for x in form.terms if x not in approximated), SERIES)
        self._exp_quads = leaves_of(
            form.terms if self.method.uses_bumps else (),
            lambda leaf: leaf.has_bumps and len(leaf.by_axis()) == leaf.width,
        )
        self._groups = [leaf.columns[0] for leaf in leaves_of(form.terms, GROUPS)]
        self._plans: dict[Hashable, tuple[Array, Choice]] = {}
        self._dense_at_any_cuts: set[Hashable] = set()
        self.of_sites, self.slack = False, 1.0  # as in `PlanRequest` and in `Points`
        self.plans_for_draws: dict[Hashable, Any] = {}

    def harmonics(
        self,
        points: Points,
        noise: Array | None = None,
        stretch: Mapping[Leaf, float] | None = None,
    ) -> dict[Leaf, int]:
        """Return where to cut each series, with some lengthscales `stretch` times as long."""
        cuts: dict[Leaf, int] = {}
        # With few rows, bumps cannot beat the dense solver, and each cut would be a new plan.
        rows = len(points) if self.method.is_automatic else math.inf
        exp_quads = (x for x in self._exp_quads if rows > costs.ROWS_FOR_BUMPS**x.width)
        for leaf in (*self._periodic, *exp_quads):
            scales = (points.scale(term) for term in self.form.terms if leaf in term.leaves)
            tiny = noise is not None and any(each > _VAGUE * noise.min() for each in scales)
            for axis in leaf.by_axis():
                # Such a series cannot win either, so one plan serves for all its lengths.
                is_hopeless = noise is not None and rows <= costs.ROWS_FOR_BUMPS and not stretch
                if is_hopeless and axis.outnumbers(points):
                    cuts[axis] = MOST_HARMONICS + 1
                else:
                    cuts[axis] = axis.cut(points, tiny, (stretch or {}).get(axis, 1.0))
        return cuts

    def choice(self, points: Points, noise: Array) -> Choice:
        choice = self._choice(points, noise, vague=False)
        if self._finite and choice.plan.is_dense and self.method.is_automatic:
            vague = diagonal(self._finite, points).max() > _VAGUE * noise.min()
            return self._choice(points, noise, vague=True) if vague else choice
        return choice

    def _choice(self, points: Points, noise: Array, vague: bool) -> Choice:
        check_shapes(self.form.terms, points)
        X = points.values[0]
        # Random inputs change every time, and a plan for them rests on their groups alone.
        inputs = pinned(X[:, self._groups] if 0 in self.varying else X)
        problem = (
            X.shape,
            inputs[:: len(X) // 4 + 1].tobytes(),
            tuple([value.shape for value in points.values]),
            bool(noise.min() > 0),
            has_negative_scale(self.form.terms, points),
            vague,
        )
        # Cuts move with the lengthscales, and each new one would be planned and recorded afresh.
        is_uncut = problem in self._dense_at_any_cuts
        harmonics = self._hopeless_cuts if is_uncut else self.harmonics(points, noise)
        key = problem, tuple(harmonics.values())
        known = self._plans.get(key)
        if known and np.array_equal(known[0], inputs) and known[1].plan.fits(points, noise):
            return known[1]
        try:
            with recording_by(None):
                choice = self._choose(points.peeked(), peek(noise), harmonics, vague)
                if (
                    harmonics
                    and not (is_uncut or vague)
                    and self._is_dense_anyway(choice, points, noise)
                ):
                    self._dense_at_any_cuts.add(problem)
        except Exception:
            stop_recording("No guard has seen why the planning failed.")
            raise
        # This also makes a replay check what the plan found in the values.
        if not choice.plan.fits(points, noise):
            stop_recording("The values are not equal to themselves.")
        if (len(self._plans) + 1) * max(len(X), 5000) > _KEPT_ROWS:
            self._plans = {}
        self._plans[key] = inputs.copy(), choice
        return choice

    @cached_property
    def _hopeless_cuts(self) -> dict[Leaf, int]:
        leaves = (*self._periodic, *self._exp_quads)
        return {axis: MOST_HARMONICS + 1 for leaf in leaves for axis in leaf.by_axis()}

    def _is_dense_anyway(self, choice: Choice, points: Points, noise: Array) -> bool:
        """Whether the dense solver would still be chosen if every series were at its shortest."""
        if not (choice.plan.is_dense and self.method.is_automatic):
            return False
        points, noise = points.peeked(), peek(noise)
        shortest = self.harmonics(points, None, dict.fromkeys(self._hopeless_cuts, _STRETCHES[-1]))
        request = self._request(points, noise, shortest)
        return self.method.choose(self.form.terms, request).plan.is_dense

    def _request(
        self, points: Points, noise: Array, cuts: Cuts, vague: bool = False
    ) -> PlanRequest:
        known = self.varying, self.evaluations, cuts, vague, self.data_may_change
        return PlanRequest(points, noise, *known, of_sites=self.of_sites)

    def in_turn(self, points: Points, noise: Array) -> Plan:
        """Return the cheapest plan that neither pools tied rows nor sorts them onto a lattice."""
        request = self._request(points, noise, self.harmonics(points, noise))
        method = self.method.approximation or AUTOMATIC
        return method.choose(self.form.terms, replace(request, in_turn=True)).plan

    def reference(self, points: Points, noise: Array) -> Plan:
        """Return the plan that applies to anything, and offers everything."""
        return REFERENCE.choose(self.form.terms, self._request(points, noise, {})).plan

    def explain(self, points: Points, noise: Array) -> str:
        automatic = Planner(self.form, varying=self.varying)
        request = self._request(points, noise, automatic.harmonics(points, noise))
        return advice.explain(self.form.terms, request, self.choice(points, noise))

    def _choose(self, points: Points, noise: Array, harmonics: Cuts, vague: bool) -> Choice:
        request = self._request(points, noise, harmonics, vague)
        try:
            choice = self.method.choose(self.form.terms, request)
        except Declined as reason:
            raise self.method.refusal(reason) from None
        self._require_room(choice, request)
        return choice

    def _require_room(self, choice: Choice, request: PlanRequest) -> None:
        name = f"The {choice.plan.name} solver for {len(request.points):,} rows"
        try:
            require_memory(choice.plan.memory, name, "")
        except TooLargeError as error:
            ways = (
                self._longer_lengthscale(request),
                advice.way_out(self.form.terms, request, choice),
            )
            way_out = " ".join(filter(None, ways)) or self.method.when_too_large
            raise TooLargeError(
                "\n".join([f"{error}{way_out}", *advice.obstacles(choice)])
            ) from None

    def _longer_lengthscale(self, request: PlanRequest) -> str:
        """Return bounds at which the problem would fit, on as few lengthscales as will do."""
        lengths = {x: abs(x.vector(request.points, "ls").item()) for x in request.harmonics}

        def fits(leaves: list[Leaf], stretch: float) -> bool:
            cuts = self.harmonics(request.points, request.noise, dict.fromkeys(leaves, stretch))
            try:
                plan = self.method.choose(self.form.terms, replace(request, harmonics=cuts)).plan
            except Declined:
                return False
            return has_room(plan.memory)

        longest_first = sorted(lengths, key=request.harmonics.__getitem__, reverse=True)
        for count in range(1, len(longest_first) + 1):
            if fits(leaves := longest_first[:count], _STRETCHES[-1]):
                place = bisect_left(_STRETCHES, True, key=partial(fits, leaves))
                return " ".join(
                    f"{x.name} has ls={lengths[x]:.3g}, and a short lengthscale takes many "
                    f"{'bumps' if x.has_bumps else 'harmonics'}. Keep ls above "
                    f"{1.05 * _STRETCHES[place] * lengths[x]:.2g}, say by truncating its prior."
                    for x in leaves
                )
        return ""

    def batches(self, observations: Observations) -> list[Batch]:
        if has_negative_scale(self.form.terms, observations.points):
            check_semidefinite(self.form.terms, observations.points, most_rows=200)
        if self.slack != 1:
            observations = replace(
                observations, points=replace(observations.points, slack=self.slack)
            )
        return observations.batches(self.form.terms, self.merge_repeats)
