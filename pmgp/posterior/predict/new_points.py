"""The posterior of some quantities at one block of new inputs, for one draw at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from pmgp.algebra.form import NOISE
from pmgp.algebra.points import Points, Target
from pmgp.binding.functions import mean_at
from pmgp.conditioning.centring import average_of, row_weights
from pmgp.conditioning.conditioned import Conditioned
from pmgp.conditioning.products import rows_as_new_points
from pmgp.data.aliases import Seed
from pmgp.graphs.evaluator import Evaluator
from pmgp.posterior.fit import Fit
from pmgp.posterior.predict.at_inputs import AtInputs
from pmgp.posterior.predict.mixture import standard_variance
from pmgp.posterior.predict.noise import NewNoise
from pmgp.posterior.predict.omitted import OmittedVariance
from pmgp.posterior.quantity import Quantity
from pmgp.solvers.seam import Spread

Array = np.ndarray


class Moments(NamedTuple):
    mean: Array  # (k, m)
    spread: Array  # (k, m) or (k, m, m): the covariance, or Student's squared scale
    df: Array  # (k,)

    @property
    def covariance(self) -> Array:
        is_normal = self.df[0] == np.inf
        return self.spread if is_normal else (self.spread.T * standard_variance(self.df)).T


def means_at_data(fit: Fit, quantities: Sequence[Quantity]) -> Evaluator:
    """Return each quantity's mean function at the data rows, or zero unless it is centred."""
    graphs = [mean_at(x.means if x.is_centred else (), fit.regression.X) for x in quantities]
    return Evaluator(graphs, fit.draws.fixed, fit.draws.drawn)


def average_mean(conditioned: Conditioned, at_data: Array) -> Array:
    """Return a mean function's average over each replicate's observed rows: (k, 1)."""
    weights = row_weights(conditioned)
    return np.sum(np.where(weights > 0, weights * at_data, 0.0), axis=1, keepdims=True)


class _Values(NamedTuple):
    points: Points
    target: Target  # the first quantity's terms there
    means: list[Array]  # each quantity's mean function
    whites: dict[int, Array]  # each summand's white variance
    omitted: dict[int, Array]  # each approximate summand's omitted variance, after any contrast
    at_data: list[Array]  # each quantity's mean function at the data rows, if any is centred


