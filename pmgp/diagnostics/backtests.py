"""Forecasts from past cut-offs, scored against what came next."""

from __future__ import annotations

from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from pmgp.diagnostics.report import Report, percent
from pmgp.errors import warn
from pmgp.posterior import Posterior, access
from pmgp.posterior.execution import Execution
from pmgp.posterior.results import check_count, check_prob
from pmgp.posterior.validation.forecasts import Forecasts, from_cutoffs
from pmgp.posterior.validation.horizons import Horizon
from pmgp.posterior.validation.scores import scored

# An input with one of these names gets a prefix.
_OWN_NAMES = (
    "cutoff",
    "horizon",
    "step",
    "row",
    "error",
    "crps",
    "log_density",
    "covered",
    "reliable",
)
# Too many distinct horizons to list are put in bins.
_MOST_HORIZONS, _BINS = 60, 10


@dataclass(frozen=True, repr=False, eq=False)
class Backtest(Report):
    """The result of `backtest`.

    Attributes
    ----------
    forecasts : DataFrame
        A row for each cut-off and later observation: `cutoff`, `horizon`, the inputs, its `row` in
        the data, `y`, the forecast's `mean`, `sd`, `lower` and `upper`, the `error` (y − mean),
        `crps`, `log_density`, whether the interval `covered` y, and the cut-off's `reliable`.
        If a calendar horizon holds one time in each month or period, `step` counts those.
    cutoffs : DataFrame
        For each cut-off: the rows `seen` and `forecast`, the weights' `pareto_k`, how many
        `effective_draws` they leave, and whether they are `reliable`.
    data : DataArray
        The observations.
    time : str
        The input that the cut-offs are in.
    prob : float
        The probability between `lower` and `upper`.

    Examples
    --------
    >>> pmgp.backtest(post, cutoffs=[0, 1], horizon=2).forecasts["error"].round(2).tolist()
    [-0.96, 0.51]
    """

    forecasts: pd.DataFrame
    cutoffs: pd.DataFrame
    data: xr.DataArray
    time: str
    prob: float

    def by_horizon(self, bins: int | None = None, reliable_only: bool = False) -> pd.DataFrame:
        """Return the `count`, `bias`, `mae`, `rmse`, `crps`, `log_score` and `coverage` by horizon.

        Parameters
        ----------
        bins
            Pool the horizons into this many bins of equal width, each under its mean horizon. By
            default that is done, with 10, only if there are over 60 distinct horizons.
        reliable_only
            Leave out the cut-offs that are flagged.

        Examples
        --------
        >>> pmgp.backtest(post, cutoffs=[0, 1], horizon=2).by_horizon()["mae"].round(2).to_dict()
        {1.0: 0.96, 1.5: 0.51}
        """
        table = self.forecasts[self.forecasts["reliable"]] if reliable_only else self.forecasts
        if table.empty:
            raise ValueError("No cut-off is reliable. Pass later ones, or reliable_only=False.")
        # Equal horizons differ by the rounding of the times that they come from.
        ahead = table["step" if "step" in table else "horizon"]
        shares = (ahead / ahead.max()).round(7)
        if bins is not None or shares.nunique() > _MOST_HORIZONS:
            shares = np.ceil(
                (shares * check_count("bins", _BINS if bins is None else bins)).round(5)
            )
        groups = table.assign(size=table["error"].abs(), square=table["error"] ** 2).groupby(shares)
        scores = groups.agg(
            horizon=("horizon", "mean"),
            count=("error", "size"),
            bias=("error", "mean"),
            mae=("size", "mean"),
            rmse=("square", "mean"),
            crps=("crps", "mean"),
            log_score=("log_density", "mean"),
            coverage=("covered", "mean"),
        )
        if scores["horizon"].dtype.kind == "f":
            scores["horizon"] = [float(f"{each:.8g}") for each in scores["horizon"]]
        return scores.assign(rmse=np.sqrt(scores["rmse"])).set_index("horizon")

    def _lines(self) -> tuple[str, list[tuple[str, str]]]:
        scores, flagged = self.by_horizon(bins=1).iloc[0], int((~self.cutoffs["reliable"]).sum())
        return f"{len(self.forecasts):,} forecasts from {len(self.cutoffs):,} cut-offs", [
            ("Root mean square error", f"{scores['rmse']:.4g}"),
            ("Mean error, y − forecast", f"{scores['bias']:.4g}"),
            ("CRPS", f"{scores['crps']:.4g}"),
            ("Mean log score", f"{scores['log_score']:.4g}"),
            (f"Inside the {percent(self.prob)} interval", f"{scores['coverage']:.1%}"),
            ("Cut-offs that need a refit", str(flagged)),
        ]


