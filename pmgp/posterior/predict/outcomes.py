"""New observations under a likelihood other than Gaussian noise."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from pmgp.binding.source import Draws
from pmgp.data.aliases import Numeric, Seed
from pmgp.graphs.evaluator import Evaluator
from pmgp.likelihoods.outcome import Outcome, read_data
from pmgp.posterior.fit import Fit
from pmgp.posterior.predict.predictive import Predictive, Summary
from pmgp.posterior.predict.summaries import Query, generator

Array = np.ndarray


def noise_is_from_likelihood(
    fit: Fit, noise: bool, sigma_new: Numeric, data: Mapping[str, Numeric] | None
) -> bool:
    """Whether new observations are asked for, and come from a likelihood."""
    if data is not None and fit.regression.observation.noise_is_additive:
        raise ValueError(
            "data is for a likelihood's values by row. For Gaussian noise, pass sigma_new."
        )
    if data is not None and not noise:
        raise ValueError("data has no effect without noise=True. Pass both, or neither.")
    if not fit.regression.observation.noise_is_additive and sigma_new is not None:
        raise ValueError("sigma_new is for Gaussian noise. Pass the likelihood's values as data=.")
    return noise and not fit.regression.observation.noise_is_additive


def require_free_of_rows(outcome: Outcome, inputs: Sequence[Array]) -> None:
    if outcome.closes_over_rows(inputs):
        raise ValueError(
            "likelihood holds values for the rows of X, which say nothing about new rows. Pass "
            "them to observe as data={...}, and pass the new rows' values as data= here."
        )


def new_data(
    outcome: Outcome,
    draws: Draws,
    data: Mapping[str, Numeric] | None,
    labels: pd.Index | None,
    needed: Array,
    where: str,
) -> list[Evaluator]:
    """Return each of the likelihood's values at some new rows. Only the `needed` rows' count."""
    given, names = read_data(data, len(needed), labels, where), list(outcome.names)
    if set(given) != set(names):
        raise ValueError(
            f"data has the keys {sorted(given)}, but the likelihood takes {names}. Pass a "
            f"value of each for every row of {where}."
        )
    columns = [draws.evaluator(f"data[{name!r}]", given[name]) for name in names]
    for name, column, like in zip(names, columns, outcome.stand_ins, strict=False):
        values = column(0)[0][needed]
        if np.isnan(values).any() or np.any(values.astype(like.dtype) != values):
            is_real = like.dtype.startswith("float")
            kind = "numbers, not NaN" if is_real else "whole: they count or index something"
            raise ValueError(f"The values of data[{name!r}] must be {kind}.")
    return columns


class NewObservations:
    """The likelihood at the query's inputs, with `data` for its values by row."""

    def __init__(
        self, query: Query, labels: pd.Index | None, data: Mapping[str, Numeric] | None
    ) -> None:
        fit, quantity, self.query = query.fit, query.quantities[0], query
        outcome = fit.regression.observation.require_outcome("noise=True")
        if quantity.order or quantity.is_contrast:
            raise ValueError("noise=True has no meaning for a derivative or a difference.")
        self.likelihood, self.draws = Predictive(fit, outcome), fit.draws
        at_the_data = np.array_equal(query.X, fit.first.points.values[0])
        if not at_the_data:
            require_free_of_rows(outcome, self.likelihood.inputs(0))
        if not at_the_data or (data is not None and len(data)):
            every = np.ones(len(query.X), bool)
            self.likelihood.columns = new_data(outcome, fit.draws, data, labels, every, "Xnew")

    def _draw_numbers(self, per_chain: int) -> Array:
        return np.repeat(np.arange(self.draws.count), self.draws.spread(per_chain))

    def joint(self, per_chain: int, seed: Seed) -> Array:
        """Return joint draws: (chain, draw, 1, m)."""
        rng = generator(seed)
        [f] = self.query.all_draws(per_chain, rng)
        flat, rows = f.reshape(-1, f.shape[-1]), np.arange(f.shape[-1])
        return self.likelihood.simulated(flat, self._draw_numbers(per_chain), rows, rng).reshape(
            f.shape
        )

    def summary(self, prob: float, count: int, seed: Seed) -> Summary:
        """Return the summary of `count` draws or more, with each field (1, m)."""
        draw_numbers = self._draw_numbers(
            max(-(-count // len(self.draws.chains)), len(self.draws.draws))
        )
        means, sds = (each[:, 0] for each in self.query.per_draw()[:2])
        rows = np.arange(len(self.query.X))
        found = self.likelihood.summary(means, sds, draw_numbers, rows, prob, generator(seed))
        return Summary(*np.array(found)[:, None])
