"""New observations under a likelihood other than Gaussian noise. They are simulated."""

from __future__ import annotations

from typing import Any

import numpy as np

from pmgp.data.labels import row_labels
from pmgp.graphs.evaluator import Evaluator
from pmgp.likelihoods.outcome import read_data
from pmgp.posterior.fit import Fit
from pmgp.posterior.predict.summaries import Query, generator
from pmgp.solvers.memory import require_memory

Array = np.ndarray

_HELD_ENTRIES, _FOR_MOMENTS = 2**23, 10_000


def simulates(fit: Fit, noise: bool, sigma_new: Any, data: Any) -> bool:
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


class NewObservations:
    """The likelihood at the query's inputs, with `data` for its values by row."""

    def __init__(self, query: Query, Xnew: Any, data: Any) -> None:
        fit, quantity, self.query = query.fit, query.quantities[0], query
        self.outcome, self.draws = (
            fit.regression.observation.require_outcome("noise=True"),
            fit.draws,
        )
        if quantity.order or len(quantity.settings) > 1:
            raise ValueError("noise=True has no meaning for a derivative or a difference.")
        self.own = Evaluator(self.outcome.inputs, fit.draws.fixed, fit.draws.drawn)
        given = read_data(data, len(query.X), row_labels(Xnew), "Xnew")
        at_the_data = np.array_equal(query.X, fit.first.points.values[0])
        self.is_tied = self.outcome.closes_over_rows(self.own(0))
        if self.is_tied and not at_the_data:
            raise ValueError(
                "likelihood holds values for the rows of X, which say nothing about new rows. Pass "
                "them to observe as data={...}, and pass the new rows' values as data= here."
            )
        names = list(self.outcome.names)
        if set(given) != set(names) and (given or not at_the_data):
            raise ValueError(
                f"data has the keys {sorted(given)}, but the likelihood takes {names}. Pass a "
                "value of each for every row of Xnew."
            )
        self.given = [fit.draws.evaluator(f"data[{k!r}]", given[k]) for k in names if given]
        for name, column, like in zip(names, self.given, self.outcome.stand_ins, strict=False):
            [values] = column(0)
            if np.isnan(values).any() or np.any(values.astype(like.dtype) != values):
                is_real = like.dtype.startswith("float")
                kind = "numbers, not NaN" if is_real else "whole: they count or index something"
                raise ValueError(f"The values of data[{name!r}] must be {kind}.")

    def _simulated(self, f: Array, owners: Array, rows: slice, rng: np.random.Generator) -> Array:
        """Overwrite each curve with observations. `owners` has its hyperparameter draw."""
        count = len(self.outcome.names)
        varies = any(each.varying for each in (self.own, *self.given))
        starts = np.flatnonzero(np.diff(owners, prepend=-1)) if varies else np.zeros(1, int)
        for start, some in zip(starts, np.split(f, starts[1:]), strict=True):
            inputs = self.own(owners[start])
            columns = [each(owners[start])[0] for each in self.given] or inputs[:count]
            inputs[:count] = [each[rows] for each in columns]
            some[...] = self.outcome.draw(some, inputs, rng)
        return f

    def _owners(self, per_chain: int) -> Array:
        return np.repeat(np.arange(self.draws.count), self.draws.spread(per_chain))

    def joint(self, per_chain: int, seed: Any) -> Array:
        """Return joint draws: (chain, draw, 1, m)."""
        rng = generator(seed)
        [f] = self.query.all_draws(per_chain, rng)
        flat = f.reshape(-1, f.shape[-1])
        return self._simulated(flat, self._owners(per_chain), slice(None), rng).reshape(f.shape)

    def band(self, prob: float, count: int, seed: Any) -> dict[str, Array]:
        mean, _, lower, upper = self._summarised(prob, count, seed)
        return {"mean": mean, "lower": lower, "upper": upper}

    def moments(self) -> dict[str, Array]:
        mean, sd, *_ = self._summarised(0.5, _FOR_MOMENTS, 0)
        return {"mean": mean, "sd": sd}

    def _summarised(self, prob: float, count: int, seed: Any) -> Array:
        """Return the mean, the sd and the central interval of `count` draws or more: (4, 1, m)."""
        rng, m = generator(seed), len(self.query.X)
        owners = self._owners(max(-(-count // len(self.draws.chains)), len(self.draws.draws)))
        means, sds, _ = self.query.per_draw()
        step = m if self.is_tied else max(_HELD_ENTRIES // len(owners), 1)
        require_memory(32.0 * len(owners) * min(step, m), "Holding the draws", "Pass fewer draws.")
        found = np.empty((4, 1, m))
        for rows in (slice(start, start + step) for start in range(0, m, step)):
            f = rng.normal(means[owners, 0, rows], sds[owners, 0, rows])
            y = self._simulated(f, owners, rows, rng)
            edges = np.quantile(y, [(1 - prob) / 2, (1 + prob) / 2], 0, method="inverted_cdf")
            found[:, 0, rows] = y.mean(axis=0), y.std(axis=0), *edges
        return found