class NewPoints:
    """The posterior of some quantities at m inputs, given one `Conditioned`.

    The quantities differ only in their summands and mean functions. Calling it with a draw's number
    gives the arrays that its methods take as `values`, so that those can be recorded.
    """

    def __init__(
        self,
        fit: Fit,
        quantities: Sequence[Quantity],
        X: Array,
        joint: bool,
        noise: NewNoise | None = None,
        rows: slice = slice(None),
    ) -> None:
        self.quantities, self.shared, self.noise, self.rows = quantities, quantities[0], noise, rows
        self.selections = [quantity.selection(fit.structure) for quantity in quantities]
        X = self.shared.stack(X[rows])
        self.size, joint = len(X), joint or self.shared.is_contrast
        own = (
            [replace(x, summands=x.summands - {NOISE}) for x in quantities] if noise else quantities
        )
        self.at = AtInputs(fit, fit.structure, own, X, joint, rows, noise is not None)
        self._omitted = OmittedVariance(fit, quantities, X)
        is_centred = any(quantity.is_centred for quantity in quantities)
        self._at_data = means_at_data(fit, quantities if is_centred else ())
        first, added = len(self.at.keys), len(self._omitted.parts) + (noise is not None)
        self._ends = first, first + added
        self.varying = [*self.at.values.varying, *range(*self._ends)]
        self.varying += [first + added + place for place in self._at_data.varying]

    def __call__(self, draw: int) -> list[Array]:
        added = list(self._omitted.by_summand(draw).values())
        if self.noise is not None:
            added.append(np.tile(self.noise.variance(draw, self.rows), len(self.shared.settings)))
        return [*self.at.values(draw), *added, *self._at_data(draw)]

    def _read(self, values: list[Array]) -> _Values:
        first, last = self._ends
        points, means, whites = self.at.read(values[:first])
        if self.noise is not None:
            whites[NOISE] = values[last - 1]
        summands = (min(part.summands) for part in self._omitted.parts)
        omitted = dict(zip(summands, values[first:last], strict=False))
        return _Values(
            points, Target(points, self.selections[0]), means, whites, omitted, values[last:]
        )

    def _centred(self, conditioned: Conditioned, at: _Values, spread: Spread) -> list[Array]:
        """Return what `Conditioned.predict` does, less the average over the observed rows."""
        average = average_of(conditioned, self.selections[0])
        column = None if spread == "none" else average.column
        mean, found, *predicted = conditioned.predict(at.target, spread, column)
        centre = average.mean[:, None] + average_mean(conditioned, at.at_data[0])
        return [
            mean - centre,
            average.centred(found, at.points, *predicted) if predicted else found,
        ]

    def _predictor(self, conditioned: Conditioned, at: _Values) -> Callable[[Spread], list[Array]]:
        if self.shared.is_centred:
            return partial(self._centred, conditioned, at)
        return partial(conditioned.predict, at.target)

    def moments(self, conditioned: Conditioned, values: list[Array], full: bool = False) -> Moments:
        """Return the first quantity's mean, and its variances or if `full` its covariance."""
        at, combine = self._read(values), self.shared.combine
        is_matrix = full or self.shared.is_contrast
        mean, spread = self._predictor(conditioned, at)("full" if is_matrix else "diagonal")
        variances = np.einsum("kii->ki", spread) if is_matrix else spread
        for white in at.whites.values():
            variances += white
        if self.shared.is_contrast:
            spread = combine(combine(spread), axis=-2)
            spread = spread if full else np.maximum(np.einsum("kii->ki", spread), 0.0)
            variances = np.einsum("kii->ki", spread) if full else spread
        for omitted in at.omitted.values():
            variances += omitted
        factor, df = conditioned.scale
        return Moments(combine(mean + at.means[0]), (spread.T * factor).T, df)

    def mean(self, conditioned: Conditioned, values: list[Array]) -> Array:
        """Return the first quantity's mean alone, which costs less."""
        at = self._read(values)
        return self.shared.combine(self._predictor(conditioned, at)("none")[0] + at.means[0])

    def draws(
        self, conditioned: Conditioned, values: list[Array], count: int, rng: np.random.Generator
    ) -> list[Array]:
        """Return each quantity's joint draws: (count, k, m)."""
        at, copies = self._read(values), len(self.shared.settings)
        # What a contrast omits enters it once, through the first copy of the points.
        omitted = [(k, np.concatenate([v, *[0 * v] * (copies - 1)])) for k, v in at.omitted.items()]
        fresh = [
            (variance, [i for i, each in enumerate(self.quantities) if summand in each.summands])
            for summand, variance in (*at.whites.items(), *omitted)
        ]
        if at.at_data:
            draws = self._centred_draws(conditioned, at, fresh, count, rng)
        else:
            draws = list(conditioned.draw(at.points, self.selections, fresh, count, rng))
        return [self.shared.combine(x + mean) for x, mean in zip(draws, at.means, strict=True)]

    def draws_from_moments(
        self, conditioned: Conditioned, draw: int, count: int, seed: Seed
    ) -> list[Array]:
        """Return the first quantity's joint draws from its covariance, at no cost in data rows."""
        rng, found = np.random.default_rng(seed), self.moments(conditioned, self(draw), True)
        draws = np.empty((count, *found.mean.shape))
        for own, mean, covariance, df in zip(draws.swapaxes(0, 1), *found, strict=True):
            # On the scale of correlations, a narrow point keeps its digits beside a wide one.
            sds = np.sqrt(np.diag(covariance).clip(0))
            inverse = np.divide(1, sds, out=np.zeros_like(sds), where=sds > 0)
            variances, axes = np.linalg.eigh((inverse[:, None] * covariance * inverse).clip(-1, 1))
            root = np.sqrt(variances.clip(0))[:, None] * axes.T * sds
            size = 1.0 if np.isinf(df) else np.sqrt(df / rng.chisquare(df, (count, 1)))
            own[...] = mean + size * (rng.standard_normal(own.shape) @ root)
        return [draws]

    def _centred_draws(
        self,
        conditioned: Conditioned,
        at: _Values,
        fresh: list[tuple[Array, list[int]]],
        count: int,
        rng: np.random.Generator,
    ) -> list[Array]:
        """Draw at the data rows too, and subtract each curve's average there."""
        n, both = conditioned.n, rows_as_new_points(conditioned.observations.points, at.points)
        fresh = [(np.concatenate([np.zeros(n), v * np.ones(self.size)]), own) for v, own in fresh]
        noise = frozenset(term.index for term in conditioned.terms if term.summand == NOISE)
        # Correlated noise is drawn afresh, and is no part of the average.
        without = [each - noise for each in self.selections if each & noise]
        found = conditioned.draw(both, [*self.selections, *without], fresh, count, rng)
        averages = np.sum(found[..., :n] * row_weights(conditioned), axis=-1, keepdims=True)
        each = zip(found, averages[len(without) :], at.at_data, self.quantities, strict=False)
        return [
            curves[..., n:] - (average + average_mean(conditioned, mean)) * quantity.is_centred
            for curves, average, mean, quantity in each
        ]
