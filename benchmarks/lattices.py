"""Evenly spaced series and grids, with holes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
from scipy import linalg
from statsmodels.datasets import co2

import pmgp
from benchmarks.harness import (
    Row,
    agree,
    best_times,
    compare,
    cost,
    gradient_call,
    positive,
    regression,
    speed_up,
)
from benchmarks.structured import daily_data, daily_kernel

C = pm.gp.cov
# Rasmussen and Williams (2006), section 5.4.3, in years and ppm. PyMC's Periodic takes half their
# lengthscale, and the last is the noise's sd.
TEXTBOOK = np.array([66, 67, 2.4, 90, 0.65, 0.66, 1.2, 0.78, 0.18, 1.6 / 12, 0.19])


def matern32(r: np.ndarray) -> np.ndarray:
    return (1 + 3**0.5 * np.abs(r)) * np.exp(-(3**0.5) * np.abs(r))


def log_density(K: np.ndarray, y: np.ndarray, sigma: float) -> float:
    factor = linalg.cholesky(K + sigma**2 * np.eye(len(y)), lower=True)
    white = linalg.solve_triangular(factor, y, lower=True)
    return -white @ white / 2 - np.log(np.sqrt(2 * np.pi) * np.diag(factor)).sum()


def against_marginal(
    work: str,
    kernel: Callable[[Any], Any],
    formula: Callable[[np.ndarray], np.ndarray],
    data: tuple[np.ndarray, np.ndarray],
    theta: np.ndarray,
    target: float,
) -> Iterator[Row]:
    """Time the gradient at `theta`, whose last entry is sigma, and at the worst of some nearby."""
    X, y = data

    def model(kind: type) -> pm.Model:
        with pm.Model() as made:
            t = positive("theta", theta)
            kind(cov_func=kernel(t)).marginal_likelihood("y", X, y, t[-1], jitter=0)
        return made

    ours = model(pmgp.ConjugateGP)
    # PyMC's own distances cancel, and its Matérn kernels add 1e-12 under the root.
    seconds, theirs = compare(ours, model(pm.gp.Marginal), tolerance=1e-4, rounds=3)
    yield speed_up(work, seconds, "`pm.gp.Marginal`", theirs, target)
    function = ours.logp_dlogp_function(ravel_inputs=True)
    function.set_extra_values({})
    value = ours.compile_logp(ours.observed_RVs)
    nearby = np.log(theta) + np.random.default_rng(0).uniform(-0.7, 0.7, (6, len(theta)))
    for point in (np.log(theta), *nearby):
        expected = log_density(formula(np.exp(point)), y, np.exp(point[-1]))
        agree([value({"theta_log__": point})], [expected], 1e-8)
    slowest = max(best_times(*(partial(function, point) for point in nearby), rounds=3))
    work = "The same, at the slowest of 6 points within a factor of 2"
    yield speed_up(work, slowest, "`pm.gp.Marginal`", theirs, target)


def mauna_loa() -> Iterator[Row]:
    ppm = co2.load_pandas().data["co2"].dropna()
    years = 1958 + (ppm.index - np.datetime64("1958-01-01")).days.to_numpy() / 365.25
    lags = years[:, None] - years

    def kernel(t: Any) -> Any:
        return (
            t[0] ** 2 * C.ExpQuad(1, t[1])
            + t[2] ** 2 * C.ExpQuad(1, t[3]) * C.Periodic(1, 1.0, t[4])
            + t[5] ** 2 * C.RatQuad(1, t[7], t[6])
            + t[8] ** 2 * C.Matern32(1, t[9])
        )

    def formula(t: np.ndarray) -> np.ndarray:
        return (
            t[0] ** 2 * np.exp(-((lags / t[1]) ** 2) / 2)
            + t[2] ** 2 * np.exp(-((lags / t[3]) ** 2 + (np.sin(np.pi * lags) / t[4]) ** 2) / 2)
            + t[5] ** 2 * (1 + (lags / t[6]) ** 2 / (2 * t[7])) ** -t[7]
            + t[8] ** 2 * matern32(lags / t[9])
        )

    work = "Gradient, Mauna Loa: 2,225 weeks, 59 holes, Rasmussen and Williams's kernel"
    data = years[:, None], (ppm - ppm.mean()).to_numpy()
    return against_marginal(work, kernel, formula, data, TEXTBOOK, 100)


def grid_with_holes() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    X = pm.math.cartesian(np.linspace(0, 10, 50), np.linspace(0, 8, 41))
    X = np.delete(X, rng.choice(len(X), 50, replace=False), axis=0)
    y = np.sin(X).sum(axis=1) + 0.3 * rng.standard_normal(len(X))

    def kernel(t: Any) -> Any:
        first, second = (C.Matern32(2, t[1 + axis], active_dims=[axis]) for axis in (0, 1))
        return t[0] ** 2 * first * second

    def formula(t: np.ndarray) -> np.ndarray:
        first, second = (matern32((x[:, None] - x) / ls) for x, ls in zip(X.T, t[1:3], strict=True))
        return t[0] ** 2 * first * second

    work = "Gradient, two Matérns on a 50 × 41 grid with 50 holes"
    return against_marginal(work, kernel, formula, (X, y), np.array([1, 1, 1.5, 0.3]), 150)


def sharp_seasons() -> Iterator[Row]:
    def model(solver: str, n: int = 7305) -> pm.Model:
        return regression(
            partial(pmgp.ConjugateGP, solver=solver),
            lambda: daily_kernel(C.Periodic(1, 365.25, ls=0.015)),
            *daily_data(n),
        )

    ours, theirs = compare(model("auto"), model("low_rank"), tolerance=1e-8, rounds=3)
    work = "Gradient, 7,305 days: trend, weekly and yearly `Periodic` at ℓ = 0.015"
    yield speed_up(work, ours, "pmgp's `low_rank`", theirs, 20)
    [longer] = best_times(gradient_call(model("auto", 73_050)), rounds=1)
    yield cost("The same, 73,050 days", longer, "7,305 days", ours)
