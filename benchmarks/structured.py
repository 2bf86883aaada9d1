"""Hierarchies, grids and seasonal terms."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph.replace import vectorize_graph

import pmgp
from benchmarks.harness import (
    Row,
    agree,
    best_times,
    compare,
    cost,
    gradient_call,
    once,
    positive,
    regression,
    speed_up,
)
from benchmarks.sampling import effective_rate, sample

C = pm.gp.cov


def hierarchy_kernel(eta: Any, ell: Any, tau: Any, rho: Any) -> Any:
    shared, own = (C.Matern32(2, ls=ls, active_dims=[0]) for ls in (ell, rho))
    return eta**2 * shared + tau**2 * pmgp.cov.ByGroup(own, 1)


def random_hierarchy() -> Any:
    return hierarchy_kernel(*positive("theta", [1.0, 2.0, 0.5, 2.0]))


def panel(groups: int, points: int) -> tuple[np.ndarray, np.ndarray]:
    """Return groups seen at `points` of 100 common times, with data drawn from the model."""
    rng = np.random.default_rng(groups)
    times = np.concatenate(
        [rng.choice(np.linspace(0, 10, 100), points, False) for _ in range(groups)]
    )
    X = np.column_stack([times, np.repeat(np.arange(groups), points)])
    with pm.Model():
        gp = pmgp.ConjugateGP(cov_func=hierarchy_kernel(1.0, 2.0, 0.5, 2.0))
        y = gp.marginal_likelihood("y", X, np.zeros(len(X)), 0.3)
    return X, pm.draw(y, random_seed=1, mode="FAST_COMPILE")


def groups() -> Iterator[Row]:
    X, y = panel(50, 40)
    models = (
        regression(kind, random_hierarchy, X, y) for kind in (pmgp.ConjugateGP, pm.gp.Marginal)
    )
    ours, theirs = compare(*models, rounds=3)
    yield speed_up("Gradient, shared + `ByGroup`, 50 × 40", ours, "`pm.gp.Marginal`", theirs, 100)
    for points, work, limit in (
        (100, "1,000 × 100", 12),
        (40, "1,000 × 40, all at different visits", None),
    ):
        sets = (panel(count, points) for count in (1000, 100))
        models = (regression(pmgp.ConjugateGP, random_hierarchy, *each) for each in sets)
        large, small = best_times(*map(gradient_call, models))
        yield cost(f"The same, {work}", large, f"pmgp, 100 × {points}", small, limit)


def grid() -> Iterator[Row]:
    axis = np.linspace(0, 10, 100)[:, None]
    X = pm.math.cartesian(axis, axis)
    y = np.sin(X).sum(axis=1) + 0.3 * np.random.default_rng(0).standard_normal(len(X))

    def kernel() -> Any:
        eta, first, second = positive("theta", [1.0, 1.0, 1.5])
        return (
            eta**2 * C.Matern32(2, first, active_dims=[0]) * C.Matern32(2, second, active_dims=[1])
        )

    with pm.Model() as peer:
        eta, first, second = positive("theta", [1.0, 1.0, 1.5])
        gp = pm.gp.MarginalKron(cov_funcs=[eta**2 * C.Matern32(1, first), C.Matern32(1, second)])
        gp.marginal_likelihood("y", [axis, axis], y, positive("sigma", 0.3))
    ours, theirs = compare(regression(pmgp.ConjugateGP, kernel, X, y), peer, tolerance=1e-5)
    yield speed_up("Gradient, 100 × 100 grid", ours, "`pm.gp.MarginalKron`", theirs, 1)


def vectorised() -> Iterator[Row]:
    X = pm.math.cartesian(*[np.linspace(0, 10, 40)] * 2)
    model = regression(
        pmgp.ConjugateGP, lambda: C.ExpQuad(2, positive("ell", 1.0)), X, np.sin(X[:, 0])
    )
    many = [pt.dvector() for _ in model.value_vars]
    batched = vectorize_graph(model.logp(), dict(zip(model.value_vars, many, strict=True)))
    one, ten = pytensor.function(model.value_vars, model.logp()), pytensor.function(many, batched)
    logs = np.linspace(-1, 0, 10)
    agree([ten(logs, logs)], [np.array([one(x, x) for x in logs])], 1e-10)
    together, apart = best_times(lambda: ten(logs, logs), lambda: [one(x, x) for x in logs])
    yield cost("Ten log densities at once, 40 × 40 grid", together, "one by one", apart, 1.5)


def daily_data(n: int = 7305) -> tuple[np.ndarray, np.ndarray]:
    """Return twenty years of days with a trend, a yearly and a weekly pattern."""
    rng, t = np.random.default_rng(0), np.arange(n, dtype=float)
    yearly = 0.3 * np.sin(2 * np.pi * t / 365.25) + 0.1 * np.cos(4 * np.pi * t / 365.25)
    return t, np.sin(t / 900) + yearly - 0.8 * (t % 7 > 4) + 0.3 * rng.standard_normal(n)


def daily_kernel(yearly: Any) -> Any:
    trend = positive("eta", 1.0) ** 2 * C.Matern32(1, ls=positive("ell", 1000.0))
    weekly = positive("eta_week", 0.5) ** 2 * C.Periodic(1, 7.0, ls=positive("ell_week", 0.5))
    return trend + positive("eta_year", 0.1) ** 2 * yearly + weekly


def seasons_sampled() -> Iterator[Row]:
    model = regression(
        pmgp.ConjugateGP, lambda: daily_kernel(pmgp.cov.Fourier(1, 365.25, 20)), *daily_data()
    )
    seconds, idata = once(lambda: sample(model, 500))
    worst = az.rhat(idata).to_dataset().to_dataarray().max().item()
    work = f"NUTS, 2 × (500 + 500), 7,305 days, 20 harmonics + weekly (R̂ ≤ {worst:.2f})"
    yield cost(work, seconds, "the limit", 600, 1)


def groups_sampled() -> Iterator[Row]:
    return map(against_hsgp_hierarchy, (20, 50), (2, 15))


def against_hsgp_hierarchy(count: int, target: float, size: int = 40) -> Row:
    X, y = panel(count, 40)
    exact = regression(pmgp.ConjugateGP, random_hierarchy, X, y)
    with pm.Model() as peer:
        eta, ell, tau, rho = positive("theta", [1.0, 2.0, 0.5, 2.0])
        options = {"m": [size], "c": 2.0}
        shared = pm.gp.HSGP(**options, cov_func=eta**2 * C.Matern32(1, ell)).prior("f", X[:, :1])
        own = pm.gp.HSGP(**options, cov_func=tau**2 * C.Matern32(1, rho))
        basis, sd = own.prior_linearized(X[:, :1])
        weights = pm.Normal("z", shape=(count, size)) * sd
        deviation = (basis * weights[X[:, 1].astype(int)]).sum(axis=1)
        pm.Normal("y", shared + deviation, positive("sigma", 0.3), observed=y)
    names, rates = ["theta", "sigma"], []
    for seed in range(1, 4):
        fits = [sample(model, 500, seed, var_names=names) for model in (exact, peer)]
        means = [each.posterior["theta"].mean(("chain", "draw")) for each in fits]
        sd = fits[0].posterior["theta"].std(("chain", "draw"))
        np.testing.assert_array_less(abs(means[0] - means[1]), 0.5 * sd)
        rates.append([effective_rate(each, names) for each in fits])
    ours, theirs = np.median(rates, axis=0)
    work = f"Least bulk ESS a second, shared + `ByGroup`, {count} × 40"
    return Row(
        work, f"{ours:.3g}", f"non-centred `HSGP`s, m = {size}: {theirs:.3g}", ours / theirs, target
    )
