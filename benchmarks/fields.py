"""`Vecchia` under likelihoods and on sums: beside the exact solver and GPBoost, and on real data.

PMGP_DATA names a folder with `pcod.csv`, `pcod_grid.csv` and `ny_ozone.csv`. docs/maps.md has their
sources.
"""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
import pymc as pm
from scipy import special

import pmgp
from benchmarks.harness import (
    Row,
    best_times,
    cost,
    gradient_call,
    limited,
    once,
    positive,
    speed_up,
)
from benchmarks.sampling import peak_memory
from pmgp.cov import ByGroup, Term

C, QUIET = pm.gp.cov, {"progressbar": False}
GPBOOST = {"cov_function": "matern", "cov_fct_shape": 1.5, "num_parallel_threads": 1}


def poisson(f: Any) -> Any:
    return pm.Poisson.dist(pm.math.exp(f))


def bernoulli(f: Any) -> Any:
    return pm.Bernoulli.dist(logit_p=f)


def waves(X: np.ndarray, ls: float, rng: np.random.Generator, count: int = 300) -> np.ndarray:
    """Return about a draw of a Matérn-3/2 field."""
    frequencies = rng.standard_normal((count, 2)) / np.sqrt(rng.chisquare(3, (count, 1)) / 3) / ls
    return sum(np.cos(X @ each + rng.uniform(0, 2 * np.pi)) for each in frequencies) / np.sqrt(
        count / 2
    )


def field_error() -> Iterator[Row]:
    """2,500 rows in the unit square, and 500 new points."""
    rng = np.random.default_rng(0)
    X, new = rng.random((2500, 2)), rng.random((500, 2))
    one = {"field": Term(C.Matern32(2, 0.15), name="field")}
    two = {
        "smooth": Term(C.Matern52(2, 0.3), name="smooth"),
        "rough": 0.5 * Term(C.Matern12(2, 0.05), name="rough"),
    }
    kinds = {
        "Binary": lambda gp, f: gp(
            pmgp.LaplaceGP, rng.random(len(f)) < special.expit(f), bernoulli
        ),
        "Counts near 0.3": lambda gp, f: gp(
            pmgp.LaplaceGP, rng.poisson(0.2 * np.exp(f)), lambda f: poisson(f - 1.6)
        ),
        "Counts near 80": lambda gp, f: gp(
            pmgp.LaplaceGP, rng.poisson(55 * np.exp(f)), lambda f: poisson(f + 4)
        ),
        "Noise of sd 1": lambda gp, f: gp(pmgp.ConjugateGP, rng.normal(f), 1.0),
    }
    for parts in (one, two):
        kernel = C.Add(list(parts.values()))
        prior = pmgp.ConjugateGP(cov_func=kernel).prior_process(X=X)
        f = prior.draw(X, 1, random_seed=1, **QUIET).values.ravel()

        def both(kind: type, y: Any, law: Any, kernel: Any = kernel) -> list[pmgp.Posterior]:
            gps = (kind(cov_func=kernel, solver=each) for each in (pmgp.Vecchia(), "dense"))
            return [gp.condition(X, y, law, **QUIET) for gp in gps]

        for name, fit in kinds.items():
            posts, errors = fit(both, f), []
            for part in [None, *(parts if len(parts) > 1 else ())]:
                views = [each if part is None else each.component(part) for each in posts]
                errors.append(_errors(*(each.predict(new, **QUIET) for each in views)))
                errors.append(_errors(*(each.total(new, **QUIET) for each in views)))
            (mean, sd), (total, spread) = (np.max(errors[i::2], axis=0) for i in range(2))
            count = repr(posts[0]).split("approximate, ")[1].split()[0]
            work = f"{name}, {' + '.join(parts)}, {count} neighbours"
            found = f"means {mean:.3f} sd, sds {sd:.1%}; totals {total:.3f} sd, {spread:.1%}"
            worst = max(mean / 0.05, total / 0.05, sd / 0.03, spread / 0.03)
            yield Row(work, found, "0.05 sd and 3%", worst, at_most=1)


