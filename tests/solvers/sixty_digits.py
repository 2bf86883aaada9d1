"""Models on every solver, each beside its formula in mpmath. t is (amplitude, ls, sigma)."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import mpmath as mp
import numpy as np
import pymc as pm

import pmgp

C = pm.gp.cov
RNG = np.random.default_rng(11)
LINE = np.sort(RNG.uniform(0, 4, (24, 1)), axis=0)
GRID = RNG.permutation(pm.math.cartesian(np.linspace(0, 2, 7), np.array([0, 0.4, 0.9, 1.1])))
PANEL = np.column_stack([np.tile(np.linspace(0, 2, 8), 3), np.repeat(np.arange(3.0), 8)])


def bell(a, b, ls):
    return mp.exp(-sum((x - z) ** 2 for x, z in zip(a, b, strict=True)) / ls**2 / 2)


def matern52(a, b, ls):
    s = mp.sqrt(5 * sum((x - z) ** 2 for x, z in zip(a, b, strict=True))) / ls
    return (1 + s + s**2 / 3) * mp.exp(-s)


def periodic(a, b, ls):
    return mp.exp(-(mp.sin(mp.pi * (a[0] - b[0]) / 3) ** 2) / ls**2 / 2)


def oscillator(a, b, period):
    s, root = 2 * mp.pi * abs(a[0] - b[0]) / period, mp.sqrt(0.75)
    return mp.exp(-s / 2) * (mp.cos(root * s) + mp.sin(root * s) / 2 / root)


def line(X):
    return X[:, :1] ** np.arange(2)


class Own(C.ExpQuad):
    """pmgp can only evaluate it, and only in doubles."""


@dataclass(frozen=True)
class Model:
    X: np.ndarray
    kernel: Callable  # of the variance and the lengthscale
    formula: Callable  # of two rows and those two
    solver: str = "auto"

    @property
    def Xnew(self):
        return self.X[[1, 9, 17]] + 0.07 * np.eye(self.X.shape[1])[0]

    def matrix(self, left, right, t):
        rows = [[[mp.mpf(x) for x in row] for row in side] for side in (left, right)]
        return mp.matrix([[self.formula(a, b, t[0] ** 2, t[1]) for b in rows[1]] for a in rows[0]])

    def factor(self, t):
        return mp.cholesky(self.matrix(self.X, self.X, t) + t[2] ** 2 * mp.eye(len(self.X)), 0)

    def draw(self, t):
        normals = np.random.default_rng(1).standard_normal(len(self.X))
        return np.array(self.factor([mp.mpf(x) for x in t]) * mp.matrix(normals), float).ravel()

    def evidence(self, y, t):
        L = self.factor(t)
        white = forward(L, y)
        logs = sum(mp.log(L[i, i] * mp.sqrt(2 * mp.pi)) for i in range(len(y)))
        return -mp.fdot(white, white) / 2 - logs

    def exact(self, y, t):
        """Return the evidence, its gradient in log t, and the means and sds at `Xnew`."""
        t, step = [mp.mpf(each) for each in t], mp.mpf(10) ** -15
        value, L = self.evidence(y, t), self.factor(t)
        moved = ([x * mp.exp(step * (i == j)) for j, x in enumerate(t)] for i in range(3))
        gradient = [(self.evidence(y, each) - value) / step for each in moved]
        white, crosses = forward(L, y), self.matrix(self.Xnew, self.X, t)
        own, prior = [forward(L, crosses[i, :]) for i in range(3)], self.matrix(*[self.Xnew] * 2, t)
        means = [mp.fdot(each, white) for each in own]
        sds = [mp.sqrt(prior[i, i] - mp.fdot(each, each)) for i, each in enumerate(own)]
        return (np.array(each, float) for each in (value, gradient, means, sds))


def forward(L, values):
    found = []
    for i, value in enumerate(values):
        found.append((value - mp.fdot([L[i, j] for j in range(i)], found)) / L[i, i])
    return found


def first(kind, ls):
    return kind(2, ls=ls, active_dims=[0])


MODELS = {
    "dense": Model(
        LINE, lambda v, ls: v * C.ExpQuad(1, ls), lambda a, b, v, ls: v * bell(a, b, ls)
    ),
    "banded": Model(
        LINE, lambda v, ls: v * C.ExpQuad(1, ls), lambda a, b, v, ls: v * bell(a, b, ls), "banded"
    ),
    "bumps": Model(
        LINE, lambda v, ls: v * C.ExpQuad(1, ls), lambda a, b, v, ls: v * bell(a, b, ls), "low_rank"
    ),
    "tied": Model(
        np.tile(LINE[:8], (3, 1)),
        lambda v, ls: v * C.Matern52(1, 9 * ls) * C.Cosine(1, 20.0),
        lambda a, b, v, ls: v * matern52(a, b, 9 * ls) * mp.cos(mp.pi * (a[0] - b[0]) / 10),
    ),
    "outputs": Model(
        PANEL + np.array([0.01, 0]) * PANEL[:, 1:],
        lambda v, ls: (
            first(C.Matern52, 30 * ls) * C.Coregion(2, B=v * (0.5 + np.eye(3)), active_dims=[1])
        ),
        lambda a, b, v, ls: v * (0.5 + (a[1] == b[1])) * matern52(a[:1], b[:1], 30 * ls),
    ),
    "dense Matérn": Model(
        GRID,
        lambda v, ls: v * C.Matern52(2, 300 * ls),
        lambda a, b, v, ls: v * matern52(a, b, 300 * ls),
    ),
    "dense on a grid": Model(
        GRID, lambda v, ls: v * C.ExpQuad(2, ls), lambda a, b, v, ls: v * bell(a, b, ls), "dense"
    ),
    "dense products": Model(
        LINE,
        lambda v, ls: v * C.RatQuad(1, 2.0, ls) * C.Cosine(1, 9 * ls) + v * C.Periodic(1, 3.0, ls),
        lambda a, b, v, ls: (
            v
            * (1 + (a[0] - b[0]) ** 2 / ls**2 / 4) ** -2
            * mp.cos(2 * mp.pi * (a[0] - b[0]) / 9 / ls)
            + v * periodic(a, b, ls)
        ),
        "dense",
    ),
    "dense oscillator": Model(
        LINE,
        lambda v, ls: v * pmgp.cov.DampedOscillator(1, 1e4 * ls, 0.5),
        lambda a, b, v, ls: v * oscillator(a, b, 1e4 * ls),
        "dense",
    ),
    "kronecker": Model(
        GRID, lambda v, ls: v * C.ExpQuad(2, 3 * ls), lambda a, b, v, ls: v * bell(a, b, 3 * ls)
    ),
    "features": Model(
        LINE,
        lambda v, ls: pmgp.cov.Features(1, line, v) + ls * C.Linear(1, 1.0),
        lambda a, b, v, ls: v * (1 + a[0] * b[0]) + ls * (a[0] - 1) * (b[0] - 1),
    ),
    "periodic": Model(
        LINE, lambda v, ls: v * C.Periodic(1, 3.0, ls), lambda a, b, v, ls: v * periodic(a, b, ls)
    ),
    "line on a state": Model(
        LINE,
        lambda v, ls: v * pmgp.cov.Features(1, line) + C.Matern52(1, ls),
        lambda a, b, v, ls: v * (1 + a[0] * b[0]) + matern52(a, b, ls),
    ),
    "line on a user's kernel": Model(
        LINE,
        lambda v, ls: v * pmgp.cov.Features(1, line) + Own(1, ls),
        lambda a, b, v, ls: v * (1 + a[0] * b[0]) + bell(a, b, ls),
    ),
    "dense groups": Model(
        PANEL,
        lambda v, ls: v * pmgp.cov.ByGroup(first(C.ExpQuad, 3 * ls), 1),
        lambda a, b, v, ls: v * (a[1] == b[1]) * bell(a[:1], b[:1], 3 * ls),
        "grouped",
    ),
    "shared": Model(
        PANEL,
        lambda v, ls: v * first(C.ExpQuad, 3 * ls) + pmgp.cov.ByGroup(first(C.Matern52, ls), 1),
        lambda a, b, v, ls: v * bell(a[:1], b[:1], 3 * ls) + (a[1] == b[1]) * matern52(a, b, ls),
    ),
}


def rational(a, b, ls):
    return (1 + (a[0] - b[0]) ** 2 / ls**2 / 4) ** -2


STEPS = RNG.permutation(np.linspace(0, 4, 28))[:, None]
MODELS |= {
    name: Model(
        X,
        lambda v, ls: v * C.RatQuad(1, 2.0, ls),
        lambda a, b, v, ls: v * rational(a, b, ls),
        "toeplitz",
    )
    for name, X in [("toeplitz", STEPS), ("toeplitz with a gap", STEPS[abs(STEPS[:, 0] - 2) > 0.5])]
}
MODELS["kronecker with holes"] = replace(MODELS["kronecker"], X=GRID[4:], solver="kronecker")
