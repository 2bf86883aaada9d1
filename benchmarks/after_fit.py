"""Updates, backtests and centred bands on a long series, against the plain calls beside them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

import pmgp
from benchmarks.harness import Row, agree, best_times, cost, positive
from pmgp.cov import Term

_ROWS, _DAY = 100_000, 24


def _hourly(rows: int = _ROWS + 2 * _DAY) -> pd.DataFrame:
    rng, days = np.random.default_rng(0), np.arange(rows) / _DAY
    y = np.sin(days) + 0.6 * np.cos(2.3 * days) + 0.3 * rng.standard_normal(rows)
    return pd.DataFrame({"time": pd.date_range("2010-01-01", periods=rows, freq="h"), "y": y})


def _fixed(data: pd.DataFrame) -> pmgp.Posterior:
    gp = pmgp.ConjugateGP(cov_func=Term(pm.gp.cov.Matern32(1, ls=1.5), "time"), time_unit="D")
    return gp.condition(data, data["y"], 0.3)


def _drawn(data: pd.DataFrame, count: int = 100) -> pmgp.Posterior:
    """Return a posterior over draws that are about as close together as such data leave them."""
    with pm.Model():
        kernel = Term(pm.gp.cov.Matern32(1, ls=positive("ell", 1.5)), "time")
        gp = pmgp.ConjugateGP(cov_func=kernel, time_unit="D")
        gp.marginal_likelihood("y", data, data["y"], positive("sigma", 0.3))
    ell, sigma = np.random.default_rng(1).lognormal(0, 0.003, (2, count))
    return gp.posterior(xr.Dataset({"ell": ("draw", 1.5 * ell), "sigma": ("draw", 0.3 * sigma)}))


_KINDS = {"fixed hyperparameters": _fixed, "100 draws": _drawn}


def update() -> Iterator[Row]:
    data = _hourly()
    old, today, tomorrow = data[:_ROWS], data[_ROWS:-_DAY], data[-_DAY:]

    def both(post: pmgp.Posterior) -> xr.Dataset:
        newer = post.update(today, today["y"], progressbar=False)
        return newer.band(tomorrow, noise=True, progressbar=False)

    refit = _fixed(data[:-_DAY]).band(tomorrow, noise=True)
    agree(both(_fixed(old)).values(), refit.values(), 1e-10)
    for name, make in _KINDS.items():
        post = make(old)
        alone = partial(post.band, tomorrow, noise=True, progressbar=False)
        ours, base = best_times(partial(both, post), alone, rounds=3)
        work = f"Add a day to {_ROWS:,} hourly rows and forecast the next, {name}"
        yield cost(work, ours, "the forecast alone", base, 2)


def backtest() -> Iterator[Row]:
    data = _hourly(_ROWS)
    cutoffs = data["time"].iloc[-7 * _DAY - 1 :: -7 * _DAY][:20]
    first = pmgp.backtest(_fixed(data), cutoffs, "7D").forecasts[: 7 * _DAY]
    refit = _fixed(data[data["time"] <= cutoffs.min()]).predict(first, noise=True)
    agree((first["mean"], first["sd"]), refit.values(), 1e-10)
    for name, make in _KINDS.items():
        post = make(data)
        for horizon in ("1D", "7D"):
            ours, base = best_times(
                partial(pmgp.backtest, post, cutoffs, horizon, progressbar=False),
                partial(post.leave_one_out, progressbar=False),
                rounds=3,
            )
            work = f"Backtest of {horizon} from 20 cut-offs, {_ROWS:,} hourly rows, {name}"
            yield cost(work, ours, "leave_one_out", base, 5)


def centring() -> Iterator[Row]:
    data = _hourly(_ROWS)
    slow, fast = (Term(pm.gp.cov.Matern32(1, ls=ls), "time", str(ls)) for ls in (200, 1.5))
    post = pmgp.ConjugateGP(cov_func=slow + fast, time_unit="D").condition(data, data["y"], 0.3)
    grid = data[::500]

    def band(center: bool) -> xr.Dataset:
        # A posterior keeps the products that centring needs, so each call takes a new one.
        return post.update(data[:1], [0.0]).component(slow, center).band(grid)

    ours, base = best_times(partial(band, True), partial(band, False), rounds=3)
    yield cost(f"A trend's centred band, {_ROWS:,} rows", ours, "not centred", base)
