"""The evidence, and leave-out and one-step predictions of y, labelled for each draw."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from pmgp.data.labels import by_rows, label_array, label_index, places_of, seen_labels
from pmgp.data.tables import as_array
from pmgp.likelihoods.observation_model import DrawJob, Predicted
from pmgp.posterior import results
from pmgp.posterior.execution import Execution
from pmgp.posterior.fit import Fit
from pmgp.posterior.terms import group_labels
from pmgp.posterior.validation.omitted import omitted_given_first, omitted_without_own_group
from pmgp.solvers.memory import require_memory

Array = np.ndarray


def evidence_terms(fit: Fit, execution: Execution) -> xr.Dataset:
    draws, job = fit.draws, fit.regression.observation.evidence(fit.regression, fit.draws)
    # The evidence is the named approximation's, however far off its Gaussian for f may be.
    found = list(fit.each_draw(job, execution, 4, about_f=False))
    values = np.array(found).T.reshape(4, len(draws.chains), -1)
    names = "log_evidence", "fit", "complexity", "constant"
    result = xr.Dataset(
        {name: (("chain", "draw"), each) for name, each in zip(names, values, strict=True)},
        {"chain": draws.chains, "draw": draws.draws},
    )
    return result if draws.sampled else result.squeeze(drop=True)


def _gather(
    fit: Fit,
    job: DrawJob[Sequence[Array]],
    execution: Execution,
    labels: Any = None,
) -> xr.Dataset:
    shape, student = (fit.draws.count, fit.k, fit.n), fit.first.scale_prior.size > 0
    require_memory(
        8.0 * (3 + 2 * student) * np.prod(shape, dtype=float),
        f"A prediction of {fit.n:,} rows for each of {shape[0]:,} draws",
        "Thin the draws: gp.posterior(idata.isel(draw=slice(None, None, 10))).",
    )
    means, scales = np.empty(shape), np.empty(shape)
    df = np.empty(shape) if student else np.full((shape[0], 1, 1), np.inf)
    densities = np.empty(shape if labels is None else (*shape[:2], len(labels)))
    found = fit.each_draw(job, execution, 4 * fit.k * fit.n)
    for draw, held in enumerate(map(Predicted._make, found)):
        means[draw], scales[draw], densities[draw] = held.mean, held.scale, held.log_density
        if student:
            df[draw] = held.df
    coordinates = results.data_coordinates(fit)
    result = results.by_draw(fit, coordinates, means, scales, df)
    if labels is None:
        return result.assign(log_density=results.label(fit, densities, coordinates))
    # A column called "group" would clash with the dimension.
    result = result.rename({"group": "x_group"} if "group" in result.coords else {})
    by_group = results.label(fit, densities, dims=("group",))
    return result.assign(log_density=by_group.assign_coords(group=label_array(labels)))


def leave_out(fit: Fit, groups: ArrayLike | None, execution: Execution) -> xr.Dataset:
    fit.require_observations("Leave-one-out")
    leaving_out = partial(fit.regression.observation.leave_out, fit.regression, fit.draws)
    if groups is None:
        return _gather(
            fit, leaving_out(omitted_without_own_group(fit, np.arange(fit.n))), execution
        )
    order = None
    if np.ndim(groups) == 0:
        column = fit.regression.encoding.columns[
            group_labels.position(fit, "groups", cast("str | int", groups))
        ]
        groups, order = results.data_coordinates(fit)[column.coordinate], column.labels
    groups = by_rows("groups", groups, fit.regression.rows)
    if not hasattr(groups, "dtype") or isinstance(groups, xr.DataArray | np.ndarray):
        groups = as_array("groups", groups)
    if np.shape(groups) != (fit.n,) or pd.isna(groups).any():
        raise ValueError(
            f"groups must name a column of X, or hold a label for each of its {fit.n} rows."
        )
    labels = seen_labels(pd.Series(groups))
    if order is not None:
        labels = labels[np.argsort(places_of(labels, order))]
    codes = places_of(label_index(groups), labels)
    return _gather(
        fit, leaving_out(omitted_without_own_group(fit, codes), codes), execution, labels
    )


def one_step(fit: Fit, dim: int | str, skipped: int, execution: Execution) -> xr.Dataset:
    fit.require_observations("One-step prediction")
    times = fit.first.points.values[0][:, group_labels.position(fit, "dim", dim)]
    order = np.argsort(times, kind="stable")
    omitted = omitted_given_first(fit, np.arange(fit.n), order, np.argsort(order))
    job = fit.regression.observation.one_step(fit.regression, fit.draws, omitted, times, skipped)
    return _gather(fit, job, execution)
