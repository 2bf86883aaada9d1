"""Forecasts from past cut-offs, and their scores by horizon."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from pmgp.diagnostics.backtests import Backtest
from pmgp.diagnostics.report import input_names, percent
from pmgp.plots import _axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_backtest(
    result: Backtest,
    ax: _axes.AxesLike = None,
    *,
    where: Mapping[str, Any] | None = None,
    bins: int | None = None,
) -> Any:
    """Draw the forecasts over the data, then the errors and the coverage by horizon.

    It returns the three axes. Forecasts from a flagged cut-off have another colour.

    Parameters
    ----------
    result
        The result of `backtest`.
    ax
        Three axes to draw in.
    where
        The rows for the first panel, if the data hold several series: `{"site": "north"}`, or
        `{"replicate": 0}`. The scores are always for all of them.
    bins
        As in `Backtest.by_horizon`.

    Examples
    --------
    >>> forecast_ax, error_ax, coverage_ax = pmgp.plot_backtest(pmgp.backtest(post, [0, 1], 2))
    """
    import matplotlib.pyplot as plt
    from matplotlib.ticker import PercentFormatter

    if not isinstance(result, Backtest):
        raise TypeError("result must be the result of pmgp.backtest(post, cutoffs, horizon).")
    scores, (table, data) = result.by_horizon(bins), _chosen(result, dict(where or {}))
    if ax is None:
        size = plt.rcParams["figure.figsize"][0], 5.4
        ax = [*plt.subplot_mosaic("aa;bc", figsize=size, layout="constrained")[1].values()]
    axes = forecasts, errors, coverage = _axes.panels(ax, 3)
    _forecasts(forecasts, result, table, data)
    horizons, label = scores.index.to_numpy(), f"horizon ({_axes.plain(result.time)})"
    if horizons.dtype.kind == "m":
        unit = "days" if horizons.max() > np.timedelta64(2, "D") else "hours"
        horizons, label = horizons / pd.Timedelta(1, unit), f"{unit} ahead"
    errors.plot(horizons, scores["rmse"], ".-", color="C0", label="root mean square error")
    errors.plot(horizons, scores["crps"], ".-", color="C2", label="CRPS")
    errors.set(xlabel=label, ylabel="error", ylim=(0, 1.35 * scores["rmse"].max() or None))
    errors.legend(fontsize="small", loc="upper left")
    coverage.plot(horizons, scores["coverage"], ".-", color="C0", label="observed")
    coverage.axhline(result.prob, color=_axes.ink(), lw=0.8, ls="--", label="promised")
    coverage.set(xlabel=label, ylabel="data inside the interval", ylim=(0, 1.03))
    coverage.yaxis.set_major_formatter(PercentFormatter(1))
    coverage.legend(fontsize="small", loc="lower left")
    return axes


def _chosen(result: Backtest, where: dict[str, Any]) -> tuple[pd.DataFrame, xr.DataArray]:
    table, data = result.forecasts, result.data
    if "replicate" in data.dims:
        data = data.isel(replicate=(replicate := where.pop("replicate", 0)))
        table = table[table["replicate"] == replicate] if "replicate" in table else table
    kept = np.ones(data.sizes["point"], bool)
    for name, value in where.items():
        if name not in input_names(data):
            raise ValueError(
                f"where has {name!r}, but the inputs are {input_names(data)}. Pass one."
            )
        kept &= data[name].to_numpy() == value
    if (table := table[kept[table["row"]]]).empty:
        raise ValueError(f"No forecast has {where}. Check the spelling.")
    return table.assign(at=_axes.positions(data, result.time)[table["row"]]), data.isel(point=kept)


def _forecasts(panel: Axes, result: Backtest, table: pd.DataFrame, data: xr.DataArray) -> None:
    interval = f"{percent(result.prob)} forecast interval"
    for _, own in table.groupby("cutoff"):
        reliable, at = own["reliable"].iloc[0], own["at"].to_numpy()
        color, label = ("C0", "forecast") if reliable else ("C3", "forecast that needs a refit")
        # Several series, or one row, have nothing to join up.
        if own["at"].is_unique and len(own) > 1:
            panel.plot(at, own["mean"], color=color, label=label, zorder=3)
            options: dict[str, Any] = {"color": color, "alpha": 0.25, "lw": 0, "label": interval}
            panel.fill_between(at, own["lower"], own["upper"], **options)
        else:
            panel.plot(at, own["mean"], "_", color=color, label=label, zorder=3)
            panel.vlines(at, own["lower"], own["upper"], color, alpha=0.3, label=interval)
    times, first = _axes.positions(data, result.time), table["at"].to_numpy().min()
    recent = times >= first - (table["at"].to_numpy().max() - first) / 4
    size = float(np.clip(3000 / recent.sum(), 1.5, 12))
    panel.scatter(
        times[recent], data[recent], size, color=_axes.ink(), alpha=0.6, lw=0, label="data"
    )
    entries = {
        label: handle for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)
    }
    panel.legend(entries.values(), entries, fontsize="small", ncols=2)
    panel.set_ylabel("y")
    _axes.label_axis(panel.xaxis, data, result.time)
