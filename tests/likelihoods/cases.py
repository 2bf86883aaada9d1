"""Likelihoods in both languages, and Laplace's approximation in plain NumPy."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pymc as pm
from scipy import special, stats

exp = pm.math.exp


@dataclass(frozen=True)
class Family:
    """`u` holds an intercept and a shape. `numpy` gives the value, its slope and weight."""

    pymc: Callable
    numpy: Callable
    simulate: Callable


def _poisson(f, y, u):
    rate = np.exp(f + u[0])
    return stats.poisson.logpmf(y, rate), y - rate, rate


def _binomial(f, y, u, trials=9):
    eta = u[1] * f + u[0]
    p, q = special.expit(eta), special.expit(-eta)
    ways = np.log(special.comb(trials, y))
    value = ways + y * special.log_expit(eta) + (trials - y) * special.log_expit(-eta)
    return value, u[1] * (y * q - (trials - y) * p), u[1] ** 2 * trials * p * q


def _negative_binomial(f, y, u):
    mean, alpha = np.exp(f + u[0]), 3 * u[1]
    p = alpha / (alpha + mean)
    return stats.nbinom.logpmf(y, alpha, p), (y - mean) * p, (y + alpha) * p * (1 - p)


def _probit(f, y, u):
    sign = 2 * y - 1
    x = sign * (f + u[0])
    ratio = np.exp(stats.norm.logpdf(x) - special.log_ndtr(x))
    return special.log_ndtr(x), sign * ratio, ratio * (x + ratio)


def _binary(f, rng):
    return rng.binomial(1, special.expit(2 * f))


FAMILIES = {
    "poisson": Family(
        lambda u: lambda f: pm.Poisson.dist(exp(f + u[0])),
        _poisson,
        lambda f, rng: rng.poisson(np.exp(1 + f)),
    ),
    "binomial": Family(
        lambda u: lambda f: pm.Binomial.dist(9, logit_p=u[1] * f + u[0]),
        _binomial,
        lambda f, rng: rng.binomial(9, special.expit(f)),
    ),
    "negative binomial": Family(
        lambda u: lambda f: pm.NegativeBinomial.dist(exp(f + u[0]), 3 * u[1]),
        _negative_binomial,
        lambda f, rng: rng.negative_binomial(3, 3 / (3 + np.exp(1 + f))),
    ),
    "logit": Family(
        lambda u: lambda f: pm.Bernoulli.dist(logit_p=f + u[0]),
        lambda f, y, u: _binomial(f, y, [u[0], 1.0], 1),
        _binary,
    ),
    "probit": Family(
        lambda u: lambda f: pm.Bernoulli.dist(pm.math.invprobit(f + u[0])),
        _probit,
        _binary,
    ),
}
U = np.array([0.4, 1.2])


@dataclass
class DenseLaplace:
    """After algorithms 3.1 and 3.2 of Rasmussen and Williams (2006), with halved steps."""

    K: np.ndarray
    y: np.ndarray
    rows: Callable  # of f and y
    mean: float = 0.0

    def __post_init__(self):
        a = np.zeros(len(self.y))
        for _ in range(300):
            _, slope, W = self.rows(self.mean + self.K @ a, self.y)
            step = np.linalg.solve(np.eye(len(a)) + W[:, None] * self.K, slope - a)
            small = np.abs(self.K @ step).max() < 1e-4
            while not small and not self.height(a + step) >= self.height(a):
                step /= 2
            a = a + step
            if np.abs(self.K @ step).max() < 1e-11:
                break
        self.a, self.mode = a, self.mean + self.K @ a
        self.W = self.rows(self.mode, self.y)[2]
        self.B = np.eye(len(a)) + np.sqrt(np.outer(self.W, self.W)) * self.K

    def height(self, a):
        with np.errstate(all="ignore"):
            return self.rows(self.mean + self.K @ a, self.y)[0].sum() - a @ self.K @ a / 2

    @property
    def log_evidence(self):
        return self.height(self.a) - np.linalg.slogdet(self.B)[1] / 2

    @property
    def skew(self):
        """Each row's third derivative times half its variance, which moves mode to mean."""
        W = [self.rows(self.mode + step * 1e-3, self.y)[2] for step in (-2, -1, 1, 2)]
        third = (8 * (W[1] - W[2]) - (W[0] - W[3])) / 12e-3
        return third * np.diag(self.covariance(self.K, self.K)) / 2

    @property
    def sites(self):
        return self.mode + (self.a + self.skew) / self.W

    def covariance(self, cross, prior):
        scaled = cross * np.sqrt(self.W)
        return prior - scaled @ np.linalg.solve(self.B, scaled.T)

    def predict(self, cross, prior):
        """Return the corrected mean less the mean function, and the covariance."""
        weights = self.a + np.linalg.solve(
            np.eye(len(self.a)) + self.W[:, None] * self.K, self.skew
        )
        return cross @ weights, self.covariance(cross, prior)
