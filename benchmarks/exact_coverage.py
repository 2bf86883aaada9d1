"""Exact pointwise coverage beside scikit-learn refits."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pymc as pm
import xarray as xr
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import pmgp
from benchmarks.harness import Row, agree, best_times, duration, once, speed_up

LS, SIGMA, REFITS = 0.3, 0.1, 1000
XNEW = np.linspace(0, 1, 200)[:, None]


def truth(X: np.ndarray) -> np.ndarray:
    return np.abs(X[:, 0] - 0.5)


def design(n: int) -> np.ndarray:
    return np.random.default_rng(n).uniform(size=(n, 1))


def exact(X: np.ndarray) -> xr.Dataset:
    gp = pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern32(1, ls=LS))
    return pmgp.band_coverage(gp, X, truth, SIGMA, XNEW)


def refit(X: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    regressor = GaussianProcessRegressor(kernels.Matern(LS, nu=1.5), alpha=SIGMA**2, optimizer=None)
    return regressor.fit(X, y).predict(XNEW, return_std=True)


def exact_coverage() -> Iterator[Row]:
    X = design(2000)
    found, (mean, sd) = exact(X), refit(X, truth(X))
    agree([found["bias"], found["posterior_sd"]], [mean - truth(XNEW), sd], 1e-6)
    y = truth(X) + SIGMA * np.random.default_rng(0).standard_normal(len(X))
    ours, one = best_times(lambda: exact(X), lambda: refit(X, y))
    peer = f"{REFITS:,} scikit-learn refits, scaled from one"
    yield speed_up("Pointwise coverage, n = 2,000", ours, peer, REFITS * one, target=1000)

    X = design(1_000_000)
    seconds, found = once(lambda: exact(X))
    # Where the bias is nil, Matérn-3/2 has the limit of a prior of smoothness 2.
    agree([found["coverage"][50].values], [np.array(pmgp.theory.limiting_coverage(2))], 0.005)
    yield Row("Pointwise coverage, n = 1,000,000", duration(seconds))
