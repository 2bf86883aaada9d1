"""Chooses the solver for each data set that a kernel meets, and keeps its plan."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from pmgp.algebra.covariance import diagonal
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
from pmgp.solvers.choice import Choice, choose
from pmgp.solvers.memory import require_memory
from pmgp.solvers.observations import Batch, Observations
from pmgp.solvers.seam import PlanRequest

Array = np.ndarray

# Plans are kept for as many data sets as hold this many rows together.
_KEPT_ROWS = 2_000_000
# A term with this many times the noise's variance needs more care with its rounding.
_VAGUE = 1e6


class Planner:
    """Everything about a GP that outlasts its numbers.

    `varying` names the slots that change between evaluations, and `evaluations` is about how many
    there will be. A plan is kept for each data set, and made again when the data change.
    """

    def __init__(
        self,
        form: Form,
        solver: str = "auto",
        varying: frozenset[int] = frozenset(),
        evaluations: int = 1,
        merge_repeats: bool = True,
    ) -> None:
        self.form, self.requested, self.varying, self.evaluations = (
            form,
            solver,
            varying,
            evaluations,
        )
        self.merge_repeats = merge_repeats and 0 not in varying
        self._periodic = leaves_of(form.terms, SERIES)
        self._groups = [leaf.columns[0] for leaf in leaves_of(form.terms, GROUPS)]
        self._finite, self.adds_jitter = tuple(term for term in form.terms if term.is_finite), True
        self._plans: dict[Hashable, tuple[Array, Choice]] = {}
        self.plans_for_draws: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Planner, (
            self.form,
            self.requested,
            self.varying,
            self.evaluations,
            self.merge_repeats,
        )

    def harmonics(
        self, points: Points, noise: Array | None = None, stretch: float = 1.0
    ) -> dict[Leaf, int]:
        """Return where to cut each series."""
        cuts = {}
        for leaf in self._periodic:
            scales = (points.scale(term) for term in self.form.terms if leaf in term.leaves)
            tiny = noise is not None and any(each > _VAGUE * noise.min() for each in scales)
            cuts[leaf] = leaf.cut(points, tiny, stretch)
        return cuts

    def choice(self, points: Points, noise: Array) -> Choice:
        choice = self._choice(points, noise, vague=False)
        if self._finite and choice.plan.name == "dense" and self.requested == "auto":
            vague = diagonal(self._finite, points).max() > _VAGUE * noise.min()
            return self._choice(points, noise, vague=True) if vague else choice
        return choice

    def _choice(self, points: Points, noise: Array, vague: bool) -> Choice:
        X, harmonics = points.values[0], self.harmonics(points, noise)
        # Random inputs change every time, and a plan for them rests on their groups alone.
        inputs = pinned(X[:, self._groups] if 0 in self.varying else X)
        key = (
            X.shape,
            inputs[:: len(X) // 4 + 1].tobytes(),
            tuple(harmonics.values()),
            tuple([value.shape for value in points.values]),
            bool(noise.min() > 0),
            has_negative_scale(self.form.terms, points),
            vague,
        )
        known = self._plans.get(key)
        if known and np.array_equal(known[0], inputs) and known[1].plan.fits(points, noise):
            return known[1]
        try:
            with recording_by(None):
                choice = self._choose(points.peeked(), peek(noise), harmonics, vague)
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

    def _choose(self, points: Points, noise: Array, harmonics: Cuts, vague: bool) -> Choice:
        check_shapes(self.form.terms, points)
        request = PlanRequest(points, noise, self.varying, self.evaluations, harmonics, vague)
        try:
            choice = choose(self.form.terms, request, self.requested)
        except Declined as reason:
            raise ValueError(
                f'solver="{self.requested}" cannot be used. {reason} Pass solver="auto".'
            ) from None
        self._require_room(choice, request)
        return choice

    def _require_room(self, choice: Choice, request: PlanRequest) -> None:
        name = f"The {choice.plan.name} solver for {choice.n:,} rows"
        try:
            require_memory(choice.plan.memory, name, "")
        except TooLargeError as error:
            way_out = self._longer_lengthscale(request) or (
                "Use a kernel with structure: Matern12, Matern32 or Matern52 on one input runs in "
                "linear time, and pmgp.cov.HilbertSpace or pmgp.cov.InducingPoints approximates "
                "any other."
            )
            reasons = "".join(
                f"\n{solver} declined: {why}" for solver, why in choice.declined.items()
            )
            raise TooLargeError(f"{error}{way_out}{reasons}") from None

    def _longer_lengthscale(self, request: PlanRequest) -> str:
        """Return the bound on Periodic's lengthscale at which the problem would fit, if any."""
        lengths = [abs(leaf.scalar(request.points, "ls")) for leaf in self._periodic]
        shortest, stretch = min(lengths, default=math.inf), 1.0
        while stretch * shortest < 10:
            stretch = max(1.5 * stretch, 1e-4 / shortest)
            longer = replace(
                request, harmonics=self.harmonics(request.points, request.noise, stretch)
            )
            try:
                require_memory(choose(self.form.terms, longer, self.requested).plan.memory, "", "")
            except (TooLargeError, Declined):
                continue
            return (
                f"Periodic has ls={shortest:.3g}, and a short lengthscale takes many harmonics. "
                f"Keep ls above {1.05 * stretch * shortest:.2g}, say by truncating its prior."
            )
        return ""

    def batches(self, observations: Observations) -> list[Batch]:
        if has_negative_scale(self.form.terms, observations.points):
            check_semidefinite(self.form.terms, observations.points, most_rows=200)
        return observations.batches(self.form.terms, self.merge_repeats)
