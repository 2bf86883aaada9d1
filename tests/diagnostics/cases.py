"""A small regression, its posteriors, and draws of it from NumPy."""

from functools import cache

import numpy as np
import pymc as pm
import xarray as xr
from scipy import signal, special

import pmgp
from tests.oracle import Kernels, Oracle

SIGMA = 0.3
X = np.random.default_rng(0).uniform(0, 10, (20, 1))
Y = np.sin(X[:, 0]) + SIGMA * np.random.default_rng(1).normal(size=len(X))
XNEW = np.linspace(0, 10, 10)[:, None]


def kernel(ls=1.5):
    return Kernels().radial("Matern32", ls)


def oracle(ls=1.5, X=X, y=Y, sigma=SIGMA):
    return Oracle(kernel(ls), X, y, sigma)


def fixed(X=X, y=Y, sigma=SIGMA, ls=1.5, **options):
    return pmgp.ConjugateGP(cov_func=kernel(ls).pymc).condition(X, y, sigma, **options)


def trace(lengths):
    lengths = np.atleast_2d(lengths).astype(float)
    coords = {"chain": np.arange(len(lengths)), "draw": np.arange(lengths.shape[1])}
    posterior = xr.Dataset({"ls": (("chain", "draw"), lengths)}, coords)
    return xr.DataTree.from_dict({"posterior": posterior})


def mixed(lengths, X=X, y=Y, sigma=SIGMA, **options):
    with pm.Model():
        gp = pmgp.ConjugateGP(cov_func=pm.gp.cov.Matern32(1, ls=pm.LogNormal("ls")))
        gp.marginal_likelihood("y", X, y, sigma, **options)
    return gp.posterior(trace(lengths))


@cache
def law(ls=1.5, sigma=SIGMA):
    mean, covariance = oracle(ls, sigma=sigma).predict(XNEW)
    return mean, np.linalg.cholesky(covariance)


def curves(seed=0, shape=(4, 1000), rho=0.0, width=1.0, ls=1.5):
    """Return chains of exact draws at XNEW with autocorrelation `rho`."""
    steps = np.random.default_rng(seed).normal(size=(*shape, len(XNEW)))
    steps[:, 1:] *= np.sqrt(1 - rho**2)
    mean, factor = law(ls)
    return mean + width * signal.lfilter([1], [1, -rho], steps, axis=1) @ factor.T


def sds(ls=1.5):
    return np.linalg.norm(law(ls)[1], axis=1)


GRID = np.geomspace(0.2, 12, 120)


def grid_posterior(**data):
    """Return the posterior of the lengthscale on GRID, for a standard log-normal prior."""
    logs = np.array([oracle(ls, **data).log_evidence() for ls in GRID]) - np.log(GRID) ** 2 / 2
    return special.softmax(logs)


def exact_lengths(count=600, **data):
    """Return two chains that follow `grid_posterior` closely, in a random order."""
    edges = np.cumsum(mass := grid_posterior(**data)) - mass / 2
    lengths = np.exp(np.interp((np.arange(count) + 0.5) / count, edges, np.log(GRID)))
    return np.random.default_rng(0).permutation(lengths).reshape(2, -1)
