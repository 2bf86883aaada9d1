"""A kernel's form with its chosen solvers, and the log evidence with its gradient."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pmgp.algebra.covariance import diagonal, pull_mean_variance
from pmgp.algebra.features import harmonics_needed, is_finite
from pmgp.algebra.form import Form, Kind, Leaf, leaves_of
from pmgp.algebra.points import Gradient, Points
from pmgp.algebra.validity import check_semidefinite, check_shapes, has_negative_scale
from pmgp.conditioning.prior import PriorSampler
from pmgp.errors import (
    InvalidKernelError,
    JitterWarning,
    NotPositiveDefiniteError,
    TooLargeError,
    warn,
)
from pmgp.solvers.choice import Choice, choose
from pmgp.solvers.escalation import in_enough_digits, jitter_ladder, rounded_variance
from pmgp.solvers.memory import require_memory
from pmgp.solvers.observations import Batch, Observations
from pmgp.solvers.seam import Declined, Job, Plan, Solver

Array = np.ndarray

# Plans are kept for as many data sets as hold this many rows together.
_KEPT_ROWS = 2_000_000
# A term with this many times the noise's variance needs more care with its rounding.
_VAGUE = 1e6
# A sampler passes through values that miss the data by this factor in variance, but never stays.
_HOPELESS = 1e6


class Scored(NamedTuple):
    """The log evidence of each replicate, and the gradient of their weighted sum."""

    log_evidence: Array
    by_residuals: Array
    by_noise: Array
    by_scale_prior: Array
    by_slot: dict[int, Array]


class Problem:
    """Everything about a GP that outlasts its numbers.

    `varying` names the slots that change between evaluations, and `repeats` is about how many
    there will be. A plan is kept for each data set, and made again when the data change.
    """

    def __init__(
        self,
        form: Form,
        solver: str = "auto",
        varying: frozenset[int] = frozenset(),
        repeats: int = 1,
        merge_repeats: bool = True,
    ) -> None:
        self.form, self.requested, self.varying, self.repeats = form, solver, varying, repeats
        self.merge_repeats = merge_repeats and 0 not in varying
        # glibc hands freed memory back to the system until it has seen one large block freed.
        # Faulting it in again took a third of a dense gradient at n = 500. No page is touched here.
        np.empty(31 * 2**20, np.uint8)
        self.prior = PriorSampler(varying, repeats)
        self._periodic = [leaf for leaf in leaves_of(form.terms, Kind.PERIODIC) if leaf.width == 1]
        self._groups = [leaf.columns[0] for leaf in leaves_of(form.terms, Kind.GROUP)]
        self._finite, self.adds_jitter = tuple(filter(is_finite, form.terms)), True
        self._plans: dict[Hashable, tuple[Array, Choice]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Problem, (self.form, self.requested, self.varying, self.repeats, self.merge_repeats)

    def harmonics(
        self, points: Points, noise: Array | None = None, stretch: float = 1.0
    ) -> dict[Leaf, int]:
        """Return where to cut each Periodic's series, rounded up so that plans can be reused."""
        cuts = {}
        for leaf in self._periodic:
            scale = max(points.scale(term) for term in self.form.terms if leaf in term.leaves)
            tiny = noise is not None and scale > _VAGUE * noise.min()
            needed = harmonics_needed(stretch * points.values[leaf.parameters[0]].item(), tiny)
            cuts[leaf] = needed + -needed % 2 ** max(needed.bit_length() - 4, 0)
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
        inputs = X[:, self._groups] if 0 in self.varying else X
        key = (
            X.shape,
            inputs[:: len(X) // 4 + 1].tobytes(),
            tuple(harmonics.values()),
            tuple([value.shape for value in points.values]),
            noise.min() > 0,
            has_negative_scale(self.form.terms, points),
            vague,
        )
        known = self._plans.get(key)
        if known and np.array_equal(known[0], inputs) and known[1].plan.fits(points, noise):
            return known[1]
        check_shapes(self.form.terms, points)
        job = Job(points, noise, self.varying, self.repeats, harmonics, vague)
        try:
            choice = choose(self.form.terms, job, self.requested)
        except Declined as reason:
            raise ValueError(
                f'solver="{self.requested}" cannot be used. {reason} Pass solver="auto".'
            ) from None
        self._require_room(choice, job)
        if (len(self._plans) + 1) * max(len(X), 5000) > _KEPT_ROWS:
            self._plans = {}
        self._plans[key] = inputs.copy(), choice
        return choice

    def _require_room(self, choice: Choice, job: Job) -> None:
        name = f"The {choice.plan.name} solver for {choice.n:,} rows"
        try:
            require_memory(choice.plan.memory, name, "")
        except TooLargeError as error:
            way_out = self._longer_lengthscale(job) or (
                "Use a kernel with structure: Matern12, Matern32 or Matern52 on one input runs in "
                "linear time, and pmgp.cov.HilbertSpace or pmgp.cov.InducingPoints approximates "
                "any other."
            )
            reasons = "".join(
                f"\n{solver} declined: {why}" for solver, why in choice.declined.items()
            )
            raise TooLargeError(f"{error}{way_out}{reasons}") from None

    def _longer_lengthscale(self, job: Job) -> str:
        """Return the bound on Periodic's lengthscale at which the problem would fit, if any."""
        lengths = [abs(job.points.values[leaf.parameters[0]].item()) for leaf in self._periodic]
        shortest, stretch = min(lengths, default=math.inf), 1.0
        while stretch * shortest < 10:
            stretch = max(1.5 * stretch, 1e-4 / shortest)
            longer = replace(job, harmonics=self.harmonics(job.points, job.noise, stretch))
            try:
                require_memory(choose(self.form.terms, longer, self.requested).plan.memory, "", "")
            except (TooLargeError, Declined):
                continue
            return (
                f"Periodic has ls={shortest:.3g}, and a short lengthscale takes many harmonics. "
                f"Keep ls above {1.05 * stretch * shortest:.2g}, say by truncating its prior."
            )
        return ""

    def _solved[T](self, batch: Batch, work: Callable[[Solver, Plan, float], T]) -> T:
        """Return `work` of the solver, its plan and the relative jitter that it had to be given."""
        points, plan = batch.points, self.choice(batch.points, batch.noise).plan
        ladder, relative, noise = jitter_ladder(plan, batch.noise), 0.0, batch.noise

        def attempt(points: Points) -> T:
            return work(plan.solver(points, noise), plan, relative)

        while True:
            try:
                with plan.threads():
                    return in_enough_digits(plan, points, attempt)
            except NotPositiveDefiniteError:
                if not self.adds_jitter:
                    raise
            relative = next(ladder)
            noise = batch.noise + relative * rounded_variance(plan, points)

    def batches(self, observations: Observations) -> list[Batch]:
        if has_negative_scale(self.form.terms, observations.points):
            check_semidefinite(self.form.terms, observations.points, most_rows=200)
        return observations.batches(self.form.terms, self.merge_repeats)

    def log_evidence(self, observations: Observations) -> Array:
        """Return each replicate's log evidence."""
        result = np.empty(len(observations.y))
        for batch in self.batches(observations):
            terms = self._solved(batch, partial(_evidence, batch))
            result[batch.replicates] = observations.log_evidence(*terms, len(batch.points))
        return _finite(result)

    def score(
        self,
        observations: Observations,
        wanted: frozenset[int],
        weights: Array,
        in_residuals: bool = True,
    ) -> Scored:
        """Return the log evidence, and its gradient in the wanted slots and everything else."""
        gradient, (k, n) = Gradient(observations.points, wanted, in_residuals), observations.y.shape
        batches = self.batches(observations)
        if k == 1 and batches[0].rows is None:
            return self._score_batch(observations, batches[0], gradient, weights.item())
        total = Scored(
            np.empty(k),
            np.zeros((k, n)),
            np.zeros_like(observations.noise),
            np.zeros_like(observations.scale_prior),
            gradient.slots,
        )
        for batch in batches:
            self._add_batch(observations, batch, gradient, weights, total)
        return total

    def _add_batch(
        self,
        observations: Observations,
        batch: Batch,
        gradient: Gradient,
        weights: Array,
        total: Scored,
    ) -> None:
        k, n = observations.y.shape
        replicates = np.arange(k)[batch.replicates]
        rows = np.arange(n) if batch.rows is None else batch.rows
        # Replicates share a pass if they have the same weight and no scale of their own.
        alike = replicates if observations.scale_prior.size else weights[replicates]
        for columns in (alike == value for value in np.unique(alike)):
            part = batch._replace(residuals=np.require(batch.residuals[:, columns], None, "C"))
            weight = weights[replicates[columns][0]]
            scored = self._score_batch(observations, part, gradient, weight)
            total.log_evidence[replicates[columns]] = scored.log_evidence
            total.by_residuals[np.ix_(replicates[columns], rows)] = scored.by_residuals
            total.by_noise[rows if len(total.by_noise) > 1 else 0] += scored.by_noise.squeeze()
            total.by_scale_prior[:] += scored.by_scale_prior

    def _score_batch(
        self, observations: Observations, batch: Batch, gradient: Gradient, weight: float
    ) -> Scored:
        scored = self._solved(batch, partial(_score, observations, batch, gradient, weight))
        for slot, total in gradient.slots.items():
            total += scored.by_slot[slot]
        return scored._replace(by_slot=gradient.slots)


def _evidence(batch: Batch, solver: Solver, plan: Plan, jitter: float) -> tuple[Array, float]:
    quadratic, log_determinant = solver.evidence(batch.residuals)
    _report(batch, solver, quadratic, jitter)
    return quadratic, log_determinant


def _score(
    observations: Observations,
    batch: Batch,
    like: Gradient,
    weight: float,
    solver: Solver,
    plan: Plan,
    jitter: float,
) -> Scored:
    # An attempt that fails half-way must leave nothing behind.
    gradient = Gradient(observations.points, like.wanted, like.in_values)
    R, (n, k), stretch = batch.residuals, batch.residuals.shape, 1.0
    by_prior = observations.scale_prior
    if by_prior.size:
        # The gradient is the normal one, with the residuals in units of the fitted scale.
        quadratic = solver.evidence(R)[0]
        stretch = observations.scale(quadratic, n)[0].item() ** -0.5
        R, by_prior = R * stretch, weight * observations.by_scale_prior(quadratic.item(), n)
    gradient.weight = weight
    score = solver.score(R, k, gradient)
    if jitter:
        terms = plan.rounded_terms or plan.terms
        pull_mean_variance(terms, batch.points, jitter * score.by_noise.sum(), gradient)
    _report(batch, solver, score.quadratic, jitter)
    values = observations.log_evidence(score.quadratic / stretch**2, score.log_determinant, n)
    by_values = score.by_values if weight * stretch == 1 else score.by_values * (weight * stretch)
    return Scored(_finite(values), by_values.T, weight * score.by_noise, by_prior, gradient.slots)


def _report(batch: Batch, solver: Solver, quadratic: Array, jitter: float) -> None:
    """Warn of jitter, unless the density is negligible there with it and without."""
    R = batch.residuals
    if (
        jitter
        and quadratic.sum() < _HOPELESS * R.size
        and not solver.noise.min() > _HOPELESS * np.mean(R**2) > 0
    ):
        warn(
            "At some parameter values the noise is too small for the covariance to factor "
            f"accurately, so the log density there has jitter of {jitter:.0e} of the kernel's "
            "variance. If the posterior of sigma reaches that low, bound it, or pass jitter=.",
            JitterWarning,
        )


def _finite(values: Array) -> Array:
    if not math.isfinite(values.sum()):
        raise InvalidKernelError("The log evidence is not finite. Check the hyperparameters.")
    return values
