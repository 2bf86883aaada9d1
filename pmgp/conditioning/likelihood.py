"""The log evidence and its gradient, for any solver."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from pmgp.algebra.covariance import pull_mean_variance
from pmgp.algebra.points import Gradient, Points
from pmgp.errors import (
    InvalidKernelError,
    JitterWarning,
    NotPositiveDefiniteError,
    warn,
)
from pmgp.solvers.escalation import in_enough_digits, jitter_ladder, rounded_variance
from pmgp.solvers.observations import Batch, Observations
from pmgp.solvers.planner import Planner
from pmgp.solvers.seam import Plan, Solver

Array = np.ndarray

# A sampler passes through values that miss the data by this factor in variance, but never stays.
_HOPELESS = 1e6


class EvidenceGradient(NamedTuple):
    """The log evidence of each replicate, and the gradient of their weighted sum."""

    log_evidence: Array
    by_residuals: Array
    by_noise: Array
    by_scale_prior: Array
    by_slot: dict[int, Array]


def log_evidence(planner: Planner, observations: Observations) -> Array:
    """Return each replicate's log evidence."""
    result = np.empty(len(observations.y))
    for batch in planner.batches(observations):
        terms = _solved(planner, batch, partial(_evidence, batch))
        result[batch.replicates] = observations.log_evidence(*terms, len(batch.points))
    return _finite(result)


def score(
    planner: Planner,
    observations: Observations,
    wanted: frozenset[int],
    weights: Array,
    in_residuals: bool = True,
) -> EvidenceGradient:
    """Return the log evidence, and its gradient in the wanted slots and everything else."""
    gradient, (k, n) = Gradient(observations.points, wanted, in_residuals), observations.y.shape
    batches = planner.batches(observations)
    if k == 1 and batches[0].rows is None:
        return _score_batch(planner, observations, batches[0], gradient, weights.item())
    total = EvidenceGradient(
        np.empty(k),
        np.zeros((k, n)),
        np.zeros_like(observations.noise),
        np.zeros_like(observations.scale_prior),
        gradient.slots,
    )
    for batch in batches:
        _add_batch(planner, observations, batch, gradient, weights, total)
    return total


def _add_batch(
    planner: Planner,
    observations: Observations,
    batch: Batch,
    gradient: Gradient,
    weights: Array,
    total: EvidenceGradient,
) -> None:
    k, n = observations.y.shape
    replicates = np.arange(k)[batch.replicates]
    rows = np.arange(n) if batch.rows is None else batch.rows
    # Replicates share a pass if they have the same weight and no scale of their own.
    alike = replicates if observations.scale_prior.size else weights[replicates]
    for columns in (alike == value for value in np.unique(alike)):
        part = batch._replace(residuals=np.require(batch.residuals[:, columns], None, "C"))
        weight = weights[replicates[columns][0]]
        scored = _score_batch(planner, observations, part, gradient, weight)
        total.log_evidence[replicates[columns]] = scored.log_evidence
        total.by_residuals[np.ix_(replicates[columns], rows)] = scored.by_residuals
        total.by_noise[rows if len(total.by_noise) > 1 else 0] += scored.by_noise.squeeze()
        total.by_scale_prior[:] += scored.by_scale_prior


def _score_batch(
    planner: Planner, observations: Observations, batch: Batch, gradient: Gradient, weight: float
) -> EvidenceGradient:
    scored = _solved(planner, batch, partial(_score, observations, batch, gradient, weight))
    for slot, total in gradient.slots.items():
        total += scored.by_slot[slot]
    return scored._replace(by_slot=gradient.slots)


def _solved[T](planner: Planner, batch: Batch, work: Callable[[Solver, Plan, float], T]) -> T:
    """Return `work` of the solver, its plan and the relative jitter that it had to be given."""
    points, plan = batch.points, planner.choice(batch.points, batch.noise).plan
    ladder, relative, noise = jitter_ladder(plan, batch.noise), 0.0, batch.noise

    def attempt(points: Points) -> T:
        return work(plan.solver(points, noise), plan, relative)

    while True:
        try:
            with plan.threads():
                return in_enough_digits(plan, points, attempt)
        except NotPositiveDefiniteError:
            if not planner.adds_jitter:
                raise
        relative = next(ladder)
        noise = batch.noise + relative * rounded_variance(plan, points)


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
) -> EvidenceGradient:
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
    return EvidenceGradient(
        _finite(values), by_values.T, weight * score.by_noise, by_prior, gradient.slots
    )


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
