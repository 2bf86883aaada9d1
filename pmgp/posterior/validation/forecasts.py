"""Forecasts of the data from earlier rows, for each draw, and the draws' weights."""

from __future__ import annotations

import datetime
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pmgp.conditioning.conditioned import Conditioned
from pmgp.conditioning.forecasts import forecast
from pmgp.data.columns import Column
from pmgp.data.tables import numbers, read_table
from pmgp.data.times import parse_time_unit
from pmgp.graphs.evaluator import unknowns
from pmgp.posterior import results
from pmgp.posterior.execution import Execution
from pmgp.posterior.fit import Fit
from pmgp.posterior.posterior import Posterior
from pmgp.posterior.terms import levels, summands
from pmgp.posterior.validation.reweighting import Reweighted, relative_efficiency, reweighted
from pmgp.solvers.memory import require_memory

Array = np.ndarray


class FromCutoff(NamedTuple):
    """The forecasts from one cut-off. The arrays are (draws, k, rows), with NaN where y is."""

    cutoff: Any
    seen: int
    rows: Array
    means: Array
    scales: Array
    df: Array
    log_density: Array
    weights: Reweighted


class Forecasts(NamedTuple):
    time: str  # the coordinate that the cut-offs are in
    coordinates: dict[str, Any]
    y: Array  # (k, n)
    cutoffs: list[FromCutoff]
    at_a_point: bool  # whether random hyperparameters have one value, which cannot be reweighted


def _time_column(fit: Fit, dim: int | str | None) -> int:
    columns = fit.regression.encoding.columns
    if dim is None:
        timed = [place for place, each in enumerate(columns) if each.kind in ("dates", "durations")]
        free = set(range(len(columns))) - fit.structure.index_columns()
        if len(found := timed or free) == 1:
            return min(found)
        raise ValueError(
            f"X has the columns {[each.name for each in columns]}. Pass dim= for the time."
        )
    place = levels.position(fit, "dim", dim)
    if columns[place].kind == "labels":
        raise ValueError(f"dim={dim!r} holds labels. Pass the column that is time.")
    return place


def _cutoffs(column: Column, cutoffs: Any) -> tuple[Array, Any]:
    """Return the distinct cut-offs in order: as numbers, and as they are shown."""
    [given, *others] = read_table("cutoffs", cutoffs).columns
    if others:
        raise ValueError(f"cutoffs has {len(others) + 1} columns. Pass a list of times.")
    if column.kind != "numbers" and pd.api.types.infer_dtype(given) == "string":
        try:
            given = (pd.to_datetime if column.kind == "dates" else pd.to_timedelta)(given)
        except ValueError as error:
            raise ValueError(f"cutoffs must be {column.kind}: {error}") from None
        if column.zone and given.dt.tz is None:
            given = given.dt.tz_localize(column.zone)
    values, shown = column.encode("cutoffs", given)
    values, first = np.unique(values.astype(float), return_index=True)
    return values, shown[first]


def _length(column: Column, horizon: Any) -> float:
    if column.kind != "numbers" and isinstance(horizon, str | datetime.timedelta | np.timedelta64):
        try:
            return pd.Timedelta(parse_time_unit(horizon)) / column.unit
        except ValueError as error:
            raise ValueError(str(error).replace("time_unit", "horizon")) from None
    length = numbers("horizon", horizon)
    if length.ndim or not length > 0:
        raise ValueError(
            f"horizon is {horizon!r}. Pass how far ahead to forecast: one positive length, in the "
            f"units of {column.name!r}."
        )
    return float(length)


def _job(times: Array, windows: Array, targets: list[Array], fit: Conditioned, draw: int) -> Any:
    return forecast(fit, times, windows, targets)


def from_cutoffs(
    post: Posterior, cutoffs: Any, horizon: Any, dim: int | str | None, execution: Execution
) -> Forecasts:
    fit, view, origin = post._fit, post._quantity, post._fit.draws.origin
    fit.require_data("A backtest")
    fit.regression.observation.require_additive_noise(
        "A backtest", "Refit on the rows up to each cut-off."
    )
    whole = summands.whole(fit.regression)
    if view.summands != whole.summands or view.order or view.centred or view.settings[0][1]:
        raise ValueError("post is a part, a derivative or a group. Pass the whole posterior.")
    place = _time_column(fit, dim)
    if fit.y_varies or 0 in fit.varying:
        raise ValueError(
            "X or y differs from draw to draw, so no rows lie after a cut-off for sure."
        )
    column, times = fit.regression.encoding.columns[place], fit.first.points.values[0][:, place]
    (values, shown), y = _cutoffs(column, cutoffs), fit.first.y
    windows = np.column_stack([values, values + _length(column, horizon)])
    # A row at a cut-off or at the horizon stays there, however its time was rounded.
    windows += 4 * np.finfo(float).eps * np.abs(times).max()
    seen = ~np.isnan(y)
    if np.any(np.where(seen, times, np.inf).min(axis=1) > windows[0, 0]):
        raise ValueError(f"The cut-off {shown[0]} has no observation before it. Pass later ones.")
    observed = np.flatnonzero(seen.any(axis=0))
    order = observed[np.argsort(times[observed], kind="stable")]
    ends = np.searchsorted(times[order], windows, side="right")
    if not (total := int(np.diff(ends).sum())):
        raise ValueError(
            f"No observation lies within horizon={horizon!r} after any cut-off. Pass earlier "
            f"cut-offs or a longer horizon, in the units of {column.name!r}."
        )
    # After an update, the sampler's own draws are reweighted, and not the resampled ones.
    fit = Fit(fit.regression, origin.draws) if origin else fit
    count = fit.draws.count if fit.data.varying else 1
    require_memory(
        64.0 * count * fit.k * total,
        f"{total:,} forecasts for each of {count:,} draws",
        "Pass fewer cut-offs or a shorter horizon, or thin the draws.",
    )
    targets = [np.sort(order[start:stop]) for start, stop in ends]
    held, evidence = np.empty((4, count, fit.k, total)), np.empty((len(windows) + 1, count))
    job, tasks = partial(_job, times, windows, targets), [(draw,) for draw in range(count)]
    for draw, own in enumerate(fit.map(job, tasks, execution, 4 * fit.k * total + fit.n)):
        held[:, draw], evidence[:, draw] = own
    ratios = evidence[:-1] - (origin.log_evidence if origin else evidence[-1])
    r_eff = relative_efficiency(fit.draws) if count > 1 else 1.0
    pieces = np.split(held, np.cumsum([len(rows) for rows in targets])[:-1], axis=-1)
    found = []
    for i, (rows, (errors, scales, df, densities)) in enumerate(zip(targets, pieces, strict=True)):
        means, weights = y[:, rows] - errors, reweighted(ratios[i], r_eff)
        found.append(FromCutoff(shown[i], ends[i, 0], rows, means, scales, df, densities, weights))
    at_a_point = count == 1 and bool(unknowns(fit.regression.graphs))
    return Forecasts(column.coordinate, results.data_coordinates(fit), y, found, at_a_point)