def _errors(ours: Any, exact: Any) -> list[float]:
    gaps = (ours["mean"] - exact["mean"]) / exact["sd"], ours["sd"] / exact["sd"] - 1
    return [float(np.sqrt((each**2).mean())) for each in gaps]


def counts(n: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(n)
    X = rng.random((n, 2))
    return X, rng.poisson(np.exp(waves(X, 0.1, rng)))


def laplace(
    X: np.ndarray, y: np.ndarray, law: Callable[..., Any], neighbors: int | None
) -> pm.Model:
    with pm.Model() as model:
        kernel = positive("variance", 1.0) * C.Matern32(2, ls=positive("ell", 0.1))
        model.gp = pmgp.LaplaceGP(cov_func=kernel, solver=pmgp.Vecchia(neighbors))
        model.gp.observe("y", X, y, law)
    return model


def counts_against_gpboost() -> Iterator[Row]:
    import gpboost

    X, y = counts(100_000)
    model = laplace(X, y, poisson, 20)
    call, options = gradient_call(model), {"gp_approx": "vecchia", "num_neighbors": 20, **GPBOOST}
    peer = gpboost.GPModel(gp_coords=X, likelihood="poisson", **options)
    theirs, value = once(lambda: -peer.neg_log_likelihood(np.array([1.0, 0.1]), y))
    # GPBoost orders the rows at random, and estimates the determinant from random vectors.
    np.testing.assert_allclose(call()[0], value, rtol=0, atol=2e-3 * len(y))
    ours = max(best_times(*(lambda by=by: call(by) for by in (-0.3, 0.3)), rounds=1))
    work = "Value and gradient, 100,000 counts, 20 neighbours"
    yield speed_up(work, ours, "GPBoost, the value alone", theirs, 10)


def presence_against_gpboost() -> Iterator[Row]:
    """Each side has its default number of neighbours, and starts from its default values."""
    import gpboost

    rng, n = np.random.default_rng(0), 20_000
    X = rng.random((n + 10_000, 2))
    y = rng.random(len(X)) < special.expit(1.5 * waves(X, 0.07, rng))

    def ours(n: int) -> tuple[np.ndarray, np.ndarray]:
        with laplace(X[:n], y[:n], bernoulli, None) as model:
            post = model.gp.posterior(pm.find_MAP(**QUIET), **QUIET)
        found = post.predict(X[-10_000:], **QUIET)
        return found["mean"].values, found["sd"].values

    def theirs() -> tuple[np.ndarray, np.ndarray]:
        options = {"likelihood": "bernoulli_logit", "gp_approx": "vecchia", **GPBOOST}
        peer = gpboost.GPModel(gp_coords=X[:n], **options)
        peer.fit(y=1.0 * y[:n])
        found = peer.predict(gp_coords_pred=X[n:], predict_var=True, predict_response=False)
        return found["mu"], np.sqrt(found["var"])

    def log_score(mean: np.ndarray, sd: np.ndarray) -> float:
        nodes, weights = np.polynomial.hermite_e.hermegauss(30)
        chance = special.expit(mean[:, None] + sd[:, None] * nodes) @ weights / weights.sum()
        return np.log(np.where(y[n:], chance, 1 - chance)).mean()

    ours(500)  # Loads or compiles the machine code.
    (seconds, found), (their_seconds, their_found) = once(lambda: ours(n)), once(theirs)
    work = "From 20,000 binary rows to the mode and a map of 10,000 with sds"
    yield speed_up(work, seconds, "GPBoost", their_seconds, 5)
    score, peer = log_score(*found), log_score(*their_found)
    yield Row(
        "The same: log score", f"{score:.5f}", f"GPBoost: {peer:.5f}", score / peer, at_most=1
    )


def counts_million() -> Iterator[Row]:
    def timed(n: int) -> tuple[float, float]:
        X, y = counts(n)
        set_up, model = once(lambda: laplace(X, y, poisson, None))
        call = gradient_call(model)
        first, second = (once(lambda by=by: call(by))[0] for by in (0.2, -0.2))
        post = model.gp.posterior(model.initial_point(), **QUIET)
        post.predict(X[:10_000] + 1e-4, **QUIET)
        return set_up + first, second

    (small_set_up, small), (set_up, large) = timed(100_000), timed(1_000_000)
    yield cost("Value and gradient, 1,000,000 counts", large, "100,000", small, 15)
    yield cost("The same, from data to a first gradient", set_up, "100,000", small_set_up, 15)
    yield peak_memory("The same with a posterior and a map, peak memory", 4)


def _read(name: str) -> pd.DataFrame:
    return pd.read_csv(Path(os.environ["PMGP_DATA"], name))


def ozone_stations() -> Iterator[Row]:
    if "PMGP_DATA" not in os.environ:
        return
    data, start = _read("ny_ozone.csv"), time.perf_counter()
    weather = ["maxtemp", "wind", "rh"]
    data[weather] = (data[weather] - data[weather].mean()) / data[weather].std()
    train, test = (data[data["validation"] == x].dropna(subset="ozone") for x in (0, 1))
    with pm.Model():
        space = Term(C.Matern12(2, pm.LogNormal("km", np.log(200), 1)), ["utmx_km", "utmy_km"])
        days = Term(C.Matern12(1, pm.LogNormal("days", 0, 1)), "day")
        kernel = (
            Term(C.Linear(3, 0.0), weather)
            + C.Constant(100.0)
            + pm.HalfNormal("field_sd") ** 2 * space * days
            + ByGroup(C.Constant(pm.HalfNormal("site_sd") ** 2), "site")
        )
        gp = pmgp.ConjugateGP(cov_func=kernel, solver=pmgp.Vecchia())
        gp.marginal_likelihood("y", train, np.sqrt(train["ozone"]), pm.HalfNormal("sigma"))
        post = gp.posterior(pm.find_MAP(**QUIET), **QUIET)
    found = post.new_group().predict(test, noise=True, **QUIET)
    errors = (found["mean"] ** 2 + found["sd"] ** 2).values - test["ozone"]
    work = f"New York's ozone, 8 new sites: RMSE, after {time.perf_counter() - start:.0f} s"
    yield limited(work, np.sqrt(np.mean(errors**2)), 6.2, " ppb")


def cod() -> Iterator[Row]:
    if "PMGP_DATA" not in os.environ:
        return
    matplotlib.use("agg")
    trawls, cells, start = _read("pcod.csv"), _read("pcod_grid.csv"), time.perf_counter()
    grid = cells.merge(trawls[["year"]].drop_duplicates(), how="cross")
    for frame in (trawls, grid):
        frame["log_depth"] = np.log(frame["depth"])
    knots = trawls["log_depth"].quantile(np.linspace(0, 1, 8))
    with pm.Model():
        sds, km = pm.HalfNormal("sd", 2, shape=3), pm.LogNormal("km", np.log(20), 1, shape=2)
        lasting, yearly = (Term(C.Matern32(2, km[i]), ["X", "Y"]) for i in range(2))
        kernel = (
            ByGroup(C.Constant(9.0), "year")
            + Term(sds[0] ** 2 * pmgp.cov.Spline(1, knots) + 9 * C.Linear(1, 5.0), "log_depth")
            + sds[1] ** 2 * lasting
            + sds[2] ** 2 * ByGroup(yearly, "year")
        )
        gp = pmgp.LaplaceGP(cov_func=kernel, solver=pmgp.Vecchia())
        gp.observe("present", trawls, trawls["present"], bernoulli)
        post = gp.posterior(pm.find_MAP(**QUIET), **QUIET)
    chances = post.predict(grid, transform=special.expit, **QUIET)
    pmgp.plot_map(chances, x="X", y="Y", by="year")
    areas = post.total(grid, 4.0, special.expit, "year", random_seed=1, **QUIET)["mean"]
    work = f"Cod: nine maps, and yearly areas of {areas.min():,.0f} to {areas.max():,.0f} km²"
    yield limited(work, time.perf_counter() - start, 120, " s")
