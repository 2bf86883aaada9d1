"""Replicates of the observed rows under a likelihood, given a Gaussian for f at each."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from pmgp.graphs.evaluator import Evaluator
from pmgp.posterior.fit import Fit

Array = np.ndarray

_HELD_ENTRIES = 2**21


def replicates(
    fit: Fit, means: Array, sds: Array, count: int, rng: np.random.Generator
) -> Iterator[tuple[int, Array]]:
    """Yield each draw's number with replicates of the observed rows, `count` of them in all.

    `means` and `sds` are those of f at these rows, for each draw.
    """
    outcome, seen = (
        fit.regression.observation.require_outcome("Leave-one-out"),
        ~np.isnan(fit.observed[0]),
    )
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
