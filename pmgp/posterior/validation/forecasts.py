"""Forecasts of the data from earlier rows, for each draw, and the draws' weights."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pmgp.binding.source import Draws
from pmgp.data.columns import Column
from pmgp.data.tables import read_table
from pmgp.graphs.evaluator import unknowns
from pmgp.likelihoods.observation_model import Predicted
from pmgp.posterior import results
from pmgp.posterior.execution import Execution
from pmgp.posterior.fit import Fit
from pmgp.posterior.posterior import Posterior
from pmgp.posterior.terms import group_labels, summands
from pmgp.posterior.validation.horizons import Horizon, read_horizon
from pmgp.posterior.validation.omitted import omitted_given_first
from pmgp.posterior.validation.reweighting import (
    Reweighted,
    relative_efficiency,
    reweighted,
    select_draws,
)
from pmgp.solvers.memory import require_memory

Array = np.ndarray


class FromCutoff(NamedTuple):
    """The forecasts from one cut-off."""

    cutoff: Any
    seen: int
    rows: Array
    steps: Array | None  # how many of a calendar horizon's months, say, each row lies ahead
    predicted: Predicted  # each field is (draws, k, rows), with NaN where y is
    weights: Reweighted


class Forecasts(NamedTuple):
    fit: Fit  # with the draws that the forecasts are for
    time: str  # the coordinate that the cut-offs are in
    coordinates: dict[str, Any]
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
    place = group_labels.position(fit, "dim", dim)
    if columns[place].kind == "labels":
        raise ValueError(f"dim={dim!r} holds labels. Pass the column that is time.")
    return place


def _cutoffs(column: Column, cutoffs: ArrayLike) -> tuple[Array, Any]:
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


def _thinned(draws: Draws, most: int) -> tuple[Draws, Array]:
    """Return at most this many draws, evenly spaced in each chain, and their numbers."""
    (chains, length), kept = draws.shape, max(most // len(draws.chains), 1)
    within = np.arange(min(kept, length)) * length // min(kept, length)
    picks = (length * np.arange(chains)[:, None] + within).ravel()
    return replace(select_draws(draws, picks), draws=draws.draws[within]), picks


def from_cutoffs(
    post: Posterior,
    cutoffs: ArrayLike,
    horizon: Horizon,
    dim: int | str | None,
    most_draws: int | None,
    execution: Execution,
) -> Forecasts:
    fit, view, origin = post._fit, post._quantity, post._fit.draws.origin
    fit.require_observations("A backtest")
    whole, observation = summands.whole(fit.regression), fit.regression.observation
    if view.summands != whole.summands or view.order or view.centred or view.settings[0][1]:
        raise ValueError("post is a part, a derivative or a group. Pass the whole posterior.")
    place = _time_column(fit, dim)
    if 0 in fit.varying:
        raise ValueError("X differs from draw to draw, so no rows lie after a cut-off for sure.")
    column, times = fit.regression.encoding.columns[place], fit.first.points.values[0][:, place]
    (values, shown), coordinates = _cutoffs(column, cutoffs), results.data_coordinates(fit)
    reach = read_horizon(column, horizon, values, shown, coordinates[column.coordinate])
    # A row at a cut-off or at the horizon stays there, however its time was rounded.
    rounding = 4 * np.finfo(float).eps * np.abs(times).max()
    windows, seen = np.column_stack([values, reach[:, -1]]) + rounding, ~np.isnan(fit.observed)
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
    if fit.accuracy is not None:
        fit.accuracy.require()
    # After an update, the sampler's own draws are reweighted, and not the resampled ones.
    draws = origin.draws if origin else fit.draws
    most = most_draws or observation.backtest_draws or draws.count
    draws, picks = _thinned(draws, most if fit.data.varying else 1)
    if fit.data.varying and (origin or draws.count < fit.draws.count):
        fit = Fit(fit.regression, draws)
    count = draws.count if fit.data.varying else 1
    require_memory(
        64.0 * count * fit.k * total,
        f"{total:,} forecasts for each of {count:,} draws",
        "Pass fewer cut-offs, a shorter horizon or fewer draws.",
    )
    targets, sizes = [np.sort(order[start:stop]) for start, stop in ends], np.diff(ends)[:, 0]
    omitted = omitted_given_first(fit, np.concatenate(targets), order, ends[:, 0].repeat(sizes))
    job = observation.forecast(fit.regression, draws, omitted, times, windows, targets)
    held, evidence = np.empty((4, count, fit.k, total)), np.empty((len(windows) + 1, count))
    tasks, entries = [(draw,) for draw in range(count)], 4 * fit.k * total + fit.n
    for draw, own in enumerate(fit.map(job, tasks, execution, entries, about_f=False)):
        held[:, draw], evidence[:, draw] = own
    ratios = evidence[:-1] - (origin.log_evidence[picks] if origin else evidence[-1])
    r_eff = relative_efficiency(draws) if count > 1 else 1.0
    steps = [
        np.searchsorted(x + rounding, times[rows]) + 1
        for x, rows in zip(reach, targets, strict=True)
    ]
    # Months differ in length, so a series with one time in each is scored by the month.
    by_step = reach.shape[1] > 1 and all(
        len(np.unique(x)) == len(np.unique(times[rows]))
        for x, rows in zip(steps, targets, strict=True)
    )
    found = [
        FromCutoff(
            shown[i],
            ends[i, 0],
            targets[i],
            steps[i] if by_step else None,
            Predicted(*piece),
            reweighted(ratios[i], r_eff),
        )
        for i, piece in enumerate(np.split(held, np.cumsum(sizes)[:-1], axis=-1))
    ]
    at_a_point = count == 1 and bool(unknowns(fit.regression.graphs))
    return Forecasts(fit, column.coordinate, coordinates, found, at_a_point)
