"""A row's *cavity*, the Gaussian for its f given the other rows, times its own likelihood.

The product's integral is the row's leave-one-out density (Vehtari and others, 2016). Its moments
are those that expectation propagation would match (Rasmussen and Williams, section 3.6).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pmgp.likelihoods.observation_model import Predicted
from pmgp.likelihoods.rows import RowLikelihood

Array = np.ndarray

# The trapezoid rule, in sds of the integrand: fine at its peak, and wide enough for heavy tails.
_STEPS = np.linspace(-3.2, 3.2, 65)
_NODES, _LOG_WEIGHTS = 2 * np.sinh(_STEPS), np.log(0.2 * np.cosh(_STEPS))[:, None]
_HELD_ENTRIES, _NEWTON_STEPS = 2**21, 60


class Normal(NamedTuple):
    """Independent normals by row, (n,), with NaN where y is not observed."""

    mean: Array
    variance: Array


def tilted(
    likelihood: RowLikelihood, parameters: Sequence[Array], cavity: Normal, near: Array
) -> tuple[Array, Normal]:
    """Return log ∫ p(y | f) N(f | cavity) df for each row, and the integrand's moments.

    `near` is a value of f close to the integrand's peak.
    """
    seen, log_likelihood = ~np.isnan(cavity.mean), likelihood.checked
    near = np.where(seen, near, near[seen][0])
    sd = (1 / cavity.variance + np.abs(likelihood.expansion(near, *parameters)[2])) ** -0.5
    step = max(_HELD_ENTRIES // len(near), 1) if log_likelihood.is_elementwise else 1
    peak, sums = np.full(len(near), -np.finfo(float).max), np.zeros((3, len(near)))
    for some in (slice(start, start + step) for start in range(0, len(_NODES), step)):
        at = near + np.where(seen, sd, 0.0) * _NODES[some, None]
        [own] = log_likelihood(at if step > 1 else at[0], *parameters)
        terms = _LOG_WEIGHTS[some] + own - 0.5 * (at - cavity.mean) ** 2 / cavity.variance
        terms[np.isnan(terms)] = -np.inf
        higher = np.maximum(peak, terms.max(axis=0))
        powers = _NODES[some] ** np.arange(3)[:, None]
        peak, sums = higher, sums * np.exp(peak - higher) + powers @ np.exp(terms - higher)
    first, second = sums[1:] / sums[0]
    log_integral = peak + np.log(sums[0] * sd) - 0.5 * np.log(2 * np.pi * cavity.variance)
    return log_integral, Normal(near + sd * first, sd**2 * (second - first**2))


def log_predictive(likelihood: RowLikelihood, parameters: Sequence[Array], cavity: Normal) -> Array:
    """Return log ∫ p(y | f) N(f | cavity) df for each row, however far y is from its forecast."""
    # A variance of 0 would leave the quadrature no width.
    cavity = Normal(cavity.mean, np.maximum(cavity.variance, 1e-18 * (1 + cavity.mean**2)))
    peak, reach, last = cavity.mean, np.sqrt(cavity.variance), np.zeros_like(cavity.mean)
    for _ in range(_NEWTON_STEPS):
        _, slope, weight = likelihood.expansion(peak, *parameters)
        precision = abs(weight) + 1 / cavity.variance
        step = np.nan_to_num((slope - (peak - cavity.mean) / cavity.variance) / precision)
        if not np.any(step**2 * precision > 1e-2):
            break
        # The longest step grows while the direction holds, and shrinks after an overshoot.
        reach = np.where(step * last < 0, abs(last) / 2, np.where(abs(last) == reach, 2, 1) * reach)
        peak = peak + (last := np.clip(step, -reach, reach))
    return tilted(likelihood, parameters, cavity, peak)[0]


def left_out(
    likelihood: RowLikelihood,
    parameters: Sequence[Array],
    cavity: Normal,
    near: Array,
    omitted: Array,
) -> Predicted:
    """Return each row's cavity with any `omitted` variance, and the log density that it gives y."""
    cavity = Normal(cavity.mean, cavity.variance + omitted)
    if np.any(omitted):
        log_density = log_predictive(likelihood, parameters, cavity)
    else:
        log_density = tilted(likelihood, parameters, cavity, near)[0]
    fields = cavity.mean, np.sqrt(cavity.variance), np.full_like(near, np.inf), log_density
    return Predicted(*(each[None] for each in fields))
