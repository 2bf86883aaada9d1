"""Moments, quantiles and draws of a quantity over all hyperparameter draws, as plain arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pmgp.posterior.execution import Execution
from pmgp.posterior.fit import Fit
from pmgp.posterior.predict import mixture
from pmgp.posterior.predict.new_points import Moments, NewPoints
from pmgp.posterior.predict.noise import NewNoise
from pmgp.posterior.quantity import Quantity
from pmgp.solvers.memory import require_memory
from pmgp.solvers.seam import BLOCK_ENTRIES

Array = np.ndarray

# Every draw's mean and sd at one block of points are held together, in this many entries each.
_HELD_ENTRIES = 2**23
# A contrast takes the whole covariance of its block.
_CONTRAST_BLOCK = 128


def generator(seed: Any) -> np.random.Generator:
    """Return a generator for any `random_seed` that PyMC takes."""
    legacy = isinstance(seed, np.random.RandomState)
    return np.random.default_rng(seed.randint(2**31) if legacy else seed)


@dataclass(frozen=True)
class Query:
    """Quantities at new inputs. All but `draws` are about the first quantity alone."""

    fit: Fit
    quantities: Sequence[Quantity]
    X: Array
    noise: NewNoise | None = None
    execution: Execution = Execution()  # noqa: RUF009

    def blocks(self, most: float = np.inf) -> Iterator[tuple[slice, NewPoints]]:
        size = min(self.fit.choice.plan.block_size(self.fit.n) // self.fit.k, most)
        size = max(
            int(min(size, _CONTRAST_BLOCK) if len(self.quantities[0].settings) > 1 else size), 1
        )
        for start in range(0, len(self.X), size):
            rows = slice(start, min(start + size, len(self.X)))
            yield rows, NewPoints(self.fit, self.quantities, self.X, False, self.noise, rows)

    def _each(
        self, points: NewPoints, execution: Execution, full: bool = False
    ) -> Iterator[Moments]:
        entries = self.fit.k * points.size ** (1 + full)
        return self.fit.each_draw(partial(points.moments, full=full), execution, entries)

    def _by_block(self, most: float = np.inf) -> Iterator[tuple[slice, Iterator[Moments]]]:
        """Yield each block's rows and its moments for each draw, under one progress bar."""
        with self.execution.showing() as execution:
            for rows, points in self.blocks(most):
                yield (
                    rows,
                    self._each(points, execution.part((rows.stop - rows.start) / len(self.X))),
                )

    def parts(self) -> Iterator[tuple[slice, Array, Array, Array]]:
        """Yield each block's rows, its means and scales (draws, k, m), and the df (draws, k)."""
        count, k = self.fit.draws.count, self.fit.k
        for rows, each in self._by_block(most=_HELD_ENTRIES // (count * k)):
            means, scales = np.empty((2, count, k, rows.stop - rows.start))
            df = np.empty((count, k))
            for draw, part in enumerate(each):
                means[draw], scales[draw], df[draw] = part.mean, np.sqrt(part.spread), part.df
            yield rows, means, scales, df
            del means, scales

    def moments(self) -> tuple[Array, Array]:
        """Return the mixture's mean and sd, each (k, m)."""
        mean, sd = np.empty((2, self.fit.k, len(self.X)))
        for rows, each in self._by_block():
            total = mixture.RunningMoments()
            for part in each:
                total.add(part.mean, part.covariance)
            mean[:, rows], sd[:, rows] = total.mean, np.sqrt(total.spread)
        return mean, sd

    def covariance(self) -> tuple[Array, Array]:
        """Return the mixture's mean (k, m) and covariance (k, m, m)."""
        size = len(self.X) * len(self.quantities[0].settings)
        require_memory(
            48.0 * self.fit.k * size**2,
            f"The covariance of {len(self.X):,} points",
            "Pass fewer points, or ask for pointwise results or draws.",
        )
        total = mixture.RunningMoments()
        points = NewPoints(self.fit, self.quantities, self.X, True, self.noise)
        for part in self._each(points, self.execution, True):
            total.add(part.mean, part.covariance)
        return total.mean, total.spread

    def per_draw(self) -> tuple[Array, Array, Array]:
        """Return each draw's means and scales (draws, k, m), and degrees of freedom (draws, k)."""
        shape = self.fit.draws.count, self.fit.k, len(self.X)
        require_memory(
            16.0 * np.prod(shape), "A result for each draw", "Pass fewer points or draws."
        )
        means, scales, df = np.empty(shape), np.empty(shape), np.empty(shape[:2])
        for rows, *own in self.parts():
            means[..., rows], scales[..., rows], df[:] = own
        return means, scales, df

    def band(
        self, prob: float, *summaries: Callable[[Array, Array, Array], Array]
    ) -> tuple[Array, ...]:
        """Return the mixture's mean and its central interval, then any `summaries`, each (k, m).

        Those are functions of its `parts`, which take a solve for each draw and so are found once.
        """
        k = self.fit.k
        mean, lower, upper, *others = np.empty((3 + len(summaries), k, len(self.X)))
        for rows, means, scales, df in self.parts():
            mean[:, rows] = means.mean(axis=0)
            for other, summary in zip(others, summaries, strict=True):
                other[:, rows] = summary(means, scales, df)
            for r in range(k):
                parts = means[:, r], scales[:, r], df[:, r]
                lower[r, rows] = mixture.quantile((1 - prob) / 2, *parts)
                upper[r, rows] = mixture.quantile((1 + prob) / 2, *parts)
            del means, scales, parts
        return mean, lower, upper, *others

    def draws(self, per_chain: int, seed: Any) -> Iterator[Array]:
        """Yield joint draws in order, chain by chain, some at a time: (quantities, some, k, m).

        They are spread evenly over the hyperparameter draws, and any executor gives the same ones.
        """
        fit, points = self.fit, NewPoints(self.fit, self.quantities, self.X, True, self.noise)
        entries = len(self.quantities) * fit.k * points.size
        most = max(BLOCK_ENTRIES // (fit.k * fit.n + entries), 1)
        sizes = [
            (draw, min(most, count - done))
            for draw, count in enumerate(fit.draws.spread(per_chain))
            for done in range(0, count, most)
        ]
        root = int(generator(seed).integers(2**63))
        tasks = [(*size, (root, number)) for number, size in enumerate(sizes)]
        return fit.map(points.draws, tasks, self.execution, entries * sizes[0][1])

    def all_draws(self, per_chain: int, seed: Any) -> Array:
        """Return joint draws: (quantities, chain, draw, k, m)."""
        shape = (
            len(self.quantities),
            len(self.fit.draws.chains) * per_chain,
            self.fit.k,
            len(self.X),
        )
        require_memory(
            8.0 * np.prod(shape, dtype=float), "Holding the draws", "Pass fewer points or draws."
        )
        out, done = np.empty(shape), 0
        for some in self.draws(per_chain, seed):
            out[:, done : done + some.shape[1]] = some
            done += some.shape[1]
        return out.reshape(shape[0], -1, per_chain, *shape[2:])
