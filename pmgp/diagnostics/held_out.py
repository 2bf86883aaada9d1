"""Scores on held-out data, and residuals, from the closed form."""

from __future__ import annotations

from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy import special

from pmgp.data.aliases import Seed
from pmgp.diagnostics._weights import Weights, smoothed_weights
from pmgp.posterior import Posterior, access
from pmgp.posterior.access import MixtureComponents
from pmgp.posterior.execution import Execution
from pmgp.posterior.predict import mixture
from pmgp.posterior.predict.summaries import generator

if TYPE_CHECKING:
    import arviz_stats

Array = np.ndarray

# An input with one of these names gets a prefix.
_OWN_NAMES = ("row", "term", "residual", "pit", "pareto_k")
_REPLICATES = 2000
_LOO_WAY_OUT = "Take more draws, or refit without those observations."


def observed_terms(held: xr.Dataset) -> xr.Dataset:
    """Lay replicates end to end, and drop what was not observed. The last dimension is `point`.

    The coordinate `row` keeps each observation's place in the data.
    """
    held = held.rename({name: f"x_{name}" for name in _OWN_NAMES if name in held.coords})
    dim = "group" if "group" in held["log_density"].dims else "point"
    if dim == "point":
        held = held.assign_coords(row=("point", np.arange(held.sizes["point"])))
    if "replicate" in held.dims:
        replicate, own = np.indices((held.sizes["replicate"], held.sizes[dim])).reshape(2, -1)
        places = {"replicate": replicate, dim: own}
        held = held.isel({name: xr.Variable("term", each) for name, each in places.items()})
        held = held.assign_coords(replicate=("term", replicate)).swap_dims(term="point")
        dim = "point"
    seen = held["log_density"].isel(chain=0, draw=0).notnull().to_numpy()
    return held if seen.all() else held.isel({dim: seen})


def _flat(array: xr.DataArray) -> Array:
    return array.to_numpy().reshape(-1, array.shape[-1])


def _by_term(density: xr.DataArray, values: Array) -> xr.DataArray:
    return density.isel(chain=0, draw=0, drop=True).copy(data=values)


def _scores(density: xr.DataArray, weights: Weights) -> tuple[dict[str, Any], xr.DataArray]:
    """Return the fields of ArviZ's `ELPDData`, and each term's effective number of parameters."""
    values = _flat(density)
    elpd = special.logsumexp(weights.logs + values, axis=0)
    penalty = special.logsumexp(values, axis=0) - np.log(len(values)) - elpd
    fields = {
        "elpd": float(elpd.sum()),
        "se": float(np.sqrt(len(elpd) * elpd.var(ddof=1))) if len(elpd) > 1 else np.nan,
        "p": float(penalty.sum()),
        "n_samples": len(values),
        "n_data_points": len(elpd),
        "scale": "log",
        "warning": weights.unreliable > 0,
        "good_k": weights.good_k,
        "elpd_i": _by_term(density, elpd).rename("elpd_i"),
    }
    if weights.pareto_k is not None:
        fields["pareto_k"] = _by_term(density, weights.pareto_k).rename("pareto_k")
    return fields, _by_term(density, penalty)


def loo(
    post: Posterior,
    groups: ArrayLike | None = None,
    *,
    progressbar: bool = True,
    executor: Executor | None = None,
) -> arviz_stats.ELPDDataLOO:
    """Score the prediction of each observation from all the others, for `az.compare`.

    It is exact for fixed hyperparameters. Over draws, Pareto-smoothed weights take each
    observation out of the hyperparameters too. As f is integrated out, `p` counts only those.

    Parameters
    ----------
    post
        The posterior. Terms follow the rows of its data, replicate after replicate, without the
        missing ones.
    groups
        Leave whole groups out: a column's name or place, or a label for each row.

    Examples
    --------
    >>> round(pmgp.loo(post).elpd, 4)
    -4.2863
    """
    access.check_posterior(post)
    held = post.leave_one_out(groups, progressbar=progressbar, executor=executor)
    density = observed_terms(held[["log_density"]])["log_density"]
    del held
    weights = smoothed_weights(post, _flat(density), progressbar)
    weights.warn_if_unreliable(_LOO_WAY_OUT)
    fields, penalty = _scores(density, weights)
    logs = density.copy(data=weights.logs.reshape(density.shape)).rename("log_weights")
    import arviz_stats

    return arviz_stats.ELPDDataLOO(**fields, log_weights=logs, p_loo_i=penalty)


