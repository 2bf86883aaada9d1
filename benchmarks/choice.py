"""The automatic choice beside every solver that applies, and `solvers.costs` beside the clock."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pymc as pm

import pmgp
from benchmarks.dense import single
from benchmarks.gallery import (
    additive_kernel,
    cloud,
    exp_quad_kernel,
    outputs_kernel,
    three_outputs,
)
from benchmarks.harness import (
    Row,
    agree,
    best_times,
    cost,
    gradient_call,
    matern32,
    positive,
    regression,
    series,
)
from benchmarks.structured import daily_data, daily_kernel, panel, random_hierarchy
from pmgp.solvers.choice import SOLVERS

C = pm.gp.cov
# A solver that is reckoned to take this many times the chosen one's time is not run.
_HOPELESS = 60
_UNITS = {"µs": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0}


def grid(*sizes: int) -> tuple[np.ndarray, np.ndarray]:
    X = pm.math.cartesian(*(np.linspace(0, 5, size) for size in sizes))
    return X, np.sin(X).sum(axis=1) + 0.3 * np.random.default_rng(0).standard_normal(len(X))


def periodic(ls: float = 0.7) -> Any:
    return C.Periodic(1, 2.7, ls=positive("roughness", ls))


def quasi_periodic() -> Any:
    return matern32() * periodic()


def rat_quad() -> Any:
    return positive("eta", 1.0) ** 2 * C.RatQuad(1, positive("alpha", 2.0), ls=positive("ell", 1.0))


def bell_on_two() -> Any:
    return positive("eta", 1.0) ** 2 * C.ExpQuad(2, ls=positive("ell", [1.0, 1.5]))


def bells_by_group() -> Any:
    return pmgp.cov.ByGroup(C.ExpQuad(2, ls=positive("ell", 2.0), active_dims=[0]), 1)


def rounded(n: int) -> tuple[np.ndarray, np.ndarray]:
    t, y = series(n)
    return np.sqrt(t.round()), y


MODELS: dict[str, tuple[Callable[[], Any], Callable[[], Any]]] = {
    "Matérn-3/2, n = 20": (matern32, partial(series, 20)),
    "Matérn-3/2, n = 300": (matern32, partial(series, 300)),
    "Matérn-3/2 + `Linear`, n = 25": (lambda: matern32() + C.Linear(1, 0.0), partial(series, 25)),
    "Matérn-3/2 + `Periodic`, n = 60": (lambda: matern32() + periodic(), partial(series, 60)),
    "Matérn-3/2 + `Periodic`, n = 600": (lambda: matern32() + periodic(), partial(series, 600)),
    "Matérn-3/2 × `Periodic`, n = 200": (quasi_periodic, partial(series, 200)),
    "Matérn-3/2 × `Periodic`, n = 1,500": (quasi_periodic, partial(series, 1500)),
    "A sharp `Periodic`, n = 400": (partial(periodic, 0.03), partial(series, 400)),
    "`ExpQuad`, n = 80": (exp_quad_kernel, partial(series, 80)),
    "`ExpQuad` over 5 lengthscales, n = 500": (exp_quad_kernel, partial(series, 500, False, 100)),
    "`ExpQuad` over 300 lengthscales, n = 150": (exp_quad_kernel, partial(series, 150, False, 0.5)),
    "Three `ExpQuad` terms, n = 200": (additive_kernel, partial(cloud, 200)),
    "Three `ExpQuad` terms, n = 800": (additive_kernel, partial(cloud, 800)),
    "`RatQuad`, evenly spaced, n = 100": (rat_quad, partial(series, 100, True)),
    "`RatQuad`, evenly spaced, n = 700": (rat_quad, partial(series, 700, True)),
    "`RatQuad` at 26 distinct inputs, n = 1,000": (rat_quad, partial(rounded, 1000)),
    "`ExpQuad` on an 8 × 8 grid": (bell_on_two, partial(grid, 8, 8)),
    "`ExpQuad` on a 25 × 20 grid": (bell_on_two, partial(grid, 25, 20)),
    "Matérn-5/2 on three inputs, n = 300": (single(C.Matern52), partial(cloud, 300)),
    "Three outputs, n = 40": (outputs_kernel, partial(three_outputs, 40)),
    "Shared + `ByGroup`, 6 × 40": (random_hierarchy, partial(panel, 6, 40)),
    "Shared + `ByGroup`, 30 × 10": (random_hierarchy, partial(panel, 30, 10)),
    "`ExpQuad` by group, 20 × 40": (bells_by_group, partial(panel, 20, 40)),
    "Trend, week and year, 1,500 days": (
        lambda: daily_kernel(C.Periodic(1, 365.25, ls=0.1)),
        partial(daily_data, 1500),
    ),
}


def explained(model: pm.Model) -> str:
    return model.gp.posterior(model.initial_point()).explain()


def reckoned(model: pm.Model) -> float:
    amount, unit = re.search(r": about ([\d.,]+) (\w+)", explained(model)).groups()
    return float(amount.replace(",", "")) * _UNITS[unit]


def choice() -> Iterator[Row]:
    for name, (kernel, data) in MODELS.items():
        models = {}
        for solver in SOLVERS:
            try:
                model = regression(partial(pmgp.ConjugateGP, solver=solver), kernel, *data())
            except ValueError:
                continue
            if solver == "auto" or reckoned(model) < _HOPELESS * reckoned(models["auto"]):
                models[solver] = model
        calls = list(map(gradient_call, models.values()))
        for call in calls[1:]:
            agree(call()[:1], calls[0]()[:1], 1e-8)
        times = dict(zip(models, best_times(*calls, rounds=2), strict=True))
        chosen, quickest = explained(models["auto"]).split()[0], min(times, key=times.get)
        errors = ", ".join(f"{each} {reckoned(models[each]) / times[each]:.1f}" for each in times)
        work = f"{name}: {chosen} (reckoned over measured: {errors})"
        yield cost(work, times["auto"], f"the quickest, {quickest}", times[quickest], 2)
