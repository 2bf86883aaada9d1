"""What the diagnostics read from a `Posterior` beyond its public methods."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from pmgp.binding.source import Draws, read_source
from pmgp.data.aliases import Numeric, TableLike
from pmgp.data.times import as_coordinates
from pmgp.posterior import Posterior, results
from pmgp.posterior.execution import Execution
from pmgp.posterior.predict import mixture
from pmgp.posterior.predict.predictive import Predictive
from pmgp.posterior.terms import group_labels
from pmgp.posterior.validation import data_rows, reweighting
from pmgp.solvers.seam import BLOCK_ENTRIES

Array = np.ndarray


def check_posterior(post: object) -> None:
    if not isinstance(post, Posterior):
        raise TypeError(
            f"post is a {type(post).__name__}. Pass the result of gp.posterior or gp.condition."
        )


def draw_shape(post: Posterior) -> tuple[int, int]:
    """Return the number of chains of hyperparameters, and their length."""
    return len(post._fit.draws.chains), len(post._fit.draws.draws)


def relative_efficiency(post: Posterior) -> float:
    return reweighting.relative_efficiency(post._fit.draws)


def hyperparameters(post: Posterior) -> dict[str, Array]:
    """Return the draws that the posterior depends on, by name: (chain, draw, ...)."""
    return {
        variable.name: values.reshape(*draw_shape(post), *values.shape[1:])
        for variable, values in post._fit.draws.drawn.items()
        if variable.name
    }


def likelihood_name(post: Posterior) -> str:
    likelihood = post._fit.regression.likelihood
    return "y" if likelihood is None else likelihood.name


def has_likelihood(post: Posterior) -> bool:
    """Whether the observations are anything but f with Gaussian noise."""
    return not post._fit.regression.observation.noise_is_additive


def is_discrete(post: Posterior) -> bool:
    outcome = post._fit.regression.observation.outcome
    return outcome is not None and outcome.rows.is_discrete


def replicates(
    post: Posterior, parts: MixtureComponents, count: int, rng: np.random.Generator
) -> Iterator[tuple[int, Array]]:
    """Yield draws' numbers with `count` replicates of the observed rows, given f's moments."""
    fit = post._fit
    likelihood = Predictive(fit, fit.regression.observation.require_outcome("Leave-one-out"))
    rows, step = np.flatnonzero(~np.isnan(fit.observed[0])), max(BLOCK_ENTRIES // fit.n, 1)
    for draw, (mean, sd) in enumerate(zip(parts.means, parts.scales, strict=True)):
        for done in range(0, count, step):
            f = rng.normal(mean, sd, (min(step, count - done), len(rows)))
            yield draw, likelihood.simulated(f, np.full(len(f), draw), rows, rng)


def observed_rows(post: Posterior, job: str) -> Array:
    post._fit.require_observations(job)
    return np.flatnonzero(~np.isnan(post._fit.observed).all(axis=0))


def one_step_ahead(
    post: Posterior, dim: int | str, skipped: int, execution: Execution
) -> xr.Dataset:
    """Return `post.one_step_ahead`, which may leave out the `skipped` earliest rows."""
    return data_rows.one_step(post._fit, dim, skipped, execution)


def is_derivative(post: Posterior) -> bool:
    return post._quantity.order > 0


def input_column(post: Posterior, dim: int | str) -> Array:
    """Return a column of X as numbers."""
    return post._fit.first.points.values[0][:, group_labels.position(post._fit, "dim", dim)]


def at_point(post: Posterior, point: Mapping[str, ArrayLike] | None) -> Posterior:
    """Return the same quantity, given the same data, at `point` or else at the draws' mean."""
    fit, quantity = post._fit, post._quantity
    if point is not None:
        read = read_source(fit.regression, point)
        values, others = dict(read.fixed), read.others
    else:
        if whole := [each.name for each, v in fit.draws.drawn.items() if v.dtype.kind != "f"]:
            raise ValueError(
                f"{whole[0]} takes whole values, so its mean is not one of them. Pass fixed= a "
                "dict with a value for each hyperparameter."
            )
        values = {each: draws.mean(axis=0) for each, draws in fit.draws.drawn.items()}
        others = {name: each.mean(axis=0, keepdims=True) for name, each in fit.draws.others.items()}
    if quantity.new_groups:
        own = {each: v.mean(axis=0, keepdims=True) for each, v in quantity.new_groups.items()}
        quantity = replace(quantity, new_groups=own)
    fixed = type(fit)(fit.regression, Draws(values | dict(fit.draws.fixed), others=others))
    fit.regression.observation.check_draws(fixed.draws)
    fixed.check()
    return Posterior(fixed, quantity)


class MixtureComponents(NamedTuple):
    """The normal or Student-t posterior at some points, for each hyperparameter draw."""

    means: Array  # (draws, points)
    scales: Array
    df: Array  # (draws, 1), infinite for normals

    @property
    def variances(self) -> Array:
        return self.scales**2 * mixture.standard_variance(self.df)


class Mixtures:
    """The posterior of one curve at new inputs, as `MixtureComponents` for each block."""

    def __init__(
        self,
        post: Posterior,
        Xnew: TableLike,
        replicate: int | None,
        noise: bool,
        sigma_new: Numeric,
        execution: Execution,
    ) -> None:
        self.replicate, self.replicates = results.check_replicate(post._fit, replicate), post._fit.k
        self._query, inputs = post._query(Xnew, execution, noise, sigma_new)
        self.X, self.coordinates = inputs.values, dict(inputs.coordinates)

    def __iter__(self) -> Iterator[tuple[slice, MixtureComponents]]:
        chosen = self.replicate
        for rows, means, scales, df in self._query.parts():
            yield rows, MixtureComponents(means[:, chosen], scales[:, chosen], df[:, chosen, None])


def by_point(blocks: list[dict[str, Array]], curve: Mixtures) -> xr.Dataset:
    """Join the columns found for each block of points into one table."""
    inputs = {f"x_{k}" if k in blocks[0] else k: v for k, v in curve.coordinates.items()}
    return xr.Dataset(
        {name: ("point", np.concatenate([each[name] for each in blocks])) for name in blocks[0]},
        as_coordinates(inputs),
    )
