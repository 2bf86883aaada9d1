"""Moments, quantiles and draws of a quantity over all hyperparameter draws, as plain arrays."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from pmgp.conditioning.jobs import ArrayJob
from pmgp.data.aliases import Seed
from pmgp.posterior.execution import Execution
from pmgp.posterior.fit import Fit, PerDraw
from pmgp.posterior.predict import mixture
from pmgp.posterior.predict.new_points import Moments, NewPoints
from pmgp.posterior.predict.noise import NewNoise
from pmgp.posterior.predict.transform import Transform
from pmgp.posterior.quantity import Quantity
from pmgp.solvers.memory import require_memory
from pmgp.solvers.seam import BLOCK_ENTRIES

Array = np.ndarray

# Every draw's mean and sd at one block of points are held together, in this many entries each.
_HELD_ENTRIES = 2**23
# A contrast takes the whole covariance of its block.
_CONTRAST_BLOCK = 128
# Many curves at up to this many points come from their covariance.
_MOST_FACTORED = 1000


def generator(seed: Seed) -> np.random.Generator:
    """Return a generator for any `random_seed` that PyMC takes."""
    if isinstance(seed, np.random.RandomState):
        seed = seed.randint(2**31)
    return np.random.default_rng(seed)


def _pooled(found: Iterator[Sequence[Array]]) -> tuple[Array, Array]:
    """Return the mean, and the variances or the covariance, of an equal mixture of `Moments`."""
    total = mixture.RunningMoments()
    for each in map(Moments._make, found):
        total.add(each.mean, each.covariance)
    return total.mean, total.spread


@dataclass(frozen=True)
class Query:
    """The posterior of some quantities at the inputs X, mixed over the hyperparameter draws.

    Shapes are (k, m) for k replicates and m inputs. Only `draws` uses more than the first quantity.
    """

    fit: Fit
    quantities: Sequence[Quantity]
    X: Array
    noise: NewNoise | None = None
    execution: Execution = Execution()  # noqa: RUF009

    def blocks(self, most: float = np.inf) -> Iterator[tuple[slice, NewPoints]]:
        """Yield the rows of X in blocks that fit in memory, each with its points."""
        size = min(self.fit.choice.plan.block_size(self.fit.n) // self.fit.k, most)
        size = max(int(min(size, _CONTRAST_BLOCK) if self.quantities[0].is_contrast else size), 1)
        for start in range(0, len(self.X), size):
            rows = slice(start, min(start + size, len(self.X)))
            yield rows, NewPoints(self.fit, self.quantities, self.X, False, self.noise, rows)

    def _job(self, points: NewPoints, full: bool = False) -> PerDraw[Sequence[Array]]:
        return ArrayJob(partial(points.moments, full=full), [points])

    def _by_block(self, most: float = np.inf) -> Iterator[tuple[slice, Iterator[Sequence[Array]]]]:
        """Yield each block's rows and each draw's `Moments` there, under one progress bar."""
        fit, tasks = self.fit, [(draw,) for draw in range(self.fit.draws.count)]
        with self.execution.showing() as shown:
            for rows, points in self.blocks(most):
                share = shown.part((rows.stop - rows.start) / len(self.X))
                yield rows, fit.map(self._job(points), tasks, share, fit.k * points.size)

    def parts(self) -> Iterator[tuple[slice, Array, Array, Array]]:
        """Yield each block's rows, its means and scales (draws, k, m), and the df (draws, k)."""
        count, k = self.fit.draws.count, self.fit.k
        for rows, found in self._by_block(most=_HELD_ENTRIES // (count * k)):
            (means, spreads), df = (
                np.empty((2, count, k, rows.stop - rows.start)),
                np.empty((count, k)),
            )
            for draw, own in enumerate(found):
                means[draw], spreads[draw], df[draw] = own
            yield rows, means, np.sqrt(spreads, out=spreads), df
            del means, spreads

    def moments(self, transform: Transform | None = None) -> tuple[Array, Array]:
        """Return the mixture's mean and sd, or those of a function of it, each (k, m)."""
        mean, variance = np.empty((2, self.fit.k, len(self.X)))
        if transform is None:
            for rows, found in self._by_block():
                mean[:, rows], variance[:, rows] = _pooled(found)
        else:
            for rows, means, scales, df in self.parts():
                own = transform.moments(means, scales, df)
                mean[:, rows], variance[:, rows] = mixture.moments(*own)
        return mean, np.sqrt(variance)

    def mean(self, transform: Transform | None) -> Array:
        """Return the mixture's mean, or that of a function of it, which need have no sd: (k, m)."""
        if transform is None:
            return self.moments()[0]
        each = (transform.moments(means, scales, df, 1) for _, means, scales, df in self.parts())
        return np.concatenate([means.mean(axis=0) for [means] in each], axis=-1)

    def covariance(self) -> tuple[Array, Array]:
        """Return the mixture's mean (k, m) and covariance (k, m, m)."""
        size = len(self.X) * len(self.quantities[0].settings)
        require_memory(
            48.0 * self.fit.k * size**2,
            f"The covariance of {len(self.X):,} points",
            "Pass fewer points, or ask for pointwise results or draws.",
        )
        job = self._job(NewPoints(self.fit, self.quantities, self.X, True, self.noise), True)
        return _pooled(self.fit.each_draw(job, self.execution, self.fit.k * size**2))

    def per_draw(self, transform: Transform | None = None) -> tuple[Array, Array, Array]:
        """Return each draw's means and scales (draws, k, m), and degrees of freedom (draws, k)."""
        shape = self.fit.draws.count, self.fit.k, len(self.X)
        require_memory(
            16.0 * np.prod(shape), "A result for each draw", "Pass fewer points or draws."
        )
        means, scales, df = np.empty(shape), np.empty(shape), np.empty(shape[:2])
        for rows, *own in self.parts():
            means[..., rows], scales[..., rows], df[:] = own
            if transform is not None:
                means[..., rows], variances = transform.moments(own[0], own[1], df)
                scales[..., rows] = np.sqrt(variances)
        return means, scales, df

    def band(self, prob: float, transform: Transform | None = None) -> tuple[Array, ...]:
        """Return the mixture's mean and central interval, and any transform's mean, each (k, m)."""
        k = self.fit.k
        mean, lower, upper, *others = np.empty((3 + bool(transform), k, len(self.X)))
        for rows, means, scales, df in self.parts():
            mean[:, rows] = means.mean(axis=0)
            if transform is not None:
                others[0][:, rows] = transform.moments(means, scales, df, 1)[0].mean(axis=0)
            for r in range(k):
                parts = means[:, r], scales[:, r], df[:, r]
                lower[r, rows], upper[r, rows] = mixture.interval(prob, *parts)
            del means, scales, parts
        return mean, lower, upper, *others

    def summary(self, prob: float) -> tuple[Array, ...]:
        """Return the mixture's mean, sd and central interval from one pass, each (k, m)."""
        found = np.empty((4, self.fit.k, len(self.X)))
        for rows, means, scales, df in self.parts():
            found[..., rows] = mixture.summary(prob, means, scales, df)
        return tuple(found)

    def draws(self, per_chain: int, seed: Seed) -> Iterator[Sequence[Array]]:
        """Yield joint draws, chain by chain, some at a time: each quantity's (some, k, m).

        They are spread evenly over the hyperparameter draws, and any executor gives the same ones.
        """
        return self.curves(self.fit.draws.spread(per_chain), seed)

    def curves(
        self, counts: Sequence[int], seed: Seed, held: int = BLOCK_ENTRIES
    ) -> Iterator[Sequence[Array]]:
        """Yield these many joint draws for each hyperparameter draw, `held` values at a time."""
        fit, points = self.fit, NewPoints(self.fit, self.quantities, self.X, True, self.noise)
        entries = len(self.quantities) * fit.k * points.size
        # A pathwise draw goes through all the data, as a column of the covariance does.
        by_moments = (
            len(self.quantities) == 1
            and not fit.planner.method.approximation
            and points.size <= min(max(counts) / 2, fit.n / 4, _MOST_FACTORED)
            and points.size <= fit.choice.plan.block_size(fit.n)
        )
        most = max(held // (fit.k * fit.n * (not by_moments) + entries), 1)
        sizes = [
            (draw, min(most, count - done))
            for draw, count in enumerate(counts)
            for done in range(0, count, most)
        ]
        root = int(generator(seed).integers(2**63))
        tasks = [(*size, (root, number)) for number, size in enumerate(sizes)]
        job: PerDraw[Sequence[Array]] = (
            points.draws_from_moments if by_moments else ArrayJob(points.draws, [points])
        )
        return fit.map(job, tasks, self.execution, entries * sizes[0][1])

    def all_draws(self, per_chain: int, seed: Seed) -> Array:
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
            out[:, done : done + len(some[0])] = some
            done += len(some[0])
        return out.reshape(shape[0], -1, per_chain, *shape[2:])
