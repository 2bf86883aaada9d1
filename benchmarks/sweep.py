"""Every public call on a posterior, for each class, on a table that nothing was tuned for.

The rows are shuffled, with tied dates, text labels, a covariate and some missing values of y.
`python -m benchmarks.sweep 2000 200` runs one number of rows and of draws, and any names of calls
after those run alone.
"""

from __future__ import annotations

import pickle
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

import pmgp
from benchmarks.harness import Row, duration, positive
from pmgp.cov import ByGroup, Features, Term

_START, _DAYS = pd.Timestamp("2020-01-01"), 1000


def _table(n: int, seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    days, price, shop = (
        rng.integers(24 * _DAYS, size=n) / 24,
        rng.normal(size=n),
        rng.integers(8, size=n),
    )
    f = 1 + np.sin(days / 60) / 2 - price / 5 + np.cos(shop) / 4
    columns = {"date": _START + pd.to_timedelta(days, "D"), "price": price}
    columns |= {"shop": np.array(list("abcdefgh"))[shop], "y": rng.poisson(np.exp(f))}
    return pd.DataFrame(columns)


def _gp(kind: type, data: pd.DataFrame) -> Any:
    with pm.Model():
        trend = positive("eta", 0.5) ** 2 * Term(
            pm.gp.cov.Matern32(1, positive("ell", 150)), "date"
        )
        shops = positive("tau", 0.2) ** 2 * ByGroup(pm.gp.cov.Constant(1.0), "shop")
        price = Features(1, None, 1.0, active_dims=["price"])
        gp = kind(mean_func=pm.gp.mean.Constant(1.0), cov_func=trend + shops + price, time_unit="D")
        if kind is pmgp.ConjugateGP:
            gp.marginal_likelihood("y", data, data["y"], positive("sigma", 1.8))
        else:
            gp.observe("y", data, data["y"], lambda f: pm.Poisson.dist(pm.math.exp(f)))
    return gp


def _calls(gp: Any, trace: xr.Dataset) -> dict[str, Callable[[], Any]]:
    post, new, late = gp.posterior(trace), _table(200, 1), _table(3, 2)
    week, end = pd.Timedelta("7D"), _START + pd.Timedelta(days=_DAYS)
    limits = {"lower": new["date"][:12], "upper": new["date"][:12] + 4 * week}
    trend, seen = post.component("date"), int(post.data.count())
    return {
        "posterior": lambda: gp.posterior(trace),
        "repr and explain": lambda: (repr(post), post.explain()),
        "data": lambda: post.data,
        "predict": lambda: post.predict(new),
        "predict, transformed": lambda: post.predict(new, transform=np.exp),
        "band": lambda: post.band(new),
        "band of new data": lambda: post.band(new, noise=True),
        "simultaneous band": lambda: post.band(new, simultaneous=True),
        "covariance": lambda: post.covariance(new),
        "draw": lambda: post.draw(new),
        "draw_components": lambda: post.draw_components(post.terms, new),
        "centred band": lambda: post.component("date", center=True).band(new),
        "derivative": lambda: trend.derivative().band(new),
        "difference": lambda: post.difference("a", "b").band(new),
        "integral": lambda: trend.integral(**limits),
        "draw_integral": lambda: trend.draw_integral(**limits),
        "total": lambda: post.total(new, by="shop"),
        "total, transformed": lambda: post.total(new, transform=np.exp, by="shop"),
        "as_tensor": lambda: trend.as_tensor(pt.dvector()),
        "coefficients": lambda: post.coefficients("shop"),
        "draw_coefficients": lambda: post.draw_coefficients({"slope": "price"}),
        "summary": post.summary,
        "plot_effects": lambda: pmgp.plot_effects(post),
        "log_evidence": post.log_evidence,
        "loo": lambda: pmgp.loo(post),
        "loo_residuals": lambda: pmgp.loo_residuals(post),
        "loo by group": lambda: pmgp.loo(post, groups="shop"),
        "one_step_scores": lambda: pmgp.one_step_scores(post, "date", min_observations=seen - 20),
        "backtest": lambda: pmgp.backtest(post, [end - 2 * week, end - week], week),
        "update": lambda: post.update(late, late["y"]),
        "compare_fixed": lambda: pmgp.compare_fixed(post, new),
        "save and load": lambda: pickle.loads(pickle.dumps(post)),
    }


def _seconds(call: Callable[[], Any]) -> str:
    start = time.process_time()
    try:
        call()
    except (ValueError, pmgp.RefitNeededError):
        return "refused"
    return duration(time.process_time() - start)


def at_size(n: int, count: int, names: Sequence[str] = ()) -> Iterator[Row]:
    data, rng = _table(n, 0), np.random.default_rng(0)
    data["y"] = data["y"].where(rng.random(n) > 0.02)
    centres = {"eta": 0.5, "ell": 150, "tau": 0.2, "sigma": 1.8}
    spreads = {"sigma": n**-0.5}
    draws = {
        k: rng.lognormal(np.log(v), spreads.get(k, 0.2), (2, count // 2))
        for k, v in centres.items()
    }
    trace = xr.Dataset({name: (("chain", "draw"), each) for name, each in draws.items()})
    laplace = _gp(pmgp.LaplaceGP, data)
    f = laplace.posterior(trace).draw(data, random_seed=1, progressbar=False).to_numpy()
    every = [
        _calls(_gp(pmgp.ConjugateGP, data), trace),
        _calls(laplace, trace),
        _calls(_gp(pmgp.LatentGP, data), trace.assign(y_f=(("chain", "draw", "row"), f))),
    ]
    for name in names or every[0]:
        work = f"`{name}`, {n:,} rows, {count:,} draws: conjugate, Laplace, latent"
        yield Row(work, ", ".join(_seconds(each[name]) for each in every))


def sweep() -> Iterator[Row]:
    for n in (100, 2000, 20_000):
        yield from at_size(n, 4000)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for row in at_size(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]):
        print(row, flush=True)
