"""A dense GP in plain NumPy, written from the formulas, and kernels in both languages."""

import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from scipy import special, stats

import pmgp

C = pm.gp.cov
# Rewrites, but no compiler.
QUICK = Mode("py", "fast_compile")


@dataclass(frozen=True)
class Pair:
    """A PyMC kernel beside its NumPy formula. `Xs=None` is the kernel on X itself."""

    pymc: object
    numpy: Callable

    def _combine(self, other, operation):
        if not isinstance(other, Pair):
            other = Pair(other, lambda X, Xs, value=other: value)
        return Pair(
            operation(self.pymc, other.pymc),
            lambda X, Xs: operation(self.numpy(X, Xs), other.numpy(X, Xs)),
        )

    def __add__(self, other):
        return self._combine(other, operator.add)

    def __mul__(self, other):
        return self._combine(other, operator.mul)

    def __pow__(self, power):
        return Pair(self.pymc**power, lambda X, Xs: self.numpy(X, Xs) ** power)

    def __call__(self, X, Xs=None):
        return self.numpy(X, Xs) * np.ones((len(X), len(X if Xs is None else Xs)))


def lags(X, Xs, dims):
    return X[:, None, dims] - (X if Xs is None else Xs)[None, :, dims]


def general_matern(r, nu):
    z = np.sqrt(2 * nu) * np.where(r == 0, 1, r)
    return np.where(r == 0, 1, 2 ** (1 - nu) / special.gamma(nu) * z**nu * special.kv(nu, z))


PROFILES = {
    "Matern12": lambda r: np.exp(-r),
    "Exponential": lambda r: np.exp(-r / 2),
    "Matern32": lambda r: (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r),
    "Matern52": lambda r: (1 + 5**0.5 * r + 5 * r**2 / 3) * np.exp(-(5**0.5) * r),
    "Cosine": lambda r: np.cos(2 * np.pi * r),
    "ExpQuad": lambda r: np.exp(-(r**2) / 2),
    "RatQuad": lambda r, alpha: (1 + r**2 / (2 * alpha)) ** -alpha,
    "Matern": general_matern,
}


class Kernels:
    """Makes `Pair`s for inputs of `width` columns."""

    def __init__(self, width=1):
        self.width = width

    def radial(self, name, ls, dims=(0,), **shape):
        dims, kind = list(dims), getattr(C, name, None) or getattr(pmgp.cov, name)

        def formula(X, Xs):
            return PROFILES[name](np.linalg.norm(lags(X, Xs, dims) / ls, axis=-1), **shape)

        return Pair(kind(self.width, ls=ls, active_dims=dims, **shape), formula)

    def periodic(self, period, ls, dims=(0,)):
        def formula(X, Xs):
            sines = np.sin(np.pi * lags(X, Xs, list(dims)) / period) / ls
            return np.exp(-np.sum(sines**2, axis=-1) / 2)

        return Pair(C.Periodic(self.width, period, ls=ls, active_dims=list(dims)), formula)

    def oscillator(self, period, damping):
        def formula(X, Xs):
            s = 2 * np.pi * np.abs(lags(X, Xs, 0)) / period
            root = np.sqrt(1 - damping**2 + 0j)
            wave = np.cos(root * s) + damping * s * np.sinc(root * s / np.pi)
            return np.exp(-damping * s) * wave.real

        return Pair(pmgp.cov.DampedOscillator(self.width, period, damping, [0]), formula)

    def brownian(self, origin, integrated=False):
        def formula(X, Xs):
            s, t = X[:, :1] - origin, (X if Xs is None else Xs)[:, 0] - origin
            low = np.minimum(s, t)
            return s * t * low - (s + t) * low**2 / 2 + low**3 / 3 if integrated else low

        kind = pmgp.cov.IntegratedBrownian if integrated else pmgp.cov.Brownian
        return Pair(kind(self.width, origin, [0]), formula)

    def linear(self, c, dims=(0,), degree=None, offset=0):
        dims = list(dims)

        def formula(X, Xs):
            products = (X[:, dims] - c) @ ((X if Xs is None else Xs)[:, dims] - c).T
            return (products + offset) ** (degree or 1)

        if degree is None:
            return Pair(C.Linear(self.width, c, dims), formula)
        return Pair(C.Polynomial(self.width, c, degree, offset, dims), formula)

    def weighted(self, variances):
        """Three fixed features of the first column."""

        def formula(X, Xs):
            left, right = (np.cos(x[:, :1] * [0.5, 1, 2]) for x in (X, X if Xs is None else Xs))
            return left * variances @ right.T

        kernel = pmgp.cov.Features(
            self.width, lambda X: pt.cos(X[:, :1] * np.array([0.5, 1, 2])), variances
        )
        return Pair(kernel, formula)

    def constant(self, c):
        return Pair(C.Constant(c), lambda X, Xs: c)

    def white(self, sd):
        return Pair(C.WhiteNoise(sd), lambda X, Xs: sd**2 * np.eye(len(X)) if Xs is None else 0.0)

    def scaled(self, inner, rate):
        def formula(X, Xs):
            other = X if Xs is None else Xs
            return np.outer(np.exp(rate * X[:, 0]), np.exp(rate * other[:, 0])) * inner(X, Xs)

        kernel = C.ScaledCov(self.width, inner.pymc, lambda X, a: pt.exp(a * X[:, 0]), rate)
        return Pair(kernel, formula)

    def warped(self, inner, bend):
        def formula(X, Xs):
            return inner(X + bend * np.sin(X), None if Xs is None else Xs + bend * np.sin(Xs))

        kernel = C.WarpedInput(self.width, inner.pymc, lambda X, b: X + b * pt.sin(X), bend)
        return Pair(kernel, formula)

    def coregion(self, a, b, dim):
        def covariance():
            return np.outer([1, -1, 0.5], [1, -1, 0.5]) * a + np.diag([1.0, 2, 3]) * b

        def formula(X, Xs):
            rows, columns = X[:, dim].astype(int), (X if Xs is None else Xs)[:, dim].astype(int)
            return covariance()[np.ix_(rows, columns)]

        return Pair(C.Coregion(self.width, B=covariance(), active_dims=[dim]), formula)

    def by_group(self, inner, dim, amplitude=None, ls=None):
        def seen(X):
            groups = X[:, dim].astype(int)
            size = np.ones(len(X)) if amplitude is None else amplitude[groups]
            return X if ls is None else X / ls[groups, None], size

        def formula(X, Xs):
            (left, a), (right, b) = seen(X), seen(X if Xs is None else Xs)
            within = inner(left, None if Xs is None else right)
            return (lags(X, Xs, dim) == 0) * np.outer(a, b) * within

        options = {"amplitude": amplitude, "ls": ls, "input_dim": self.width}
        return Pair(pmgp.cov.ByGroup(inner.pymc, dim, **options), formula)

    def own(self, ls):
        """A user's subclass, which pmgp can only evaluate."""

        class Cauchy(C.Matern32):
            def full_from_distance(self, dist, squared=False):
                return 1 / (1 + (dist if squared else dist**2))

        return Pair(
            Cauchy(self.width, ls=ls, active_dims=[0]),
            lambda X, Xs: 1 / (1 + (lags(X, Xs, 0) / ls) ** 2),
        )


