"""Results about the observations themselves, for each draw."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmgp.conditioning import held_out
from pmgp.conditioning.conditioned import Conditioned
from pmgp.data.labels import by_rows, label_array, label_index, places_of, seen_labels
from pmgp.data.tables import as_array
from pmgp.graphs.evaluator import Evaluator
from pmgp.posterior import results
from pmgp.posterior.execution import Execution
from pmgp.posterior.fit import Fit
from pmgp.posterior.terms import levels
from pmgp.posterior.validation import cavities
from pmgp.solvers.memory import require_memory

Array = np.ndarray


def _terms(conditioned: Conditioned, draw: int) -> Array:
    quadratic, log_determinant, n = conditioned.evidence_terms()
    density = conditioned.observations.log_evidence
    constant = density(np.zeros_like(quadratic), 0.0, n)
    fit = density(quadratic, 0.0, n) - constant
    total = density(quadratic, log_determinant, n)
    return np.sum([total, fit, -0.5 * log_determinant, constant], axis=1)


def _laplace_terms(fit: Fit) -> list[Any]:
    if fit.regression.link is not None and not fit.regression.link.is_laplace:
        raise ValueError("LatentGP samples f, so it has no evidence. Use pmgp.loo, or LaplaceGP.")
    terms = Evaluator([fit.regression.sites.evidence_terms], fit.draws.fixed, fit.draws.drawn)
    return [[each.sum(), *each, 0.0] for [each] in map(terms, range(fit.draws.count))]


def evidence_terms(fit: Fit, execution: Execution) -> xr.Dataset:
    draws, is_gaussian = fit.draws, fit.regression.link is None
    found = list(fit.each_draw(_terms, execution, 4)) if is_gaussian else _laplace_terms(fit)
    values = np.array(found).T.reshape(4, len(draws.chains), -1)
    names = "log_evidence", "fit", "complexity", "constant"
    result = xr.Dataset(
        {name: (("chain", "draw"), each) for name, each in zip(names, values, strict=True)},
        {"chain": draws.chains, "draw": draws.draws},
    )
    return result if draws.sampled else result.squeeze(drop=True)


def _predict(
    predict: Callable[[Conditioned], held_out.Held], conditioned: Conditioned, draw: int
) -> Any:
    return predict(conditioned)


def _gather(
    fit: Fit,
    predict: Callable[[Conditioned], held_out.Held],
    execution: Execution,
    labels: Any = None,
) -> xr.Dataset:
    fit.require_data("Holding out rows")
    if fit.y_varies:
        raise ValueError("y is a free variable, so there are no observations to hold out.")
    shape, student = (fit.draws.count, fit.k, fit.n), fit.first.scale_prior.size > 0
    require_memory(
        8.0 * (3 + 2 * student) * np.prod(shape, dtype=float),
        f"A prediction of {fit.n:,} rows for each of {shape[0]:,} draws",
        "Thin the draws: gp.posterior(idata.isel(draw=slice(None, None, 10))).",
    )
    means, scales = np.empty(shape), np.empty(shape)
    df = np.empty(shape) if student else np.full((shape[0], 1, 1), np.inf)
    densities = np.empty(shape if labels is None else (*shape[:2], len(labels)))
    for draw, held in enumerate(
        fit.each_draw(partial(_predict, predict), execution, 4 * fit.k * fit.n)
    ):
        means[draw], scales[draw], densities[draw] = (
            fit.first.y - held.error,
            held.scale,
            held.log_density,
        )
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


def leave_out(fit: Fit, groups: Any, execution: Execution) -> xr.Dataset:
    if fit.regression.link is not None and groups is None:
        return cavities.leave_one_out(fit, execution)
    fit.require_gaussian("Leaving out groups", "Leave out single rows, or refit without a group.")
    if groups is None or not fit.has_data:
        return _gather(fit, held_out.leave_one_out, execution)
    order = None
    if np.ndim(groups) == 0:
        column = fit.regression.encoding.columns[levels.position(fit, "groups", groups)]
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
    return _gather(fit, partial(held_out.leave_groups_out, group_of=codes), execution, labels)


def one_step(fit: Fit, dim: int | str, execution: Execution) -> xr.Dataset:
    fit.require_gaussian("One-step prediction", "Use pmgp.loo, or refit on the earlier rows.")
    times = fit.first.points.values[0][:, levels.position(fit, "dim", dim)]
    return _gather(fit, partial(held_out.one_step, times=times), execution)
