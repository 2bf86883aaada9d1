"""What a user passes as `solver=`."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Vecchia:
    """Approximate a GP on many scattered points, in time and memory that grow as n.

    The rows are put in maximin order, and each is conditioned on its nearest earlier ones alone.
    It takes sums and products of stationary kernels. Terms with finitely many features, such as
    `Constant` and `Linear`, stay exact. `pmgp.check_neighbors` measures the error.

    Parameters
    ----------
    neighbors
        How many rows each row is conditioned on. A new point is conditioned on twice as many.
    scales
        What to divide each column by before nearest neighbours are sought: one number for each
        column that the stationary kernels read, after any warp. Only their ratios matter. By
        default they follow from the lengthscales at the model's initial point.

    Examples
    --------
    >>> X = np.random.default_rng(1).random((2000, 2))
    >>> field = pm.gp.cov.Matern32(2, ls=0.2)
    >>> near = pmgp.ConjugateGP(cov_func=field, solver=pmgp.Vecchia(neighbors=20))
    >>> near.condition(X, np.sin(6 * X[:, 0]), sigma=0.1)
    <Posterior: 2,000 rows, vecchia solver (approximate, 20 neighbors), hyperparameters: fixed>
    """

    neighbors: int = 30
    scales: Any = None

    def __post_init__(self) -> None:
        count = self.neighbors
        if isinstance(count, bool) or not isinstance(count, Integral) or count < 1:
            raise ValueError(f"neighbors is {count!r}. Pass a whole number from 1 up, such as 30.")
        object.__setattr__(self, "neighbors", int(count))
        if self.scales is None:
            return
        try:
            scales = np.atleast_1d(np.asarray(self.scales, float))
        except (TypeError, ValueError):
            scales = np.zeros(0)
        if scales.ndim > 1 or not scales.size or not np.all((scales > 0) & (scales < np.inf)):
            raise ValueError(f"scales is {self.scales!r}. Pass a positive number for each column.")
        object.__setattr__(self, "scales", tuple(scales.tolist()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Vecchia, (self.neighbors, self.scales)