class Oracle:
    def __init__(self, kernel, X, y, sigma):
        self.kernel, self.X, self.y = kernel, X, np.asarray(y, float)
        self.K = kernel(X) + np.diag(np.broadcast_to(np.square(sigma), len(X)))

    def log_evidence(self):
        quadratic = np.sum(self.y * np.linalg.solve(self.K, self.y.T).T)
        return (
            -(quadratic + self.y.size / len(self.X) * np.linalg.slogdet(2 * np.pi * self.K)[1]) / 2
        )

    def student_evidence(self, a, b):
        return stats.multivariate_t(shape=self.K * b / a, df=2 * a).logpdf(self.y)

    def predict(self, Xnew, part=None):
        part = part or self.kernel
        weights = np.linalg.solve(self.K, part(self.X, Xnew))
        return self.y @ weights, part(Xnew) - part(self.X, Xnew).T @ weights

    def predict_rows(self, rows, given):
        """Return the mean and covariance of some observations given others."""
        weights = np.linalg.solve(self.K[np.ix_(given, given)], self.K[np.ix_(given, rows)])
        return self.y[given] @ weights, self.K[np.ix_(rows, rows)] - self.K[
            np.ix_(rows, given)
        ] @ weights


def logp_and_gradient(model, mode=QUICK):
    """Return a function of the point that gives the likelihood and its gradient.

    "NUMBA" compiles it as for NUTS. By default the graph around pmgp's own code is interpreted.
    """
    value = model.observedlogp
    outputs = [value, *pt.grad(value, model.value_vars, disconnected_inputs="ignore")]
    return pytensor.function(model.value_vars, outputs, mode=mode, on_unused_input="ignore")


def slopes(function, at, step=1e-5):
    """Return the gradient by central differences of fourth order."""
    at = np.asarray(at, float)
    steps = step * np.eye(at.size).reshape(-1, *at.shape)
    differences = [
        8 * (function(at + h) - function(at - h)) - (function(at + 2 * h) - function(at - 2 * h))
        for h in steps
    ]
    return np.reshape(differences, at.shape) / (12 * step)


def assert_draws_follow(draws, mean, covariance):
    """Check the mean and covariance of independent draws to five standard errors."""
    draws = np.reshape(np.asarray(draws), (-1, len(mean)))
    variances, count = np.diag(covariance), len(draws)
    assert np.all(np.abs(draws.mean(axis=0) - mean) <= 5 * np.sqrt(variances / count) + 1e-7)
    error = np.sqrt((np.outer(variances, variances) + covariance**2) / count)
    assert np.all(np.abs(np.cov(draws.T) - covariance) <= 5 * error + 1e-10)
