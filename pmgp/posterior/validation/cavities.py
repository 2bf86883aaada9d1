"""Leave-one-out under any likelihood: f at a row given the other rows, integrated against its own.

For `LaplaceGP` the others are their sites (Vehtari and others, 2016). For `LatentGP` they are the
other values of f, which leaves more to the importance weights.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import xarray as xr
from scipy import special

from pmgp.algebra.covariance import diagonal
from pmgp.conditioning import held_out
from pmgp.conditioning.conditioned import Conditioned
from pmgp.graphs.evaluator import Evaluator
from pmgp.posterior import results
from pmgp.posterior.execution import Execution
from pmgp.posterior.fit import Fit
from pmgp.posterior.predict.outcomes import outcome_of
from pmgp.solvers.memory import require_memory

Array = np.ndarray

# The trapezoid rule, in sds of the integrand: fine at its peak, and wide enough for heavy tails.
_STEPS = np.linspace(-3.2, 3.2, 65)[:, None]
_NODES, _LOG_WEIGHTS = 2 * np.sinh(_STEPS), np.log(0.2 * np.cosh(_STEPS))
# A site this much wider than the prior tells other rows nothing, and subtracts without much loss.
_WIDEST = 1e7
_HELD_ENTRIES = 2**21


class _LeftOut:
    def __init__(self, fit: Fit) -> None:
        regression, outcome = fit.regression, outcome_of(fit, "Leave-one-out")
        self.rows, self.seen = outcome.rows, ~np.isnan(fit.observed[0])
        self.is_laplace = regression.link is not None and regression.link.is_laplace
        sites = [*regression.sites[1:4], regression.prior.noise] if self.is_laplace else []
        graphs = [*sites, *self.rows.parameters(regression.y, outcome.inputs)]
        self.values = Evaluator(graphs, fit.draws.fixed, fit.draws.drawn)

    def __call__(self, conditioned: Conditioned, draw: int) -> Array:
        """Return the mean and the sd of f, and the log density of y, each given the other rows."""
        parameters, observations = self.values(draw), conditioned.observations
        if self.is_laplace:
            S, f, slope, white, *parameters = parameters
            prior = diagonal(conditioned.terms, observations.points).mean() + white.mean()
            S = np.minimum(S, _WIDEST * prior)
            capped = replace(observations, y=0 * observations.y, noise=white + S)
            scale = held_out.leave_one_out(Conditioned(conditioned.planner, capped)).scale[0]
            variance = np.maximum(scale**2 - S, 1e-16 * S)
            mean = f - variance * slope
        else:
            f, held = observations.y[0], held_out.leave_one_out(conditioned)
            mean, variance = f - held.error[0], held.scale[0] ** 2
        found = np.array([mean, np.sqrt(variance), self._integral(f, mean, variance, parameters)])
        return np.where(self.seen, found, np.nan)

    def _integral(self, f: Array, mean: Array, variance: Array, parameters: list[Array]) -> Array:
        f, log_likelihood = np.where(self.seen, f, f[self.seen][0]), self.rows.inside
        sd = (1 / variance + np.abs(self.rows.expansion(f, *parameters)[2])) ** -0.5
        step = max(_HELD_ENTRIES // len(f), 1) if log_likelihood.is_elementwise else 1
        total = np.full(len(f), -np.inf)
        for some in (slice(start, start + step) for start in range(0, len(_NODES), step)):
            at = f + sd * _NODES[some]
            [own] = log_likelihood(at if step > 1 else at[0], *parameters)
            terms = _LOG_WEIGHTS[some] + own - 0.5 * (at - mean) ** 2 / variance
            terms[np.isnan(terms)] = -np.inf
            total = np.logaddexp(total, special.logsumexp(terms, axis=0))
        return total + np.log(sd) - 0.5 * np.log(2 * np.pi * variance)


def leave_one_out(fit: Fit, execution: Execution) -> xr.Dataset:
    require_memory(
        24.0 * fit.draws.count * fit.n,
        f"A prediction of {fit.n:,} rows for each of {fit.draws.count:,} draws",
        "Thin the draws: gp.posterior(idata.isel(draw=slice(None, None, 10))).",
    )
    found = np.empty((3, fit.draws.count, 1, fit.n))
    for draw, each in enumerate(fit.each_draw(_LeftOut(fit), execution, 20 * fit.n)):
        found[:, draw, 0] = each
    named = dict(zip(("mean", "sd", "log_density"), found, strict=True))
    return results.dataset(fit, results.data_coordinates(fit), None, **named)


def replicates(
    fit: Fit, means: Array, sds: Array, count: int, rng: np.random.Generator
) -> Iterator[tuple[int, Array]]:
    """Yield each draw's number with replicates of the observed rows, `count` of them in all.

    `means` and `sds` are those of f at these rows, for each draw.
    """
    outcome, seen = outcome_of(fit, "Leave-one-out"), ~np.isnan(fit.observed[0])
    values = Evaluator(outcome.inputs, fit.draws.fixed, fit.draws.drawn)
    # A row that is not observed may have no values of its own, so it copies one that is.
    place, columns = np.maximum(np.cumsum(seen) - 1, 0), len(outcome.names)
    step = max(_HELD_ENTRIES // fit.n, 1)
    for draw, (mean, sd) in enumerate(zip(means, sds, strict=True)):
        inputs = values(draw)
        inputs[:columns] = [each[seen][place] for each in inputs[:columns]]
        for done in range(0, count, step):
            f = rng.normal(mean[place], sd[place], (min(step, count - done), fit.n))
            yield draw, outcome.draw(f, inputs, rng)[:, seen]
