"""`solver=pmgp.Vecchia()` with Gaussian noise: beside GPBoost, and on satellite data.

The satellite benchmarks read the file that PMGP_SATELLITE names. docs/maps.md gives its source.
"""

import os
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
from scipy import stats

import pmgp
from benchmarks.harness import (
    Row,
    best_times,
    cost,
    duration,
    gradient_call,
    limited,
    once,
    positive,
)
from benchmarks.sampling import peak_memory

C = pm.gp.cov


def scattered(n: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(n)
    X = rng.random((n, 2))
    return X, np.sin(9 * X[:, 0]) * np.cos(7 * X[:, 1]) + 0.3 * rng.standard_normal(n)


def field(X: np.ndarray, y: np.ndarray) -> pm.Model:
    with pm.Model() as model:
        kernel = positive("variance", 1.0) * C.Matern32(2, ls=positive("ell", 0.1))
        model.gp = pmgp.ConjugateGP(cov_func=kernel, solver=pmgp.Vecchia(neighbors=30))
        model.gp.marginal_likelihood("y", X, y, positive("sigma", 0.3))
    return model


def against_gpboost() -> Iterator[Row]:
    import gpboost

    def first_value(X: np.ndarray, y: np.ndarray) -> float:
        model = field(X, y)
        return model.gp.posterior(model.initial_point(), progressbar=False).log_evidence()

    def peer_for(X: np.ndarray, approximation: str) -> Any:
        options = {"cov_function": "matern", "cov_fct_shape": 1.5, "num_parallel_threads": 1}
        return gpboost.GPModel(gp_coords=X, gp_approx=approximation, num_neighbors=30, **options)

    # With this much noise pmgp approximates f. GPBoost's form on f takes many minutes on all the
    # rows, so it checks the value on fewer, and its quicker, rougher form on y is the one timed.
    X, y = scattered(5000)
    on_f = peer_for(X, "vecchia_latent")
    expected = -on_f.neg_log_likelihood(np.array([1.0, 0.1]), y, aux_pars=np.array([0.09]))
    # GPBoost orders the rows at random, so the two approximations are close but not the same.
    np.testing.assert_allclose(first_value(X, y), expected, rtol=0, atol=2e-3 * len(y))
    X, y = scattered(100_000)
    set_up, _ = once(lambda: first_value(X, y))
    their_set_up, peer = once(lambda: peer_for(X, "vecchia"))

    def their_value() -> float:
        return -peer.neg_log_likelihood(np.array([0.09, 1.0, 0.1]), y)

    call = gradient_call(field(X, y))
    *times, theirs = best_times(
        *(lambda by=by: call(by) for by in (-0.5, 0, 0.5)), their_value, rounds=2
    )
    work = "Value and gradient, `Vecchia`, 100,000 rows, 30 neighbours"
    yield cost(work, max(times), "GPBoost, the value alone", theirs, 0.25)
    yield cost("The same, from data to a first value", set_up, "GPBoost's set-up", their_set_up, 1)


def vecchia_million() -> Iterator[Row]:
    def first_gradient(n: int) -> Callable[..., Any]:
        (call := gradient_call(field(*scattered(n))))()
        return call

    first_gradient(30_000)
    (small_set_up, small), (set_up, large) = (
        once(lambda n=n: first_gradient(n)) for n in (100_000, 1_000_000)
    )
    slow, fast = best_times(large, small, rounds=3)
    yield cost("Value and gradient, `Vecchia`, 1,000,000 rows", slow, "100,000 rows", fast, 12)
    yield cost("The same, from data to a first gradient", set_up, "100,000 rows", small_set_up, 12)
    yield peak_memory("The same, peak memory", 2)


class Cells(NamedTuple):
    X: pd.DataFrame
    y: np.ndarray


def satellite_cells() -> tuple[Cells, Cells]:
    """Return the training and the test cells, less the training cells' least-squares plane."""
    held = np.load(os.environ["PMGP_SATELLITE"])
    (lon, lat), y, train = np.meshgrid(held["lon"], held["lat"]), held["celsius"], held["train"]
    plane = np.stack([np.ones_like(lon), lon, lat], axis=-1)
    y = y - plane @ np.linalg.lstsq(plane[train], y[train])[0]
    masks = train, ~train & ~np.isnan(y)
    train, test = (Cells(pd.DataFrame({"lon": lon[x], "lat": lat[x]}), y[x]) for x in masks)
    return train, test


def _needs_the_data(benchmark: Callable[[], Iterator[Row]]) -> Callable[[], Iterator[Row]]:
    skipped = Row(benchmark.__name__, "skipped: set PMGP_SATELLITE")
    return benchmark if "PMGP_SATELLITE" in os.environ else lambda: iter([skipped])


def scores(post: pmgp.Posterior, test: Cells) -> tuple[float, float, float]:
    """Return the RMSE, the CRPS and the share of cells that 95% intervals hold."""
    found = post.predict(test.X, noise=True, progressbar=False)
    errors, sd = test.y - found["mean"].values, found["sd"].values
    z = errors / sd
    crps = sd * (z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - np.pi**-0.5)
    return np.sqrt(np.mean(errors**2)), crps.mean(), np.mean(np.abs(z) < stats.norm.ppf(0.975))


@_needs_the_data
def satellite_fixed() -> Iterator[Row]:
    def work() -> tuple[float, float, float]:
        train, test = satellite_cells()
        gp = pmgp.ConjugateGP(cov_func=22 * C.Matern12(2, ls=0.43), solver=pmgp.Vecchia())
        return scores(gp.condition(*train, sigma=0.1, progressbar=False), test)

    seconds, (rmse, crps, held) = once(work)
    yield limited("Satellite, fixed hyperparameters: read, set up and predict", seconds, 60, " s")
    yield limited("The same: RMSE", rmse, 1.66)
    yield Row("The same: CRPS", f"{crps:.3f}")
    yield Row("The same: coverage", f"{held:.1%}", "95%", held / 0.95, 0.92 / 0.95)
    yield Row("The same", f"{held:.1%}", "95%", held / 0.95, at_most=0.97 / 0.95)


# Each is a sum of these kernels, with a lengthscale for each column that starts here.
CANDIDATES = {
    "`Matern12`": [(C.Matern12, 0.1)],
    "`Matern32`": [(C.Matern32, 0.1)],
    "`Matern32` + `Matern12`": [(C.Matern32, 0.03), (C.Matern12, 0.5)],
}


def temperature(parts: list[tuple[type, float]], cells: Cells) -> pm.Model:
    with pm.Model() as model:
        terms = [
            pm.LogNormal(f"eta{i}", 0.5, 1) ** 2
            * kind(2, ls=pm.LogNormal(f"ell{i}", np.log(start), 1, shape=2))
            for i, (kind, start) in enumerate(parts)
        ]
        model.gp = pmgp.ConjugateGP(cov_func=sum(terms[1:], terms[0]), solver=pmgp.Vecchia())
        model.gp.marginal_likelihood("y", *cells, sigma=pm.LogNormal("sigma", -1.5, 1))
    return model


@_needs_the_data
def satellite_map() -> Iterator[Row]:
    """The model is chosen by its evidence on the training cells. Only that one sees the others."""
    (train, test), fitted = satellite_cells(), []

    def fit(parts: list[tuple[type, float]]) -> pmgp.Posterior:
        with temperature(parts, train) as model:
            return model.gp.posterior(pm.find_MAP(progressbar=False), progressbar=False)

    for name, parts in CANDIDATES.items():
        seconds, post = once(lambda parts=parts: fit(parts))
        fitted.append((post.log_evidence(), name, post))
        work = f"Satellite, MAP of {name} (log evidence {fitted[-1][0]:,.0f})"
        yield limited(work, seconds, 120, " s")
    _, name, post = max(fitted, key=lambda each: each[0])
    rmse, crps, held = scores(post, test)
    yield Row(f"{name} on the test cells", f"RMSE {rmse:.3f}, CRPS {crps:.3f}, coverage {held:.1%}")


@_needs_the_data
def satellite_sampled() -> Iterator[Row]:
    train, _ = satellite_cells()
    rows = np.random.default_rng(0).choice(len(train.y), 20_000, replace=False)
    *_, parts = CANDIDATES.values()

    def sample() -> Any:
        with temperature(parts, Cells(train.X.iloc[rows], train.y[rows])):
            options = {"nuts": {"adaptation": "low_rank"}, "random_seed": 1, "progressbar": False}
            return pm.sample(300, tune=200, chains=2, cores=2, **options)

    seconds, idata = once(sample)
    worst = max(float(each.max()) for each in az.rhat(idata).data_vars.values())
    work = "Satellite, 20,000 cells, NUTS, 2 × (200 + 300) draws"
    work += f", {time.process_time():.0f} s of CPU"
    yield Row(work, duration(seconds), "the limit: 600 s", seconds / 600, at_most=1)
    yield limited("The same: largest R-hat", worst, 1.05)