def backtest(
    post: Posterior,
    cutoffs: ArrayLike,
    horizon: Horizon,
    *,
    dim: int | str | None = None,
    prob: float = 0.95,
    draws: int | None = None,
    progressbar: bool = True,
    executor: Executor | None = None,
) -> Backtest:
    """Forecast the observations after each cut-off from those up to it, and score the forecasts.

    It is exact for fixed hyperparameters. Over draws, Pareto-smoothed weights take the rows after a
    cut-off out of the hyperparameters too, and a warning names the cut-offs where they cannot. Any
    other columns of `X` are taken as known in advance.

    Parameters
    ----------
    post
        The posterior, fitted to all the data.
    cutoffs
        Numbers or dates. A row at a cut-off is before it.
    horizon
        How far past each cut-off to forecast: a number in the column's units, or for dates a
        duration such as "28D", or a calendar offset such as "3 months" or any of pandas'.
    dim
        The column of `X` that is time. By default it is the one with dates, or the only one.
    prob
        The probability of the intervals.
    draws
        The most draws to use, evenly spaced. By default it is all under Gaussian noise, and 250
        under a `likelihood`, where each is fitted again at each cut-off.

    Examples
    --------
    >>> pmgp.backtest(post, cutoffs=[0, 1], horizon=2)
    2 forecasts from 2 cut-offs
      Root mean square error      0.7719
    ...
    """
    access.check_posterior(post)
    check_prob(prob)
    most = None if draws is None else check_count("draws", draws)
    found = from_cutoffs(post, cutoffs, horizon, dim, most, Execution(progressbar, executor))
    table = pd.DataFrame(
        {
            "seen": [each.seen for each in found.cutoffs],
            "forecast": [len(each.rows) for each in found.cutoffs],
            "pareto_k": [each.weights.pareto_k for each in found.cutoffs],
            "effective_draws": [each.weights.effective for each in found.cutoffs],
            "reliable": [each.weights.reliable and not found.at_a_point for each in found.cutoffs],
        },
        pd.Index([each.cutoff for each in found.cutoffs], name="cutoff"),
    )
    if len(found.cutoffs[0].predicted.mean) == 1:
        table[["pareto_k", "effective_draws"]] = np.nan
    _warn(table, found.at_a_point)
    return Backtest(_forecasts(found, table, prob), table, post.data, found.time, float(prob))


def _warn(cutoffs: pd.DataFrame, at_a_point: bool) -> None:
    if at_a_point:
        warn(
            "The hyperparameters are at one point, which cannot be reweighted. If it was fitted to "
            "these data, it has seen the rows after each cut-off. Use the draws from pm.sample."
        )
    elif len(failed := cutoffs.index[~cutoffs["reliable"]]):
        warn(
            f"At {len(failed):,} of {len(cutoffs):,} cut-offs, the latest of them {failed[-1]}, "
            "reweighting cannot take the later rows out of the hyperparameters, so those scores "
            "may flatter. See .cutoffs. Pass later cut-offs, take more draws, or refit there."
        )


def _forecasts(found: Forecasts, cutoffs: pd.DataFrame, prob: float) -> pd.DataFrame:
    pieces: list[dict[str, Any]] = list(scored(found, prob))
    columns = {
        name: np.concatenate([np.broadcast_to(each[name], len(each["row"])) for each in pieces])
        for name in pieces[0]
    }
    numbers, rows = columns.pop("number"), columns["row"]
    if found.fit.k == 1:
        del columns["replicate"]
    cutoff, times = cutoffs.index[numbers], found.coordinates[found.time][rows]
    inputs = {f"x_{k}" if k in _OWN_NAMES else k: v[rows] for k, v in found.coordinates.items()}
    table = pd.DataFrame({"cutoff": cutoff, "horizon": times - cutoff, **inputs, **columns})
    table["reliable"] = cutoffs["reliable"].to_numpy()[numbers]
    return table.sort_values(["cutoff", "horizon"], kind="stable", ignore_index=True)