def one_step_scores(
    post: Posterior,
    dim: int | str = 0,
    min_observations: int | None = None,
    *,
    progressbar: bool = True,
    executor: Executor | None = None,
) -> arviz_stats.ELPDDataLFO:
    """Score the prediction of each observation from the earlier ones, for `az.compare`.

    It is exact for fixed hyperparameters. Over draws, Pareto-smoothed weights take that
    observation and all later ones out of the hyperparameters, with no refit.

    Parameters
    ----------
    post, dim
        The posterior, and the column of `X` that is time.
    min_observations
        How many of the earliest observed rows are not scored. By default it is none for fixed
        hyperparameters, and half of them for draws, which cannot be reweighted back to the prior.
        `az.compare` needs the same number for each model.

    Examples
    --------
    >>> round(pmgp.one_step_scores(post).elpd, 4) == round(post.log_evidence(), 4)
    True
    """
    access.check_posterior(post)
    rows = access.observed_rows(post, "One-step prediction")
    if min_observations is None:
        min_observations = 0 if access.draw_shape(post) == (1, 1) else len(rows) // 2
    if not isinstance(min_observations, int | np.integer) or not 0 <= min_observations < len(rows):
        raise ValueError(
            f"min_observations is {min_observations!r}, and {len(rows)} rows are observed. Pass a "
            f"whole number from 0 to {len(rows) - 1}."
        )
    held = access.one_step_ahead(post, dim, min_observations, Execution(progressbar, executor))
    density = observed_terms(held[["log_density"]])["log_density"]
    del held
    # Each term's rank in time among the observed rows. Replicates of a row share one.
    order = np.argsort(access.input_column(post, dim)[rows], kind="stable")
    turns = np.argsort(order)[np.searchsorted(rows, density["row"])]
    density, turns = density.isel(point=turns >= min_observations), turns[turns >= min_observations]
    latest_first = np.argsort(-turns, kind="stable")
    ends = np.searchsorted(-turns[latest_first], -turns, side="right") - 1
    weights = smoothed_weights(
        post, _flat(density)[:, latest_first].cumsum(axis=1)[:, ends], progressbar
    )
    weights.warn_if_unreliable("Raise min_observations, or take more draws.")
    fields, penalty = _scores(density, weights)
    import arviz_stats

    return arviz_stats.ELPDDataLFO(
        **fields,
        forecast_horizon=1,
        min_observations=int(min_observations),
        refits=np.array([], dtype=int),
        n_refits=0,
        p_lfo_i=penalty,
    )


def predictive_components(held: xr.Dataset) -> MixtureComponents:
    """Return the distributions in `observed_terms`, each (draws, terms)."""
    if "df" in held:
        return MixtureComponents(_flat(held["mean"]), _flat(held["scale"]), _flat(held["df"]))
    return MixtureComponents(_flat(held["mean"]), _flat(held["sd"]), np.full((1, 1), np.inf))


def _simulated(
    post: Posterior, parts: MixtureComponents, y: Array, share: Array, rng: np.random.Generator
) -> tuple[Array, ...]:
    """Return the mean, the sd and the PIT from replicates. Ties are broken at random."""
    count = -(-_REPLICATES // len(share))
    sums = np.zeros((4, len(y)))
    for draw, values in access.replicates(post, parts, count, rng):
        errors = values - y
        each = errors, errors**2, errors < 0, errors == 0
        sums += share[draw] / count * np.array([x.sum(axis=0) for x in each])
    error, square, below, equal = sums
    # y counts as one more replicate, so its rank is uniform and never at an end.
    own = 1 / (count * len(share))
    pit = (below + rng.random(len(y)) * (equal + own)) / (1 + own)
    return y + error, np.sqrt(np.maximum(square - error**2, 0)), pit


def loo_residuals(
    post: Posterior,
    *,
    random_seed: Seed = None,
    progressbar: bool = True,
    executor: Executor | None = None,
) -> xr.Dataset:
    """Return how each observation compares with its prediction from all the others.

    The result has `y`, the prediction's `mean` and `sd`, the standardised `residual`, and `pit`:
    the probability of a value below `y`, which is uniform for a right model. Over draws it also
    has `pareto_k`. Its points are those of `loo`, and the coordinate `row` has their places.

    Under a `likelihood` these come from 2,000 replicates or more, drawn with `random_seed`. A
    discrete `y` takes a random place among its ties, and `residual` is the normal quantile of
    `pit`.

    Examples
    --------
    >>> pmgp.loo_residuals(post)["residual"].values.round(2).tolist()
    [1.39, -1.17, 0.52]
    """
    access.check_posterior(post)
    held = post.leave_one_out(progressbar=progressbar, executor=executor)
    held = observed_terms(held.assign(y=post.data))
    weights = smoothed_weights(post, _flat(held["log_density"]), progressbar)
    weights.warn_if_unreliable(_LOO_WAY_OUT)
    parts, y, share = predictive_components(held), held["y"].to_numpy(), np.exp(weights.logs)
    if access.has_likelihood(post):
        mean, sd, pit = _simulated(post, parts, y, share, generator(random_seed))
        residual = special.ndtri(pit)
    else:
        mean = np.sum(share * parts.means, axis=0)
        sd = np.sqrt(np.sum(share * (parts.variances + (parts.means - mean) ** 2), axis=0))
        pit = np.sum(share * mixture.component_cdfs(y, *parts), axis=0).clip(0, 1)
        residual = (y - mean) / sd
    columns = {"y": y, "mean": mean, "sd": sd, "residual": residual, "pit": pit}
    if weights.pareto_k is not None:
        columns["pareto_k"] = weights.pareto_k
    return xr.Dataset({name: _by_term(held["log_density"], v) for name, v in columns.items()})
