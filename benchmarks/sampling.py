"""What a user waits for: compiling, sampling and predicting."""

from __future__ import annotations

import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import arviz as az
import numpy as np
import pymc as pm
import xarray as xr

import pmgp
from benchmarks.harness import (
    Row,
    best_times,
    cost,
    duration,
    matern32,
    once,
    positive,
    regression,
    series,
    speed_up,
)

FIRST_DRAW = """
import time, pymc as pm, pmgp
from benchmarks.harness import matern32, positive, regression, series
data, start = series(200), time.perf_counter()
with regression({kind}, matern32, *data) if {kind} else pm.Model() as model:
    if not model.free_RVs:
        matern32(), positive("sigma", 0.3)
    pm.sample(1, tune=1, chains=1, progressbar=False, compute_convergence_checks=False)
print(time.perf_counter() - start)
"""


def sample(model: pm.Model, draws: int, seed: int = 1, **options: Any) -> xr.DataTree:
    with model:
        return pm.sample(
            draws, tune=draws, chains=2, cores=2, random_seed=seed, progressbar=False, **options
        )


def effective_rate(idata: xr.DataTree, names: list[str]) -> float:
    sizes = az.ess(idata.posterior.to_dataset()[names])
    return (
        min(each.min().item() for each in sizes.values()) / idata.posterior.attrs["sampling_time"]
    )


def peak_memory(work: str, limit: float) -> Row:
    """Return the peak of this whole process, imports included, against a limit in GB."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e9 / 1024
    )
    return Row(work, f"{peak:.2f} GB", f"the limit: {limit} GB", peak / limit, at_most=1)


def million_points() -> Iterator[Row]:
    def work(n: int) -> Any:
        t, y = series(n)
        gp, new = (
            pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern32(1, ls=1.0)),
            np.linspace(0, t[-1], 10_000),
        )
        return lambda: gp.condition(t, y, 0.3, progressbar=False).band(new, progressbar=False)

    large, small = best_times(work(1_000_000), work(100_000))
    yield cost(
        "Condition and a band at 10,000 points, n = 1,000,000",
        large,
        "pmgp, n = 100,000",
        small,
        12,
    )
    yield peak_memory("The same, peak memory", 1)


def band() -> Iterator[Row]:
    rng, (t, y), few = np.random.default_rng(0), series(2000), 20
    new = np.linspace(0, t[-1], 500)[:, None]
    centres = {"eta": 1.0, "ell": 1.0, "sigma": 0.3}
    draws = xr.Dataset(
        {k: (("chain", "draw"), v * rng.lognormal(0, 0.05, (1, 1000))) for k, v in centres.items()}
    )
    draws = draws.assign_coords(chain=[0], draw=np.arange(1000))
    gp = regression(pmgp.ConjugateGP, matern32, t, y).gp
    [ours] = best_times(lambda: gp.posterior(draws).band(new, progressbar=False), rounds=3)
    with regression(pm.gp.Marginal, matern32, t, y) as peer:
        peer.gp.conditional("f", new)

        def predict(count: int) -> Any:
            some = draws.isel(draw=slice(count))
            return pm.sample_posterior_predictive(
                some, var_names=["f"], progressbar=False, random_seed=1
            )

        predict(1)
        # The difference between two runs leaves out the compiling.
        (short, _), (long, sampled) = once(lambda: predict(few)), once(lambda: predict(3 * few))
    exact = gp.posterior(draws.isel(draw=slice(3 * few))).predict(new)
    z = (sampled.posterior_predictive["f"].values - exact["mean"].values) / exact["sd"].values
    np.testing.assert_allclose([z.mean(), z.std()], [0, 1], atol=0.05)
    theirs = (long - short) / (2 * few) * 1000
    yield speed_up(
        "Band at 500 points over 1,000 draws, n = 2,000",
        ours,
        "PyMC's conditional, scaled up",
        theirs,
        100,
    )


def first_draw() -> Iterator[Row]:
    times = {}
    for kind in ("pmgp.ConjugateGP", "pm.gp.Marginal", "None"):
        with tempfile.TemporaryDirectory() as cache:
            empty = os.environ | {
                "PYTENSOR_FLAGS": f"base_compiledir={cache}",
                "NUMBA_CACHE_DIR": cache,
            }
            command = [sys.executable, "-c", FIRST_DRAW.format(kind=kind)]
            runs = [
                subprocess.run(command, env=empty, capture_output=True, check=True)
                for _ in range(2)
            ]
            times[kind] = [float(run.stdout) for run in runs]
    for cache, ours, theirs, floor, limit in zip(
        ("empty", "warm"), *times.values(), (1, 0.5), strict=True
    ):
        work = f"Model to first draw, n = 200, {cache} cache"
        yield cost(work, ours, "`pm.gp.Marginal`", theirs, limit)
        yield cost("The same", ours, "the three priors with no GP", floor)


def against_hsgp() -> Iterator[Row]:
    t, names = series(2000)[0], ["eta", "ell", "sigma"]
    with pm.Model():
        truth = pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern32(1, ls=1.0))
        y = pm.draw(truth.marginal_likelihood("y", t, t, 0.3), random_seed=1, mode="FAST_COMPILE")
    model, new = regression(pmgp.ConjugateGP, matern32, t, y), np.linspace(0, 50, 100)
    idata = sample(model, 1000)
    post, ours = model.gp.posterior(idata), effective_rate(idata, names)
    for size in (200, 300, 450):
        with pm.Model() as peer:
            gp = pm.gp.HSGP(m=[size], c=1.2, cov_func=matern32(), parametrization="centered")
            pm.Normal("y", gp.prior("f", t[:, None]), positive("sigma", 0.3), observed=y)
            gp.conditional("new", new[:, None])
        fit = sample(peer, 1000, var_names=[*names, "new"])
        if (verdict := pmgp.compare_bands(post, fit.posterior["new"], new).verdict) == "agree":
            break
    theirs = effective_rate(fit, names)
    peer_text = f"`HSGP`, m = {size}, bands {verdict}: {theirs:.3g}"
    yield Row("Least bulk ESS a second, n = 2,000", f"{ours:,.0f}", peer_text, ours / theirs, 10)


def million_sampled() -> Iterator[Row]:
    seconds, idata = once(
        lambda: sample(regression(pmgp.ConjugateGP, matern32, *series(1_000_000)), 500)
    )
    np.testing.assert_allclose(idata.posterior["sigma"].mean(), 0.3, rtol=0.05)
    yield cost("NUTS, 2 × (500 + 500), n = 1,000,000", seconds, "the limit", 900, 1)
    yield peak_memory("The same, peak memory", 2)


def importing() -> Iterator[Row]:
    def load(name: str) -> Any:
        return lambda: subprocess.run([sys.executable, "-c", f"import {name}"], check=True)

    ours, base = best_times(load("pmgp"), load("pymc"), rounds=2)
    yield Row("Import", duration(ours), f"PyMC alone: {duration(base)}")
