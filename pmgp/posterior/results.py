"""Labels arrays as xarray objects."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from pmgp.data.times import as_coordinates
from pmgp.posterior.fit import Fit
from pmgp.posterior.predict.mixture import standard_variance

Array = np.ndarray


def check_prob(prob: float) -> None:
    if not isinstance(prob, float | np.floating) or not 0 < prob < 1:
        raise ValueError(f"prob is {prob!r}. Pass a probability between 0 and 1, such as 0.95.")


def check_count(name: str, count: object) -> int:
    if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < 1:
        raise ValueError(f"{name} is {count!r}. Pass a whole number of 1 or more.")
    return int(count)


def check_named(name: str, parts: object) -> None:
    if not isinstance(parts, Mapping) or not parts:
        raise TypeError(f'{name} must be a dict of named terms, such as {{"trend": trend}}.')


def check_replicate(fit: Fit, replicate: int | None) -> int:
    if replicate is None and fit.k > 1:
        raise ValueError(
            f"y has {fit.k} replicates, each with its own curve. Pass replicate= to choose one."
        )
    if replicate is not None and (
        not isinstance(replicate, int | np.integer) or not 0 <= replicate < fit.k
    ):
        raise ValueError(f"replicate is {replicate!r}. Pass a number from 0 to {fit.k - 1}.")
    return int(replicate or 0)


def _provenance(fit: Fit) -> dict[str, str | float]:
    return {**fit.regression.observation.attrs, **(fit.accuracy.attrs if fit.accuracy else {})}


def label(
    fit: Fit,
    values: Array,
    coordinates: Mapping[str, Array] | None = None,
    dims: tuple[str, ...] = ("point",),
) -> xr.DataArray:
    """Label an array shaped (replicate, *dims), which may have draws or (chain, draw) in front."""
    leading, draws = values.ndim - len(dims) - 1, fit.draws
    if leading == 1:
        values = values.reshape(len(draws.chains), len(draws.draws), *values.shape[1:])
    front = ("chain", "draw") if leading else ()
    array = xr.DataArray(values, dims=(*front, "replicate", *dims), attrs=_provenance(fit))
    labels: dict[str, Any] = as_coordinates(coordinates or {})
    if leading:
        same = array.sizes["draw"] == len(draws.draws)
        labels |= {
            "chain": draws.chains.copy(),
            "draw": draws.draws.copy() if same else np.arange(values.shape[1]),
        }
    array = array.assign_coords(labels)
    return array if fit.regression.y.ndim == 2 else array.squeeze("replicate")


def dataset(
    fit: Fit,
    coordinates: Mapping[str, Array],
    attrs: Mapping[str, Any] | None = None,
    **arrays: Array,
) -> xr.Dataset:
    variables = {name: label(fit, values, coordinates) for name, values in arrays.items()}
    return xr.Dataset(variables, attrs={**(attrs or {}), **_provenance(fit)})


def by_draw(
    fit: Fit,
    coordinates: Mapping[str, Array],
    means: Array,
    scales: Array,
    df: Array,
) -> xr.Dataset:
    """Label each draw's distribution. A Student-t one also has its `scale` and `df`."""
    if np.isnan(df).all() or np.isinf(df[~np.isnan(df)]).all():
        return dataset(fit, coordinates, mean=means, sd=scales)
    df = np.broadcast_to(df, means.shape).copy()
    with np.errstate(invalid="ignore"):
        sd = scales * np.sqrt(standard_variance(df))
    return dataset(fit, coordinates, mean=means, sd=sd, scale=scales, df=df)


def data_coordinates(fit: Fit) -> dict[str, Array]:
    """Return the inputs of the data. Random ones are those of the first draw."""
    given, encoding = fit.regression.coordinates, fit.regression.encoding
    if given is None:
        given = {
            encoding.columns[i].coordinate: each
            for i, each in enumerate(fit.first.points.values[0].T)
        }
    return dict(given)
