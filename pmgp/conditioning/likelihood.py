"""The log evidence and its gradient, for any solver."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from pmgp.algebra.covariance import pull_mean_variance
from pmgp.algebra.points import Gradient, InValues, Points
from pmgp.errors import (
    InvalidKernelError,
    JitterWarning,
    NotPositiveDefiniteError,
    warn,
)
from pmgp.jit.arrays import DOUBLE, all_finite, contiguous
from pmgp.jit.recording import stop_recording
from pmgp.solvers.escalation import in_enough_digits, jitter_ladder, rounded_variance
from pmgp.solvers.observations import Batch, Observations
from pmgp.solvers.planner import Planner
from pmgp.solvers.seam import Plan, Solver

Array = np.ndarray

# Where rᵀK⁻¹r is this many times n, the density is negligible and jitter needs no warning.
_HOPELESS = 1e6


# Larger problems are not recorded: Python's overhead is then negligible, and memory is not.
_MOST_RECORDED_SECONDS, _MOST_RECORDED_BYTES = 0.1, 2**29


class EvidenceGradient(NamedTuple):
    """The log evidence of each replicate, and the gradient of their weighted sum."""

    log_evidence: Array
    by_residuals: Array  # (k, n), or (k, 1) unless the rows were asked for
    by_noise: Array
    by_scale_prior: Array
    by_slot: dict[int, Array]


def log_evidence(planner: Planner, observations: Observations) -> Array:
    """Return each replicate's log evidence."""
    result = DOUBLE.empty(len(observations.y))
    for batch in planner.batches(observations):
        terms = _solved(planner, batch, partial(_evidence, batch.levelled()))
        result[batch.replicates] = observations.log_evidence(*terms, len(batch.points))
    return _finite(result)


def score(
    planner: Planner,
    observations: Observations,
    wanted: frozenset[int],
    weights: Array,
    in_values: InValues = "rows",
) -> EvidenceGradient:
    """Return the log evidence, and its gradient in the wanted slots and everything else."""
    (k, n), batches = observations.y.shape, planner.batches(observations)

    def score_of(batch: Batch) -> EvidenceGradient:
        return _solved(planner, batch, partial(_score, observations, batch, wanted, in_values))

    # Replicates share a pass if they have the same weight and no scale of their own.
    alike = k == 1 or not (observations.scale_prior.size or np.any(weights != weights[:1]))
    if alike and batches[0].rows is None and np.all(weights == 1):
        return score_of(batches[0])
    total = EvidenceGradient(
        DOUBLE.empty(k),
        DOUBLE.zeros((k, n if in_values == "rows" else 1)),
        DOUBLE.zeros(observations.noise.shape),
        DOUBLE.zeros(observations.scale_prior.shape),
        Gradient(observations.points, wanted).slots,
    )
    for batch in batches:
        replicates, rows = (
            np.arange(k)[batch.replicates],
            np.arange(n) if batch.rows is None else batch.rows,
        )
        for columns in (
            [slice(None)] if alike else [slice(j, j + 1) for j in range(len(replicates))]
        ):
            part = score_of(batch._replace(residuals=contiguous(batch.residuals[:, columns])))
            _add(
                total,
                part,
                weights[replicates[columns][0] % len(weights)],
                replicates[columns],
                rows,
            )
    return total


def _add(
    total: EvidenceGradient, part: EvidenceGradient, weight: float, replicates: Array, rows: Array
) -> None:
    total.log_evidence[replicates] = part.log_evidence
    columns = rows if total.by_residuals.shape[1] > 1 else [0]
    total.by_residuals[np.ix_(replicates, columns)] = weight * part.by_residuals
    total.by_noise[rows if len(total.by_noise) > 1 else slice(None)] += weight * part.by_noise
    total.by_scale_prior[:] += weight * part.by_scale_prior
    for slot, by_slot in total.by_slot.items():
        by_slot += weight * part.by_slot[slot]


def without_jitter[T](
    planner: Planner,
    points: Points,
    noise: Array,
    work: Callable[[Solver], T],
    plan: Plan | None = None,
) -> T:
    """Return `work` of the solver, in as many digits as it takes. Use `plan` if it still fits."""
    if plan is None or not plan.fits(points, noise):
        plan = plan_for(planner, points, noise)
    with plan.threads():
        return in_enough_digits(plan, points, lambda own: work(plan.solver(own, noise)))


def plan_for(planner: Planner, points: Points, noise: Array) -> Plan:
    plan = planner.choice(points, noise).plan
    if plan.seconds > _MOST_RECORDED_SECONDS or plan.memory > _MOST_RECORDED_BYTES:
        stop_recording("The problem is large.")
    return plan


def _solved[T](planner: Planner, batch: Batch, work: Callable[[Solver, Plan, float], T]) -> T:
    """Return `work` of the solver, its plan and the relative jitter that it had to be given."""
    points, plan = batch.points, plan_for(planner, batch.points, batch.noise)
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
        stop_recording("Jitter must be reported.")
        relative = next(ladder)
        noise = batch.noise + relative * rounded_variance(plan, points)


def _evidence(batch: Batch, solver: Solver, plan: Plan, jitter: float) -> tuple[Array, float]:
    quadratic, log_determinant = solver.evidence(batch.residuals)
    _report(batch, solver, quadratic, jitter)
    return quadratic, log_determinant


def _score(
    observations: Observations,
    batch: Batch,
    wanted: frozenset[int],
    in_values: InValues,
    solver: Solver,
    plan: Plan,
    jitter: float,
) -> EvidenceGradient:
    batch = batch.levelled() if observations.scale_prior.size else batch
    R, (n, k), by_prior = batch.residuals, batch.residuals.shape, observations.scale_prior
    gradient = Gradient(observations.points, wanted, in_values)
    if by_prior.size:
        # The gradient is the normal one, with the residuals in units of the fitted scale.
        quadratic = solver.evidence(R)[0]
        sd = np.sqrt(observations.scale(quadratic, n)[0])
        found, by_prior = (
            solver.score(R / sd, k, gradient),
            observations.by_scale_prior(quadratic, n),
        )
        by_values = found.by_values / sd
    else:
        found = (
            solver.score(R, k, gradient)
            if batch.level is None
            else solver.score_less(R, batch.level, k, gradient)
        )
        quadratic, by_values = found.quadratic, found.by_values
    if jitter:
        terms = plan.rounded_terms or plan.terms
        pull_mean_variance(terms, batch.points, jitter * found.by_noise.sum(), gradient)
    _report(batch, solver, found.quadratic, jitter)
    if in_values != "rows":
        by_values = (
            by_values.sum(axis=0, keepdims=True) if in_values == "total" else np.zeros((1, k))
        )
    values = _finite(observations.log_evidence(quadratic, found.log_determinant, n))
    return EvidenceGradient(values, by_values.T, found.by_noise, by_prior, gradient.slots)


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
    if not all_finite(values):
        raise InvalidKernelError("The log evidence is not finite. Check the hyperparameters.")
    return values
