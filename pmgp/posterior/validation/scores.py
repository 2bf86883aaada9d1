"""Each forecast's mixture over the draws, scored against its observation."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy import special

from pmgp.likelihoods.observation_model import Predicted
from pmgp.posterior.predict import mixture
from pmgp.posterior.predict.predictive import SIMULATED_DRAWS, Predictive, Summary
from pmgp.posterior.validation.forecasts import Forecasts
from pmgp.posterior.validation.reweighting import systematic_picks

Array = np.ndarray


def scored(found: Forecasts, prob: float) -> Iterator[dict[str, Array | int]]:
    """Yield the columns of a table for each cut-off, by its `number`, and each `replicate`."""
    fit, outcome = found.fit, found.fit.regression.observation.outcome
    likelihood = None if outcome is None else Predictive(fit, outcome)
    for number, own in enumerate(found.cutoffs):
        for replicate, observed in enumerate(fit.observed):
            if not (seen := ~np.isnan(observed[own.rows])).any():
                continue
            rows, weights = own.rows[seen], own.weights.weights
            y, each = observed[rows], Predicted(*(x[:, replicate, seen] for x in own.predicted))
            if likelihood is None:
                summary = _of_mixture(each, weights, prob, y)
            else:
                draw_numbers, rng = (
                    systematic_picks(weights, SIMULATED_DRAWS),
                    np.random.default_rng(0),
                )
                summary = likelihood.summary(
                    each.mean, each.scale, draw_numbers, rows, prob, rng, y
                )
            mean, sd, lower, upper, crps = summary
            yield ({} if own.steps is None else {"step": own.steps[seen]}) | {
                "number": number,
                "replicate": replicate,
                "row": rows,
                "y": y,
                "mean": mean,
                "sd": sd,
                "lower": lower,
                "upper": upper,
                "error": y - mean,
                "crps": crps,
                "log_density": special.logsumexp(each.log_density, axis=0, b=weights[:, None]),
                "covered": (lower <= y) & (y <= upper),
            }


def _of_mixture(each: Predicted, weights: Array, prob: float, y: Array) -> Summary:
    parts, mean = (each.mean, each.scale, each.df[:, :1]), weights @ each.mean
    variances = each.scale**2 * mixture.standard_variance(parts[2]) + (each.mean - mean) ** 2
    lower, upper = mixture.interval(prob, *parts, weights)
    return Summary(
        mean, np.sqrt(weights @ variances), lower, upper, mixture.crps(y, *parts, weights)
    )
