"""What centring takes from a quantity: its mean over the data rows."""

from __future__ import annotations

import numpy as np

from pmgp.binding.functions import mean_at
from pmgp.conditioning.conditioned import Conditioned
from pmgp.conditioning.level import Level, level_of, row_weights
from pmgp.graphs.evaluator import Evaluator
from pmgp.posterior.fit import Fit
from pmgp.posterior.quantity import Quantity

Array = np.ndarray


class Centre:
    def __init__(self, fit: Fit, quantity: Quantity) -> None:
        self.selection, self._means = quantity.selection(fit.structure), None
        if quantity.means:
            graph = mean_at(quantity.means, fit.regression.X)
            self._means = Evaluator([graph], fit.draws.fixed, fit.draws.drawn)

    def of_means(self, conditioned: Conditioned, draw: int) -> Array:
        """Return the mean functions' share of it: (k, 1)."""
        if self._means is None:
            return np.zeros((conditioned.k, 1))
        weights = row_weights(conditioned)
        return np.sum(weights * self._means(draw)[0], axis=1, keepdims=True, where=weights > 0)

    def at(self, conditioned: Conditioned, draw: int) -> tuple[Array, Level]:
        """Return its posterior mean (k, 1), and the posterior of the terms' share."""
        level = level_of(conditioned, self.selection)
        return level.mean[:, None] + self.of_means(conditioned, draw), level
